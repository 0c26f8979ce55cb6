"""The networks and the shared global network, without worker processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from a3c_trader.agents import borrow_agent
from a3c_trader.agents.forward_pass import ForwardPass, sample_dropout_masks
from a3c_trader.agents.types import OptimizerSchedule, Spaces, Update
from a3c_trader.learner import Checkpoint, GlobalNetwork, run_actor_learner
from a3c_trader.networks import apply_trunk, keras, tf
from a3c_trader.settings import Settings
from a3c_trader.training.validation import CheckpointSelector, Score
from a3c_trader.utils import UserError
from tests.helpers import ZERO_COSTS, make_bars, make_synthetic_bars, make_training_data

RNG = np.random.default_rng(0)


def get_agent(settings, spaces):
    with borrow_agent(settings, spaces) as agent:
        return agent


def make_global_network(weights):
    global_network = GlobalNetwork(len(weights), 2)
    global_network.load_checkpoint(Checkpoint.from_weights(np.array(weights, np.float32)))
    return global_network


def make_update(gradient, statistics=()):
    return Update(np.array(gradient, np.float32), np.array(statistics, np.float32), 8, 2, {})


def apply_update(global_network, worker_index, update, settings):
    ones = np.ones_like(update.gradient)
    global_network.apply_update(
        worker_index,
        update,
        OptimizerSchedule(ones, settings.learner.weight_decay * ones, 0 * ones),
        settings,
    )


def train_in_process(settings, training_data):
    agent = get_agent(settings, training_data.spaces)
    global_network = make_global_network(agent.initialize_weights(0, training_data))
    reports = list(run_actor_learner(0, agent, global_network, settings, training_data))
    agent.set_weights(global_network.create_checkpoint().weights)
    return agent, reports


def test_updates_from_two_workers_match_one_clipped_adamw():
    settings = Settings(lr=0.1, weight_decay=0.5, max_gradient=1.0, steps=10**9)
    global_network = make_global_network([1, -2])
    reference_weights = keras.Variable([1.0, -2.0])
    reference_optimizer = keras.optimizers.AdamW(
        0.1, weight_decay=0.5, global_clipnorm=1.0, epsilon=1e-8
    )
    for step_index, gradient in enumerate(([3.0, 4.0], [0.1, -0.2], [-0.5, 0.1])):
        apply_update(global_network, step_index % 2, make_update(gradient), settings)
        reference_optimizer.apply([keras.ops.array(gradient)], [reference_weights])
    assert global_network.vectors[0] == pytest.approx(reference_weights.numpy(), rel=1e-4)
    progress = global_network.get_progress(settings)
    assert (progress.updates, progress.steps, progress.windows) == (3, 24, 6)


def test_concurrent_updates_keep_variances_positive():
    statistic_count = 500_000
    settings = Settings()
    barrier = threading.Barrier(2)
    update = make_update([0.0], np.full(statistic_count, 0.01))

    def apply_after_barrier(worker_index):
        barrier.wait()
        apply_update(global_network, worker_index, update, settings)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            global_network = make_global_network(np.ones(statistic_count + 1))
            list(pool.map(apply_after_barrier, (0, 1)))
            assert global_network.vectors[[0, 3]].min() > 0


def test_non_finite_gradient_is_rejected_before_weights_change():
    global_network = make_global_network([1, 2])
    with pytest.raises(UserError, match="non-finite"):
        apply_update(global_network, 0, make_update([np.nan, 0]), Settings())
    assert global_network.vectors[0].tolist() == [1, 2]


def test_optimizer_schedule_scales_learning_rate_and_decays_toward_target():
    global_network = make_global_network([1, 1, 1])
    settings = Settings(lr=0.1)
    schedule = OptimizerSchedule(*np.array([[0, 0.5, 1], [9, 0, 2], [0, 0, 3]], np.float32))
    global_network.apply_update(0, make_update([0.1, 0.1, 0]), schedule, settings)
    assert global_network.vectors[0] == pytest.approx([1, 0.95, 1 + 0.1 * 2 * 2], rel=1e-4)


def test_worker_starts_from_global_weights():
    settings = Settings(model="DNN", steps=1)
    agent = get_agent(settings, Spaces())
    training_data = make_training_data(make_synthetic_bars("noise", 300), settings)
    local_weights = agent.initialize_weights(1, training_data)
    global_weights = agent.initialize_weights(2, training_data)
    agent.set_weights(local_weights)
    list(run_actor_learner(1, agent, make_global_network(global_weights), settings, training_data))
    assert np.array_equal(agent.get_weights(), global_weights)
    assert not np.array_equal(local_weights, global_weights)


@pytest.mark.parametrize("objective", ["forecast", "reward"])
@pytest.mark.parametrize("model", ["LSTMDNN", "DNN"])
@pytest.mark.slow
def test_training_policy_matches_acting_policy(model, objective):
    settings = Settings(
        model=model, dropout=0.4, lr=0.01, segments=32, steps=30_000, log_interval=1
    )
    bars = make_synthetic_bars("trend", 500, edge=1.0)
    training_data = make_training_data(bars, settings).with_objective(objective)
    agent, reports = train_in_process(settings, training_data)
    # The policy is no longer uniform, so a mismatch is detectable.
    assert reports[-1].metrics["entropy"] < 1.08
    assert max(report.metrics["policy_mismatch"] for report in reports) < 1e-5

    network = agent.network
    forward_pass = ForwardPass(agent.network)
    for statistic in network.non_trainable_weights:
        assert not np.isin(statistic.numpy(), (0, 1)).all()  # updated in the global network
    assert np.array_equal(
        agent.get_input_kernel().numpy()[:24].any(1), training_data.feature_selection.feature_mask
    )
    features = RNG.normal(size=(agent.warm_up_bars + 1, 5, 24)).astype("f4")
    account_features = RNG.normal(size=(5, 4)).astype("f4")
    logits = forward_pass(
        "actor", apply_trunk(forward_pass, forward_pass("chart", features)[-1], account_features)
    )
    np.testing.assert_allclose(
        logits, network([features.swapaxes(0, 1), account_features])[0], atol=1e-4
    )

    batch_probabilities = agent._predict_probabilities(
        agent._encode_features(features)[-1], account_features
    )
    single_probabilities = agent._predict_probabilities(
        agent._encode_features(features[:, :1])[-1], account_features[:1]
    )
    # Neither the softmax nor batch normalization depends on the rest of the batch.
    np.testing.assert_allclose(batch_probabilities.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(batch_probabilities[:1], single_probabilities, atol=1e-5)

    masks = sample_dropout_masks(network, 5, RNG)
    dropout_pass = ForwardPass(network, masks)
    assert np.mean([(mask == 0).mean() for mask in masks.values()]) == pytest.approx(0.4, abs=0.06)
    assert not np.allclose(
        dropout_pass(
            "actor",
            apply_trunk(dropout_pass, dropout_pass("chart", features)[-1], account_features),
        ),
        logits,
    )


@pytest.mark.slow
def test_fused_lstm_gradient_matches_keras():
    agent = get_agent(Settings(), Spaces())
    agent.initialize_weights(0, make_training_data(make_synthetic_bars("noise", 300), Settings()))
    features = RNG.normal(size=(11, 5, 24)).astype("f4")
    coefficients = RNG.normal(size=(5, 64)).astype("f4")
    block = agent.network.get_layer("chart")

    @tf.function(autograph=False)
    def compute_gradient(is_fused):
        with tf.GradientTape() as tape:
            if is_fused:  # the fused pass uses its last bar only for bootstrapping
                encoded_features = ForwardPass(agent.network)("chart", tf.constant(features))[-2]
            else:
                encoded_features = block(features[:-1].swapaxes(0, 1))
            loss = tf.reduce_sum(encoded_features * coefficients)
        return agent.compute_flat_gradient(tape, loss)

    expected = compute_gradient(False).numpy()
    assert np.count_nonzero(expected) > 100_000
    np.testing.assert_allclose(compute_gradient(True), expected, atol=1e-5 * abs(expected).max())


def test_default_lstm_has_about_183000_parameters():
    assert get_agent(Settings(), Spaces()).network.count_params() == pytest.approx(
        183_000, rel=0.01
    )


def test_untrained_lstm_has_fading_memory_and_resumes_from_state():
    agent = get_agent(Settings(), Spaces())
    agent.initialize_weights(0, make_training_data(make_synthetic_bars("noise", 300), Settings()))
    features = RNG.normal(size=(40, 64, 24)).astype("f4")

    def compute_sensitivity(lag):
        perturbed_features = features.copy()
        perturbed_features[-1 - lag] *= -1
        return np.std(
            agent._encode_features(perturbed_features)[-1] - agent._encode_features(features)[-1]
        )

    assert compute_sensitivity(6) > 0.15 * compute_sensitivity(0) > 50 * compute_sensitivity(39)
    prefix_pass = ForwardPass(agent.network)
    prefix_pass("chart", features[:25])
    suffix_outputs = ForwardPass(
        agent.network, initial_states=[states[-1] for states in prefix_pass.state_sequences]
    )("chart", features[25:])
    np.testing.assert_allclose(suffix_outputs, agent._encode_features(features)[25:], atol=1e-5)


def test_window_count_includes_only_distinct_bars():
    settings = Settings(model="DNN", steps=20_000)
    for bar_count, steps_per_update, max_window_count in (
        (5000, 4096, 4096),
        (2126, 2048, 2048),
        (300, 1024, 222),
    ):
        _, reports = train_in_process(
            settings, make_training_data(make_synthetic_bars("noise", bar_count), settings)
        )
        assert reports[-1].steps == steps_per_update * reports[-1].updates
        assert (
            0.98 * max_window_count < reports[-1].windows / reports[-1].updates <= max_window_count
        )


@pytest.mark.parametrize(("standard_error", "expected_step_count"), [(0.0, 1), (0.3, 2), (1.0, 3)])
def test_selector_keeps_latest_checkpoint_near_best_score(standard_error, expected_step_count):
    selector = CheckpointSelector()
    for step_count, value in enumerate((0.2, 1.0, 0.9, 0.8)):
        selector.add_checkpoint("weights", step_count, Score(value, standard_error))
    assert selector.selected_steps == expected_step_count


@pytest.mark.slow
def test_critic_converges_to_one_over_one_minus_gamma():
    """Check that V = 1 / (1 - `gamma`) when a long position earns a reward of 1 per step."""
    options = {"gamma": 0.5, "risk_aversion": 0.0, "entropy_weight": 0.001, "value_weight": 1.0}
    options |= {"band": 0.0, "weight_decay": 0.0, "averaging": 0.0, "lr": 0.001}
    settings = Settings(model="DNN", steps=350_000, lot=1e-3, **ZERO_COSTS, **options)
    training_data = make_training_data(make_bars(1.015 ** np.arange(400)), settings)
    agent, _ = train_in_process(settings, training_data)
    account_features = agent.collector.accounts.simulator.compute_account_features()
    account_features = account_features[account_features[:, 2] == 1]
    logits, values, _ = agent.network(
        [
            training_data.market_features.features[np.full((len(account_features), 1), 300)],
            account_features,
        ]
    )
    assert (np.argmax(logits, 1) == 0).all()
    assert np.median(values) == pytest.approx(2, abs=0.15)


def test_cached_agent_uses_settings_of_each_run():
    def compute_gradient(**overrides):
        # Nonzero costs would cancel the risk penalty.
        settings = Settings(model="DNN", **ZERO_COSTS, **overrides)
        training_data = make_training_data(make_synthetic_bars("trend", 400), settings)
        with borrow_agent(settings, training_data.spaces) as agent:
            agent.initialize_weights(0, training_data)
            agent.start_run(training_data, settings, np.random.default_rng(0))
            return agent, agent.compute_update().gradient

    first_agent, default_gradient = compute_gradient()
    for override in ({"gamma": 0.5}, {"entropy_weight": 0.1}, {"risk_aversion": 2.0}):
        agent, gradient = compute_gradient(**override)
        assert agent is first_agent and not np.allclose(gradient, default_gradient)
    np.testing.assert_array_equal(compute_gradient()[1], default_gradient)
