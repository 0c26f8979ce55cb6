import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from a3c_trader.data.prices import load_prices
from a3c_trader.data.readers import table
from a3c_trader.data.readers.price_file import read_funding_file
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

COLUMNS = ["open", "high", "low", "close", "volume"]
HEADER = "Date,Open,High,Low,Close,Volume\n"
ROWS = "2021-03-12,10,12,9,11,100\n2021-03-15,11,13,10,12,200\n"
EXPECTED_VALUES = [[10, 12, 9, 11, 100], [11, 13, 10, 12, 200]]


@pytest.fixture(scope="module")
def read_bars(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "prices.csv"

    def read_bars(text, encoding="utf-8", code="X", **options):
        path.write_bytes(text.encode(encoding))
        return load_prices(Settings(**options), code, str(path)).bars

    return read_bars


HEADERS = [
    ["Date", "Open", "High", "Low", "Close", "Volume"],
    ["<DATE>", "<OPEN>", "<HIGH>", "<LOW>", "<CLOSE>", "<VOL>"],
    ["일자", "시가", "고가", "저가", "종가(원)", "거래량(주)"],
    ["timestamp", "AAPL.Open", "AAPL.High", "AAPL.Low", "AAPL.Close", "AAPL.Volume"],
    [" date ", "open price", "high price", "low price", "Close/Last", "Vol."],
]
DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y%m%d",
    "%d.%m.%Y",
    "%m/%d/%Y",
    "%Y. %m. %d.",
    "%b %d, %Y",
    "%d-%b-%y",
]
DATE_FORMATS += [
    "%Y년 %m월 %d일",
    "%Y-%m-%d 00:00:00+09:00",
    "%m/%d/%Y 12:00:00 AM",
    "%y%m%d",
    "%d%b%Y",
    "%A, %B %d, %Y",
]
NUMBER_FORMATTERS = [
    "{:.2f}".format,
    "{:,.2f}".format,
    "${:,.2f}".format,
    lambda value: f"{value:.2f}".replace(".", ","),
    lambda value: f"{value:,.2f}".translate(str.maketrans(",.", ".,")),
    lambda value: f"{value:,.2f}".replace(",", " "),
]


@pytest.mark.slow
@given(
    header=st.sampled_from(HEADERS),
    date_format=st.sampled_from(DATE_FORMATS),
    format_number=st.sampled_from(NUMBER_FORMATTERS),
    separator=st.sampled_from(",;\t|"),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    column_order=st.permutations(range(6)),
    has_title=st.booleans(),
    is_descending=st.booleans(),
    base_price=st.integers(2, 2_000_000),
)
def test_csv_dialects_give_identical_bars(
    read_bars,
    header,
    date_format,
    format_number,
    separator,
    line_terminator,
    encoding,
    column_order,
    has_title,
    is_descending,
    base_price,
):
    dates = pd.bdate_range("2021-03-01", periods=30)
    values = base_price + np.array([0.25, 1.5, -1, 0.75, 1000]) + np.arange(30)[:, None] / 100
    rows = [
        [date.strftime(date_format), *map(format_number, row)]
        for date, row in zip(dates, values, strict=True)
    ]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=line_terminator)
    if has_title:
        writer.writerows([["Daily prices, exported 2021"], []])
    writer.writerows(
        [row[column_index] for column_index in column_order]
        for row in [header, *rows[:: -1 if is_descending else 1]]
    )
    bars = read_bars(buffer.getvalue(), encoding)
    assert bars.index.tolist() == dates.tolist()
    np.testing.assert_allclose(bars[COLUMNS], values, rtol=1e-12)


@given(st.text(',;\n"0123456789.-/: aDateOpenClose', max_size=80))
def test_arbitrary_suffix_is_parsed_or_raises_user_error(read_bars, text):
    try:
        bars = read_bars(HEADER + ROWS + text)
    except UserError as error:
        assert "prices.csv" in str(error)
    else:
        assert np.isfinite(bars[COLUMNS]).all(axis=None)


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.replace("\n", ",Hyundai\n"),
        ROWS.replace("\n", ",0.01\n"),
        ROWS.replace(",100", ",11,100").replace(",200", ",12,200"),
        "Price,Open,High,Low,Close,Volume\nTicker,005380.KS,005380.KS,005380.KS,005380.KS,005380.KS\nDate,,,,,\n"
        + ROWS,
        HEADER + ",SPY,SPY,SPY,SPY,SPY\n" + ROWS,
        HEADER + "2021-03-11,null,null,null,null,null\n" + ROWS + "2021-03-16,12,,,,\n,,,,,\n",
        HEADER + ROWS + "2021-03-13,0,0,0,0,0\n" + HEADER + ROWS,
        HEADER + ROWS + "Total,,,,,300\nExported on 2021-03-16\n",
        HEADER + ROWS.replace("\n", ",\n"),
        HEADER.replace("\n", ",Symbol\n,-,-,-,-,-,\n")
        + ROWS.replace("\n", ",X\n")
        + "2021-03-16,1,1,1,1,1,Y\n",
        HEADER + "1615507200,10,12,9,11,0.1K\n1615766400,11,13,10,12,0.0002M\n",
        HEADER + "1615507200000,10,12,9,11,100\n1615766400000000,11,13,10,12,200\n",
        HEADER + "44267,10,12,9,11,100\n44270,11,13,10,12,200\n",
        HEADER + ROWS.replace("-12,", "-12 00:00:00-05:00,").replace("-15,", "-15 00:00:00-04:00,"),
        (HEADER + ROWS).replace(",", "   "),
    ],
)
def test_irregular_files_give_expected_bars(read_bars, text):
    bars = read_bars(text)
    assert bars.index.strftime("%F %T").tolist() == ["2021-03-12 00:00:00", "2021-03-15 00:00:00"]
    assert bars[COLUMNS].to_numpy().tolist() == EXPECTED_VALUES


@pytest.mark.parametrize("row_count", [1, 30, 300])
@pytest.mark.parametrize(
    ("encoding", "header", "currency_symbol"),
    [
        ("cp949", "년/월/일,시가,고가,저가,종가,거래량(주)", ""),
        ("cp949", "일자,시가,고가,저가,종가,거래량", "원"),
        ("cp1252", "Datum,Eröffnung,Hoch,Tief,Schluss,Volumen", "€"),
    ],
)
def test_windows_encodings_are_decoded(read_bars, encoding, header, currency_symbol, row_count):
    dates = pd.bdate_range("2021-01-01", periods=row_count)
    rows = "".join(
        f'{date:%F},"1,010","1,012","1,009","1,011{currency_symbol}",5\r\n' for date in dates
    )
    assert read_bars(f"{header}\r\n{rows}", encoding).close.tolist() == [1011] * row_count


@pytest.mark.parametrize("times", [("93000", "140000"), ("09:30", "14:00"), ("9:30 AM", "2:00 PM")])
def test_separate_time_column_is_combined_with_date(read_bars, times):
    rows = "".join(f"20210312,{time},1,1,1,1\n" for time in times)
    bars = read_bars("date,time,open,high,low,close\n" + rows)
    assert bars.index.strftime("%d %H:%M").tolist() == ["12 09:30", "12 14:00"]


def test_workbook_cover_sheet_and_title_are_skipped(tmp_path):
    frame = pd.read_csv(io.StringIO(HEADER + ROWS), parse_dates=["Date"])
    with pd.ExcelWriter(tmp_path / "p.xlsx") as writer:
        pd.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="Cover")
        frame.to_excel(writer, sheet_name="Prices", startrow=3, startcol=1, index=False)
    bars = load_prices(Settings(), "X", str(tmp_path / "p.xlsx")).bars
    assert bars[COLUMNS].to_numpy().tolist() == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        ("Date,Open,High,Low\n2021-03-12,1,1,1\n", "no column for: close"),
        (HEADER + "01/02/2021,1,1,1,1,1\n01/03/2021,1,1,1,1,1\n", "--date_order"),
        (HEADER + ROWS + "2021-02-30,1,1,1,1,1\n", "line 4.*2021-02-30"),
        (HEADER + ROWS + ",11,13,10,12,200\n", "line 4"),
        (HEADER + ROWS + "2021-03-16,11,13,10,1O,200\n", "line 4: close is '1O'"),
        (HEADER + ROWS + "2021-03-16,11,13,10,inf,200\n", "line 4: close"),
        (HEADER + ROWS + "2021-03-16,1,011,13,10,12,200\n", "line 4 has more fields"),
        (
            HEADER + ROWS + "2021-03-15,11,13,10,12.5,200\n",
            r"different bars for 2021-03-15 \(lines 3 and 4",
        ),
        (HEADER + ROWS + "2021-03-16,11,13,-1,-1,200\n", r"negative price on 2021-03-16 \(line 4"),
        (HEADER.replace(",", ";") + "2021-03-12;1,234;1,234;1,234;1,234;5\n", "--decimal"),
    ],
)
def test_parse_error_reports_cause(read_bars, text, pattern):
    with pytest.raises(UserError, match=pattern):
        read_bars(text)


def test_thousands_separator_point_is_inferred_or_rejected(read_bars):
    assert (
        read_bars(HEADER + "2021-03-12,50.100,50.100,50.100,50.100,1.442.413\n").close.item()
        == 50_100
    )
    assert read_bars(HEADER + "2021-03-12,50.123,50.123,50.123,50.123,413\n").close.item() == 50.123
    with pytest.raises(UserError, match="--decimal"):
        read_bars(HEADER + "2021-03-12,50.123,50.123,50.123,50.123,442.413\n")


def test_format_options_resolve_ambiguity(read_bars):
    text = "Date;Open;High;Low;Close\n01/02/2021;1,234;1,234;1,234;1,234\n"
    european_bars = read_bars(text, date_order="dmy", decimal="comma")
    american_bars = read_bars(text, date_order="mdy", decimal="point")
    assert (european_bars.index[0].month, european_bars.close.iloc[0]) == (2, 1.234)
    assert (american_bars.index[0].month, american_bars.close.iloc[0]) == (1, 1234)


def test_conflicting_rows_outside_range_are_ignored(read_bars):
    assert len(read_bars(HEADER + "2021-03-12,10,12,9,10,1\n" + ROWS, start_date="20210315")) == 2


def test_row_limit_is_enforced(read_bars, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 100)
    with pytest.raises(UserError, match="limit of 100 rows"):
        read_bars(HEADER + ROWS * 100)


def test_funding_file_rounds_timestamps_and_parses_percentages(tmp_path):
    path = tmp_path / "f.csv"
    path.write_text(
        "calc_time,hours,last_funding_rate\n1609488000006,8,0.01%\n1609459200002,8,-0.02%\n"
    )
    rates = read_funding_file(path, Settings().source)
    assert rates.index.strftime("%H:%M:%S.%f").tolist() == ["00:00:00.000000", "08:00:00.000000"]
    assert rates.tolist() == pytest.approx([-0.0002, 0.0001])
