"""Real price files, from the directory in the environment variable A3C_REAL_DATA."""

import csv
import shutil

import numpy as np
import pandas as pd
import pytest

from a3c_trader.data.prices import load_prices
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError
from tests.helpers import SHORT_BUDGET, assert_equity_identity


@pytest.mark.slow
def test_real_files_match_reference_values(real_data):
    with (real_data / "SOURCES.tsv").open(encoding="utf-8") as file:
        sources = [
            row for row in csv.DictReader(file, delimiter="\t") if "NOT prices" not in row["quirks"]
        ]
    assert sources
    for source in sources:
        path = real_data / source["file"]
        settings = Settings()
        has_split = "50:1" in source["quirks"]
        if has_split or "duplicate dates" in source["quirks"]:
            with pytest.raises(
                UserError, match="--split 2018-05-04" if has_split else "two different"
            ):
                load_prices(settings, path.stem, str(path))
            if not has_split:
                continue
            settings = Settings(split=("2018-05-04:50",))
        closes = load_prices(settings, path.stem, str(path)).bars.raw_close
        assert len(closes) == int(source["rows_with_prices"]), path
        for prefix, row_index in (("first", 0), ("last", -1)):
            assert closes.index[row_index] == pd.Timestamp(source[f"{prefix}_date"]), path
            assert closes.iloc[row_index] == float(source[f"{prefix}_close"]), path


def test_real_crashes_load_and_wti_rolls_follow_expiries(real_data):
    def load_bars(name, **options):
        return load_prices(Settings(**options), name, str(real_data / f"markets/{name}.csv")).bars

    assert load_bars("ENRON", start_date="20010601").close.pct_change()["2001-11-28"] < -0.85
    assert load_bars("AAPL").close.pct_change()["2000-09-29"] < -0.5
    assert not load_bars("AIG")[:"1979"].halted.any()
    wti_bars = load_bars("CL=F_wti")
    assert wti_bars.close["2020-04-20"] / wti_bars.close["2020-04-17"] == pytest.approx(
        -37.63 / 18.27
    )
    assert wti_bars.roll["2020-04-22"]
    # The volume column switches to the next contract on the expiring contract's last day.
    wti_bars = wti_bars["2015":"2025"]
    assert (wti_bars.volume.shift() > wti_bars.volume.shift(2))[wti_bars.roll].all()


@pytest.mark.slow
def test_hyundai_features_match_reference_and_legacy_commands_run(cli, real_data, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copyfile(
        real_data / "markets/005380_hyundai_2015_2022.csv", tmp_path / "data/005380.csv"
    )
    expected = pd.read_csv(real_data / "features_005380.csv", index_col="date")
    actual = cli("--mode data --start_date 20150101").read_table("features.csv").set_index("date")
    assert list(actual) == list(expected)
    assert actual.index[0] == expected.index[0]
    np.testing.assert_allclose(actual.loc[expected.index], expected, rtol=0, atol=1e-9)

    common_flags = f"--code 005380 --model LSTMDNN --start_date 20200101 {SHORT_BUDGET}"
    first_test_date = cli(f"{common_flags} --mode train --lr 0.0001 --n_steps 10").summary["test"][
        "first"
    ]
    for flags in (f"{common_flags} --mode update --lr 0.00006", "--mode test", "--mode monkey"):
        assert cli(flags).summary["test"]["first"] == first_test_date


@pytest.mark.parametrize(
    ("file_name", "flags", "multiplier"),
    [
        ("BTCUSDT_perp_4h.csv", "--leverage 3 --balance 100000", 1),
        ("CL=F_wti.csv", "--holdout 20200101", 1000),
        ("CL=F_wti.csv", "--holdout 20230101", 1000),
        ("EURUSD=X.csv", "", 1),
    ],
)
@pytest.mark.plots
@pytest.mark.slow
def test_futures_and_currency_backtests_are_consistent(
    cli, real_data, file_name, flags, multiplier
):
    market_directory = real_data / "markets"
    funding_flags = (
        ["--funding", market_directory / "BTCUSDT_funding_2021_2026.csv"]
        if "BTC" in file_name
        else []
    )
    training_result = cli(
        f"--model DNN {SHORT_BUDGET} {flags} --data", market_directory / file_name, *funding_flags
    )
    assert cli("--mode test --load run1").read_table().equals(training_result.read_table())
    benchmark_ledger = training_result.read_table("buy_and_hold.csv")
    assert_equity_identity(benchmark_ledger, multiplier)
    assert benchmark_ledger.position.iloc[-1] > 0
    has_carry = bool(funding_flags) or "CL=F" in file_name  # funding payments or roll costs
    assert (benchmark_ledger.carry.sum() > 0) == has_carry
    assert (benchmark_ledger.close.min() < 0) == ("20200101" in flags)
