"""The changes of a paper account's positions outside a bar: corrections and unfilled orders."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from a3c_trader.backtesting.order_limits import limit_delayed_order
from a3c_trader.paper.account import TRANSFER, Correction, PaperAccount, PendingOrder
from a3c_trader.paper.snapshot import InstrumentSnapshot


def apply_correction(
    account: PaperAccount, correction: Correction, snapshots: Mapping[str, InstrumentSnapshot]
) -> PaperAccount:
    """Return `account` with the holdings and cash of `correction`, which include earlier orders.

    A delayed order stays pending, because its open is still to come. `account.positions` must have
    each code of those holdings.
    """
    positions = {}
    transfers = []
    holdings_value = 0.0
    for code, position in account.positions.items():
        quantity, entry_price = correction.holdings.get(code, (0.0, None))
        if entry_price is None:
            entry_price = position.entry_price if position.quantity else position.mark_price
        positions[code] = replace(
            position,
            quantity=quantity,
            entry_price=entry_price,
            unlisted_quantity=min(position.unlisted_quantity, max(quantity, 0.0)),
        )
        # A derivative's value is its unrealized profit.
        basis = entry_price if snapshots[code].rules["is_derivative"] else 0.0
        holdings_value += quantity * position.multiplier * (position.mark_price - basis)
        if change := quantity - position.quantity:
            transfers.append((TRANSFER, code, change, position.mark_price, 0.0))
    equity = account.equity if correction.cash is None else correction.cash + holdings_value
    is_reset = account.is_closed or account.equity <= 0
    written_at = correction.written_at
    return replace(
        account,
        cash=equity - holdings_value,
        equity=equity,
        initial_equity=equity if is_reset else account.initial_equity * equity / account.equity,
        is_closed=False,
        positions=positions,
        delisted_positions={},
        equity_correction=account.equity_correction + equity - account.equity,
        pending_events=account.pending_events + transfers,
        orders=[
            order for order in account.orders if order.is_delayed or order.written_at >= written_at
        ],
        corrections=[later for later in account.corrections if later.written_at > written_at],
    )


def project_account(
    account: PaperAccount, snapshots: Mapping[str, InstrumentSnapshot]
) -> PaperAccount:
    """Return `account` after its pending corrections and orders, at the last closes and no cost."""
    if account.corrections:
        account = apply_correction(account, account.corrections[-1], snapshots)
    cash = account.cash
    positions = dict(account.positions)
    for code, order_quantity in sum_order_quantities(account.orders, account).items():
        position = positions[code]
        quantity = round(position.quantity + order_quantity, 12)
        is_new = quantity * position.quantity <= 0
        entry_price = position.mark_price if is_new else position.entry_price
        if not snapshots[code].rules["is_derivative"]:
            cash -= order_quantity * position.multiplier * position.mark_price
        else:  # the closed part realizes its profit, and an added part has none
            old_profit = position.quantity * (position.mark_price - position.entry_price)
            new_profit = quantity * (position.mark_price - entry_price)
            cash += position.multiplier * (old_profit - new_profit)
        positions[code] = replace(position, quantity=quantity, entry_price=entry_price)
    return replace(account, cash=cash, positions=positions, orders=[])


def sum_order_quantities(orders: Iterable[PendingOrder], account: PaperAccount) -> dict[str, float]:
    """Return the net quantity of `orders` by code, in the order of each code's first appearance.

    A delayed order closes no more than `account` holds after the orders before it.
    """
    quantities: dict[str, float] = {}
    for order in orders:
        earlier_quantity = quantities.get(order.code, 0.0)
        quantity = order.quantity
        if order.is_delayed:
            held_quantity = account.positions[order.code].quantity + earlier_quantity
            quantity = float(limit_delayed_order(quantity, order.base_quantity, held_quantity))
        quantities[order.code] = earlier_quantity + quantity
    return quantities
