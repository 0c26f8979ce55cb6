"""Held-out Sharpe ratios relative to the oracle, on markets whose optimal strategy is known."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

import pandas as pd

from benchmarks.common import (
    FEE_RATE,
    SYNTHETIC_FLAGS,
    BenchmarkRunner,
    compute_oracle_sharpe,
    compute_relative_sharpe,
    get_network_metrics,
    print_table,
)

SEEDS = range(5)


class LearningCase(NamedTuple):
    """The synthetic market, costs and additional flags of one table row."""

    market_kind: str
    flags: str = ""
    lag: int = 4
    tax_rate: float = 0.0
    bar_count: int = 8000
    edge: float | None = None
    fee_rate: float = FEE_RATE

    def write_markets(self, runner: BenchmarkRunner) -> list[Path]:
        """Write one market for each of `SEEDS`, and return their paths."""
        return [
            runner.write_market(self.market_kind, seed, self.lag, self.bar_count, self.edge)
            for seed in SEEDS
        ]


DEFAULT_CASES = {
    "`echo`": LearningCase("echo"),
    "`trend`": LearningCase("trend"),
}
REWARD_OBJECTIVE_CASES = {
    f"`{kind}`, `--objective reward`": LearningCase(kind, "--objective reward --max_seconds 60")
    for kind in ("echo", "trend")
}
WEAK_SIGNAL_CASES = {
    "`echo --edge 0.09`": LearningCase("echo", bar_count=40_000, edge=0.09, fee_rate=0.0001),
    "`trend --edge 0.11`": LearningCase("trend", bar_count=40_000, edge=0.11, fee_rate=0.0001),
}
VARIANT_CASES = {
    "`trend`, 0.3% tax": LearningCase("trend", tax_rate=0.003),
    "`echo`, lag 2": LearningCase("echo", lag=2),
    "`echo`, lag 6": LearningCase("echo", lag=6),
    "`echo`, DNN": LearningCase("echo", "--model DNN"),
}
SCORE_HEADER = ["Market", "Median", "Seeds 0 to 4"]


def format_score_row(label: str, scores: list[float]) -> list[str]:
    """Return a table row of `label`, the median of `scores`, and the individual scores."""
    return [label, f"**{median(scores):.2f}**", " ".join(f"{score:.2f}" for score in scores)]


def measure_cases(runner: BenchmarkRunner, part_name: str, cases: dict[str, LearningCase]) -> None:
    """Train on each of `cases`, and print its relative Sharpe ratios and median training time."""
    rows = []
    for case_index, (label, case) in enumerate(cases.items()):
        market_paths = case.write_markets(runner)
        flags = f"{SYNTHETIC_FLAGS} --tax {case.tax_rate} --fee {case.fee_rate} {case.flags}"
        runs = runner.run_batch(f"{part_name}-{case_index}", f"{flags} --jobs 1", market_paths)
        scores = [
            compute_relative_sharpe(run, market_path, case.tax_rate, case.fee_rate)
            for run, market_path in zip(runs, market_paths, strict=True)
        ]
        median_seconds = median(run.summary["training"]["seconds"] for run in runs)
        rows.append([*format_score_row(label, scores), f"{median_seconds:.0f}"])
    print_table("Share of the oracle's Sharpe ratio", [*SCORE_HEADER, "Seconds"], rows)


def measure_default_settings(runner: BenchmarkRunner) -> None:
    measure_cases(runner, "planted", DEFAULT_CASES)


def measure_reward_objective(runner: BenchmarkRunner) -> None:
    measure_cases(runner, "reward", REWARD_OBJECTIVE_CASES)


def measure_weak_signals(runner: BenchmarkRunner) -> None:
    measure_cases(runner, "faint", WEAK_SIGNAL_CASES)


def measure_variants(runner: BenchmarkRunner) -> None:
    measure_cases(runner, "varied", VARIANT_CASES)


def measure_lasso_baseline(runner: BenchmarkRunner) -> None:
    rows = []
    for label, case in (DEFAULT_CASES | WEAK_SIGNAL_CASES).items():
        scores = []
        for market_path in case.write_markets(runner):
            metrics = runner.run_baseline("lasso", market_path, fee_rate=case.fee_rate)
            oracle_sharpe = compute_oracle_sharpe(
                market_path, metrics["first"], fee_rate=case.fee_rate
            )
            scores.append(metrics["sharpe"] / oracle_sharpe)
        rows.append(format_score_row(label, scores))
    print_table("A lasso's share", SCORE_HEADER, rows)


def measure_recurrent_ppo_baseline(runner: BenchmarkRunner) -> None:
    scores = []
    for market_path in LearningCase("echo").write_markets(runner):
        decision_dates = pd.read_csv(market_path).Date[76:-2]  # the bars on which RecurrentPPO acts
        holdout_start = decision_dates.iloc[int(len(decision_dates) * 0.7)]
        oracle_sharpe = compute_oracle_sharpe(market_path, holdout_start)
        metrics = runner.run_baseline("recurrent", market_path, "--seconds 60 --envs 64")
        scores.append(metrics["sharpe"] / oracle_sharpe)
    print_table("RecurrentPPO's share", SCORE_HEADER, [format_score_row("`echo`", scores)])


def count_false_positives(runner: BenchmarkRunner) -> None:
    """Train on 60 `noise` markets, and print how many runs pass each selection stage and test."""
    market_paths = [runner.write_market("noise", seed) for seed in range(60)]
    summaries = [run.summary for run in runner.run_batch("noise", SYNTHETIC_FLAGS, market_paths)]
    training_summaries = pd.DataFrame([summary["training"] for summary in summaries])
    network_metrics = pd.DataFrame([get_network_metrics(summary["test"]) for summary in summaries])
    rows = [
        ["An input passed feature selection", training_summaries.inputs.map(bool).sum()],
        ["The network passed validation", (training_summaries.kept == "checkpoint").sum()],
        ["The network made at least ten fills", (network_metrics.trades >= 10).sum()],
        ["Its timing had p < 0.05", (network_metrics.p_value < 0.05).sum()],
        ["It was called `skill`, each judged alone", (network_metrics.verdict == "skill").sum()],
    ]
    print_table("Sixty noise markets", ["Figure", "Runs"], rows)
