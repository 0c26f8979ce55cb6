"""The trading simulator of a single code, vectorized over accounts.

An order is generated at a bar's close and filled at the next bar's open, by the rules in
`backtesting.fill_rules`. Numba's cache tracks only the caller's source file, so a compiled caller
in another module must include `SIMULATOR_VERSION` in its signature.
"""

import copy
import math
import zlib
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from a3c_trader.account import AccountState, Position
from a3c_trader.backtesting.fill_rules import (
    MIN_EQUITY_FRACTION,
    StructRow,
    apply_gap_stop,
    build_trading_rules,
    clip_order,
    compile_kernel,
    compute_carry,
    compute_entry_price,
    compute_fill,
    compute_intrabar_stop,
    compute_liquidation_price,
    compute_sign,
    get_adverse_price,
    is_exit_allowed,
    make_flat_bars,
)
from a3c_trader.data.market_data import ROUNDING_TOLERANCE, MarketData, make_struct_dtype
from a3c_trader.settings.account import AccountSettings

BUY, HOLD, SELL = range(3)
ACTION_COUNT = 3
ACCOUNT_FEATURE_COUNT = 4
ACTION_NAMES = {"increment": ("buy", "hold", "sell"), "target": ("long", "flat", "short")}
SIMULATOR_VERSION = f"simulator_{zlib.crc32(Path(__file__).read_bytes())}"

# One ledger row: an account at a bar's close, with that bar's fill.
ACCOUNT_DTYPE = make_struct_dtype(
    "lots entry equity open close position cash quantity price cost carry "
    "exit_quantity exit_price "  # an intrabar liquidation, or a stop after another fill
    "exposure "  # position value / equity, immediately after the fill
    "start gain",  # the initial equity, and this bar's return on equity
    {"row": np.int32, "closed": bool, "liquidated": bool},
)


@compile_kernel
def _compute_account_carry(account: StructRow, rules: StructRow, bar: StructRow) -> float:
    return compute_carry(
        account.lots * rules.lot_multiplier * abs(account.close), account.equity, bar
    )


@compile_kernel
def _compute_equity_at_open(account: StructRow, rules: StructRow, bar: StructRow) -> float:
    gap_profit = account.lots * rules.lot_multiplier * (bar.open - account.close)
    return account.equity + gap_profit - _compute_account_carry(account, rules, bar)


@compile_kernel
def compute_order(account: StructRow, rules: StructRow, action: int, size: float) -> float:
    """Return the signed lots that `action` orders at `size`, before clipping."""
    position_lots = account.lots
    if not account.close:
        return 0.0
    max_lots = (
        max(account.equity, 0.0) * rules.leverage / (abs(account.close) * rules.lot_multiplier)
    )
    fraction = rules.min_order + size * (rules.max_order - rules.min_order)
    requested_lots = (HOLD - action) * max(np.floor(fraction * max_lots + ROUNDING_TOLERANCE), 1.0)
    if rules.increments:
        if requested_lots * position_lots < 0 and abs(requested_lots) > abs(position_lots):
            return -position_lots
        return requested_lots
    order_lots = requested_lots - position_lots
    if requested_lots * position_lots > 0 and abs(order_lots) < rules.band * max_lots:
        return 0.0
    return order_lots


@compile_kernel
def _is_liquidation_required(
    lots: float, equity: float, price: float, rules: StructRow, bar: StructRow
) -> bool:
    if not (lots and rules.forced_exits and is_exit_allowed(lots, bar)):
        return False
    return equity <= abs(lots * price) * rules.maintenance * rules.lot_multiplier


@compile_kernel
def trade_bar(
    account: StructRow, rules: StructRow, bar: StructRow, order_lots: float, is_speculative: bool
) -> bool:
    """Fill `order_lots` at the open of `bar`, and advance `account` to its close.

    Returns whether the position must be liquidated inside the bar. With `is_speculative` that rare
    and slow fill is skipped, and the caller must repeat the bar without it if True is returned.
    """
    previous_lots = account.lots
    lot_multiplier = rules.lot_multiplier
    carry = _compute_account_carry(account, rules, bar)
    equity = _compute_equity_at_open(account, rules, bar)
    is_liquidated = _is_liquidation_required(previous_lots, equity, bar.open, rules, bar)
    if is_liquidated:
        filled_lots = -previous_lots
    else:
        if account.closed:
            order_lots = -previous_lots
        else:
            order_lots = apply_gap_stop(previous_lots, account.entry, order_lots, rules, bar)
        filled_lots = clip_order(previous_lots, order_lots, equity, bar.open, rules, bar)
    lots = previous_lots + filled_lots
    fill_price = bar.open
    cost = 0.0
    if filled_lots:
        fill_price, cost = compute_fill(filled_lots, bar.open, rules, bar)
        equity += filled_lots * lot_multiplier * (bar.open - fill_price) - cost
        account.entry = compute_entry_price(account.entry, previous_lots, lots, fill_price)
    account.exposure = lots * lot_multiplier * abs(bar.open) / max(abs(equity), ROUNDING_TOLERANCE)

    exit_lots, trigger_price = compute_intrabar_stop(lots, account.entry, filled_lots, rules, bar)
    adverse_price = get_adverse_price(lots, exit_lots, trigger_price, bar)
    exit_price = 0.0
    min_equity = equity + lots * lot_multiplier * (adverse_price - bar.open)
    is_under_margin = _is_liquidation_required(lots, min_equity, adverse_price, rules, bar)
    if is_under_margin and not is_speculative:
        exit_lots = -lots
        trigger_price = compute_liquidation_price(lots, equity, bar.open, rules)
        is_liquidated = True
    if exit_lots:
        exit_price, exit_cost = compute_fill(exit_lots, trigger_price, rules, bar)
        equity += exit_lots * lot_multiplier * (bar.open - exit_price) - exit_cost
        account.entry = compute_entry_price(account.entry, lots, lots + exit_lots, exit_price)
        lots += exit_lots
        cost += exit_cost
        # A stop that is the bar's only fill is recorded in `quantity` and `price`.
        if not (filled_lots or is_liquidated):
            filled_lots = exit_lots
            fill_price = exit_price
            exit_lots = 0.0
            exit_price = 0.0
    account.exit_quantity = exit_lots * rules.lot
    account.exit_price = exit_price

    funding = lots * lot_multiplier * abs(bar.close) * bar.funding
    equity += lots * lot_multiplier * (bar.close - bar.open) - funding
    account.gain = (equity - account.equity) / max(abs(account.equity), ROUNDING_TOLERANCE)
    account.lots = lots
    account.equity = equity
    account.row += 1
    account.quantity = filled_lots * rules.lot
    account.price = fill_price
    account.liquidated = is_liquidated
    account.cost = cost
    account.carry = carry + funding
    if rules.forced_exits and account.equity <= MIN_EQUITY_FRACTION * account.start:
        account.closed = True
    account.open = bar.open
    account.close = bar.close
    account.position = lots * rules.lot
    # Cash is the equity less a stock's market value, or less a derivative's unrealized profit.
    basis = account.entry * rules.is_derivative
    account.cash = equity - lots * lot_multiplier * (bar.close - basis)
    return is_under_margin


@compile_kernel
def _simulate_steps(
    accounts: np.ndarray,
    rules: np.ndarray,
    bars: np.ndarray,
    actions: np.ndarray,
    sizes: np.ndarray,
    lots: np.ndarray,
    fill_count: int,
) -> np.ndarray:
    ledger = np.empty(actions.shape, accounts.dtype)
    for step_index in range(len(actions)):
        for account_index, account in enumerate(accounts):
            ledger[step_index, account_index] = account
            if step_index < fill_count:
                bar = bars[account.row + 1]
                order_lots = lots[step_index, account_index]
                if math.isnan(order_lots):
                    action = actions[step_index, account_index]
                    size = sizes[step_index, account_index]
                    order_lots = compute_order(account, rules[bar.code], action, size)
                trade_bar(account, rules[bar.code], bar, order_lots, False)
    return ledger


@compile_kernel
def _compute_next_open_equities(
    accounts: np.ndarray, rules: np.ndarray, bars: np.ndarray
) -> np.ndarray:
    equities = np.empty(len(accounts))
    for account_index, account in enumerate(accounts):
        bar = bars[account.row + 1]
        equities[account_index] = _compute_equity_at_open(account, rules[bar.code], bar)
    return equities


@compile_kernel
def _compute_account_features(
    accounts: np.ndarray, rules: np.ndarray, bars: np.ndarray, is_lifetime_return: bool
) -> np.ndarray:
    features = np.empty((len(accounts), ACCOUNT_FEATURE_COUNT), np.float32)
    for account_index, account in enumerate(accounts):
        instrument_rules = rules[bars[account.row].code]
        side = compute_sign(account.lots)
        position_units = account.lots * instrument_rules.lot_multiplier
        price_change = account.close - account.entry
        base_equity = (
            account.start if is_lifetime_return else account.equity - position_units * price_change
        )
        buying_power = max(account.equity, ROUNDING_TOLERANCE) * instrument_rules.leverage
        values = (
            position_units * abs(account.close) / buying_power,
            account.equity / max(base_equity, ROUNDING_TOLERANCE) - 1,
            side,
            side * price_change / max(abs(account.entry), ROUNDING_TOLERANCE),
        )
        for feature_index, value in enumerate(values):
            # Clipping keeps the inputs of a long backtest within the range seen in training.
            features[account_index, feature_index] = min(max(value, -1.0), 1.0)
    return features


class ActionBatch(NamedTuple):
    """Actions for the next bars, as arrays of shape (bars, accounts).

    Attributes:
        action: BUY, HOLD or SELL.
        confidence: The probability of that action.
        size: The order's size, from `min_order` at 0 to `max_order` at 1.
        lots: Signed orders in lots, which replace `action` and `size` if given.
        probabilities: The probability of each action, with shape (bars, accounts, actions).
    """

    action: np.ndarray
    confidence: np.ndarray
    size: np.ndarray
    lots: np.ndarray | None = None
    probabilities: np.ndarray | None = None


class OrderPreview(NamedTuple):
    """An order in lots before it is clipped, and the account after its fill at the last close."""

    requested_lots: float
    account: StructRow


class Simulator:
    """Independent accounts on `market_data`, each starting at its element of `rows`.

    If `has_forced_exits` is False, no loss limit, margin call or stop closes a position.
    """

    def __init__(
        self,
        market_data: MarketData,
        settings: AccountSettings,
        rows: np.ndarray,
        has_forced_exits: bool = True,
    ) -> None:
        self.market_data = market_data
        self.instrument = market_data.instrument
        self.band = settings.band
        self.rules = build_trading_rules(market_data, settings, has_forced_exits)
        self.accounts = np.zeros(len(rows), ACCOUNT_DTYPE)
        self.restart_accounts(np.ones(len(rows), bool), rows)

    def restart_accounts(self, mask: np.ndarray, rows: np.ndarray) -> None:
        """Reset the accounts selected by `mask` to the initial cash and no position, at `rows`."""
        new_accounts = np.zeros(len(mask), ACCOUNT_DTYPE)
        bars = self.market_data.bars[rows]
        initial_cash = self.market_data.initial_cash_by_code[bars["code"]]
        new_accounts["row"] = rows
        new_accounts["close"] = bars["close"]
        new_accounts["open"] = new_accounts["price"] = bars["open"]
        new_accounts["start"] = new_accounts["equity"] = new_accounts["cash"] = initial_cash
        self.accounts[mask] = new_accounts[mask]

    def reset(self, state: AccountState) -> None:
        """Set every account to `state`, which holds at most one position."""
        accounts = self.accounts
        quantity, known_entry_price = next(iter(state.positions.values()), Position(0.0, None))
        entry_price = accounts["close"] if known_entry_price is None else known_entry_price
        lots = round(quantity / self.instrument.lot, 6)
        position_units = lots * self.instrument.lot_multiplier
        basis = entry_price * self.instrument.is_derivative
        equity_at_entry = state.cash + position_units * (entry_price - basis)
        accounts["lots"] = lots
        accounts["position"] = quantity
        accounts["entry"] = entry_price
        accounts["cash"] = state.cash
        accounts["equity"] = state.cash + position_units * (accounts["close"] - basis)
        accounts["start"] = state.initial_equity or equity_at_entry
        is_at_loss_limit = accounts["equity"] <= MIN_EQUITY_FRACTION * accounts["start"]
        accounts["closed"] = bool(state.initial_equity) & is_at_loss_limit

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.accounts = self.accounts.copy()
        return clone

    def __getitem__(self, field: str) -> np.ndarray:
        """Return a copy of `field` of `ACCOUNT_DTYPE`, for every account."""
        return self.accounts[field].copy()

    def __len__(self) -> int:
        return len(self.accounts)

    def compute_account_features(
        self, accounts: np.ndarray | None = None, is_lifetime_return: bool = False
    ) -> np.ndarray:
        """Return the observation of `accounts`, with shape (accounts, 4), clipped to [-1, 1].

        The columns are position value / buying power, return on equity, side, and return on the
        entry price. The return on equity is that of the open position, or of the whole account
        with `is_lifetime_return`. `accounts` are ledger rows, and default to the current state.
        """
        accounts = self.accounts if accounts is None else accounts
        return _compute_account_features(
            accounts, self.rules, self.market_data.bars, is_lifetime_return
        )

    def compute_next_open_equity(self) -> np.ndarray:
        """Return each account's equity immediately before its next fill.

        Its differences attribute profit to each action from fill to fill. It reads the next bar,
        so it is valid in a reward, but would add look-ahead bias to an observation.
        """
        return _compute_next_open_equities(self.accounts, self.rules, self.market_data.bars)

    def predict_accounts(self, orders: ActionBatch, max_fills: int) -> np.ndarray:
        """Return the `accounts` that a strategy would observe at each decision of `orders`."""
        return self.copy().execute_orders(orders, max_fills)

    def preview_orders(self, orders: ActionBatch, max_lots: float = math.inf) -> OrderPreview:
        """Fill the first account's first action in `orders` on a copy, at the last close.

        The order is limited to `max_lots`, but a stop or a liquidation is not.
        """
        accounts = self.accounts[:1].copy()
        lots = compute_order(accounts[0], self.rules[0], orders.action[0, 0], orders.size[0, 0])
        lots = min(max(lots, -max_lots), max_lots) + 0.0  # adding 0.0 normalizes -0.0
        bars = make_flat_bars(self.market_data.bars[accounts["row"]]).repeat(2)
        accounts["row"] = 0
        zeros = np.zeros((1, 1))
        _simulate_steps(accounts, self.rules, bars, zeros.astype(np.int64), zeros, zeros + lots, 1)
        return OrderPreview(lots, accounts[0])

    def execute_orders(self, orders: ActionBatch, max_fills: int) -> np.ndarray:
        """Fill at most `max_fills` bars of `orders`. Returns the accounts at each decision."""
        return self.step_many(orders.action, orders.size, orders.lots, max_fills)

    def step_many(
        self,
        actions: np.ndarray,
        sizes: np.ndarray,
        lots: np.ndarray | None = None,
        max_fills: int | None = None,
    ) -> np.ndarray:
        """Fill the first `max_fills` bars of `actions` (bars, accounts), or by default all.

        `sizes` range from `min_order` at 0 to `max_order` at 1. Signed `lots`, if given, replace
        `actions` and `sizes`. Returns the accounts at each decision.
        """
        lots = np.full(actions.shape, np.nan) if lots is None else lots
        return _simulate_steps(
            self.accounts,
            self.rules,
            self.market_data.bars,
            np.ascontiguousarray(actions, np.int64),
            np.ascontiguousarray(sizes, float),
            np.ascontiguousarray(lots, float),
            len(actions) if max_fills is None else max_fills,
        )

    def step(self, actions: np.ndarray, sizes: np.ndarray) -> None:
        """Fill one of `actions` per account at the next open, and advance to that bar's close."""
        self.step_many(actions[None], sizes[None])
