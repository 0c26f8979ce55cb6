"""Builds a `TrainingSpec` from prices or a Gymnasium task. Held-out bars are removed first."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from msgspec.structs import astuple

from a3c_trader.agents.policies import combine_policies
from a3c_trader.agents.types import MarketFeatures, SingleTrainingData, TrainingData
from a3c_trader.backtesting.market import (
    build_market_data,
    estimate_fill_volatility,
    validate_no_lookahead,
)
from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.symbols import has_risk_premium
from a3c_trader.data.timestamps import estimate_bars_per_year, format_timestamp, infer_bar_interval
from a3c_trader.preprocessing import FeaturePipeline
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import export_values, parse_values
from a3c_trader.settings.run import RECURRENT_MODELS
from a3c_trader.training.feature_selection import STOCK_PRIOR_SHARPE_RATIO, select_features
from a3c_trader.training.metadata import InstrumentMetadata, ModelMetadata
from a3c_trader.training.model import Model
from a3c_trader.training.splits import (
    DataSplit,
    TrainingCutoffs,
    compute_holdout_start,
    merge_dates,
    split_periods,
)
from a3c_trader.training.validation import BacktestValidator, Score
from a3c_trader.utils import UserError

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent

log = logging.getLogger("a3c_trader")


@dataclass(frozen=True)
class TrainingSpec:
    """The training data, the validation function and the metadata of one training run.

    Attributes:
        compute_score: Takes an ensemble's agents and `is_windowed`, and returns their validation
            score, or None without validation bars.
        baseline_score: The validation score of the baseline policy.
        margin: The standard errors by which a checkpoint must exceed `baseline_score`.
        last_date: The date of the last training bar.
        finalize_metadata: Sets the metadata fields that depend on the trained agents.
        build_refit_spec: With --holdout 0, takes the model that validation selected, and returns
            a spec that trains on the validation bars too.
        new_bar_fraction: The fraction of the training bars that the parent has not trained on.
        can_fall_back: Whether the baseline policy may replace the network. A hyperparameter
            search decides that only for its best trial.
    """

    training_data: TrainingData
    metadata: ModelMetadata
    compute_score: Callable[[Sequence[Agent], bool], Score | None]
    baseline_score: float | None = None
    margin: float = 0.0
    last_date: str | None = None
    finalize_metadata: Callable[[Sequence[Agent], ModelMetadata], ModelMetadata] | None = None
    build_refit_spec: Callable[[Model], TrainingSpec] | None = None
    new_bar_fraction: float = 1.0
    can_fall_back: bool = True
    selected_features: list[str] | None = None
    objective: str | None = None


def advance_holdout_date(
    price_series: Sequence[PriceData], settings: Settings, parent: Model | None
) -> Settings:
    """Log the number of bars after `parent`'s last, and add it to an inherited --holdout date."""
    if not parent or not parent.metadata.instruments:
        return settings
    last_date = max(instrument.last_date for instrument in parent.metadata.instruments.values())
    dates = merge_dates(price_series)
    new_bar_count = int((dates > pd.Timestamp(last_date)).sum())
    noun = "bar" if new_bar_count == 1 else "bars"
    log.info(f"{new_bar_count:,} new {noun} since the model's last, {last_date}.")
    holdout = settings.source.holdout
    if not new_bar_count or not isinstance(holdout, str) or "holdout" in settings.explicit_names:
        return settings
    holdout_index = dates.searchsorted(pd.Timestamp(holdout)) + new_bar_count
    holdout_start = dates[min(holdout_index, len(dates) - 1)]
    log.info(f"So the held-out bars now begin on {holdout_start:%Y-%m-%d}.")
    return settings.with_values(holdout=f"{holdout_start:%Y-%m-%d}")


def compute_data_splits(
    price_series: Sequence[PriceData], settings: Settings, parent: Model | None
) -> list[DataSplit]:
    """Return the training, validation and held-out rows of each of `price_series`."""
    holdout_start = compute_holdout_start(price_series, settings.source.holdout)
    cutoffs = parent.metadata.cutoffs if parent else None
    return split_periods(price_series, settings, holdout_start, cutoffs)


def compute_new_bar_fraction(dates: np.ndarray, parent_metadata: ModelMetadata | None) -> float:
    """Return the fraction of `dates` after the parent's last training bar, or 1 without one."""
    last_date = parent_metadata and parent_metadata.last_training_date
    return float(np.mean(dates > np.datetime64(last_date))) if last_date else 1.0


def shift_range(rows: range, offset: int) -> range:
    return range(rows.start + offset, rows.stop + offset)


def build_single_spec(
    price_series: Sequence[Prices],
    splits: Sequence[DataSplit],
    settings: Settings,
    parent: Model | None = None,
) -> TrainingSpec:
    """Build the spec for one code or a pool of codes, with one of `splits` per code.

    A code without training bars appears only in the metadata, so that it can be tested later.
    """
    parent_metadata = parent.metadata if parent else None
    in_sample = [
        (prices.truncate_bars(split.validation.stop), split)
        for prices, split in zip(price_series, splits, strict=True)
        if split.training
    ]
    in_sample_series = [prices for prices, _ in in_sample]
    in_sample_splits = [split for _, split in in_sample]
    feature_pipeline, features_by_code = build_training_features(
        in_sample_series, in_sample_splits, settings, parent_metadata
    )
    market_features = MarketFeatures.concatenate_codes(features_by_code)

    offset_splits = list(zip(market_features.first_rows.tolist(), in_sample_splits, strict=True))
    # A decision's reward reads its fill's open and the next, which must be training bars too.
    reward_bars = 2 + settings.execution.delay
    training_ranges = tuple(
        range(offset + split.training.start, offset + split.training.stop - reward_bars)
        for offset, split in offset_splits
    )
    settings.execution.validate_delay(all(training_ranges))
    is_premium_code = np.array(
        [has_risk_premium(prices.code, prices.market) for prices in in_sample_series]
    )
    annual_bar_count = estimate_bars_per_year(
        max((prices.dates for prices in in_sample_series), key=len)
    )
    feature_selection = select_features(
        market_features,
        training_ranges,
        settings.network.n_steps,
        STOCK_PRIOR_SHARPE_RATIO * is_premium_code,
        annual_bar_count,
        settings.run.model != "DNN",
    )
    names = np.array(feature_pipeline.feature_names)
    selected_features = names[
        feature_selection.feature_mask & feature_selection.has_signal
    ].tolist()
    objective = None
    training_data = SingleTrainingData(market_features, training_ranges, feature_selection)
    if not settings.list_unused(["objective"]):
        training_data = training_data.with_objective(settings.network.objective)
        objective = training_data.objective
        settings = settings.with_values(objective=objective)  # so that --mode update inherits it

    volatility_by_code = {
        prices.code: float(volatility)
        for prices, volatility in zip(in_sample_series, market_features.volatility, strict=True)
    }
    median_volatility = float(np.median(market_features.volatility))
    instruments = {
        prices.code: InstrumentMetadata.from_prices(
            prices,
            volatility_by_code.get(prices.code, median_volatility),
            market_features.bar_seconds,
        )
        for prices in price_series
    }
    last_training_date = max(
        format_timestamp(prices.dates[split.training.stop - 1]) for prices, split in in_sample
    )
    last_validation_date = max(format_timestamp(prices.dates[-1]) for prices in in_sample_series)
    cutoffs, ancestors_tested_until = merge_lineage(
        TrainingCutoffs(last_training_date, last_validation_date), parent_metadata
    )
    holdout_end_dates = (
        instruments[prices.code].last_date
        for prices, split in zip(price_series, splits, strict=True)
        if split.held_out
    )
    fingerprints = {
        prices.code: prices.compute_fingerprint(
            instruments[prices.code].first_date, cutoffs.selected_until
        )
        for prices in in_sample_series
    }
    metadata = ModelMetadata(
        parse_values(export_values(settings)),
        training_data.spaces,
        feature_pipeline.scaler,
        instruments,
        cutoffs,
        parent.name if parent else None,
        ancestors_tested_until,
        max(holdout_end_dates, default=None),
        fingerprints=fingerprints,
        custom_features=feature_pipeline.custom_scalers,
        funding_scaler=feature_pipeline.funding_scaler,
        base_cash=parent_metadata.base_cash if parent_metadata else None,
    )
    spec = TrainingSpec(
        training_data,
        metadata,
        lambda *_: None,
        last_date=last_training_date,
        selected_features=selected_features,
        objective=objective,
    )

    validation_ranges = [
        shift_range(split.validation, offset) for offset, split in offset_splits if split.validation
    ]
    if not validation_ranges:
        training_dates = np.concatenate(
            [
                prices.dates[split.training.start : split.training.stop]
                for prices, split in in_sample
            ]
        )
        return replace(
            spec, new_bar_fraction=compute_new_bar_fraction(training_dates, parent_metadata)
        )
    validator = BacktestValidator(
        training_data, validation_ranges, is_premium_code, settings.account
    )

    def score_agents(agents: Sequence[Agent], is_windowed: bool) -> Score:
        features = replace(market_features, is_windowed=is_windowed)
        policies = [agent.build_policy(features, validator.rows) for agent in agents]
        return validator(combine_policies(policies), is_windowed)

    build_refit_spec = None
    if not settings.source.holdout:
        refit_splits = [split.merge_validation() for split in splits]
        build_refit_spec = partial(build_single_spec, price_series, refit_splits, settings)
    return replace(
        spec,
        compute_score=score_agents,
        baseline_score=validator.baseline_score,
        margin=validator.margin,
        build_refit_spec=build_refit_spec,
    )


def merge_lineage(
    cutoffs: TrainingCutoffs, parent_metadata: ModelMetadata | None
) -> tuple[TrainingCutoffs, tuple[str, ...]]:
    """Return the later of `cutoffs` and the parent's, and each ancestor's last test date."""
    if not parent_metadata or not parent_metadata.cutoffs:
        return cutoffs, ()
    merged_cutoffs = TrainingCutoffs(
        *map(max, astuple(cutoffs), astuple(parent_metadata.cutoffs), strict=True)
    )
    test_end_dates = parent_metadata.ancestors_tested_until
    if parent_metadata.tested_until:
        test_end_dates = (*test_end_dates, parent_metadata.tested_until)
    return merged_cutoffs, test_end_dates


def build_training_features(
    price_series: Sequence[Prices],
    splits: Sequence[DataSplit],
    settings: Settings,
    parent_metadata: ModelMetadata | None,
) -> tuple[FeaturePipeline, list[MarketFeatures]]:
    """Return the feature pipeline and the features of each of `price_series`.

    With `parent_metadata`, reuse its scaler, volatilities and bar interval.
    """
    training_ranges = [split.training for split in splits]
    for prices, rows in zip(price_series, training_ranges, strict=True):
        validate_no_lookahead(prices, settings.inputs, range(rows.start, prices.rows.stop))
    if parent_metadata:
        pipeline = parent_metadata.feature_pipeline
        feature_arrays = [pipeline.transform(prices, settings.inputs) for prices in price_series]
        bar_seconds = parent_metadata.primary_instrument.bar_seconds
    else:
        pipeline, feature_arrays = FeaturePipeline.fit(
            price_series, training_ranges, settings.inputs
        )
        bar_seconds = infer_bar_interval(
            price_series[0].dates[: training_ranges[0].stop]
        ).total_seconds()
    base_cash = parent_metadata.base_cash if parent_metadata else None
    features_by_code = []
    for prices, rows, features in zip(price_series, training_ranges, feature_arrays, strict=True):
        market_data = build_market_data(prices, settings.account, prices.rows.stop, base_cash)
        market_data.validate_initial_cash(
            float(np.median(market_data.open[rows.start : rows.stop]))
        )
        instrument = parent_metadata and parent_metadata.instruments.get(prices.code)
        volatility = (
            instrument.volatility if instrument else estimate_fill_volatility(market_data, rows)
        )
        features_by_code.append(
            MarketFeatures(
                market_data,
                features,
                np.array([volatility]),
                bar_seconds,
                execution=settings.execution,
                has_funding=bool(pipeline.funding_scaler),
            )
        )
    return pipeline, features_by_code


def build_task_spec(settings: Settings, parent: Model | None = None) -> TrainingSpec:
    """Build the spec for the Gymnasium task that --env names."""
    from a3c_trader.tasks.episodes import VALIDATION_SEED, evaluate_agent
    from a3c_trader.tasks.task import GymTask

    if (model_type := settings.run.model) not in RECURRENT_MODELS:
        raise UserError(f"{model_type} only trades. For --env, use --model DVRL or GRU.")
    if parent:
        task = GymTask(settings, parent.metadata.spaces, parent.metadata.scaler)
    else:
        task = GymTask.from_random_rollouts(settings)
    metadata = ModelMetadata(
        parse_values(export_values(settings)),
        task.spaces,
        task.scaler,
        parent=parent.name if parent else None,
    )

    def score_agents(agents: Sequence[Agent], _is_windowed: bool) -> Score:
        return Score(float(evaluate_agent(agents[0], task, VALIDATION_SEED)[0].mean()))

    return TrainingSpec(task, metadata, score_agents)
