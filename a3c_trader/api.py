"""The public functions. Their keywords are the command line's flags, without the dashes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from a3c_trader.backtesting.prediction import NextOrders
from a3c_trader.data.call_arguments import PriceSource, parse_positions
from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.source_delay import apply_source_delay
from a3c_trader.data.universe import Universe
from a3c_trader.pipelines import PIPELINES
from a3c_trader.pipelines.base import Pipeline
from a3c_trader.report.result import Result
from a3c_trader.report.summary import RANDOM_MODEL
from a3c_trader.settings import Settings
from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.resolve import resolve_flags, warn_unused_flags
from a3c_trader.settings.scopes import PORTFOLIO, SINGLE, get_scope
from a3c_trader.threads import limit_blas_threads
from a3c_trader.training import trainer
from a3c_trader.training.datasets import advance_holdout_date, build_task_spec, compute_data_splits
from a3c_trader.training.inheritance import adapt_prices_to_model
from a3c_trader.training.model import Model
from a3c_trader.training.model_files import has_model_files
from a3c_trader.training.splits import DataSplit, select_test_rows, split_folds
from a3c_trader.utils import RunError, UserError, expand_home

__all__ = [
    "Model",
    "Prices",
    "Result",
    "RunError",
    "Universe",
    "UserError",
    "backtest",
    "load_model",
    "load_prices",
    "train",
    "update",
    "walk_forward",
]

SIGNALS = ("weights", "scores")


def load_prices(source: PriceSource = (), **flags: Any) -> Any:
    """Read, clean and adjust the bars of one code or of a universe.

    Args:
        source: A code such as "NASDAQ" or "005380", a file's path, or a DataFrame. For a universe:
            a long table, a directory, a list of paths or codes, or a dict of DataFrames by code.
            With the flag `universe="krx"`, leave it out.
        **flags: Such as `start_date`, `end_date`, `code`, `market`, `interval`, `split` and
            `adjusted`, and a universe's `members`, `liquid` and `instruments`.

    Returns:
        `Prices`, or with `portfolio=True` a `Universe`.
    """
    _, _, (price_data,) = _resolve_call("data", source, flags)
    return price_data


def train(prices: PriceSource = (), **flags: Any) -> Model:
    """Train a new model on the bars before `holdout`. Nothing is written.

    Args:
        prices: What `load_prices` returns or takes, or a list of those to pool. With the flag
            `env` or `universe`, leave it out.
        **flags: Such as `model`, `steps`, `max_seconds`, `holdout`, `features`, `fee` and `seed`.
    """
    return _train_model("train", prices, flags, None)


def update(model: Model, prices: PriceSource = (), **flags: Any) -> Model:
    """Resume training from the weights, optimizer state and scaler of `model`, as a new model.

    Args:
        model: The parent, which does not change.
        prices: As for `train`.
        **flags: As for `train`. They override the settings of `model`.
    """
    return _train_model("update", prices, flags, model)


@limit_blas_threads()
def backtest(
    trader: Model | pd.Series | pd.DataFrame | Literal["monkey"],
    prices: PriceSource = (),
    *,
    signal: Literal["weights", "scores"] = "weights",
    **flags: Any,
) -> Result:
    """Trade held-out bars after costs, beside the baselines, and test the result's significance.

    Args:
        trader: A model, which trades the bars that it has not seen. Or "monkey", the random
            baseline. Or a rule: for one code a Series by date, and for a universe a DataFrame of
            dates by codes. Those two trade the bars from `holdout`.
        prices: What `load_prices` returns or takes.
        signal: What a rule's values are. "weights" are fractions of equity to hold after each
            close. "scores" rank a universe, where higher is better.
        **flags: Such as `holdout`, `fee`, `slippage`, `balance`, `leverage` and `seed`. They
            override the settings of a model.
    """
    is_rule = isinstance(trader, pd.Series | pd.DataFrame)
    is_random = isinstance(trader, str) and trader == RANDOM_MODEL
    model = trader if isinstance(trader, Model) else None
    if not (model or is_rule or is_random):
        raise UserError(
            'backtest takes a Model or a Series by date, a DataFrame for a universe, or "monkey", '
            f"not {type(trader).__name__}."
        )
    if signal not in (SIGNALS if is_rule else SIGNALS[:1]):
        raise UserError(f'signal={signal!r} does not apply. A rule takes "weights" or "scores".')
    mode = "monkey" if is_random else "test"
    if isinstance(trader, pd.DataFrame) and signal == "weights" and not flags.get("long_only"):
        flags.pop("long_only", None)  # the weights decide whether there are shorts
    pipeline, settings, (price_data,) = _resolve_call(mode, prices, flags, model)
    cutoffs = model.metadata.cutoffs if model else None
    ((rows, is_out_of_sample),) = select_test_rows([price_data], settings, cutoffs)
    test = pipeline.open_backtest(price_data, rows, settings, model)
    if model:
        return test.evaluate_model(model, is_out_of_sample)
    return test.evaluate_random(None) if is_random else test.evaluate_rule(trader, signal)


@limit_blas_threads()
def walk_forward(prices: PriceSource = (), **flags: Any) -> Result:
    """Cut the held-out bars into folds, and trade each with a model trained on the bars before it.

    Args:
        prices: What `load_prices` returns or takes.
        **flags: `folds` (4 by default), and those of `train`.

    Returns:
        The result of one account through all folds.
    """
    pipeline, settings, (price_data,) = _resolve_call("walkforward", prices, flags)
    folds = split_folds(price_data, settings)
    rows = range(folds[0].held_out.start, price_data.rows.stop)
    test = pipeline.open_backtest(price_data, rows, settings)
    test.validate_features()

    def train_fold(fold: DataSplit, parent: Model | None) -> Model:
        spec = pipeline.build_training_spec([price_data], [fold], settings, parent)
        return trainer.train_model(spec, settings, parent)

    return test.evaluate_folds(folds, trainer.train_folds_in_sequence(folds, settings, train_fold))


def load_model(folder: str | os.PathLike[str]) -> Model:
    """Open a model that `Model.save` or the command line wrote. No code in it is run.

    Args:
        folder: The directory that holds its model.json.
    """
    path = Path(expand_home(os.fspath(folder)))
    if not has_model_files(path):
        raise UserError(f"There is no model in {path}. Name the directory that has model.json.")
    return Model.from_directory(path, path.name)


@limit_blas_threads()
def predict_orders(model: Model, prices: PriceSource, flags: SettingValues) -> NextOrders:
    """Implement `Model.predict`."""
    positions = None
    if isinstance(holdings := flags.get("holdings"), pd.DataFrame | pd.Series | Mapping):
        if flags.get("cash") is None:
            raise UserError("With holdings, give cash too, so that your equity is known.")
        positions = parse_positions(holdings)
        flags = {**flags, "holdings": None}
    pipeline, settings, (price_data,) = _resolve_call("predict", prices, flags, model)
    price_data = pipeline.trim_history(model, price_data)
    return pipeline.predict_orders(model, price_data, settings, positions)


@limit_blas_threads()
def _train_model(
    mode: str, source: PriceSource, keywords: SettingValues, parent: Model | None
) -> Model:
    if "load" in keywords:
        raise UserError("To resume from a model, call update(load_model(folder), prices).")
    pipeline, settings, price_data = _resolve_call(mode, source, keywords, parent)
    if bool(settings.task.name) == bool(price_data):
        raise UserError("Give either prices or a Gymnasium task as env.")
    if not price_data:
        return trainer.train_model(build_task_spec(settings, parent), settings, parent)
    for prices in price_data:
        pipeline.log_unused_columns(prices, settings)
    settings = advance_holdout_date(price_data, settings, parent)
    splits = compute_data_splits(price_data, settings, parent)
    spec = pipeline.build_training_spec(price_data, splits, settings, parent)
    return trainer.train_model(spec, settings, parent)


def _resolve_call(
    mode: str, source: PriceSource, keywords: SettingValues, model: Model | None = None
) -> tuple[Pipeline[Any], Settings, Sequence[PriceData]]:
    """Return the pipeline, the settings and the prices of a call in `mode`."""
    implied_scope = model.metadata.scope if model else SINGLE
    given = resolve_flags(keywords)
    if isinstance(source, Universe) or given.get("universe"):
        implied_scope = PORTFOLIO
    flags = {**implied_scope.values, **given, "mode": mode}
    pipeline = PIPELINES[get_scope(flags)]
    settings, price_data = pipeline.load_call_data(
        source, flags, lambda given: pipeline.inherit_settings(model, given) if model else {}
    )
    for prices in price_data:
        pipeline.validate_flags(prices, settings, keywords)
    if mode != "data":  # whose flags are kept for later calls
        warn_unused_flags(settings, keywords, is_command=False)
    if not model:
        settings = apply_source_delay(pipeline.adapt_settings(price_data, settings), price_data)
        return pipeline, settings, price_data
    return pipeline, settings, adapt_prices_to_model(price_data, model, settings)
