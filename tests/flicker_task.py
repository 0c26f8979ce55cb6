"""Small custom Gymnasium tasks, which the tests load through `entry_point`."""

import gymnasium
import numpy as np

CUE_FRAME_COUNT = 3
EPISODE_STEP_COUNT = 5
MAX_FINITE_REWARD_STEPS = 250  # more than the random rollouts that precede training


class Recall(gymnasium.Env):
    """A memory task: a square is on the left or right in the first three frames, and then absent.

    The reward is 1 if the fifth action is the square's side, and otherwise 0.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.step_index = 0
        return self.render_observation(), {}

    def step(self, action):
        self.step_index += 1
        is_done = self.step_index == EPISODE_STEP_COUNT
        reward = float(is_done and action == self.side)
        return self.render_observation(), reward, is_done, False, {}

    def render_observation(self):
        image = np.zeros((16, 16), np.uint8)
        if self.step_index < CUE_FRAME_COUNT:
            image[4:12, 8 * self.side : 8 * self.side + 8] = 255
        return image


class NanReward(Recall):
    """A `Recall` task whose reward is NaN after `MAX_FINITE_REWARD_STEPS` steps."""

    total_step_count = 0

    def step(self, action):
        self.total_step_count += 1
        image, reward, terminated, truncated, info = super().step(action)
        if self.total_step_count > MAX_FINITE_REWARD_STEPS:
            reward = np.nan
        return image, reward, terminated, truncated, info
