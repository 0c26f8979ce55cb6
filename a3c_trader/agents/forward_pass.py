"""The actor-critics' forward pass, with TensorFlow's fused kernels and explicit dropout masks."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from a3c_trader.agents.lstm import run_lstm
from a3c_trader.networks import Tensor, keras, tf

# Adjacent bars are correlated, so a subsample estimates the batch's mean and variance well enough.
STATISTICS_STRIDE_BARS = 4

type DropoutMasks = Mapping[str, Tensor]  # by layer name


class ForwardPass:
    """One evaluation of a network's blocks, with fixed dropout masks and moving statistics.

    Keras's training mode is unsuitable. It samples new masks on each call, so the differentiated
    policy would differ from the behavior policy, and its batch statistics leak later bars into
    earlier ones.
    """

    def __init__(
        self,
        network: keras.Model,
        dropout_masks: DropoutMasks | None = None,
        initial_states: Sequence[Tensor] = (),
        folds_batch_norm: bool = False,
    ) -> None:
        """Start from `initial_states`: each LSTM's cell and hidden state, or zeros if empty.

        `folds_batch_norm` is faster, but its rounding would change a saved model's orders.
        """
        self.folds_batch_norm = folds_batch_norm
        self.network = network
        self.dropout_masks = dropout_masks or {}
        self.initial_states = list(initial_states)
        self.state_sequences: list[
            Tensor
        ] = []  # each LSTM's cell and hidden states after every bar
        self.batch_norm_inputs: dict[keras.Layer, Tensor] = {}  # from each layer's latest call

    def __call__(self, block_name: str, inputs: Tensor) -> Tensor:
        """Apply the block `block_name` to `inputs`. Sequences are (bars, segments, features)."""
        activations = inputs
        layers = self.network.get_layer(block_name).layers
        batch_norm = None  # one that the next dense layer applies
        for layer, next_layer in zip_longest(layers, layers[1:]):
            if isinstance(layer, keras.layers.Dropout):
                if self.dropout_masks:
                    activations = activations * self.dropout_masks[layer.name]
            elif isinstance(layer, keras.layers.BatchNormalization):
                self.batch_norm_inputs[layer] = activations
                if self.folds_batch_norm and isinstance(next_layer, keras.layers.Dense):
                    batch_norm = layer
                else:
                    activations = apply_batch_norm(layer, activations)
            elif isinstance(layer, keras.layers.LSTM):
                activations = self._apply_lstm(layer, activations)
            elif isinstance(layer, keras.layers.Dense):
                activations = apply_dense(layer, activations, batch_norm)
                batch_norm = None
        return activations

    def _apply_lstm(self, layer: keras.layers.LSTM, inputs: Tensor) -> Tensor:
        """Return the output of `layer` after every bar of `inputs`, and record its states."""
        zero_state = tf.zeros((tf.shape(inputs)[1], layer.units))
        layer_states = self.initial_states[len(self.state_sequences) :][:2]
        cell_state, hidden_state = layer_states or (zero_state, zero_state)
        # The first LSTM's inputs are the features, which need no gradient.
        self.state_sequences += run_lstm(
            layer, inputs, cell_state, hidden_state, needs_input_gradient=bool(self.state_sequences)
        )
        return self.state_sequences[-1]

    def compute_batch_statistics(self) -> Tensor:
        """Return the batch means and variances, in the order of the non-trainable weights.

        The entries of layers that did not run are 0.
        """
        statistics: dict[int, Tensor] = {}
        for layer, inputs in self.batch_norm_inputs.items():
            subsample = tf.gather(inputs, tf.range(0, tf.shape(inputs)[0], STATISTICS_STRIDE_BARS))
            mean, variance = tf.nn.moments(tf.reshape(subsample, (-1, inputs.shape[-1])), [0])
            statistics |= {id(layer.moving_mean): mean, id(layer.moving_variance): variance}
        weights = self.network.non_trainable_weights
        return tf.concat(
            [statistics.get(id(weight), tf.zeros(weight.shape)) for weight in weights], 0
        )


def restore_leading_axes(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Reshape `outputs` of (rows, ..., units) to `inputs.shape[:-1] + (units,)`."""
    if len(inputs.shape) == 2:
        return tf.reshape(outputs, (-1, outputs.shape[-1]))
    return tf.reshape(outputs, (inputs.shape[0] or tf.shape(inputs)[0], -1, outputs.shape[-1]))


def apply_dense(
    layer: keras.layers.Dense,
    inputs: Tensor,
    batch_norm: keras.layers.BatchNormalization | None = None,
) -> Tensor:
    """Apply `layer` to `inputs` as one matrix, so that TensorFlow fuses the bias and the ReLU.

    A preceding `batch_norm` is affine, so it is folded into the weights instead of the batch.
    """
    kernel, bias = layer.kernel.value, layer.bias.value
    if batch_norm:
        scale, offset, mean, variance = (weight.value for weight in batch_norm.weights)
        scale = scale * tf.math.rsqrt(variance + batch_norm.epsilon)
        bias = bias + tf.linalg.matvec(kernel, offset - mean * scale, transpose_a=True)
        kernel = scale[:, None] * kernel
    product = tf.matmul(tf.reshape(inputs, (-1, inputs.shape[-1])), kernel)
    return restore_leading_axes(layer.activation(tf.nn.bias_add(product, bias)), inputs)


def apply_batch_norm(layer: keras.layers.BatchNormalization, inputs: Tensor) -> Tensor:
    """Normalize `inputs` by the moving statistics of `layer`, in TensorFlow's fused kernel."""
    scale, offset, mean, variance = (weight.value for weight in layer.weights)
    outputs = tf.raw_ops.FusedBatchNormV3(
        x=tf.reshape(inputs, (-1, 1, 1, inputs.shape[-1])),
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        epsilon=layer.epsilon,
        is_training=False,
    )
    return restore_leading_axes(outputs.y, inputs)


def sample_dropout_masks(
    network: keras.Model, segment_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Sample a (`segment_count`, units) mask for each dropout layer of `network`, by layer name.

    Each mask is scaled by 1 / (1 - rate), and applies to every bar of its segment.
    """
    masks = {}
    for block in network.layers:
        for layer in getattr(block, "layers", ()):
            if isinstance(layer, keras.layers.Dropout) and layer.rate:
                mask_shape = (segment_count, layer.output.shape[-1])
                is_kept = rng.random(mask_shape, np.float32) >= layer.rate
                masks[layer.name] = is_kept * np.float32(1 / (1 - layer.rate))
    return masks
