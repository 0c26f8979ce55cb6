"""The test of a model on a Gymnasium task."""

import logging

from a3c_trader.commands.context import RunContext
from a3c_trader.evaluation.types import PredictionError, TaskEvaluation
from a3c_trader.plotting import BLUE
from a3c_trader.report.html_report import ReportConclusion, Section, write_html_report
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.report.series import PlotSeries
from a3c_trader.report.single_result import report_prediction_errors
from a3c_trader.report.summary import RunSummary
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.utils import decode_surrogates

log = logging.getLogger("a3c_trader")


def evaluate_on_task(context: RunContext, model: Model, run: RunDirectory) -> None:
    """Play the test episodes with `model`, and write the report and the summary into `run`."""
    from a3c_trader.report.task_frames import record_episode
    from a3c_trader.tasks.episodes import TEST_SEED, evaluate_agent
    from a3c_trader.tasks.task import GymTask

    settings = context.settings
    task = GymTask(settings, model.metadata.spaces, model.metadata.scaler)
    seed = TEST_SEED + settings.run.seed * 10_000
    if context.parent:
        with context.parent.load_agents(settings) as (agent,):
            parent_returns, _ = evaluate_agent(agent, task, seed)
        log.info(f"Before the update, the mean return was {parent_returns.mean():.2f}.")
    with model.load_agents(settings) as (agent,):
        returns, errors = evaluate_agent(agent, task, seed)
        count = len(returns)
        standard_error = float(returns.std(ddof=1) / count**0.5) if count > 1 else 0.0
        evaluation = TaskEvaluation(count, float(returns.mean()), standard_error)
        sentence = (
            f"Mean return over {count} test episodes: {evaluation.mean_return:.2f} "
            f"(standard error {standard_error:.2f})."
        )
        log.info(sentence)
        if settings.run.video or settings.run.mode == "test":
            record_episode(
                agent,
                task.create_episodes(1, seed, is_rendered=True),
                run.log_directory / "video.mp4",
            )
    write_task_report(run, model, settings, sentence)
    report_prediction_errors(run, errors)
    run.write_summary(
        RunSummary(
            mode=settings.run.mode,
            code=decode_surrogates(settings.task.name or ""),
            model=settings.run.model,
            training=model.metadata.training,
            loaded_model=settings.run.load,
            prediction_error=PredictionError.from_steps(errors),
            task_evaluation=evaluation,
        )
    )


def write_task_report(run: RunDirectory, model: Model, settings: Settings, sentence: str) -> None:
    metrics = model.metrics.reindex(columns=["steps", "validation_score"]).dropna()
    scores = metrics.set_index("steps")["validation_score"]
    series = PlotSeries("Mean return, by agent steps", BLUE, scores)
    section = Section("Validation in training", series_list=[series], is_percentage=False)
    verdict = ReportConclusion(sentence, "Set it beside another agent with --mode compare.")
    title = f"{settings.run.model} on {settings.task.name}"
    write_html_report(run.log_directory, title, verdict, [section] if len(scores) else [], settings)
