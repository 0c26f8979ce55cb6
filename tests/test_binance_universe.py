"""--universe binance against a loopback archive and API."""

import sys
import tomllib
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import a3c_trader as at
from a3c_trader.brokers.exchange import remove_punctuation
from a3c_trader.data.providers.binance import api, archive, table
from a3c_trader.data.providers.binance.universe import download_perpetuals
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError
from tests.binance_server import Contract, compress_csv, make_contract, serve_binance

START = "2022-03-01"
END = "2022-08-20"
NOW = "2022-06-14 00:10"  # the archive has May, and days up to 12 June
BTC = "BTC/USDT:USDT"


@cache
def make_market():
    return {
        "BTCUSDT": make_contract(START, END, 100_000, 3),
        "币安人生USDT": make_contract("2022-04-10 12:00", END, 2e-5, 0, funding_hours=4, seed=1),
        "DEADUSDT": make_contract(START, END, 2, settlement="2022-04-20 08:00", seed=2),
    }


@pytest.fixture
def server(monkeypatch, set_clock):
    set_clock(NOW)
    with serve_binance(monkeypatch, dict(make_market())) as server:
        yield server


@pytest.fixture
def download(server, tmp_path):
    def download_table(start=None, end=None, progress=lambda *_: None, **flags):
        server.targets.clear()
        settings = Settings.from_values({"universe": "binance", "home": str(tmp_path), **flags})
        return download_perpetuals(settings, (start, end), progress)

    return download_table


def select_bars(result, symbol):
    return result.table[result.table.code == f"{symbol[:-4]}/USDT:USDT"].set_index("date")


def assert_complete(server, result, last_date, interval="1d", symbols=None):
    """Check that each contract has its traded bars up to `last_date`, with all their funding."""
    duration = pd.Timedelta(hours=4 if interval == "4h" else 24)
    for symbol in symbols or server.contracts:
        contract = server.contracts[symbol]
        expected = contract.get_bars(interval)[: pd.Timestamp(last_date)].query("volume > 0")
        bars = select_bars(result, symbol)
        assert bars.index.tolist() == expected.index.tolist()
        assert (bars[expected.columns] == expected.to_numpy()).all(axis=None)
        rates = contract.rates.groupby(contract.rates.index.ceil(duration) - duration).sum()
        np.testing.assert_allclose(bars.funding, rates.reindex(bars.index), atol=1e-12)


@pytest.mark.parametrize(("interval", "last_date"), [("1d", "06-13"), ("4h", "06-13 20:00")])
def test_every_contract_has_its_complete_bars_and_funding(
    server, download, tmp_path, monkeypatch, interval, last_date
):
    server.page_size = 2
    monkeypatch.setattr(api, "MAX_PAGE_SIZE", 50)
    fractions = {}
    result = download(interval=interval, progress=lambda f, label: fractions.update({label: f}))
    assert_complete(server, result, f"2022-{last_date}", interval)
    assert result.delay == 0
    assert result.lots == {BTC: 0.001, "币安人生/USDT:USDT": 1, "DEAD/USDT:USDT": 0.1}
    assert fractions["downloading months"] == 1
    assert not server.list_targets("/daily/", ".zip")
    assert not server.list_targets("fundingRate?", "symbol=")
    cached_files = (tmp_path / "data/downloads/binance").glob("[!.]*")
    assert [path.name for path in cached_files] == ["perpetuals.sqlite"]


def test_only_usdt_perpetuals_are_downloaded_under_codes_that_ccxt_lists(server, download):
    contract = server.contracts["BTCUSDT"]
    others = ["BTCUSDC", "BTCBUSD", "ETHBTC", "BTCUSDT_220624", "BTCUSDTSETTLED", "USDCUSDT"]
    server.contracts |= dict.fromkeys([*others, "ICPUSDT_SETTLED"], contract)
    codes = set(download().table.code)
    assert len(codes) == len(make_market())
    assert not [symbol for symbol in others if server.list_targets(symbol)]
    markets = api.ExchangeClient(api.EXCHANGE_NAME, BTC).exchange.load_markets()
    assert codes <= markets.keys()
    assert len(set(map(remove_punctuation, codes))) == len(codes)


def test_later_runs_request_only_what_is_new(server, download, set_clock):
    download()
    set_clock("2022-06-14 23:00")
    download()
    assert server.targets == []
    set_clock("2022-06-15 00:10")
    assert_complete(server, download(), "2022-06-14")
    # Two lists of symbols, the markets, the bars of two live contracts, and one page of rates.
    assert len(server.targets) == 6
    set_clock("2022-07-09 00:10")
    assert_complete(server, download(), "2022-07-08")
    assert len(server.list_targets(".zip")) == len(server.list_targets("-2022-06.zip")) == 6


def test_dates_limit_the_download_and_can_be_extended(server, download, set_clock):
    set_clock("2023-09-01")
    server.contracts = {"BTCUSDT": make_contract("2022-01-01", "2023-09-02")}
    assert download("2023-06-15", "2023-06-30").table.date.min() == pd.Timestamp("2022-05-01")
    assert not server.list_targets("2022-04.zip")
    result = download(None, "2023-06-30")
    assert len(server.list_targets(".zip")) == 8
    assert_complete(server, result, "2023-06-30")
    download("2022-03-01", "2022-06-30")
    assert server.targets == []


def test_new_and_newly_settled_contracts_are_included(server, download, set_clock):
    download()
    server.contracts["NEWUSDT"] = make_contract("2022-06-16 08:00", END)
    server.contracts["BRIEFUSDT"] = make_contract("2022-06-15", END, settlement="2022-06-18")
    set_clock("2022-06-25 00:10")
    assert_complete(server, download(), "2022-06-24")
    assert not server.list_targets("NEWUSDT", ".zip")


def test_days_that_a_monthly_file_lacks_come_from_daily_files(server, download):
    contract = server.contracts["BTCUSDT"]
    server.contracts["BTCUSDT"] = replace(contract, omitted_days={"2022-03-31", "2022-04-01"})
    bars = select_bars(download(), "BTCUSDT")
    assert bars.close.tolist() == contract.get_bars("1d").close[:"2022-06-13"].tolist()
    assert len(server.list_targets("/daily/", ".zip")) == 2
    # Those days' rates are missing too, and the day before has lost its closing payment.
    assert bars.index[bars.funding.isna()].strftime("%m-%d").tolist()[:3] == [
        *("03-30", "03-31", "04-01")
    ]


def test_a_revised_file_replaces_rows_and_removes_none(server, download, set_clock):
    download()
    row = f"{pd.Timestamp('2022-03-05').value // 1000},5,7,4,6,1.5,0,0,0,0,0,0"  # in microseconds
    server.replaced_files["BTCUSDT-1d-2022-03.zip"] = compress_csv("revised.csv", [row])
    set_clock("2022-07-09 00:10")
    closes = select_bars(download(), "BTCUSDT").close["2022-03-01":"2022-03-31"]
    assert len(closes) == 31
    assert closes["2022-03-05"] == 6


def test_rates_that_the_shared_request_omits_are_requested_by_symbol(server, download):
    server.choose_fault = lambda target: (
        (200, []) if "fundingRate?" in target and "symbol=" not in target else None
    )
    assert_complete(server, download(), "2022-06-13")


@pytest.mark.parametrize(("interval", "delay"), [("1d", 1), ("4h", 8)])
def test_archive_alone_ends_with_its_funding_and_is_late(server, download, caplog, interval, delay):
    server.is_restricted = True
    result = download(interval=interval)
    assert_complete(server, result, "2022-05-30" if delay == 1 else "2022-05-31 16:00", interval)
    assert result.delay == delay
    assert "API is unavailable" in caplog.text
    assert not server.list_targets("/daily/", ".zip")

    bars = select_bars(download(interval=interval, mode="predict"), "BTCUSDT")
    assert f"{bars.index[-1]:%m-%d}" == "06-12"
    assert bars.funding["2022-06-01":].isna().all()


def test_archive_alone_serves_a_user_without_ccxt(download, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ccxt", None)
    assert download().delay == 1
    assert "'crypto' extra" in caplog.text


def test_a_mirror_replaces_both_hosts_of_the_archive(server, download, monkeypatch):
    monkeypatch.setenv(archive.URL_VARIABLE, f"{archive.LISTING_URL}/")
    assert_complete(server, download(), "2022-06-13")
    assert server.list_targets(".zip") == server.list_targets("/data.binance.vision/data/")


def test_a_partly_published_date_is_left_out(server, download, set_clock):
    download()
    set_clock("2022-06-15 00:10")
    server.choose_fault = lambda target: 503 if "symbol=币安" in target else None
    result = download(mode="predict")
    assert_complete(server, result, "2022-06-13")
    assert result.delay == 0  # one outage is not a ban

    set_clock("2022-06-16 09:00")
    server.is_restricted = True
    server.choose_fault = lambda target: 404 if "币安人生USDT-1d-2022-06-15.zip" in target else None
    assert download(mode="predict").table.date.max() == pd.Timestamp("2022-06-14")


@pytest.mark.parametrize("fault", [503, 403, "truncate", (200, b"<html>Sign in</html>")])
def test_a_failed_download_resumes_and_an_outage_loses_nothing(
    server, download, set_clock, caplog, fault
):
    server.choose_fault = lambda target: fault if "BTCUSDT-1d-2022-05.zip" in target else None
    with pytest.raises(UserError, match="The same command resumes"):
        download()
    server.choose_fault = lambda target: None
    download()
    assert not server.list_targets("BTCUSDT-1d-2022-04.zip")
    set_clock("2022-07-09 00:10")
    server.choose_fault = lambda target: fault
    assert_complete(server, download(mode="predict"), "2022-06-13")
    assert "Continuing with its cached files" in caplog.text
    set_clock("2022-12-01")
    with pytest.raises(UserError, match="--end_date 2022-06-13 uses the cached bars"):
        download()
    assert_complete(server, download(None, "2022-06-13"), "2022-06-13")


def test_an_interrupted_download_keeps_its_files(server, download):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(progress=interrupt)
    first_files = server.list_targets(".zip")
    assert_complete(server, download(), "2022-06-13")
    assert first_files
    assert not {*first_files} & {*server.targets}


def test_a_file_that_the_archive_holds_corrupt_is_replaced_by_daily_ones(server, download, caplog):
    server.replaced_files["DEADUSDT-1d-2022-04.zip"] = b"PK\x03\x04 truncated"
    assert_complete(server, download(), "2022-06-13")
    assert "unreadable" in caplog.text


def test_bad_requests_and_a_damaged_cache_are_refused(download, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--interval 1d or 4h"):
        download(interval="1m")
    with pytest.raises(UserError, match="runs from 2020-01"):
        download(None, "2019-06-30")
    with pytest.raises(UserError, match="no perpetual between"):
        download(None, "2021-06-30")
    monkeypatch.setenv(archive.URL_VARIABLE, "ftp://127.0.0.1")
    with pytest.raises(UserError, match=archive.URL_VARIABLE):
        download()
    (tmp_path / "data/downloads/binance/perpetuals.sqlite").write_bytes(b"text" * 1000)
    with pytest.raises(UserError, match="Delete it"):
        download()


def test_funding_is_summed_after_the_open_up_to_the_close():
    hour = 3_600_000.0
    payments = np.array([[0, 1], [4 * hour + 9, 2], [8 * hour, 4], [12 * hour, 8]], float)
    sums, is_missing = table.sum_funding_rates(np.array([0, 8 * hour]), 8 * hour, payments)
    np.testing.assert_equal(sums, [2 + 4, np.nan])  # the payment at 16:00 is not known
    assert is_missing.tolist() == [False, True]


@pytest.mark.parametrize("relisting_date", ["2022-04-04", "2022-04-25"])
def test_a_holding_is_not_carried_into_a_relisted_symbol(server, tmp_path, relisting_date):
    old = make_contract("2021-09-01", pd.Timestamp(relisting_date), 150, settlement="2022-04-01")
    new = make_contract(pd.Timestamp(relisting_date) + pd.Timedelta(days=1), END, 1.5)
    bars = pd.concat([old.bars, new.bars])
    server.contracts["BNXUSDT"] = Contract(bars, pd.concat([old.rates, new.rates]))
    universe = at.load_prices(universe="binance", home=tmp_path)
    weights = pd.DataFrame({"BNX/USDT:USDT": -0.5}, pd.DatetimeIndex(["2022-03-21"]))
    result = at.backtest(weights, universe, holdout="20220320", balance=100_000)
    assert result.fills.price.iloc[1] == pytest.approx(old.bars.close.iloc[-1], rel=0.002)
    assert result.fills.quantity.sum() == 0
    assert result.ledger.equity[result.ledger.date > "2022-04-15"].nunique() == 1
    assert universe["close"]["BNX/USDT:USDT"].iloc[-1] == new.bars.close["2022-06-13 20:00"]


def test_library_universe_has_the_exchange_s_rules_and_never_a_free_missing_rate(server, tmp_path):
    server.is_restricted = True
    universe = at.load_prices(universe="binance", home=tmp_path, end_date="today")
    assert universe.market == "perpetual"
    assert universe.constituent_rules.settings.liquid == 100
    assert universe.delisted_count == 1
    assumed_carry = universe.price_series[universe.codes.index(BTC)]["assumed_carry"]
    assert assumed_carry.index[assumed_carry > 0].tolist() == list(
        pd.date_range("2022-05-31", "2022-06-12")
    )
    account = Settings().account
    code = "币安人生/USDT:USDT"
    assert universe.build_instrument(code, "perpetual", account).lot == 1
    assert universe.build_instrument(code, "perpetual", replace(account, lot=5)).lot == 5


def test_command_defaults_to_the_delay_of_the_reachable_source(server, cli):
    def read_delay(outcome):
        assert outcome.status == 0, outcome.stderr
        return tomllib.loads((outcome.logs / "settings.toml").read_text("utf-8")).get("delay", 0)

    server.contracts = {f"C{n}USDT": make_contract("2021-10-01", END, seed=n) for n in range(2)}
    server.is_restricted = True
    outcome = cli("--universe binance --mode monkey")
    assert read_delay(outcome) == 1
    assert "Using --delay 1, because Binance's archive" in outcome.stdout + outcome.stderr
    server.is_restricted = False
    assert read_delay(cli("--universe binance --mode monkey")) == 0
