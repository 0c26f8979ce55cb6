"""The one resolver of flags, keywords and TOML files into setting values, and its inverse."""

import datetime as dt
import logging
import numbers
import os
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from a3c_trader.migrations import migrate_settings, validate_not_retired
from a3c_trader.settings import GROUPS, OPTIONS, Settings
from a3c_trader.settings.data import DATE_SETTINGS
from a3c_trader.settings.options import MutableSettingValues, SettingValues
from a3c_trader.utils import UserError, expand_home, format_suggestion, is_valid_unicode, read_text

log = logging.getLogger("a3c_trader")

STANDARD_CONFIGS = Path(__file__).resolve().parent / "configs"
ALIASES = {"num_frames": "steps"}
# They belong to one invocation. A saved file must never be enough to send an order.
INVOCATION_SETTINGS = ("name", "home", "resume", "stop_file", "submit", "live")
ESCAPED_PATH_PREFIX = "bytes:"  # starts a path that is not UTF-8, which TOML cannot hold as it is
TYPES = {k: v for group in GROUPS.values() for k, v in typing.get_type_hints(group).items()}
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Mapping: "a table",
}


def get_value_types(name: str) -> tuple[tuple[type, ...], bool]:
    """Return the types that the setting `name` accepts, and whether it takes a list."""
    hint = TYPES[name]
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is tuple:
        return arguments[:1], True
    if origin is types.UnionType:
        return tuple(kind for kind in arguments if kind is not types.NoneType), False
    return (origin or hint,), False


def find_config(name: str) -> Path:
    """Return the path of the file or the standard config called `name`."""
    standard = {path.stem: path for path in STANDARD_CONFIGS.glob("*.toml")}
    path = Path(expand_home(name))
    if path.is_file():
        return path
    if path.stem in standard and path.parent in (Path(), Path("configs")):
        return standard[path.stem]
    names = ", ".join(sorted(standard))
    raise UserError(f"There is no config {name or repr(name)}. The standard ones: {names}.")


def read_config(path: Path) -> MutableSettingValues:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path.name} is not valid TOML: {error}. Text needs quotes; paths take single ones."
        ) from None
    table = migrate_settings(table)
    if "steps" in table and "num_frames" in table:
        raise UserError(f"{path.name} sets steps and num_frames, which are one setting. Keep one.")
    try:
        return parse_values(table)
    except UserError as error:
        raise UserError(f"{path.name}: {error}") from None


def parse_values(table: SettingValues) -> MutableSettingValues:
    """Validate the names in `table`, from a file or from keywords, and convert its values."""
    values = {}
    for key, value in table.items():
        name = ALIASES.get(key, key)
        if key.startswith("no_") and TYPES.get(key[3:]) is bool:
            name = key.removeprefix("no_")
            value = not convert_value(name, value, (bool,))
        validate_not_retired(name)
        if name not in OPTIONS:
            hint = format_suggestion(key, [*OPTIONS, *ALIASES]) or " --help_all lists them."
            raise UserError(f"There is no setting '{key}'.{hint}")
        value_types, is_list = get_value_types(name)
        if is_list and value is not None:
            is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
            items = value if is_iterable else [value]
            values[name] = tuple(convert_value(key, item, value_types) for item in items)
        elif value is not None:
            values[name] = convert_value(key, value, value_types)
    return values


def convert_value(key: str, value: Any, value_types: tuple[type, ...]) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, dt.datetime):
        value = value.date()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if key in DATE_SETTINGS and (isinstance(value, dt.date) or (is_number and value > 10_000)):
        return str(value)
    if (
        isinstance(value, str)
        and value.startswith(ESCAPED_PATH_PREFIX)
        and OPTIONS[ALIASES.get(key, key)].is_path
    ):
        return os.fsdecode(unquote_to_bytes(value.removeprefix(ESCAPED_PATH_PREFIX)))
    if is_number and float in value_types:
        return float(value)
    if is_number and int in value_types and float(value).is_integer():
        return int(value)
    if not is_number and isinstance(value, value_types) and int not in value_types:
        return value.upper() if key == "model" and isinstance(value, str) else value
    raise UserError(
        f"'{key}' must be {' or '.join(map(TYPE_DESCRIPTIONS.__getitem__, value_types))}, not "
        f"{value!r}."
    )


def resolve_flags(flags: SettingValues) -> MutableSettingValues:
    """Return the parsed `flags`, merged over the config file that they name, if any."""
    flags = dict(flags)
    given = read_config(find_config(os.fspath(flags.pop("config")))) if "config" in flags else {}
    # Every saved config lists this default, which does not say that an account is empty.
    if given.get("position") == 0:
        del given["position"]
    # A budget or a market among the flags replaces the config's, in whichever form it is.
    for alternatives in (("steps", "max_seconds"), ("code", "data", "universe", "codes_file")):
        if any(name in flags for name in alternatives):
            given = {name: value for name, value in given.items() if name not in alternatives}
    return given | parse_values(flags)


def warn_unused_flags(settings: Settings, flags: Iterable[str], is_command: bool = True) -> None:
    """Log those of `flags` that the run with `settings` does not read."""
    if unused := settings.list_unused(set(flags), is_command):
        run = settings.run
        subject = f"{run.mode} with {run.model}" if settings.mode.runs_model else run.mode
        if settings.scope.combines_codes:
            subject += f" on {settings.scope.description}"
        if settings.task.name:
            subject += f" on {settings.task.name}"
        log.warning(f"Not used by {subject}: {' '.join(f'--{name}' for name in unused)}")


def export_values(settings: Settings) -> MutableSettingValues:
    """Return `settings` as plain data with absolute paths, without `INVOCATION_SETTINGS`."""
    values = {k: v for k, v in settings.get_values().items() if k not in INVOCATION_SETTINGS}
    values["data"] = tuple(map(make_absolute, settings.source.data))
    for name in ("funding", "members", "instruments", "holdings"):
        values[name] = values[name] and make_absolute(values[name])
    file, _, attribute = (settings.task.entry_point or "").rpartition(":")
    if file.endswith(".py"):
        values["entry_point"] = f"{make_absolute(file)}:{attribute}"
    return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}


def make_absolute(path: str) -> str:
    return str(Path(path).absolute())


def escape_path(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(escape_path, value))
    has_surrogates = isinstance(value, str) and not is_valid_unicode(value)
    return ESCAPED_PATH_PREFIX + quote(os.fsencode(value)) if has_surrogates else value


def to_toml(settings: Settings) -> str:
    import tomli_w

    values = {name: escape_path(value) for name, value in export_values(settings).items()}
    unset = "".join(
        f"# {name} is not set\n" for name, value in values.items() if value in (None, [])
    )
    return unset + "\n" + tomli_w.dumps({k: v for k, v in values.items() if v not in (None, [])})
