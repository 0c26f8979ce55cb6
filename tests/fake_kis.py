"""Korea Investment's Open API as its samples document it, with its own books.

The account is on 40% margin, so the server lets a client overspend. Orders rest from 08:30, and
fill from 09:00 at `prices`, which the test sets.
"""

import math
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from tests.fake_hosts import FakeHost

DEMO_ORIGIN = "https://openapivts.koreainvestment.com:29443"
LIVE_ORIGIN = "https://openapi.koreainvestment.com:9443"
TICKS = ((2000, 1), (5000, 5), (20_000, 10), (50_000, 50), (200_000, 100), (500_000, 500))
MARGIN_RATE = 0.4
BRANCH = "00950"
ENDPOINTS = {  # the live transaction id: the method, the path, the handler and the required fields
    "TTTC0012U": ("POST", "trading/order-cash", "place_order", "PDNO ORD_DVSN ORD_QTY ORD_UNPR"),
    "TTTC0011U": ("POST", "trading/order-cash", "place_order", "PDNO ORD_DVSN ORD_QTY ORD_UNPR"),
    "TTTC0013U": (
        "POST",
        "trading/order-rvsecncl",
        "cancel_order",
        "KRX_FWDG_ORD_ORGNO ORGN_ODNO ORD_DVSN RVSE_CNCL_DVSN_CD ORD_QTY ORD_UNPR QTY_ALL_ORD_YN "
        "EXCG_ID_DVSN_CD",
    ),
    "TTTC8434R": (
        "GET",
        "trading/inquire-balance",
        "get_balance",
        "AFHR_FLPR_YN OFL_YN INQR_DVSN UNPR_DVSN FUND_STTL_ICLD_YN FNCG_AMT_AUTO_RDPT_YN PRCS_DVSN",
    ),
    "TTTC8908R": (
        "GET",
        "trading/inquire-psbl-order",
        "get_buying_power",
        "PDNO ORD_UNPR ORD_DVSN CMA_EVLU_AMT_ICLD_YN OVRS_ICLD_YN",
    ),
    "TTTC0081R": (
        "GET",
        "trading/inquire-daily-ccld",
        "list_orders",
        "INQR_STRT_DT INQR_END_DT SLL_BUY_DVSN_CD CCLD_DVSN INQR_DVSN INQR_DVSN_3 PDNO ODNO",
    ),
    "FHKST01010100": ("GET", "quotations/inquire-price", "get_quote", "FID_COND_MRKT_DIV_CODE"),
    "FHKST03010100": (
        "GET",
        "quotations/inquire-daily-itemchartprice",
        "list_bars",
        "FID_COND_MRKT_DIV_CODE FID_PERIOD_DIV_CODE FID_ORG_ADJ_PRC",
    ),
}


def get_tick(price):
    return next((tick for bound, tick in TICKS if price < bound), 1000)


def floor_to_tick(price):
    return int(price // get_tick(price) * get_tick(price))


def build_error(code, message, status=200):
    return status, {"rt_cd": "1", "msg_cd": code, "msg1": message}


def build_reply(**outputs):
    return 200, {"rt_cd": "0", "msg_cd": "KIOK0000", "msg1": "정상처리 되었습니다.", **outputs}


def is_order(request):
    return request.path.endswith("order-cash")


@dataclass
class KisOrder:
    time: pd.Timestamp  # in Seoul
    number: int
    code: str
    quantity: int  # negative for a sale
    limit: int
    filled: int = 0
    value: int = 0
    cancelled: int = 0
    original_number: int = 0  # of the order that this row cancels

    @property
    def remaining(self):
        return 0 if self.original_number else abs(self.quantity) - self.filled - self.cancelled


class FakeKis(FakeHost):
    rate_limit_reply = build_error("EGW00201", "초당 거래건수를 초과하였습니다.", 500)
    error_reply = build_error("EGW00002", "서버 에러가 발생했습니다.", 500)

    def __init__(self, is_live=False, cash=10_000_000, fee=0.0, tax=0.0):
        super().__init__()
        self.is_live = is_live
        kind = "live" if is_live else "demo"
        self.key = f"PS{kind}AppKey0123456789abcdefghijklmn"
        self.secret = f"{kind}/App+Secret0123456789abcdefghijklmnopqrstuvwxyz="
        self.account = "64202468" if is_live else "50135791"
        self.cash = self.min_cash = cash  # after all settlements
        self.fee = fee
        self.tax = tax
        self.positions = Counter()
        self.closes = {}
        self.prices = {}
        self.halted_codes = set()
        self.fill_fractions = {}  # of an order, by code
        self.accepts_auction_orders = True
        self.bars = None  # marcap's rows
        self.orders = []
        self.tokens = {}  # the time of issue, by token
        self.last_call_time = pd.Timestamp.min
        self.rate_violation_count = 0

    @property
    def environment(self):
        prefix = f"A3C_KIS_{'LIVE' if self.is_live else 'DEMO'}_"
        values = {"KEY": self.key, "SECRET": self.secret, "ACCOUNT": f"{self.account}-01"}
        return {prefix + name: value for name, value in values.items()}

    @property
    def secrets(self):
        return [self.key, self.secret, self.account, *self.tokens]

    @property
    def placed_orders(self):
        return [order for order in self.orders if not order.original_number]

    @property
    def holdings(self):
        return {code: quantity for code, quantity in self.positions.items() if quantity}

    def list_open_orders(self):
        return [o for o in self.orders if o.remaining and o.time.date() == self.now.date()]

    def handle(self, request):
        self.now = request.time + pd.Timedelta(hours=9)
        if request.path == "/oauth2/tokenP":
            return self.issue_token(request.parameters)
        if self.now < self.last_call_time + pd.Timedelta(seconds=1 / 18 if self.is_live else 1):
            self.rate_violation_count += 1
            return self.rate_limit_reply
        self.last_call_time = self.now
        headers = request.headers
        issue_time = self.tokens.get(headers["authorization"].removeprefix("Bearer "))
        if not issue_time or (headers["appkey"], headers["appsecret"]) != (self.key, self.secret):
            return build_error("EGW00121", "유효하지 않은 token 입니다.", 500)
        if self.now >= issue_time + pd.Timedelta(days=1):
            return build_error("EGW00123", "기간이 만료된 token 입니다.", 500)
        tr_id = headers["tr_id"]
        assert tr_id[0] in ("FT" if self.is_live else "FV") and headers["custtype"] == "P"
        method, path, handler, fields = ENDPOINTS[tr_id.replace("V", "T", 1)]
        assert (request.method, request.path) == (method, f"/uapi/domestic-stock/v1/{path}")
        parameters = request.parameters
        assert set(fields.split()) <= set(parameters)
        assert all(isinstance(value, str) for value in parameters.values())
        if "trading" in path:
            assert (parameters["CANO"], parameters["ACNT_PRDT_CD"]) == (self.account, "01")
        self.match_orders()
        return getattr(self, handler)(parameters, headers)

    def issue_token(self, parameters):
        expected = {
            "grant_type": "client_credentials",
            "appkey": self.key,
            "appsecret": self.secret,
        }
        if parameters != expected:
            return 403, {
                "error_code": "EGW00103",
                "error_description": "유효하지 않은 AppKey입니다.",
            }
        if any(self.now - time < pd.Timedelta(minutes=1) for time in self.tokens.values()):
            return 403, {"error_code": "EGW00133", "error_description": "1분당 1회"}
        token = f"eyJ0eXAiOiJKV1Qi.{self.key[::-1]}.{len(self.tokens)}"
        self.tokens[token] = self.now
        expiry_time = f"{self.now + pd.Timedelta(days=1):%Y-%m-%d %H:%M:%S}"
        return 200, {"access_token": token, "access_token_token_expired": expiry_time}

    def is_between(self, start, stop):
        return self.now.day_of_week < 5 and start <= f"{self.now:%H:%M}" < stop

    def match_orders(self):
        if not self.is_between("09:00", "15:30"):
            return
        for order in self.list_open_orders():
            price = self.prices[order.code]
            sign = 1 if order.quantity > 0 else -1
            max_filled = int(abs(order.quantity) * self.fill_fractions.get(order.code, 1))
            size = max(max_filled - order.filled, 0) if sign * (order.limit - price) >= 0 else 0
            order.filled += size
            order.value += size * price
            self.positions[order.code] += sign * size
            cost = size * price * (self.fee + (self.tax if sign < 0 else 0))
            self.cash -= sign * size * price + cost
            self.min_cash = min(self.min_cash, self.cash)

    def get_free_cash(self):
        purchases = [order for order in self.list_open_orders() if order.quantity > 0]
        return self.cash - sum(o.remaining * o.limit * (1 + self.fee) for o in purchases)

    def get_price_limits(self, code):
        close = self.closes[code]
        lower = close * 0.7
        return math.ceil(lower / get_tick(lower)) * get_tick(lower), floor_to_tick(close * 1.3)

    def add_order(self, *terms, **fields):
        number = 1 + sum(order.time.date() == self.now.date() for order in self.orders)
        self.orders.append(KisOrder(self.now, number, *terms, **fields))
        output = {"KRX_FWDG_ORD_ORGNO": BRANCH, "ODNO": f"{number:010}"}
        return build_reply(output=output | {"ORD_TMD": f"{self.now:%H%M%S}"})

    def place_order(self, parameters, headers):
        code, size, limit = (
            parameters["PDNO"],
            int(parameters["ORD_QTY"]),
            int(parameters["ORD_UNPR"]),
        )
        assert (parameters["ORD_DVSN"], parameters["EXCG_ID_DVSN_CD"]) == ("00", "KRX")
        if not self.is_between("08:30" if self.accepts_auction_orders else "09:00", "15:30"):
            return build_error("40570000", "모의투자 장시작전 입니다.")
        lower, upper = self.get_price_limits(code)
        if limit % get_tick(limit) or not lower <= limit <= upper or size < 1:
            return build_error("40030000", "호가단위 오류입니다.")
        if headers["tr_id"].endswith("0011U"):
            orders = self.list_open_orders()
            offered = sum(o.remaining for o in orders if o.code == code and o.quantity < 0)
            if size > self.positions[code] - offered:
                return build_error("40240000", "잔고내역이 없습니다.")
            return self.add_order(code, -size, limit)
        if MARGIN_RATE * size * limit > self.get_free_cash():
            return build_error("40250000", "주문가능금액이 부족합니다.")
        reply = self.add_order(code, size, limit)
        self.min_cash = min(self.min_cash, self.get_free_cash())
        return reply

    def cancel_order(self, parameters, headers):
        assert (parameters["RVSE_CNCL_DVSN_CD"], parameters["QTY_ALL_ORD_YN"]) == ("02", "Y")
        assert parameters["KRX_FWDG_ORD_ORGNO"] == BRANCH
        for order in self.list_open_orders():
            if order.number == int(parameters["ORGN_ODNO"]):
                order.cancelled = order.remaining
                quantity = int(math.copysign(order.cancelled, order.quantity))
                return self.add_order(order.code, quantity, 0, original_number=order.number)
        return build_error("40330000", "정정/취소할 수량이 없습니다.")

    def build_page(self, rows, page_size, parameters, headers, **outputs):
        start = int(parameters["CTX_AREA_NK100"]) if headers["tr_cont"] == "N" else 0
        stop = start + page_size
        cursor = {"ctx_area_fk100": "query".ljust(100), "ctx_area_nk100": str(stop).ljust(100)}
        continuation = ("M" if start else "F") if stop < len(rows) else "D"
        status, reply = build_reply(output1=rows[start:stop], **outputs, **cursor)
        return status, reply, {"tr_cont": continuation}

    def get_balance(self, parameters, headers):
        rows = [{"pdno": code, "hldg_qty": str(size)} for code, size in self.positions.items()]
        summary = {"dnca_tot_amt": "0", "prvs_rcdl_excc_amt": str(int(self.cash))}
        page_size = 50 if self.is_live else 20
        return self.build_page(rows, page_size, parameters, headers, output2=[summary])

    def get_buying_power(self, parameters, headers):
        cash = max(int(self.get_free_cash()), 0)
        amounts = {"nrcvb_buy_amt": str(cash), "max_buy_amt": str(int(cash / MARGIN_RATE))}
        return build_reply(output=amounts)

    def list_orders(self, parameters, headers):
        first, last = parameters["INQR_STRT_DT"], parameters["INQR_END_DT"]
        rows = [
            {
                "ord_dt": f"{order.time:%Y%m%d}",
                "ord_tmd": f"{order.time:%H%M%S}",
                "ord_gno_brno": BRANCH,
                "odno": f"{order.number:010}",
                "orgn_odno": f"{order.original_number:010}" if order.original_number else "",
                "pdno": order.code,
                "sll_buy_dvsn_cd": "02" if order.quantity > 0 else "01",
                "ord_qty": str(abs(order.quantity)),
                "ord_unpr": str(order.limit),
                "tot_ccld_qty": str(order.filled),
                "tot_ccld_amt": str(order.value),
                "avg_prvs": str(order.value // max(order.filled, 1)),
                "cncl_yn": "Y" if order.original_number else "N",
                "cncl_cfrm_qty": str(order.cancelled),
                "rmn_qty": str(order.remaining),
                "rjct_qty": "0",
            }
            for order in self.orders[:: 1 if parameters["INQR_DVSN"] == "01" else -1]
            if first <= f"{order.time:%Y%m%d}" <= last
        ]
        return self.build_page(rows, 100 if self.is_live else 15, parameters, headers, output2={})

    def get_quote(self, parameters, headers):
        code = parameters["FID_INPUT_ISCD"]
        price = (self.prices if self.is_between("09:00", "24:00") else self.closes)[code]
        lower, upper = self.get_price_limits(code)
        row = {"stck_prpr": price, "stck_llam": lower, "stck_mxpr": upper}
        row["aspr_unit"] = get_tick(price)
        row["iscd_stat_cls_code"] = 58 if code in self.halted_codes else 55
        return build_reply(output={name: str(value) for name, value in row.items()})

    def list_bars(self, parameters, headers):
        assert parameters["FID_ORG_ADJ_PRC"] == "1"
        bars = self.bars[self.bars.Code == parameters["FID_INPUT_ISCD"]]
        bars = bars[
            bars.Date.between(parameters["FID_INPUT_DATE_1"], parameters["FID_INPUT_DATE_2"])
        ]
        keys = [
            "stck_oprc",
            "stck_hgpr",
            "stck_lwpr",
            "stck_clpr",
            "acml_vol",
            "acml_tr_pbmn",
            "prdy_vrss",
        ]
        columns = ["Open", "High", "Low", "Close", "Volume", "Amount", "Changes"]
        rows = [
            {"stck_bsop_date": f"{bar['Date']:%Y%m%d}"}
            | {key: str(int(bar[column])) for key, column in zip(keys, columns, strict=True)}
            for bar in bars.to_dict("records")[::-1]
        ]
        return build_reply(output1={}, output2=rows or [{}])
