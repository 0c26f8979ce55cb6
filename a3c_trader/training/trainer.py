"""The training loop: builds a `Model` from a `TrainingSpec`, which excludes held-out bars."""

import contextlib
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd
from msgspec import structs

from a3c_trader.agents import borrow_agent, borrow_agents
from a3c_trader.agents.panel import PortfolioTrainingData
from a3c_trader.agents.types import SingleTrainingData
from a3c_trader.learner import Checkpoint, TrainingProgress
from a3c_trader.processes import StopEvent
from a3c_trader.settings import Settings
from a3c_trader.training.budget import DefaultBudget
from a3c_trader.training.datasets import TrainingSpec
from a3c_trader.training.metrics_rows import build_metrics_row
from a3c_trader.training.model import Model
from a3c_trader.training.splits import VALIDATION_FRACTION, DataSplit
from a3c_trader.training.summary import KEPT_CHECKPOINT, KEPT_NOTHING, KEPT_PARENT, TrainingSummary
from a3c_trader.training.validation import CheckpointSelector, Score, exceeds_baseline
from a3c_trader.training.worker_pool import WorkerPool, borrow_worker_pool

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent

log = logging.getLogger("a3c_trader")

CUMULATIVE_FIELDS = ("steps", "windows", "seconds", "updates")  # of TrainingProgress
MEMBER_SEED_STRIDE = 1_000_003  # so that ensembles with consecutive seeds have no common member
REFIT_BUDGET_FRACTION = VALIDATION_FRACTION  # of single codes, with --holdout 0
# Enough updates for weight decay to replace most of what a portfolio's network has learned.
PORTFOLIO_REFIT_BUDGET_FRACTION = 0.4
MIN_LEARNING_RATE = 1e-9
MIN_SAVE_INTERVAL_SECONDS = 5.0  # saving competes with the workers for CPU time


@dataclass(frozen=True)
class Callbacks:
    """The caller's hooks for progress reports and checkpoints, and its stop event."""

    on_report: Callable[[TrainingProgress, dict[str, float | None]], None] = lambda *_: None
    on_checkpoint: Callable[[Model], None] | None = None
    stop_event: StopEvent | None = None


def train_model(
    spec: TrainingSpec,
    settings: Settings,
    parent: Model | None = None,
    callbacks: Callbacks | None = None,
    budget_fraction: float = 1.0,
) -> Model:
    """Train on `spec` for `budget_fraction` of the budget. A default budget has early stopping.

    If the run is interrupted, `callbacks.on_checkpoint` receives the last checkpoint.
    """
    callbacks = callbacks or Callbacks()
    stop_event = callbacks.stop_event or StopEvent()
    worker_count = settings.budget.worker_count
    noun = "workers" if worker_count > 1 else "worker"
    log.info(f"Training {settings.run.model} with {worker_count} {noun}.")
    is_portfolio = isinstance(spec.training_data, PortfolioTrainingData)
    default_budget = None
    if not settings.budget.steps and isinstance(
        spec.training_data, SingleTrainingData | PortfolioTrainingData
    ):
        default_budget = DefaultBudget.from_task(spec.training_data, settings)
        settings = settings.with_values(steps=default_budget.max_steps)
    settings = settings.with_values(**settings.budget.scale_budget(budget_fraction))
    with borrow_worker_pool(worker_count) as pool, stop_event.enable_graceful_stop():
        # Import TensorFlow while the workers import it, so that early stopping does not lag. A
        # portfolio's workers have had the time to start, so they would only wait.
        if not is_portfolio:
            with borrow_agent(settings, spec.training_data.spaces):
                pass
        stop_event.raise_if_set()
        supervisor = Supervisor(spec, settings, parent, callbacks, default_budget)
        if spec.build_refit_spec:
            budget = settings.budget
            fraction = PORTFOLIO_REFIT_BUDGET_FRACTION if is_portfolio else REFIT_BUDGET_FRACTION
            selection_settings = settings.with_values(**budget.scale_budget(1 - fraction))
            supervisor.phase_fraction = 1 - fraction
            supervisor.prepare_refit(
                supervisor.train_ensemble(pool, selection_settings, stop_event)
            )
            settings = settings.with_values(**budget.scale_budget(fraction))
        settings = limit_fine_tuning(supervisor.spec, settings, supervisor.parent)
        return supervisor.train_ensemble(pool, settings, stop_event)


def train_folds_in_sequence(
    folds: Sequence[DataSplit],
    settings: Settings,
    train_fold: Callable[[DataSplit, Model | None], Model],
) -> list[Model]:
    """Call `train_fold` on each of `folds`, with the previous fold's model if the scope refits."""
    models: list[Model] = []
    for fold in folds:
        parent = models[-1] if models and settings.scope.refits_folds else None
        models.append(train_fold(fold, parent))
    return models


def limit_fine_tuning(spec: TrainingSpec, settings: Settings, parent: Model | None) -> Settings:
    """Return `settings` with the steps and learning rate for fine-tuning `parent` on new bars.

    Without validation bars, repeated updates would overfit. Each new bar therefore gets the steps
    per bar that validation selected for `parent`. If that is less than one epoch per worker, the
    run takes one epoch at a proportionally lower learning rate. A portfolio's weight decay prevents
    overfitting, so its steps do not depend on the number of new bars.
    """
    if not parent or spec.new_bar_fraction == 1:
        return settings
    if isinstance(spec.training_data, PortfolioTrainingData):
        refit_ratio = PORTFOLIO_REFIT_BUDGET_FRACTION / (1 - PORTFOLIO_REFIT_BUDGET_FRACTION)
        refit_steps = refit_ratio * get_selected_steps(parent) if spec.new_bar_fraction else 0
        step_count = math.ceil(min(max(refit_steps, 1), settings.budget.steps or math.inf))
        return settings.with_values(**settings.budget.scale_budget(1) | {"steps": step_count})
    assert isinstance(spec.training_data, SingleTrainingData)
    target_steps = min(
        spec.new_bar_fraction * get_selected_steps(parent), settings.budget.steps or math.inf
    )
    run_steps = max(target_steps, spec.training_data.bar_count * settings.budget.worker_count)
    learning_rate = max(settings.learner.lr * target_steps / run_steps, MIN_LEARNING_RATE)
    overrides = {"steps": math.ceil(run_steps), "lr": learning_rate}
    return settings.with_values(**settings.budget.scale_budget(1) | overrides)


def get_selected_steps(model: Model) -> int:
    """Return the steps per ensemble member in the last validated run of `model` or an ancestor."""
    training = model.metadata.training
    if not training:
        return 0
    return training.chosen_steps or (training.kept_steps or 0) // model.metadata.ensemble_size


class Supervisor:
    """Validates the workers' checkpoints, and builds a model from the selected ones."""

    def __init__(
        self,
        spec: TrainingSpec,
        settings: Settings,
        parent: Model | None,
        callbacks: Callbacks,
        default_budget: DefaultBudget | None,
    ) -> None:
        self.spec = spec
        self.settings = settings
        self.parent = parent
        self.callbacks = callbacks
        self.default_budget = default_budget
        self.selectors: list[CheckpointSelector] = []  # one per ensemble member started
        self.totals: Counter[str] = Counter()  # CUMULATIVE_FIELDS, summed over the members
        self.metric_rows: list[dict[str, float | None]] = []
        self.pre_refit_summary: TrainingSummary | None = None
        # The fractions of the whole budget before the current phase, and within it.
        self.spent_fraction = 0.0
        self.phase_fraction = 1.0

    def train_ensemble(self, pool: WorkerPool, settings: Settings, stop_event: StopEvent) -> Model:
        """Train the ensemble members sequentially on `pool`, each with a different seed."""
        parent = self.parent
        worker_count = settings.budget.worker_count
        for member_index in range(1 if settings.task.name else settings.trader.ensemble):
            seed = (settings.run.seed + member_index * MEMBER_SEED_STRIDE) % 2**31
            member_settings = settings.with_values(seed=seed)
            initial_checkpoint = None
            if parent and member_index < parent.metadata.ensemble_size:
                initial_checkpoint = parent.checkpoints[member_index]
            checkpoint_steps = self.default_budget.checkpoint_steps if self.default_budget else None
            reports = pool.train_network(
                member_settings,
                self.spec.training_data,
                initial_checkpoint,
                worker_count,
                stop_event,
                checkpoint_steps,
            )
            with contextlib.closing(reports):
                model = self.process_reports(reports, pool)
            stop_event.raise_if_set()
        return model

    def prepare_refit(self, selected_model: Model) -> None:
        """Make the next run resume from `selected_model` and train on the validation bars too."""
        assert self.spec.build_refit_spec and selected_model.metadata.training
        refit_spec = self.spec.build_refit_spec(selected_model)
        metadata = structs.replace(
            refit_spec.metadata,
            parent=self.spec.metadata.parent,
            ancestors_tested_until=self.spec.metadata.ancestors_tested_until,
        )
        self.spec = replace(refit_spec, metadata=metadata)
        self.parent = selected_model
        self.selectors = []
        self.pre_refit_summary = selected_model.training
        self.spent_fraction = self.phase_fraction
        self.phase_fraction = 1 - self.phase_fraction

    def load_agents(
        self, checkpoints: Sequence[Checkpoint]
    ) -> contextlib.AbstractContextManager[list[Agent]]:
        weights = [checkpoint.weights for checkpoint in checkpoints]
        return borrow_agents(self.settings, self.spec.training_data.spaces, weights)

    def score_checkpoints(
        self, checkpoints: Sequence[Checkpoint], is_windowed: bool = False
    ) -> Score | None:
        """Return the validation score of the ensemble `checkpoints`, or None without validation."""
        with self.load_agents(checkpoints) as agents:
            return self.spec.compute_score(agents, is_windowed)

    def process_reports(self, reports: Iterator[TrainingProgress], pool: WorkerPool) -> Model:
        """Consume one member's `reports`, and stop `pool` when the validation score plateaus."""
        selector = CheckpointSelector()
        self.selectors.append(selector)
        previous_totals = self.totals.copy()
        ensemble_size = self.settings.trader.ensemble
        has_unsaved_checkpoint = False
        last_save_seconds = -MIN_SAVE_INTERVAL_SECONDS
        stale_count = 0
        for member_report in reports:
            self.totals = previous_totals + Counter(
                {name: getattr(member_report, name) for name in CUMULATIVE_FIELDS}
            )
            score = None
            if member_report.checkpoint:
                score = self.score_checkpoints([member_report.checkpoint])
                is_kept = selector.add_checkpoint(
                    member_report.checkpoint, self.totals["steps"], score
                )
                has_unsaved_checkpoint |= is_kept
                stale_count = 0 if is_kept and self.is_above_baseline(score) else stale_count + 1
            if self.default_budget and stale_count >= self.default_budget.max_stale_checkpoints:
                pool.request_stop()
                # The number of queued reports depends on timing, so discard them for determinism.
                deque(reports, maxlen=0)
                member_report = replace(member_report, progress=1.0)
            progress = (len(self.selectors) - 1 + member_report.progress) / ensemble_size
            report = replace(member_report, progress=progress, **self.totals)  # type: ignore[arg-type]
            self.metric_rows.append(build_metrics_row(report, score.value if score else None))
            total_progress = self.spent_fraction + self.phase_fraction * progress
            self.callbacks.on_report(replace(report, progress=total_progress), self.metric_rows[-1])
            is_save_due = (
                member_report.progress < 1
                and member_report.seconds >= last_save_seconds + MIN_SAVE_INTERVAL_SECONDS
            )
            if self.callbacks.on_checkpoint and has_unsaved_checkpoint and is_save_due:
                self.build_model(report)
                has_unsaved_checkpoint = False
                last_save_seconds = member_report.seconds
        return self.build_model(report)

    def is_above_baseline(self, score: Score | None) -> bool:
        """Return whether `score` exceeds the baseline by the margin, or either one is missing."""
        spec = self.spec
        if not score or spec.baseline_score is None:
            return True
        return exceeds_baseline(score, spec.baseline_score, spec.margin)

    @cached_property
    def parent_score(self) -> Score | None:
        parent = self.parent
        if not parent or parent.metadata.failed_validation:
            return None
        return self.score_checkpoints(parent.checkpoints, parent.metadata.is_windowed)

    def build_model(self, report: TrainingProgress) -> Model:
        """Build the model as of `report`, and pass it to `callbacks.on_checkpoint`.

        It has the parent's weights if they score at least as well as the selected checkpoints.
        It falls back to the baseline policy if its score does not exceed the baseline score.
        """
        spec = self.spec
        parent = self.parent
        checkpoints = [
            selector.selected_checkpoint
            for selector in self.selectors
            if selector.selected_checkpoint
        ]
        score = (
            self.score_checkpoints(checkpoints)
            if len(checkpoints) > 1
            else self.selectors[-1].selected_score
        )
        metadata = spec.metadata
        selection = KEPT_CHECKPOINT
        parent_score = score and self.parent_score
        if (
            score
            and parent
            and parent_score
            and parent_score.selection_score.value >= score.selection_score.value
        ):
            checkpoints = parent.checkpoints
            score = parent_score
            selection = KEPT_PARENT
            metadata = structs.replace(metadata, is_windowed=parent.metadata.is_windowed)
        elif parent and not score:
            metadata = structs.replace(metadata, is_windowed=parent.metadata.is_windowed)
            if not spec.new_bar_fraction:
                checkpoints = parent.checkpoints
                selection = KEPT_PARENT
        if score and spec.baseline_score is not None:
            # A parent that is not a fallback has already exceeded the baseline by its margin.
            margin = 0 if selection == KEPT_PARENT else spec.margin
            if spec.can_fall_back and not exceeds_baseline(score, spec.baseline_score, margin):
                metadata = structs.replace(metadata, failed_validation=True, is_windowed=False)
                selection = KEPT_NOTHING
                # The best failed checkpoint is often untrained, so save the latest one.
                checkpoints = [
                    selector.latest_checkpoint
                    for selector in self.selectors
                    if selector.latest_checkpoint
                ]
        elif parent and parent.metadata.failed_validation:
            metadata = structs.replace(metadata, failed_validation=True)
            selection = KEPT_NOTHING
        if spec.finalize_metadata and score and report.progress >= 1:
            with self.load_agents(checkpoints) as agents:
                metadata = spec.finalize_metadata(agents, metadata)
        training = self.summarize_training(report, selection, score)
        metadata = structs.replace(metadata, training=training)
        metrics_csv = pd.DataFrame(self.metric_rows).to_csv(index=False, float_format="%.6g")
        with borrow_agent(self.settings, spec.training_data.spaces) as agent:
            model = Model.from_checkpoints(metadata, agent, checkpoints, metrics_csv.encode())
        if self.callbacks.on_checkpoint:
            self.callbacks.on_checkpoint(model)
        return model

    def summarize_training(
        self, progress: TrainingProgress, selection: str, score: Score | None
    ) -> TrainingSummary:
        """Summarize the run at `progress`.

        `selection` is the KEPT_* source of the weights, and `score` is their validation score.
        """
        spec = self.spec
        parent = self.parent
        pre_refit = self.pre_refit_summary
        validation_score = score.value if score else None
        validation_error = score.standard_error if score else None
        has_parent_weights = selection == KEPT_PARENT
        last_date = spec.last_date
        if has_parent_weights and parent and parent.metadata.cutoffs:
            last_date = parent.metadata.last_training_date
        inherits_steps = has_parent_weights or not score
        return TrainingSummary(
            steps=progress.steps,
            windows=progress.windows,
            seconds=progress.seconds,
            update_count=progress.updates,
            worker_count=self.settings.budget.worker_count,
            progress=progress.progress,
            is_finished=progress.progress >= 1 and not spec.build_refit_spec,
            kept=selection,
            kept_steps=self.selectors[-1].selected_steps,
            chosen_steps=get_selected_steps(parent) if parent and inherits_steps else None,
            validation_score=pre_refit.score if pre_refit else validation_score,
            validation_error=pre_refit.validation_error if pre_refit else validation_error,
            baseline_score=pre_refit.baseline_score if pre_refit else spec.baseline_score,
            selected_features=spec.selected_features,
            objective=spec.objective,
            last_date=last_date,
            final_equity=progress.notes.get("final_portfolio"),
        )
