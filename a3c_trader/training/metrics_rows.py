"""The rows of metrics.csv."""

from a3c_trader.learner import TrainingProgress

LEADING_METRICS = ("total_loss", "actor_loss", "critic_loss", "entropy", "explained_variance")


def has_throughput(report: TrainingProgress) -> bool:
    """Return whether `report` has enough updates to measure throughput.

    The timer starts at the first update, so the earliest rates would be overestimated.
    """
    return report.updates > 2 and report.seconds > 0


def build_metrics_row(
    report: TrainingProgress, validation_score: float | None
) -> dict[str, float | None]:
    """Return the row of metrics.csv for `report`."""
    has_rates = has_throughput(report)
    return {
        "steps": report.steps,
        "updates": report.updates,
        "seconds": report.seconds,
        **{name: report.metrics[name] for name in LEADING_METRICS if name in report.metrics},
        **report.metrics,
        "validation_score": validation_score,
        "steps_per_second": report.steps / report.seconds if has_rates else None,
        "windows_per_second": report.windows / report.seconds if has_rates else None,
    }
