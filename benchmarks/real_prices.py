"""Held-out results on eight real stocks and funds."""

import json
from pathlib import Path

import pandas as pd

from a3c_trader.evaluation.metrics import compute_sharpe_ratio
from a3c_trader.evaluation.significance import bootstrap_sharpe
from benchmarks.common import BenchmarkRunner, get_network_metrics, print_table

FILE_STEMS = {
    "005380": "005380_hyundai_1990_2023",
    "005930": "005930_samsung_adjusted_1990_2023",
    "069500": "069500_kodex200_etf",
    "114800": "114800_kodex_inverse_etf",
    "SPY": "SPY",
    "AAPL": "AAPL",
    "AIG": "AIG",
    "GE": "GE",
}
BASELINE_LABEL = "Buy and hold"
SEEDS = range(3)
MODELS = ("LSTMDNN", "DNN")


def measure_separate_models(runner: BenchmarkRunner) -> None:
    measure_holdout_results(runner, "")


def measure_pooled_models(runner: BenchmarkRunner) -> None:
    measure_holdout_results(runner, "--pool")


def read_returns(directory: Path, *file_names: str) -> pd.Series:
    """Return the per-bar returns of the first ledger of `file_names` that exists in `directory`."""
    ledger_path = next(filter(Path.exists, (directory / file_name for file_name in file_names)))
    return pd.read_csv(ledger_path, index_col="date").equity.pct_change()[1:]


def measure_holdout_results(runner: BenchmarkRunner, flags: str) -> None:
    """Train `MODELS` on every ticker with `flags`, and print Sharpe ratios and test outcomes."""
    if not runner.real_data_directory:
        print("\nReal prices were skipped: set A3C_REAL_DATA to the parent directory of markets/.")
        return
    price_directory = runner.real_data_directory / "markets"
    price_paths = [price_directory / f"{stem}.csv" for stem in FILE_STEMS.values()]
    common_flags = f"--start_date 20040101 --holdout 20180101 {flags} --code {' '.join(FILE_STEMS)}"
    log_directories = {
        (model, seed): runner.run_command(
            f"real{flags}-{model}-{seed}",
            f"{common_flags} --model {model} --seed {seed} --data",
            *price_paths,
        ).log_directory
        for model in MODELS
        for seed in SEEDS
    }
    ledger_sources = {
        (f"{model} {policy_kind}", seed): (log_directory, file_names)
        for policy_kind, file_names in (
            ("network", ["network_ledger.csv", "ledger.csv"]),
            ("agent", ["ledger.csv"]),
        )
        for (model, seed), log_directory in log_directories.items()
    }
    ledger_sources[BASELINE_LABEL, 0] = log_directories[MODELS[0], 0], ["buy_and_hold.csv"]
    returns = pd.DataFrame(
        {
            (strategy, seed, code): read_returns(log_directory / code, *file_names)
            for (strategy, seed), (log_directory, file_names) in ledger_sources.items()
            for code in FILE_STEMS
        }
    ).sort_index()
    sharpe_ratios = pd.Series(compute_sharpe_ratio(returns.to_numpy(), 252), returns.columns)
    resamples = pd.DataFrame(bootstrap_sharpe(returns.to_numpy(), 252), columns=returns.columns)
    strategies = list(returns.columns.unique(0))
    network_metrics = pd.DataFrame(
        {
            (f"{model} network", seed, code): get_network_metrics(summary["test"])
            | summary["training"]
            for (model, seed), log_directory in log_directories.items()
            for code in FILE_STEMS
            for summary in [json.loads((log_directory / code / "summary.json").read_bytes())]
        }
    ).T

    def format_sharpe_ratios(strategy: str, code: str) -> str:
        seed_ratios = sharpe_ratios.xs((strategy, code), level=(0, 2))
        if "network" not in strategy:
            return f"{seed_ratios.mean():.2f}"
        fill_counts = network_metrics.trades.xs((strategy, code), level=(0, 2))
        return " ".join(f"{ratio:.2f}" for ratio in seed_ratios) + f" ({fill_counts.min()})"

    def format_baseline_difference(strategy: str) -> str:
        difference = sharpe_ratios[strategy].mean() - sharpe_ratios[BASELINE_LABEL].mean()
        baseline_means = resamples[BASELINE_LABEL].mean(axis=1)
        standard_error = (resamples[strategy].mean(axis=1) - baseline_means).std()
        return f"{difference:+.2f} ({standard_error:.2f})"

    rows = [
        [code, *(format_sharpe_ratios(strategy, code) for strategy in strategies)]
        for code in FILE_STEMS
    ]
    formatted_means = [f"**{sharpe_ratios[strategy].mean():.2f}**" for strategy in strategies]
    rows.append(["**Mean**", *formatted_means])
    differences = map(format_baseline_difference, strategies[:-1])
    rows.append(["Less buy-and-hold (standard error)", *differences, ""])
    print_table("Held-out Sharpe ratios on real prices (fewest fills)", ["Code", *strategies], rows)
    correlations = returns["LSTMDNN network"].corrwith(returns["DNN network"])
    network_statistics = {
        "Networks": len(network_metrics),
        "With the `reward` objective": (network_metrics.objective == "reward").sum(),
        "Passed validation": (network_metrics.kept == "checkpoint").sum(),
        "Timing p < 0.05, uncorrected": (network_metrics.uncorrected_p_value < 0.05).sum(),
        "Called `skill`, after the looks so far": (network_metrics.verdict == "skill").sum(),
        "Highest correlation of LSTMDNN's and DNN's returns": f"{correlations.max():.2f}",
    }
    print_table("The trained networks", ["Figure", "Value"], network_statistics.items())
