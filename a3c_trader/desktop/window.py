"""The main window: output and plots on the left, the forms and a history on the right."""

import datetime as dt
import signal
from pathlib import Path

from PySide6.QtCore import QLocale, Qt, QUrl
from PySide6.QtGui import QCloseEvent, QDesktopServices, QFontDatabase, QTextCursor
from PySide6.QtWidgets import (
    QApplication,
    QComboBox,
    QFormLayout,
    QLabel,
    QListWidget,
    QPlainTextEdit,
    QSplitter,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from a3c_trader.desktop.chart import ImageView, LiveChart
from a3c_trader.desktop.controls import PathField, create_button, create_row
from a3c_trader.desktop.forms import AnalysisForm, TrainForm
from a3c_trader.desktop.outcome import OrdersTable, read_verdict
from a3c_trader.desktop.runner import CommandRunner
from a3c_trader.desktop.trading_forms import OrdersForm, TradeForm
from a3c_trader.desktop.translations import LANGUAGE_NAMES, translate_widgets
from a3c_trader.processes import get_stop_signals
from a3c_trader.report.html_report import HTML_REPORT_FILE
from a3c_trader.translations import translate
from a3c_trader.utils import UserError, resolve_latest_path

type Form = TradeForm | OrdersForm | TrainForm | AnalysisForm
MESSAGES_BY_EXIT_CODE = {0: "Finished: {}", 130: "Stopped: {}"}


class Window(QSplitter):
    """The top-level widget, which runs the current form's commands and displays their results."""

    def __init__(self, root_directory: Path, language: str = "en") -> None:
        super().__init__()
        self.setWindowTitle("a3c-trader")
        self.log_directory = root_directory / "logs"
        self.is_closing = False
        self.runner = CommandRunner(self)
        self.trade_form = TradeForm()
        self.orders_form = OrdersForm()
        self.train_form = TrainForm(root_directory)
        self.analysis_form = AnalysisForm()
        self.forms: list[Form] = [
            self.trade_form,
            self.orders_form,
            self.train_form,
            self.analysis_form,
        ]
        self.root_directory_field = PathField("home", "")
        self.root_directory_field.setText(str(root_directory))
        self.language_selector = QComboBox()
        self.language_selector.addItems(list(LANGUAGE_NAMES.values()))
        self.language_selector.setCurrentText(LANGUAGE_NAMES[language])
        self.addWidget(self._build_output_pane())
        self.addWidget(self._build_control_pane())
        self.resize(1280, 820)
        self.setSizes([800, 480])
        self.runner.output_received.connect(self._append_output)
        self.runner.finished.connect(self._handle_run_finished)
        self.train_form.message_logged.connect(self._append_history)
        self.root_directory_field.editingFinished.connect(self._refresh_forms)
        self.language_selector.currentIndexChanged.connect(self._apply_language)
        self._apply_language()
        self._refresh_forms()
        self._update_buttons(is_running=False)

    @property
    def language(self) -> str:
        return list(LANGUAGE_NAMES)[self.language_selector.currentIndex()]

    def _apply_language(self) -> None:
        translate_widgets(self, self.language)
        self.orders.translate_headers(self.language)
        self.verdict.setText(
            "" if self.runner.is_running else read_verdict(self.log_directory, self.language)
        )

    def _build_output_pane(self) -> QWidget:
        self.output = QPlainTextEdit(readOnly=True, maximumBlockCount=20_000)
        self.output.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)  # keeps tables aligned
        self.output.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.chart = LiveChart()
        self.image_view = ImageView()
        self.orders = OrdersTable()
        self.result_tabs = QTabWidget()
        self.result_tabs.addTab(self.chart, "Metrics")
        self.result_tabs.addTab(self.image_view, "Result")
        self.result_tabs.addTab(self.orders, "Orders")
        self.verdict = QLabel(wordWrap=True)
        self.verdict.setTextFormat(Qt.TextFormat.PlainText)
        self.verdict.setStyleSheet("font-weight: bold")
        result_pane = QWidget()
        layout = QVBoxLayout(result_pane)
        layout.addWidget(self.verdict)
        layout.addWidget(self.result_tabs, stretch=1)
        splitter = QSplitter(Qt.Orientation.Vertical)
        splitter.addWidget(self.output)
        splitter.addWidget(result_pane)
        splitter.setSizes([300, 520])
        return splitter

    def _build_control_pane(self) -> QWidget:
        self.form_tabs = QTabWidget()
        for form, title in zip(self.forms, ("Trade", "Orders", "Train", "Analyse"), strict=True):
            self.form_tabs.addTab(form, title)
        self.history = QListWidget()
        self.history.setWordWrap(True)
        self.start_button = create_button("Start", self._start_run)
        self.stop_button = create_button("Stop", self._stop_run)
        self.report_button = create_button(
            "Open report",
            lambda: open_in_default_application(
                resolve_latest_path(self.log_directory / HTML_REPORT_FILE)
            ),
        )
        open_button = create_button(
            "Open folder", lambda: open_in_default_application(self.log_directory)
        )
        browse_button = create_button("Choose", self.root_directory_field.select_directory)
        header_layout = QFormLayout()
        header_layout.addRow(
            "Save folder",
            create_row(self.root_directory_field, browse_button, self.language_selector),
        )
        buttons = self.start_button, self.stop_button, self.report_button, open_button
        pane = QWidget()
        layout = QVBoxLayout(pane)
        layout.addLayout(header_layout)
        layout.addWidget(self.form_tabs, stretch=3)
        layout.addLayout(create_row(*buttons, stretch_all=True))
        layout.addWidget(QLabel("What you have done"))
        layout.addWidget(self.history, stretch=1)
        return pane

    def _start_run(self) -> None:
        try:
            request = self.forms[self.form_tabs.currentIndex()].build_request()
        except UserError as error:
            self._append_output(f"\nError: {error}\n")
            return
        self.log_directory = request.log_directory
        self._append_history(request.message_template, request.message_argument)
        self.verdict.clear()
        self._update_buttons(is_running=True)
        self.chart.watch_file(self.log_directory / "metrics.csv")
        self.result_tabs.setCurrentWidget(self.chart)
        self.runner.start_commands(
            [[*arguments, f"--language={self.language}"] for arguments in request.commands]
        )

    def _stop_run(self) -> None:
        self._append_history("Stopping, after a checkpoint")
        self.stop_button.setEnabled(False)
        self.runner.request_stop()

    def _handle_run_finished(self, exit_code: int) -> None:
        self._append_history(
            MESSAGES_BY_EXIT_CODE.get(exit_code, "Failed: {}"), self.log_directory.name
        )
        self._update_buttons(is_running=False)
        self._refresh_forms()
        self.chart.read_new_rows()
        if exit_code == 0:
            self._show_results()
        if self.is_closing:
            self.close()

    def _show_results(self) -> None:
        self.verdict.setText(read_verdict(self.log_directory, self.language))
        image_paths = [
            resolve_latest_path(self.log_directory / name) for name in ("pl.png", "loss.png")
        ]
        if image_path := next(filter(Path.exists, image_paths), None):
            self.image_view.load_image(image_path)
            self.result_tabs.setCurrentWidget(self.image_view)
        if (orders_path := self.log_directory / "orders.csv").exists():
            self.orders.load_orders(orders_path)
            self.result_tabs.setCurrentWidget(self.orders)

    def _update_buttons(self, is_running: bool) -> None:
        self.report_button.setEnabled(
            not is_running and (self.log_directory / HTML_REPORT_FILE).exists()
        )
        self.start_button.setEnabled(not is_running)
        self.stop_button.setEnabled(is_running)

    def _refresh_forms(self) -> None:
        for form in self.forms:
            form.set_root_directory(Path(self.root_directory_field.value).absolute())

    def _append_output(self, text: str) -> None:
        self.output.moveCursor(QTextCursor.MoveOperation.End)
        self.output.insertPlainText(text)
        self.output.ensureCursorVisible()

    def _append_history(self, template: str, argument: str = "") -> None:
        text = translate(template, self.language).format(argument)
        self.history.addItem(f"{dt.datetime.now():%H:%M:%S}  {text}")
        self.history.scrollToBottom()

    def closeEvent(self, event: QCloseEvent) -> None:
        """Stop a running command, and defer closing until it has saved a checkpoint and exited."""
        event.setAccepted(not self.runner.is_running)
        if self.runner.is_running and not self.is_closing:
            self.is_closing = True
            self._stop_run()


def open_in_default_application(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(path))


def show_window(root_directory: Path, language: str | None) -> int:
    """Run the GUI and return its exit code. If `language` is None, use the system locale's."""
    application = QApplication([])
    is_korean = QLocale.system().language() == QLocale.Language.Korean
    window = Window(root_directory, language or ("ko" if is_korean else "en"))
    for signal_number in get_stop_signals():
        signal.signal(signal_number, lambda *_: window.close())
    window.show()
    return application.exec()
