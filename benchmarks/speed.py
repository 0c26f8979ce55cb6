"""Speed and memory benchmarks of the command line and the library."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import (
    REPOSITORY_ROOT,
    SYNTHETIC_FLAGS,
    BenchmarkRunner,
    MemorySample,
    RunArguments,
    print_table,
)
from benchmarks.portfolios import get_universe_directory

FLOP_PER_BAR = 1.1e6  # LSTMDNN's forward and backward passes
TRAINING_SECONDS = 30
UNLIMITED_STEPS_FLAG = "--steps 1e12"


def measure_peak_flops() -> float:
    """Return one core's FLOP/s for TensorFlow's product of 2048 x 2048 float32 matrices."""
    from a3c_trader.networks import tf

    matrix = tf.random.normal((2048, 2048))
    min_seconds = np.inf
    for _ in range(10):
        start_time = time.perf_counter()
        (matrix @ matrix).numpy()
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return 2 * 2048**3 / min_seconds


def measure_training_speed(runner: BenchmarkRunner) -> None:
    """Print the training throughput in bars/s, relative to RecurrentPPO and to the peak FLOP/s."""
    market_path = runner.write_market("echo", 0)
    flags = f"{SYNTHETIC_FLAGS} {UNLIMITED_STEPS_FLAG} --max_seconds {TRAINING_SECONDS}"
    baseline_flags = f"--seconds {TRAINING_SECONDS} --envs 256"
    ppo_throughput, a2c_throughput = (
        runner.run_baseline(baseline_name, market_path, baseline_flags)["steps_per_second"]
        for baseline_name in ("recurrent", "sb3")
    )
    runs_by_label = {}
    for model, objective, worker_count in (
        ("LSTMDNN", "forecast", 2),
        ("LSTMDNN", "reward", 2),
        ("LSTMDNN", "forecast", 1),
        ("DNN", "forecast", 2),
    ):
        label = f"{model}, {objective}, {worker_count} worker{'s' if worker_count > 1 else ''}"
        runs_by_label[label] = runner.run_command(
            f"speed-{model}-{objective}-{worker_count}",
            f"{flags} --model {model} --objective {objective} --workers {worker_count} --data",
            market_path,
        )
    rows = [
        [label, f"{throughput:,.0f}", f"{throughput / ppo_throughput:.2f}", ""]
        for label, throughput in (("RecurrentPPO", ppo_throughput), ("A2C", a2c_throughput))
    ]
    for label, run in runs_by_label.items():
        throughput = run.compute_throughput("windows")
        speedup = f"{throughput / ppo_throughput:.2f}" if "LSTM" in label else ""
        rows.append([label, f"{throughput:,.0f}", speedup, f"{run.peak_process_mb:.0f}"])
    print_table("Training speed", ["Learner", "Bars/s", "Times the peer", "MB"], rows)
    two_worker_throughput, _, one_worker_throughput, _ = (
        run.compute_throughput("windows") for run in runs_by_label.values()
    )
    parallel_speedup = two_worker_throughput / one_worker_throughput
    peak_flops = measure_peak_flops()
    utilization = two_worker_throughput * FLOP_PER_BAR / (2 * peak_flops)
    print(
        f"\nTwo workers give {parallel_speedup:.2f} times one, and {utilization:.0%}"
        f" of the matrix-multiply limit of {peak_flops / 1e9:.0f} GFLOP/s a core."
    )


def make_minute_bars(bar_count: int) -> pd.DataFrame:
    """Return `bar_count` minute bars whose volume predicts returns, so that a model trades them."""
    rng = np.random.default_rng(0)
    volumes = rng.integers(1, 9999, bar_count)
    log_returns = 0.0005 * (rng.normal(size=bar_count) + np.roll(volumes - 5000, 1) / 20_000)
    closes = 100 * np.exp(log_returns.cumsum())
    opens = np.r_[100, closes[:-1]]
    range_factors = 1 + rng.random(bar_count) / 2000
    columns = {
        "Open": opens,
        "High": np.maximum(opens, closes) * range_factors,
        "Low": np.minimum(opens, closes) / range_factors,
        "Close": closes,
        "Volume": volumes,
    }
    dates = pd.date_range("2020-01-01", periods=bar_count, freq="min", name="Date")
    return pd.DataFrame(columns, dates).round(4)


def write_minute_files(runner: BenchmarkRunner) -> dict[int, Path]:
    """Write two files of minute bars unless they exist, and return their paths by bar count."""
    paths_by_bar_count = {
        bar_count: runner.root_directory / f"minutes-{bar_count}.csv"
        for bar_count in (10_000, 1_000_000)
    }
    for bar_count, path in paths_by_bar_count.items():
        if not path.exists():
            make_minute_bars(bar_count).to_csv(path)
    return paths_by_bar_count


def measure_commands(runner: BenchmarkRunner) -> None:
    """Print the elapsed seconds and peak memory of each mode, including start-up."""
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "main.py", "--help"], check=True, capture_output=True
    )
    rows = [["`--help`", f"{time.perf_counter() - start_time:.2f}", ""]]
    small_path, large_path = write_minute_files(runner).values()
    code_flag = "--code NASDAQ"
    arguments_by_label: dict[str, RunArguments] = {
        "`train` on NASDAQ, with the default budget": ("demo", code_flag),
        "`test`": ("test", "--mode test --load demo"),
        "`predict`": ("predict", "--mode predict --load demo"),
        "`monkey`": ("monkey", f"--mode monkey {code_flag}"),
        "`compare`, two runs": ("compare", "--mode compare --runs demo monkey"),
        "`update --steps 500000`": ("update", "--mode update --load demo --steps 500000"),
        "`walkforward --steps 500000`": ("folds", f"--mode walkforward {code_flag} --steps 500000"),
        "`paper`": ("paper", "--mode paper --load demo --cash 100000"),
        "`train --model QLEARNING` on NASDAQ": ("q", f"{code_flag} --model QLEARNING"),
        "`data`, 10,000 bars": ("small", "--mode data --data", small_path),
        "`data`, a million bars": ("large", "--mode data --data", large_path),
        "`train` for 20 s on a million bars": (
            "million",
            "--max_seconds 20 --fee 0.00001 --slippage 0 --data",
            large_path,
        ),
        "`test` on 100,000 of its held-out bars": (
            "long-test",
            "--mode test --load million --holdout 0.1",
        ),
        "`monkey` on the same": ("long-monkey", "--mode monkey --load million --holdout 0.1"),
        "`predict` on the million bars": ("long-predict", "--mode predict --load million"),
        "`predict` of the same model on 10,000 bars": (
            "short-predict",
            "--mode predict --load million --data",
            small_path,
        ),
    }
    runs_by_name = {}
    for label, (name, flags, *data_paths) in arguments_by_label.items():
        run = runner.run_command(name, flags, *data_paths)
        runs_by_name[name] = run
        rows.append([label, f"{run.elapsed_seconds:.1f}", f"{run.peak_process_mb:.0f}"])
    print_table("Whole commands", ["Command", "Seconds", "MB"], rows)
    nasdaq_run = runs_by_name["demo"]
    million_bar_throughput = runs_by_name["million"].compute_throughput("windows")
    relative_throughput = million_bar_throughput / nasdaq_run.compute_throughput("windows")
    print(
        f"\nThe first update comes {nasdaq_run.first_update_seconds:.1f} s after the command. "
        f"A million bars train at {relative_throughput:.0%} of NASDAQ's speed."
    )


def measure_library_calls(runner: BenchmarkRunner) -> None:
    """Print the elapsed seconds of each library call on 10,000 and on 1,000,000 bars."""
    command = [sys.executable, "-m", "benchmarks.library_calls"]
    small_file_seconds, large_file_seconds = (
        json.loads(subprocess.check_output([*command, path], cwd=REPOSITORY_ROOT))
        for path in write_minute_files(runner).values()
    )
    rows = [
        [label, f"{small_file_seconds[label]:.2f}", f"{large_file_seconds[label]:.2f}"]
        for label in small_file_seconds
    ]
    print_table("Library calls", ["Seconds", "10,000 bars", "A million bars"], rows)


def write_most_traded_korean_stocks(runner: BenchmarkRunner, stock_count: int) -> list[Path]:
    """Write the bars since 2004 of the `stock_count` most traded stocks, one CSV file per stock."""
    bars = pd.read_parquet(get_universe_directory(runner) / "korea.parquet")
    bars = bars[bars.date >= "2004"]
    codes = (bars.close * bars.volume).groupby(bars.code).sum().nlargest(stock_count).index
    paths = [runner.root_directory / f"{code}.csv" for code in codes]
    for code, path in zip(codes, paths, strict=True):
        bars[bars.code == code].drop(columns="code").to_csv(path, index=False)
    return paths


def measure_batch(runner: BenchmarkRunner) -> None:
    """Print the elapsed seconds and memory of a default batch of 20 Korean stocks."""
    data_paths = write_most_traded_korean_stocks(runner, 20)
    run = runner.run_command("batch", "--adjusted --data", *data_paths)
    print(f"\nA default batch of 20 real codes takes {run.elapsed_seconds:.0f} s.")
    print(describe_memory(run.memory_samples, "the batch"))


def measure_training_memory(runner: BenchmarkRunner) -> None:
    """Print the memory of the largest process during 600 s of training."""
    run = runner.run_command(
        "ten-minutes",
        f"{SYNTHETIC_FLAGS} {UNLIMITED_STEPS_FLAG} --max_seconds 600 --data",
        runner.write_market("echo", 0),
    )
    print(f"\n{describe_memory(run.memory_samples, 'ten minutes of training')}")


def describe_memory(samples: list[MemorySample], run_label: str) -> str:
    """Return a sentence with the largest process's memory at four points of `samples`."""
    indices = [int(fraction * len(samples)) for fraction in (0.25, 0.5, 0.75, 0.95)]
    sizes_mb = ", ".join(f"{samples[index].max_process_mb:.0f}" for index in indices)
    return f"At 25%, 50%, 75% and 95% of {run_label}, the largest process held {sizes_mb} MB."
