"""The paper trading session of a single code."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from a3c_trader.account import AccountState, Position
from a3c_trader.backtesting.fill_rules import build_trading_rules
from a3c_trader.backtesting.panel_bars import SPREAD_LOOKBACK_BARS
from a3c_trader.backtesting.single_orders import Prediction, predict_order, read_position
from a3c_trader.data.instruments import Instrument
from a3c_trader.data.market_data import MarketData
from a3c_trader.data.prices import Prices
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.evaluation.single import is_tradable
from a3c_trader.paper.account import FILL, PaperAccount, PaperPosition
from a3c_trader.paper.history import NO_ADJUSTMENT
from a3c_trader.paper.rescaling import is_same_instrument
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.simulator import BarInputs, convert_lots_to_quantity
from a3c_trader.paper.snapshot import InstrumentSnapshot
from a3c_trader.utils import UserError


class SingleSession(PaperSession):
    price_data: Prices

    @property
    def code(self) -> str:
        """The code stored in the account, which does not change if its file is renamed."""
        return next(iter(self.stored_positions), self.price_data.code)

    @cached_property
    def prediction_data(self) -> tuple[Prices, MarketData]:
        """The recent prices that the model needs for a prediction, and their market data."""
        prices = self.model.slice_prediction_history(self.price_data)
        return prices, self.model.build_market_data(prices, self.settings)

    @cached_property
    def market_data(self) -> MarketData:
        """The market data of the new bars and of the lookback window before them."""
        instrument = self.instrument
        bars = self.price_data.copy_last_bars(len(self.new_dates) + SPREAD_LOOKBACK_BARS).bars
        return MarketData.from_bars(bars, instrument, 0, not instrument.is_derivative)

    @cached_property
    def snapshots(self) -> Mapping[str, InstrumentSnapshot]:
        market_data = self.market_data.slice_rows(
            len(self.market_data.bars) - len(self.new_dates) - 1
        )
        (rules,) = build_trading_rules(market_data, self.settings.account)
        snapshot = InstrumentSnapshot(rules, self.price_data, market_data.dates, market_data.bars)
        return {self.code: snapshot}

    @property
    def instrument(self) -> Instrument:
        _, market_data = self.prediction_data
        return market_data.instrument

    @property
    def default_cash(self) -> float:
        _, market_data = self.prediction_data
        return market_data.initial_cash

    def find_renames(self, positions: Mapping[str, PaperPosition]) -> dict[str, str]:
        """Return the rename to --code. Raise UserError if that is another instrument."""
        new_code = self.price_data.code
        ((code, position),) = positions.items()
        if not self.settings.source.code or normalize_code(code) == normalize_code(new_code):
            return {}
        if not is_same_instrument(position.closes, self.price_data):
            raise UserError(f"The account follows {code}. Give {new_code} its own --name.")
        return {code: new_code}

    def find_prices(self, code: str) -> Prices:
        return self.price_data

    def build_instrument(self, prices: Prices) -> Instrument:
        return self.instrument

    def read_holdings(self) -> dict[str, Position]:
        position = read_position(
            self.settings, self.price_data.code, self.market_data.instrument.lot
        )
        return {self.code: position} if position.quantity else {}

    def build_initial_market_fields(self, account: PaperAccount) -> dict[str, float]:
        bar = self.market_data.bars[-1]
        position = account.open_positions.get(self.code)
        return {
            "open": float(bar["open"]),
            "close": float(bar["close"]),
            "price": float(bar["open"]),
            "position": position.quantity if position else 0.0,
        }

    def compute_market_fields(
        self, previous_account: PaperAccount, inputs: BarInputs, position_rows: np.ndarray
    ) -> dict[str, float]:
        previous_position = previous_account.positions[self.code]
        (row,) = position_rows
        market_data = self.market_data
        bar_index = market_data.dates.searchsorted(inputs.date)
        bar = market_data.bars[bar_index]
        snapshot = self.snapshots[self.code]
        rules = snapshot.rules
        mark_price = previous_position.mark_price
        if rules["is_derivative"]:
            previous_close = mark_price + snapshot.compute_roll_gap(previous_position)
        else:
            previous_close = inputs.adjustments.get(self.code, NO_ADJUSTMENT).adjust_price(
                mark_price
            )
        fill_lots = row["filled"]
        fill_price = row["price"] if fill_lots else bar["open"]
        exit_lots = row["forced"]
        exit_price = row["forced_price"] if exit_lots else 0.0
        if exit_lots and not fill_lots:  # the ledger reports a bar's only trade as its fill
            fill_lots = exit_lots
            fill_price = exit_price
            exit_lots = exit_price = 0.0
        settled_quantity = sum(
            quantity for kind, _, quantity, _, _ in previous_account.pending_events if kind == FILL
        )
        lot_fields = {
            "quantity": fill_lots,
            "exit_quantity": exit_lots,
            "position": row["lots"],
            "granted": row["granted"] + settled_quantity / rules["lot"],
        }
        price_fields = {
            "open": bar["open"],
            "close": bar["close"],
            "price": fill_price,
            "exit_price": exit_price,
            "value": (row["lots"] - row["forced"]) * rules["lot_multiplier"] * abs(bar["open"]),
            "gap": (bar["open"] - previous_close) / (abs(previous_close) or np.inf),
            "benchmark": (bar["close"] - previous_close) / (abs(previous_close) or np.inf),
            "bounce": max(
                market_data.half_spreads[bar_index], market_data.instrument.slippage or 0
            ),
            "free": is_tradable(bar),
        }
        if bar["funding"]:
            price_fields["funding_rate"] = bar["funding"]
        return {name: float(value) for name, value in price_fields.items()} | {
            name: convert_lots_to_quantity(lots, rules) for name, lots in lot_fields.items()
        }

    def predict_orders(self, account: AccountState) -> Prediction:
        prices, market_data = self.prediction_data
        if self.account is None and not account.positions:
            funded_market_data = replace(market_data, initial_cash_by_code=np.array([account.cash]))
            funded_market_data.validate_initial_cash(market_data.close[-1], "--cash")
        return predict_order(self.model, prices, market_data, self.settings, account, self.code)
