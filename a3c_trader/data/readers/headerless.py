"""Inference of the columns of a headerless file from their values."""

import re
from itertools import pairwise, permutations

import numpy as np
import pandas as pd

from a3c_trader.data.readers.column_names import OHLC_COLUMNS
from a3c_trader.utils import UserError

type TextRows = list[list[str]]

DATE_PATTERN = re.compile(
    r"(?i)(\d{1,4}\s*[-./년]\s*(\d\d?|[a-z]{3})\s*[-./월]\s*\d{1,4}|\d\d? ?[a-z]{3,9} ?\d{4}"
    r"|([a-z]+, )?[a-z]{3,9}\.? \d\d?,? \d{4}|\d{8}[ T]\d+)(?!\d)[^;|\t]*"
    r"|(\d{6}|\d{8,19})(\.0+)?|\d{10}\.\d+"
)
FULL_DATE_PATTERN = re.compile(r"(19|20)\d\d[01]\d[0-3]\d.*|\d{10,}|.*\d\D+\d+\D+\d.*")
NUMBER_PATTERN = re.compile(r"(?i)[-+$€£¥₩▲▼(\s]*[\d.][\d.,'\s]*(e[-+]?\d+|[kmb%원€)])?")
MISSING_VALUE_PATTERN = re.compile(r"(?i)|null|nan|none|#?n/?a|-+")
TIME_PATTERN = re.compile(r"(?i)(오[전후] ?)?\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?")
CODE_PATTERN = re.compile(r"(?!TRUE|FALSE)(s[hz]\.?)?[A-Z0-9^][-A-Z0-9.=/:_]*")
# Provisional names of the numeric columns, from left to right. `infer_price_columns` corrects them.
DEFAULT_NUMERIC_COLUMNS = [
    *OHLC_COLUMNS,
    "volume",
    "column after the volume",
    "second column after the volume",
]
MAX_SAMPLE_ROWS = 5000
MIN_Z_SCORE = 2.5  # of the sign test that distinguishes the open from the close


def is_date(text: str) -> bool:
    return bool(DATE_PATTERN.fullmatch(text.strip()))


def infer_headerless_layout(
    rows_by_separator: dict[str, TextRows],
) -> tuple[str, int, dict[str, int]] | None:
    """Return (separator, index of the first data row, column indices), or None on failure.

    Numeric columns get the provisional names in `DEFAULT_NUMERIC_COLUMNS`.
    """
    dated_row_indices = {
        separator: [index for index, row in enumerate(rows) if find_date_index(row) is not None]
        for separator, rows in rows_by_separator.items()
    }
    separator = max(dated_row_indices, key=lambda candidate: len(dated_row_indices[candidate]))
    rows = rows_by_separator[separator]
    if not dated_row_indices[separator]:
        return None
    min_field_count = min(max(len(rows[index]) for index in dated_row_indices[separator]), 5)
    row_indices = [
        index for index in dated_row_indices[separator] if len(rows[index]) >= min_field_count
    ]
    previous_row = rows[row_indices[0] - 1] if row_indices[0] else []
    text_field_count = sum(bool(re.search(r"[^\W\d]", field)) for field in previous_row)
    if text_field_count >= max(min_field_count, 3):
        return None  # an unrecognized header, so the column order is unknown
    sample = pd.DataFrame([rows[index] for index in row_indices]).fillna("").map(str.strip)
    date_index = find_date_index(rows[row_indices[0]])
    assert date_index is not None
    # Include leading rows with missing or invalid prices, so that they are counted or reported.
    start_index = next(
        index
        for index, row in enumerate(rows)
        if index == row_indices[0]
        or (len(row) >= min_field_count and is_date("".join(row[date_index:][:1])))
    )
    return separator, start_index, classify_columns(sample.drop_duplicates(), date_index)


def find_date_index(row: list[str]) -> int | None:
    """Return the index of the date in `row`, or None if it is not a data row.

    A six-digit field before a full date is a code, not a YYMMDD date.
    """
    candidate_indices = [index for index, field in enumerate(row[:4]) if is_date(field)]
    if not candidate_indices:
        return None
    date_index = next(
        (index for index in candidate_indices if FULL_DATE_PATTERN.fullmatch(row[index].strip())),
        candidate_indices[0],
    )
    if date_index > candidate_indices[0] + 2:
        date_index = candidate_indices[0]
    has_number = any(NUMBER_PATTERN.fullmatch(field) for field in row[date_index + 1 :])
    return date_index if has_number else None


def classify_columns(sample: pd.DataFrame, date_index: int) -> dict[str, int]:
    """Return the indices of the date, time, code, name and numeric columns of `sample`."""
    column_indices = {"date": date_index}
    numeric_indices = []
    for index in sample.columns.drop(date_index):
        values = [value for value in sample[index] if not MISSING_VALUE_PATTERN.fullmatch(value)]
        number_count = sum(bool(NUMBER_PATTERN.fullmatch(value)) for value in values)
        is_numeric = 2 * number_count >= len(values)
        if values and index == date_index + 1 and has_time_column(sample, column_indices):
            column_indices["time"] = index
        elif (
            is_numeric
            and index > date_index
            and not any(re.fullmatch(r"0\d{5}", value) for value in values)
        ):
            numeric_indices.append(index)
        elif (
            values
            and not is_row_number_column(values)
            and not FULL_DATE_PATTERN.fullmatch(values[0])
        ):
            is_code = "code" not in column_indices and all(map(CODE_PATTERN.fullmatch, values))
            column_indices.setdefault("code" if is_code else "name", index)
    while numeric_indices and sample[numeric_indices[-1]].eq("").all():
        numeric_indices.pop()
    return column_indices | dict(zip(DEFAULT_NUMERIC_COLUMNS, numeric_indices, strict=False))


def is_row_number_column(values: list[str]) -> bool:
    return all(map(str.isdigit, values)) and all(
        abs(int(current) - int(previous)) == 1 for previous, current in pairwise(values)
    )


def has_time_column(sample: pd.DataFrame, column_indices: dict[str, int]) -> bool:
    """Return whether the column after the date in `sample` is a time of day.

    Digits without colons count as times if they distinguish the rows that have the same date.
    """
    values = sample[column_indices["date"] + 1]
    if TIME_PATTERN.fullmatch(values.iloc[0]):
        return True
    if not values.str.fullmatch(r"\d{1,6}").all():
        return False
    hhmmss = values.astype(int)
    hhmmss *= 1 if values.str.len().max() > 4 or hhmmss.max() > 2400 else 100
    if ((hhmmss > 240000) | (hhmmss // 100 % 100 > 59) | (hhmmss % 100 > 59)).any():
        return False
    label_indices = [index for index in sample if sample[index].str.match(r"[^\W\d]").all()]
    row_keys = sample[list({*column_indices.values(), *label_indices})]
    if not row_keys.duplicated().any():
        return bool((hhmmss == 0).all())
    # Korean codes also parse as HHMMSS, but they repeat every day and are not whole minutes.
    if values.duplicated().any() and not (hhmmss % 100).isin((0, 59)).all():
        return False
    return not row_keys.assign(clock=hhmmss).duplicated().any()


def infer_price_columns(rows: pd.DataFrame, source: str) -> pd.DataFrame:
    """Replace the provisional column names of `rows` with names inferred from the values.

    Numeric columns that cannot be identified are dropped. `source` is used in the error message.
    """
    numeric_columns = [name for name in DEFAULT_NUMERIC_COLUMNS if name in rows]
    if len(numeric_columns) == 1:
        return rows.rename(columns={numeric_columns[0]: "close"})
    ohlc_order = None
    if len(numeric_columns) >= len(OHLC_COLUMNS):
        is_complete = rows[OHLC_COLUMNS].fillna(0).ne(0).all(axis=1)
        sample = rows.loc[is_complete, numeric_columns].sort_index(kind="stable")
        has_range = sample[OHLC_COLUMNS].max(axis=1) > sample[OHLC_COLUMNS].min(axis=1)
        nonflat_bars = sample[has_range]
        sample = (nonflat_bars if len(nonflat_bars) else sample).tail(MAX_SAMPLE_ROWS)
        ohlc_order = (
            infer_ohlc_order(sample[OHLC_COLUMNS].to_numpy()) if len(nonflat_bars) else OHLC_COLUMNS
        )
    if ohlc_order is None:
        raise UserError(
            f"{source} has no header, and the column order cannot be inferred from its values. "
            "Add a header row with names such as date, open, high, low, close, volume."
        )
    name_mapping = dict(zip(OHLC_COLUMNS, ohlc_order, strict=True))
    name_mapping |= infer_trailing_columns(
        sample.rename(columns=name_mapping), numeric_columns[len(OHLC_COLUMNS) :]
    )
    unidentified_columns = [name for name in numeric_columns if name not in name_mapping]
    return rows.drop(columns=unidentified_columns).rename(columns=name_mapping)


def infer_ohlc_order(prices: np.ndarray) -> list[str] | None:
    """Return the column names of `prices`, of shape (bars, 4), or None if they are ambiguous.

    The high and the low bound the other two columns. Of those, the open is the one nearer to the
    other's previous value, according to a sign test.
    """
    is_row_maximum = prices.max(axis=1) == prices.T
    is_row_minimum = prices.min(axis=1) == prices.T
    default_high_low = (1, 2)
    valid_fractions = {
        (high_index, low_index): (is_row_maximum[high_index] & is_row_minimum[low_index]).mean()
        for high_index, low_index in (default_high_low, *permutations(range(4), 2))
    }
    high_index, low_index = max(valid_fractions, key=valid_fractions.__getitem__)
    open_index, close_index = (index for index in range(4) if index not in (high_index, low_index))
    opens = prices[:, open_index]
    closes = prices[:, close_index]
    median_range = np.median(prices[:, high_index] - prices[:, low_index])
    is_range_plausible = median_range < np.median(abs(closes)) / 2
    if valid_fractions[high_index, low_index] < 0.8 or not is_range_plausible:
        return None

    gaps = abs(opens[1:] - closes[:-1])
    swapped_gaps = abs(closes[1:] - opens[:-1])
    signs = np.sign(swapped_gaps - gaps)
    z_score = signs.sum() / np.sqrt(np.count_nonzero(signs) or 1)
    has_smaller_swapped_gaps = swapped_gaps.sum() < 0.8 * gaps.sum()
    has_both_directions = (opens < closes).any() and (opens > closes).any()
    if z_score <= -MIN_Z_SCORE and has_smaller_swapped_gaps and has_both_directions:
        open_index, close_index = close_index, open_index
    elif (high_index, low_index) == default_high_low:
        if z_score <= -MIN_Z_SCORE or has_smaller_swapped_gaps:
            return None
    elif z_score < MIN_Z_SCORE or not has_both_directions:
        return None
    ohlc_indices = (open_index, high_index, low_index, close_index)
    return [name for _, name in sorted(zip(ohlc_indices, OHLC_COLUMNS, strict=True))]


def infer_trailing_columns(bars: pd.DataFrame, columns: list[str]) -> dict[str, str]:
    """Map at most one of `columns` to "volume" and one to "adj_close", by their values in `bars`.

    Other columns, such as a VWAP or the daily change, are omitted.
    """
    column_by_name: dict[str, str] = {}
    closes = bars["close"]
    median_relative_range = ((bars["high"] - bars["low"]) / closes.abs()).median()
    for column in columns:
        values = bars[column].where(bars[column] != 0)
        value_changes = values.pct_change().abs()
        ratio_changes = (values / closes).pct_change().abs()
        is_proportional = (ratio_changes < value_changes / 2)[value_changes > 0].mean() > 0.5
        is_within_range = values.between(bars["low"], bars["high"])[values.notna()].mean() > 0.9
        if is_within_range and not (
            is_proportional and ratio_changes.median() < median_relative_range / 20
        ):
            continue
        if is_proportional:
            # A column after the volume may be the market capitalization, far above the close.
            if "volume" not in column_by_name or (values / closes).median() < 1.001:
                column_by_name.setdefault("adj_close", column)
        elif not (values < 0).mean() > 0.1:
            column_by_name.setdefault("volume", column)
    return {column: name for name, column in column_by_name.items()}
