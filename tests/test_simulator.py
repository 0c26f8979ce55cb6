"""The single-code simulator: fills, costs, margin, and training rewards."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from a3c_trader.agents.accounts import TrainingAccounts
from a3c_trader.agents.types import FeatureSelection, MarketFeatures, SingleTrainingData
from a3c_trader.backtesting.ledger import simulate_buy_and_hold, simulate_ledger
from a3c_trader.backtesting.strategies import RandomStrategy
from a3c_trader.data.funding import add_funding
from a3c_trader.data.instruments import choose_instrument
from a3c_trader.data.market_data import MarketData
from a3c_trader.environment import BUY, HOLD, SELL, Simulator
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError
from tests.helpers import ZERO_COSTS, assert_equity_identity, fill_order, make_bars, make_simulator


def execute_action(simulator, action, confidence=1.0):
    simulator.step(np.array([action]), np.array([confidence]))
    return simulator.accounts.copy().view(np.recarray)


def test_purchase_matches_manual_calculation():
    simulator = make_simulator(make_bars([90, 100], [95, 110]), fee=0.01, slippage=0.02)
    account = fill_order(simulator, 5)
    assert (account.quantity, account.price, account.cost) == pytest.approx((5, 102, 5.1))
    assert simulator["cash"] == pytest.approx(1000 - 510 - 5.1)
    assert simulator["equity"] == pytest.approx(484.9 + 550)
    assert simulator.compute_account_features()[0] == pytest.approx(
        [550 / 1034.9, 40 / 994.9, 1, 8 / 102]
    )
    assert simulator.compute_account_features(is_lifetime_return=True)[0, 1] == pytest.approx(
        0.0349
    )


def test_covering_a_short_realizes_its_profit():
    simulator = make_simulator(make_bars([100, 100, 80, 70]))
    fill_order(simulator, -5)
    fill_order(simulator, 0)
    assert simulator.compute_account_features()[0, 2:] == pytest.approx([-1, 0.2])
    fill_order(simulator, 5)
    assert (simulator["cash"], simulator["equity"], simulator["position"]) == (1150, 1150, 0)


def test_position_reversal_preserves_equity():
    simulator = make_simulator(make_bars([100, 100, 120, 110]))
    fill_order(simulator, 5)
    fill_order(simulator, -9)
    assert (simulator["equity"], simulator["position"], simulator["entry"]) == (1100, -4, 120)
    fill_order(simulator, 0)
    assert simulator["equity"] == 1140


def test_entry_price_averages_additions_and_ignores_reductions():
    simulator = make_simulator(make_bars([10, 10, 20, 30]))
    fill_order(simulator, 3)
    fill_order(simulator, 1)
    fill_order(simulator, -2)
    assert simulator["entry"] == 12.5


def test_tax_is_charged_on_sales_only():
    simulator = make_simulator(make_bars([100] * 3), tax=0.003)
    assert fill_order(simulator, 5).cost == 0
    assert fill_order(simulator, -5).cost == pytest.approx(1.5)
    assert simulator["equity"] == pytest.approx(998.5)


def test_krx_tax_rates_and_short_bans_depend_on_date():
    krx, etf = (choose_instrument("", name, Settings().account) for name in ("krx", "krx_etf"))
    tax_dates = [
        "2019-05-29",
        "2019-05-30",
        "2021-01-04",
        "2023-01-02",
        "2024-06-03",
        "2025-01-02",
        "2026-01-02",
    ]
    dates = np.array(tax_dates, "datetime64[us]")
    expected_rates = [0.003, 0.0025, 0.0023, 0.002, 0.0018, 0.0015, 0.002]
    assert krx.get_tax_rates(dates).tolist() == expected_rates
    assert not etf.get_tax_rates(dates).any()
    recent_ban_dates = [
        "2020-03-15",
        "2020-03-16",
        "2021-05-02T15",
        "2021-05-03",
        "2023-11-06",
        "2025-03-31",
    ]
    early_ban_dates = [
        "2008-09-30",
        "2008-10-01",
        "2009-05-31",
        "2009-06-01",
        "2011-08-10",
        "2011-11-10",
    ]
    for ban_dates in (early_ban_dates, recent_ban_dates):
        is_shortable = krx.compute_shortable_mask(np.array(ban_dates, "datetime64[us]"))
        assert is_shortable.tolist() == [1, 0, 0, 1, 0, 1]


def test_short_ban_blocks_new_shorts_but_allows_covering():
    simulator = make_simulator(make_bars([100] * 4, start="2020-03-14"), market="krx")
    assert [fill_order(simulator, lots).quantity for lots in (-3, -3, 1)] == [-3, 0, 1]


def test_long_only_clips_sales_at_zero_position():
    simulator = make_simulator(make_bars([100] * 3), long_only=True)
    assert [fill_order(simulator, lots).quantity for lots in (3, -8)] == [3, -3]


@pytest.mark.parametrize(("freq", "bar_count"), [("D", 30), ("5D", 6), ("6h", 120)])
def test_borrow_cost_accrues_by_calendar_time(freq, bar_count):
    simulator = make_simulator(make_bars([100] * (bar_count + 2), freq=freq), borrow=0.0365)
    for lots in [-5] + [0] * (bar_count - 1) + [5]:
        fill_order(simulator, lots)
    assert simulator["equity"] == pytest.approx(1000 - 500 * 0.0001 * 30)


def test_margin_loan_accrues_interest():
    simulator = make_simulator(make_bars([100] * 3), borrow=0.365, leverage=2.0)
    fill_order(simulator, 15)
    assert fill_order(simulator, 0).carry == pytest.approx(0.5)


def test_orders_are_clipped_to_whole_affordable_lots():
    simulator = make_simulator(make_bars([100, 100]), fee=0.001)
    assert fill_order(simulator, 50).quantity == 9
    assert simulator["cash"] >= 0


def test_orders_are_not_filled_during_a_halt():
    simulator = make_simulator(make_bars([100] * 3, halted=[False, True, False]))
    assert [fill_order(simulator, 2).quantity for _ in range(2)] == [0, 2]


def test_increment_orders_scale_with_confidence_and_stop_at_zero_position():
    simulator = make_simulator(
        make_bars([10] * 6), orders="increment", min_order=0.1, max_order=0.5
    )
    decisions = [(BUY, 0.5), (HOLD, 1), (BUY, 0), (SELL, 1), (SELL, 1)]
    assert [execute_action(simulator, *decision).quantity for decision in decisions] == [
        30,
        0,
        10,
        -40,
        -50,
    ]


def test_target_orders_reach_full_and_zero_exposure_in_one_step():
    simulator = make_simulator(make_bars([10] * 5), min_order=0.0, band=0.2)
    decisions = [(BUY, 1), (BUY, 0.9), (SELL, 0.5), (HOLD, 0.4)]
    assert [execute_action(simulator, *decision).quantity for decision in decisions] == [
        100,
        0,
        -150,
        50,
    ]


def test_es_contract_gains_its_multiplier_per_point():
    bars = make_bars([5000, 5000], [5000, 5001])
    simulator = make_simulator(bars, market="futures", balance=300_000.0, fee=5 / 250_000)
    fill_order(simulator, 1)
    assert simulator["equity"] - 300_000 == pytest.approx(45)


@pytest.mark.parametrize(
    ("lots", "column", "safe_price", "trigger_price"),
    [(1000, "low", 90_361.46, 90_361.45), (-1000, "high", 109_561.74, 109_561.75)],
)
def test_intrabar_liquidation_triggers_at_maintenance_margin(
    lots, column, safe_price, trigger_price
):
    bars = make_bars([100_000] * 3, **{column: [100_000, safe_price, trigger_price - lots / 100]})
    simulator = make_simulator(bars, market="perpetual", leverage=10.0, balance=10_000.0)
    assert not fill_order(simulator, lots).liquidated
    assert fill_order(simulator, 0).liquidated
    assert simulator["position"] == 0
    assert simulator["equity"] == pytest.approx(10_000 - abs(trigger_price - 100_000), abs=0.01)


def test_gap_past_maintenance_margin_is_liquidated_at_the_open():
    bars = make_bars([100_000, 100_000, 88_000], [100_000, 100_000, 99_000])
    simulator = make_simulator(bars, market="perpetual", leverage=10.0, balance=10_000.0)
    fill_order(simulator, 1000)
    account = fill_order(simulator, 0)
    assert (account.liquidated, account.price, simulator["equity"]) == (True, 88_000, -2000)


def test_funding_is_charged_on_the_position_at_payment_time():
    bars = make_bars([100] * 5, freq="4h")
    payment_times = pd.DatetimeIndex(["2022-01-03 00:00", "2022-01-03 08:00", "2022-01-03 16:00"])
    bars = add_funding(bars, pd.Series([0.5, 0.01, 0.02], payment_times), range(5))
    simulator = make_simulator(bars, market="perpetual", lot=1.0)
    assert [fill_order(simulator, lots).carry for lots in (2, -5, 0, 3)] == pytest.approx(
        [2, 0, -6, 0]
    )


def test_minimum_equity_closes_an_account_except_for_buy_and_hold():
    bars = make_bars([100, 100, 15, 15, 100])
    simulator = make_simulator(bars)
    assert [fill_order(simulator, 10).quantity for _ in range(4)] == [10, 0, -10, 0]
    ledger = simulate_buy_and_hold(simulator.market_data, simulator.settings.account, range(5))
    assert ledger.equity.iloc[-1] == 1000


def make_training_accounts(bars, segment_count, drift=0.0, shrunk_drift=0.0, forecast_rms=0.0):
    settings = Settings(**ZERO_COSTS, balance=1000.0, segments=segment_count, risk_aversion=0.5)
    market_features = MarketFeatures(
        make_simulator(bars).market_data, np.zeros((len(bars), 24)), np.array([0.1]), 1.0
    )
    selection = FeatureSelection(
        None, 0.0, forecast_rms, np.array([drift]), np.array([shrunk_drift]), None
    )
    return TrainingAccounts(
        SingleTrainingData(market_features, (range(1),), selection),
        settings,
        np.random.default_rng(0),
    )


def test_reward_is_measured_from_fill_price_not_previous_close():
    accounts = make_training_accounts(make_bars([100, 200, 210, 210], [100, 150, 210, 210]), 1)
    assert accounts.compute_reward(accounts.step(np.array([BUY]), np.ones(1))) == pytest.approx(
        0.05 / 0.1
    )


def test_excess_drift_and_risk_penalty_affect_reward_but_not_equity():
    accounts = make_training_accounts(
        make_bars([100, 100, 110, 110]), 2, drift=0.5, shrunk_drift=0.2, forecast_rms=0.12
    )
    rewards = accounts.compute_reward(accounts.step(np.array([BUY, SELL]), np.ones(2)))
    assert rewards == pytest.approx([1 - 0.3 - 0.06, -1 + 0.3 - 0.06])
    assert accounts.simulator.compute_next_open_equity() == pytest.approx([1100, 900])


def test_concatenated_codes_keep_their_instrument_rules():
    zero_fee_simulator = make_simulator(make_bars([10, 10, 11]))
    fee_simulator = make_simulator(make_bars([100, 100, 90]), fee=0.01, lot=2.0)
    combined_simulator = Simulator(
        MarketData.from_parts([zero_fee_simulator.market_data, fee_simulator.market_data]),
        zero_fee_simulator.settings.account,
        np.array([0, 3]),
    )
    for simulator in (zero_fee_simulator, fee_simulator, combined_simulator):
        simulator.step_many(np.full((2, len(simulator)), BUY), np.full((2, len(simulator)), 0.5))
    assert (
        combined_simulator["equity"].tolist()
        == [zero_fee_simulator["equity"][0], fee_simulator["equity"][0]]
        == [1050, 956]
    )


def test_unknown_futures_multiplier_raises_user_error():
    assert choose_instrument("CL=F", "futures", Settings().account).multiplier == 1000
    with pytest.raises(UserError, match="--multiplier"):
        choose_instrument("ZZ=F", "futures", Settings().account)


PRICES = st.floats(1, 500) | st.floats(-50, -1) | st.just(0.0)
COST_RATES = st.floats(0, 0.01)


@given(
    st.lists(
        st.tuples(
            PRICES,
            PRICES,
            st.floats(-0.003, 0.003),
            st.booleans(),
            st.floats(1, 1e6),
            st.booleans(),
        ),
        min_size=3,
        max_size=25,
    ),
    st.fixed_dictionaries(
        dict.fromkeys(("fee", "tax", "slippage", "borrow"), COST_RATES)
        | {
            "leverage": st.floats(0.5, 10),
            "multiplier": st.sampled_from([1.0, 50.0]),
            "impact": st.floats(0, 2),
            "lot": st.sampled_from([1.0, 0.001]),
            "orders": st.sampled_from(["target", "increment"]),
        }
    ),
    st.integers(0, 1000),
)
def test_ledger_satisfies_equity_identity_for_any_prices_and_orders(rows, rules, seed):
    opens, closes, funding_rates, is_halted, traded_volumes, is_roll = map(
        list, zip(*rows, strict=True)
    )
    bars = make_bars(
        opens, closes, funding=funding_rates, halted=is_halted, traded=traded_volumes, roll=is_roll
    )
    simulator = make_simulator(bars, market="futures", balance=1e6, **rules)
    strategy = RandomStrategy(np.random.default_rng(seed))
    ledger = simulate_ledger(
        simulator.market_data, simulator.settings.account, range(len(rows)), strategy
    )
    ledger = ledger[~ledger.liquidated.cummax()]
    assert_equity_identity(ledger, rules["multiplier"])
    np.testing.assert_allclose(ledger.quantity.cumsum(), ledger.position, atol=1e-6)
    lots = ledger.position / rules["lot"]
    np.testing.assert_allclose(lots, lots.round(), atol=1e-3)
    is_increased = ledger.position.abs() > ledger.position.shift().abs()
    assert (ledger.exposure[is_increased].abs() <= rules["leverage"] * (1 + 1e-6)).all()


@given(
    st.lists(st.tuples(st.floats(50, 150), st.integers(-9, 9)), min_size=2, max_size=20),
    st.sampled_from(["fee", "tax", "slippage", "borrow"]),
    COST_RATES,
    COST_RATES,
)
def test_cash_matches_fills_and_higher_costs_never_raise_equity(
    rows, cost_name, rate, rate_increase
):
    bars = make_bars([price for price, _ in rows])
    equities = []
    for cost_rate in (rate, rate + rate_increase):
        simulator = make_simulator(bars, balance=1e6, **{cost_name: cost_rate})
        cash = 1e6
        for _, lots in rows[1:]:
            account = fill_order(simulator, lots)
            assert account.quantity == lots
            cash -= (lots * account.price + account.cost + account.carry).item()
        assert simulator["cash"] == pytest.approx(cash)
        equities.append(simulator["equity"])
    assert equities[1] <= equities[0] + 1e-6
