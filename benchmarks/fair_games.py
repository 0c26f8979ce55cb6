"""Null simulations: the false positive rate of the significance test on unpredictable markets."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from a3c_trader.backtesting.ledger import simulate_ledger
from a3c_trader.backtesting.strategies import TargetWeightStrategy
from a3c_trader.data.instruments import choose_instrument
from a3c_trader.data.market_data import MarketData
from a3c_trader.evaluation.significance import classify_significance, compute_timing_p_value
from a3c_trader.evaluation.single import classify_ledger_positions, compute_ledger_terms
from a3c_trader.evaluation.types import SKILL
from a3c_trader.settings.account import AccountSettings
from benchmarks.common import BenchmarkRunner, print_table
from benchmarks.make_market import make_market

BAR_COUNT = 2500
HOLDOUT_BAR_COUNT = 500
SIMULATION_COUNT = 200
MARKET_KINDS = ("plain", "bull", "changing drift", "bouncing", "bouncing faintly", "limit-locked")
# The index of each bar relative to the first held-out bar.
HOLDOUT_OFFSETS = np.arange(BAR_COUNT) - (BAR_COUNT - HOLDOUT_BAR_COUNT)
EXPOSURE_RULES: dict[str, Callable[[pd.DataFrame, np.random.Generator], np.ndarray | pd.Series]] = {
    "wait 60 bars, then hold": lambda *_: 1.0 * (HOLDOUT_OFFSETS >= 60),
    "rise slowly": lambda *_: (HOLDOUT_OFFSETS / HOLDOUT_BAR_COUNT).clip(0),
    "switch every 100 bars": lambda _, rng: rng.choice([-1.0, 1.0], BAR_COUNT // 100).repeat(100),
    "follow the 50-bar mean": lambda bars, _: np.sign(bars.close - bars.close.rolling(50).mean()),
    "fade the last bar": lambda bars, _: np.sign(bars.high + bars.low - 2 * bars.close),
    "chase a jump": lambda bars, _: np.sign((bars.close.pct_change() / 0.2).round()),
}


def make_null_market(kind: str, rng: np.random.Generator) -> pd.DataFrame:
    """Return the OHLC bars of a `kind` market: a random walk with eight ticks per bar."""
    drift = np.zeros(BAR_COUNT)
    if kind == "bull":
        drift[HOLDOUT_OFFSETS >= 0] = 0.002
    elif kind == "changing drift":
        regime_drift = rng.normal(0.0004, 0.0008, BAR_COUNT // 250 + 1).repeat(250)
        drift = regime_drift[rng.integers(250) :][:BAR_COUNT]
    tick_returns = drift[:, None] / 8 + rng.normal(0, 0.015 / 8**0.5, (BAR_COUNT, 8))
    if kind == "limit-locked":
        tick_returns[:, 0] += rng.choice([0, 1.2, -0.6], BAR_COUNT, p=[0.985, 0.005, 0.01])
    tick_prices = 10_000 * np.cumprod(1 + tick_returns).reshape(BAR_COUNT, 8)
    if kind.startswith("bouncing"):
        half_spread = 0.01 if kind == "bouncing" else 0.002
        tick_prices *= 1 + rng.choice([-1, 1], tick_prices.shape) * half_spread
        tick_prices[1:, 0] = tick_prices[:-1, -1]
    elif kind == "limit-locked":
        for bar_index in range(1, BAR_COUNT):
            previous_close = tick_prices[bar_index - 1, -1]
            price_limits = 0.7 * previous_close, 1.3 * previous_close
            tick_prices[bar_index] = tick_prices[bar_index].clip(*price_limits)
    columns = {
        "open": tick_prices[:, 0],
        "high": tick_prices.max(1),
        "low": tick_prices.min(1),
        "close": tick_prices[:, -1],
    }
    return pd.DataFrame(columns, pd.date_range("2010", periods=BAR_COUNT))


def evaluate_significance(bars: pd.DataFrame, exposures: Sequence[np.ndarray]) -> list[bool]:
    """Return whether each of `exposures` is significant on the held-out `bars` at default costs."""
    account_settings = AccountSettings()
    instrument = choose_instrument("X", "stock", account_settings)
    market_data = MarketData.from_bars(
        bars.assign(halted=False, roll=False, traded=np.nan), instrument, 1e9
    )
    holdout_rows = range(BAR_COUNT - HOLDOUT_BAR_COUNT, BAR_COUNT)
    is_significant = []
    for exposure in exposures:
        strategy = TargetWeightStrategy(exposure)
        ledger = simulate_ledger(market_data, account_settings, holdout_rows, strategy)
        profit = ledger["equity"].iloc[-1] - market_data.initial_cash
        p_value = compute_timing_p_value(compute_ledger_terms(market_data, ledger))
        position_pattern = classify_ledger_positions(ledger)
        significance = classify_significance(p_value, profit, position_pattern, is_random=False)
        is_significant.append(significance == SKILL)
    return is_significant


def classify_rules(kind: str, seed: int, rules: Sequence[str]) -> list[bool]:
    """Return whether each of `rules` is significant on the `kind` market of `seed`."""
    rng = np.random.default_rng([MARKET_KINDS.index(kind), seed])
    bars = make_null_market(kind, rng)
    exposures = [np.nan_to_num(EXPOSURE_RULES[rule](bars, rng)) for rule in rules]
    return evaluate_significance(bars, exposures)


def measure_calibration(_runner: BenchmarkRunner | None = None) -> None:
    """Print the false positive rate per rule and market kind, and the power for an oracle."""
    seeds = range(SIMULATION_COUNT)
    false_positive_rates = [
        np.mean([classify_rules(kind, seed, list(EXPOSURE_RULES)) for seed in seeds], 0)
        for kind in MARKET_KINDS
    ]
    rows = [
        [rule.capitalize(), *(f"{rates[rule_index]:.1%}" for rates in false_positive_rates)]
        for rule_index, rule in enumerate(EXPOSURE_RULES)
    ]
    header = ["Rule", *map(str.capitalize, MARKET_KINDS)]
    print_table(f"Called skill, of {SIMULATION_COUNT} games", header, rows)
    trend_markets = (make_market("trend", BAR_COUNT, seed) for seed in seeds)
    is_significant = [
        evaluate_significance(bars.rename(columns=str.lower), [oracle_exposure.to_numpy()])
        for bars, oracle_exposure in trend_markets
    ]
    print(f"\nThe `trend` oracle is called skill in {np.mean(is_significant):.1%} of its markets.")
