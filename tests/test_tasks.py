"""Gymnasium tasks, and the agents that train on them."""

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from a3c_trader.settings import Settings
from a3c_trader.tasks.mountain_hike import HikeDynamics
from a3c_trader.tasks.task import GymTask
from tests.helpers import ROOT

NO_NOISE = {"transition_std": 0.0, "observation_std": 0.0, "starting_std": 0.0}
TASK_FILE = ROOT / "tests" / "flicker_task.py"


def count_video_frames(path):
    return imageio_ffmpeg.count_frames_and_secs(str(path))[0]


def test_position_reward_matches_reference_values():
    points = np.array([(-0.85, -0.85), (-0.375, -0.5), (0, 0), (0.7, 0.5), (1, -1), (1.01, 0)])
    expected = [-4.913870, -1.276059, -0.669760, -0.240572, -4.499996, -6]
    assert HikeDynamics().compute_position_reward(points) == pytest.approx(expected, abs=1e-6)


def test_noiseless_steps_match_reference_values():
    env = gymnasium.make("a3c_trader.tasks:MountainHike-v0", **NO_NOISE)
    env.reset(seed=0)
    steps = [env.step(np.array(action)) for action in ((0.03, 0.04), (3, 4), (0, 0))]
    np.testing.assert_allclose(
        [step[0] for step in steps], [(-8.2, -8.1), (-7.9, -7.7), (-7.9, -7.7)]
    )
    assert [step[1] for step in steps] == pytest.approx([-4.869926, -5.252296, -4.752296], abs=1e-6)
    assert [env.step(np.zeros(2))[3] for _ in range(72)] == [False] * 71 + [True]


def test_goal_gives_reward_and_terminates_episode():
    goal_options = {"goal_reward": 9.0, "goal_end": True, "starting_position": (0.7, 0.5)}
    env = gymnasium.make("a3c_trader.tasks:MountainHike-v0", **NO_NOISE, **goal_options)
    env.reset(seed=0)
    assert env.step(np.zeros(2))[1:3] == (9, True)


def test_vector_env_autoreset_matches_sync_vector_env():
    native_env, sync_env = (
        gymnasium.make_vec("a3c_trader.tasks:MountainHike-v0", 2, mode, **NO_NOISE)
        for mode in ("vector_entry_point", "sync")
    )
    native_env.reset(seed=0)
    sync_env.reset(seed=0)
    for actions in np.random.default_rng(0).normal(0, 0.05, (160, 2, 2)):
        actual_step = native_env.step(actions)[:4]
        expected_step = sync_env.step(actions)[:4]
        for actual, expected in zip(actual_step, expected_step, strict=True):
            np.testing.assert_allclose(actual, expected)


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize(
    ("name", "options"), [("MountainHike", {}), ("Trading", {"code": "NASDAQ"})]
)
def test_environment_passes_gymnasium_checker(name, options):
    check_env(gymnasium.make(f"a3c_trader.tasks:{name}-v0", **options).unwrapped)


def test_trading_environment_matches_backtest_equity(cli):
    benchmark = cli("--mode monkey --code NASDAQ").read_table("buy_and_hold.csv")
    env = gymnasium.make("a3c_trader.tasks:Trading-v0", code="NASDAQ", period="held_out")
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(len(benchmark) - 1)]
    assert [step[3] for step in steps].index(True) == len(benchmark) - 2
    np.testing.assert_allclose(
        [step[4]["equity"] for step in steps], benchmark.equity[1:], rtol=1e-2
    )
    assert np.prod([1 + step[1] for step in steps]) == pytest.approx(
        steps[-1][4]["equity"] / benchmark.equity[0]
    )


def test_p_blank_zeroes_entire_observations():
    task = GymTask.from_random_rollouts(
        Settings.from_values({"entry_point": f"{TASK_FILE}:Recall", "p_blank": 0.5})
    )
    images = task.create_episodes(400, 0).step(np.zeros(400), np.zeros(400)).observation
    assert images.shape == (400, 16, 16, 1)
    assert set(images.sum((1, 2, 3))) == {0, 64}
    assert images.any((1, 2, 3)).mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("model", ["DVRL", "GRU"])
@pytest.mark.slow
def test_convolutional_agent_learns_flickering_memory_task(cli, model):
    # A random policy returns 0.5. All three cues are blank with probability 1/8, so the optimal
    # policy returns 0.94.
    agent_flags = "--cnn_channels 4 8 8 --particles 2 --t_max 12 --elbo_weight 0.001 --lr 0.003"
    flags = f"--model {model} --p_blank 0.5 {agent_flags} --workers 1 --num_frames 40000"
    assert cli(flags, "--entry_point", f"{TASK_FILE}:Recall").summary["test"]["mean_return"] > 0.82


@pytest.mark.slow
def test_non_finite_loss_stops_training(cli):
    flags = "--model GRU --segments 2 --episodes 2 --workers 1 --steps 100000 --entry_point"
    cli(flags, f"{TASK_FILE}:NanReward").assert_refused("non-finite", "--lr")


@pytest.mark.plots
@pytest.mark.slow
def test_dvrl_learns_mountain_hike_and_records_video(cli):
    training_run = cli("--config mountain_hike --workers 1 --steps 250000 --episodes 100")
    assert training_run.summary["test"]["mean_return"] > -220  # a random policy: -373
    errors = training_run.summary["prediction_error"]
    assert errors["model"] < errors["naive"]
    test_run = cli("--mode test --env MountainHike")
    assert test_run.summary["test"] == training_run.summary["test"]
    assert count_video_frames(test_run.logs / "video.mp4") == 76
    assert (test_run.logs / "prediction.png").exists()


@pytest.mark.plots
@pytest.mark.slow
def test_flickering_pong_trains_resumes_and_records_video(cli):
    budget_flags = "--workers 1 --steps 100 --max_episode_steps 30"
    training_run = cli(f"--config flickering_pong {budget_flags}", name="pong")
    assert training_run.summary["training"]["steps"] >= 100
    update_run = cli(f"--mode update --load pong {budget_flags}", name="updated")
    assert update_run.summary["loaded"] == "pong"
    assert count_video_frames(cli("--mode test --load updated").logs / "video.mp4") == 31
    assert len(cli("--mode compare --runs pong updated").read_table("summary.csv")) == 2
