"""The actor's and the critic's losses for a policy that switches a position between sides.

In shapes, T is bars, N is segments, and S is sides. s is the side held, and s' the next one.
"""

from typing import NamedTuple

from a3c_trader.agents import losses
from a3c_trader.environment import HOLD
from a3c_trader.networks import Tensor, tf


class SwitchingProblem(NamedTuple):
    """The rewards and the transitions of a batch of rollouts."""

    side_returns: Tensor  # (T, N, S), each side's predicted return over one bar
    holding_penalties: Tensor  # (N, S)
    switching_costs: Tensor  # (N, S, S)
    order_probability: Tensor  # that the policy is applied on a bar; otherwise s is kept
    temperature: Tensor
    gamma: float


def compute_switching_losses(
    problem: SwitchingProblem, action_values: Tensor, state_values: Tensor, scales: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute the entropy-regularized actor and critic losses, averaged over all sides s.

        r[s, s'] = return[s'] - penalty[s'] - cost[s, s'] + p * tau * H(pi(. | s))
        A[s, s'] = Q[s, s'] - tau * log pi(s' | s)
        actor_loss = mean(((A[s, s'] - A[s, flat]) / scale)^2) / 2
        critic_loss = mean(((G[s] - G[flat] - V[s]) / scale)^2) / 2

    G and Q are the expected returns of r, tau is the temperature, and p the order probability. The
    actor loss gives the natural gradient (Kakade, 2001), which moves a softmax's logits toward the
    advantages. The vanilla policy gradient vanishes once costs make the probability of not trading
    nearly 1.

    Args:
        problem: The rewards and the transitions.
        action_values: The actor's output, (T + 1, N, S).
        state_values: The critic's output V, (T + 1, N, S).
        scales: Each segment's scale, (N, 1).

    Returns:
        The transition matrices, (T, N, S, S), and the losses and the entropy by name.
    """
    side_returns, holding_penalties, costs, order_probability, temperature, gamma = problem
    log_policy = losses.compute_switching_log_policy(
        action_values[:-1] - holding_penalties, costs, temperature
    )
    no_orders = tf.eye(costs.shape[-1])
    transitions = tf.stop_gradient(no_orders + order_probability * (tf.exp(log_policy) - no_orders))
    entropy = losses.compute_categorical_entropy(log_policy)
    rewards = (side_returns - holding_penalties)[..., None, :] - costs
    rewards += order_probability * temperature * tf.stop_gradient(entropy)[..., None]
    returns, q_values = losses.compute_expected_returns(
        transitions, rewards, gamma, tf.stop_gradient(state_values[-1])
    )
    value_errors = (returns - returns[..., HOLD, None] - state_values[:-1]) / scales
    advantages = q_values - temperature * log_policy
    advantages = (advantages - advantages[..., HOLD, None]) / scales[..., None]
    return transitions, {
        "actor_loss": 0.5 * tf.reduce_mean(tf.square(advantages)),
        "critic_loss": 0.5 * tf.reduce_mean(tf.square(value_errors)),
        "entropy": tf.reduce_mean(entropy),
    }
