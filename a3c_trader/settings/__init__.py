"""All settings, in small groups. Flags, config keys and keywords name them without the group.

This package imports nothing heavy, so that `--help` and bad flags are answered at once.
"""

from collections.abc import Iterable
from typing import Any, get_type_hints

from a3c_trader.settings.account import AccountSettings, HoldingSettings
from a3c_trader.settings.agents import (
    ActorCriticSettings,
    BeliefSettings,
    LearnerSettings,
    NetworkSettings,
    TraderSettings,
    get_default_values,
)
from a3c_trader.settings.broker import BrokerSettings
from a3c_trader.settings.data import DATE_SETTINGS, InputSettings, SourceSettings
from a3c_trader.settings.execution import ExecutionSettings
from a3c_trader.settings.modes import MODES, Mode
from a3c_trader.settings.options import (
    MutableSettingValues,
    SettingGroup,
    SettingValues,
    is_today,
    is_used,
    validate_text,
)
from a3c_trader.settings.portfolio import UNIVERSE_DEFAULTS, PortfolioSettings
from a3c_trader.settings.run import BudgetSettings, ExperimentSettings, RunSettings
from a3c_trader.settings.scopes import SCOPE_SETTING, get_scope
from a3c_trader.settings.search import SearchSettings
from a3c_trader.settings.tasks import HikeSettings, TaskSettings
from a3c_trader.utils import UserError

MAX_BATCH_STATES = 100_000


class Settings:
    """The setting groups of one run. `from_values` adds the defaults that depend on the model."""

    run: RunSettings
    source: SourceSettings
    inputs: InputSettings
    account: AccountSettings
    execution: ExecutionSettings
    universe: PortfolioSettings
    budget: BudgetSettings
    learner: LearnerSettings
    trader: TraderSettings
    actor_critic: ActorCriticSettings
    network: NetworkSettings
    belief: BeliefSettings
    holding: HoldingSettings
    broker: BrokerSettings
    experiment: ExperimentSettings
    search: SearchSettings
    task: TaskSettings
    hike: HikeSettings

    def __init__(self, **values: Any) -> None:
        self.scope = get_scope(values)
        for group_name, group in GROUPS.items():
            group_values = {
                name: values.pop(name) for name in group.get_options() if name in values
            }
            setattr(self, group_name, group(**group_values))
        if values:
            raise TypeError(f"There is no setting {next(iter(values))}.")
        # The names that the user set: only the others are taken over from a loaded model.
        self.explicit_names: frozenset[str] = frozenset()
        # The dates that were given as "today", which a resumed batch takes from its first day.
        self.relative_dates: frozenset[str] = frozenset()
        self._validate_batch_size()
        self._validate_scope()
        if self.run.mode not in ("paper", "trade"):  # whose journal has its cash
            self.holding.validate_cash()

    @classmethod
    def from_values(cls, given: SettingValues, inherited: SettingValues | None = None) -> Settings:
        """Merge the `given` values over the `inherited` ones, and those over the defaults."""
        if given.get("universe"):
            given = {SCOPE_SETTING: True, **given}
        for name, value in given.items():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, str):
                    validate_text(name, item, OPTIONS[name])
        values = {**(inherited or {}), **given}
        defaults = get_default_values(values)
        universe_defaults = UNIVERSE_DEFAULTS.get(str(values.get("universe")), {})
        settings = cls(**({**defaults, **universe_defaults, **values}))
        settings.explicit_names = frozenset(given)
        settings.relative_dates = frozenset(
            name for name in DATE_SETTINGS if is_today(given.get(name))
        )
        return settings

    def get_values(self) -> MutableSettingValues:
        return {k: v for group in GROUPS for k, v in vars(getattr(self, group)).items()}

    def get_explicit_values(self) -> MutableSettingValues:
        return {
            name: value for name, value in self.get_values().items() if name in self.explicit_names
        }

    def with_values(self, **changes: Any) -> Settings:
        """Return these settings as if the user had also given `changes`."""
        changed = Settings.from_values(self.get_explicit_values() | changes, self.get_values())
        changed.relative_dates |= self.relative_dates.difference(changes)
        return changed

    @property
    def mode(self) -> Mode:
        return MODES[self.run.mode]

    @property
    def is_scope_given(self) -> bool:
        return SCOPE_SETTING in self.explicit_names

    @property
    def is_batch(self) -> bool:
        """Whether the command asks for a batch of runs. `--codes_file` must be expanded first."""
        experiment = self.experiment
        is_search = self.run.mode == "search"
        # These send their own trials or folds to a cluster.
        has_subtasks = is_search or (self.run.mode == "walkforward" and self.scope.combines_codes)
        code_count = max(len(self.source.code), len(self.source.data))
        return (
            (code_count > 1 and not experiment.pool and not self.scope.combines_codes)
            or experiment.seeds > 1
            or (experiment.resume and not is_search)
            or bool(experiment.cluster and not has_subtasks)
        )

    @property
    def trains_in_process(self) -> bool:
        """Whether the command's own process trains, as far as the flags show."""
        experiment = self.experiment
        may_be_batch = (
            experiment.codes_file and not experiment.pool and not self.scope.combines_codes
        )
        is_distributed = (
            self.run.mode == "search" or experiment.cluster or (experiment.jobs or 1) > 1
        )
        return self.mode.trains and not (self.is_batch or may_be_batch or is_distributed)

    def list_unused(self, names: Iterable[str], is_command: bool = True) -> list[str]:
        """Return those of `names` that this mode, model or task never reads."""
        mode = self.run.mode
        task = self.task
        conditions = {
            "command": is_command,
            "learning": self.mode.trains,
            "loading": self.mode.loads_model,
            self.run.model: self.mode.runs_model,
            "task" if task.name else "market": mode not in ("compare", "gui"),
            self.scope.name: True,
            "hike": task.is_hike,
            "paper": mode == "trade",  # which runs a paper account's pipeline
        }
        traits = {mode, *(trait for trait in conditions if conditions[trait])}
        return [
            name
            for name in OPTIONS
            if name in names
            and not is_used(f"{GROUP_BY_OPTION[name].used_by} {OPTIONS[name].used_by}", traits)
        ]

    def _validate_scope(self) -> None:
        scope = self.scope
        if self.source.universe and not scope.combines_codes:
            raise UserError(f"--universe is a portfolio's source. Leave out {scope.flag}.")
        if scope.combines_codes and (self.task.name or self.experiment.pool):
            flag = "--pool" if self.experiment.pool else "--env"
            raise UserError(f"{scope.flag} and {flag} do not go together. Leave one out.")
        if self.source.has_code_filter and not scope.combines_codes:
            raise UserError("Give one --code for each --data file, or leave --code out.")
        if self.run.model not in scope.models:
            raise UserError(
                f"{self.run.model} trades one code. "
                f"With {scope.flag}, use --model {' or '.join(scope.models)}."
            )

    def _validate_batch_size(self) -> None:
        particle_count = self.belief.particles if self.run.model == "DVRL" else 1
        if self.learner.segments * self.learner.t_max * particle_count > MAX_BATCH_STATES:
            raise UserError(
                f"An update would hold over {MAX_BATCH_STATES:,} states, which needs too much "
                f"memory. "
                "Lower --segments, --t_max or --particles."
            )


GROUPS: dict[str, type[SettingGroup]] = get_type_hints(Settings)
GROUP_BY_OPTION = {name: group for group in GROUPS.values() for name in group.get_options()}
OPTIONS = {
    name: option for group in GROUPS.values() for name, option in group.get_options().items()
}
INHERITED_SETTINGS = [
    name for name in OPTIONS if OPTIONS[name].is_inherited or GROUP_BY_OPTION[name].is_inherited
]
