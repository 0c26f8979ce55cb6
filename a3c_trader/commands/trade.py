"""--mode trade: a paper account whose orders go to a broker, and whose fills come back from it."""

import contextlib
import dataclasses
import logging
import traceback
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from a3c_trader.brokers.booking import FillBooker
from a3c_trader.brokers.credentials import Credentials
from a3c_trader.brokers.exchange import ExchangeBroker
from a3c_trader.brokers.execution import SessionExecutor
from a3c_trader.brokers.kis import KIS, KisBroker
from a3c_trader.brokers.markets import build_calendar, validate_market
from a3c_trader.brokers.order_journal import (
    ORDER_JOURNAL_FORMAT,
    AccountRecord,
    ForeignHoldings,
    OrderJournal,
)
from a3c_trader.brokers.planning import build_current_account, build_mandate, validate_bars
from a3c_trader.brokers.result import TradeResult
from a3c_trader.brokers.timing import AUCTION_END_MARGIN, MarketClosedError, validate_market_open
from a3c_trader.brokers.tracker import OrderTracker
from a3c_trader.brokers.types import Broker, Clock
from a3c_trader.commands import paper
from a3c_trader.commands.context import RunContext
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.universe import Universe
from a3c_trader.paper.integrity import validate_journal
from a3c_trader.paper.journal import Journal, JournalEntry
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.timing import parse_utc_time
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.settings.broker import BrokerSettings
from a3c_trader.utils import RunError, UserError

log = logging.getLogger("a3c_trader")

STOP_FILES = ("STOP", "STOP.txt")  # Windows hides the extension of a new text file
CORRECTION_FLAGS = {"holdings", "position", "entry_price"}


def run_trade_session(settings: Settings, explicit_flags: Collection[str]) -> None:
    """Open or update the account --name at --broker. Unused `explicit_flags` get a warning."""
    name, broker_name = settings.run.name, settings.broker.broker
    if not (name and broker_name):
        raise UserError("--mode trade requires --name for the account, and --broker.")
    if settings.broker.submit and settings.explicit_names & CORRECTION_FLAGS:
        raise UserError(
            "--holdings and --position restate the account, so a schedule must not repeat them. "
            "Give them once, without --submit."
        )
    run = RunDirectory(Path(settings.run.home), name)
    credentials = Credentials(broker_name, settings.broker.live)
    with paper.lock_account(run), paper.buffer_log(run) as flush_log, redact_errors(credentials):
        TradeCommand(settings, run, credentials).execute(explicit_flags)
        flush_log()


@contextlib.contextmanager
def redact_errors(credentials: Credentials) -> Iterator[None]:
    """Replace an unexpected exception by its traceback without secrets."""
    try:
        yield
    except UserError, RunError:
        raise
    except OSError as error:
        raise OSError(credentials.redact(str(error))) from None
    except Exception:
        raise RunError(credentials.redact(traceback.format_exc())) from None


class TradeCommand:
    """One call of --mode trade. The caller holds the account's lock."""

    def __init__(self, settings: Settings, run: RunDirectory, credentials: Credentials) -> None:
        self.settings = settings
        self.run = run
        self.credentials = credentials
        self.clock = Clock()
        self.journal = Journal.from_directory(run.log_directory)
        self.order_journal = OrderJournal(run.log_directory)
        self.record = self.order_journal.account
        self.is_correction = bool(settings.explicit_names & CORRECTION_FLAGS)

    def execute(self, explicit_flags: Collection[str]) -> None:
        validate_journal(self.journal, self.run)
        self.validate_identity()
        with contextlib.ExitStack() as stack:
            if self.journal.entries:  # before the prices, whose download may fail
                stack.enter_context(self.tracker.cancel_on_error())
                self.resolve_earlier_orders()
            session = self.update_account(explicit_flags)
        booker = FillBooker(session, self.order_journal)
        try:
            with self.tracker.cancel_on_error():
                self.trade_session(booker)
        finally:
            self.write_result(booker)

    def validate_identity(self) -> None:
        """Require the broker and the host that the account was opened with."""
        name = self.run.name
        record = self.record
        if not self.journal.entries:
            if self.order_journal.sessions:
                raise UserError(f"{self.journal.path} is missing. Restore it from a backup.")
        elif not record:
            raise UserError(
                f"{name} is a paper account, or has lost {self.order_journal.path.name}. "
                "Choose another --name."
            )
        elif record.broker_name != self.settings.broker.broker:
            raise UserError(f"{name} trades at {record.broker_name}. Choose another --name.")
        elif record.is_live and not self.settings.broker.live:
            raise UserError(f"{name} is a live account. Add --live, or choose another --name.")
        elif self.settings.broker.live and not record.is_live:
            raise UserError(f"{name} is a demo account. For --live, choose another --name.")

    @cached_property
    def tracker(self) -> OrderTracker:
        assert self.record
        name, is_live = self.record.broker_name, self.settings.broker.live
        broker: Broker
        if name == KIS:
            stored_flags = self.journal.last_entry.flags if self.journal.last_entry else {}
            values = stored_flags | self.settings.get_explicit_values()
            call_rate = values.get("call_rate", self.settings.broker.call_rate)
            broker = KisBroker(self.credentials, is_live, self.clock, call_rate)
        else:
            is_derivative = self.record.is_derivative
            broker = ExchangeBroker(name, self.credentials, is_live, self.clock, is_derivative)
        stop_paths = [self.run.log_directory / name for name in STOP_FILES]
        if self.settings.run.stop_file:
            stop_paths.append(Path(self.settings.run.stop_file))
        return OrderTracker(
            broker, self.order_journal, self.clock, stop_paths, self.settings.broker.submit
        )

    def resolve_earlier_orders(self) -> None:
        if self.is_correction:
            self.tracker.validate_abandonment()
        else:
            self.tracker.recover_orders()
            self.tracker.validate_not_stopped()

    def build_paper_settings(self) -> Settings:
        """Return the settings of the paper pipeline, in which --submit and --live play no part."""
        values = self.settings.get_explicit_values() | {"mode": "paper"}
        if values["broker"] == KIS:
            values.setdefault("long_only", True)
        return Settings.from_values(
            {name: value for name, value in values.items() if name not in ("submit", "live")}
        )

    def update_account(self, explicit_flags: Collection[str]) -> PaperSession:
        """Book the fills on the new bars, and record the model's next orders."""
        is_new = not self.journal.entries
        broker_name = self.settings.broker.broker or ""
        if is_new and self.settings.holding.cash is None:
            raise UserError("Give --cash: the amount at the broker that the account may use.")
        settings = self.build_paper_settings()
        context, flags = paper.load_paper_context(settings, self.run, self.journal.last_entry)
        context.check_flags(set(explicit_flags) - BrokerSettings.get_options().keys())
        (price_data,) = context.price_data
        validate_market(broker_name, price_data, context.settings)
        is_derivative = price_data.market in DERIVATIVE_MARKET_TYPES
        if is_new or not self.record:
            is_live = self.settings.broker.live
            self.record = AccountRecord(ORDER_JOURNAL_FORMAT, broker_name, is_live, is_derivative)
        if is_derivative != self.record.is_derivative:
            raise UserError("An account cannot change between spot and perpetuals. Open another.")
        broker = self.tracker.broker
        if context.settings.broker.top_up and isinstance(price_data, Universe):
            from a3c_trader.brokers.top_up import top_up_universe

            assert isinstance(broker, KisBroker)
            calendar = build_calendar(price_data)
            universe = top_up_universe(price_data, broker, calendar, context.settings)
            context = dataclasses.replace(context, price_data=[universe])
        if is_new:  # first, so that the journal is never taken for a paper account's
            self.order_journal.append_record(self.record)
        try:
            session, _ = paper.update_journal(
                self.journal, self.run, context, flags, self.open_session
            )
        except UserError:
            if not self.journal.entries:
                self.order_journal.path.unlink()
            raise
        if self.is_correction:
            self.supersede_orders()
        return session

    def open_session(
        self, context: RunContext, last_entry: JournalEntry | None, last_date: str | None = None
    ) -> PaperSession:
        session = paper.open_session(context, last_entry, last_date)
        booker = FillBooker(session, self.order_journal)
        session.simulate_bar = booker.book_bar
        if session.account and not last_date:
            calendar = build_calendar(session.price_data)
            session.account = booker.restate_pending_orders(calendar)
            signals = [signal for signal, _ in self.journal.signals]
            session.is_rebalance_overdue = booker.has_missed_orders(signals, calendar)
        return session

    def supersede_orders(self) -> None:
        """Stop counting the orders whose effect the user's correction has stated."""
        journal = self.order_journal
        journal.append_record(ForeignHoldings(None))
        for order in journal.list_unresolved_orders():
            journal.append_record(replace(order, state="missing", is_superseded=True))
        for order in journal.list_unfilled_orders():
            journal.append_record(replace(order, is_superseded=True))
        account_date = self.journal.entries[-1].account.date
        for record in [
            record for record in journal.sessions.values() if record.date > account_date
        ]:
            journal.append_record(replace(record, is_finished=True, is_complete=False))
            for order in journal.list_session_orders(record.date):
                journal.append_record(replace(order, is_superseded=True))

    def trade_session(self, booker: FillBooker) -> None:
        session = booker.session
        account = self.journal.entries[-1].account
        now = self.clock.get_time()
        calendar = build_calendar(session.price_data)
        window = calendar.find_window(now)
        # In the evening, the bar that the next session needs may not be published yet.
        is_bar_pending = window.is_distant(now) and window.offset == session.clock.delay + 1
        if is_bar_pending and not self.tracker.can_submit:
            window = calendar.build_window(session.clock.delay, now)
        record = self.order_journal.sessions.get(window.date)
        is_finished = bool(record and record.is_finished)
        self.tracker.validate_not_stopped()
        try:
            if not is_finished:
                validate_market_open(window, now)
            # The ledger applies such a correction at the close, where it would undo a fill.
            open_time = window.open_time - AUCTION_END_MARGIN
            if any(parse_utc_time(item.written_at) > open_time for item in account.corrections):
                raise MarketClosedError(
                    "The account was corrected after this open, so it trades from the next one."
                )
        except MarketClosedError as error:
            if self.tracker.can_submit:
                raise
            log.info(f"With --submit, nothing would be sent now. {error}")
        validate_bars(session, account, window)
        mandate = build_mandate(account, booker, window)
        executor = SessionExecutor(mandate, self.tracker, session.settings.broker)
        if is_finished:
            executor.validate_balances()
            log.info(f"The orders of {window.date} have been sent already.")
        elif self.tracker.can_submit:
            executor.execute_orders()
            executor.report_failures()
        else:
            executor.prepare_orders()
            log.info("Nothing was sent. Add --submit to send orders.")

    def write_result(self, booker: FillBooker) -> None:
        last_entry = self.journal.entries[-1]
        result = paper.build_paper_result(self.journal, booker.session, last_entry.model)
        values = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        values["settings"] = result.settings.with_values(mode="trade")
        values["header"] = replace(result.header, mode="trade")
        result = TradeResult(
            **values,
            order_journal=self.order_journal,
            current_account=build_current_account(last_entry.account, booker),
        )
        log.info(f"\n{result}")
        log.info(f"Files are in {self.run.log_directory}")
        self.run.write_settings(result.settings)
        result.write_files(self.run)
