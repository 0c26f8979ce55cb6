"""The base class of all agents, and helpers for TensorFlow graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from a3c_trader.agents.types import (
    MarketFeatures,
    OptimizerSchedule,
    Policy,
    SingleTrainingData,
    Spaces,
    TrainingData,
    Update,
)
from a3c_trader.networks import Tensor, keras, seed_initializers, tf
from a3c_trader.settings import Settings


def compile_function(function: Callable[..., Tensor]) -> tf.types.experimental.PolymorphicFunction:
    """Wrap `function` so that it is traced into a graph once per input shape."""
    return tf.function(function, autograph=False)


def compile_for_shapes(
    function: Callable[..., Tensor], *shapes: tuple[int | None, ...]
) -> Callable[..., np.ndarray]:
    """Wrap `function` as one graph, traced on first use, that takes float32 arrays of `shapes`.

    The wrapper calls the concrete graph directly, because the argument matching of `tf.function`
    takes longer than running a small graph.
    """
    get_graph = cache(
        lambda: compile_function(lambda *inputs: function(*inputs)).get_concrete_function(
            *map(tf.TensorSpec, shapes)
        )
    )

    def run_graph(*arrays: np.ndarray) -> np.ndarray:
        graph = get_graph()
        (result,) = graph.inference_fn.call_flat(*map(tf.constant, arrays), *graph.captured_inputs)
        return result.numpy()

    return run_graph


def compile_for_arrays(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Like `compile_function`, for nested arrays or None, but call each graph directly."""
    traced_function = compile_function(function)
    graphs = {}

    def run_graph(*arguments: Any) -> Tensor:
        arrays = [array for array in tf.nest.flatten(arguments) if array is not None]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in graphs:
            graphs[shapes] = traced_function.get_concrete_function(*arguments)
        graph = graphs[shapes]
        outputs = graph.inference_fn.call_flat(*map(tf.constant, arrays), *graph.captured_inputs)
        return tf.nest.pack_sequence_as(graph.structured_outputs, outputs)

    return run_graph


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the elements of `tensors` into one vector."""
    return tf.concat([tf.zeros(0), *(tf.reshape(tensor, [-1]) for tensor in tensors)], 0)


def sample_actions(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample one action index from each row of `probabilities` (N, actions)."""
    uniform_samples = rng.random((len(probabilities), 1))
    return (probabilities[:, :-1].cumsum(1) < uniform_samples).sum(1, dtype=np.int32)


def list_variables(network: keras.Model) -> list[keras.Variable]:
    """Return the variables of `network` in the order of the flat weight vector."""
    return [*network.trainable_weights, *network.non_trainable_weights]


class Agent(ABC):
    """A network with its training algorithm and its trading policy.

    Weights are exchanged as one float32 vector: the trainable weights, then the moving statistics.
    """

    # Settings that are not constants in the graphs. Runs that differ only in these share an agent.
    untraced_settings: tuple[str, ...] = (
        "lr",
        "weight_decay",
        "averaging",
        "anchoring",
        "objective",
        "risk_aversion",
    )

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        self.settings = settings
        self.spaces = spaces
        with seed_initializers(0):
            self.network = self.build_network()
        self._variables = list_variables(self.network)
        self._run_assignment = compile_for_shapes(self._assign_weights, (None,))

    @abstractmethod
    def build_network(self) -> keras.Model:
        """Return a new network with random weights."""

    @abstractmethod
    def start_run(self, training_data: Any, settings: Settings, rng: np.random.Generator) -> None:
        """Initialize this worker's episodes on `training_data` for a new run."""

    @abstractmethod
    def compute_update(self) -> Update:
        """Collect a rollout of `t_max` steps with the current weights, and return its gradient."""

    def build_policy(self, market_features: MarketFeatures, rows: np.ndarray) -> Policy:
        """Return the policy of the current weights on the sorted `rows` of one code."""
        raise NotImplementedError(f"{type(self).__name__} does not trade single codes.")

    def get_input_kernel(self) -> keras.Variable | None:
        """Return the first layer's kernel if its leading rows match the features, else None."""
        return None

    def get_summary_fields(self) -> dict[str, dict[str, float]]:
        """Return agent-specific entries for the run's summary."""
        return {}

    def initialize_weights(self, seed: int, training_data: TrainingData) -> np.ndarray:
        """Reinitialize the network from `seed`, and return its weight vector.

        Input weights of the features that `training_data` does not select are zeroed. The rest are
        scaled up to preserve the variance of the first layer's output.
        """
        with seed_initializers(seed):
            self.set_weights(flatten_tensors(list_variables(self.build_network())).numpy())
        self.initialize_layers(np.random.default_rng(seed))
        kernel = self.get_input_kernel()
        if isinstance(training_data, SingleTrainingData) and kernel is not None:
            feature_mask = training_data.feature_selection.feature_mask
            kernel_values = kernel.numpy()
            kernel_values[: len(feature_mask)] *= feature_mask[:, None] / feature_mask.mean() ** 0.5
            kernel.assign(kernel_values)
        return self.get_weights()

    def initialize_layers(self, rng: np.random.Generator) -> None:  # noqa: B027
        """Override Keras's default initialization of a new network. The base method is a no-op."""

    def build_optimizer_schedule(
        self, initial_weights: np.ndarray, training_data: TrainingData, settings: Settings
    ) -> OptimizerSchedule:
        """Return a schedule that decays every weight toward 0 at the rate `weight_decay`.

        It freezes the input weights of each feature that `training_data` does not select, if they
        are 0 in `initial_weights`.
        """
        lr_scale = self.broadcast_per_variable(lambda _: 1.0)
        kernel = self.get_input_kernel()
        if isinstance(training_data, SingleTrainingData) and kernel is not None:
            feature_mask = training_data.feature_selection.feature_mask
            is_input_weight = self.broadcast_per_variable(lambda weight: weight is kernel) > 0
            initial_kernel = initial_weights[: len(lr_scale)][is_input_weight]
            is_trainable_row = np.abs(initial_kernel).reshape(kernel.shape).sum(1) > 0
            is_trainable_row[: len(feature_mask)] |= feature_mask
            lr_scale[is_input_weight] = is_trainable_row.repeat(kernel.shape[1])
        return OptimizerSchedule(lr_scale, lr_scale * settings.learner.weight_decay, 0 * lr_scale)

    def broadcast_per_variable(self, get_value: Callable[[keras.Variable], float]) -> np.ndarray:
        """Return a gradient-length vector that repeats `get_value(variable)` over each variable."""
        weights = self.network.trainable_weights
        values = np.array([get_value(weight) for weight in weights], np.float32)
        return values.repeat([np.prod(weight.shape, dtype=int) for weight in weights])

    def get_weights(self) -> np.ndarray:
        return flatten_tensors(self._variables).numpy()

    def set_weights(self, weights: np.ndarray) -> None:
        self._run_assignment(weights)

    def _assign_weights(self, weights: Tensor) -> Tensor:
        sizes = [int(np.prod(variable.shape)) for variable in self._variables]
        for variable, values in zip(self._variables, tf.split(weights, sizes), strict=True):
            variable.assign(tf.reshape(values, variable.shape))
        return tf.zeros(0)

    def compute_flat_gradient(self, tape: tf.GradientTape, loss: Tensor) -> Tensor:
        """Return the gradient of `loss` with respect to all trainable weights, as one vector."""
        variables = [weight.value for weight in self.network.trainable_weights]
        return flatten_tensors(tape.gradient(loss, variables, unconnected_gradients="zero"))
