"""One trial of a search. It trains and validates, and never reads a held-out bar."""

import json
from dataclasses import replace

import msgspec
from msgspec import Struct, field, structs

from a3c_trader.commands.context import RunContext
from a3c_trader.migrations import LOG_FORMAT
from a3c_trader.report.run_directory import SUMMARY_FILE, RunDirectory
from a3c_trader.serialization import JsonObject, encode_json, to_json_object
from a3c_trader.settings.resolve import export_values, parse_values
from a3c_trader.training.datasets import TrainingSpec, compute_data_splits
from a3c_trader.training.summary import TrainingSummary
from a3c_trader.training.trainer import Callbacks, train_model
from a3c_trader.utils import resolve_latest_path, write_text

SHORT_BUDGET_FRACTION = 1 / 8  # for each trial at first

# One entry. A universe's spec takes longer to build than a short trial takes to run.
_spec_cache: dict[object, TrainingSpec] = {}


class TrialSummary(Struct, frozen=True):
    """The summary.json of a trial, which lets an interrupted search resume."""

    values: JsonObject = field(name="values")
    training: TrainingSummary = field(name="training")


def get_training_spec(context: RunContext) -> TrainingSpec:
    """Return the spec of `context.trial`, reusing the last one if only learning settings differ."""
    assert context.trial
    settings = context.settings
    key = (
        context.trial.search_id,
        settings.network.n_steps,
        settings.network.objective,
        settings.learner.t_max,
        settings.account,
    )
    if key not in _spec_cache:
        clear_spec_cache()
        splits = compute_data_splits(context.price_data, settings, None)
        _spec_cache[key] = context.pipeline.build_training_spec(
            context.price_data, splits, settings
        )
    spec = _spec_cache[key]
    values = parse_values(export_values(settings)) | {
        "objective": spec.metadata.settings["objective"]
    }
    return replace(spec, metadata=structs.replace(spec.metadata, settings=values))


def clear_spec_cache() -> None:
    _spec_cache.clear()


def run_trial(context: RunContext, run: RunDirectory) -> None:
    """Train `context.trial`. It never falls back, so that all trials have comparable scores."""
    trial = context.trial
    assert trial
    spec = get_training_spec(context)
    spec = replace(
        spec,
        can_fall_back=False,
        finalize_metadata=spec.finalize_metadata if trial.is_final else None,
        build_refit_spec=spec.build_refit_spec if trial.is_final else None,
    )
    budget_fraction = 1.0 if trial.is_final else SHORT_BUDGET_FRACTION
    model = train_model(
        spec, context.settings, None, Callbacks(stop_event=run.stop_event), budget_fraction
    )
    training = structs.replace(model.training, trial_number=trial.number, margin=spec.margin)
    if trial.is_final:
        metadata = structs.replace(model.metadata, training=training)
        replace(model, metadata=metadata).save(run.model_directory, overwrite=True)
    fields = to_json_object(TrialSummary(dict(trial.values), training)) | {"format": LOG_FORMAT}
    write_text(run.log_directory / SUMMARY_FILE, encode_json(fields, indent=2))


def read_trial_summary(run: RunDirectory) -> TrialSummary | None:
    """Return the summary of the trial in `run`, or None if it has not finished."""
    try:
        fields = json.loads(resolve_latest_path(run.log_directory / SUMMARY_FILE).read_bytes())
        return msgspec.convert(fields, TrialSummary)
    except OSError, ValueError:
        return None
