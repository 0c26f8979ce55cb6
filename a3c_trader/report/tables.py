"""CSV input and output for a run. Readers accept files that a spreadsheet sorted or localised."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from a3c_trader.utils import get_cpu_count

CHUNK_ROW_COUNT = 25_000

DATE_FORMATS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%y %m %d", "%m %d %y", "%d %m %y", "%d %b %y")
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# A number whose comma cannot be a thousands separator.
DECIMAL_COMMA_PATTERN = r"(?i)[-\d.]+,(?:\d\d?|\d{4,}|\d+e[-+]?\d+)"


def read_localized_csv(path: Path) -> pd.DataFrame:
    """Read `path` without its blank rows, detecting the delimiter and the decimal separator."""
    with path.open("rb") as file:
        header = file.readline()
    delimiter = max(",;\t", key=lambda candidate: header.count(candidate.encode()))
    # The fields that a run writes are ASCII, which every spreadsheet's CSV encoding preserves.
    table = pd.read_csv(path, sep=delimiter, encoding_errors="replace").dropna(how="all")
    text_columns = {
        name: column.astype("str").str.strip()
        for name, column in table.drop(columns=["date", "action"], errors="ignore").items()
        if not pd.api.types.is_numeric_dtype(column)
    }
    has_decimal_comma = any(
        column.str.fullmatch(DECIMAL_COMMA_PATTERN).any() for column in text_columns.values()
    )
    thousands_separator = "." if has_decimal_comma else ","
    for name, column in text_columns.items():
        normalized = column.str.replace(thousands_separator, "").str.replace(",", ".")
        table[name] = pd.to_numeric(normalized, errors="coerce")
    return table


def parse_dates(column: pd.Series, date_range: Sequence[str]) -> pd.Series:
    """Parse `column` as ISO 8601, or else in the local format that reproduces `date_range`.

    `date_range` is the expected first and last date. Raise `ValueError` if no format matches it,
    or if the matching formats give different dates.
    """
    with contextlib.suppress(ValueError):
        return pd.to_datetime(column, format="ISO8601")
    text = column.astype("str").str.replace(r"[-./\s]+", " ", regex=True).str.strip()
    candidates = []
    for date_format, time_format in product(DATE_FORMATS, TIME_FORMATS):
        with contextlib.suppress(ValueError):
            dates = pd.to_datetime(text, format=date_format + time_format)
            if [dates.min(), dates.max()] == [pd.Timestamp(bound) for bound in date_range]:
                candidates.append(dates)
    if not candidates or not all(dates.equals(candidates[0]) for dates in candidates):
        raise ValueError("its date format is ambiguous, or its dates differ from the test range")
    return candidates[0]


def read_time_series(
    path: Path, required_columns: Sequence[str], date_range: Sequence[str]
) -> pd.DataFrame:
    """Read `path` as a table that is indexed and sorted by date.

    Raise `ValueError` if the dates are invalid, or if one of `required_columns` is missing or has
    a non-finite value. `date_range` is the expected first and last date.
    """
    table = read_localized_csv(path)
    if missing_columns := [name for name in ("date", *required_columns) if name not in table]:
        raise ValueError(f"it has no column {missing_columns[0]}")
    table["date"] = parse_dates(table["date"], date_range)
    if table.empty or table["date"].isna().any() or table["date"].duplicated().any():
        raise ValueError("dates are missing or repeated")
    if invalid_columns := [name for name in required_columns if not np.isfinite(table[name]).all()]:
        raise ValueError(f"its column {invalid_columns[0]} has a value that is not a finite number")
    return table.sort_values("date").set_index("date", drop=False)


def read_metrics(path: Path) -> pd.DataFrame:
    """Return the metrics in `path` sorted by step, or no rows if it is missing or invalid."""
    try:
        return read_localized_csv(path).dropna(subset="steps").sort_values("steps", kind="stable")
    except OSError, ValueError, KeyError:
        return pd.DataFrame()


def write_rows(table: pd.DataFrame, stream: BinaryIO) -> None:
    """Write the rows of `table` to `stream` as CSV, in the format of pandas.

    An integral float ends in ".0", and the time is omitted if every timestamp is at midnight.
    """
    import pyarrow as pa
    from pyarrow import compute, csv

    timestamps = pd.DatetimeIndex(table.select_dtypes("datetime").to_numpy().ravel()).dropna()
    has_microseconds = timestamps.microsecond.to_numpy().any()
    time_unit = "us" if has_microseconds else "s"
    date_type = pa.date32() if timestamps.is_normalized else pa.timestamp(time_unit)

    def format_column(column: pd.Series) -> pa.Array:
        array = pa.array(column)
        if column.dtype.kind != "f":
            return array.cast(date_type) if column.dtype.kind == "M" else array
        text = array.cast(pa.string())
        is_integral = compute.ascii_is_decimal(compute.ascii_ltrim(text, "-"))
        return compute.binary_join_element_wise(text, compute.if_else(is_integral, ".0", ""), "")

    options = csv.WriteOptions(include_header=False, quoting_style="none")

    def format_chunk(first_row: int) -> pa.Buffer:
        chunk = table.iloc[first_row : first_row + CHUNK_ROW_COUNT]
        columns = [format_column(column) for _, column in chunk.items()]
        output = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns, names=list(table)), output, options)
        return output.getvalue()

    thread_count = get_cpu_count()
    with ThreadPoolExecutor(thread_count) as pool:  # Arrow releases the GIL
        first_rows = range(0, len(table), CHUNK_ROW_COUNT)
        stream.writelines(pool.map(format_chunk, first_rows, buffersize=thread_count))
