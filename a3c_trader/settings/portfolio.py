"""The settings of a portfolio: one account over many codes."""

from dataclasses import dataclass
from pathlib import Path

from a3c_trader.settings.options import SettingGroup, declare_option

MAX_DEFAULT_POSITION_COUNT = 50
DERIVATIVE_LEVERAGE = 10.0  # a cap: the positions are sized by their risk
BINANCE_LIQUID_COUNT = 100
UNIVERSE_DEFAULTS = {"binance": {"liquid": BINANCE_LIQUID_COUNT}}


@dataclass(frozen=True)
class PortfolioSettings(SettingGroup):
    title = "Portfolios"
    used_by = "market"
    is_inherited = True

    portfolio: bool = declare_option(
        False, "one model and one account over all the codes", is_common=True, is_fixed=True
    )
    members: str | None = declare_option(
        None,
        "file of the members by date (default: the --liquid codes)",
        is_common=True,
        is_path=True,
        used_by="portfolio",
    )
    members_end: str | None = declare_option(
        None,
        "whether a membership includes its end date (default: from the file)",
        choices=("inclusive", "exclusive"),
        used_by="portfolio",
    )
    liquid: int = declare_option(
        500,
        f"members, by trailing traded value ({BINANCE_LIQUID_COUNT} with --universe binance)",
        bounds=(1, 20_000),
        is_common=True,
        used_by="portfolio",
    )
    exclude: tuple[str, ...] = declare_option(
        (),
        "codes, or files of codes, that may not be bought",
        is_common=True,
        is_path=True,
        used_by="portfolio",
    )
    min_price: float | None = declare_option(
        None,
        "lowest quoted price at which a code may be bought",
        bounds=(0, 1e12),
        is_common=True,
        used_by="portfolio",
    )
    standard_exclusions: bool = declare_option(
        True,
        "on marcap, leave out SPACs, preferred shares, administrative issues and liquidations",
        used_by="portfolio",
    )
    instruments: str | None = declare_option(
        None,
        "file of each code's market, multiplier, lot, costs or currency",
        is_common=True,
        is_path=True,
        used_by="portfolio",
    )
    positions: int | None = declare_option(
        None,
        f"shares held at once (default {MAX_DEFAULT_POSITION_COUNT}, or a fifth of the members)",
        bounds=(1, 20_000),
        is_common=True,
        used_by="portfolio",
    )
    members_per_position: int = declare_option(
        5, "members for each of the default --positions", bounds=(1, 20_000), used_by="portfolio"
    )
    benchmark: str | None = declare_option(
        None,
        "code or price file of an index fund to compare with, for one code too",
        is_common=True,
        is_path=True,
        used_by="learning|test|monkey|paper",
    )

    def validate_values(self) -> None:
        self.set_normalized("exclude", tuple(map(resolve_code_or_file, self.exclude)))
        self.set_normalized("benchmark", self.benchmark and resolve_code_or_file(self.benchmark))

    def compute_position_count(self, constituent_count: int) -> int:
        """Return the number of stocks to hold, which is from 1 to `constituent_count`."""
        default_count = round(constituent_count / self.members_per_position)
        target_count = self.positions or min(default_count, MAX_DEFAULT_POSITION_COUNT)
        return max(min(target_count, constituent_count), 1)


def resolve_code_or_file(text: str) -> str:
    """Return the absolute path of `text` if it is a file, so that a saved model finds it again."""
    return str(Path(text).absolute()) if Path(text).is_file() else text
