"""The outcome of training, which is `training` in model.json and in summary.json."""

from msgspec import UNSET, Struct, UnsetType, field

from a3c_trader.serialization import JsonObject

# What a run kept.
KEPT_CHECKPOINT = "checkpoint"
KEPT_PARENT = "parent"
KEPT_NOTHING = "nothing"


class SearchSummary(Struct, frozen=True):
    """The winner of `--mode search`, and the `settings` that it had."""

    trial_count: int = field(name="trials")
    winner_number: int = field(name="winner")
    settings: JsonObject = field(name="settings")


class TrainingSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A walk-forward, which adds up its folds, has only the first four fields.

    Attributes:
        steps: The decisions learned from.
        windows: The distinct bars behind those decisions.
        progress: The fraction of the budget that was spent.
        kept_steps: The steps of the checkpoint that validation chose, kept or not.
        chosen_steps: Each member's steps in the last validated ancestor, if this run chose none.
        selected_features: The features that passed feature selection.
        last_date: The last bar that the weights have learned from.
        trial_number: Its number in a search, until it becomes the winner.
        margin: The standard errors by which that trial must exceed the baseline.
    """

    steps: int = field(name="steps")
    windows: int = field(name="windows")
    seconds: float = field(name="seconds")
    worker_count: int = field(name="workers")
    update_count: int | None = field(default=None, name="updates")
    progress: float | None = field(default=None, name="progress")
    is_finished: bool | None = field(default=None, name="finished")
    kept: str | None = field(default=None, name="kept")
    kept_steps: int | None = field(default=None, name="kept_steps")
    chosen_steps: int | None = field(default=None, name="chosen_steps")
    validation_score: float | UnsetType | None = field(default=UNSET, name="validation_score")
    validation_error: float | UnsetType | None = field(default=UNSET, name="validation_error")
    baseline_score: float | UnsetType | None = field(default=UNSET, name="baseline_score")
    selected_features: list[str] | None = field(default=None, name="inputs")
    objective: str | None = field(default=None, name="objective")
    last_date: str | None = field(default=None, name="last")
    final_equity: dict[str, int | float] | None = field(default=None, name="final_portfolio")
    search: SearchSummary | None = field(default=None, name="search")
    trial_number: int | None = field(default=None, name="trial")
    margin: float | None = field(default=None, name="margin")

    @property
    def score(self) -> float | None:
        """The validation score, if there is one."""
        return None if self.validation_score is UNSET else self.validation_score
