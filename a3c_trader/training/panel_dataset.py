"""Panel data of a universe: features and forward returns per (date, instrument) sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import bottleneck
import numpy as np
import pandas as pd

from a3c_trader.agents.panel import HORIZONS, Panel
from a3c_trader.agents.segments import SEQUENCE_BARS, SequenceBatches, build_sequence_batches
from a3c_trader.data.bar_arrays import slice_arrays, view_as_arrays
from a3c_trader.data.prices import Prices
from a3c_trader.data.rolling import shift_values
from a3c_trader.data.universe import Universe
from a3c_trader.preprocessing import (
    LOOKBACK_BARS,
    CustomFeatureScaler,
    Scaler,
    compute_portfolio_features,
    compute_price_volatility,
    read_lagged_columns,
)
from a3c_trader.settings import Settings
from a3c_trader.shared_arrays import SharedArray
from a3c_trader.training.extended_features import EXTENDED_LOOKBACK_BARS, compute_extended_features

MAX_SCALER_SAMPLES = 50_000
MIN_CROSS_SECTIONAL_STD = 0.05  # standardising by a smaller one would amplify rounding errors
MAX_SCALED_RETURN = 3.0  # standard deviations
# The variance of a date's mean target, relative to what it would be for independent codes.
MAX_COMMON_VARIANCE_RATIO = 4.0


@dataclass(frozen=True)
class PanelDataset:
    """The constituents' samples, with LSTM warm-up samples before every membership interval."""

    features: SharedArray
    dates: np.ndarray  # from the first warm-up date
    date_indices: np.ndarray  # per sample, an index into `dates`
    code_indices: np.ndarray  # per sample, a column of the universe
    is_constituent: np.ndarray
    # (samples, horizons), in units of volatility for derivatives. It is empty unless for training.
    returns: np.ndarray
    first_row: int  # the universe's row of `dates[0]`

    @classmethod
    def from_universe(
        cls,
        universe: Universe,
        rows: range,
        settings: Settings,
        custom_scalers: Sequence[CustomFeatureScaler],
        report_progress: Callable[[float], None] = lambda _: None,
        training_stop: int | None = None,
        has_extended_features: bool = False,
    ) -> PanelDataset:
        """Build the samples for `rows` of `universe`, without reading any later bar.

        They have returns only if the row `training_stop` is given. A halt does not extend a return
        from before that row to beyond it.
        """
        warm_up_bars = settings.learner.t_max + 2
        if settings.run.model == "LSTMDNN":
            warm_up_bars += SEQUENCE_BARS + settings.network.n_steps
        span = range(max(rows.start - warm_up_bars, 0), rows.stop)
        membership = universe.get_tradable_constituents(span)
        columns = np.flatnonzero(membership.any(0)).tolist()
        features = None
        chunks = []
        for completed_count, column in enumerate(columns):
            report_progress(completed_count / len(columns))
            is_constituent = membership[:, column]
            prices = universe.price_series[column]
            date_indices = find_sample_dates(is_constituent, warm_up_bars)
            window_indices = date_indices - date_indices[0]
            window = InstrumentWindow.from_prices(
                universe, prices, range(span.start + date_indices[0], span.stop)
            )
            bar_indices = window.bar_indices[window_indices]
            window = window._replace(bars=view_as_arrays(window.bars))
            stop_index = bar_indices[-1] + 1
            values = [
                compute_portfolio_features(
                    slice_arrays(window.bars, slice(stop_index)), bar_indices
                )
            ]
            if has_extended_features:
                start_index = max(bar_indices[0] - EXTENDED_LOOKBACK_BARS, 0)
                values.append(
                    compute_extended_features(
                        slice_arrays(window.bars, slice(start_index, stop_index)),
                        bar_indices - start_index,
                        universe.is_derivative,
                    )
                )
            if custom_scalers:
                custom_columns = (
                    read_lagged_columns(prices, settings.inputs, window.rows.stop).to_numpy().T
                )
                values += [
                    scaler.transform(custom_column)[window.rows][bar_indices]
                    for scaler, custom_column in zip(custom_scalers, custom_columns, strict=True)
                ]
            table = np.vstack(values, dtype=np.float32)
            table[:, bar_indices < 0] = np.nan
            features = features or SharedArray(np.float32, len(table))
            features.append(table.T)
            returns = np.zeros((0, len(HORIZONS)), np.float32)
            if training_stop is not None:
                stop_rows = np.append(universe.listings.get_final_stop_rows(column), training_stop)
                returns = window.compute_forward_returns(
                    universe.is_derivative,
                    stop_rows - span.start - date_indices[0],
                    settings.execution.delay,
                )[window_indices]
            code_indices = np.full(len(date_indices), column, np.int32)
            chunks.append(
                (date_indices.astype(np.int32), code_indices, is_constituent[date_indices], returns)
            )
        assert features
        dates = universe.calendar.to_numpy()[span.start : span.stop]
        date_indices, code_indices, is_constituent, returns = map(
            np.concatenate, zip(*chunks, strict=True)
        )
        return cls(features, dates, date_indices, code_indices, is_constituent, returns, span.start)

    @cached_property
    def interval_starts(self) -> np.ndarray:
        """The index of the first sample of every membership interval, warm-up included."""
        is_start = (np.diff(self.date_indices, prepend=-2) != 1) | (
            np.diff(self.code_indices, prepend=-1) != 0
        )
        return np.flatnonzero(is_start)

    @cached_property
    def cross_sections(self) -> list[np.ndarray]:
        """The indices of the constituents' samples, grouped by date."""
        indices = np.flatnonzero(self.is_constituent).astype(np.int32)
        indices = indices[np.argsort(self.date_indices[indices], kind="stable")]
        return np.split(
            indices, np.searchsorted(self.date_indices[indices], range(1, len(self.dates)))
        )

    def select_samples(self, rows: range) -> np.ndarray:
        """Return the indices of the constituents' samples in `rows` of the universe."""
        sample_rows = self.date_indices + self.first_row
        is_in_range = (sample_rows >= rows.start) & (sample_rows < rows.stop)
        return np.flatnonzero(self.is_constituent & is_in_range)

    def fit_scaler(self, rows: range) -> Scaler:
        """Fit a scaler on a subsample of `rows`, with missing values imputed as the mean."""
        indices = self.select_samples(rows)
        stride = len(indices) // MAX_SCALER_SAMPLES + 1
        subsample = self.features.array[indices[::stride]].astype(float)
        means = np.nan_to_num(bottleneck.nanmean(subsample, 0))
        return Scaler.fit([np.where(np.isnan(subsample), means, subsample)])

    def build_panel(self, scaler: Scaler, input_indices: tuple[int, ...] = ()) -> Panel:
        """Return a `Panel` with the per-date mean and standard deviation of the scaled features."""
        means = np.zeros((len(self.dates), len(scaler.mean)), np.float32)
        stds = np.ones_like(means)
        panel = Panel(self.features, self.date_indices, scaler, means, stds, input_indices)
        for date_index, indices in enumerate(self.cross_sections):
            if sample_count := len(indices):
                values = panel.scale_features(indices)
                means[date_index] = np.ones(sample_count, np.float32) @ values / sample_count
                values -= means[date_index]
                stds[date_index] = np.sqrt(np.einsum("cf,cf->f", values, values) / sample_count)
        np.maximum(stds, MIN_CROSS_SECTIONAL_STD, out=stds)
        return panel

    def standardize_returns(self) -> np.ndarray:
        """Return the constituents' `returns` as clipped z-scores within each date.

        Ranks would reward avoiding stocks whose median return is poor but whose mean is not.
        """
        z_scores = np.full(self.returns.shape, np.nan, np.float32)
        for horizon_index, returns in enumerate(self.returns.T):
            samples = np.flatnonzero(self.is_constituent & ~np.isnan(returns))
            date_indices = self.date_indices[samples]
            deviations = subtract_date_means(returns[samples], date_indices)
            stds = np.sqrt(compute_date_means(deviations**2, date_indices))
            clipped = (deviations / np.maximum(stds, 1e-9)).clip(
                -MAX_SCALED_RETURN, MAX_SCALED_RETURN
            )
            z_scores[samples, horizon_index] = subtract_date_means(clipped, date_indices)
        return z_scores

    def shrink_common_returns(self, training_samples: np.ndarray) -> np.ndarray:
        """Return `returns` with each date's mean scaled down, if it dominates `training_samples`.

        One move of a whole market would otherwise count as an independent sample for each code.
        """
        shrunk_returns = np.full(self.returns.shape, np.nan, np.float32)
        samples = training_samples[~np.isnan(self.returns[training_samples, 0])]
        means = compute_date_means(self.returns[samples, 0], self.date_indices[samples])
        code_count = len(samples) / max(len(np.unique(self.date_indices[samples])), 1)
        common_energy = (means @ means) * (code_count - 1)
        max_energy = MAX_COMMON_VARIANCE_RATIO * np.square(self.returns[samples, 0] - means).sum()
        scale = (max_energy / common_energy) ** 0.5 if common_energy > max_energy else 1.0
        for horizon_index, returns in enumerate(self.returns.T):
            samples = np.flatnonzero(self.is_constituent & ~np.isnan(returns))
            means = compute_date_means(returns[samples], self.date_indices[samples])
            shrunk_returns[samples, horizon_index] = returns[samples] - (1 - scale) * means
        return shrunk_returns

    def build_sequence_batches(
        self, sample_indices: np.ndarray, warm_up_bars: int, bar_seconds: float
    ) -> SequenceBatches:
        """Group `sample_indices` into sequences that each stay in one membership interval."""
        interval_indices = np.searchsorted(self.interval_starts, sample_indices, "right") - 1
        start_indices = self.interval_starts[interval_indices]
        sample_dates = self.dates[self.date_indices] if warm_up_bars else None
        return build_sequence_batches(
            sample_indices, start_indices, warm_up_bars, sample_dates, bar_seconds
        )


def compute_date_means(values: np.ndarray, date_indices: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the mean of those that have the same of `date_indices`."""
    counts = np.maximum(np.bincount(date_indices), 1)
    return (np.bincount(date_indices, values) / counts)[date_indices]


def subtract_date_means(values: np.ndarray, date_indices: np.ndarray) -> np.ndarray:
    return values - compute_date_means(values, date_indices)


def find_sample_dates(is_constituent: np.ndarray, warm_up_bars: int) -> np.ndarray:
    """Return the indices where `is_constituent` is true, or will be within `warm_up_bars`."""
    date_count = len(is_constituent)
    reverse_counts = np.cumsum(np.append(is_constituent[::-1], np.zeros(warm_up_bars, bool)))
    lagged_counts = shift_values(reverse_counts, warm_up_bars + 1, 0)
    return np.flatnonzero((reverse_counts[:date_count] > lagged_counts[:date_count])[::-1])


class InstrumentWindow(NamedTuple):
    """One instrument's bars for a range of universe dates, including the lookback period."""

    bars: pd.DataFrame
    rows: slice  # the position of `bars` in the instrument's full history
    bar_indices: np.ndarray  # per date, the index of the latest of `bars`, or -1
    has_bar: np.ndarray

    @classmethod
    def from_prices(
        cls, universe: Universe, prices: Prices, dates: range, lookback_bars: int = LOOKBACK_BARS
    ) -> InstrumentWindow:
        date_indices = universe.get_date_indices(prices)
        start, stop = np.searchsorted(date_indices, [dates.start, dates.stop]).tolist()
        rows = slice(max(start - lookback_bars, 0), stop)
        has_bar = np.zeros(len(dates), bool)
        has_bar[date_indices[start:stop] - dates.start] = True
        return cls(prices.bars.iloc[rows], rows, start - rows.start - 1 + has_bar.cumsum(), has_bar)

    def slice_from(self, date_index: int) -> InstrumentWindow:
        return self._replace(
            bar_indices=self.bar_indices[date_index:], has_bar=self.has_bar[date_index:]
        )

    def align_to_dates(self, values: np.ndarray) -> np.ndarray:
        """Forward-fill the per-bar `values` onto the dates, with NaN before the first bar."""
        return np.append(values, np.nan)[self.bar_indices]

    def compute_execution_prices(self, stop_indices: np.ndarray) -> np.ndarray:
        """Return the first open at or after each date that is not a halt, or 0 at a bankruptcy.

        The search ends before the next of `stop_indices`, with the latest close as its result.
        """
        opens, closes, halts = (
            self.align_to_dates(self.bars[name].to_numpy()) for name in ("open", "close", "halted")
        )
        is_bankruptcy = (halts == 1) & (closes == 0)
        is_executable = self.has_bar & ((halts == 0) | is_bankruptcy)
        date_indices = np.arange(len(opens))
        last_index = len(opens) - 1
        next_indices = np.where(is_executable, date_indices, last_index)
        next_indices = np.minimum.accumulate(next_indices[::-1])[::-1]
        segments = np.searchsorted(np.sort(stop_indices), date_indices, "right")
        is_found = is_executable[next_indices] & (segments[next_indices] == segments)
        return np.where(is_found, np.where(is_bankruptcy, 0, opens)[next_indices], closes)

    def compute_paid_funding(self) -> np.ndarray:
        """Return the cumulative funding that a long unit has paid before each date's open."""
        payments = self.align_to_dates(
            self.bars["funding"].to_numpy() * self.bars["close"].to_numpy()
        )
        return shift_values(np.where(self.has_bar, payments, 0).cumsum(), fill_value=0)

    def compute_forward_returns(
        self, is_volatility_scaled: bool, stop_indices: np.ndarray, delay: int
    ) -> np.ndarray:
        """Return the returns from `delay` bars after the next open, as (dates, horizons).

        They are net of funding, and NaN past the last date. See `compute_execution_prices` for
        `stop_indices`.
        """
        prices = self.compute_execution_prices(stop_indices)
        values = prices - self.compute_paid_funding() if "funding" in self.bars else prices
        fill_lag = -1 - delay
        exit_values = np.array([shift_values(values, fill_lag - horizon) for horizon in HORIZONS])
        price_changes = (exit_values - shift_values(values, fill_lag)).T.astype(np.float32)
        if not is_volatility_scaled:
            entry_prices = shift_values(np.where(prices == 0, np.nan, prices), fill_lag)
            return price_changes / entry_prices[:, None].astype(np.float32)
        price_changes /= self.align_to_dates(compute_price_volatility(self.bars))[
            :, None
        ] * np.sqrt(HORIZONS)
        return price_changes.clip(-MAX_SCALED_RETURN, MAX_SCALED_RETURN)
