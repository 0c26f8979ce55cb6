"""Convert the raw price rows of a source to sorted, validated and adjusted bars."""

import logging
from collections.abc import Mapping
from functools import reduce

import numpy as np
import pandas as pd

from a3c_trader.data import adjustments, rolling
from a3c_trader.data.back_adjustment import AdjustmentOptions, adjust_prices
from a3c_trader.data.bar_table import BarTable, build_frame
from a3c_trader.data.base_prices import apply_base_prices, has_base_prices
from a3c_trader.data.corporate_actions import drop_neutral_columns
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.outliers import PRICE_COLUMNS, format_bar_location, validate_prices
from a3c_trader.data.readers.company_columns import COMPANY_COLUMNS
from a3c_trader.data.symbols import is_index_or_currency
from a3c_trader.data.timestamps import DAY, find_row_range, format_timestamp, infer_bar_interval
from a3c_trader.data.volume import compute_volume_columns
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

# A bar's line number in its file, and its row index among the rows of several files.
LOCATION_COLUMNS = ["line", "place"]
OUTPUT_COLUMNS = [*PRICE_COLUMNS, "volume", "raw_close", "real_close", "halted", "traded", "roll"]
OUTPUT_COLUMNS += ["funding", "assumed_rolls", "assumed_carry", *COMPANY_COLUMNS]
MIN_WEEKLY_INTERVAL = 4 * DAY
ZERO_CROSSING_BARS = 11  # a futures close of 0 is a price this soon after a negative one


class NoBarsError(UserError):
    """Raised when a valid source has no bars in the requested date range."""


def clean_bars(
    rows: BarTable | pd.DataFrame,
    source: str,
    code: str,
    market_type: str,
    date_range: tuple[str | None, str | None],
    declared_splits: Mapping[pd.Timestamp, float],
    is_adjusted: bool = False,
    empty_row_count: int = 0,
    *,
    is_universe: bool = False,
    skip_applied_splits: bool = False,
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Sort, repair and adjust `rows`. Return the bars and their `LOCATION_COLUMNS`.

    Data errors raise UserError only inside `date_range`; earlier bars are only feature warm-up.
    If `is_universe`, an invalid row is repaired or dropped instead, because leaving out the code
    would change its earlier dates. With `skip_applied_splits`, one of `declared_splits` that the
    prices do not show is skipped. The `traded` column is in the units of the adjusted prices, or
    NaN if unknown.
    """
    rows = rows if isinstance(rows, BarTable) else BarTable.from_frame(rows)
    is_derivative = market_type in DERIVATIVE_MARKET_TYPES
    is_negative_missing = is_universe and market_type != "futures"
    has_price = compute_valid_close_mask(rows, market_type, source, is_negative_missing)
    if dropped_count := empty_row_count + np.count_nonzero(~has_price):
        log.info(f"{source}: dropped {dropped_count:,} rows without a price.")
    if not has_price.any():
        raise UserError(f"{source} has no row with a closing price. Export it again.")
    bars = sort_and_deduplicate_rows(
        rows if has_price.all() else rows.select_rows(has_price), source, date_range, is_universe
    )
    if is_last_period_incomplete(bars.index):
        log.info(
            f"{source}: dropped {format_timestamp(bars.index[-1])}, an unfinished week or month."
        )
        bars = bars.select_rows(slice(-1))
    if not (row_range := find_row_range(bars.index, *date_range)):
        start_date, end_date = date_range
        raise NoBarsError(
            f"{source} runs from {format_timestamp(bars.index[0])} "
            f"to {format_timestamp(bars.index[-1])}, and has no bars "
            f"from {start_date or 'its start'} to {end_date or 'its end'}. Change the dates."
        )
    columns = dict(bars.columns)
    columns.pop("dividend" if is_derivative else "funding", None)
    for name in columns.keys() & {"dividend", "funding"}:
        columns[name] = add_unpriced_payments(bars, rows.select_rows(~has_price), name)
    if is_negative_missing:
        columns |= mask_negative_prices(columns, source)
    elif not is_derivative:
        validate_nonnegative_prices(bars, columns, row_range, source)
    columns = fill_missing_values(columns, source, has_real_volume=not is_index_or_currency(code))
    bars = BarTable(columns, bars.index)
    is_exchange_data = has_base_prices(bars)  # official records have no outliers
    prices = {name: columns[name] for name in PRICE_COLUMNS}
    if not is_exchange_data:
        prices = validate_prices(
            bars, row_range, code, market_type, is_adjusted, source, is_universe
        )
        if is_universe:
            columns |= discard_outlier_quotes(columns, prices)
    price_arrays = list(prices.values())
    prices |= {"high": reduce(np.maximum, price_arrays), "low": reduce(np.minimum, price_arrays)}
    bars = BarTable(columns | prices | {"roll": np.zeros(len(bars), bool)}, bars.index)

    if is_exchange_data:
        actions = apply_base_prices(bars)
    else:
        actions = adjust_prices(
            bars,
            row_range,
            code,
            market_type,
            adjustments.map_splits_to_rows(bars, declared_splits),
            adjustments.map_splits_to_rows(bars, get_recorded_splits(rows)),
            AdjustmentOptions(is_adjusted, is_universe, skip_applied_splits),
            source,
        )
    columns = bars.select_columns(OUTPUT_COLUMNS) | drop_neutral_columns(actions)
    return build_frame(columns, bars.index), bars.select_columns(LOCATION_COLUMNS)


def mask_negative_prices(columns: Mapping[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
    """Return the price `columns` that have negative values, with NaN in their place, and warn."""
    names = [name for name in PRICE_COLUMNS if name in columns and (columns[name] < 0).any()]
    if names:
        log.warning(
            f"{source}: a negative {names[0]} is treated as missing. Futures need --market."
        )
    return {name: np.where(columns[name] < 0, np.nan, columns[name]) for name in names}


def add_unpriced_payments(bars: BarTable, unpriced_rows: BarTable, name: str) -> np.ndarray:
    """Return the column `name` of `bars`, with each of `unpriced_rows` added to the next bar."""
    values = bars[name]
    if not len(unpriced_rows):
        return values
    payments = pd.Series(unpriced_rows[name], unpriced_rows.index)
    payments = payments[~payments.index.isin(bars.index)].fillna(0.0)
    totals = np.bincount(bars.index.searchsorted(payments.index), payments, len(bars) + 1)[:-1]
    return np.where(totals != 0, np.nan_to_num(values) + totals, values)


def discard_outlier_quotes(
    columns: Mapping[str, np.ndarray], repaired_prices: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the `columns` that change so that no outlier is a quoted close or a fill's price."""
    closes = repaired_prices["close"]
    changes = {
        "raw_close": closes,
        "halted": columns["halted"] | (repaired_prices["open"] != columns["open"]),
    }
    if "adj_close" in columns:
        changes["adj_close"] = np.where(closes == columns["close"], columns["adj_close"], np.nan)
    return changes


def compute_valid_close_mask(
    rows: BarTable, market_type: str, source: str, is_negative_missing: bool
) -> np.ndarray:
    """Return a mask of the `rows` that have a close.

    A close of 0 means missing, except where a futures series crosses zero.
    """
    closes = rows["close"]
    if is_negative_missing:
        closes = mask_negative_prices({"close": closes}, source).get("close", closes)
    has_price = abs(closes) > 0
    if market_type == "futures" and (closes == 0).any():
        order = np.argsort(rows.index, kind="stable")
        lows = np.fmin(closes, rows["low"]) if "low" in rows else closes
        is_near_zero = np.zeros(len(rows), bool)
        is_near_zero[order] = rolling.compute_min(lows[order], ZERO_CROSSING_BARS) < 0
        other_prices = pd.DataFrame(rows.select_columns(PRICE_COLUMNS[:3]), rows.index)
        is_zero_valid = (other_prices.any(axis=1) | other_prices.empty) & is_near_zero
        has_price |= (closes == 0) & is_zero_valid.to_numpy()
    return has_price


def sort_and_deduplicate_rows(
    rows: BarTable, source: str, date_range: tuple[str | None, str | None], is_universe: bool
) -> BarTable:
    """Return `rows` sorted, one per date. Raise UserError for conflicting rows in `date_range`.

    If `is_universe`, the dates of conflicts are dropped, unless they are the majority.
    """
    timestamps = rows.index.asi8
    if (timestamps[1:] > timestamps[:-1]).all():
        return rows
    if not rows.index.is_monotonic_increasing:
        log.info(f"{source}: sorted the rows by date.")
        rows = rows.select_rows(np.argsort(timestamps, kind="stable"))
    if rows.index.is_unique:
        return rows
    compared_rows = rows.to_frame().drop(
        columns=[*LOCATION_COLUMNS, *COMPANY_COLUMNS], errors="ignore"
    )
    is_duplicate = compared_rows.reset_index().duplicated().to_numpy()
    if is_duplicate.any():
        log.info(f"{source}: dropped {is_duplicate.sum():,} exact duplicates.")
    rows = rows.select_rows(~is_duplicate)
    row_range = find_row_range(rows.index, *date_range)
    selected_dates = rows.index[row_range.start : row_range.stop]
    if (is_conflict := selected_dates.duplicated()).any():
        date = selected_dates[is_conflict][0]
        is_unique = ~rows.index.duplicated(keep=False)
        if is_universe and is_unique.mean() > 0.5:
            log.warning(
                f"{source}: dropped the dates that have two different bars, "
                f"from {format_timestamp(date)} on."
            )
            return rows.select_rows(is_unique)
        lines = rows["line"][rows.index == date][:2] if "line" in rows else "?"
        line_numbers = " and ".join(map(str, lines))
        raise UserError(
            f"{source} has two different bars for {format_timestamp(date)} (lines {line_numbers}). "
            "Delete the incorrect row, or choose dates that exclude it."
        )
    return rows.select_rows(~rows.index.duplicated())


def is_last_period_incomplete(dates: pd.DatetimeIndex) -> bool:
    """Return whether weekly or monthly `dates` end with a partial bar dated on the export day."""
    if len(dates) < 5 or infer_bar_interval(dates.values[-60:]) < MIN_WEEKLY_INTERVAL:
        return False
    previous_dates = dates[-60:-1]
    last_date = dates[-1]
    interval_days = previous_dates.to_series().diff().dt.days[1:]
    last_interval_days = (last_date - previous_dates[-1]).days
    if interval_days.between(5, 9).mean() >= 0.8:
        # Holidays also shift a timestamp, but not onto the median weekday or into the same week.
        median_weekday = np.median(previous_dates.day_of_week)
        is_early = last_interval_days <= 5 and last_date.day_of_week != median_weekday
        return is_early or last_date.to_period("W") == previous_dates[-1].to_period("W")
    if interval_days.between(25, 36).mean() >= 0.8:
        is_month_end_dated = np.median(previous_dates.day) >= 27
        is_early = is_month_end_dated and last_date.days_in_month - last_date.day > 4
        return is_early or last_date.to_period("M") == previous_dates[-1].to_period("M")
    return False


def validate_nonnegative_prices(
    bars: BarTable, columns: Mapping[str, np.ndarray], row_range: range, source: str
) -> None:
    """Raise UserError if a price in `columns` is negative within `row_range`."""
    min_prices = np.fmin.reduce([columns[name] for name in PRICE_COLUMNS if name in columns])
    if (is_negative := min_prices[row_range.start : row_range.stop] < 0).any():
        location = format_bar_location(bars, row_range.start + is_negative.argmax())
        raise UserError(
            f"{source} has a negative price on {location}. "
            "Correct the row, or use --market futures if these are futures."
        )


def fill_missing_values(
    raw_columns: Mapping[str, np.ndarray], source: str, has_real_volume: bool
) -> dict[str, np.ndarray]:
    """Return `raw_columns` with missing prices filled, plus the volume columns and `raw_close`."""
    closes = raw_columns["close"]
    columns = dict(raw_columns)
    missing_masks = []
    for name in PRICE_COLUMNS[:3]:
        prices = columns[name] if name in columns else np.zeros(len(closes))
        missing_masks.append(~(abs(prices) > 0))
        # A missing open is filled with the same bar's close. The previous close would let an agent
        # trade at the price that it has just observed.
        columns[name] = np.where(missing_masks[-1], closes, prices)
    if 2 * np.count_nonzero(columns["high"] < columns["low"]) > len(closes):
        raise UserError(
            f"In {source} most highs are below their lows. "
            "Give it a header row that names date, open, high, low, close and volume."
        )
    is_close_only = reduce(np.logical_and, missing_masks)
    columns |= compute_volume_columns(columns, is_close_only, has_real_volume)
    if halted_count := np.count_nonzero(columns["halted"]):
        log.info(
            f"{source}: {halted_count:,} bars are halts or had no trades, "
            "so no order is filled on them."
        )
    if is_close_only.all():
        log.info(f"{source} has closes alone, so each order is filled at the next bar's close.")
    elif filled_count := np.count_nonzero(
        reduce(np.logical_or, missing_masks) & ~columns["halted"]
    ):
        log.info(
            f"{source}: the close replaces a missing open, high or low in {filled_count:,} bars."
        )
    return columns | {"raw_close": closes}


def get_recorded_splits(rows: BarTable) -> dict[pd.Timestamp, float]:
    """Return the ratios in the `split` column of `rows` by date, including rows without prices."""
    if "split" not in rows:
        return {}
    ratios = pd.Series(rows["split"], rows.index)
    return ratios[np.isfinite(ratios) & (ratios > 0) & (ratios != 1)].to_dict()
