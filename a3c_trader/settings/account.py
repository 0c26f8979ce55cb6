"""The account, its costs and its orders."""

from dataclasses import dataclass

from a3c_trader.settings.options import SettingGroup, declare_option
from a3c_trader.utils import UserError

MARKETS = (
    *("krx", "krx_etf", "stock", "futures", "perpetual", "spot"),
    *("china", "china_etf", "japan", "japan_etf", "hong_kong", "hong_kong_etf", "london"),
)


@dataclass(frozen=True)
class AccountSettings(SettingGroup):
    title = "Account and costs"
    used_by = "market"
    is_inherited = True

    balance: float | None = declare_option(
        None,
        "starting cash (default: 100 million won, or to suit the market)",
        bounds=(1e-6, 1e15),
        is_common=True,
    )
    market: str | None = declare_option(
        None, "rules and costs (default: from the code)", choices=MARKETS, is_common=True
    )
    fee: float | None = declare_option(
        None, "commission, as a fraction of traded value", bounds=(0, 0.1), is_common=True
    )
    tax: float | None = declare_option(
        None, "tax, as a fraction of each sale", bounds=(0, 0.1), is_common=True
    )
    purchase_tax: float | None = declare_option(
        None, "stamp duty, as a fraction of each purchase", bounds=(0, 0.1)
    )
    currency: str | None = declare_option(
        None, "the currency of all prices (default: from each code)", used_by="portfolio"
    )
    slippage: float | None = declare_option(
        None, "slippage, as a fraction of the price", bounds=(0, 0.1)
    )
    impact: float | None = declare_option(
        None, "scale of the price impact; 0 also lifts the cap on size", bounds=(0, 100)
    )
    borrow: float | None = declare_option(
        None, "annual interest on borrowed cash or shares", bounds=(0, 5)
    )
    leverage: float = declare_option(
        1.0, "largest position / equity", bounds=(0.01, 125), is_common=True
    )
    multiplier: float | None = declare_option(None, "value of one price point", bounds=(1e-9, 1e9))
    lot: float | None = declare_option(None, "smallest quantity traded", bounds=(1e-9, 1e9))
    maintenance: float | None = declare_option(
        None, "equity / position value that triggers liquidation", bounds=(0, 0.9)
    )
    long_only: bool = declare_option(False, "never sell short", is_common=True)
    market_neutral: bool = declare_option(
        False,
        "hold a long and a short side of equal beta-adjusted size",
        is_common=True,
        used_by="portfolio",
    )
    orders: str = declare_option(
        "target",
        "whether actions set a target position or increment it",
        choices=("target", "increment"),
        is_fixed=True,
        used_by="single",
    )
    min_order: float = declare_option(
        0.0, "fraction of equity at probability 0", bounds=(0, 1), used_by="single"
    )
    max_order: float = declare_option(
        1.0, "fraction of equity at probability 1", bounds=(0.001, 1), used_by="single"
    )
    band: float = declare_option(0.1, "no-trade band, as a fraction of the target", bounds=(0, 1))
    stop_loss: float = declare_option(
        0.0,
        "close at this loss, as a fraction of the entry price",
        bounds=(0, 0.99),
        is_common=True,
    )
    take_profit: float = declare_option(
        0.0, "close at this gain, as a fraction of the entry price", bounds=(0, 100), is_common=True
    )

    @property
    def has_stops(self) -> bool:
        return bool(self.stop_loss or self.take_profit)

    def describe_stops(self) -> str:
        stops = {"Stop loss": self.stop_loss, "Take profit": self.take_profit}
        return "".join(f" {name} at {100 * level:.6g}%." for name, level in stops.items() if level)

    def validate_values(self) -> None:
        if self.min_order > self.max_order:
            raise UserError("--min_order is above --max_order. Lower it.")
        if self.market_neutral and self.long_only:
            raise UserError(
                "--market_neutral sells short, which --long_only forbids. "
                "Give --no_market_neutral or --no_long_only."
            )


@dataclass(frozen=True)
class HoldingSettings(SettingGroup):
    title = "Your account"
    used_by = "predict|paper"

    cash: float | None = declare_option(
        None, "your cash (default: --balance)", bounds=(-1e18, 1e18), is_common=True
    )
    position: float = declare_option(
        0.0,
        "your position; negative if short",
        bounds=(-1e18, 1e18),
        is_common=True,
        used_by="single",
    )
    entry_price: float | None = declare_option(
        None, "its average entry price", bounds=(-1e15, 1e15), is_common=True, used_by="single"
    )
    holdings: str | None = declare_option(
        None,
        "file of your positions: code, quantity and entry price, or a broker's export",
        is_common=True,
        is_path=True,
    )

    def validate_values(self) -> None:
        if self.holdings and (self.position or self.entry_price is not None):
            raise UserError(
                "--holdings has your positions. Leave out --position and --entry_price."
            )

    def validate_cash(self) -> None:
        if (self.holdings or self.position) and self.cash is None:
            flag = "--holdings" if self.holdings else "--position"
            raise UserError(f"With {flag}, give --cash too, so that your equity is known.")
