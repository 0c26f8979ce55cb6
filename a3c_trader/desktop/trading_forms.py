"""Forms that build the command lines for training on prices and for generating orders."""

from pathlib import Path

from PySide6.QtWidgets import QCheckBox, QComboBox, QFormLayout, QWidget

from a3c_trader.desktop.controls import (
    FlagField,
    PathField,
    PercentField,
    RunRequest,
    create_button,
    create_path_selector,
    create_row,
    format_current_time,
    populate_model_selector,
)
from a3c_trader.settings.data import UNIVERSES
from a3c_trader.settings.run import MODELS
from a3c_trader.utils import UserError

CHECKBOX_LABELS_BY_FLAG = {
    "portfolio": "One portfolio over all the codes",
    "adjusted": "The prices are adjusted already",
    "long_only": "Never sell short",
    "market_neutral": "Hedge the portfolio with short positions",
    "mode=search": "Search for the best settings",
}


class TradeForm(QWidget):
    """A form that trains and tests a model on tickers or a price file."""

    def __init__(self) -> None:
        super().__init__()
        self.root_directory = Path()
        self.codes = FlagField("code", "such as 005380 or AAPL")
        self.file = PathField("data", "instead of a download")
        self.universe = QComboBox()
        self.universe.addItems(["", *UNIVERSES])
        self.name = FlagField("name", "the time")
        self.start_date = FlagField("start_date", "from, as 2015-01-01")
        self.end_date = FlagField("end_date", "to today")
        self.holdout = FlagField("holdout", "the last fifth")
        self.initial_cash = FlagField("balance", "usual")
        self.max_seconds = FlagField("max_seconds", "none")
        self.model = QComboBox(placeholderText="usual")  # which differs for a portfolio
        self.model.addItems(MODELS)
        self.cost_fields = [PercentField(flag, "usual") for flag in ("fee", "tax", "slippage")]
        self.stop_fields = [PercentField(flag, "none") for flag in ("stop_loss", "take_profit")]
        self.delay = FlagField("delay", "usual")
        self.rebalance = FlagField("rebalance", "5, weekly, monthly")
        self.benchmark = FlagField("benchmark", "a code or a price file, such as 069500")
        self.excluded_codes = FlagField("exclude", "codes, with commas")
        self.min_price = FlagField("min_price", "none")
        self.checkboxes = {flag: QCheckBox(text) for flag, text in CHECKBOX_LABELS_BY_FLAG.items()}
        browse_buttons = (
            create_button("File", self.file.select_file),
            create_button("Folder", self.file.select_directory),
        )
        layout = QFormLayout(self)
        layout.addRow("Codes", self.codes)
        layout.addRow("Price file", create_row(self.file, *browse_buttons))
        layout.addRow("Whole market", self.universe)
        layout.addRow("Dates", create_row(self.start_date, self.end_date, stretch_all=True))
        layout.addRow("Test from", self.holdout)
        layout.addRow("Balance", self.initial_cash)
        layout.addRow("Fee, tax, slippage (%)", create_row(*self.cost_fields, stretch_all=True))
        layout.addRow("Stop loss, take profit (%)", create_row(*self.stop_fields, stretch_all=True))
        layout.addRow("Delay, rebalance", create_row(self.delay, self.rebalance, stretch_all=True))
        exclusion_row = create_row(self.excluded_codes, self.min_price, stretch_all=True)
        layout.addRow("Exclude, lowest price", exclusion_row)
        layout.addRow("Index to compare with", self.benchmark)
        layout.addRow("Model", self.model)
        layout.addRow("Time limit (seconds)", self.max_seconds)
        layout.addRow("Name", self.name)
        for checkbox in self.checkboxes.values():
            layout.addRow(checkbox)

    def set_root_directory(self, root_directory: Path) -> None:
        self.root_directory = root_directory

    def build_request(self) -> RunRequest:
        codes = self.codes.value.replace(",", " ").split()
        run_name = self.name.value or format_current_time()
        universe = self.universe.currentText()
        if not (codes or self.file.value or universe):
            raise UserError("Give a code, a price file or a whole market. NASDAQ works offline.")
        fields = (
            self.file,
            self.start_date,
            self.holdout,
            self.initial_cash,
            self.max_seconds,
            *self.cost_fields,
            *self.stop_fields,
            self.delay,
            self.rebalance,
            self.excluded_codes,
            self.min_price,
            self.benchmark,
        )
        command = [
            *(f"--code={code}" for code in codes),
            *([f"--universe={universe}"] if universe else []),
            *(argument for field in fields for argument in field.to_arguments()),
            f"--end_date={self.end_date.value or 'today'}",
            *([f"--model={model}"] if (model := self.model.currentText()) else []),
            *(f"--{flag}" for flag, checkbox in self.checkboxes.items() if checkbox.isChecked()),
            f"--home={self.root_directory}",
            f"--name={run_name}",
        ]
        log_directory = self.root_directory / "logs" / run_name
        return RunRequest("Training {}", run_name, [command], log_directory)


class OrdersForm(QWidget):
    """A form that generates a model's next orders, optionally in a paper account."""

    def __init__(self) -> None:
        super().__init__()
        self.root_directory = Path()
        self.model = create_path_selector()
        self.cash = FlagField("cash", "usual")
        self.holdings = PathField("holdings", "a file of code and quantity")
        self.account = FlagField("name", "a name, to keep a record")
        self.replace_model_checkbox = QCheckBox("Give the paper account this model")
        holdings_button = create_button("Choose", self.holdings.select_file)
        layout = QFormLayout(self)
        layout.addRow("Model", self.model)
        layout.addRow("Cash", self.cash)
        layout.addRow("Holdings", create_row(self.holdings, holdings_button))
        layout.addRow("Paper account", self.account)
        layout.addRow(self.replace_model_checkbox)

    def set_root_directory(self, root_directory: Path) -> None:
        self.root_directory = root_directory
        populate_model_selector(self.model, root_directory)

    def build_request(self) -> RunRequest:
        model_name = self.model.currentText()
        run_name = self.account.value or f"orders-{format_current_time()}"
        log_directory = self.root_directory / "logs" / run_name
        is_existing_account = bool(self.account.value) and log_directory.exists()
        is_model_retained = is_existing_account and not self.replace_model_checkbox.isChecked()
        if not (model_name or is_model_retained):
            raise UserError(f"There is no model in {self.root_directory}. Train one first.")
        command = [
            f"--mode={'paper' if self.account.value else 'predict'}",
            *([] if is_model_retained else [f"--load={model_name}"]),
            *self.cash.to_arguments(),
            *self.holdings.to_arguments(),
            f"--home={self.root_directory}",
            f"--name={run_name}",
        ]
        source_name = run_name if is_model_retained else model_name
        return RunRequest("Orders from {}", source_name, [command], log_directory)
