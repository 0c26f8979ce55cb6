"""Portfolio construction: the selection of target positions from a signal."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import bottleneck
import numpy as np

from a3c_trader.agents.panel import SIDES
from a3c_trader.backtesting.order_sizing import (
    OrderSizer,
    compute_equal_weight_values,
    get_default_sizer,
    size_equal_risk_orders,
)
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.panel_bars import COVARIANCE_WINDOW_BARS
from a3c_trader.backtesting.portfolio_simulator import (
    REBALANCE,
    REBALANCE_OUTSIDE_BAND,
    PortfolioOrders,
    PortfolioSimulator,
    Targets,
    estimate_cost_rates,
)
from a3c_trader.backtesting.risk_allocation import select_sizes
from a3c_trader.backtesting.selection_kernel import interpolate_action_values, search_selection
from a3c_trader.data.rolling import shift_values
from a3c_trader.environment import BUY, HOLD

# The penalty on the median variance at `risk_aversion` 1, in standard deviations of action value.
RISK_PENALTY_SCALE = 0.5
MAX_DROPOUT_FRACTION = 0.1  # of the positions, replaced per date by the top-k baseline


class Side(NamedTuple):
    """One side of a portfolio of stocks, which holds `position_count` of the codes `is_allowed`."""

    sign: int
    position_count: int
    is_allowed: np.ndarray | bool = True


# (simulator, the current date's row of a signal, side) -> that side's targets
type SideSelector = Callable[[PortfolioSimulator, np.ndarray, Side], Targets]
# (simulator, the current date's row of a signal) -> targets
type TargetSelector = Callable[[PortfolioSimulator, np.ndarray], Targets]


@dataclass(frozen=True)
class SignalStrategy:
    """Selects targets from each date's row of `signal`, and sizes the orders that reach them."""

    signal: np.ndarray  # (dates, codes, ...), with NaN for missing values
    selector: TargetSelector
    sizer: OrderSizer

    def generate_orders(self, simulator: PortfolioSimulator, max_bars: int) -> PortfolioOrders:
        targets = self.selector(simulator, self.signal[simulator.date_index])
        return build_orders(simulator, targets, self.sizer)


def build_orders(
    simulator: PortfolioSimulator, targets: Targets, sizer: OrderSizer
) -> PortfolioOrders:
    """Return the orders that move the accounts of `simulator` toward `targets`."""
    positions, target_indices = simulator.build_positions(targets.accounts, targets.codes)
    sizes = np.zeros(len(positions))
    sizes[target_indices] = targets.sizes
    drift_policies = np.full(len(positions), REBALANCE)
    drift_policies[target_indices] = targets.drift_policies
    positions["tied"][target_indices] = targets.is_tied
    lots = positions["lots"]
    order_lots = sizer(simulator, positions, sizes, drift_policies)
    # A position in a code that is not a constituent can only be reduced.
    reduce_only_lots = (lots + order_lots).clip(np.minimum(lots, 0), np.maximum(lots, 0)) - lots
    is_constituent = simulator.panel.is_constituent[simulator.date_index, positions["code"]]
    order_lots = np.where(is_constituent, order_lots, reduce_only_lots)
    is_closed = simulator.accounts["closed"][positions["account"]]
    positions["order"] = np.where(is_closed, -lots, order_lots)
    return PortfolioOrders(positions, targets)


def build_actor_strategy(
    panel: MarketPanel,
    action_values: np.ndarray,
    is_fallback: np.ndarray | bool = False,
    varies_sizes: bool = False,
) -> SignalStrategy:
    """Return the strategy that maximizes `action_values` net of trading costs.

    `action_values` are returns, with shape (dates, codes, rows, cost levels). Row 0 is each level's
    round-trip cost. The other rows are the values, at that cost, of a long position and optionally
    of a short one. On the dates of `is_fallback`, an arbitrary sample of stocks is held instead,
    or by a market-neutral account nothing. Unless `varies_sizes`, derivatives have equal risk.
    """
    if panel.universe.is_derivative:
        selector = select_sizes if varies_sizes else select_sides
        return SignalStrategy(action_values, selector, size_equal_risk_orders)
    is_fallback_date = np.broadcast_to(is_fallback, len(action_values))
    code_hashes = np.array([zlib.crc32(code.encode()) / 2**32 for code in panel.codes])

    def select_targets(simulator: PortfolioSimulator, date_values: np.ndarray) -> Targets:
        has_signal = ~np.isnan(date_values[:, 1, 0])
        if not is_fallback_date[simulator.date_index]:
            return select_stocks(simulator, date_values, select_by_action_values, has_signal)
        if panel.is_market_neutral:
            return Targets.from_codes(np.zeros(0, int))
        return select_sample(simulator, np.where(has_signal, code_hashes, np.nan))

    return SignalStrategy(action_values, select_targets, get_default_sizer(panel))


def build_score_strategy(panel: MarketPanel, scores: np.ndarray) -> SignalStrategy:
    """Return the strategy that holds the top-k stocks by `scores`, or each derivative's sign."""

    def select_targets(simulator: PortfolioSimulator, date_scores: np.ndarray) -> Targets:
        return select_stocks(simulator, date_scores, select_top_k_dropout, ~np.isnan(date_scores))

    selector = select_sides_by_sign if panel.universe.is_derivative else select_targets
    return SignalStrategy(scores, selector, get_default_sizer(panel))


def build_target_strategy(
    target_sizes: np.ndarray, sizer: OrderSizer, drift_policies: np.ndarray | None = None
) -> SignalStrategy:
    """Return the strategy that holds `target_sizes`, by date and code, in the constituents.

    `drift_policies` has the same shape. By default, an unchanged size has a no-trade band.
    """

    def select_targets(simulator: PortfolioSimulator, date_signal: np.ndarray) -> Targets:
        sizes, policies = np.nan_to_num(date_signal).T
        codes = np.flatnonzero(sizes * simulator.panel.get_retainable_mask(simulator.date_index))
        return Targets.from_codes(codes, sizes[codes], policies[codes].astype(int), is_tied=True)

    if drift_policies is None:
        is_unchanged = target_sizes == shift_values(target_sizes)
        drift_policies = np.where(is_unchanged, REBALANCE_OUTSIDE_BAND, REBALANCE)
    return SignalStrategy(np.stack([target_sizes, drift_policies], -1), select_targets, sizer)


def get_long_side(simulator: PortfolioSimulator) -> Side:
    return Side(1, simulator.panel.position_counts[simulator.date_index])


def select_stocks(
    simulator: PortfolioSimulator,
    signal: np.ndarray,
    selector: SideSelector,
    has_signal: np.ndarray,
) -> Targets:
    """Apply `selector` to the long side, and for a market-neutral account to the short side too.

    Those two have equal counts. Where new shorts are banned, the open ones are kept.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    side = get_long_side(simulator)
    if not panel.is_market_neutral:
        return selector(simulator, signal, side)
    lots = simulator.lots[0]
    is_available = panel.get_tradable_constituents(date_index) & has_signal
    is_available |= panel.get_retainable_mask(date_index) & (lots != 0)
    position_count = min(side.position_count, int(is_available.sum()) // 2)
    is_shortable = panel.get_shortable_mask(date_index)
    is_hedge = (lots < 0) & ~is_shortable  # which could not be replaced
    long_codes = selector(simulator, signal, Side(1, position_count, ~is_hedge)).codes
    is_allowed = is_shortable | is_hedge
    is_allowed[long_codes] = False
    short_count = max(position_count, int(is_hedge.sum()))
    short_codes = selector(simulator, signal, Side(-1, short_count, is_allowed)).codes
    sides = np.repeat([1.0, -1.0], [len(long_codes), len(short_codes)])
    # Tied orders share a shortfall of margin, so it does not fall on one side.
    return Targets.from_codes(np.append(long_codes, short_codes), sides, is_tied=True)


def rank_candidates(
    simulator: PortfolioSimulator, priorities: np.ndarray, side: Side
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of frozen positions, and the candidate codes by descending `priorities`.

    A position is frozen if its code is not tradable, or is a constituent whose priority is NaN.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    is_held = side.sign * simulator.lots[0] > 0
    is_eligible = panel.get_tradable_constituents(date_index)
    has_signal = ~np.isnan(priorities)
    is_frozen = is_held & (~panel.is_tradable[date_index] | (is_eligible & ~has_signal))
    is_affordable = panel.compute_lot_values(date_index) <= compute_equal_weight_values(simulator)
    is_candidate = is_eligible & has_signal & side.is_allowed
    candidates = np.flatnonzero(is_candidate & (is_held | is_affordable))
    return np.flatnonzero(is_frozen), candidates[np.argsort(-priorities[candidates], kind="stable")]


def build_ranked_targets(
    ranked_codes: np.ndarray, frozen_codes: np.ndarray, priorities: np.ndarray
) -> Targets:
    """Return targets in `ranked_codes` and then `frozen_codes`, tied where `priorities` are."""
    codes = np.concatenate([ranked_codes, frozen_codes])
    is_tied = priorities[codes] == shift_values(priorities[codes])
    return Targets.from_codes(codes, is_tied=is_tied)._replace(priorities=priorities)


def select_sample(simulator: PortfolioSimulator, keys: np.ndarray) -> Targets:
    """Keep the current positions, and fill the free slots by descending `keys`, from 0 to 1."""
    side = get_long_side(simulator)
    frozen_codes, ranked_codes = rank_candidates(simulator, keys + (simulator.lots[0] != 0), side)
    slot_count = max(side.position_count - len(frozen_codes), 0)
    return build_ranked_targets(ranked_codes[:slot_count], frozen_codes, np.zeros(len(keys)))


def select_by_action_values(
    simulator: PortfolioSimulator, action_values: np.ndarray, side: Side
) -> Targets:
    """Select the stocks with the highest logits for `side`, given the current positions.

    A short has the negated value of a long position.
    Each logit is penalized for the stock's covariance with the selection, in proportion to the
    standard deviation of `action_values`. A greedy search adds, removes or swaps one position at a
    time, until no swap improves the selection.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    order_values = compute_equal_weight_values(simulator).repeat(len(action_values))
    buy_costs, sell_costs = estimate_cost_rates(panel, date_index, order_values)
    values = interpolate_action_values(action_values, buy_costs + sell_costs)[:, 0]
    entry_costs, exit_costs = buy_costs, sell_costs
    if side.sign < 0:
        values = -values
        entry_costs, exit_costs = sell_costs, buy_costs
    is_held = side.sign * simulator.lots[0] > 0
    priorities = values + np.where(is_held, exit_costs, -entry_costs)
    frozen_codes, ranked_codes = rank_candidates(simulator, priorities, side)
    slot_count = min(max(side.position_count - len(frozen_codes), 0), len(ranked_codes))
    if slot_count in (0, len(ranked_codes)):
        return build_ranked_targets(ranked_codes[:slot_count], frozen_codes, priorities)
    is_selected = is_held[ranked_codes]
    search_selection(
        panel.return_history,
        date_index + 1,
        date_index + 1 + COVARIANCE_WINDOW_BARS,
        ranked_codes,
        priorities[ranked_codes],
        is_selected,
        slot_count,
        RISK_PENALTY_SCALE * panel.risk_aversion * values[ranked_codes].std(),
    )
    return build_ranked_targets(ranked_codes[is_selected], frozen_codes, priorities)


def select_top_k_dropout(simulator: PortfolioSimulator, scores: np.ndarray, side: Side) -> Targets:
    """Replace the lowest-ranked positions outside the top k of `scores`, regardless of cost.

    The top of the short side has the lowest scores.
    """
    scores = side.sign * scores
    frozen_codes, ranked_codes = rank_candidates(simulator, scores, side)
    position_count = side.position_count
    max_drop_count = max(round(MAX_DROPOUT_FRACTION * position_count), 1)
    is_retained = side.sign * simulator.lots[0, ranked_codes] > 0
    outside_ranks = position_count + np.flatnonzero(is_retained[position_count:])
    is_retained[outside_ranks[-max_drop_count:]] = False
    free_slot_count = position_count - len(frozen_codes) - is_retained.sum()
    is_selected = is_retained | (np.cumsum(~is_retained) <= free_slot_count)
    return build_ranked_targets(ranked_codes[is_selected], frozen_codes, scores)


def build_side_targets(
    simulator: PortfolioSimulator, sides: np.ndarray, has_signal: np.ndarray
) -> Targets:
    """Return targets at `sides` for the tradable constituents where `has_signal` is set.

    Any other position keeps its side, unless its code is tradable and no longer a constituent.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    retained_sides = np.sign(simulator.lots[0]) * panel.get_retainable_mask(date_index)
    sides = np.where(
        panel.get_tradable_constituents(date_index) & has_signal, sides, retained_sides
    )
    return Targets.from_codes(np.flatnonzero(sides), sides[sides != 0], is_tied=True)


def select_sides(simulator: PortfolioSimulator, action_values: np.ndarray) -> Targets:
    """Select each derivative's side with the highest of `action_values`, net of switching costs."""
    panel = simulator.panel
    date_index = simulator.date_index
    order_values = panel.get_benchmark_weights(date_index) * simulator.accounts["equity"][0]
    buy_costs, sell_costs = estimate_cost_rates(panel, date_index, order_values)
    side_values = interpolate_action_values(action_values, buy_costs + sell_costs)
    side_values = np.insert(side_values, HOLD, 0, 1)
    side_changes = SIDES[: side_values.shape[1]] - np.sign(simulator.lots[0])[:, None]
    signed_costs = np.where(side_changes > 0, buy_costs[:, None], -sell_costs[:, None])
    logits = side_values - signed_costs * side_changes
    sides = SIDES[np.nan_to_num(logits).argmax(1)]
    return build_side_targets(simulator, sides, ~np.isnan(side_values[:, BUY]))


def select_sides_by_sign(simulator: PortfolioSimulator, scores: np.ndarray) -> Targets:
    """Select the sign of each of `scores`, less their median for a market-neutral account."""
    panel = simulator.panel
    if panel.is_market_neutral:
        is_eligible = panel.get_tradable_constituents(simulator.date_index)
        scores = scores - bottleneck.nanmedian(scores[is_eligible])
    return build_side_targets(simulator, np.sign(scores), ~np.isnan(scores))
