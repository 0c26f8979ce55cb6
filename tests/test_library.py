"""The public API of the `a3c_trader` package."""

import inspect
import json
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from benchmarks.make_market import make_market
from tests.helpers import ROOT, SHORT_BUDGET, ZERO_COSTS, assert_equity_identity

DNN_FLAGS = {"model": "DNN", "steps": 150_000, "workers": 1}


@pytest.fixture(scope="module")
def frame():
    return make_market("trend", 900, edge=0.8)[0]


@pytest.fixture(scope="module")
def model(frame):
    return at.train(frame, **DNN_FLAGS)


def test_library_results_match_command_line(cli, tmp_path):
    prices = at.load_prices("NASDAQ")
    model = at.train(prices, model="DNN", steps=50_000, holdout="2015-01-01", workers=1)
    result = at.backtest(model, prices)
    cli_run = cli("--code NASDAQ --model DNN --steps 50000 --holdout 2015-01-01 --workers 1")
    pd.testing.assert_frame_equal(
        result.ledger.astype({"date": str}), cli_run.read_table(), rtol=1e-12
    )
    assert json.loads(json.dumps(result.summary)) == cli_run.summary["test"]
    assert str(result) in cli_run.stdout
    assert result.plot()._repr_png_().startswith(b"\x89PNG")

    model.save(tmp_path / "models/library")
    assert cli("--mode test --load library").read_table().equals(cli_run.read_table())
    prediction = at.load_model(tmp_path / "models/run1").predict(prices)
    expected = cli("--mode predict --load library").summary["prediction"]
    assert prediction.summary == expected
    attributes = vars(prediction) | {"wanted": prediction.requested_quantity}
    assert {key: attributes[key] for key in expected} == expected


def test_path_dataframe_and_code_load_equal_prices(frame, tmp_path):
    (tmp_path / "data").mkdir()
    frame.to_parquet(path := tmp_path / "data/X.parquet")
    sources = [frame, frame.reset_index(), frame.tz_localize("Asia/Seoul"), path, str(path), "X"]
    for source in sources:
        prices = at.load_prices(source, home=tmp_path, start_date=pd.Timestamp("2020-01-02"))
        assert prices["close"].tolist() == frame.Close.tolist()
        assert prices.summarize_range()["first"] == "2020-01-02"
    assert at.load_prices(frame.Close)["open"].tolist() == frame.Close.tolist()


@pytest.mark.slow
def test_concurrent_backtests_do_not_share_weights(frame, model, tmp_path):
    expected_ledger = at.backtest(model, frame).ledger
    other_model = at.train(frame, **DNN_FLAGS, seed=1)
    other_model.save(tmp_path / "other")
    models = [model, at.load_model(tmp_path / "other"), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(3) as pool:
        original_result, other_result, unpickled_result = pool.map(at.backtest, models, [frame] * 3)
    assert original_result.ledger.equals(expected_ledger)
    assert unpickled_result.ledger.equals(expected_ledger)
    assert not other_result.ledger.equals(expected_ledger)


@pytest.mark.slow
def test_concurrent_training_matches_sequential_training(frame, model):
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda seed: at.train(frame, **DNN_FLAGS, seed=seed), (0, 1)))
    expected_weights = model.checkpoints[0].weights
    assert np.array_equal(models[0].checkpoints[0].weights, expected_weights)
    assert not np.array_equal(models[1].checkpoints[0].weights, expected_weights)


def test_saved_model_has_version_fingerprint_and_overwrite_protection(frame, model, tmp_path):
    model.save(tmp_path)
    model.save(tmp_path)  # saving the same model again needs no `overwrite`
    metadata = json.loads((tmp_path / "model.json").read_text())
    assert (metadata["format"], metadata["version"]) == (5, at.__version__)
    date_range = metadata["codes"]["prices"]["first"], metadata["seen"]["selected_until"]

    def compute_perturbed_fingerprint(row_index):
        bars = frame.copy()
        bars.iloc[row_index] *= 1.001
        return at.load_prices(bars).compute_fingerprint(*date_range)

    assert compute_perturbed_fingerprint(-5) == metadata["fingerprint"]["prices"]  # in the holdout
    assert compute_perturbed_fingerprint(5) != metadata["fingerprint"]["prices"]

    updated_model = at.update(model, frame, steps=1, workers=1)
    assert updated_model.record.parent == model.name
    with pytest.raises(at.UserError, match="another model"):
        updated_model.save(tmp_path)
    updated_model.save(tmp_path, overwrite=True)
    assert at.load_model(tmp_path).record.created == updated_model.record.created


@pytest.mark.slow
def test_library_preserves_global_process_state():
    script = """
import logging, multiprocessing, os, signal, sys
import numpy as np

def get_process_state():
    loggers = logging.getLogger(), logging.getLogger("a3c_trader")
    return (
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        logging.raiseExceptions,
        np.random.get_state()[1].tolist(),
        multiprocessing.get_start_method(allow_none=True),
        os.listdir(),
    )

initial_state = get_process_state()
import a3c_trader as at
assert "pandas" not in sys.modules
at.backtest(at.train("NASDAQ", model="DNN", steps=1000, workers=1), "NASDAQ").plot()
for actual, expected in zip(get_process_state(), initial_state):
    assert actual == expected, (actual, expected)
"""
    result = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_rule_is_filled_at_next_open():
    dates = pd.bdate_range("2022-01-03", periods=100)
    bars = pd.DataFrame({"open": 100.0, "high": 111.0, "low": 99.0, "close": 100.0}, dates)
    bars.iloc[92:] += 10
    exposure = pd.Series([0.5, -1, np.nan, 0], dates[[90, 92, 93, 95]])
    result = at.backtest(exposure, bars, holdout=0.2, balance=22_000, **ZERO_COSTS)
    fills = result.ledger[result.ledger.quantity != 0]
    assert fills.date.tolist() == dates[[91, 93, 96]].tolist()
    assert fills.position.tolist() == [110, -210, 0]
    assert result.ledger.equity.iloc[-1] == 23_100
    assert_equity_identity(result.ledger)


def test_rule_results_have_verdicts_and_can_be_compared(cli, frame, tmp_path):
    oracle = make_market("trend", 900, edge=0.8)[1]
    oracle_result = at.backtest(oracle, frame)
    constant_result = at.backtest(oracle * 0 + 1, frame)
    assert oracle_result.summary["verdict"] == "skill"
    assert constant_result.summary["conduct"] == "held"
    assert constant_result.summary["agent"]["return"] == pytest.approx(
        constant_result.summary["buy_and_hold"]["return"], abs=0.01
    )
    oracle_result.save(tmp_path / "logs/oracle")
    constant_result.save(tmp_path / "external/constant")
    with pytest.raises(at.UserError, match="holds a result"):
        constant_result.save(tmp_path / "logs/oracle")
    comparison = cli("--mode compare --runs oracle", tmp_path / "external/constant")
    assert comparison.read_table("summary.csv")[["run", "verdict"]].values.tolist() == [
        ["oracle", "skill"],
        ["constant", "no evidence"],
    ]


def test_rule_with_lookahead_bias_gets_warning():
    frame = make_market("noise", 1500)[0]
    assert "indicates look-ahead" in str(at.backtest(np.sign(frame.Close.diff().shift(-1)), frame))
    assert "indicates look-ahead" not in str(at.backtest(np.sign(frame.Close.diff()), frame))


@pytest.mark.parametrize(
    ("make_rule", "expected_message"),
    [
        (lambda ones: ones * 100, "raise leverage"),
        (lambda ones: ones.reset_index(drop=True), "indexed by date"),
        (lambda ones: ones[:100], "no value in the tested bars"),
        (lambda ones: pd.concat([ones, ones]), "several values"),
        (lambda ones: ones.map({1: "buy"}), "is a number"),
        (lambda ones: ones.tolist(), "not list"),
    ],
)
def test_invalid_rule_is_rejected(frame, make_rule, expected_message):
    with pytest.raises(at.UserError, match=expected_message):
        at.backtest(make_rule(pd.Series(1, frame.index)), frame)


def test_daily_rule_is_rejected_on_intraday_bars(frame):
    hourly_bars = frame.set_axis(pd.date_range("2022-01-03", periods=len(frame), freq="h"))
    with pytest.raises(at.UserError, match="times of day"):
        at.backtest(np.sign(hourly_bars.Close.resample("D").last().diff()), hourly_bars)


def test_invalid_and_unused_keywords_are_reported(frame, model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("a3c_trader"), "propagate", True)
    with pytest.raises(at.UserError, match="'steps'"):
        at.train(frame, step=5)
    with pytest.raises(at.UserError, match="to load_prices"):
        at.train(at.load_prices(frame), adjusted=True)
    with pytest.raises(at.UserError, match="--model DNN"):
        at.backtest(model, frame, model="GRU")
    at.backtest(model, frame, lr=0.1, jobs=2, fee=0)
    assert "Not used by test with DNN: --lr --jobs\n" in caplog.text


@pytest.mark.parametrize(
    ("flags", "unused_flags"),
    [
        (
            "--model DNN --n_steps 5 --particles 3 --lr 0.01 --p_blank 0.1",
            "--n_steps --particles --p_blank",
        ),
        ("--model QLEARNING --entropy_weight 0.1 --folds 2", "--entropy_weight --folds"),
        (
            "--env MountainHike --model GRU --episodes 2 --fee 0 --goal_radius 1 --z_dim 2",
            "--code --fee --z_dim",
        ),
    ],
)
@pytest.mark.slow
def test_run_reports_unused_flags(cli, toy, flags, unused_flags):
    assert f": {unused_flags}\n" in cli(f"--code TOY {SHORT_BUDGET} {flags}").stdout


def test_saved_settings_file_has_no_unused_flags(cli, toy):
    first_run = cli(f"--code TOY --model DNN {SHORT_BUDGET}")
    second_run = cli("--config", first_run.logs / "settings.toml")
    assert "Not used" not in first_run.stdout + second_run.stdout


def test_trading_environment_renders_and_rejects_invalid_actions(frame):
    env = gymnasium.make("a3c_trader.tasks:Trading-v0", prices=frame, render_mode="rgb_array")
    env.reset(seed=0)
    assert env.step(np.int64(0))[4]["position"] > 0
    assert env.render().shape == (288, 480, 3)
    for action in (3, -1, 0.5, "buy", [0, 1]):
        with pytest.raises(ValueError, match="0, 1 or 2"):
            env.unwrapped.step(action)


def test_public_functions_expose_signatures():
    functions = at.load_prices, at.train, at.update, at.backtest, at.walk_forward, at.load_model
    methods = at.Model.predict, at.Model.save, at.Result.plot, at.Result.save
    for function in (*functions, *methods):
        assert inspect.signature(function).parameters
