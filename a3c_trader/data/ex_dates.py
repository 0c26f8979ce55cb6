"""Decide whether a file's prices still drop on the ex-dates that its own columns record.

Some sources record dividends and splits beside prices that they have already adjusted. Each
ex-date is judged from the bars up to it, so that later bars do not change the decision.
"""

import numpy as np

from a3c_trader.data import rolling
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.rolling import shift_values

# Evidence is the log of the odds that the prices are unadjusted.
PRIOR_EVIDENCE = 3.0
DECISIVE_EVIDENCE = 8.0  # one ex-date with this much is judged alone
GAP_WINDOW_BARS = 60
MIN_GAP_STD = 0.001
MEDIAN_TO_STD_RATIO = 1.48  # of a normal distribution's absolute values
DEGREES_OF_FREEDOM = 10  # of Student's t: news causes large gaps on ex-dates too
PRECISION_WINDOW_BARS = 10


def detect_unadjusted_ex_dates(
    bars: BarTable, row_indices: np.ndarray, ratios: np.ndarray, is_adjusted: bool
) -> np.ndarray:
    """Return a mask of the sorted `row_indices` at which `bars` drops by the factor in `ratios`.

    An ex-date whose drop is within the usual overnight noise follows the evidence of the earlier
    ones. That starts in favor of a drop, unless `is_adjusted` or the closes are computed values.
    """
    opens = bars["open"]
    closes = bars["close"]
    previous_closes = shift_values(closes)
    with np.errstate(all="ignore"):
        # An open that repeats the previous close cannot show a drop.
        gaps = np.log(np.where(opens == previous_closes, closes, opens) / previous_closes)
    median_gaps = rolling.compute_median(abs(gaps), GAP_WINDOW_BARS)[row_indices - 1]
    gap_stds = np.fmax(MEDIAN_TO_STD_RATIO * median_gaps, MIN_GAP_STD)
    evidence = compute_log_likelihoods((gaps[row_indices] + np.log(ratios)) / gap_stds)
    evidence -= compute_log_likelihoods(gaps[row_indices] / gap_stds)
    evidence = np.nan_to_num(evidence).clip(-DECISIVE_EVIDENCE, DECISIVE_EVIDENCE)
    is_presumed_adjusted = is_adjusted | detect_computed_closes(bars, row_indices)
    total_evidence = evidence.cumsum() + np.where(is_presumed_adjusted, -1, 1) * PRIOR_EVIDENCE
    return np.where(abs(evidence) == DECISIVE_EVIDENCE, evidence, total_evidence) > 0


def compute_log_likelihoods(z_scores: np.ndarray) -> np.ndarray:
    """Return the log density of Student's t at `z_scores`, up to a constant."""
    return -(DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(z_scores**2 / DEGREES_OF_FREEDOM)


def detect_computed_closes(bars: BarTable, row_indices: np.ndarray) -> np.ndarray:
    """Return whether the closes before each of `row_indices` were computed by a data vendor.

    Such closes have more digits than a quote, and are stored as float32 or with six decimals.
    """
    window_indices = np.maximum(row_indices[:, None] - 1 - np.arange(PRECISION_WINDOW_BARS), 0)
    closes = bars["raw_close"][window_indices]
    single_closes = closes.astype(np.float32)
    scales = 10 ** (5 - np.floor(np.log10(np.fmax(abs(closes), 1e-12))))
    has_six_digits = (np.rint(closes * scales) / scales).astype(np.float32) == single_closes
    has_four_decimals, has_six_decimals, is_single_precision = (
        np.isclose(closes, rounded_closes, rtol=1e-13, atol=0).all(1)
        for rounded_closes in (closes.round(4), closes.round(6), single_closes)
    )
    return (has_six_decimals | is_single_precision) & ~(has_six_digits.all(1) | has_four_decimals)
