"""The pipeline of single codes."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from a3c_trader.account import Position
from a3c_trader.backtesting.market import build_market_data, log_costs, log_unused_columns
from a3c_trader.backtesting.single_orders import Prediction, predict_order
from a3c_trader.data.call_arguments import Inherit, PriceSource, load_single_sources
from a3c_trader.data.cleaning import NoBarsError
from a3c_trader.data.funding import get_known_rates
from a3c_trader.data.prices import Prices, find_local_price_file, list_code_sources, load_prices
from a3c_trader.data.providers.download import DateRange
from a3c_trader.evaluation.market_index import load_market_index
from a3c_trader.paper.journal import JournalEntry
from a3c_trader.paper.single_session import SingleSession
from a3c_trader.pipelines.base import Pipeline, preload_libraries
from a3c_trader.pipelines.single_backtest import SingleBacktest
from a3c_trader.preprocessing import (
    FEATURE_WARM_UP_BARS,
    FUNDING_FEATURE_NAMES,
    compute_features,
    compute_funding_features,
    has_payments,
    read_lagged_columns,
)
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.run import RECURRENT_MODELS
from a3c_trader.training.datasets import TrainingSpec, build_single_spec
from a3c_trader.training.inheritance import FILE_SETTINGS, inherit_start_date
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.model import Model
from a3c_trader.training.splits import DataSplit
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")


class SinglePipeline(Pipeline[Prices]):
    def inherit_command_settings(self, model: Model, settings: Settings) -> SettingValues:
        metadata = model.metadata
        inherited = dict(self.inherit_settings(model, settings))
        known_codes = {code.casefold() for code in metadata.instruments}
        unknown = [code for code in settings.source.code if code.casefold() not in known_codes]
        # A paper account checks --code against its own, which may have been renamed.
        is_stored_model = settings.run.mode == "paper" and not settings.run.load
        if unknown and not is_stored_model:
            raise UserError(
                f"The model {model.name} was trained on "
                f"{' '.join(metadata.instruments) or 'a task'}, "
                f"not on {unknown[0]}. Leave out --code, or choose another model with --load."
            )
        has_source = settings.source.code or settings.source.data
        if settings.run.load and not has_source and metadata.instruments:
            inherited |= {
                "code": tuple(metadata.instruments),
                "pool": len(metadata.instruments) > 1,
            }
            settings = Settings.from_values(settings.get_explicit_values(), inherited)
        codes = self.list_subjects(settings)
        if all(code.casefold() in known_codes for code in codes):
            inherited |= {k: metadata.settings[k] for k in FILE_SETTINGS if k in metadata.settings}
            inherited |= inherit_start_date(model, settings)
            inherited |= find_training_files(settings, metadata, codes)
        if settings.run.mode == "predict" and (funding_file := inherited.get("funding")):
            has_belief = metadata.settings["model"] in RECURRENT_MODELS
            has_rates = metadata.funding_scaler and Path(funding_file).exists()
            if not (has_belief or has_rates):  # past payments do not affect the next order
                inherited |= {"funding": None, "market": metadata.primary_instrument.market_type}
        return inherited

    def list_subjects(self, settings: Settings) -> list[str]:
        return [code for code, _ in list_code_sources(settings)]

    def load_command_data(
        self,
        settings: Settings,
        model: Model | None,
        default_dates: DateRange,
        is_batch: bool,
        opening_date: str | None = None,
    ) -> list[Prices]:
        mode = settings.run.mode
        if settings.experiment.pool and (settings.mode.makes_orders or mode == "monkey"):
            raise UserError(
                f"That model knows several codes. Choose with --code {settings.source.code[0]}."
            )
        with ThreadPoolExecutor(1) as pool:
            if not is_batch and mode not in ("data", "predict"):
                pool.submit(preload_libraries, settings)  # parsing a file releases the GIL
            return load_all_prices(settings, default_dates)

    def load_call_data(
        self, source: PriceSource, flags: SettingValues, inherit: Inherit
    ) -> tuple[Settings, Sequence[Prices]]:
        can_pool = flags["mode"] in ("train", "update")
        sources = source if can_pool and isinstance(source, list | tuple) else [source]
        return load_single_sources(sources, flags, inherit)

    def log_unused_columns(self, price_data: Prices, settings: Settings) -> None:
        log_unused_columns(price_data, settings.inputs)

    def trim_history(self, model: Model, price_data: Prices) -> Prices:
        return model.slice_prediction_history(price_data)

    def build_training_spec(
        self,
        price_data: Sequence[Prices],
        splits: Sequence[DataSplit],
        settings: Settings,
        parent: Model | None = None,
    ) -> TrainingSpec:
        return build_single_spec(price_data, splits, settings, parent)

    def open_backtest(
        self,
        price_data: Prices,
        rows: range,
        settings: Settings,
        model: Model | None = None,
        split: DataSplit | None = None,
    ) -> SingleBacktest:
        if model and not split:
            market = model.build_market_data(price_data, settings)
        else:
            known_row_count = split.validation.stop if split else rows.start
            base_cash = model.metadata.base_cash if model else None
            market = build_market_data(price_data, settings.account, known_row_count, base_cash)
        if rows:
            market.validate_initial_cash(market.open[rows.start + 1])
        index = load_market_index(price_data, price_data.dates[rows.start : rows.stop], settings)
        return SingleBacktest(price_data, rows, settings, market, index)

    def predict_orders(
        self,
        model: Model,
        price_data: Prices,
        settings: Settings,
        positions: Mapping[str, Position] | None = None,
    ) -> Prediction:
        if positions is not None:
            raise UserError("For one code, give position and entry_price, or a file as holdings.")
        market = model.build_market_data(price_data, settings)
        log_costs(price_data, market, settings)
        last_rate = get_known_rates(price_data.bars)[price_data.rows.stop - 1]
        if model.metadata.funding_scaler and np.isnan(last_rate):
            log.warning(
                "The last bar has no funding rate, which is an input of this model, so it assumes "
                "a typical one. Give the rates in a funding column, or as --funding."
            )
        return predict_order(model, price_data, market, settings)

    def export_data(self, price_data: Prices, settings: Settings, run: RunDirectory) -> None:
        from a3c_trader.report.plots import plot_prices

        rows = price_data.rows
        history = price_data.bars.iloc[: rows.stop]
        bars = history.iloc[rows.start :][["open", "high", "low", "close", "volume", "raw_close"]]
        custom_columns = read_lagged_columns(price_data, settings.inputs)
        features = pd.concat([compute_features(history), custom_columns], axis=1)
        if has_payments(price_data, slice(rows.start, rows.stop)):
            features[list(FUNDING_FEATURE_NAMES)] = compute_funding_features(price_data)
        features = features.iloc[max(rows.start, FEATURE_WARM_UP_BARS) :]
        run.write_numeric_table("bars.csv", bars.reset_index())
        run.write_numeric_table("features.csv", features.reset_index())
        if features.empty:
            log.info(f"Features need {FEATURE_WARM_UP_BARS + 1} bars, so features.csv has no rows.")
        plot_prices(run.log_directory / "prices.png", bars, price_data.code)

    def open_paper_session(
        self, price_data: Prices, model: Model, settings: Settings, last_entry: JournalEntry | None
    ) -> SingleSession:
        return SingleSession(
            price_data, model, settings, last_entry.account if last_entry else None
        )


def load_all_prices(settings: Settings, default_dates: DateRange) -> list[Prices]:
    """Load each code of `settings`. A pool continues without a code that has no bars in range."""
    price_series = []
    sources = list_code_sources(settings)
    for number, (code, file) in enumerate(sources, 1):
        try:
            price_series.append(load_prices(settings, code, file, default_dates))
        except NoBarsError as error:
            if number == len(sources) and not price_series:
                raise
            log.warning(f"{error} The pool continues without it.")
    return price_series


def find_training_files(
    settings: Settings, metadata: ModelMetadata, codes: Sequence[str]
) -> SettingValues:
    """Return the `--data` files in `metadata`, unless `settings` find `codes` elsewhere."""
    files = dict(zip(metadata.instruments, metadata.settings.get("data", ()), strict=False))
    if settings.source.data or any(
        find_local_price_file(settings, code) or code not in files for code in codes
    ):
        return {}
    return {"code": tuple(codes), "data": tuple(files[code] for code in codes)}
