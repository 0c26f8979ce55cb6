"""An agent for one code trains on the fills of its --delay and --rebalance."""

from dataclasses import replace

import numpy as np
import pytest

import a3c_trader as at
from a3c_trader.agents.accounts import TrainingAccounts
from a3c_trader.environment import BUY, HOLD
from a3c_trader.settings import Settings
from benchmarks.make_market import make_market, make_planted_column
from tests.helpers import ZERO_COSTS, make_synthetic_bars, make_training_data


def make_accounts(bars, **flags):
    """Return one training account, at row 200 of `bars`."""
    settings = Settings(**ZERO_COSTS, impact=0.0, balance=1e12, segments=1, **flags)
    data = make_training_data(bars, settings)
    features = replace(data.market_features, execution=settings.execution)
    data = replace(data, market_features=features)
    accounts = TrainingAccounts(data, settings, np.random.default_rng(0))
    accounts.restart_accounts(np.array([True]), np.array([200]))
    return accounts


def test_reward_is_of_delayed_fill_and_observation_is_of_decision_bar():
    bars = make_synthetic_bars("noise", 300)
    accounts = make_accounts(bars, delay=2)
    outcome = accounts.step(np.array([BUY]), np.array([0.5]))
    expected_return = bars.open.iloc[204] / bars.open.iloc[203] - 1
    assert outcome.net_return * 0.015 == pytest.approx(outcome.exposure * expected_return)
    normalized_return = accounts.training_data.market_features.compute_normalized_returns(
        np.array([200])
    )
    assert normalized_return * 0.015 == pytest.approx(expected_return)
    (account,), (features,) = accounts.observe_accounts()
    assert account[["row", "close", "equity"]].item() == (201, bars.close.iloc[201], 1e12)
    assert features.tolist() == pytest.approx([0.5, 0, 1, 0], abs=0.05) and not features[3]


def test_training_orders_follow_schedule():
    bars = make_synthetic_bars("noise", 300)
    accounts = make_accounts(bars, rebalance="weekly")
    traded_days = set()
    for row in range(200, 230):
        accounts.step(np.array([(BUY, HOLD)[row % 2]]), np.ones(1))
        if accounts.simulator["quantity"][0]:
            traded_days.add(bars.index[row].day_name())
    assert traded_days == {"Monday"}


@pytest.mark.slow
def test_delayed_agent_trades_only_edge_that_survives_delay():
    bars, _ = make_market("noise", 3000, seed=3)
    rng = np.random.default_rng(0)
    bars["fast"] = make_planted_column(bars, 0.5, rng)
    bars["slow"] = make_planted_column(bars, 0.3, rng).shift(-1).fillna(0)
    flags = {"model": "DNN", "workers": 1, "steps": 100_000, "features": ["fast", "slow"]}
    results = {}
    for delay in (0, 1):
        model = at.train(bars, delay=delay, **flags)
        results[delay] = at.backtest(model, bars).summary
    assert results[0]["reliance"]["fast"] > results[0]["reliance"].get("slow", 0)
    assert results[1]["reliance"].get("fast", 0) < 0.1 * results[1]["reliance"]["slow"]
    assert results[1]["agent"]["sharpe"] > 2
