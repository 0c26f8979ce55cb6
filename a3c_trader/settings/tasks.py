"""Gymnasium tasks, which replace a market."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from a3c_trader.settings.options import SettingGroup, declare_option

HIKE_NAMES = ("MountainHike", "MountainHike-v0")


@dataclass(frozen=True)
class TaskSettings(SettingGroup):
    title = "Gymnasium tasks"
    used_by = "task"
    is_inherited = True

    env: str | None = declare_option(
        None, "MountainHike or a Gymnasium id, for DVRL and GRU", is_common=True, is_fixed=True
    )
    entry_point: str | None = declare_option(
        None, "your own task: module:Class or file.py:Class", is_path=True
    )
    env_options: Mapping[str, Any] = declare_option({}, "the task's own arguments (config only)")
    observation_type: str = declare_option(
        "auto", "how to read observations", choices=("auto", "vector", "picture"), is_fixed=True
    )
    max_episode_steps: int | None = declare_option(
        None, "cut episodes here (default: the task's limit)", bounds=(1, 1e6)
    )
    p_blank: float = declare_option(0.0, "probability that an observation is zeroed", bounds=(0, 1))
    episodes: int = declare_option(100, "episodes in a test", bounds=(1, 10_000))

    @property
    def name(self) -> str | None:
        return self.env or self.entry_point

    @property
    def is_hike(self) -> bool:
        return self.env in HIKE_NAMES and not self.entry_point


@dataclass(frozen=True)
class HikeSettings(SettingGroup):
    title = "MountainHike"
    used_by = "hike"
    is_inherited = True

    transition_std: float = declare_option(0.025, "noise on each move", bounds=(0, 10))
    observation_std: float = declare_option(0.3, "noise on each observation", bounds=(0, 100))
    starting_position: tuple[float, ...] = declare_option((-0.85, -0.85), "mean start")
    starting_std: float = declare_option(0.1, "noise on the start", bounds=(0, 10))
    max_action_value: float = declare_option(0.05, "longest move", bounds=(1e-6, 10))
    action_cost_factor: float = declare_option(0.1, "cost of an action's length", bounds=(0, 1e3))
    goal_reward: float | None = declare_option(None, "reward inside the goal")
    goal_position: tuple[float, ...] = declare_option((0.7, 0.5), "centre of the goal")
    goal_radius: float = declare_option(0.1, "radius of the goal", bounds=(0, 10))
    goal_end: bool = declare_option(False, "the goal ends the episode")
    outside_box_cost: float = declare_option(-1.5, "value outside the box, in hill heights")
    shaping_power: float = declare_option(4.0, "steepness of the ridges", bounds=(0, 100))
    hill_height: float = declare_option(4.0, "height of the ridges", bounds=(0, 1e3))
    box_scale: float = declare_option(10.0, "scale of the observations", bounds=(1e-6, 1e6))

    def validate_values(self) -> None:
        self.validate_length("starting_position", 2)
        self.validate_length("goal_position", 2)
