"""A paper account's ledger, plot and report, all derived from its journal."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from a3c_trader.backtesting import portfolio_ledger
from a3c_trader.backtesting.ledger import EXIT_COLUMNS, LEDGER_COLUMNS
from a3c_trader.backtesting.prediction import STOP_COLUMNS
from a3c_trader.evaluation.contributions import describe_contributions
from a3c_trader.evaluation.round_trips import compute_round_trips
from a3c_trader.evaluation.types import Metrics, PaperEvaluation
from a3c_trader.evaluation.verdicts import explain_verdict
from a3c_trader.paper.account import FILL
from a3c_trader.paper.evaluation import build_bar_table
from a3c_trader.paper.journal import Journal
from a3c_trader.report.html_report import Section, TextTable
from a3c_trader.report.result import Result
from a3c_trader.report.run_directory import ORDER_FILES, RunDirectory, escape_text_columns
from a3c_trader.report.series import compute_cumulative_returns
from a3c_trader.training.splits import MIN_EVALUATION_BARS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ORDER_COLUMNS = ["code", "quantity", "price", "amount", "timing"]
EVENT_COLUMNS = ["date", "kind", "code", "quantity", "price", "cost"]
SEQUENTIAL_TEST_ASSUMPTION = (
    "A running test",
    "Only bars after a signal that was written in time are evidence. This p allows for looking "
    "every day, so it asks for more than a backtest's does.",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PaperResult(Result[PaperEvaluation]):
    """A paper account's `journal`, with the rows of evidence.csv as `diagnostics`."""

    long_benchmark_label = "Holding, at no cost"

    journal: Journal
    diagnostics: pd.DataFrame

    @property
    def ledger(self) -> pd.DataFrame:
        table = build_bar_table(self.journal)
        if self.journal.entries[-1].is_portfolio:
            columns = portfolio_ledger.LEDGER_COLUMNS.split()
            optional_columns = ["correction"]
            table = table.assign(**self.diagnostics[["benchmark", "turnover"]])
            table["positions"] = table["positions"].astype(int)
        else:
            columns = LEDGER_COLUMNS.split()
            if self.settings.account.has_stops or table["exit_quantity"].any():
                columns += EXIT_COLUMNS.split()
            optional_columns = ["granted", "correction"]
            prediction_by_date = {
                signal.date: signal.prediction for signal, _ in self.journal.signals
            }
            predictions = [prediction_by_date.get(bar.date) for bar in self.journal.bars]
            table["action"] = [prediction and prediction["action"] for prediction in predictions]
            table["confidence"] = [
                max(prediction["probabilities"].values()) if prediction else float("nan")
                for prediction in predictions
            ]
        return table[columns + [column for column in optional_columns if table[column].any()]]

    @cached_property
    def events(self) -> pd.DataFrame:
        """The events of all bars. `latest_code` is `code` after any later renames."""
        rows: list[tuple[object, ...]] = []
        renames: dict[str, str] = {}
        for entry in reversed(self.journal.effective_entries):
            rows[:0] = [
                (bar.date, kind, code, *values, renames.get(code, code))
                for bar in entry.bars
                for kind, code, *values in bar.events
            ]
            renames |= {old: renames.get(new, new) for old, new in entry.renames.items()}
        table = pd.DataFrame(rows, columns=[*EVENT_COLUMNS, "latest_code"])
        table["date"] = pd.to_datetime(table["date"], format="ISO8601")
        return table.astype(
            dict.fromkeys(("code", "latest_code"), "str")
            | dict.fromkeys(("quantity", "price", "cost"), float)
        )

    @cached_property
    def trades(self) -> pd.DataFrame:
        latest_positions = {
            code: position
            for entry in self.journal.entries
            for code, position in entry.account.positions.items()
        }
        mark_prices = {code: position.mark_price for code, position in latest_positions.items()}
        multipliers = {code: position.multiplier for code, position in latest_positions.items()}
        events = self.events.assign(code=self.events["latest_code"])
        trades = compute_round_trips(events, mark_prices, multipliers)
        return self.company_names.append_column(trades, "entry_date")

    @cached_property
    def orders(self) -> pd.DataFrame:
        """The rows of orders.csv, from the latest signal."""
        signal, _ = self.journal.signals[-1]
        rows = [{"timing": ""} | order for order in signal.orders]  # an old signal has none
        orders = pd.DataFrame(rows, columns=ORDER_COLUMNS)
        orders.insert(0, "date", signal.date)
        return self.company_names.append_column(orders)

    @property
    def curves(self) -> pd.DataFrame:
        return self.diagnostics.rename(columns={"benchmark": "baseline"}).set_index("date")

    @property
    def period(self) -> str:
        label = "replayed on paper" if self.journal.replayed_signal_count else "on paper"
        return f"{label} {self.evaluation.significance.period}"

    def build_metric_rows(self) -> Mapping[str, Mapping[str, float]]:
        """Return the metrics by label, or only the returns if a Sharpe ratio needs more bars."""
        if len(self.diagnostics) > MIN_EVALUATION_BARS:
            return super().build_metric_rows()
        curves = {
            self.strategy_label: self.curves["equity"],
            self.benchmark_label: self.curves["baseline"],
        }
        if self.index is not None:
            curves[self.evaluation.index_label] = self.index
        return {
            label: {"return": compute_cumulative_returns(curve).iloc[-1]}
            for label, curve in curves.items()
        }

    def get_baseline_metrics(self) -> dict[str, Metrics]:
        return self.label_benchmarks(self.benchmark_label)

    def list_notes(self) -> list[str]:
        signals = self.journal.signals
        account = self.journal.entries[-1].account
        status_line = (
            f"Equity {account.equity:,.2f}, cash {account.cash:,.2f}. Signals: {len(signals):,}, "
            f"of which {sum(signal.is_late for signal, _ in signals):,} late. "
            f"Bars that count as evidence: {self.evaluation.counted_bar_count:,}."
        )
        notes = [status_line, *describe_contributions(self.evaluation.contributions)]
        if replayed_count := self.journal.replayed_signal_count:
            notes.append(
                f"This is a replay, not a forward test: {replayed_count:,} of the signals are for "
                "past dates, and fill at opens that had passed."
            )
        if signals[-1][0].is_late and not signals[-1][0].is_replay:
            notes.append("The latest signal is late, so it fills at the first open after it.")
        return [*notes, *self.list_warnings()]

    def build_sections(self) -> list[Section]:
        signal, _ = self.journal.signals[-1]
        orders = self.orders.drop(columns="date")
        rows = (
            orders.assign(
                quantity=orders["quantity"].map("{:,.10g}".format),
                price=orders["price"].map("{:,.10g}".format),
                amount=orders["amount"].map("{:,.2f}".format),
                timing=[timing.replace("_", " ") for timing in orders["timing"]],
            )
            .to_numpy()
            .tolist()
        )
        table = TextTable([name.capitalize() for name in orders], rows) if rows else None
        notes = [] if rows else ["There are none."]
        if signal.delay:
            notes.append(f"They are for the open {signal.delay + 1} bars after that bar.")
        if signal.is_late:
            notes.append("Their open had passed already.")
        return [
            Section(f"Orders after the bar of {signal.date}", notes, table),
            *super().build_sections(),
        ]

    def list_assumptions(self) -> list[tuple[str, str]]:
        model_names = dict.fromkeys(entry.model.name for entry in self.journal.entries)
        return [
            ("Models", ", then ".join(model_names)),
            *super().list_assumptions(),
            SEQUENTIAL_TEST_ASSUMPTION,
        ]

    def build_figure(self) -> Figure:
        from a3c_trader.report.plots import build_profit_figure

        return build_profit_figure(
            self.build_profit_series(), self.title, explain_verdict(self.evaluation)
        )

    def write_tables(self, run: RunDirectory) -> None:
        entry = self.journal.entries[-1]
        signal, _ = self.journal.signals[-1]
        holdings = [
            (code, position.quantity, position.entry_price)
            for code, position in entry.account.open_positions.items()
        ]
        tables = {
            "orders.csv": self.orders,
            "holdings.csv": self.company_names.append_column(
                pd.DataFrame(holdings, columns=["code", "quantity", "entry_price"])
            ),
            "fills.csv": self.events[self.events["kind"] == FILL].drop(
                columns=["kind", "latest_code"]
            ),
        }
        if entry.is_portfolio and (
            self.settings.account.has_stops or (run.log_directory / "stops.csv").exists()
        ):
            tables["stops.csv"] = pd.DataFrame(signal.stops, columns=STOP_COLUMNS.split())
        for file_name, table in tables.items():
            if file_name in ORDER_FILES:
                run.write_order_table(file_name, table)
            else:
                run.write_table(file_name, escape_text_columns(table))
        run.write_numeric_table("ledger.csv", self.ledger)
        run.write_numeric_table("evidence.csv", self.diagnostics)
