"""--delay, --rebalance and --max_turnover in predictions and paper accounts, and order timing."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.backtesting.order_timing import classify_order_timing, delay_session_status
from a3c_trader.commands import paper
from a3c_trader.data import sessions
from tests.helpers import ROOT
from tests.paper_accounts import (
    DATES,
    PORTFOLIO_MODEL,
    SINGLE_MODEL,
    ScriptedAccount,
    load_yearly_schedule,
    make_prices,
)
from tests.test_paper import apply_split, truncate_to_date
from tests.test_paper_actions import resume_saved_account

SHARES_PATH = ROOT / "tests/format_2/portfolio/shares.parquet"
TOY_PATH = ROOT / "tests/format_2/data/TOY.csv"
MONDAY = 100  # an index of DATES
LATE_SOURCE_HOURS = 54  # from a bar's date to the morning of the second session after it


@pytest.fixture(autouse=True)
def share_schedules(monkeypatch):
    monkeypatch.setattr(sessions, "load_schedule", load_yearly_schedule)


@pytest.mark.parametrize(
    ("market_type", "free_equity", "before_count"),
    [("stock", 200, 3), ("krx", 200, 2), ("krx", 390, 4), ("stock", 99, 1)],
)
def test_purchase_precedes_open_only_if_cash_covers_its_reserve(
    market_type, free_equity, before_count
):
    is_opening = np.array([False, True, True, True])
    timing = classify_order_timing(is_opening, np.full(4, 100), free_equity, market_type)
    assert timing.tolist() == ["before_open"] * before_count + ["after_open"] * (4 - before_count)


@pytest.mark.parametrize(
    ("dates", "expected_deadline", "expected_end"),
    [
        (pd.bdate_range(end="2022-11-22", periods=50), "2022-11-28 14:30", "2022-11-28 21:00"),
        (
            pd.date_range("2022-11-22 09:30", periods=6, freq="h"),
            "2022-11-23 15:33",
            "2022-11-23 16:30",
        ),
    ],
)
def test_delayed_deadline_skips_closed_hours(set_clock, dates, expected_deadline, expected_end):
    set_clock("2022-11-23 06:00")  # the day before Thanksgiving
    status = delay_session_status(
        sessions.compute_session_status("A", "stock", dates, None), dates, 2
    )
    assert status.order_deadline == pd.Timestamp(expected_deadline)
    assert status.next_end_time == pd.Timestamp(expected_end)


def test_bars_that_are_as_late_as_the_delay_are_on_time(cli, set_clock):
    set_clock("2022-12-22 12:00")  # the last bar is Tuesday's, and Thursday's open is at 14:30
    arguments = "--load", PORTFOLIO_MODEL, "--data", SHARES_PATH
    assert cli("--mode predict --cash 50000", *arguments).summary["prediction"]["stale"]
    run = cli("--mode predict --cash 50000 --delay 1 --rebalance monthly", *arguments)
    prediction = run.summary["prediction"]
    assert not prediction["stale"] and not prediction["late"]
    assert prediction["open_time"] == "2022-12-22T14:30:00Z"
    assert "the open 2 bars after" in run.stdout and "before open" in run.stdout
    assert set(run.read_table("orders.csv").timing) == {"before_open"}


def test_prediction_waits_for_rebalance_and_buys_after_sales():
    model = at.load_model(PORTFOLIO_MODEL)
    universe = at.load_prices(SHARES_PATH, portfolio=True)
    scores = model.predict(universe, cash=50_000).scores
    closes = universe["close"].iloc[-1]
    holdings = (10_000 // closes[scores.index[-3:]]).to_dict()
    orders = model.predict(universe, cash=0, holdings=holdings).orders
    assert (orders.quantity > 0).any()
    assert ((orders.timing == "after_open") == (orders.quantity > 0)).all()
    prediction = model.predict(universe, cash=0, holdings=holdings, rebalance="weekly")
    assert prediction.orders.empty
    assert prediction.summary["next_rebalance"] == "2022-12-27"  # Monday is a holiday
    prediction = model.predict(universe, cash=0, holdings=holdings, max_turnover=1)
    assert prediction.orders.empty and prediction.summary["over_budget"]


def test_one_code_prediction_waits_for_rebalance_unless_account_is_new():
    model = at.load_model(SINGLE_MODEL)
    flags = {"cash": 1e8, "rebalance": "weekly"}
    assert "off_schedule" not in model.predict(TOY_PATH, **flags).summary
    assert model.predict(TOY_PATH, cash=1e8, position=10).quantity
    prediction = model.predict(TOY_PATH, position=10, **flags)
    assert prediction.quantity == 0 and prediction.summary["off_schedule"]


def run_late_sessions(account, table):
    """Order 100 AAA, then 50 more, and then report 90 held, from a source one session late."""
    account.advance(table, MONDAY, "--delay 1", {"AAA": 100}, LATE_SOURCE_HOURS)
    holdings = account.home / "holdings.csv"
    holdings.write_text("code,quantity\nAAA,90\n")
    flags = f"--holdings {holdings} --cash 89000"
    account.advance(table, MONDAY + 1, flags, {"AAA": 150}, LATE_SOURCE_HOURS)


def test_late_source_is_on_time_and_correction_keeps_delayed_order(tmp_path):
    account = ScriptedAccount(tmp_path, is_portfolio=True)
    table = make_prices(["AAA", "BBB"])
    run_late_sessions(account, table)
    run = account.update(table, MONDAY + 2, hours=LATE_SOURCE_HOURS)
    assert account.balances == {"cash": 89_000, "AAA": 90}
    assert not run.read_table("signals.csv").late.any()
    assert run.read_table("evidence.csv").counted.tolist() == [0, 0, 1]
    account.advance(table, MONDAY + 3)
    opens = table.open[MONDAY + 2 : MONDAY + 4]
    assert account.read_fills() == list(
        zip(DATES[opens.index], ["AAA"] * 2, [100, 60], opens, strict=True)
    )


def test_order_after_its_delayed_open_is_late(tmp_path):
    account = ScriptedAccount(tmp_path)
    table = make_prices()
    account.advance(table, MONDAY, "--delay 1", {"AAA": 100}, LATE_SOURCE_HOURS + 12)
    run = account.update(table, MONDAY + 3)
    assert run.read_table("signals.csv").late.tolist() == [True, False]
    assert [date for date, *_ in account.read_fills()] == [DATES[MONDAY + 3]]
    assert not run.read_table("evidence.csv").counted.any()


def test_format_3_journal_is_resumed(tmp_path):
    """It has the sessions of `run_late_sessions`."""
    account = resume_saved_account(tmp_path, "journal_3/logs/delayed", PORTFOLIO_MODEL)
    table = make_prices(["AAA", "BBB"])
    account.advance(table, MONDAY + 3, f"--data {account.data_path}")
    expected_cash = 89_000 - 60 * table.open[MONDAY + 3]
    assert account.balances == pytest.approx({"cash": expected_cash, "AAA": 150})


def test_missed_rebalance_is_made_at_next_session(cli):
    flags = f"--mode paper --rebalance weekly --load {SINGLE_MODEL} --data"
    off_schedule = [
        cli(flags, TOY_PATH, "--end_date", date, name="account")
        .summary["prediction"]
        .get("off_schedule", False)
        for date in ("20221207", "20221209", "20221215")
    ]
    assert off_schedule == [False, True, False]


def replay_account(cli, path, table, model, flags, date_count=60):
    """Return a paper replay of the last dates of `table`, and the test of those dates."""
    dates = np.sort(table.date.unique())[-date_count:]
    arguments = "--load", model, "--data", path
    for date in dates[:-1]:
        truncate_to_date(table, date).to_parquet(path)
        with patch.object(paper, "build_paper_result"):
            assert cli(f"--mode paper --cash 1e7 {flags}", *arguments, name="account").status == 0
    table.to_parquet(path)
    test_flags = f"--mode test --balance 1e7 --holdout {pd.Timestamp(dates[0]):%F} {flags}"
    return cli("--mode paper", name="account"), cli(test_flags, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--delay 1 --rebalance weekly", "--delay 2 --max_turnover 14 --stop_loss 0.08"]
)
def test_portfolio_replay_matches_backtest(cli, tmp_path, flags):
    table = pd.read_parquet(SHARES_PATH)
    dates = np.sort(table.date.unique())[-60:]
    codes = table.code.unique()
    table = apply_split(table, table.code.isin(codes[::2]) | (table.date >= dates[1]), 3)
    table = table[~(table.code.isin(codes[::3]) & table.date.isin(dates[20:23]))]
    flags += " --positions 5"
    runs = replay_account(cli, tmp_path / "shares.parquet", table, PORTFOLIO_MODEL, flags)
    fills = [
        run.read_table("fills.csv").sort_values(["date", "code"], ignore_index=True) for run in runs
    ]
    assert len(fills[0]) > 12
    pd.testing.assert_frame_equal(*fills, rtol=1e-9)
    pd.testing.assert_frame_equal(*(run.read_table() for run in runs), rtol=1e-9, atol=1e-6)


@pytest.mark.slow
def test_one_code_replay_matches_backtest(cli, tmp_path):
    table = pd.read_csv(ROOT / "tests/format_3/data/NOISE.csv").rename(columns=str.lower)
    table = table.assign(date=pd.to_datetime(table.date), adj_close=table.close)
    flags = "--delay 3 --rebalance 2 --max_turnover 15 --stop_loss 0.01 --no_fallback"
    model = ROOT / "tests/format_3/models/reward"
    runs = replay_account(cli, tmp_path / "NOISE.parquet", table, model, flags, date_count=30)
    ledgers = [run.read_table()[["date", "action", "quantity", "equity"]] for run in runs]
    assert ledgers[0].quantity.astype(bool).sum() > 5
    pd.testing.assert_frame_equal(*ledgers, rtol=1e-6)
