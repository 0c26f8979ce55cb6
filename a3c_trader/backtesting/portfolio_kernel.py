"""The compiled step of a portfolio account: one date's corporate actions, fills and margin."""

import numpy as np

from a3c_trader.backtesting.fill_rules import (
    MIN_EQUITY_FRACTION,
    StructRow,
    apply_gap_stop,
    apply_split,
    clip_order,
    compile_kernel,
    compute_carry,
    compute_entry_price,
    compute_fill,
    compute_intrabar_stop,
    compute_sign,
    get_adverse_price,
    is_exit_allowed,
)
from a3c_trader.data.market_data import ROUNDING_TOLERANCE, make_struct_dtype

# One ledger row: an account at a close, with that date's totals.
PORTFOLIO_ACCOUNT_DTYPE = make_struct_dtype(
    "start equity cash cost carry traded gross net margin "
    # The parts of the change in equity. Trading has the fees, taxes, slippage and rolls.
    "long_profit short_profit funding_profit borrowing_profit trading_profit",
    {
        "positions": np.int32,
        "fills": np.int32,
        "closed": bool,
        "liquidated": bool,
    },
)
# An account's current or target position in one code. Quantities are in lots. `before` and `row`
# index the previous and the current bar, and are equal if the code has no bar on this date.
POSITION_DTYPE = make_struct_dtype(
    "lots entry order "
    "locked "  # the part of `lots` that a share issue has granted, and that is not listed yet
    "restored restored_price "  # the part of `lots` that reverses a delisting's sale
    "request "  # `order` after the stops and the bar's limits, if funds were unlimited
    "mark "  # the current valuation price
    "granted "  # the change in lots from a split
    "carry "
    "filled price cost "  # the fill at the open
    "forced forced_price forced_cost",  # the fill of an intrabar stop or liquidation
    dict.fromkeys(("account", "code", "before", "row"), np.int32)
    | {
        "gone": bool,  # the code is delisted, so the position is sold at its last close
        "tied": bool,  # the order has the same priority as that of the previous record
        "pending": bool,  # the market kept part of the order, or of a sale to fund it, from filling
    },
)


@compile_kernel
def _mark_to_market(
    account: StructRow, position: StructRow, rules: StructRow, price: float
) -> None:
    profit = position.lots * rules.lot_multiplier * (price - position.mark)
    account.equity += profit
    account.long_profit += profit * (position.lots > 0)
    account.short_profit += profit * (position.lots < 0)
    account.margin += (
        abs(position.lots)
        * rules.lot_multiplier
        * (abs(price) - abs(position.mark))
        / rules.leverage
    )
    position.mark = price


@compile_kernel
def _apply_fill(
    account: StructRow, position: StructRow, rules: StructRow, bar: StructRow, lots: float
) -> tuple[float, float]:
    """Trade `lots` at the mark price of `position`. Returns the fill price and the fee plus tax."""
    fill_price, cost = compute_fill(lots, position.mark, rules, bar)
    previous_lots = position.lots
    position.lots = previous_lots + lots
    position.entry = compute_entry_price(position.entry, previous_lots, position.lots, fill_price)
    profit = lots * rules.lot_multiplier * (position.mark - fill_price) - cost
    account.equity += profit
    account.trading_profit += profit
    added_lots = abs(position.lots) - abs(previous_lots)
    account.margin += added_lots * rules.lot_multiplier * abs(position.mark) / rules.leverage
    account.cost += cost
    account.traded += abs(lots * fill_price) * rules.lot_multiplier
    account.fills += 1
    return fill_price, cost


@compile_kernel
def _apply_corporate_action(
    account: StructRow, position: StructRow, rules: StructRow, bar: StructRow
) -> None:
    """Apply the dividend and the split of `bar` to `position`. A fractional lot is paid in cash."""
    previous_lots = position.lots
    previous_value = previous_lots * position.mark
    position.mark = (position.mark - bar.dividend) / bar.split
    if bar.split != 1:
        position.lots, position.order = apply_split(previous_lots, position.order, bar.split)
        position.entry /= bar.split
        position.granted = position.lots - previous_lots
        if position.granted > 0 and previous_lots > 0:
            position.locked += position.granted
        else:
            position.locked = np.trunc(position.locked * bar.split)
    payout = (previous_value - position.lots * position.mark) * rules.lot_multiplier
    position.carry -= payout
    account.margin -= compute_sign(previous_lots) * payout / rules.leverage


@compile_kernel
def _advance_to_open(
    account: StructRow, positions: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> None:
    """Apply carry and corporate actions to `positions`, and mark them to the open."""
    long_value = 0.0
    for position in positions:
        code_rules = rules[position.code]
        position.mark = bars[position.before].close
        long_value += max(position.lots, 0.0) * code_rules.lot_multiplier * abs(position.mark)
        account.margin += (
            abs(position.lots * position.mark) * code_rules.lot_multiplier / code_rules.leverage
        )
    equity_ratio = account.equity / max(long_value, ROUNDING_TOLERANCE)
    for position in positions:
        code_rules = rules[position.code]
        bar = bars[position.row]
        if position.row == position.before:
            continue
        position_value = position.lots * code_rules.lot_multiplier * abs(position.mark)
        position.carry = compute_carry(position_value, equity_ratio * position_value, bar)
        account.equity -= position.carry
        roll_cost = abs(position_value) * bar.roll
        account.trading_profit -= roll_cost
        account.borrowing_profit -= position.carry - roll_cost
        if bar.split != 1 or bar.dividend:
            _apply_corporate_action(account, position, code_rules, bar)
        if not bar.unlisted:
            position.locked = 0.0
        _mark_to_market(account, position, code_rules, bar.open)


@compile_kernel
def _compute_excess_margin(
    account: StructRow,
    positions: np.ndarray,
    rules: np.ndarray,
    bars: np.ndarray,
    is_worst_case: bool,
) -> float:
    """Return the equity of `account` less the maintenance margin of `positions`.

    Each is valued at its mark price, or with `is_worst_case` at its bar's most adverse price.
    """
    excess_margin = account.equity
    for position in positions:
        code_rules = rules[position.code]
        price = (
            _get_worst_case_price(position, bars[position.row]) if is_worst_case else position.mark
        )
        excess_margin += code_rules.lot_multiplier * (
            position.lots * (price - position.mark)
            - abs(position.lots * price) * code_rules.maintenance
        )
    return excess_margin


@compile_kernel
def _get_worst_case_price(position: StructRow, bar: StructRow) -> float:
    if position.row == position.before:
        return position.mark
    return get_adverse_price(position.lots, position.forced, position.forced_price, bar)


@compile_kernel
def _exclude_locked_lots(position: StructRow, order_lots: float) -> float:
    return max(order_lots, position.locked - position.lots) if position.locked else order_lots


@compile_kernel
def _compute_request(
    account: StructRow, position: StructRow, rules: StructRow, bar: StructRow
) -> float:
    """Return the lots that `position` would trade at the open of `bar` with unlimited funds."""
    if position.gone:
        return -position.lots
    if position.row == position.before:
        return 0.0
    if account.liquidated:
        return _exclude_locked_lots(position, -position.lots) * is_exit_allowed(position.lots, bar)
    order_lots = apply_gap_stop(position.lots, position.entry, position.order, rules, bar)
    order_lots = _exclude_locked_lots(position, -position.lots if account.closed else order_lots)
    if not order_lots:
        return 0.0
    return clip_order(position.lots, order_lots, np.inf, position.mark, rules, bar)


@compile_kernel
def _fill_at_open(
    account: StructRow, position: StructRow, rules: StructRow, bar: StructRow, order_lots: float
) -> None:
    """Fill as much of `order_lots` as the free equity of `account` can finance."""
    position.filled = order_lots
    if position.gone:
        position.locked = 0.0
    if not (position.gone or account.liquidated):
        own_margin = abs(position.lots * position.mark) * rules.lot_multiplier / rules.leverage
        available_equity = account.equity - account.margin + own_margin
        position.filled = clip_order(
            position.lots, order_lots, available_equity, position.mark, rules, bar
        )
    if position.filled:
        position.price, position.cost = _apply_fill(account, position, rules, bar, position.filled)


@compile_kernel
def _is_opening(position: StructRow) -> bool:
    """Return whether `position` has an unfilled request that only adds to its size."""
    return position.request != 0 and position.request * position.lots >= 0 and not position.filled


@compile_kernel
def _compute_outlay(position: StructRow, rules: StructRow, bar: StructRow) -> float:
    """Return the margin and the costs that the opening request of `position` requires."""
    fill_price, cost = compute_fill(position.request, position.mark, rules, bar)
    margin = abs(position.request * position.mark) / rules.leverage
    return (margin + position.request * (fill_price - position.mark)) * rules.lot_multiplier + cost


@compile_kernel
def _fill_opening_orders(
    account: StructRow, positions: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> None:
    """Fill the opening requests in order. Those of equal priority share a shortfall pro rata."""
    start = 0
    while start < len(positions):
        stop = start + 1
        while stop < len(positions) and positions[stop].tied:
            stop += 1
        is_shared = stop > start + 1
        remaining_outlay = 0.0
        for index in range(start, stop):
            position = positions[index]
            if is_shared and _is_opening(position):
                bar = bars[position.row]
                remaining_outlay += _compute_outlay(position, rules[position.code], bar)
        for index in range(start, stop):
            position = positions[index]
            if not _is_opening(position):
                continue
            code_rules = rules[position.code]
            bar = bars[position.row]
            order_lots = position.request
            if is_shared:
                # The ratio is recomputed for each order, so rounding errors do not accumulate.
                free_equity = max(account.equity - account.margin, 0.0)
                if free_equity < remaining_outlay:
                    order_lots = np.rint(order_lots * free_equity / remaining_outlay)
                remaining_outlay -= _compute_outlay(position, code_rules, bar)
            _fill_at_open(account, position, code_rules, bar, order_lots)
        start = stop


@compile_kernel
def _fill_orders(
    account: StructRow, positions: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> None:
    """Fill the orders in `positions` at the open. Reducing orders go first, to release margin."""
    has_blocked_sale = False
    for position in positions:
        code_rules = rules[position.code]
        bar = bars[position.row]
        position.request = _compute_request(account, position, code_rules, bar)
        is_blocked = abs(position.request) < abs(position.order)
        has_blocked_sale |= is_blocked and position.order * position.lots < 0
        if position.request * position.lots < 0:
            _fill_at_open(account, position, code_rules, bar, position.request)
    _fill_opening_orders(account, positions, rules, bars)
    for position in positions:
        possible_lots = position.filled if has_blocked_sale else position.request
        is_overridden = position.request * position.order < 0  # by a stop
        position.pending = abs(possible_lots) < abs(position.order) and not is_overridden


@compile_kernel
def _trade_account(
    account: StructRow, positions: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> None:
    """Fill the orders in `positions` at the open, and advance `account` to the close."""
    account.cost = account.carry = account.traded = account.gross = account.margin = 0.0
    account.net = account.long_profit = account.short_profit = 0.0
    account.funding_profit = account.borrowing_profit = account.trading_profit = 0.0
    account.fills = account.positions = 0
    _advance_to_open(account, positions, rules, bars)
    account.liquidated = (
        account.margin > 0 and _compute_excess_margin(account, positions, rules, bars, False) <= 0
    )
    _fill_orders(account, positions, rules, bars)
    for position in positions:
        if position.row != position.before:
            stop_lots, position.forced_price = compute_intrabar_stop(
                position.lots,
                position.entry,
                position.filled,
                rules[position.code],
                bars[position.row],
            )
            position.forced = _exclude_locked_lots(position, stop_lots)
    excess_margin = _compute_excess_margin(account, positions, rules, bars, False)
    min_excess_margin = _compute_excess_margin(account, positions, rules, bars, True)
    is_under_margin = min_excess_margin <= 0 and excess_margin > min_excess_margin
    account.cash = 0.0
    for position in positions:
        code_rules = rules[position.code]
        bar = bars[position.row]
        if position.lots and position.row != position.before:
            if is_under_margin and is_exit_allowed(position.lots, bar):
                # All prices are interpolated toward their worst case, to an excess margin of 0.
                adverse_change = _get_worst_case_price(position, bar) - position.mark
                price_change = adverse_change * excess_margin / (excess_margin - min_excess_margin)
                position.forced = _exclude_locked_lots(position, -position.lots)
                position.forced_price = position.mark + price_change
                account.liquidated = True
            if position.forced:
                _mark_to_market(account, position, code_rules, position.forced_price)
                position.forced_price, position.forced_cost = _apply_fill(
                    account, position, code_rules, bar, position.forced
                )
            _mark_to_market(account, position, code_rules, bar.close)
            funding = position.lots * code_rules.lot_multiplier * abs(bar.close) * bar.funding
            position.carry += funding
            account.equity -= funding
            account.funding_profit -= funding
        account.carry += position.carry
        account.positions += position.lots != 0
        account.gross += abs(position.lots * position.mark) * code_rules.lot_multiplier
        account.net += position.lots * abs(position.mark) * code_rules.lot_multiplier
        basis = position.entry * code_rules.is_derivative
        account.cash -= position.lots * code_rules.lot_multiplier * (position.mark - basis)
    account.cash += account.equity
    account.closed |= account.equity <= MIN_EQUITY_FRACTION * account.start


@compile_kernel
def _trade_accounts(
    accounts: np.ndarray,
    positions: np.ndarray,
    offsets: np.ndarray,
    rules: np.ndarray,
    bars: np.ndarray,
) -> None:
    for index, account in enumerate(accounts):
        _trade_account(account, positions[offsets[index] : offsets[index + 1]], rules, bars)


@compile_kernel
def compute_cost_rates(
    order_values: np.ndarray, bar_indices: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> np.ndarray:
    """Return the cost rates of buying and of selling `order_values` at each code's bar's close."""
    cost_rates = np.zeros((2, len(bar_indices)))
    for code_index, bar_index in enumerate(bar_indices):
        code_rules = rules[code_index]
        bar = bars[bar_index]
        order_value = order_values[code_index]
        if bar.close and order_value:
            for side_index, signed_value in enumerate((order_value, -order_value)):
                lots = signed_value / (abs(bar.close) * code_rules.lot_multiplier)
                fill_price, cost = compute_fill(lots, bar.close, code_rules, bar)
                total_cost = lots * code_rules.lot_multiplier * (fill_price - bar.close) + cost
                cost_rates[side_index, code_index] = total_cost / abs(signed_value)
    return cost_rates


def trade_positions(
    accounts: np.ndarray, positions: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> None:
    """Fill each order in `positions` at its `row` of `bars`, and advance to that close."""
    offsets = np.searchsorted(positions["account"], np.arange(len(accounts) + 1))
    _trade_accounts(accounts, positions, offsets, rules, bars)
