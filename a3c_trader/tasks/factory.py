"""Construction of Gymnasium environments from settings."""

import contextlib
import functools
import importlib
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv, VectorEnv

from a3c_trader.settings import Settings
from a3c_trader.settings.tasks import TaskSettings
from a3c_trader.tasks.mountain_hike import MountainHikes
from a3c_trader.utils import UserError, format_suggestion, import_extra

DEFAULT_MAX_EPISODE_STEPS = 10_000  # for an environment that declares no limit
# Environments in these packages treat their options as data. Any other environment might import
# a module that an option names.
TRUSTED_ENTRY_POINT_PREFIXES = (
    "gymnasium.envs.toy_text.",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.box2d.",
)


def find_unsafe_settings(settings: TaskSettings) -> list[str]:
    """Return the names of the `settings` that could make the environment run arbitrary code."""
    env_id = settings.env or ""
    spec = gymnasium.registry.get(env_id)
    is_builtin = spec is not None and str(spec.entry_point).startswith(TRUSTED_ENTRY_POINT_PREFIXES)
    is_trusted = (is_atari(env_id) or is_builtin) and not settings.entry_point
    is_unsafe_by_name = {
        "entry_point": bool(settings.entry_point),
        # Gymnasium imports the module in an id of the form module:Id.
        "env": ":" in env_id.removeprefix("a3c_trader.tasks:"),
        "env_options": not is_trusted and not all(map(is_numeric, settings.env_options.values())),
    }
    return [name for name, is_unsafe in is_unsafe_by_name.items() if is_unsafe]


def is_numeric(value: object) -> bool:
    """Return whether `value` is a number, a boolean, or a possibly nested list of them."""
    if isinstance(value, list):
        return all(map(is_numeric, value))
    return isinstance(value, int | float)


def is_atari(env_id: str) -> bool:
    return ":" not in env_id and (env_id.startswith("ALE/") or "NoFrameskip" in env_id)


def make_vector_env(
    settings: Settings, env_count: int, is_rendered: bool = False
) -> VectorEnv[Any, Any, Any]:
    if settings.task.is_hike:
        if settings.task.env_options:
            raise UserError("MountainHike's settings go above [env_options], not under it.")
        max_steps = settings.task.max_episode_steps
        return MountainHikes(env_count, **vars(settings.hike), max_episode_steps=max_steps)
    return SyncVectorEnv([lambda: make_env(settings.task, is_rendered)] * env_count)


def make_env(settings: TaskSettings, is_rendered: bool) -> gymnasium.Env[Any, Any]:
    """Return one environment, wrapped to have a step limit and a Box observation space.

    If `is_rendered`, its render mode is "rgb_array" where the environment supports that.
    """
    options = dict(settings.env_options)
    max_steps = settings.max_episode_steps
    constructor: Callable[..., Any]
    if settings.entry_point:
        constructor = load_entry_point(settings.entry_point)
    else:
        env_id = settings.env or ""
        if not re.fullmatch(r"(\w[\w.]*:)?[^:]+", env_id):
            raise UserError(f"Write --env as Id or module:Id, not {env_id!r}.")
        if is_atari(env_id.rpartition(":")[2]):
            ale = import_extra("ale_py", "atari")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
            options.setdefault("obs_type", "grayscale")
        constructor = functools.partial(gymnasium.make, env_id, max_episode_steps=max_steps)
    try:
        env = constructor(**options)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        hint = format_suggestion(settings.env or "", ["MountainHike"]) or " Check --env."
        raise UserError(
            f"Cannot make {settings.name}: {str(error).splitlines()[0]}{hint}"
        ) from None
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise UserError(f"Cannot make {settings.name}: {cause}. Check [env_options].") from None
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"{settings.name} is not a gymnasium.Env. Derive your class from it.")
    if is_rendered and "rgb_array" in env.metadata.get("render_modes", ()):
        options["render_mode"] = "rgb_array"
        with contextlib.suppress(TypeError):  # The constructor might not accept render_mode.
            env = constructor(**options)
    if not (env.spec and env.spec.max_episode_steps):
        env = wrappers.TimeLimit(env, max_steps or DEFAULT_MAX_EPISODE_STEPS)
    is_box = isinstance(env.observation_space, spaces.Box)
    return env if is_box else wrappers.FlattenObservation(env)


@functools.cache
def load_entry_point(entry_point: str) -> Callable[..., Any]:
    """Return the object that `entry_point` names, as module:Class or file.py:Class."""
    source, _, name = entry_point.rpartition(":")
    is_file = source.endswith(".py")
    if not source or (source.startswith(".") and not is_file):
        raise UserError(f"Write entry_point as module:Class or file.py:Class, not {entry_point!r}.")
    # An installed script's sys.path lacks the working directory, which has the user's module.
    sys.path.append(str(Path(source).parent.absolute()))
    try:
        namespace = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except (ModuleNotFoundError, OSError, SyntaxError) as error:
        raise UserError(f"Cannot load {source}: {error}. Check entry_point.") from None
    if name not in namespace:
        hint = format_suggestion(name, namespace) or " Check entry_point."
        raise UserError(f"{source} has no {name}.{hint}")
    return namespace[name]
