"""The reader of all price and funding files, configured by tables of column aliases."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from a3c_trader.data.readers.column_names import (
    FUNDING_COLUMN_ALIASES,
    OHLC_COLUMNS,
    PRICE_COLUMN_ALIASES,
    TEXT_COLUMNS,
    match_accounting_columns,
)
from a3c_trader.data.readers.company_columns import read_company_columns
from a3c_trader.data.readers.dates import parse_dates
from a3c_trader.data.readers.headerless import DEFAULT_NUMERIC_COLUMNS, infer_price_columns
from a3c_trader.data.readers.layout import ColumnSpec
from a3c_trader.data.readers.numbers import map_unique_values, parse_numbers
from a3c_trader.data.readers.signs import has_direction_signs
from a3c_trader.data.readers.table import (
    LineError,
    Table,
    convert_frame_to_table,
    get_existing_columns,
    get_text_columns,
    read_table,
)
from a3c_trader.data.symbol_matching import select_code_rows
from a3c_trader.data.symbols import KOREAN_CODE_PATTERN
from a3c_trader.settings.data import SourceSettings
from a3c_trader.utils import UserError, decode_surrogates

log = logging.getLogger("a3c_trader")

MAX_INVALID_LINE_COUNT = 20  # per table; each requires parsing the whole table again
SPLIT_RATIO_PATTERN = r"(?i)^\s*(\d*[.,]?\d+)(?:\s*(?:[:/]|-?for-?)\s*(\d*[.,]?\d+))?\s*$"


def load_price_table(source: Path | pd.DataFrame, settings: SourceSettings, code: str) -> Table:
    """Load the unparsed price table of `source`.

    `code` is used to select rows and columns only if the user specified it explicitly.
    """
    if isinstance(source, pd.DataFrame):
        is_explicit = bool(settings.code)
    else:
        is_explicit = (
            not settings.data or bool(settings.code) or code != decode_surrogates(source.stem)
        )
    return load_table(
        source, ColumnSpec(PRICE_COLUMN_ALIASES, "close", code if is_explicit else None)
    )


def load_table(source: Path | pd.DataFrame, spec: ColumnSpec) -> Table:
    """Load the columns in `spec` from `source`, without parsing their text."""
    if isinstance(source, pd.DataFrame):
        table = convert_frame_to_table(source, "The DataFrame", spec)
    else:
        table = read_table(source, spec)
    return add_accounting_columns(table) if spec.aliases is PRICE_COLUMN_ALIASES else table


def add_accounting_columns(table: Table) -> Table:
    """Return `table` with its dividend, funding and marcap columns among the parsed fields.

    They also remain extra fields, so that --features can name them.
    """
    headers = match_accounting_columns(list(table.extra_fields))
    columns = {
        name: table.extra_fields[header]
        for name, header in headers.items()
        if table.extra_fields[header].dtype != bool
    }
    return replace(table, fields=table.fields.assign(**columns)) if columns else table


def parse_prices(
    table: Table,
    settings: SourceSettings,
    code: str,
    market_type: str | None,
    is_universe: bool = False,
) -> tuple[pd.DataFrame, int]:
    """Return the raw prices of `code` in the row order of `table`, and the empty row count.

    If `is_universe`, a line with an invalid value is dropped.
    """
    rows, empty_row_count = parse_code_rows(table, settings, is_universe)
    rows = normalize_signs_and_splits(rows, has_plus_prefix(table), code, market_type)
    if not table.has_header:
        rows = infer_price_columns(rows, table.source)
    if is_universe and (columns := read_company_columns(table, rows, settings.decimal)):
        rows = rows.assign(**columns)
    return rows, empty_row_count


def has_plus_prefix(table: Table) -> bool:
    """Return whether any price in `table` starts with "+"."""
    text_columns = get_text_columns(table.fields, OHLC_COLUMNS).values()
    return any(column.astype("str").str.startswith("+").any() for column in text_columns)


def normalize_signs_and_splits(
    rows: pd.DataFrame, has_plus_signs: bool, code: str, market_type: str | None
) -> pd.DataFrame:
    """Remove direction signs from the prices in `rows`, and parse the split column as ratios."""
    is_korean = market_type in ("krx", "krx_etf") or bool(KOREAN_CODE_PATTERN.match(code))
    if has_direction_signs(rows, has_plus_signs, is_korean):
        rows = rows.assign(**rows.filter(OHLC_COLUMNS).abs())
    if "split" in rows:
        rows["split"] = map_unique_values(parse_split_ratios, rows["split"].astype("str"))
        # Splits are rare, so a column with many has another meaning, such as a cumulative factor.
        if (~rows["split"].fillna(1).isin((0, 1))).sum() > max(len(rows) / 10, 3):
            rows = rows.drop(columns="split")
    return rows


def parse_split_ratios(text: pd.Series) -> pd.Series:
    """Parse `text` such as 1.5, 3:2 or 3-for-2 as new shares per old share."""
    operands = text.str.replace(",", ".").str.extract(SPLIT_RATIO_PATTERN).astype(float)
    return operands[0] / operands[1].fillna(1).where(operands[1] != 0)


def parse_code_rows(
    table: Table, settings: SourceSettings, is_universe: bool = False
) -> tuple[pd.DataFrame, int]:
    """Return the result of `parse_rows` for `table.code`, and the count of rows without numbers."""
    all_fields, blank_row_count = drop_non_data_rows(table)
    code_fields = select_code_rows(all_fields, table.code, table.source)
    parse = parse_valid_rows if is_universe else parse_rows
    rows = parse(replace(table, fields=code_fields), settings)
    empty_row_count = len(code_fields) - len(rows)
    if len(code_fields) == len(all_fields):  # otherwise the blank rows may belong to other codes
        empty_row_count += blank_row_count
    return rows, empty_row_count


def drop_non_data_rows(table: Table) -> tuple[pd.DataFrame, int]:
    """Return `table.fields` without annotation rows and blank rows, and the blank row count."""
    numeric_columns = [name for name in table.fields if name not in TEXT_COLUMNS]
    is_annotation = detect_annotation_rows(table, numeric_columns)
    is_blank = (
        np.logical_and.reduce([table.fields[name].isna().to_numpy() for name in numeric_columns])
        & ~is_annotation
    )
    return drop_masked_rows(table.fields, is_annotation | is_blank), int(is_blank.sum())


def drop_masked_rows(rows: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """Return `rows[~mask]`, skipping the slow copy in the common case that `mask` is all false."""
    return rows[~mask] if mask.any() else rows


def parse_valid_rows(table: Table, settings: SourceSettings) -> pd.DataFrame:
    """Return `parse_rows` of `table` without its invalid lines, if they are few, and warn."""
    errors: list[LineError] = []
    while True:
        try:
            rows = parse_rows(table, settings)
            break
        except LineError as error:
            errors.append(error)
            is_valid = table.fields.index != error.line_number
            if len(errors) > MAX_INVALID_LINE_COUNT or is_valid.sum() <= len(errors):
                raise errors[0] from None
            table = replace(table, fields=table.fields[is_valid])
    if errors:
        log.warning(f"{errors[0]} Dropped {len(errors):,} such lines.")
    return rows


def parse_rows(table: Table, settings: SourceSettings) -> pd.DataFrame:
    """Parse the rows of `table` that contain numbers, indexed by date and with a "line" column."""
    fields = table.fields
    numeric_columns = [name for name in fields if name not in TEXT_COLUMNS]
    numbers = parse_numbers(table, numeric_columns, settings.decimal)
    is_empty = numbers.isna().to_numpy().all(1)
    if is_empty.all():
        raise UserError(f"{table.source} has no rows of numbers under its header. Export it again.")
    dates = parse_dates(
        replace(table, fields=drop_masked_rows(fields, is_empty)), settings.date_order
    )
    text_columns = get_existing_columns(fields, ["split", "contract", "name"])
    rows = drop_masked_rows(numbers.assign(**text_columns), is_empty)
    return rows.reset_index(names="line").set_axis(pd.DatetimeIndex(dates, name="date"))


def detect_annotation_rows(table: Table, numeric_columns: list[str]) -> np.ndarray:
    """Return a mask of the ticker rows, repeated headers, totals and footnotes in `table`."""
    dates = table.fields["date"]
    has_no_date = dates.isna()
    if dates.dtype.kind == "O":
        has_no_date |= ~dates.astype("str").str.contains(r"\d")
    if not has_no_date.any():
        return has_no_date.to_numpy()
    # A complete numeric row with a blank date is an error. Keep it, so `parse_dates` reports it.
    undated_rows = table.fields.loc[dates.isna(), numeric_columns].dropna()
    is_number = undated_rows.map(
        lambda value: bool(re.fullmatch(r"[-+$.,\s]*\d[\d.,\s]*", str(value)))
    )
    is_complete = is_number.astype(bool).all(axis=1).reindex(dates.index, fill_value=False)
    return (has_no_date & ~is_complete).to_numpy(bool)


def read_funding_file(path: Path, settings: SourceSettings, code: str | None = None) -> pd.Series:
    """Read the funding rates of `code` from `path`, as fractions indexed by payment time."""
    table = read_table(path, ColumnSpec(FUNDING_COLUMN_ALIASES, "rate", code))
    rows, _ = parse_code_rows(table, settings)
    # In a headerless file, the rate is the first numeric column.
    rows = rows.rename(columns={DEFAULT_NUMERIC_COLUMNS[0]: "rate"})
    if (is_outlier := rows["rate"].abs() > 0.1).any():
        row = rows[is_outlier].iloc[0]
        raise UserError(
            f"{path.name}, line {row['line']:.0f}: a funding rate of {row['rate']:g} is not "
            "plausible. Write rates as fractions (0.0001) or with a percent sign (0.01%)."
        )
    # Exchange timestamps lag the scheduled payment time by a few milliseconds.
    rates = rows["rate"].set_axis(rows.index.round("min")).sort_index()
    return rates[~rates.index.duplicated()]
