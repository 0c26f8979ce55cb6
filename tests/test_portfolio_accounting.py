"""What a portfolio books: corporate actions, delistings, funding, calendars and shortfalls."""

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.backtesting.allocation import build_actor_strategy
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator
from a3c_trader.backtesting.signals import build_baseline_signals
from a3c_trader.training.panel_dataset import PanelDataset
from benchmarks.make_universe import make_universe
from tests.helpers import ZERO_COSTS, resolve_universe_call
from tests.portfolio_tables import (
    ALL_DAYS,
    WEEKDAYS,
    backtest_weights,
    list_fills,
    make_table,
    set_prices,
)
from tests.test_portfolio_simulator import fill_orders, make_long_table, make_panel


def get_return(result, column, date):
    return result.ledger.set_index("date")[column].pct_change()[date]


@pytest.mark.parametrize(
    ("column", "value", "price", "expected_quantity", "expected_cash"),
    [("dividends", 30, 70, 500, 65_000), ("stock_splits", 1.04, 100 / 1.04, 520, 50_000)],
)
def test_stated_action_decides_between_cash_and_shares(
    column, value, price, expected_quantity, expected_cash
):
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-15", price)
    table[column] = value * ((table.code == "AAA") & (table.date == "2023-06-15"))
    result = backtest_weights(table, {"2023-06-05": {"AAA": 0.5}})
    assert result.holdings.quantity.tolist() == [expected_quantity]
    assert result.ledger.cash.iloc[-1] == pytest.approx(expected_cash)
    np.testing.assert_allclose(result.ledger[["equity", "benchmark"]], 100_000)


def test_bonus_shares_are_not_sold_before_they_are_listed():
    table = make_long_table(AAA=[90, 90, 60, 60, 30, 30], BBB=[5] * 6)
    table["adj_close"] = table.close.mask(table.close == 90, 60)
    panel = make_panel(table, **ZERO_COSTS, balance=1000, stop_loss=0.2)
    panel.market_data.bars["unlisted"][panel.bar_indices[2:5, 0]] = True
    simulator = PortfolioSimulator(panel)
    lots = []
    for order_lots in (10, 0, -15, 0, 0):  # the fourth bar gaps past the stop
        fill_orders(simulator, AAA=order_lots)
        lots.append(simulator.lots[0, 0])
    assert lots == [10, 15, 5, 5, 0]


@pytest.mark.parametrize("missing_count", [0, 15, 70])
def test_bankruptcy_is_a_total_loss(missing_count):
    table = make_table("AAA", "BBB")
    last_date = WEEKDAYS[120 + missing_count]
    table = table[(table.code != "AAA") | (table.date < WEEKDAYS[120]) | (table.date == last_date)]
    table = set_prices(table, "AAA", last_date, 0)
    result = backtest_weights(table, {"2023-06-05": {"AAA": 0.5, "BBB": 0.5}})
    assert result.ledger[["equity", "benchmark"]].iloc[-1].tolist() == pytest.approx([50_000] * 2)
    assert result.holdings.code.tolist() == ["BBB"]
    assert result.trades.query("code == 'AAA'")[["quantity", "return"]].iloc[-1].tolist() == [
        500,
        -1,
    ]
    settings, universe = resolve_universe_call(table)
    rows = range(100, universe.rows.stop)
    dataset = PanelDataset.from_universe(universe, rows, settings, (), training_stop=rows.stop)
    (sample,) = np.intersect1d(
        dataset.select_samples(range(118, 119)), np.flatnonzero(dataset.code_indices == 0)
    )
    assert dataset.returns[sample, :3].tolist() == [-1, -1, -1]


def test_bankruptcy_cancels_a_sale_but_not_a_purchase():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-15", 0)
    table = table[(table.code != "AAA") | (table.date <= "2023-06-15")]
    for rows in ({"2023-06-05": 0.5, "2023-06-14": 0}, {"2023-06-14": 0.5}):
        result = backtest_weights(table, {date: {"AAA": weight} for date, weight in rows.items()})
        assert result.ledger.equity.iloc[-1] == pytest.approx(50_000)


def test_reuse_of_a_bankrupt_ticker_changes_no_fill():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-15", 0)
    table = set_prices(table, "AAA", "2023-08-01", 100)
    is_before_reuse = (table.code != "AAA") | (table.date <= "2023-06-15")
    for is_kept in (is_before_reuse, is_before_reuse | (table.date >= "2023-08-01")):
        result = backtest_weights(table[is_kept], {"2023-06-14": {"AAA": 0.5}})
        assert list_fills(result) == [("06-15", "AAA", 500, 100), ("06-16", "AAA", -500, 0)]
        assert result.ledger[["equity", "benchmark"]].iloc[-1].tolist() == [50_000] * 2


@pytest.mark.parametrize(
    ("halt_length", "has_rows"), [(5, False), (15, False), (60, False), (15, True), (80, True)]
)
def test_account_and_benchmark_bear_a_crash_after_a_halt(halt_length, has_rows):
    resumption_date = WEEKDAYS[120 + halt_length]
    table = set_prices(make_table("AAA", "BBB"), "AAA", resumption_date, 10)
    is_halted = (table.code == "AAA") & table.date.isin(WEEKDAYS[120 : 120 + halt_length])
    table = table.assign(volume=table.volume * ~is_halted)[has_rows | ~is_halted]
    result = backtest_weights(table, {"2023-06-05": {"AAA": 0.5, "BBB": 0.5}}, adjusted=True)
    for column in ("equity", "benchmark"):
        assert get_return(result, column, resumption_date) == pytest.approx(-0.45)
    assert result.holdings.quantity.tolist() == [500, 500]
    assert result.trades.profit.sum() == pytest.approx(-45_000)
    assert len(result.fills) == (2 if has_rows or halt_length < 10 else 4)


def test_training_return_stops_at_the_end_of_its_split():
    table = set_prices(make_table("AAA", "BBB"), "AAA", WEEKDAYS[150], 10)
    table = table[(table.code != "AAA") | ~table.date.isin(WEEKDAYS[120:150])]
    settings, universe = resolve_universe_call(table, adjusted=True)
    for training_stop, expected in ((140, 0), (160, -0.9)):
        dataset = PanelDataset.from_universe(
            universe, range(200), settings, (), training_stop=training_stop
        )
        sample = dataset.select_samples(range(118, 119))[0]
        assert dataset.returns[sample, 0] == pytest.approx(expected)


@pytest.mark.parametrize("new_price", [60, 170])
def test_reused_ticker_does_not_reach_the_old_holder(new_price):
    table = set_prices(make_table("AAA", "BBB"), "AAA", WEEKDAYS[181], new_price)
    table = table[(table.code != "AAA") | ~table.date.isin(WEEKDAYS[120:181])]
    result = backtest_weights(table, {"2023-06-05": {"AAA": 1}})
    assert list_fills(result)[1:] == [(f"{WEEKDAYS[129]:%m-%d}", "AAA", -1000, 100)]
    np.testing.assert_allclose(result.ledger[["equity", "benchmark"]], 100_000)


@pytest.mark.parametrize(
    ("missing_count", "new_name", "expected_equity"),
    [(20, "New Software", 100_000), (80, "Old Mining", 60_000)],
)
def test_company_name_tells_a_reuse_from_a_halt(missing_count, new_name, expected_equity):
    table = set_prices(make_table("AAA", "BBB"), "AAA", WEEKDAYS[120], 60)
    table["name"] = np.where(table.close == 60, new_name, "Old Mining")
    table = table[(table.code != "AAA") | ~table.date.isin(WEEKDAYS[120 : 120 + missing_count])]
    result = backtest_weights(table, {"2023-06-05": {"AAA": 1}})
    assert result.ledger.equity.iloc[-1] == pytest.approx(expected_equity)


def test_intraday_gap_of_many_bars_is_no_delisting():
    times = pd.date_range("2023-01-02", periods=600, freq="5min")
    table = make_table("AAA", "BBB", dates=times)
    table = table[(table.code != "AAA") | ~table.date.isin(times[200:400])]
    universe = at.load_prices(table, portfolio=True)
    assert not universe.listings.get_delisted_mask(range(600), [0]).any()


def test_benchmark_of_perpetuals_pays_funding():
    table = make_universe(1, 400, churn=0, drift=0).assign(code="BTCUSDT", funding=-0.003)
    universe = at.load_prices(table, portfolio=True, market="perpetual")
    weights = pd.DataFrame(0.3, universe.dates, universe.codes)
    summary = at.backtest(weights, universe, **ZERO_COSTS).summary
    assert summary["beta"] > 0.5
    assert abs(summary["alpha"]) < 0.03  # the funding is 0.3 * 0.003 * 252 = 23% a year


@pytest.mark.parametrize("coin", ["BTC-USD", "COIN"])
@pytest.mark.parametrize("signal", ["weights", "scores"])
def test_order_fills_at_the_next_open_of_its_own_market(coin, signal):
    sessions = WEEKDAYS.drop("2023-06-12")  # a Monday holiday
    shares = set_prices(make_table("AAA", "BBB", dates=sessions), "AAA", "2023-06-14", 110)
    table = pd.concat([shares, make_table(coin, dates=ALL_DAYS)])
    result = backtest_weights(table, {"2023-06-09": {"AAA": 1}}, signal=signal)
    assert list_fills(result) == [("06-13", "AAA", 1000, 100)]


def test_blank_for_a_closed_market_repeats_the_last_weight():
    table = pd.concat([make_table("AAA"), make_table("BTC-USD", dates=ALL_DAYS)])
    rows = {"2023-06-09": {"AAA": 0.5}, "2023-06-10": {"BTC-USD": 0}, "2023-06-11": {"BTC-USD": 0}}
    assert list_fills(backtest_weights(table, rows)) == [("06-12", "AAA", 500, 100)]


@pytest.mark.parametrize("other_codes", [(), ("BBB",)])
def test_delisting_counts_the_sessions_of_its_own_market(other_codes):
    table = pd.concat([make_table("AAA", *other_codes), make_table("BTC-USD", dates=ALL_DAYS)])
    table = table[(table.code != "AAA") | (table.date <= "2023-06-16")]
    result = backtest_weights(table, {"2023-06-05": {"AAA": 1}})
    assert list_fills(result)[1:] == [("06-30", "AAA", -1000, 100)]
    members = at.load_prices(table, portfolio=True).get_membership_intervals()
    assert members.end[0] == pd.Timestamp("2023-06-29")


def test_actor_order_waits_for_a_holiday_of_one_futures_contract():
    table = make_universe(2, 120, churn=0)
    dates = table.date.unique()
    table = table[(table.code != "S0000X") | (table.date != dates[101])]
    panel = make_panel(table, 100, market="futures", multiplier=1, balance=1e6)
    action_values = np.ones((20, 2, 2, 2))
    action_values[:, :, 0, 0] = 0
    fills = simulate_portfolio(panel, build_actor_strategy(panel, action_values)).build_fill_table()
    assert fills.groupby("code").date.first().tolist() == [dates[102], dates[101]]


@pytest.mark.parametrize(
    ("open_price", "balance", "expected"), [(125, 1e5, [200] * 4), (101, 800, [2, 2, 2, 1])]
)
def test_cash_shortfall_is_shared_pro_rata(open_price, balance, expected):
    codes = "AAA", "BBB", "CCC", "DDD"
    table = make_table(*codes)
    for code in codes:
        table = set_prices(table, code, "2023-06-06", open_price)
    result = backtest_weights(table, {"2023-06-05": dict.fromkeys(codes, 0.25)}, balance=balance)
    assert result.fills.quantity.tolist() == expected


def test_fallback_sample_is_independent_of_costs_and_is_kept():
    table = make_universe(40, 150, churn=0)
    selections = []
    for liquidity in (table.code.rank(method="dense"), 41 - table.code.rank(method="dense")):
        settings, universe = resolve_universe_call(
            table.assign(volume=1e4 * liquidity), balance=1e5
        )
        panel = MarketPanel.from_universe(universe, range(100, 150), settings)
        action_values = build_baseline_signals(panel, panel.rows, 2).action_values
        simulation = simulate_portfolio(panel, build_actor_strategy(panel, action_values, True))
        selections.append(simulation.build_fill_table().code.tolist())
    assert selections[0] == selections[1] and len(selections[0]) == 8


def test_account_at_its_loss_limit_says_so():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-06-15", 15)
    exposure = pd.Series([1], pd.DatetimeIndex(["2023-06-05"]))
    bars = table[table.code == "AAA"].drop(columns="code")
    for result in (
        backtest_weights(table, {"2023-06-05": {"AAA": 1}}, adjusted=True),
        at.backtest(exposure, bars, holdout="2023-06-01", adjusted=True),
    ):
        assert result.summary["closed_on"] == "2023-06-15"
        assert "loss limit of 80% on 2023-06-15" in str(result)
    assert (
        "closed_on"
        not in backtest_weights(table, {"2023-06-05": {"BBB": 1}}, adjusted=True).summary
    )


def test_decile_axis_is_readable_for_equal_scores():
    universe = at.load_prices(make_universe(6, 150, churn=0), portfolio=True)
    figure = at.backtest(universe.membership / 6, universe).plot()
    assert figure.axes[-1].get_ylim() == (-0.01, 0.01)
