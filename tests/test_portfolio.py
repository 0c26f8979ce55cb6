"""End-to-end tests of portfolio training, backtesting and prediction."""

import shutil

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import a3c_trader as at
from a3c_trader.agents import losses
from a3c_trader.backtesting.allocation import build_target_strategy
from a3c_trader.backtesting.order_sizing import size_target_weight_orders
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from a3c_trader.evaluation.portfolio import estimate_beta, evaluate_portfolio_ledger
from a3c_trader.evaluation.significance import HoldoutStatus
from a3c_trader.networks import tf
from benchmarks.make_universe import make_universe
from tests.helpers import ROOT, ZERO_COSTS, resolve_universe_call

TRAIN_FLAGS = "--portfolio --model DNN --workers 1 --steps 150000"
TRAIN_OPTIONS = {
    "portfolio": True,
    "model": "DNN",
    "workers": 1,
    "steps": 150_000,
    "holdout": "2022-06-01",
}


@pytest.fixture
def universe_path(tmp_path):
    """Return a Parquet file of 40 stocks and 700 dates with a predictive signal."""
    make_universe(40, 700, edge=0.3).to_parquet(path := tmp_path / "shares.parquet")
    return path


def test_expected_returns_and_switching_policy_match_reference_values():
    policy = tf.constant([[[[0.5, 0.5], [0.0, 1.0]]], [[[1.0, 0.0], [0.25, 0.75]]]])
    rewards = tf.constant([[[[2.0, -1.0], [1.0, 0.0]]]] * 2)
    returns, action_values = losses.compute_expected_returns(
        policy, rewards, 0.5, tf.constant([[4.0, 0.0]])
    )
    np.testing.assert_allclose(action_values[1, 0], [[4, -1], [3, 0]])
    np.testing.assert_allclose(returns[:, 0], [[(4 - 0.625) / 2, 0.375], [4, 0.75]])
    log_policy = losses.compute_switching_log_policy(
        tf.constant([1.0, 0.0]), tf.constant([[0, 1.0], [1, 0]]), 2
    )
    np.testing.assert_allclose(np.exp(log_policy)[:, 0], [1 / (1 + np.exp(-1)), 0.5], rtol=1e-6)


@pytest.mark.parametrize("model", ["LSTMDNN", "DNN"])
@pytest.mark.slow
def test_portfolio_model_learns_predictive_signal(cli, universe_path, model):
    run = cli(f"--portfolio --model {model} --workers 2 --steps 400000 --data", universe_path)
    evaluation = run.summary["test"]
    assert evaluation["verdict"] == "skill"
    assert evaluation["rank_ic"] > 0.1
    assert evaluation["information_ratio"] > 4
    assert evaluation["deciles"][-1] > 0.005 > -0.005 > evaluation["deciles"][0]
    excess_returns = [
        evaluation[name]["excess_return"] for name in ("monkeys", "one_bar_late", "costs_doubled")
    ]
    # The signal persists for three bars, so the delayed run can outperform by chance.
    # test_weight_table_is_backtested_and_validated checks the delay exactly.
    assert excess_returns[0] < min(excess_returns[1:])
    assert excess_returns[2] < evaluation["excess_return"]
    assert list(run.read_table()) == [
        "date",
        "cash",
        "equity",
        "benchmark",
        "cost",
        "carry",
        "turnover",
        "positions",
    ]
    assert list(run.read_table("fills.csv")) == ["date", "code", "quantity", "price", "cost"]

    # Recompute the rank IC and the benchmark from the files.
    bars = pd.read_parquet(universe_path).pivot(index="date", columns="code")
    scores = run.read_table("scores.csv").pivot(index="date", columns="code", values="score")
    scores.index = pd.to_datetime(scores.index)
    opens = bars["open"].fillna(bars["close"].ffill())
    forward_returns = (opens.shift(-6) / opens.shift(-1)).reindex_like(scores).where(scores.notna())
    correlation = scores.rank(axis=1).corrwith(forward_returns.rank(axis=1), axis=1).mean()
    assert evaluation["rank_ic"] == pytest.approx(correlation)
    mean_returns = bars["close"].pct_change(fill_method=None).mean(axis=1)[scores.index[1:]]
    np.testing.assert_allclose(run.read_table().benchmark.pct_change()[1:], mean_returns, atol=1e-3)


@pytest.mark.slow
def test_higher_slippage_reduces_learned_turnover():
    table = make_universe(40, 700, edge=0.2)
    summaries = [
        at.backtest(at.train(table, **TRAIN_OPTIONS, slippage=slippage), table).summary
        for slippage in (0.0, 0.01)
    ]
    assert summaries[0]["agent"]["turnover"] > 5 * summaries[1]["agent"]["turnover"]
    assert summaries[1]["excess_return"] > summaries[1]["fixed_rule"]["excess_return"]


@pytest.mark.slow
def test_portfolio_on_noise_falls_back_and_reports_it(cli, tmp_path):
    make_universe(30, 1500, churn=0).to_csv(tmp_path / "noise.csv", index=False)
    run = cli(f"{TRAIN_FLAGS} --data", tmp_path / "noise.csv")
    assert run.summary["training"]["kept"] == "nothing"
    assert run.summary["test"]["agent"]["trades"] < 10
    assert run.read_table().positions.iloc[-1] == 6
    assert "only held" in run.stdout
    assert "survivorship bias" in run.stdout


@pytest.mark.slow
def test_future_bars_and_membership_do_not_affect_past_results(tmp_path):
    table = make_universe(30, 600, edge=0.3)
    cutoff = pd.Timestamp("2022-09-14")
    perturbed_table = table.copy()
    perturbed_table.loc[table.date > cutoff, ["open", "high", "low", "close", "volume"]] *= 1.2
    perturbed_table = perturbed_table[
        (perturbed_table.date < "2022-10-01") | (perturbed_table.code < "S0020X")
    ]
    codes = table.code.unique()
    results = []
    for bars, end_dates in ((table, None), (perturbed_table, ["2022-09-14", None] * 15)):
        start_dates = [None] * 25 + ["2022-09-15" if end_dates else "2022-11-01"] * 5
        membership = pd.DataFrame({"code": codes, "start": start_dates, "end": end_dates}).drop(
            [26, 28]
        )
        membership.to_csv(tmp_path / "members.csv", index=False)
        flags = TRAIN_OPTIONS | {
            "model": "LSTMDNN",
            "members": tmp_path / "members.csv",
            "steps": 100_000,
        }
        results.append(at.backtest(at.train(bars, **flags), bars))
    for name in ("scores", "fills", "ledger"):
        original, perturbed = (
            getattr(result, name).query(f"date <= '{cutoff}'").astype({"date": str})
            for result in results
        )
        assert len(original) > 50
        pd.testing.assert_frame_equal(
            original, perturbed, check_categorical=False, check_dtype=False, atol=1e-6
        )
    assert not results[0].fills.equals(results[1].fills)


@pytest.mark.slow
def test_null_simulations_have_low_false_positive_rate():
    """Test momentum, high-beta and reversal rules without costs in a rising random market."""
    verdicts = []
    for seed in range(20):
        table = make_universe(20, 260, seed, drift=0.003, churn=0.3)
        settings, universe = resolve_universe_call(table, adjusted=True, **ZERO_COSTS, balance=1e9)
        panel = MarketPanel.from_universe(universe, range(universe.rows.stop), settings)
        returns = pd.DataFrame(panel.closes).pct_change(fill_method=None)
        benchmark_returns = panel.compute_benchmark_returns()
        benchmark_equity = np.append(1, np.cumprod(1 + benchmark_returns))
        betas = returns.expanding(10).cov(pd.Series(np.append(0, benchmark_returns)))
        for scores in (returns.rolling(10).sum(), betas, -returns):
            weights = (scores.rank(axis=1, ascending=False) <= 4).to_numpy() / 4
            strategy = build_target_strategy(weights, size_target_weight_orders)
            ledger = simulate_portfolio(panel, strategy).build_ledger(benchmark_equity)
            ledger["rank_ic"] = 0.0
            ledger["benchmark_noise"] = panel.compute_idiosyncratic_variance()
            evaluation = evaluate_portfolio_ledger(ledger, 252, HoldoutStatus(), False)
            verdicts.append(evaluation.significance.verdict)
    assert verdicts.count("skill") <= 7


def test_beta_estimate_corrects_small_benchmark_bias():
    rng = np.random.default_rng(0)
    stock_returns = rng.normal(size=(50_000, 1)) * [1.8, 1, 0.6, 0.6] + rng.normal(size=(50_000, 4))
    returns = np.c_[stock_returns[:, 0], stock_returns.mean(1)]
    assert estimate_beta(returns, 0, 1) == pytest.approx((1.8 + 0.25) / 1.25, abs=0.02)
    assert estimate_beta(returns, 0.25, 1) == pytest.approx(1.8, abs=0.02)


@pytest.mark.plots
@pytest.mark.slow
def test_portfolio_modes_are_consistent(cli, universe_path, tmp_path):
    account_flags = "--fee 0.00001 --slippage 0.00001"  # so that it trades each day
    training_run = cli(
        f"{TRAIN_FLAGS} {account_flags} --ensemble 2 --end_date 20221101 --data",
        universe_path,
        name="first",
    )
    test_run = cli("--mode test --load first --end_date 20221101")
    pd.testing.assert_frame_equal(test_run.read_table(), training_run.read_table())
    random_evaluation = cli("--mode monkey --load first --end_date 20221101").summary["test"]
    assert random_evaluation["verdict"] == "no evidence"
    assert random_evaluation["agent"]["turnover"] == pytest.approx(
        test_run.summary["test"]["agent"]["turnover"], rel=0.15
    )
    assert (
        cli("--mode monkey --portfolio --data", universe_path).summary["test"]["agent"]["trades"]
        > 20
    )

    # Orders predicted for a backtest's final account match a longer backtest's next fills.
    cash = training_run.summary["test"]["account"]["cash"]
    predict_flags = (
        f"--mode predict --portfolio --model DNN --end_date 20221101 --cash {cash} --holdings"
    )
    orders = cli(predict_flags, training_run.logs / "holdings.csv").read_table("orders.csv")
    next_fills = (
        cli("--mode test --load first").read_table("fills.csv").query("date == '2022-11-02'")
    )
    assert len(orders)
    assert sorted(orders.code) == sorted(next_fills.code)
    np.testing.assert_allclose(
        orders.quantity.sort_values(), next_fills.quantity.sort_values(), rtol=0.05
    )
    assert orders.amount.cumsum().max() <= cash

    new_account_run = cli("--mode predict --load first --cash 20000 --end_date 20221220")
    order_total = new_account_run.read_table("orders.csv").amount.sum()
    assert 19_000 < order_total < 20_000 - new_account_run.summary["prediction"]["cash_after"]
    cli("--mode predict --load first --cash 10").assert_refused("Raise --cash")
    holdings_path = tmp_path / "holdings.csv"
    holdings_path.write_text("code,quantity\nNOPE,3\n")
    unknown_run = cli("--mode predict --load first --cash 20000 --holdings", holdings_path)
    assert unknown_run.summary["prediction"]["untouched"] == ["NOPE"]
    cli("--mode predict --load first --holdings", holdings_path).assert_refused("--cash")

    update_run = cli("--mode update --load first --workers 1 --steps 20000")
    # The parent was tested on two periods. An update that keeps its weights repeats the second.
    holdout_test_count = 2 + (update_run.summary["training"]["kept"] == "checkpoint")
    assert update_run.summary["test"]["looks"] == holdout_test_count
    assert "Before the update" in update_run.stdout
    comparison = cli("--mode compare --runs first run3").read_table("summary.csv")
    assert comparison.verdict.tolist() == ["skill", "no evidence"]
    assert comparison.information_ratio[0] == pytest.approx(
        training_run.summary["test"]["information_ratio"]
    )
    assert len(cli("--mode data --portfolio --data", universe_path).read_table("members.csv")) == 40


@pytest.mark.slow
def test_portfolio_folds_and_seeds_run_as_jobs(cli, universe_path):
    flags = f"{TRAIN_FLAGS} --mode walkforward --folds 2 --holdout 0.3 --data"
    serial_run = cli(flags, universe_path)
    parallel_run = cli(f"--jobs 2 {flags}", universe_path)
    assert serial_run.summary["test"]["verdict"] == "skill"
    assert len(serial_run.summary["folds"]) == 2
    pd.testing.assert_frame_equal(parallel_run.read_table(), serial_run.read_table())
    table = cli(f"{TRAIN_FLAGS} --seeds 2 --data", universe_path).read_table("summary.csv")
    assert table.run.tolist() == ["shares-seed0", "shares-seed1"]
    assert table.rank_ic.min() > 0.1


@pytest.mark.slow
def test_portfolio_learns_custom_feature_and_rejects_lookahead():
    table = make_universe(30, 600)
    next_returns = table.groupby("code").close.shift(-1) / table.groupby("code").open.shift(-1) - 1
    table["signal"] = 1e6 * (next_returns + np.random.default_rng(0).normal(0, 0.06, len(table)))
    table["leak"] = next_returns
    universe = at.load_prices(table, portfolio=True)
    model = at.train(universe, **TRAIN_OPTIONS, features=["signal"])
    assert at.backtest(model, universe).summary["verdict"] == "skill"
    with pytest.raises(at.UserError, match=r"leak .* look-ahead"):
        at.train(universe, **TRAIN_OPTIONS, features=["leak"])


@pytest.mark.plots
@pytest.mark.slow
def test_futures_portfolio_holds_long_and_short_positions():
    rng = np.random.default_rng(0)
    trends = np.repeat(rng.choice([-0.2, 0.2], (8, 12)), 200, 0)
    closes = 100 * np.exp(
        ((trends + rng.normal(size=trends.shape)) * np.linspace(0.003, 0.02, 12)).cumsum(0)
    )
    table = pd.DataFrame(closes, pd.bdate_range(end="2022-12-20", periods=1600)).add_prefix("F")
    universe = at.load_prices(dict(table), portfolio=True, market="futures")
    result = at.backtest(
        at.train(universe, **TRAIN_OPTIONS | {"holdout": 0.25}, multiplier=50), universe
    )
    assert result.summary["verdict"] == "skill"
    assert 0.04 < result.summary["agent"]["volatility"] < 0.15
    assert result.holdings.quantity.min() < 0 < result.holdings.quantity.max()


def test_weight_table_is_backtested_and_validated():
    universe = at.load_prices(make_universe(30, 500, edge=0.3), portfolio=True)
    volume_ratio = (universe["volume"] / universe["volume"].rolling(50).mean()).where(
        universe.membership
    )
    weights = (volume_ratio.rank(axis=1, ascending=False) <= 5) / 5
    result = at.backtest(weights, universe)
    assert result.summary["verdict"] == "skill"
    assert "Your rule" in str(result)
    assert not result.summary["leak"]
    delayed_metrics = at.backtest(weights, universe, delay=1).summary["agent"]
    assert result.summary["one_bar_late"]["return"] == pytest.approx(delayed_metrics["return"])
    assert delayed_metrics["return"] != result.summary["agent"]["return"]
    lookahead_weights = (
        universe["close"].pct_change().shift(-1).rank(axis=1, ascending=False) <= 5
    ) / 5
    assert "indicates look-ahead" in str(at.backtest(lookahead_weights, universe))
    for invalid_weights, expected_message in (
        (weights * 2, "add up to 2"),
        (weights.add_prefix("Z"), "no code Z"),
    ):
        with pytest.raises(at.UserError, match=expected_message):
            at.backtest(invalid_weights, universe)
    with pytest.raises(at.UserError, match="long only"):
        at.backtest(-weights, universe, long_only=True)


@pytest.mark.plots
def test_tickers_are_escaped_in_csv_output(tmp_path):
    table = make_universe(3, 200, churn=0).replace({"S0000X": "=1+1", "S0001X": '삼성, "우"'})
    universe = at.load_prices(table, portfolio=True)
    at.backtest(universe.membership / 3, universe).save(tmp_path)
    for name in ("fills.csv", "scores.csv", "holdings.csv"):
        assert {*pd.read_csv(tmp_path / name).code} == {"'=1+1", '삼성, "우"', "S0002X"}


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--portfolio", "needs codes"),
        ("--portfolio --model QLEARNING --code NASDAQ", "LSTMDNN or DNN"),
        ("--portfolio --pool --code NASDAQ SP500", "--pool"),
        ("--portfolio --code NASDAQ SP500 --balance 100", "Raise --balance"),
        ("--mode predict --code NASDAQ SP500 --cash 5 --position 1", "--holdings"),
    ],
)
def test_invalid_portfolio_flags_are_rejected(cli, flags, expected_message):
    cli(flags).assert_refused(expected_message)


@pytest.mark.slow
def test_multi_ticker_prediction_divides_cash(cli, tmp_path):
    cli("--code NASDAQ SP500 --model DNN --workers 1 --steps 1000 --pool", name="both")
    (tmp_path / "holdings.csv").write_text("code,quantity\nSP500,1000\n")
    run = cli(
        "--mode predict --load both --code NASDAQ SP500 --cash 1e5 --end_date 20181231 --holdings",
        tmp_path / "holdings.csv",
    )
    orders = run.read_table("orders.csv").set_index("code")
    assert orders.index.tolist() == ["NASDAQ"]
    assert 43_000 < orders.amount.sum() <= 50_000


def test_format_2_portfolio_model_loads(cli, tmp_path):
    shutil.copytree(ROOT / "tests" / "format_2" / "portfolio", tmp_path, dirs_exist_ok=True)
    run = cli("--mode test --load shares --data", tmp_path / "shares.parquet")
    saved_fills = pd.read_csv(tmp_path / "logs" / "shares" / "fills.csv")
    assert len(saved_fills) > 20
    assert run.read_table("fills.csv").code.equals(saved_fills.code)
    assert len(cli("--mode compare --runs shares run1").read_table("summary.csv")) == 2


@pytest.mark.slow
def test_blas_thread_limit_is_restored_and_does_not_affect_results(universe_path):
    options = {"model": "DNN", "steps": 50_000, "workers": 1, "holdout": 0.15}
    outputs = []
    universe = at.load_prices(universe_path, portfolio=True)
    for thread_count in (1, 2):
        with threadpool_limits(thread_count, "blas"):
            model = at.train(universe, **options)
            outputs.append((model.metrics["total_loss"], at.backtest(model, universe).ledger))
            pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
            assert pools[0]["num_threads"] == thread_count
    for single_threaded, multi_threaded in zip(*outputs, strict=True):
        assert single_threaded.equals(multi_threaded)
