"""A portfolio's orders between rebalances, and within a turnover budget."""

import numpy as np

from a3c_trader.backtesting.allocation import build_orders
from a3c_trader.backtesting.order_sizing import size_equal_weight_orders
from a3c_trader.backtesting.portfolio_simulator import PortfolioOrders, PortfolioSimulator, Targets


def build_forced_orders(simulator: PortfolioSimulator, targets: Targets) -> PortfolioOrders:
    """Return only the forced sales of `simulator`, labelled with the unchanged `targets`."""
    no_indices = np.zeros(0, int)
    positions, _ = simulator.build_positions(no_indices, no_indices)
    positions["order"] = -positions["lots"] * get_forced_mask(simulator, positions)
    return PortfolioOrders(positions, targets)


def get_forced_mask(simulator: PortfolioSimulator, positions: np.ndarray) -> np.ndarray:
    """Return which `positions` are in a closed account, or in a code that may not be kept."""
    is_retainable = simulator.panel.get_retainable_mask(simulator.date_index)
    return simulator.accounts["closed"][positions["account"]] | ~is_retainable[positions["code"]]


def compute_order_turnovers(simulator: PortfolioSimulator, positions: np.ndarray) -> np.ndarray:
    """Return the value of each order in `positions` at the last close, over its equity."""
    lot_values = simulator.panel.compute_lot_values(simulator.date_index)[positions["code"]]
    equities = abs(simulator.accounts["equity"][positions["account"]])
    values = abs(positions["order"]) * np.where(np.isfinite(lot_values), lot_values, 0)
    return values / np.where(equities > 0, equities, np.inf)


def limit_turnover(
    simulator: PortfolioSimulator, orders: PortfolioOrders, allowances: np.ndarray
) -> PortfolioOrders:
    """Return `orders` within each account's `allowances`, or the same object if they fit.

    Forced sales are charged first, and are never reduced. Ranked targets keep their best swaps.
    Any other orders are scaled down, and marked as pending in `simulator` so that they repeat.
    """
    positions = orders.positions.copy()
    accounts = positions["account"]
    turnovers = compute_order_turnovers(simulator, positions)
    is_forced = get_forced_mask(simulator, positions)
    forced_totals = np.bincount(accounts, turnovers * is_forced, len(allowances))
    optional_totals = np.bincount(accounts, turnovers * ~is_forced, len(allowances))
    remainders = np.maximum(allowances - forced_totals, 0)
    if (optional_totals <= remainders).all():
        return orders
    if orders.targets.priorities is not None:
        return select_swaps(simulator, orders, remainders[0])
    scales = np.minimum(remainders / np.maximum(optional_totals, 1e-300), 1)
    scaled_lots = np.trunc(positions["order"] * np.where(is_forced, 1, scales[accounts]))
    simulator.is_pending[accounts, positions["code"]] |= scaled_lots != positions["order"]
    positions["order"] = scaled_lots
    return PortfolioOrders(positions, orders.targets)


def select_swaps(
    simulator: PortfolioSimulator, orders: PortfolioOrders, allowance: float
) -> PortfolioOrders:
    """Return the orders of as many of the swaps in `orders` as fit in `allowance`.

    Free slots are filled first. Then the best entry replaces the worst exit, and so on.
    """
    targets = orders.targets
    assert targets.priorities is not None
    positions = orders.positions
    is_forced = get_forced_mask(simulator, positions)
    is_held = simulator.lots[0] != 0
    entries = targets.codes[~is_held[targets.codes]]
    exits = np.setdiff1d(positions["code"][~is_forced & (positions["lots"] != 0)], targets.codes)
    exits = exits[np.argsort(targets.priorities[exits], kind="stable")]
    code_turnovers = np.zeros(len(is_held))
    code_turnovers[positions["code"]] = compute_order_turnovers(simulator, positions)
    # Aligned at their ends, so that the entries or exits without a partner come first.
    step_count = max(len(entries), len(exits))
    step_turnovers = np.zeros(step_count)
    step_turnovers[step_count - len(entries) :] += code_turnovers[entries]
    step_turnovers[step_count - len(exits) :] += code_turnovers[exits]
    min_rejected_count = int((step_turnovers.cumsum() > allowance).sum())
    for rejected_count in range(min_rejected_count, step_count + 1):
        is_admitted = ~np.isin(targets.codes, entries[::-1][:rejected_count])
        codes = np.concatenate([targets.codes[is_admitted], exits[::-1][:rejected_count]])
        is_tied = np.pad(targets.is_tied[is_admitted], (0, len(codes) - int(is_admitted.sum())))
        orders = build_orders(
            simulator, Targets.from_codes(codes, is_tied=is_tied), size_equal_weight_orders
        )
        turnovers = compute_order_turnovers(simulator, orders.positions)
        if turnovers[~get_forced_mask(simulator, orders.positions)].sum() <= allowance:
            return orders
    return build_forced_orders(simulator, orders.targets)
