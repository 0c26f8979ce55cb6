"""Training that shows its progress, and writes its metrics and checkpoints into a run."""

import contextlib
import logging

from a3c_trader.console import open_progress_bar
from a3c_trader.data.prices import PriceData
from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.learner import TrainingProgress
from a3c_trader.report.run_directory import MetricsLog, RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.settings.agents import AUTO, FORECAST, REWARD
from a3c_trader.training.datasets import TrainingSpec
from a3c_trader.training.metrics_rows import has_throughput
from a3c_trader.training.model import Model
from a3c_trader.training.model_files import METRICS_FILE
from a3c_trader.training.splits import DataSplit
from a3c_trader.training.summary import KEPT_CHECKPOINT, KEPT_NOTHING, KEPT_PARENT, TrainingSummary
from a3c_trader.training.trainer import Callbacks, train_model
from a3c_trader.utils import (
    RunError,
    UserError,
    atomic_write,
    decode_surrogates,
    import_extra,
    is_valid_unicode,
)

log = logging.getLogger("a3c_trader")

OUTCOME_MESSAGES: dict[str | None, str] = {
    KEPT_CHECKPOINT: "Kept the checkpoint at step {:,}.",
    KEPT_PARENT: "No checkpoint beat the parent on the validation bars, so its weights are kept.",
    KEPT_NOTHING: "No checkpoint beat the baseline policy on the validation bars, "
    "so it holds shares and funds, and stays out of anything else.",
}
LOSS_PLOT_NOTES: dict[str | None, str] = {
    KEPT_CHECKPOINT: "The dotted line is the checkpoint that was kept, at step {:,}.",
    KEPT_PARENT: "No checkpoint was kept: the model has its parent's weights.",
    KEPT_NOTHING: "No checkpoint was kept: none beat the baseline policy on the validation bars.",
}
OBJECTIVE_NOTES = {
    REWARD: "The A3C loss on realised rewards trained the whole network, from all inputs.",
    FORECAST: "A supervised forecast loss trained the shared layers, and A3C the heads.",
}
NO_NEW_BARS_MESSAGE = (
    "The parent has learned from every bar that is not held out, so its weights are kept. "
    "--holdout 0 learns from newer ones."
)


def log_split(price_data: PriceData, split: DataSplit) -> None:
    parts = {"training": split.training, "validation": split.validation, "held out": split.held_out}
    periods = [
        "{} {first} to {last}".format(name, **price_data.format_date_range(rows))
        for name, rows in parts.items()
        if rows
    ]
    log.info(f"{price_data.code}: {'; '.join(periods)}.")


def copy_metrics(model: Model, run: RunDirectory) -> None:
    """Copy the training metrics of `model` into `run`, where `compare` plots them."""
    if METRICS_FILE in model.files:
        with atomic_write(run.log_directory / METRICS_FILE) as temporary_path:
            temporary_path.write_bytes(model.files[METRICS_FILE])


def train_with_logs(
    spec: TrainingSpec, settings: Settings, run: RunDirectory, parent: Model | None = None
) -> Model:
    """Train on `spec`, saving the checkpoints, the metrics and the loss plot in `run`."""
    if settings.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
        if not is_valid_unicode(str(run.log_directory)):
            raise UserError(
                f"TensorBoard needs a UTF-8 directory name. Rename {run.root_directory}."
            )
    scores: list[float] = []

    def report_progress(progress: TrainingProgress, row: dict[str, float | None]) -> None:
        metrics_log.append_row(row)
        if (score := row["validation_score"]) is not None:
            scores.append(score)
        status = "started"
        if has_throughput(progress):
            status = f"{progress.steps / progress.seconds:,.0f} steps/s"
        if scores:
            status += f", validation {scores[-1]:.3g} (best {max(scores):.3g})"
        update_bar(progress.progress, progress.seconds, status)

    def save_checkpoint(model: Model) -> None:
        model.save(run.model_directory, overwrite=True)

    try:
        with (
            open_progress_bar("starting the workers") as update_bar,
            contextlib.closing(MetricsLog(run, settings.run.tensorboard)) as metrics_log,
        ):
            callbacks = Callbacks(report_progress, save_checkpoint, run.stop_event)
            model = train_model(spec, settings, parent, callbacks)
    except RunError, UserError, OSError, KeyboardInterrupt:
        if run.model_directory.exists():
            log.info(f"A checkpoint is in {run.model_directory}. --mode update resumes it.")
        raise
    log_training(model, spec, settings, run)
    plot_training(model, run)
    return model


def describe_outcome(training: TrainingSummary) -> str:
    return OUTCOME_MESSAGES[training.kept].format(training.kept_steps)


def log_training(model: Model, spec: TrainingSpec, settings: Settings, run: RunDirectory) -> None:
    training = model.training
    log.info(f"Learned from {training.steps:,} steps in {training.seconds:.1f} s.")
    log_objective(settings, training)
    outcome = describe_outcome(training)
    if not spec.new_bar_fraction:
        outcome = NO_NEW_BARS_MESSAGE
    elif training.kept == KEPT_CHECKPOINT and (spec.build_refit_spec or spec.new_bar_fraction < 1):
        outcome = f"Its weights have learned through {training.last_date}."
    log.info(f"{outcome} The model is in {run.model_directory}.")
    if (multiplier := model.metadata.cost_multiplier) != 1:
        log.info(f"On the validation bars it paid to count each cost {multiplier:g} times.")
    if training.final_equity:
        line = "Final portfolio over {passes:,} training passes: {mean:,.0f} +- {deviation:,.0f}."
        log.info(line.format(**training.final_equity))


def plot_training(model: Model, run: RunDirectory) -> None:
    from a3c_trader.report.loss_plots import plot_losses  # Matplotlib is slow to import

    settings = model.settings
    training = model.training
    subject = " ".join(model.metadata.instruments)[:60] or settings.task.name
    title = f"{settings.run.model} on {subject}"
    if training.objective:
        title += f", {training.objective} objective"
    note = LOSS_PLOT_NOTES[training.kept].format(training.kept_steps)
    kept_steps = training.kept_steps if training.kept == KEPT_CHECKPOINT else None
    tables = {(run.name, ""): model.metrics}
    plot_losses(run.log_directory / "loss.png", tables, decode_surrogates(title), note, kept_steps)


def log_objective(settings: Settings, training: TrainingSummary) -> None:
    """Name the features that passed feature selection, and the objective in `training`."""
    if training.selected_features is not None:
        names = format_code_list(training.selected_features) or "none"
        log.info(f"Inputs that predict the training bars' returns: {names}.")
    if training.objective:
        origin = " (chosen by auto)" if settings.network.objective == AUTO else ""
        log.info(f"Objective: {training.objective}{origin}. {OBJECTIVE_NOTES[training.objective]}")
