"""The orders that a portfolio's model would send to the next open."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from a3c_trader.account import AccountState, OrderLimits, Position
from a3c_trader.backtesting.allocation import build_actor_strategy
from a3c_trader.backtesting.engine import generate_next_orders
from a3c_trader.backtesting.fill_rules import StructRow, compute_stop_prices
from a3c_trader.backtesting.order_limits import compute_stateless_limits
from a3c_trader.backtesting.order_timing import (
    OrderSchedule,
    classify_order_timing,
    compute_order_status,
    log_order_timing,
)
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_limits import build_forced_orders, limit_turnover
from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator
from a3c_trader.backtesting.prediction import (
    STOP_COLUMNS,
    NextOrders,
    build_order_table,
    format_decimal,
    warn_if_expired,
)
from a3c_trader.backtesting.signals import compute_model_signals
from a3c_trader.console import format_table
from a3c_trader.data.company_names import get_company_names
from a3c_trader.data.readers.reference_tables import read_holdings
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.universe import Universe
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

MAX_SWAP_POSITIONS = 4  # equal-weight positions; a sale is at most 2, and a purchase at most 1.5


@dataclass(frozen=True, eq=False)
class Orders(NextOrders):
    """The next orders of a portfolio.

    Attributes:
        scores: The forecasts by code, in descending order.
        cash_after: The cash after costs, if every order is filled at the last close.
        clipped_count: The orders that the cash, the volume or a halt has made smaller.
        liquidation_move: The adverse return of all positions that would liquidate the account.
        stops: The rows of stops.csv.
        untouched: The held codes that the universe lacks. They are neither valued nor traded.
        schedule: The open that the orders are for, and the limits that applied to them.
    """

    scores: pd.Series
    equity: float
    cash_after: float
    clipped_count: int
    liquidation_move: float | None
    stops: pd.DataFrame
    requested: Mapping[str, float]
    schedule: OrderSchedule
    untouched: tuple[str, ...] = ()

    @property
    def summary(self) -> JsonObject:
        return {
            "date": self.date,
            "equity": self.equity,
            "cash_after": self.cash_after,
            "stale": self.stale,
            "late": self.late,
            "cut": self.clipped_count,
            "liquidation_move": self.liquidation_move,
            "orders": len(self.orders),
            "untouched": list(self.untouched),
            **self.schedule.summary,
        }

    @property
    def requested_quantities(self) -> Mapping[str, float]:
        return self.requested

    @property
    def stop_table(self) -> pd.DataFrame:
        return self.stops

    def log_orders(self) -> None:
        log.info(f"\nAfter the bar of {self.date}, with an equity of {self.equity:,.2f}:")
        self.schedule.log_notes()
        log.info(format_order_table(self.orders) if len(self.orders) else "No orders.")
        log_order_timing(self.orders)
        log.info(f"At these prices, and after costs, your cash would be {self.cash_after:,.2f}.")
        if self.clipped_count:
            log.info(
                f"The cash, the volume or a halt has cut {self.clipped_count:,} of the orders."
            )
        if self.liquidation_move is not None:
            log.info(
                f"It is liquidated if all positions move {self.liquidation_move:.1%} against it."
            )
        if len(self.stops):
            log.info("Each position's stop prices are in stops.csv.")
        warn_if_expired(self.stale, self.late)


def format_order_table(orders: pd.DataFrame) -> str:
    """Return the rows of orders.csv as a table for the console."""
    columns = {
        "Code": orders["code"],
        "Order": np.where(orders["quantity"] > 0, "buy", "sell"),
        "Quantity": orders["quantity"].abs().map(format_decimal),
        "Last close": orders["price"].map(format_decimal),
        "Amount": orders["amount"].abs().map("{:,.2f}".format),
        "Timing": orders["timing"].str.replace("_", " "),
    }
    if "name" in orders:
        columns["Name"] = orders["name"]
    return format_table(list(columns), pd.DataFrame(columns).to_numpy().tolist())


def read_positions(settings: Settings) -> dict[str, Position]:
    """Return the positions in the `--holdings` file of `settings`, if it has one."""
    path = settings.holding.holdings
    return read_holdings(Path(path), settings.source) if path else {}


def select_known_positions(
    universe: Universe, positions: Mapping[str, Position]
) -> dict[str, Position]:
    """Return the `positions` in codes of `universe`, and name the others in a warning."""
    unknown_codes = [
        code for code in positions if normalize_code(code) not in universe.code_indices
    ]
    if unknown_codes:
        log.warning(
            "Left untouched, and not counted in the equity, because the universe has no bars for "
            f"them: {', '.join(unknown_codes)}."
        )
    return {code: position for code, position in positions.items() if code not in unknown_codes}


def find_position_columns(universe: Universe, positions: Mapping[str, Position]) -> list[int]:
    """Return the column in `universe` of each of `positions`, which must all have one."""
    return [universe.code_indices[normalize_code(code)] for code in positions]


def predict_orders(
    model: Model, universe: Universe, settings: Settings, positions: Mapping[str, Position]
) -> Orders:
    """Return the orders of `model` after the last date of `universe`, given `positions`."""
    known_positions = select_known_positions(universe, positions)
    columns = find_position_columns(universe, known_positions)
    panel = MarketPanel.from_universe(universe, universe.rows[-1:], settings, columns)
    cash = settings.holding.cash
    simulator = PortfolioSimulator(panel)
    simulator.reset(AccountState(panel.initial_cash if cash is None else cash, known_positions))
    equity = simulator.accounts["equity"][0]
    if equity <= 0:
        raise UserError("That account has no equity left. Check --cash and --holdings.")
    replace(panel, initial_cash=equity).validate_initial_cash("--cash")
    untouched_codes = tuple(code for code in positions if code not in known_positions)
    limits = find_stateless_limits(panel) if simulator.lots.any() else OrderLimits()
    orders = preview_model_orders(model, simulator, settings, limits)
    return replace(orders, untouched=untouched_codes)


def find_stateless_limits(panel: MarketPanel) -> OrderLimits:
    """Return the limits after the last date of `panel`, for an account without a known history."""
    leverage = 1 if panel.universe.is_derivative else panel.leverage
    unit = MAX_SWAP_POSITIONS * leverage / panel.position_counts[-1]
    dates = panel.universe.calendar[: panel.rows.stop]
    return compute_stateless_limits(dates, panel.execution, unit)


def preview_model_orders(
    model: Model, simulator: PortfolioSimulator, settings: Settings, limits: OrderLimits
) -> Orders:
    """Return the orders of `model` for the one account of `simulator`, on its last date."""
    panel = simulator.panel
    signals, _ = compute_model_signals(model, panel, panel.rows[-1:], settings)
    action_values = np.broadcast_to(
        signals.action_values, (len(panel.rows), *signals.action_values.shape[1:])
    )
    strategy = build_actor_strategy(
        panel, action_values, model.uses_fallback(settings), model.metadata.has_extended_features
    )
    unlimited_orders = generate_next_orders(simulator, strategy)
    if limits.is_rebalance:
        orders = limit_turnover(simulator, unlimited_orders, np.array([limits.allowance]))
    else:
        orders = build_forced_orders(simulator, unlimited_orders.targets)
    is_over_budget = limits.is_rebalance and orders is not unlimited_orders
    positions, account = simulator.preview_orders(orders)
    requests = orders.positions[orders.positions["order"] != 0]
    quantities = requests["order"] * panel.rules["lot"][requests["code"]]
    scores = pd.Series(signals.scores[0], pd.Index(panel.codes, name="code"), name="score")
    status = compute_order_status(panel.universe, settings)
    return Orders(
        date=format_timestamp(panel.dates[-1]),
        stale=status.is_stale,
        late=status.is_late,
        orders=tabulate_fills(simulator, positions),
        scores=scores.dropna().sort_values(ascending=False, kind="stable"),
        equity=float(simulator.accounts["equity"][0]) + simulator.odd_lot_value,
        cash_after=float(account["cash"]),
        clipped_count=int((abs(positions["filled"]) < abs(orders.positions["order"])).sum()),
        liquidation_move=compute_liquidation_move(account, positions, panel),
        stops=build_stop_table(positions, panel),
        requested=dict(
            zip(panel.codes[requests["code"]].tolist(), quantities.tolist(), strict=True)
        ),
        schedule=OrderSchedule.from_prices(
            panel.universe, settings, limits.is_rebalance, is_over_budget
        ),
    )


def tabulate_fills(simulator: PortfolioSimulator, positions: np.ndarray) -> pd.DataFrame:
    """Return the rows of orders.csv, from the previewed fills in `positions` for `simulator`."""
    panel = simulator.panel
    fills = positions[positions["filled"] != 0]
    is_opening = fills["filled"] * simulator.lots[0, fills["code"]] >= 0
    fills = fills[np.argsort(is_opening, kind="stable")]
    rules = panel.rules[fills["code"]]
    table = build_order_table(
        panel.dates[-1],
        panel.codes[fills["code"]],
        fills["filled"] * rules["lot"],
        fills["mark"],
        rules["lot_multiplier"] / rules["lot"],
    )
    closes = panel.market_data.close[panel.bar_indices[-1]]
    lot_margins = abs(closes) * panel.rules["lot_multiplier"] / panel.rules["leverage"]
    table["timing"] = classify_order_timing(
        np.sort(is_opening),
        abs(fills["filled"]) * lot_margins[fills["code"]],
        simulator.accounts["equity"][0] - abs(simulator.lots[0]) @ lot_margins,
        panel.universe.market,
    )
    return get_company_names(panel.universe).append_column(table)


def compute_liquidation_move(
    account: StructRow, positions: np.ndarray, panel: MarketPanel
) -> float | None:
    """Return the adverse return of all `positions` that liquidates `account`, if one exists."""
    rules = panel.rules[positions["code"]]
    values = positions["lots"] * rules["lot_multiplier"] * abs(positions["mark"])
    excess_margin = account["equity"] - abs(values) @ rules["maintenance"]
    max_loss = abs(values) @ (1 - np.sign(values) * rules["maintenance"])
    is_reachable = max_loss > 0 and excess_margin < max_loss * (1 - 1e-6)
    return float(excess_margin / max_loss) if is_reachable else None


def build_stop_table(positions: np.ndarray, panel: MarketPanel) -> pd.DataFrame:
    rows = [
        (
            panel.codes[position["code"]],
            position["lots"] * rules["lot"],
            *compute_stop_prices(position["lots"], position["entry"], rules),
        )
        for position, rules in zip(positions, panel.rules[positions["code"]], strict=True)
        if position["lots"] and rules["has_stops"]
    ]
    table = pd.DataFrame(rows, columns=STOP_COLUMNS.split())
    return table.replace([np.inf, -np.inf], np.nan).round(8)
