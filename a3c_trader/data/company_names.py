"""The names of companies, for the tables that a user reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.universe import Universe

CONTROL_PATTERN = r"[\s\x00-\x1f\x7f-\x9f]+"  # a terminal would act on these


@dataclass(frozen=True)
class CompanyNames:
    """By normalized code, the company's name from each date on. None after `last_date` is used."""

    histories: Mapping[str, pd.Series] = field(default_factory=dict)
    last_date: pd.Timestamp = pd.Timestamp.max

    def append_column(self, table: pd.DataFrame, date_column: str | None = None) -> pd.DataFrame:
        """Return `table` with the `name` of each `code` as its last column, if there are names.

        A name is the one on the row's `date_column`, or else on `last_date`.
        """
        if not self.histories:
            return table
        dates = pd.DatetimeIndex(
            table[date_column] if date_column else [self.last_date] * len(table)
        ).to_numpy()
        names = np.full(len(table), "", object)
        for code, rows in table.groupby("code", observed=True).indices.items():
            history = self.histories.get(normalize_code(code))
            if history is not None:
                change_counts = history.index.to_numpy().searchsorted(dates[rows], "right")
                names[rows] = np.append("", history.to_numpy(object))[change_counts]
        column = pd.Series(names, table.index, "str").fillna("")
        return table.assign(name=column.str.replace(CONTROL_PATTERN, " ", regex=True).str.strip())


def get_company_names(price_data: PriceData) -> CompanyNames:
    """Return the names that the source of `price_data` states, up to its last selected date."""
    histories: dict[str, pd.Series | None] = {}
    if isinstance(price_data, Universe):
        histories = {prices.code: prices.names for prices in price_data.price_series}
        histories |= price_data.company_names
    elif isinstance(price_data, Prices):
        histories = {price_data.code: price_data.names}
    return CompanyNames(
        {normalize_code(code): names for code, names in histories.items() if names is not None},
        price_data.dates[price_data.rows.stop - 1],
    )
