"""The evaluation of a portfolio's ledger against its benchmark, and of its scores."""

from collections.abc import Mapping

import bottleneck
import numpy as np
import pandas as pd

from a3c_trader.evaluation.contributions import compute_contributions
from a3c_trader.evaluation.metrics import (
    ACCUMULATED_COLUMNS,
    MetricsAccumulator,
    compute_returns,
    compute_sharpe_ratio,
    divide_or_zero,
    select_first_account,
)
from a3c_trader.evaluation.significance import (
    HoldoutStatus,
    add_sharpe_intervals,
    build_significance,
    compute_timing_p_value,
)
from a3c_trader.evaluation.skewness import correct_for_skewness
from a3c_trader.evaluation.types import (
    HELD,
    NEVER_TRADED,
    TRADED,
    ZERO_METRICS,
    Metrics,
    PortfolioEvaluation,
    compute_excess_profit,
)

DECILE_COUNT = 10


def compute_portfolio_metrics(
    dates: pd.DatetimeIndex,
    columns: Mapping[str, np.ndarray],
    benchmark_equity: np.ndarray,
    bars_per_year: float,
) -> dict[str, np.ndarray]:
    """Return each metric for each account, from ledger `columns` of shape (dates, accounts)."""
    equity = columns["equity"]
    zeros = np.zeros(equity.shape)
    accumulator = MetricsAccumulator(dates, bars_per_year, 1.0)
    accumulator.add_chunk({name: columns.get(name, zeros) for name in ACCUMULATED_COLUMNS})
    excess_returns = compute_returns(equity) - compute_returns(benchmark_equity)[:, None]
    metrics = accumulator.compute_metrics()
    del metrics["win_rate"]
    return metrics | {
        "trades": columns.get("fills", zeros)[1:].sum(0).astype(int),
        "turnover": columns.get("turnover", zeros)[1:].sum(0) / accumulator.years,
        "exposure": columns.get("exposure", zeros)[1:].mean(0),
        "excess_return": excess_returns.mean(0) * bars_per_year,
        "information_ratio": compute_sharpe_ratio(excess_returns, bars_per_year),
    }


def evaluate_portfolio_ledger(
    ledger: pd.DataFrame, bars_per_year: float, status: HoldoutStatus, is_held: bool
) -> PortfolioEvaluation:
    """Return the metrics, intervals and alpha test of `ledger`, which has the diagnostics too.

    `is_held` says that the selection never changed, as under the baseline policy. If `ledger` has
    a `market` column, its benchmark is cash, and beta and alpha still refer to the market.
    """
    dates = pd.DatetimeIndex(ledger["date"])
    benchmark_equity = ledger["benchmark"].to_numpy()
    names = "equity", "cost", "carry", "turnover", "exposure", "fills"
    columns = {name: ledger[[name]].to_numpy(float) for name in names}
    values = compute_portfolio_metrics(dates, columns, benchmark_equity, bars_per_year)
    metrics = select_first_account(values)
    benchmark = compute_benchmark_metrics(dates, benchmark_equity, bars_per_year)
    returns = compute_returns(np.c_[ledger["equity"], benchmark_equity])
    is_long_short = "market" in ledger
    market_equity = get_market_equity(ledger)
    market_returns = compute_returns(market_equity)
    exposure = ledger["net_exposure"][1:].mean() if is_long_short else values["exposure"].item()
    beta = estimate_beta(
        np.c_[returns[:, 0], market_returns], ledger["benchmark_noise"][1:].mean(), exposure
    )
    alphas = returns[:, 0] - beta * market_returns
    p_value = None
    if status.is_out_of_sample:
        p_value = correct_for_skewness(compute_timing_p_value(alphas), alphas)
    pattern = HELD if is_held else TRADED
    excess_return = values["excess_return"].item()
    # The last dates have no outcome yet, and equal scores have no ranks.
    rank_ics = ledger["rank_ic"].dropna()
    evaluation = PortfolioEvaluation(
        significance=build_significance(
            dates,
            p_value,
            compute_excess_profit(metrics, benchmark),
            pattern if ledger["positions"].any() else NEVER_TRADED,
            status,
        ),
        bars_per_year=bars_per_year,
        metrics=metrics,
        benchmark=benchmark,
        difference=add_sharpe_intervals(metrics, benchmark, returns, bars_per_year),
        rank_ic=float(rank_ics.mean()) if len(rank_ics) else 0.0,
        excess_return=excess_return,
        information_ratio=values["information_ratio"].item(),
        alpha=float(alphas.mean() * bars_per_year),
        beta=beta,
    )
    if is_long_short:
        evaluation.market = compute_benchmark_metrics(dates, market_equity, bars_per_year)
        evaluation.contributions = compute_contributions(ledger, bars_per_year)
    return evaluation


def get_market_equity(ledger: pd.DataFrame) -> np.ndarray:
    """Return the equity that beta refers to: the benchmark's, unless that is cash."""
    return ledger["market" if "market" in ledger else "benchmark"].to_numpy()


def compute_benchmark_metrics(
    dates: pd.DatetimeIndex, equity: np.ndarray, bars_per_year: float
) -> Metrics:
    """Return the metrics of a benchmark's `equity` that do not depend on fills."""
    values = compute_portfolio_metrics(dates, {"equity": equity[:, None]}, equity, bars_per_year)
    return select_first_account({name: values[name] for name in ZERO_METRICS})


def estimate_beta(returns: np.ndarray, idiosyncratic_variance: float, exposure: float) -> float:
    """Return the account's beta to the common factor behind its benchmark.

    `returns` has shape (bars, 2), for the account and the benchmark. A small benchmark's
    `idiosyncratic_variance` biases a plain beta toward the net `exposure`, and in a rising market
    the rest of a high beta would pass for alpha:

        beta = (covariance - exposure * idiosyncratic) / (variance - idiosyncratic)
    """
    (_, covariance), (_, variance) = np.cov(returns.T)
    idiosyncratic = min(float(np.nan_to_num(idiosyncratic_variance)), variance / 2)
    return float(divide_or_zero(covariance - exposure * idiosyncratic, variance - idiosyncratic))


def compute_centered_ranks(table: np.ndarray) -> np.ndarray:
    """Return the ranks within each row of `table`, scaled from -0.5 to 0.5."""
    counts = np.maximum((~np.isnan(table)).sum(1, keepdims=True), 1)
    return (bottleneck.nanrankdata(table, 1) - (counts + 1) / 2) / counts


def compute_rank_correlations(scores: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation of `scores` with `returns` on each date."""
    score_ranks = np.nan_to_num(compute_centered_ranks(np.where(np.isnan(returns), np.nan, scores)))
    return_ranks = np.nan_to_num(compute_centered_ranks(returns))
    norms = np.sqrt((score_ranks * score_ranks).sum(1) * (return_ranks * return_ranks).sum(1))
    return (score_ranks * return_ranks).sum(1) / np.where(norms > 0, norms, np.nan)


def compute_decile_returns(scores: np.ndarray, returns: np.ndarray) -> list[float]:
    """Return the mean of `returns` above each date's mean, by ascending decile of `scores`."""
    is_known = ~np.isnan(returns)
    deciles = ((compute_centered_ranks(scores)[is_known] + 0.5) * DECILE_COUNT).astype(int)
    excess_returns = (returns - bottleneck.nanmean(returns, 1)[:, None])[is_known]
    totals = np.bincount(deciles, excess_returns, DECILE_COUNT)
    return divide_or_zero(totals, np.bincount(deciles, None, DECILE_COUNT)).tolist()
