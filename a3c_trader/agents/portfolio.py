"""The portfolio actor-critic, which applies one policy to every code.

A code's state is its market features and its current side: long, flat or short. The features
determine each side's action value, and the current side determines only the transaction costs, so
one forward pass serves any portfolio. With so few states the expected return is computed exactly,
and no action is sampled. In shapes, T is bars, N is segments, S is sides, and L is cost levels.
"""

from statistics import NormalDist

import numpy as np

from a3c_trader.agents import losses
from a3c_trader.agents.base import compile_for_arrays, compile_for_shapes
from a3c_trader.agents.forecasters import (
    MIN_FORECAST_RMS,
    MIN_SIGNAL_ENERGY,
    Forecaster,
    encode_sequences,
)
from a3c_trader.agents.forward_pass import DropoutMasks, ForwardPass, sample_dropout_masks
from a3c_trader.agents.panel import (
    COST_LEVELS,
    HORIZONS,
    INPUT_RESOLUTION,
    SCORE_HORIZON_INDEX,
    SIDES,
    Panel,
    PortfolioTrainingData,
    QuantizedInputs,
)
from a3c_trader.agents.segments import SegmentSampler, SequenceBatches
from a3c_trader.agents.switching import SwitchingProblem, compute_switching_losses
from a3c_trader.agents.types import OptimizerSchedule, Spaces, TrainingData, Update
from a3c_trader.environment import BUY, HOLD
from a3c_trader.networks import Tensor, build_portfolio_network, keras, tf
from a3c_trader.settings import Settings

HEAD_SCALE = 0.1  # the normalized return that is one unit in the heads' inputs and outputs
MULTIPLIER_STEP_SIZE = 0.1  # of the cardinality multipliers per update, in forecast RMS units
FORECAST_RMS_UPDATE_RATE = 0.1  # of its exponential moving average
# Overlapping returns repeat information, so the long horizons count less in the forecast loss.
HORIZON_WEIGHTS = np.array([2, 2, 1, 0.5], np.float32)
INPUT_DROPOUT_RATE = 0.15
REPLAY_RATIO = 3  # replayed samples per step of a rollout
# DNN's shared layers: their learning rate as a multiple of `lr`, and their decay rate as
# a multiple of `anchoring`. Below that signal energy, the decay rate rises in inverse proportion.
DNN_LR_SCALE = 0.5
DNN_DECAY_SCALE = 0.3
DNN_SIGNAL_ENERGY = 500.0
MAX_SAMPLE_ENERGY = 0.002  # about the R² of a real market's one-bar forecast
# At higher costs positions are held longer, so their values are larger.
VALUE_SCALES = np.sqrt(np.maximum(COST_LEVELS, 1))


class PortfolioActorCritic(Forecaster):
    """An agent that learns one switching policy for each of `COST_LEVELS`."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.sides = SIDES[: spaces.action_count]
        self._run_inference_graph = compile_for_shapes(
            self._compute_signals, (None, None, *spaces.observation_shape)
        )
        self._run_training_graph = compile_for_arrays(self._compute_gradient)

    def build_network(self) -> keras.Model:
        settings = self.settings
        (input_count,) = self.spaces.observation_shape
        head_size = len(COST_LEVELS) * self.spaces.action_count
        return build_portfolio_network(
            settings.run.model, settings.network, input_count, head_size, self.spaces.horizon_count
        )

    def get_shared_blocks(self) -> list[keras.Layer]:
        block_names = ("chart", "latest", "trunk")
        return [block for block in self.network.layers if block.name in block_names]

    def _compute_forecasts(self, forward: ForwardPass, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output of the shared blocks for `inputs`, and the forecasts made from it."""
        encoded = forward("latest", inputs)
        if self.lstm_layers:
            encoded = forward("trunk", tf.concat([forward("chart", inputs), encoded], -1))
        return encoded, forward("forecast", encoded)

    def build_optimizer_schedule(
        self, initial_weights: np.ndarray, training_data: TrainingData, settings: Settings
    ) -> OptimizerSchedule:
        """Return the schedule of `Forecaster`, or for DNN one that decays toward 0.

        A market has enough samples to forget the initial weights, so that seeds agree more closely.
        """
        schedule = super().build_optimizer_schedule(initial_weights, training_data, settings)
        assert isinstance(training_data, PortfolioTrainingData)
        if self.lstm_layers:
            return schedule
        # A strong one-bar signal does not keep the long horizons from memorizing a few samples.
        energy = min(training_data.signal_energy, MAX_SAMPLE_ENERGY * training_data.bar_count)
        energy = np.clip(energy, MIN_SIGNAL_ENERGY, DNN_SIGNAL_ENERGY)
        decay_rate = DNN_DECAY_SCALE * settings.network.anchoring * DNN_SIGNAL_ENERGY / energy
        is_shared = np.greater(schedule.lr_decay, 0)
        return OptimizerSchedule(
            lr_scale=np.where(is_shared, np.float32(DNN_LR_SCALE), schedule.lr_scale),
            decay=np.where(is_shared, np.float32(decay_rate), schedule.decay),
            decay_target=0 * schedule.decay_target,
        )

    def start_run(
        self, training_data: PortfolioTrainingData, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.training_data = training_data
        self.rng = rng
        self.sampler = SegmentSampler(
            training_data.membership_intervals,
            settings.learner.segments,
            settings.learner.t_max,
            rng,
        )
        segment_count = len(self.sampler.cursors)
        self.lstm_states = self.create_zero_states(segment_count)
        self.last_sample_indices = np.full(segment_count, -1)
        one_hot_sides = np.eye(len(self.sides), dtype=np.float32)
        self.side_probabilities = one_hot_sides[np.full(segment_count, HOLD)]
        self.forecast_rms = MIN_FORECAST_RMS
        self.cardinality_multipliers = np.zeros(len(COST_LEVELS))
        self.level_indices = np.arange(segment_count) % len(COST_LEVELS)
        position_changes = self.sides - self.sides[:, None]
        buy_cost, sell_cost = training_data.costs
        reference_costs = np.where(
            position_changes > 0, buy_cost * position_changes, -sell_cost * position_changes
        ).astype(np.float32)
        self.switching_costs = COST_LEVELS[self.level_indices, None, None] * reference_costs

    def compute_update(self) -> Update:
        training_data = self.training_data
        start_indices = self.sampler.advance_cursors()
        segment_count = len(start_indices)
        is_truncated = self.sample_truncations(segment_count, self.rng)
        is_continuing = (start_indices == self.last_sample_indices) & ~is_truncated
        sample_indices = start_indices + np.arange(self.settings.learner.t_max + 1)[:, None]
        self.last_sample_indices = sample_indices[-1]
        step_indices = sample_indices[:-1]
        inputs = training_data.inputs.get_values(sample_indices)
        # A slow forecast learns little from consecutive bars, so DNN replays random ones instead.
        forecast_indices = step_indices
        replay_inputs = None
        if not self.lstm_layers:
            forecast_indices = self.sampler.sample_rows(REPLAY_RATIO * segment_count, self.rng)
            replay_inputs = self._drop_inputs(training_data.inputs.get_values(forecast_indices))
        targets = training_data.targets.array[forecast_indices][..., : self.spaces.horizon_count]
        has_target = ~np.isnan(targets)
        gradient, statistics, lstm_states, policy, forecast_std, metrics = self._run_training_graph(
            inputs,
            replay_inputs,
            np.where(has_target, targets, 0),
            has_target.astype(np.float32),
            [state * is_continuing[:, None] for state in self.lstm_states],
            sample_dropout_masks(self.network, forecast_indices.shape[1], self.rng),
            np.eye(len(COST_LEVELS), dtype=np.float32)[self.level_indices],
            self.switching_costs,
            np.array(self.forecast_rms, np.float32),
            self._compute_holding_penalties(),
            np.array(1 / training_data.rebalance_bars, np.float32),
        )
        self.lstm_states = [state.numpy() for state in lstm_states]
        batch_rms = max(float(forecast_std), MIN_FORECAST_RMS)
        self.forecast_rms += FORECAST_RMS_UPDATE_RATE * (batch_rms - self.forecast_rms)
        metrics |= self._propagate_side_probabilities(policy.numpy())
        window_indices = np.sort(forecast_indices[has_target[..., 0]])  # faster than np.unique
        window_count = int(np.count_nonzero(np.diff(window_indices, prepend=-1)))
        return Update(
            gradient.numpy(), statistics.numpy(), forecast_indices.size, window_count, metrics
        )

    def _drop_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Zero some of `inputs` in place, so that no forecast rests on a few noisy ones."""
        random_bytes = np.frombuffer(self.rng.bytes(inputs.size), np.uint8).reshape(inputs.shape)
        inputs *= random_bytes >= round(256 * INPUT_DROPOUT_RATE)
        return inputs

    def _compute_holding_penalties(self) -> np.ndarray:
        """Return the (N, S) penalty per bar for holding each side.

            penalty = coefficient * forecast_rms * |side|

        The coefficient is the cardinality multiplier for stocks, and `risk_aversion` for
        derivatives.
        """
        coefficients = (
            self.cardinality_multipliers
            if self.training_data.target_long_fraction
            else self.settings.trader.risk_aversion
        )
        level_coefficients = np.broadcast_to(coefficients, COST_LEVELS.shape)
        penalties = level_coefficients[self.level_indices, None] * self.forecast_rms
        return (penalties * abs(self.sides)).astype(np.float32)

    def _propagate_side_probabilities(self, policy: np.ndarray) -> dict[str, float]:
        """Advance `side_probabilities` through the transition matrices `policy` (T, N, S, S).

        Also updates the cardinality multipliers, and returns the exposure and turnover metrics.
        """
        distributions = [self.side_probabilities]
        for transition_matrices in policy:
            distributions.append((distributions[-1][:, :, None] * transition_matrices).sum(1))
        self.side_probabilities = distributions[-1] / distributions[-1].sum(1, keepdims=True)
        probabilities = np.array(distributions)
        no_trade_probabilities = (probabilities[:-1] * policy.diagonal(axis1=2, axis2=3)).sum(2)
        if target_fraction := self.training_data.target_long_fraction:
            self._update_cardinality_multipliers(probabilities[..., BUY].mean(0), target_fraction)
        return {
            "exposure": 1 - probabilities[..., HOLD].mean(),
            "turnover": 1 - no_trade_probabilities.mean(),
        }

    def _update_cardinality_multipliers(
        self, long_probabilities: np.ndarray, target_fraction: float
    ) -> None:
        """Take one dual ascent step on each cost level's Lagrange multiplier.

            multiplier += MULTIPLIER_STEP_SIZE * clip(log(long fraction / target_fraction), -1, 1)

        A level's long fraction is the mean of `long_probabilities` (N,) over its segments.
        """
        segment_counts = np.bincount(self.level_indices)
        long_fractions = np.bincount(self.level_indices, long_probabilities) / segment_counts
        log_ratios = np.log(np.maximum(long_fractions, 1e-6) / target_fraction).clip(-1, 1)
        self.cardinality_multipliers[: len(log_ratios)] += MULTIPLIER_STEP_SIZE * log_ratios
        # High-cost policies respond slowly, so without a bound their multipliers would overshoot
        # the largest value that a zero-cost policy needs.
        bound = 1.5 * NormalDist().inv_cdf(1 - target_fraction)
        self.cardinality_multipliers = self.cardinality_multipliers.clip(
            min(bound, 0), max(bound, 0)
        )

    def _apply_heads(
        self, forward: ForwardPass, encoded: Tensor, forecasts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the action values and state values, (T, N, L, S), relative to the flat side."""
        head_inputs = tf.stop_gradient(tf.concat([encoded, forecasts / HEAD_SCALE], -1))
        shape = tf.concat([tf.shape(head_inputs)[:2], [len(COST_LEVELS), len(self.sides)]], 0)
        action_values = tf.reshape(forward("actor", head_inputs), shape)
        state_values = tf.reshape(forward("critic", head_inputs), shape)
        # The actor is a residual on the forecast, so even a short run follows the forecast.
        scores = head_inputs[..., SCORE_HORIZON_INDEX - self.spaces.horizon_count, None, None]
        action_values += scores * HORIZONS[SCORE_HORIZON_INDEX] ** 0.5 * self.sides
        scales = HEAD_SCALE * VALUE_SCALES[:, None]
        return (
            scales * (action_values - action_values[..., HOLD, None]),
            scales * (state_values - state_values[..., HOLD, None]),
        )

    def _compute_gradient(
        self,
        inputs: Tensor,
        replay_inputs: Tensor | None,
        targets: Tensor,
        target_mask: Tensor,
        lstm_states: list[Tensor],
        dropout_masks: DropoutMasks,
        one_hot_levels: Tensor,
        switching_costs: Tensor,
        forecast_rms: Tensor,
        holding_penalties: Tensor,
        order_probability: Tensor,
    ) -> tuple[Tensor, ...]:
        """Differentiate the forecast loss plus the losses of `compute_switching_losses`.

        Args:
            inputs: The quantized values, (T + 1, N, inputs).
            replay_inputs: Those of the forecast loss after dropout, (T, M, inputs), if any.
            targets: Their forecast targets, (T, M, horizons).
            target_mask: 1 where the target exists and 0 otherwise, (T, M, horizons).
            lstm_states: Each LSTM's initial cell and hidden state, (N, units).
            dropout_masks: One mask per dropout layer.
            one_hot_levels: Each segment's cost level, (N, L).
            switching_costs: (N, S, S).
            forecast_rms: A scalar.
            holding_penalties: (N, S).
            order_probability: The probability that a later bar is one of --rebalance.

        Returns:
            The flat gradient, the batch statistics, the next LSTM states, the policy (T, N, S, S),
            the standard deviation of the one-bar forecasts, and the metrics.
        """
        forward = ForwardPass(self.network, dropout_masks, lstm_states, folds_batch_norm=True)
        inputs = tf.cast(inputs, tf.float32) * INPUT_RESOLUTION
        if replay_inputs is not None:
            replay_scale = INPUT_RESOLUTION / (1 - INPUT_DROPOUT_RATE)
            replay_inputs = tf.cast(replay_inputs, tf.float32) * replay_scale
        with tf.GradientTape() as tape:
            if replay_inputs is None:
                encoded, forecasts = self._compute_forecasts(forward, inputs)
                errors = targets - forecasts[:-1]
            else:
                encoded, forecasts = self._compute_forecasts(ForwardPass(self.network), inputs)
                errors = targets - self._compute_forecasts(forward, replay_inputs)[1]
            errors *= np.sqrt(HORIZON_WEIGHTS[: self.spaces.horizon_count])
            forecast_loss = losses.compute_centered_loss(errors, target_mask)
            # The forecast replaces the realized return, whose noise would dominate the reward.
            predicted_returns = tf.stop_gradient(forecasts[:-1, :, 0])
            action_values, state_values = (
                tf.reduce_sum(head_output * one_hot_levels[..., None], 2)
                for head_output in self._apply_heads(forward, encoded, forecasts)
            )
            value_scales = tf.reduce_sum(one_hot_levels * VALUE_SCALES, 1, keepdims=True)
            problem = SwitchingProblem(
                predicted_returns[..., None] * self.sides,
                holding_penalties,
                switching_costs,
                order_probability,
                max(self.settings.actor_critic.entropy_weight, 0.01) * forecast_rms,
                self.settings.learner.gamma,
            )
            policy, metrics = compute_switching_losses(
                problem, action_values, state_values, forecast_rms * value_scales
            )
            value_weight = self.settings.actor_critic.value_weight
            policy_loss = metrics["actor_loss"] + value_weight * metrics["critic_loss"]
            # Adam is invariant to this scale, which keeps the policy loss from triggering clipping.
            loss = forecast_loss + HEAD_SCALE * policy_loss
        metrics |= {"total_loss": loss, "forecast_loss": forecast_loss}
        # The next segment starts at this one's last bar, so it needs the states before that bar.
        next_states = [states[-2] for states in forward.state_sequences]
        forecast_std = tf.math.reduce_std(predicted_returns)
        gradient = self.compute_flat_gradient(tape, loss)
        statistics = forward.compute_batch_statistics()
        return gradient, statistics, next_states, policy, forecast_std, metrics

    def _compute_signals(self, inputs: Tensor) -> Tensor:
        forward = ForwardPass(self.network)
        encoded, forecasts = self._compute_forecasts(forward, inputs)
        action_values, _ = self._apply_heads(forward, encoded, forecasts)
        side_values = [action_values[..., side_index] for side_index in np.flatnonzero(self.sides)]
        return tf.concat([forecasts[..., SCORE_HORIZON_INDEX, None], *side_values], -1)

    def predict_signals(
        self, panel: Panel | QuantizedInputs, sequences: SequenceBatches
    ) -> np.ndarray:
        """Return one row of signals for each sample of `panel` that `sequences` requests.

        A row has the score, the L action values of the long side, and then those of any short side.
        """
        return encode_sequences(
            sequences, lambda indices: self._run_inference_graph(panel.build_inputs(indices))
        )
