"""The validation of a search space, and its conversion to Optuna distributions."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from a3c_trader.settings import GROUP_BY_OPTION, GROUPS, Settings
from a3c_trader.settings.resolve import get_value_types, parse_values
from a3c_trader.utils import UserError

SPACE_SYNTAX = "a list of choices, or a range such as { low = 0.001, high = 0.01, log = true }"


def is_searchable(name: str, settings: Settings) -> bool:
    """Return whether a search may vary the setting `name`.

    Costs and dates would change the objective. A portfolio's objective scores only its forecasts.
    """
    scope = settings.scope
    groups = [GROUPS[group_name] for group_name in scope.searchable_groups]
    if name in scope.unsearchable_settings:
        return False
    return name in scope.searchable_settings or GROUP_BY_OPTION[name] in groups


def build_search_space(settings: Settings) -> dict[str, BaseDistribution]:
    """Return the config file's [space], or else the default space without explicit settings."""
    space = settings.search.space
    if not space:
        default_space = settings.scope.search_space
        fixed_names = settings.explicit_names.union(settings.list_unused(default_space))
        space = {name: values for name, values in default_space.items() if name not in fixed_names}
        if not space:
            raise UserError(
                "Every setting of the default search space was given. Omit one or more."
            )
    return {name: parse_distribution(name, values, settings) for name, values in space.items()}


def parse_distribution(name: str, values: Any, settings: Settings) -> BaseDistribution:
    """Return the distribution of the setting `name`. `values` is a TOML list or range table."""
    is_range = isinstance(values, Mapping) and values.keys() - {"log"} == {"low", "high"}
    if not (is_range or (isinstance(values, list) and values)):
        raise UserError(f"In [space], {name} must be {SPACE_SYNTAX}.")
    raw_values = [values["low"], values["high"]] if is_range else values
    parsed_items = [parse_values({name: value}).popitem() for value in raw_values]
    canonical_name, _ = parsed_items[0]
    if (
        canonical_name != name
        or not is_searchable(name, settings)
        or get_value_types(name)[1]  # the setting takes several values
        or settings.list_unused([name])
    ):
        raise UserError(f"This search cannot vary {name}. Remove it from [space].")
    parsed_values = [value for _, value in parsed_items]
    for value in parsed_values:
        settings.with_values(**{name: value})  # validates the value's range
    if not is_range:
        return CategoricalDistribution(parsed_values)
    low, high = parsed_values
    try:
        distribution_type = {int: IntDistribution, float: FloatDistribution}[type(low)]
        return distribution_type(low, high, log=bool(values.get("log")))
    except KeyError, ValueError:
        raise UserError(
            f"In [space], the range of {name} must run upward from low, with low > 0 if log = true."
        ) from None
