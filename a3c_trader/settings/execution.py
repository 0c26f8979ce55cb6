"""When an account's orders are made and filled, and how much it may trade."""

from dataclasses import dataclass

from a3c_trader.settings.options import SettingGroup, declare_option
from a3c_trader.utils import UserError

WEEKLY = "weekly"
MONTHLY = "monthly"
REBALANCES_PER_YEAR = {WEEKLY: 52, MONTHLY: 12}
MAX_REBALANCE_BARS = 100_000


@dataclass(frozen=True)
class ExecutionSettings(SettingGroup):
    title = "Execution"
    used_by = "market"
    is_inherited = True

    delay: int = declare_option(
        0, "bars between the next open and an order's fill", bounds=(0, 60), is_common=True
    )
    rebalance: float | str = declare_option(
        1, "bars between two sets of orders, or weekly or monthly", is_common=True
    )
    max_turnover: float | None = declare_option(
        None, "most value traded in a year, in multiples of equity", bounds=(0.1, 100_000)
    )

    def validate_values(self) -> None:
        self.set_normalized("rebalance", parse_rebalance(self.rebalance))

    @property
    def is_immediate(self) -> bool:
        """Whether every bar's orders go to the next open, without a turnover budget."""
        return not self.list_flags()

    def estimate_rebalance_bars(self, bars_per_year: float) -> float:
        """Return the mean number of bars between two rebalances, which is at least 1."""
        if isinstance(self.rebalance, str):
            return max(bars_per_year / REBALANCES_PER_YEAR[self.rebalance], 1.0)
        return float(self.rebalance)

    def validate_delay(self, has_training_outcomes: bool) -> None:
        """Raise UserError unless some training decision's outcome lies within the training bars."""
        if not has_training_outcomes:
            raise UserError(f"--delay {self.delay} leaves no training bars. Lower it, or add bars.")

    def list_flags(self) -> list[str]:
        """Return the settings that differ from their defaults, as flags with values."""
        return [
            f"--{name} {value:g}" if isinstance(value, float) else f"--{name} {value}"
            for name, value in vars(self).items()
            if value != getattr(ExecutionSettings, name)
        ]

    def describe_flags(self) -> str:
        """Return a sentence with a leading space on the non-default settings, if there are any."""
        return "" if self.is_immediate else f" Orders follow {' '.join(self.list_flags())}."


def parse_rebalance(value: float | str) -> int | str:
    """Return `value` as WEEKLY, MONTHLY or a whole number of bars."""
    text = str(value).strip().lower().removesuffix(".0")
    if text in REBALANCES_PER_YEAR:
        return text
    if text.isdecimal() and 1 <= float(text) <= MAX_REBALANCE_BARS:
        return int(text)
    raise UserError(
        f"--rebalance takes weekly, monthly or a whole number of bars from 1 to "
        f"{MAX_REBALANCE_BARS:,}, not {text}."
    )


NEXT_OPEN = ExecutionSettings()  # the defaults
