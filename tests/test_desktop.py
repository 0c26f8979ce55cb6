"""The GUI, on Qt's offscreen platform."""

import os
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

os.environ["QT_QPA_PLATFORM"] = "offscreen"

from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QAbstractButton, QApplication, QFileDialog, QLabel, QPushButton

from a3c_trader.desktop.window import Window
from tests.helpers import wait_until

TASK_CONFIG = """env = "MountainHike"
model = "GRU"
workers = 1
episodes = 8
max_episode_steps = 10
log_interval = 2
save_model_interval = 4
max_seconds = 300
"""


@pytest.fixture
def window(tmp_path):
    application = QApplication.instance() or QApplication([])
    window = Window(tmp_path / "내 폴더")
    window.show()
    yield window
    window.runner.process.kill()
    window.runner.process.waitForFinished()
    window.close()
    application.processEvents()


@pytest.fixture
def opened_paths(monkeypatch):
    """Record the paths that the GUI would open in their default applications."""
    paths = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: paths.append(url.toLocalFile()))
    return paths


def process_events_until(condition):
    def process_events():
        QApplication.processEvents()
        time.sleep(0.02)

    wait_until(condition, timeout=180, pause=process_events)


def click_button(form, text):
    next(button for button in form.findChildren(QPushButton) if button.text() == text).click()


def select_config(window, monkeypatch, path, text):
    """Write `text` to `path`, and select that file in the training form's file dialog."""
    path.write_text(text, encoding="utf-8")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    click_button(window.train_form, "Choose")


def start_training(window, run_name):
    window.form_tabs.setCurrentWidget(window.train_form)
    window.train_form.name.setText(run_name)
    window.start_button.click()
    assert window.stop_button.isEnabled()


def wait_for_final_message(window):
    """Wait until the run in `window` ends, and return the last entry of its history."""
    process_events_until(window.start_button.isEnabled)
    return window.history.item(window.history.count() - 1).text()


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_window_trains_stops_resumes_closes_and_compares(window, monkeypatch, tmp_path):
    root_directory = window.train_form.root_directory
    select_config(window, monkeypatch, tmp_path / "my config.toml", TASK_CONFIG)
    start_training(window, "first")
    process_events_until(lambda: len(window.chart.line.get_xdata()) > 1)
    window.stop_button.click()
    assert "Stopped: first" in wait_for_final_message(window)

    window.train_form.load_checkbox.setChecked(True)
    assert window.train_form.model.currentText() == "first"
    start_training(window, "second")
    process_events_until((root_directory / "logs/second/metrics.csv").exists)
    child = psutil.Process(window.runner.process.processId())
    process_tree = [child, *child.children(recursive=True)]
    window.close()
    assert window.isVisible()  # until the checkpoint is saved
    process_events_until(lambda: not window.isVisible())
    process_events_until(lambda: not any(map(is_alive, process_tree)))
    assert '"parent": "first"' in (root_directory / "models/second/model.json").read_text()

    window = Window(root_directory)
    window.show()
    select_config(window, monkeypatch, tmp_path / "short.toml", TASK_CONFIG + "num_frames = 2000\n")
    start_training(window, "third")
    assert "Finished: third" in wait_for_final_message(window)
    window.form_tabs.setCurrentWidget(window.analysis_form)
    window.analysis_form.models.selectAll()
    window.start_button.click()
    assert "Finished: analysis" in wait_for_final_message(window), window.output.toPlainText()
    assert (window.log_directory / "report.pdf").read_bytes().count(b"/Type /Page ") > 5
    assert len(list(root_directory.glob("logs/*-test-*/video.mp4"))) == 3
    window.close()


@pytest.mark.slow
def test_market_run_displays_backtest_plot(window, monkeypatch, tmp_path):
    config = 'code = "NASDAQ"\nmodel = "DNN"\nworkers = 1\nsteps = 5000\nvideo = true\n'
    select_config(window, monkeypatch, tmp_path / "config.toml", config)
    start_training(window, "market")
    assert "Finished" in wait_for_final_message(window)
    assert window.result_tabs.currentWidget() is window.image_view
    assert window.image_view.image.size().toTuple() == (1350, 1200)
    assert (window.log_directory / "video.mp4").exists()


@pytest.mark.slow
def test_korean_window_trains_on_file_and_displays_orders(window, toy, opened_paths):
    window.language_selector.setCurrentText("한국어")
    widgets = [*window.findChildren(QLabel), *window.findChildren(QAbstractButton)]
    labels = [widget.text() for widget in widgets]
    assert not [text for text in labels if text and text.isascii()]
    form = window.trade_form
    form.file.setText(f'"{toy}"')
    form.model.setCurrentText("DNN")
    form.max_seconds.setText("2")
    form.cost_fields[0].setText("0.02")
    form.start_date.setText("2019-08-01")
    window.start_button.click()
    assert "완료" in wait_for_final_message(window), window.output.toPlainText()
    assert "fee 0.02%" in window.output.toPlainText()
    assert window.verdict.text().startswith("실력")
    window.report_button.click()
    (report_path,) = opened_paths
    assert 'lang="ko"' in Path(report_path).read_text(encoding="utf-8")

    window.form_tabs.setCurrentWidget(window.orders_form)
    window.orders_form.cash.setText("50,000,000")
    window.orders_form.account.setText("내 계좌")
    window.start_button.click()
    assert "완료: 내 계좌" in wait_for_final_message(window), window.output.toPlainText()
    (quantity,) = pd.read_csv(window.log_directory / "orders.csv").quantity
    assert window.result_tabs.currentWidget() is window.orders
    assert window.orders.item(0, 1).text() == f"{quantity:,.0f}"
    window.language_selector.setCurrentText("English")
    assert window.start_button.text() == "Start"
    assert "do not act" in window.verdict.text()


def test_error_message_is_displayed_as_plain_text(window, monkeypatch, tmp_path):
    select_config(window, monkeypatch, tmp_path / "config.toml", '"<b>lr</b>" = 1')
    start_training(window, "invalid")
    assert "Failed" in wait_for_final_message(window)
    assert "There is no setting '<b>lr</b>'" in window.output.toPlainText()


def test_edit_button_opens_copy_of_built_in_config(window, opened_paths):
    click_button(window.train_form, "Edit")
    copy_path = window.train_form.root_directory / "my_market.toml"
    assert opened_paths == [copy_path.as_posix()]
    assert "NASDAQ" in copy_path.read_text()


def test_trade_form_passes_execution_and_universe_flags(window):
    form = window.trade_form
    form.universe.setCurrentText("krx")
    form.delay.setText("1")
    form.rebalance.setText("weekly")
    form.benchmark.setText("069500")
    form.excluded_codes.setText("005930, 000660")
    form.min_price.setText("1000")
    (command,) = form.build_request().commands
    expected = {"--universe=krx", "--delay=1", "--rebalance=weekly", "--benchmark=069500"}
    assert expected | {"--exclude=005930, 000660", "--min_price=1000"} <= {*command}
    assert not any(argument.startswith("--model") for argument in command)


def test_orders_table_shows_names_only_if_file_has_them(window, tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("code,quantity,price,amount,name\n005930,2,5,10,삼성전자\n", "utf-8-sig")
    window.orders.load_orders(path)
    assert window.orders.item(0, 5).text() == "삼성전자" and not window.orders.isColumnHidden(5)
    path.write_text("code,quantity,price,amount\n005930,2,5,10\n", "utf-8")
    window.orders.load_orders(path)
    assert window.orders.isColumnHidden(5)
