"""Benchmarks of the hyperparameter search and of a daily paper trading session."""

import shutil
from collections import defaultdict
from statistics import median

from benchmarks.common import SYNTHETIC_FLAGS, BenchmarkRunner, compute_relative_sharpe, print_table
from benchmarks.learning import format_score_row
from benchmarks.make_universe import make_universe

SHORT_RUN_FLAGS = f"{SYNTHETIC_FLAGS} --steps 1000000 --workers 1"
SESSION_DATES = ("20221216", "20221219", "20221220")


def measure_search(runner: BenchmarkRunner) -> None:
    """Compare a search with the defaults, whose 10-bar window is shorter than the 15-bar lag."""
    market_paths = [runner.write_market("echo", seed, lag=15) for seed in range(6)]
    rows = []
    for label, mode in (("The defaults", "train"), ("A search of 20 trials", "search")):
        runs = runner.run_in_parallel(
            (f"{mode}-{path.stem}", f"{SHORT_RUN_FLAGS} --mode {mode} --data", path)
            for path in market_paths
        )
        scores = list(map(compute_relative_sharpe, runs, market_paths, strict=True))
        median_seconds = median(run.elapsed_seconds for run in runs)
        rows.append([*format_score_row(label, scores), f"{median_seconds:.0f}"])
    print_table("Searching", ["Run", "Median", "Seeds 0 to 5", "Seconds"], rows)


def count_search_false_positives(runner: BenchmarkRunner) -> None:
    """Search 20 `noise` markets, and print how many results pass validation or are significant."""
    market_paths = [runner.write_market("noise", seed, bar_count=3000) for seed in range(20)]
    flags = f"{SYNTHETIC_FLAGS} --mode search --model DNN --steps 200000 --workers 1 --jobs 2"
    summaries = [run.summary for run in runner.run_batch("search-noise", flags, market_paths)]
    validated_count = sum(summary["training"]["kept"] != "nothing" for summary in summaries)
    significant_count = sum(summary["test"]["verdict"] == "skill" for summary in summaries)
    rows = [
        ["The winner beat knowing nothing", validated_count],
        ["Called `skill`, each judged alone", significant_count],
    ]
    print_table("Twenty searches of noise", ["Figure", "Runs"], rows)


def time_paper_sessions(runner: BenchmarkRunner) -> None:
    """Print the median seconds of `--mode paper` on 500 tickers, and of `--mode test` on one."""
    parquet_path = runner.root_directory / "five-hundred.parquet"
    csv_directory = runner.root_directory / "five-hundred"
    if not parquet_path.exists():
        bars = make_universe(500, 2500, edge=0.1, churn=0)
        csv_directory.mkdir(exist_ok=True)
        for code, code_bars in bars.groupby("code"):
            code_bars.drop(columns="code").to_csv(
                csv_directory / f"{code}.csv", index=False, float_format="%.3f"
            )
        bars.to_parquet(parquet_path)
    market_path = runner.write_market("echo", 0)
    runner.run_command("one-code", f"{SYNTHETIC_FLAGS} --max_seconds 5 --data", market_path)
    runner.run_command(
        "all-codes", "--portfolio --max_seconds 5 --holdout 0.01 --data", parquet_path
    )
    data_paths = {"one Parquet file": parquet_path, "500 CSV files": csv_directory}
    timings_by_label: dict[str, list[float]] = defaultdict(list)
    # The commands are interleaved, so that a period of CPU contention affects all of them.
    for date in SESSION_DATES:
        test_run = runner.run_command(f"test-{date}", "--mode test --load one-code")
        timings_by_label["`test`, one code"].append(test_run.elapsed_seconds)
        for run_name, data_path in data_paths.items():
            if date == SESSION_DATES[0]:
                shutil.rmtree(runner.root_directory / "logs" / run_name, ignore_errors=True)
            flags = f"--mode paper --load all-codes --end_date {date} --data"
            elapsed_seconds = runner.time_command(run_name, flags, data_path)
            timings_by_label[f"`paper`, {run_name}"].append(elapsed_seconds)
    rows = [[label, f"{median(timings):.1f}"] for label, timings in timings_by_label.items()]
    print_table("A morning", ["Command", "Seconds"], rows)
