"""Accounts at the fake brokers, run through the command line with scripted orders."""

import contextlib
import io
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import main
from a3c_trader.backtesting.prediction import build_order_table
from a3c_trader.brokers.order_journal import OrderJournal
from a3c_trader.commands import paper, trade
from a3c_trader.data import sessions
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.paper.journal import Journal
from a3c_trader.paper.portfolio_session import PortfolioSession
from a3c_trader.paper.single_session import SingleSession
from a3c_trader.training.model import Model
from a3c_trader.utils import sanitize_file_name
from tests import fake_binance, fake_kis
from tests.conftest import CommandOutcome
from tests.fake_hosts import SimulatedClock, route_requests
from tests.helpers import ROOT
from tests.paper_accounts import PORTFOLIO_MODEL, ScriptedOrders, load_yearly_schedule, make_prices

SINGLE_MODEL = ROOT / "tests/format_3/models/reward"
KOREAN_CODES = ("000010", "000020", "000030", "000040")
COINS = ("AAA", "BBB", "CCC")
FIRST_DAY = 90  # the index of the date on which the accounts open
SEOUL_MORNING = pd.Timedelta(minutes=-40)  # 08:20, from midnight in UTC
NO_SLIPPAGE = "--slippage 0 --impact 0 --borrow 0"


@dataclass
class Hosts:
    clock: SimulatedClock
    demo: object
    live: object
    on_step: object = None
    ports: dict = None  # by origin


def start_hosts(monkeypatch, home, broker_name):
    """Start the demo and the live server of `broker_name`, with their keys in the environment."""
    clock = SimulatedClock("2026-03-03").install(monkeypatch)
    if broker_name == "kis":
        hosts = Hosts(clock, fake_kis.FakeKis(), fake_kis.FakeKis(is_live=True))
        ports = {fake_kis.DEMO_ORIGIN: hosts.demo.port, fake_kis.LIVE_ORIGIN: hosts.live.port}
    else:
        clock.install_in_ccxt(monkeypatch)
        # The saved models are of shares, and the orders are scripted.
        monkeypatch.setattr(Model, "validate_prices", lambda *_: None)
        hosts = Hosts(clock, fake_binance.FakeBinance(), fake_binance.FakeBinance(is_live=True))
        ports = dict.fromkeys(fake_binance.DEMO_ORIGINS, hosts.demo.port)
        ports |= dict.fromkeys(fake_binance.LIVE_ORIGINS, hosts.live.port)
    hosts.ports = ports
    route_requests(monkeypatch, ports, lambda: hosts.on_step and hosts.on_step())
    user_directory = {"HOME": str(home), "USERPROFILE": str(home)}
    for name, value in (hosts.demo.environment | hosts.live.environment | user_directory).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.null.Keyring")
    monkeypatch.setattr(sessions, "load_schedule", load_yearly_schedule)
    return hosts


def build_hosts_fixture(broker_name):
    def yield_hosts(monkeypatch, tmp_path_factory):
        hosts = start_hosts(monkeypatch, tmp_path_factory.mktemp("user"), broker_name)
        yield hosts
        hosts.demo.close()
        hosts.live.close()

    return pytest.fixture(yield_hosts, name=f"{broker_name}_hosts")


@cache
def list_korean_dates():
    schedule, _ = load_yearly_schedule("XKRX", pd.Timestamp("2026-01-01"))
    return schedule.index[schedule.index >= "2025-12-01"][:240].as_unit("us")


def make_korean_prices(codes=KOREAN_CODES, seed=0):
    """Return random walks from about 12,000 won, on the tick grid."""
    table = make_prices(codes, seed, list_korean_dates())
    columns = ["open", "high", "low", "close"]
    table[columns] = (100 * table[columns]).map(fake_kis.floor_to_tick)
    return table


def make_coin_prices(suffix, coins=COINS, frequency="D"):
    dates = pd.date_range("2026-01-01", periods=160, freq=frequency)
    return make_prices([f"{coin}/USDT{suffix}" for coin in coins], 0, dates)


class BrokerAccount:
    """The account `name`, whose prices are a file. On `day`, that has the bars before it."""

    def __init__(self, home, hosts, table, flags="", name="account", lag=0):
        self.home = home
        self.hosts = hosts
        self.table = table
        self.flags = flags
        self.name = name
        self.lag = lag  # the sessions by which the source is late
        self.dates = pd.DatetimeIndex(table.date.unique())
        codes = table.code.unique()
        self.model_path = PORTFOLIO_MODEL if len(codes) > 1 else SINGLE_MODEL
        stem = "prices" if len(codes) > 1 else sanitize_file_name(codes[0])
        self.data_path = home / f"{stem}.parquet"
        self.logs = home / "logs" / name
        self.is_korean = isinstance(hosts.demo, fake_kis.FakeKis)
        self.cash = hosts.demo.cash
        self.start_day(FIRST_DAY)

    def start_day(self, day):
        """Write the file, set the brokers' prices to the opens, and the time to the schedule's."""
        self.day = day
        table = self.table
        table[table.date < self.dates[day - self.lag]].to_parquet(self.data_path)
        opens, closes = (
            table[table.date == self.dates[index]].set_index("code")[column].to_dict()
            for index, column in [(day, "open"), (day - 1, "close")]
        )
        for server in self.hosts.demo, self.hosts.live:
            server.prices = {code.partition("/")[0]: price for code, price in opens.items()}
            server.closes = closes
        offset = SEOUL_MORNING if self.is_korean else pd.Timedelta(minutes=2)
        self.hosts.clock.now = self.dates[day] + offset

    def build_arguments(self, flags, mode="trade"):
        arguments = ["--mode", mode, "--home", self.home, "--name", self.name]
        if mode == "trade":
            arguments += ["--broker", "kis" if self.is_korean else "binance"]
        if not (self.logs / "journal.jsonl").exists():
            arguments += ["--load", self.model_path]
            arguments += ["--data", self.data_path, "--cash", self.cash]
            arguments += [*NO_SLIPPAGE.split(), "--fee", self.hosts.demo.fee, *self.flags.split()]
            arguments += ["--tax", getattr(self.hosts.demo, "tax", 0)]
        return [*map(str, arguments), *flags.split()]

    def run(self, flags="", targets=None, mode="trade", has_report=False):
        """Run the command. The model trades to the quantities in `targets`.

        That may also be a function of the session and the account, or "model" for the real one.
        """

        def predict_orders(session, account):
            held = {code: position.quantity for code, position in account.positions.items()}
            sizes = targets(session, account) if callable(targets) else targets or {}
            quantities = {code: round(sizes[code] - held.get(code, 0.0), 12) for code in sizes}
            date = session.last_bar_date
            orders = build_order_table(
                date, list(quantities), np.array([*quantities.values()]), 1, 1
            )
            return ScriptedOrders(format_timestamp(date), False, False, orders, quantities)

        arguments = self.build_arguments(flags, mode)
        with contextlib.ExitStack() as stack:
            if targets != "model":
                for session_type in PortfolioSession, SingleSession:
                    stack.enter_context(
                        patch.object(session_type, "predict_orders", predict_orders)
                    )
            if not has_report:  # which takes most of a command's time
                stack.enter_context(patch.object(trade.TradeCommand, "write_result"))
                stack.enter_context(patch.object(paper, "build_paper_result"))
            stdout = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stderr = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            status = main.main(arguments)
        return CommandOutcome(status, stdout.getvalue(), stderr.getvalue(), self.logs)

    def trade(self, targets=None, flags="", **options):
        """Submit the day's orders, which must succeed, and start the next day."""
        outcome = self.run(f"--submit {flags}", targets, **options)
        assert outcome.status == 0, outcome.stderr
        self.start_day(self.day + 1)
        return outcome

    def correct(self, holdings, cash):
        path = self.home / "mine.csv"
        pd.Series(holdings, name="quantity").to_csv(path, index_label="code")
        return self.run(f"--holdings {path} --cash {cash}")

    @property
    def orders(self):
        return list(OrderJournal(self.logs).orders.values())

    @property
    def stored_account(self):
        return Journal.from_directory(self.logs).last_entry.account

    @property
    def holdings(self):
        """The ledger's quantities, under the fake broker's codes."""
        positions = self.stored_account.open_positions.items()
        return {code.partition("/")[0]: position.quantity for code, position in positions}
