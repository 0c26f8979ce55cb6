"""Construction of a single code's `MarketData`, and checks on its costs and custom columns."""

import logging
from collections.abc import Sequence

import numpy as np

from a3c_trader.data.initial_cash import (
    estimate_lot_value_and_depth,
    get_default_cash,
    scale_initial_cash,
)
from a3c_trader.data.instruments import DEFAULT_SLIPPAGE, choose_instrument
from a3c_trader.data.market_data import MarketData
from a3c_trader.data.prices import Prices
from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.evaluation.lookahead import detect_lookahead
from a3c_trader.preprocessing import read_lagged_columns
from a3c_trader.settings import Settings
from a3c_trader.settings.account import AccountSettings
from a3c_trader.settings.data import InputSettings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

CALENDAR_BARS = 500  # the minimum window for estimating the number of bars per year


def build_market_data(
    prices: Prices,
    settings: AccountSettings,
    first_test_row: int,
    base_cash: float | None = None,
) -> MarketData:
    """Return the market data of `prices`.

    Without `--balance`, the initial cash is `base_cash` scaled to the lot value and market depth
    before `first_test_row`.
    """
    instrument = choose_instrument(prices.code, prices.market, settings)
    base_cash = base_cash or get_default_cash(prices.code, prices.market)
    prior_bars = prices.bars.iloc[: max(first_test_row, 1)]
    initial_cash = settings.balance or scale_initial_cash(
        *estimate_lot_value_and_depth(prior_bars, instrument), base_cash
    )
    return MarketData.from_bars(prices.bars.iloc[: prices.rows.stop], instrument, initial_cash)


def describe_carry(price_series: Sequence[Prices]) -> str:
    """Return the sentences on the funding and assumed carry of `price_series`, if they have any."""
    description = ""
    if any(prices.market == "perpetual" for prices in price_series):
        description += " Funding is charged."
    if any("assumed_carry" in prices.bars for prices in price_series):
        description += (
            " Longs and shorts both pay an assumed rate for missing funding or unknown rolls."
        )
    return description


def log_costs(prices: Prices, market_data: MarketData, settings: Settings) -> None:
    instrument = market_data.instrument
    summary = instrument.format_summary() + settings.account.describe_stops()
    summary += describe_carry([prices]) + settings.execution.describe_flags()
    log.info(f"{summary} The balance is {market_data.initial_cash:,.10g}.")
    slippage = market_data.bars["slippage"][prices.rows.start :]
    if instrument.slippage is None and (has_spread := slippage > DEFAULT_SLIPPAGE).any():
        log.info(
            f"{has_spread.mean():.0%} of the bars show a spread or a tick, of about "
            f"{2 * np.median(slippage[has_spread]):.2%}, and their fills pay half of it."
        )


def estimate_fill_volatility(market_data: MarketData, rows: range) -> float:
    """Return the standard deviation of the winsorized fill-to-fill returns on `rows`."""
    returns = market_data.compute_fill_returns(np.arange(rows.start, rows.stop - 2))
    # Without winsorizing, one outlier, such as a negative oil price, would dominate the estimate.
    return max(float(returns.clip(*np.quantile(returns, [0.002, 0.998])).std()), 1e-6)


def log_unused_columns(prices: Prices, settings: InputSettings) -> None:
    if unused_columns := prices.custom_columns.list_unused_columns(settings.features):
        log.warning(
            f"Unused columns of {prices.code}: {format_code_list(unused_columns)}. "
            "--features can name them."
        )


def validate_no_lookahead(prices: Prices, settings: InputSettings, rows: range) -> None:
    """Raise a `UserError` if a custom column of `prices` shows look-ahead bias on `rows`."""
    for name, values in read_lagged_columns(prices, settings).items():
        if description := detect_lookahead(values.to_numpy(), prices.bars, rows):
            raise UserError(
                f"The column {name} {description}, which indicates look-ahead "
                "bias. Remove it from --features, or set --feature_lag to its publication delay "
                "in bars."
            )
