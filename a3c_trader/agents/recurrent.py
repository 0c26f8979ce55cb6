"""DVRL and GRU: actor-critics with a recurrent belief state, for markets and Gymnasium tasks.

In shapes, T is steps, N is episodes, and K is particles.
"""

from typing import Any, NamedTuple

import numpy as np

from a3c_trader.agents import losses
from a3c_trader.agents.accounts import TradingEpisodes, TrainingAccounts, build_observation
from a3c_trader.agents.base import Agent, compile_function, sample_actions
from a3c_trader.agents.belief_networks import DvrlNetwork, GruNetwork, NetworkConfig, StepInput
from a3c_trader.agents.particles import Belief
from a3c_trader.agents.types import (
    Episodes,
    MarketFeatures,
    Policy,
    SingleTrainingData,
    Spaces,
    Step,
    Update,
)
from a3c_trader.networks import Tensor, keras, tf
from a3c_trader.settings import Settings


class Transition(NamedTuple):
    """One step in each of N episodes."""

    actions: np.ndarray
    is_valid: np.ndarray  # false if the step only reset the episode
    rewards: np.ndarray
    is_nonterminal: np.ndarray
    is_continuing: np.ndarray  # neither terminated nor truncated


class RolloutState:
    """A batch of episodes in progress, with the agent's belief in each."""

    def __init__(self, environment: Episodes, belief: Belief) -> None:
        self.environment = environment
        self.belief = belief
        self.is_done = np.ones(len(belief.hidden_state), bool)  # the first step resets them all


class RecurrentAgent(Agent):
    """The DVRL and GRU agents."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.has_generative_model = settings.run.model == "DVRL"
        self.particle_count = settings.belief.particles if self.has_generative_model else 1
        self._run_training_graph = compile_function(self._compute_gradient)
        self.run_inference_graph = tf.function(
            self._infer_step, autograph=False, reduce_retracing=True
        )

    def build_network(self) -> keras.Model:
        belief_settings = self.settings.belief
        config: NetworkConfig = {
            "observation": self.spaces.observation_shape,
            "actions": self.spaces.action_count,
            "continuous": self.spaces.is_continuous,
            "h_dim": belief_settings.h_dim,
            "z_dim": belief_settings.z_dim,
            "action_encoding": belief_settings.action_encoding,
            "cnn_channels": belief_settings.cnn_channels,
            "observe_reward": belief_settings.observe_reward,
        }
        network_class = DvrlNetwork if self.settings.run.model == "DVRL" else GruNetwork
        return network_class(config)

    def sample_noise(
        self, rng: np.random.Generator, *batch_shape: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return normal noise for the proposal, and uniform noise for the resampling.

        Their shapes are (*`batch_shape`, K, z_dim) and (*`batch_shape`, 1).
        """
        latent_shape = (*batch_shape, self.particle_count, self.settings.belief.z_dim)
        normal_noise = rng.standard_normal(latent_shape, np.float32)
        return normal_noise, rng.random((*batch_shape, 1), np.float32)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return `actions` clipped to [-1, 1] if they are continuous, or else one-hot encoded."""
        if self.spaces.is_continuous:
            return actions.clip(-1, 1)
        return np.eye(self.spaces.action_count, dtype=np.float32)[actions]

    def _apply_actor(self, belief_summary: Tensor) -> Tensor:
        """Return the action probabilities at `belief_summary`, or the mean action in [-1, 1]."""
        output = self.network.actor(belief_summary)
        return tf.tanh(output) if self.spaces.is_continuous else tf.nn.softmax(output)

    def _update_belief(
        self,
        belief: Belief,
        step_input: StepInput,
        state_mask: Tensor,
        normal_noise: Tensor,
        uniform_noise: Tensor,
    ) -> tuple[Belief, Tensor]:
        """Return `belief` after `step_input`, and the step's ELBO.

        Where `state_mask` (N,) is 0 an episode starts, so its state and previous action are zeroed.
        """
        belief = Belief(belief.hidden_state * state_mask[:, None, None], belief.log_weights)
        previous_action = step_input.previous_action * state_mask[:, None]
        step_input = step_input._replace(previous_action=previous_action)
        return self.network.update_belief(belief, step_input, normal_noise, uniform_noise)

    def _infer_step(
        self, belief: Belief, step_input: StepInput, state_mask: Tensor, *noise: Tensor
    ) -> tuple[Belief, Tensor, Tensor | None]:
        """Return `belief` after `step_input`, the actor's output, and the predicted observations.

        The predictions are those of the particles before the update, or None for a GRU.
        """
        predictions = None
        if self.has_generative_model:
            predictions = self.network.predict_observation(belief, step_input)
        belief, _ = self._update_belief(belief, step_input, state_mask, *noise)
        return belief, self._apply_actor(self.network.summarize_belief(belief)), predictions

    def build_policy(self, market_features: MarketFeatures, rows: np.ndarray) -> Policy:
        return BeliefPolicy(self, market_features)

    def get_input_kernel(self) -> keras.Variable:
        return self.network.encoder.weights[0]

    def start_run(self, training_data: Any, settings: Settings, rng: np.random.Generator) -> None:
        self.rng = rng
        episode_count = settings.learner.segments
        if isinstance(training_data, SingleTrainingData):
            environment: Episodes = TradingEpisodes(TrainingAccounts(training_data, settings, rng))
        else:
            environment = training_data.create_episodes(episode_count, int(rng.integers(2**31)))
        belief = self.network.create_initial_belief(episode_count, self.particle_count)
        self.rollout_state = RolloutState(environment, belief)

    def compute_update(self) -> Update:
        state = self.rollout_state
        self.transitions: list[Transition] = []
        noise = self.sample_noise(self.rng, self.settings.learner.t_max, len(state.is_done))
        self.environment_error: Exception | None = None
        try:
            gradient, state.belief, metrics = self._run_training_graph(state.belief, *noise)
        except tf.errors.OpError as error:
            raise self.environment_error or error from None
        step_count = int(sum(transition.is_valid.sum() for transition in self.transitions))
        return Update(gradient.numpy(), np.zeros(0, np.float32), step_count, step_count, metrics)

    def _step_environment(
        self, actor_output: np.ndarray, action_std: np.ndarray
    ) -> list[np.ndarray]:
        """Sample actions from `actor_output`, step the environment, and record the transition.

        The graph calls this once per step. `action_std` applies only to continuous actions.
        Returns the fields of the next `StepInput`, and then the state mask.
        """
        state = self.rollout_state
        if self.spaces.is_continuous:
            noise = self.rng.standard_normal(actor_output.shape, np.float32)
            actions = actor_output + action_std * noise
            order_sizes = np.ones(len(actor_output))
        else:
            actions = sample_actions(actor_output, self.rng)
            order_sizes = actor_output[np.arange(len(actor_output)), actions]
        try:
            step = state.environment.step(actions, order_sizes)
        except Exception as error:  # saved, because TensorFlow replaces it with an OpError
            self.environment_error = error
            raise
        is_valid = ~state.is_done
        state.is_done = step.is_done
        self.transitions.append(
            Transition(actions, is_valid, step.training_reward, ~step.is_terminated, ~step.is_done)
        )
        outputs = step.observation, step.reward, self.encode_actions(actions), is_valid
        return [np.asarray(output, np.float32) for output in outputs]

    def _stack_transitions(self, _: np.ndarray) -> list[np.ndarray]:
        """Return each field of the recorded transitions as a float32 array of (T, N, ...)."""
        return [np.array(column, np.float32) for column in zip(*self.transitions, strict=True)]

    def _collect_rollout(
        self, belief: Belief, normal_noise: Tensor, uniform_noise: Tensor
    ) -> tuple[Belief, Tensor, Tensor]:
        """Run T steps from `belief`, with one row of `normal_noise` and `uniform_noise` for each.

        Returns the final belief, the (T + 1, N, h_dim) belief summaries, and the summed ELBO.
        """
        network = self.network
        t_max = self.settings.learner.t_max
        episode_count = belief.hidden_state.shape[0]
        action_std = tf.exp(network.log_deviation) if self.spaces.is_continuous else tf.zeros(0)
        output_shapes = (
            (episode_count, *self.spaces.observation_shape),
            (episode_count,),
            (episode_count, self.spaces.action_count),
            (episode_count,),
        )

        def take_step(
            t: Tensor, belief: Belief, summaries: tf.TensorArray, elbo_sum: Tensor
        ) -> tuple[Tensor, Belief, tf.TensorArray, Tensor]:
            summary = network.summarize_belief(belief)
            inputs = [tf.stop_gradient(self._apply_actor(summary)), tf.stop_gradient(action_std)]
            outputs = tf.numpy_function(self._step_environment, inputs, [tf.float32] * 4)
            shaped_outputs = map(tf.ensure_shape, outputs, output_shapes, strict=True)
            *input_fields, state_mask = map(tf.stop_gradient, shaped_outputs)
            next_belief, elbo = self._update_belief(
                belief, StepInput(*input_fields), state_mask, normal_noise[t], uniform_noise[t]
            )
            next_belief = Belief(
                tf.ensure_shape(next_belief.hidden_state, belief.hidden_state.shape),
                tf.ensure_shape(next_belief.log_weights, belief.log_weights.shape),
            )
            return t + 1, next_belief, summaries.write(t, summary), elbo_sum + tf.reduce_mean(elbo)

        _, belief, summaries, elbo_sum = tf.while_loop(
            lambda t, *_: t < t_max,
            take_step,
            (0, belief, tf.TensorArray(tf.float32, t_max + 1), 0.0),
            parallel_iterations=1,
            maximum_iterations=t_max,
        )
        return belief, summaries.write(t_max, network.summarize_belief(belief)).stack(), elbo_sum

    def _compute_gradient(
        self, belief: Belief, normal_noise: Tensor, uniform_noise: Tensor
    ) -> tuple[Tensor, Belief, dict[str, Tensor]]:
        """Collect one rollout, and differentiate its loss with standardized advantages.

            loss = A3C loss - elbo_weight * mean(ELBO)

        Args:
            belief: The belief before the first step.
            normal_noise: For the proposal, (T, N, K, z_dim).
            uniform_noise: For the resampling, (T, N, 1).

        Returns:
            The flat gradient, the final belief and the metrics.
        """
        settings = self.settings
        t_max = settings.learner.t_max
        episode_count = belief.hidden_state.shape[0]
        with tf.GradientTape() as tape:
            belief, summaries, elbo_sum = self._collect_rollout(belief, normal_noise, uniform_noise)
            # The data dependency on `elbo_sum` orders this call after the rollout.
            actions, *columns = tf.numpy_function(
                self._stack_transitions, [tf.stop_gradient(elbo_sum)], [tf.float32] * 5
            )
            actions = tf.reshape(actions, (t_max, episode_count, -1))
            step_mask, rewards, bootstrap_mask, trace_mask = (
                tf.reshape(column, (t_max, episode_count)) for column in columns
            )
            flat_summaries = tf.reshape(summaries, (-1, settings.belief.h_dim))
            critic_inputs = (
                tf.stop_gradient(flat_summaries) if settings.belief.detach_v else flat_summaries
            )
            values = tf.reshape(self.network.critic(critic_inputs), (t_max + 1, episode_count))
            actor_output = tf.reshape(
                self._apply_actor(flat_summaries[:-episode_count]), (t_max, episode_count, -1)
            )
            action_log_probabilities, entropy = self._evaluate_actions(actor_output, actions)

            returns = losses.compute_lambda_returns(
                rewards, settings.learner.gamma * bootstrap_mask, values, trace_mask
            )
            advantages = (returns - values[:-1]) * step_mask
            advantages -= tf.reduce_mean(advantages)
            advantages /= tf.math.reduce_std(advantages) + 1e-6
            metrics = losses.compute_actor_critic_losses(
                action_log_probabilities, advantages, returns, values[:-1], step_mask
            )
            metrics |= {"entropy": entropy, "reward": tf.reduce_mean(rewards)}
            loss = losses.compute_a3c_loss(
                metrics, settings.actor_critic.value_weight, settings.actor_critic.entropy_weight
            )
            if self.has_generative_model:
                metrics["elbo"] = elbo_sum / t_max
                loss -= settings.belief.elbo_weight * metrics["elbo"]
        return self.compute_flat_gradient(tape, loss), belief, metrics | {"total_loss": loss}

    def _evaluate_actions(self, actor_output: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of `actions` under `actor_output`, and the mean entropy."""
        if self.spaces.is_continuous:
            action_std = tf.exp(self.network.log_deviation)
            entropy = tf.reduce_sum(0.5 * tf.math.log(2 * np.pi * np.e * action_std**2))
            return losses.compute_gaussian_log_density(actions, actor_output, action_std), entropy
        log_policy = tf.math.log(actor_output + 1e-12)
        action_indices = tf.cast(actions[..., 0], tf.int32)
        log_probabilities = losses.gather_action_values(log_policy, action_indices)
        return log_probabilities, tf.reduce_mean(losses.compute_categorical_entropy(log_policy))


class BeliefTracker:
    """The beliefs of an agent that acts greedily in a batch of episodes, without training."""

    def __init__(self, agent: RecurrentAgent) -> None:
        self.agent = agent
        self.rng = np.random.default_rng(0)
        self.belief: Belief | None = None
        # Each step's mean squared errors in predicting the observation: those of the model, and of
        # a persistence forecast, which repeats the previous observation.
        self.errors: list[tuple[float, float]] = []

    def select_actions(self, step: Step, is_active: np.ndarray | None = None) -> np.ndarray:
        """Update the beliefs with `step`, and return the action probabilities or mean actions.

        Stores the greedy actions in `actions`. If `is_active` (N,) is given, only those episodes
        contribute to `errors`.
        """
        agent = self.agent
        episode_count = len(step.reward)
        state_mask = np.full(episode_count, self.belief is not None, np.float32)
        if self.belief is None:
            self.belief = agent.network.create_initial_belief(episode_count, agent.particle_count)
            self.previous_actions = np.zeros((episode_count, agent.spaces.action_count), np.float32)
        self.weights = np.exp(self.belief.log_weights.numpy())
        reward = step.reward.astype(np.float32)
        step_input = StepInput(step.observation, reward, self.previous_actions)
        self.belief, actor_output, self.predicted_observations = agent.run_inference_graph(
            self.belief, step_input, state_mask, *agent.sample_noise(self.rng, episode_count)
        )
        observation = step.observation.reshape(episode_count, -1)
        if self.predicted_observations is not None and state_mask.any():
            prediction = np.einsum("nk,nkd->nd", self.weights, self.predicted_observations.numpy())
            squared_errors = np.square(
                [prediction - observation, self.last_observation - observation]
            )
            episode_selector = slice(None) if is_active is None else is_active
            model_error, persistence_error = squared_errors[:, episode_selector].mean((1, 2))
            self.errors.append((float(model_error), float(persistence_error)))
        self.last_observation: np.ndarray = observation
        actor_output = actor_output.numpy()
        self.actions = actor_output if agent.spaces.is_continuous else actor_output.argmax(1)
        self.previous_actions = agent.encode_actions(self.actions)
        return actor_output


class BeliefPolicy(BeliefTracker):
    """A recurrent policy. It assumes that the accounts take its greedy action at every bar."""

    has_memory = True

    def __init__(self, agent: RecurrentAgent, market_features: MarketFeatures) -> None:
        super().__init__(agent)
        self.market_features = market_features

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
        observation, reward = build_observation(self.market_features, accounts, account_features)
        is_done = np.zeros(len(reward), bool)
        return self.select_actions(Step(observation, reward, reward, is_done, is_done))
