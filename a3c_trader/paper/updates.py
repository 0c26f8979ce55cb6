"""The update of a paper account: the next journal entry, from the last entry and new prices."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from a3c_trader.data.timestamps import estimate_bars_per_year, format_timestamp
from a3c_trader.paper.account import PaperAccount
from a3c_trader.paper.corrections import apply_correction
from a3c_trader.paper.journal import Journal, JournalEntry, ModelReference
from a3c_trader.paper.messages import log_new_bars
from a3c_trader.paper.orders import generate_signal
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.stepping import AccountUpdate, advance_account
from a3c_trader.serialization import JsonObject
from a3c_trader.settings.data import SOURCE_SETTINGS
from a3c_trader.settings.scopes import PORTFOLIO
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

ANNUALIZATION_WINDOW_BARS = 2000
MAX_VANISHED_FRACTION = 0.2  # of the codes; a source that loses more is incomplete


def validate_code_count(last_entry: JournalEntry, session: PaperSession, flags: JsonObject) -> None:
    """Raise UserError if the same source has lost many codes that it had on the account's date."""
    date = last_entry.account.date
    previous_count = last_entry.code_count
    is_same_source = all(flags.get(name) == last_entry.flags.get(name) for name in SOURCE_SETTINGS)
    if not (previous_count and is_same_source and len(session.new_dates)):
        return
    code_count = session.count_codes(date) or 0
    if previous_count - code_count > max(MAX_VANISHED_FRACTION * previous_count, 1):
        raise UserError(
            f"The prices are incomplete: {previous_count:,} codes had a bar on {date}, and now "
            f"{code_count:,} do. Repeat the command once they are complete. If the universe is "
            "meant to be smaller, give it as --data under a new file name."
        )


def has_backfilled_bars(last_entry: JournalEntry, session: PaperSession) -> bool:
    """Return whether more codes have a bar on the account's date than when it was recorded."""
    if last_entry.code_count is None:
        return False
    return (session.count_codes(last_entry.account.date) or 0) > last_entry.code_count


def build_replacement_entry(
    journal: Journal,
    session: PaperSession,
    open_session: Callable[[JournalEntry, str], PaperSession],
) -> JournalEntry | None:
    """Return an entry that simulates the latest bars again, if their prices were incomplete.

    Args:
        open_session: Returns the session of an entry's account, on the bars up to a date.
    """
    entries = journal.effective_entries
    last_entry = entries[-1]
    first_index = max(index for index, entry in enumerate(entries) if entry.bars)
    replaced_entries = entries[first_index:]
    # The user's corrections state the account after those bars.
    is_corrected = any(entry.is_corrected for entry in replaced_entries)
    if not first_index or is_corrected or not has_backfilled_bars(last_entry, session):
        return None
    date = last_entry.account.date
    log.info(f"More codes have a bar on {date} than were recorded, so it is simulated again.")
    base_entry = entries[first_index - 1]
    past_session = open_session(base_entry, date)
    account, bars, revised_actions = advance_account(past_session, entries[:first_index])
    # The orders of that date's signal stay pending, because they may have been placed.
    last_account = last_entry.account.rename_codes(past_session.renames)
    unfilled_orders = {(order.code, order.written_at) for order in account.orders}
    orders = [
        order
        for order in last_account.orders
        if order.signal_date == date or (order.code, order.written_at) in unfilled_orders
    ]
    empty_positions = {
        order.code: replace(last_account.positions[order.code], quantity=0.0) for order in orders
    }
    account = replace(account, positions=empty_positions | account.positions, orders=orders)
    return replace(
        last_entry,
        bars=bars,
        account=account,
        signal=None,
        revised_actions=revised_actions,
        renames=past_session.renames,
        code_count=session.count_codes(date),
        replaced_count=len(replaced_entries),
    )


def build_next_entry(
    journal: Journal, session: PaperSession, flags: JsonObject, model_reference: ModelReference
) -> JournalEntry | None:
    """Return the next entry of `journal`, or None if account, `flags` and model are unchanged."""
    last_entry = journal.last_entry
    is_corrected = False
    if last_entry is None:
        account, opening_bar = session.open_account()
        update = AccountUpdate(account, [opening_bar], [])
        log.info(f"Opened the account with an equity of {account.equity:,.2f}.")
        needs_signal = True
    else:
        for old_code, new_code in session.renames.items():
            log.info(f"{old_code} continues as {new_code}, which has the same earlier closes.")
        update = advance_account(session, journal.effective_entries)
        log_new_bars(update.bars)
        account = reconcile_account(update.account, session, journal.entries[0])
        is_corrected = account is not update.account
        is_outdated = (
            update.account is not session.account
            or bool(last_entry.replaced_count or session.renames)
            or has_backfilled_bars(last_entry, session)
        )
        # After their open, the orders of the same bar are no longer replaced.
        needs_signal = (
            bool(update.bars)
            or is_corrected
            or (is_outdated and session.can_replace_orders(account.date))
        )
        has_changes = needs_signal or update.revised_actions or session.renames
        if not has_changes and (flags, model_reference) == (last_entry.flags, last_entry.model):
            return None
    signal = None
    if needs_signal:
        account, signal = generate_signal(account, session, journal, update.bars)
    price_data = session.price_data
    code = last_entry.code if last_entry else price_data.code
    recent_dates = price_data.dates[: price_data.rows.stop][-ANNUALIZATION_WINDOW_BARS:]
    return JournalEntry(
        code=session.renames.get(code, code),
        is_portfolio=session.model.metadata.scope is PORTFOLIO,
        is_fallback=session.model.uses_fallback(session.settings),
        bars_per_year=estimate_bars_per_year(recent_dates),
        flags=flags,
        model=model_reference,
        bars=update.bars,
        account=account,
        signal=signal,
        revised_actions=update.revised_actions,
        renames=session.renames,
        code_count=(
            last_entry.code_count
            if last_entry and not needs_signal
            else session.count_codes(account.date)
        ),
        is_corrected=is_corrected,
    )


def reconcile_account(
    account: PaperAccount, session: PaperSession, first_entry: JournalEntry
) -> PaperAccount:
    """Return `account` corrected to the holdings flags, or the same object if they match it.

    If a later bar has opened, the correction is queued until that bar's close.
    """
    settings = session.settings
    cash = settings.holding.cash
    if not settings.explicit_names & {"holdings", "position", "entry_price"}:
        # A scheduler may repeat the command that opened the account, including its --cash.
        if cash not in (None, first_entry.account.cash):
            raise UserError(
                "--cash alone does not specify the positions. To correct the account, give "
                "--holdings too, or --position for one code."
            )
        return account
    last_bar_date = format_timestamp(session.last_bar_date)
    if last_bar_date != account.date:
        raise UserError(
            f"The account is at {account.date}, but the bars end at {last_bar_date}. Refresh them."
        )
    correction = session.read_correction(cash)
    expected_account = account
    if account.corrections:
        expected_account = apply_correction(account, account.corrections[-1], session.snapshots)
    corrected_account = session.correct_account(expected_account, correction)
    equity_change = corrected_account.equity - expected_account.equity
    has_same_positions = corrected_account.state.positions == expected_account.state.positions
    if has_same_positions and abs(equity_change) <= 1e-9 * abs(corrected_account.equity):
        return account
    if session.clock.has_missed_open(session.price_data, delay=0):
        log.info(
            "The next bar has opened, so the account bears its gain or loss. "
            "It is corrected to your account at the close before the next open."
        )
        account = session.add_positions(account, correction.holdings)
        return replace(account, corrections=[*account.corrections, correction])
    log.info(
        f"Corrected to your account. Its equity changes by {equity_change:+,.2f}, "
        "which counts as no gain or loss."
    )
    return corrected_account
