"""Benchmark of a daily paper trading session on a market the size of marcap."""

import shutil
from statistics import median

import pandas as pd

from benchmarks.common import BenchmarkRunner, print_table
from benchmarks.make_marcap import make_marcap, write_marcap

MORNING_COUNT = 3
TRAINING_FLAGS = "--portfolio --start_date 20200101 --holdout 0.1 --max_seconds 10 --data"
PAPER_FLAGS = "--mode paper --load marcap --no_fallback --start_date 19950101 --data"
COMPARED_FILES = ("orders.csv", "ledger.csv", "holdings.csv")


def time_marcap_mornings(runner: BenchmarkRunner) -> None:
    """Print the median seconds of `--mode paper` after marcap's newest file has gained a date.

    Two accounts see the same mornings: one without the cache, and one with the previous day's.
    """
    root_directory = runner.root_directory
    data_directory = root_directory / "marcap"
    last_year_path = root_directory / "marcap-last-year.parquet"
    if not last_year_path.exists():
        rows = make_marcap()
        write_marcap(rows, data_directory)
        shutil.copyfile(max(data_directory.iterdir()), last_year_path)
        del rows
    runner.run_command("marcap", TRAINING_FLAGS, data_directory)
    last_year = pd.read_parquet(last_year_path)
    cache_directory = root_directory / "data" / "cache"
    timings: dict[str, list[float]] = {"warm": [], "cold": []}
    log_directories = [root_directory / "logs" / name for name in timings]
    for directory in log_directories:
        shutil.rmtree(directory, ignore_errors=True)
    are_orders_equal = True
    for date in last_year["Date"].unique()[-MORNING_COUNT - 1 :]:  # the first opens the accounts
        write_marcap(last_year[last_year["Date"] <= date], data_directory)
        timings["warm"].append(runner.time_command("warm", PAPER_FLAGS, data_directory))
        shutil.rmtree(cache_directory)
        timings["cold"].append(runner.time_command("cold", PAPER_FLAGS, data_directory))
        for name in COMPARED_FILES:
            contents = {(directory / name).read_bytes() for directory in log_directories}
            are_orders_equal &= len(contents) == 1
    cache_mb = sum(path.stat().st_size for path in cache_directory.iterdir()) / 2**20
    print_table(
        "A morning on marcap",
        ["Figure", "Value"],
        [
            ["Seconds without the cache", f"{median(timings['cold'][1:]):.1f}"],
            ["Seconds with the previous day's cache", f"{median(timings['warm'][1:]):.1f}"],
            ["Equal orders, ledgers and holdings", "yes" if are_orders_equal else "no"],
            ["Cache, in MB", f"{cache_mb:,.0f}"],
        ],
    )
