"""DVRL's particle filter (Igl et al., 2018).

In shapes, N is episodes and K is particles. In equations, h is the hidden state, z the latent
variable, x the observation, and a the previous action.
"""

import math
from typing import NamedTuple, Protocol

from a3c_trader.agents.losses import compute_gaussian_log_density
from a3c_trader.networks import Tensor, tf


class Belief(NamedTuple):
    """A weighted set of particles for each episode."""

    hidden_state: Tensor  # (N, K, h_dim), already updated with each particle's latent variable
    log_weights: Tensor  # (N, K), normalized


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor


class StateModel(Protocol):
    """A state-space model that is bound to one step's observation x and previous action a."""

    def compute_prior(self, hidden_state: Tensor, /) -> Gaussian:
        """Return the prior p(z | h, a), where h is `hidden_state`."""

    def compute_proposal(self, hidden_state: Tensor, prior: Gaussian, /) -> Gaussian:
        """Return the proposal q(z | h, x, a), given `hidden_state` h and its `prior`."""

    def compute_log_likelihood(self, hidden_state: Tensor, latent: Tensor, /) -> Tensor:
        """Return log p(x | h, z, a), (N, K), for `hidden_state` h and `latent` z."""

    def compute_next_state(self, hidden_state: Tensor, latent: Tensor, /) -> Tensor:
        """Return each particle's next hidden state, from its `hidden_state` and `latent`."""


def sample_ancestors(log_weights: Tensor, uniform_noise: Tensor) -> Tensor:
    """Select each particle's ancestor by systematic resampling.

        ancestor[k] = min {i : sum(w[:i + 1]) > (k + u) / K}

    Args:
        log_weights: Normalized log w, (N, K).
        uniform_noise: One offset u in [0, 1) per episode, (N, 1).

    Returns:
        Particle indices, (N, K).
    """
    particle_count = log_weights.shape[-1]
    quantiles = (tf.range(particle_count, dtype=tf.float32) + uniform_noise) / particle_count
    indices = tf.searchsorted(tf.cumsum(tf.exp(log_weights), -1), quantiles, side="right")
    return tf.minimum(indices, particle_count - 1)


def update_particles(
    model: StateModel, belief: Belief, normal_noise: Tensor, uniform_noise: Tensor
) -> tuple[Belief, Tensor]:
    """Resample the particles, sample z from the proposal, reweight, and update h.

        log w = log p(z | h, a) + log p(x | h, z, a) - log q(z | h, x, a)
        ELBO = log(mean_k w[k])

    Args:
        model: The state-space model at this step.
        belief: The particles after the previous step.
        normal_noise: Standard normal samples for the proposal, (N, K, z_dim).
        uniform_noise: Uniform samples for the resampling, (N, 1).

    Returns:
        The next belief, and this step's ELBO, (N,).
    """
    _, particle_count, state_size = belief.hidden_state.shape
    ancestors = sample_ancestors(tf.stop_gradient(belief.log_weights), uniform_noise)
    offsets = particle_count * tf.range(tf.shape(ancestors)[0])[:, None]
    hidden_state = tf.gather(tf.reshape(belief.hidden_state, (-1, state_size)), ancestors + offsets)
    prior = model.compute_prior(hidden_state)
    proposal = model.compute_proposal(hidden_state, prior)
    latent = proposal.mean + proposal.std * normal_noise
    log_weights = (
        compute_gaussian_log_density(latent, *prior)
        + model.compute_log_likelihood(hidden_state, latent)
        - compute_gaussian_log_density(latent, *proposal)
    )
    log_weight_sum = tf.reduce_logsumexp(log_weights, -1)
    next_belief = Belief(
        model.compute_next_state(hidden_state, latent), log_weights - log_weight_sum[:, None]
    )
    return next_belief, log_weight_sum - math.log(particle_count)
