"""Properties of portfolio backtests, on generated universes with every kind of event."""

import zlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a3c_trader.backtesting.allocation import (
    build_actor_strategy,
    build_score_strategy,
    build_target_strategy,
)
from a3c_trader.backtesting.order_sizing import size_target_weight_orders
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from a3c_trader.backtesting.rules import align_weights
from a3c_trader.training.panel_dataset import PanelDataset
from tests.helpers import ZERO_COSTS, resolve_universe_call
from tests.universe_strategies import PRICE_COLUMNS, universes

FIRST_ROW = 30


def build_panel(table, **flags):
    run_settings, universe = resolve_universe_call(table, **flags)
    rows = range(FIRST_ROW, universe.rows.stop)
    return MarketPanel.from_universe(universe, rows, run_settings), run_settings


def make_signal(panel):
    """Return values from -1 to 1 that depend only on the date and the code."""
    seeds = [zlib.crc32(code.encode()) for code in panel.codes]
    return np.array([np.random.default_rng(s).uniform(-1, 1, len(panel.rows)) for s in seeds]).T


def list_strategies(panel, run_settings):
    """Return a strategy for scores, a sparse table of weights, and an actor's action values."""
    signal = make_signal(panel)
    weights = pd.DataFrame(signal.clip(0) / 9, panel.dates, panel.codes)[::7]
    weights, drift_policies = align_weights(weights, panel, run_settings)
    action_values = np.zeros((*signal.shape, 2, 2))
    action_values[:, :, 0, 1] = 1
    action_values[:, :, 1] = signal[..., None] / 100
    return [
        build_score_strategy(panel, signal),
        build_target_strategy(weights, size_target_weight_orders, drift_policies),
        build_actor_strategy(panel, action_values),
        build_actor_strategy(panel, action_values, varies_sizes=True),
    ]


def record_history(table, flags, last_date):
    """Return the orders, fills, benchmark and features of `table`, up to `last_date`."""
    panel, run_settings = build_panel(table, **flags, positions=4, liquid=8, balance=1e6)
    date_count = panel.dates.searchsorted(last_date, "right")
    history = [pd.DataFrame(panel.compute_benchmark_returns()[: date_count - 1])]
    for strategy in list_strategies(panel, run_settings):
        simulation = simulate_portfolio(panel, strategy)
        orders = [
            (date_index, panel.codes[position["code"]], position["order"])
            for date_index, positions in enumerate(simulation.positions[: date_count - 1])
            for position in positions[positions["order"] != 0]
        ]
        fills = simulation.build_fill_table()
        history += [pd.DataFrame(orders), fills[fills.date <= last_date]]
    dataset = PanelDataset.from_universe(
        panel.universe, panel.rows, run_settings, (), has_extended_features=True
    )
    samples = dataset.select_samples(panel.rows[:date_count])
    return [*history, pd.DataFrame(dataset.features.array[samples])]


def assert_later_bars_change_nothing(universe, day_count):
    table, flags = universe
    last_date = table.date.min() + pd.Timedelta(days=day_count)
    is_later = table.date > last_date
    rng = np.random.default_rng(day_count)
    changed_table = table.copy()
    changed_table.loc[is_later, PRICE_COLUMNS] *= rng.uniform(0.99, 1.01, (is_later.sum(), 1))
    changed_table.loc[is_later, "volume"] *= 5
    is_dropped = is_later & table.code.isin(rng.choice(table.code.unique(), 3))
    changed_table = changed_table[~is_dropped]
    expected_history = record_history(table, flags, last_date)
    assert all(map(len, expected_history))
    for other_table in (table[~is_later], changed_table):
        history = record_history(other_table, flags, last_date)
        for actual, expected in zip(history, expected_history, strict=True):
            pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-5)


def assert_account_tracks_benchmark(universe):
    table, flags = universe
    panel, _ = build_panel(table, **flags, **ZERO_COSTS, band=0, balance=1e10)
    is_held = panel.is_in_benchmark & ~panel.is_delisted
    weights = np.array([panel.compute_benchmark_weights(*item) for item in enumerate(is_held)])
    simulation = simulate_portfolio(
        panel, build_target_strategy(weights, size_target_weight_orders)
    )
    equity = simulation.accounts["equity"][:, 0]
    benchmark_returns = panel.compute_benchmark_returns()
    errors = abs(np.diff(equity) / equity[:-1] - benchmark_returns)
    # A halted position drifts from its weight, so it may bear a somewhat different part of a gap.
    ends_halt = (panel.is_tradable[1:] & ~panel.is_tradable[:-1]).any(1)
    np.testing.assert_array_less(
        errors, 1e-3 + np.where(ends_halt, 0.6, 0.25) * abs(benchmark_returns)
    )


@pytest.mark.parametrize("example_count", [3, pytest.param(15, marks=pytest.mark.slow)])
def test_later_bars_change_no_earlier_order(example_count):
    check = given(universes(), st.integers(70, 185))(assert_later_bars_change_nothing)
    settings(max_examples=example_count)(check)()


@pytest.mark.parametrize("example_count", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_account_with_benchmark_weights_tracks_benchmark_at_no_cost(example_count):
    check = given(universes())(assert_account_tracks_benchmark)
    settings(max_examples=example_count)(check)()
