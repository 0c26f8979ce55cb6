"""Parsing of long-format tables (one row per date and code), and their grouping by code."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.currencies import find_currency_column
from a3c_trader.data.readers.column_names import OHLC_COLUMNS, find_market_cap_header
from a3c_trader.data.readers.company_columns import read_company_columns
from a3c_trader.data.readers.custom_columns import CustomColumns
from a3c_trader.data.readers.price_file import (
    drop_masked_rows,
    drop_non_data_rows,
    has_plus_prefix,
    normalize_signs_and_splits,
    parse_valid_rows,
)
from a3c_trader.data.readers.table import Table
from a3c_trader.data.symbol_matching import (
    CODE_COLUMNS,
    find_code_labels,
    normalize_code,
    standardize_code,
)
from a3c_trader.settings import Settings
from a3c_trader.settings.data import SourceSettings

ILLIQUID_EXCHANGE = "KONEX"
NAME_SAMPLE_SIZE = 20


class ParseOptions(NamedTuple):
    """Everything besides a table that `parse_long_table` depends on.

    Attributes:
        features: The custom columns to retain, besides all numeric ones if `keeps_unused_columns`.
    """

    decimal: str | None
    date_order: str | None
    keeps_illiquid_exchange: bool
    features: tuple[str, ...]
    keeps_unused_columns: bool

    @classmethod
    def from_settings(cls, settings: Settings, keeps_unused_columns: bool) -> ParseOptions:
        source = settings.source
        has_members = bool(settings.universe.members)
        features = settings.inputs.features
        return cls(source.decimal, source.date_order, has_members, features, keeps_unused_columns)


class LongTableSummary(msgspec.Struct):
    """The part of a `LongTable` that has no value per row.

    Attributes:
        labels: The first spelling of each code.
        row_counts: The number of rows of each code.
        currencies: The last stated currency, by index into `labels`.
        names: The company's name, by the index of the row from which it applies.
    """

    labels: list[str]
    row_counts: list[int]
    currencies: dict[int, str]
    names: dict[int, str]
    header_text: str
    has_plus_signs: bool
    has_negative_prices: bool
    unused_headers: list[str]
    has_invalid_rows: bool


@dataclass(frozen=True)
class LongTable:
    """A parsed table, sorted by code and date. Its column "place" indexes `custom_table`."""

    summary: LongTableSummary
    columns: dict[str, np.ndarray]
    custom_table: Table


class CodeRows(NamedTuple):
    code: str
    name: str  # the company's latest
    currency: str | None
    rows: BarTable


def identify_code_column(table: Table) -> Table:
    """Return `table` with a code column, if an unrecognized text column distinguishes rows."""
    extra_fields = table.extra_fields
    text_headers = [header for header, dtype in extra_fields.dtypes.items() if dtype == "str"]
    if not text_headers or any(column in table.fields for column in CODE_COLUMNS):
        return table
    timestamps = table.fields.filter(["date", "time"]).dropna()
    if timestamps.duplicated().mean() < 0.25:
        return table
    for header in text_headers:
        labels = extra_fields[header]
        is_repeated = 2 * labels.nunique() <= len(labels)
        if is_repeated and not timestamps.assign(label=labels).duplicated().any():
            fields = table.fields.assign(code=labels)
            return replace(table, fields=fields, extra_fields=extra_fields.drop(columns=header))
    return table


def parse_long_table(table: Table, options: ParseOptions) -> LongTable | None:
    """Return the parsed rows of `table`, or None if it is not long-format."""
    table = identify_code_column(table)
    if not any(column in table.fields for column in CODE_COLUMNS):
        return None
    fields, _ = drop_non_data_rows(table)
    if (labels := find_code_labels(fields, table.source)) is None:
        return None
    code_ids, unique_labels = factorize_codes(labels)
    names = fields.get("name")
    if "change" in fields and "group" in fields and not options.keeps_illiquid_exchange:
        is_illiquid = (fields["group"] == ILLIQUID_EXCHANGE).to_numpy()
    else:
        is_illiquid = np.zeros(len(fields), bool)
    fields = drop_masked_rows(fields.drop(columns=CODE_COLUMNS, errors="ignore"), is_illiquid)
    source_settings = SourceSettings(decimal=options.decimal, date_order=options.date_order)
    rows = parse_valid_rows(replace(table, fields=fields), source_settings)

    columns = {name: column.to_numpy() for name, column in rows.items()}
    columns |= read_company_columns(table, rows, options.decimal)
    columns["place"] = table.fields.index.get_indexer(rows["line"]).astype(np.int32)
    columns["line"] = columns["line"].astype(np.int32)
    columns["date"] = rows.index.to_numpy()
    label_indices = code_ids.index.get_indexer(rows["line"])
    row_ids = code_ids.to_numpy()[label_indices]
    order = sort_by_code_and_date(row_ids, columns["date"])
    for name in columns:
        columns[name] = columns[name][order]

    custom_table, unused_headers = select_custom_columns(table, options)
    currencies = find_currency_column(table.extra_fields)
    summary = LongTableSummary(
        unique_labels,
        np.bincount(row_ids, minlength=len(unique_labels)).tolist(),
        {} if currencies is None else get_last_values(currencies, code_ids),
        {} if names is None else find_name_rows(names, label_indices[order], row_ids[order]),
        table.header_text,
        has_plus_prefix(table),
        any((columns[name] < 0).any() for name in OHLC_COLUMNS if name in columns),
        unused_headers,
        has_invalid_rows=len(rows) < len(fields),
    )
    return LongTable(summary, columns, custom_table)


def factorize_codes(labels: pd.Series) -> tuple[pd.Series, list[str]]:
    """Return an ID for each of `labels` that its spellings share, and each ID's first label."""
    label_indices, unique_labels = pd.factorize(labels)
    spellings = unique_labels.tolist()
    unique_ids, _ = pd.factorize(np.array(list(map(normalize_code, spellings)), object))
    _, first_indices = np.unique(unique_ids, return_index=True)
    # NumPy sorts 16-bit integers by radix.
    unique_ids = unique_ids.astype(np.min_scalar_type(len(unique_ids)))
    code_ids = pd.Series(unique_ids[label_indices], labels.index)
    return code_ids, [spellings[index] for index in first_indices]


def sort_by_code_and_date(code_ids: np.ndarray, dates: np.ndarray) -> np.ndarray | slice:
    """Return the indexer of a stable sort. Most tables have each code's dates in order already."""
    is_grouped = (code_ids[1:] >= code_ids[:-1]).all()
    order = slice(None) if is_grouped else np.argsort(code_ids, kind="stable")
    times = dates[order].view(np.int64)
    is_descending = (times[1:] < times[:-1]) & (np.diff(code_ids[order]) == 0)
    return np.lexsort((dates, code_ids)) if is_descending.any() else order


def find_name_rows(names: pd.Series, indices: np.ndarray, code_ids: np.ndarray) -> dict[int, str]:
    """Return `names[indices]` by row, where it or `code_ids` differs from the previous row's."""
    name_ids, unique_names = pd.factorize(names)
    name_ids = name_ids[indices]
    rows = np.flatnonzero(name_ids >= 0)
    is_change = (np.diff(name_ids[rows], prepend=-1) != 0) | (
        np.diff(code_ids[rows], prepend=-1) != 0
    )
    rows = rows[is_change]
    return dict(zip(rows.tolist(), map(str, unique_names[name_ids[rows]].tolist()), strict=True))


def get_last_values(values: pd.Series, code_ids: pd.Series) -> dict[int, str]:
    """Return the last of `values` for each of `code_ids`. Both are indexed by line number."""
    last_ids = code_ids[code_ids.index.intersection(values.index)].drop_duplicates(keep="last")
    return dict(zip(last_ids, values[last_ids.index], strict=True))


def select_custom_columns(table: Table, options: ParseOptions) -> tuple[Table, list[str]]:
    """Return the custom columns of `table` that `options` retain, and the unused headers."""
    custom_columns = CustomColumns.from_table(table, options.decimal)
    headers = list(map(custom_columns.resolve_header, options.features))
    unused_headers = custom_columns.list_unused_columns(options.features)
    if options.keeps_unused_columns:
        headers += unused_headers
    extra_fields = table.extra_fields[list(dict.fromkeys(headers))]
    market_cap_header = find_market_cap_header(list(table.extra_fields))
    return (
        replace(custom_columns.table, extra_fields=extra_fields),
        [header for header in unused_headers if header != market_cap_header],
    )


class LongTableAccumulator:
    """Accumulates the rows of any number of long-format tables."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.id_by_code: dict[str, int] = {}  # normalized code -> ID
        self.display_codes: list[str] = []  # indexed by ID
        self.names_by_id: dict[int, dict[dt.datetime, str]] = defaultdict(dict)  # by first date
        self.currency_by_id: dict[int, str] = {}
        self.header_text = ""
        self.table_columns: list[dict[str, np.ndarray]] = []
        self.slices_by_id: dict[int, list[tuple[int, slice]]] = defaultdict(list)  # of those tables
        self.custom_tables: list[Table] = []
        self.unused_columns: dict[str, None] = {}  # an ordered set of headers
        self.has_plus_signs = False
        self.has_negative_prices = False

    def add_table(self, table: LongTable) -> None:
        summary = table.summary
        code_ids = list(map(self.register_code, summary.labels))
        stop_rows = np.cumsum(summary.row_counts)
        for code_id, stop_row, row_count in zip(
            code_ids, stop_rows.tolist(), summary.row_counts, strict=True
        ):
            if row_count:
                rows = slice(stop_row - row_count, stop_row)
                self.slices_by_id[code_id].append((len(self.table_columns), rows))
        name_rows = np.array(list(summary.names), int)
        for label_index, date, name in zip(
            stop_rows.searchsorted(name_rows, "right").tolist(),
            table.columns["date"][name_rows].tolist(),
            summary.names.values(),
            strict=True,
        ):
            self.names_by_id[code_ids[label_index]].setdefault(date, name)
        self.currency_by_id |= {code_ids[index]: name for index, name in summary.currencies.items()}
        row_offset = sum(len(custom_table.extra_fields) for custom_table in self.custom_tables)
        self.table_columns.append(table.columns | {"place": table.columns["place"] + row_offset})
        self.custom_tables.append(table.custom_table)
        self.header_text = summary.header_text
        self.has_plus_signs |= summary.has_plus_signs
        self.has_negative_prices |= summary.has_negative_prices
        self.unused_columns |= dict.fromkeys(summary.unused_headers)

    def register_code(self, label: str) -> int:
        """Return the integer ID of the code `label`, assigning one on first use."""
        code = normalize_code(label)
        if code not in self.id_by_code:
            self.id_by_code[code] = len(self.display_codes)
            spelling = standardize_code(label)
            self.display_codes.append(spelling if spelling[:4].isdigit() else label)
        return self.id_by_code[code]

    def drop_codes_ended_before(self, date: np.datetime64) -> int:
        """Drop the codes whose last row precedes `date`, and return their count."""
        is_recent = [table["date"] >= date for table in self.table_columns]
        ended_ids = [
            code_id
            for code_id, slices in self.slices_by_id.items()
            if not any(is_recent[index][rows.stop - 1] for index, rows in reversed(slices))
        ]
        for code_id in ended_ids:
            del self.slices_by_id[code_id]
            self.names_by_id.pop(code_id, None)
        return len(ended_ids)

    def get_latest_name(self, code_id: int) -> str:
        names = self.names_by_id.get(code_id)
        return names[max(names)] if names else ""

    def get_source_text(self) -> str:
        """Return the headers and some company names, whose language is evidence of the market."""
        names = map(self.get_latest_name, list(self.names_by_id)[:NAME_SAMPLE_SIZE])
        return " ".join([self.header_text, *names])

    def get_company_names(self) -> dict[str, pd.Series]:
        """Return each code's company names, indexed by the date from which each applies."""
        records = [record for names in self.names_by_id.values() for record in names.items()]
        if not records:
            return {}
        dates, names = zip(*records, strict=True)
        counts = np.array([len(names) for names in self.names_by_id.values()])
        index = pd.DatetimeIndex(dates, name="date")
        order = np.lexsort((index.to_numpy(), np.arange(len(counts)).repeat(counts)))
        series = pd.Series(names, index, object, "name").iloc[order]
        return {
            self.display_codes[code_id]: series.iloc[stop - count : stop]
            for code_id, stop, count in zip(self.names_by_id, counts.cumsum(), counts, strict=True)
        }

    def merge_custom_columns(self) -> CustomColumns:
        """Concatenate the custom columns of all tables. The rows' "place" column indexes them."""
        tables = self.custom_tables
        merged_table = tables[0]
        if len(tables) > 1:
            merged_table = replace(
                merged_table,
                source=f"{merged_table.source} and the others",
                fields=pd.concat([table.fields for table in tables], ignore_index=True),
                extra_fields=pd.concat([table.extra_fields for table in tables], ignore_index=True),
            )
        return CustomColumns(merged_table, self.settings.source.decimal)

    def group_by_code(self) -> Iterator[CodeRows]:
        """Yield the rows of each code, consuming the tables."""
        tables = self.table_columns
        self.table_columns = []
        names = dict.fromkeys(name for table in tables for name in table)
        arrays_by_name = {
            name: [table.get(name, np.broadcast_to(np.nan, len(table["date"]))) for table in tables]
            for name in names
        }
        for code_id, slices in sorted(self.slices_by_id.items()):
            code = self.display_codes[code_id]
            columns = {
                name: np.concatenate([arrays[index][rows] for index, rows in slices])
                for name, arrays in arrays_by_name.items()
            }
            index = pd.DatetimeIndex(columns.pop("date"), name="date", copy=False)
            rows = BarTable(columns, index)
            prices = rows.select_columns(OHLC_COLUMNS if self.has_negative_prices else ())
            if "split" in rows or any((values < 0).any() for values in prices.values()):
                frame = normalize_signs_and_splits(
                    rows.to_frame(), self.has_plus_signs, code, self.settings.account.market
                )
                rows = BarTable.from_frame(frame)
            name = self.get_latest_name(code_id)
            yield CodeRows(code, name, self.currency_by_id.get(code_id), rows)
