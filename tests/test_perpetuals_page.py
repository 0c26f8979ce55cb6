"""The commands of docs/perpetuals.md, against a loopback Binance."""

import shutil

import pandas as pd
import pytest

import main
from tests.binance_server import make_contract, make_contracts, serve_binance
from tests.test_docs import (
    MIN_BUDGET_FLAGS,
    PERPETUALS_PAGE,
    assert_backtest_output,
    extract_code_blocks,
    extract_commands,
    read_summary,
)

START = "2021-06-01"
END = "2022-12-31"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="the examples are written for bash")
def test_page_leads_from_the_download_to_a_paper_account(tmp_path, monkeypatch, set_clock):
    contracts = make_contracts(START, END)
    contracts["DEADUSDT"] = make_contract(START, END, settlement="2022-10-05", seed=99)
    monkeypatch.chdir(tmp_path)
    set_clock("2022-12-20 00:10")
    (cron_line,) = extract_code_blocks(PERPETUALS_PAGE, "cron")
    daily_flags = cron_line.partition("main.py")[2].partition("--home")[0].split()
    with serve_binance(monkeypatch, contracts):
        for line in extract_commands(PERPETUALS_PAGE).splitlines():
            # After so few steps, the model might fail validation and never trade.
            assert main.main(f"{line} {MIN_BUDGET_FLAGS} --no_fallback".split()) == 0
        for day in (21, 22, 23):
            set_clock(f"2022-12-{day} 00:10")
            assert main.main([*daily_flags, "--home", str(tmp_path)]) == 0

    for name, last_bar in (("perpetuals", "2022-12-19"), ("intraday", "2022-12-19 20:00")):
        assert_backtest_output(tmp_path / "logs" / name)
        last_date = read_summary(tmp_path / "logs" / name)["test"]["last"]
        assert pd.Timestamp(last_date) == pd.Timestamp(last_bar)
    account_directory = tmp_path / "logs/carry"
    signals = pd.read_csv(account_directory / "signals.csv")
    assert signals.date.iloc[-1] == "2022-12-22"
    assert not signals.late.any()
    ledger = pd.read_csv(account_directory / "ledger.csv")
    assert ledger.equity[0] == 20_000
    assert (ledger.carry[1:] != 0).all()
    holdings = pd.read_csv(account_directory / "holdings.csv")
    assert len(holdings)
    assert holdings.name.tolist() == holdings.code.str.replace("/USDT:", "").tolist()
    assert (holdings.quantity[holdings.name >= "COIN3"] % 1 == 0).all()
