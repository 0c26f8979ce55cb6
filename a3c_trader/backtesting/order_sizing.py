"""Order sizing: the lots that move a portfolio's positions toward their targets."""

from collections.abc import Callable

import numpy as np

from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_simulator import (
    KEEP_DRIFT,
    REBALANCE,
    REBALANCE_OUTSIDE_BAND,
    PortfolioSimulator,
    estimate_cost_rates,
)
from a3c_trader.backtesting.side_balance import SideBalancer
from a3c_trader.backtesting.strategies import compute_rebalance_order
from a3c_trader.evaluation.metrics import divide_or_zero

# Multiples of the equal-weight position value.
MIN_POSITION_RATIO = 0.5  # a smaller position is increased
MAX_PURCHASE_RATIO = 1.5  # the largest position after a purchase
MAX_POSITION_RATIO = 2.0  # a larger position is reduced
MIN_ORDER_RATIO = 0.1  # the smallest addition to an open position
# A market-neutral account of stocks. Their sum is under 1, so drift never exhausts the margin.
NEUTRAL_GROSS_FRACTION = 0.95  # the target gross exposure, as a fraction of --leverage
MAX_IMBALANCE = 0.04  # of the gross exposure: a larger correction of the sides' sizes is traded

# (simulator, positions, sizes, drift policies) -> each position's order in lots
type OrderSizer = Callable[[PortfolioSimulator, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def get_default_sizer(panel: MarketPanel) -> OrderSizer:
    if panel.universe.is_derivative:
        return size_equal_risk_orders
    return size_neutral_orders if panel.is_market_neutral else size_equal_weight_orders


def compute_equal_weight_values(simulator: PortfolioSimulator) -> np.ndarray:
    """Return the value of one equal-weight position, for each account of `simulator`."""
    panel = simulator.panel
    buying_power = np.maximum(simulator.accounts["equity"], 0) * panel.leverage
    return buying_power / (panel.side_count * panel.position_counts[simulator.date_index])


def size_equal_weight_orders(
    simulator: PortfolioSimulator, positions: np.ndarray, sizes: np.ndarray, _policies: np.ndarray
) -> np.ndarray:
    """Return orders in lots that divide the available funds equally among underweight `positions`.

    A position between `MIN_POSITION_RATIO` and `MAX_POSITION_RATIO` is not rebalanced.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    account_count = len(simulator.accounts)
    accounts = positions["account"].astype(int)
    codes = positions["code"].astype(int)
    lots = positions["lots"]
    equal_weight_values = compute_equal_weight_values(simulator)
    lot_values = panel.compute_lot_values(date_index)[codes]
    order_values = np.full(len(panel.columns), equal_weight_values.mean())
    buy_costs, sell_costs = estimate_cost_rates(panel, date_index, order_values)[:, codes]
    target_values = equal_weight_values[accounts]
    values = lots * np.where(np.isfinite(lot_values), lot_values, 0)
    is_overweight = (values > MAX_POSITION_RATIO * target_values) & panel.is_tradable[
        date_index, codes
    ]
    retained_lots = np.where(is_overweight, np.ceil(target_values / lot_values), lots) * (sizes > 0)
    retained_values = values * retained_lots / np.maximum(lots, 1)
    is_eligible = panel.get_tradable_constituents(date_index)[codes]
    is_underweight = (sizes > 0) & is_eligible & (values < MIN_POSITION_RATIO * target_values)
    committed_values = (
        retained_values * ~is_underweight + (values - retained_values) * sell_costs * panel.leverage
    )
    buying_power = equal_weight_values * panel.position_counts[date_index]
    available_funds = buying_power - np.bincount(accounts, committed_values, account_count)
    underweight_counts = np.bincount(accounts, is_underweight, account_count)
    budgets = np.minimum(
        available_funds / np.maximum(underweight_counts, 1),
        MAX_PURCHASE_RATIO * equal_weight_values,
    )
    purchase_values = budgets[accounts] - values
    purchase_lots = np.floor(purchase_values / (lot_values * (1 + buy_costs * panel.leverage)))
    is_purchase = (
        is_underweight
        & (purchase_lots > 0)
        & ((lots == 0) | (purchase_values > MIN_ORDER_RATIO * target_values))
    )
    return np.where(is_purchase, purchase_lots, retained_lots - lots)


def size_neutral_orders(
    simulator: PortfolioSimulator, positions: np.ndarray, sides: np.ndarray, _policies: np.ndarray
) -> np.ndarray:
    """Return orders in lots for equal weights within each of `sides`, which hedge each other.

    A position between `MIN_POSITION_RATIO` and `MAX_POSITION_RATIO` drifts, until the sides
    together are `MAX_IMBALANCE` from their sizes. Then each side is scaled as a whole.
    """
    panel = simulator.panel
    balancer = SideBalancer.from_positions(simulator, positions)
    position_count = panel.side_count * panel.position_counts[simulator.date_index]
    equal_weights = sides * NEUTRAL_GROSS_FRACTION * panel.leverage / position_count
    gross = balancer.sum_by_account(abs(equal_weights))
    gross = np.minimum(gross, NEUTRAL_GROSS_FRACTION * panel.leverage)
    target_weights = balancer.balance_sides(equal_weights, gross)
    ratios = divide_or_zero(balancer.current_weights, target_weights)
    is_drifting = (ratios >= MIN_POSITION_RATIO) & (ratios <= MAX_POSITION_RATIO)
    weights = np.where(is_drifting, balancer.current_weights, target_weights)
    balanced_weights = balancer.balance_sides(weights, gross)
    imbalance = balancer.sum_by_account(abs(balanced_weights - weights))
    is_imbalanced = imbalance > MAX_IMBALANCE * balancer.sum_by_account(abs(weights))
    weights = np.where(is_imbalanced, balanced_weights, weights)
    return np.rint(weights * balancer.equity_lots) - positions["lots"]


def compute_rebalance_orders(
    simulator: PortfolioSimulator, positions: np.ndarray, weights: np.ndarray, has_band: np.ndarray
) -> np.ndarray:
    """Return orders in lots that rebalance `positions` to `weights`, as fractions of equity.

    A market-neutral account first scales their sides to equal beta-adjusted sizes.
    """
    panel = simulator.panel
    if panel.is_market_neutral:
        weights = SideBalancer.from_positions(simulator, positions).balance_sides(weights)
    codes = positions["code"]
    equities = np.maximum(simulator.accounts["equity"], 0)[positions["account"]]
    equity_lots = equities / panel.compute_lot_values(simulator.date_index)[codes]
    bands = panel.rules["band"][codes] * has_band
    return compute_rebalance_order(weights * equity_lots, positions["lots"], bands)


def size_target_weight_orders(
    simulator: PortfolioSimulator,
    positions: np.ndarray,
    weights: np.ndarray,
    drift_policies: np.ndarray,
) -> np.ndarray:
    """Return orders in lots that rebalance `positions` to `weights`, as `drift_policies` allow.

    An order that the market kept from filling is repeated, whatever the policy.
    """
    is_pending = simulator.is_pending[positions["account"], positions["code"]]
    policies = np.where(is_pending, REBALANCE, drift_policies)
    has_band = policies == REBALANCE_OUTSIDE_BAND
    order_lots = compute_rebalance_orders(simulator, positions, weights, has_band)
    return np.where(policies == KEEP_DRIFT, 0.0, order_lots)


def size_equal_risk_orders(
    simulator: PortfolioSimulator, positions: np.ndarray, sides: np.ndarray, _policies: np.ndarray
) -> np.ndarray:
    """Return orders in lots that rebalance tradable `positions` to equal volatility, at `sides`."""
    panel = simulator.panel
    codes = positions["code"]
    weights = sides * panel.get_benchmark_weights(simulator.date_index)[codes]
    order_lots = compute_rebalance_orders(simulator, positions, weights, sides != 0)
    return order_lots * panel.is_tradable[simulator.date_index, codes]
