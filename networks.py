"""The Keras models of the A3C and Q-learning agents. Only this module imports TensorFlow."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from a3c_trader.environment import ACCOUNT_FEATURE_COUNT, ACTION_COUNT
from a3c_trader.processes import override_environment
from a3c_trader.settings.agents import NetworkSettings
from a3c_trader.utils import UserError


@contextlib.contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard writes to file descriptor 2, where TensorFlow logs before it reads its log level."""
    stderr_descriptor = os.dup(2)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)


@contextlib.contextmanager
def block_imports(*module_names: str) -> Iterator[None]:
    """Make importing any of `module_names` raise ImportError, unless it is already imported."""
    blocked_names = [name for name in module_names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]


# If a host program has already imported TensorFlow, its configuration is left unchanged.
_is_first_import = "tensorflow" not in sys.modules
with (
    suppress_native_stderr(),
    override_environment(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3"),
    # Keras's optional imports for audio and image utilities take a third of its import time.
    block_imports("scipy.signal", "matplotlib", "matplotlib.pyplot"),
):
    import keras
    import tensorflow as tf

    # Worker processes provide the parallelism, and a single thread makes results bit-reproducible.
    if _is_first_import:
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.get_logger().setLevel("ERROR")
    tf.zeros(1)
if keras.backend.backend() != "tensorflow":
    raise UserError(
        f"Keras is using the {keras.backend.backend()} backend. "
        "Set KERAS_BACKEND=tensorflow and restart."
    )

Tensor = Any  # TensorFlow ships no type information
type BlockRunner = Callable[[str, Tensor], Tensor]  # applies the named block to a tensor
Q_WINDOW_BARS = 200
MEMORY_DECAY_EXPONENT = 3.0  # an input's effect on the LSTM decays by exp(-this) over one window
FIRST_LSTM_GAIN = 0.3  # keeps the first LSTM nearly linear
LATER_LSTM_GAIN = 3.0  # keeps the signal from vanishing in the later LSTMs
_seed_lock = threading.Lock()


@contextlib.contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Seed Python's global generator with `seed`, and restore its state on exit.

    Keras draws the seed of each new layer from that generator.
    """
    with _seed_lock:
        previous_state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(previous_state)


def build_dense_block(unit_count: int, dropout_rate: float) -> list[keras.Layer]:
    return [
        keras.layers.Dense(unit_count, activation="relu"),
        keras.layers.Dropout(dropout_rate),
        keras.layers.BatchNormalization(),
    ]


def build_head(output_size: int) -> list[keras.Layer]:
    # Small output weights make the initial policy nearly uniform and the initial value nearly 0.
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return [
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(output_size, kernel_initializer=initializer),
    ]


def initialize_lstm_weights(
    layer: keras.layers.LSTM, memory_bars: int | None, rng: np.random.Generator
) -> None:
    """Initialize `layer` as a decaying memory of its last `memory_bars` inputs.

    With every gate at 0.5, the cell state follows c' = (I / 2 + R / 4) c + ..., where R is the
    candidate's recurrent kernel. R is set so that this matrix is a slowly decaying rotation, which
    keeps the lags separable. Keras's default initialization mixes them, so training may never find
    a lagged signal. If `memory_bars` is None, R = 0, and the layer is a mild low-pass filter.
    """
    input_kernel, recurrent_kernel, bias = layer.get_weights()
    unit_count = layer.units
    recurrent_kernel = recurrent_kernel / 2
    candidate_kernel = np.zeros((unit_count, unit_count))
    if memory_bars:
        rotation, _ = np.linalg.qr(rng.normal(size=(unit_count, unit_count)))
        decay_per_bar = np.exp(-MEMORY_DECAY_EXPONENT / memory_bars)
        candidate_kernel = 4 * decay_per_bar * rotation - 2 * np.eye(unit_count)
    recurrent_kernel[:, 2 * unit_count : 3 * unit_count] = candidate_kernel
    gain = FIRST_LSTM_GAIN if memory_bars else LATER_LSTM_GAIN
    layer.set_weights([input_kernel * gain, recurrent_kernel, 0 * bias])


def build_lstm_block(dropout_rate: float) -> list[keras.Layer]:
    return [
        keras.layers.LSTM(128, return_sequences=True),
        keras.layers.Dropout(dropout_rate),
        keras.layers.LSTM(64, return_sequences=True),
        keras.layers.Dropout(dropout_rate),
        keras.layers.LSTM(64),
        keras.layers.Dropout(dropout_rate),
        keras.layers.BatchNormalization(),
    ]


def build_actor_critic(
    model_name: str, settings: NetworkSettings, feature_count: int
) -> keras.Model:
    """Build the single-code network for `model_name`, which is LSTMDNN or DNN.

    Its inputs are a window of (bars, `feature_count`) and the account features. Its outputs are
    the action logits, the state value and the forecast of the next return.
    """
    dropout_rate = settings.dropout
    has_lstm = model_name == "LSTMDNN"
    if has_lstm:
        block_layers = {
            "chart": build_lstm_block(dropout_rate),
            "balance": build_dense_block(128, dropout_rate) + build_dense_block(64, dropout_rate),
            "trunk": build_dense_block(64, dropout_rate),
        }
    else:
        block_layers = {
            "chart": [keras.layers.Flatten()],
            "balance": [keras.layers.Identity()],
            "trunk": build_dense_block(128, dropout_rate) + build_dense_block(64, dropout_rate),
        }
    block_layers |= {"actor": build_head(ACTION_COUNT), "critic": build_head(1)}
    block_layers["forecast"] = [keras.layers.Dense(1, kernel_initializer="zeros")]
    blocks = {name: keras.Sequential(layers, name=name) for name, layers in block_layers.items()}

    def run_block(block_name: str, inputs: Tensor) -> Tensor:
        return blocks[block_name](inputs)

    window = keras.Input((settings.n_steps if has_lstm else 1, feature_count), name="window")
    account_features = keras.Input((ACCOUNT_FEATURE_COUNT,), name="balance_state")
    encoded = run_block("chart", window)
    trunk_output = apply_trunk(run_block, encoded, account_features)
    forecast = run_block("forecast", encoded if has_lstm else trunk_output)
    outputs = [run_block("actor", trunk_output), run_block("critic", trunk_output), forecast]
    return keras.Model([window, account_features], outputs, name=model_name)


def build_portfolio_network(
    model_name: str, settings: NetworkSettings, input_count: int, head_size: int, horizon_count: int
) -> keras.Model:
    """Build the portfolio network for `model_name`, which is LSTMDNN or DNN.

    Its input is one code's window of (bars, `input_count`). Its outputs are `head_size` action
    values, `head_size` state values and `horizon_count` forecasts. LSTMDNN's dense branch reads
    the latest bar, in place of the account features of the single-code network.
    """
    dropout_rate = settings.dropout
    has_lstm = model_name == "LSTMDNN"
    block_layers = {}
    if has_lstm:
        block_layers["chart"] = build_lstm_block(dropout_rate)
        block_layers["trunk"] = build_dense_block(64, dropout_rate)
    block_layers |= {
        "latest": build_dense_block(128, dropout_rate) + build_dense_block(64, dropout_rate),
        "forecast": [keras.layers.Dense(horizon_count, kernel_initializer="zeros")],
        "actor": build_head(head_size),
        "critic": build_head(head_size),
    }
    blocks = {name: keras.Sequential(layers, name=name) for name, layers in block_layers.items()}
    window = keras.Input((settings.n_steps if has_lstm else 1, input_count), name="window")
    encoded = blocks["latest"](window[:, -1])
    if has_lstm:
        encoded = blocks["trunk"](keras.ops.concatenate([blocks["chart"](window), encoded], -1))
    forecasts = blocks["forecast"](encoded)
    head_inputs = keras.ops.concatenate([encoded, forecasts], axis=-1)
    outputs = [blocks["actor"](head_inputs), blocks["critic"](head_inputs), forecasts]
    return keras.Model(window, outputs, name=model_name)


def apply_trunk(run_block: BlockRunner, encoded: Tensor, account_features: Tensor) -> Tensor:
    """Combine `encoded` market features and `account_features` into the heads' input."""
    encoded_account = run_block("balance", account_features)
    return run_block("trunk", keras.ops.concatenate([encoded, encoded_account], axis=-1))


def build_q_network(custom_feature_count: int) -> keras.Model:
    """Build the Q-network, which outputs one value per action.

    Its inputs are `Q_WINDOW_BARS` prices, cash, position and `custom_feature_count` features.
    """
    return keras.Sequential(
        [
            keras.Input((Q_WINDOW_BARS + 2 + custom_feature_count,)),
            keras.layers.Dense(200, activation="relu"),
            keras.layers.Dense(ACTION_COUNT, kernel_initializer="zeros"),
        ],
        name="QLEARNING",
    )
