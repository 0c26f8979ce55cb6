"""Checkpoint selection on the validation bars, and comparison with the baseline policy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from a3c_trader.agents.types import Policy, SingleTrainingData
from a3c_trader.backtesting.engine import run_backtest
from a3c_trader.backtesting.ledger import join_accounts
from a3c_trader.backtesting.single_queue import open_simulator
from a3c_trader.backtesting.strategies import GreedyStrategy
from a3c_trader.evaluation.metrics import compute_returns
from a3c_trader.learner import Checkpoint
from a3c_trader.settings.account import AccountSettings

MAX_VALIDATION_WINDOW_BARS = (
    128  # the windows are simulated as one batch, which is much faster than one long run
)
MAX_VALIDATION_WINDOWS = 48  # over all codes
MIN_RMS_EXPOSURE = 0.02  # so that a policy with almost no exposure scores almost 0
MIN_COMBINED_Z_SCORE = 2.0  # the sum of the training and validation z-scores
MAX_MARGIN_STANDARD_ERRORS = 2.5
# In standard deviations per bar, so that rounding error cannot put buy-and-hold above the baseline.
MIN_SCORE_IMPROVEMENT = 0.002
# In standard errors. A portfolio's checkpoints hold different codes, so they share less noise.
CHECKPOINT_TOLERANCE = 0.5
NET_SCORE_TOLERANCE = 1.0


class Score(NamedTuple):
    """A validation score, which decides whether a network exceeds the baseline policy.

    Attributes:
        net_score: A portfolio's result after costs, which chooses among its checkpoints.
    """

    value: float
    standard_error: float = 0.0
    net_score: Score | None = None

    @property
    def selection_score(self) -> Score:
        return self.net_score or self


def exceeds_baseline(score: Score, baseline_score: float, margin: float) -> bool:
    """Return whether `score` exceeds `baseline_score` by more than `margin` standard errors."""
    return score.value > baseline_score + margin * score.standard_error + MIN_SCORE_IMPROVEMENT


class BacktestValidator:
    """Scores a policy by its mean return per bar after costs, divided by its RMS exposure.

    The realized drift of the validation bars is noise, so the prior drift replaces it.
    """

    def __init__(
        self,
        training_data: SingleTrainingData,
        validation_ranges: Sequence[range],
        has_risk_premium: np.ndarray,
        account_settings: AccountSettings,
    ) -> None:
        self.market_features = training_data.market_features
        self.account_settings = account_settings
        feature_selection = training_data.feature_selection
        self.prior_drift = np.maximum(feature_selection.shrunk_drift, 0) * has_risk_premium
        # A weaker signal in the training bars requires a larger margin on the validation bars.
        z_score_deficit = MIN_COMBINED_Z_SCORE - feature_selection.excess_z_score
        self.margin = float(np.clip(z_score_deficit, 0, MAX_MARGIN_STANDARD_ERRORS))
        lengths = sorted(map(len, validation_ranges))
        median_length = lengths[len(lengths) // 2]
        self.window_bars = median_length // -(-median_length // MAX_VALIDATION_WINDOW_BARS)
        start_rows = np.concatenate(
            [
                np.linspace(rows.start, rows.stop - self.window_bars, len(rows) // self.window_bars)
                for rows in validation_ranges
            ]
        )
        window_count = min(len(start_rows), MAX_VALIDATION_WINDOWS)
        window_indices = np.linspace(0, len(start_rows) - 1, window_count).astype(int)
        self.start_rows = start_rows[window_indices].astype(int)
        self.rows = np.unique(self.start_rows[:, None] + np.arange(self.window_bars))

    @property
    def baseline_score(self) -> float:
        """The baseline policy's score: the mean prior drift, which is 0 where it holds cash."""
        return float(
            self.prior_drift[
                self.market_features.market_data.get_code_indices(self.start_rows)
            ].mean()
        )

    def __call__(self, policy: Policy, is_windowed: bool = False) -> Score:
        market_features = self.market_features
        market_data = market_features.market_data
        simulator = open_simulator(
            market_data,
            self.account_settings,
            self.start_rows,
            market_features.execution,
            self.window_bars,
        )
        strategy = GreedyStrategy(policy, is_windowed)
        accounts = join_accounts(run_backtest(simulator, strategy, self.window_bars))
        equity, exposure, rows = (accounts[name].copy() for name in ("equity", "exposure", "row"))
        reward_scale = market_features.compute_reward_scale(self.start_rows)
        code_indices = market_data.get_code_indices(self.start_rows)
        exposure = (exposure[1:] / market_data.instrument.leverage).clip(-2, 2)
        returns = (
            compute_returns(market_data.close[rows]) / market_features.volatility[code_indices]
        )
        window_counts = np.maximum(np.bincount(code_indices), 1)
        drift = (np.bincount(code_indices, returns.mean(0)) / window_counts)[code_indices]
        excess_drift = drift - self.prior_drift[code_indices]
        rewards = compute_returns(equity) / reward_scale - exposure * excess_drift
        normalizer = max(float(np.sqrt(np.mean(exposure**2))), MIN_RMS_EXPOSURE) * rewards.size
        # Returns are correlated across codes, so cluster the standard error by date.
        date_indices = np.unique(market_data.dates[rows[1:]], return_inverse=True)[1].ravel()
        covariance_terms = (exposure - exposure.mean()) * (returns - drift)
        date_sums = np.bincount(date_indices, covariance_terms.ravel())
        return Score(
            float(rewards.sum()) / normalizer, float(np.sqrt(date_sums @ date_sums)) / normalizer
        )


class CheckpointSelector:
    """Selects the latest checkpoint whose score is within a tolerance of the best.

    Selecting the maximum would favour undertrained checkpoints that score well by chance.
    """

    def __init__(self) -> None:
        self.selected_checkpoint: Checkpoint | None = None
        self.latest_checkpoint: Checkpoint | None = None
        self.selected_steps = 0
        self.selected_score: Score | None = None
        self.best_score = -np.inf

    def add_checkpoint(self, checkpoint: Checkpoint, step_count: int, score: Score | None) -> bool:
        """Record `checkpoint`, and return whether it is now the selected one."""
        self.latest_checkpoint = checkpoint
        if score:
            value, standard_error, _ = score.selection_score
            self.best_score = max(self.best_score, value)
            tolerance = NET_SCORE_TOLERANCE if score.net_score else CHECKPOINT_TOLERANCE
            if value < self.best_score - tolerance * standard_error:
                return False
        self.selected_checkpoint = checkpoint
        self.selected_steps = step_count
        self.selected_score = score
        return True
