"""The LSTMDNN and DNN actor-critics.

Market features do not depend on the agent's actions. So an update runs the LSTM once over a batch
of segments, and the rollout evaluates only the small dense layers at each step. In shapes, T is
bars and N is segments.
"""

from dataclasses import dataclass, replace

import numpy as np

from a3c_trader.agents import losses
from a3c_trader.agents.base import compile_for_shapes, compile_function
from a3c_trader.agents.forecasters import Forecaster, encode_sequences
from a3c_trader.agents.forward_pass import DropoutMasks, ForwardPass, sample_dropout_masks
from a3c_trader.agents.rollouts import Rollout, RolloutCollector
from a3c_trader.agents.segments import build_sequence_batches
from a3c_trader.agents.types import (
    MarketFeatures,
    OptimizerSchedule,
    Policy,
    SingleTrainingData,
    Spaces,
    TrainingData,
    Update,
)
from a3c_trader.environment import ACCOUNT_FEATURE_COUNT
from a3c_trader.networks import Tensor, apply_trunk, build_actor_critic, keras, tf
from a3c_trader.preprocessing import FEATURE_WARM_UP_BARS
from a3c_trader.settings import Settings
from a3c_trader.settings.agents import FORECAST

# For the REWARD objective. The decay rates are multiples of `anchoring`.
INPUT_DECAY = 4.5
SHARED_DECAY = 2.0
ACTOR_DECAY = {"LSTMDNN": 0.4, "DNN": 1.0}
REWARD_LR_SCALE = 2.0
REWARD_WARM_UP_UPDATES = 10  # while batch normalization's moving statistics converge
REWARD_TRACE_DECAY = 0.5  # lambda; later bars' realized returns add more noise than information


class ActorCritic(Forecaster):
    """The A3C agent that trades one code per account."""

    untraced_settings = (*Forecaster.untraced_settings, "gamma", "entropy_weight")

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self._encode_features = compile_for_shapes(
            lambda features: ForwardPass(self.network)("chart", features),
            (None, None, spaces.feature_count),
        )
        encoding_size = self.network.get_layer("chart").outputs[0].shape[-1]
        self._predict_probabilities = compile_for_shapes(
            self._compute_probabilities, (None, encoding_size), (None, ACCOUNT_FEATURE_COUNT)
        )
        self._run_training_graph = compile_function(self._compute_gradient)

    def build_network(self) -> keras.Model:
        return build_actor_critic(
            self.settings.run.model, self.settings.network, self.spaces.feature_count
        )

    def get_shared_blocks(self) -> list[keras.Layer]:
        block_name = "chart" if self.settings.run.model == "LSTMDNN" else "trunk"
        return [self.network.get_layer(block_name)]

    def get_input_kernel(self) -> keras.Variable:
        return self.get_shared_blocks()[0].weights[0]

    def build_optimizer_schedule(
        self, initial_weights: np.ndarray, training_data: TrainingData, settings: Settings
    ) -> OptimizerSchedule:
        """Return the schedule for the objective of `training_data`.

        Under REWARD, every layer could overfit the noisy returns, so the actor decays faster too.
        A row-wise decay of the input kernel replaces the feature mask of FORECAST.
        """
        assert isinstance(training_data, SingleTrainingData)
        if training_data.objective == FORECAST:
            return super().build_optimizer_schedule(initial_weights, training_data, settings)
        anchoring = settings.network.anchoring
        schedule = self.regularize_shared_layers(
            initial_weights, training_data, settings, SHARED_DECAY * anchoring, relaxation=1.0
        )
        kernel = self.get_input_kernel()
        is_input = self.broadcast_per_variable(lambda weight: weight is kernel) > 0
        actor_weight_ids = set(map(id, self.network.get_layer("actor").weights))
        is_actor = self.broadcast_per_variable(lambda weight: id(weight) in actor_weight_ids)
        decay = schedule.decay + is_actor * ACTOR_DECAY[settings.run.model] * anchoring
        return replace(
            schedule,
            lr_scale=REWARD_LR_SCALE * np.where(is_input, 1, schedule.lr_scale),
            decay=np.where(is_input, INPUT_DECAY * anchoring, decay),
            decay_target=np.where(is_input, 0, schedule.decay_target),
            warm_up_updates=REWARD_WARM_UP_UPDATES,
            input_rows=np.flatnonzero(is_input).reshape(kernel.shape),
        )

    def start_run(
        self, training_data: SingleTrainingData, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.training_data = training_data
        self.rng = rng
        self.collector = RolloutCollector(training_data, settings, rng)
        self.lstm_states = self.create_zero_states(self.collector.segment_count)

    def compute_update(self) -> Update:
        training_data = self.training_data
        collector = self.collector
        is_truncated = self.sample_truncations(collector.segment_count, self.rng)
        is_reset = collector.start_rollout(is_truncated)
        targets = None
        if training_data.objective == FORECAST:
            targets = training_data.feature_selection.targets[collector.rows]
        hyperparameters = self.settings.learner.gamma, self.settings.actor_critic.entropy_weight
        gradient, statistics, lstm_states, metrics = self._run_training_graph(
            training_data.market_features.features[collector.rows],
            targets,
            collector.account_features[0],
            [state * ~is_reset[:, None] for state in self.lstm_states],
            sample_dropout_masks(self.network, collector.segment_count, self.rng),
            np.array(hyperparameters, np.float32),
        )
        self.lstm_states = [state.numpy() for state in lstm_states]
        rows = collector.rows[:-1]
        return Update(
            gradient.numpy(), statistics.numpy(), rows.size, len(np.unique(rows)), metrics
        )

    def _compute_probabilities(
        self, encoded: Tensor, account_features: Tensor, dropout_masks: DropoutMasks | None = None
    ) -> Tensor:
        """Return (N, actions) probabilities for `encoded` features and `account_features`."""
        forward = ForwardPass(self.network, dropout_masks)
        return tf.nn.softmax(forward("actor", apply_trunk(forward, encoded, account_features)))

    def _collect_rollout(
        self,
        encoded: Tensor,
        initial_account_features: Tensor,
        dropout_masks: DropoutMasks,
        forecasts: Tensor | None,
    ) -> Rollout:
        """Step the simulator inside the graph, so that the gradient reuses `encoded`."""
        account_shape = initial_account_features.shape

        # The graph is reused across runs, so these look up `self.collector` on each call.
        def step_simulator(probabilities: np.ndarray) -> np.ndarray:
            return self.collector.take_step(probabilities)

        def finish_rollout(_: np.ndarray, *forecasts: np.ndarray) -> list[np.ndarray]:
            return list(self.collector.finish_rollout(*forecasts))

        def take_step(t: Tensor, account_features: Tensor) -> tuple[Tensor, Tensor]:
            probabilities = self._compute_probabilities(encoded[t], account_features, dropout_masks)
            next_features = tf.numpy_function(step_simulator, [probabilities], tf.float32)
            return t + 1, tf.ensure_shape(next_features, account_features.shape)

        t_max = encoded.shape[0] - 1
        _, final_features = tf.while_loop(
            lambda t, _: t < t_max, take_step, (0, initial_account_features)
        )
        # The data dependency on `final_features` orders this call after the loop.
        inputs = [final_features] if forecasts is None else [final_features, forecasts[:-1]]
        dtypes = [tf.float32, tf.int32, tf.float32, tf.float32, tf.float32]
        shapes = [(t_max + 1, *account_shape)] + [(t_max, account_shape[0])] * 4
        arrays = tf.numpy_function(finish_rollout, inputs, dtypes)
        return Rollout(*map(tf.ensure_shape, arrays, shapes, strict=True))

    def _compute_gradient(
        self,
        features: Tensor,
        targets: Tensor | None,
        account_features: Tensor,
        lstm_states: list[Tensor],
        dropout_masks: DropoutMasks,
        hyperparameters: Tensor,
    ) -> tuple[Tensor, Tensor, list[Tensor], dict[str, Tensor]]:
        """Collect one rollout, and differentiate its A3C loss plus any forecast loss.

        Args:
            features: Market features, (T + 1, N, features).
            targets: Forecast targets, (T + 1, N). If given, only the forecast loss trains the
                shared layers. If None, the A3C loss trains the network end to end.
            account_features: The accounts' state before the first step, (N, account features).
            lstm_states: Each LSTM's initial cell and hidden state, (N, units).
            dropout_masks: Used both to act and to differentiate.
            hyperparameters: (gamma, entropy_weight).

        Returns:
            The flat gradient, the batch statistics, the next LSTM states and the metrics.
        """
        forward = ForwardPass(self.network, dropout_masks, lstm_states)
        gamma, entropy_weight = tf.unstack(hyperparameters)
        is_end_to_end = targets is None
        with tf.GradientTape() as tape:
            encoded = forward("chart", features)
            forecasts = None
            if not is_end_to_end:
                flat_account = tf.zeros((*features.shape[:2], ACCOUNT_FEATURE_COUNT))
                shared_output = (
                    encoded if self.lstm_layers else apply_trunk(forward, encoded, flat_account)
                )
                forecasts = forward("forecast", shared_output)[..., 0]
                encoded = tf.stop_gradient(encoded)
            with tape.stop_recording():
                rollout = self._collect_rollout(encoded, account_features, dropout_masks, forecasts)
            trunk_output = apply_trunk(forward, encoded, rollout.account_features)
            if not (is_end_to_end or self.lstm_layers):  # DNN's shared layers are its trunk
                trunk_output = tf.stop_gradient(trunk_output)
            log_policy = tf.nn.log_softmax(forward("actor", trunk_output)[:-1])
            values = forward("critic", trunk_output)[..., 0]
            trace_decay = REWARD_TRACE_DECAY if is_end_to_end else 1.0
            returns = losses.compute_lambda_returns(
                rollout.rewards, gamma, tf.stop_gradient(values), trace_decay
            )
            action_log_probabilities = losses.gather_action_values(log_policy, rollout.actions)
            metrics = losses.compute_actor_critic_losses(
                action_log_probabilities, returns - values[:-1], returns, values[:-1]
            )
            metrics["entropy"] = tf.reduce_mean(losses.compute_categorical_entropy(log_policy))
            loss = losses.compute_a3c_loss(
                metrics, self.settings.actor_critic.value_weight, entropy_weight
            )
            if forecasts is None:
                metrics["reward"] = tf.reduce_mean(rollout.rewards)
            else:
                errors = (targets - forecasts)[:-1, :, None]
                metrics["forecast_loss"] = losses.compute_centered_loss(
                    errors, tf.ones_like(errors)
                )
                loss += metrics["forecast_loss"]
        metrics["total_loss"] = loss
        metrics["policy_mismatch"] = tf.reduce_max(
            abs(tf.exp(action_log_probabilities) - rollout.action_probabilities)
        )
        metrics["exposure"] = tf.reduce_mean(abs(rollout.exposures))
        # The next segment starts at this one's last bar, so it needs the states before that bar.
        next_states = [states[-2] for states in forward.state_sequences]
        return (
            self.compute_flat_gradient(tape, loss),
            forward.compute_batch_statistics(),
            next_states,
            metrics,
        )

    def build_policy(self, market_features: MarketFeatures, rows: np.ndarray) -> Policy:
        def encode_rows(sequence_rows: np.ndarray) -> np.ndarray:
            return self._encode_features(
                market_features.features.take(sequence_rows, 0, mode="clip")
            )

        market_data = market_features.market_data
        first_rows = (
            market_features.first_rows[market_data.get_code_indices(rows)] + FEATURE_WARM_UP_BARS
        )
        dates = None if market_features.is_windowed or not self.lstm_layers else market_data.dates
        sequences = build_sequence_batches(
            rows, first_rows, self.warm_up_bars, dates, market_features.bar_seconds
        )
        return ActorCriticPolicy(self, rows, encode_sequences(sequences, encode_rows))


@dataclass
class ActorCriticPolicy:
    """The policy of `agent` on the sorted `rows`, whose market features are already `encoded`."""

    agent: ActorCritic
    rows: np.ndarray
    encoded: np.ndarray
    has_memory: bool = False

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
        row_indices = np.searchsorted(self.rows, accounts["row"].astype(self.rows.dtype))
        return self.agent._predict_probabilities(self.encoded[row_indices], account_features)
