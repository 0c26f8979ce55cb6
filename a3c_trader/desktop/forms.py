"""Forms that build the command lines for training from a config and for comparing models."""

import json
import shutil
from pathlib import Path

from PySide6.QtCore import QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import (
    QAbstractItemView,
    QCheckBox,
    QFileDialog,
    QFormLayout,
    QLabel,
    QListWidget,
    QVBoxLayout,
    QWidget,
)

from a3c_trader.desktop.controls import (
    FlagField,
    RunRequest,
    create_button,
    create_path_selector,
    create_row,
    format_current_time,
    populate_model_selector,
)
from a3c_trader.report.run_directory import list_model_runs
from a3c_trader.settings.resolve import STANDARD_CONFIGS
from a3c_trader.training.model_files import METADATA_FILE
from a3c_trader.utils import UserError

MAX_COMPARED_MODELS = 3


def read_budget_arguments(model_directory: Path) -> list[str]:
    """Return the `--steps` and `--max_seconds` flags that the saved model was trained with."""
    try:
        settings = json.loads((model_directory / METADATA_FILE).read_text(encoding="utf-8"))[
            "settings"
        ]
        return [f"--{name}={settings[name]}" for name in ("steps", "max_seconds") if settings[name]]
    except OSError, ValueError, KeyError, TypeError:
        return []  # The child process reports why the model is invalid.


def create_entry_point_field() -> FlagField:
    """Return a field for `--entry_point`, which is never trusted from a saved model."""
    return FlagField("entry_point", "file.py:Class, for a model of your own task")


class TrainForm(QWidget):
    """A form that trains a model from a config file, or resumes training a saved model."""

    message_logged = Signal(str, str)  # the message template and its argument

    def __init__(self, root_directory: Path) -> None:
        super().__init__()
        self.root_directory = root_directory
        self.config = create_path_selector()
        self.model = create_path_selector()
        for path in sorted(STANDARD_CONFIGS.glob("*.toml")):
            self.config.addItem(path.name, str(path))
        self.config.setCurrentText("market.toml")
        self.load_checkbox = QCheckBox("Load model")
        self.entry_point = create_entry_point_field()
        self.name = FlagField("name", "the time")
        config_buttons = (
            create_button("Choose", self._browse_config),
            create_button("Edit", self.edit_config),
        )
        model_button = create_button("Choose", self._browse_model)
        layout = QFormLayout(self)
        layout.addRow("Config", create_row(self.config, *config_buttons))
        layout.addRow(self.load_checkbox, create_row(self.model, model_button))
        layout.addRow("Entry point", self.entry_point)
        layout.addRow("Name", self.name)
        for widget in (self.model, model_button, self.entry_point):
            widget.setEnabled(False)
            self.load_checkbox.toggled.connect(widget.setEnabled)
        for widget in (self.config, *config_buttons):
            self.load_checkbox.toggled.connect(widget.setDisabled)

    def set_root_directory(self, root_directory: Path) -> None:
        self.root_directory = root_directory
        populate_model_selector(self.model, root_directory)

    def select_config(self, path: Path) -> None:
        self.config.addItem(path.name, str(path))
        self.config.setCurrentIndex(self.config.count() - 1)
        self.message_logged.emit("Chose the config {}", str(path))

    def edit_config(self) -> None:
        """Open the selected config in the system's editor.

        A built-in config is copied first, so that a package upgrade cannot overwrite the edits.
        """
        path = Path(self.config.currentData())
        if path.parent == STANDARD_CONFIGS:
            copy_path = self.root_directory / f"my_{path.name}"
            try:
                self.root_directory.mkdir(parents=True, exist_ok=True)
                if not copy_path.exists():
                    shutil.copyfile(path, copy_path)
            except OSError as error:
                reason = f"{copy_path}: {error.strerror}. Choose another directory."
                self.message_logged.emit("Failed: {}", reason)
                return
            path = copy_path
            self.select_config(path)
        is_opened = QDesktopServices.openUrl(QUrl.fromLocalFile(path))
        template = "Opened {}" if is_opened else "Open {} in a text editor"
        self.message_logged.emit(template, str(path))

    def _browse_config(self) -> None:
        if path := QFileDialog.getOpenFileName(
            self, "Config", str(self.root_directory), "TOML (*.toml)"
        )[0]:
            self.select_config(Path(path))

    def _browse_model(self) -> None:
        if path := QFileDialog.getExistingDirectory(
            self, "Model", str(self.root_directory / "models")
        ):
            self.model.addItem(path)
            self.model.setCurrentText(path)

    def build_request(self) -> RunRequest:
        run_name = self.name.value or format_current_time()
        if not self.load_checkbox.isChecked():
            source_name = self.config.currentText()
            arguments = ["--mode=train", f"--config={self.config.currentData()}"]
        elif source_name := self.model.currentText():
            arguments = [
                "--mode=update",
                f"--load={source_name}",
                *read_budget_arguments(self.root_directory / "models" / source_name),
                *self.entry_point.to_arguments(),
            ]
        else:
            raise UserError("Choose a model to load, or uncheck Load model.")
        command = [*arguments, f"--home={self.root_directory}", f"--name={run_name}"]
        log_directory = self.root_directory / "logs" / run_name
        return RunRequest("Training {}", f"{run_name} ({source_name})", [command], log_directory)


class AnalysisForm(QWidget):
    """A form that tests each selected model and then compares the results."""

    def __init__(self) -> None:
        super().__init__()
        self.root_directory = Path()
        self.models = QListWidget()
        self.models.setSelectionMode(QAbstractItemView.SelectionMode.MultiSelection)
        self.entry_point = create_entry_point_field()
        layout = QVBoxLayout(self)
        layout.addWidget(QLabel("Choose one to three models from the save folder:"))
        layout.addWidget(self.models)
        layout.addWidget(self.entry_point)

    def set_root_directory(self, root_directory: Path) -> None:
        self.root_directory = root_directory
        self.models.clear()
        self.models.addItems([run.name for run in list_model_runs(root_directory)])

    def build_request(self) -> RunRequest:
        model_names = [item.text() for item in self.models.selectedItems()]
        if not 1 <= len(model_names) <= MAX_COMPARED_MODELS:
            raise UserError(f"Choose one to {MAX_COMPARED_MODELS} models to analyse.")
        timestamp = format_current_time()
        home_argument = f"--home={self.root_directory}"
        run_names = [f"{name.replace('/', '-')}-test-{timestamp}" for name in model_names]
        commands = [
            [
                "--mode=test",
                f"--load={model_name}",
                "--video",
                *self.entry_point.to_arguments(),
                home_argument,
                f"--name={run_name}",
            ]
            for model_name, run_name in zip(model_names, run_names, strict=True)
        ]
        comparison_name = f"analysis-{timestamp}"
        run_arguments = [f"--runs={run_name}" for run_name in run_names]
        commands.append(
            ["--mode=compare", *run_arguments, home_argument, f"--name={comparison_name}"]
        )
        log_directory = self.root_directory / "logs" / comparison_name
        return RunRequest("Analysing {}", ", ".join(model_names), commands, log_directory)
