"""The interface that the command line and the library call, whatever the scope."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd
from msgspec import structs

from a3c_trader.account import Position
from a3c_trader.backtesting.prediction import NextOrders
from a3c_trader.data.call_arguments import Inherit, PriceSource
from a3c_trader.data.liquidity import start_numba
from a3c_trader.data.prices import PriceData
from a3c_trader.data.providers.download import DateRange
from a3c_trader.evaluation.significance import HoldoutStatus
from a3c_trader.evaluation.types import Metrics
from a3c_trader.paper.journal import JournalEntry
from a3c_trader.paper.session import PaperSession
from a3c_trader.report.result import Result
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.report.summary import RunSummary
from a3c_trader.settings import Settings
from a3c_trader.settings.options import SettingValues
from a3c_trader.training.datasets import TrainingSpec
from a3c_trader.training.inheritance import inherit_settings
from a3c_trader.training.model import Model
from a3c_trader.training.splits import DataSplit
from a3c_trader.training.summary import TrainingSummary


@dataclass(frozen=True)
class Backtest[DataT: PriceData, ResultT: Result](ABC):
    """The `rows` of `price_data`, ready for one account to trade any strategy on."""

    price_data: DataT
    rows: range
    settings: Settings

    @abstractmethod
    def log_costs(self) -> None: ...

    @abstractmethod
    def validate_features(self) -> None:
        """Raise UserError if a custom feature has look-ahead bias on `rows`."""

    @abstractmethod
    def evaluate_models(
        self,
        models: Mapping[range, Model],
        header: RunSummary,
        status: HoldoutStatus,
        fallback_result: ResultT | None = None,
    ) -> ResultT:
        """Trade each of `models` on its rows. `fallback_result` may supply the baselines."""

    @abstractmethod
    def evaluate_random(self, model: Model | None) -> ResultT:
        """Trade at random, with the turnover of `model` where that applies."""

    @abstractmethod
    def evaluate_rule(self, rule: pd.Series | pd.DataFrame, signal: str) -> ResultT:
        """Trade a user's `rule`, whose values are "weights" or "scores" as `signal` says."""

    @abstractmethod
    def compute_model_metrics(self, model: Model) -> Metrics:
        """Return the metrics of `model` on `rows`, without baselines or a test."""

    def build_header(self, model_name: str) -> RunSummary:
        return RunSummary(
            mode=self.settings.run.mode,
            code=self.price_data.code,
            model=model_name,
            bars=self.price_data.summarize_range(),
            training=None,
        )

    def evaluate_with_network(
        self, models: Mapping[range, Model], header: RunSummary, status: HoldoutStatus
    ) -> ResultT:
        """Trade `models`. If any falls back, their networks alone trade a second account."""
        self.validate_features()
        result = self.evaluate_models(models, header, status)
        if not any(model.uses_fallback(self.settings) for model in models.values()):
            return result
        without_fallback = replace(self, settings=self.settings.with_values(fallback=False))
        return result.with_network(without_fallback.evaluate_models(models, header, status, result))

    def evaluate_model(
        self, model: Model, is_out_of_sample: bool, test_count: int = 1, parent: Model | None = None
    ) -> ResultT:
        """Trade `model`, whose bars have had `test_count` tests, and an update's `parent` too."""
        test_count = max(test_count, model.count_holdout_tests(self.price_data, self.rows))
        header = structs.replace(
            self.build_header(self.settings.run.model),
            training=model.metadata.training,
            loaded_model=self.settings.run.load,
        )
        status = HoldoutStatus(is_out_of_sample, test_count)
        result = self.evaluate_with_network({self.rows: model}, header, status)
        if parent:
            result.evaluation.parent_metrics = self.compute_model_metrics(parent)
        return result

    def evaluate_folds(
        self, folds: Sequence[DataSplit], models: Sequence[Model], test_count: int = 1
    ) -> ResultT:
        """Trade one account through `folds`, with each of `models` on its held-out rows."""
        trainings = [model.training for model in models]
        header = self.build_header(self.settings.run.model)
        header.training = TrainingSummary(
            steps=sum(training.steps for training in trainings),
            windows=sum(training.windows for training in trainings),
            seconds=sum(training.seconds for training in trainings),
            worker_count=trainings[0].worker_count,
        )
        get_span = self.price_data.format_date_range
        header.folds = [
            {
                "training": get_span(fold.training),
                "validation": get_span(fold.validation),
                "held_out": get_span(fold.held_out),
            }
            for fold in folds
        ]
        models_by_rows = {fold.held_out: model for fold, model in zip(folds, models, strict=True)}
        result = self.evaluate_with_network(models_by_rows, header, HoldoutStatus(True, test_count))
        fold_dates = [self.price_data.dates[fold.held_out.start] for fold in folds[1:]]
        return replace(result, fold_dates=fold_dates)


class Pipeline[DataT: PriceData](ABC):
    """Loads, trains on, tests and orders the `DataT` of one scope. It has no state."""

    def inherit_settings(self, model: Model, settings: Settings) -> SettingValues:
        """Return the settings that `model` supplies, where `settings` give none."""
        return inherit_settings(model, settings)

    def inherit_command_settings(self, model: Model, settings: Settings) -> SettingValues:
        """Return `inherit_settings`, with the codes and files that a command may omit."""
        return self.inherit_settings(model, settings)

    @abstractmethod
    def list_subjects(self, settings: Settings) -> list[str]:
        """Return the names by which the saved models for `settings` are found."""

    @abstractmethod
    def load_command_data(
        self,
        settings: Settings,
        model: Model | None,
        default_dates: DateRange,
        is_batch: bool,
        opening_date: str | None = None,
    ) -> list[DataT]:
        """Load the prices that the command line's `settings` name.

        `opening_date` is that of a paper account. Codes that ended long before it may be omitted.
        """

    @abstractmethod
    def load_call_data(
        self, source: PriceSource, flags: SettingValues, inherit: Inherit
    ) -> tuple[Settings, Sequence[DataT]]:
        """Return the settings and the prices of a library call."""

    def adapt_settings(self, price_data: Sequence[DataT], settings: Settings) -> Settings:
        """Return `settings` with the defaults that depend on `price_data`, for a new model."""
        return settings

    def validate_flags(  # noqa: B027
        self, price_data: DataT, settings: Settings, flag_names: Collection[str]
    ) -> None:
        """Raise UserError if one of `flag_names` asks for what `price_data` cannot do.

        A config file does not count, because a run's settings.toml lists every default.
        """

    def log_unused_columns(self, price_data: DataT, settings: Settings) -> None:  # noqa: B027
        """Name the columns of the user's file that are not features."""

    def trim_history(self, model: Model, price_data: DataT) -> DataT:
        """Return the part of `price_data` that a prediction of `model` depends on."""
        return price_data

    @abstractmethod
    def build_training_spec(
        self,
        price_data: Sequence[DataT],
        splits: Sequence[DataSplit],
        settings: Settings,
        parent: Model | None = None,
    ) -> TrainingSpec: ...

    @abstractmethod
    def open_backtest(
        self,
        price_data: DataT,
        rows: range,
        settings: Settings,
        model: Model | None = None,
        split: DataSplit | None = None,
    ) -> Backtest:
        """Prepare `rows` for trading, and check that the cash suffices.

        The default cash depends on the bars that were known before the test: those of a
        training's `split`, or else those that `model` has seen, or else those before `rows`.
        """

    @abstractmethod
    def predict_orders(
        self,
        model: Model,
        price_data: DataT,
        settings: Settings,
        positions: Mapping[str, Position] | None = None,
    ) -> NextOrders:
        """Return the orders after the last bar. `positions` replace `--holdings`."""

    def write_decision(  # noqa: B027
        self, orders: NextOrders, settings: Settings, run: RunDirectory
    ) -> None:
        """Write the files of a prediction other than orders.csv, which stale bars do not get."""

    @abstractmethod
    def export_data(self, price_data: DataT, settings: Settings, run: RunDirectory) -> None:
        """Write the files of `--mode data`."""

    @abstractmethod
    def open_paper_session(
        self, price_data: DataT, model: Model, settings: Settings, last_entry: JournalEntry | None
    ) -> PaperSession: ...


def preload_libraries(settings: Settings) -> None:
    """Start Numba and Matplotlib, which a run would wait for later, while its files are parsed."""
    start_numba()
    if settings.run.mode != "predict":
        importlib.import_module("a3c_trader.report.plots")
