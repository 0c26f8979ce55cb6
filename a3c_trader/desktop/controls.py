"""Widgets and types shared by the forms."""

import datetime as dt
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PySide6.QtWidgets import QComboBox, QFileDialog, QHBoxLayout, QLineEdit, QPushButton, QWidget

from a3c_trader.report.run_directory import list_model_runs
from a3c_trader.utils import UserError, expand_home


class RunRequest(NamedTuple):
    """The command lines that a form submits, and the history entry that describes them."""

    message_template: str  # a message id with one {} placeholder
    message_argument: str
    commands: list[list[str]]
    log_directory: Path  # of the last command


def create_button(text: str, callback: Callable[[], object]) -> QPushButton:
    button = QPushButton(text)
    button.clicked.connect(lambda: callback())
    return button


def create_row(*widgets: QWidget, stretch_all: bool = False) -> QHBoxLayout:
    """Return a horizontal layout of `widgets`. Only the first stretches, unless `stretch_all`."""
    layout = QHBoxLayout()
    for index, widget in enumerate(widgets):
        layout.addWidget(widget, stretch=stretch_all or index == 0)
    return layout


def create_path_selector() -> QComboBox:
    """Return a combo box whose width does not grow with the length of its items."""
    selector = QComboBox()
    selector.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return selector


def format_current_time() -> str:
    return dt.datetime.now().strftime("%Y%m%d-%H%M%S")


def populate_model_selector(selector: QComboBox, root_directory: Path) -> None:
    """Fill `selector` with the models in `root_directory`, newest first.

    The newest model is selected if it was not listed before. Otherwise the selection is kept.
    """
    selected_name = selector.currentText()
    previous_names = {selector.itemText(index) for index in range(selector.count())}
    runs = sorted(
        list_model_runs(root_directory), key=lambda run: -run.model_directory.stat().st_mtime
    )
    names = [run.name for run in runs]
    selector.clear()
    selector.addItems(names)
    if previous_names.issuperset(names[:1]):
        selector.setCurrentText(selected_name)


class FlagField(QLineEdit):
    """A text field for one command-line flag. If it is empty, the flag's default applies."""

    def __init__(self, flag: str, placeholder: str) -> None:
        super().__init__(placeholderText=placeholder)
        self.flag = flag

    @property
    def value(self) -> str:
        return self.text().strip()

    def to_arguments(self) -> list[str]:
        return [f"--{self.flag}={self.value}"] if self.value else []


class PercentField(FlagField):
    """A field that accepts a percentage and passes it to the flag as a fraction."""

    def to_arguments(self) -> list[str]:
        if not self.value:
            return []
        try:
            fraction = float(self.value.rstrip("%")) / 100
        except ValueError:
            raise UserError(
                f"The {self.flag} value {self.value!r} is not a percentage. Write 0.015 for 0.015%."
            ) from None
        return [f"--{self.flag}={fraction:.12g}"]


class PathField(FlagField):
    """A field whose value is an absolute path."""

    @property
    def value(self) -> str:
        text = self.text().strip().strip('"')  # Windows Explorer's "Copy as path" adds quotes.
        return text and str(Path(expand_home(text)).absolute())

    def select_file(self) -> None:
        self._set_path(QFileDialog.getOpenFileName(self, "", self.value)[0])

    def select_directory(self) -> None:
        self._set_path(QFileDialog.getExistingDirectory(self, "", self.value))

    def _set_path(self, path: str) -> None:
        if path:
            self.setText(path)
            self.editingFinished.emit()
