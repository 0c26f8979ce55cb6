"""Shared benchmark code: command execution, scores relative to the oracle, and table output."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd
import psutil

from benchmarks.make_market import make_market

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
FEE_RATE = 0.0003
SYNTHETIC_FLAGS = f"--market stock --holdout 0.3 --fee {FEE_RATE} --tax 0 --slippage 0 --borrow 0"

type RunArguments = tuple[str, str, *tuple[Path, ...]]  # name, flags and paths


class MemorySample(NamedTuple):
    """The resident set sizes of a process tree at one time."""

    elapsed_seconds: float
    max_process_mb: float
    total_mb: float


@dataclass
class MeasuredRun:
    """The log directory, timings and memory samples of one command."""

    log_directory: Path
    elapsed_seconds: float
    first_update_seconds: float | None  # since the command started
    memory_samples: list[MemorySample]

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.log_directory / "summary.json").read_text(encoding="utf-8"))

    @property
    def peak_process_mb(self) -> float:
        return max(sample.max_process_mb for sample in self.memory_samples)

    @property
    def peak_total_mb(self) -> float:
        """The peak memory summed over processes. A shared page counts once per process."""
        return max(sample.total_mb for sample in self.memory_samples)

    def compute_throughput(self, unit: str) -> float:
        """Return the number of `unit` ("steps" or "windows") per second of training."""
        training_summary = self.summary["training"]
        return training_summary[unit] / training_summary["seconds"]


@dataclass
class BenchmarkRunner:
    """Runs commands and caches them in `root_directory`, so an interrupted benchmark resumes."""

    root_directory: Path
    sb3_python: str | None
    real_data_directory: Path | None
    qlib_python: str | None = None

    def run_command(self, name: str, flags: str, *arguments: object) -> MeasuredRun:
        """Run main.py with `flags` and `arguments` as the run `name`, unless it is cached."""
        log_directory = self.root_directory / "logs" / name
        cache_path = self.root_directory / f"{name}.json"
        if not cache_path.exists():
            if "--resume" not in flags:
                for directory in (log_directory, self.root_directory / "models" / name):
                    shutil.rmtree(directory, ignore_errors=True)
            run = measure_command(self.build_command(name, flags, *arguments), log_directory)
            measurements = [run.elapsed_seconds, run.first_update_seconds, run.memory_samples]
            cache_path.write_text(json.dumps(measurements))
        elapsed_seconds, first_update_seconds, samples = json.loads(cache_path.read_text())
        memory_samples = [MemorySample(*sample) for sample in samples]
        return MeasuredRun(log_directory, elapsed_seconds, first_update_seconds, memory_samples)

    def clear_data_cache(self) -> None:
        """Delete the program's cache of parsed files, so that the next command starts cold."""
        shutil.rmtree(self.root_directory / "data" / "cache", ignore_errors=True)

    def build_command(self, name: str, flags: str, *arguments: object) -> list[str | Path]:
        """Return the argv of the run `name`. `flags` is split at spaces; `arguments` are not."""
        command: list[str | Path] = [sys.executable, REPOSITORY_ROOT / "main.py"]
        command += [*flags.split(), *map(str, arguments)]
        return [*command, "--home", self.root_directory, "--name", name]

    def time_command(self, name: str, flags: str, *arguments: object) -> float:
        """Return the seconds of a command that resumes in its directory, so cannot be cached."""
        command = self.build_command(name, flags, *arguments)
        return measure_command(command, self.root_directory / "logs" / name).elapsed_seconds

    def run_batch(self, name: str, flags: str, data_paths: Sequence[Path]) -> list[MeasuredRun]:
        """Run once per file of `data_paths`, sequentially, with one TensorFlow start-up."""
        batch_run = self.run_command(name, f"{flags} --resume --data", *data_paths)
        return [
            replace(batch_run, log_directory=batch_run.log_directory / path.stem)
            for path in data_paths
        ]

    def run_in_parallel(self, run_arguments: Iterable[RunArguments]) -> list[MeasuredRun]:
        """Call `run_command` on `run_arguments`, two at a time. Each run should use one worker."""
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda arguments: self.run_command(*arguments), run_arguments))

    def write_market(
        self, kind: str, seed: int, lag: int = 4, bar_count: int = 8000, edge: float | None = None
    ) -> Path:
        """Write a synthetic market and its oracle unless they exist. Return the market's path."""
        market_path = self.root_directory / f"{kind}-lag{lag}-seed{seed}-{bar_count}.csv"
        if not market_path.exists():
            bars, oracle_exposure = make_market(kind, bar_count, seed, lag, edge)
            oracle_exposure.to_csv(market_path.with_suffix(".oracle.csv"))
            bars.to_csv(market_path, float_format="%.10g")
        return market_path

    def run_baseline(
        self, baseline_name: str, market_path: Path, flags: str = "", fee_rate: float = FEE_RATE
    ) -> dict[str, Any]:
        """Return the cached JSON output of `baseline_name`_baseline.py on `market_path`."""
        cache_name = f"peer-{baseline_name}-{market_path.stem}{flags.replace(' ', '')}.json"
        cache_path = self.root_directory / cache_name
        if not cache_path.exists():
            if not self.sb3_python:
                raise SystemExit("This part needs --peer, the Python that has Stable-Baselines3.")
            data_run = self.run_command(
                f"data-{market_path.stem}", "--mode data --market stock --data", market_path
            )
            script_path = REPOSITORY_ROOT / "benchmarks" / f"{baseline_name}_baseline.py"
            arguments = f"{flags} --holdout 0.3 --fee {fee_rate}".split()
            process = subprocess.run(
                [self.sb3_python, script_path, data_run.log_directory, *arguments],
                check=True,
                stdout=subprocess.PIPE,
            )
            cache_path.write_bytes(process.stdout)
        return json.loads(cache_path.read_text())


def measure_command(
    command: Sequence[str | Path], log_directory: Path, stdout: int | IO[bytes] = subprocess.DEVNULL
) -> MeasuredRun:
    """Run `command`, and sample the memory of its process tree every 0.5 s.

    The first update is the time at which metrics.csv appears in `log_directory`.
    """
    start_time = time.perf_counter()
    first_update_seconds = None
    memory_samples: list[MemorySample] = []
    process = psutil.Popen(command, stdout=stdout)
    while process.poll() is None:
        elapsed_seconds = time.perf_counter() - start_time
        if first_update_seconds is None and (log_directory / "metrics.csv").exists():
            first_update_seconds = elapsed_seconds
        if not memory_samples or elapsed_seconds - memory_samples[-1].elapsed_seconds > 0.5:
            with contextlib.suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                rss_mb = [node.memory_info().rss / 2**20 for node in process_tree]
                memory_samples.append(MemorySample(elapsed_seconds, max(rss_mb), sum(rss_mb)))
        time.sleep(0.03)
    if process.returncode:
        raise SystemExit(f"Exit status {process.returncode} from: {' '.join(map(str, command))}")
    elapsed_seconds = time.perf_counter() - start_time
    return MeasuredRun(log_directory, elapsed_seconds, first_update_seconds, memory_samples)


def simulate_oracle(
    market_path: Path, start_date: str, tax_rate: float, fee_rate: float = FEE_RATE
) -> pd.DataFrame:
    """Return the oracle's `exposure` and fill-to-fill net return (`gain`) from `start_date`."""
    opens = pd.read_csv(market_path, index_col=0)["Open"]
    oracle_table = pd.read_csv(market_path.with_suffix(".oracle.csv"), index_col=0)
    exposure = oracle_table["exposure"][start_date:]
    exposure_change = exposure - exposure.shift(fill_value=0)
    costs = fee_rate * exposure_change.abs() + tax_rate * (-exposure_change).clip(lower=0)
    net_returns = exposure * opens.pct_change().shift(-2) - costs
    return pd.DataFrame({"exposure": exposure, "gain": net_returns}).dropna()


def compute_oracle_sharpe(
    market_path: Path, start_date: str, tax_rate: float = 0.0, fee_rate: float = FEE_RATE
) -> float:
    """Return the oracle's annualised Sharpe ratio from `start_date`, after costs."""
    net_returns = simulate_oracle(market_path, start_date, tax_rate, fee_rate).gain
    return float(net_returns.mean() / net_returns.std() * 252**0.5)


def compute_relative_sharpe(
    run: MeasuredRun, market_path: Path, tax_rate: float = 0.0, fee_rate: float = FEE_RATE
) -> float:
    """Return the held-out Sharpe ratio of `run` divided by the oracle's on the same bars."""
    evaluation = run.summary["test"]
    oracle_sharpe = compute_oracle_sharpe(market_path, evaluation["first"], tax_rate, fee_rate)
    return evaluation["agent"]["sharpe"] / oracle_sharpe


def get_network_metrics(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return the trained network's metrics in `evaluation`, even if the agent used the baseline."""
    return evaluation.get("network") or evaluation | evaluation["agent"]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` as a Markdown table under the heading `title`."""
    table_rows = [header, ["---"] * len(header), *rows]
    print(
        f"\n## {title}\n",
        *(f"| {' | '.join(map(str, row))} |" for row in table_rows),
        sep="\n",
        flush=True,
    )
