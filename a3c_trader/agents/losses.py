"""Losses and learning rules, as pure functions of tensors.

In shapes, T is time steps, N is accounts or episodes, A is actions, and S is position sides.
"""

import math

from a3c_trader.networks import Tensor, tf


def compute_lambda_returns(
    rewards: Tensor, discounts: Tensor, values: Tensor, lambda_: Tensor
) -> Tensor:
    """Compute lambda-returns: exponentially weighted averages of the n-step returns.

        G[t] = r[t] + discount[t] * ((1 - lambda[t]) * V[t+1] + lambda[t] * G[t+1]),  G[T] = V[T]

    Args:
        rewards: r, (T, N).
        discounts: (T, N) or a scalar.
        values: State values V, (T + 1, N).
        lambda_: The trace decay, (T, N) or a scalar. 1 gives the longest n-step return alone.

    Returns:
        G, (T, N).
    """
    ones = tf.ones_like(rewards)
    one_step_terms = tf.unstack(rewards + discounts * (1 - lambda_) * values[1:])
    trace_discounts = tf.unstack(ones * discounts * lambda_)
    returns = [values[-1]]
    for t in reversed(range(len(one_step_terms))):
        returns.append(one_step_terms[t] + trace_discounts[t] * returns[-1])
    return tf.stack(returns[:0:-1])


def gather_action_values(values: Tensor, actions: Tensor) -> Tensor:
    """Index the last axis of `values` (..., A) by `actions` (...), giving shape (...)."""
    return tf.reduce_sum(values * tf.one_hot(actions, values.shape[-1]), -1)


def compute_categorical_entropy(log_policy: Tensor) -> Tensor:
    """Compute the entropy of categorical distributions.

        H = -sum_a pi(a) * log pi(a)

    Args:
        log_policy: Normalized log-probabilities log pi, (..., A).

    Returns:
        H in nats, (...).
    """
    return -tf.reduce_sum(tf.exp(log_policy) * log_policy, -1)


def compute_gaussian_log_density(samples: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Compute the log-density of a diagonal Gaussian.

        log p(x) = -sum_d (((x[d] - mean[d]) / std[d])^2 / 2 + log std[d] + log(2 pi) / 2)

    Args:
        samples: x, (..., D).
        mean: Broadcastable to `samples`.
        std: The standard deviation, broadcastable to `samples`.

    Returns:
        log p(x), (...).
    """
    summands = 0.5 * tf.square((samples - mean) / std) + tf.math.log(std)
    return -tf.reduce_sum(summands + 0.5 * math.log(2 * math.pi), -1)


def compute_actor_critic_losses(
    action_log_probabilities: Tensor,
    advantages: Tensor,
    returns: Tensor,
    values: Tensor,
    step_mask: Tensor = 1.0,
) -> dict[str, Tensor]:
    """Compute the policy gradient loss and the value loss.

        actor_loss = -mean(mask * log pi(a) * advantage)
        critic_loss = mean((mask * (G - V))^2) / 2
        explained_variance = 1 - var(mask * (G - V)) / var(G), or 0 if var(G) = 0

    Args:
        action_log_probabilities: log pi(a) of the actions taken, (T, N).
        advantages: (T, N). No gradient flows through them.
        returns: Value targets G, (T, N). No gradient of the losses flows through them.
        values: State values V, with exactly the shape of `returns`.
        step_mask: 1 for a valid step and 0 otherwise, (T, N) or a scalar.

    Returns:
        The three scalars, by name.
    """
    value_errors = (tf.stop_gradient(returns) - tf.ensure_shape(values, returns.shape)) * step_mask
    return_variance = tf.math.reduce_variance(returns)
    return {
        "actor_loss": -tf.reduce_mean(
            action_log_probabilities * tf.stop_gradient(advantages) * step_mask
        ),
        "critic_loss": 0.5 * tf.reduce_mean(tf.square(value_errors)),
        "explained_variance": tf.math.divide_no_nan(
            return_variance - tf.math.reduce_variance(value_errors), return_variance
        ),
    }


def compute_a3c_loss(
    loss_terms: dict[str, Tensor], value_weight: float, entropy_weight: float
) -> Tensor:
    """Compute the total A3C loss (Mnih et al., 2016).

        loss = actor_loss + value_weight * critic_loss - entropy_weight * entropy

    Args:
        loss_terms: The scalars "actor_loss", "critic_loss" and "entropy".
        value_weight: The coefficient of the value loss.
        entropy_weight: The coefficient of the entropy bonus.

    Returns:
        The scalar loss.
    """
    return (
        loss_terms["actor_loss"]
        + value_weight * loss_terms["critic_loss"]
        - entropy_weight * loss_terms["entropy"]
    )


def compute_q_learning_errors(
    q_values: Tensor, actions: Tensor, rewards: Tensor, gamma: float, next_q_values: Tensor
) -> Tensor:
    """Compute the temporal-difference errors of Q-learning (Watkins and Dayan, 1992).

        error = r + gamma * max_a' Q(s', a') - Q(s, a)

    Args:
        q_values: Q(s, .), (N, A). The gradient flows only through these.
        actions: The actions taken, a, (N,).
        rewards: r, (N,).
        gamma: The discount factor.
        next_q_values: Q(s', .), (N, A).

    Returns:
        The errors, (N,).
    """
    targets = rewards + gamma * tf.reduce_max(next_q_values, -1)
    return tf.stop_gradient(targets) - gather_action_values(q_values, actions)


def compute_switching_log_policy(
    action_values: Tensor, costs: Tensor, temperature: Tensor
) -> Tensor:
    """Compute the softmax policy over the next side s', for every current side s.

        log pi(s' | s) = log_softmax_s'((action_values[s'] - costs[s, s']) / temperature)

    Args:
        action_values: The value of each next side before costs, (..., S).
        costs: The cost of switching from s to s', broadcastable to (..., S, S).
        temperature: A positive scalar.

    Returns:
        log pi, (..., S, S), indexed by [..., s, s'].
    """
    return tf.nn.log_softmax((action_values[..., None, :] - costs) / temperature)


def compute_expected_returns(
    policy: Tensor, rewards: Tensor, gamma: float, bootstrap_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the expected n-step returns of `policy` by backward induction.

        Q[t, s, s'] = r[t, s, s'] + gamma * G[t+1, s']
        G[t, s] = sum_s' pi(s' | s) * Q[t, s, s']

    The expectations are exact, because the action s' is also the next state.

    Args:
        policy: pi, (T, N, S, S).
        rewards: r, (T, N, S, S).
        gamma: The discount factor.
        bootstrap_values: G[T], (N, S).

    Returns:
        G, (T, N, S), and Q, (T, N, S, S).
    """
    returns = [bootstrap_values]
    q_values = []
    reversed_steps = zip(tf.unstack(policy)[::-1], tf.unstack(rewards)[::-1], strict=True)
    for probabilities, step_rewards in reversed_steps:
        q_values.append(step_rewards + gamma * returns[-1][:, None])
        returns.append(tf.reduce_sum(probabilities * q_values[-1], -1))
    return tf.stack(returns[:0:-1]), tf.stack(q_values[::-1])


def compute_centered_loss(errors: Tensor, target_mask: Tensor) -> Tensor:
    """Compute a squared-error loss that ignores the mean error of each of K outputs.

        mean_error[k] = sum(mask * error)[k] / max(sum(mask)[k], 1), with sums over T and N
        loss = mean(mask * (error - mean_error)^2) / 2

    Batch normalization removes the mean, so a gradient on it would only shift the moving
    statistics.

    Args:
        errors: Targets minus forecasts, (T, N, K).
        target_mask: 1 where the target exists and 0 otherwise, (T, N, K).

    Returns:
        The scalar loss.
    """
    target_counts = tf.maximum(tf.reduce_sum(target_mask, (0, 1)), 1.0)
    centered_errors = errors - tf.reduce_sum(errors * target_mask, (0, 1)) / target_counts
    return 0.5 * tf.reduce_mean(target_mask * tf.square(centered_errors))
