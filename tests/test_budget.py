"""The default training budget is a step count, which early stopping may reduce."""

import time

import pytest

import a3c_trader as at
from a3c_trader.settings import Settings
from a3c_trader.training.budget import DefaultBudget
from a3c_trader.training.trainer import Supervisor
from benchmarks.make_market import make_market
from tests.helpers import make_synthetic_bars, make_training_data

NOISE_PRICES = make_market("noise", 1100)[0]


@pytest.mark.parametrize(
    ("kind", "bar_count", "expected"),
    [
        ("noise", 300, (409_600, 16_384, 5)),  # an epoch has at least 1,024 steps
        ("trend", 3078, (1_200_000, 48_000, 10)),
        ("noise", 20_078, (2_500_000, 208_334, 5)),
    ],
)
def test_default_budget_scales_with_bar_count(kind, bar_count, expected):
    training_data = make_training_data(make_synthetic_bars(kind, bar_count), Settings())
    assert DefaultBudget.from_task(training_data, Settings()) == DefaultBudget(*expected)
    reward_budget = DefaultBudget.from_task(training_data.with_objective("reward"), Settings())
    assert reward_budget.max_steps == min(250 * max(training_data.bar_count, 1024), 2_500_000)


@pytest.mark.slow
def test_early_stopping_is_independent_of_wall_clock_time(monkeypatch):
    reference_model = at.train(NOISE_PRICES, model="DNN", workers=1)
    assert reference_model.training.steps == 5 * 16_384
    assert reference_model.training.is_finished
    score_checkpoints = Supervisor.score_checkpoints

    def score_with_delay(*arguments):
        """Delay validation, so that the worker runs far ahead of it."""
        time.sleep(0.5)
        return score_checkpoints(*arguments)

    monkeypatch.setattr(Supervisor, "score_checkpoints", score_with_delay)
    delayed_model = at.train(NOISE_PRICES, model="DNN", workers=1)
    assert delayed_model.content_hash == reference_model.content_hash
    assert delayed_model.metrics.total_loss.equals(reference_model.metrics.total_loss)
    ledgers = [
        at.backtest(model, NOISE_PRICES).network.ledger
        for model in (reference_model, delayed_model)
    ]
    assert ledgers[0].equals(ledgers[1])


@pytest.mark.slow
def test_detected_signal_delays_early_stopping():
    model = at.train(make_market("trend", 1100, edge=0.8)[0], model="DNN", workers=1)
    assert model.training.steps > 10 * 16_384
    assert model.training.kept == "checkpoint"


@pytest.mark.slow
def test_steps_disables_early_stopping_and_max_seconds_only_limits_duration():
    def count_steps(**budget):
        return at.train(NOISE_PRICES, model="DNN", workers=1, **budget).training.steps

    assert count_steps(steps=150 * 1024) == 150 * 1024
    assert count_steps(max_seconds=1e6) == 5 * 16_384
    assert count_steps(max_seconds=0.01) < 16_384


@pytest.mark.slow
def test_loss_curves_have_at_least_50_points_with_three_workers():
    metrics = at.train(NOISE_PRICES, model="DNN", workers=3).metrics
    assert metrics[["actor_loss", "critic_loss", "entropy", "total_loss"]].count().min() >= 50
    assert metrics.steps.is_monotonic_increasing
