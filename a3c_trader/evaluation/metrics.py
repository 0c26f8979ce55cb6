"""Performance metrics of ledgers."""

from collections.abc import Mapping
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd

from a3c_trader.backtesting.fill_rules import StructRow, compile_kernel
from a3c_trader.data.market_data import make_struct_dtype
from a3c_trader.data.timestamps import compute_missing_years, format_timestamp
from a3c_trader.environment import SIMULATOR_VERSION
from a3c_trader.evaluation.types import Metrics

ACCUMULATED_COLUMNS = ("open", "close", "quantity", "price", "cost", "carry", "position", "equity")
LEDGER_ROW_DTYPE = make_struct_dtype(" ".join(ACCUMULATED_COLUMNS), {"exit_quantity": float})
TOTALS_DTYPE = make_struct_dtype(
    "start peak deepest returns squares loss_squares trades traded held costs "
    "trips wins trip_start "  # round trip counts, and the equity before the open round trip
    "equity position close",  # from the latest row
    # Numba invalidates its cache per source file, so compiled callers in other files need these
    # version fields in their signatures.
    {"begun": bool, SIMULATOR_VERSION: bool, f"metrics_{crc32(Path(__file__).read_bytes())}": bool},
)


def divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Return `numerator / denominator`, or 0 where `denominator` is 0, as for an idle account."""
    numerator, denominator = np.asarray(numerator, float), np.asarray(denominator, float)
    quotients = np.zeros(np.broadcast(numerator, denominator).shape)
    return np.divide(numerator, denominator, out=quotients, where=denominator != 0)


def find_closing_date(dates: pd.Series, is_closed: np.ndarray) -> str | None:
    """Return the first of `dates` on which an account `is_closed` at its loss limit, if any."""
    return format_timestamp(dates.iloc[is_closed.argmax()]) if is_closed.any() else None


def compute_returns(equity: np.ndarray) -> np.ndarray:
    """Return the simple returns of `equity` along axis 0. A loss is negative at any equity."""
    return divide_or_zero(np.diff(equity, axis=0), np.abs(equity[:-1]))


def compute_sharpe_ratio(returns: np.ndarray, bars_per_year: float) -> np.ndarray:
    """Return the annualised Sharpe ratio of `returns` along axis 0, at a risk-free rate of 0.

    NaN marks a missing bar.
    """
    return compute_sharpe_from_moments(stack_moments(returns).sum(1), bars_per_year)


def stack_moments(returns: np.ndarray) -> np.ndarray:
    """Stack `returns`, their squares and a finite mask along a new axis 0, with NaN as 0."""
    filled_returns = np.nan_to_num(returns)
    return np.stack([filled_returns, filled_returns**2, np.isfinite(returns)])


def compute_sharpe_from_moments(moment_sums: np.ndarray, bars_per_year: float) -> np.ndarray:
    """Return the annualised Sharpe ratio from `moment_sums`: (sum, sum of squares, count)."""
    return divide_or_zero(*compute_mean_and_std(*moment_sums)) * bars_per_year**0.5


def compute_mean_and_std(
    total: np.ndarray, sum_of_squares: np.ndarray, count: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    mean = divide_or_zero(total, count)
    return mean, np.sqrt(divide_or_zero(np.maximum(sum_of_squares - total * mean, 0), count - 1))


def compute_drawdown(equity: np.ndarray) -> np.ndarray:
    """Return the loss of `equity` from its running maximum, as a fraction of that maximum."""
    return 1 - divide_or_zero(equity, np.maximum(np.maximum.accumulate(equity), 0))


@compile_kernel
def _close_round_trip(totals: StructRow, equity: float) -> None:
    totals.trips += 1
    totals.wins += equity > totals.trip_start
    totals.trip_start = equity


@compile_kernel
def add_row(totals: StructRow, multiplier: float, row: StructRow) -> None:
    """Add a ledger `row`, with the fields of `LEDGER_ROW_DTYPE`, to one account's `totals`."""
    if not totals.begun:
        totals.begun = True
        totals.start = totals.peak = totals.trip_start = row.equity
    else:
        inverse_equity = 1 / abs(totals.equity) if totals.equity else 0.0
        bar_return = (row.equity - totals.equity) * inverse_equity
        totals.returns += bar_return
        totals.squares += bar_return**2
        totals.loss_squares += min(bar_return, 0.0) ** 2
        totals.trades += (row.quantity != 0) + (row.exit_quantity != 0)
        traded_value = abs(row.quantity * row.price) + abs(row.exit_quantity * row.open)
        totals.traded += traded_value * multiplier * inverse_equity
        totals.held += abs(row.position * row.open) * multiplier * inverse_equity
        total_cost = row.cost + row.carry
        totals.costs += total_cost
        totals.peak = max(totals.peak, row.equity)
        totals.deepest = max(totals.deepest, 1 - row.equity / totals.peak)

        old_position = totals.position
        new_position = old_position + row.quantity
        if not old_position:
            totals.trip_start = totals.equity
        elif old_position * new_position <= 1e-9 * old_position**2:
            # The position was closed or reversed at the open.
            gap_profit = old_position * (row.open - totals.close)
            open_profit = gap_profit + row.quantity * (row.open - row.price)
            _close_round_trip(totals, totals.equity + multiplier * open_profit - total_cost)
        if not row.position and abs(new_position) > 1e-9 * abs(old_position):
            # The position was closed within the bar.
            _close_round_trip(totals, row.equity)
    totals.equity = row.equity
    totals.position = row.position
    totals.close = row.close


@compile_kernel
def _add_rows(totals: np.ndarray, multiplier: float, rows: np.ndarray) -> None:
    for bar_index in range(len(rows)):
        for account_index, account_totals in enumerate(totals):
            add_row(account_totals, multiplier, rows[bar_index, account_index])


class MetricsAccumulator:
    """Accumulates metrics over ledger chunks, so that 1,000 long ledgers need not fit in memory."""

    def __init__(self, dates: pd.DatetimeIndex, bars_per_year: float, multiplier: float) -> None:
        self.return_count = len(dates) - 1
        self.bars_per_year = bars_per_year
        self.multiplier = float(multiplier)
        self.years = self.return_count / bars_per_year + compute_missing_years(dates)
        self.totals = np.zeros(0, TOTALS_DTYPE)

    def add_chunk(self, chunk: Mapping[str, np.ndarray]) -> None:
        """Add a `chunk` of ledger columns, each of shape (bars, accounts)."""
        if not len(self.totals):
            self.totals = np.zeros(chunk["equity"].shape[1], TOTALS_DTYPE)
        rows = np.zeros(chunk["equity"].shape, LEDGER_ROW_DTYPE)
        for name in chunk.keys() & set(LEDGER_ROW_DTYPE.names or ()):
            rows[name] = chunk[name]
        _add_rows(self.totals, self.multiplier, rows)

    def compute_metrics(self) -> dict[str, np.ndarray]:
        """Return each metric with one value per account. Bars that were not added return 0."""
        totals = self.totals
        return_count = self.return_count
        annualization = self.bars_per_year**0.5
        mean, std = compute_mean_and_std(totals["returns"], totals["squares"], return_count)
        downside_std = np.sqrt(totals["loss_squares"] / return_count)
        gross_return = divide_or_zero(totals["equity"], totals["start"])
        has_position = totals["position"] != 0
        # Annualising the return of a few minutes could overflow.
        annual_log_return = np.minimum(np.log(np.maximum(gross_return, 1e-300)) / self.years, 50)
        win_count = totals["wins"] + (has_position & (totals["equity"] > totals["trip_start"]))
        return {
            "return": gross_return - 1,
            "annual_return": np.expm1(annual_log_return),
            "volatility": std * annualization,
            "sharpe": divide_or_zero(mean, std) * annualization,
            "sortino": divide_or_zero(mean, downside_std) * annualization,
            "max_drawdown": totals["deepest"],
            "trades": totals["trades"].astype(int),
            "turnover": totals["traded"] / self.years,
            "exposure": totals["held"] / return_count,
            "win_rate": divide_or_zero(win_count, totals["trips"] + has_position),
            "costs": totals["costs"],
        }


def select_first_account(values: Mapping[str, np.ndarray]) -> Metrics:
    """Return the first account's metrics, from `values` that have one element for each account."""
    return Metrics.from_values({name: column[0].item() for name, column in values.items()})


def compute_median_metrics(values: Mapping[str, np.ndarray]) -> Metrics:
    """Return the median of each metric in `values` over the accounts."""
    medians = {name: float(np.median(column)) for name, column in values.items()}
    return Metrics.from_values(medians | {"count": len(values["return"])})


def compute_ledger_metrics(
    ledger: pd.DataFrame, bars_per_year: float, multiplier: float
) -> Metrics:
    accumulator = MetricsAccumulator(pd.DatetimeIndex(ledger["date"]), bars_per_year, multiplier)
    columns = ledger.filter([*ACCUMULATED_COLUMNS, "exit_quantity"])
    accumulator.add_chunk({name: ledger[[name]].to_numpy(float) for name in columns})
    return select_first_account(accumulator.compute_metrics())
