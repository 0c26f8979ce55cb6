"""Korean shares through Korea Investment's Open API, on the Korea Exchange."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.brokers.credentials import Credentials
from a3c_trader.brokers.kis_connection import SEOUL_OFFSET, KisConnection
from a3c_trader.brokers.types import Balances, BrokerError, Clock, Order, OrderState, Quote
from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.data.symbols import KOREAN_CODE_PATTERN
from a3c_trader.data.ticks import KOREAN_FUND_TICKS, KOREAN_PRICE_BOUNDS, KOREAN_TICKS
from a3c_trader.serialization import JsonObject
from a3c_trader.utils import UserError

KIS = "kis"
LIMIT_ORDER = {"ORD_DVSN": "00", "EXCG_ID_DVSN_CD": "KRX"}
SALE_SIDE = "01"
HALTED_STATUS = "58"
MAX_CLOCK_SKEW = pd.Timedelta(minutes=10)
ORDER_EXPIRY_TIME = pd.Timedelta(hours=17)  # in Seoul, after even a delayed close
RECENT_ORDER_PERIOD = pd.DateOffset(months=3)  # older orders have another transaction id
BALANCE_FIELDS = {
    "AFHR_FLPR_YN": "N",
    "OFL_YN": "",
    "INQR_DVSN": "02",
    "UNPR_DVSN": "01",
    "FUND_STTL_ICLD_YN": "N",
    "FNCG_AMT_AUTO_RDPT_YN": "N",
    "PRCS_DVSN": "00",
}
ORDER_LIST_FIELDS = {
    **dict.fromkeys(("SLL_BUY_DVSN_CD", "CCLD_DVSN", "INQR_DVSN_3"), "00"),
    **dict.fromkeys(("PDNO", "ODNO", "ORD_GNO_BRNO", "INQR_DVSN_1"), ""),
    "INQR_DVSN": "01",  # oldest first, so that a new order does not shift the pages
    "EXCG_ID_DVSN_CD": "KRX",
}
BAR_FIELDS = {
    "open": "stck_oprc",
    "high": "stck_hgpr",
    "low": "stck_lwpr",
    "close": "stck_clpr",
    "volume": "acml_vol",
    "traded": "acml_tr_pbmn",
    "change": "prdy_vrss",
}


class OrderRow(NamedTuple):
    """One order in the broker's list of a day. Quantities are signed."""

    broker_id: str  # the branch and the order number, joined by a hyphen
    symbol: str
    quantity: float
    limit_price: float
    time: pd.Timestamp
    filled_quantity: float
    price: float
    state: OrderState


class KisBroker:
    def __init__(
        self, credentials: Credentials, is_live: bool, clock: Clock, call_rate: float
    ) -> None:
        self.clock = clock
        self.connection = KisConnection(credentials, is_live, clock, call_rate)
        match = re.fullmatch(r"(\d{8})-?(\d\d)", credentials.read_secret("ACCOUNT"))
        if not match:
            raise UserError(f"{credentials.prefix}ACCOUNT must have the form 12345678-01.")
        credentials.add_secret(match[1])
        self._account = {"CANO": match[1], "ACNT_PRDT_CD": match[2]}
        self.fund_codes: set[str] = set()

    def get_seoul_date(self) -> pd.Timestamp:
        return (self.clock.get_time() + SEOUL_OFFSET).normalize()

    def fetch_balances(self, codes: Collection[str]) -> Balances:
        quantities: Counter[str] = Counter()
        fields = self._account | BALANCE_FIELDS
        for page in self.connection.fetch_pages("trading/inquire-balance", "TTTC8434R", fields):
            for row in page["output1"]:
                quantities[row["pdno"][-6:]] += int(row["hldg_qty"])
        cash = float(page["output2"][0]["prvs_rcdl_excc_amt"])  # after the T+2 settlements
        return Balances(cash, {code: float(quantities[get_symbol(code)[-6:]]) for code in codes})

    def fetch_quote(self, code: str) -> Quote:
        fields = {"FID_COND_MRKT_DIV_CODE": "J", "FID_INPUT_ISCD": get_symbol(code)}
        reply, _ = self.connection.call("GET", "quotations/inquire-price", "FHKST01010100", fields)
        row = reply["output"]
        price = read_number(row, "stck_prpr")
        # A share's tick is never finer than that of the day's lowest possible price.
        min_price = read_number(row, "stck_llam")
        if 0 < read_number(row, "aspr_unit") < self.get_tick_size(code, min_price):
            self.fund_codes.add(code)
        return Quote(
            price,
            is_halted=row.get("iscd_stat_cls_code") == HALTED_STATUS or not price,
            min_price=min_price,
            max_price=read_number(row, "stck_mxpr") or np.inf,
        )

    def get_tick_size(self, code: str, price: float) -> float:
        ticks = KOREAN_FUND_TICKS if code in self.fund_codes else KOREAN_TICKS
        return float(ticks[KOREAN_PRICE_BOUNDS.searchsorted(price, "right")])

    def fetch_buying_power(self, code: str, price: float) -> float:
        fields = self._account | {
            "PDNO": get_symbol(code),
            "ORD_UNPR": f"{price:.0f}",
            "ORD_DVSN": "01",
            "CMA_EVLU_AMT_ICLD_YN": "N",
            "OVRS_ICLD_YN": "N",
        }
        reply, _ = self.connection.call("GET", "trading/inquire-psbl-order", "TTTC8908R", fields)
        return float(reply["output"]["nrcvb_buy_amt"])

    def validate_codes(
        self, codes: Collection[str], date: str, leverage: float, own_orders: Sequence[Order]
    ) -> None:
        if pd.Timestamp(date) > self.get_seoul_date():
            return
        # Without a client order id, another order in the same code could be taken for ours.
        rows = list_unclaimed_rows(self.fetch_order_rows(pd.Timestamp(date)), own_orders)
        symbols = {row.symbol for row in rows if row.state == "open" or row.filled_quantity}
        unconfirmed_codes = {order.code for order in own_orders if order.state == "unconfirmed"}
        conflicts = [code for code in codes if get_symbol(code)[-6:] in symbols]
        if conflicts := [code for code in conflicts if code not in unconfirmed_codes]:
            raise UserError(
                f"kis has orders of today in {format_code_list(conflicts)} that this account did "
                "not send. Cancel them, or if they have filled, wait for the next session."
            )

    def submit_order(self, order: Order) -> str:
        is_sale = order.quantity < 0
        fields = self._account | LIMIT_ORDER
        fields |= {
            "PDNO": get_symbol(order.code),
            "ORD_QTY": f"{abs(order.quantity):.0f}",
            "ORD_UNPR": f"{order.limit_price:.0f}",
            "SLL_TYPE": "01" if is_sale else "",
            "CNDT_PRIC": "",
        }
        tr_id = "TTTC0011U" if is_sale else "TTTC0012U"
        reply, _ = self.connection.call("POST", "trading/order-cash", tr_id, fields)
        return f"{reply['output']['KRX_FWDG_ORD_ORGNO']}-{reply['output']['ODNO']}"

    def cancel_order(self, order: Order) -> None:
        assert order.broker_id
        # Order numbers restart each day, so an earlier day's could be another order's by now.
        if pd.Timestamp(order.session) != self.get_seoul_date():
            return
        branch, order_number = order.broker_id.split("-")
        fields = self._account | LIMIT_ORDER
        fields |= {
            "KRX_FWDG_ORD_ORGNO": branch,
            "ORGN_ODNO": order_number,
            "RVSE_CNCL_DVSN_CD": "02",
            "ORD_QTY": "0",
            "ORD_UNPR": "0",
            "QTY_ALL_ORD_YN": "Y",
        }
        self.connection.call("POST", "trading/order-rvsecncl", "TTTC0013U", fields)

    def fetch_orders(self, orders: Sequence[Order], own_orders: Sequence[Order]) -> list[Order]:
        found_orders = []
        for session in dict.fromkeys(order.session for order in orders):
            rows = self.fetch_order_rows(pd.Timestamp(session))
            claims = [order for order in own_orders if order.session == session]
            for order in orders:
                if order.session == session and (row := find_row(order, rows, claims)):
                    found_order = replace(
                        order,
                        broker_id=order.broker_id or row.broker_id,
                        state=row.state,
                        filled_quantity=row.filled_quantity,
                        price=row.price,
                    )
                    claims.append(found_order)
                    found_orders.append(found_order)
        return found_orders

    def fetch_order_rows(self, date: pd.Timestamp) -> list[OrderRow]:
        """Return the orders of `date`. An amendment or a cancellation is a row, but no order."""
        today = self.get_seoul_date()
        tr_id = "TTTC0081R" if date > today - RECENT_ORDER_PERIOD else "CTSC9215R"
        fields = self._account | ORDER_LIST_FIELDS
        fields |= dict.fromkeys(("INQR_STRT_DT", "INQR_END_DT"), f"{date:%Y%m%d}")
        is_expired = self.clock.get_time() + SEOUL_OFFSET > date + ORDER_EXPIRY_TIME
        return [
            parse_order_row(row, date, is_expired)
            for page in self.connection.fetch_pages("trading/inquire-daily-ccld", tr_id, fields)
            for row in page["output1"]
            if row.get("odno") and not read_number(row, "orgn_odno")
        ]

    def fetch_daily_bars(
        self, code: str, first_date: pd.Timestamp, last_date: pd.Timestamp
    ) -> list[JsonObject]:
        """Return the unadjusted bars of `code`, with the keys `date` and those of `BAR_FIELDS`."""
        fields = {
            "FID_COND_MRKT_DIV_CODE": "J",
            "FID_INPUT_ISCD": get_symbol(code),
            "FID_INPUT_DATE_1": f"{first_date:%Y%m%d}",
            "FID_INPUT_DATE_2": f"{last_date:%Y%m%d}",
            "FID_PERIOD_DIV_CODE": "D",
            "FID_ORG_ADJ_PRC": "1",
        }
        path = "quotations/inquire-daily-itemchartprice"
        reply, _ = self.connection.call("GET", path, "FHKST03010100", fields)
        return [
            {"date": row["stck_bsop_date"]}
            | {name: read_number(row, key) for name, key in BAR_FIELDS.items()}
            for row in reply.get("output2") or ()
            if read_number(row, "stck_clpr")
        ]


def get_symbol(code: str) -> str:
    """Return the broker's spelling of `code`: six characters, after a Q for an ETN."""
    if not (match := KOREAN_CODE_PATTERN.match(code)):
        raise UserError(f"{code} is not a Korean code, so kis cannot trade it. Check --code.")
    return ("Q" if code[0] in "Qq" else "") + match[1].upper()


def read_number(row: JsonObject, key: str) -> float:
    return float(str(row.get(key, "")).strip() or 0)


def parse_order_row(row: JsonObject, date: pd.Timestamp, is_expired: bool) -> OrderRow:
    """Parse `row`. An order that `is_expired` keeps its remaining quantity in the list."""
    sign = -1 if row["sll_buy_dvsn_cd"] == SALE_SIDE else 1
    quantity = float(row["ord_qty"])
    filled_quantity = float(row["tot_ccld_qty"])
    rejected_quantity = read_number(row, "rjct_qty")
    # The documentation and the replies spell this field differently.
    cancelled_quantity = read_number(row, "cncl_cfrm_qty") or read_number(row, "cnc_cfrm_qty")
    is_closed = filled_quantity + rejected_quantity + cancelled_quantity >= quantity
    state: OrderState = "open"
    if filled_quantity >= quantity:
        state = "filled"
    elif rejected_quantity:
        state = "rejected"
    elif is_expired or is_closed or not float(row["rmn_qty"]):
        state = "cancelled"
    # The mean price is rounded, and the total is not.
    value = read_number(row, "tot_ccld_amt") or filled_quantity * read_number(row, "avg_prvs")
    return OrderRow(
        f"{row['ord_gno_brno']}-{row['odno']}",
        row["pdno"][-6:],
        sign * quantity,
        read_number(row, "ord_unpr"),
        pd.Timestamp(f"{date:%Y%m%d}T{row['ord_tmd']}") - SEOUL_OFFSET,
        sign * filled_quantity + 0.0,
        value / filled_quantity if filled_quantity else 0.0,
        state,
    )


def get_order_number(broker_id: str) -> int:
    return int(broker_id.rpartition("-")[2])


def list_unclaimed_rows(rows: Sequence[OrderRow], own_orders: Sequence[Order]) -> list[OrderRow]:
    numbers = {get_order_number(order.broker_id) for order in own_orders if order.broker_id}
    return [row for row in rows if get_order_number(row.broker_id) not in numbers]


def find_row(
    order: Order, rows: Sequence[OrderRow], own_orders: Sequence[Order]
) -> OrderRow | None:
    """Return the row of `order`: by its number, or without one by its terms and its time."""
    if order.broker_id:
        number = get_order_number(order.broker_id)
        return next((row for row in rows if get_order_number(row.broker_id) == number), None)
    terms = get_symbol(order.code)[-6:], order.quantity, order.limit_price
    matches = [
        row
        for row in list_unclaimed_rows(rows, own_orders)
        if (row.symbol, row.quantity, row.limit_price) == terms
        and row.time >= pd.Timestamp(order.sent_at).tz_localize(None) - MAX_CLOCK_SKEW
    ]
    if len(matches) > 1:
        raise BrokerError(
            f"kis has {len(matches)} orders like {order.describe()}. Cancel any that is open, "
            "and state the account with --holdings and --cash."
        )
    return next(iter(matches), None)
