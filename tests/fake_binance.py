"""Binance's spot and USDT-margined futures APIs as they are documented, with their own books."""

import hashlib
import hmac
from collections import Counter
from decimal import Decimal

from tests.fake_hosts import FakeHost

DEMO_ORIGINS = [f"https://demo-{name}.binance.com" for name in ("api", "fapi", "dapi")]
LIVE_ORIGINS = [f"https://{name}.binance.com" for name in ("api", "fapi", "dapi")]
TICK_SIZE = "0.01"
STEP_SIZE = "0.001"


def build_error(code, message, status=400):
    return status, {"code": code, "msg": message}


def is_order(request):
    return request.method == "POST" and request.path.endswith("/order")


class FakeBinance(FakeHost):
    """`positions` and `prices` are by coin. `cash` is the USDT of either wallet."""

    rate_limit_reply = (*build_error(-1003, "Too many requests.", 429), {"Retry-After": "7"})
    error_reply = build_error(-1000, "Unknown error, please check your request.", 503)

    def __init__(self, is_live=False, cash=100_000.0, fee=0.0):
        super().__init__()
        self.is_live = is_live
        kind = "live" if is_live else "demo"
        self.key = f"{kind}ApiKey0123456789abcdefghijklmnopqrstuvwxyz"
        self.secret = f"{kind}ApiSecret0123456789abcdefghijklmnopqrstuvw"
        self.secrets = [self.key, self.secret]
        self.cash = self.min_cash = cash
        self.fee = fee
        self.min_notional = 5
        self.clock_error_ms = 0  # by which the client's clock is fast
        self.is_hedged = False
        self.margin_type = "CROSSED"
        self.leverage = 20
        self.prices = {}
        self.positions = Counter()
        self.entry_prices = Counter()
        self.fill_fractions = {}  # of an order, by coin
        self.orders = []
        self.trades = []

    @property
    def environment(self):
        prefix = f"A3C_BINANCE_{'LIVE' if self.is_live else 'DEMO'}_"
        return {f"{prefix}KEY": self.key, f"{prefix}SECRET": self.secret}

    @property
    def holdings(self):
        return {coin: quantity for coin, quantity in self.positions.items() if quantity}

    def list_open_orders(self):
        return [order for order in self.orders if order["status"] in ("NEW", "PARTIALLY_FILLED")]

    def handle(self, request):
        self.time_ms = int(request.time.timestamp() * 1000) - self.clock_error_ms
        _, api, _, endpoint = request.path.split("/", 3)
        self.is_futures = api == "fapi"
        parameters = request.parameters
        if endpoint == "time":
            return 200, {"serverTime": self.time_ms}
        if endpoint == "exchangeInfo":
            symbols = [] if api == "dapi" else list(map(self.describe_market, self.prices))
            return 200, {"symbols": symbols}
        if endpoint == "ticker/24hr":
            symbol = parameters["symbol"]
            return 200, {"symbol": symbol, "lastPrice": str(self.prices[symbol[:-4]])}
        payload, _, signature = (request.query + request.body).partition("&signature=")
        expected = hmac.new(self.secret.encode(), payload.encode(), hashlib.sha256).hexdigest()
        if request.headers["x-mbx-apikey"] != self.key or signature != expected:
            return build_error(-1022, "Signature for this request is not valid.")
        if not -1000 < self.time_ms - int(parameters["timestamp"]) <= int(parameters["recvWindow"]):
            return build_error(-1021, "Timestamp for this request is outside of the recvWindow.")
        if endpoint == "order":
            return self.serve_order(request.method, parameters)
        return 200, self.query_account(endpoint, parameters.get("symbol"))

    def describe_market(self, coin):
        notional = {"filterType": "NOTIONAL", "minNotional": str(self.min_notional)}
        market = {"symbol": f"{coin}USDT", "baseAsset": coin, "quoteAsset": "USDT"}
        if self.is_futures:
            notional = {"filterType": "MIN_NOTIONAL", "notional": str(self.min_notional)}
            market |= {"contractType": "PERPETUAL", "marginAsset": "USDT"}
        filters = [
            {"filterType": "PRICE_FILTER", "minPrice": TICK_SIZE, "tickSize": TICK_SIZE},
            {"filterType": "LOT_SIZE", "minQty": STEP_SIZE, "stepSize": STEP_SIZE},
            notional,
        ]
        return market | {"status": "TRADING", "orderTypes": ["LIMIT", "MARKET"], "filters": filters}

    def get_unrealized_profit(self, coin):
        return self.positions[coin] * (self.prices[coin] - self.entry_prices[coin])

    def query_account(self, endpoint, symbol):
        symbols = {coin: f"{coin}USDT" for coin in self.prices}
        match endpoint:
            case "account" if self.is_futures:
                equity = str(self.cash + sum(map(self.get_unrealized_profit, self.prices)))
                asset = {"asset": "USDT", "marginBalance": equity, "availableBalance": equity}
                return {"assets": [asset | {"initialMargin": "0", "updateTime": self.time_ms}]}
            case "account":
                balances = {"USDT": self.cash, **self.positions}.items()
                rows = [{"asset": a, "free": f"{free:.8f}", "locked": "0"} for a, free in balances]
                return {"balances": rows}
            case "positionRisk":
                return [
                    {
                        "symbol": symbols[coin],
                        "positionSide": "BOTH",
                        "positionAmt": str(quantity),
                        "entryPrice": str(self.entry_prices[coin]),
                        "markPrice": str(self.prices[coin]),
                        "notional": str(quantity * self.prices[coin]),
                        "unRealizedProfit": f"{self.get_unrealized_profit(coin):.8f}",
                        "isolatedMargin": "0",
                        "liquidationPrice": "0",
                    }
                    for coin, quantity in self.holdings.items()
                ]
            case "leverageBracket":
                bracket = {"notionalFloor": 0, "maintMarginRatio": 0.004, "cum": 0}
                return [{"symbol": symbol, "brackets": [bracket]} for symbol in symbols.values()]
            case "positionSide/dual":
                return {"dualSidePosition": self.is_hedged}
            case "symbolConfig":
                config = {"marginType": self.margin_type, "leverage": self.leverage}
                return [{"symbol": symbol} | config for symbol in symbols.values()]
            case "openOrders":
                return [order for order in self.list_open_orders() if order["symbol"] == symbol]
            case "myTrades" | "userTrades":
                start_ms = int(self.requests[-1].parameters["startTime"])
                return [t for t in self.trades if t["symbol"] == symbol and t["time"] >= start_ms]
        raise AssertionError(f"unknown endpoint {endpoint}")

    def serve_order(self, method, parameters):
        if method == "POST":
            return self.place_order(parameters)
        for order in self.orders:
            if parameters.get("orderId") == str(order["orderId"]) or (
                parameters.get("origClientOrderId") == order["clientOrderId"]
            ):
                if method == "DELETE" and order not in self.list_open_orders():
                    return build_error(-2011, "Unknown order sent.")
                if method == "DELETE":
                    order["status"] = "CANCELED"
                return 200, order
        return build_error(-2013, "Order does not exist.")

    def place_order(self, parameters):
        """A client id must be unique only among the open orders, so it prevents no duplicate."""
        assert parameters["type"] == "LIMIT"
        coin = parameters["symbol"][:-4]
        size, limit = Decimal(parameters["quantity"]), Decimal(parameters["price"])
        sign = 1 if parameters["side"] == "BUY" else -1
        is_reduce_only = parameters.get("reduceOnly") == "true"
        if size % Decimal(STEP_SIZE) or limit % Decimal(TICK_SIZE):
            return build_error(-1111, "Precision is over the maximum defined for this asset.")
        if size * limit < self.min_notional and not is_reduce_only:
            return build_error(-1013, "Filter failure: NOTIONAL")
        if is_reduce_only and float(size) > -sign * self.positions[coin]:
            return build_error(-2022, "ReduceOnly Order is rejected.")
        needed, balance = (size * limit, self.cash) if sign > 0 else (size, self.positions[coin])
        if not self.is_futures and float(needed) > balance + 1e-9:
            return build_error(-2010, "Account has insufficient balance for requested action.")
        price = self.prices[coin]
        filled = (
            size * Decimal(self.fill_fractions.get(coin, 1)) * (sign * (float(limit) - price) >= 0)
        )
        filled -= filled % Decimal(STEP_SIZE)
        status = "PARTIALLY_FILLED" if filled else "NEW"
        if filled == size or parameters["timeInForce"] == "IOC":
            status = "FILLED" if filled == size else "EXPIRED"
        order = {name: parameters[name] for name in ("symbol", "side", "type", "price")}
        order |= {
            "orderId": len(self.orders) + 1,
            "clientOrderId": parameters["newClientOrderId"],
            "origQty": str(size),
            "executedQty": f"{filled:f}",
            "cumQuote"
            if self.is_futures
            else "cummulativeQuoteQty": f"{float(filled) * price:.8f}",
            "status": status,
            "time": self.time_ms,
        }
        self.orders.append(order)
        if filled:
            self.book_trade(order, coin, sign * float(filled), price)
        return 200, order

    def book_trade(self, order, coin, quantity, price):
        old_position = self.positions[coin]
        fee, fee_asset = round(abs(quantity) * price * self.fee, 8), "USDT"
        if self.is_futures:
            closed = min(abs(quantity), abs(old_position)) if quantity * old_position < 0 else 0
            side = 1 if old_position > 0 else -1
            self.cash += closed * side * (price - self.entry_prices[coin]) - fee
            kept, opened = abs(old_position) - closed, abs(quantity) - closed
            if opened:
                cost_basis = kept * self.entry_prices[coin] + opened * price
                self.entry_prices[coin] = cost_basis / (kept + opened)
        elif quantity > 0:  # a spot fee is taken from the asset that is received
            fee, fee_asset = round(quantity * self.fee, 8), coin
            self.cash -= quantity * price
            old_position -= fee
        else:
            self.cash -= quantity * price + fee
        self.positions[coin] = round(old_position + quantity, 8)
        self.min_cash = min(self.min_cash, self.cash)
        trade = {name: order[name] for name in ("symbol", "orderId", "time")}
        trade |= {"id": len(self.trades) + 1, "price": str(price), "qty": order["executedQty"]}
        trade |= {"commission": f"{fee:.8f}", "commissionAsset": fee_asset}
        if self.is_futures:
            self.trades.append(trade | {"side": order["side"], "maker": False})
        else:
            self.trades.append(trade | {"isBuyer": quantity > 0, "isMaker": False})
