"""--mode trade at Korea Investment, through the command line."""

import errno
import json
import shutil
import stat
import sys
from pathlib import Path

import pandas as pd
import pytest

from a3c_trader.brokers import credentials
from a3c_trader.brokers.kis import KisBroker
from a3c_trader.brokers.order_journal import OrderJournal
from tests.broker_accounts import (
    FIRST_DAY,
    KOREAN_CODES,
    BrokerAccount,
    build_hosts_fixture,
    make_korean_prices,
)
from tests.fake_hosts import Killed
from tests.fake_kis import KisOrder, build_error, floor_to_tick, is_order
from tests.helpers import ROOT
from tests.paper_accounts import divide_prices

A, B, C, D = KOREAN_CODES
kis_hosts = build_hosts_fixture("kis")


@pytest.fixture
def server(kis_hosts):
    return kis_hosts.demo


@pytest.fixture
def account(tmp_path, kis_hosts):
    return BrokerAccount(tmp_path, kis_hosts, make_korean_prices())


@pytest.fixture
def invested(account, server):
    """An account that holds 300 A and 400 B, on the morning after it bought them."""
    account.trade({A: 300, B: 400})
    server.requests.clear()
    return account


def assert_nothing_sent(account, *fragments, flags=""):
    """Assert that a day of one sale and one purchase is refused whole."""
    account.run(f"--submit {flags}", {A: 0, C: 100}).assert_refused(*fragments)
    assert not account.hosts.demo.writes


def kill_at_request(hosts, condition, error_type=Killed):
    """Kill the command once a request that meets `condition` has reached the server."""

    def check_last_request():
        if hosts.demo.requests and condition(hosts.demo.requests[-1]):
            hosts.on_step = None
            raise error_type

    hosts.on_step = check_last_request


def test_without_submit_orders_are_printed_and_none_is_sent(account, server, kis_hosts):
    outcome = account.run("", {A: 300})
    assert outcome.status == 0, outcome.stderr
    limit = floor_to_tick(server.closes[A] * 1.03)
    assert [A, "buy", "300", f"{limit:,}"] in map(str.split, outcome.stdout.splitlines())
    assert "Nothing was sent" in outcome.stdout
    assert server.requests and not server.writes and not account.orders
    account.trade(has_report=True)
    assert server.holdings == {A: 300}
    # Neither the journal nor the saved settings carry --submit over to a later call.
    server.requests.clear()
    assert account.run(f"--config {account.logs / 'settings.toml'}", {A: 0}).status == 0
    assert server.requests and not server.writes
    assert not kis_hosts.live.requests


def test_an_account_never_changes_host_broker_or_mode(invested, tmp_path, kis_hosts):
    invested.run("--submit --live").assert_refused("is a demo account")
    invested.run("--submit --broker binance").assert_refused("trades at kis")
    invested.run(mode="paper").assert_refused("--mode trade")
    assert not kis_hosts.live.requests
    live = BrokerAccount(tmp_path, kis_hosts, invested.table, name="live")
    live.trade({A: 10}, "--live")
    assert kis_hosts.live.holdings == {A: 10}
    kis_hosts.live.requests.clear()
    live.run("--submit", {A: 0}).assert_refused("Add --live")
    paper = BrokerAccount(tmp_path, kis_hosts, invested.table, name="paper")
    assert paper.run(mode="paper").status == 0
    paper.run("--submit").assert_refused("is a paper account")
    assert not kis_hosts.live.requests and not kis_hosts.demo.requests


@pytest.mark.slow
def test_sales_enter_the_auction_and_fund_purchases_without_borrowing(account, server):
    server.fee, server.tax = 0.00015, 0.002
    account.trade({A: 10_000})
    size = int(account.cash / (server.orders[0].value / server.orders[0].filled * 1.00015))
    assert server.holdings == {A: size}
    server.orders.clear()
    account.trade({A: 0, B: 10_000})
    sale, *purchases = server.orders
    assert (sale.quantity, f"{sale.time:%H:%M}") == (-size, "08:31")
    assert all(f"{order.time:%H:%M}" >= "09:00" for order in purchases)
    assert 0 <= server.min_cash <= server.cash < server.closes[B] * 1.1
    assert account.run().status == 0
    assert account.holdings == server.holdings
    assert account.stored_account.cash == pytest.approx(server.cash)


def test_the_users_own_cash_and_shares_are_left_alone(account, server):
    server.cash = server.min_cash = account.cash + 50_000_000
    server.positions.update({A: 70, D: 5})
    account.trade({A: 10_000})
    assert server.min_cash >= 50_000_000
    account.trade({A: -10_000, D: -5})
    assert server.holdings == {A: 70, D: 5}
    server.positions[A] += 30  # allowed while the account holds none
    account.trade({A: 10})
    assert server.holdings == {A: 110, D: 5}


def test_purchases_stay_within_the_brokers_buying_power(account, server):
    server.cash -= 400_000  # within the tolerance for dividends that are not paid yet
    outcome = account.trade({A: 10_000})
    assert 0 <= server.min_cash <= server.cash < 13_000
    assert "the funds do not cover" in outcome.stdout


def test_a_second_call_sends_nothing(account, server):
    assert account.run("--submit", {A: 300}).status == 0
    assert "have been sent already" in account.run("--submit", {A: 300}).stdout
    assert len(server.writes) == 1


@pytest.mark.parametrize(
    ("hours", "fragment"), [(-5, "The market is closed"), (2, "has passed"), (8, "is closed")]
)
@pytest.mark.slow
def test_a_closed_market_sends_nothing(invested, kis_hosts, hours, fragment):
    kis_hosts.clock.sleep(3600 * hours)
    assert_nothing_sent(invested, fragment)


@pytest.mark.slow
def test_a_computer_that_wakes_within_an_hour_of_the_open_trades_once(invested, kis_hosts, server):
    kis_hosts.clock.sleep(3600)
    invested.trade({A: 0})
    invested.trade()
    assert invested.holdings == server.holdings == {B: 400}
    assert len(server.writes) == 1


@pytest.mark.slow
def test_a_suspension_past_the_deadline_cancels_and_sends_no_more(invested, kis_hosts, server):
    server.fill_fractions[A] = 0.5

    def suspend_after_sale():
        if server.writes:
            kis_hosts.on_step = None
            kis_hosts.clock.sleep(3 * 3600)

    kis_hosts.on_step = suspend_after_sale
    invested.run("--submit", {A: 0, C: 100}).assert_refused("has passed")
    assert server.holdings == {A: 150, B: 400} and not server.list_open_orders()


def test_stale_and_partial_bars_send_nothing(invested):
    table = pd.read_parquet(invested.data_path)
    is_last = table.date == table.date.max()
    table[~is_last].to_parquet(invested.data_path)
    assert_nothing_sent(invested, "stale")
    table[~(is_last & table.code.isin([B, D]))].to_parquet(invested.data_path)
    assert_nothing_sent(invested, "partial: 2 codes have it, and 4")


def test_a_price_far_from_the_close_sends_nothing(invested, server):
    server.closes[C] = floor_to_tick(server.closes[C] * 1.5)
    assert_nothing_sent(invested, f"price of {C} is far", "--max_gap")


@pytest.mark.slow
def test_caps_send_nothing_until_they_are_raised(invested, server):
    assert_nothing_sent(invested, A, "--max_order_value", flags="--max_order_value 3e6")
    assert_nothing_sent(invested, "--max_order_value")  # the flag persists
    flags = "--max_order_value 5e6 --max_daily_value 4e6"
    assert_nothing_sent(invested, "--max_daily_value", flags=flags)
    invested.trade(flags="--max_daily_value 6e6")
    assert server.holdings == {B: 400, C: 100}


def test_a_stop_file_sends_nothing_and_cancels_what_is_open(invested, kis_hosts, server, tmp_path):
    (tmp_path / "halt").touch()
    assert_nothing_sent(invested, "stop file", flags=f"--stop_file {tmp_path / 'halt'}")
    kis_hosts.on_step = lambda: server.writes and (invested.logs / "STOP").touch()
    invested.run("--submit", {A: 0, B: 0, C: 100}).assert_refused("STOP")
    assert [order.state for order in invested.orders[2:]] == ["cancelled"]
    assert server.holdings == {A: 300, B: 400} and not server.list_open_orders()


@pytest.mark.parametrize(("change", "holdings"), [(-100, {A: 200, B: 400}), (50, {A: 300, B: 400})])
@pytest.mark.slow
def test_a_position_that_disagrees_sends_nothing_until_corrected(
    invested, server, change, holdings
):
    server.positions[A] += change
    assert_nothing_sent(invested, f"{A} is {300 + change} at the broker and 300", "--holdings")
    invested.run("--submit --holdings mine.csv").assert_refused("without --submit")
    outcome = invested.correct(holdings, server.cash)
    assert outcome.status == 0, outcome.stderr
    invested.trade()
    invested.trade({A: 0, C: 0})
    assert server.positions[A] == max(change, 0)


@pytest.mark.slow
def test_a_correction_after_the_days_fills_counts_them_once(account, server):
    assert account.run("--submit", {A: 300}).status == 0
    server.positions[A] -= 100
    assert account.correct({A: 200}, server.cash).status == 0
    account.run("--submit", {A: 500}).assert_refused("corrected after this open")
    account.start_day(FIRST_DAY + 1)
    account.trade()
    assert account.holdings == server.holdings == {A: 200}
    assert account.stored_account.cash == server.cash


@pytest.mark.slow
def test_missing_cash_and_a_manual_order_send_nothing(invested, server, kis_hosts):
    server.cash -= 1_000_000
    assert_nothing_sent(invested, "in cash, and the journal")
    server.cash += 1_000_000
    server.orders.append(KisOrder(kis_hosts.clock.now + pd.Timedelta(hours=9), 1, C, 1, 9000))
    assert_nothing_sent(invested, f"orders of today in {C}")


@pytest.mark.slow
def test_a_split_blocks_orders_only_until_its_bar_arrives(invested, server):
    date = invested.dates[invested.day]
    is_split = (invested.table.code == A) & (invested.table.date >= date)
    invested.table = divide_prices(invested.table, is_split, 2)
    server.positions[A] *= 2
    assert_nothing_sent(invested, "After a split, wait")
    invested.start_day(invested.day + 1)
    invested.trade({A: 0}, f"--split {date:%Y%m%d}:2:{A}")
    assert server.holdings == {B: 400}


@pytest.mark.slow
def test_bonus_shares_are_not_sold_or_missed_before_their_listing(tmp_path, kis_hosts, server):
    table = make_korean_prices()
    dates = table.date.unique()
    is_ex_bonus = (table.code == A) & (table.date >= dates[FIRST_DAY + 1])
    table = divide_prices(table, is_ex_bonus, 2)
    previous_closes = table.groupby("code").close.shift().fillna(table.close)
    previous_closes[is_ex_bonus & (table.date == dates[FIRST_DAY + 1])] /= 2
    is_listed = is_ex_bonus & (table.date >= dates[FIRST_DAY + 5])
    table = table.assign(Changes=table.close - previous_closes, Stocks=1e7 * (1 + is_listed))
    table["Marcap"] = table.close * table.Stocks
    account = BrokerAccount(tmp_path, kis_hosts, table)
    server.positions[A] = 70
    account.trade({A: 300})
    account.trade()
    account.trade({A: 0})
    assert (account.holdings, server.holdings) == ({A: 600}, {A: 70})
    account.trade({A: 0})
    assert (account.holdings, server.holdings) == ({A: 300}, {A: 70})


@pytest.mark.slow
def test_an_account_at_its_loss_limit_only_exits(account, server):
    has_crashed = account.table.date > account.dates[FIRST_DAY]
    account.table = divide_prices(account.table, has_crashed, 10)
    account.trade({A: 10_000}, "--adjusted")
    account.start_day(FIRST_DAY + 2)
    account.trade({B: 100})
    account.trade({B: 100})
    assert account.stored_account.is_closed and not server.holdings and not account.holdings


@pytest.mark.slow
def test_a_halted_code_is_skipped_and_the_others_trade(invested, server):
    server.halted_codes.add(A)
    assert f"{A} was not traded as planned: it is halted" in invested.trade({A: 0, B: 0}).stdout
    assert server.holdings == {A: 300}


@pytest.mark.slow
def test_sales_wait_for_the_open_where_the_host_has_no_auction(invested, server):
    server.accepts_auction_orders = False
    invested.trade({A: 0, C: 400})
    assert server.holdings == {B: 400, C: 400}


@pytest.mark.slow
def test_a_fill_that_was_reported_as_rejected_is_not_taken_for_the_users(account, server):
    server.inject_fault(build_error("40070000", "매매불가 종목입니다."), is_order)
    assert account.run("--submit", {A: 300}).status == 1
    server.positions[A] = 300
    account.start_day(FIRST_DAY + 1)
    account.run("--submit", {A: 300}).assert_refused(f"{A} is 300 at the broker and 0")
    assert account.correct({A: 300}, server.cash).status == 0
    account.trade()
    assert server.holdings == {A: 300}


@pytest.mark.slow
def test_ctrl_c_cancels_the_order_whose_reply_it_interrupted(invested, kis_hosts, server):
    kill_at_request(kis_hosts, is_order, KeyboardInterrupt)
    assert invested.run("--submit", {A: 0, B: 0}).status == 130
    assert len(server.placed_orders) == 3 and not server.list_open_orders()


def test_a_rejection_is_reported_and_not_repeated(account, server):
    server.inject_fault(build_error("40070000", "매매불가 종목입니다."), is_order)
    outcome = account.run("--submit", {A: 300, B: 400})
    assert outcome.status == 1 and "매매불가" in outcome.stderr
    assert account.run("--submit").status == 0
    assert server.holdings == {B: 400} and len(server.writes) == 2


@pytest.mark.parametrize(
    ("fault", "state", "request_count"),
    [
        ("lost_reply", "filled", 1),
        ("error_after", "filled", 1),
        ("lost_request", "missing", 1),
        ("error_before", "missing", 1),
        (build_error("90020000", "모의투자 서비스가 지연되고 있습니다."), "missing", 1),
        ("rate_limit", "filled", 2),
        (build_error("EGW00123", "기간이 만료된 token 입니다.", 500), "filled", 2),
    ],
)
@pytest.mark.slow
def test_an_order_is_repeated_only_if_the_gateway_stopped_it(
    account, server, fault, state, request_count
):
    server.inject_fault(fault, is_order)
    assert account.run("--submit", {A: 300}).status == (state == "missing")
    assert account.run("--submit").status == 0
    assert [order.state for order in account.orders] == [state]
    assert len(server.writes) == request_count
    assert server.holdings == ({A: 300} if state == "filled" else {})


@pytest.mark.slow
def test_a_kill_in_the_auction_resumes_and_a_dry_run_cancels_nothing(invested, kis_hosts, server):
    kill_at_request(kis_hosts, is_order)
    with pytest.raises(Killed):
        invested.run("--submit", {A: 0, B: 0, C: 100})
    invested.run().assert_refused("unresolved", "--submit")
    invested.correct({A: 300}, 1e6).assert_refused("has not closed")
    invested.trade()
    assert server.holdings == {C: 100} and len(server.writes) == 3


@pytest.mark.slow
def test_an_order_left_by_a_kill_expires_and_is_booked_on_its_own_day(invested, kis_hosts, server):
    server.fill_fractions[C] = 0.3
    kill_at_request(kis_hosts, lambda _: server.positions[C])
    with pytest.raises(Killed):
        invested.run("--submit", {C: 100})
    invested.start_day(invested.day + 1)
    invested.trade()
    assert invested.holdings == server.holdings == {A: 300, B: 400, C: 30}


@pytest.mark.slow
def test_a_correction_resolves_orders_that_cannot_be_told_apart(invested, kis_hosts, server):
    kill_at_request(kis_hosts, is_order)
    with pytest.raises(Killed):
        invested.run("--submit", {C: 10})
    order = server.orders[-1]
    server.orders.append(KisOrder(order.time, 2, C, 10, order.limit))
    outcome = invested.run("--submit")
    assert outcome.status == 1 and "2 orders like" in outcome.stderr
    assert invested.correct({A: 300, B: 400, C: 10}, server.cash).status == 0
    invested.start_day(invested.day + 1)
    invested.trade({C: 0})
    assert server.holdings == {A: 300, B: 400, C: 10}


@pytest.mark.slow
def test_with_a_late_source_unsent_and_partial_orders_are_ordered_again(
    tmp_path, kis_hosts, server
):
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices(), "--delay 1", lag=1)
    assert account.run("", {A: 300}).status == 0
    account.start_day(FIRST_DAY + 1)
    server.fill_fractions[A] = 0.5
    account.trade({A: 300})
    server.fill_fractions.clear()
    for _ in range(3):
        account.trade({A: 300})
    assert [(order.quantity, order.filled) for order in server.placed_orders] == [
        (300, 150),
        (150, 150),
    ]
    assert account.holdings == {A: 300}


@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.slow
def test_a_rebalance_stays_due_until_the_broker_takes_its_orders(
    tmp_path, kis_hosts, server, delay
):
    flags = f"--delay {delay} --rebalance monthly"
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices(), flags, lag=delay)
    is_due = []

    def buy_if_due(_, state):
        is_due.append(state.limits.is_rebalance)
        return {A: 300} if is_due[-1] else {}

    assert account.run("", buy_if_due).status == 0
    account.start_day(FIRST_DAY + 1)
    server.inject_fault(build_error("40100000", "모의투자 영업일이 아닙니다."), is_order)
    assert account.run("--submit", buy_if_due).status == 1
    account.start_day(FIRST_DAY + 2)
    for _ in range(3):
        account.trade(buy_if_due)
    assert is_due == [True, True, True, False, False]
    assert server.holdings == {A: 300}


@pytest.mark.slow
def test_an_account_opens_in_the_evening_before_a_late_source_has_the_next_bar(
    tmp_path, kis_hosts, server
):
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices(), "--delay 1", lag=1)
    kis_hosts.clock.sleep(12 * 3600)
    outcome = account.run("", {A: 300})
    assert outcome.status == 0, outcome.stderr
    assert [A, "buy", "300"] in [line.split()[:3] for line in outcome.stdout.splitlines()]
    kis_hosts.clock.sleep(12 * 3600)
    account.run().assert_refused("stale")
    account.start_day(FIRST_DAY + 1)
    account.trade({A: 300})
    assert server.holdings == {A: 300}


def test_a_market_neutral_portfolio_of_shares_is_refused(account, server):
    account.run("--submit --market_neutral").assert_refused("--no_market_neutral")
    account.run("--submit --market_neutral --no_long_only").assert_refused("sells no shares short")
    assert not server.requests


@pytest.mark.parametrize("code", ["EGW00215", "90020000"])
def test_a_failed_query_is_repeated(account, server, code):
    server.inject_fault(build_error(code, "지연"), lambda request: "balance" in request.path)
    account.trade({A: 300})
    assert server.holdings == {A: 300}


@pytest.mark.parametrize(
    ("key", "fragment", "request_count"), [("\x16", "Copy it", 0), ("other", "issued no token", 1)]
)
def test_a_wrong_key_is_named(account, server, monkeypatch, key, fragment, request_count):
    monkeypatch.setenv("A3C_KIS_DEMO_KEY", key)
    account.run("--submit", {A: 300}).assert_refused("A3C_KIS_DEMO_KEY", fragment)
    assert len(server.requests) == request_count


@pytest.mark.slow
def test_one_code_is_traded_long_only(tmp_path, kis_hosts, server):
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices([A]))
    for flags, fragment in [
        ("--no_long_only", "--long_only"),
        ("--leverage 2", "--leverage 1"),
        ("--stop_loss 0.1", "--stop_loss 0"),
        ("--market stock", "--market"),
        ("--top_up", "--no_top_up"),
    ]:
        account.run(f"--submit {flags}").assert_refused(fragment)
    assert not account.logs.exists()
    account.trade({A: 300})
    account.trade({A: -300}, has_report=True)
    assert not server.holdings
    ledger = pd.read_csv(account.logs / "ledger.csv")
    assert ledger.iloc[-1][["quantity", "position"]].tolist() == [300, 300]


@pytest.mark.slow
def test_the_report_sets_each_fill_beside_the_simulators(account, server):
    opens = dict(server.prices)
    server.prices[A] += 60
    server.fill_fractions[B] = 0.25
    outcome = account.trade({A: 300, B: 400}, "--slippage 0.001", has_report=True)
    assert f"buy 400 {B} was cancelled, with 100 filled" in outcome.stdout
    assert not server.list_open_orders()
    assert outcome.read_table("holdings.csv").quantity.tolist() == [300, 100]
    outcome = account.trade(has_report=True)
    table = outcome.read_table("executions.csv")
    assert table.price.tolist() == outcome.read_table("fills.csv").price.tolist()
    assert table.price.tolist() == [opens[A] + 60, opens[B]]
    assert table.simulated_price.tolist() == pytest.approx([opens[A] * 1.001, opens[B] * 1.001])
    assert table.slippage.tolist() == pytest.approx([60 / opens[A], 0])
    slippage = 300 * 60 / (300 * opens[A] + 100 * opens[B])
    assert f"--slippage {slippage:.5f}" in outcome.stdout
    assert f"{slippage:+.3%}" in (account.logs / "report.html").read_text(encoding="utf-8")
    assert outcome.summary["mode"] == "trade"
    closes = account.table[account.table.date == account.dates[FIRST_DAY]].close.to_numpy()
    equity = server.cash + 300 * closes[0] + 100 * closes[1]
    assert outcome.read_table().equity.iloc[-1] == pytest.approx(equity)


def test_no_file_or_output_holds_a_secret(account, server, tmp_path, monkeypatch):
    def echo_request(request):
        if is_order(request):
            return build_error("40000000", f"{request.headers['appsecret']} {request.body}")

    def raise_with_headers(*_):
        raise ValueError(server.requests[-1].headers, server.account)

    server.choose_fault = echo_request
    outcomes = [account.run("--submit", {A: 300}, has_report=True)]
    monkeypatch.setattr(KisBroker, "fetch_quote", raise_with_headers)
    account.start_day(FIRST_DAY + 1)
    outcomes.append(account.run("--submit", {A: 300}))
    assert all("[redacted]" in outcome.stderr for outcome in outcomes)
    assert "Traceback" in outcomes[1].stderr
    contents = [(outcome.stdout + outcome.stderr).encode() for outcome in outcomes]
    contents += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in server.secrets for content in contents if text.encode() in content]
    (token_path,) = [path for path in Path.home().rglob("*") if path.is_file()]
    assert json.loads(token_path.read_bytes())["token"] in server.tokens
    assert server.key not in token_path.read_text() and server.secret not in token_path.read_text()
    if sys.platform != "win32":
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (token_path, token_path.parent)]
        assert modes == [0o600, 0o700]


def test_keys_come_from_the_keyring_and_the_token_is_reused(account, server, monkeypatch):
    monkeypatch.delenv("A3C_KIS_DEMO_SECRET")
    monkeypatch.setattr("keyring.get_password", lambda *_: None)
    account.run().assert_refused("A3C_KIS_DEMO_SECRET is not set", "keyring set a3c-trader")
    stored = {(credentials.KEYRING_SERVICE, "A3C_KIS_DEMO_SECRET"): server.secret}
    monkeypatch.setattr("keyring.get_password", lambda *key: stored.get(key))
    assert account.run("", {A: 1}).status == account.run().status == 0
    assert len(server.tokens) == 1
    shutil.rmtree(Path.home() / ".a3c-trader")  # the next issue must wait for a minute
    assert account.run().status == 0
    assert len(server.tokens) == 2


def test_a_redirect_is_not_followed(account, server, kis_hosts):
    location = {"Location": "https://openapi.koreainvestment.com:9443/oauth2/tokenP"}
    server.choose_fault = lambda _: (307, "", location)
    assert account.run("--submit", {A: 300}).status == 1
    assert not kis_hosts.live.requests


@pytest.mark.slow
def test_fifty_names_are_rebalanced_at_one_call_a_second(tmp_path, kis_hosts, server):
    codes = [f"{number:05}0" for number in range(1, 101)]
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices(codes), "--call_rate 18")
    account.trade(dict.fromkeys(codes[:50], 12))
    account.trade(dict.fromkeys(codes[:50], 0) | dict.fromkeys(codes[50:], 12))
    assert server.holdings == dict.fromkeys(codes[50:], 12)
    times = pd.Series([request.time for request in server.requests])
    assert times.diff().min() >= pd.Timedelta(seconds=1) and not server.rate_violation_count
    sale_times = [f"{order.time:%H:%M}" for order in server.orders if order.quantity < 0]
    assert max(sale_times) < "08:40" and f"{server.orders[-1].time:%H:%M}" < "09:05"


def test_an_order_is_not_sent_if_it_cannot_be_journaled(account, server, monkeypatch):
    write_line = OrderJournal._write_line

    def fail_on_order(journal, line):
        if b'"order"' in line:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_line(journal, line)

    monkeypatch.setattr(OrderJournal, "_write_line", fail_on_order)
    outcome = account.run("--submit", {A: 300})
    assert outcome.status == 1 and "free space" in outcome.stderr
    assert not server.writes


@pytest.mark.slow
def test_one_codes_model_trades_through_its_own_pipeline(tmp_path, kis_hosts, server):
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices([A]), "--delay 1", lag=1)
    for _ in range(4):
        account.trade("model")
    assert account.holdings == server.holdings
    assert 0 <= server.min_cash < 0.1 * account.cash


def test_a_saved_order_journal_loads_and_survives_an_interrupted_write(tmp_path):
    path = Path(shutil.copy(ROOT / "tests/broker_1/broker.jsonl", tmp_path))
    with path.open("ab") as file:
        file.write(b'{"type":"order","sess')
    journal = OrderJournal(tmp_path)
    assert (journal.account.broker_name, journal.account.is_live) == ("kis", False)
    assert [(o.code, o.state, o.filled_quantity) for o in journal.orders.values()] == [
        (A, "filled", 300),
        (B, "cancelled", 100),
    ]
    journal.append_record(journal.account)
    assert OrderJournal(tmp_path).orders == journal.orders
