"""The portfolio simulator: fills, corporate actions, margin and position sizing."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import a3c_trader as at
from a3c_trader.backtesting.allocation import build_actor_strategy, build_score_strategy
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import (
    ReplayTargetsStrategy,
    generate_random_targets,
    simulate_portfolio,
    simulate_random_portfolios,
)
from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator, Targets
from a3c_trader.evaluation.round_trips import compute_round_trips
from benchmarks.make_universe import make_universe
from tests.helpers import ZERO_COSTS, fill_order, make_simulator, resolve_universe_call


def make_panel(table, first_row=0, **flags):
    run_settings, universe = resolve_universe_call(table, **{"adjusted": True} | flags)
    return MarketPanel.from_universe(universe, range(first_row, universe.rows.stop), run_settings)


def make_long_table(**closes):
    """Return a long table of `closes` by code, with open = close. None omits that date's bar."""
    table = pd.DataFrame(closes, dtype=float)
    table.index = pd.bdate_range("2022-01-03", periods=len(table), name="date")
    table = table.rename_axis(columns="code").stack().dropna().rename("close").reset_index()
    return table.assign(open=table.close, high=table.close * 1.001, low=table.close * 0.999)


def fill_orders(simulator, **lots):
    """Advance one bar with an order of `lots` for each code, and return the account."""
    code_indices = np.searchsorted(simulator.panel.codes, list(lots)).astype(int)
    positions, position_indices = simulator.build_positions(
        np.zeros(len(code_indices), int), code_indices
    )
    positions["order"][position_indices] = list(lots.values())
    simulator.fill_orders(positions)
    return simulator.accounts[0]


def simulate_random_orders(panel, seed):
    """Simulate random orders on `panel`, many of which exceed the buying power."""
    rng = np.random.default_rng(seed)
    targets = (Targets.from_codes(rng.permutation(len(panel.columns))) for _ in itertools.count())

    def sample_orders(_, positions, *__):
        lots = np.round(rng.normal(size=len(positions)) * 10 ** rng.uniform(0, 4))
        return np.where(rng.random(len(positions)) < 0.2, -positions["lots"], lots)

    return simulate_portfolio(panel, ReplayTargetsStrategy(targets, sample_orders))


def test_sale_proceeds_fund_a_purchase_at_the_same_open():
    table = make_long_table(AAA=[10, 10, 12, 12], BBB=[50, 50, 40, 44])
    simulator = PortfolioSimulator(
        make_panel(table, **ZERO_COSTS | {"balance": 1000, "fee": 0.01, "tax": 0.02})
    )
    assert fill_orders(simulator, AAA=99)["cash"] == pytest.approx(1000 - 990 - 9.9)
    account = fill_orders(simulator, BBB=100, AAA=-99)  # 1,188 less 3% costs buys 28 at 40.40
    assert simulator.lots.tolist() == [[0, 28]]
    assert account["cash"] == pytest.approx(0.1 + 1188 * 0.97 - 28 * 40.4)
    assert fill_orders(simulator)["equity"] == pytest.approx(
        0.1 + 1188 * 0.97 - 28 * 40.4 + 28 * 44
    )


def test_halted_code_is_not_filled_and_delisted_code_is_sold_at_last_close():
    table = make_long_table(AAA=[10, 10, None, 8, *[None] * 12], BBB=[5] * 16)
    simulator = PortfolioSimulator(make_panel(table, **ZERO_COSTS | {"balance": 1000, "tax": 0.1}))
    fill_orders(simulator, AAA=50)
    assert fill_orders(simulator, AAA=-50)["equity"] == 1000
    assert fill_orders(simulator)["equity"] == 900
    position_counts = [fill_orders(simulator)["positions"] for _ in range(12)]
    assert position_counts == [1] * 9 + [0] * 3
    assert simulator.accounts["cash"] == pytest.approx(500 + 400 * 0.9)


def test_split_adjusts_lots_and_dividend_adjusts_cash():
    table = make_long_table(AAA=[90, 90, 60, 60, 57], BBB=[5] * 5)
    adjusted_closes = table.close.mask(table.code == "AAA", 57.0)
    simulator = PortfolioSimulator(
        make_panel(table.assign(adj_close=adjusted_closes), **ZERO_COSTS | {"balance": 1000})
    )
    fill_orders(simulator, AAA=11)
    account = fill_orders(simulator)  # a 3-for-2 split, with cash in lieu of half a share
    assert (simulator.lots[0, 0], account["cash"], account["equity"]) == pytest.approx(
        (16, 40, 1000)
    )
    fill_orders(simulator)
    account = fill_orders(simulator)
    assert (simulator.lots[0, 0], account["cash"], account["carry"]) == pytest.approx((16, 88, -48))


def test_futures_positions_are_cross_margined():
    table = make_long_table(AAA=[100, 100, 100, 91.9], BBB=[100, 100, 100, 100])
    flags = {"market": "futures", "multiplier": 1, "leverage": 10, "maintenance": 0.05}
    simulator = PortfolioSimulator(make_panel(table, **ZERO_COSTS | {"balance": 1000} | flags))
    fill_orders(simulator, AAA=70, BBB=-70)
    assert simulator.lots.tolist() == [[70, -30]]
    assert not fill_orders(simulator)["liquidated"]
    account = fill_orders(simulator)  # equity of 433 is below the maintenance margin of 472
    assert account["liquidated"] and not simulator.lots.any()
    assert account["equity"] == pytest.approx(1000 - 70 * 8.1)


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.sampled_from(["krx", "stock", "futures"]))
def test_ledger_equity_matches_reconstruction_from_fills_and_bars(seed, market_type):
    rng = np.random.default_rng(seed)
    table = make_universe(5, 70, seed, churn=0.4)
    table = table[rng.random(len(table)) > 0.05]
    table.loc[rng.random(len(table)) < 0.05, "volume"] = 0
    flags = {"market": market_type, "balance": 1e5, "multiplier": 3, "slippage": 0.002, "impact": 1}
    if market_type != "futures":
        table["adj_close"] = table.close
        split_factors = np.where(
            rng.random(len(table)) < 0.03, rng.choice([0.3, 0.98, 2, 7], len(table)), 1
        )
        cumulative_factors = pd.Series(split_factors, table.index).groupby(table.code).cumprod()
        table[["open", "high", "low", "close"]] *= cumulative_factors.to_numpy()[:, None]
    panel = make_panel(table, **flags)
    simulation_log = simulate_random_orders(panel, seed)
    ledger = simulation_log.build_ledger(0).set_index("date")
    fills = simulation_log.build_fill_table()
    assert len(fills) > 10 and (fills.quantity % 1 == 0).all()

    closes = table.pivot(index="date", columns="code", values="close").ffill()
    position_lots = (
        fills.pivot_table("quantity", "date", "code", "sum").reindex_like(closes).fillna(0).cumsum()
    )
    cash_outflows = (3 * fills.quantity * fills.price + fills.cost).groupby(fills.date).sum()
    cash = 1e5 - (cash_outflows.reindex(closes.index, fill_value=0) + ledger.carry).cumsum()
    np.testing.assert_allclose(
        ledger.equity, cash + 3 * (position_lots * closes).sum(axis=1), atol=1e-5
    )
    events = pd.concat([simulation_log.build_carry_table(), fills]).sort_values(
        "date", kind="stable"
    )
    round_trips = compute_round_trips(events, closes.iloc[-1], dict.fromkeys(closes, 3))
    assert round_trips.profit.sum() == pytest.approx(ledger.equity.iloc[-1] - 1e5, abs=1e-5)
    assert ledger.positions.tolist() == (position_lots != 0).sum(axis=1).tolist()
    if market_type != "futures":
        np.testing.assert_allclose(ledger.cash, cash, atol=1e-5)
        assert ledger.cash.min() > -1e-6 and position_lots.min(axis=None) >= 0


@settings(max_examples=25)
@given(
    st.integers(0, 10_000),
    st.sampled_from([("krx", 1), ("stock", 3), ("futures", 20)]),
    st.sampled_from([0, 0.02]),
)
def test_one_code_portfolio_matches_single_simulator(seed, market_and_leverage, stop_fraction):
    market_type, leverage = market_and_leverage
    table = make_universe(1, 90, seed, churn=0)
    table.loc[np.random.default_rng(seed).random(90) < 0.05, "volume"] = 0
    flags = {
        "market": market_type,
        "leverage": leverage,
        "multiplier": 2,
        "balance": 2e4,
        "impact": 1,
    }
    flags |= {"fee": 0.001, "tax": 0.002, "slippage": 0.001, "borrow": 0.1}
    flags |= {"stop_loss": stop_fraction, "take_profit": stop_fraction}
    panel = make_panel(table, **flags)
    simulator = PortfolioSimulator(panel)
    rng = np.random.default_rng(seed)
    single_simulator = make_simulator(
        panel.universe.price_series[0].bars, **flags, long_only=market_type != "futures"
    )
    for _ in range(89):
        lots = np.round(rng.normal() * 10 ** rng.uniform(0, 4))
        actual = fill_orders(simulator, **{panel.codes[0]: lots})
        expected = fill_order(single_simulator, lots)[0]
        for field in ("equity", "cash", "cost", "carry", "liquidated"):
            assert actual[field] == pytest.approx(expected[field], rel=1e-9, abs=1e-7)
        assert simulator.lots[0, 0] == expected["lots"]


def test_one_column_rule_matches_single_code_ledger():
    table = make_universe(1, 400, churn=0).drop(columns="code")
    close = table.set_index("date").close
    target_weights = 0.9 * (close > close.rolling(5).mean())
    single_result = at.backtest(target_weights, table, holdout=0.5)
    portfolio_result = at.backtest(
        target_weights.to_frame("A"), {"A": table}, holdout=0.5, portfolio=True
    )
    assert len(portfolio_result.fills) == single_result.summary["agent"]["trades"] > 20
    columns = ["cash", "equity", "cost"]
    np.testing.assert_allclose(
        portfolio_result.ledger[columns], single_result.ledger[columns], rtol=1e-9
    )


def test_actor_replaces_position_only_if_gain_exceeds_round_trip_cost():
    table = make_long_table(AAA=[10] * 5, BBB=[10] * 5)
    panel = make_panel(
        table, **ZERO_COSTS | {"balance": 1000, "fee": 0.001, "tax": 0.003, "positions": 1}
    )
    action_values = np.zeros((5, 2, 2, 2))
    action_values[:, :, 0, 1] = 0.01  # the actual cost of 0.5% is midway between the 2 cost levels
    action_values[:, 1, 1, 1] = 2 * np.array([-1, 0.0049, 0.0051, -0.0049, 0])
    fills = simulate_portfolio(panel, build_actor_strategy(panel, action_values)).build_fill_table()
    assert fills.code.tolist() == ["AAA", "AAA", "BBB"]
    assert fills.date.dt.day.tolist() == [4, 6, 6]


def test_score_strategy_stays_invested_and_random_baseline_matches_turnover():
    panel = make_panel(make_universe(60, 300), 100, positions=10, balance=1e6)
    strategy = build_score_strategy(
        panel, np.random.default_rng(0).normal(size=panel.bar_indices.shape)
    )
    simulation_log = simulate_portfolio(panel, strategy)
    strategy_columns = simulation_log.compute_ledger_columns()
    assert (
        np.median(strategy_columns["positions"]) == 10
        and strategy_columns["exposure"][1:].mean() > 0.97
    )
    random_columns = simulate_random_portfolios(
        simulation_log, strategy.sizer, 20, np.random.default_rng(1)
    ).compute_ledger_columns()
    assert random_columns["turnover"].mean() == pytest.approx(
        strategy_columns["turnover"].mean(), rel=0.1
    )
    assert len(np.unique(random_columns["equity"][-1])) == 20
    for date_index, targets in enumerate(
        generate_random_targets(panel, simulation_log.targets, 20, np.random.default_rng(1))
    ):
        assert len({*zip(targets.accounts, targets.codes, strict=True)}) == len(targets.codes)
        assert (panel.is_constituent[date_index] | ~panel.is_tradable[date_index])[
            targets.codes
        ].all()


def test_futures_positions_are_sized_to_equal_risk():
    rng = np.random.default_rng(0)
    closes = 100 * np.exp((rng.normal(size=(400, 3)) * [0.003, 0.01, 0.03]).cumsum(0))
    table = make_long_table(**dict(zip(("AAA", "BBB", "CCC"), closes.T, strict=True)))
    panel = make_panel(table, 200, market="futures", multiplier=10, balance=1e7)
    simulator = simulate_portfolio(
        panel, build_score_strategy(panel, np.tile([1.0, -1, 1], (200, 1)))
    ).simulator
    signed_volatilities = (
        simulator.lots[0] * 10 * closes[-1] * [0.003, 0.01, 0.03] / simulator.accounts["equity"]
    )
    np.testing.assert_allclose(
        signed_volatilities * 252**0.5, np.array([1, -1, 1]) * 0.1 / 3.3**0.5, rtol=0.3
    )
