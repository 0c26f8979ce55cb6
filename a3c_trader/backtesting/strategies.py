"""The strategies for a single code. Each implements `engine.Strategy`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from a3c_trader.agents.types import Policy
from a3c_trader.backtesting.engine import Strategy
from a3c_trader.data.market_data import ROUNDING_TOLERANCE
from a3c_trader.environment import ACCOUNT_DTYPE, ACTION_COUNT, BUY, HOLD, ActionBatch, Simulator

MAX_SPECULATIVE_BARS = 256
STATE_TOLERANCE = 1e-6  # a few times the rounding error of float32

type SingleStrategy = Strategy[Simulator, ActionBatch]


def select_actions(probabilities: np.ndarray, is_sized_by_margin: bool = True) -> ActionBatch:
    """Select the most probable action along the last axis of `probabilities`.

    With `is_sized_by_margin`, its size is its margin over the second action, so 34:33:33 commits
    1%. Otherwise its size is its probability.
    """
    ranked = np.sort(probabilities.astype(float))
    size = ranked[..., -1] - (ranked[..., -2] if is_sized_by_margin else 0)
    return ActionBatch(probabilities.argmax(-1), ranked[..., -1], size, None, probabilities)


class GreedyStrategy:
    """Takes the most probable action of `policy`.

    Each decision depends on the previous fill, but a network is slow when called for one bar. So
    a single account's next states are predicted and decided in one batch. The decisions are kept
    while simulating them reproduces the predicted states, and the rest seed the next prediction.
    """

    def __init__(self, policy: Policy, is_windowed: bool = False) -> None:
        """See `ModelMetadata.is_windowed` for `is_windowed`."""
        self.policy = policy
        self.is_windowed = is_windowed
        self.predicted_accounts = np.zeros(0, ACCOUNT_DTYPE)

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        is_windowed = self.is_windowed
        if self.policy.has_memory or len(simulator) > 1:
            states = simulator.compute_account_features(is_lifetime_return=is_windowed)
            return select_actions(self.policy(simulator.accounts, states)[None], not is_windowed)
        known = simulator.accounts
        if len(self.predicted_accounts):
            known = np.concatenate([known, self.predicted_accounts[1:]])
        offsets = np.arange(min(max_bars, MAX_SPECULATIVE_BARS))
        predicted = known[np.minimum(offsets, len(known) - 1)]
        predicted["row"] = known["row"][0] + offsets
        states = simulator.compute_account_features(predicted, is_windowed)
        probabilities = self.policy(predicted, states)[:, None]
        orders = select_actions(probabilities, not is_windowed)
        simulated = simulator.predict_accounts(orders, len(offsets) - 1)[:, 0]
        errors = np.abs(simulator.compute_account_features(simulated, is_windowed) - states)
        is_mismatch = (errors > STATE_TOLERANCE).any(1)
        valid_count = int(is_mismatch.argmax()) if is_mismatch.any() else len(offsets)
        self.predicted_accounts = simulated[valid_count:]
        return select_actions(probabilities[:valid_count], not is_windowed)


@dataclass
class RandomStrategy:
    """Takes each action with equal probability."""

    rng: np.random.Generator

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        actions = self.rng.integers(ACTION_COUNT, size=(max_bars, len(simulator)))
        probability = np.full(actions.shape, 1 / ACTION_COUNT)
        return ActionBatch(actions, probability, probability)


class ReplayStrategy:
    """Repeats the actions and sizes of `batches`, which began on `first_row`, `delay` bars late."""

    def __init__(self, batches: Sequence[ActionBatch], first_row: int, delay: int) -> None:
        self.first_row = first_row
        self.actions = np.vstack([np.full((delay, 1), HOLD), *(batch.action for batch in batches)])
        self.sizes = np.vstack([np.zeros((delay, 1)), *(batch.size for batch in batches)])

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        start = int(simulator["row"][0]) - self.first_row
        sizes = self.sizes[start : start + max_bars]
        return ActionBatch(self.actions[start : start + max_bars], sizes, sizes)


def compute_rebalance_order(target_lots: Any, position_lots: Any, band: Any) -> Any:
    """Return the whole lots that move `position_lots` to `target_lots`, for scalars or arrays.

    An order smaller than the fraction `band` of the target is 0, unless the side changes.
    """
    order = np.trunc(target_lots * (1 + ROUNDING_TOLERANCE)) - position_lots
    return order * ((target_lots * position_lots <= 0) | (abs(order) >= band * abs(target_lots)))


@dataclass
class TargetWeightStrategy:
    """Holds `weights[row]` of equity after each close. Drift is traded only outside the band."""

    weights: np.ndarray

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        row, lots, close, equity = simulator.accounts[["row", "lots", "close", "equity"]].item()
        weight = float(self.weights[row])
        equity_lots = max(equity, 0) / (
            abs(close) * simulator.instrument.lot_multiplier or math.inf
        )
        band = simulator.band * (weight == self.weights[row - 1])
        order = compute_rebalance_order(weight * equity_lots, lots, band)
        size = np.array([[abs(weight)]])
        action = np.array([[HOLD - int(np.sign(weight))]])
        return ActionBatch(action, size, size, np.array([[order]]))


@dataclass
class BuyAndHoldStrategy:
    """Orders `pending_lots` on each bar, until a fill is not capped by the volume."""

    pending_lots: float

    def generate_orders(self, simulator: Simulator, max_bars: int) -> ActionBatch:
        account = simulator.accounts[0]
        max_lots = simulator.market_data.bars["max_buy_lots"][account["row"]]
        is_capped = account["quantity"] > (max_lots - 0.5) * simulator.instrument.lot
        if account["quantity"] and (self.pending_lots == 1 or not is_capped):
            self.pending_lots = 0.0
        ones = np.ones((1 if self.pending_lots else max_bars, 1))
        return ActionBatch(np.full(ones.shape, BUY), ones, ones, self.pending_lots * ones)
