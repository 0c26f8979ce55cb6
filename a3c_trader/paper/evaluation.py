"""The per-bar diagnostics, metrics and significance test of a paper account."""

from itertools import accumulate

import numpy as np
import pandas as pd

from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.contributions import compute_long_short_columns
from a3c_trader.evaluation.metrics import compute_returns, divide_or_zero
from a3c_trader.evaluation.portfolio import evaluate_portfolio_ledger, get_market_equity
from a3c_trader.evaluation.significance import (
    HoldoutStatus,
    build_significance,
    classify_position_pattern,
    compute_anytime_p_value,
    compute_timing_terms,
)
from a3c_trader.evaluation.single import merge_locked_terms
from a3c_trader.evaluation.types import (
    HELD,
    NEVER_TRADED,
    PaperEvaluation,
    PortfolioPaperEvaluation,
)
from a3c_trader.paper.history import build_histories
from a3c_trader.paper.journal import Journal
from a3c_trader.serialization import to_json_object
from a3c_trader.training.splits import MIN_EVALUATION_BARS

MIN_METRIC_ROWS = 3  # a standard deviation needs two returns
COMMON_COLUMNS = "cost carry traded gross fills liquidated correction benchmark benchmark_noise"
SINGLE_CODE_COLUMNS = "quantity exit_quantity exit_price granted value gap bounce free funding_rate"


def build_bar_table(journal: Journal) -> pd.DataFrame:
    """Return one row for each bar of `journal`, with 0 for the fields that a bar lacks."""
    bars = journal.bars
    table = pd.DataFrame([bar.totals | bar.market_fields for bar in bars])
    columns = COMMON_COLUMNS.split()
    if not journal.entries[-1].is_portfolio:
        columns += SINGLE_CODE_COLUMNS.split()
    table = table.reindex(columns=list(dict.fromkeys([*table, *columns]))).fillna(0.0)
    table.insert(0, "date", pd.to_datetime([bar.date for bar in bars], format="ISO8601"))
    return table


def restate_market_returns(bars: pd.DataFrame, journal: Journal) -> None:
    """Recompute a single code's returns in `bars`, in place, on the ex-dates of revised actions."""
    entries = journal.effective_entries
    ex_dates = {record.ex_date for entry in entries for record in entry.revised_actions}
    if not ex_dates:
        return
    adjustments = build_histories(entries)[next(iter(entries[-1].account.positions))].adjustments
    for row in np.flatnonzero(bars["date"].isin(pd.to_datetime(list(ex_dates), format="ISO8601"))):
        adjustment = adjustments[format_timestamp(bars["date"][row])]
        base_price = adjustment.adjust_price(bars["close"][row - 1])
        bars.loc[row, "gap"] = bars["open"][row] / base_price - 1
        bars.loc[row, "benchmark"] = bars["close"][row] / base_price - 1


def compute_paper_diagnostics(journal: Journal) -> pd.DataFrame:
    """Return the rows of evidence.csv. Their `equity` excludes the user's corrections."""
    bars = build_bar_table(journal)
    if not journal.entries[-1].is_portfolio:
        restate_market_returns(bars, journal)
    previous_equity = (bars["equity"].shift() + bars["correction"]).bfill().fillna(bars["equity"])
    returns = np.append(
        0, divide_or_zero(bars["equity"] - previous_equity, abs(previous_equity))[1:]
    )
    initial_equity = bars["equity"].iloc[0]
    # A gain raises the equity also while that is negative.
    equities = accumulate(
        returns[1:], lambda equity, gain: equity + abs(equity) * gain, initial=initial_equity
    )
    diagnostics = bars[["date", "cost", "carry", "fills", "positions", "benchmark_noise"]].assign(
        equity=list(equities),
        benchmark=initial_equity * np.cumprod(1 + bars["benchmark"]),
        turnover=divide_or_zero(bars["traded"], abs(previous_equity)),
        exposure=divide_or_zero(bars["gross"], abs(bars["equity"])),
    )
    if "long_short" in bars and bars["long_short"][1:].all():
        market_equity = diagnostics["benchmark"].to_numpy()
        diagnostics = diagnostics.assign(
            **compute_long_short_columns(bars, previous_equity.to_numpy(), market_equity)
        )
    # From its open, bar t holds the position of the signal at t - 1 - delay. Its overnight return
    # is still exposed to the signal before that, so neither may be late. A late correction does
    # not withdraw the orders of its date's first signal.
    bar_indices = {bar.date: index for index, bar in enumerate(journal.bars)}
    is_late_by_index = {
        bar_indices[signal.date] + signal.delay: signal.is_late
        for signal, _ in reversed(journal.signals)
        if signal.date in bar_indices
    }
    is_late = pd.Series(is_late_by_index, bars.index, float).ffill()
    is_counted = (is_late.shift() == 0) & (is_late.shift(2) != 1)
    diagnostics["counted"] = is_counted.astype(int)
    if not journal.entries[-1].is_portfolio:
        diagnostics["side"] = divide_or_zero(bars["value"], abs(previous_equity))
        diagnostics["timing"] = compute_counted_timing_terms(
            bars, diagnostics["side"].to_numpy(), is_counted.to_numpy()
        )
    return diagnostics


def compute_counted_timing_terms(
    bars: pd.DataFrame, exposure: np.ndarray, is_counted: np.ndarray
) -> np.ndarray:
    """Return the timing statistic's term for each of `bars`, or 0 where `is_counted` is False.

    Returns are open to open and net of funding, so the term of the last bar is also 0.
    """
    gains = bars["close"] - bars["open"] - bars["funding_rate"] * abs(bars["close"])
    returns = divide_or_zero(gains, abs(bars["open"])) + bars["gap"].shift(-1)
    rows = np.flatnonzero(is_counted[:-1])
    half_spreads = bars["bounce"].to_numpy()[rows]
    is_tradable = bars["free"].to_numpy()[rows] > 0
    counted_terms = compute_timing_terms(exposure[rows], returns.to_numpy()[rows], half_spreads)
    terms = np.zeros(len(bars))
    terms[rows] = merge_locked_terms(counted_terms, is_tradable)
    return terms


def evaluate_paper_account(
    diagnostics: pd.DataFrame, bars_per_year: float, is_portfolio: bool, is_fallback: bool
) -> PaperEvaluation:
    """Return the metrics of all `diagnostics`, and the significance test of the counted bars.

    A bar is counted if its signal was written before its open.
    """
    evaluation_type = PortfolioPaperEvaluation if is_portfolio else PaperEvaluation
    is_counted = diagnostics["counted"].to_numpy()[1:] > 0
    bar_count = int(is_counted.sum())
    has_too_few_bars = bar_count < MIN_EVALUATION_BARS
    dates = pd.DatetimeIndex(diagnostics["date"])
    if len(diagnostics) < MIN_METRIC_ROWS:
        significance = build_significance(dates, 1.0, 0.0, NEVER_TRADED, HoldoutStatus())
        return evaluation_type.from_summary(
            to_json_object(significance)
            | {"counted_bars": bar_count, "too_early": has_too_few_bars}
        )
    ledger_evaluation = evaluate_portfolio_ledger(
        diagnostics.assign(rank_ic=np.nan),
        bars_per_year,
        HoldoutStatus(is_out_of_sample=False),
        is_fallback,
    )
    equity_curves = diagnostics[["equity", "benchmark"]].to_numpy()
    returns, benchmark_returns = compute_returns(equity_curves)[is_counted].T
    if is_portfolio:
        market_returns = compute_returns(get_market_equity(diagnostics))[is_counted]
        terms = returns - ledger_evaluation.beta * market_returns
        profit = (returns - benchmark_returns).sum()
        pattern = ledger_evaluation.significance.position_pattern
    else:
        terms = diagnostics["timing"].to_numpy()
        profit = np.prod(1 + returns) - 1
        is_buy_and_hold = diagnostics["fills"].sum() == 1
        pattern = (
            HELD if is_buy_and_hold else classify_position_pattern(diagnostics["side"].to_numpy())
        )
    p_value = 1.0 if has_too_few_bars else compute_anytime_p_value(terms)
    return evaluation_type(
        significance=build_significance(dates, p_value, profit, pattern, HoldoutStatus()),
        bars_per_year=bars_per_year,
        metrics=ledger_evaluation.metrics,
        benchmark=ledger_evaluation.benchmark,
        market=ledger_evaluation.market,
        contributions=ledger_evaluation.contributions,
        difference=ledger_evaluation.difference,
        counted_bar_count=bar_count,
        has_too_few_bars=has_too_few_bars,
        counted_profit=float(profit),
        excess_return=ledger_evaluation.excess_return,
        information_ratio=ledger_evaluation.information_ratio,
        alpha=ledger_evaluation.alpha if is_portfolio else None,
        beta=ledger_evaluation.beta if is_portfolio else None,
    )
