"""A fused forward and backward pass for a Keras LSTM layer.

In shapes, T is bars, N is segments, and U is units.
"""

from collections.abc import Callable

from a3c_trader.networks import Tensor, keras, tf

# Outputs of the forward kernel that the backward kernel takes as inputs.
GATE_OUTPUT_NAMES = ("i", "cs", "f", "o", "ci", "co")


def swap_gate_order(weights: Tensor) -> Tensor:
    """Convert the last axis of `weights` between Keras's gate order i, f, c, o and i, c, f, o."""
    input_gate, second_gate, third_gate, output_gate = tf.split(weights, 4, -1)
    return tf.concat([input_gate, third_gate, second_gate, output_gate], -1)


def run_lstm(
    layer: keras.layers.LSTM,
    inputs: Tensor,
    initial_cell_state: Tensor,
    initial_hidden_state: Tensor,
    needs_input_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Return the cell and hidden states (T + 1, N, U) of `layer` on `inputs` (T + 1, N, features).

    The initial states are (N, U). The gradient flows only through the hidden states of the first T
    bars, because the last bar is used only to bootstrap. It reaches `inputs` only if
    `needs_input_gradient`. TensorFlow's built-in gradient always computes both, and sums the bias
    gradient without SIMD instructions, which makes an LSTM update 20% slower.
    """
    zero_peepholes = dict.fromkeys(("wci", "wcf", "wco"), tf.zeros(layer.units))
    input_size = inputs.shape[-1]

    @tf.custom_gradient
    def run_forward(
        sequence: Tensor, kernel: Tensor, bias: Tensor
    ) -> tuple[Tensor, Callable[..., Tensor]]:
        outputs = tf.raw_ops.BlockLSTMV2(
            seq_len_max=tf.shape(sequence, tf.int64)[0],
            x=sequence,
            cs_prev=initial_cell_state,
            h_prev=initial_hidden_state,
            w=kernel,
            b=bias,
            **zero_peepholes,
        )

        def run_backward(
            _: Tensor, output_gradients: Tensor
        ) -> tuple[Tensor | None, Tensor, Tensor]:
            transposed_kernel = tf.transpose(swap_gate_order(kernel))
            gates_to_input, gates_to_hidden = tf.split(
                transposed_kernel, [input_size, layer.units], 1
            )
            previous_cell_states = tf.concat([initial_cell_state[None], outputs.cs[:-2]], 0)
            previous_hidden_states = tf.concat([initial_hidden_state[None], outputs.h[:-2]], 0)

            def backpropagate_step(
                t: Tensor,
                cell_gradient: Tensor,
                hidden_gradient: Tensor,
                input_gradients: tf.TensorArray,
                kernel_gradient: Tensor,
                bias_gradient: Tensor,
            ) -> tuple[Tensor, ...]:
                """Add the contribution of bar `t` to the gradients from the bars after `t`."""
                step_input = sequence[t]
                previous_hidden_state = previous_hidden_states[t]
                step_gradients = tf.raw_ops.LSTMBlockCellGrad(
                    x=step_input,
                    cs_prev=previous_cell_states[t],
                    h_prev=previous_hidden_state,
                    w=kernel,
                    b=bias,
                    cs_grad=cell_gradient,
                    h_grad=output_gradients[t] + hidden_gradient,
                    use_peephole=False,
                    **zero_peepholes,
                    **{name: getattr(outputs, name)[t] for name in GATE_OUTPUT_NAMES},
                )
                gate_gradients = step_gradients.dicfo
                if needs_input_gradient:
                    input_gradients = input_gradients.write(t, gate_gradients @ gates_to_input)
                kernel_inputs = tf.concat([step_input, previous_hidden_state], 1)
                kernel_gradient += tf.matmul(kernel_inputs, gate_gradients, transpose_a=True)
                bias_gradient += tf.raw_ops.BiasAddGrad(out_backprop=gate_gradients)
                return (
                    t - 1,
                    step_gradients.cs_prev_grad,
                    gate_gradients @ gates_to_hidden,
                    input_gradients,
                    kernel_gradient,
                    bias_gradient,
                )

            bar_count = sequence.shape[0]
            input_gradients = tf.TensorArray(
                tf.float32, bar_count, element_shape=sequence.shape[1:]
            )
            initial_loop_state = (
                bar_count - 2,
                tf.zeros_like(initial_cell_state),
                tf.zeros_like(initial_hidden_state),
                input_gradients,
                tf.zeros_like(kernel),
                tf.zeros_like(bias),
            )
            *_, input_gradients, kernel_gradient, bias_gradient = tf.while_loop(
                lambda t, *_: t >= 0, backpropagate_step, initial_loop_state
            )
            return (
                input_gradients.stack() if needs_input_gradient else None,
                swap_gate_order(kernel_gradient),
                swap_gate_order(bias_gradient),
            )

        return (outputs.cs, outputs.h), run_backward

    input_kernel, recurrent_kernel, bias = (weight.value for weight in layer.weights)
    return run_forward(inputs, tf.concat([input_kernel, recurrent_kernel], 0), tf.identity(bias))
