"""Trained models at a broker: the documented routine on marcap, and Binance's universe."""

import shutil

import pandas as pd
import pytest

import main
from a3c_trader.brokers.order_journal import OrderJournal
from benchmarks.make_marcap import make_marcap, write_marcap
from tests.binance_server import make_contract, serve_binance
from tests.broker_accounts import build_hosts_fixture
from tests.fake_kis import floor_to_tick
from tests.helpers import ROOT
from tests.marcap_server import serve_directory
from tests.test_docs import extract_code_blocks

kis_hosts = build_hosts_fixture("kis")
binance_hosts = build_hosts_fixture("binance")


def list_commands(page_name):
    blocks = extract_code_blocks(ROOT / "docs" / page_name, "bash")
    return [line.split()[2:] for line in "".join(blocks).splitlines()]


def test_both_languages_give_the_same_commands():
    assert list_commands("brokers.md") == list_commands("brokers.ko.md") != []


@pytest.mark.slow
def test_documented_commands_trade_and_a_top_up_equals_a_timely_source(
    tmp_path, kis_hosts, monkeypatch, capsys
):
    server = kis_hosts.demo
    server.bars = bars = make_marcap(40, "2024-01-02", "2026-04-16", event_rate=0)
    last_rows = bars[bars.Date == "2026-04-16"].set_index("Code")
    server.closes = server.prices = last_rows.Close.map(floor_to_tick).to_dict()
    kis_hosts.clock.now = pd.Timestamp("2026-04-16 23:20")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "marcap").mkdir()
    write_marcap(bars[bars.Date < "2026-04-16"], tmp_path / "marcap")
    train, open_account, submit, correct = list_commands("brokers.md")

    def run_command(arguments, flags=""):
        assert main.main([*arguments, *flags.split()]) == 0, capsys.readouterr().err

    with serve_directory(tmp_path / "marcap") as marcap:
        kis_hosts.ports[marcap.url] = marcap.server_port
        monkeypatch.setenv("A3C_MARCAP_URL", marcap.url)
        run_command(train, "--steps 1000 --workers 1")
        run_command(open_account)
        assert main.main([*open_account, "--name", "stale", "--delay", "0"]) == 2
        assert "--top_up" in capsys.readouterr().err
        for is_cached in False, True:
            server.requests.clear()
            run_command(open_account, "--name topped --delay 0 --top_up")
            assert any("chartprice" in request.path for request in server.requests) != is_cached
        assert not server.writes
        run_command(submit)
        holdings = pd.read_csv("logs/demo/holdings.csv", dtype={"code": str})
        assert holdings.set_index("code").quantity.to_dict() == server.holdings != {}
        shutil.copy("logs/demo/holdings.csv", "mine.csv")
        server.cash += 2_000_000
        run_command(correct)
        assert OrderJournal(tmp_path / "logs/demo").foreign_quantities == {}
    (tmp_path / "timely" / "data").mkdir(parents=True)
    write_marcap(bars, tmp_path / "timely" / "data")
    run_command([], "--mode paper --name paper --load korea --cash 1e7 --delay 0 --data timely")
    topped, timely = (pd.read_csv(f"logs/{name}/orders.csv") for name in ("topped", "paper"))
    assert len(timely) and (timely.date == "2026-04-16").all()
    pd.testing.assert_frame_equal(topped, timely)


@pytest.mark.slow
def test_a_neutral_model_of_binances_universe_trades_fractional_sizes_like_paper(
    cli, binance_hosts, monkeypatch
):
    server = binance_hosts.demo
    server.min_notional = 0
    coins = ["BTC", "1000SHIB", "币安人生", "AAA", "BBB", "CCC"]
    contracts = {
        f"{coin}USDT": make_contract("2021-01-01", "2022-06-20", 30 * 4**seed, 3, seed=seed)
        for seed, coin in enumerate(coins)
    }
    monkeypatch.setattr(
        "tests.binance_server.route_requests", lambda _, ports: binance_hosts.ports.update(ports)
    )
    binance_hosts.clock.now = pd.Timestamp("2022-06-14")
    with serve_binance(monkeypatch, contracts):
        flags = "--market_neutral --no_fallback --fee 0 --slippage 0 --impact 0"
        outcome = cli(f"--universe binance --workers 1 --steps 2000 {flags}", name="model")
        assert outcome.status == 0, outcome.stderr
        for date in pd.date_range("2022-06-14", periods=4):
            binance_hosts.clock.now = date + pd.Timedelta(minutes=2)
            server.prices = {coin: contracts[f"{coin}USDT"].bars.open[date] for coin in coins}
            broker_holdings = server.holdings
            flags = f"--load model --cash {server.min_cash} --no_fallback" * (date.day == 14)
            paper = cli(f"--mode paper {flags}", name="paper")
            account = cli(f"--mode trade --broker binance --submit {flags}", name="account")
            assert account.status == 0, account.stderr
    holdings = paper.read_table("holdings.csv").set_index("code").quantity
    expected = {f"{coin}/USDT:USDT": quantity for coin, quantity in broker_holdings.items()}
    assert holdings.to_dict() == expected
    assert holdings.min() < 0 < holdings.max() and (holdings % 1).any()
    assert account.read_table().equity.tolist() == pytest.approx(paper.read_table().equity.tolist())
