"""Null simulations of long-short rules: how often beta in a rising market passes for `skill`."""

from statistics import mean

import numpy as np

import a3c_trader as at
from benchmarks.common import BenchmarkRunner, print_table
from benchmarks.faulty_universes import (
    BACKTEST_FLAGS,
    BAR_COUNT,
    CODE_COUNT,
    POSITION_COUNT,
    UNIVERSE_COUNT,
    make_long_table,
    select_best,
)

MARKETS = {"stock": "Shares", "perpetual": "Perpetuals"}
FACTOR_DRIFT = 0.002  # per bar, for a Sharpe ratio of about 2


def make_rising_universe(rng: np.random.Generator, market: str) -> at.Universe:
    """Return a universe whose expected returns, after any funding, are beta times the drift."""
    betas = rng.uniform(0.3, 1.7, CODE_COUNT)
    returns = betas * rng.normal(FACTOR_DRIFT, 0.015, (BAR_COUNT, 1))
    returns += rng.normal(0, 0.015, returns.shape)
    columns = {}
    if market == "perpetual":
        columns["funding"] = rng.normal(0.0005, 0.001, (BAR_COUNT // 50, CODE_COUNT)).repeat(50, 0)
    closes = 50 * ((1 + returns) / (1 - columns.get("funding", 0))).cumprod(0)
    table = make_long_table(open=np.vstack([closes[:1], closes[:-1]]), close=closes, **columns)
    return at.load_prices(table, portfolio=True, market=market)


def backtest_rules(universe: at.Universe) -> dict[str, at.Result]:
    """Return, by label, the results of two rules that prefer a high beta to a low one."""
    flags = BACKTEST_FLAGS | {"borrow": 0, "positions": POSITION_COUNT}
    volatility = universe["close"].pct_change().rolling(40).std()
    weights = (select_best(volatility) - select_best(-volatility)) / 2
    return {
        "Equal values": at.backtest(weights, universe, **flags),
        "`market_neutral`": at.backtest(
            volatility, universe, signal="scores", market_neutral=True, **flags
        ),
    }


def measure_long_short(_runner: BenchmarkRunner) -> None:
    """Print how often each rule is `skill`, with its mean beta and return, in each market."""
    rows = []
    for market_index, (market, market_label) in enumerate(MARKETS.items()):
        summaries_by_label: dict[str, list[dict]] = {}
        for seed in range(UNIVERSE_COUNT):
            universe = make_rising_universe(np.random.default_rng([market_index, seed]), market)
            for label, result in backtest_rules(universe).items():
                summaries_by_label.setdefault(label, []).append(result.summary)
        rows += [
            [
                market_label,
                label,
                f"{mean(summary['verdict'] == 'skill' for summary in summaries):.0%}",
                f"{mean(summary['beta'] for summary in summaries):.2f}",
                f"{mean(summary['agent']['return'] for summary in summaries):+.0%}",
            ]
            for label, summaries in summaries_by_label.items()
        ]
    header = ["Market", "Sides", "Called `skill`", "Mean beta", "Mean return"]
    title = f"{UNIVERSE_COUNT} fair, rising universes: long the volatile codes, short the calm ones"
    print_table(title, header, rows)
