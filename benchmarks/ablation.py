"""Ablation studies: the effect on the score of changing one setting at a time."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import mean, stdev

import pandas as pd

from a3c_trader.settings import Settings
from a3c_trader.settings.agents import MODEL_DEFAULTS
from benchmarks.common import (
    SYNTHETIC_FLAGS,
    BenchmarkRunner,
    MeasuredRun,
    print_table,
    simulate_oracle,
)
from benchmarks.make_market import make_market

type SettingOverrides = Mapping[str, object]


@dataclass(frozen=True)
class AblationCase:
    """The model, synthetic markets and training budget of one table column."""

    title: str
    model: str
    market_kind: str
    lag: int
    tax_rate: float
    seeds: range  # disjoint from the seeds of every other table
    step_count: int
    bar_count: int = 8000
    edge: float | None = None


DEFAULT_CASES = (
    AblationCase("LSTMDNN on `echo`, lag 6", "LSTMDNN", "echo", 6, 0.0, range(200, 204), 600_000),
    AblationCase("DNN on `trend`, 0.3% tax", "DNN", "trend", 4, 0.003, range(204, 210), 600_000),
)
LONG_TRAINING_CASE = AblationCase(
    title="LSTMDNN on `trend --edge 0.15`",
    model="LSTMDNN",
    market_kind="trend",
    lag=4,
    tax_rate=0.0,
    seeds=range(220, 224),
    step_count=2_500_000,
    bar_count=16_000,
    edge=0.15,
)
MODEL_DEFAULT_CASES = (
    AblationCase("QLEARNING", "QLEARNING", "trend", 4, 0.0, range(210, 216), 400_000),
    AblationCase("DVRL", "DVRL", "trend", 4, 0.0, range(210, 216), 150_000),
)
ABLATIONS: tuple[SettingOverrides, ...] = (
    {"risk_aversion": 0},
    {"entropy_weight": 0.05},
    {"averaging": 0},
    {"weight_decay": 0},
    {"gamma": 0},
)


def format_flags(overrides: SettingOverrides) -> str:
    return " ".join(f"--{name} {value}" for name, value in overrides.items())


def compute_noise_returns(case: AblationCase, seed: int) -> pd.Series:
    """Return the unpredictable component of each open-to-close return in the market of `seed`."""
    # With `edge` 0, the market has the same random draws and no drift.
    bars, _ = make_market(case.market_kind, case.bar_count, seed, case.lag, edge=0.0)
    return (bars.Close / bars.Open - 1).set_axis(bars.index.strftime("%Y-%m-%d"))


def compute_denoised_score(
    run: MeasuredRun, oracle_ledger: pd.DataFrame, noise_returns: pd.Series
) -> float:
    """Return the Sharpe ratio of `run` divided by the oracle's, with reduced variance.

    The profit due to `noise_returns` is subtracted from both mean returns.
    """
    ledger = pd.read_csv(run.log_directory / "ledger.csv", index_col="date")
    returns = ledger.equity.pct_change()
    exposure = ledger.position * ledger.open / ledger.equity.shift()
    denoised_returns = returns - exposure * noise_returns
    agent_sharpe = denoised_returns.mean() / returns.std() if returns.std() else 0.0
    denoised_oracle_returns = oracle_ledger.gain - oracle_ledger.exposure * noise_returns.shift(-1)
    oracle_sharpe = denoised_oracle_returns.mean() / oracle_ledger.gain.std()
    return agent_sharpe / oracle_sharpe


def measure_scores(
    runner: BenchmarkRunner, case: AblationCase, overrides: SettingOverrides
) -> list[float]:
    """Train `case` with `overrides`, and return the denoised score for each of its seeds."""
    flags = f"{SYNTHETIC_FLAGS} --model {case.model} --tax {case.tax_rate} --lot 0.000001"
    flags += f" --workers 1 --steps {case.step_count} {format_flags(overrides)}"
    market_paths = [
        runner.write_market(case.market_kind, seed, case.lag, case.bar_count, case.edge)
        for seed in case.seeds
    ]
    override_labels = [f"{name}-{value}" for name, value in overrides.items()]
    batch_name = "-".join(["ablation", case.model, str(case.step_count), *override_labels])
    runs = runner.run_batch(batch_name, flags, market_paths)
    scores = []
    for run, market_path, seed in zip(runs, market_paths, case.seeds, strict=True):
        oracle_ledger = simulate_oracle(market_path, run.summary["test"]["first"], case.tax_rate)
        scores.append(compute_denoised_score(run, oracle_ledger, compute_noise_returns(case, seed)))
    return scores


def format_paired_difference(
    ablated_scores: Sequence[float], default_scores: Sequence[float]
) -> str:
    """Format the mean of `ablated_scores` minus `default_scores`, with its standard error."""
    differences = [
        ablated_score - default_score
        for ablated_score, default_score in zip(ablated_scores, default_scores, strict=True)
    ]
    return f"{mean(differences):+.3f} ({stdev(differences) / len(differences) ** 0.5:.3f})"


def compare_ablations(
    runner: BenchmarkRunner, cases: Sequence[AblationCase], ablations: Sequence[SettingOverrides]
) -> None:
    """Print the score of `cases` with default settings, and the effect of each of `ablations`."""
    with ThreadPoolExecutor(2) as pool:
        default_futures, *ablation_futures = (
            [pool.submit(measure_scores, runner, case, overrides) for case in cases]
            for overrides in ({}, *ablations)
        )
    default_scores = [future.result() for future in default_futures]
    rows = [["The defaults", *(f"{mean(scores):.3f}" for scores in default_scores)]]
    for overrides, futures in zip(ablations, ablation_futures, strict=True):
        ablated_scores = [future.result() for future in futures]
        differences = map(format_paired_difference, ablated_scores, default_scores, strict=True)
        rows.append([f"`{format_flags(overrides)}`", *differences])
    print_table("Ablation", ["Change", *(case.title for case in cases)], rows)


def ablate_settings(runner: BenchmarkRunner) -> None:
    compare_ablations(runner, DEFAULT_CASES, ABLATIONS)


def ablate_anchoring(runner: BenchmarkRunner) -> None:
    """Ablate `--anchoring` in a long run, since `DEFAULT_CASES` are too short to overfit."""
    compare_ablations(runner, [LONG_TRAINING_CASE], [{"anchoring": 0}])


def ablate_model_defaults(runner: BenchmarkRunner) -> None:
    """Reset each model-specific default of QLEARNING and DVRL to LSTMDNN's value."""
    default_values = Settings().get_values()
    for case in MODEL_DEFAULT_CASES:
        ablations = [{name: default_values[name]} for name in MODEL_DEFAULTS[case.model]]
        compare_ablations(runner, [case], ablations)
