"""The default training budget, and its early-stopping limits."""

import math
from dataclasses import dataclass

from a3c_trader.agents.panel import PortfolioTrainingData
from a3c_trader.agents.types import SingleTrainingData
from a3c_trader.settings import Settings
from a3c_trader.settings.agents import REWARD

MIN_EPOCH_STEPS = 1024  # the minimum step count of an LSTMDNN or DNN update
MAX_EPOCHS = 400
MAX_REWARD_EPOCHS = 250  # beyond this, the REWARD objective overfits the realised returns
MAX_STEPS = {
    "LSTMDNN": 2_500_000,
    "DNN": 5_000_000,
    "QLEARNING": 2_000_000,
    "DVRL": 1_000_000,
    "GRU": 2_000_000,
}
MAX_PORTFOLIO_STEPS = {"LSTMDNN": 2_000_000, "DNN": 3_000_000}
CHECKPOINT_EPOCHS = 16
MIN_PORTFOLIO_CHECKPOINT_COUNT = 5  # each takes a backtest of the whole universe
MIN_CHECKPOINT_COUNT = 12  # in a budget that early stopping does not shorten
MAX_STALE_CHECKPOINTS = 5
MAX_STALE_CHECKPOINTS_WITH_SIGNAL = 10


@dataclass(frozen=True)
class DefaultBudget:
    """The limits of a run without `--steps`. They depend on the data, not on wall-clock time.

    Attributes:
        max_steps: The number of steps to train for, unless training stops early.
        checkpoint_steps: The number of steps between two validated checkpoints.
        max_stale_checkpoints: Training stops after this many consecutive checkpoints that score
            below the best one or do not exceed the baseline policy.
    """

    max_steps: int
    checkpoint_steps: int
    max_stale_checkpoints: int

    @classmethod
    def from_task(
        cls, task: SingleTrainingData | PortfolioTrainingData, settings: Settings
    ) -> DefaultBudget:
        """Compute the budget in epochs, where an epoch is one step per training bar of `task`."""
        epoch_steps = max(task.bar_count, MIN_EPOCH_STEPS)
        is_end_to_end = isinstance(task, SingleTrainingData) and task.objective == REWARD
        max_epochs = MAX_REWARD_EPOCHS if is_end_to_end else MAX_EPOCHS
        is_portfolio = isinstance(task, PortfolioTrainingData)
        step_limit = (MAX_PORTFOLIO_STEPS if is_portfolio else MAX_STEPS)[settings.run.model]
        max_steps = min(max_epochs * epoch_steps, step_limit)
        checkpoint_count = MIN_PORTFOLIO_CHECKPOINT_COUNT if is_portfolio else MIN_CHECKPOINT_COUNT
        checkpoint_steps = min(
            CHECKPOINT_EPOCHS * epoch_steps, math.ceil(max_steps / checkpoint_count)
        )
        # The policy may need more updates to learn a signal that feature selection detected.
        has_signal = isinstance(task, PortfolioTrainingData) or task.feature_selection.has_signal
        max_stale_count = MAX_STALE_CHECKPOINTS_WITH_SIGNAL if has_signal else MAX_STALE_CHECKPOINTS
        return cls(max_steps, checkpoint_steps, max_stale_count)
