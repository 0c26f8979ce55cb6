"""A user's exposures, weights or scores, aligned with the tested bars."""

from typing import NamedTuple

import bottleneck
import numpy as np
import pandas as pd

from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_simulator import KEEP_DRIFT, REBALANCE, REBALANCE_OUTSIDE_BAND
from a3c_trader.backtesting.rule_dates import find_decision_rows, parse_rule_dates
from a3c_trader.backtesting.schedule import compute_row_schedule
from a3c_trader.data.prices import PriceData
from a3c_trader.data.rolling import shift_values
from a3c_trader.data.symbol_matching import format_code_list, normalize_code
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError


class AlignedTable(NamedTuple):
    """A rule's table on the dates of a panel.

    Attributes:
        values: The latest row on each date, by code of the universe, with NaN for a blank.
        has_row: Whether a row takes effect on each date.
        had_row: By date and code of the panel, whether one did on the code's previous session.
        is_closed: By date and code of the panel, whether the code's market is closed.
    """

    values: np.ndarray
    has_row: np.ndarray
    had_row: np.ndarray
    is_closed: np.ndarray

    def select_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return `values` in the panel's `columns`.

        In a table with a row for every session, a blank for a closed market repeats the last value.
        """
        values = self.values[:, columns]
        is_repeated = np.isnan(values) & self.is_closed & self.had_row
        return forward_fill(values, is_repeated | ~self.has_row[:, None])


def forward_fill(table: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return `table` with each element where `is_missing` replaced by the one above it."""
    if not is_missing.any():
        return table
    source_rows = np.maximum.accumulate(~is_missing * np.arange(len(table))[:, None])
    return np.take_along_axis(table, source_rows, 0)


def align_exposure(
    exposure: pd.Series, prices: PriceData, test_rows: range, leverage: float, settings: Settings
) -> np.ndarray:
    """Return `exposure` forward-filled onto the bars up to the last of `test_rows`.

    It is 0 before its first value.
    """
    dates = prices.dates[: test_rows.stop]
    timestamps = parse_rule_dates(exposure.index, prices, settings.source.calendar)
    try:
        values = pd.Series(exposure.to_numpy(float, na_value=np.nan), timestamps)
        values = values.dropna().sort_index()
    except TypeError, ValueError:
        raise UserError(
            "An exposure is a number, such as 1 for long and -0.5 for half short."
        ) from None
    if values.index.has_duplicates:
        date = format_timestamp(values.index[values.index.duplicated()][0])
        raise UserError(f"The exposure has several values for {date}. Keep one for each bar.")
    if (is_too_large := values.abs() > leverage * (1 + 1e-9)).any():
        date = format_timestamp(is_too_large.idxmax())
        raise UserError(
            f"The exposure is {values[is_too_large].iloc[0]:g} on {date}. "
            f"Use fractions of equity from -{leverage:g} to {leverage:g}, or raise leverage."
        )
    first_date = dates[test_rows.start]
    last_date = dates[test_rows.stop - 1]
    if (
        values.empty
        or values.index[0] > last_date
        or (len(values) > 1 and values.index[-1] < first_date)
    ):
        raise UserError(
            f"The exposure has no value in the tested bars, {format_timestamp(first_date)} to "
            f"{format_timestamp(last_date)}. Extend it, or change holdout."
        )
    decision_rows = find_decision_rows(values.index, dates)
    value_counts = decision_rows.searchsorted(np.arange(len(dates)), "right")
    return np.append(0, values)[value_counts]


def align_table(table: pd.DataFrame, panel: MarketPanel, settings: Settings) -> AlignedTable:
    """Return `table` on the dates of `panel`. A missing or all-NaN date is forward-filled."""
    universe = panel.universe
    rows = panel.rows
    columns = [universe.code_indices.get(normalize_code(str(code)), -1) for code in table]
    unknown_codes = [str(code) for code, column in zip(table, columns, strict=True) if column < 0]
    if unknown_codes:
        raise UserError(
            f"The universe has no code {format_code_list(unknown_codes)}. "
            "Name the table's columns by code."
        )
    if len(set(columns)) < len(columns):
        raise UserError("Two of the table's columns are the same code. Keep one.")
    try:
        table = table.astype(float).dropna(how="all")
    except TypeError, ValueError:
        raise UserError("Each weight or score is a number, such as 0.02.") from None
    row_numbers = pd.Series(np.arange(1.0, len(table) + 1), table.index)
    indices = align_exposure(row_numbers, universe, rows, np.inf, settings)[rows.start :]
    values = np.full((len(rows), len(universe.price_series)), np.nan)
    values[:, columns] = np.vstack([np.full(len(columns), np.nan), table])[indices.astype(int)]
    has_row = np.diff(indices, prepend=-1) != 0
    is_closed = universe.listings.get_closed_mask(rows, panel.columns)
    had_row = forward_fill(np.tile(has_row[:, None], len(panel.columns)), is_closed)
    return AlignedTable(values, has_row, shift_values(had_row, fill_value=False), is_closed)


def align_scores(table: pd.DataFrame, panel: MarketPanel, settings: Settings) -> np.ndarray:
    """Return the scores in `table` on the dates and codes of `panel`, with NaN for no score."""
    aligned = align_table(table, panel, settings)
    if np.isinf(aligned.values).any():
        raise UserError("A score is infinite. Replace it with a finite number, or with NaN.")
    return aligned.select_columns(panel.columns)


def align_weights(
    table: pd.DataFrame, panel: MarketPanel, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights in `table` on the dates and codes of `panel`, and their drift policies.

    Only the dates of `table` are traded. An unchanged weight has a no-trade band if the previous
    session had a row too, or if `band` is among the given `settings`. A row between two
    rebalances takes effect at the next one.
    """
    aligned = align_table(table, panel, settings)
    validate_weights(np.where(np.isnan(aligned.values), 0, aligned.values), panel, settings)
    weights = np.nan_to_num(aligned.select_columns(panel.columns))
    has_band = aligned.had_row | ("band" in settings.explicit_names)
    has_band &= weights == shift_values(weights)
    policies = np.where(has_band, REBALANCE_OUTSIDE_BAND, REBALANCE)
    policies[~aligned.has_row] = KEEP_DRIFT
    is_rebalance = compute_row_schedule(panel.universe.calendar, panel.rows, panel.execution)
    if not is_rebalance.all():
        rows = np.flatnonzero(is_rebalance)
        period_starts = np.append(0, rows[:-1] + 1)
        policies[rows] = np.minimum.reduceat(policies[: rows[-1] + 1], period_starts)
    return weights, policies


def is_constant_rule(values: np.ndarray, is_eligible: np.ndarray) -> bool:
    """Return whether each code keeps one of `values` where eligible, from the first nonzero row."""
    values = np.nan_to_num(values)
    first_row = values.any(1).argmax()
    values = np.where(is_eligible, values, np.nan)[first_row:]
    return not (bottleneck.nanmax(values, 0) > bottleneck.nanmin(values, 0)).any()


def validate_weights(weights: np.ndarray, panel: MarketPanel, settings: Settings) -> None:
    gross_weights = abs(weights).sum(1)
    if (is_too_large := gross_weights > panel.leverage * (1 + 1e-6)).any():
        date = format_timestamp(panel.dates[is_too_large][0])
        raise UserError(
            f"The weights add up to {gross_weights[is_too_large][0]:g} on {date}. "
            f"The maximum sum of their absolute values is {panel.leverage:g}. Scale them, "
            'raise leverage, or pass signal="scores".'
        )
    has_short = (weights < 0).any(1)
    if settings.account.long_only and not panel.universe.is_derivative and has_short.any():
        raise UserError(
            f"A weight is negative on {format_timestamp(panel.dates[has_short][0])}, but the "
            "account is long only. Clip the weights at 0, or leave out long_only."
        )
    if panel.is_market_neutral and not (has_short & (weights > 0).any(1)).any():
        raise UserError(
            "market_neutral needs positive and negative weights on one date, and no tested date "
            'has both. Subtract each date\'s mean, or pass signal="scores".'
        )
