"""The report of a broker's account: a paper account's, with each fill beside the simulator's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from a3c_trader.brokers.order_journal import OrderJournal
from a3c_trader.brokers.types import Order
from a3c_trader.paper.account import PaperAccount
from a3c_trader.paper.result import PaperResult
from a3c_trader.report.html_report import Section, TextTable
from a3c_trader.report.run_directory import RunDirectory, escape_csv_formula

EXECUTIONS_FILE = "executions.csv"
MAX_REPORTED_FILLS = 200
EXECUTION_COLUMNS = (
    "date code quantity limit state filled price cost open simulated_price simulated_cost message"
)
REPORT_COLUMNS = {
    "date": ("Date", "{}"),
    "code": ("Code", "{}"),
    "filled": ("Quantity", "{:,.10g}"),
    "price": ("Price", "{:,.8g}"),
    "simulated_price": ("Simulated", "{:,.8g}"),
    "slippage": ("Slippage", "{:+.3%}"),
    "cost": ("Cost", "{:,.2f}"),
    "simulated_cost": ("Simulated cost", "{:,.2f}"),
}


def build_execution_table(orders: Sequence[Order]) -> pd.DataFrame:
    """Return the rows of executions.csv. `slippage` is the loss against the open, as a fraction."""
    rows = [
        (
            order.session,
            order.code,
            order.quantity,
            order.limit_price,
            order.state,
            order.filled_quantity,
            order.price or None,
            round(order.cost, 8),
            order.open_price,
            order.simulated_price,
            order.simulated_cost,
            order.message,
        )
        for order in orders
    ]
    columns = EXECUTION_COLUMNS.split()
    numeric_columns = set(columns) - {"date", "code", "state", "message"}
    table = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numeric_columns, float))
    slippage = np.sign(table["quantity"]) * (table["price"] / table["open"] - 1)
    table.insert(len(columns) - 1, "slippage", slippage.round(10) + 0.0)
    return table


def describe_slippage(fills: pd.DataFrame) -> str:
    """Describe the value-weighted slippage and costs of `fills`, whose opens are known."""
    if fills.empty:
        return "Slippage is measured once the bar of a fill is complete."
    value = (abs(fills["filled"]) * fills["open"]).sum()
    slippage, simulated_slippage = (
        (fills["filled"] * (fills[column] - fills["open"])).sum() / value
        for column in ("price", "simulated_price")
    )
    return (
        f"Measured slippage over {len(fills):,} fills: {slippage:+.3%} of the value, where the "
        f"simulator has {simulated_slippage:+.3%}. Costs: {fills['cost'].sum() / value:.3%} "
        f"against {fills['simulated_cost'].sum() / value:.3%}. To test at yours, give "
        f"--slippage {min(max(slippage, 0), 0.1):.5f} --impact 0."
    )


def describe_outcome(order: Order) -> str:
    """Describe an `order` that did not fill completely."""
    outcome = {
        "cancelled": "was cancelled",
        "missing": "was not found at the broker, and is not sent again",
        "open": "is still open",
        "unconfirmed": "is not confirmed",
    }.get(order.state, "was rejected")
    filled_part = f", with {abs(order.filled_quantity):,.12g} filled" * bool(order.filled_quantity)
    return f"Unfilled: {order.describe()} {outcome}{filled_part}. {order.message}".strip()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TradeResult(PaperResult):
    """`current_account` includes the fills whose bars the ledger does not have yet."""

    order_journal: OrderJournal
    current_account: PaperAccount

    @cached_property
    def executions(self) -> pd.DataFrame:
        return build_execution_table(list(self.order_journal.orders.values()))

    @property
    def compared_fills(self) -> pd.DataFrame:
        return self.executions.dropna(subset=["slippage"])

    @property
    def period(self) -> str:
        record = self.order_journal.account
        assert record
        kind = "live" if record.is_live else "demo"
        return f"at {record.broker_name} ({kind}) {self.evaluation.significance.period}"

    def list_notes(self) -> list[str]:
        last_date = max(self.order_journal.sessions, default="")
        orders = self.order_journal.list_session_orders(last_date)
        filled_count = sum(order.state == "filled" for order in orders)
        notes = [note for note in super().list_notes() if "signal is late" not in note]
        if orders:
            notes.append(
                f"On {last_date}, {filled_count:,} of {len(orders):,} orders filled completely. "
                f"The cash is now {self.current_account.cash:,.2f}."
            )
        notes += [describe_outcome(order) for order in orders if order.state != "filled"]
        return [*notes, describe_slippage(self.compared_fills)]

    def build_sections(self) -> list[Section]:
        fills = self.compared_fills
        rows = [
            [template.format(row[name]) for name, (_, template) in REPORT_COLUMNS.items()]
            for row in fills[::-1].head(MAX_REPORTED_FILLS).to_dict("records")
        ]
        table = TextTable([title for title, _ in REPORT_COLUMNS.values()], rows) if rows else None
        notes = [describe_slippage(fills), f"{EXECUTIONS_FILE} has every order."]
        *sections, assumptions = super().build_sections()
        return [*sections, Section("Real and simulated fills", notes, table), assumptions]

    def write_tables(self, run: RunDirectory) -> None:
        super().write_tables(run)
        holdings = pd.DataFrame(
            [
                (code, position.quantity, position.entry_price)
                for code, position in self.current_account.open_positions.items()
            ],
            columns=["code", "quantity", "entry_price"],
        )
        for file_name, table in ("holdings.csv", holdings), (EXECUTIONS_FILE, self.executions):
            table = self.company_names.append_column(table)
            run.write_table(file_name, table.map(escape_csv_formula))
