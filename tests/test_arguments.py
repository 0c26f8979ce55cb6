"""Parsing of paths, dates and empty values from the command line and from config files."""

import codecs
import datetime as dt
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import main
from a3c_trader.settings import OPTIONS
from a3c_trader.settings.resolve import get_value_types
from a3c_trader.utils import UserError

VALUE_OPTIONS = [name for name in OPTIONS if {str, int, float} & set(get_value_types(name)[0])]


@pytest.mark.parametrize("name", [*VALUE_OPTIONS, "config"])
def test_empty_value_is_rejected(name):
    for value in ("", " "):
        with pytest.raises(UserError, match=name):
            main.parse_settings([f"--{name}", value])


@pytest.mark.parametrize("flags", ["--env a:b:c", "--env :", "--entry_point .a:B", "--data ."])
def test_malformed_name_is_rejected(cli, flags):
    cli(flags).assert_refused()


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """Return the directory that `~` expands to."""
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    return tmp_path


def test_tilde_in_config_expands_to_user_directory(user_directory, toy):
    (user_directory / "c.toml").write_text('home = "~"\ncode = "TOY"\nmode = "data"\nname = "a"')
    assert main.main(["--config", "~/c.toml"]) == 0
    assert (user_directory / "logs/a/bars.csv").exists()


@pytest.mark.parametrize(
    "name", ["home", "data", "funding", "codes_file", "stop_file", "load", "runs", "entry_point"]
)
def test_path_option_expands_tilde(user_directory, name):
    value = main.parse_settings([f"--{name}=~/x"])[0].get_values()[name]
    assert Path(value if isinstance(value, str) else value[0]) == user_directory / "x"


@pytest.mark.skipif(sys.platform == "win32", reason="on Windows, ~old is a user's home directory")
def test_file_name_with_leading_tilde_is_not_expanded(cli, toy, monkeypatch):
    monkeypatch.chdir(toy.parent)
    toy.rename("~old.csv")
    assert cli("--mode data --data ~old.csv").summary["code"] == "~old"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows non-Unicode file names")
def test_cp949_file_name_is_decoded(cli, toy, tmp_path):
    directory = tmp_path / os.fsdecode("내 시세".encode("cp949"))
    directory.mkdir()
    path = shutil.copy(toy, directory / os.fsdecode("삼성전자.csv".encode("cp949")))
    run = cli("--mode monkey --code TOY --data", path)
    assert run.read_table().equals(cli("--mode monkey --code TOY").read_table())
    assert cli("--config", run.logs / "settings.toml").read_table().equals(run.read_table())
    assert main.main(["--code=NASDAQ", "--tensorboard", f"--home={directory}"]) == 2
    batch = cli("--mode monkey --data", path, toy)
    assert batch.read_table("summary.csv").code.tolist() == ["삼성전자", "TOY"]
    assert (batch.logs / "summary.csv").read_bytes().startswith(codecs.BOM_UTF8)
    cli("--mode data --code", path.stem).assert_refused("삼성전자", "UTF-8")


@pytest.mark.parametrize("flag", ["--end_date", "--start_date", "--holdout"])
def test_resumed_batch_resolves_today_to_its_start_date(toy, tmp_path, monkeypatch, flag):
    def run_batch(day, *extra_arguments):
        """Run the batch on `day` of March 2022, and return the number of log directories."""

        class FrozenDate(dt.date):
            today = classmethod(lambda _: dt.date(2022, 3, day))

        monkeypatch.setattr("a3c_trader.settings.options.dt", SimpleNamespace(date=FrozenDate))
        arguments = f"--mode data --code TOY --resume {flag} today --home".split()
        assert main.main([*arguments, str(tmp_path), *extra_arguments]) == 0
        return len(list(tmp_path.glob("logs/*")))

    run_batch(2, "--name=b")
    for day, extra_arguments in ((3, ["--name=b"]), (4, [])):
        shutil.rmtree(tmp_path / "logs/b/TOY")
        assert run_batch(day, *extra_arguments) == 1
        settings_text = (tmp_path / "logs/b/TOY/settings.toml").read_text("utf-8")
        assert f'{flag[2:]} = "2022-03-02"' in settings_text
    assert run_batch(7) == 2  # the first batch is complete, so a new date starts a new batch
