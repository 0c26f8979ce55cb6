"""--mode search: hyperparameter search on validation bars, by short and then full-budget trials."""

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import optuna
import pandas as pd
import tomli_w
from msgspec import structs

from a3c_trader.commands.context import RunContext, Trial
from a3c_trader.commands.training import (
    copy_metrics,
    describe_outcome,
    log_objective,
    plot_training,
)
from a3c_trader.console import format_table
from a3c_trader.experiments.executors import (
    Executor,
    Failure,
    InProcessExecutor,
    delete_run_outputs,
)
from a3c_trader.experiments.scheduling import create_executor, run_jobs
from a3c_trader.experiments.search_space import build_search_space
from a3c_trader.experiments.trials import clear_spec_cache, read_trial_summary, run_trial
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.training.summary import KEPT_NOTHING, SearchSummary, TrainingSummary
from a3c_trader.training.validation import Score, exceeds_baseline
from a3c_trader.utils import RunError, UserError, write_text

log = logging.getLogger("a3c_trader")

FINALIST_FRACTION = 0.15  # of the trials, which rerun with the full budget in addition to trial 0
STARTUP_TRIAL_COUNT = 10  # random trials before the TPE sampler uses the scores
# Trials are sampled in rounds, so their values depend on neither --jobs nor completion order.
MIN_ROUND_TRIALS = 5
MAX_ROUNDS = 8


class HyperparameterSearch:
    """The state of one search: its trials, their results and the executor that runs them."""

    def __init__(self, context: RunContext, run: RunDirectory) -> None:
        self.context = replace(context, holdout_tests={})
        self.run = run
        self.settings = context.settings
        self.space = build_search_space(self.settings)
        self.initial_trial = Trial(
            0, {name: self.settings.get_values()[name] for name in self.space}
        )
        self.trials: list[Trial] = []
        self.summaries: dict[str, TrainingSummary] = {}  # by trial name
        self.failures: dict[str, Failure] = {}
        trial_count = self.settings.search.trials
        finalist_count = min(1 + math.ceil(FINALIST_FRACTION * trial_count), trial_count)
        self.total_run_count = trial_count + finalist_count
        self.executor: Executor = InProcessExecutor(run_trial, run.stop_event)
        self.worker_count = self.settings.budget.workers
        if (self.settings.experiment.jobs or 1) > 1 or self.settings.experiment.cluster:
            self.executor, self.worker_count = create_executor(
                self.settings, run_trial, run.stop_event, trial_count
            )

    def get_trial_directory(self, trial: Trial) -> RunDirectory:
        return replace(self.run, name=f"{self.run.name}/{trial.name}")

    def get_score(self, trial: Trial) -> float:
        """Return the validation score of `trial`, or -inf if it has none."""
        training = self.summaries.get(trial.name)
        score = training.score if training else None
        return -math.inf if score is None else score

    def build_trial_context(self, trial: Trial) -> RunContext:
        settings = self.settings.with_values(**trial.values, workers=self.worker_count)
        return replace(self.context, settings=settings, trial=trial)

    def load_summary(self, trial: Trial) -> bool:
        """Load the saved summary of `trial`, and return whether it has one.

        The summary may be from an interrupted search, so its values must equal `trial.values`.
        """
        summary = read_trial_summary(self.get_trial_directory(trial))
        if summary and summary.values == trial.values:
            self.summaries[trial.name] = summary.training
        return trial.name in self.summaries

    def run_trials(self, trials: Sequence[Trial]) -> None:
        """Run the unfinished `trials`. Raise an error if no trial of their stage has succeeded."""
        self.trials += trials
        # Consecutive trials with equal `n_steps` reuse the training spec and the traced graphs.
        sorted_trials = sorted(trials, key=lambda trial: trial.values.get("n_steps", 0))
        jobs = {
            self.get_trial_directory(trial): partial(self.build_trial_context, trial)
            for trial in sorted_trials
            if not self.load_summary(trial)
        }
        remaining_count = self.total_run_count - len(self.trials)
        failures = run_jobs(
            jobs, self.executor, self.run.stop_event, self.total_run_count, remaining_count
        )
        self.failures |= {run.log_directory.name: failure for run, failure in failures.items()}
        finished_trials = [trial for trial in self.trials if self.load_summary(trial)]
        if not any(trial.is_final == trials[0].is_final for trial in finished_trials):
            message, exit_status = list(self.failures.values())[-1]
            raise (UserError if exit_status == 2 else RunError)(f"Every trial failed. {message}")
        self.run.write_table("trials.csv", self.build_trial_table(None))

    def run_short_trials(self) -> None:
        """Sample and run the short trials in rounds. Trial 0 has the command's settings."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP_TRIAL_COUNT, seed=self.settings.run.seed
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        trial_count = self.settings.search.trials
        round_size = max(MIN_ROUND_TRIALS, math.ceil(trial_count / MAX_ROUNDS))
        for start_index in range(0, trial_count, round_size):
            trial_numbers = range(max(start_index, 1), min(start_index + round_size, trial_count))
            optuna_trials = {number: study.ask(self.space) for number in trial_numbers}
            trials = [
                replace(self.initial_trial, number=number, values=optuna_trial.params)
                for number, optuna_trial in optuna_trials.items()
            ]
            self.run_trials([self.initial_trial, *trials] if start_index == 0 else trials)
            for trial in trials:
                if math.isfinite(score := self.get_score(trial)):
                    study.tell(optuna_trials[trial.number], score)
                else:
                    study.tell(optuna_trials[trial.number], state=optuna.trial.TrialState.FAIL)

    def find_best_trial(self) -> Trial:
        """Run the short trials, rerun the finalists with the full budget, and return the best."""
        self.run_short_trials()
        trial_by_values = {tuple(trial.values.values()): trial for trial in reversed(self.trials)}
        ranked_trials = sorted(
            (trial for trial in trial_by_values.values() if trial.number),
            key=lambda trial: (-self.get_score(trial), trial.number),
        )
        promoted_trials = ranked_trials[: self.total_run_count - len(self.trials) - 1]
        finalists = [
            replace(trial, is_final=True) for trial in (self.initial_trial, *promoted_trials)
        ]
        self.total_run_count = len(self.trials) + len(finalists)
        self.run_trials(finalists)
        return max(finalists, key=self.get_score)

    def build_trial_table(self, best_trial: Trial | None) -> pd.DataFrame:
        """Return the rows of trials.csv. A finalist's `validation_score` is for the full budget."""
        rows: dict[int, dict[str, object]] = {}
        for trial in self.trials:
            training = self.summaries.get(trial.name)
            state = "winner" if trial == best_trial else "finished" if trial.is_final else "pruned"
            score = training.score if training else None
            short_score = rows[trial.number]["short_score"] if trial.number in rows else score
            rows[trial.number] = {
                "trial": trial.number,
                "state": state if training else "failed",
                "validation_score": score,
                "short_score": short_score,
                **trial.values,
                "steps": training.steps if training else None,
            }
        return pd.DataFrame(rows.values())

    def load_best_model(self, best_trial: Trial) -> Model:
        """Return the model of `best_trial`, set to the baseline policy if its score is too low.

        The maximum of many scores has a selection bias, so a positive margin over the baseline
        is increased by sqrt(ln(trial_count) / 2).
        """
        model = Model.from_directory(
            self.get_trial_directory(best_trial).model_directory, self.run.name
        )
        training = model.training
        trial_count = self.settings.search.trials
        margin = training.margin or 0.0
        if margin > 0:
            margin += (math.log(trial_count) / 2) ** 0.5
        score = Score(training.score or 0.0, training.validation_error or 0.0)
        is_fallback = not exceeds_baseline(score, training.baseline_score or 0.0, margin)
        training = structs.replace(
            training,
            kept=KEPT_NOTHING if is_fallback else training.kept,
            search=SearchSummary(trial_count, best_trial.number, dict(best_trial.values)),
            trial_number=None,
            margin=None,
        )
        metadata = structs.replace(model.metadata, training=training, failed_validation=is_fallback)
        return replace(model, metadata=metadata)


def run_search(context: RunContext, run: RunDirectory) -> tuple[Model, Settings]:
    """Return the best trial's model, and the settings to test it with."""
    if not context.settings.source.holdout:
        raise UserError(
            "--mode search tests on held-out bars. Use --holdout 0 only in a later --mode update."
        )
    search = HyperparameterSearch(context, run)
    log.info(f"Trying {context.settings.search.trials:,} settings of {', '.join(search.space)}.")
    with contextlib.closing(search.executor), contextlib.ExitStack() as stack:
        stack.callback(clear_spec_cache)
        best_trial = search.find_best_trial()
    model = search.load_best_model(best_trial)
    table = search.build_trial_table(best_trial)
    model.save(run.model_directory, overwrite=True)
    run.write_table("trials.csv", table)
    write_text(run.log_directory / "best.toml", tomli_w.dumps(best_trial.values))
    finalists = table[table["state"].isin(["winner", "finished"])].drop(
        columns=["short_score", "steps"]
    )
    fields = finalists.map(lambda value: f"{value:.3g}" if isinstance(value, float) else str(value))
    log.info(format_table(list(finalists), fields.to_numpy().tolist()))
    log.info(f"Trial {best_trial.number} has the best score. Trial 0 has the command's settings.")
    training = model.training
    log_objective(context.settings, training)
    log.info(f"{describe_outcome(training)} The model is in {run.model_directory}.")
    copy_metrics(model, run)
    plot_training(model, run)
    return model, context.settings.with_values(**best_trial.values)


def remove_trials(run: RunDirectory) -> None:
    """Delete the trial directories of `run`. --resume needs them until the best model is tested."""
    for directory in [*run.log_directory.glob("trial-*"), *run.log_directory.glob("final-*")]:
        delete_run_outputs(replace(run, name=f"{run.name}/{directory.name}"))
