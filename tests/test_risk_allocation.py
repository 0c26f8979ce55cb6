"""The sizes of derivative positions, and what a portfolio of derivatives learns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import a3c_trader as at
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator
from a3c_trader.backtesting.risk_allocation import optimize_risks, select_sizes
from a3c_trader.training.panel_dataset import PanelDataset
from a3c_trader.training.portfolio_validation import select_common_weight
from a3c_trader.training.validation import Score
from benchmarks.make_universe import make_universe
from tests.helpers import ZERO_COSTS, resolve_universe_call

UNBOUNDED = (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("value", "current", "trading_cost", "holding_cost", "expected"),
    [
        (1.0, 0.0, 0.25, 0.0, 0.75),  # part of the way
        (1.0, 0.8, 0.25, 0.0, 0.8),  # the gain is less than the cost
        (1.0, 2.0, 0.25, 0.0, 1.25),
        (1.0, 2.0, 0.25, 0.5, 0.75),
        (-1.0, 2.0, 0.25, 0.5, -0.25),
        (-0.5, 2.0, 0.25, 0.5, 0.0),
    ],
)
def test_position_moves_toward_its_target_while_the_gain_exceeds_the_cost(
    value, current, trading_cost, holding_cost, expected
):
    arrays = (np.array([number]) for number in (current, trading_cost, holding_cost))
    risks = optimize_risks(np.array([value]), np.eye(1), *arrays, UNBOUNDED)
    assert risks.tolist() == pytest.approx([expected])


def test_correlated_positions_share_their_risk_within_the_bounds():
    correlations = np.array([[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]])
    zeros = np.zeros((3, 3))
    risks = optimize_risks(np.ones(3), correlations, *zeros, UNBOUNDED)
    np.testing.assert_allclose(risks, [0.625, 0.625, 1])
    risks = optimize_risks(np.array([1.0, 0, -1]), correlations, *zeros, (0.0, 0.5))
    np.testing.assert_allclose(risks, [0.5, 0, 0])


@given(st.integers(0, 2**32 - 1))
def test_no_nearby_risks_have_a_higher_objective(seed):
    rng = np.random.default_rng(seed)
    correlations = (np.corrcoef(rng.normal(size=(6, 8))) + np.eye(6)) / 2
    values, current = rng.normal(size=(2, 6))
    trading_costs, holding_costs = rng.uniform(0, 0.5, (2, 6))
    risks = optimize_risks(values, correlations, current, trading_costs, holding_costs, (-1.0, 1.0))
    candidates = np.vstack([risks, risks + rng.normal(0, 0.02, (200, 6))]).clip(-1, 1)
    objectives = (
        candidates @ values
        - ((candidates @ correlations) * candidates).sum(1) / 2
        - abs(candidates - current) @ trading_costs
        - abs(candidates) @ holding_costs
    )
    assert objectives[0] >= objectives.max() - 1e-9


def test_sizes_follow_conviction_at_the_target_volatility():
    rng = np.random.default_rng(0)
    closes = 100 * np.cumprod(1 + rng.normal(size=(400, 16)) * np.linspace(0.005, 0.02, 16), 0)
    table = pd.DataFrame(closes, pd.bdate_range("2020-01-01", periods=400)).add_prefix("F")
    flags = {"market": "futures", "adjusted": True, "leverage": 10, "multiplier": 1, **ZERO_COSTS}
    settings, universe = resolve_universe_call(dict(table), **flags)
    panel = MarketPanel.from_universe(universe, range(399, 400), settings)
    convictions = np.resize([1.0, -1, 3, -3], 16)
    values = convictions * panel.volatility[0]
    action_values = np.stack([0 * values, values, -values], 1)[..., None] + [[0, 1], [0, 0], [0, 0]]
    targets = select_sizes(PortfolioSimulator(panel), action_values)
    assert np.corrcoef(targets.sizes, convictions)[0, 1] > 0.97
    weights = targets.sizes * panel.get_benchmark_weights(0)
    returns = table[panel.codes].pct_change()[-250:] @ weights
    assert returns.std() * panel.bars_per_year**0.5 == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 1.4, 0], 1), ([1, 1.6, 0], 0), ([0, 0, 1], 3)]
)
def test_common_weight_changes_only_for_half_a_standard_error(values, expected):
    assert select_common_weight([Score(value, 1.0) for value in values]) == expected


@pytest.mark.parametrize(("factor_std", "expected_ratio"), [(0, 1), (0.02, 4)])
def test_common_part_of_the_targets_is_limited(factor_std, expected_ratio):
    rng = np.random.default_rng(0)
    returns = rng.normal(0, 0.01, (900, 20)) + rng.normal(0, factor_std, (900, 1))
    table = pd.DataFrame(
        100 * np.cumprod(1 + returns, 0), pd.bdate_range("2018-01-01", periods=900)
    )
    settings, universe = resolve_universe_call(
        dict(table.add_prefix("F")), market="futures", adjusted=True
    )
    dataset = PanelDataset.from_universe(universe, range(100, 900), settings, (), training_stop=900)
    samples = dataset.select_samples(range(100, 890))
    targets = dataset.shrink_common_returns(samples)[samples, 0].reshape(20, -1)
    ratio = 20 * targets.mean(0).var() / targets.var(0, ddof=1).mean()
    assert ratio == pytest.approx(expected_ratio, rel=0.15)


@pytest.mark.slow
def test_portfolio_of_perpetuals_learns_to_collect_funding():
    """Prices are a fair game, so only the funding rate predicts a return."""
    table = make_universe(30, 900, drift=0, churn=0)
    rates = np.random.default_rng(0).normal(0, 0.002, (30, 30)).repeat(30, 1)
    table["funding"] = rates.ravel()
    options = {"portfolio": True, "market": "perpetual", "holdout": 0.3}
    result = at.backtest(at.train(table, **options, steps=300_000, workers=1), table)
    assert result.summary["verdict"] == "skill"
    assert result.summary["contributions"]["funding"] > 0.2
    assert next(iter(result.summary["reliance"])).startswith("funding")
    assert not result.summary["liquidations"]
