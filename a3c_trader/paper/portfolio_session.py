"""The paper trading session of a portfolio."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from a3c_trader.account import AccountState, OrderLimits, Position
from a3c_trader.backtesting.fill_rules import build_trading_rules
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_orders import (
    Orders,
    find_position_columns,
    preview_model_orders,
    read_positions,
    select_known_positions,
)
from a3c_trader.backtesting.portfolio_simulator import PortfolioSimulator
from a3c_trader.data.code_calendars import DELISTING_GRACE_SESSIONS
from a3c_trader.data.instruments import Instrument
from a3c_trader.data.prices import Prices
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.universe import Universe
from a3c_trader.paper.account import BenchmarkReturns, PaperAccount, PaperPosition
from a3c_trader.paper.rescaling import is_other_instrument, is_same_instrument, match_closes
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.simulator import BarInputs
from a3c_trader.paper.snapshot import InstrumentSnapshot

log = logging.getLogger("a3c_trader")

BENCHMARK_REVISION_BARS = 20


class PortfolioSession(PaperSession):
    price_data: Universe

    @cached_property
    def explicit_positions(self) -> dict[str, Position]:
        return select_known_positions(self.price_data, read_positions(self.settings))

    @cached_property
    def explicit_position_columns(self) -> list[int]:
        return find_position_columns(self.price_data, self.explicit_positions)

    @cached_property
    def panel(self) -> MarketPanel:
        """The market panel from before the stored benchmark returns to the last bar."""
        universe = self.price_data
        columns = [*self.stored_codes_by_column, *self.explicit_position_columns]
        stored_count = len(self.account.benchmark_returns) if self.account else 0
        row_count = stored_count + len(self.new_dates) + 1
        rows = range(max(universe.rows.stop - row_count, 0), universe.rows.stop)
        opening_date = self.account.opening_date if self.account else self.last_bar_date
        benchmark_start = min(int(universe.calendar.searchsorted(opening_date)), rows.start)
        return MarketPanel.from_universe(
            universe, rows, self.settings, columns, benchmark_start=benchmark_start
        )

    @cached_property
    def stored_codes_by_column(self) -> dict[int, str]:
        columns = {code: self.find_column(code) for code in self.stored_positions}
        return {column: code for code, column in columns.items() if column is not None}

    @cached_property
    def account_codes(self) -> list[str]:
        """The codes of `panel`, in the account's spelling where it has a stored position."""
        return [
            self.stored_codes_by_column.get(column, code)
            for column, code in zip(
                self.panel.columns.tolist(), self.panel.codes.tolist(), strict=True
            )
        ]

    @cached_property
    def panel_indices(self) -> dict[str, int]:
        """The index in `panel` of each of `account_codes`."""
        return {code: index for index, code in enumerate(self.account_codes)}

    @cached_property
    def snapshots(self) -> Mapping[str, InstrumentSnapshot]:
        panel = self.panel
        market_data = panel.market_data
        snapshots = {}
        for index, code in enumerate(self.account_codes):
            rows = panel.bar_indices[:, index][panel.bar_indices[:, index] > 0]
            start_row = rows.min(initial=len(market_data.bars))
            stop_row = rows.max(initial=0) + 1
            prices = self.price_data.price_series[panel.columns[index]]
            # The bars start with a padding row, which the dates lack.
            dates = market_data.dates[start_row - 1 : max(stop_row - 1, 0)]
            bars = market_data.bars[start_row:stop_row]
            snapshots[code] = InstrumentSnapshot(panel.rules[index], prices, dates, bars)
        account_settings = self.settings.account
        for code, position in self.stored_positions.items():
            if code not in snapshots:
                instrument = self.price_data.build_instrument(
                    code, position.market_type, account_settings
                )
                (rules,) = build_trading_rules(
                    replace(market_data, instruments=(instrument,)), account_settings
                )
                snapshots[code] = InstrumentSnapshot(rules)
        return snapshots

    @property
    def instrument(self) -> Instrument:
        universe = self.price_data
        return universe.build_instrument(
            universe.representative_code, universe.market, self.settings.account
        )

    @property
    def default_cash(self) -> float:
        return self.panel.initial_cash

    @property
    def has_equal_priorities(self) -> bool:
        has_sides = self.price_data.is_derivative or self.settings.account.market_neutral
        return has_sides or self.model.uses_fallback(self.settings)

    def find_column(self, code: str) -> int | None:
        return self.price_data.code_indices.get(normalize_code(code))

    def find_prices(self, code: str) -> Prices | None:
        column = self.find_column(code)
        return None if column is None else self.price_data.price_series[column]

    def build_instrument(self, prices: Prices) -> Instrument:
        return self.price_data.build_instrument(prices.code, prices.market, self.settings.account)

    @cached_property
    def bar_dates(self) -> list[np.ndarray]:
        """The dates of each code of the universe."""
        return [prices.dates.to_numpy() for prices in self.price_data.price_series]

    def find_columns_with_bar(self, date: str) -> list[int]:
        timestamp = np.datetime64(date)
        return [
            column
            for column, dates in enumerate(self.bar_dates)
            if timestamp <= dates[-1] and dates[dates.searchsorted(timestamp)] == timestamp
        ]

    def count_codes(self, date: str) -> int:
        universe = self.price_data
        columns = self.find_columns_with_bar(date)
        if not columns:
            return 0
        return int(universe.is_tradable[universe.calendar.searchsorted(date), columns].sum())

    def find_renames(self, positions: Mapping[str, PaperPosition]) -> dict[str, str]:
        """Match each code whose bars have ended to the only other code with the same closes."""
        universe = self.price_data
        used_columns = {self.find_column(code) for code in positions}
        renames = {}
        for code, position in positions.items():
            prices = self.find_prices(code)
            if prices and prices.dates[-1] >= self.last_bar_date:
                continue
            matches = [
                column
                for column in self.find_columns_with_bar(position.mark_date)
                if column not in used_columns
                and (not prices or self.bar_dates[column][-1] > prices.dates[-1])
                and is_same_instrument(position.closes, universe.price_series[column])
            ]
            if len(matches) == 1:
                renames[code] = universe.price_series[matches[0]].code
                used_columns.update(matches)
        return renames

    def read_holdings(self) -> dict[str, Position]:
        simulator = PortfolioSimulator(self.panel)
        simulator.reset(AccountState(0.0, self.explicit_positions))  # validates the positions
        indices = self.panel.columns.searchsorted(self.explicit_position_columns)
        return {
            self.account_codes[index]: position
            for index, position in zip(indices, self.explicit_positions.values(), strict=True)
            if position.quantity
            and self.panel.bar_indices[-1, index]
            and not self.panel.is_delisted[-1, index]
        }

    def find_delisted_codes(self, date: pd.Timestamp, account: PaperAccount) -> set[str]:
        calendar = self.price_data.calendar
        date_index = self.panel.dates.searchsorted(date)
        delisted_codes = set()
        for code, position in account.open_positions.items():
            if code in self.panel_indices:
                is_delisted = self.panel.is_delisted[date_index, self.panel_indices[code]]
            else:
                missed_count = calendar.searchsorted(date) - calendar.searchsorted(
                    position.mark_date
                )
                is_delisted = missed_count >= DELISTING_GRACE_SESSIONS
            if is_delisted:
                delisted_codes.add(code)
        return delisted_codes

    def is_resumed(self, code: str, date: pd.Timestamp) -> bool:
        date_index = self.panel.dates.searchsorted(date)
        code_index = self.panel_indices[code]
        prices = self.price_data.price_series[self.panel.columns[code_index]]
        closes = self.stored_positions[code].closes
        # A source may replace the history of a reused code with that of the new company.
        if not len(match_closes(closes, prices).rows) or is_other_instrument(closes, prices):
            return False
        return bool(
            self.panel.is_resumed[date_index, code_index]
            or not self.panel.is_delisted[date_index - 1, code_index]
        )

    def is_market_closed(self, code: str, date: pd.Timestamp) -> bool:
        column = self.find_column(code)
        if column is None:
            return False
        row = int(self.price_data.calendar.searchsorted(date))
        return bool(self.price_data.listings.get_closed_mask(range(row, row + 1), [column])[0, 0])

    @cached_property
    def benchmark_table(self) -> np.ndarray:
        """The benchmark's return and noise after `panel`'s first bar, with shape (bars, 2)."""
        return np.c_[
            self.panel.compute_benchmark_returns(), self.panel.compute_idiosyncratic_variance()[1:]
        ]

    def compute_market_fields(
        self, previous_account: PaperAccount, inputs: BarInputs, position_rows: np.ndarray
    ) -> dict[str, float]:
        row_index = self.panel.dates.searchsorted(inputs.date) - 1
        benchmark_return, benchmark_noise = self.benchmark_table[row_index].tolist()
        if inputs.date == self.new_dates[0]:
            benchmark_return += (1 + benchmark_return) * self.compute_benchmark_revision()
        fields = {"benchmark": benchmark_return, "benchmark_noise": benchmark_noise}
        return fields | {"long_short": 1.0} if self.panel.allows_shorts else fields

    def get_benchmark_returns(self) -> BenchmarkReturns:
        return dict(list(self.benchmark_returns.items())[-BENCHMARK_REVISION_BARS:])

    @cached_property
    def benchmark_returns(self) -> BenchmarkReturns:
        """The current benchmark returns of `panel`. Derivatives have no actions to revise."""
        if self.price_data.is_derivative:
            return {}
        dates = map(format_timestamp, self.panel.dates[1:])
        constituent_counts = self.panel.is_constituent[:-1].sum(1).tolist()
        values = zip(self.benchmark_table[:, 0].tolist(), constituent_counts, strict=True)
        return dict(zip(dates, values, strict=True))

    def compute_benchmark_revision(self) -> float:
        """Return the compounded change of the stored benchmark returns.

        A late corporate action recovers the account's loss, so it must recover the benchmark's.
        """
        assert self.account
        growth = 1.0
        for date, (old_return, old_count) in self.account.benchmark_returns.items():
            new_return, new_count = self.benchmark_returns.get(date, (old_return, old_count))
            if new_count == old_count and old_return > -1:
                growth *= (1 + new_return) / (1 + old_return)
        return growth - 1

    def predict_orders(self, account: AccountState) -> Orders:
        positions = {}
        for code, position in account.positions.items():
            if self.snapshots[code].prices:
                positions[code] = position
            else:
                log.warning(f"{code} has no bars any more. It is valued at its last close.")
        # A position without bars counts toward the position limit, and its value cannot be spent.
        frozen_count = len(account.positions) - len(positions)
        panel = replace(
            self.panel, position_counts=np.maximum(self.panel.position_counts - frozen_count, 1)
        )
        simulator = PortfolioSimulator(panel)
        simulator.reset(replace(account, positions=positions))
        if self.account is None:
            replace(panel, initial_cash=simulator.accounts["equity"][0]).validate_initial_cash(
                "--cash"
            )
        return preview_model_orders(
            self.model, simulator, self.settings, account.limits or OrderLimits()
        )

    @cached_property
    def account_code_by_panel_code(self) -> dict[str, str]:
        return dict(zip(self.panel.codes.tolist(), self.account_codes, strict=True))

    def get_account_code(self, code: str) -> str:
        return self.account_code_by_panel_code[code]
