"""Each agent makes a significant holdout profit on prices with a synthetic signal."""

import pytest

from tests.helpers import write_market

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "kind", "step_count"),
    [
        pytest.param("LSTMDNN", "echo", 250_000, marks=SLOW),  # "echo" needs recurrent state
        pytest.param("LSTMDNN --objective reward", "echo", 300_000, marks=SLOW),
        ("DNN", "trend", 300_000),
        ("DNN --objective reward", "trend", 200_000),
        pytest.param("QLEARNING", "trend", 150_000, marks=SLOW),
        pytest.param("DVRL", "trend", 120_000, marks=SLOW),
        pytest.param("GRU", "echo", 150_000, marks=SLOW),
    ],
)
def test_agent_learns_synthetic_signal(cli, tmp_path, model, kind, step_count):
    path = write_market(tmp_path / "signal.csv", kind, 3000, seed=7, edge=0.8)
    result = cli(f"--model {model} --workers 1 --steps {step_count} --data", path)
    evaluation = result.summary["test"]
    assert evaluation["verdict"] == "skill"
    assert evaluation["agent"]["sharpe"] > 3
    assert evaluation["agent"]["return"] > max(evaluation["buy_and_hold"]["return"], 1)
    if model == "QLEARNING":
        assert result.summary["training"]["final_portfolio"]["passes"] > 0
        assert "Final portfolio" in result.stdout


@pytest.mark.slow
def test_two_workers_learn_synthetic_signal(cli, tmp_path):
    path = write_market(tmp_path / "signal.csv", "trend", 3000, seed=7, edge=0.8)
    flags = "--model DNN --workers 2 --steps 400000 --orders increment --data"
    summary = cli(flags, path).summary
    assert summary["training"]["workers"] == 2
    assert summary["test"]["agent"]["sharpe"] > 3
