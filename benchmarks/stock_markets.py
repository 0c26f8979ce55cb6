"""Portfolios of real stocks: three markets beside Qlib, and the accounts that the README shows."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks import referee
from benchmarks.common import (
    REPOSITORY_ROOT,
    BenchmarkRunner,
    MeasuredRun,
    measure_command,
    print_table,
)
from benchmarks.portfolios import SEEDS, format_mean_and_values, get_universe_directory

QLIB_HORIZONS = (5, 20)
QLIB_COST_FLAGS = "--slippage 0.001 --impact 0"
INDEX_FUND_FILE = "069500_kodex200_etf.csv"
ACCOUNT_FLAGS = {
    "default": "--delay 1",
    "small": "--positions 15 --rebalance weekly --delay 1 --balance 30000000",
    "neutral": "--market_neutral --delay 1",
}
PAPER_DATES = ("20190930", "20191031", "20191129", "20191230")


class Market(NamedTuple):
    """A universe's file name, its costs in `referee` and in flags, and its first held-out date."""

    name: str
    referee_market: str
    cost_flags: str
    holdout: str

    def get_paths(self, runner: BenchmarkRunner) -> tuple[Path, Path]:
        """Return the files of the bars and of the members."""
        directory = get_universe_directory(runner)
        return directory / f"{self.name}.parquet", directory / f"{self.name}_members.csv"

    def train_seeds(
        self, runner: BenchmarkRunner, label: str, flags: str, *arguments: object
    ) -> list[MeasuredRun]:
        """Run the default command with `flags` for each seed, always without a cache."""
        bars_path, constituents_path = self.get_paths(runner)
        flags = f"--portfolio --adjusted --holdout {self.holdout} {self.cost_flags} {flags}"
        runs = []
        for seed in SEEDS:
            runner.clear_data_cache()
            data_arguments = "--data", bars_path, "--members", constituents_path, "--seed", seed
            name = f"{self.name}-{label}-{seed}"
            runs.append(runner.run_command(name, flags, *arguments, *data_arguments))
        return runs


KOREA = Market("korea", "krx", "--market krx", "2016-01-01")
MARKETS = (
    KOREA,
    Market("china", "china", "--market stock --fee 0.0005 --tax 0.001", "2022-01-01"),
    Market("us", "us", "", "2016-01-01"),
)


def run_qlib(runner: BenchmarkRunner, market: Market) -> dict[str, float]:
    """Run qlib_baseline.py unless it is cached. Return the seconds per stage and the peak "MB"."""
    output_directory = runner.root_directory / f"qlib-{market.name}"
    cache_path = output_directory.with_suffix(".json")
    if not cache_path.exists():
        if not runner.qlib_python:
            raise SystemExit("This part needs --qlib, the Python that has Qlib.")
        script_path = REPOSITORY_ROOT / "benchmarks" / "qlib_baseline.py"
        stdout_path = output_directory.with_suffix(".txt")
        arguments: list[str | Path] = [*market.get_paths(runner), market.holdout, output_directory]
        with stdout_path.open("wb") as stdout:
            run = measure_command(
                [runner.qlib_python, script_path, *arguments], output_directory, stdout
            )
        seconds_by_stage = json.loads(stdout_path.read_text().splitlines()[-1])
        totals = {"all": run.elapsed_seconds, "MB": run.peak_total_mb}
        cache_path.write_text(json.dumps(seconds_by_stage | totals))
    return json.loads(cache_path.read_text())


def find_best_qlib_rule(runner: BenchmarkRunner, market: Market, delay: int) -> dict[str, float]:
    """Return the metrics of Qlib's model and trading rule with the highest information ratio."""
    panel = referee.read_panel(*market.get_paths(runner))
    rules = []
    for horizon in QLIB_HORIZONS:
        scores_path = runner.root_directory / f"qlib-{market.name}" / f"scores_{horizon}.csv"
        evaluation = referee.evaluate_scores(panel, scores_path, market.referee_market, delay=delay)
        rules += evaluation["rules"].values()
    return max(rules, key=lambda metrics: metrics["information_ratio"])


def list_metric(runs: Sequence[MeasuredRun], account: str, metric: str) -> list[float]:
    return [run.summary["test"][account][metric] for run in runs]


def format_accounts(runs: Sequence[MeasuredRun]) -> list[str]:
    """Return the IR, the excess return, the turnover and the IR at doubled costs of `runs`."""
    return [
        format_mean_and_values(list_metric(runs, "agent", "information_ratio"), ".2f"),
        f"{mean(list_metric(runs, 'agent', 'excess_return')):+.1%}",
        f"{mean(list_metric(runs, 'agent', 'turnover')):.0f}",
        f"{mean(list_metric(runs, 'costs_doubled', 'information_ratio')):.2f}",
    ]


def measure_stock_markets(runner: BenchmarkRunner) -> None:
    """Compare the default command with Qlib on each market, with and without a delay."""
    profit_rows = []
    speed_rows = []
    for market in MARKETS:
        qlib = run_qlib(runner, market)
        all_runs = []
        for delay in (1, 0):
            runs = market.train_seeds(runner, f"delay{delay}", f"{QLIB_COST_FLAGS} --delay {delay}")
            all_runs += runs
            rule = find_best_qlib_rule(runner, market, delay)
            qlib_fields = f"{rule['information_ratio']:.2f}", f"{rule['turnover']:.0f}"
            profit_rows.append([market.name, str(delay), *format_accounts(runs), *qlib_fields])
        seconds = mean(run.elapsed_seconds for run in all_runs)
        qlib_seconds = qlib["features"] + qlib[f"model_{QLIB_HORIZONS[0]}"]
        speed_rows.append(
            [
                market.name,
                f"{seconds:.0f}",
                f"{max(run.peak_total_mb for run in all_runs):,.0f}",
                f"{qlib_seconds:.0f}",
                f"{qlib['all']:.0f}",
                f"{qlib['MB']:,.0f}",
            ]
        )
    header = ["IR", "Excess", "Turnover", "IR, costs doubled", "Qlib's IR", "Qlib's turnover"]
    print_table("Stock markets", ["Market", "Delay", *header], profit_rows)
    header = ["Market", "Seconds", "MB", "Qlib, one model", "Qlib, in all", "Qlib's MB"]
    print_table("Their times", header, speed_rows)


def measure_korean_accounts(runner: BenchmarkRunner) -> None:
    """Print the Korean accounts that a user could follow, at the default costs."""
    assert runner.real_data_directory
    index_arguments = "--benchmark", runner.real_data_directory / "markets" / INDEX_FUND_FILE
    rows = []
    for label, flags in ACCOUNT_FLAGS.items():
        runs = KOREA.train_seeds(runner, label, flags, *index_arguments)
        returns = format_mean_and_values(list_metric(runs, "agent", "return"), "+.0%")
        sharpe_ratio = f"{mean(list_metric(runs, 'agent', 'sharpe')):.2f}"
        beta = f"{mean(run.summary['test']['beta'] for run in runs):.2f}"
        rows.append([f"`{flags}`", returns, sharpe_ratio, beta, *format_accounts(runs)])
        log_text = (runs[0].log_directory / "run.log").read_text(encoding="utf-8")
        print(f"\n{flags}\n\n{log_text[log_text.index('After costs') :]}")
    header = ["Flags", "Return", "Sharpe", "Beta", "IR", "Excess", "Turnover", "IR, costs doubled"]
    print_table("Korea at the default costs", header, rows)
    for index, date in enumerate(PAPER_DATES):
        opening_flags = "" if index else "--load korea-small-0 --cash 30000000"
        runner.time_command("korea-paper", f"--mode paper --end_date {date} {opening_flags}")
    log_path = runner.root_directory / "logs" / "korea-paper" / "run.log"
    print(*log_path.read_text(encoding="utf-8").splitlines()[-20:], sep="\n")


def compare_portfolio_networks(runner: BenchmarkRunner) -> None:
    """Print what LSTMDNN and an ensemble add to the default, on Korea with a delay."""
    rows = []
    for label, flags in (("delay1", ""), ("lstm", "--model LSTMDNN"), ("ensemble", "--ensemble 3")):
        runs = KOREA.train_seeds(runner, label, f"{QLIB_COST_FLAGS} --delay 1 {flags}")
        seconds = f"{mean(run.elapsed_seconds for run in runs):.0f}"
        rows.append([f"`{flags}`" if flags else "DNN", *format_accounts(runs), seconds])
    header = ["Network", "IR", "Excess", "Turnover", "IR, costs doubled", "Seconds"]
    print_table("Portfolio networks", header, rows)
