"""Evaluation of an agent on a Gymnasium task."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from a3c_trader.tasks.task import GymEpisodes, GymTask

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent
    from a3c_trader.agents.recurrent import BeliefTracker

MAX_PARALLEL_EPISODES = 100
# Training seeds are below 2**31, so training, validation and test episodes are disjoint.
VALIDATION_SEED = 2**32
TEST_SEED = 2**33


def run_episodes(agent: Any, episodes: GymEpisodes) -> Iterator[tuple[BeliefTracker, np.ndarray]]:
    """Run the recurrent `agent` greedily for one episode in each environment of `episodes`.

    Yields the belief tracker and each episode's cumulative reward after every step.
    """
    from a3c_trader.agents.recurrent import BeliefTracker

    tracker = BeliefTracker(agent)
    episode_count = episodes.envs.num_envs
    actions = np.zeros(episode_count)
    returns = np.zeros(episode_count)
    is_active = np.ones(episode_count, bool)
    while is_active.any():
        step = episodes.step(actions, actions)
        tracker.select_actions(step, is_active)
        returns = returns + episodes.raw_rewards * is_active
        actions = tracker.actions
        is_active = is_active & ~step.is_done
        yield tracker, returns
    episodes.envs.close()


def evaluate_agent(
    agent: Agent, task: GymTask, seed: int
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Return each episode's return, and the last batch's observation prediction errors."""
    episode_count = task.settings.task.episodes
    batch_returns = []
    for start_index in range(0, episode_count, MAX_PARALLEL_EPISODES):
        batch_size = min(MAX_PARALLEL_EPISODES, episode_count - start_index)
        *_, (tracker, returns) = run_episodes(
            agent, task.create_episodes(batch_size, seed + start_index)
        )
        batch_returns.append(returns)
    return np.concatenate(batch_returns), tracker.errors
