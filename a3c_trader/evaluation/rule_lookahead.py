"""Detection of look-ahead bias in a user's rule, however few codes or dates it picks.

A correlation is small for a rule that picks 10 of 500 codes, even with perfect foresight. So the
measure here is foresight: the rule's covariance with the ranks of future returns, divided by the
largest that any permutation of its values could have.
"""

from collections.abc import Iterator
from typing import NamedTuple

import bottleneck
import numpy as np

from a3c_trader.backtesting.panel_bars import compute_returns
from a3c_trader.data.rolling import shift_values
from a3c_trader.evaluation.lookahead import MIN_Z_SCORE
from a3c_trader.evaluation.portfolio import compute_centered_ranks

MAX_PLAUSIBLE_FORESIGHT = 0.6  # a very good real rule has 0.2
CERTAIN_FORESIGHT = 0.9  # which no common factor explains, even on one date
DATE_FORESIGHT_STD = 0.4  # of one date's selection, if it only follows a common factor
MAX_CELL_COUNT = 500_000  # dates times codes; of a larger test, the last dates are checked
MIN_DATE_COUNT = 250


class FutureReturns(NamedTuple):
    description: str
    horizon: int  # in bars
    values: np.ndarray  # (dates, codes)


class Foresight(NamedTuple):
    """The covariance of each row of a rule with future ranks, and its possible values."""

    covariances: np.ndarray
    max_covariances: np.ndarray
    variances: np.ndarray  # over the permutations of a row

    @classmethod
    def from_rows(cls, values: np.ndarray, returns: np.ndarray) -> Foresight:
        """Compare `values` with `returns` within each row, where both are not NaN."""
        is_unknown = np.isnan(values) | np.isnan(returns)
        values = np.where(is_unknown, np.nan, values)
        varies = bottleneck.nanmax(values, 1) - bottleneck.nanmin(values, 1) > 1e-9
        values = values[varies] - bottleneck.nanmean(values[varies], 1)[:, None]
        ranks = compute_centered_ranks(np.where(is_unknown, np.nan, returns)[varies])
        # The bounds assume distinct returns, or one move among flat prices would be significant.
        sample_counts = (~is_unknown[varies]).sum(1, keepdims=True)
        distinct_ranks = (np.arange(values.shape[1]) + 0.5) / sample_counts - 0.5
        return cls(
            np.nansum(values * ranks, 1),
            np.nansum(np.sort(values) * distinct_ranks, 1),
            np.nansum(values**2, 1) * (1 + 1 / sample_counts[:, 0]) / 12,
        )

    @property
    def ratio(self) -> float:
        return float(abs(self.covariances.sum()) / max(self.max_covariances.sum(), 1e-300))

    def compute_z_score(self, horizon: int, is_independent: bool) -> float:
        """Return the summed covariance in standard errors, for returns that span `horizon` bars.

        Unless the rows are independent, they are assumed to be perfectly correlated.
        """
        error = self.variances.sum() ** 0.5 if is_independent else (self.variances**0.5).sum()
        return float(abs(self.covariances.sum()) / max(error * horizon**0.5, 1e-300))


def list_future_returns(opens: np.ndarray, closes: np.ndarray) -> Iterator[FutureReturns]:
    """Yield the returns after each close that a faulty rule is likely to have read."""
    next_opens = shift_values(opens, -1)
    for horizon in (1, 5, 20):
        returns = compute_returns(closes, shift_values(closes, -horizon))
        yield FutureReturns(f"the next {horizon}-bar return", horizon, returns)
    returns = compute_returns(next_opens, shift_values(closes, -1))
    yield FutureReturns("the next bar's move", 1, returns)
    returns = compute_returns(next_opens, shift_values(opens, -2))
    yield FutureReturns("the return after the next fill", 1, returns)
    for offset in (2, 3, 4, 5):
        returns = compute_returns(shift_values(closes, 1 - offset), shift_values(closes, -offset))
        yield FutureReturns(f"the return {offset} bars ahead", 1, returns)


def measure_selection(values: np.ndarray, future: FutureReturns) -> float:
    """Return the foresight of `values` among codes where they change, if implausible, or else 0."""
    changes = np.nan_to_num(values) - np.nan_to_num(shift_values(values))
    rows = np.flatnonzero((abs(changes) > 1e-9).any(1))
    if not len(rows):
        return 0.0
    # The returns of dates that are closer than the horizon overlap.
    overlap = -(-future.horizon * len(rows) // (rows[-1] - rows[0] + future.horizon))
    increases = np.where(np.isnan(values), np.nan, np.maximum(changes, 0))
    ratios = [0.0]
    for predictor in (values, increases):
        foresight = Foresight.from_rows(predictor[rows], future.values[rows])
        date_count = max(len(foresight.covariances) / overlap, 1)
        chance_ratio = MIN_Z_SCORE * DATE_FORESIGHT_STD / date_count**0.5
        max_ratio = np.clip(chance_ratio, MAX_PLAUSIBLE_FORESIGHT, CERTAIN_FORESIGHT)
        is_significant = foresight.compute_z_score(overlap, is_independent=True) > MIN_Z_SCORE
        if is_significant and foresight.ratio > max_ratio:
            ratios.append(foresight.ratio)
    return max(ratios)


def measure_timing(values: np.ndarray, future: FutureReturns) -> float:
    """Return the foresight of `values` over time, if it is implausible, or else 0.

    Both each code's timing and that of the net exposure are measured.
    """
    returns = np.where(np.isnan(values), np.nan, future.values)
    net_exposures = np.nansum(values, 1)[None]
    market_returns = bottleneck.nanmean(returns, 1)[None]
    ratios = [
        foresight.ratio
        for foresight in (
            Foresight.from_rows(values.T, returns.T),
            Foresight.from_rows(net_exposures, market_returns),
        )
        if foresight.ratio > MAX_PLAUSIBLE_FORESIGHT
        and foresight.compute_z_score(future.horizon, is_independent=False) > MIN_Z_SCORE
    ]
    return max(ratios, default=0.0)


def detect_foresight(values: np.ndarray, opens: np.ndarray, closes: np.ndarray) -> str | None:
    """Describe the future return that `values` pick implausibly well, or return None.

    All arrays have shape (dates, codes), and `values` are NaN where a code cannot be picked.
    """
    rows = slice(-max(MAX_CELL_COUNT // values.shape[1], MIN_DATE_COUNT), None)
    ratios = {
        future.description: max(
            measure_selection(values[rows], future), measure_timing(values[rows], future)
        )
        for future in list_future_returns(opens[rows], closes[rows])
    }
    description = max(ratios, key=ratios.__getitem__)
    if not ratios[description]:
        return None
    return f"has {ratios[description]:.0%} of perfect foresight of {description}"
