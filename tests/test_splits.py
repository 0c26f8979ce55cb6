import numpy as np
import pytest
from numpy.testing import assert_allclose

from a3c_trader.utils import UserError
from tests.price_tables import load_table_bars, make_price_table, scale_rows

PRE_SPLIT_ROWS, POST_SPLIT_ROWS = slice(30), slice(30, None)


def add_adjusted_close(table, closes=None):
    return table.assign(**{"Adj Close": table.Close if closes is None else closes})


def add_split_column(table, ratio):
    return table.assign(**{"Stock Splits": np.where(np.arange(len(table)) == 30, ratio, 0)})


@pytest.mark.parametrize(
    ("ratio", "pattern"),
    [(50, r"about 50\)"), (1 / 30, r"about 1/30\)"), (100, "pence and pounds.*about 100")],
)
def test_split_missing_from_adjusted_close_is_rejected(tmp_path, ratio, pattern):
    table = add_adjusted_close(scale_rows(make_price_table(), PRE_SPLIT_ROWS, ratio))
    with pytest.raises(UserError, match=f"2021-04-12.*{pattern}.*--adjusted"):
        load_table_bars(tmp_path, table)
    assert_allclose(
        load_table_bars(tmp_path, table, split=(f"20210412:{ratio}",)).close,
        make_price_table().Close,
    )
    assert_allclose(load_table_bars(tmp_path, table, adjusted=True).close, table.Close)


def test_split_error_lists_all_suspected_splits(tmp_path):
    with pytest.raises(UserError, match=r"03-15:RATIO \(about 3/2\) 2021-04-12:RATIO \(about 5\)"):
        load_table_bars(
            tmp_path,
            scale_rows(scale_rows(make_price_table(), PRE_SPLIT_ROWS, 5), slice(10), 1.5),
            "005930",
        )


@pytest.mark.parametrize("ratio", [4, 1.5, 1.05, 0.1])
@pytest.mark.parametrize("adjustment_source", ["nothing", "prices", "adjusted close", "declared"])
def test_split_column_is_applied_once(tmp_path, ratio, adjustment_source):
    table = scale_rows(
        scale_rows(make_price_table(), PRE_SPLIT_ROWS, ratio), PRE_SPLIT_ROWS, 1 / ratio, ["Volume"]
    )
    table = {
        "prices": make_price_table(),
        "adjusted close": add_adjusted_close(table, make_price_table().Close),
    }.get(adjustment_source, table)
    declared_splits = (f"20210412:{ratio}",) if adjustment_source == "declared" else ()
    bars = load_table_bars(tmp_path, add_split_column(table, ratio), split=declared_splits)
    assert_allclose(bars.close, make_price_table().Close)
    assert_allclose(bars[["volume", "traded"]], 1000)
    assert_allclose(bars.raw_close, table.Close)


def test_volume_is_adjusted_for_splits_but_not_dividends(tmp_path):
    table = add_adjusted_close(
        scale_rows(make_price_table(), PRE_SPLIT_ROWS, 7),
        scale_rows(make_price_table(), slice(10), 0.98).Close,
    )
    bars = load_table_bars(tmp_path, table)
    assert bars.volume.tolist() == [7000] * 30 + [1000] * 30
    assert_allclose(bars.traded * bars.close, table.Volume * table.Close)
    assert set(load_table_bars(tmp_path, table.assign(adj_volume=5)).volume) == {5}


@pytest.mark.parametrize("early_factor", [-1, 28, 1 / 28])
def test_adjusted_close_is_validated_on_selected_rows(tmp_path, caplog, early_factor):
    table = add_adjusted_close(
        make_price_table(), scale_rows(make_price_table(), slice(10), early_factor).Close * 0.9
    )
    assert_allclose(
        load_table_bars(tmp_path, table, start_date="20210401").close,
        make_price_table().Close * 0.9,
    )
    assert "plain prices" not in caplog.text
    assert_allclose(load_table_bars(tmp_path, table).close, make_price_table().Close)
    assert "plain prices" in caplog.text


@pytest.mark.parametrize(
    ("code", "price_factor", "volume_factor", "is_accepted"),
    [
        ("X", 0.39, 15, True),
        ("X", 0.39, 4, False),  # higher volume, but similar traded value
        ("X", 0.53, 20, True),
        ("X", 0.53, 8, False),  # close to a 2-for-1 split
        ("X", 0.5, 40, False),
        ("X", 3.45, 1, False),  # higher traded value, but unchanged volume
        ("X", 0.073, 400, False),
        ("005930", 0.39, 15, False),
    ],
)
def test_high_volume_gap_is_accepted_unless_it_resembles_split(
    tmp_path, code, price_factor, volume_factor, is_accepted
):
    table = scale_rows(
        scale_rows(make_price_table(), POST_SPLIT_ROWS, price_factor),
        [30],
        volume_factor,
        ["Volume"],
    )
    if is_accepted:
        assert_allclose(load_table_bars(tmp_path, table, code).close, table.Close)
    else:
        with pytest.raises(UserError, match="--split 2021-04-12"):
            load_table_bars(tmp_path, table, code)


@pytest.mark.parametrize("code", ["BTC/KRW", "ETH-USD", "^VIX", "TRY=X", "GC=F"])
def test_split_detection_skips_non_equity_markets(tmp_path, code):
    table = scale_rows(make_price_table(), POST_SPLIT_ROWS, 0.5)
    assert_allclose(load_table_bars(tmp_path, table, code).close, table.Close)
