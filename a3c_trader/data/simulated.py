"""Simulated markets whose optimal strategy is known.

noise   A martingale. Returns are unpredictable, so any significant result is a false positive.
trend   A latent drift changes sign every 60 bars on average.
echo    Volume rises or falls for one bar. `lag` bars later the price drifts in the same direction
        for three bars. Only a model with memory of earlier bars can predict it.
"""

import numpy as np
import pandas as pd

VOLATILITY = 0.015
REGIME_SWITCH_PROBABILITY = 1 / 60
DEFAULT_EDGES = {"noise": 0.0, "trend": 0.25, "echo": 0.4}  # drift per bar, in units of VOLATILITY


def make_market(
    kind: str, bar_count: int = 5000, seed: int = 0, lag: int = 4, edge: float | None = None
) -> tuple[pd.DataFrame, pd.Series]:
    """Return `bar_count` daily bars of a `kind` market, and the oracle's exposure after each.

    `edge` is the drift per bar in units of `VOLATILITY`. Its default depends on `kind`.
    """
    rng = np.random.default_rng(seed)
    edge = DEFAULT_EDGES[kind] if edge is None else edge
    log_volumes = rng.normal(13.0, 0.15, bar_count)
    drift_signs = np.zeros(bar_count)
    if kind == "trend":
        is_switch = rng.random(bar_count) < REGIME_SWITCH_PROBABILITY
        drift_signs = np.cumprod(np.where(is_switch, -1.0, 1.0))
    elif kind == "echo":
        volume_shocks = rng.choice([-1.0, 0.0, 1.0], bar_count, p=[0.08, 0.84, 0.08])
        log_volumes += volume_shocks
        drift_signs = np.sign(np.convolve(volume_shocks, [0] * lag + [1] * 3)[:bar_count])

    intraday_returns = VOLATILITY * (edge * drift_signs + rng.normal(size=bar_count))
    overnight_returns = rng.normal(0, VOLATILITY / 5, bar_count)
    closes = 50_000 * np.cumprod((1 + overnight_returns) * (1 + intraday_returns))
    opens = closes / (1 + intraday_returns)
    high_factors, low_factors = 1 + np.abs(rng.normal(0, VOLATILITY / 3, (2, bar_count)))
    dates = pd.bdate_range(end="2022-12-20", periods=bar_count, name="Date")
    bars = pd.DataFrame(
        {
            "Open": opens,
            "High": np.maximum(opens, closes) * high_factors,
            "Low": np.minimum(opens, closes) / low_factors,
            "Close": closes,
            "Volume": np.exp(log_volumes).round(),
        },
        dates,
    )
    if kind == "trend":
        oracle_exposures = filter_trend(intraday_returns / VOLATILITY, edge)
    else:
        oracle_exposures = np.append(drift_signs[1:], 0)
    return bars, pd.Series(oracle_exposures, dates, name="exposure")


def filter_trend(returns: np.ndarray, edge: float) -> np.ndarray:
    """Return the most probable sign of the next bar's drift, by a hidden Markov model filter.

    `returns` and the drift magnitude `edge` are in units of `VOLATILITY`.
    """
    up_probability = 0.5
    drift_signs = np.empty(len(returns))
    for bar_index, bar_return in enumerate(returns):
        odds = up_probability / (1 - up_probability) * np.exp(2 * edge * bar_return)
        up_probability = REGIME_SWITCH_PROBABILITY + (
            (1 - 2 * REGIME_SWITCH_PROBABILITY) * odds / (1 + odds)
        )
        drift_signs[bar_index] = np.sign(up_probability - 0.5)
    return drift_signs
