"""--universe krx against a loopback server, and the default of --delay on marcap's bars."""

import io
import logging
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.data.providers import download, marcap, remote_files
from a3c_trader.utils import UserError
from benchmarks.make_marcap import make_marcap, write_marcap
from tests.helpers import ROOT
from tests.marcap_server import serve_directory

NEWEST = "marcap-1997.parquet"
SAVED_MODEL = ROOT / "tests/format_2/portfolio/models/shares"


@pytest.fixture(scope="module")
def rows():
    return make_marcap(12, "1995-09-01", "1997-03-31")


@pytest.fixture
def server(rows, tmp_path, monkeypatch, set_clock):
    set_clock("1997-04-02 00:00")
    write_marcap(rows, tmp_path / "server")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0.0,))
    monkeypatch.setattr(remote_files, "BLOCK_BYTES", 512)
    with serve_directory(tmp_path / "server") as server:
        monkeypatch.setenv(marcap.URL_VARIABLE, server.url)
        yield server


@pytest.fixture
def refresh(server, tmp_path):
    """Run one download, and return the content of its files by name."""

    def refresh_files(start=None, end=None):
        server.replies.clear()
        paths = marcap.download_marcap(tmp_path / "copy", (start, end), lambda *_: None)
        return {path.name: path.read_bytes() for path in paths}

    return refresh_files


def read_served_files(server):
    return {path.name: path.read_bytes() for path in server.directory.iterdir()}


def get_statuses(server):
    return {name[7:11]: status for name, status, _ in server.replies}


def revise_file(server, name):
    path = server.directory / name
    pd.read_parquet(path).assign(Rank=0).to_parquet(path)


def read_delay(outcome):
    assert outcome.status == 0, outcome.stderr
    return tomllib.loads((outcome.logs / "settings.toml").read_text(encoding="utf-8"))["delay"]


def test_only_changed_files_are_fetched_again(server, refresh):
    assert refresh() == read_served_files(server)
    assert get_statuses(server) == {"1995": 200, "1996": 200, "1997": 200}
    revise_file(server, "marcap-1995.parquet")
    assert refresh() == read_served_files(server)
    assert get_statuses(server) == {"1995": 200, "1996": 304, "1997": 304}


def test_no_request_is_sent_within_max_age(server, refresh, set_clock):
    server.extra_headers["Cache-Control"] = "max-age=300"
    refresh()
    set_clock("1997-04-02 00:04")
    assert refresh() == read_served_files(server)
    assert not server.replies
    set_clock("1997-04-02 00:06")
    refresh()
    assert len(server.replies) == 3


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(None, "1996-05-01", {"1995", "1996"}), ("1997-03-01", "2030-01-01", {"1996", "1997"})],
)
def test_dates_select_the_years(server, refresh, start, end, expected):
    refresh()
    assert {name[7:11] for name in refresh(start, end)} == get_statuses(server).keys() == expected


def test_redirect_is_followed(server, refresh, monkeypatch):
    monkeypatch.setenv(marcap.URL_VARIABLE, f"{server.url}/moved/")
    assert refresh() == read_served_files(server)


def test_interrupted_download_resumes_in_the_next_command(server, refresh):
    server.faults[NEWEST] = ["truncate", 503]
    with pytest.raises(UserError, match=r"HTTP 503.*same command resumes"):
        refresh()
    files = refresh()
    assert files == read_served_files(server)
    name, status, byte_count = server.replies[0]
    assert (name, status) == (NEWEST, 206)
    assert byte_count <= len(files[NEWEST]) / 2 + 513


@pytest.mark.parametrize("fault", [None, "ignore If-Range", "ignore Range"])
def test_partial_file_is_not_joined_with_a_newer_version(server, refresh, fault):
    server.faults[NEWEST] = ["truncate", 503]
    with pytest.raises(UserError):
        refresh()
    revise_file(server, NEWEST)
    server.faults[NEWEST] = [fault, *[None] * (fault == "ignore If-Range"), 503]
    assert refresh() == read_served_files(server)


def encode_table(table):
    stream = io.BytesIO()
    table.to_parquet(stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    "kind", ["truncate", 403, 404, 429, 500, "html", "cut", "other columns", "older", "other year"]
)
def test_bad_reply_keeps_the_file(server, refresh, rows, kind, caplog):
    expected = refresh()
    revise_file(server, NEWEST)
    last_year = rows[rows.Date.dt.year == 1997]
    fault = {
        "html": b"<html>Sign in</html>",
        "cut": expected[NEWEST][:-100],
        "other columns": encode_table(last_year[["Date", "Code"]]),
        "older": encode_table(last_year[last_year.Date < "1997-03-31"]),
        "other year": expected["marcap-1996.parquet"],
    }.get(kind, kind)
    server.faults[NEWEST] = [fault, fault]
    assert refresh() == expected
    assert "Continuing with the files" in caplog.text
    server.faults.clear()
    assert refresh() == read_served_files(server)


@pytest.mark.parametrize("now", ["1997-04-03", "1998-01-05"])
def test_offline_run_uses_the_files(server, refresh, caplog, set_clock, now):
    expected = refresh()
    set_clock(now)
    server.shutdown()
    server.server_close()
    assert refresh() == expected
    assert "ConnectionError" in caplog.text


def test_outage_leaves_no_gap_between_years(server, refresh, rows, set_clock):
    set_clock("1996-11-01")
    write_marcap(rows[rows.Date < "1996-11-01"], server.directory)
    refresh()
    set_clock("1997-04-02")
    write_marcap(rows, server.directory)
    server.faults["marcap-1996.parquet"] = [500, 500]
    with pytest.raises(UserError, match="1996 is not completely downloaded"):
        refresh()


def test_new_year_may_have_no_file_yet(server, refresh, set_clock, caplog):
    set_clock("1997-12-31 16:00")  # 1998 in Seoul
    assert refresh() == read_served_files(server)
    assert get_statuses(server)["1998"] == 404
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_missing_year_is_refused(server, refresh):
    (server.directory / "marcap-1996.parquet").unlink()
    with pytest.raises(UserError, match="no file for 1996"):
        refresh()


@pytest.mark.parametrize("name", [NEWEST, f".{NEWEST}.json"])
def test_damaged_local_file_is_fetched_again(server, refresh, tmp_path, name):
    refresh()
    path = tmp_path / "copy" / name
    path.write_bytes(bytes(path.stat().st_size))
    assert refresh() == read_served_files(server)


def test_locked_file_is_still_refreshed(server, refresh, tmp_path, lock_file):
    refresh()
    revise_file(server, NEWEST)
    lock_file(tmp_path / "copy" / NEWEST)
    assert list(refresh().values())[-1] == read_served_files(server)[NEWEST]


def test_concurrent_commands_download_each_file_once(server, tmp_path):
    def download_files(_):
        return marcap.download_marcap(tmp_path / "copy", (None, None), lambda *_: None)

    with ThreadPoolExecutor(2) as pool:
        for paths in pool.map(download_files, range(2)):
            assert {path.name: path.read_bytes() for path in paths} == read_served_files(server)
    assert sorted(status for _, status, _ in server.replies) == [200] * 3 + [304] * 3


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ("--no_portfolio", "--no_portfolio"),
        ("--data x.csv", "two sources"),
        ("--end_date 19900101", "runs from 1995"),
    ],
)
def test_conflicting_flags_are_refused(server, cli, flags, fragment):
    cli(f"--mode data --universe krx {flags}").assert_refused(fragment)
    assert not server.replies


@pytest.mark.slow
def test_command_loads_the_same_bars_as_the_files(server, cli):
    outcome = cli("--mode data --universe krx")
    assert outcome.summary["code"] == "krx"
    assert "--delay" not in outcome.stdout
    expected = cli("--mode data --portfolio --data", server.directory).read_table("bars.csv")
    pd.testing.assert_frame_equal(outcome.read_table("bars.csv"), expected)
    selected = cli("--mode data --universe krx --code 000010 000020").read_table("bars.csv")
    assert set(selected.code) == {10, 20}


def test_marcap_defaults_to_a_delay_of_one_bar(server, cli, tmp_path, rows):
    outcome = cli("--mode monkey --universe krx")
    assert read_delay(outcome) == 1
    assert outcome.stdout.count("a session late") == 1
    assert read_delay(cli("--mode monkey --universe krx --delay 0")) == 0
    path = server.directory / "marcap-1996.parquet"
    assert read_delay(cli("--mode monkey --code 000010 --data", path)) == 1
    rows.drop(columns="Changes").to_parquet(tmp_path / "other.parquet")
    other_flags = "--mode monkey --portfolio --adjusted --data"
    assert read_delay(cli(other_flags, tmp_path / "other.parquet")) == 0


def test_library_rules_get_the_delay(server, tmp_path, rows):
    universe = at.load_prices(universe="krx", home=tmp_path)
    scores = universe["close"].pct_change(5)

    def get_fills(*prices, **flags):
        return at.backtest(scores, *prices, signal="scores", positions=2, **flags).fills

    expected = get_fills(universe, delay=1)
    assert not expected.equals(get_fills(universe, delay=0))
    pd.testing.assert_frame_equal(get_fills(universe="krx", home=tmp_path), expected)
    pd.testing.assert_frame_equal(get_fills(rows, portfolio=True), expected)


def test_library_call_without_prices_is_refused():
    with pytest.raises(UserError, match="Give prices"):
        at.backtest("monkey")


@pytest.mark.slow
def test_saved_model_keeps_its_own_delay(server, cli, tmp_path):
    shutil.copytree(SAVED_MODEL, tmp_path / "models" / "shares")
    assert read_delay(cli("--mode monkey --load shares --universe krx --holdout 0.2")) == 0


@pytest.mark.slow
def test_model_and_paper_account_inherit_the_universe(server, cli, rows, set_clock):
    write_marcap(rows[rows.Date < "1997-03-28"], server.directory)
    training = cli("--universe krx --model DNN --steps 2000 --workers 1", name="model")
    assert read_delay(training) == 1
    assert read_delay(cli("--mode test --universe krx")) == 1
    assert cli("--mode predict --load model").summary["code"] == "krx"
    opening = cli("--mode paper --load model", name="account")
    assert opening.summary["prediction"]["date"] == "1997-03-27"
    write_marcap(rows, server.directory)
    assert cli("--mode paper", name="account").summary["prediction"]["date"] == "1997-03-31"
