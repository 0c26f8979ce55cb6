"""Parsing of numeric columns, with one decimal separator for the whole file."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from a3c_trader.data.readers.table import POINT_GROUPING_PATTERN, Table
from a3c_trader.utils import UserError

MISSING_TOKENS = ("", "null", "nan", "na", "n/a", "#n/a", "<na>", "none", "nil", "-", "--", ".")
MISSING_VALUES = (*MISSING_TOKENS, "\N{EN DASH}", "\N{EM DASH}")
SUFFIX_MULTIPLIERS = {
    "k": 1e3,
    "m": 1e6,
    "b": 1e9,
    "t": 1e12,
    "천": 1e3,
    "만": 1e4,
    "억": 1e8,
    "%": 0.01,
}
# Whitespace, apostrophes, currency symbols, units and arrows.
IGNORED_TEXT_PATTERN = r"[\s'’$€£¥₩￦₹₽원주▲▼△▽↑↓]|us(?=\$)|usdt?|krw|eur|gbp|jpy"  # noqa: RUF001
# Templates that match where {0} is unambiguously a decimal or a thousands separator, and {1} is the
# other separator. A separator is decimal unless it could group digits, as in 1,234 or 12,34,567.
DECIMAL_PATTERN_TEMPLATE = (
    r"^[-+]?(?:0?{0}\d+|\d{{4,}}{0}\d+|[\d{1}]*{0}(?:\d\d?|\d{{4,}})|.*{1}\d+{0}\d+)"
    r"(?:e[-+]?\d+|\D)?$"
)
GROUPING_PATTERN_TEMPLATE = r"\d{0}\d{{2,3}}{0}\d{{3}}"
CACHE_CHUNK_SIZE = 2**13  # values whose temporary arrays stay in the CPU's cache
POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(54)])  # for any float32


def parse_numbers(table: Table, names: list[str], decimal: str | None) -> pd.DataFrame:
    """Parse the columns `names` of `table` as floats.

    `decimal` is "point", "comma", or None to infer the separator. Missing values become NaN, and
    any other non-numeric or infinite value raises `LineError`.
    """
    columns = {name: table.fields[name] for name in names}
    text_columns = {}
    for name in names:
        column = columns[name]
        if decimal == "comma" and table.is_text_file and column.dtype.kind == "f":
            raise UserError(f"{table.source} has no decimal commas. Omit --decimal comma.")
        if isinstance(column.dtype, pd.StringDtype):
            text_columns[name] = map_unique_values(normalize_number_text, column.astype("str"))
        elif column.dtype.kind not in "iuf":
            # A workbook's numeric values are already exact, regardless of its text values' format.
            is_text = column.map(lambda value: isinstance(value, str))
            text_columns[name] = map_unique_values(
                normalize_number_text, column[is_text.astype(bool)].astype("str")
            )
    explicit_separator = {"point": ".", "comma": ",", None: None}[decimal]
    decimal_separator = explicit_separator or infer_decimal_separator(table, text_columns)

    numbers = {}
    for name in names:
        column = columns[name]
        if name in text_columns:
            column = column.drop(text_columns[name].index)
        numbers[name] = convert_to_float64(column).reindex(table.fields.index)
        if name in text_columns:
            numbers[name].loc[text_columns[name].index] = map_unique_values(
                partial(parse_number_text, table, name, decimal_separator), text_columns[name]
            )
        if (is_infinite := np.isinf(numbers[name].to_numpy())).any():
            raise table.make_line_error(
                table.fields.index[is_infinite.argmax()], f"{name} is infinite. Correct that value."
            )
    return pd.DataFrame(numbers, copy=False)


def convert_to_float64(column: pd.Series) -> pd.Series:
    if column.dtype == "float32":  # a direct cast would turn 183.71 into 183.7100067
        return pd.Series(round_to_shortest_decimal(column.to_numpy()), column.index)
    return pd.to_numeric(column, errors="coerce").astype(float)


def round_to_shortest_decimal(float32_values: np.ndarray) -> np.ndarray:
    """Return the float64 values with the fewest digits that round-trip to `float32_values`."""
    float64_values = float32_values.astype(float)
    with np.errstate(all="ignore"):
        for start_index in range(0, len(float64_values), CACHE_CHUNK_SIZE):
            chunk = slice(start_index, start_index + CACHE_CHUNK_SIZE)
            round_chunk(float32_values[chunk], float64_values[chunk])
    return float64_values


def round_chunk(float32_values: np.ndarray, float64_values: np.ndarray) -> None:
    """Round `float64_values`, which equal `float32_values`, in place."""
    if (float32_values == np.rint(float32_values)).all():
        return
    exact_values = float64_values.copy()
    exponents = np.floor(np.log10(abs(exact_values))).astype(int)
    for digit_count in (8, 7, 6):
        scale = POWERS_OF_TEN.take(digit_count - 1 - exponents, mode="clip")
        rounded = np.rint(exact_values * scale) / scale
        np.copyto(float64_values, rounded, where=rounded.astype(np.float32) == float32_values)


def map_unique_values(function: Callable[[pd.Series], pd.Series], text: pd.Series) -> pd.Series:
    """Apply `function` to the unique values of `text`, and broadcast the results to all rows.

    String operations are slow and prices repeat. Each value keeps the index label of its first row.
    """
    unique_text = text.drop_duplicates()
    return function(unique_text).iloc[pd.Index(unique_text).get_indexer(text)].set_axis(text.index)


def normalize_number_text(text: pd.Series) -> pd.Series:
    """Strip symbols and units from `text`, rewrite (1) and 1- as -1, and mask missing values."""
    text = text.str.normalize("NFKC").str.lower().str.replace(IGNORED_TEXT_PATTERN, "", regex=True)
    text = text.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$|^(.+)-$", r"-\1\2", regex=True)
    return text.mask(text.isin(MISSING_VALUES))


def infer_decimal_separator(table: Table, text_columns: dict[str, pd.Series]) -> str:
    """Return "." or "," for `text_columns`, or raise `UserError` if they are mixed or ambiguous."""
    if not text_columns:
        return "."
    text = pd.concat(text_columns.values()).dropna().drop_duplicates()
    has_commas = text.str.contains(",").any()
    if not has_commas and not is_point_grouping_plausible(text, text_columns.get("volume")):
        return "."

    def find_unambiguous_values(decimal_separator: str, thousands_separator: str) -> pd.Series:
        decimal_pattern = DECIMAL_PATTERN_TEMPLATE.format(decimal_separator, thousands_separator)
        grouping_pattern = GROUPING_PATTERN_TEMPLATE.format(thousands_separator)
        return text[text.str.contains(f"{decimal_pattern}|{grouping_pattern}")]

    point_values = find_unambiguous_values(r"\.", ",")
    comma_values = find_unambiguous_values(",", r"\.")
    if len(point_values) and len(comma_values):
        raise UserError(
            f"{table.source} mixes decimal separators: "
            f"{point_values.iloc[0]} on line {point_values.index[0]} and "
            f"{comma_values.iloc[0]} on line {comma_values.index[0]}. Use one separator."
        )
    if len(point_values) or len(comma_values):
        return "." if len(point_values) else ","
    # Only ambiguous values such as 1,234 remain. Commas in the volume imply thousands separators.
    has_volume_commas = "volume" in text_columns and text_columns["volume"].str.contains(",").any()
    has_comma_grouping = table.has_comma_grouping or has_volume_commas
    if has_comma_grouping and not text.str.contains(".", regex=False).any():
        return "."
    ambiguous_values = text[text.str.contains("," if has_commas else r"\.")]
    raise UserError(
        f"{table.format_location(ambiguous_values.index[0])}: the separator in "
        f"{ambiguous_values.iloc[0]} could mean thousands or decimals. "
        "Specify the decimal separator with --decimal point or --decimal comma."
    )


def is_point_grouping_plausible(text: pd.Series, volume_text: pd.Series | None) -> bool:
    """Return whether the points in `text` may be thousands separators.

    Prices with three decimals are common, so this also requires that all of them end in 0, or
    that `volume_text` contains points.
    """
    candidates = text[text.str.contains(r"\.|\d{4}")]
    if candidates.empty or not candidates.str.fullmatch(POINT_GROUPING_PATTERN).all():
        return False
    has_volume_points = volume_text is not None and volume_text.str.contains(r"\.").any()
    return bool(has_volume_points or candidates.str.endswith("0").all())


def parse_number_text(
    table: Table, column_name: str, decimal_separator: str, text: pd.Series
) -> pd.Series:
    """Parse normalized `text` as floats, applying suffixes such as k and %.

    `table` and `column_name` locate an invalid value in the error message.
    """
    multipliers = text.str[-1].map(SUFFIX_MULTIPLIERS).astype(float)
    thousands_separator = "," if decimal_separator == "." else "."
    literals = text.mask(multipliers.notna(), text.str[:-1])
    literals = literals.str.replace(thousands_separator, "").str.replace(decimal_separator, ".")
    is_invalid = text.notna() & ~literals.str.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
    if is_invalid.any():
        line_number = is_invalid.idxmax()
        raise table.make_line_error(
            line_number,
            f"{column_name} is {str(table.fields[column_name][line_number])[:40]!r}, "
            "which is not a number. Correct or clear that value.",
        )
    return literals.astype(float) * multipliers.fillna(1.0)
