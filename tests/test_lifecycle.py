"""Termination: no exit path hangs, leaks a process or shared memory, or corrupts a model."""

import contextlib
import csv
import ctypes
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import main
from a3c_trader.commands.dispatch import dispatch_command
from a3c_trader.processes import StopEvent
from a3c_trader.report.run_directory import MetricsLog
from tests.helpers import SHORT_BUDGET, build_command, wait_until

IS_WINDOWS = sys.platform == "win32"
HAS_CONSOLE = IS_WINDOWS and ctypes.windll.kernel32.GetConsoleProcessList((ctypes.c_uint * 1)(), 1)
KILLED_STATUS = signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL  # after psutil's `kill`
TRAINING_FLAGS = "--code TOY --model DNN --save_model_interval 20"
posix_only = pytest.mark.skipif(IS_WINDOWS, reason="Windows cannot send this signal")
needs_console = pytest.mark.skipif(not HAS_CONSOLE, reason="Ctrl-Break needs a Windows console")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_worker_processes(parent):
    descendants = parent.children(recursive=True)
    return [process for process in descendants if "spawn_main" in " ".join(process.cmdline())]


@contextlib.contextmanager
def start_run(root_directory, flags, command_prefix=(), **popen_options):
    """Start the command line with `flags` in a new process group, as the run "run".

    Yield the process. On exit, kill it and assert that its stderr has no traceback.
    """
    group_options = (
        {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        if IS_WINDOWS
        else {"start_new_session": True}
    )
    command = build_command(root_directory, f"{flags} --name run")
    arguments = [*command_prefix, *command, "--stop_file", root_directory / "stop"]
    stderr_path = root_directory / "stderr.txt"
    with stderr_path.open("wb") as stderr_file:
        parent = psutil.Popen(arguments, **{"stderr": stderr_file} | group_options | popen_options)
    try:
        yield parent
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent.kill()
    assert b"Traceback" not in stderr_path.read_bytes()


def interrupt_and_wait(interrupt_run, parent, root_directory):
    """Call `interrupt_run`, and return the exit status of `parent` once its descendants exit."""
    descendants = parent.children(recursive=True)
    interrupt_run(parent, root_directory)
    exit_status = parent.wait(timeout=90)
    wait_until(lambda: all(map(has_exited, descendants)), timeout=20)
    return exit_status


def make_signal_sender(*signal_names):
    """Return a function that sends each of `signal_names` to a run's process group."""

    def send_signals(parent, _):
        for signal_name in signal_names:
            os.killpg(parent.pid, getattr(signal, signal_name))
            time.sleep(0.05)

    return send_signals


def create_stop_file(_, root_directory):
    (root_directory / "stop").touch()


def send_ctrl_break(parent, _):
    os.kill(parent.pid, signal.CTRL_BREAK_EVENT)


def read_checkpoint_steps(model_directory):
    return json.loads((model_directory / "model.json").read_bytes())["training"]["steps"]


def read_last_logged_steps(log_directory):
    return int((log_directory / "metrics.csv").read_text().splitlines()[-1].split(",")[0])


def has_logged_updates(log_directory, min_update_count=2):
    """Return whether a complete row of metrics.csv reports `min_update_count` updates."""
    path = log_directory / "metrics.csv"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return any(int(row["updates"]) >= min_update_count for row in csv.DictReader(lines))


@pytest.mark.parametrize(
    ("interrupt_run", "expected_status"),
    [
        pytest.param(make_signal_sender("SIGINT"), 130, id="ctrl-c", marks=posix_only),
        pytest.param(lambda parent, _: parent.terminate(), 130, id="sigterm", marks=posix_only),
        pytest.param(make_signal_sender("SIGTERM"), 130, id="group-sigterm", marks=posix_only),
        pytest.param(make_signal_sender("SIGHUP", "SIGHUP"), 130, id="sighup", marks=posix_only),
        pytest.param(send_ctrl_break, 130, id="ctrl-break", marks=needs_console),
        pytest.param(create_stop_file, 130, id="stop-file"),
        pytest.param(
            lambda parent, _: find_worker_processes(parent)[1].kill(), 1, id="killed-worker"
        ),
        pytest.param(lambda parent, _: parent.kill(), KILLED_STATUS, id="killed-parent"),
    ],
)
@pytest.mark.slow
def test_interrupted_run_exits_with_resumable_checkpoint(
    cli, toy, tmp_path, interrupt_run, expected_status
):
    flags = f"{TRAINING_FLAGS} --holdout 0 --workers 2 --steps 1e12 --max_seconds 300"
    model_directory = tmp_path / "models/run"
    log_directory = tmp_path / "logs/run"
    with start_run(tmp_path, flags) as parent:
        wait_until(model_directory.exists)
        assert len(find_worker_processes(parent)) == 2
        if sys.platform == "linux":
            memory_maps = Path(f"/proc/{parent.pid}/maps").read_text().splitlines()
            shared_maps = [line for line in memory_maps if "/dev/shm" in line]
            assert shared_maps
            assert all("(deleted)" in line for line in shared_maps)  # unlinked, so they cannot leak
        assert interrupt_and_wait(interrupt_run, parent, tmp_path) == expected_status
    if expected_status == 130:
        assert read_checkpoint_steps(model_directory) == read_last_logged_steps(log_directory)
        assert "A checkpoint is in" in (log_directory / "run.log").read_text("utf-8")
    assert cli(f"--mode update {TRAINING_FLAGS} {SHORT_BUDGET}").summary["loaded"] == "run"


@pytest.mark.parametrize(
    "interrupt_run",
    [
        pytest.param(make_signal_sender("SIGINT"), id="ctrl-c", marks=posix_only),
        pytest.param(make_signal_sender("SIGTERM"), id="group-sigterm", marks=posix_only),
        pytest.param(create_stop_file, id="stop-file"),
    ],
)
@pytest.mark.slow
def test_interrupted_batch_saves_current_run(cli, toy, tmp_path, interrupt_run):
    # No periodic checkpoint is written, so only the interruption can save the model.
    budget_flags = "--save_model_interval 1e9 --steps 1e12 --log_interval 5"
    flags = f"--code TOY --model DNN --workers 1 --seeds 2 {budget_flags}"
    with start_run(tmp_path, flags) as parent:
        wait_until(lambda: has_logged_updates(tmp_path / "logs/run/TOY-seed0", 6))
        assert not (tmp_path / "models/run").exists()
        assert interrupt_and_wait(interrupt_run, parent, tmp_path) == 130
    assert not (tmp_path / "logs/run/TOY-seed1").exists()
    assert cli("--mode test --load run/TOY-seed0").summary["training"]["updates"] > 5


@pytest.mark.parametrize(
    "signal_name", ["SIGINT", "SIGTERM", "SIGBREAK" if IS_WINDOWS else "SIGHUP"]
)
def test_signal_saves_checkpoint_and_restores_handler(cli, toy, tmp_path, monkeypatch, signal_name):
    append_row = MetricsLog.append_row
    signal_number = getattr(signal, signal_name)

    def fail_on_signal(*_):
        raise AssertionError(f"the command line did not handle {signal_name}")

    def append_row_and_raise_signal(metrics_log, row):
        append_row(metrics_log, row)
        if row["updates"] == 1:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(MetricsLog, "append_row", append_row_and_raise_signal)
    original_handler = signal.signal(signal_number, fail_on_signal)
    try:
        outcome = cli(f"{TRAINING_FLAGS} --workers 1 --steps 1e12 --max_seconds 300", name="run")
    finally:
        final_handler = signal.signal(signal_number, original_handler)
    assert outcome.status == 130
    assert final_handler is fail_on_signal
    assert read_checkpoint_steps(tmp_path / "models/run") == read_last_logged_steps(outcome.logs)


@posix_only
@pytest.mark.slow
def test_run_under_nohup_ignores_sighup(toy, tmp_path):
    flags = f"{TRAINING_FLAGS} --workers 1 --steps 1e12 --max_seconds 2"
    with start_run(tmp_path, flags, ["nohup"], stdout=subprocess.DEVNULL) as parent:
        wait_until(lambda: has_logged_updates(tmp_path / "logs/run"))
        assert interrupt_and_wait(make_signal_sender("SIGHUP"), parent, tmp_path) == 0


@pytest.mark.slow
def test_run_finishes_after_broken_pipe(toy, tmp_path):
    flags = f"{TRAINING_FLAGS} {SHORT_BUDGET}"
    with start_run(tmp_path, flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as parent:
        parent.stdout.readline()
        parent.stdout.close()
        assert parent.wait(timeout=120) == 0
    assert (tmp_path / "logs/run/summary.json").exists()


@posix_only
@pytest.mark.slow
def test_run_finishes_with_closed_stdout_and_stderr(toy, tmp_path):
    command_prefix = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh"]
    with start_run(tmp_path, f"{TRAINING_FLAGS} {SHORT_BUDGET}", command_prefix) as parent:
        assert parent.wait(timeout=120) == 0
    assert (tmp_path / "logs/run/summary.json").exists()


@pytest.mark.slow
def test_run_interrupted_during_startup_saves_no_model(toy, tmp_path):
    log_path = tmp_path / "logs/run/run.log"
    with start_run(tmp_path, f"{TRAINING_FLAGS} --workers 1") as parent:
        wait_until(lambda: log_path.exists() and b"Training DNN" in log_path.read_bytes())
        assert interrupt_and_wait(create_stop_file, parent, tmp_path) == 130
    assert not (tmp_path / "models/run").exists()


@pytest.mark.slow
def test_stop_event_interrupts_training_in_background_thread(toy, tmp_path):
    from a3c_trader.training.worker_pool import close_idle_pools

    close_idle_pools()  # so that the thread also starts the worker processes
    arguments = [*TRAINING_FLAGS.split(), "--workers=1", "--name=run", f"--home={tmp_path}"]
    log_directory = tmp_path / "logs/run"
    stop_event = StopEvent()
    exception_types = []

    def run_training():
        try:
            dispatch_command(main.parse_settings(arguments)[0], stop_event)
        except BaseException as error:
            exception_types.append(type(error))

    thread = threading.Thread(target=run_training)
    thread.start()
    wait_until(lambda: exception_types or has_logged_updates(log_directory))
    stop_event.set()
    thread.join()
    assert exception_types == [KeyboardInterrupt]
    assert read_checkpoint_steps(tmp_path / "models/run") == read_last_logged_steps(log_directory)


@pytest.mark.parametrize("successful_save_count", [0, 1])
@pytest.mark.slow
def test_full_disk_preserves_last_checkpoint(
    cli, toy, tmp_path, monkeypatch, successful_save_count
):
    from a3c_trader.networks import keras

    save_model = keras.Model.save
    requested_paths = []

    def save_until_disk_is_full(model, path):
        requested_paths.append(path)
        if len(requested_paths) <= successful_save_count:
            return save_model(model, path)
        Path(path).write_bytes(b"PK truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(keras.Model, "save", save_until_disk_is_full)
    outcome = cli(f"{TRAINING_FLAGS} --workers 1 --steps 200000", name="full")
    monkeypatch.setattr(keras.Model, "save", save_model)
    assert outcome.status == 1
    assert "No space left" in outcome.stderr
    assert not list((tmp_path / "models").rglob(".*"))
    assert cli("--mode test --load full").status == (0 if successful_save_count else 2)


@pytest.mark.slow
def test_killed_batch_resumes_without_repeating_finished_runs(cli, toy, tmp_path):
    batch_flags = f"{TRAINING_FLAGS} {SHORT_BUDGET} --seeds 6"
    with subprocess.Popen(build_command(tmp_path, f"{batch_flags} --name batch")) as parent:
        try:
            wait_until((tmp_path / "logs/batch/TOY-seed1/summary.json").exists)
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    wait_until(lambda: all(map(has_exited, descendants)), timeout=20)
    summary_paths = list(tmp_path.glob("logs/batch/*/summary.json"))
    modification_times = [path.stat().st_mtime_ns for path in summary_paths]
    assert 2 <= len(summary_paths) < 6
    cli(f"{batch_flags} --resume --lr 0.01", name="batch").assert_refused("--lr")
    assert len(cli(f"{batch_flags} --resume", name="batch").read_table("summary.csv")) == 6
    assert [path.stat().st_mtime_ns for path in summary_paths] == modification_times
