"""The evaluation of a single code's ledger against buy-and-hold."""

import numpy as np
import pandas as pd

from a3c_trader.data.market_data import MarketData
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.metrics import compute_ledger_metrics, compute_returns, divide_or_zero
from a3c_trader.evaluation.significance import (
    HoldoutStatus,
    add_sharpe_intervals,
    build_significance,
    classify_position_pattern,
    compute_timing_p_value,
    compute_timing_terms,
)
from a3c_trader.evaluation.types import HELD, SingleEvaluation


def evaluate_single_ledger(
    ledger: pd.DataFrame,
    benchmark_ledger: pd.DataFrame,
    terms: np.ndarray,
    bars_per_year: float,
    multiplier: float,
    status: HoldoutStatus,
) -> SingleEvaluation:
    """Return the metrics, intervals and timing test of `ledger`, whose summands are `terms`."""
    metrics = compute_ledger_metrics(ledger, bars_per_year, multiplier)
    benchmark = compute_ledger_metrics(benchmark_ledger, bars_per_year, multiplier)
    returns = compute_returns(np.c_[ledger["equity"], benchmark_ledger["equity"]])
    return SingleEvaluation(
        significance=build_significance(
            pd.DatetimeIndex(ledger["date"]),
            compute_timing_p_value(terms) if status.is_out_of_sample else None,
            metrics.total_return,
            classify_ledger_positions(ledger),
            status,
        ),
        bars_per_year=bars_per_year,
        multiplier=multiplier,
        metrics=metrics,
        benchmark=benchmark,
        difference=add_sharpe_intervals(metrics, benchmark, returns, bars_per_year),
    )


def compute_ledger_terms(market: MarketData, ledger: pd.DataFrame) -> np.ndarray:
    """Return the timing test's summands for `ledger`, one for each row but the last two.

    The exposure after the fill in row t + 1 comes from the decision in row t.
    """
    rows = ledger["row"].to_numpy()[:-2]
    exposure = ledger["exposure"].to_numpy()[1:-1]
    returns = market.compute_fill_returns(rows) - market.compute_fill_funding(rows)
    terms = compute_timing_terms(exposure, returns, market.half_spreads[rows + 1])
    return merge_locked_terms(terms, is_tradable(market.bars[rows + 1]))


def is_tradable(bars: np.ndarray) -> np.ndarray:
    """Return whether each of `bars` allows both a purchase and a sale."""
    return (bars["max_buy_lots"] > 0) & (bars["max_sell_lots"] > 0)


def merge_locked_terms(terms: np.ndarray, is_unlocked: np.ndarray) -> np.ndarray:
    """Add the `terms` of locked or halted bars to the last bar on which `is_unlocked` holds.

    Such bars spread one price move over several terms, which are not independent.
    """
    groups = np.maximum.accumulate(np.arange(len(terms)) * is_unlocked)
    return np.bincount(groups, terms, len(terms))


def classify_ledger_positions(ledger: pd.DataFrame) -> str:
    """Return the position pattern of `ledger`. One fill is HELD, however its exposure drifts."""
    if np.count_nonzero(ledger["quantity"][1:]) == 1 and not ledger["position"].iloc[0]:
        return HELD
    values = (ledger["position"] * ledger["close"].abs()).to_numpy()
    return classify_position_pattern(divide_or_zero(values, ledger["equity"].abs().to_numpy()))


def find_freeze_date(market: MarketData, rows: range, position: float) -> str | None:
    """Return the date since which `position` could not be closed, if it cannot after `rows`."""
    max_exit_lots = market.bars["max_sell_lots" if position > 0 else "max_buy_lots"][: rows.stop]
    if not position or max_exit_lots[-1]:
        return None
    return format_timestamp(market.dates[len(np.trim_zeros(max_exit_lots, "b"))])


def count_capped_fills(market: MarketData, ledger: pd.DataFrame) -> int:
    """Count the fills in `ledger` that reached the volume limit of `market`."""
    bars = market.bars[ledger["row"]]
    lots = ledger["quantity"].to_numpy() / market.instrument.lot
    max_lots = np.where(lots > 0, bars["max_buy_lots"], bars["max_sell_lots"])
    return int(((lots != 0) & (np.abs(lots) > max_lots - 0.5)).sum())
