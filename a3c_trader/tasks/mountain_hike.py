"""MountainHike: a POMDP of 2-D navigation from noisy position observations (Igl et al., 2018)."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from a3c_trader.settings.tasks import HikeSettings

DEFAULT_EPISODE_STEPS = 75
# One Gaussian per row: weight, mean x, mean y, standard deviation x, standard deviation y.
RIDGES = np.array(
    [(1, 0.5, 0.5, 0.75, 0.1), (0.8, 0, 0.2, 0.1, 0.75), (0.55, -0.375, -0.5, 0.75, 0.1)]
)


class HikeDynamics:
    """The transition, observation and reward functions, for positions of shape (..., 2)."""

    def __init__(self, max_episode_steps: int | None = None, **options: Any) -> None:
        self.settings = HikeSettings(**options)
        self.max_episode_steps = max_episode_steps or DEFAULT_EPISODE_STEPS
        max_action = self.settings.max_action_value
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = Box(-max_action, max_action, (2,), np.float64)

    def sample_initial_position(
        self, shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        return rng.normal(self.settings.starting_position, self.settings.starting_std, shape)

    def sample_observation(self, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.settings.box_scale * rng.normal(position, self.settings.observation_std)

    def is_in_goal(self, position: np.ndarray) -> np.ndarray:
        distance = np.linalg.norm(position - self.settings.goal_position, axis=-1)
        return distance < self.settings.goal_radius

    def compute_position_reward(self, position: np.ndarray) -> np.ndarray:
        """Return the reward at `position`, before the action cost."""
        settings = self.settings
        z_scores = (position[..., None, :] - RIDGES[:, 1:3]) / RIDGES[:, 3:]
        squared_distances = np.square(z_scores).sum(-1)
        ridge_height = (RIDGES[:, 0] * np.exp(-squared_distances / 2)).max(-1) / (0.45 * np.pi)
        penalty = settings.hill_height * (1 - ridge_height) ** settings.shaping_power
        reward = -0.5 - penalty + position.sum(-1) / 4
        is_outside = np.abs(position).max(-1) > 1
        reward = np.where(is_outside, settings.outside_box_cost * settings.hill_height, reward)
        if settings.goal_reward is None:
            return reward
        return np.where(self.is_in_goal(position), settings.goal_reward, reward)

    def sample_transition(
        self, position: np.ndarray, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next position, the reward, and whether the episode terminated in the goal.

        The norm of `action` is clipped to `max_action_value`, but its cost uses the unclipped norm.
        """
        settings = self.settings
        action_norm = np.linalg.norm(action, axis=-1)
        clip_factor = settings.max_action_value / np.maximum(action_norm, settings.max_action_value)
        position = rng.normal(position + action * clip_factor[..., None], settings.transition_std)
        reward = self.compute_position_reward(position) - settings.action_cost_factor * action_norm
        return position, reward, self.is_in_goal(position) & settings.goal_end


class MountainHike(gymnasium.Env[np.ndarray, np.ndarray]):
    """A single environment. `options` are the `HikeSettings` fields and `max_episode_steps`."""

    def __init__(self, **options: Any) -> None:
        self.dynamics = HikeDynamics(**options)
        self.observation_space = self.dynamics.observation_space
        self.action_space = self.dynamics.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        self.position = self.dynamics.sample_initial_position((2,), self.np_random)
        self.step_count = 0
        observation = self.dynamics.sample_observation(self.position, self.np_random)
        return observation, {"position": self.position.copy()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        self.position, reward, is_terminated = self.dynamics.sample_transition(
            self.position, np.asarray(action, float), self.np_random
        )
        self.step_count += 1
        is_truncated = self.step_count >= self.dynamics.max_episode_steps
        observation = self.dynamics.sample_observation(self.position, self.np_random)
        info: dict[str, object] = {"position": self.position.copy()}
        return observation, float(reward), bool(is_terminated), is_truncated, info


class MountainHikes(VectorEnv[Any, Any, Any]):
    """A vectorized `MountainHike`, which steps `num_envs` environments in one NumPy call."""

    metadata: ClassVar[dict[str, object]] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, num_envs: int, **options: Any) -> None:
        self.dynamics = HikeDynamics(**options)
        self.num_envs = num_envs
        self.single_observation_space = self.dynamics.observation_space
        self.single_action_space = self.dynamics.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        self.position = self.dynamics.sample_initial_position((self.num_envs, 2), self.np_random)
        self.step_counts = np.zeros(self.num_envs, int)
        self.is_done = np.zeros(self.num_envs, bool)
        return self.dynamics.sample_observation(self.position, self.np_random), {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, object]]:
        dynamics = self.dynamics
        rng = self.np_random
        is_active = ~self.is_done
        self.position, rewards, is_terminated = dynamics.sample_transition(
            self.position, actions, rng
        )
        reset_count = int(self.is_done.sum())
        self.position[self.is_done] = dynamics.sample_initial_position((reset_count, 2), rng)
        self.step_counts = (self.step_counts + 1) * is_active
        is_terminated = is_terminated & is_active
        is_truncated = self.step_counts >= dynamics.max_episode_steps
        self.is_done = is_terminated | is_truncated
        observations = dynamics.sample_observation(self.position, rng)
        return observations, rewards * is_active, is_terminated, is_truncated, {}
