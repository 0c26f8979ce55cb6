"""Videos of an agent's episode on a Gymnasium task."""

import importlib.util
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
from matplotlib.figure import Figure

from a3c_trader.plotting import RED, rasterize_figure, use_plot_style
from a3c_trader.report import video
from a3c_trader.tasks.episodes import run_episodes
from a3c_trader.tasks.mountain_hike import MountainHikes
from a3c_trader.tasks.task import GymEpisodes
from a3c_trader.utils import format_install_hint

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent
    from a3c_trader.agents.recurrent import BeliefTracker

log = logging.getLogger("a3c_trader")

MAX_VIDEO_FRAMES = 1000
MAX_PLOTTED_COMPONENTS = 64  # of a vector observation
AXIS_LIMITS = (-1.2, 1.2)  # slightly wider than MountainHike's box, which spans -1 to 1

# Returns an RGB frame of the first environment's current state.
type FrameRenderer = Callable[[BeliefTracker], np.ndarray]


def record_episode(agent: Agent, episodes: GymEpisodes, path: Path) -> None:
    """Write a video of one episode to `path`, or log a warning if the `video` extra is missing."""
    if not importlib.util.find_spec("imageio_ffmpeg"):
        log.warning(
            f"No video was recorded, because the 'video' extra is missing. "
            f"{format_install_hint('video')}"
        )
        return

    def generate_frames() -> Iterator[np.ndarray]:
        renderer = None
        for tracker, _ in islice(run_episodes(agent, episodes), MAX_VIDEO_FRAMES):
            # An environment can render only after the first step has reset it.
            renderer = renderer or create_renderer(episodes)
            yield renderer(tracker)

    with use_plot_style():
        video.write_video(path, generate_frames())


def create_renderer(episodes: GymEpisodes) -> FrameRenderer:
    """Return a renderer of the environment if it supports one, or else of the observations."""
    if isinstance(episodes.envs, MountainHikes):
        return HikeRenderer(episodes, episodes.envs)
    try:
        if episodes.envs.render_mode == "rgb_array" and episodes.envs.render():
            return lambda _: np.array(episodes.envs.render())[0]
    except gymnasium.error.DependencyNotInstalled:
        pass
    observation_shape = episodes.task.spaces.observation_shape
    if episodes.task.spaces.is_image:
        return lambda tracker: convert_to_rgb(
            tracker.last_observation[0].reshape(observation_shape)
        )
    figure = Figure(figsize=(5, 3.2), dpi=90, layout="constrained")
    axes = figure.subplots()
    bars = axes.bar(range(min(observation_shape[0], MAX_PLOTTED_COMPONENTS)), 0)
    axes.set(ylim=(-5, 5), title="What the agent observes, scaled")

    def render_observation(tracker: BeliefTracker) -> np.ndarray:
        for bar, value in zip(bars, tracker.last_observation[0], strict=False):
            bar.set_height(value)
        return rasterize_figure(figure)

    return render_observation


def convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert `image` from [0, 1] to uint8 RGB, in grayscale unless it has three channels."""
    rgb_image = image if image.shape[-1] == 3 else image.mean(-1, keepdims=True).repeat(3, -1)
    return (255 * rgb_image).astype(np.uint8)


class HikeRenderer:
    """A renderer of the reward map, the true position, and each DVRL particle's prediction."""

    def __init__(self, episodes: GymEpisodes, envs: MountainHikes) -> None:
        self.episodes = episodes
        self.envs = envs
        self.trajectory: list[np.ndarray] = []
        self.figure = Figure(figsize=(6, 5.4), dpi=100)
        axes = self.figure.subplots()
        self.figure.subplots_adjust(0.08, 0.14, 0.98, 0.93)
        coordinates = np.linspace(*AXIS_LIMITS, 240)
        rewards = envs.dynamics.compute_position_reward(
            np.stack(np.meshgrid(coordinates, coordinates), -1)
        )
        image = axes.imshow(rewards, origin="lower", extent=(*AXIS_LIMITS, *AXIS_LIMITS))
        self.figure.colorbar(image, label="Reward")
        (self.trajectory_line,) = axes.plot([], [], color="white", linewidth=0.8)
        (self.observation_marker,) = axes.plot([], [], "x", color="black", label="Observation")
        self.particle_markers = axes.scatter(
            [], [], color=RED, alpha=0.7, label="Particles, by weight"
        )
        (self.position_marker,) = axes.plot(
            [], [], "o", color="white", mec="black", ms=9, label="True position"
        )
        axes.set(xlim=AXIS_LIMITS, ylim=AXIS_LIMITS)
        axes.grid(False)
        self.figure.legend(loc="lower center", ncols=3)
        self.title = axes.set_title("")

    def __call__(self, tracker: BeliefTracker) -> np.ndarray:
        box_scale = self.envs.dynamics.settings.box_scale
        scaler = self.episodes.task.scaler
        self.trajectory.append(self.envs.position[0].copy())
        step_index = len(self.trajectory) - 1
        self.trajectory_line.set_data(*np.transpose(self.trajectory))
        self.position_marker.set_data(*self.trajectory[-1][:, None])
        self.observation_marker.set_data(*self.episodes.raw_observations[0][:, None] / box_scale)
        if tracker.predicted_observations is not None and step_index > 0:
            predictions = (
                tracker.predicted_observations.numpy()[0] * scaler.std[:2] + scaler.mean[:2]
            )
            self.particle_markers.set_offsets(predictions / box_scale)
            self.particle_markers.set_sizes(5 + 250 * tracker.weights[0])
        self.title.set_text(f"Step {step_index}, reward {self.episodes.raw_rewards[0]:.2f}")
        return rasterize_figure(self.figure)
