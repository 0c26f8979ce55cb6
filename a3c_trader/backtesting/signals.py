"""A portfolio model's scores and action values, for each constituent on each date."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import bottleneck
import numpy as np

from a3c_trader.agents.panel import COST_LEVELS, Panel, QuantizedInputs
from a3c_trader.agents.segments import SEQUENCE_BARS, SequenceBatches
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.console import open_delayed_progress_bar
from a3c_trader.evaluation.feature_importance import FeatureImportance, rank_features
from a3c_trader.evaluation.metrics import divide_or_zero
from a3c_trader.preprocessing import list_portfolio_feature_names
from a3c_trader.settings import Settings
from a3c_trader.shared_arrays import SharedArray
from a3c_trader.training.extended_features import list_extended_feature_names
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.model import Model
from a3c_trader.training.model_process import call_with_model
from a3c_trader.training.panel_dataset import PanelDataset

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent
    from a3c_trader.agents.portfolio import PortfolioActorCritic

MAX_ABLATION_SAMPLE_COUNT = 600


class Signals(NamedTuple):
    """Arrays with shape (dates, codes, ...), with NaN where a code is not a constituent."""

    scores: np.ndarray
    action_values: np.ndarray  # see `allocation.build_actor_strategy` for the layout


def predict_ensemble_outputs(
    agents: Sequence[Agent],
    dataset: PanelDataset,
    features: Panel | QuantizedInputs,
    samples: np.ndarray,
    metadata: ModelMetadata,
) -> np.ndarray:
    """Return the mean over `agents` of the score and action values of each of `samples`."""
    ensemble = cast(Sequence["PortfolioActorCritic"], agents)
    batches = dataset.build_sequence_batches(
        samples, ensemble[0].warm_up_bars, metadata.primary_instrument.bar_seconds
    )
    return np.mean([agent.predict_signals(features, batches) for agent in ensemble], 0)


def predict_model_outputs(
    settings: Settings, dataset: PanelDataset, features: Panel, samples: np.ndarray, model: Model
) -> np.ndarray:
    with model.load_agents(settings) as agents:
        return predict_ensemble_outputs(agents, dataset, features, samples, model.metadata)


def trace_inference_graphs(settings: Settings, model: Model) -> None:
    """Load the agents of `model`, and run each on one sample, so that later calls are fast."""
    sample = np.zeros((1, *model.metadata.spaces.observation_shape), np.int8)
    inputs = QuantizedInputs(SharedArray.from_array(sample))
    indices = np.zeros(1, int)
    with model.load_agents(settings) as agents:
        for agent in cast(Sequence["PortfolioActorCritic"], agents):
            agent.predict_signals(inputs, SequenceBatches(indices[None], indices, indices))


def build_signals(
    panel: MarketPanel,
    rows: range,
    dataset: PanelDataset,
    predictions: np.ndarray,
    metadata: ModelMetadata,
) -> Signals:
    """Return the signals on `rows` of the universe, from the `predictions` of their samples.

    The action values are converted to returns, and divided by `metadata.cost_multiplier`.
    """
    samples = dataset.select_samples(rows)
    outputs = np.full((len(rows), len(panel.columns), predictions.shape[1]), np.nan, np.float32)
    date_indices = dataset.date_indices[samples] + dataset.first_row - rows.start
    code_indices = panel.columns.searchsorted(dataset.code_indices[samples])
    outputs[date_indices, code_indices] = predictions
    action_values = outputs[..., 1:].reshape(*outputs.shape[:2], -1, len(COST_LEVELS))
    if metadata.common_weight != 1:
        action_values -= (1 - metadata.common_weight) * bottleneck.nanmean(action_values, 1)[
            :, None
        ]
    costs = np.broadcast_to(metadata.round_trip_cost * COST_LEVELS, action_values[:, :, :1].shape)
    action_values = np.concatenate([costs, action_values], 2, dtype=np.float32)
    if panel.universe.is_derivative:
        action_values *= panel.volatility[rows.start - panel.rows.start :][
            : len(rows), :, None, None
        ]
    return_scale = 1 if panel.universe.is_derivative else metadata.primary_instrument.volatility
    action_values *= return_scale / metadata.cost_multiplier
    return Signals(outputs[..., 0].copy(), action_values)


def build_baseline_signals(panel: MarketPanel, rows: range, action_count: int) -> Signals:
    """Return signals on `rows` that rank no constituent above another, and open no derivative."""
    is_eligible = panel.get_tradable_constituents(
        slice(rows.start - panel.rows.start, rows.stop - panel.rows.start)
    )
    action_values = np.full((len(panel.columns), action_count, len(COST_LEVELS)), -1, np.float32)
    action_values[:, 0] = COST_LEVELS
    if not panel.universe.is_derivative:
        action_values[:, 1] = 0
    scores = np.where(is_eligible, np.float32(0), np.float32(np.nan))
    return Signals(scores, scores[..., None, None] + action_values)


def compute_model_signals(
    model: Model,
    panel: MarketPanel,
    rows: range,
    settings: Settings,
    measures_importance: bool = False,
) -> tuple[Signals, FeatureImportance]:
    """Return the signals of `model` on `rows` of the universe, and its feature importance.

    The importance is empty unless `measures_importance` is set.
    """
    metadata = model.metadata
    importance = FeatureImportance({}, is_negligible=True)
    if model.uses_fallback(settings):
        return build_baseline_signals(panel, rows, metadata.spaces.action_count), importance
    with open_delayed_progress_bar("computing features") as show_progress:
        dataset = PanelDataset.from_universe(
            panel.universe,
            rows,
            settings,
            metadata.custom_features,
            show_progress,
            has_extended_features=metadata.has_extended_features,
        )
    features = dataset.build_panel(metadata.scaler, metadata.feature_indices)
    samples = dataset.select_samples(rows)
    if measures_importance:
        names = list_portfolio_feature_names()
        if metadata.has_extended_features:
            names += list_extended_feature_names(panel.universe.is_derivative)
        names += settings.inputs.features
        with model.load_agents(settings) as agents:
            sensitivities = compute_score_sensitivities(
                agents, dataset, features, samples, metadata
            )
        importance = rank_features(names, sensitivities)
    predictions = call_with_model(
        model, partial(predict_model_outputs, settings, dataset, features, samples)
    )
    return build_signals(panel, rows, dataset, predictions, metadata), importance


def compute_score_sensitivities(
    agents: Sequence[Agent],
    dataset: PanelDataset,
    features: Panel,
    samples: np.ndarray,
    metadata: ModelMetadata,
) -> np.ndarray:
    """Return each feature's effect on the scores of `samples`, followed by the sum of the effects.

    An effect is std(change in scores) / std(scores), with that feature replaced by its mean.
    """
    # Whole sequences are sampled, because the LSTM computes one at about the cost of one sample.
    sequence_indices = np.arange(len(samples)) // SEQUENCE_BARS
    stride = len(samples) // MAX_ABLATION_SAMPLE_COUNT + 1
    subset = samples[sequence_indices % stride == 0]
    scores, *ablated_scores = (
        predict_ensemble_outputs(
            agents, dataset, replace(features, ablated_feature=feature_index), subset, metadata
        )[:, 0]
        for feature_index in (None, *range(len(features.scaler.mean)))
    )
    sensitivities = divide_or_zero(np.std(np.array(ablated_scores) - scores, 1), scores.std())
    return np.append(sensitivities, sensitivities.sum())
