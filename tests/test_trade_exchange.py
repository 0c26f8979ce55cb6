"""--mode trade at an exchange: the real ccxt, against a fake Binance."""

import logging

import pandas as pd
import pytest

from a3c_trader.brokers.credentials import Credentials
from a3c_trader.brokers.exchange import ExchangeBroker
from a3c_trader.brokers.exchange_client import create_exchange, list_origins
from a3c_trader.brokers.transport import RestrictedSession
from a3c_trader.brokers.types import Clock
from a3c_trader.utils import UserError
from tests.broker_accounts import FIRST_DAY, BrokerAccount, build_hosts_fixture, make_coin_prices
from tests.fake_binance import LIVE_ORIGINS, build_error, is_order

ccxt = pytest.importorskip("ccxt")

A, B, C = "AAA/USDT:USDT", "BBB/USDT:USDT", "CCC/USDT:USDT"
MANUAL_ORDER = {"symbol": "AAAUSDT", "status": "NEW", "clientOrderId": "web", "cumQuote": "0"}
binance_hosts = build_hosts_fixture("binance")


@pytest.fixture
def server(binance_hosts):
    return binance_hosts.demo


@pytest.fixture
def account(tmp_path, binance_hosts):
    table = make_coin_prices(":USDT").assign(funding=0.0)
    return BrokerAccount(tmp_path, binance_hosts, table, "--leverage 3")


def test_only_submit_sends_orders_and_only_live_reaches_the_live_host(
    account, server, binance_hosts, tmp_path
):
    assert account.run("", {A: 5}).status == 0
    assert server.requests and {request.method for request in server.requests} == {"GET"}
    account.trade()
    assert server.holdings == {"AAA": 5} and not binance_hosts.live.requests
    server.requests.clear()
    BrokerAccount(tmp_path, binance_hosts, account.table, name="live").trade({A: -2}, "--live")
    assert binance_hosts.live.holdings == {"AAA": -2} and not server.requests


def test_a_live_url_left_in_the_demo_table_is_blocked(account, binance_hosts, monkeypatch):
    enable_demo_trading = ccxt.binance.enable_demo_trading

    def enable_partly(exchange, is_enabled):
        enable_demo_trading(exchange, is_enabled)
        exchange.urls["api"]["fapiPrivate"] = "https://fapi.binance.com/fapi/v1"

    monkeypatch.setattr(ccxt.binance, "enable_demo_trading", enable_partly)
    outcome = account.run("--submit", {A: 5})
    assert outcome.status == 1 and "was blocked" in outcome.stderr
    assert not binance_hosts.live.requests


@pytest.mark.parametrize("name", ["upbit", "okx", "bitget"])
def test_an_exchange_without_a_separate_demo_host_needs_live(binance_hosts, name):
    with pytest.raises(UserError, match="needs --live"):
        create_exchange(name, is_live=False, is_derivative=False)


@pytest.mark.slow
def test_no_exchanges_demo_client_may_reach_its_live_hosts(binance_hosts, monkeypatch):
    """This only inspects the URLs. No request can be sent."""
    monkeypatch.delattr(RestrictedSession, "send")
    monkeypatch.delattr("requests.Session.send")
    origins_by_name = {}
    for name in ccxt.exchanges:
        try:
            origins = create_exchange(name, is_live=False, is_derivative=True).session.origins
        except UserError:
            continue
        live_exchange = getattr(ccxt, name)()
        assert origins.isdisjoint(list_origins(live_exchange, live_exchange.urls["api"]))
        origins_by_name[name] = origins
    assert origins_by_name["bybit"] == {"https://api-demo.bybit.com"}
    assert origins_by_name["binance"] == {url.replace("//", "//demo-") for url in LIVE_ORIGINS}


@pytest.mark.slow
def test_a_reversal_closes_before_it_opens_and_the_ledger_matches_the_wallet(account, server):
    server.fee = 0.0004
    account.run("--fee 0.001", {A: 5.5, B: -3})  # the exchange's stated fee replaces this one
    account.trade()
    server.requests.clear()
    account.trade({A: -2, B: -1})
    sent = [request.parameters for request in server.writes]
    assert [(p["symbol"], p["side"], p["quantity"], p.get("reduceOnly")) for p in sent] == [
        ("AAAUSDT", "SELL", "5.5", "true"),
        ("BBBUSDT", "BUY", "2", "true"),
        ("AAAUSDT", "SELL", "2", None),
    ]
    account.trade()
    assert account.holdings == server.holdings == {"AAA": -2, "BBB": -1}
    assert account.stored_account.cash == pytest.approx(server.cash, abs=1e-6)


@pytest.mark.slow
def test_a_reversal_stops_if_its_first_leg_is_partial(account, server):
    account.trade({A: 8})
    server.fill_fractions["AAA"] = 0.5
    assert "opposite position is not closed" in account.trade({A: -8}).stdout
    assert server.holdings == {"AAA": 4}


@pytest.mark.parametrize(
    ("attributes", "fragment"),
    [
        ({"is_hedged": True}, "hedge mode"),
        ({"margin_type": "ISOLATED"}, "isolated margin"),
        ({"leverage": 2}, "lower --leverage"),
        ({"cash": 50_000}, "in cash"),
        ({"prices": {"BBB": 120}}, f"lists no linear perpetual {A}"),
        ({"orders": [MANUAL_ORDER]}, "open orders"),
    ],
)
@pytest.mark.slow
def test_an_account_unlike_the_simulated_one_sends_nothing(account, server, attributes, fragment):
    vars(server).update(attributes)
    account.run("--submit", {A: 5, B: 5}).assert_refused(fragment)
    assert not server.writes


def test_the_users_own_perpetual_is_never_netted(account, server):
    server.positions["AAA"], server.entry_prices["AAA"] = 2, 120
    account.trade({B: 1})
    account.run("--submit", {A: -5, B: 0}).assert_refused(A, "cannot be shared")
    assert server.holdings == {"AAA": 2, "BBB": 1}


@pytest.mark.slow
def test_an_order_below_the_minimum_is_omitted_unless_it_closes(account, server):
    account.trade({A: 0.5})
    server.min_notional = 100
    assert "below the broker's minimum" in account.trade({A: 0, B: 0.5, C: 1}).stdout
    assert server.holdings == {"CCC": 1}


@pytest.mark.slow
def test_a_spot_fee_in_the_coin_shrinks_the_position_and_spares_the_users_own(
    tmp_path, binance_hosts, server
):
    server.fee = 0.001
    server.positions["AAA"] = 7
    code = "AAA/USDT"
    account = BrokerAccount(tmp_path, binance_hosts, make_coin_prices(""))
    account.trade({code: 10.5})
    account.trade()
    assert account.holdings == {"AAA": 10.4895}
    account.trade({code: 0})
    account.trade({code: 0})
    assert (account.holdings, server.holdings) == ({"AAA": 0.0005}, {"AAA": 7.0005})
    assert account.stored_account.cash == pytest.approx(server.cash, abs=1e-6)


@pytest.mark.slow
def test_one_perpetual_trades_on_four_hour_bars(tmp_path, binance_hosts, server):
    table = make_coin_prices(":USDT", ["AAA"], "4h").assign(funding=0.0)
    account = BrokerAccount(tmp_path, binance_hosts, table, "--max_daily_value 1500")
    code = account.data_path.stem
    account.trade({code: -5})
    binance_hosts.clock.sleep(15 * 60)
    account.run("--submit", {code: 0}).assert_refused("has passed")
    account.start_day(FIRST_DAY + 2)
    account.run("--submit", {code: 5}).assert_refused("--max_daily_value")
    assert server.holdings == {"AAA": -5}


@pytest.mark.slow
def test_without_immediate_orders_the_rest_is_cancelled(account, server, monkeypatch):
    monkeypatch.setattr(ExchangeBroker, "supports_immediate_orders", False)
    server.fill_fractions["AAA"] = 0.25
    account.trade({A: 8})
    assert [order["status"] for order in server.orders] == ["CANCELED"]
    assert [(order.state, order.filled_quantity) for order in account.orders] == [("cancelled", 2)]


@pytest.mark.parametrize(
    ("fault", "state", "request_count"),
    [
        ("lost_reply", "filled", 1),
        ("error_after", "filled", 1),
        ("error_before", "missing", 1),
        ("rate_limit", "filled", 2),
        (build_error(-2019, "Margin is insufficient."), "rejected", 1),
    ],
)
@pytest.mark.slow
def test_an_order_is_repeated_only_after_a_rate_limit(account, server, fault, state, request_count):
    server.inject_fault(fault, is_order)
    assert account.run("--submit", {A: 5}).status == (state != "filled")
    assert [order.state for order in account.orders] == [state]
    assert len(server.writes) == request_count
    if fault == "rate_limit":
        assert server.writes[1].time - server.writes[0].time >= pd.Timedelta(seconds=7)


def test_no_file_output_or_library_log_holds_a_key(account, server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    reply = build_error(-2010, f"Invalid API-key {server.key}")
    server.inject_fault(reply, is_order)
    outcome = account.run("--submit", {A: 5, B: 5}, has_report=True)
    assert "[redacted]" in outcome.stderr
    contents = [(outcome.stdout + outcome.stderr + caplog.text).encode()]
    contents += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in server.secrets for content in contents if text.encode() in content]


@pytest.mark.parametrize("fault", ["rate_limit", build_error(-2013, "Order does not exist.")])
def test_an_error_of_a_request_after_the_order_is_no_rejection(account, server, monkeypatch, fault):
    create_order = ccxt.binance.create_order

    def create_and_fetch_order(exchange, symbol, *arguments):  # as some of ccxt's exchanges do
        order_id = create_order(exchange, symbol, *arguments)["id"]
        server.inject_fault(fault, lambda _: len(server.orders) == 1)
        return exchange.fetch_order(order_id, symbol)

    monkeypatch.setattr(ccxt.binance, "create_order", create_and_fetch_order)
    account.trade({A: 5})
    assert server.holdings == {"AAA": 5}
    assert [order.state for order in account.orders] == ["filled"]


def test_a_fast_system_clock_is_corrected(account, server):
    server.clock_error_ms = 3000
    account.trade({A: 5})
    assert server.holdings == {"AAA": 5}


def test_a_contract_that_the_host_lacks_is_skipped_unless_it_is_held(account, server):
    del server.prices["CCC"]
    assert f"{C} was not traded as planned" in account.trade({A: 5, B: -5, C: 5}).stdout
    assert server.holdings == {"AAA": 5, "BBB": -5}
    del server.prices["AAA"], server.positions["AAA"]
    account.run("--submit", {C: 5}).assert_refused(f"{A} is 0 at the broker and 5")


@pytest.mark.slow
def test_the_default_cap_admits_a_perpetual_that_is_sized_by_risk(tmp_path, binance_hosts, server):
    table = make_coin_prices(":USDT", [f"C{number:02}" for number in range(30)]).assign(funding=0.0)
    codes = table.code.unique()
    for name, weight in ("excessive", 0.6), ("large", 0.2):
        account = BrokerAccount(tmp_path, binance_hosts, table, "--leverage 1", name)
        size = round(weight * account.cash / server.prices["C00"], 3)
        outcome = account.run("", dict.fromkeys(codes, 1) | {codes[0]: size})
        assert ("--max_order_value" in outcome.stderr) == bool(outcome.status) == (weight > 0.5)


@pytest.mark.parametrize(("price", "expected"), [(151_234_567, 1e6), (567.8, 1), (0.0123, 1e-4)])
def test_upbits_limits_have_three_digits(binance_hosts, monkeypatch, price, expected):
    for name in "KEY", "SECRET":
        monkeypatch.setenv(f"A3C_UPBIT_LIVE_{name}", "unused")
    broker = ExchangeBroker("upbit", Credentials("upbit", True), True, Clock(), False)
    broker.markets = {"BTCKRW": {"precision": {"price": 1e-8}}}
    assert broker.get_tick_size("BTC/KRW", price) == expected
