"""The checks that precede a session's first order. Each raises UserError."""

from collections.abc import Collection, Mapping
from math import isclose

from a3c_trader.brokers.mandate import Mandate
from a3c_trader.brokers.order_journal import ForeignHoldings, OrderJournal
from a3c_trader.brokers.types import Quote
from a3c_trader.settings.broker import BrokerSettings
from a3c_trader.utils import UserError

QUANTITY_TOLERANCE = 1e-9
MAX_LISTED_MISMATCHES = 5
CASH_TOLERANCE = 0.05  # of the equity, for dividends that are not paid yet and estimated costs
MARGIN_TOLERANCE = 0.25  # of the equity, which has moved since the close
# The default caps, in multiples of the equity times the leverage.
ORDER_CAP_FRACTION = 1.25
SESSION_CAP_FRACTION = 2.5  # to sell everything and to buy anew
POSITIONS_PER_ORDER_CAP = 3  # a position is trimmed at twice its weight
MIN_DERIVATIVE_ORDER_CAP = 0.5  # of the equity, because a position of low volatility is larger


def is_equal_quantity(quantity: float, other_quantity: float) -> bool:
    return isclose(quantity, other_quantity, rel_tol=1e-12, abs_tol=QUANTITY_TOLERANCE)


def reconcile_positions(
    mandate: Mandate, journal: OrderJournal, broker_quantities: Mapping[str, float]
) -> None:
    """Require that the broker holds the account's positions plus the user's own, and record those.

    The user's own quantity of a code may change freely while the account holds none of it. After
    an unfilled order it may not, or a fill that the broker misreported would pass as the user's.
    """
    expected_quantities = mandate.apply_fills(journal.list_session_orders(mandate.window.date))
    unresolved_codes = {order.code for order in journal.list_unresolved_orders()}
    unfilled_codes = {order.code for order in journal.list_unfilled_orders()}
    recorded_quantities = journal.foreign_quantities
    foreign_quantities = {}
    mismatches = []
    for code, broker_quantity in broker_quantities.items():
        expected_quantity = expected_quantities.get(code, 0.0)
        foreign_quantity = (recorded_quantities or {}).get(code, 0.0)
        if code not in unresolved_codes:
            is_tracked = expected_quantity or code in unfilled_codes
            if recorded_quantities is None or not is_tracked:
                foreign_quantity = round(broker_quantity - expected_quantity, 12)
            if not mandate.is_derivative:
                foreign_quantity = max(foreign_quantity, 0.0)
            elif not is_equal_quantity(foreign_quantity, 0.0):
                raise UserError(
                    f"A position disagrees with the journal: {code} is {broker_quantity:,.12g} at "
                    f"the broker and {expected_quantity:,.12g} in the journal. A perpetual cannot "
                    "be shared: close your own, or hand it over with --holdings and --cash."
                )
            shortfall = expected_quantity + foreign_quantity - broker_quantity
            # The broker shows bonus shares at some time between their ex-date and their listing.
            holding = mandate.holdings.get(code)
            is_unlisted = holding and 0 < shortfall <= holding.unlisted_quantity
            if not is_unlisted and not is_equal_quantity(
                broker_quantity + shortfall, broker_quantity
            ):
                own_part = f", plus your own {foreign_quantity:,.12g}" if foreign_quantity else ""
                mismatches.append(
                    f"{code} is {broker_quantity:,.12g} at the broker and "
                    f"{expected_quantity:,.12g} in the journal{own_part}"
                )
        if foreign_quantity:
            foreign_quantities[code] = foreign_quantity
    if details := "; ".join(mismatches[:MAX_LISTED_MISMATCHES]):
        raise UserError(
            f"A position disagrees with the journal: {details}"
            ". After a split, wait for its bar. Otherwise edit a copy of holdings.csv, and give it "
            f"as --holdings, with --cash (now {mandate.cash:,.2f}) and without --submit."
        )
    if foreign_quantities != recorded_quantities:
        journal.append_record(ForeignHoldings(foreign_quantities))


def validate_cash(mandate: Mandate, broker_cash: float) -> None:
    """Require that the broker has about the account's cash. Any more is the user's own."""
    cash = min(mandate.cash, mandate.equity)
    tolerance = MARGIN_TOLERANCE if mandate.is_derivative else CASH_TOLERANCE
    if broker_cash < cash - tolerance * mandate.equity:
        raise UserError(
            f"The broker has {broker_cash:,.2f} in cash, and the journal {cash:,.2f}. Deposit the "
            "difference, or give --cash, with holdings.csv as --holdings and without --submit."
        )


def is_far_from_close(quote: Quote, close: float, max_gap: float) -> bool:
    return not quote.is_halted and not abs(quote.price / close - 1) <= max_gap + 1e-9


def validate_quotes(mandate: Mandate, quotes: Mapping[str, Quote], max_gap: float) -> None:
    for code, quote in quotes.items():
        close = mandate.holdings[code].close
        if is_far_from_close(quote, close, max_gap):
            raise UserError(
                f"The price of {code} is far from its last close: {quote.price:,.10g} against "
                f"{close:,.10g}. Check for a split or wrong prices. If the move is real, raise "
                f"--max_gap from {max_gap:g}."
            )


def validate_caps(
    mandate: Mandate,
    order_values: Collection[tuple[str, float]],
    position_count: int,
    earlier_value: float,
    settings: BrokerSettings,
) -> None:
    """Check the (code, value) of each order, after `earlier_value` in the day's other sessions."""
    capacity = max(mandate.equity, 0.0) * max(mandate.leverage, 1.0)
    order_share = min(POSITIONS_PER_ORDER_CAP / max(position_count, 1), 1.0)
    min_cap = MIN_DERIVATIVE_ORDER_CAP * mandate.equity if mandate.is_derivative else 0.0
    order_cap = settings.max_order_value or max(
        ORDER_CAP_FRACTION * order_share * capacity, min_cap
    )
    for code, value in order_values:
        if not value <= order_cap:
            raise UserError(
                f"An order in {code} is worth {value:,.2f}, over the cap of {order_cap:,.2f} on "
                "one order. If it is right, raise --max_order_value."
            )
    default_cap = SESSION_CAP_FRACTION * mandate.window.sessions_per_day * capacity
    daily_cap = settings.max_daily_value or default_cap
    total_value = earlier_value + sum(value for _, value in order_values)
    if not total_value <= daily_cap:
        raise UserError(
            f"The day's orders are worth {total_value:,.2f}, over the cap of {daily_cap:,.2f} on "
            "their total. If they are right, raise --max_daily_value."
        )
