import pytest

from a3c_trader.data.codes_file import merge_codes_file
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError


@pytest.mark.parametrize(
    "text",
    [
        "005380\n000660\n",
        "\ufeff종목코드,이름\r\n005380,현대차\r\n000660,하이닉스 # memory\r\n,\r\n",
        "005380, 000660",
    ],
)
def test_codes_file_is_parsed_and_truncated_code_rejected(tmp_path, text):
    (tmp_path / "codes.txt").write_bytes(text.encode())
    settings = Settings.from_values({"codes_file": str(tmp_path / "codes.txt")})
    assert merge_codes_file(settings).source.code == ("005380", "000660")
    (tmp_path / "codes.txt").write_text("5380\n")
    with pytest.raises(UserError, match="005380"):
        merge_codes_file(settings)


def parse_codes(directory, text):
    (directory / "codes.txt").write_text(text, encoding="utf-8")
    settings = Settings.from_values(
        {"codes_file": str(directory / "codes.txt"), "home": str(directory)}
    )
    return " ".join(merge_codes_file(settings).source.code)


@pytest.mark.parametrize(
    ("text", "expected_codes"),
    [
        ("AAPL,Apple Inc", "AAPL"),
        ("AAPL Apple Inc", "AAPL"),
        ("AAPL,APPLE INC", "AAPL"),
        ("AAPL APPLE INC", "AAPL"),
        ("005930 삼성전자", "005930"),
        ("AAPL MSFT BRK-B", "AAPL MSFT BRK-B"),
        ("aapl,msft", "aapl msft"),
        ("COIN\nTIC\nspy\n", "COIN TIC spy"),
        ("BTC/USDT:USDT\nCL=F\n^GSPC\n0126Z0\n", "BTC/USDT:USDT CL=F ^GSPC 0126Z0"),
        ('Apple,AAPL\n"Bank of America, N.A.",BAC\n', "AAPL BAC"),
        ("005930,삼성전자\n035420,NAVER\n069500,KODEX 200\n", "005930 035420 069500"),
        ("1,AAPL,0.6\n2,MSFT,0.4\n", "AAPL MSFT"),
        ("My list\n\nName;Symbol;Note\nAPPLE;AAPL;BUY\nIBM;IBM;HOLD\n", "AAPL IBM"),
        ("tickers\nAAPL, MSFT\n", "AAPL MSFT"),
    ],
)
def test_names_and_notes_are_ignored(tmp_path, text, expected_codes):
    assert parse_codes(tmp_path, text) == expected_codes


@pytest.mark.parametrize(
    "text",
    [
        "AAPL, MSFT, GOOG\nSPY, QQQ\n",
        "AAPL,BUY\nMSFT,HOLD\n",
        "005930,000660\n005380,035420\n",
        "AAPL,Apple Inc\nSPY,QQQ\n",
        "AAPL, MSFT GOOG",
        "AAPL, msft",
        "AAPL,MSFT,my favourites",
        "035420,NAVER",
        "005930,660",
        "005930 삼성전자 000660 하이닉스",
        "Watchlist\nAAPL\n",
        "code\nAAPL\n삼성전자\n",
        "name,code\nApple,AAPL\nMicrosoft,\n",
    ],
)
def test_ambiguous_line_is_rejected(tmp_path, text):
    with pytest.raises(UserError, match=r"line \d: cannot tell"):
        parse_codes(tmp_path, text)


def test_name_with_price_file_is_accepted_as_code(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "삼성전자.csv").touch()
    assert parse_codes(tmp_path, "삼성전자\nAAPL\n") == "삼성전자 AAPL"
