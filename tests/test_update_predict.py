"""The daily workflow: `--mode update` and `--mode predict`."""

import os

import numpy as np
import pandas as pd
import pytest

from a3c_trader.data.sessions import compute_session_status
from benchmarks.make_market import make_market
from tests.helpers import SHORT_BUDGET

DNN_FLAGS = "--code TOY --model DNN --workers 1 --steps 100000"


def append_bars(path, bar_count):
    """Append `bar_count` trending bars to the CSV file at `path`, and return the last date."""
    bars = pd.read_csv(path, index_col=0, parse_dates=True)
    new_bars = make_market("trend", bar_count, seed=len(bars), edge=0.8)[0]
    new_bars.iloc[:, :4] *= bars.Close.iloc[-1] / new_bars.Open.iloc[0]
    new_bars.index = pd.bdate_range(bars.index[-1], periods=bar_count + 1, name="Date")[1:]
    pd.concat([bars, new_bars]).to_csv(path)
    return f"{new_bars.index[-1]:%Y-%m-%d}"


@pytest.mark.slow
def test_update_trains_on_new_bars(cli, cached_cli, toy):
    initial_summary = cached_cli(DNN_FLAGS, name="mine").summary
    last_date = append_bars(toy, 5)
    update_result = cli(f"--mode update {DNN_FLAGS}")
    assert (
        "5 new bars" in update_result.stdout and update_result.summary["bars"]["last"] == last_date
    )
    assert update_result.summary["test"]["first"] > initial_summary["test"]["first"]

    refit_result = cli(f"--mode update {DNN_FLAGS} --holdout 0")
    assert (refit_result.summary["training"]["last"], refit_result.summary["test"]["p_value"]) == (
        last_date,
        None,
    )
    for _ in range(3):
        last_date = append_bars(toy, 5)
        training_summary = cli(f"--mode update {DNN_FLAGS} --holdout 0").summary["training"]
        assert training_summary["last"] == last_date and training_summary["steps"] < 10_000
    # Overfitting would raise the in-sample Sharpe ratio far above the initial out-of-sample one.
    in_sample_evaluation = cli("--mode test --code TOY").summary["test"]
    assert (
        in_sample_evaluation["agent"]["sharpe"] < 1.3 * initial_summary["test"]["agent"]["sharpe"]
    )

    append_bars(toy, 30)
    assert cli(f"--mode update {DNN_FLAGS}").summary["test"]["p_value"] is not None


def test_prediction_reports_model_age_and_significance(cli, cached_cli, toy):
    training_summary = cached_cli(DNN_FLAGS, name="mine").summary
    result = cli("--mode predict --code TOY")
    assert "model mine is 0 days old" in result.stdout and "Skill: its timing" in result.stdout
    assert result.summary["record"]["p_value"] == training_summary["test"]["p_value"]
    assert result.summary["record"]["bars_since"] == 900 - 612
    cli(f"{DNN_FLAGS} {SHORT_BUDGET} --holdout 0")
    assert "It has no verdict" in cli("--mode predict --code TOY").stdout


def test_prediction_uses_quoted_prices_and_reports_reason_and_exits(cli, cached_cli, toy):
    ledger = cached_cli(DNN_FLAGS, name="mine").read_table()
    long_date, short_date = (
        ledger.date[ledger.action == side].iloc[5] for side in ("long", "short")
    )
    unsplit_orders = cli(
        f"--mode predict --load mine --cash 1e8 --end_date {long_date}"
    ).read_table("orders.csv")
    bars = pd.read_csv(toy)
    bars["Adj Close"] = bars.Close
    bars.loc[bars.index[:-1], ["Open", "High", "Low", "Close"]] *= 10  # a split on the last bar
    bars.loc[bars.index[:-1], "Volume"] /= 10
    bars.to_csv(toy, index=False)
    split_orders = cli(f"--mode predict --load mine --cash 1e8 --end_date {long_date}").read_table(
        "orders.csv"
    )
    assert split_orders.price[0] == pytest.approx(10 * unsplit_orders.price[0])
    assert split_orders.quantity[0] == unsplit_orders.quantity[0] // 10

    long_only_result = cli(f"--mode predict --load mine --long_only --end_date {short_date}")
    assert (
        long_only_result.summary["prediction"]["action"] == "flat"
        and "short" not in long_only_result.stdout
    )
    assert "long only" in long_only_result.summary["prediction"]["reason"]

    flags = "--market perpetual --leverage 10 --fee 0 --slippage 0 --stop_loss 0.02"
    leveraged_result = cli(f"--mode predict --load mine --cash 1e8 {flags} --end_date {long_date}")
    prediction = leveraged_result.summary["prediction"]
    price = prediction["price"]
    position = prediction["position"]
    liquidation_price = (price - 1e8 / position) / 0.996
    assert prediction["exits"] == pytest.approx(
        {"liquidation": liquidation_price, "stop_loss": 0.98 * price}
    )


@pytest.mark.parametrize(
    ("code", "last_bar_time", "frequency", "now", "is_late", "is_stale"),
    [
        ("005930", "2024-09-13", "B", "2024-09-18 23:00", False, False),  # after Chuseok
        ("005930", "2024-09-13", "B", "2024-09-19 01:00", True, False),
        ("005930", "2024-09-13", "B", "2024-09-19 07:00", True, True),
        ("AAPL", "2024-07-03", "B", "2024-07-05 13:00", False, False),
        ("005930", "2024-09-10 09:55", "5min", "2024-09-11 01:00", True, True),
        ("BTC/KRW", "2024-09-13", "D", "2024-09-14 00:10", False, False),
        ("BTC/KRW", "2024-09-13", "D", "2024-09-15 00:10", True, True),
    ],
)
def test_late_and_stale_flags_follow_exchange_sessions(
    set_clock, code, last_bar_time, frequency, now, is_late, is_stale
):
    set_clock(now)
    market_type = {"005930": "krx", "AAPL": "stock"}.get(code, "spot")
    session_status = compute_session_status(
        code, market_type, pd.date_range(end=last_bar_time, periods=12, freq=frequency), None
    )
    assert (session_status.is_late, session_status.is_stale) == (is_late, is_stale)


@pytest.mark.parametrize(
    ("modified_time", "now", "last_date"),
    [
        ("17:00", "17:05", "2022-12-19"),
        ("17:00", "23:00", "2022-12-19"),
        ("22:00", "23:00", "2022-12-20"),
    ],
)
def test_bar_saved_before_session_close_is_dropped(
    cli, toy, set_clock, modified_time, now, last_date
):
    set_clock(f"2022-12-20 {now}")
    os.utime(toy, (0, np.datetime64(f"2022-12-20T{modified_time}:00").astype(int)))
    assert cli("--mode data --code TOY").summary["bars"]["last"] == last_date
