"""The pipeline of portfolios, whose price data is always one universe."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import pandas as pd

from a3c_trader.account import Position
from a3c_trader.backtesting.portfolio_orders import Orders, predict_orders, read_positions
from a3c_trader.backtesting.prediction import NextOrders
from a3c_trader.backtesting.signals import trace_inference_graphs
from a3c_trader.console import open_delayed_progress_bar
from a3c_trader.data.call_arguments import Inherit, PriceSource, load_universe_source
from a3c_trader.data.providers.download import DateRange
from a3c_trader.data.universe import Universe, drop_partial_dates
from a3c_trader.data.universe_sources import (
    apply_default_leverage,
    get_universe_name,
    load_universe,
)
from a3c_trader.paper.journal import JournalEntry
from a3c_trader.paper.portfolio_session import PortfolioSession
from a3c_trader.pipelines.base import Pipeline, preload_libraries
from a3c_trader.pipelines.portfolio_backtest import PortfolioBacktest
from a3c_trader.report.run_directory import RunDirectory, escape_csv_formula
from a3c_trader.settings import Settings
from a3c_trader.settings.data import SOURCE_SETTINGS
from a3c_trader.settings.options import SettingValues
from a3c_trader.training.datasets import TrainingSpec
from a3c_trader.training.inheritance import FILE_SETTINGS, inherit_start_date
from a3c_trader.training.model import Model
from a3c_trader.training.model_process import (
    can_overlap_import,
    has_model_process,
    start_model_process,
)
from a3c_trader.training.portfolio_datasets import build_portfolio_spec
from a3c_trader.training.splits import DataSplit
from a3c_trader.utils import UserError


class PortfolioPipeline(Pipeline[Universe]):
    def inherit_settings(self, model: Model, settings: Settings) -> SettingValues:
        inherited = dict(super().inherit_settings(model, settings))
        saved = model.settings.get_values()
        name = get_universe_name(settings)
        if name is None:
            inherited |= {key: saved[key] for key in SOURCE_SETTINGS}
        if name is None or name in model.metadata.instruments:
            inherited |= {key: saved[key] for key in FILE_SETTINGS}
            inherited |= inherit_start_date(model, settings)
        else:
            inherited |= dict.fromkeys(("members", "members_end", "instruments", "currency"))
            inherited |= dict.fromkeys(("min_price", "benchmark"))  # in the other market's currency
        if "members" in settings.explicit_names:
            inherited["members_end"] = None
        if "liquid" in settings.explicit_names:
            inherited["members"] = None
        return inherited

    def list_subjects(self, settings: Settings) -> list[str]:
        name = get_universe_name(settings)
        return [name] if name else []

    def load_command_data(
        self,
        settings: Settings,
        model: Model | None,
        default_dates: DateRange,
        is_batch: bool,
        opening_date: str | None = None,
    ) -> list[Universe]:
        def start_model() -> None:
            only_orders = settings.run.mode in ("predict", "paper") and not is_batch
            if only_orders and model and not model.uses_fallback(settings) and can_overlap_import():
                start_model_process(model, partial(trace_inference_graphs, settings))

        def preload_model() -> object:
            if is_batch or not model:
                return None
            preload_libraries(settings)
            if has_model_process(model):
                return None
            is_tested = settings.run.mode in ("test", "update")
            return model.checkpoints if is_tested or not model.uses_fallback(settings) else None

        with open_delayed_progress_bar("reading") as show_progress:
            universe = load_universe(
                settings,
                default_dates=default_dates,
                report_progress=show_progress,
                on_workers_started=preload_model,
                on_large_source=start_model,
                uses_cache=True,
                opening_date=opening_date,
            )
        return [universe]

    def load_call_data(
        self, source: PriceSource, flags: SettingValues, inherit: Inherit
    ) -> tuple[Settings, Sequence[Universe]]:
        settings, universe = load_universe_source(source, flags, inherit)
        return settings, [universe]

    def adapt_settings(self, price_data: Sequence[Universe], settings: Settings) -> Settings:
        return apply_default_leverage(price_data[0], settings)

    def validate_flags(
        self, price_data: Universe, settings: Settings, flag_names: Collection[str]
    ) -> None:
        is_given = "long_only" in flag_names or "no_long_only" in flag_names
        account = settings.account
        if is_given and not (
            account.long_only or account.market_neutral or price_data.is_derivative
        ):
            raise UserError(
                "A portfolio of stocks, funds or spot pairs is long only. "
                "Leave out --no_long_only, or add --market_neutral."
            )

    def trim_history(self, model: Model, price_data: Universe) -> Universe:
        return drop_partial_dates(price_data)

    def build_training_spec(
        self,
        price_data: Sequence[Universe],
        splits: Sequence[DataSplit],
        settings: Settings,
        parent: Model | None = None,
    ) -> TrainingSpec:
        return build_portfolio_spec(price_data[0], splits[0], settings, parent)

    def open_backtest(
        self,
        price_data: Universe,
        rows: range,
        settings: Settings,
        model: Model | None = None,
        split: DataSplit | None = None,
    ) -> PortfolioBacktest:
        return PortfolioBacktest.from_universe(price_data, rows, settings)

    def predict_orders(
        self,
        model: Model,
        price_data: Universe,
        settings: Settings,
        positions: Mapping[str, Position] | None = None,
    ) -> Orders:
        positions = read_positions(settings) if positions is None else positions
        return predict_orders(model, price_data, settings, positions)

    def write_decision(self, orders: NextOrders, settings: Settings, run: RunDirectory) -> None:
        assert isinstance(orders, Orders)
        if settings.account.has_stops:
            run.write_order_table("stops.csv", orders.stops)
        scores = orders.scores.reset_index().assign(date=pd.Timestamp(orders.date))
        run.write_numeric_table("scores.csv", scores[["date", "code", "score"]])

    def export_data(self, price_data: Universe, settings: Settings, run: RunDirectory) -> None:
        run.write_numeric_table("bars.csv", price_data.to_long_table())
        run.write_table(
            "members.csv", price_data.get_membership_intervals().map(escape_csv_formula)
        )

    def open_paper_session(
        self,
        price_data: Universe,
        model: Model,
        settings: Settings,
        last_entry: JournalEntry | None,
    ) -> PortfolioSession:
        account = last_entry.account if last_entry else None
        return PortfolioSession(drop_partial_dates(price_data), model, settings, account)
