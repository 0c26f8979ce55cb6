"""Tick sizes: Korea's table, and the price grid that earlier quoted closes reveal."""

import numpy as np
from numba import njit

from a3c_trader.data import rolling
from a3c_trader.data.rolling import shift_values

# In won. A tick applies to prices below the bound at its index, and the last to all others.
KOREAN_PRICE_BOUNDS = np.array([1, 2, 5, 10, 20, 50, 100, 200, 500]) * 1000
KOREAN_TICKS = np.array([1, 1, 5, 10, 10, 50, 100, 100, 500, 1000])
OLD_KOSPI_TICKS = np.array([1, 5, 5, 10, 50, 50, 100, 500, 500, 1000])
KOREAN_FUND_TICKS = np.array([1, 1, 5, 5, 5, 5, 5, 5, 5, 5])
MAX_OLD_KOSDAQ_TICK = 100
KOREAN_TICK_REFORM_DATE = np.datetime64("2023-01-01")
KOSDAQ_EVIDENCE_BARS = 21

CANDIDATE_TICKS = np.sort(
    np.append(np.outer(10.0 ** np.arange(-10, 5), [1, 2, 2.5, 5]), 0.5 ** np.arange(3, 8))
)
MIN_RELATIVE_TICK = 1e-5  # float32 prices cannot resolve a finer grid
GRID_TOLERANCE = 0.01  # in ticks
# A candidate's score rises by 1 for each new close on its grid. The penalty tolerates the
# occasional close between ticks, and rejects a grid that holds only every other price.
MIN_GRID_SCORE = 16
MAX_GRID_SCORE = 24
OFF_GRID_PENALTY = 4
MAX_SAME_GRID_RATIO = 1.4  # a larger jump to a close off the grid is a split, and resets the score


def compute_tick_sizes(
    opens: np.ndarray, closes: np.ndarray, dates: np.ndarray, market_type: str
) -> np.ndarray:
    """Return the tick at each of the quoted `opens`, or 0 if unknown. No later price is read."""
    price_bands = np.searchsorted(KOREAN_PRICE_BOUNDS, opens * (1 + 1e-9), "right")
    if market_type == "krx":
        old_ticks = OLD_KOSPI_TICKS[price_bands]
        old_ticks = np.where(
            detect_kosdaq_grid(closes), np.minimum(old_ticks, MAX_OLD_KOSDAQ_TICK), old_ticks
        )
        return np.where(dates < KOREAN_TICK_REFORM_DATE, old_ticks, KOREAN_TICKS[price_bands])
    ticks = infer_tick_sizes(closes)
    return np.maximum(ticks, KOREAN_FUND_TICKS[price_bands]) if market_type == "krx_etf" else ticks


def detect_kosdaq_grid(closes: np.ndarray) -> np.ndarray:
    """Return a mask of the bars that follow recent `closes` on KOSDAQ's old grid, off KOSPI's."""
    kospi_ticks = OLD_KOSPI_TICKS[np.searchsorted(KOREAN_PRICE_BOUNDS, closes, "right")]
    is_kosdaq_price = kospi_ticks > MAX_OLD_KOSDAQ_TICK  # on a finer grid, no price is off KOSPI's
    high_closes = closes[is_kosdaq_price]
    is_kosdaq_price[is_kosdaq_price] = (high_closes % MAX_OLD_KOSDAQ_TICK == 0) & (
        high_closes % kospi_ticks[is_kosdaq_price] != 0
    )
    return shift_values(rolling.compute_max(is_kosdaq_price, KOSDAQ_EVIDENCE_BARS)) > 0


def infer_tick_sizes(closes: np.ndarray) -> np.ndarray:
    """Return for each bar the coarsest tick whose multiples the earlier `closes` are, or 0."""
    return score_price_grids(np.abs(closes, dtype=float))


@njit(cache=True)
def score_price_grids(closes: np.ndarray) -> np.ndarray:
    """Return for each bar the largest candidate tick that earlier `closes` gave a passing score."""
    ticks = np.zeros(len(closes))
    scores = np.zeros(len(CANDIDATE_TICKS), np.int64)
    reciprocals = 1 / CANDIDATE_TICKS
    for row_index in range(1, len(closes) - 1):
        close = closes[row_index]
        previous_close = closes[row_index - 1]
        if close in (previous_close, 0.0):  # a repeated close is no new evidence
            ticks[row_index + 1] = ticks[row_index]
            continue
        is_jump = max(close, previous_close) > MAX_SAME_GRID_RATIO * min(close, previous_close)
        penalty = MAX_GRID_SCORE if is_jump else OFF_GRID_PENALTY
        for index in range(len(scores)):
            tick_count = close * reciprocals[index]
            if not 0.5 < tick_count < 1 / MIN_RELATIVE_TICK:
                scores[index] = 0
            elif abs(tick_count - np.rint(tick_count)) < GRID_TOLERANCE:
                scores[index] = min(scores[index] + 1, MAX_GRID_SCORE)
            else:
                scores[index] = max(scores[index] - penalty, 0)
            if scores[index] >= MIN_GRID_SCORE:
                ticks[row_index + 1] = CANDIDATE_TICKS[index]
    return ticks
