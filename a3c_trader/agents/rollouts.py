"""Rollout collection for LSTMDNN and DNN, and the rewards of each objective.

In shapes, T is bars and N is segments.
"""

from typing import NamedTuple

import numpy as np

from a3c_trader.agents.accounts import TrainingAccounts
from a3c_trader.agents.base import sample_actions
from a3c_trader.agents.forecasters import MIN_FORECAST_RMS
from a3c_trader.agents.segments import SegmentSampler
from a3c_trader.agents.types import MAX_NORMALIZED_RETURN, SingleTrainingData
from a3c_trader.settings import Settings

MIN_POSITION_SCALE = 0.3
MAX_SCALED_REWARD = 30.0  # in multiples of the forecast RMS
# As a normalized return. With a smaller scale, transaction costs saturate the policy.
MIN_REALIZED_REWARD_SCALE = 0.15


class Rollout(NamedTuple):
    """Arrays of (T, N), except for `account_features`."""

    account_features: np.ndarray  # (T + 1, N, features), including the state after the last step
    actions: np.ndarray
    action_probabilities: np.ndarray
    rewards: np.ndarray
    exposures: np.ndarray


class RolloutCollector:
    """One worker's accounts, each of which trades one segment of the training bars per rollout."""

    def __init__(
        self, training_data: SingleTrainingData, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.training_data = training_data
        self.settings = settings
        self.rng = rng
        self.sampler = SegmentSampler(
            training_data.rows, settings.learner.segments, settings.learner.t_max, rng
        )
        self.segment_count = len(self.sampler.cursors)
        self.accounts = TrainingAccounts(
            training_data, settings.with_values(segments=self.segment_count), rng
        )
        self.position_scales = np.ones(self.segment_count)
        self.fill_cost = training_data.market_features.estimate_fill_cost(self.sampler.start_rows)

    def start_rollout(self, is_truncated: np.ndarray) -> np.ndarray:
        """Advance to the next segments, and store their (T + 1, N) row indices in `rows`.

        Returns a mask of the episodes that were reset: those in `is_truncated`, those whose next
        segment is not adjacent, and those whose account was closed.
        """
        simulator = self.accounts.simulator
        start_rows = self.sampler.advance_cursors()
        is_reset = is_truncated | (simulator["row"] != start_rows) | simulator["closed"]
        self.accounts.restart_accounts(is_reset, start_rows)
        # A backtest uses every position size, so training must cover them all.
        new_scales = self.rng.uniform(MIN_POSITION_SCALE, 1, self.segment_count)
        self.position_scales = np.where(is_reset, new_scales, self.position_scales)
        self.rows = start_rows + np.arange(self.settings.learner.t_max + 1)[:, None]
        self.account_features = [self.accounts.observe_accounts()[1]]
        self.transitions: list[tuple[np.ndarray, ...]] = []
        return is_reset

    def take_step(self, probabilities: np.ndarray) -> np.ndarray:
        """Fill actions sampled from `probabilities` (N, 3), and return the new account features."""
        actions = sample_actions(probabilities, self.rng)
        action_probabilities = probabilities[np.arange(len(actions)), actions]
        outcome = self.accounts.step(actions, self.position_scales)
        self.transitions.append((actions, action_probabilities, *outcome))
        self.account_features.append(self.accounts.observe_accounts()[1])
        return self.account_features[-1]

    def finish_rollout(self, forecasts: np.ndarray | None = None) -> Rollout:
        """Return the steps since `start_rollout`. For `forecasts`, see `compute_rewards`."""
        actions, action_probabilities, net_returns, exposures = map(
            np.array, zip(*self.transitions, strict=True)
        )
        return Rollout(
            np.array(self.account_features),
            actions,
            action_probabilities,
            self.compute_rewards(net_returns, exposures, forecasts).astype(np.float32),
            exposures.astype(np.float32),
        )

    def compute_rewards(
        self, net_returns: np.ndarray, exposures: np.ndarray, forecasts: np.ndarray | None
    ) -> np.ndarray:
        """Compute the shaped rewards. Returns and forecasts are normalized.

            reward = ((r - e * noise) / size - risk_aversion * net_rms * (e / size)^2) / scale

        `size` is the episode's position size, `scale` is the forecast RMS with a lower bound, and
        `net_rms` is max(forecast RMS - fill cost, 0). Both terms are clipped.

        Args:
            net_returns: The accounts' returns r after costs, (T, N).
            exposures: e, (T, N).
            forecasts: (T, N) or None. If given, noise = the bar's return - forecast - shrunk
                drift, because that noise is about 20 times the predictable return. If None,
                noise = drift - shrunk drift.

        Returns:
            The rewards, (T, N).
        """
        market_features = self.training_data.market_features
        selection = self.training_data.feature_selection
        account_settings = self.settings.account
        rows = self.rows[:-1]
        code_indices = market_features.market_data.get_code_indices(rows)
        order_range = account_settings.max_order - account_settings.min_order
        sizes = account_settings.min_order + self.position_scales * order_range
        if account_settings.orders == "increment":  # orders accumulate up to the full position
            sizes = np.ones_like(sizes)
        if forecasts is None:
            forecast_rms = selection.forecast_rms
            reward_scale = max(forecast_rms, MIN_REALIZED_REWARD_SCALE)
            excess_drift = (selection.drift - selection.shrunk_drift)[code_indices]
            rewards = (net_returns - exposures * excess_drift) / sizes
            rewards = rewards.clip(-MAX_NORMALIZED_RETURN, MAX_NORMALIZED_RETURN) / reward_scale
        else:
            predicted_returns = forecasts + selection.shrunk_drift[code_indices]
            forecast_rms = float(np.sqrt(np.mean(predicted_returns**2)))
            reward_scale = max(forecast_rms, selection.forecast_rms, MIN_FORECAST_RMS)
            residuals = market_features.compute_normalized_returns(rows) - predicted_returns
            rewards = (net_returns - exposures * residuals) / sizes
            rewards = (rewards / reward_scale).clip(-MAX_SCALED_REWARD, MAX_SCALED_REWARD)
        # A penalty on the part of the forecast that costs consume would keep the account flat.
        net_rms = max(forecast_rms - self.fill_cost, 0)
        risk_coefficient = self.settings.trader.risk_aversion * net_rms / reward_scale
        return rewards - risk_coefficient * (exposures / sizes).clip(-2, 2) ** 2
