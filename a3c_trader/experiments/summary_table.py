"""The tables of an experiment, and statistics over its runs."""

from collections.abc import Sequence

import numpy as np

from a3c_trader.console import METRIC_COLUMNS, PORTFOLIO_METRIC_COLUMNS, format_metric_values
from a3c_trader.evaluation.fallback import NETWORK_SUFFIX
from a3c_trader.evaluation.metrics import compute_sharpe_ratio
from a3c_trader.evaluation.significance import compute_deflated_sharpe
from a3c_trader.evaluation.types import HELD, NEVER_TRADED, STRESS_LABELS, PortfolioEvaluation
from a3c_trader.experiments.finished_runs import FinishedRun, TradingRun
from a3c_trader.report.html_report import TextTable
from a3c_trader.report.summary import BestRun
from a3c_trader.serialization import JsonObject, to_json_object


def describe_cost_difference(runs: Sequence[FinishedRun]) -> list[str]:
    """Return a sentence on the first cost rate in which two of `runs` differ, if any does."""
    costs = {run.label: run.summary.costs for run in runs if run.summary.costs}
    labels = list(costs)
    for label in labels[1:]:
        first = {"purchase_tax": 0.0} | costs[labels[0]]  # which is omitted if 0
        second = {"purchase_tax": 0.0} | costs[label]
        for name in first:
            if first[name] != second[name]:
                return [
                    f"These runs had different costs: --{name} is {format_rate(first[name])} in "
                    f"{labels[0]}, and {format_rate(second[name])} in {label}."
                ]
    return []


def format_rate(rate: float | None) -> str:
    return "the default" if rate is None else f"{rate:g}"


def build_row(run: FinishedRun) -> JsonObject:
    """Return the row of `run` in summary.csv, and in `runs` of summary.json."""
    summary = run.summary
    row: JsonObject = {"run": run.label, "code": summary.code, "model": summary.model}
    if not isinstance(run, TradingRun):
        details = summary.task_evaluation or summary.prediction or summary.bars or {}
        return row | to_json_object(details)
    evaluation = run.evaluation
    test = evaluation.significance
    # The validation score is the best checkpoint's, and a fallback's network is the last one.
    training = None if run.is_network else summary.training
    row["validation_score"] = training.score if training else None
    row |= {"first": test.first_date, "last": test.last_date, **to_json_object(evaluation.metrics)}
    row["sharpe_low"], row["sharpe_high"] = row.pop("sharpe_interval")
    row["buy_and_hold_return"] = evaluation.benchmark.total_return
    row["buy_and_hold_sharpe"] = evaluation.benchmark.sharpe
    if index := evaluation.index:
        row |= {"index_return": index.total_return, "index_sharpe": index.sharpe}
    if isinstance(evaluation, PortfolioEvaluation):
        row["rank_ic"] = evaluation.rank_ic
    row["sharpe_difference"] = evaluation.difference.sharpe
    row["difference_low"], row["difference_high"] = evaluation.difference.interval
    return row | {
        "p_value": test.p_value,
        "verdict": test.verdict,
        "p_value_alone": test.uncorrected_p_value,
    }


def format_plain_table(rows: Sequence[JsonObject]) -> TextTable:
    """Return every scalar column of `rows`, for runs that did not trade."""
    names = (name for row in rows for name, value in row.items() if not isinstance(value, dict))
    header = list(dict.fromkeys(names))
    return TextTable(header, [[format_field(row.get(name)) for name in header] for row in rows])


def format_field(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def format_trading_table(runs: Sequence[TradingRun], rows: Sequence[JsonObject]) -> TextTable:
    """Return the verdicts and the main metrics in the `rows` of `runs`."""
    metric_columns = METRIC_COLUMNS
    benchmark = "Hold's"
    if all(isinstance(run.evaluation, PortfolioEvaluation) for run in runs):
        metric_columns = PORTFOLIO_METRIC_COLUMNS | {"rank_ic": ("Rank IC", "{:.3f}")}
        benchmark = "Benchmark's"
    columns = {
        "verdict": ("Verdict", "{}"),
        "p_value": ("p", "{:.2g}"),
        **metric_columns,
        "buy_and_hold_return": (f"{benchmark} return", "{:+.1%}"),
        "buy_and_hold_sharpe": (f"{benchmark} Sharpe", "{:.2f}"),
        "validation_score": ("Validation", "{:.3f}"),
    }
    if any("index_return" in row for row in rows):
        columns["index_return"] = ("Index's return", "{:+.1%}")
    header = ["Run", *(title for title, _ in columns.values())]
    pairs = zip(runs, rows, strict=True)
    return TextTable(
        header, [[run.curve_label, *format_metric_values(row, columns)] for run, row in pairs]
    )


def find_best_run(runs: Sequence[TradingRun]) -> BestRun:
    """Return the one of `runs` with the highest Sharpe ratio, and its deflated Sharpe ratio."""
    best = max(runs, key=lambda run: run.evaluation.metrics.sharpe)
    if best.evaluation.significance.position_pattern in (NEVER_TRADED, HELD):
        return BestRun(best.label, 0.0, best.is_network)
    bar_sharpes = [float(compute_sharpe_ratio(run.residual_returns, 1)) for run in runs]
    return BestRun(
        best.label, compute_deflated_sharpe(best.residual_returns, bar_sharpes), best.is_network
    )


def compute_sharpe_spread(runs: Sequence[TradingRun]) -> dict[str, float]:
    sharpes = [run.evaluation.metrics.sharpe for run in runs]
    return {"min": min(sharpes), "median": float(np.median(sharpes)), "max": max(sharpes)}


def describe_best_run(best: BestRun, spread: dict[str, float]) -> list[str]:
    label = best.label + NETWORK_SUFFIX if best.is_network else best.label
    return [
        "Sharpe ratios run from {min:.2f} to {max:.2f}, with a median of {median:.2f}.".format(
            **spread
        ),
        f"The best is {label}. Beyond holding, its deflated Sharpe ratio is "
        f"{best.deflated_sharpe:.2f}, where 0.95 or more would be significant.",
    ]


def format_stress_table(runs: Sequence[TradingRun]) -> TextTable:
    """Return the stress tests of `runs` on all their dates, as no decisions are kept to replay."""
    rows = []
    for run in runs:
        evaluation = run.full_evaluation
        variants = [evaluation.metrics, *map(evaluation.variants.get, STRESS_LABELS)]
        returns = [f"{metrics.total_return:+.1%}" if metrics else "" for metrics in variants]
        top_feature = next(iter(evaluation.feature_importance or ()), "")
        top_feature = "nothing" if evaluation.ignores_features else top_feature
        rows.append([run.curve_label, *returns, top_feature])
    return TextTable(["Run", "Return", *STRESS_LABELS.values(), "Uses most"], rows)
