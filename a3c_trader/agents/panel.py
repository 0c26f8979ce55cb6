"""The portfolio agent's network inputs and training data."""

from dataclasses import dataclass

import numpy as np

from a3c_trader.agents.types import Spaces
from a3c_trader.preprocessing import MAX_SCALED_VALUE, Scaler
from a3c_trader.shared_arrays import SharedArray

HORIZONS = (1, 5, 20, 60)  # in bars, from the open at which an order fills
SCORE_HORIZON_INDEX = 1  # the index of the horizon whose forecast is a code's score
# The actor has one policy for each of these multiples of the reference transaction costs.
COST_LEVELS = np.array([0, 1, 2.5, 6, 15], np.float32)
SIDES = np.array([1, 0, -1], np.float32)  # long, flat and short, by action index
INPUT_RESOLUTION = np.float32(MAX_SCALED_VALUE / np.iinfo(np.int8).max)
QUANTIZATION_CHUNK_SAMPLES = 2048  # whose temporary arrays fit in the processor's cache


@dataclass(frozen=True)
class Panel:
    """Features by sample: one code on one date. Each membership interval is contiguous."""

    features: SharedArray  # (samples, features), unscaled
    date_indices: np.ndarray  # (samples,) row indices into `means` and `stds`
    scaler: Scaler
    means: np.ndarray  # (dates, features) of the scaled features, over that date's constituents
    stds: np.ndarray  # (dates, features) standard deviations, likewise
    input_indices: tuple[int, ...] = ()  # the selected inputs; empty selects all
    ablated_feature: int | None = None  # the index of a feature to zero, to measure its importance

    def scale_features(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return the scaled features at `sample_indices`.

        A feature for which the code has too little history is imputed with 0, the mean.
        """
        values = self.scaler.transform(self.features.array.take(sample_indices, 0, mode="clip"))
        values[np.isnan(values)] = 0
        return values

    def build_inputs(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return the scaled features at `sample_indices`, then their cross-sectional z-scores."""
        features = self.scale_features(sample_indices)
        date_indices = self.date_indices.take(sample_indices, mode="clip")
        z_scores = features - self.means[date_indices]
        z_scores /= self.stds[date_indices]
        z_scores.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=z_scores)
        inputs = np.concatenate([features, z_scores], -1)
        if self.ablated_feature is not None:
            inputs[..., self.ablated_feature :: features.shape[-1]] = 0
        return inputs.take(self.input_indices, -1) if self.input_indices else inputs

    def quantize_inputs(self) -> QuantizedInputs:
        """Return the inputs of every sample, at one byte each."""
        values = SharedArray(np.int8, len(self.input_indices) or 2 * len(self.scaler.mean))
        sample_indices = np.arange(len(self.date_indices))
        for start in range(0, len(sample_indices), QUANTIZATION_CHUNK_SAMPLES):
            inputs = self.build_inputs(sample_indices[start:][:QUANTIZATION_CHUNK_SAMPLES])
            inputs /= INPUT_RESOLUTION
            values.append(np.rint(inputs, out=inputs))
        return QuantizedInputs(values)


@dataclass(frozen=True)
class QuantizedInputs:
    """The inputs of a `Panel` as multiples of `INPUT_RESOLUTION`, for training and validation."""

    values: SharedArray  # (samples, inputs) of int8

    def get_values(self, sample_indices: np.ndarray) -> np.ndarray:
        return self.values.array.take(sample_indices, 0, mode="clip")

    def build_inputs(self, sample_indices: np.ndarray) -> np.ndarray:
        return self.get_values(sample_indices) * INPUT_RESOLUTION


@dataclass(frozen=True)
class PortfolioTrainingData:
    """The training data of the portfolio agent. Costs are normalized returns."""

    inputs: QuantizedInputs
    membership_intervals: tuple[range, ...]  # the training samples, as contiguous ranges
    targets: SharedArray  # (samples, horizons), with NaN for a missing target
    signal_energy: float  # the bar count times the mean squared forecast
    costs: tuple[float, float]  # the reference costs of a buy and a sell
    # The target fraction of constituents to hold, or None if each position is independent.
    target_long_fraction: float | None
    rebalance_bars: float  # the mean number of bars between two sets of orders
    spaces: Spaces

    @property
    def bar_count(self) -> int:
        return sum(map(len, self.membership_intervals))
