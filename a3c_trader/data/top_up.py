"""The extension of marcap by the sessions that it has not published yet."""

from dataclasses import replace

import numpy as np
import pandas as pd

from a3c_trader.console import suppress_logging
from a3c_trader.data.readers.company_columns import ADMINISTRATIVE, SPAC
from a3c_trader.data.universe import Universe
from a3c_trader.data.universe_sources import load_universe
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

HEADERS = {
    name: name.title() for name in ("date", "code", "open", "high", "low", "close", "volume")
}
HEADERS |= {"change": "Changes"}
SECTIONS = {ADMINISTRATIVE: "관리종목", SPAC: "SPAC"}  # by bit of `restrictions`


def append_sessions(universe: Universe, bars: pd.DataFrame, settings: Settings) -> Universe:
    """Return `universe` as it would load from `settings` if marcap's files had `bars` too.

    `bars` has the columns in `HEADERS`, unadjusted, for codes of `universe` and later dates. Each
    code keeps its last name, share count and section. The cache does not store them.
    """
    if not universe.is_late or settings.inputs.features:
        raise UserError("Only marcap's bars can be topped up, and only without --features.")
    rows = bars[list(HEADERS)].rename(columns=HEADERS)
    rows = rows.join(read_last_company_rows(universe), on="Code")
    rows["Marcap"] = rows["Close"] * rows["Stocks"]
    with suppress_logging():  # the first load has reported on the same files
        extended = load_universe(settings, uses_cache=True, appended_rows=rows)
    return replace(extended, flags=universe.flags)


def read_last_company_rows(universe: Universe) -> pd.DataFrame:
    """Return marcap's `Stocks` and `Dept` on the last bar of each code of `universe`."""
    records = {}
    for prices in universe.price_series:
        last_bar = prices.bars.iloc[-1]
        restrictions = int(np.nan_to_num(last_bar.get("restrictions", 0)))
        section = " ".join(name for bit, name in SECTIONS.items() if restrictions & bit)
        close = last_bar["raw_close"] or np.nan
        records[prices.code] = np.rint(last_bar.get("market_cap", np.nan) / close), section
    return pd.DataFrame.from_dict(records, "index", columns=["Stocks", "Dept"])
