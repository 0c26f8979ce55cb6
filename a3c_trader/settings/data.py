"""The settings of price sources and custom features."""

import datetime as dt
import re
from dataclasses import dataclass

from a3c_trader.settings.options import SettingGroup, declare_option, is_today, parse_date
from a3c_trader.settings.run import validate_name
from a3c_trader.utils import UserError

INTERVALS = ("1m", "2m", "5m", "15m", "30m", "60m", "90m", "1h", "4h", "1d", "1wk", "1mo")
UNIVERSES = ("krx", "binance")
SOURCE_SETTINGS = ("code", "data", "universe")  # together they say where the prices come from
DEFAULT_CODE = "005380"
DEFAULT_START = "2018-06-01"
DEFAULT_END = "2022-12-20"
DATE_SETTINGS = ("start_date", "end_date", "holdout")
DEFAULT_HOLDOUT = 0.2
MAX_CUSTOM_FEATURES = 200


@dataclass(frozen=True)
class SourceSettings(SettingGroup):
    title = "Prices"
    used_by = "market"

    code: tuple[str, ...] = declare_option(
        (),
        f"codes (default {DEFAULT_CODE}); NASDAQ, SP500 and SIMULATED work offline",
        is_common=True,
    )
    data: tuple[str, ...] = declare_option(
        (), "price files, such as CSV, xlsx or Parquet", is_common=True, is_path=True
    )
    universe: str | None = declare_option(
        None, "a whole market to download, as a --portfolio", choices=UNIVERSES, is_common=True
    )
    start_date: str | None = declare_option(
        None, f"first date (default {DEFAULT_START}, or a file's first)", is_common=True
    )
    end_date: str | None = declare_option(
        None, f"last date or 'today' (default {DEFAULT_END}, or a file's last)", is_common=True
    )
    holdout: float | str = declare_option(
        DEFAULT_HOLDOUT,
        "held-out fraction, or its first date",
        is_common=True,
        is_inherited=True,
        used_by="learning|test|monkey",
    )
    interval: str = declare_option(
        "1d", "bar size of a download", choices=INTERVALS, is_inherited=True
    )
    split: tuple[str, ...] = declare_option((), "splits as DATE:RATIO[:CODE]; 1 is a real move")
    adjusted: bool = declare_option(False, "the prices are adjusted, so every gap is a real move")
    date_order: str | None = declare_option(
        None, "order of an ambiguous date's parts", choices=("dmy", "mdy", "ymd")
    )
    decimal: str | None = declare_option(
        None, "decimal mark of an ambiguous file", choices=("point", "comma")
    )
    exchange: str = declare_option(
        "binance", "ccxt's name of the exchange for coins", is_inherited=True
    )
    calendar: str | None = declare_option(
        None, "the exchange's sessions, such as XKRX (default: from the code)", is_inherited=True
    )
    funding: str | None = declare_option(
        None, "file of a perpetual's funding rates", is_path=True, is_inherited=True
    )

    def validate_values(self) -> None:
        for name in ("start_date", "end_date"):
            if (text := getattr(self, name)) is not None:
                self.set_normalized(name, parse_date(text, f"--{name}").isoformat())
        self.set_normalized("calendar", self.calendar and self.calendar.upper())
        self.set_normalized("holdout", parse_holdout(self.holdout))
        for split in self.split:
            parse_split(split)
        for code in self.code:
            validate_name(code)
        if self.universe and self.data:
            raise UserError("--universe and --data are two sources of prices. Leave one out.")
        if self.start_date and self.end_date and self.start_date > self.end_date:
            raise UserError(
                f"--start_date {self.start_date} is after --end_date {self.end_date}. Swap them."
            )

    @property
    def has_code_filter(self) -> bool:
        """Whether --code selects among the codes of the source, rather than naming each file."""
        has_source = self.data or self.universe
        return bool(has_source and self.code) and len(self.data) != len(self.code)


@dataclass(frozen=True)
class InputSettings(SettingGroup):
    title = "Custom features"
    used_by = "market learning|test|predict|paper|data"
    is_inherited = True

    features: tuple[str, ...] = declare_option(
        (), "further columns of the file to use as features", is_common=True, is_fixed=True
    )
    feature_lag: int = declare_option(
        0,
        "bars after its date at which such a value is known",
        bounds=(0, 1000),
        is_common=True,
        is_fixed=True,
    )

    def validate_values(self) -> None:
        if len(self.features) > MAX_CUSTOM_FEATURES:
            raise UserError(
                f"--features takes at most {MAX_CUSTOM_FEATURES} columns. Choose fewer."
            )
        self.set_normalized("features", tuple(dict.fromkeys(self.features)))


def parse_holdout(value: float | str) -> float | str:
    """Return `value` as a fraction from 0 to 0.9, or as an ISO date."""
    if is_today(value) or re.fullmatch(r"\d{4}[-./]?\d\d?[-./]\d\d?|\d{8}", str(value)):
        return parse_date(str(value), "--holdout").isoformat()
    try:
        if 0 <= float(value) <= 0.9:
            return float(value)
    except ValueError:
        pass
    raise UserError(
        f"--holdout takes a fraction from 0 to 0.9 or a date like 20210101, not {value}."
    )


def parse_split(text: str) -> tuple[dt.date, float, str]:
    """Parse `text` as DATE:RATIO or DATE:RATIO:CODE. The code is empty if it is omitted."""
    date, ratio, code = [*text.split(":", 2), "", ""][:3]
    match = re.fullmatch(r"(\d*\.?\d+)(?:/([1-9]\d*))?", ratio)
    if not match or not 1e-6 <= (value := float(match[1]) / float(match[2] or 1)) <= 1e6:
        raise UserError(
            f"--split takes DATE:RATIO, such as 2018-05-04:50 or 2018-05-04:1/30, not {text!r}."
        )
    return parse_date(date, "--split"), value, code
