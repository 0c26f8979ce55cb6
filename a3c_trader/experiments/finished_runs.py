"""Finished runs, read back from their directories."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from a3c_trader.evaluation.fallback import FALLBACK_SUFFIX, NETWORK_PREFIX, NETWORK_SUFFIX
from a3c_trader.evaluation.metrics import compute_returns
from a3c_trader.evaluation.significance import compute_residual_returns
from a3c_trader.evaluation.types import Evaluation
from a3c_trader.experiments.holdout_registry import HoldoutTest, read_holdout_test
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.report.summary import RunSummary


@dataclass(frozen=True)
class FinishedRun:
    """One run of an experiment. A task, a prediction or an export has only its `summary`."""

    label: str
    summary: RunSummary


@dataclass(frozen=True)
class TradingRun(FinishedRun):
    """A run that traded.

    Attributes:
        evaluation: On the dates of the experiment.
        full_evaluation: On all dates of the run, with its stress tests.
        index_equity: That of the run's index, if it has one.
        market_equity: That of the long benchmark, if the run's own benchmark is cash.
        network: The trained network's run, if the agent fell back to the baseline policy.
    """

    evaluation: Evaluation
    full_evaluation: Evaluation
    equity: pd.Series
    benchmark_equity: pd.Series
    holdout_test: HoldoutTest | None = None
    index_equity: pd.Series | None = None
    market_equity: pd.Series | None = None
    network: TradingRun | None = None
    is_network: bool = False

    @property
    def curve_label(self) -> str:
        if self.is_network:
            return self.label + NETWORK_SUFFIX
        return self.label + FALLBACK_SUFFIX if self.network else self.label

    @property
    def residual_returns(self) -> np.ndarray:
        """Its returns, less their beta to the long benchmark's."""
        market_equity = self.benchmark_equity if self.market_equity is None else self.market_equity
        return compute_residual_returns(*compute_returns(np.c_[self.equity, market_equity]).T)

    def with_network(self, evaluation: Evaluation, equity: pd.Series) -> TradingRun:
        """Return this run with the `evaluation` and `equity` of its trained network."""
        assert self.full_evaluation.network
        network = replace(
            self,
            evaluation=evaluation,
            full_evaluation=self.full_evaluation.network,
            equity=equity,
            is_network=True,
        )
        return replace(self, network=network)


def list_leaf_runs(run: RunDirectory) -> list[RunDirectory]:
    """Return `run` itself, or the finished runs inside it if it is a batch or a pool."""
    rows = run.read_summary().runs
    if rows is None:
        return [run]
    children = (RunDirectory(run.root_directory, f"{run.name}/{row['run']}") for row in rows)
    return [child for child in children if child.is_finished]


def read_index_equity(run: RunDirectory, evaluation: Evaluation) -> pd.Series | None:
    return run.read_time_series("evidence.csv", ["index"])["index"] if evaluation.index else None


def read_market_equity(run: RunDirectory, evaluation: Evaluation) -> pd.Series | None:
    return run.read_time_series("evidence.csv", ["market"])["market"] if evaluation.market else None


def read_finished_run(run: RunDirectory, label: str) -> FinishedRun:
    summary = run.read_summary()
    evaluation = summary.evaluation
    if not evaluation:
        return FinishedRun(label, summary)
    if evaluation.is_portfolio:
        ledger = run.read_time_series("ledger.csv", ("equity", "benchmark"))
        benchmark_equity = ledger["benchmark"]
    else:
        ledger = run.read_time_series("ledger.csv")
        benchmark_equity = run.read_time_series("buy_and_hold.csv")["equity"]
    test = read_holdout_test(run)
    index_equity = read_index_equity(run, evaluation)
    result = TradingRun(
        label,
        summary,
        evaluation,
        evaluation,
        ledger["equity"],
        benchmark_equity,
        test,
        index_equity,
        read_market_equity(run, evaluation),
    )
    if not evaluation.network:
        return result
    network_ledger = run.read_time_series(f"{NETWORK_PREFIX}ledger.csv")
    return result.with_network(evaluation.network, network_ledger["equity"])
