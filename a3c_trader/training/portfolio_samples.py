"""The inputs, targets and units that a portfolio's network learns from."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from a3c_trader.agents.panel import HORIZONS, PortfolioTrainingData, QuantizedInputs
from a3c_trader.agents.types import Spaces
from a3c_trader.backtesting.market import validate_no_lookahead
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_simulator import estimate_cost_rates
from a3c_trader.console import open_delayed_progress_bar
from a3c_trader.data.prices import Prices
from a3c_trader.data.timestamps import infer_bar_interval
from a3c_trader.data.universe import Universe
from a3c_trader.preprocessing import CustomFeatureScaler, Scaler, read_lagged_columns
from a3c_trader.settings import Settings
from a3c_trader.shared_arrays import SharedArray
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.panel_dataset import PanelDataset, subtract_date_means
from a3c_trader.training.portfolio_feature_selection import select_portfolio_features
from a3c_trader.training.splits import MIN_TRAINING_BARS, DataSplit
from a3c_trader.utils import UserError

MAX_SAMPLED_CODES = 31  # for fitting and checking the --features columns
# In standard deviations of a bar. It lets a model trained at zero cost handle nonzero costs.
MIN_NORMALIZED_COST = 0.01
MAX_HELD_FRACTION = 0.9  # of the constituents


@dataclass(frozen=True)
class PortfolioSamples:
    """The in-sample bars of a universe, as the inputs and the forward returns of a network."""

    dataset: PanelDataset
    forward_returns: np.ndarray  # (samples, horizons), in the units that are learned
    inputs: QuantizedInputs
    signal_energy: float  # of the training rows
    scaler: Scaler
    input_indices: tuple[int, ...]
    custom_scalers: tuple[CustomFeatureScaler, ...]
    has_extended_features: bool

    @classmethod
    def from_universe(
        cls, universe: Universe, split: DataSplit, settings: Settings, parent: ModelMetadata | None
    ) -> PortfolioSamples:
        """Build the samples with the features and scalers of `parent`, or else fit new ones."""
        training_rows = split.training
        in_sample_rows = split.merge_validation().training
        validate_universe_no_lookahead(universe, in_sample_rows, settings)
        if parent:
            custom_scalers = parent.custom_features
        else:
            custom_scalers = fit_custom_scalers(universe, training_rows, settings)
        has_extended_features = not parent or parent.has_extended_features
        with open_delayed_progress_bar("computing features") as show_progress:
            dataset = PanelDataset.from_universe(
                universe,
                in_sample_rows,
                settings,
                custom_scalers,
                show_progress,
                training_rows.stop,
                has_extended_features,
            )
        training_samples = dataset.select_samples(training_rows)
        if len(training_samples) < MIN_TRAINING_BARS:
            raise UserError(
                f"Too few bars: the members have {len(training_samples)} in the training dates, "
                f"and need at least {MIN_TRAINING_BARS}. Check --members."
            )
        if universe.is_derivative:
            forward_returns = dataset.shrink_common_returns(training_samples)
        else:
            forward_returns = dataset.standardize_returns()
        targets = select_targets(dataset, forward_returns, training_rows, settings)
        settings.execution.validate_delay(not np.isnan(targets).all())
        if parent:
            input_indices = parent.feature_indices or tuple(range(*parent.spaces.observation_shape))
            panel = dataset.build_panel(parent.scaler, input_indices)
        else:
            panel = dataset.build_panel(dataset.fit_scaler(training_rows))
        input_indices, signal_energy = select_portfolio_features(
            panel, training_samples, targets[training_samples, 0], universe.is_derivative
        )
        inputs = replace(panel, input_indices=input_indices).quantize_inputs()
        panel.features.release_pages()
        return cls(
            dataset,
            forward_returns,
            inputs,
            signal_energy,
            panel.scaler,
            input_indices,
            custom_scalers,
            has_extended_features,
        )

    def build_training_data(
        self, rows: range, market_panel: MarketPanel, units: NetworkUnits, settings: Settings
    ) -> PortfolioTrainingData:
        """Return the data for learning from `rows`, to trade as on the end of `market_panel`."""
        constituent_count = max(market_panel.is_constituent[-1].sum(), 1)
        held_fraction = min(market_panel.position_counts[-1] / constituent_count, MAX_HELD_FRACTION)
        targets = select_targets(self.dataset, self.forward_returns, rows, settings)
        return PortfolioTrainingData(
            self.inputs,
            find_training_ranges(self.dataset.select_samples(rows), settings),
            SharedArray.from_array(targets),
            self.signal_energy,
            units.costs,
            None if market_panel.universe.is_derivative else held_fraction,
            settings.execution.estimate_rebalance_bars(market_panel.bars_per_year),
            units.spaces,
        )


class NetworkUnits(NamedTuple):
    """The scales and shapes that a network's weights are valid for, so that updates keep them."""

    volatility: float
    costs: tuple[float, float]
    spaces: Spaces
    bar_seconds: float

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> NetworkUnits:
        instrument = metadata.primary_instrument
        costs = (metadata.round_trip_cost / 2, metadata.round_trip_cost / 2)
        return cls(instrument.volatility, costs, metadata.spaces, instrument.bar_seconds)

    @classmethod
    def from_samples(
        cls, samples: PortfolioSamples, rows: range, market_panel: MarketPanel, settings: Settings
    ) -> NetworkUnits:
        """Estimate the units on the training `rows`, and the costs on `market_panel`."""
        universe = market_panel.universe
        dataset = samples.dataset
        volatility = compute_excess_volatility(dataset, dataset.select_samples(rows))
        action_count = 2 if settings.account.long_only or not universe.is_derivative else 3
        return cls(
            volatility,
            compute_median_costs(market_panel, volatility),
            Spaces(samples.inputs.values.row_shape, action_count, horizon_count=len(HORIZONS)),
            infer_bar_interval(universe.dates[: rows.stop]).total_seconds(),
        )


def select_targets(
    dataset: PanelDataset, forward_returns: np.ndarray, rows: range, settings: Settings
) -> np.ndarray:
    """Return the constituents' `forward_returns` that lie within `rows`, and NaN for the others."""
    samples = dataset.select_samples(rows)
    fill_rows = dataset.date_indices[samples] + dataset.first_row + 1 + settings.execution.delay
    targets = np.full_like(forward_returns, np.nan)
    is_within_rows = fill_rows[:, None] + np.array(HORIZONS, np.int32) < rows.stop
    targets[samples] = np.where(is_within_rows, forward_returns[samples], np.nan)
    return targets


def sample_constituents(universe: Universe, rows: range) -> list[Prices]:
    """Return the prices of the codes with the longest membership in `rows`, limited to `rows`."""
    membership_bars = universe.get_tradable_constituents(rows).sum(0)
    code_count = min(MAX_SAMPLED_CODES, np.count_nonzero(membership_bars))
    code_indices = np.argsort(-membership_bars, kind="stable")[:code_count]
    return [
        replace(
            prices,
            rows=range(*universe.get_date_indices(prices).searchsorted([rows.start, rows.stop])),
        )
        for prices in (universe.price_series[code_index] for code_index in code_indices)
    ]


def validate_universe_no_lookahead(universe: Universe, rows: range, settings: Settings) -> None:
    """Raise UserError if --features has look-ahead bias in over a quarter of the sampled codes.

    The threshold allows for false positives among many codes.
    """
    if not settings.inputs.features:
        return
    price_series = sample_constituents(universe, rows)
    errors = []
    for prices in price_series:
        try:
            validate_no_lookahead(prices, settings.inputs, prices.rows)
        except UserError as error:
            errors.append(error)
    if len(errors) > len(price_series) / 4:
        raise errors[0]


def fit_custom_scalers(
    universe: Universe, rows: range, settings: Settings
) -> tuple[CustomFeatureScaler, ...]:
    """Fit one scaler per --features column on `rows` of a sample of the codes."""
    if not settings.inputs.features:
        return ()
    tables = [
        read_lagged_columns(prices, settings.inputs).iloc[prices.rows.start :]
        for prices in sample_constituents(universe, rows)
    ]
    return tuple(
        CustomFeatureScaler.fit(name, [table[name].to_numpy() for table in tables])
        for name in settings.inputs.features
    )


def compute_excess_volatility(dataset: PanelDataset, samples: np.ndarray) -> float:
    """Return the standard deviation of the cross-sectionally demeaned returns of `samples`."""
    samples = samples[~np.isnan(dataset.returns[samples, 0])]
    returns = dataset.returns[samples, 0].clip(-0.3, 0.3)
    return max(float(subtract_date_means(returns, dataset.date_indices[samples]).std()), 1e-6)


def find_training_ranges(samples: np.ndarray, settings: Settings) -> tuple[range, ...]:
    """Group the sorted indices `samples` into ranges, each with a warm-up and a full segment."""
    min_length = settings.learner.t_max + 2
    warm_up_bars = settings.network.n_steps if settings.run.model == "LSTMDNN" else 0
    gap_indices = np.flatnonzero(np.diff(samples) > min_length) + 1
    first_samples = samples[np.append(0, gap_indices)]
    last_samples = samples[np.append(gap_indices, len(samples)) - 1]
    return tuple(
        range(
            max(min(first_sample - warm_up_bars, last_sample + 1 - min_length), 0),
            max(last_sample + 1, min_length),
        )
        for first_sample, last_sample in zip(
            first_samples.tolist(), last_samples.tolist(), strict=True
        )
    )


def compute_median_costs(market_panel: MarketPanel, volatility: float) -> tuple[float, float]:
    """Return the constituents' median buy and sell cost rates, in standard deviations of a bar.

    The rates are from the last bar that has the most constituents. Stocks are normalized by
    `volatility`, and each derivative by its individual volatility.
    """
    constituent_counts = market_panel.get_tradable_constituents(slice(None)).sum(1)
    bar_index = len(market_panel.rows) - 1 - int(constituent_counts[::-1].argmax())
    weights = market_panel.get_benchmark_weights(bar_index)
    if market_panel.universe.is_derivative:
        order_values = market_panel.initial_cash * weights
        costs = (
            estimate_cost_rates(market_panel, bar_index, order_values)
            / market_panel.volatility[bar_index]
        )
    else:
        order_values = (
            market_panel.initial_cash / market_panel.position_counts[bar_index] * (weights > 0)
        )
        costs = estimate_cost_rates(market_panel, bar_index, order_values) / volatility
    buy_cost, sell_cost = np.median(costs[:, weights > 0], 1) if weights.any() else (0.0, 0.0)
    return max(float(buy_cost), MIN_NORMALIZED_COST), max(float(sell_cost), MIN_NORMALIZED_COST)
