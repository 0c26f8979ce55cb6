"""An adapter from Gymnasium to the recurrent agents: observation masking, resizing and scaling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector import VectorEnv

from a3c_trader.agents.types import Spaces, Step
from a3c_trader.preprocessing import MAX_SCALED_VALUE, Scaler
from a3c_trader.settings import Settings
from a3c_trader.tasks.factory import make_vector_env
from a3c_trader.utils import UserError

MAX_IMAGE_SIDE_PIXELS = 128  # Larger images are downsampled.
MIN_IMAGE_SIDE_PIXELS = 16  # observation_type "auto" treats smaller arrays as vectors.
CALIBRATION_EPISODES = 8
CALIBRATION_STEPS = 200


@dataclass(frozen=True)
class GymTask:
    """A Gymnasium environment's settings, spaces and normalization statistics."""

    settings: Settings
    spaces: Spaces
    scaler: Scaler  # Its columns are a vector observation's components, and then the reward.

    @classmethod
    def from_random_rollouts(cls, settings: Settings) -> GymTask:
        """Infer the environment's spaces, and fit the scaler on rollouts of a random policy."""
        envs = make_vector_env(settings, CALIBRATION_EPISODES)
        spaces = infer_spaces(envs, settings)
        envs.reset(seed=settings.run.seed)
        envs.action_space.seed(settings.run.seed)
        samples = []
        for _ in range(CALIBRATION_STEPS):
            observations, rewards, *_ = envs.step(envs.action_space.sample())
            if spaces.is_image:
                samples.append(rewards[:, None])
            else:
                samples.append(np.c_[observations.reshape(len(rewards), -1), rewards])
        envs.close()
        if not np.isfinite(samples).all():
            raise UserError(
                f"{settings.task.name} returned an observation or a reward that is not finite. "
                "Correct the environment."
            )
        return cls(settings, spaces, Scaler.fit(samples))

    def create_episodes(
        self, episode_count: int, seed: int, is_rendered: bool = False
    ) -> GymEpisodes:
        """Return `episode_count` parallel environments, which the first step resets with `seed`."""
        envs = make_vector_env(self.settings, episode_count, is_rendered)
        if infer_spaces(envs, self.settings) != self.spaces:
            raise UserError(
                f"The observation or action space of {self.settings.task.name} differs from the "
                "model's. Train a new model."
            )
        return GymEpisodes(self, envs, seed)


def compute_downsampling_factor(shape: tuple[int, ...]) -> int:
    """Return the smallest integer divisor that fits `shape` within `MAX_IMAGE_SIDE_PIXELS`."""
    return math.ceil(max(shape[:2]) / MAX_IMAGE_SIDE_PIXELS)


def infer_spaces(envs: VectorEnv[Any, Any, Any], settings: Settings) -> Spaces:
    """Return the action size of `envs`, and its observation shape once flattened or downsampled."""
    shape = envs.single_observation_space.shape or ()
    observation_type = settings.task.observation_type
    has_image_rank = len(shape) in (2, 3)
    if observation_type == "picture" and not has_image_rank:
        raise UserError(
            f"Observations of shape {shape} are not images. Use observation_type vector."
        )
    has_image_shape = has_image_rank and min(shape[:2]) >= MIN_IMAGE_SIDE_PIXELS
    observation_shape: tuple[int, ...] = (math.prod(shape),)
    if observation_type == "picture" or (observation_type == "auto" and has_image_shape):
        factor = compute_downsampling_factor(shape)
        observation_shape = (shape[0] // factor, shape[1] // factor, math.prod(shape[2:]))
    action_space = envs.single_action_space
    if isinstance(action_space, gym_spaces.Discrete):
        return Spaces(observation_shape, int(action_space.n))
    if isinstance(action_space, gym_spaces.Box):
        return Spaces(observation_shape, math.prod(action_space.shape), is_continuous=True)
    raise UserError(f"The task's action space is {action_space}. Make it Discrete or Box.")


class GymEpisodes:
    """A vector environment that implements the `Episodes` protocol."""

    def __init__(self, task: GymTask, envs: VectorEnv[Any, Any, Any], seed: int) -> None:
        self.task = task
        self.envs = envs
        self.reset_seed: int | None = seed  # None after the first step
        self.rng = np.random.default_rng([seed, 1])
        # Training rewards are not centered: a shift would change the value of ending an episode.
        reward_rms = math.hypot(task.scaler.mean[-1], task.scaler.std[-1])
        self.reward_scale = math.sqrt(1 - task.settings.learner.gamma) / reward_rms
        self.is_done = np.ones(envs.num_envs, bool)

    def step(self, actions: np.ndarray, sizes: np.ndarray) -> Step:
        """Step every environment, or reset them all on the first call.

        Continuous `actions` are in [-1, 1]. `sizes` applies only to trading, and is ignored.
        """
        task = self.task
        env_count = self.envs.num_envs
        if self.reset_seed is not None:
            raw_observations, _ = self.envs.reset(seed=self.reset_seed)
            self.reset_seed = None
            self.raw_rewards = np.zeros(env_count)
            is_terminated = is_truncated = np.zeros(env_count, bool)
        else:
            raw_observations, self.raw_rewards, is_terminated, is_truncated, _ = self.envs.step(
                self._convert_actions(actions)
            )
        if task.settings.task.p_blank:
            raw_observations = raw_observations.copy()
            raw_observations[self.rng.random(env_count) < task.settings.task.p_blank] = 0
        self.raw_observations = raw_observations
        if task.spaces.is_image:
            observations = self._preprocess_images(raw_observations)
            scaled_values = task.scaler.transform(self.raw_rewards[:, None])
        else:
            raw_values = np.c_[raw_observations.reshape(env_count, -1), self.raw_rewards]
            scaled_values = task.scaler.transform(raw_values)
            observations = scaled_values[:, :-1]
        observed_rewards = scaled_values[:, -1] * ~self.is_done
        self.is_done = is_terminated | is_truncated
        training_rewards = (self.raw_rewards * self.reward_scale).clip(
            -MAX_SCALED_VALUE, MAX_SCALED_VALUE
        )
        return Step(observations, observed_rewards, training_rewards, is_terminated, self.is_done)

    def _convert_actions(self, actions: np.ndarray) -> np.ndarray:
        """Map the agent's `actions` to the environment's action space."""
        space: Any = self.envs.single_action_space
        if not self.task.spaces.is_continuous:
            return actions + space.start
        actions = actions.reshape(-1, *space.shape)
        if space.is_bounded():
            actions = space.low + (actions + 1) / 2 * (space.high - space.low)
        return actions.clip(space.low, space.high).astype(space.dtype)

    def _preprocess_images(self, images: np.ndarray) -> np.ndarray:
        """Downsample `images` by average pooling, and scale them to [0, 1]."""
        height, width, channel_count = self.task.spaces.observation_shape
        factor = compute_downsampling_factor(images.shape[1:])
        cropped_images = images[:, : height * factor, : width * factor]
        blocks = cropped_images.reshape(-1, height, factor, width, factor, channel_count)
        space = self.envs.single_observation_space
        assert isinstance(space, gym_spaces.Box)
        low, high = (
            (float(space.low.min()), float(space.high.max())) if space.is_bounded() else (0, 1)
        )
        return ((blocks.mean((2, 4), dtype=np.float32) - low) / (high - low)).clip(0, 1)
