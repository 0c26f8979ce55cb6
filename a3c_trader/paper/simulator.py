"""The simulation of a paper account on one new bar, with the fill rules of a backtest."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.backtesting.fill_rules import StructRow, apply_split
from a3c_trader.backtesting.portfolio_kernel import (
    PORTFOLIO_ACCOUNT_DTYPE,
    POSITION_DTYPE,
    trade_positions,
)
from a3c_trader.backtesting.portfolio_simulator import extract_fills
from a3c_trader.data.market_data import BAR_DTYPE
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.contributions import SIDE_TOTALS
from a3c_trader.paper.account import CARRY, FILL, BarRecord, Event, PaperAccount, PendingOrder
from a3c_trader.paper.history import NO_ADJUSTMENT, Adjustment
from a3c_trader.paper.snapshot import InstrumentSnapshot

TOTAL_FIELDS = (
    *("cash", "equity", "cost", "carry", "traded", "gross", "positions", "fills", "liquidated"),
    *SIDE_TOTALS,
)


class BarInputs(NamedTuple):
    """What reaches an account at the open of `date`.

    Attributes:
        orders: The quantities by code, in descending priority.
        adjustments: The corporate actions since each code's previous bar.
        delisted_codes: The codes that are sold at their last close.
        has_equal_priorities: Whether `orders` share a cash shortfall pro rata.
    """

    date: pd.Timestamp
    orders: Mapping[str, float]
    adjustments: Mapping[str, Adjustment]
    delisted_codes: Collection[str]
    has_equal_priorities: bool


def simulate_bar(
    account: PaperAccount, snapshots: Mapping[str, InstrumentSnapshot], inputs: BarInputs
) -> tuple[PaperAccount, BarRecord, np.ndarray]:
    """Return `account` at the close of a bar, the bar's record and the `POSITION_DTYPE` rows."""
    date = inputs.date
    codes = list(dict.fromkeys([*inputs.orders, *account.positions]))
    rules = np.array(
        [snapshots[code].rules for code in codes], next(iter(snapshots.values())).rules.dtype
    )
    position_rows, bars, roll_events = build_kernel_rows(account, snapshots, inputs, codes)
    account_rows = np.zeros(1, PORTFOLIO_ACCOUNT_DTYPE)
    account_rows["equity"] = account.equity
    account_rows["start"] = account.initial_equity
    account_rows["closed"] = account.is_closed
    trade_positions(account_rows, position_rows, rules, bars)

    events = account.pending_events + roll_events
    carry_costs = zip(codes, position_rows["carry"].tolist(), strict=True)
    events += [(CARRY, code, 0.0, 0.0, cost) for code, cost in carry_costs]
    fills = extract_fills(position_rows, np.zeros(len(codes)))
    for index, lots, price, cost in zip(*fills, strict=True):
        quantity = convert_lots_to_quantity(lots, rules[index])
        events.append((FILL, codes[index], quantity, float(price), float(cost)))
    positions = {}
    for code, row, instrument_rules in zip(codes, position_rows, rules, strict=True):
        position = account.positions[code]
        if row["row"] != row["before"]:  # it has a bar on this date
            position = snapshots[code].create_position(date, entry_price=float(row["entry"]))
        positions[code] = replace(
            position,
            quantity=convert_lots_to_quantity(row["lots"], instrument_rules),
            unlisted_quantity=convert_lots_to_quantity(row["locked"], instrument_rules),
        )
    delisted_positions = {
        code: position
        for code, position in account.open_positions.items()
        if code in inputs.delisted_codes
    }
    totals = {name: float(account_rows[name][0]) for name in TOTAL_FIELDS}
    totals["carry"] += sum(cost for *_, cost in account.pending_events)
    totals["correction"] = account.equity_correction
    next_account = replace(
        account,
        date=format_timestamp(date),
        cash=totals["cash"],
        equity=totals["equity"],
        is_closed=bool(account_rows["closed"][0]),
        positions=positions,
        delisted_positions=account.delisted_positions | delisted_positions,
        equity_correction=0.0,
        pending_events=[],
        orders=[
            advance_order(order, account, snapshots[order.code].rules, inputs)
            for order in account.orders
        ],
    )
    closes = {
        code: position.mark_price
        for code, position in positions.items()
        if position.mark_date == next_account.date
    }
    events = [event for event in events if any(event[2:])]
    return next_account, BarRecord(next_account.date, totals, {}, events, closes), position_rows


def build_kernel_rows(
    account: PaperAccount,
    snapshots: Mapping[str, InstrumentSnapshot],
    inputs: BarInputs,
    codes: list[str],
) -> tuple[np.ndarray, np.ndarray, list[Event]]:
    """Return the `POSITION_DTYPE` rows of `codes`, their bars, and the events of contract rolls.

    The bars are the previous one of each code, followed by the current ones.
    """
    code_count = len(codes)
    position_rows = np.zeros(code_count, POSITION_DTYPE)
    bars = np.zeros(2 * code_count, BAR_DTYPE)
    roll_events = []
    for index, code in enumerate(codes):
        position = account.positions[code]
        snapshot = snapshots[code]
        roll_gap = 0.0
        bar = snapshot.find_bar(inputs.date)
        if bar is not None:
            if snapshot.rules["is_derivative"]:
                roll_gap = snapshot.compute_roll_gap(position)
                roll_cost = roll_gap * position.quantity * position.multiplier
                roll_events.append((CARRY, code, 0.0, 0.0, roll_cost))
            bar["split"], bar["dividend"] = inputs.adjustments.get(code, NO_ADJUSTMENT)
            bars[code_count + index] = bar
        elif snapshot.bars is not None and len(snapshot.bars):
            bars[index] = snapshot.bars[-1]  # supplies the costs of a delisting sale
        bars["close"][index] = position.mark_price + roll_gap
        lot_size = snapshot.rules["lot"]
        row = position_rows[index]
        row["lots"] = round(position.quantity / lot_size, 6)
        row["locked"] = round(position.unlisted_quantity / lot_size, 6)
        row["order"] = round(inputs.orders.get(code, 0.0) / lot_size, 6)
        row["tied"] = inputs.has_equal_priorities
        row["entry"] = position.entry_price + roll_gap
        row["gone"] = code in inputs.delisted_codes
        row["code"] = index
        row["before"] = index
        row["row"] = index if bar is None else code_count + index
    return position_rows, bars, roll_events


def advance_order(
    order: PendingOrder, account: PaperAccount, rules: StructRow, inputs: BarInputs
) -> PendingOrder:
    """Return the waiting `order` a bar later, in the shares after any split in `inputs`."""
    order = replace(order, wait_bars=max(order.wait_bars - 1, 0))
    ratio = inputs.adjustments.get(order.code, NO_ADJUSTMENT).split
    if ratio == 1:
        return order
    base_quantity = order.base_quantity
    if base_quantity is None:
        base_quantity = account.positions[order.code].quantity
    base_lots, order_lots = apply_split(
        round(base_quantity / rules["lot"], 6), round(order.quantity / rules["lot"], 6), ratio
    )
    return replace(
        order,
        quantity=convert_lots_to_quantity(order_lots, rules),
        base_quantity=convert_lots_to_quantity(base_lots, rules) if order.is_delayed else None,
    )


def convert_lots_to_quantity(lots: float, rules: StructRow) -> float:
    return round(float(lots * rules["lot"]), 12) + 0.0  # adding 0.0 normalizes -0.0
