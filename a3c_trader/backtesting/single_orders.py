"""The order that a single code's model would send to the next open."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from a3c_trader.account import AccountState, OrderLimits, Position
from a3c_trader.backtesting.engine import generate_next_orders
from a3c_trader.backtesting.fill_rules import (
    MIN_EQUITY_FRACTION,
    StructRow,
    apply_gap_stop,
    compute_liquidation_price,
    compute_stop_prices,
    make_flat_bars,
    truncate_lots,
)
from a3c_trader.backtesting.order_limits import compute_stateless_limits
from a3c_trader.backtesting.order_timing import (
    AFTER_OPEN,
    OrderSchedule,
    classify_order_timing,
    compute_order_status,
)
from a3c_trader.backtesting.prediction import (
    NextOrders,
    build_order_table,
    format_decimal,
    warn_if_expired,
)
from a3c_trader.backtesting.single_queue import open_simulator
from a3c_trader.backtesting.strategies import GreedyStrategy
from a3c_trader.data.company_names import get_company_names
from a3c_trader.data.market_data import MAX_VOLUME_FRACTION, MarketData
from a3c_trader.data.prices import Prices
from a3c_trader.data.readers.reference_tables import read_holdings
from a3c_trader.data.symbol_matching import find_code
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.environment import ACTION_NAMES, HOLD, SELL, OrderPreview, Simulator
from a3c_trader.preprocessing import FEATURE_WARM_UP_BARS
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings
from a3c_trader.settings.run import RECURRENT_MODELS
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

BELIEF_BARS = 128  # to build a belief on, for a date that the model has trained on


@dataclass(frozen=True, eq=False)
class Prediction(NextOrders):
    """The next order in one code. Quantities and prices are the unadjusted ones of that date.

    Attributes:
        quantity: To buy at the next open, or to sell if negative.
        price: The last close.
        position: The quantity held after the order.
        reason: Why the order differs from what `action` asks for.
        exits: The prices of the liquidation, the stop loss and the take profit.
        requested_quantity: The quantity before it was clipped.
        schedule: The open that the order is for, and the limits that applied to it.
    """

    code: str
    action: str
    probabilities: dict[str, float]
    quantity: float
    price: float
    position: float
    reason: str | None
    exits: dict[str, float]
    requested_quantity: float
    is_long_only: bool
    schedule: OrderSchedule

    @property
    def summary(self) -> JsonObject:
        return {
            "date": self.date,
            "action": self.action,
            "probabilities": self.probabilities,
            "quantity": self.quantity,
            "stale": self.stale,
            "late": self.late,
            "price": self.price,
            "position": self.position,
            "reason": self.reason,
            "exits": self.exits,
            "wanted": self.requested_quantity,
            **self.schedule.summary,
        }

    @property
    def requested_quantities(self) -> Mapping[str, float]:
        return {self.code: self.requested_quantity}

    def log_orders(self) -> None:
        side = "buy" if self.quantity > 0 else "sell"
        order = f"{side} {format_decimal(abs(self.quantity))}" if self.quantity else "none"
        labels = {"short": "out before a fall"} if self.is_long_only else {}
        probabilities = ", ".join(
            f"{labels.get(name, name)} {probability:.1%}"
            for name, probability in self.probabilities.items()
        )
        log.info(f"\nAfter the bar of {self.date}, which closed at {format_decimal(self.price)}:")
        self.schedule.log_notes()
        log.info(f"Action for {'that' if self.schedule.delay else 'the next'} open: {self.action}")
        log.info(f"Probabilities: {probabilities}")
        log.info(f"Order: {order}, for a position of {format_decimal(self.position)}")
        if (self.orders["timing"] == AFTER_OPEN).any():
            log.info(
                "Place it just after the open, as the cash does not cover the broker's reserve."
            )
        if self.reason:
            log.info(self.reason)
        for name, price in self.exits.items():
            label = name.replace("_", " ").capitalize()
            log.info(f"{label} price: {format_decimal(float(f'{price:.7g}'))}")
        warn_if_expired(self.stale, self.late)


def predict_order(
    model: Model,
    prices: Prices,
    market: MarketData,
    settings: Settings,
    account: AccountState | None = None,
    code: str | None = None,
) -> Prediction:
    """Return the order of `model` after the last of `prices`, whose market data is `market`.

    `account` defaults to the one in `settings`, and `code`, the order's label, to that of `prices`.
    """
    last_row = prices.rows.stop - 1
    if last_row < FEATURE_WARM_UP_BARS:
        raise UserError(
            f"Too few bars: a prediction needs {FEATURE_WARM_UP_BARS + 1}, and there are "
            f"{last_row + 1}."
        )
    rows = range(find_belief_start(model, prices, settings), last_row + 1)
    account = account or read_account(settings, prices.code, market)
    features = model.build_market_features(prices, market, settings)
    simulator = open_simulator(
        market, settings.account, np.array([rows.start]), settings.execution, len(rows)
    )
    with model.load_policy(prices, features, settings, rows) as policy:
        strategy = GreedyStrategy(policy, features.is_windowed)
        for _ in rows[:-1]:
            simulator.execute_orders(strategy.generate_orders(simulator, 1), 1)
        simulator.reset(account)
        if simulator["equity"][0] <= 0 and account.initial_equity is None:
            raise UserError("That account has no equity left. Check --cash and --position.")
        orders = generate_next_orders(simulator, strategy)
    assert orders.probabilities is not None
    instrument = market.instrument
    limits = account.limits or find_stateless_limits(prices, settings, instrument.leverage)
    unlimited_preview = simulator.preview_orders(orders)
    preview = simulator.preview_orders(orders, compute_max_lots(simulator, limits))
    is_limited = preview.requested_lots != unlimited_preview.requested_lots
    action = orders.action[0, 0]
    names = ACTION_NAMES[settings.account.orders]
    has_nothing_to_sell = settings.account.orders == "target" or simulator["position"][0] <= 0
    is_staying_flat = action == SELL and instrument.long_only and has_nothing_to_sell
    status = compute_order_status(prices, settings)
    date = format_timestamp(prices.dates[last_row])
    code = code or prices.code
    quantity = round(float(preview.account["quantity"]), 12) + 0.0
    close = float(market.close[last_row])
    table = build_order_table(pd.Timestamp(date), [code], quantity, close, instrument.multiplier)
    position_value = simulator["position"][0] * abs(close) * instrument.multiplier
    table["timing"] = classify_order_timing(
        table["quantity"].to_numpy() * position_value >= 0,
        abs(table["amount"].to_numpy()) / instrument.leverage,
        simulator["equity"][0] - abs(position_value) / instrument.leverage,
        instrument.market_type,
    )
    return Prediction(
        date=date,
        stale=status.is_stale,
        late=status.is_late,
        orders=get_company_names(prices).append_column(table),
        code=code,
        action=names[HOLD if is_staying_flat else action],
        probabilities=dict(zip(names, orders.probabilities[0, 0].tolist(), strict=True)),
        quantity=quantity,
        price=close,
        position=round(float(preview.account["position"]), 12) + 0.0,
        reason=explain_clipping(HOLD if is_limited else action, preview, simulator),
        exits=compute_exit_prices(preview.account, simulator.rules[0]),
        requested_quantity=preview.requested_lots * instrument.lot,
        is_long_only=instrument.long_only,
        schedule=OrderSchedule.from_prices(
            prices, settings, limits.is_rebalance, limits.is_rebalance and is_limited
        ),
    )


def find_stateless_limits(prices: Prices, settings: Settings, leverage: float) -> OrderLimits:
    """Return the limits after the last of `prices`, for an account without a known history."""
    if settings.execution.is_immediate:
        return OrderLimits()
    limits = compute_stateless_limits(
        prices.dates[: prices.rows.stop], settings.execution, unit=leverage
    )
    if settings.explicit_names & {"position", "holdings"}:
        return limits
    if limits != OrderLimits():
        log.info("No --position or --holdings was given, so the account is new and trades at once.")
    return OrderLimits()


def compute_max_lots(simulator: Simulator, limits: OrderLimits) -> float:
    """Return the largest order that `limits` allow the one account of `simulator`."""
    if not limits.is_rebalance:
        return 0.0
    account = simulator.accounts[0]
    lot_value = abs(account["close"]) * simulator.instrument.lot_multiplier
    if math.isinf(limits.allowance) or not lot_value:
        return math.inf
    return float(np.floor(limits.allowance * abs(account["equity"]) / lot_value))


def find_belief_start(model: Model, prices: Prices, settings: Settings) -> int:
    """Return the row from which `model` trades to build its belief, as its test would."""
    last_row = prices.rows.stop - 1
    if settings.run.model not in RECURRENT_MODELS:
        return last_row
    first_row = model.find_out_of_sample_start(prices)
    return first_row if first_row <= last_row else max(last_row - BELIEF_BARS, FEATURE_WARM_UP_BARS)


def explain_clipping(action: int, preview: OrderPreview, simulator: Simulator) -> str | None:
    """Return why the fill in `preview` differs from what `action` asks for, if it does."""
    lots = simulator["lots"][0]
    requested_lots = preview.requested_lots
    filled_lots = preview.account["lots"] - lots
    (bar,) = make_flat_bars(simulator.market_data.bars[simulator["row"]])
    if preview.account["liquidated"]:
        return "The position is under its maintenance margin, so it is liquidated."
    if simulator["closed"][0]:
        return f"The account has lost {1 - MIN_EQUITY_FRACTION:.0%}, so it is closed."
    if filled_lots == requested_lots:
        is_within_band = not requested_lots and action != HOLD
        return "The position is within --band of what it wants." if is_within_band else None
    entry_price = simulator["entry"][0]
    if apply_gap_stop(lots, entry_price, requested_lots, simulator.rules[0], bar) != requested_lots:
        return "The close is past the stop loss or the take profit, so the position is closed."
    if lots + requested_lots < 0 and not bar["shortable"]:
        is_long_only = simulator.instrument.long_only
        cause = "the account is long only" if is_long_only else "short sales are banned"
        return f"It expects a fall, but {cause}."
    if abs(filled_lots) >= bar["max_buy_lots"]:
        return f"The order is cut to {MAX_VOLUME_FRACTION:.0%} of the usual volume."
    return "The order is cut to what the account can pay for, with its costs."


def compute_exit_prices(account: StructRow, rules: StructRow) -> dict[str, float]:
    """Return the finite stop and liquidation prices of the position in `account`."""
    lots = account["lots"]
    if not lots:
        return {}
    stop_loss, take_profit = compute_stop_prices(lots, account["entry"], rules)
    prices = {"stop_loss": stop_loss, "take_profit": take_profit}
    liquidation = compute_liquidation_price(lots, account["equity"], account["close"], rules)
    if liquidation > 0:
        prices["liquidation"] = liquidation
    return {name: float(f"{price:.10g}") for name, price in prices.items() if np.isfinite(price)}


def read_position(settings: Settings, code: str, lot: float) -> Position:
    """Return the whole lots of `code` in `--holdings`, or else the position in `--position`."""
    holding = settings.holding
    position = Position(holding.position, holding.entry_price)
    if holding.holdings:
        positions = read_holdings(Path(holding.holdings), settings.source)
        if not (held_code := find_code(code, positions)):
            return position
        held_quantity, entry_price = positions[held_code]
        quantity = round(float(truncate_lots(held_quantity / lot)) * lot, 12)
        if not math.isclose(quantity, held_quantity):
            odd_quantity = format_decimal(abs(held_quantity - quantity))
            log.info(f"{odd_quantity} of your {code} is less than a lot, and is left untouched.")
        return Position(quantity, entry_price)
    if abs(position.quantity / lot - round(position.quantity / lot)) > 1e-6:
        raise UserError(f"--position must be whole lots of {lot:g}. Change it, or give --lot.")
    return position


def read_account(settings: Settings, code: str, market: MarketData) -> AccountState:
    """Return the account in `code` that `settings` describe, with the default cash of `market`."""
    cash = settings.holding.cash
    position = read_position(settings, code, market.instrument.lot)
    if position.quantity and position.entry_price is None:
        log.info("No --entry_price was given, so the latest close is used.")
    if not position.quantity and cash is None:
        market.validate_initial_cash(float(market.close[-1]))
    return AccountState(market.initial_cash if cash is None else cash, {code: position})
