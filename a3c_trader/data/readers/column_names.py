"""Header aliases that brokers, websites and libraries use for each column."""

import re
import unicodedata

# Aliases are space-separated, in priority order, and normalized as by `normalize_header`.
DATE_ALIASES = (
    "date datetime tradedate tradingdate 날짜 일자 년월일 일시 거래일 거래일자 기준일 기준일자 dt "
    "stckbsopdate basdt candledatetimekst opentime timestamp gmttime localtime 체결시간 cntrtm "
    "exchangedate localdate localdatetime dates pricedate quotedate businessdate observationdate "
    "datadate tradetime starttime tsevent beginsat candledatetimeutc trddd basdd xymd 영업일자 "
    "주식영업일자 일자시간 日期 交易日期 日付 年月日 дата datum fecha time unix unixtimestamp "
    "dtyyyymmdd day data 시간 时间 時間 日時 t"
)
CODE_ALIASES = (
    "code ticker symbol 종목코드 단축코드 코드 티커 stockcode tickersymbol tradingsymbol tscode "
    "stkcd shcode srtncd isusrtcd isucd mkscshrniscd stckshrniscd pdno 종목번호 股票代码 证券代码 "
    "代码 證券代號 銘柄コード コード codes tickers symbols sym tic ric secid instrument pair "
    "productid orderbookid stockid security stock asset coin permno isin instrumentid"
)
KEY_COLUMN_ALIASES = {
    "date": DATE_ALIASES,
    "time": "time 시간 시각 체결시간 체결시각 stckcntghour cntrtm xhms hhmm hhmmss tradetime 时间 "
    "時間 時刻 время uhrzeit hora hour minute datetime timestamp",
    "code": CODE_ALIASES,
    "name": "name 종목명 한글종목명 종목 stockname companyname company securityname fundname "
    "shortname stknm itmsnm isuabbrv isunm htskorisnm 名称 股票名称 证券名称 銘柄名",
    "group": "market level0 level1",  # holds codes only in some tables
}
PRICE_COLUMN_ALIASES = KEY_COLUMN_ALIASES | {
    "open": "open openprice openingprice 시가 openpric stckoprc futsoprc bstpnmixoprc ovrsnmixoprc "
    "mkp tddopnprc opnprcidx pxopen openprc priceopen midopen mido bidopen openbid bido o "
    "eröffnung erster apertura abertura ouverture открытие откр 开盘 开盘价 開盤 開盤價 始値",
    "high": "high highprice 고가 highpric stckhgpr futshgpr bstpnmixhgpr ovrsnmixhgpr hipr "
    "tddhgprc hgprcidx pxhigh high1 askhi pricehigh midhigh midh bidhigh highbid bidh h max hoch "
    "máximo máxima plushaut максимум макс 最高 最高价 最高價 高値",
    "low": "low lowprice 저가 lowpric stcklwpr futslwpr bstpnmixlwpr ovrsnmixlwpr lopr tddlwprc "
    "lwprcidx pxlow low1 bidlo pricelow midlow midl bidlow lowbid bidl l min tief mínimo mínima "
    "plusbas минимум мин 最低 最低价 最低價 安値",
    "close": "close closeprice closingprice closelast 종가 현재가 closepric curprc stckclpr "
    "stckprpr futsprpr bstpnmixprpr ovrsnmixprpr clpr clos tddclsprc clsprcidx tradeprice pxlast "
    "trdprc1 priceclose last lastprice latest settle settlement midclose midc bidclose closebid "
    "bidc price prc c schluss schlusskurs zuletzt cierre último fechamento clôture dernier "
    "закрытие цена 收盘 收盘价 收盤 收盤價 終値",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted adjcloseprice adjustmentclose "
    "adjusted 수정종가 調整後終値",
    "volume": "volume 거래량 체결량 체결거래량 trdeqty cntgvol acmlvol trqu acctrdvol jdiffvol "
    "tvol evol candleacctradevolume accumulatedtradingvolume realvolume vol totalvolume pxvolume "
    "acvoluns sharestraded totaltradedquantity tottrdqty basevolume volumeof v volumen объём объем "
    "成交量 成交股數 出来高",
    "tick_volume": "tickvol tickvolume tickqty",
    "adj_volume": "adjvolume adjustedvolume volumeadj adjustmentvolume 수정거래량",
    "split": "stocksplits splitcoefficient splitfactor splitratio splits split 분할비율",
    "contract": "contract contractmonth contractcode contractname deliverymonth localsymbol expiry "
    "expirydate expiration expirationdate 월물 合约 合约代码 限月",
}
# Columns that the account uses, and that can be custom features too.
ACCOUNTING_COLUMN_ALIASES = {
    "dividend": "dividend dividends dividendamount divcash cashdividend cashdividends exdividend "
    "divamt 배당금 현금배당 现金分红 配当金",
    "funding": "funding fundingrate fundingrates lastfundingrate fundingsum 펀딩비 펀딩비율",
}
# In FinanceData's marcap data set: the close minus the base price, and the listed shares.
MARCAP_HEADERS = {"change": "Changes", "shares": "Stocks"}
MARKET_CAP_ALIASES = (
    "marketcap marcap marketcapitalization marketcapitalisation mktcap mcap curmktcap dlycap "
    "totalmv mrkttotamt 시가총액 상장시가총액 시총 总市值 總市值 時価総額"
)
FUNDING_COLUMN_ALIASES = KEY_COLUMN_ALIASES | {
    "date": f"fundingtime calctime fundingratetimestamp {DATE_ALIASES}",
    "rate": "fundingrate lastfundingrate funding rate 펀딩비 펀딩비율",
}
TEXT_COLUMNS = {*KEY_COLUMN_ALIASES, "contract", "split"}
OHLC_COLUMNS = ["open", "high", "low", "close"]

BASE_NAME_PATTERN = (
    r"(?P<name>(?:adj(?:usted)?[\W_]*)?(?:open|high|low|close|volume)(?:[\W_]?price)?"
    r"|adjusted|price|last|[시고저종]가|거래량)"
)
# Headers that are qualified with a code.
QUALIFIED_HEADER_PATTERNS = [
    re.compile(rf"(?i){pattern}")
    for pattern in (
        rf"\('{BASE_NAME_PATTERN}', '(?P<code>.+)'\)",  # a flattened pandas MultiIndex
        rf"\('(?P<code>.+)', '{BASE_NAME_PATTERN}'\)",
        rf"{BASE_NAME_PATTERN}\s*[(\[](?P<code>.+)[)\]]",
        rf"(?P<code>.+?)[\W_]+{BASE_NAME_PATTERN}",
        rf"{BASE_NAME_PATTERN}[\W_]+(?P<code>.+)",
    )
]


def normalize_header(header: str) -> str:
    """Return `header` in lower case, without whitespace, punctuation or a bracketed unit."""
    name = unicodedata.normalize("NFKC", header).lower()
    name = re.sub(r"^\('([^']*)', ''\)$", r"\1", name)
    # pandas appends a suffix to a duplicate name, as in Close.1.
    name = re.sub(r"^\d\. |\.\d+$|(?<=.)[(\[].*[)\]]|[\W_]", "", name)
    # "Volume BTC" is the volume, but "Volume USDT" is the turnover and "Volume MA" an indicator.
    return re.sub(r"^volume(?!ma|usd|adj|n$).+", "volumeof", name)


def split_qualified_header(header: str) -> tuple[str, str]:
    """Split a `header` such as AAPL.Close or Close_SPY into (normalized base name, code).

    The code is "" if `header` contains none.
    """
    for pattern in QUALIFIED_HEADER_PATTERNS:
        if match := pattern.fullmatch(header.strip()):
            return normalize_header(match["name"]), match["code"]
    return normalize_header(header), ""


def match_columns(header_names: list[str], column_aliases: dict[str, str]) -> dict[str, int]:
    """Map each column of `column_aliases` that occurs in `header_names` to its index there.

    `header_names` must be normalized with `normalize_header`.
    """
    # C, O, T and V are also tickers, so single letters match only in a narrow OHLC table.
    has_letter_headers = {*"ohlc"} <= {*header_names} and len(header_names) < 20
    index_by_name = {
        name: index
        for index, name in reversed(list(enumerate(header_names)))
        if has_letter_headers or len(name) > 1 or not name.isascii()
    }
    column_indices: dict[str, int] = {}
    for column, aliases in column_aliases.items():
        matches = [index_by_name[alias] for alias in aliases.split() if alias in index_by_name]
        if matches := [index for index in matches if index != column_indices.get("date")]:
            column_indices[column] = matches[0]
    if "adj_close" in column_indices and "close" not in column_indices:
        # The table has only adjusted prices, so they serve as the OHLC columns.
        base_names = [re.sub(r"^adj(usted|ustment)?", "", name) for name in header_names]
        base_names[column_indices["adj_close"]] = "close"
        return match_columns(
            base_names,
            {column: column_aliases[column] for column in column_aliases if column != "adj_close"},
        )
    return column_indices


def match_accounting_columns(headers: list[str]) -> dict[str, str]:
    """Map each column of `ACCOUNTING_COLUMN_ALIASES` and `MARCAP_HEADERS` to its header, if any."""
    header_names = [normalize_header(header) for header in headers]
    column_indices = match_columns(header_names, ACCOUNTING_COLUMN_ALIASES)
    matches = {column: headers[index] for column, index in column_indices.items()}
    if {"Changes", "Marcap"} <= {*headers}:
        matches |= {name: header for name, header in MARCAP_HEADERS.items() if header in headers}
    return matches


def find_market_cap_header(headers: list[str]) -> str | None:
    """Return the one of `headers` that names a market capitalisation, if any."""
    header_names = [normalize_header(header) for header in headers]
    index = match_columns(header_names, {"market_cap": MARKET_CAP_ALIASES}).get("market_cap")
    return None if index is None else headers[index]
