"""The prices and settings that a library call's arguments stand for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from a3c_trader.account import Position
from a3c_trader.data.constituents import update_exclusions
from a3c_trader.data.prices import (
    PRICE_FILE_SUFFIXES,
    PriceData,
    Prices,
    list_code_sources,
    load_prices,
)
from a3c_trader.data.providers.connections import share_connections
from a3c_trader.data.readers.column_names import (
    PRICE_COLUMN_ALIASES,
    match_columns,
    normalize_header,
)
from a3c_trader.data.universe import Universe
from a3c_trader.data.universe_sources import load_universe
from a3c_trader.settings import Settings
from a3c_trader.settings.data import DEFAULT_END, DEFAULT_START, SOURCE_SETTINGS
from a3c_trader.settings.options import SettingValues
from a3c_trader.utils import UserError

type PriceSource = (
    PriceData
    | pd.DataFrame
    | pd.Series
    | str
    | os.PathLike[str]
    | Sequence[PriceSource]
    | Mapping[str, pd.DataFrame | pd.Series]
)
type Inherit = Callable[[Settings], SettingValues]  # the values that a model adds to given settings

DATAFRAME_CODE = "prices"
LOADING_SETTINGS = (
    *SOURCE_SETTINGS,
    *("interval", "exchange", "split", "adjusted"),
    *("date_order", "decimal", "funding", "calendar"),
)
UNIVERSE_LOADING_SETTINGS = (
    *LOADING_SETTINGS,
    *("members", "members_end", "liquid", "instruments", "market", "currency"),
)
INHERITED_LOADING_SETTINGS = ("interval", "exchange", "market", "calendar")


def validate_loaded(price_data: PriceData, flags: SettingValues, names: Iterable[str]) -> None:
    """Raise UserError if `flags` change one of the `names` that `price_data` was loaded with."""
    for name in names:
        if name in flags and flags[name] != price_data.flags.get(name):
            raise UserError(f"These prices are loaded already. Give {name} to load_prices.")


def get_default_dates(settings: Settings) -> tuple[str, str | None]:
    return DEFAULT_START, None if settings.mode.reads_latest_bars else DEFAULT_END


def load_single_source(source: PriceSource, flags: SettingValues) -> Prices:
    """Return the prices of the one code in `source`, under the resolved `flags`."""
    if isinstance(source, Prices):
        settings = Settings.from_values(flags)
        validate_loaded(source, flags, LOADING_SETTINGS)
        prices = source.select_dates(settings.source.start_date, settings.source.end_date)
        return replace(prices, market=settings.account.market or prices.market)
    if isinstance(source, pd.DataFrame | pd.Series):
        frame = source.to_frame("close") if isinstance(source, pd.Series) else source
        return load_prices(
            Settings.from_values(flags), flags.get("code", (DATAFRAME_CODE,))[0], frame
        )
    if is_omitted(source):
        raise UserError('Give prices: a code, a path or a DataFrame. Or give universe="krx".')
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"Prices come from a code, a path or a DataFrame, not {type(source).__name__}."
        )
    path = Path(source)
    is_file = (
        not isinstance(source, str) or path.suffix.lower() in PRICE_FILE_SUFFIXES or path.is_file()
    )
    settings = Settings.from_values({**flags, "data" if is_file else "code": (os.fspath(source),)})
    return load_prices(settings, *list_code_sources(settings)[0], get_default_dates(settings))


@share_connections()
def load_single_sources(
    sources: Sequence[PriceSource], flags: SettingValues, inherit: Inherit = lambda _: {}
) -> tuple[Settings, list[Prices]]:
    """Return the settings and the prices of a call on the single codes in `sources`.

    `flags` override what the prices were loaded with, which overrides what `inherit` returns.
    """
    inherited = inherit(Settings.from_values(flags))
    defaults = {name: inherited[name] for name in INHERITED_LOADING_SETTINGS if inherited.get(name)}
    price_series = [
        load_single_source(source, flags if isinstance(source, Prices) else {**defaults, **flags})
        for source in sources
    ]
    codes = tuple(prices.code for prices in price_series)
    if len(set(codes)) < len(codes):
        raise UserError("Two of these prices have the same code. Name each with code=.")
    files = tuple(file for prices in price_series for file in prices.flags.get("data", ()))
    implied = {
        "code": codes,
        "data": files if len(files) == len(codes) else (),
        "pool": len(codes) > 1,
    }
    loading_flags = price_series[0].flags if price_series else {}
    return Settings.from_values({**loading_flags, **flags, **implied}, inherited), price_series


def is_omitted(source: object) -> bool:
    """Return whether `source` is the default argument, so that the flags must name the prices."""
    return isinstance(source, tuple) and not source


def get_universe_flags(source: Any) -> SettingValues:
    """Return the flags that name `source`: its paths as `data`, or its codes as `code`."""
    if isinstance(source, Universe):
        return {name: value for name, value in source.flags.items() if name != "mode"}
    if isinstance(source, pd.DataFrame | Mapping) or is_omitted(source):
        return {}
    items = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UserError(
            "A universe comes from paths, codes, a DataFrame or a dict of them by code, "
            f"not {type(items[0]).__name__}."
        )
    is_file = any(
        not isinstance(item, str)
        or Path(item).suffix.lower() in PRICE_FILE_SUFFIXES
        or Path(item).exists()
        for item in items
    )
    return {"data" if is_file else "code": tuple(map(os.fspath, items))}


def extract_frames(source: Any) -> pd.DataFrame | Mapping[str, pd.DataFrame] | None:
    """Return the table or the tables by code in `source`, or None if it holds no table."""
    if isinstance(source, pd.DataFrame) and source.columns.nlevels == 2:  # as yfinance returns it
        fields = [normalize_header(str(name)) for name in source.columns.unique(0)]
        level = int("close" in match_columns(fields, PRICE_COLUMN_ALIASES))
        return {code: source.xs(code, axis=1, level=level) for code in source.columns.unique(level)}
    if isinstance(source, Mapping):
        return {
            code: table.to_frame("close") if isinstance(table, pd.Series) else table
            for code, table in source.items()
        }
    return source if isinstance(source, pd.DataFrame) else None


def load_universe_source(
    source: PriceSource, flags: SettingValues, inherit: Inherit
) -> tuple[Settings, Universe]:
    """Return the settings and the universe of a call. See `load_single_sources` for the order."""
    given = {**get_universe_flags(source), **flags}
    inherited = inherit(Settings.from_values(given))
    frames = extract_frames(source)
    if frames is not None or isinstance(source, Universe):
        inherited = {k: v for k, v in inherited.items() if k not in SOURCE_SETTINGS}
    settings = Settings.from_values(given, inherited)
    if isinstance(source, Universe):
        validate_loaded(source, flags, UNIVERSE_LOADING_SETTINGS)
        start_date = flags.get("start_date") and settings.source.start_date
        end_date = flags.get("end_date") and settings.source.end_date
        return settings, update_exclusions(source.select_dates(start_date, end_date), settings)
    dates = get_default_dates(settings)
    is_export = settings.run.mode == "data"  # a later call may name any column as a feature
    # Otherwise a call must not write to the working directory.
    uses_cache = bool(settings.source.universe) or "home" in settings.explicit_names
    universe = load_universe(settings, frames, dates, keep_columns=is_export, uses_cache=uses_cache)
    return settings, universe


def parse_positions(
    holdings: pd.DataFrame | pd.Series | Mapping[str, float],
) -> dict[str, Position]:
    """Return the positions by code in the `holdings` argument of `Model.predict`."""
    try:
        if isinstance(holdings, pd.DataFrame):
            return {
                str(code): Position(float(row["quantity"]), row.get("entry_price"))
                for code, row in holdings.set_index("code").to_dict("index").items()
            }
        return {str(code): Position(float(quantity), None) for code, quantity in holdings.items()}
    except KeyError, TypeError, ValueError:
        raise UserError(
            "holdings are quantities by code, or a table of code and quantity, each once."
        ) from None
