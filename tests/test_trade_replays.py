"""Many days of --mode trade: beside a paper account, under faults, and in real processes."""

import contextlib
import random
import subprocess
import sys
from collections import Counter
from itertools import count

import numpy as np
import pandas as pd
import pytest

from a3c_trader.brokers.credentials import Credentials
from a3c_trader.brokers.exchange import ExchangeBroker
from a3c_trader.brokers.execution import SessionExecutor
from a3c_trader.brokers.kis import KisBroker
from a3c_trader.brokers.mandate import Holding, Mandate
from a3c_trader.brokers.order_journal import OrderJournal
from a3c_trader.brokers.timing import SessionCalendar
from a3c_trader.brokers.tracker import OrderTracker
from a3c_trader.brokers.types import Clock
from a3c_trader.data.timestamps import DAY
from a3c_trader.paper.journal import Journal
from a3c_trader.settings.broker import BrokerSettings
from a3c_trader.utils import RunError
from tests.broker_accounts import (
    FIRST_DAY,
    KOREAN_CODES,
    SEOUL_MORNING,
    BrokerAccount,
    build_hosts_fixture,
    make_coin_prices,
    make_korean_prices,
)
from tests.fake_hosts import Killed
from tests.fake_kis import is_order
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

FAULTS = ("kill", "kill", "lost_reply", "error_before", "error_after", "rate_limit", "partial")
OWN_CASH = 30_000_000  # the user's, beside the account's
OWN_QUANTITY = 25
RUNS_PER_ACCOUNT = 25
kis_hosts = build_hosts_fixture("kis")
binance_hosts = build_hosts_fixture("binance")


def assert_sixty_days_match_paper(account, targets):
    paper = BrokerAccount(
        account.home, account.hosts, account.table, account.flags, "paper", account.lag
    )
    for day in range(FIRST_DAY, FIRST_DAY + 61 + account.lag):
        account.start_day(day)
        assert paper.run("", targets, mode="paper").status == 0
        broker_holdings = account.hosts.demo.holdings
        outcome = account.run("--submit" * (day < FIRST_DAY + 60), targets)
        assert outcome.status == 0, outcome.stderr
    assert account.holdings == paper.holdings == broker_holdings != {}
    real_bars, paper_bars = (Journal.from_directory(each.logs).bars for each in (account, paper))
    for name in "cash", "equity", "cost", "carry", "traded", "gross":
        expected = [bar.totals.get(name, 0) for bar in paper_bars]
        assert [bar.totals.get(name, 0) for bar in real_bars] == pytest.approx(expected, abs=1e-5)
    assert len(account.orders) > 60


def test_sixty_days_of_a_model_on_a_late_source_match_the_paper_account(tmp_path, kis_hosts):
    kis_hosts.demo.fee, kis_hosts.demo.tax = 0.00015, 0.002
    table = make_korean_prices([f"{number:05}0" for number in range(1, 13)])
    table["volume"] *= np.random.default_rng(0).lognormal(0, 0.6, len(table)).round(3)
    flags = "--positions 3 --delay 1 --limit_band 0.05"
    assert_sixty_days_match_paper(BrokerAccount(tmp_path, kis_hosts, table, flags, lag=1), "model")


def test_sixty_days_of_long_and_short_perpetuals_match_the_paper_account(tmp_path, binance_hosts):
    def follow_last_return(session, account):
        closes = session.price_data["close"]
        values = np.sign(closes.iloc[-1] - closes.iloc[-2]) * account.cash / 4
        return (values / closes.iloc[-1]).round(3).to_dict()

    binance_hosts.demo.fee = 0.0005
    binance_hosts.demo.min_notional = 0
    table = make_coin_prices(":USDT").assign(funding=0.0003)
    account = BrokerAccount(tmp_path, binance_hosts, table, "--leverage 2")
    assert_sixty_days_match_paper(account, follow_last_return)


@contextlib.contextmanager
def inject_random_fault(hosts, generator, monkeypatch, step_count):
    """Strike at one of the next `step_count` steps. Yield the list that then names the fault.

    A kill strikes before or after a request or a write of the journal, or halfway through a write.
    """
    fault = generator.choice(FAULTS)
    server = hosts.demo
    struck = []
    steps = count()
    fault_step = generator.randrange(step_count * (3 if fault == "kill" else 1))
    write_line = OrderJournal._write_line

    def choose_fault(_=None):
        if next(steps) != fault_step:
            return None
        struck.append(fault)
        return fault

    def kill_if_due():
        if choose_fault():
            raise Killed

    def write_or_kill(journal, line):
        if choose_fault():
            write_line(journal, line[: generator.choice([0, 20, len(line) - 1, len(line)])])
            raise Killed
        write_line(journal, line)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        if fault == "kill":
            patch.setattr(hosts, "on_step", kill_if_due)
            patch.setattr(OrderJournal, "_write_line", write_or_kill)
        elif fault == "partial":
            struck.append(fault)
            fractions = {code: generator.choice([0, 0.25, 0.5, 1]) for code in server.prices}
            patch.setattr(server, "fill_fractions", fractions)
        else:
            patch.setattr(server, "choose_fault", choose_fault)
        yield struck


class ExecutorAccount:
    """An account without prices or a model: its balances are the sum of its journal's fills."""

    def __init__(self, directory, hosts, broker_name, closes):
        directory.mkdir()
        self.directory = directory
        self.hosts = hosts
        self.is_korean = broker_name == "kis"
        self.closes = closes
        self.initial_cash = 300 * max(closes.values())
        server = hosts.demo
        server.cash = server.min_cash = self.initial_cash + OWN_CASH
        server.positions = Counter(dict.fromkeys(server.prices, OWN_QUANTITY))
        server.orders, server.requests = [], []

    def get_balances(self, excluded_session=None):
        cash = self.initial_cash
        quantities = dict.fromkeys(self.closes, 0.0)
        for order in OrderJournal(self.directory).orders.values():
            if order.session != excluded_session:
                cash -= order.position_change * order.price + order.cost
                quantities[order.code] = round(quantities[order.code] + order.position_change, 9)
        return cash, quantities

    def run(self, date, targets):
        """Send `targets` as they are, although they may exceed the cash and the positions."""
        clock = Clock()
        if self.is_korean:
            broker = KisBroker(Credentials("kis", False), False, clock, 1.0)
        else:
            broker = ExchangeBroker("binance", Credentials("binance", False), False, clock, False)
        tracker = OrderTracker(broker, OrderJournal(self.directory), clock, [], can_submit=True)
        calendar = SessionCalendar("XKRX" if self.is_korean else "24/7", date - DAY, DAY)
        window = calendar.find_window(clock.get_time())
        with tracker.cancel_on_error():
            tracker.recover_orders()
            cash, quantities = self.get_balances(window.date)
            fee = self.hosts.demo.fee
            holdings = {
                code: Holding(quantities[code], close, fee, fee + 0.002 * self.is_korean)
                for code, close in self.closes.items()
            }
            equity = cash + sum(holding.quantity * holding.close for holding in holdings.values())
            mandate = Mandate(window, holdings, 0.0, equity, False, targets, lambda _: targets)
            settings = BrokerSettings(max_order_value=1e12, max_daily_value=1e12)
            record = tracker.journal.sessions.get(window.date)
            if not (record and record.is_finished):
                SessionExecutor(mandate, tracker, settings).execute_orders()

    def list_broker_orders(self):
        """Return the code, the quantity and the filled quantity of each order at the broker."""
        if self.is_korean:
            orders = self.hosts.demo.placed_orders
            return [(o.code, o.quantity, np.sign(o.quantity) * o.filled) for o in orders]
        return [
            (f"{o['symbol'][:-4]}/USDT", sign * float(o["origQty"]), sign * float(o["executedQty"]))
            for o in self.hosts.demo.orders
            for sign in [1 if o["side"] == "BUY" else -1]
        ]

    def assert_matches_broker(self):
        server = self.hosts.demo
        orders = OrderJournal(self.directory).orders.values()
        assert {order.state for order in orders} <= {"filled", "cancelled", "missing"}
        sent = [(o.code, o.quantity, o.filled_quantity) for o in orders if o.state != "missing"]
        assert sent == self.list_broker_orders()
        cash, quantities = self.get_balances()
        assert cash == pytest.approx(server.cash - OWN_CASH, abs=1e-3)
        assert server.min_cash >= OWN_CASH - 1e-3
        for code, quantity in quantities.items():
            own_quantity = server.positions[code.partition("/")[0]] - quantity
            assert quantity >= 0 and own_quantity == pytest.approx(OWN_QUANTITY)
        assert not server.list_open_orders()


@pytest.mark.parametrize(("broker_name", "run_count"), [("kis", 375), ("binance", 125)])
def test_500_faulty_runs_duplicate_no_order_and_overspend_no_cash(
    request, tmp_path, monkeypatch, broker_name, run_count
):
    hosts = request.getfixturevalue(f"{broker_name}_hosts")
    server = hosts.demo
    is_korean = broker_name == "kis"
    server.fee, server.tax = 0.001, 0.002
    monkeypatch.setattr("os.fsync", lambda _: None)
    generator = random.Random(25)
    codes = KOREAN_CODES[:3] if is_korean else ("AAA/USDT", "BBB/USDT")
    closes = dict.fromkeys(codes, 12_000 if is_korean else 120)
    server.closes = server.prices = {code.partition("/")[0]: closes[code] for code in codes}
    fault_counts = Counter()
    for run_index in count():
        if run_index % RUNS_PER_ACCOUNT == 0:
            account = ExecutorAccount(tmp_path / str(run_index), hosts, broker_name, closes)
            dates = iter(pd.bdate_range("2026-03-03", "2026-04-30"))  # which have no holiday
            server.tokens, server.last_call_time, server.trades = {}, pd.Timestamp.min, []
        date = next(dates)
        hosts.clock.now = date + SEOUL_MORNING if is_korean else date
        gaps = {code: generator.choice([-400, -100, 0, 100, 300]) for code in server.closes}
        server.prices = {c: p + gaps[c] * p // 12_000 for c, p in server.closes.items()}
        targets = {code: float(generator.choice([-200, -40, 70, 250])) for code in codes}
        earlier_count = len(account.list_broker_orders())
        with (
            inject_random_fault(hosts, generator, monkeypatch, 14) as struck,
            contextlib.suppress(RunError),
        ):
            account.run(date, targets)
        hosts.clock.sleep(generator.choice([0, 60, 1200]))
        account.run(date, targets)
        account.assert_matches_broker()
        ordered = Counter()
        for code, quantity, _ in account.list_broker_orders()[earlier_count:]:
            ordered[code] += quantity
        assert all(0 < round(ordered[code] / targets[code], 9) <= 1 for code in ordered)
        fault_counts.update(struck[:1])
        if fault_counts.total() == run_count:
            break
    assert min(fault_counts[fault] for fault in FAULTS) >= 10


def test_the_ledger_equals_the_brokers_books_after_faulty_commands(
    tmp_path, kis_hosts, monkeypatch
):
    server = kis_hosts.demo
    server.fee, server.tax = 0.00015, 0.002
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices())
    generator = random.Random(1)
    for day in range(FIRST_DAY, FIRST_DAY + 25):
        targets = {code: generator.choice([0, 150, 400]) for code in KOREAN_CODES}
        with inject_random_fault(kis_hosts, generator, monkeypatch, 20):
            account.run("--submit", targets)
        if day % 2:  # or else the next call is tomorrow's
            assert account.run("--submit", targets).status in (0, 1)
        account.start_day(day + 1)
    account.trade()
    assert account.holdings == server.holdings
    assert account.stored_account.cash == pytest.approx(server.cash)
    assert server.min_cash >= 0
    assert len(server.placed_orders) == sum(order.state != "missing" for order in account.orders)


def test_a_killed_process_and_two_concurrent_ones_send_each_order_once(tmp_path, kis_hosts):
    server = kis_hosts.demo
    account = BrokerAccount(tmp_path, kis_hosts, make_korean_prices())
    targets = dict.fromkeys(KOREAN_CODES, 100)
    assert account.run("", targets).status == 0

    def start_process(time):
        command = [sys.executable, "-m", "tests.trade_process", str(server.port)]
        command += [f"{account.dates[FIRST_DAY]:%Y-%m-%d} {time}"]
        return subprocess.Popen([*command, *account.build_arguments("--submit")], cwd=ROOT)

    def kill_at_second_order(request):
        if is_order(request) and len(server.orders) == 1:
            process.kill()
            process.wait()
            return "lost_reply"

    server.choose_fault = kill_at_second_order
    process = start_process("00:01")
    assert process.wait(200) != 0
    assert [order.state for order in account.orders] == ["open", "unconfirmed"]
    processes = [start_process("00:10") for _ in range(2)]
    assert [process.wait(200) for process in processes] == [0, 0]
    assert server.holdings == targets and len(server.writes) == 4
