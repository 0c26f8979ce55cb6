"""Synthetic stock universes with a common factor, unequal betas, listings and delistings."""

import numpy as np
import pandas as pd

# Standard deviations of one bar's return.
IDIOSYNCRATIC_STD = 0.02
FACTOR_STD = 0.01
SIGNAL_BAR_COUNT = 3


def make_universe(
    code_count: int = 40,
    bar_count: int = 800,
    seed: int = 0,
    edge: float = 0.0,
    drift: float = 0.0005,
    churn: float = 0.2,
) -> pd.DataFrame:
    """Return a long-format OHLCV table of `codes` tickers on `bars` dates, ending on 2022-12-20.

    A ticker's volume shock predicts its idiosyncratic return on each of the next three bars, with
    strength `edge` in units of `IDIOSYNCRATIC_STD`. If `edge` is 0, the expected return is only the
    ticker's beta times the factor's `drift`. A fraction `churn` of the tickers list late, and the
    same fraction are delisted.
    """
    rng = np.random.default_rng(seed)
    dates = pd.bdate_range(end="2022-12-20", periods=bar_count)
    factor_returns = rng.normal(drift, FACTOR_STD, bar_count)
    signal_kernel = [0, *[SIGNAL_BAR_COUNT**-0.5] * SIGNAL_BAR_COUNT]
    code_tables = []
    for code_index in range(code_count):
        start_index = rng.integers(bar_count - 20) if rng.random() < churn else 0
        stop_index = (
            rng.integers(start_index + 10, bar_count) if rng.random() < churn else bar_count
        )
        volume_shocks, return_noise, overnight_noise, range_noise = rng.normal(
            size=(4, stop_index - start_index)
        )
        signal = np.convolve(volume_shocks, signal_kernel)[: len(volume_shocks)]
        beta = rng.uniform(0.4, 1.6)
        idiosyncratic_returns = IDIOSYNCRATIC_STD * (return_noise + edge * signal)
        intraday_returns = beta * factor_returns[start_index:stop_index] + idiosyncratic_returns
        overnight_returns = overnight_noise * IDIOSYNCRATIC_STD / 4
        closes = rng.uniform(20, 200) * np.cumprod((1 + intraday_returns) * (1 + overnight_returns))
        opens = closes / (1 + intraday_returns)
        range_factors = 1 + abs(range_noise) * IDIOSYNCRATIC_STD / 4
        code_tables.append(
            pd.DataFrame(
                {
                    "date": dates[start_index:stop_index],
                    "code": f"S{code_index:04}X",
                    "open": opens,
                    "high": np.maximum(opens, closes) * range_factors,
                    "low": np.minimum(opens, closes) / range_factors,
                    "close": closes,
                    "volume": np.round(rng.uniform(1e6, 1e7) * np.exp(0.4 * volume_shocks)),
                }
            )
        )
    return pd.concat(code_tables, ignore_index=True)
