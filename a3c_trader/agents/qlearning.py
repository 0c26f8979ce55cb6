"""Q-learning with experience replay, on the last 200 prices, the cash and the position."""

from dataclasses import dataclass

import numpy as np

from a3c_trader.agents import losses
from a3c_trader.agents.accounts import TrainingAccounts
from a3c_trader.agents.base import Agent, compile_for_shapes, compile_function, sample_actions
from a3c_trader.agents.types import MarketFeatures, Policy, SingleTrainingData, Spaces, Update
from a3c_trader.data.market_data import ROUNDING_TOLERANCE
from a3c_trader.environment import ACTION_COUNT
from a3c_trader.networks import Q_WINDOW_BARS, Tensor, build_q_network, keras, tf
from a3c_trader.preprocessing import BASE_FEATURE_COUNT, MAX_SCALED_VALUE, extract_windows
from a3c_trader.settings import Settings

GREEDY_PROBABILITY = 0.9  # 1 - epsilon
REPLAY_CAPACITY = 100_000  # transitions
MAX_EPISODE_BARS = 5000  # on a longer history, an episode starts at a random row
TRANSITION_DTYPE = np.dtype(
    [("row", int), ("account", "f4", 2), ("action", "i4"), ("reward", "f4"), ("after", "f4", 2)]
)


def compute_allocations(accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
    """Return the cash and the position value of N `accounts` as fractions of equity, (N, 2)."""
    cash_fractions = accounts["cash"] / np.maximum(accounts["equity"], ROUNDING_TOLERANCE)
    return np.c_[cash_fractions.clip(-2, 2), account_features[:, 0]].astype(np.float32)


def build_states(
    market_features: MarketFeatures, rows: np.ndarray, allocations: np.ndarray
) -> np.ndarray:
    """Return the Q-network's inputs at `rows`: scaled prices, `allocations` and custom features.

    A price that is `lag` bars old becomes (latest - price) / (|latest| * volatility * sqrt(lag)).
    """
    market_data = market_features.market_data
    code_indices = market_data.get_code_indices(rows)[:, None]
    first_rows = market_features.first_rows[code_indices]
    prices = extract_windows(market_data.close, rows, Q_WINDOW_BARS, first_rows)
    latest_prices = prices[:, -1:]
    lags = np.maximum(np.arange(Q_WINDOW_BARS)[::-1], 1)
    return_stds = market_features.volatility[code_indices] * np.sqrt(lags)
    z_scores = (latest_prices - prices) / np.maximum(np.abs(latest_prices) * return_stds, 1e-300)
    custom_features = market_features.features[rows, BASE_FEATURE_COUNT:]
    return np.concatenate(
        [z_scores.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE), allocations, custom_features],
        1,
        dtype=np.float32,
    )


class ExperienceReplay:
    """Accounts that repeat episodes on the training bars, and a ring buffer of transitions."""

    def __init__(self, accounts: TrainingAccounts) -> None:
        self.accounts = accounts
        self.buffer = np.zeros(REPLAY_CAPACITY, TRANSITION_DTYPE)
        self.transition_count = 0
        self.final_equities: list[float] = []
        # A partial first episode staggers the accounts over the bars. It is not reported.
        self.remaining_steps = np.minimum(accounts.count_remaining_steps(), MAX_EPISODE_BARS)
        self.is_full_episode = np.zeros(len(self.remaining_steps), bool)

    def add_transitions(self, transitions: np.ndarray) -> None:
        indices = (self.transition_count + np.arange(len(transitions))) % len(self.buffer)
        self.buffer[indices] = transitions
        self.transition_count += len(transitions)

    def sample_transitions(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        stored_count = min(self.transition_count, len(self.buffer))
        return self.buffer[rng.integers(stored_count, size=batch_size)]

    def advance_episodes(self) -> None:
        """Count one step, then record and reset each episode that is done."""
        accounts = self.accounts
        simulator = accounts.simulator
        self.remaining_steps -= 1
        is_done = (self.remaining_steps <= 0) | simulator["closed"]
        if is_done.any():
            self.final_equities += simulator["equity"][is_done & self.is_full_episode].tolist()
            accounts.restart_accounts(
                is_done, accounts.sample_start_rows(len(is_done), MAX_EPISODE_BARS)
            )
            episode_lengths = np.minimum(accounts.count_remaining_steps(), MAX_EPISODE_BARS)
            self.remaining_steps = np.where(is_done, episode_lengths, self.remaining_steps)
            self.is_full_episode |= is_done


@dataclass
class EpsilonGreedyPolicy:
    agent: QLearner
    market_features: MarketFeatures
    has_memory: bool = False

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
        allocations = compute_allocations(accounts, account_features)
        states = build_states(self.market_features, accounts["row"], allocations)
        one_hot_actions = np.eye(ACTION_COUNT)[self.agent.predict_q_values(states).argmax(1)]
        return GREEDY_PROBABILITY * one_hot_actions + (1 - GREEDY_PROBABILITY) / ACTION_COUNT


class QLearner(Agent):
    """The QLEARNING agent."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.predict_q_values = compile_for_shapes(self.network, self.network.input_shape)
        self._run_training_graph = compile_function(self._compute_gradient)

    def build_network(self) -> keras.Model:
        return build_q_network(self.spaces.feature_count - BASE_FEATURE_COUNT)

    def build_policy(self, market_features: MarketFeatures, rows: np.ndarray) -> Policy:
        return EpsilonGreedyPolicy(self, market_features)

    def start_run(
        self, training_data: SingleTrainingData, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.market_features = training_data.market_features
        self.rng = rng
        self.replay = ExperienceReplay(TrainingAccounts(training_data, settings, rng))

    def compute_update(self) -> Update:
        t_max = self.settings.learner.t_max
        policy = EpsilonGreedyPolicy(self, self.market_features)
        for _ in range(t_max):
            self.replay.add_transitions(self._collect_transitions(policy))
            self.replay.advance_episodes()

        step_count = t_max * len(self.replay.accounts.simulator)
        batch = self.replay.sample_transitions(self.rng, step_count)
        states = build_states(self.market_features, batch["row"], batch["account"])
        next_states = build_states(self.market_features, batch["row"] + 1, batch["after"])
        gradient, metrics = self._run_training_graph(
            states, batch["action"].copy(), batch["reward"].copy(), next_states
        )
        window_count = len(np.unique(batch["row"]))
        return Update(gradient.numpy(), np.zeros(0, np.float32), step_count, window_count, metrics)

    def _collect_transitions(self, policy: Policy) -> np.ndarray:
        """Step every account once with `policy`, and return the transitions."""
        accounts = self.replay.accounts
        observation = accounts.observe_accounts()
        transitions = np.zeros(len(accounts.simulator), TRANSITION_DTYPE)
        transitions["row"] = accounts.simulator["row"]
        transitions["account"] = compute_allocations(*observation)
        transitions["action"] = sample_actions(policy(*observation), self.rng)
        sizes = np.full(len(transitions), GREEDY_PROBABILITY)
        transitions["reward"] = accounts.compute_reward(accounts.step(transitions["action"], sizes))
        transitions["after"] = compute_allocations(*accounts.observe_accounts())
        return transitions

    def _compute_gradient(
        self, states: Tensor, actions: Tensor, rewards: Tensor, next_states: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Differentiate the Q-learning loss on a batch of transitions.

            loss = mean((r + gamma * max_a' Q(s', a') - Q(s, a))^2) / 2

        Args:
            states: s, (N, inputs).
            actions: a, (N,).
            rewards: r, (N,).
            next_states: s', (N, inputs).

        Returns:
            The flat gradient and the metrics.
        """
        next_q_values = self.network(next_states)
        with tf.GradientTape() as tape:
            q_values = self.network(states)
            td_errors = losses.compute_q_learning_errors(
                q_values, actions, rewards, self.settings.learner.gamma, next_q_values
            )
            loss = 0.5 * tf.reduce_mean(tf.square(td_errors))
        mean_max_q_value = tf.reduce_mean(tf.reduce_max(q_values, 1))
        return self.compute_flat_gradient(tape, loss), {
            "total_loss": loss,
            "best_value": mean_max_q_value,
        }

    def get_summary_fields(self) -> dict[str, dict[str, float]]:
        equities = self.replay.final_equities
        if not equities:
            return {}
        statistics = {"mean": float(np.mean(equities)), "deviation": float(np.std(equities))}
        return {"final_portfolio": {"passes": len(equities), **statistics}}
