"""Company names in the files, the report and the console."""

import codecs
import shutil

import pandas as pd
import pytest
from rich.cells import cell_len

import a3c_trader as at
from a3c_trader.console import format_table
from a3c_trader.data.readers.reference_tables import read_holdings
from a3c_trader.settings.data import SourceSettings
from tests.helpers import ROOT
from tests.portfolio_tables import backtest_weights, make_table

NAMES = {"005930": "삼성전자", "000020": '=1+1, "<b>"\n\x1b[2J', "000030": "Total", "000040": None}


def make_named_table():
    table = make_table(*NAMES)
    return table.assign(name=table.code.map(NAMES))


def test_files_end_with_safe_names_and_holdings_read_back(tmp_path):
    result = backtest_weights(make_named_table(), {"2023-06-01": dict.fromkeys(NAMES, 0.25)})
    result.save(tmp_path)
    for file_name in ("holdings.csv", "trades.csv"):
        assert (tmp_path / file_name).read_bytes().startswith(codecs.BOM_UTF8)
        table = pd.read_csv(tmp_path / file_name, dtype=str, keep_default_na=False)
        assert table.columns[-1] == "name"
        expected = NAMES | {"000020": '\'=1+1, "<b>" [2J', "000040": ""}
        assert dict(zip(table.code, table.name, strict=True)) == expected
    positions = read_holdings(tmp_path / "holdings.csv", SourceSettings())
    assert {code: item.quantity for code, item in positions.items()} == dict.fromkeys(NAMES, 250)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "005930 삼성전자" in html and "&lt;b&gt;" in html


def test_name_is_that_of_its_date():
    table = make_table("A", "B")
    names = pd.cut(table.date.dt.month, [0, 6, 8, 12], labels=["Old", "New", "Newest"])
    table = table.assign(name=table.code + names.astype(str))
    result = backtest_weights(table, {"2023-06-01": {"A": 1.0}}, end_date="2023-08-15")
    assert (result.trades.name.tolist(), result.holdings.name.tolist()) == (["AOld"], ["ANew"])


def test_data_without_names_has_no_name_column():
    result = backtest_weights(make_table("A", "B"), {"2023-06-01": {"A": 1.0}})
    assert "name" not in {*result.holdings, *result.trades}


def test_single_code_and_file_per_code_have_names():
    tables = {code: rows.drop(columns="code") for code, rows in make_named_table().groupby("code")}
    result = backtest_weights(tables, {"2023-06-01": {"005930": 1.0}})
    assert result.holdings.name.tolist() == ["삼성전자"]
    prices = at.load_prices(tables["005930"])
    assert at.backtest(prices["close"] * 0 + 1, prices).trades.name.tolist() == ["삼성전자"]


def test_wide_characters_line_up_in_console():
    lines = format_table(["Code", "Name", "Quantity"], [["A", "삼성전자", "1"], ["B", "LG", "20"]])
    assert len({cell_len(line) for line in lines.strip("\n").splitlines()}) == 1
    assert "B     LG" in lines


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["predict", "paper"])
def test_orders_have_names_and_obey_exclusions(cli, tmp_path, mode):
    shutil.copytree(ROOT / "tests/format_2/portfolio/models", tmp_path / "models")
    table = pd.read_parquet(ROOT / "tests/format_2/portfolio/shares.parquet").rename(
        columns=str.lower
    )
    path = tmp_path / "shares.parquet"
    table.assign(name="회사" + table.code, market_cap=table.close).to_parquet(path)
    (model_directory,) = (tmp_path / "models").iterdir()
    flags = f"--mode {mode} --load {model_directory.name} --end_date {table.date.max():%Y%m%d}"
    run = cli(flags, "--data", path)
    orders = run.read_table("orders.csv")
    assert orders.columns[-1] == "name" and orders.name.equals("회사" + orders.code)
    assert orders.name[0] in run.stdout
    if mode == "paper":
        assert "index" in run.read_table("evidence.csv")
        assert orders.name[0] in (run.logs / "report.html").read_text(encoding="utf-8")
    other_orders = cli(flags, "--data", path, "--exclude", orders.code[0]).read_table("orders.csv")
    assert len(other_orders) and orders.code[0] not in {*other_orders.code}
