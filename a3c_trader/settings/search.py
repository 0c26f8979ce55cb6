"""The settings of the hyperparameter search, and its default spaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from a3c_trader.settings.options import SettingGroup, declare_option

# A setting's choices, or its range.
FORECAST_SPACE: dict[str, object] = {
    "lr": {"low": 0.001, "high": 0.01, "log": True},
    "anchoring": {"low": 1.0, "high": 25.0, "log": True},
    "n_steps": [5, 10, 20, 40],
}
PORTFOLIO_SPACE = FORECAST_SPACE | {"n_steps": [5, 10, 20], "dropout": [0.0, 0.1, 0.3]}
CODE_SPACE = FORECAST_SPACE | {
    "risk_aversion": {"low": 0.1, "high": 1.0},
    "entropy_weight": {"low": 0.03, "high": 1.0, "log": True},
    "gamma": [0.8, 0.95, 0.98],
    "band": [0.05, 0.1, 0.3],
}


@dataclass(frozen=True)
class SearchSettings(SettingGroup):
    title = "Searching"
    used_by = "search"

    trials: int = declare_option(
        20, "settings to try on validation bars", bounds=(2, 2000), is_common=True
    )
    space: Mapping[str, Any] = declare_option({}, "the settings to vary, and how (config only)")
