"""Builds a `TrainingSpec` from a universe. It reads no bar after the validation dates."""

from msgspec import structs

from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.universe import Universe
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import export_values, parse_values
from a3c_trader.training.datasets import TrainingSpec, compute_new_bar_fraction, merge_lineage
from a3c_trader.training.metadata import InstrumentMetadata, ModelMetadata
from a3c_trader.training.model import Model
from a3c_trader.training.portfolio_samples import NetworkUnits, PortfolioSamples
from a3c_trader.training.portfolio_validation import (
    BLOCK_BARS,
    MAX_SIMULATED_BARS,
    STOCK_MARGIN,
    PortfolioValidator,
)
from a3c_trader.training.splits import DataSplit, TrainingCutoffs

MAX_DERIVATIVE_MARGIN = 2.5  # the standard errors by which a validation score must exceed 0


def build_metadata(
    universe: Universe,
    split: DataSplit,
    settings: Settings,
    parent: Model | None,
    samples: PortfolioSamples,
    units: NetworkUnits,
) -> ModelMetadata:
    parent_metadata = parent.metadata if parent else None
    last_dates = universe.dates[[split.training.stop - 1, split.validation.stop - 1]]
    cutoffs, ancestors_tested_until = merge_lineage(
        TrainingCutoffs(*map(format_timestamp, last_dates)), parent_metadata
    )
    instrument = InstrumentMetadata.from_prices(universe, units.volatility, units.bar_seconds)
    return ModelMetadata(
        parse_values(export_values(settings)),
        units.spaces,
        samples.scaler,
        {universe.code: instrument},
        cutoffs,
        parent.name if parent else None,
        ancestors_tested_until,
        instrument.last_date if split.held_out else None,
        custom_features=samples.custom_scalers,
        feature_indices=samples.input_indices,
        has_extended_features=samples.has_extended_features,
        round_trip_cost=sum(units.costs),
        cost_multiplier=parent_metadata.cost_multiplier if parent_metadata else 1.0,
        common_weight=parent_metadata.common_weight if parent_metadata else 1.0,
    )


def build_portfolio_spec(
    universe: Universe, split: DataSplit, settings: Settings, parent: Model | None = None
) -> TrainingSpec:
    """Build the spec for a portfolio on `universe`. It reuses the scalers and units of `parent`."""
    parent_metadata = parent.metadata if parent else None
    samples = PortfolioSamples.from_universe(universe, split, settings, parent_metadata)
    dataset = samples.dataset
    simulated_rows = split.validation[-MAX_SIMULATED_BARS:] or split.training[-BLOCK_BARS:]
    market_panel = MarketPanel.from_universe(universe, simulated_rows, settings)
    if parent_metadata:
        units = NetworkUnits.from_metadata(parent_metadata)
    else:
        units = NetworkUnits.from_samples(samples, split.training, market_panel, settings)
    metadata = build_metadata(universe, split, settings, parent, samples, units)

    def build_refit_spec(
        model_metadata: ModelMetadata, previous_metadata: ModelMetadata | None
    ) -> TrainingSpec:
        """Return the spec that trains on all in-sample rows, without validation.

        Its new bars are those after the last training bar of `previous_metadata`.
        """
        assert metadata.cutoffs
        rows = split.merge_validation().training
        last_date = metadata.cutoffs.selected_until
        sample_dates = dataset.dates[dataset.date_indices[dataset.select_samples(rows)]]
        return TrainingSpec(
            samples.build_training_data(rows, market_panel, units, settings),
            structs.replace(model_metadata, cutoffs=TrainingCutoffs(last_date, last_date)),
            lambda *_: None,
            last_date=format_timestamp(universe.dates[rows.stop - 1]),
            new_bar_fraction=compute_new_bar_fraction(sample_dates, previous_metadata),
        )

    validator = PortfolioValidator(
        dataset, samples.inputs, samples.forward_returns, split.validation, market_panel, metadata
    )
    if not validator.has_outcomes:
        return build_refit_spec(metadata, parent_metadata)
    margin = STOCK_MARGIN
    if universe.is_derivative:
        # A few derivatives give validation little statistical power, so a signal in the training
        # bars lowers the margin.
        margin = max(MAX_DERIVATIVE_MARGIN - samples.signal_energy**0.5 / 2, 0)
    return TrainingSpec(
        samples.build_training_data(split.training, market_panel, units, settings),
        metadata,
        validator.score_agents,
        baseline_score=0.0,
        margin=margin,
        last_date=format_timestamp(universe.dates[split.training.stop - 1]),
        finalize_metadata=validator.calibrate_allocation,
        build_refit_spec=lambda model: build_refit_spec(model.metadata, model.metadata),
    )
