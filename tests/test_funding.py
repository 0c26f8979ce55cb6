"""Funding rates from a file or a column, and the gaps in them."""

import logging

import numpy as np
import pandas as pd
import pytest

from a3c_trader.data import funding
from a3c_trader.utils import UserError
from tests.helpers import fill_order, make_simulator
from tests.price_tables import (
    backtest_holding,
    load_table_bars,
    load_table_prices,
    make_flat_table,
    make_price_table,
    stack_tables,
)

START_TIME = pd.Timestamp("2024-01-01")


@pytest.fixture
def warning_messages(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.getLogger("a3c_trader"), "warning", messages.append)
    return messages


def count_payments(interval_hours, row_range=range(20), first_hour=0, frequency="D", bar_count=20):
    """Return the payment count on the bars in `row_range`, for payments `interval_hours` apart."""
    payment_times = START_TIME + pd.to_timedelta(np.cumsum([first_hour, *interval_hours]), unit="h")
    bars = pd.DataFrame(index=pd.date_range(START_TIME, periods=bar_count, freq=frequency))
    return (
        funding.add_funding(bars, pd.Series(1.0, payment_times), row_range)
        .funding.iloc[row_range]
        .sum()
    )


def test_funding_interval_change_is_accepted(warning_messages):
    interval_hours = [8] * 15 + [3] + [1] * 42 + [3] + [4] * 18 + [8] * 3 + [1] * 24 + [8] * 24
    assert (count_payments(interval_hours), warning_messages) == (len(interval_hours), [])


@pytest.mark.parametrize(
    ("interval_hours", "pattern"),
    [
        ([8] * 30 + [16] + [8] * 28, "between 2024-01-11 and 2024-01-11 16:00:00"),
        ([1] * 240 + [3] + [1] * 237, "between 2024-01-11 and 2024-01-11 03:00:00"),
        ([8] * 3 + [48, 48] + [8] * 45, "2024-01-02 and 2024-01-04, the first of 2 gaps"),
        ([16] * 30, "the first of 30 gaps"),
        ([480], "between 2024-01-01 and 2024-01-21"),
        ([8] * 56, "cover 2024-01-01 to 2024-01-19 16:00:00"),
    ],
)
def test_funding_gap_is_rejected(interval_hours, pattern):
    with pytest.raises(UserError, match=pattern):
        count_payments(interval_hours)


def test_funding_gap_outside_range_is_ignored(warning_messages):
    interval_hours = [8] * 15 + [120] + [8] * 30
    assert (
        count_payments(interval_hours, range(5)),
        count_payments(interval_hours, range(10, 20)),
        warning_messages,
    ) == (15, 30, [])
    with pytest.raises(UserError, match="gap"):
        count_payments(interval_hours, range(7, 8))


@pytest.mark.parametrize(
    ("interval_hours", "fragment"),
    [
        ([4] * 60 + [8] + [4] * 58, "gap between 2024-01-11 and 2024-01-11 08:00:00"),
        ([24] * 20, "its day's total"),
        ([8] * 57, "cover 2024-01-01 to 2024-01-20,"),
    ],
)
def test_ambiguous_funding_is_charged_with_warning(warning_messages, interval_hours, fragment):
    assert count_payments(interval_hours) == len(interval_hours)
    assert fragment in warning_messages[0]


def test_late_first_payment_is_accepted_only_after_listing():
    assert count_payments([8] * 54, first_hour=48) == 55
    with pytest.raises(UserError, match="cover 2024-01-13 to"):
        count_payments([8] * 24, range(10, 20), first_hour=288)


def test_monthly_bar_requires_funding_for_whole_month():
    assert count_payments([8] * 180, range(2), frequency="MS", bar_count=2) == 180
    with pytest.raises(UserError, match="cover"):
        count_payments([8] * 100, range(2), frequency="MS", bar_count=2)


@pytest.mark.parametrize("source_kind", ["long table", "frames", "directory"])
def test_portfolio_pays_funding_column(tmp_path, source_kind):
    tables = {code: make_flat_table([100] * 100, funding=0.001) for code in ("AAA", "BBB")}
    for code, table in tables.items():
        table.to_csv(tmp_path / f"{code}.csv")
    sources = {"long table": stack_tables(**tables), "frames": tables, "directory": tmp_path}
    ledger = backtest_holding(sources[source_kind], "AAA").ledger
    assert ledger.equity.iloc[-1] == pytest.approx(1e5 - 19 * 50)


def test_funding_column_implies_perpetual_and_remains_a_custom_feature(tmp_path):
    table = make_price_table(freq="D").assign(fundingRate=0.0003)
    prices = load_table_prices(tmp_path, table, "BTC/USDT")
    assert prices.market == "perpetual"
    assert set(prices.bars.funding) == set(prices["fundingRate"]) == {0.0003}
    with pytest.raises(UserError, match="implausibly large"):
        load_table_prices(tmp_path, table.assign(fundingRate=0.03))


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    ("columns", "expected_rate"),
    [
        ({}, 0.001),
        ({"funding": [0, np.nan, np.nan]}, 0.001),
        ({"funding": [-0.004, np.nan, np.nan]}, 0.004),
        ({"funding": 0}, 0),
    ],
)
def test_longs_and_shorts_pay_for_missing_funding(tmp_path, side, columns, expected_rate):
    bars = load_table_bars(tmp_path, make_flat_table([100] * 3, **columns), market="perpetual")
    simulator = make_simulator(bars, market="perpetual", lot=1.0)
    fill_order(simulator, 5 * side)
    assert fill_order(simulator, 0).equity == pytest.approx(1000 - 500 * expected_rate)


def test_blank_bars_between_payments_are_not_missing(tmp_path):
    rates = [0.0001, np.nan] * 10 + [np.nan] * 2 + [0.0001, np.nan] * 19
    bars = load_table_bars(tmp_path, make_price_table(freq="4h").assign(funding=rates))
    assert np.flatnonzero(bars.assumed_carry).tolist() == [20, 21]


def test_funding_gap_in_a_universe_is_charged_instead_of_rejected():
    bars = pd.DataFrame(index=pd.date_range(START_TIME, periods=10))
    payment_times = pd.date_range(START_TIME, periods=25, freq="8h").delete(10)
    bars = funding.add_funding(bars, pd.Series(0.0001, payment_times), range(10), allows_gaps=True)
    assert np.flatnonzero(bars.assumed_carry).tolist() == [3, 8, 9]
