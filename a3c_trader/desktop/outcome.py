"""Display of a finished run's verdict and orders."""

import csv
from pathlib import Path

from PySide6.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem

from a3c_trader.evaluation.verdicts import (
    explain_experiment,
    explain_with_network,
    suggest_next_step,
)
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.translations import translate
from a3c_trader.utils import UserError, resolve_latest_path

ORDER_COLUMNS = ("Code", "Quantity", "Price", "Amount", "Timing", "Name")
NUMERIC_COLUMNS = ("Quantity", "Price", "Amount")


def read_verdict(log_directory: Path, language: str) -> str:
    """Return the verdict of the run in `log_directory` as text in `language`, or "" if none."""
    try:
        summary = RunDirectory(log_directory.parent.parent, log_directory.name).read_summary()
    except UserError:
        return ""
    lines = []
    if prediction := summary.prediction:
        has_orders = prediction.get("quantity") or prediction.get("orders")
        message = "Orders after the bar of {}." if has_orders else "No orders after the bar of {}."
        lines.append(translate(message, language).format(prediction["date"]))
        if prediction["late"]:
            lines.append(translate("Their open has passed, so do not act on them.", language))
    if evaluation := summary.evaluation:
        lines += explain_with_network(evaluation, language)
        lines.append(suggest_next_step(evaluation, language))
    elif summary.runs and any(row.get("verdict") for row in summary.runs):
        lines += explain_experiment(summary.runs, language)
    return " ".join(lines)


class OrdersTable(QTableWidget):
    """A read-only view of orders.csv."""

    def __init__(self) -> None:
        super().__init__(0, len(ORDER_COLUMNS))
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)

    def translate_headers(self, language: str) -> None:
        self.setHorizontalHeaderLabels([translate(name, language) for name in ORDER_COLUMNS])

    def load_orders(self, path: Path) -> None:
        with resolve_latest_path(path).open(encoding="utf-8-sig", newline="") as file:
            orders = list(csv.DictReader(file))
        for column_index, title in enumerate(ORDER_COLUMNS):
            self.setColumnHidden(column_index, bool(orders) and title.lower() not in orders[0])
        self.setRowCount(len(orders))
        for row_index, order in enumerate(orders):
            for column_index, title in enumerate(ORDER_COLUMNS):
                text = order.get(title.lower(), "")
                text = f"{float(text):,.10g}" if title in NUMERIC_COLUMNS else text
                self.setItem(row_index, column_index, QTableWidgetItem(text))
