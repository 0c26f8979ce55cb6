"""`--mode walkforward`: each fold is traded by a model that was trained on the bars before it."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from a3c_trader.commands.context import RunContext
from a3c_trader.commands.training import log_split, train_with_logs
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.training.model import Model
from a3c_trader.training.splits import DataSplit, split_folds
from a3c_trader.training.trainer import train_folds_in_sequence
from a3c_trader.training.worker_pool import start_workers
from a3c_trader.utils import RunError, UserError

log = logging.getLogger("a3c_trader")


def run_walk_forward(context: RunContext, run: RunDirectory) -> None:
    price_data = context.price_data[0]
    folds = split_folds(price_data, context.settings)
    rows = range(folds[0].held_out.start, price_data.rows.stop)
    backtest = context.pipeline.open_backtest(price_data, rows, context.settings)
    backtest.validate_features()
    backtest.log_costs()
    models = train_folds(context, folds, run)
    test = context.begin_holdout_test(backtest, *models)
    result = backtest.evaluate_folds(folds, models, test.count)
    test.write_outcome(result.evaluation, run)
    log.info(f"\n{result}")
    result.write_files(run)


def train_fold(context: RunContext, run: RunDirectory) -> Model:
    """Train `context.fold`, as an update of `context.loaded_model` if there is one."""
    assert context.fold
    parent = context.loaded_model
    settings = context.settings
    log_split(context.price_data[0], context.fold)
    start_workers(settings.budget.worker_count)  # while the features are computed
    spec = context.pipeline.build_training_spec(
        context.price_data, [context.fold], settings, parent
    )
    return train_with_logs(spec, settings, run, parent)


def train_folds(context: RunContext, folds: Sequence[DataSplit], run: RunDirectory) -> list[Model]:
    """Train `folds` in subdirectories of `run`. Independent folds are spread over `--jobs`."""
    settings = context.settings
    fold_runs = {fold: run.create_child(f"fold{number}") for number, fold in enumerate(folds, 1)}
    is_sequential = settings.scope.refits_folds or (settings.experiment.jobs or 1) == 1

    def train_locally(fold: DataSplit, parent: Model | None) -> Model:
        log.info(f"\nFold {folds.index(fold) + 1} of {len(folds)}")
        return train_fold(replace(context, fold=fold, loaded_model=parent), fold_runs[fold])

    if is_sequential and not settings.experiment.cluster:
        return train_folds_in_sequence(folds, settings, train_locally)
    from a3c_trader.experiments.scheduling import create_executor, run_jobs

    executor, worker_count = create_executor(settings, train_fold, run.stop_event, len(folds))
    job_context = replace(context, settings=settings.with_values(workers=worker_count))

    def train_as_jobs(job_folds: Sequence[DataSplit], parent: Model | None) -> list[Model]:
        jobs = {
            fold_runs[fold]: partial(replace, job_context, fold=fold, loaded_model=parent)
            for fold in job_folds
        }
        later_count = len(folds) - 1 - folds.index(job_folds[-1])
        failures = run_jobs(jobs, executor, run.stop_event, len(folds), later_count)
        for fold_run, failure in failures.items():
            error_type = UserError if failure.exit_status == 2 else RunError
            raise error_type(f"{fold_run.log_directory.name} failed: {failure.message}")
        return [Model.from_directory(fold_run.model_directory, fold_run.name) for fold_run in jobs]

    with contextlib.closing(executor):
        if not is_sequential:
            return train_as_jobs(folds, None)
        return train_folds_in_sequence(
            folds, settings, lambda fold, parent: train_as_jobs([fold], parent)[0]
        )
