"""--delay, --rebalance and --max_turnover in backtests, of a portfolio and of one code."""

import tomllib
from dataclasses import replace

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import a3c_trader as at
from a3c_trader.backtesting.allocation import build_score_strategy
from a3c_trader.backtesting.ledger import simulate_ledger
from a3c_trader.backtesting.order_limits import (
    compute_allowance,
    compute_stateless_allowances,
    limit_delayed_order,
)
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio, simulate_random_portfolios
from a3c_trader.backtesting.schedule import compute_rebalance_mask
from a3c_trader.backtesting.strategies import RandomStrategy
from a3c_trader.settings import Settings
from a3c_trader.settings.execution import ExecutionSettings
from a3c_trader.settings.resolve import parse_values, to_toml
from a3c_trader.utils import UserError
from benchmarks.make_universe import make_universe
from tests.helpers import ZERO_COSTS, make_market_data, make_synthetic_bars
from tests.portfolio_tables import (
    ALL_DAYS,
    WEEKDAYS,
    backtest_weights,
    list_fills,
    make_table,
    set_prices,
)
from tests.test_portfolio_properties import assert_later_bars_change_nothing
from tests.test_portfolio_simulator import make_long_table, make_panel
from tests.universe_strategies import universes

SESSION_HOURS = pd.date_range("2023-01-02", "2023-03-01", freq="h")
SESSION_HOURS = SESSION_HOURS[(SESSION_HOURS.day_of_week < 5) & SESSION_HOURS.hour.isin(range(7))]


@pytest.mark.parametrize(
    ("value", "expected"), [(5, 5), ("5", 5), (5.0, 5), ("Weekly", "weekly"), ("monthly",) * 2]
)
def test_rebalance_survives_keywords_and_toml(value, expected):
    settings = Settings.from_values(parse_values({"rebalance": value}))
    reloaded = Settings.from_values(parse_values(tomllib.loads(to_toml(settings))))
    assert (
        repr(settings.execution.rebalance) == repr(reloaded.execution.rebalance) == repr(expected)
    )


@pytest.mark.parametrize("value", [0, -1, 2.5, "daily", "1e400", True])
def test_invalid_rebalance_is_rejected(value):
    with pytest.raises(UserError, match="rebalance"):
        Settings.from_values(parse_values({"rebalance": value}))


@pytest.mark.parametrize(
    ("rebalance", "expected_days"),
    [("weekly", [22, 30, 5]), (5, [22, 30, 5]), ("monthly", [22, 1]), (10, [22, 30])],
)
def test_rebalance_is_first_bar_of_each_period(rebalance, expected_days):
    dates = pd.bdate_range("2023-05-22", "2023-06-09").drop("2023-05-29")  # a holiday
    assert dates[compute_rebalance_mask(dates, rebalance)].day.tolist() == expected_days


@pytest.mark.parametrize("dates", [WEEKDAYS, ALL_DAYS, SESSION_HOURS, ALL_DAYS[::7]])
@given(st.integers(2, 12), st.integers(0, 10), st.integers(30, 44))
def test_schedule_has_its_period_wherever_bars_start_or_end(dates, period, start, stop):
    mask = compute_rebalance_mask(dates, period)
    assert set(np.diff(np.flatnonzero(mask[8:]))) == {period}
    part = compute_rebalance_mask(dates[start:stop], period)
    np.testing.assert_array_equal(part[15:], mask[start + 15 : stop])


@pytest.mark.parametrize(
    ("order", "base", "position", "expected"),
    [(-10, 10, 10, -10), (-10, 10, 4, -4), (-25, 10, 0, -15), (10, -10, 0, 0), (5, 10, 0, 5)],
)
def test_delayed_order_closes_only_what_is_held(order, base, position, expected):
    assert limit_delayed_order(order, base, position) == expected


def test_allowance_is_limited_since_opening_and_over_last_year():
    years = np.array([0, 0.5, 2.5, 2.9, 3])
    totals = np.array([0, 1, 1, 4, 4.5])
    assert compute_allowance(years[:2], totals[:2], 0.25, False, 4) == 4 * 0.5 - 1.25
    assert compute_allowance(years, totals, 0.25, False, 4) == 4 - 3.75
    assert compute_allowance(years[:1], totals[:1], 0, True, 4) > 1e6
    assert compute_allowance(years[:1], totals[:1], 0, False, 4) == 0


def test_stateless_allowances_add_up_to_budget():
    dates = pd.bdate_range("2010-01-01", "2020-01-01")
    execution = ExecutionSettings(rebalance="weekly", max_turnover=6.0)
    allowances = compute_stateless_allowances(dates, execution, unit=0.25)
    assert set(allowances) == {0, 0.25}
    assert set(dates[allowances > 0].day_of_week) == {0}
    assert allowances.sum() == pytest.approx(60, abs=0.5)


def test_delayed_order_is_sized_at_its_close_and_is_not_repeated():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-06", 125)
    rows = {date: {"AAA": 0.5} for date in WEEKDAYS[WEEKDAYS >= "2023-06-05"]}
    result = backtest_weights(table, rows, delay=2, band=0.5)
    assert list_fills(result) == [("06-08", "AAA", 500, 125)]


def test_split_restates_queued_orders():
    table = make_table("AAA", "BBB")
    table = set_prices(set_prices(table, "AAA", "2023-06-06", 50), "AAA", "2023-06-13", 10)
    rows = {"2023-06-05": {"AAA": 0.5}, "2023-06-12": {"AAA": 0}}
    result = backtest_weights(table, rows, delay=2, split=["20230606:2:AAA", "20230613:5:AAA"])
    assert list_fills(result) == [
        ("06-08", "AAA", 1000, 50),
        ("06-13", "AAA", 4000, 0),
        ("06-15", "AAA", -5000, 10),
    ]


def test_stop_cancels_queued_exit_of_derivative():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-13", 80)
    rows = {"2023-06-05": {"AAA": 0.5}, "2023-06-12": {"AAA": 0}}
    result = backtest_weights(table, rows, delay=2, stop_loss=0.1, market="futures", multiplier=1)
    assert list_fills(result) == [("06-08", "AAA", 500, 100), ("06-13", "AAA", -500, 80)]


def test_weights_and_blocked_orders_wait_for_next_rebalance():
    table = make_table("AAA", "BBB")
    table.loc[(table.code == "BBB") & (table.date == "2023-06-13"), "volume"] = 0
    result = backtest_weights(table, {"2023-06-07": {"AAA": 0.5, "BBB": 0.2}}, rebalance="weekly")
    assert list_fills(result) == [("06-13", "AAA", 500, 100), ("06-20", "BBB", 200, 100)]


def test_order_waits_for_its_closed_market():
    table = pd.concat([make_table("AAA"), make_table("BBB", dates=ALL_DAYS)])
    result = backtest_weights(table, {"2023-06-20": {"AAA": 0.5}}, rebalance="monthly")
    assert list_fills(result) == [("07-03", "AAA", 500, 100)]  # ordered on Saturday, July 1


def test_forced_sale_does_not_wait_for_rebalance(tmp_path):
    members = tmp_path / "members.csv"
    members.write_text("code,start,end\nAAA,2023-01-02,2023-06-14\nBBB,2023-01-02,2023-10-31\n")
    rows = {"2023-06-01": {"AAA": 0.5}}
    flags = {"rebalance": "monthly", "delay": 1, "max_turnover": 0.1, "members": members}
    result = backtest_weights(make_table("AAA", "BBB"), rows, **flags)
    assert list_fills(result) == [("06-05", "AAA", 500, 100), ("06-19", "AAA", -500, 100)]


def test_budget_admits_best_entry_for_worst_exit():
    table = make_long_table(**{f"A{index:02}": [10] * 60 for index in range(40)})
    panel = make_panel(table, **ZERO_COSTS, balance=1e4, positions=20, max_turnover=10)
    scores = np.tile(np.arange(40.0), (60, 1))
    scores[1:] *= -1
    fills = simulate_portfolio(panel, build_score_strategy(panel, scores)).build_fill_table()[20:]
    # The opening purchase and one swap are 1.1 times the equity, which accrues in 40.2 days.
    assert fills.code[:4].tolist() == ["A39", "A00", "A38", "A01"]
    assert fills.date[:4].dt.day.tolist() == [15, 15, 17, 17]


@pytest.fixture(scope="module")
def noisy_panel():
    panel = make_panel(make_universe(40, 400), 100, positions=8, balance=1e6)
    return panel, np.random.default_rng(0).normal(size=panel.bar_indices.shape)


def test_queue_without_delay_matches_immediate_fills(noisy_panel):
    panel, scores = noisy_panel
    queued_panel = replace(panel, execution=ExecutionSettings(max_turnover=1e5))
    expected, actual = (
        simulate_portfolio(each, build_score_strategy(each, scores)).build_fill_table()
        for each in (panel, queued_panel)
    )
    pd.testing.assert_frame_equal(
        *(fills.sort_values(["date", "code"], ignore_index=True) for fills in (actual, expected))
    )


@pytest.mark.parametrize("flags", [{"delay": 1}, {"delay": 2, "rebalance": "weekly"}])
def test_budget_is_kept_and_random_baseline_copies_turnover(noisy_panel, flags):
    panel, scores = noisy_panel
    panel = replace(panel, execution=ExecutionSettings(max_turnover=6.0, **flags))
    strategy = build_score_strategy(panel, scores)
    simulation = simulate_portfolio(panel, strategy)
    columns = simulation.compute_ledger_columns()
    years = (panel.dates[-1] - panel.dates[0]).days / 365.25
    assert 5.3 < columns["turnover"].sum() / years <= 6
    assert np.median(columns["positions"]) == 8 and np.median(columns["exposure"]) > 0.95
    random = simulate_random_portfolios(simulation, strategy.sizer, 5, np.random.default_rng(0))
    random_turnover = random.compute_ledger_columns()["turnover"].mean()
    # A random account also replaces its own codes that leave the constituents.
    assert 0.95 < random_turnover / columns["turnover"].mean() < 1.25


def test_later_bars_change_no_queued_order():
    table = make_universe(20, 200)
    dates = np.sort(table.date.unique())
    fills = []
    for part in (table, table[table.date <= dates[160]]):
        panel = make_panel(
            part, 100, positions=5, balance=1e6, delay=2, rebalance=3, max_turnover=20
        )
        scores = -np.diff(panel.closes, axis=0, prepend=np.nan)
        fills.append(
            simulate_portfolio(panel, build_score_strategy(panel, scores)).build_fill_table()
        )
    assert len(fills[1]) > 20
    pd.testing.assert_frame_equal(fills[0][fills[0].date <= dates[160]], fills[1])


@pytest.mark.slow
@hypothesis.settings(max_examples=4)
@given(universes(), st.integers(70, 185), st.integers(1, 3), st.sampled_from([1, 4, "weekly"]))
def test_queue_is_causal_through_halts_and_delistings(universe, cut_index, delay, rebalance):
    table, flags = universe
    execution = {"delay": delay, "rebalance": rebalance, "max_turnover": 12}
    assert_later_bars_change_nothing((table, flags | execution), cut_index)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"delay": 2, "stop_loss": 0.02},
        {"delay": 1, "rebalance": "weekly"},
        {"delay": 1, "max_turnover": 10},
    ],
)
def test_one_code_matches_one_column_portfolio(flags):
    table = make_universe(1, 400, churn=0).drop(columns="code")
    close = table.set_index("date").close
    weights = 0.9 * (close > close.rolling(5).mean())
    flags = flags | {"holdout": 0.5, "band": 0}
    single = at.backtest(weights, table, **flags)
    portfolio = at.backtest(weights.to_frame("A"), {"A": table}, portfolio=True, **flags)
    assert len(portfolio.fills) > 20
    columns = ["cash", "equity", "cost"]
    np.testing.assert_allclose(portfolio.ledger[columns], single.ledger[columns], rtol=1e-9)
    for result in (single, portfolio):
        for name in ("agent", "monkeys"):
            assert result.summary[name]["turnover"] < 1.05 * flags.get("max_turnover", np.inf)


@pytest.mark.slow
def test_one_code_trades_only_on_schedule():
    settings = Settings(delay=2, rebalance="weekly", balance=1e6)
    bars = make_synthetic_bars("noise", 200)
    bars.index = pd.bdate_range("2023-01-02", periods=200)
    strategy = RandomStrategy(np.random.default_rng(0))
    market_data = make_market_data(bars, settings)
    ledger = simulate_ledger(
        market_data, settings.account, range(5, 200), strategy, execution=settings.execution
    )
    assert set(ledger.date[ledger.quantity != 0].dt.day_name()) == {"Thursday"}


def test_trading_environment_rejects_execution_flags():
    from a3c_trader.tasks.trading_env import TradingEnv

    with pytest.raises(UserError, match="does not support --delay 1 --rebalance weekly"):
        TradingEnv(prices=make_table("AAA"), delay=1, rebalance="weekly")
