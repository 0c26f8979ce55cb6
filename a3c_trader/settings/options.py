"""The declaration and the validation of a setting."""

import datetime as dt
import math
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from a3c_trader.utils import UserError, expand_home, format_suggestion, is_valid_unicode

# Settings by name, as flags, keywords and TOML files give them.
type SettingValues = Mapping[str, Any]
type MutableSettingValues = dict[str, Any]


@dataclass(frozen=True)
class Option:
    """The declaration of one setting.

    Attributes:
        bounds: The inclusive range of its value.
        used_by: The runs that read it, as a condition of `is_used`.
        is_common: Whether `--help` lists it.
        is_fixed: Whether it must match a loaded model's value.
        is_inherited: Whether a loaded model supplies it, even if its group is not inherited.
    """

    help: str
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] | None = None
    used_by: str = ""
    is_common: bool = False
    is_fixed: bool = False
    is_inherited: bool = False
    is_path: bool = False


def declare_option(default: Any, help_text: str, **attributes: Any) -> Any:
    """Return the dataclass field of a setting, with the `attributes` of `Option`."""
    metadata = {"option": Option(help_text, **attributes)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


def is_used(condition: str, traits: Set[str]) -> bool:
    """Return whether a run with `traits` meets a `condition` such as "learning DVRL|GRU"."""
    return all(traits & set(alternatives.split("|")) for alternatives in condition.split())


@dataclass(frozen=True)
class SettingGroup:
    """Settings that are used together. `used_by` and `is_inherited` apply to all of them."""

    title: ClassVar[str]  # in --help
    used_by: ClassVar[str] = ""
    is_inherited: ClassVar[bool] = False

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        return {setting.name: setting.metadata["option"] for setting in fields(cls)}

    def __post_init__(self) -> None:
        for name, declaration in self.get_options().items():
            value = getattr(self, name)
            validate_value(name, value, declaration)
            if declaration.is_path and value:
                is_list = isinstance(value, tuple)
                self.set_normalized(
                    name, tuple(map(expand_home, value)) if is_list else expand_home(value)
                )
        self.validate_values()

    def validate_values(self) -> None:
        """Raise UserError for invalid values that the options' bounds and choices allow."""

    def set_normalized(self, name: str, value: Any) -> None:
        """Replace the setting `name` with its normalized `value`, during construction."""
        object.__setattr__(self, name, value)

    def validate_length(self, name: str, count: int) -> None:
        if len(getattr(self, name)) != count:
            raise UserError(f"{name} takes {count} numbers, not {len(getattr(self, name))}.")


def validate_value(name: str, value: Any, declaration: Option) -> None:
    if value is None:
        return
    if (choices := declaration.choices) and value not in choices:
        raise UserError(
            f"--{name} cannot be {value!r}.{format_suggestion(str(value), choices)} "
            f"Choose from: {' '.join(choices)}."
        )
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, float) and not math.isfinite(item):
            raise UserError(f"--{name} must be a finite number, not {item}.")
        if (bounds := declaration.bounds) and not bounds[0] <= item <= bounds[1]:
            raise UserError(f"--{name} must be from {bounds[0]:g} to {bounds[1]:g}, not {item}.")


def validate_text(name: str, text: str, declaration: Option) -> None:
    """Reject empty or undecodable `text`. An unset shell variable must not select the default."""
    if not text.strip() or "\0" in text:
        raise UserError(f"--{name} cannot be {text!r}. Give it a value, or leave it out.")
    if not declaration.is_path and not is_valid_unicode(text):
        raise UserError(f"--{name} {text} is not UTF-8 text. Save your script as UTF-8.")


def is_today(value: object) -> bool:
    return str(value).strip().lower() == "today"


def parse_date(text: str, flag: str) -> dt.date:
    text = text.strip()
    if is_today(text):
        return dt.date.today()
    match = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text) or re.fullmatch(
        r"(\d{4})[-./](\d\d?)[-./](\d\d?)", text
    )
    try:
        if match:
            return dt.date(*map(int, match.groups()))
    except ValueError:
        pass
    raise UserError(f"{flag} {text!r} is not a date. Write it as 20180601, 2018-06-01 or today.")
