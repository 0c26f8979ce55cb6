"""The index that a user could hold instead, and the caveats of a verdict."""

import shutil

import numpy as np
import pandas as pd
import pytest
from msgspec import structs

import a3c_trader as at
from a3c_trader.evaluation.types import SKILL, PortfolioEvaluation
from a3c_trader.evaluation.verdicts import explain_verdict, suggest_next_step
from a3c_trader.utils import UserError
from tests.fake_yahoo import install_fake_yahoo, make_chart_response
from tests.helpers import ROOT
from tests.portfolio_tables import WEEKDAYS, backtest_weights, make_table, set_prices

WEIGHTS = {"2023-06-01": {"B": 1.0}}


def make_market():
    """Return A, with three quarters of the capitalisation, which rises by 20%, and B."""
    table = set_prices(make_table("A", "B"), "A", "2023-07-03", 120.0)
    table = set_prices(table, "B", "2023-08-01", 110.0)
    return table.assign(market_cap=table.close * table.code.map({"A": 3, "B": 1}))


def write_fund(path, dates=WEEKDAYS):
    closes = np.where(dates < "2023-09-01", 50.0, 65.0)
    pd.DataFrame({"date": dates, "close": closes}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("header", ["market_cap", "시가총액", "Market Cap (USD)"])
def test_default_index_weights_members_by_previous_market_cap(header):
    result = backtest_weights(make_market().rename(columns={"market_cap": header}), WEIGHTS)
    assert result.index[["2023-06-30", "2023-07-03", "2023-08-01"]].tolist() == pytest.approx(
        [100_000, 115_000, 117_500]
    )
    assert result.summary["index"]["return"] == pytest.approx(0.175)
    assert result.summary["benchmark"]["return"] == pytest.approx(1.1 * 1.05 - 1)


def test_index_changes_no_other_figure():
    summary = backtest_weights(make_market(), WEIGHTS).summary
    plain = backtest_weights(make_market().drop(columns="market_cap"), WEIGHTS)
    assert plain.index is None
    assert summary == plain.summary | {key: summary[key] for key in ("index", "index_name")}


def test_file_per_code_supplies_market_caps():
    tables = {code: rows.drop(columns="code") for code, rows in make_market().groupby("code")}
    assert backtest_weights(tables, WEIGHTS).summary["index"]["return"] == pytest.approx(0.175)


def test_market_cap_is_carried_forward_but_never_backward(caplog):
    table = make_market()
    monthly = table.assign(market_cap=table.market_cap.where(table.date.dt.day < 4))
    assert backtest_weights(monthly, WEIGHTS).summary["index"]["return"] == pytest.approx(0.175)
    late = table.assign(market_cap=table.market_cap.where(table.date > "2023-06-15"))
    assert "index" not in backtest_weights(late, WEIGHTS).summary
    assert "no market cap on 2023-06-01" in caplog.text


def test_text_in_market_cap_column_is_no_error():
    assert "index" not in backtest_weights(make_market().assign(market_cap="big"), WEIGHTS).summary


def test_benchmark_is_code_of_universe_even_if_excluded():
    result = backtest_weights(make_market(), WEIGHTS, benchmark="a", exclude="A")
    assert result.summary["index"]["return"] == pytest.approx(0.2)
    assert "Index (A)" in str(result)


def test_benchmark_is_sample_code():
    closes = at.load_prices("SP500")["close"]
    prices = at.load_prices("NASDAQ", start_date="2018-01-01")
    result = at.backtest(prices["close"] * 0 + 1, prices, benchmark="SP500")
    expected = closes[result.summary["last"]] / closes[result.summary["first"]] - 1
    assert result.summary["index"]["return"] == pytest.approx(expected)
    assert "Index (SP500)" in str(result)


def test_benchmark_is_downloaded_for_tested_dates(monkeypatch, tmp_path):
    server = install_fake_yahoo(monkeypatch, tmp_path)
    response = make_chart_response(WEEKDAYS, "ETF")
    adjusted = response["chart"]["result"][0]["indicators"]["adjclose"][0]
    adjusted["adjclose"] = np.where(WEEKDAYS < "2023-09-01", 98.0, 100.0).tolist()
    server.chart_responses["069500.KS"] = response
    result = backtest_weights(make_market(), WEIGHTS, benchmark="069500", home=tmp_path)
    assert result.summary["index"]["return"] == pytest.approx(100 / 98 - 1)


def test_holiday_of_benchmark_is_valued_at_previous_close_with_warning(tmp_path, caplog):
    path = write_fund(tmp_path / "fund.csv", WEEKDAYS.drop(["2023-09-01", "2023-09-04"]))
    index = backtest_weights(make_market(), WEIGHTS, benchmark=path).index
    assert index[["2023-09-04", "2023-09-05"]].tolist() == pytest.approx([100_000, 130_000])
    assert "no bar on 2 of the tested dates" in caplog.text


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (WEEKDAYS[WEEKDAYS > "2023-06-01"], "tested date 2023-06-01"),
        (WEEKDAYS[WEEKDAYS < "2023-10-01"], "tested date 2023-10-10"),
        (WEEKDAYS[WEEKDAYS.month != 7], "tested date 2023-07-11"),
        (WEEKDAYS[::5], "bars of the same size"),
    ],
)
def test_benchmark_that_lacks_dates_is_refused(tmp_path, dates, message):
    with pytest.raises(UserError, match=f"--benchmark .*{message}"):
        backtest_weights(make_market(), WEIGHTS, benchmark=write_fund(tmp_path / "f.csv", dates))


def test_index_reaches_files_and_comparisons(cli, tmp_path):
    make_market().to_csv(tmp_path / "shares.csv", index=False)
    fund = write_fund(tmp_path / "a&b.csv")
    flags = "--portfolio --mode monkey --benchmark", fund, "--data", tmp_path / "shares.csv"
    run = cli(*flags, "--holdout", "20230601", name="early")
    assert run.summary["test"]["index"]["return"] == pytest.approx(0.3)
    equity = run.read_table("evidence.csv")["index"]
    assert equity.iloc[-1] == pytest.approx(1.3 * run.read_table().equity[0])
    assert "Index (a&b)" in run.stdout and "it trailed the index." in run.stdout
    assert "Index (a&amp;b)" in (run.logs / "report.html").read_text(encoding="utf-8")
    cli(*flags, "--holdout", "20230905", name="late")
    comparison = cli("--mode compare --runs early late")
    assert comparison.read_table("summary.csv").index_return.tolist() == [0, 0]
    assert "Index's return" in comparison.stdout
    cli("--portfolio --mode monkey --benchmark none.csv", *flags[2:]).assert_refused(
        "--benchmark", "no file"
    )


def test_legend_with_index_fits_in_figure():
    figure = backtest_weights(make_market(), WEIGHTS).plot()
    figure.draw_without_rendering()
    legend = figure.axes[0].get_legend()
    assert "Index (members by market cap)" in [text.get_text() for text in legend.get_texts()]
    box = legend.get_window_extent()
    assert box.x1 < figure.bbox.x1 and not box.overlaps(figure.texts[1].get_window_extent())


def make_skilled_evaluation(benchmark, index, costs_doubled, one_bar_late):
    """Return the evaluation of an account that earned 50%, beside the given returns."""
    evaluation = PortfolioEvaluation.from_summary(backtest_weights(make_market(), WEIGHTS).summary)

    def make_metrics(total_return):
        excess_return = total_return - benchmark
        return structs.replace(
            evaluation.metrics, total_return=total_return, excess_return=excess_return
        )

    variants = {"costs_doubled": costs_doubled, "one_bar_late": one_bar_late}
    return structs.replace(
        evaluation,
        significance=structs.replace(evaluation.significance, verdict=SKILL, p_value=0.01),
        metrics=make_metrics(0.5),
        benchmark=make_metrics(benchmark),
        index=make_metrics(index),
        variants={name: make_metrics(value) for name, value in variants.items()},
    )


@pytest.mark.parametrize(
    ("returns", "ending", "step"),
    [
        ((0.1, 0.2, 0.3, 0.3), ".", "Before you risk"),
        ((0.1, 0.2, 0.05, 0.3), ", but the profit is gone at doubled costs.", "not survive"),
        # A loss is no profit, even above a benchmark that lost more.
        ((-0.27, 0.2, 0.3, -0.21), ", but the profit is gone a bar later.", "not survive"),
        ((0.1, 0.6, 0.3, 0.3), ", but it trailed the index.", "index earned more"),
        (
            (0.1, 0.6, 0.0, 0.0),
            ", but the profit is gone at doubled costs or a bar later, and it trailed the index.",
            "not survive",
        ),
    ],
)
def test_verdict_sentence_names_its_caveats(returns, ending, step):
    evaluation = make_skilled_evaluation(*returns)
    sentence = explain_verdict(evaluation)
    assert sentence.startswith("Skill: ") and sentence.endswith(f"(p = 0.01){ending}")
    assert step in suggest_next_step(evaluation)
    korean_text = explain_verdict(evaluation, "ko") + suggest_next_step(evaluation, "ko")
    assert not {"the", "but", "and", "index"} & {*korean_text.split()}


@pytest.mark.slow
def test_paper_account_keeps_its_index_and_orders_without_it(cli, tmp_path):
    for name in ("data", "models"):
        shutil.copytree(ROOT / "tests/format_1" / name, tmp_path / name)
    dates = pd.DatetimeIndex(pd.read_csv(tmp_path / "data/TOY.csv").iloc[:, 0])
    fund = tmp_path / "fund.csv"
    pd.DataFrame({"date": dates[-20:], "close": np.arange(100, 120)}).to_csv(fund, index=False)

    def run_paper(row, *arguments):
        return cli(f"--mode paper --end_date {dates[row]:%Y%m%d}", *arguments, name="account")

    assert "Index (fund)" in run_paper(-20, "--load", "dnn", "--benchmark", fund).stdout
    assert run_paper(-5).summary["test"]["index"]["return"] == pytest.approx(0.15)
    fund.unlink()
    run = run_paper(-1)
    assert "index" not in run.summary["test"] and "This result has no index" in run.stdout
