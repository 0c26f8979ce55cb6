"""Print docs/settings.md from the declarations: `python -m a3c_trader.settings.reference`."""

from collections.abc import Mapping

from a3c_trader.settings import GROUPS
from a3c_trader.settings.agents import (
    MODEL_DEFAULTS,
    PORTFOLIO_DEFAULTS,
    PORTFOLIO_DNN_DEFAULTS,
    TASK_DEFAULTS,
)
from a3c_trader.settings.options import Option, SettingGroup, SettingValues
from a3c_trader.settings.resolve import get_value_types

INTRODUCTION = """# Settings

This page is generated from the declarations in `a3c_trader/settings/`, by `make docs`.

Each setting is a flag (`--lr 0.001`), a key of a `--config` file (`lr = 0.001`) and a keyword of
the [library](library.md) (`lr=0.001`). A switch is turned off with `--no_<name>`. Flags override a
config, which overrides a loaded model's settings, which override the defaults.

**Used by** lists conditions that must all hold. A condition is a mode or a model, or `learning` (a
mode that trains), `loading` (a mode that loads a model), `command` (not the library), `market`
(prices), `task` (a Gymnasium task), `hike` (MountainHike), `single` (one code at a time) or
`portfolio`. What `paper` uses, `trade` does too.
**Model** says whether a loaded model supplies the value (inherited), and whether it
also refuses another (fixed).
"""
HEADER = "Setting", "Meaning", "Default", "Values", "Used by", "Model"
TYPE_NAMES = {bool: "switch", int: "integer", float: "number", str: "text", Mapping: "table"}


def format_value(value: object) -> str:
    if value is None or value == ():
        return ""
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def describe_values(name: str, option: Option) -> str:
    """Return the choices, or else the type and the range, of the setting `name`."""
    if option.choices:
        return ", ".join(f"`{choice}`" for choice in option.choices)
    value_types, is_list = get_value_types(name)
    text = "path" if option.is_path else " or ".join(TYPE_NAMES[kind] for kind in value_types)
    if is_list:
        text = f"list of {text}"
    return "{}, {:.10g} to {:.10g}".format(text, *option.bounds) if option.bounds else text


def format_row(group: type[SettingGroup], name: str, option: Option) -> str:
    conditions = f"{group.used_by} {option.used_by}".split()
    is_inherited = option.is_inherited or group.is_inherited
    fields = [
        f"`{name}`",
        option.help,
        format_value(getattr(group, name, None)),
        describe_values(name, option),
        ", ".join(condition.replace("|", " or ") for condition in conditions),
        "fixed" if option.is_fixed else "inherited" if is_inherited else "",
    ]
    return f"| {' | '.join(fields)} |"


def format_defaults(defaults: SettingValues) -> str:
    return ", ".join(f"`{name}` {format_value(value)}" for name, value in defaults.items())


def build_reference() -> str:
    lines = [INTRODUCTION]
    for group in GROUPS.values():
        lines += [f"## {group.title}\n", f"| {' | '.join(HEADER)} |", "|---" * len(HEADER) + "|"]
        lines += [format_row(group, name, option) for name, option in group.get_options().items()]
        lines.append("")
    lines += ["## Defaults that depend on the model\n", "| Model | Defaults |", "|---|---|"]
    defaults = MODEL_DEFAULTS | {
        "Any, in a portfolio": PORTFOLIO_DEFAULTS,
        "DNN, in a portfolio": PORTFOLIO_DNN_DEFAULTS,
        "Any, on a Gymnasium task": TASK_DEFAULTS,
    }
    lines += [f"| {model} | {format_defaults(values)} |" for model, values in defaults.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(build_reference())
