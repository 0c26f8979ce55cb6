"""Packaging, optional dependencies, and backward compatibility with format 1 files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT, SHORT_BUDGET

FORMAT_1_DIRECTORY = ROOT / "tests" / "format_1"
SOURCE_PATHS = [*ROOT.glob("*.py"), *ROOT.glob("a3c_trader/**/*.py")]


def assert_format_1_ledger_is_reproduced(cli, model_name):
    """Backtest the saved model `model_name`, and compare the result with its saved ledger."""
    expected = pd.read_csv(FORMAT_1_DIRECTORY / "logs" / model_name / "ledger.csv")
    # Format 1 ledgers have a constant slippage, with no estimated spread or market impact.
    actual = cli(f"--mode test --load {model_name} --slippage 0.0002").read_table()
    assert actual.action.equals(expected.action)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-3)
    np.testing.assert_allclose(actual.equity, expected.equity, rtol=1e-3)


@pytest.mark.parametrize("model_name", ["lstmdnn", "qlearning", "dvrl", "gru"])
@pytest.mark.slow
def test_format_1_model_reproduces_saved_ledger(cli, tmp_path, model_name):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    assert pd.read_csv(FORMAT_1_DIRECTORY / "logs" / model_name / "ledger.csv").action.nunique() > 1
    assert_format_1_ledger_is_reproduced(cli, model_name)


def test_format_1_files_load_in_test_update_compare_and_config(cli, tmp_path):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    assert_format_1_ledger_is_reproduced(cli, "dnn")
    assert cli(f"--mode update --load dnn {SHORT_BUDGET}").summary["test"]["looks"] == 2
    assert len(cli("--mode compare --runs dnn run1").read_table("summary.csv")) == 2
    config_run = cli(f"{SHORT_BUDGET} --config", tmp_path / "logs/dnn/settings.toml")
    assert config_run.summary["model"] == "DNN"
    expected = json.loads((FORMAT_1_DIRECTORY / "logs/hike/summary.json").read_text())["test"]
    assert cli("--mode test --load hike").summary["test"] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [
        ("ccxt", "--mode data --code BTC/USDT:USDT", "crypto"),
        ("ray", "--code NASDAQ --cluster unused", "cluster"),
        ("PySide6", "--mode gui", "gui"),
        ("imageio_ffmpeg", "--code NASDAQ --video", "video"),
        ("ale_py", "--config flickering_pong", "atari"),
        ("tensorboard", "--code NASDAQ --tensorboard", "tensorboard"),
    ],
)
def test_missing_extra_error_has_install_command(cli, monkeypatch, module, flags, extra):
    monkeypatch.setitem(sys.modules, module, None)
    cli(flags).assert_refused(f'pip install ".[{extra}]"')


def list_ignored_names(directory, names):
    """Return the `names` to exclude from a copy of the source. a3c_trader/data is a package."""
    root_names = ("data", "models", "logs", "tests") if Path(directory) == ROOT else ()
    return shutil.ignore_patterns(".*", "__pycache__", *root_names)(directory, names)


def copy_numba_cache(package_directory):
    """Copy the checkout's compiled functions. Numba ignores any whose source file differs."""
    for source_path in SOURCE_PATHS:
        directory = source_path.parent
        if directory != ROOT:
            destination = package_directory / directory.relative_to(ROOT / "a3c_trader")
        else:
            destination = package_directory
        for path in directory.glob(f"__pycache__/{source_path.stem}.*.nb[ic]"):
            shutil.copy(path, destination / "__pycache__")


@pytest.mark.parametrize("origin", ["directory", "git"])
@pytest.mark.slow
def test_installed_package_is_not_shadowed_by_user_modules(tmp_path, origin):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "내 폴더"
    shutil.copytree(ROOT, source_directory, ignore=list_ignored_names)
    requirement = source_directory
    if origin == "git":
        for git_arguments in (
            "init -q",
            "add .",
            "-c user.name=a -c user.email=a@localhost commit -qm all",
        ):
            subprocess.run(["git", *git_arguments.split()], cwd=source_directory, check=True)
        requirement = f"git+{source_directory.as_uri()}"
    pip_flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            *pip_flags,
            "--target",
            site_directory,
            requirement,
        ],
        check=True,
    )
    top_level_names = {
        path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"
    }
    assert top_level_names == {"a3c_trader", "bin"}
    python_file_count = len(list(site_directory.glob("a3c_trader/**/*.py*")))
    bytecode_file_count = len(list(site_directory.rglob("*.pyc")))
    assert python_file_count - bytecode_file_count == len(SOURCE_PATHS)

    copy_numba_cache(site_directory / "a3c_trader")
    working_directory.mkdir()
    for name in ("utils", "settings", "environment", "main", "agents", "networks"):
        (working_directory / f"{name}.py").write_text(f"raise SystemExit('imported {name}.py')")
    # The script has no `__main__` guard, so a worker process that imported it would fail.
    (working_directory / "script.py").write_text(
        "import a3c_trader as at\n"
        "model = at.train('NASDAQ', model='DNN', steps=5000, workers=1)\n"
        "print(at.__file__, at.backtest(model, 'NASDAQ').summary['verdict'])\n"
    )
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    run_options = {"cwd": working_directory, "env": environment, "check": True}
    if origin == "git":
        result = subprocess.run(
            [sys.executable, "script.py"], capture_output=True, text=True, **run_options
        )
        assert result.stdout.split(maxsplit=1) == [
            str(site_directory / "a3c_trader/__init__.py"),
            "no evidence\n",
        ]
    else:
        flags = ["--config", "market", *SHORT_BUDGET.split(), "--name", "첫 실행"]
        subprocess.run([next(site_directory.glob("bin/a3c-trader*")), *flags], **run_options)
        assert (working_directory / "logs/첫 실행/pl.png").exists()
