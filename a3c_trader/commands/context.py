"""Everything that a run reads: its settings, its prices and the model that it starts from."""

import logging
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from a3c_trader.commands.model_store import find_model
from a3c_trader.data.prices import PriceData
from a3c_trader.data.providers.download import DateRange
from a3c_trader.data.source_delay import apply_source_delay
from a3c_trader.experiments.holdout_registry import (
    HoldoutTest,
    HoldoutTestRegistry,
    PendingHoldoutTest,
)
from a3c_trader.pipelines import PIPELINES
from a3c_trader.pipelines.base import Backtest, Pipeline
from a3c_trader.settings import Settings
from a3c_trader.settings.data import DEFAULT_END, DEFAULT_START
from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.resolve import warn_unused_flags
from a3c_trader.training.datasets import advance_holdout_date
from a3c_trader.training.inheritance import adapt_prices_to_model
from a3c_trader.training.model import Model
from a3c_trader.training.splits import DataSplit
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")


@dataclass(frozen=True)
class Trial:
    """One trial of the search `search_id`, with the `values` of the settings that vary."""

    number: int
    values: SettingValues
    is_final: bool = False  # whether it has the whole budget
    search_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def name(self) -> str:
        return f"{'final' if self.is_final else 'trial'}-{self.number}"


@dataclass(frozen=True)
class RunContext:
    """The inputs of a run, as plain data that can be sent to another process or machine.

    Attributes:
        price_data: One code or universe, several codes with `--pool`, or none for a task.
        holdout_tests: The earlier tests on the same bars, by code.
        fold: The data split of one fold of a walk-forward.
    """

    settings: Settings
    price_data: Sequence[PriceData]
    loaded_model: Model | None
    holdout_tests: Mapping[str, Sequence[HoldoutTest]] = field(default_factory=dict)
    fold: DataSplit | None = None
    trial: Trial | None = None

    @property
    def pipeline(self) -> Pipeline[Any]:
        return PIPELINES[self.settings.scope]

    @property
    def model(self) -> Model:
        """The loaded model, in a mode that requires one."""
        assert self.loaded_model
        return self.loaded_model

    @property
    def parent(self) -> Model | None:
        return self.loaded_model if self.settings.run.mode == "update" else None

    def check_flags(self, flag_names: Collection[str]) -> None:
        """Refuse the given `flag_names` that the prices rule out, and warn of unused ones."""
        for prices in self.price_data:
            self.pipeline.validate_flags(prices, self.settings, flag_names)
        warn_unused_flags(self.settings, flag_names)

    def begin_holdout_test(self, backtest: Backtest, *models: Model) -> PendingHoldoutTest:
        price_data = backtest.price_data
        previous_tests = self.holdout_tests.get(price_data.code, ())
        return PendingHoldoutTest(price_data, backtest.rows, models, self.settings, previous_tests)


def load_run_context(
    settings: Settings,
    batch_name: str = "",
    registry: HoldoutTestRegistry | None = None,
    model: Model | None = None,
    opening_date: str | None = None,
) -> RunContext:
    """Load and validate the inputs that `settings` name.

    `model` defaults to the one that `settings` select, outside the batch `batch_name`.
    `opening_date` is that of the paper account that the run updates, if any.
    """
    mode = settings.mode
    if not model and mode.loads_model:
        model = find_model(settings, batch_name)
    if settings.run.load and not mode.loads_model:
        raise UserError(
            f"--mode {settings.run.mode} loads no model. To continue one, use --mode update."
        )
    if model:
        inherited = PIPELINES[model.metadata.scope].inherit_command_settings(model, settings)
        log.info(f"Loaded the model {model.name}.")
        settings = Settings.from_values(
            settings.get_explicit_values() | {"load": model.name}, inherited
        )
    if settings.task.name:
        if not mode.supports_tasks or settings.experiment.pool:
            raise UserError(
                "With --env, the modes are train, test, update and compare, without --pool."
            )
        return RunContext(settings, [], model)
    if not mode.reads_holdout_tests:
        registry = HoldoutTestRegistry()
    registry = registry or HoldoutTestRegistry.from_home(Path(settings.run.home))
    pipeline = PIPELINES[settings.scope]
    default_dates = get_default_dates(settings, model)
    price_data = pipeline.load_command_data(
        settings, model, default_dates, bool(batch_name), opening_date
    )
    holdout_tests = {prices.code: registry.find_tests(prices) for prices in price_data}
    if not model:
        settings = apply_source_delay(pipeline.adapt_settings(price_data, settings), price_data)
        return RunContext(settings, price_data, None, holdout_tests)
    price_data = adapt_prices_to_model(price_data, model, settings)
    if settings.run.mode == "predict":  # before TensorFlow allocates its memory
        price_data = [pipeline.trim_history(model, prices) for prices in price_data]
    elif settings.run.mode == "update":
        settings = advance_holdout_date(price_data, settings, model)
    return RunContext(settings, price_data, model, holdout_tests)


def get_default_dates(settings: Settings, model: Model | None) -> DateRange:
    """Return the range that replaces missing date flags: that of `model`, if there is one."""
    instruments = model.metadata.instruments.values() if model else ()
    if not instruments:
        return DEFAULT_START, DEFAULT_END
    first_date = min(instrument.first_date[:10] for instrument in instruments)
    last_date = max(DEFAULT_END, *(instrument.last_date[:10] for instrument in instruments))
    is_before_model = settings.source.end_date and settings.source.end_date < first_date
    return (
        None if is_before_model else first_date,
        None if settings.mode.reads_latest_bars else last_date,
    )
