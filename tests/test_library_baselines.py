"""The library's walk-forward, random baseline and score tables."""

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from benchmarks.make_universe import make_universe


def assert_same_ledger(result, outcome):
    expected = outcome.read_table()
    np.testing.assert_allclose(result.ledger["equity"], expected["equity"], rtol=1e-12)
    assert result.summary == outcome.summary["test"]


@pytest.fixture(scope="module")
def universe():
    return at.load_prices(make_universe(30, 400, churn=0), portfolio=True)


def test_the_monkey_matches_the_command_line(cli, toy):
    result = at.backtest("monkey", toy, seed=3)
    assert result.summary["at_random"] and result.summary["agent"]["trades"] > 50
    assert_same_ledger(result, cli("--mode monkey --seed 3 --data", toy))


def test_a_walk_forward_matches_the_command_line(cli, toy, caplog):
    result = at.walk_forward(toy, folds=2, model="DNN", workers=1, steps=5000)
    assert "Not used" not in caplog.text
    assert len(result.header.folds) == 2
    flags = "--mode walkforward --folds 2 --model DNN --workers 1 --steps 5000 --data"
    assert_same_ledger(result, cli(flags, toy))


def test_a_score_table_holds_its_highest_scores(universe):
    closes = universe["close"]
    scores = pd.DataFrame([np.arange(30.0) - 40], closes.index[:1], closes.columns)
    scores[closes.columns[-1]] = np.nan
    result = at.backtest(scores, universe, signal="scores", positions=3)
    assert set(result.holdings["code"]) == set(closes.columns[-4:-1])
    assert result.summary["leak"] is None
    assert closes.columns[-1] not in set(result.scores["code"])


def test_a_score_table_with_look_ahead_bias_is_reported(universe):
    opens = universe["open"]
    result = at.backtest(opens.shift(-6) / opens.shift(-1), universe, signal="scores")
    assert result.summary["rank_ic"] == pytest.approx(1)
    assert "rank correlation of 1.00" in result.summary["leak"]


def test_an_invalid_trader_or_signal_is_refused(universe, toy):
    with pytest.raises(at.UserError, match="not str"):
        at.backtest("donkey", toy)
    with pytest.raises(at.UserError, match="signal='ranks'"):
        at.backtest(universe["close"], universe, signal="ranks")
    with pytest.raises(at.UserError, match="For one code, give weights"):
        at.backtest(at.load_prices(toy)["close"], toy, signal="scores")
    with pytest.raises(at.UserError, match="infinite"):
        at.backtest(universe["close"] * np.inf, universe, signal="scores")
