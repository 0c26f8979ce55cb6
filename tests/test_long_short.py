"""Portfolios with shorts: their accounting, their hedge, and their evaluation against cash."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import a3c_trader as at
from a3c_trader.backtesting.allocation import build_actor_strategy, build_score_strategy
from a3c_trader.backtesting.betas import estimate_betas
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from benchmarks.long_short import backtest_rules, make_rising_universe
from benchmarks.make_universe import make_universe
from tests.helpers import ZERO_COSTS
from tests.paper_accounts import PORTFOLIO_MODEL
from tests.portfolio_tables import backtest_weights, list_fills, make_table, set_prices
from tests.test_docs import run_python_blocks
from tests.test_execution_orders import SHARES_PATH, replay_account
from tests.test_paper import apply_split
from tests.test_portfolio_properties import build_panel, make_signal
from tests.universe_strategies import universes

HEDGED_WEIGHTS = {"2023-06-01": {"AAA": 0.4, "BBB": -0.4}}


def compute_position_values(simulation):
    """Return the signed values over the equity, by date after the first and by code."""
    panel = simulation.panel
    values = np.zeros((len(simulation.positions), len(panel.columns)))
    for date_values, positions in zip(values, simulation.positions, strict=True):
        date_values[positions["code"]] = positions["lots"] * positions["mark"]
    return values * panel.rules["lot_multiplier"] / simulation.accounts["equity"][1:]


def test_betas_are_shrunk_by_their_standard_errors():
    rng = np.random.default_rng(0)
    true_betas = np.linspace(0.4, 1.6, 200)
    returns = true_betas[:, None] * rng.normal(0, 0.01, 250) + rng.normal(0, 0.002, (200, 250))
    returns[0, :-1] = returns[1] = 0  # one return, and none
    betas = estimate_betas(returns, np.ones(200))
    np.testing.assert_allclose(betas[2:], true_betas[2:], atol=0.06)
    assert abs(betas[0] - 1) < 0.3
    assert betas[1] == 1


def test_contributions_match_hand_calculation():
    table = set_prices(make_table("AAA", "BBB"), "AAA", "2023-07-03", 110)
    table = set_prices(table, "BBB", "2023-07-03", 95)
    result = backtest_weights(table, HEDGED_WEIGHTS, fee=0.001, borrow=0.0365, long_only=False)
    assert list_fills(result) == [("06-02", "BBB", -400, 100), ("06-02", "AAA", 400, 100)]
    borrowing = 0.0001 * (31 * 40_000 + 120 * 38_000)  # to 3 July, and then to 31 October
    ledger = result.full_ledger
    amounts = ledger.filter(like="_return").mul(ledger.equity.shift(), axis=0).sum()
    assert amounts.tolist() == pytest.approx([4000, 2000, 0, -borrowing, -80])
    assert ledger.equity.iloc[-1] == pytest.approx(1e5 + 6000 - borrowing - 80)
    summary = result.summary
    assert (result.ledger.benchmark == 1e5).all()
    assert summary["market"]["return"] == pytest.approx(0.025)
    assert sum(summary["contributions"].values()) == pytest.approx(summary["excess_return"])
    assert "Benchmark: cash" in str(result)


@pytest.mark.parametrize(
    ("column", "value", "price", "cash_paid", "quantity"),
    [
        ("dividends", 2, 98, 800, 400),
        ("stock_splits", 2, 50, 0, 800),
        ("stock_splits", 0.5, 200, 0, 200),
    ],
)
def test_short_owes_dividends_and_split_shares(column, value, price, cash_paid, quantity):
    table = set_prices(make_table("AAA", "BBB"), "BBB", "2023-07-03", price)
    table[column] = value * ((table.code == "BBB") & (table.date == "2023-07-03"))
    result = backtest_weights(table, HEDGED_WEIGHTS | {"2023-06-30": {"AAA": 0.4, "BBB": 0}})
    assert list_fills(result)[-1] == ("07-03", "BBB", quantity, price)
    assert result.ledger.carry.sum() == pytest.approx(cash_paid)
    np.testing.assert_allclose(result.ledger.equity, 1e5)


def test_short_of_bankrupt_stock_gains_its_value():
    table = set_prices(make_table("AAA", "BBB", "CCC"), "BBB", "2023-07-03", 0)
    table = table[(table.code != "BBB") | (table.date <= "2023-07-03")]
    result = backtest_weights(table, HEDGED_WEIGHTS)
    assert result.ledger.equity.iloc[-1] == pytest.approx(1.4e5)
    assert result.holdings.code.tolist() == ["AAA"]


@pytest.mark.parametrize("market", ["stock", "perpetual"])
@pytest.mark.parametrize("flags", [{}, {"delay": 1, "rebalance": 3}, {"max_turnover": 6}])
def test_sides_have_equal_beta_and_unequal_value(market, flags):
    universe = make_rising_universe(np.random.default_rng(1), market)
    panel, _ = build_panel(universe, market_neutral=True, positions=5, balance=1e8, **flags)
    betas = np.array([panel.compute_betas(index) for index in range(len(panel.rows))])
    scores = betas + 0.1 * make_signal(panel)
    values = compute_position_values(simulate_portfolio(panel, build_score_strategy(panel, scores)))
    values, betas = values[20:], betas[21:]
    gross_betas = abs(values * betas).sum(1)
    assert (abs((values * betas).sum(1)) / gross_betas).mean() < 0.05
    assert (values.sum(1) / abs(values).sum(1)).mean() < -0.2
    if market == "stock":
        assert 0.85 < abs(values).sum(1).mean() < 1


def test_actor_shorts_the_lowest_action_values():
    panel, _ = build_panel(make_universe(12, 60, churn=0), market_neutral=True, positions=3)
    action_values = np.zeros((len(panel.rows), 12, 2, 2))
    action_values[:, :, 0, 1] = 1
    action_values[:, :, 1] = np.arange(12)[:, None] / 100
    strategy = build_actor_strategy(panel, action_values)
    sides = np.sign(simulate_portfolio(panel, strategy).simulator.lots[0])
    assert sides.tolist() == [-1] * 3 + [0] * 6 + [1] * 3
    fallback = build_actor_strategy(panel, action_values, is_fallback=True)
    assert not simulate_portfolio(panel, fallback).accounts["fills"].any()


@pytest.mark.parametrize("flags", [{}, {"delay": 1, "rebalance": "weekly"}])
def test_long_side_shrinks_with_the_shorts_in_a_ban(flags):
    """The Korean ban begins on 2023-11-06, and the first short is delisted during it."""
    dates = pd.bdate_range("2023-06-01", "2024-02-29")
    table = make_table(*"ABCDEF", dates=dates)
    table = table[(table.code != "A") | (table.date < "2023-12-01")]
    scores = pd.DataFrame([range(6)], dates[:1], list("ABCDEF"))
    flags = flags | ZERO_COSTS | {"market": "krx", "positions": 2, "balance": 1e6}
    flags |= {"signal": "scores", "portfolio": True, "market_neutral": True}
    result = at.backtest(scores, table, holdout="2023-10-02", **flags)
    quantities = result.holdings.set_index("code").quantity.to_dict()
    assert quantities == pytest.approx({"B": -2375, "E": 1188, "F": 1188}, abs=1)
    assert result.summary["banned_bars"] == 84
    assert "banned on 84 bars" in str(result)
    for first_date in ("2023-11-03", "2023-11-20"):
        assert at.backtest(scores, table, holdout=first_date, **flags).fills.empty


def test_neutral_weights_keep_their_gross_exposure():
    rows = {"2023-06-01": {"AAA": 0.6, "BBB": -0.2}, "2023-07-03": {"AAA": 0.5, "BBB": 0}}
    result = backtest_weights(make_table("AAA", "BBB"), rows, market_neutral=True)
    assert result.fills.quantity.tolist() == [-400, 400, -400, 400]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (HEDGED_WEIGHTS, {"market": "china"}, "china allows no short sales"),
        (HEDGED_WEIGHTS, {"market_neutral": True, "long_only": True}, "--no_long_only"),
        ({"2023-06-01": {"AAA": 0.5}}, {"market_neutral": True}, "positive and negative"),
    ],
)
def test_impossible_shorts_are_refused(rows, flags, message):
    with pytest.raises(at.UserError, match=message):
        backtest_weights(make_table("AAA", "BBB"), rows, **flags)


def test_beta_in_rising_market_is_not_skill(cli, tmp_path):
    universe = make_rising_universe(np.random.default_rng(3), "stock")
    results = list(backtest_rules(universe).values())
    equal_values, neutral = (result.summary for result in results)
    assert equal_values["agent"]["sharpe"] > 1.5
    assert equal_values["beta"] > 0.3 > 0.1 > abs(neutral["beta"])
    assert equal_values["verdict"] == "no evidence"
    for name, result in zip("ab", results, strict=True):
        result.save(tmp_path / "logs" / name)
    comparison = cli("--mode compare --runs a b").read_table("summary.csv")
    assert comparison.p_value_alone.tolist() == pytest.approx(
        [equal_values["p_value"], neutral["p_value"]]
    )


@pytest.mark.slow
@settings(max_examples=12)
@given(universes(), st.booleans(), st.integers(0, 2))
def test_equity_is_rebuilt_from_fills_bars_and_funding(universe, is_neutral, delay):
    table, flags = universe
    closes = table.pivot(index="date", columns="code", values="close")
    signs = np.random.default_rng(delay).choice([-0.1, 0.1], closes.shape)
    weights = pd.DataFrame(signs, closes.index, closes.columns)[::5]
    flags = flags | {"fee": 0.001, "slippage": 0.002, "borrow": 0.0365, "balance": 1e7}
    flags |= {"holdout": 0.7, "delay": delay, "market_neutral": is_neutral}
    result = at.backtest(weights, table, portfolio=True, **flags)
    ledger = result.full_ledger.set_index("date")
    fills = result.fills
    closes = closes.reindex(ledger.index)
    rates = table.set_index(["date", "code"]).reindex(columns=["funding", "dividends"]).fillna(0)
    funding, dividends = (rates[name].unstack().reindex_like(closes) for name in rates)
    positions = fills.pivot_table("quantity", "date", "code", "sum").reindex_like(closes)
    positions = positions.fillna(0).cumsum().round(6)
    assert ((positions > 0).any(axis=1) & (positions < 0).any(axis=1)).mean() > 0.5
    payments = (fills.quantity * fills.price + fills.cost).groupby(fills.date).sum()
    values = positions * closes.ffill()
    profits = values.sum(axis=1) - payments.reindex(ledger.index, fill_value=0).cumsum()
    np.testing.assert_allclose(ledger.equity, 1e7 + profits - ledger.carry.cumsum(), rtol=1e-9)
    amounts = ledger.filter(like="_return").mul(ledger.equity.shift(), axis=0)[1:]
    np.testing.assert_allclose(amounts.sum(axis=1), ledger.equity.diff()[1:], atol=1e-4)
    paid_funding = (values * funding).sum(axis=1)[1:]
    np.testing.assert_allclose(-amounts.funding_return, paid_funding, atol=1e-4)
    # The rest of the carry is dividends, except where a split pays a fraction of a share in cash.
    restored = fills[(fills.cost == 0) & (fills.price > 0)].date
    split_dates = table.date[table.get("stock_splits", 0 * table.close) > 0]
    received = (positions.shift() * dividends).sum(axis=1)
    errors = ledger.carry - paid_funding + amounts.borrowing_return + received
    assert abs(errors.drop([*restored, *split_dates], errors="ignore")).max() < 1e-4


@pytest.mark.slow
@settings(max_examples=4)
@given(universes(), st.integers(90, 180))
def test_later_bars_change_no_neutral_order(universe, day_count):
    table, flags = universe

    def list_orders(bars):
        panel, _ = build_panel(bars, **flags, market_neutral=True, positions=3, balance=1e6)
        simulation = simulate_portfolio(panel, build_score_strategy(panel, make_signal(panel)))
        return simulation.build_fill_table()

    last_date = table.date.min() + pd.Timedelta(days=day_count)
    fills = list_orders(table)
    pd.testing.assert_frame_equal(
        fills[fills.date <= last_date], list_orders(table[table.date <= last_date])
    )


@pytest.mark.slow
def test_predict_takes_and_orders_shorts(cli, tmp_path):
    flags = "--mode predict --market_neutral --positions 3 --end_date 20221220 --load"
    arguments = PORTFOLIO_MODEL, "--data", SHARES_PATH
    orders = cli(f"{flags}", *arguments, "--cash", "1e6").read_table("orders.csv")
    assert np.sign(orders.quantity).tolist() == [1] * 3 + [-1] * 3
    holdings_path = tmp_path / "holdings.csv"
    orders[["code", "quantity"]].to_csv(holdings_path, index=False)
    arguments += "--holdings", holdings_path, "--cash", str(1e6 - orders.amount.sum())
    prediction = cli(flags, *arguments).summary["prediction"]
    assert (prediction["orders"], prediction["equity"]) == (0, pytest.approx(1e6))
    cli(flags.replace("--market_neutral", ""), *arguments).assert_refused("--market_neutral")


def assert_replay_equals_backtest(runs, rtol=1e-9, atol=1e-6):
    fills = [
        run.read_table("fills.csv").sort_values(["date", "code"], ignore_index=True) for run in runs
    ]
    assert len(fills[0]) > 20
    pd.testing.assert_frame_equal(*fills, rtol=rtol, atol=atol)
    pd.testing.assert_frame_equal(*(run.read_table() for run in runs), rtol=rtol, atol=atol)
    paper_test, test = (run.summary["test"] for run in runs)
    assert test["contributions"]["short"] != 0 != test["contributions"]["long"]
    # Each annualises by the dates that it has.
    assert paper_test["contributions"] == pytest.approx(test["contributions"], rel=0.03)
    assert paper_test["beta"] == pytest.approx(test["beta"], rel=1e-4)
    return test


@pytest.mark.slow
def test_neutral_replay_equals_backtest(cli, tmp_path):
    table = pd.read_parquet(SHARES_PATH)
    dates = np.sort(table.date.unique())[-60:]
    codes = table.code.unique()
    table = apply_split(table, table.code.isin(codes[::2]) | (table.date >= dates[10]), 3)
    table = table[~(table.code.isin(codes[::3]) & table.date.isin(dates[20:23]))]
    flags = "--market_neutral --positions 3 --delay 1 --max_turnover 60"
    runs = replay_account(cli, tmp_path / "shares.parquet", table, PORTFOLIO_MODEL, flags)
    assert assert_replay_equals_backtest(runs)["contributions"]["borrowing"] < 0


@pytest.mark.slow
def test_perpetual_replay_equals_backtest(cli, tmp_path):
    table = make_universe(8, 500, edge=0.5, churn=0)
    table["funding"] = np.random.default_rng(0).normal(0, 0.001, len(table))
    table["adj_close"] = table.close
    path = tmp_path / "perpetuals.parquet"
    table.to_parquet(path)
    flags = "--market perpetual --no_fallback --fee 0 --slippage 0.00001"
    cli(f"--portfolio --workers 1 --steps 20000 {flags} --data", path, name="perpetuals")
    runs = replay_account(cli, path, table, tmp_path / "models" / "perpetuals", flags)
    # The sizes are continuous in float32 outputs, whose rounding depends on the batch.
    test = assert_replay_equals_backtest(runs, rtol=1e-5, atol=0.05)
    assert test["contributions"]["funding"] != 0


@pytest.mark.slow
def test_documented_rules_are_judged_against_cash(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_universe(20, 400, edge=0.5).to_parquet("shares.parquet")
    run_python_blocks("long-short.md")
    output = capsys.readouterr().out
    assert "judged against cash" in output
    assert "'borrowing': -0." in output
