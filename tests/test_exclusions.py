"""What a portfolio may not buy: --exclude, --min_price and marcap's standard exclusions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import a3c_trader as at
from a3c_trader.utils import UserError
from tests.helpers import ROOT
from tests.portfolio_tables import WEEKDAYS, backtest_weights, list_fills, make_table, set_prices

DATES = WEEKDAYS[:60]


def make_share(code, name, section="nan", closes=10_000.0, volume=1e6):
    """Return marcap's rows of one share. Each argument is a scalar, or has a value by date."""
    closes = pd.Series(closes, DATES, float)
    columns = {"Code": code, "Name": name, "Dept": section, "Market": "KOSDAQ"}
    columns |= dict.fromkeys(("Open", "High", "Low", "Close"), closes)
    columns |= {"Changes": closes.diff().fillna(0), "Volume": volume}
    columns |= {"Marcap": closes * 1e7, "Stocks": 10**7}
    return pd.DataFrame(columns, DATES).rename_axis("Date").reset_index()


def switch_at(row, before, after):
    return [before] * row + [after] * (len(DATES) - row)


def make_market():
    return pd.concat(
        [
            make_share("000010", "포스코대우"),
            make_share("000015", "포스코대우우"),
            make_share("00001K", "포스코대우2우B"),
            make_share("0126Z0", "아스팩오일", "중견기업부"),
            make_share("000020", switch_at(20, "한국제6호스팩", "합병회사")),
            make_share("000030", "이름없음", switch_at(25, "SPAC(소속부없음)", "벤처기업부")),
            make_share("000040", "부실", switch_at(30, "중견기업부", "관리종목(소속부없음)")),
            make_share(
                "000050", "환기", switch_at(35, "중견기업부", "투자주의환기종목(소속부없음)")
            ),
            make_share("000060", "정리", closes=switch_at(50, 10_000, 2000)),
            make_share("000070", "하한가", closes=switch_at(50, 10_000, 7000)),
            make_share("000080", "조용한폐지")[:55],
        ]
    )


def list_member_rows(table, **flags):
    """Return the rows on which each code of `table` is a tradable constituent."""
    membership = at.load_prices(table, portfolio=True, **flags).membership
    return {code: np.flatnonzero(column).tolist() for code, column in membership.items()}


def test_marcap_exclusions_follow_what_each_date_shows():
    expected = {
        "000010": range(60),
        "000015": [],
        "00001K": [],
        "0126Z0": range(60),
        "000020": range(20, 60),
        "000030": range(25, 60),
        "000040": range(30),
        "000050": range(35),
        "000060": range(50),
        "000070": range(60),
        "000080": range(55),
    }
    assert list_member_rows(make_market()) == {code: list(rows) for code, rows in expected.items()}


def test_no_standard_exclusions_allows_every_share():
    member_rows = list_member_rows(make_market(), standard_exclusions=False)
    assert sorted(map(len, member_rows.values())) == [55] + [60] * 10


def test_other_sources_have_no_standard_exclusions():
    table = make_market().drop(columns=["Changes", "Stocks"])
    assert len(list_member_rows(table, adjusted=True)["000015"]) == 60


def test_auction_after_halt_and_listing_day_are_no_liquidation():
    resumed = make_share("000010", "재개", closes=switch_at(20, 44_800, 19_400))
    resumed.loc[14:19, ["Open", "High", "Low", "Volume"]] = 0
    resumed.loc[20, "Changes"] = -3000  # from the opening auction's price
    listed = make_share("000020", "신규")[10:]
    listed.loc[10, "Changes"] = 7000
    assert list_member_rows(pd.concat([resumed, listed, make_share("000030", "보통")])) == {
        "000010": [*range(14), *range(20, 60)],
        "000020": list(range(10, 60)),
        "000030": list(range(60)),
    }


@settings(max_examples=8)
@given(st.integers(5, 59))
def test_later_rows_change_no_earlier_constituents(row_count):
    table = make_market()
    flags = {"portfolio": True, "min_price": 8000, "liquid": 4}
    truncated = at.load_prices(table[table.Date < DATES[row_count]], **flags)
    assert truncated.membership.equals(at.load_prices(table, **flags).membership[:row_count])


def test_liquid_count_is_filled_with_eligible_codes():
    volumes = {"000015": 4e6, "000020": 3e6, "000030": 2e6, "000040": 1e6, "000050": 5e5}
    table = pd.concat([make_share(code, "회사", volume=value) for code, value in volumes.items()])
    member_rows = list_member_rows(table, liquid=2, exclude="A000020")
    assert [code for code, rows in member_rows.items() if rows] == ["000030", "000040"]


def test_min_price_reads_quoted_price_and_waits_before_readmitting():
    split = make_share("000010", "분할", closes=switch_at(30, 10_000, 1000))
    split.loc[30, "Changes"] = 0
    split.loc[30:, "Stocks"] *= 10  # so the earlier adjusted closes are 1,000 too
    closes = np.full(len(DATES), 5000)
    closes[[10, 12, 14]] = 4990
    table = pd.concat([split, make_share("000020", "경계", closes=closes)])
    assert list_member_rows(table, min_price=5000) == {
        "000010": list(range(30)),
        "000020": [*range(10), *range(34, 60)],
    }


def test_ineligible_holding_is_sold_and_leaves_benchmark():
    table = set_prices(make_table("A", "B"), "A", "2023-06-07", 80.0)
    table = set_prices(table, "A", "2023-06-12", 60.0)
    result = backtest_weights(table, {"2023-06-01": {"A": 0.5, "B": 0.5}}, min_price=90)
    assert [fill for fill in list_fills(result) if fill[1] == "A"] == [
        ("06-02", "A", 500, 100),
        ("06-08", "A", -500, 80),
    ]
    assert result.summary["benchmark"]["return"] == pytest.approx(-0.1)


def test_random_baseline_draws_only_eligible_codes():
    table = set_prices(make_table("A", "B", "C"), "C", "2023-06-07", 150.0)
    result = backtest_weights(table, {"2023-06-01": {"A": 1.0, "C": 0.0}}, exclude="C")
    assert (result.curves["monkeys_95"] == 1e5).all()
    assert result.summary["benchmark"]["return"] == 0


def test_exclude_takes_codes_and_files(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "내 목록.txt").write_text("A  # my employer\nB\n", encoding="utf-8")
    table = make_table(*"ABCDE")
    member_rows = list_member_rows(table, exclude=["내 목록.txt", "c,TYPO"])
    assert [code for code, rows in member_rows.items() if rows] == ["D", "E"]
    assert "the universe lacks: TYPO" in caplog.text
    with pytest.raises(UserError, match=r"no file missing\.txt"):
        list_member_rows(table, exclude="missing.txt")
    with pytest.raises(UserError, match=r"Every code is excluded.*under 101"):
        list_member_rows(table, min_price=101)


def test_call_applies_its_exclusions_to_loaded_universe():
    universe = at.load_prices(make_table("A", "B"), portfolio=True)
    weights = {"2023-06-01": {"A": 0.5, "B": 0.5}}
    assert {*backtest_weights(universe, weights, exclude="A").fills.code} == {"B"}
    assert {*backtest_weights(universe, weights).fills.code} == {"A", "B"}


@pytest.mark.slow
def test_older_model_has_no_standard_exclusions():
    (directory,) = (ROOT / "tests/format_2/portfolio/models").iterdir()
    model = at.load_model(directory)
    universe = at.load_prices(make_market(), portfolio=True)
    assert "000015" in model.predict(universe).scores
    assert "000015" not in model.predict(universe, standard_exclusions=True).scores
