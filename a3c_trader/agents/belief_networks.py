"""The Keras networks of DVRL and of the GRU baseline.

Saved .keras files contain the registered class names, the config keys, and weight paths that Keras
derives from the names and the order of the layer attributes. Changing any of them breaks loading.
In shapes, N is episodes and K is particles.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from a3c_trader.agents.losses import compute_gaussian_log_density
from a3c_trader.agents.particles import Belief, Gaussian, update_particles
from a3c_trader.networks import Tensor, keras, tf

CONVOLUTIONS = ((8, 4), (4, 2), (3, 1))  # (kernel size, stride)
MIN_LATENT_STD = 0.01
# Without this bound, one predictable value, such as a constant reward, would dominate the weights.
MIN_OBSERVATION_STD = 0.1
REWARD_ENCODING_SIZE = 16
Dense = keras.layers.Dense


class NetworkConfig(TypedDict):
    """The architecture of a belief network, as saved under the config key "plan"."""

    observation: Sequence[int]  # the observation shape
    actions: int  # the count of discrete actions, or of continuous action dimensions
    continuous: bool
    h_dim: int  # the size of the hidden state
    z_dim: int  # the size of the latent variable
    action_encoding: int  # the size of the encoded action
    cnn_channels: Sequence[int]
    observe_reward: bool


class StepInput(NamedTuple):
    """The network's input at one step."""

    observation: Tensor  # (N, ...)
    reward: Tensor  # (N,)
    previous_action: Tensor  # (N, actions)


def apply_per_particle(layer: keras.Layer, *inputs: Tensor) -> Tensor:
    """Concatenate `inputs` (N, K, ...) on the last axis, and apply `layer` to the N * K rows."""
    concatenated = tf.concat(inputs, -1)
    outputs = layer(tf.reshape(concatenated, (-1, concatenated.shape[-1])))
    return tf.reshape(outputs, (-1, concatenated.shape[1], *outputs.shape[1:]))


def build_mlp(hidden_size: int, output_size: int, output_std: float = 0.05) -> keras.Sequential:
    """Build two dense layers. The output kernel is initialized from N(0, `output_std`^2)."""
    initializer = keras.initializers.RandomNormal(stddev=output_std)
    return keras.Sequential(
        [Dense(hidden_size, "relu"), Dense(output_size, kernel_initializer=initializer)]
    )


def build_image_encoder(channel_counts: Sequence[int], output_size: int) -> keras.Sequential:
    """Build one convolution for each of `channel_counts`, and a dense layer of `output_size`."""
    convolutions = [
        keras.layers.Conv2D(channel_count, kernel_size, stride, "same", activation="relu")
        for channel_count, (kernel_size, stride) in zip(channel_counts, CONVOLUTIONS, strict=True)
    ]
    return keras.Sequential([*convolutions, keras.layers.Flatten(), Dense(output_size, "relu")])


def build_image_decoder(
    channel_counts: Sequence[int], image_shape: Sequence[int]
) -> keras.Sequential:
    """Build the transpose of the image encoder, with one logit per element of `image_shape`."""
    height, width, color_count = image_shape
    total_stride = math.prod(stride for _, stride in CONVOLUTIONS)
    map_height = math.ceil(height / total_stride)
    map_width = math.ceil(width / total_stride)
    map_shape = (map_height, map_width, channel_counts[-1])
    layers = [Dense(math.prod(map_shape), "relu"), keras.layers.Reshape(map_shape)]
    for index, (kernel_size, stride) in reversed(list(enumerate(CONVOLUTIONS))):
        is_output_layer = index == 0
        filter_count = color_count if is_output_layer else channel_counts[index - 1]
        activation = None if is_output_layer else "relu"
        layers.append(
            keras.layers.Conv2DTranspose(
                filter_count, kernel_size, stride, "same", activation=activation
            )
        )
    cropping = ((0, map_height * total_stride - height), (0, map_width * total_stride - width))
    return keras.Sequential([*layers, keras.layers.Cropping2D(cropping), keras.layers.Flatten()])


@keras.saving.register_keras_serializable("a3c_trader")
class GruNetwork(keras.Model):
    """An actor and a critic on a belief that is a single GRU state."""

    def __init__(self, plan: NetworkConfig, **keras_options: Any) -> None:
        """Build the architecture `plan`. Keras passes it by that keyword when it loads a file."""
        super().__init__(**keras_options)
        self.plan = plan
        hidden_size = plan["h_dim"]
        self.has_image_input = len(plan["observation"]) == 3
        self.encoder = (
            build_image_encoder(plan["cnn_channels"], hidden_size)
            if self.has_image_input
            else keras.Sequential([Dense(hidden_size, "relu")])
        )
        self.reward_encoder = (
            Dense(REWARD_ENCODING_SIZE, "relu") if plan["observe_reward"] else None
        )
        self.action_encoder = Dense(plan["action_encoding"], "relu")
        self.cell = keras.layers.GRUCell(hidden_size)
        self.reader = Dense(hidden_size, "relu")
        self.actor = build_mlp(hidden_size, plan["actions"], 0.01)
        self.critic = build_mlp(hidden_size, 1)
        if plan["continuous"]:
            initializer = keras.initializers.Constant(-0.5)
            self.log_deviation = self.add_weight(
                (plan["actions"],), initializer, name="log_deviation"
            )
        self.add_generative_model()
        self.build_weights()

    def add_generative_model(self) -> None:
        """Add the layers that model the environment. The GRU baseline has none."""

    def build_weights(self) -> None:
        """Create every layer's weights by running one step on zeros."""
        step_input = StepInput(
            tf.zeros((1, *self.plan["observation"])),
            tf.zeros(1),
            tf.zeros((1, self.plan["actions"])),
        )
        noise = tf.zeros((1, 1, self.plan["z_dim"])), tf.zeros((1, 1))
        belief, _ = self.update_belief(self.create_initial_belief(1, 1), step_input, *noise)
        belief_summary = self.summarize_belief(belief)
        self.critic(belief_summary)
        self.actor(belief_summary)
        self.built = True

    def get_config(self) -> dict[str, NetworkConfig]:
        return {"plan": self.plan}

    def create_initial_belief(self, episode_count: int, particle_count: int) -> Belief:
        """Return `particle_count` zero states with equal weights, for `episode_count` episodes."""
        log_weights = tf.fill((episode_count, particle_count), -math.log(particle_count))
        return Belief(tf.zeros((episode_count, particle_count, self.plan["h_dim"])), log_weights)

    def encode_input(self, step_input: StepInput, particle_count: int) -> tuple[Tensor, Tensor]:
        """Return the observation and action encodings of `step_input`, as (N, K, size) each.

        K is `particle_count`. The observation encoding includes the reward if it is observed.
        """
        encodings = [self.encoder(step_input.observation)]
        if self.reward_encoder:
            encodings.append(self.reward_encoder(step_input.reward[:, None]))
        encoded_observation = tf.concat(encodings, -1)
        encoded_action = self.action_encoder(step_input.previous_action)
        return (
            tf.tile(encoded_observation[:, None], (1, particle_count, 1)),
            tf.tile(encoded_action[:, None], (1, particle_count, 1)),
        )

    def apply_gru(self, hidden_state: Tensor, *inputs: Tensor) -> Tensor:
        """Return the next `hidden_state` (N, K, h_dim), given the concatenated `inputs`."""
        concatenated = tf.concat(inputs, -1)
        flat_inputs = tf.reshape(concatenated, (-1, concatenated.shape[-1]))
        flat_state = tf.reshape(hidden_state, (-1, hidden_state.shape[-1]))
        next_state = self.cell(flat_inputs, [flat_state])[0]
        return tf.reshape(next_state, (-1, *hidden_state.shape[1:]))

    def update_belief(
        self, belief: Belief, step_input: StepInput, normal_noise: Tensor, uniform_noise: Tensor
    ) -> tuple[Belief, Tensor]:
        """Return `belief` after `step_input`, and the step's ELBO (N,), which is 0 for a GRU."""
        hidden_state = self.apply_gru(belief.hidden_state, *self.encode_input(step_input, 1))
        return Belief(hidden_state, belief.log_weights), tf.zeros_like(step_input.reward)

    def summarize_belief(self, belief: Belief) -> Tensor:
        """Return the weighted mean of a dense projection of the `belief` particles, (N, h_dim)."""
        weights = tf.exp(belief.log_weights)[..., None]
        return tf.reduce_sum(weights * apply_per_particle(self.reader, belief.hidden_state), 1)


@keras.saving.register_keras_serializable("a3c_trader")
class DvrlNetwork(GruNetwork):
    """A `GruNetwork` with a learned generative model, and a particle filter for its belief."""

    def add_generative_model(self) -> None:
        config = self.plan
        hidden_size = config["h_dim"]
        self.prior = build_mlp(hidden_size, 2 * config["z_dim"])
        self.proposal = build_mlp(hidden_size, 2 * config["z_dim"])
        self.decoder_trunk = Dense(hidden_size, "relu")
        self.reward_decoder = Dense(2) if config["observe_reward"] else None
        if self.has_image_input:
            self.decoder = build_image_decoder(config["cnn_channels"], config["observation"])
        else:
            self.decoder = Dense(2 * config["observation"][0])

    def update_belief(
        self, belief: Belief, step_input: StepInput, normal_noise: Tensor, uniform_noise: Tensor
    ) -> tuple[Belief, Tensor]:
        model = DvrlStateModel(self, step_input, belief.hidden_state.shape[1])
        return update_particles(model, belief, normal_noise, uniform_noise)

    def predict_observation(self, belief: Belief, step_input: StepInput) -> Tensor:
        """Return each `belief` particle's mean observation after the action in `step_input`.

        The shape is (N, K, flattened observation size).
        """
        hidden_state = belief.hidden_state
        model = DvrlStateModel(self, step_input, hidden_state.shape[1])
        trunk_output = model.apply_decoder_trunk(
            hidden_state, model.compute_prior(hidden_state).mean
        )
        decoded = apply_per_particle(self.decoder, trunk_output)
        return tf.sigmoid(decoded) if self.has_image_input else build_gaussian(decoded).mean


def build_gaussian(parameters: Tensor, min_std: float = MIN_LATENT_STD) -> Gaussian:
    """Split `parameters` (..., 2 * D) into mean and scale; std = softplus(scale) + `min_std`."""
    mean, raw_scale = tf.split(parameters, 2, -1)
    return Gaussian(mean, tf.nn.softplus(raw_scale) + min_std)


class DvrlStateModel:
    """The `StateModel` of a `DvrlNetwork` for one step's input."""

    def __init__(self, network: DvrlNetwork, step_input: StepInput, particle_count: int) -> None:
        self.network = network
        self.step_input = step_input
        self.encoded_observation, self.encoded_action = network.encode_input(
            step_input, particle_count
        )

    def compute_prior(self, hidden_state: Tensor) -> Gaussian:
        parameters = apply_per_particle(self.network.prior, hidden_state, self.encoded_action)
        return build_gaussian(parameters)

    def compute_proposal(self, hidden_state: Tensor, prior: Gaussian) -> Gaussian:
        parameters = apply_per_particle(
            self.network.proposal, hidden_state, self.encoded_observation, self.encoded_action
        )
        # The mean is a residual on the prior's, so the initial particle weights are nearly equal.
        residual = build_gaussian(parameters)
        return Gaussian(prior.mean + residual.mean, residual.std)

    def apply_decoder_trunk(self, hidden_state: Tensor, latent: Tensor) -> Tensor:
        return apply_per_particle(
            self.network.decoder_trunk, hidden_state, latent, self.encoded_action
        )

    def compute_log_likelihood(self, hidden_state: Tensor, latent: Tensor) -> Tensor:
        network = self.network
        trunk_output = self.apply_decoder_trunk(hidden_state, latent)
        decoded = apply_per_particle(network.decoder, trunk_output)
        observation_size = math.prod(network.plan["observation"])
        observation = tf.reshape(self.step_input.observation, (-1, 1, observation_size))
        if network.has_image_input:  # Bernoulli pixels, with `decoded` as their logits
            log_likelihood = tf.reduce_sum(observation * decoded - tf.nn.softplus(decoded), -1)
        else:
            distribution = build_gaussian(decoded, MIN_OBSERVATION_STD)
            log_likelihood = compute_gaussian_log_density(observation, *distribution)
        if network.reward_decoder:
            reward_parameters = apply_per_particle(network.reward_decoder, trunk_output)
            reward_distribution = build_gaussian(reward_parameters, MIN_OBSERVATION_STD)
            reward = self.step_input.reward[:, None, None]
            log_likelihood += compute_gaussian_log_density(reward, *reward_distribution)
        return log_likelihood

    def compute_next_state(self, hidden_state: Tensor, latent: Tensor) -> Tensor:
        return self.network.apply_gru(
            hidden_state, self.encoded_observation, latent, self.encoded_action
        )
