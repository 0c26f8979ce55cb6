"""An instrument's bars, with the costs and order limits that apply to each bar."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from a3c_trader.data import liquidity
from a3c_trader.data.adjustments import get_quoted_closes
from a3c_trader.data.corporate_actions import NEUTRAL_VALUES, get_action_column
from a3c_trader.data.instruments import DEFAULT_SLIPPAGE, Instrument
from a3c_trader.data.ticks import compute_tick_sizes
from a3c_trader.utils import UserError

ROUNDING_TOLERANCE = 1e-9  # keeps floating-point error from rounding down an exactly affordable lot
MAX_VOLUME_FRACTION = 0.1  # of the median volume, per bar


def make_struct_dtype(float_fields: str, other_fields: dict[str, type]) -> np.dtype:
    """Return an aligned structured dtype of space-separated `float_fields`, then `other_fields`."""
    fields = [*((name, float) for name in float_fields.split()), *other_fields.items()]
    return np.dtype(fields, align=True)


BAR_DTYPE = make_struct_dtype(
    "open high low close tax purchase_tax "
    "interest "  # the borrowing rate accrued since the previous bar
    "roll "  # paid by longs and shorts since the previous bar: rolls, and any assumed carry
    "funding "  # the rate paid by long positions held through this bar
    "split dividend "  # with quoted prices: the new shares and the cash per old share, at the open
    "slippage impact "  # a fill costs slippage + impact * sqrt(lots), as a fraction of the price
    "max_buy_lots max_sell_lots",  # in lots
    {"shortable": bool, "unlisted": bool, "code": np.int32},
)


def get_rate_column(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Return the column `name` of `frame`, or zeros if it is absent."""
    return frame[name].to_numpy() if name in frame else np.zeros(len(frame))


def compute_quoted_scales(frame: pd.DataFrame) -> np.ndarray:
    """Return the quoted over the adjusted close of each bar. A close of 0 keeps the last ratio."""
    closes = frame["close"].to_numpy()
    has_price = closes != 0
    scales = get_quoted_closes(frame)[has_price] / closes[has_price]
    return np.append(1.0, scales)[np.cumsum(has_price)]


def compute_half_ticks(
    frame: pd.DataFrame, quoted_scales: np.ndarray, market_type: str
) -> np.ndarray:
    """Return half a tick as a fraction of each quoted open of `frame`, or 0 if unknown."""
    opens = abs(frame["open"].to_numpy() * quoted_scales)
    ticks = compute_tick_sizes(opens, get_quoted_closes(frame), frame.index.to_numpy(), market_type)
    return np.divide(ticks / 2, opens, out=np.zeros(len(frame)), where=opens > 0)


@dataclass(frozen=True)
class MarketData:
    """The bars of an instrument with their costs and limits, and an account's initial cash.

    Several instruments can be concatenated. A bar's `code` field is its index in `instruments`.
    """

    instruments: tuple[Instrument, ...]
    dates: np.ndarray
    bars: np.ndarray  # of `BAR_DTYPE`
    initial_cash_by_code: np.ndarray
    half_spreads: (
        np.ndarray
    )  # each bar's possible half spread, which is excluded from timing returns

    @classmethod
    def from_bars(
        cls,
        frame: pd.DataFrame,
        instrument: Instrument,
        initial_cash: float,
        is_unadjusted: bool = False,
        first_index: int = 0,
    ) -> MarketData:
        """Build market data from the cleaned bars in `frame` and the rules of `instrument`.

        If `is_unadjusted`, prices and lots are as quoted on each date, and the `split` and
        `dividend` fields convert between consecutive bars. The bars before `first_index` only
        serve the estimates, and are left out.
        """
        rows = slice(first_index, None)
        all_dates = frame.index.to_numpy()
        dates = all_dates[rows]
        bars = np.zeros(len(dates), BAR_DTYPE)
        quoted_scales = compute_quoted_scales(frame)
        price_scales = quoted_scales if is_unadjusted else np.ones(len(frame))
        for column in ("open", "high", "low"):
            bars[column] = frame[column].to_numpy()[rows] * price_scales[rows]
        closes = get_quoted_closes(frame) if is_unadjusted else frame["close"].to_numpy()
        bars["close"] = closes[rows]
        for name, neutral_value in NEUTRAL_VALUES.items():
            bars[name] = get_action_column(frame, name)[rows] if is_unadjusted else neutral_value
        bars["funding"] = get_rate_column(frame, "funding")[rows]
        elapsed_days = np.diff(all_dates, prepend=all_dates[:1])[rows] / np.timedelta64(1, "D")
        bars["interest"] = instrument.borrow * elapsed_days / 365
        bars["tax"] = instrument.get_tax_rates(dates)
        bars["purchase_tax"] = instrument.get_purchase_tax_rates(dates)
        bars["shortable"] = instrument.compute_shortable_mask(dates)

        bars["slippage"] = instrument.slippage or 0.0
        half_spreads = np.zeros(len(frame))
        if instrument.slippage is None:
            significant_half_spreads, half_spreads = liquidity.estimate_half_spread(frame)
            half_ticks = compute_half_ticks(frame, quoted_scales, instrument.market_type)
            bars["slippage"] = np.maximum(significant_half_spreads, half_ticks)[rows].clip(
                DEFAULT_SLIPPAGE
            )
        elif instrument.slippage and not is_unadjusted:
            half_spreads = liquidity.estimate_half_spread(frame).weakly_significant
            half_spreads = np.minimum(half_spreads, instrument.slippage)
        roll_counts = get_rate_column(frame, "assumed_rolls")[rows] * elapsed_days
        roll_counts += frame["roll"].to_numpy()[rows]
        carry_rates = liquidity.get_previous_values(get_rate_column(frame, "assumed_carry"))
        bars["roll"] = roll_counts * 2 * (instrument.fee + bars["slippage"])
        bars["roll"] += carry_rates[rows] * elapsed_days

        max_lots = np.full(len(bars), np.inf)
        if instrument.impact:
            lot_sizes = instrument.lot * price_scales[rows]
            median_lots = liquidity.compute_median_volume(frame)[rows] / lot_sizes
            median_lots = np.nan_to_num(median_lots, nan=np.inf)
            volatility = np.maximum(liquidity.estimate_volatility(frame)[rows], DEFAULT_SLIPPAGE)
            bars["impact"] = instrument.impact * volatility / np.sqrt(median_lots)
            max_lots = np.fmin(
                MAX_VOLUME_FRACTION * median_lots, frame["traded"].to_numpy()[rows] / lot_sizes
            )
            max_lots = np.maximum(np.floor(max_lots + ROUNDING_TOLERANCE), 1)
        # An order cannot be sized at a price of 0.
        max_lots[frame["halted"].to_numpy(bool)[rows] | (bars["open"] == 0)] = 0
        is_korean = instrument.market_type.startswith("krx")
        is_limit_up, is_limit_down = liquidity.detect_locked_limits(frame, is_korean)
        bars["max_buy_lots"] = np.where(is_limit_up[rows], 0, max_lots)
        bars["max_sell_lots"] = np.where(is_limit_down[rows], 0, max_lots)
        return cls((instrument,), dates, bars, np.array([float(initial_cash)]), half_spreads[rows])

    @classmethod
    def from_parts(cls, parts: Sequence[MarketData]) -> MarketData:
        """Concatenate single-instrument `parts`, setting each bar's `code` to its part's index."""
        bars = np.concatenate([part.bars for part in parts])
        bars["code"] = np.arange(len(parts)).repeat([len(part.bars) for part in parts])
        return cls(
            tuple(part.instrument for part in parts),
            np.concatenate([part.dates for part in parts]),
            bars,
            np.concatenate([part.initial_cash_by_code for part in parts]),
            np.concatenate([part.half_spreads for part in parts]),
        )

    def slice_rows(self, start_index: int, stop_index: int | None = None) -> MarketData:
        """Return a copy of rows `start_index:stop_index`, so that the other rows can be freed."""
        dates, bars, half_spreads = (
            array[start_index:stop_index].copy()
            for array in (self.dates, self.bars, self.half_spreads)
        )
        return MarketData(self.instruments, dates, bars, self.initial_cash_by_code, half_spreads)

    def copy_with_scaled_costs(self, factor: float) -> MarketData:
        """Return a copy with `factor` times the fee, tax, slippage, market impact and roll cost."""
        bars = self.bars.copy()
        for field_name in ("tax", "purchase_tax", "slippage", "impact", "roll"):
            bars[field_name] *= factor
        instruments = tuple(
            replace(instrument, fee=factor * instrument.fee) for instrument in self.instruments
        )
        return replace(self, instruments=instruments, bars=bars)

    @property
    def instrument(self) -> Instrument:
        return self.instruments[0]

    @property
    def is_long_only(self) -> bool:
        return all(instrument.long_only for instrument in self.instruments)

    @property
    def initial_cash(self) -> float:
        return float(self.initial_cash_by_code[0])

    def get_code_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the index in `instruments` of the bar at each of `row_indices`."""
        return self.bars["code"][row_indices]

    @property
    def open(self) -> np.ndarray:
        return self.bars["open"]

    @property
    def close(self) -> np.ndarray:
        return self.bars["close"]

    def validate_initial_cash(self, price: float, flag: str = "--balance") -> None:
        """Raise a UserError that names `flag` if the initial cash cannot buy one lot at `price`."""
        instrument = self.instrument
        cash_fraction = 1 / instrument.leverage + instrument.fee + (instrument.slippage or 0)
        required_cash = abs(price) * instrument.lot_multiplier * cash_fraction
        if self.initial_cash < required_cash:
            raise UserError(
                f"A balance of {self.initial_cash:,.10g} cannot pay for one lot, which takes about "
                f"{required_cash:,.2f}. Raise {flag}."
            )

    def compute_fill_returns(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the open-to-open return from bar t + 1 to t + 2, for each t in `row_indices`.

        This is the return of a position chosen at the close of bar t.
        """
        entry_prices = self.open[row_indices + 1]
        price_changes = self.open[row_indices + 2] - entry_prices
        return price_changes / np.where(entry_prices == 0, np.inf, np.abs(entry_prices))

    def compute_fill_funding(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the funding that a long position pays out of `compute_fill_returns`."""
        funding_rates, opens, closes = (
            self.bars[name][row_indices + 1] for name in ("funding", "open", "close")
        )
        return funding_rates * abs(closes / np.where(opens == 0, np.inf, opens))
