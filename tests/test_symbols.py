import pytest

from a3c_trader.data.symbols import (
    can_split,
    infer_market_type,
    is_index_or_currency,
    is_priced_in_krw,
    strip_broker_prefix,
)


@pytest.mark.parametrize(
    ("code", "market_type"),
    {
        "005380": "krx",
        "0126Z0.KS": "krx",
        "005380_daily": "krx",
        "069500": "krx_etf",
        "20240101": "stock",
        "AAPL": "stock",
        "EURUSD=X": "stock",
        "CL=F_wti": "futures",
        "KOSPI200": "futures",
        "BTC/USDT:USDT": "perpetual",
        "BTCUSDT_perp_4h": "perpetual",
        "A005930": "krx",
        "A069500": "krx_etf",
        "Q530031": "krx_etf",
        "BTC/KRW": "spot",
        "KRW-BTC": "spot",
        "upbit_KRW-XRP_1d": "spot",
        "BTC-USD": "spot",
        "ETH_USDT": "spot",
        "BTC-USDT-SWAP": "stock",
        "BTCUSDT": "stock",
        "BRK-B": "stock",
        "KRW-USD": "stock",
    }.items(),
)
def test_market_type_is_inferred_from_code(code, market_type):
    assert infer_market_type(code) == market_type


@pytest.mark.parametrize(
    "name",
    [
        "KODEX 200",
        "TIGER미국S&P500",
        "ACE 미국30년국채",
        "SOL 조선TOP3",
        "파워 200",
        "신한 WTI원유 ETN(H)",
    ],
)
def test_fund_name_implies_etf(name):
    assert infer_market_type("123450", name=name) == "krx_etf"


@pytest.mark.parametrize(
    "name",
    [
        "ACE침대",
        "파워로직스",
        "타이거일렉",
        "BNK금융지주",
        "HK이노엔",
        "SOLUM",
        "Tiger Elec Co., Ltd.",
    ],
)
def test_company_name_resembling_fund_is_not_etf(name):
    assert infer_market_type("123450", name=name) == "krx"


def test_broker_prefix_is_stripped():
    codes = ["A005930", "a005930.KS", "005930", "AAPL", "A005930_daily"]
    assert list(map(strip_broker_prefix, codes)) == ["005930", "005930.KS", *codes[2:]]


def test_indices_and_currencies_are_detected():
    index_and_currency_codes = [
        "^KS11",
        "KOSPI",
        "NASDAQ",
        "SP500",
        "S&P 500 Historical Data",
        "JPY=X",
        "EURUSD_H1",
    ]
    assert all(map(is_index_or_currency, index_and_currency_codes))
    assert not any(
        map(is_index_or_currency, ["NDAQ", "nasdaq_MSFT", "KOSDAQ_196170", "KOSPI200", "BTC-USD"])
    )


def test_only_stocks_and_funds_can_split():
    codes = ["AAPL", "005930", "069500", "GBTC", "^N225", "ES=F", "KRW-BTC", "ETHUSDT", "EURUSD=X"]
    assert [code for code in codes if can_split(code, infer_market_type(code))] == codes[:4]


def test_krw_prices_are_detected():
    krw_codes = ["A005930", "069500", "KOSPI200", "^KS11", "BTC/KRW", "KRW-BTC", "KRW=X", "USD_KRW"]
    other_codes = ["AAPL", "ES=F", "BTC-USD", "BTC/USDT:USDT", "KRWUSD=X", "KRW-USD", "NASDAQ"]
    assert [
        code for code in krw_codes + other_codes if is_priced_in_krw(code, infer_market_type(code))
    ] == krw_codes
