"""The settings of a run, of its training budget, and of experiments."""

import math
from dataclasses import dataclass

from a3c_trader.settings.modes import MODES
from a3c_trader.settings.options import SettingGroup, declare_option
from a3c_trader.utils import UserError, get_cpu_count, sanitize_file_name

MODELS = ("LSTMDNN", "DNN", "QLEARNING", "DVRL", "GRU")
RECURRENT_MODELS = ("DVRL", "GRU")
DEFAULT_SECONDS = 45.0  # for a Gymnasium task, which has no bars to size a budget by
MIN_BUDGET_SECONDS = 0.01
MAX_DEFAULT_WORKERS = 8  # each holds its own TensorFlow, and gradients grow stale with more


@dataclass(frozen=True)
class RunSettings(SettingGroup):
    title = "The run"

    mode: str = declare_option(
        "train", "what to do", choices=tuple(MODES), is_common=True, used_by="command"
    )
    model: str = declare_option(
        "LSTMDNN",
        "the agent (a portfolio's default is DNN)",
        choices=MODELS,
        is_common=True,
        is_fixed=True,
        is_inherited=True,
        used_by="learning|loading",
    )
    name: str | None = declare_option(
        None, "names the run's directories (default: the time)", is_common=True, used_by="command"
    )
    load: str | None = declare_option(
        None, "model to load (default: the newest)", is_common=True, is_path=True
    )
    home: str = declare_option(
        ".", "directory that holds data/, models/ and logs/", is_common=True, is_path=True
    )
    seed: int = declare_option(0, "random seed", bounds=(0, 2**31 - 1), is_common=True)
    language: str = declare_option(
        "en", "language of the verdict and the GUI", choices=("en", "ko"), is_common=True
    )
    fallback: bool = declare_option(
        True,
        "trade the baseline policy where the network failed validation",
        is_common=True,
        used_by="market learning|test|monkey|predict|paper",
    )
    tensorboard: bool = declare_option(
        False, "also write the metrics for TensorBoard", used_by="command learning"
    )
    video: bool = declare_option(
        False, "also record the test as video.mp4", used_by="command learning|test|monkey single"
    )
    stop_file: str | None = declare_option(
        None, "stop as for Ctrl-C once this file exists", is_path=True, used_by="command"
    )

    def validate_values(self) -> None:
        if self.name is not None and (sanitize_file_name(self.name) != self.name or not self.name):
            raise UserError(
                f"--name {self.name!r} is not a plain directory name. "
                "Leave out slashes and marks like : * ?, and use --home to choose the location."
            )
        validate_name(self.name or "run")


@dataclass(frozen=True)
class BudgetSettings(SettingGroup):
    title = "Budget"
    used_by = "learning"

    steps: int | None = declare_option(
        None,
        "agent steps to learn (default: by the bars, with early stopping)",
        bounds=(1, 1e13),
        is_common=True,
    )
    max_seconds: float | None = declare_option(
        None, "cap on the seconds of learning", bounds=(MIN_BUDGET_SECONDS, 1e7), is_common=True
    )
    workers: int | None = declare_option(
        None, "actor-learner processes (default: cores)", bounds=(1, 60), is_common=True
    )
    log_interval: int = declare_option(
        50, "maximum updates between rows of metrics", bounds=(1, 1e9), is_inherited=True
    )
    save_model_interval: int = declare_option(
        2000, "maximum updates between checkpoints", bounds=(1, 1e9), is_inherited=True
    )

    @property
    def worker_count(self) -> int:
        return self.workers or min(get_cpu_count(), MAX_DEFAULT_WORKERS)

    def scale_budget(self, fraction: float) -> dict[str, float | None]:
        """Return the `steps` and `max_seconds` that are `fraction` of this budget."""
        seconds = self.max_seconds or (None if self.steps else DEFAULT_SECONDS)
        return {
            "steps": self.steps and math.ceil(self.steps * fraction),
            "max_seconds": seconds and max(seconds * fraction, MIN_BUDGET_SECONDS),
        }

    def compute_progress(self, steps: int, seconds: float) -> float:
        """Return the fraction of the budget that `steps` and `seconds` have spent."""
        time_limit = self.max_seconds or (math.inf if self.steps else DEFAULT_SECONDS)
        return min(max(steps / (self.steps or math.inf), seconds / time_limit), 1.0)


@dataclass(frozen=True)
class ExperimentSettings(SettingGroup):
    title = "Many runs"

    codes_file: str | None = declare_option(
        None, "text file of codes", is_common=True, is_path=True, used_by="command market"
    )
    pool: bool = declare_option(
        False, "train one model on all the codes", is_common=True, used_by="command market"
    )
    seeds: int = declare_option(
        1, "repeat with this many seeds", bounds=(1, 1000), is_common=True, used_by="command"
    )
    folds: int = declare_option(
        4, "periods of a walk-forward", bounds=(1, 200), is_common=True, used_by="walkforward"
    )
    jobs: int | None = declare_option(
        None,
        "runs in parallel (default: 1, or up to 4 in a long batch)",
        bounds=(1, 60),
        is_common=True,
        used_by="command",
    )
    resume: bool = declare_option(
        False, "skip the finished runs of a batch or a search", is_common=True, used_by="command"
    )
    cluster: str | None = declare_option(
        None, "address of a Ray cluster", is_common=True, used_by="command"
    )
    runs: tuple[str, ...] = declare_option(
        (), "names of the runs to compare", is_common=True, is_path=True, used_by="command compare"
    )


def validate_name(text: str) -> None:
    if not text.strip() or len(text.encode(errors="replace")) > 150:
        raise UserError(f"{text[:40]!r} is empty or too long for a name or code.")
