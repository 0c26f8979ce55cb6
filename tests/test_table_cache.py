"""The cache of parsed tables: a warm run equals a cold one, whatever happened in between."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from a3c_trader.data import table_cache, universe_loader, universe_sources
from a3c_trader.data.top_up import append_sessions
from a3c_trader.pipelines import portfolio
from a3c_trader.training.model import Model
from benchmarks.make_marcap import make_marcap, write_marcap
from tests.helpers import ROOT, resolve_universe_call

YEARS = ["2017", "2018"]


@pytest.fixture(autouse=True)
def parsed_years(monkeypatch):
    """Cache files of any size, and record the year of each one that is parsed."""
    monkeypatch.setattr(table_cache, "MIN_SOURCE_BYTES", 0)
    years = []
    load_table = universe_loader.load_universe_table

    def record_and_load(source, *arguments):
        years.append(source.stem[-4:] if isinstance(source, Path) else None)
        return load_table(source, *arguments)

    monkeypatch.setattr(universe_loader, "load_universe_table", record_and_load)
    return years


def make_rows(seed=0, code_count=10):
    return make_marcap(code_count, "2017-10-02", "2018-02-28", seed, event_rate=0.03)


@pytest.fixture
def load(tmp_path, parsed_years):
    """Write a market, and return a function that loads it through the cache."""
    write_marcap(make_rows(), tmp_path / "marcap")

    def load_with_cache(**flags):
        parsed_years.clear()
        return resolve_universe_call(tmp_path / "marcap", home=tmp_path, **flags)[1]

    return load_with_cache


def list_entries(home):
    return sorted(home.glob("data/cache/*"))


def describe_universe(universe):
    """Return everything in `universe` that orders depend on, to the bit."""
    return {
        "bars": {
            prices.code: [prices.market, prices.rows, prices.dates.asi8.tolist()]
            + [(name, column.to_numpy().tobytes()) for name, column in prices.bars.items()]
            for prices in universe.price_series
        },
        "masks": [universe.is_constituent.tolist(), universe.is_tradable.tolist()],
        "delistings": universe.listings.delistings.tolist(),
        "names": {code: names.to_dict() for code, names in universe.company_names.items()},
        "range": [universe.rows, universe.is_late],
    }


def revise_rows(rows, kind, index):
    """Return `rows` after the source has revised the one at `index`, or its whole code."""
    rows = rows.copy()
    label = rows.index[index % len(rows)]
    if kind == "close":
        rows.loc[label, "Close"] += 7
    elif kind == "halt":
        rows.loc[label, ["Open", "High", "Low", "Volume"]] = 0
    elif kind == "name":
        rows.loc[label, "Name"] = "새이름"
    elif kind == "row":
        rows = rows.drop(label)
    elif kind == "code":
        rows = rows[rows.Code != rows.Code[label]]
    return rows


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    mornings=st.lists(
        st.tuples(
            st.integers(1, 20),
            st.sampled_from(["none", "close", "halt", "name", "row", "code"]),
            st.integers(0, 10**6),
        ),
        min_size=2,
        max_size=3,
    ),
)
def test_warm_universe_equals_cold_one(parsed_years, seed, mornings):
    rows = make_rows(seed, 14)  # with splits, bonus issues, halts, listings and delistings
    last_date = pd.Timestamp("2017-12-26")
    with tempfile.TemporaryDirectory() as home:
        directory = Path(home, "marcap")
        write_marcap(rows[rows.Date <= last_date], directory)
        resolve_universe_call(directory, home=home, liquid=4)
        for date_count, kind, index in mornings:
            old_files = {path.read_bytes() for path in directory.iterdir()}
            last_date += pd.offsets.BDay(date_count)
            rows = revise_rows(rows, kind, index)
            write_marcap(rows[rows.Date <= last_date], directory)
            parsed_years.clear()
            _, warm = resolve_universe_call(directory, home=home, liquid=4)
            paths = sorted(directory.iterdir())
            assert parsed_years == [p.stem[-4:] for p in paths if p.read_bytes() not in old_files]
            _, cold = resolve_universe_call(directory, liquid=4)
            assert describe_universe(warm) == describe_universe(cold)


@pytest.mark.slow
def test_warm_paper_account_equals_cold_one(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_2/portfolio/models", tmp_path / "models")
    rows = make_marcap(40, "2023-01-02", "2024-02-29", event_rate=0.01)
    for index, date in enumerate(rows.Date.unique()[-12::4]):
        rows = revise_rows(rows, "close", 999 * index)
        write_marcap(rows[rows.Date <= date], tmp_path / "marcap")
        flags = "--mode paper --load shares --no_fallback --positions 5 --liquid 15 --data"
        with monkeypatch.context() as patch:  # only a child process can run the model
            patch.setattr(universe_sources, "MIN_LARGE_SOURCE_BYTES", 0)
            patch.setattr(portfolio, "can_overlap_import", lambda: True)
            patch.delattr(Model, "load_agents")
            warm = cli(flags, tmp_path / "marcap", name="warm")
        shutil.rmtree(tmp_path / "data" / "cache")
        cold = cli(flags, tmp_path / "marcap", name="cold")
        for name in ("orders.csv", "ledger.csv", "holdings.csv"):
            pd.testing.assert_frame_equal(
                warm.read_table(name), cold.read_table(name), check_exact=True
            )
    assert len(warm.read_table("holdings.csv"))


@pytest.mark.slow
def test_account_is_unchanged_by_skipping_ended_codes(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_2/portfolio/models", tmp_path / "models")
    write_marcap(make_marcap(120, "2018-01-01", "2024-02-29", event_rate=0.005), tmp_path / "all")
    flags = "--mode paper --load shares --no_fallback --positions 5 --liquid 15 --end_date"
    for date in ("2023-11-01", "2023-12-15", "2024-02-29"):
        outcome = cli(flags, date, "--data", tmp_path / "all", name="skipping")
        with monkeypatch.context() as patch:
            patch.setattr(universe_sources, "drop_ended_codes", lambda *_: None)
            expected = cli(flags, date, "--data", tmp_path / "all", name="complete")
        for name in ("orders.csv", "ledger.csv", "holdings.csv"):
            pd.testing.assert_frame_equal(
                outcome.read_table(name), expected.read_table(name), check_exact=True
            )
    assert "codes that ended before 2022-06-19" in outcome.stdout
    assert len(outcome.read_table("holdings.csv"))


def test_change_of_equal_size_and_time_is_detected(load, tmp_path, parsed_years):
    path = tmp_path / "marcap" / "marcap-2017.parquet"
    path.unlink()
    rows = make_rows()
    (path := path.with_suffix(".csv")).write_text(rows[rows.Date < "2018"].to_csv(), "utf-8")
    load()
    status = path.stat()
    path.write_text(path.read_text("utf-8").replace("합성0", "변경0"), "utf-8")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load().company_names["000010"].iloc[0] == "변경0"
    assert parsed_years == ["2017"]


def test_settings_and_program_are_in_the_key(load, parsed_years, monkeypatch):
    load()
    load(liquid=3, end_date="2018-01-31")
    assert parsed_years == []
    expected = load(features="Amount")["Amount"]
    assert parsed_years == YEARS
    pd.testing.assert_frame_equal(load(features="Amount")["Amount"], expected)
    assert parsed_years == []
    monkeypatch.setattr(table_cache, "compute_program_digest", lambda: "next")
    load()
    assert parsed_years == YEARS


@pytest.mark.parametrize("kind", ["empty", "truncated", "flipped"])
def test_damaged_entry_is_rebuilt(load, tmp_path, parsed_years, kind):
    expected = describe_universe(load())
    for path in list_entries(tmp_path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content[: {"empty": 0, "truncated": 1000, "flipped": None}[kind]])
    assert describe_universe(load()) == expected
    assert parsed_years == YEARS
    load()
    assert parsed_years == []


def test_entry_cannot_hold_objects(load, tmp_path, parsed_years):
    expected = describe_universe(load())
    for path in list_entries(tmp_path):
        key, _, rest = path.read_bytes().partition(b"\n")
        content = memoryview(rest[table_cache.INTEGER_BYTES :].replace(b'"<f8"', b'  "O"', 1))
        path.write_bytes(key + b"\n" + table_cache.compute_checksum(content) + content)
    assert describe_universe(load()) == expected
    assert parsed_years == YEARS


def test_locked_entry_and_unwritable_cache_only_cost_time(load, tmp_path, lock_file):
    load()
    unlock_functions = [lock_file(path) for path in list_entries(tmp_path)]
    write_marcap(make_rows(1), tmp_path / "marcap")
    expected = describe_universe(resolve_universe_call(tmp_path / "marcap")[1])
    assert describe_universe(load()) == expected
    assert len(list_entries(tmp_path)) == 2
    for unlock in unlock_functions:
        unlock()
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "data").touch()
    assert describe_universe(load()) == expected


def test_file_replaced_during_parsing_is_not_cached(load, tmp_path, monkeypatch):
    parse = universe_loader.parse_long_table

    def parse_and_replace_files(*arguments):
        write_marcap(make_rows(1), tmp_path / "marcap")
        return parse(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(universe_loader, "parse_long_table", parse_and_replace_files)
        load()
    expected = describe_universe(resolve_universe_call(tmp_path / "marcap")[1])
    assert describe_universe(load()) == expected


def test_concurrent_loads_agree(load, parsed_years):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: describe_universe(load()), range(2))
    assert first == second == describe_universe(load())
    assert parsed_years == []


def test_size_is_bounded_and_abandoned_writes_are_deleted(load, tmp_path, monkeypatch):
    load()
    max_bytes = sum(path.stat().st_size for path in list_entries(tmp_path)) + 100
    monkeypatch.setattr(table_cache, "MAX_CACHE_BYTES", max_bytes)
    (abandoned_path := tmp_path / "data" / "cache" / "killed.tmp").touch()
    os.utime(abandoned_path, (0, 0))
    load(features="Amount")
    assert 0 < sum(path.stat().st_size for path in list_entries(tmp_path)) <= max_bytes
    assert not abandoned_path.exists()


def test_warning_of_an_invalid_line_is_repeated(load, tmp_path, caplog):
    path = tmp_path / "marcap" / "marcap-2018.parquet"
    rows = pd.read_parquet(path)
    rows.assign(Close=rows.Close.mask(rows.index == 5, np.inf)).to_parquet(path)
    load()
    load()
    assert caplog.text.count("Dropped 1 such lines") == 2


def test_library_writes_no_cache_without_home(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resolve_universe_call(tmp_path / "marcap")
    assert not (tmp_path / "data").exists()


def test_return_to_an_earlier_name_is_kept():
    rows = make_rows()
    is_renamed = (rows.Code == "000010") & (rows.Date.dt.month == 12)
    rows.loc[is_renamed, "Name"] = "새이름"
    names = resolve_universe_call(rows[::-1])[1].company_names["000010"]
    assert names.tolist() == ["합성0", "새이름", "합성0"]
    assert names.index.strftime("%m-%d").tolist() == ["10-02", "12-01", "01-01"]


def test_appended_session_equals_the_published_one(tmp_path, set_clock):
    set_clock("2018-03-01")
    rows = make_marcap(26, "2017-10-02", "2018-02-28", event_rate=0)
    rows = rows[(rows.Code != "000020") | (rows.Date < "2018-01-10")]
    is_last = rows.Date == "2018-02-28"
    rows.loc[is_last & (rows.Code == "000010"), "Changes"] += 900  # an ex-rights date
    write_marcap(rows, tmp_path / "complete")
    write_marcap(rows[~is_last], tmp_path / "late")
    for path in (tmp_path / "late").iterdir():
        os.utime(path, (0, pd.Timestamp("2018-02-27 12:00").timestamp()))
    late_settings, universe = resolve_universe_call(tmp_path / "late", home=tmp_path, liquid=8)
    bars = rows[is_last].rename(columns=str.lower).rename(columns={"changes": "change"})
    extended = append_sessions(universe, bars[bars.code.isin(universe.codes)], late_settings)
    expected = resolve_universe_call(tmp_path / "complete", liquid=8)[1]
    assert describe_universe(extended) == describe_universe(expected)
