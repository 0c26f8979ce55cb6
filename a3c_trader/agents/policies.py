"""The baseline policy, and the ensemble of several policies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from a3c_trader.agents.types import MarketFeatures, Policy
from a3c_trader.environment import ACTION_COUNT, BUY, HOLD
from a3c_trader.settings.account import AccountSettings


@dataclass
class BaselinePolicy:
    """An unleveraged long position in each code with a risk premium, and none in other codes."""

    market_features: MarketFeatures
    account_settings: AccountSettings
    has_risk_premium: np.ndarray  # (codes,)
    has_memory: bool = False

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
        settings = self.account_settings
        is_buying = self.has_risk_premium[
            self.market_features.market_data.get_code_indices(accounts["row"])
        ]
        if settings.orders == "increment":
            exposure = account_features[:, 0] * max(settings.leverage, 1)
            is_buying = is_buying & (exposure < 1 - settings.band)
        # The order size is the margin between the two highest probabilities.
        margin = np.where(is_buying, min(1 / settings.leverage, 1), 1)[:, None]
        one_hot_actions = np.eye(ACTION_COUNT)[np.where(is_buying, BUY, HOLD)]
        return margin * one_hot_actions + (1 - margin) / ACTION_COUNT


class EnsemblePolicy:
    """The mean of several policies' probabilities. Disagreement reduces the order size."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self.policies = policies
        self.has_memory = policies[0].has_memory

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray) -> np.ndarray:
        return np.mean([policy(accounts, account_features) for policy in self.policies], 0)


def combine_policies(policies: Sequence[Policy]) -> Policy:
    """Return the ensemble of `policies`, or the policy itself if there is only one."""
    return EnsemblePolicy(policies) if len(policies) > 1 else policies[0]
