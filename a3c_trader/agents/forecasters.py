"""The base class of the single-code and portfolio actor-critics, which have a forecast head."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from a3c_trader.agents.base import Agent
from a3c_trader.agents.panel import PortfolioTrainingData
from a3c_trader.agents.segments import SequenceBatches
from a3c_trader.agents.types import OptimizerSchedule, SingleTrainingData, Spaces, TrainingData
from a3c_trader.networks import initialize_lstm_weights, keras
from a3c_trader.settings import Settings

MAX_INFERENCE_BATCH_BARS = 4096
# Multiples of the shared layers' decay rate. With weak decay, recurrent weights develop slow modes
# that the short inference sequences cannot reproduce.
FORECAST_HEAD_DECAY_SCALE = 0.5
RECURRENT_DECAY_SCALE = 12.0
# Values of `signal_energy`. The decay rate equals `anchoring` at the reference value.
MIN_SIGNAL_ENERGY = 30.0
REFERENCE_SIGNAL_ENERGY = 200.0
HIGH_SIGNAL_ENERGY = 400.0
SHARED_LR_SCALE = 0.25  # at the full learning rate, gradient noise would dominate a weak signal
LR_HALVING_UPDATES = 80  # after which the shared layers' learning rate has halved
MIN_FORECAST_RMS = 0.01  # as a normalized return
MEAN_EPISODE_BARS = 64


class Forecaster(Agent):
    """An agent whose forecast head, actor and critic read the same shared layers."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        layers = [layer for block in self.get_shared_blocks() for layer in block.layers]
        self.lstm_layers = [layer for layer in layers if isinstance(layer, keras.layers.LSTM)]
        self.warm_up_bars = settings.network.n_steps - 1 if self.lstm_layers else 0

    @abstractmethod
    def get_shared_blocks(self) -> list[keras.Layer]:
        """Return the blocks before the forecast head. Under FORECAST, only its loss trains them."""

    def initialize_layers(self, rng: np.random.Generator) -> None:
        for index, layer in enumerate(self.lstm_layers):
            memory_bars = self.settings.network.n_steps if index == 0 else None
            initialize_lstm_weights(layer, memory_bars, rng)

    def build_optimizer_schedule(
        self, initial_weights: np.ndarray, training_data: TrainingData, settings: Settings
    ) -> OptimizerSchedule:
        """Return a schedule that regularizes the shared layers toward `initial_weights`.

        As in ridge regression, the best decay rate is inversely proportional to the signal energy
        of `training_data`. The learning rate falls with the update count. Otherwise the weights
        would drift between equivalent optima, whose average has a high loss.
        """
        assert isinstance(training_data, SingleTrainingData | PortfolioTrainingData)
        signal_energy = training_data.signal_energy
        relaxation = float(np.clip(signal_energy / HIGH_SIGNAL_ENERGY, 1, SHARED_LR_SCALE**-2))
        decay_rate = (
            settings.network.anchoring
            * REFERENCE_SIGNAL_ENERGY
            / max(signal_energy, MIN_SIGNAL_ENERGY)
            / relaxation
        )
        return self.regularize_shared_layers(
            initial_weights, training_data, settings, decay_rate, relaxation
        )

    def regularize_shared_layers(
        self,
        initial_weights: np.ndarray,
        training_data: TrainingData,
        settings: Settings,
        decay_rate: float,
        relaxation: float,
    ) -> OptimizerSchedule:
        """Return a schedule that decays the shared layers toward `initial_weights` at `decay_rate`.

        Their learning rate is scaled by `SHARED_LR_SCALE` * sqrt(`relaxation`), and has halved
        after `LR_HALVING_UPDATES` * `relaxation` updates.
        """
        base_schedule = super().build_optimizer_schedule(initial_weights, training_data, settings)
        lr_scale = np.float32(SHARED_LR_SCALE * relaxation**0.5)
        halving_updates = LR_HALVING_UPDATES * relaxation
        scales_by_id = {
            id(weight): 1.0 for block in self.get_shared_blocks() for weight in block.weights
        }
        for weight in self.network.get_layer("forecast").weights:
            scales_by_id[id(weight)] = FORECAST_HEAD_DECAY_SCALE
        for layer in self.lstm_layers:
            scales_by_id |= dict.fromkeys(map(id, layer.weights[1:]), RECURRENT_DECAY_SCALE)
        decay_scales = self.broadcast_per_variable(lambda weight: scales_by_id.get(id(weight), 0.0))
        is_shared = decay_scales > 0
        return OptimizerSchedule(
            lr_scale=np.where(is_shared, lr_scale * base_schedule.lr_scale, base_schedule.lr_scale),
            decay=np.where(is_shared, decay_scales * np.float32(decay_rate), base_schedule.decay),
            decay_target=is_shared * initial_weights[: len(decay_scales)],
            lr_decay=is_shared / np.float32(halving_updates),
        )

    def create_zero_states(self, segment_count: int) -> list[np.ndarray]:
        """Return a zero cell state and hidden state, (`segment_count`, units), for each LSTM."""
        return [
            np.zeros((segment_count, layer.units), np.float32)
            for layer in self.lstm_layers
            for _ in range(2)
        ]

    def sample_truncations(self, segment_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a random (`segment_count`,) mask of the episodes that end before this rollout."""
        mean_episode_bars = max(MEAN_EPISODE_BARS, 4 * self.warm_up_bars)
        return rng.random(segment_count) < self.settings.learner.t_max / mean_episode_bars


def encode_sequences(
    sequences: SequenceBatches, encode_rows: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Run `encode_rows` on `sequences` in batches, and return its output at each requested row.

    `encode_rows` maps row indices of (bars, sequences) to outputs of (bars, sequences, ...).
    """
    sequence_rows, time_indices, sequence_indices = sequences
    batch_size = max(MAX_INFERENCE_BATCH_BARS // len(sequence_rows), 1)
    outputs = []
    for start in range(0, sequence_rows.shape[1], batch_size):
        stop = start + batch_size
        batch_slice = slice(*np.searchsorted(sequence_indices, [start, stop]))
        encoded = encode_rows(sequence_rows[:, start:stop])
        outputs.append(encoded[time_indices[batch_slice], sequence_indices[batch_slice] - start])
    return np.concatenate(outputs)
