"""Stop-loss and take-profit orders, and round-trip accounting."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from a3c_trader.backtesting.ledger import simulate_ledger
from a3c_trader.backtesting.strategies import RandomStrategy
from a3c_trader.environment import ActionBatch
from a3c_trader.evaluation.round_trips import compute_round_trips, extract_ledger_events
from tests.helpers import fill_order, make_bars, make_simulator

STOP_OPTIONS = {"stop_loss": 0.05, "take_profit": 0.1}


@pytest.mark.parametrize(
    ("lots", "open_", "high", "low", "exit_price"),
    [
        (5, 100, 109, 96, None),
        (5, 100, 101, 95, 95),
        (5, 100, 111, 99, 110),
        (5, 100, 120, 90, 95),  # the stop loss takes precedence over the take profit
        (5, 90, 120, 85, 90),
        (5, 115, 116, 90, 115),  # unless the open has already triggered the take profit
        (-5, 100, 106, 80, 105),
        (-5, 100, 104, 80, 90),
        (-5, 108, 109, 80, 108),
    ],
)
def test_stop_fills_at_trigger_price_or_at_open_after_a_gap(lots, open_, high, low, exit_price):
    bars = make_bars([100, 100, open_], [100] * 3, high=[100, 100, high], low=[100, 100, low])
    simulator = make_simulator(bars, **STOP_OPTIONS)
    fill_order(simulator, lots)
    account = fill_order(simulator, 0)[0]
    assert (account.position, account.quantity) == ((lots, 0) if exit_price is None else (0, -lots))
    assert account.equity == pytest.approx(1000 + lots * ((exit_price or 100) - 100))


def test_stop_in_entry_bar_pays_costs_of_both_trades():
    simulator = make_simulator(
        make_bars([100, 100], low=[100, 80]), fee=0.01, slippage=0.02, **STOP_OPTIONS
    )
    account = fill_order(simulator, 5)[0]
    exit_price = 102 * 0.95 * 0.98
    assert (account.quantity, account.exit_quantity, account.exit_price) == pytest.approx(
        (5, -5, exit_price)
    )
    assert account.equity == pytest.approx(
        1000 + 5 * (exit_price - 102) - 0.05 * (102 + exit_price)
    )


def test_halt_delays_a_stop():
    simulator = make_simulator(
        make_bars([100, 100, 90, 80], halted=[False, False, True, False]), **STOP_OPTIONS
    )
    assert [fill_order(simulator, lots)[0].position for lots in (5, 0, 0)] == [5, 5, 0]
    assert simulator["equity"] == 900


def test_stop_loss_executes_before_a_more_distant_liquidation():
    bars = make_bars([100, 100, 100], low=[100, 100, 50])
    simulator = make_simulator(bars, market="perpetual", leverage=10.0, lot=1.0, **STOP_OPTIONS)
    fill_order(simulator, 100)
    account = fill_order(simulator, 0)[0]
    assert (account.liquidated, account.equity) == (False, pytest.approx(500))


@given(st.integers(0, 10_000), st.sampled_from([1.0, 8.0]), st.sampled_from([0.0, 0.02]))
def test_round_trip_profits_sum_to_total_profit(seed, leverage, stop_fraction):
    rng = np.random.default_rng(seed)
    opens, closes = 100 * np.exp(rng.normal(0, 0.03, 80).cumsum()).reshape(-1, 2).T
    price_extremes = {
        "high": np.maximum(opens, closes) * 1.02,
        "low": np.minimum(opens, closes) * 0.98,
    }
    rules = {"fee": 0.001, "tax": 0.002, "slippage": 0.001, "borrow": 0.2, "lot": 0.001}
    rules |= {"leverage": leverage, "maintenance": 0.1, "min_order": 0.9, "multiplier": 3.0}
    simulator = make_simulator(
        make_bars(opens, closes, **price_extremes),
        stop_loss=stop_fraction,
        take_profit=2 * stop_fraction,
        **rules,
    )
    ledger = simulate_ledger(
        simulator.market_data, simulator.settings.account, range(40), RandomStrategy(rng)
    )
    fills = ledger.quantity + ledger.exit_quantity
    np.testing.assert_allclose(fills.cumsum(), ledger.position, atol=1e-9)
    round_trips = compute_round_trips(
        extract_ledger_events(ledger, "A"), {"A": closes[-1]}, {"A": 3}
    )
    assert round_trips.profit.sum() == pytest.approx(ledger.equity.iloc[-1] - 1000, abs=1e-6)
    assert round_trips.exit_date.isna().sum() == bool(ledger.position.iloc[-1])


def test_round_trips_match_manual_calculation():
    simulator = make_simulator(
        make_bars([100, 100, 110, 120, 115], [100, 100, 110, 120, 105]), fee=0.01
    )
    ones = np.ones((5, 1), int)
    lots = np.array([[2], [2], [-6], [0], [0]])
    orders = ActionBatch(ones, ones, ones, lots)
    ledger = simulate_ledger(
        simulator.market_data,
        simulator.settings.account,
        range(5),
        SimpleNamespace(generate_orders=lambda *_: orders),
    )
    round_trips = compute_round_trips(extract_ledger_events(ledger, "A"), {"A": 105}, {"A": 1})
    assert round_trips.side.tolist() == [
        "long",
        "short",
    ] and round_trips.exit_date.isna().tolist() == [0, 1]
    trip_metrics = round_trips[["quantity", "entry_price", "exit_price", "cost", "profit"]]
    np.testing.assert_allclose(trip_metrics, [[4, 105, 120, 9, 51], [2, 120, 105, 2.4, 27.6]])
    assert round_trips["return"][0] == pytest.approx(51 / 420)
