"""The commands and examples in the docs, run on sample data with a minimal training budget."""

import json
import math
import re
import runpy
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import main
from a3c_trader.data.prices import SAMPLE_CODES, read_sample
from a3c_trader.experiments.search_space import build_search_space
from benchmarks.make_universe import make_universe
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PERPETUALS_PAGE = ROOT / "docs/perpetuals.md"  # test_perpetuals_page.py runs it over several days
MIN_BUDGET_FLAGS = "--steps 1000 --workers 1 --jobs 1 --episodes 2 --n_steps 3 --trials 2"
PAGES_WITH_PLOTS = ("README.md", "data.md")  # the other pages' plots are stubbed
VERDICTS = ("skill", "no evidence", "in-sample only")
MODEL_FILES = {"network.keras", "optimizer.npz", "model.json", "metrics.csv"}
BACKTEST_FILES = {"ledger.csv", "trades.csv", "evidence.csv", "pl.png", "report.html"}
EXPERIMENT_FILES = {"summary.csv", "pl.png", "report.html"}
MODE_FILES = {
    "train": {"metrics.csv", "loss.png"},
    "update": {"metrics.csv", "loss.png"},
    "search": {"trials.csv", "best.toml"},
    "test": {"metrics.csv"},
    "monkey": set(),
    "walkforward": set(),
    "predict": {"orders.csv"},
    "paper": {"journal.jsonl", "signals.csv", "orders.csv", "holdings.csv", *BACKTEST_FILES},
    "compare": {"loss.png", "report.pdf", *EXPERIMENT_FILES},
    "data": {"bars.csv", "features.csv", "prices.png"},
}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def extract_commands(page):
    """Return the arguments of each `python` command in `page`, one command per line.

    Bash expands the loops and braces, and a stub function prints the arguments.
    """
    stub_functions = 'python() { shift; echo "$@"; }; make() { :; }\n'
    script = stub_functions + "".join(extract_code_blocks(page, "sh"))
    return subprocess.run(
        ["bash", "-ec", script], capture_output=True, text=True, check=True
    ).stdout


def write_sample_prices(root_directory, code, sample_code, bar_count):
    """Write the last `bar_count` bars of `sample_code` as the local price file of `code`."""
    bars = read_sample(sample_code)[-bar_count:]
    bars.index = pd.bdate_range(end="2022-12-20", periods=bar_count, name="date")
    (root_directory / "data").mkdir(exist_ok=True)
    bars.to_csv(root_directory / "data" / f"{code}.csv")


def write_truncated_samples(root_directory):
    for code in SAMPLE_CODES:
        write_sample_prices(root_directory, code, code, 700)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_bytes())


def assert_files_exist(directory, expected):
    assert expected - {path.name for path in directory.iterdir()} == set()


def assert_backtest_output(directory):
    """Check that the verdict and the return in summary.json describe ledger.csv."""
    assert_files_exist(directory, BACKTEST_FILES)
    evaluation = read_summary(directory)["test"]
    ledger = pd.read_csv(directory / "ledger.csv")
    is_portfolio = "benchmark" in ledger
    assert_files_exist(
        directory,
        {"fills.csv", "scores.csv", "holdings.csv"} if is_portfolio else {"buy_and_hold.csv"},
    )
    assert evaluation["verdict"] in VERDICTS
    assert (evaluation["first"], evaluation["last"]) == (ledger.date.iloc[0], ledger.date.iloc[-1])
    expected_return = ledger.equity.iloc[-1] / ledger.equity[0] - 1
    assert evaluation["agent"]["return"] == pytest.approx(expected_return)


def assert_orders_output(directory):
    """Check that orders.csv contains orders for the date of the prediction in summary.json."""
    prediction = read_summary(directory)["prediction"]
    orders = pd.read_csv(directory / "orders.csv")
    assert list(orders) == ["date", "code", "quantity", "price", "amount", "timing"]
    assert (orders.date == prediction["date"]).all()
    assert (orders.price > 0).all()
    if "quantity" in prediction:
        assert orders.quantity.sum() == prediction["quantity"]
    else:  # a portfolio
        assert len(orders) == prediction["orders"]


def assert_run_output(settings, directory):
    """Check the files and summary.json that a single run with `settings` wrote to `directory`."""
    mode = settings.run.mode
    summary = read_summary(directory)
    assert_files_exist(directory, MODE_FILES[mode])
    if mode == "data":
        assert len(pd.read_csv(directory / "bars.csv")) == summary["bars"]["rows"] > 0
    elif mode == "compare":
        assert len(pd.read_csv(directory / "summary.csv")) >= len(settings.experiment.runs) > 1
    elif mode in ("predict", "paper"):
        assert_orders_output(directory)
    elif "mean_return" in summary["test"]:
        assert math.isfinite(summary["test"]["mean_return"])
        assert (directory / "video.mp4").exists() == (mode == "test")
    else:
        assert_backtest_output(directory)
    if mode == "paper":
        assert summary["paper"]["equity"] > 0
        signals = pd.read_csv(directory / "signals.csv")
        assert signals.date.iloc[-1] == summary["prediction"]["date"]
    if mode == "search":
        assert len(pd.read_csv(directory / "trials.csv")) == settings.search.trials
    if mode == "walkforward":
        assert len(summary["folds"]) == settings.experiment.folds


def run_and_check_command(arguments, root_directory):
    """Run the command line with `arguments`, and check its outputs in `root_directory`."""
    print("main.py", *arguments)  # which pytest shows on a failure
    settings, _ = main.parse_settings(arguments)
    existing_directories = set(root_directory.glob("logs/*"))
    assert main.main(arguments) == 0
    if settings.run.name:
        directory = root_directory / "logs" / settings.run.name
    else:
        (directory,) = set(root_directory.glob("logs/*")) - existing_directories
    assert_files_exist(directory, {"run.log", "settings.toml"})
    assert read_summary(directory)["mode"] == settings.run.mode

    code_count = 1 if settings.universe.portfolio else len(settings.source.code or [None])
    run_count = code_count * settings.experiment.seeds
    run_directories = [directory]
    if run_count > 1:
        assert_files_exist(directory, EXPERIMENT_FILES)
        run_directories = [directory / run for run in pd.read_csv(directory / "summary.csv").run]
        assert len(run_directories) == run_count
    for run_directory in run_directories:
        if settings.experiment.pool:
            assert_backtest_output(run_directory)
        else:
            assert_run_output(settings, run_directory)
    if settings.run.mode in ("train", "update", "search"):
        for log_directory in [directory] if settings.experiment.pool else run_directories:
            run_name = log_directory.relative_to(root_directory / "logs")
            assert_files_exist(root_directory / "models" / run_name, MODEL_FILES)


def build_page_parameter(page):
    marks = pytest.mark.plots if page.name in PAGES_WITH_PLOTS else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marks)


def run_example(name, directory, monkeypatch):
    """Run examples/`name` in `directory` and in this process, where TensorFlow has started."""
    script = str(ROOT / "examples" / name)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "argv", [script, *MIN_BUDGET_FLAGS.split()])
    runpy.run_path(script, run_name="__main__")


def run_python_blocks(page_name):
    """Execute the Python blocks of docs/`page_name` in order, and return their global variables."""
    variables = {}
    exec("".join(extract_code_blocks(ROOT / "docs" / page_name, "python")), variables)
    return variables


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", text.lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_page_with_python_blocks_has_a_test():
    page_names = {page.name for page in PAGES if extract_code_blocks(page, "python")}
    assert page_names == {"library.md", "long-short.md", "portfolios.md", "studies.md"}


def test_docs_mention_every_output_file():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert not [name for name in MODEL_FILES.union(*MODE_FILES.values()) if name not in text]


@pytest.mark.skipif(not shutil.which("bash"), reason="the examples are written for bash")
@pytest.mark.parametrize(
    "page",
    [
        build_page_parameter(page)
        for page in PAGES
        if extract_code_blocks(page, "sh") and page != PERPETUALS_PAGE
    ],
)
def test_documented_commands_write_expected_outputs(page, tmp_path, monkeypatch, set_clock):
    set_clock("2022-12-20 23:00")  # after the last bar of the files, which are thus not stale
    write_sample_prices(tmp_path, "005380", "NASDAQ", 2200)
    if page.name == "studies.md":  # its runs would take minutes on the full-length samples
        write_truncated_samples(tmp_path)
    make_universe(20, 400, edge=0.5).to_parquet(tmp_path / "shares.parquet")
    for number, (_, bars) in enumerate(make_universe(5, 400, churn=0).groupby("code"), 1):
        bars.drop(columns="code").to_csv(tmp_path / "data" / f"00001{number}.csv", index=False)
    (tmp_path / "codes.txt").write_text("".join(f"00001{number}\n" for number in range(1, 6)))
    (tmp_path / "mine.csv").write_text("code,quantity\n005380,10\n")
    monkeypatch.chdir(tmp_path)
    lines = extract_commands(page).splitlines()
    assert lines
    for line in lines:
        run_and_check_command([*line.split(), *MIN_BUDGET_FLAGS.split()], tmp_path)
    monkeypatch.chdir(tmp_path / "data")  # a scheduler's working directory is arbitrary
    for line in extract_code_blocks(page, "cron"):
        flags, _ = line.partition("main.py")[2].split("--home")
        run_and_check_command([*flags.split(), "--home", str(tmp_path)], tmp_path)
    if page.name in PAGES_WITH_PLOTS:
        assert {path.read_bytes()[:4] for path in tmp_path.rglob("*.png")} == {b"\x89PNG"}


def test_documented_search_space_is_valid(tmp_path):
    (tmp_path / "c.toml").write_text(*extract_code_blocks(ROOT / "docs/studies.md", "toml"))
    settings, _ = main.parse_settings(["--mode", "search", "--config", str(tmp_path / "c.toml")])
    assert list(build_search_space(settings)) == ["lr", "n_steps"]


def test_gymnasium_example_prints_observation_shape(capsys):
    run_python_blocks("studies.md")
    assert "(10, 24)" in capsys.readouterr().out


@pytest.mark.slow
def test_library_examples_run_and_save_comparable_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = run_python_blocks("library.md")
    assert capsys.readouterr().out.count("Buy and hold") >= 3
    walk_forward_result = variables["walked"]
    assert walk_forward_result.summary["verdict"] in ("skill", "no evidence")
    assert walk_forward_result.ledger.date.iloc[-1] == variables["prices"].dates[-1]
    assert variables["baseline"].summary["at_random"]
    assert not variables["result"].summary["at_random"]
    assert main.main(["--mode", "compare", "--runs", "agent", "crossover", "--name", "both"]) == 0
    assert pd.read_csv("logs/both/summary.csv").model.tolist() == ["DNN", "rule"]


@pytest.mark.slow
def test_portfolio_examples_backtest_model_weights_and_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_universe(20, 400, edge=0.5).to_parquet("shares.parquet")
    variables = run_python_blocks("portfolios.md")
    assert capsys.readouterr().out.count("Benchmark") == 2
    score_summary = variables["ranked"].summary
    assert -1 <= score_summary["rank_ic"] <= 1
    assert math.isfinite(score_summary["excess_return"])
    assert score_summary["agent"]["trades"] > 0


@pytest.mark.plots
@pytest.mark.slow
def test_demo_compares_both_networks_with_random_baseline(tmp_path, monkeypatch):
    opened_urls = []
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr("webbrowser.open", opened_urls.append)
    run_example("demo.py", tmp_path, monkeypatch)
    (log_directory,) = tmp_path.glob("logs/*/logs")
    plot_paths = [log_directory / name / "pl.png" for name in ("NASDAQ", "SIMULATED")]
    assert opened_urls == [path.as_uri() for path in plot_paths]
    summary_table = pd.read_csv(log_directory / "NASDAQ/summary.csv")
    assert summary_table.model.tolist() == ["LSTMDNN", "DNN", "monkey"]
    assert "no real market" in (log_directory / "SIMULATED/run.log").read_text(encoding="utf-8")


@pytest.mark.slow
def test_batch_example_compares_all_runs(tmp_path, monkeypatch):
    def run_in_process(command, check):
        assert check
        assert command[:2] == [sys.executable, str(ROOT / "main.py")]
        run_and_check_command(command[2:], tmp_path)

    write_truncated_samples(tmp_path)
    monkeypatch.setattr(subprocess, "run", run_in_process)
    run_example("batch.py", tmp_path, monkeypatch)
    (report_path,) = tmp_path.glob("logs/*/report.pdf")
    assert len(pd.read_csv(report_path.with_name("summary.csv"))) == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in list_heading_anchors(path)
