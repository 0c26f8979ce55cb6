"""The saved model that a command names, or the newest one that fits it."""

import datetime as dt
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from a3c_trader.pipelines import PIPELINES
from a3c_trader.report.run_directory import SETTINGS_FILE, RunDirectory, list_model_runs
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import export_values, read_config
from a3c_trader.settings.run import DEFAULT_SECONDS
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.model import Model, read_model_metadata
from a3c_trader.training.model_files import has_model_files
from a3c_trader.training.summary import TrainingSummary
from a3c_trader.utils import (
    UserError,
    format_suggestion,
    resolve_latest_path,
    sanitize_file_name,
)

log = logging.getLogger("a3c_trader")

MIN_UPDATE_COUNT = 100  # with fewer, an interrupted run still has nearly its initial weights


def find_model(settings: Settings, batch_name: str) -> Model | None:
    """Open the model of `--load`, or else the newest that fits, outside the batch `batch_name`."""
    home = Path(settings.run.home)
    subjects = list_subjects(settings)
    if settings.run.load:
        return open_model(resolve_model_name(settings, Path(settings.run.load), subjects))
    if settings.task.name:
        subjects = [settings.task.env or export_values(settings)["entry_point"]]
    run = find_newest_model(settings, subjects, batch_name, is_any_kind=False)
    if not run and "model" not in settings.explicit_names:
        run = find_newest_model(settings, subjects, batch_name, is_any_kind=True)
    if run:
        return open_model(run)
    if not settings.mode.runs_model:
        return None
    kind = f"{settings.run.model} " if "model" in settings.explicit_names else ""
    raise UserError(
        f"There is no {kind}model for {' '.join(subjects) or 'a portfolio'} in {home / 'models'}. "
        "Train one first with --mode train, or name one with --load."
    )


def list_subjects(settings: Settings) -> list[str]:
    return PIPELINES[settings.scope].list_subjects(settings)


def resolve_model_name(settings: Settings, name: Path, subjects: Sequence[str]) -> RunDirectory:
    """Return the run called `name`. In a batch, that is its run for the first of `subjects`."""
    home = Path(settings.run.home)
    if not (home / "models" / name).exists() and name.is_dir():
        name = name.absolute()  # a path to the model's directory, as a shell completes it
    for subject in subjects[:1]:
        for suffix in (f"-seed{settings.run.seed}", ""):
            child = name / (sanitize_file_name(subject) + suffix)
            if (home / "models" / child).is_dir():
                return RunDirectory(home, child.as_posix())
    return RunDirectory(home, name.as_posix())


def open_model(run: RunDirectory) -> Model:
    if not has_model_files(run.model_directory):
        names = [other.name for other in list_model_runs(run.root_directory)]
        children = [name for name in names if name.startswith(f"{run.name}/")]
        hint = f" Did you mean '{children[0]}'?" if children else format_suggestion(run.name, names)
        raise UserError(
            f"There is no model {run.model_directory}.{hint or ' Check --load and --home.'}"
        )
    return Model.from_directory(run.model_directory, run.name)


def find_newest_model(
    settings: Settings, subjects: Sequence[str], batch_name: str, is_any_kind: bool
) -> RunDirectory | None:
    """Return the newest model of `subjects`. With `is_any_kind`, `--model` need not match.

    `update` resumes any model, and `test` skips those that were stopped early. Orders come only
    from a model that finished, and never from a fold.
    """
    makes_orders = settings.mode.makes_orders
    is_interrupted = is_unfinished if makes_orders else is_stopped_early
    skipped: list[tuple[RunDirectory, TrainingSummary]] = []
    for run, metadata in iterate_models(settings, subjects, batch_name, is_any_kind):
        training = metadata.training
        is_trial = training and training.trial_number is not None
        if is_trial or (makes_orders and metadata.settings.get("mode") == "walkforward"):
            continue
        if settings.run.mode == "update" or not training or not is_interrupted(training):
            for newer, _ in skipped:
                log.warning(f"The newer model {newer.name} was stopped early. --load can name it.")
            return run
        skipped.append((run, training))
    if not skipped:
        return None
    name = skipped[0][0].name
    advice = f"Resume it with --mode update, or select it with --load {name}."
    if makes_orders:
        if not is_any_kind and "model" not in settings.explicit_names:
            return None
        raise UserError(f"The model {name} has not finished its training. {advice}")
    for run, training in skipped:
        if (training.update_count or 0) >= MIN_UPDATE_COUNT:
            log.warning(f"The model {run.name} was stopped early. --mode update resumes it.")
            return run
    if settings.mode.runs_model:
        raise UserError(f"The model {name} was stopped when it had barely begun to learn. {advice}")
    return None


def is_unfinished(training: TrainingSummary) -> bool:
    return (
        (training.progress or 0) < 1 if training.is_finished is None else not training.is_finished
    )


def is_stopped_early(training: TrainingSummary) -> bool:
    """Return whether `training` ended before half of its budget, and within `DEFAULT_SECONDS`."""
    is_short = (training.progress or 0) < 0.5 and training.seconds < DEFAULT_SECONDS
    return is_short and not training.is_finished


def iterate_models(
    settings: Settings, subjects: Sequence[str], batch_name: str, is_any_kind: bool
) -> Iterator[tuple[RunDirectory, ModelMetadata]]:
    """Yield the models that fit, newest first. A damaged one raises, so no older one is used."""

    def is_match(saved: Settings, codes: Sequence[str]) -> bool:
        known = {name.casefold() for name in ([saved.task.name] if saved.task.name else codes)}
        return (
            (is_any_kind or saved.run.model == settings.run.model)
            and saved.scope == settings.scope
            and {name.casefold() for name in subjects} <= known
        )

    candidates: list[tuple[str, RunDirectory, ModelMetadata | UserError]] = []
    for run in list_model_runs(Path(settings.run.home)):
        if run.name.split("/")[0] == batch_name:
            continue
        try:
            metadata = read_model_metadata(run.model_directory, run.name)
        except UserError as error:
            modified = dt.datetime.fromtimestamp(run.model_directory.stat().st_mtime, dt.UTC)
            candidates.append((modified.isoformat(), run, error))
        else:
            if is_match(Settings(**metadata.settings), list(metadata.instruments)):
                candidates.append((metadata.created, run, metadata))
    for _, run, content in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if isinstance(content, ModelMetadata):
            yield run, content
        elif not (logged := read_logged_settings(run)):
            log.warning(f"{content} Nothing tells which code it was for, so it is skipped.")
        elif is_match(logged, list_subjects(logged)):
            raise content


def read_logged_settings(run: RunDirectory) -> Settings | None:
    """Return the settings in the logs of `run`, or for a fold those of its walk-forward."""
    for name in (PurePath(run.name), *PurePath(run.name).parents[:-1]):
        try:
            values = read_config(
                resolve_latest_path(run.root_directory / "logs" / name / SETTINGS_FILE)
            )
            return Settings(**values) if "model" in values else None
        except UserError:
            continue
    return None
