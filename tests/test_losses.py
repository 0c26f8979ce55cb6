"""Loss functions, action sampling and the particle filter, against closed-form results."""

import math

import numpy as np
import pytest

from a3c_trader.agents import losses
from a3c_trader.agents.base import sample_actions
from a3c_trader.agents.particles import Belief, Gaussian, sample_ancestors, update_particles
from a3c_trader.networks import tf


def make_column(*values):
    return tf.constant(values, tf.float32)[:, None]


@pytest.mark.parametrize(
    ("trace_decay", "expected"), [(1.0, [9.5, 17]), (0.0, [11, 17]), (0.5, [10.25, 17])]
)
def test_lambda_returns_bootstrap_from_final_state(trace_decay, expected):
    returns = losses.compute_lambda_returns(
        make_column(1, 2), 0.5, make_column(10, 20, 30), trace_decay
    )
    assert returns.numpy()[:, 0].tolist() == expected


def test_termination_ends_the_return_and_truncation_bootstraps():
    rewards = make_column(1, 2)
    values = make_column(10, 20, 30)
    assert losses.compute_lambda_returns(rewards, make_column(0, 0.5), values, 1.0)[0] == 1
    assert losses.compute_lambda_returns(rewards, 0.5, values, make_column(0, 1))[0] == 11


def test_actor_critic_losses_match_manual_calculation_and_reject_broadcasting():
    loss_terms = losses.compute_actor_critic_losses(
        make_column(-1, -2), make_column(3, -1), make_column(1, 5), make_column(0, 2)
    )
    assert {name: float(value) for name, value in loss_terms.items()} == pytest.approx(
        {"actor_loss": 0.5, "critic_loss": 2.5, "explained_variance": 0.75}
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        losses.compute_actor_critic_losses(0.0, 0.0, tf.constant([1.0, 5.0]), make_column(0, 2))


def test_entropy_log_density_and_a3c_loss_match_manual_calculation():
    entropy = losses.compute_categorical_entropy(tf.math.log([0.5, 0.25, 0.25]))
    assert float(entropy) == pytest.approx(1.5 * math.log(2))
    log_density = losses.compute_gaussian_log_density(tf.constant([3.0]), 1.0, 2.0)
    assert float(log_density) == pytest.approx(-0.5 - math.log(2 * math.sqrt(2 * math.pi)))
    loss_terms = {"actor_loss": 1.0, "critic_loss": 4.0, "entropy": 2.0}
    assert losses.compute_a3c_loss(loss_terms, 0.5, 0.25) == 2.5


def test_q_learning_gradient_reaches_only_the_selected_action():
    q_values = tf.Variable([[1.0, 2, 3]])
    next_q_values = tf.Variable([[0.0, 10, 4]])
    with tf.GradientTape() as tape:
        errors = losses.compute_q_learning_errors(
            q_values, [1], tf.constant([1.0]), 0.5, next_q_values
        )
        loss = 0.5 * errors**2
    q_gradient, next_q_gradient = tape.gradient(loss, [q_values, next_q_values])
    assert (-q_gradient).numpy().tolist() == [[0, 6 - 2, 0]]
    assert next_q_gradient is None


def test_sampled_action_frequencies_match_probabilities():
    actions = sample_actions(np.tile([0.2, 0.0, 0.8], (20_000, 1)), np.random.default_rng(0))
    assert np.bincount(actions) / 20_000 == pytest.approx([0.2, 0, 0.8], abs=0.01)


def test_systematic_resampling_selects_expected_ancestors():
    log_weights = tf.math.log([[0.5, 0.0, 0.125, 0.375]])
    assert sample_ancestors(log_weights, tf.constant([[0.3]])).numpy().tolist() == [[0, 0, 2, 3]]


class LinearGaussianModel:
    """A state-space model with a deliberately suboptimal proposal distribution.

    latent = 0.9 * hidden_state + N(0, 0.5^2), and observation = latent + N(0, 0.7^2).
    """

    def __init__(self, observation):
        self.observation = observation

    def compute_prior(self, hidden_state):
        return Gaussian(0.9 * hidden_state, 0.5)

    def compute_proposal(self, hidden_state, prior):
        return Gaussian((prior.mean + self.observation) / 2, 0.8)

    def compute_log_likelihood(self, hidden_state, latent):
        return losses.compute_gaussian_log_density(self.observation, latent, 0.7)

    def compute_next_state(self, hidden_state, latent):
        return latent


def test_particle_filter_log_likelihood_converges_to_kalman_filter():
    rng = np.random.default_rng(0)
    observations = rng.normal(size=15).tolist()
    mean = 0.0
    variance = 0.0
    exact_log_likelihood = 0.0
    for observation in observations:
        mean = 0.9 * mean
        variance = 0.81 * variance + 0.25
        innovation_variance = variance + 0.49
        exact_log_likelihood -= 0.5 * (
            math.log(2 * math.pi * innovation_variance)
            + (observation - mean) ** 2 / innovation_variance
        )
        mean = mean + variance / innovation_variance * (observation - mean)
        variance = variance * 0.49 / innovation_variance
    errors = []
    for particle_count in (4, 64, 4096):
        belief = Belief(
            tf.zeros((20, particle_count, 1)),
            tf.fill((20, particle_count), -math.log(particle_count)),
        )
        estimated_log_likelihood = 0
        for observation in observations:
            noise = (
                rng.standard_normal((20, particle_count, 1), np.float32),
                rng.random((20, 1), np.float32),
            )
            belief, elbo = update_particles(LinearGaussianModel(observation), belief, *noise)
            estimated_log_likelihood += elbo.numpy()
        errors.append(np.abs(estimated_log_likelihood - exact_log_likelihood).mean())
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < 0.07
