"""What one account trades: a single code, or a portfolio. Only this module reads `--portfolio`."""

from dataclasses import dataclass, field

from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.run import MODELS
from a3c_trader.settings.search import CODE_SPACE, PORTFOLIO_SPACE

SCOPE_SETTING = "portfolio"


@dataclass(frozen=True)
class Scope:
    """The rules for settings that differ between single codes and portfolios.

    Attributes:
        name: Its trait in `Option.used`, and its key in the tables of agents and pipelines.
        description: What a model of this scope trades, for messages.
        flag: The flag that selects it.
        values: The settings that select it.
        models: The values of `--model` that it supports.
        combines_codes: Whether several codes form one run, instead of one run each.
        refits_folds: Whether each fold of a walk-forward updates the previous fold's model.
        search_space: The default space of `--mode search`.
        searchable_groups: The groups of settings that a search may vary.
        searchable_settings: Further settings that a search may vary.
        unsearchable_settings: Settings in those groups that cannot move the validation score.
    """

    name: str
    description: str = field(compare=False)
    flag: str = field(compare=False)
    values: SettingValues = field(compare=False)
    models: tuple[str, ...] = field(compare=False)
    combines_codes: bool = field(compare=False)
    refits_folds: bool = field(compare=False)
    search_space: SettingValues = field(compare=False)
    searchable_groups: tuple[str, ...] = field(compare=False)
    searchable_settings: tuple[str, ...] = field(compare=False, default=())
    unsearchable_settings: tuple[str, ...] = field(compare=False, default=())


SINGLE = Scope(
    name="single",
    description="single codes",
    flag="--no_portfolio",
    values={},
    models=MODELS,
    combines_codes=False,
    refits_folds=False,
    search_space=CODE_SPACE,
    searchable_groups=("learner", "network", "trader", "actor_critic", "belief"),
    searchable_settings=("band", "min_order", "max_order", "stop_loss", "take_profit"),
)
PORTFOLIO = Scope(
    name="portfolio",
    description="a portfolio",
    flag="--portfolio",
    values={SCOPE_SETTING: True},
    models=("LSTMDNN", "DNN"),
    combines_codes=True,
    refits_folds=True,
    search_space=PORTFOLIO_SPACE,
    searchable_groups=("learner", "network"),
    unsearchable_settings=("gamma",),  # validation scores the forecasts, not the actor
)


def get_scope(values: SettingValues) -> Scope:
    """Return the scope that the setting `values` select."""
    return PORTFOLIO if values.get(SCOPE_SETTING) else SINGLE
