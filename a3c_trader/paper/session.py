"""A paper trading session: the current prices and model, as they relate to a stored account."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.account import AccountState, Position
from a3c_trader.backtesting.prediction import NextOrders
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES, Instrument
from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.paper.account import (
    BarRecord,
    BenchmarkReturns,
    Correction,
    PaperAccount,
    PaperPosition,
)
from a3c_trader.paper.corrections import apply_correction
from a3c_trader.paper.rescaling import is_other_instrument
from a3c_trader.paper.simulator import BarInputs, simulate_bar
from a3c_trader.paper.snapshot import InstrumentSnapshot
from a3c_trader.paper.timing import SessionClock
from a3c_trader.settings import Settings
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError


class PaperSession(ABC):
    """The current `price_data` and `model` for a stored `account`, or for a new one if it is None.

    Attributes:
        new_dates: The dates of the bars after the account's date.
        renames: The new code of each stored code that the source has renamed.
        account: The stored account, with those new codes.
    """

    def __init__(
        self, price_data: PriceData, model: Model, settings: Settings, account: PaperAccount | None
    ) -> None:
        self.price_data = price_data
        self.model = model
        self.settings = settings
        self.clock = SessionClock(price_data, settings)
        self.simulate_bar = simulate_bar  # a broker's account books its real fills instead
        self.is_rebalance_overdue = False  # if the last orders never reached that broker
        dates = price_data.dates[: price_data.rows.stop]
        self.new_dates = dates[dates > pd.Timestamp(account.date)] if account else dates[:0]
        self.last_bar_date = dates[-1]
        self.renames = (
            self.find_renames(account.delisted_positions | account.positions) if account else {}
        )
        self.account = account.rename_codes(self.renames) if account else None

    @cached_property
    def stored_positions(self) -> dict[str, PaperPosition]:
        """The account's positions by code, including the delisted ones."""
        return self.account.delisted_positions | self.account.positions if self.account else {}

    @property
    @abstractmethod
    def snapshots(self) -> Mapping[str, InstrumentSnapshot]: ...

    @property
    @abstractmethod
    def instrument(self) -> Instrument: ...

    @property
    @abstractmethod
    def default_cash(self) -> float:
        """The initial cash of an account that is opened without --cash."""

    @property
    def has_equal_priorities(self) -> bool:
        """Whether the model's orders share a cash shortfall pro rata."""
        return False

    @abstractmethod
    def find_renames(self, positions: Mapping[str, PaperPosition]) -> dict[str, str]:
        """Return the new code of each of `positions` whose bars continue under another code."""

    @abstractmethod
    def find_prices(self, code: str) -> Prices | None:
        """Return the prices of the account's `code`, if the source has them."""

    @abstractmethod
    def build_instrument(self, prices: Prices) -> Instrument: ...

    @abstractmethod
    def read_holdings(self) -> dict[str, Position]:
        """Return the positions that --holdings or --position specifies, by code."""

    @abstractmethod
    def predict_orders(self, account: AccountState) -> NextOrders:
        """Return the model's orders for `account`, after the last bar."""

    @abstractmethod
    def compute_market_fields(
        self, previous_account: PaperAccount, inputs: BarInputs, position_rows: np.ndarray
    ) -> dict[str, float]:
        """Return the `BarRecord.market_fields` of the bar that resulted in `position_rows`."""

    def build_initial_market_fields(self, account: PaperAccount) -> dict[str, float]:
        """Return the `BarRecord.market_fields` of the bar at which `account` is opened."""
        return {}

    def get_benchmark_returns(self) -> BenchmarkReturns:
        """Return the `PaperAccount.benchmark_returns` after the last bar."""
        return {}

    def get_account_code(self, code: str) -> str:
        """Return the account's spelling of `code`, which may differ after a file is renamed."""
        return code

    def count_codes(self, date: str) -> int | None:
        """Return the number of codes that traded on `date`, or None for a single code."""
        return None

    def find_delisted_codes(self, date: pd.Timestamp, account: PaperAccount) -> set[str]:
        """Return the codes in `account` that are considered delisted on `date`."""
        return set()

    def is_resumed(self, code: str, date: pd.Timestamp) -> bool:
        """Return whether the bar of the delisted `code` at `date` is of the same company."""
        return True

    def is_market_closed(self, code: str, date: pd.Timestamp) -> bool:
        """Return whether `code` lacks a bar at `date` only because it has no session."""
        return False

    def find_share_prices(self, code: str) -> Prices | None:
        """Return the prices of `code`, unless it is a derivative or has none."""
        prices = self.find_prices(code)
        return prices if prices and prices.market not in DERIVATIVE_MARKET_TYPES else None

    def validate_closes(self) -> None:
        """Raise UserError if the source has another instrument's prices for a position."""
        assert self.account
        for code, position in self.account.positions.items():
            prices = self.find_prices(code)
            if prices and is_other_instrument(position.closes, prices):
                raise UserError(
                    f"The closes of {code} up to {position.mark_date} contradict those that the "
                    "account recorded, so they are another instrument's. Restore its prices, or "
                    "open an account under another --name."
                )

    def open_account(self) -> tuple[PaperAccount, BarRecord]:
        """Return a new account at the last close, and the record of that bar."""
        cash = self.settings.holding.cash
        correction = self.read_correction(self.default_cash if cash is None else cash)
        date = format_timestamp(self.last_bar_date)
        empty_account = PaperAccount(date, 0.0, 0.0, 0.0, opening_date=date)
        account = self.correct_account(empty_account, correction)
        totals: dict[str, float] = {
            "cash": account.cash,
            "equity": account.equity,
            "positions": len(account.open_positions),
        }
        market_fields = self.build_initial_market_fields(account)
        record = BarRecord(account.date, totals, market_fields, account.pending_events)
        return replace(account, equity_correction=0.0, pending_events=[]), record

    def read_correction(self, cash: float | None) -> Correction:
        """Return the correction to `cash` and to the positions of the flags."""
        holdings = {
            code: (quantity, entry_price)
            for code, (quantity, entry_price) in self.read_holdings().items()
        }
        return Correction(holdings, cash, self.clock.written_at)

    def correct_account(self, account: PaperAccount, correction: Correction) -> PaperAccount:
        """Return `account` after `correction`. Its equity must be positive."""
        account = self.add_positions(account, correction.holdings)
        account = apply_correction(account, correction, self.snapshots)
        if account.equity <= 0:
            raise UserError(
                f"The account's equity is {account.equity:,.2f}, but must be positive. "
                "Check --cash and your positions."
            )
        return account

    def add_positions(self, account: PaperAccount, codes: Iterable[str]) -> PaperAccount:
        """Return `account` with an empty position in each of `codes` that it lacks."""
        new_positions = {
            code: self.snapshots[code].create_position(self.last_bar_date)
            for code in codes
            if code not in account.positions
        }
        return replace(account, positions=account.positions | new_positions)

    def has_missed_open(self, code: str, delay: int | None = None) -> bool:
        """Return whether an order in `code` is too late now. See `SessionClock` for `delay`."""
        return self.clock.has_missed_open(self.find_prices(code) or self.price_data, delay)

    def can_replace_orders(self, date: str) -> bool:
        """Return whether the last bar is that of `date`, and new orders reach their open."""
        is_last_date = date == format_timestamp(self.last_bar_date)
        return is_last_date and not self.clock.has_missed_open(self.price_data)
