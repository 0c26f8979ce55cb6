"""Feature importance by ablation: the change in a policy when a feature is set to its mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.agents.types import MarketFeatures, Policy
from a3c_trader.environment import ACCOUNT_DTYPE, Simulator
from a3c_trader.evaluation.types import Evaluation
from a3c_trader.settings.account import AccountSettings

MAX_ABLATION_BARS = 400  # the last bars of the backtest
ABLATION_WARM_UP_BARS = 400  # before those, to cover the longest recurrent context
MIN_IMPORTANCE = 0.01  # in probability; a smaller total importance is negligible


def compute_feature_importance(
    build_policy: Callable[[MarketFeatures, np.ndarray], Policy],
    market_features: MarketFeatures,
    ledger: pd.DataFrame,
    account_settings: AccountSettings,
) -> np.ndarray:
    """Return the mean total variation distance of the policy with each feature at its mean.

    The last element is for all features at their means. The account states come from `ledger`.
    The ablated copies of `market_features` are evaluated in one batch, as separate codes.
    """
    ledger = ledger.iloc[-MAX_ABLATION_BARS:]
    feature_count = market_features.features.shape[1]
    accounts = np.zeros(len(ledger), ACCOUNT_DTYPE)
    for name in ACCOUNT_DTYPE.names or ():
        accounts[name] = ledger[name]
    simulator = Simulator(market_features.market_data, account_settings, accounts["row"][:1])
    account_features = simulator.compute_account_features(accounts, market_features.is_windowed)
    first_row = max(int(accounts["row"][0]) - ABLATION_WARM_UP_BARS, 0)
    market_data = market_features.market_data.slice_rows(first_row, int(accounts["row"][-1]) + 1)
    features = market_features.features[first_row:][: len(market_data.bars)]
    # Two unmasked copies measure the sampling noise of a policy with a particle filter.
    masks = np.vstack(
        [np.ones((2, feature_count)), 1 - np.eye(feature_count), np.zeros(feature_count)]
    ).astype(np.float32)
    ablated_features = MarketFeatures.concatenate_codes(
        [
            replace(market_features, market_data=market_data, features=features * mask)
            for mask in masks
        ]
    )
    accounts = accounts[None].repeat(len(masks), 0)
    accounts["row"] += ablated_features.first_rows[:, None] - first_row
    account_features = account_features[None].repeat(len(masks), 0)
    policy = build_policy(ablated_features, accounts["row"].ravel().astype(int))
    if policy.has_memory:
        probabilities = np.stack(
            [
                policy(accounts[:, bar_index], account_features[:, bar_index])
                for bar_index in range(len(ledger))
            ],
            1,
        )
    else:
        probabilities = policy(accounts.ravel(), np.concatenate(account_features))
        probabilities = probabilities.reshape(*accounts.shape, -1)
    distances = abs(probabilities[1:] - probabilities[0]).sum(2).mean(1) / 2
    return np.maximum(distances[1:] - distances[0], 0)


class FeatureImportance(NamedTuple):
    """The importance of each feature in descending order, and whether all are negligible."""

    values: dict[str, float]
    is_negligible: bool

    def update_evaluation(self, evaluation: Evaluation) -> None:
        evaluation.feature_importance = self.values
        evaluation.ignores_features = self.is_negligible


def rank_features(names: Sequence[str], importances: np.ndarray) -> FeatureImportance:
    """Rank the features `names`. The last of `importances` is that of all features together."""
    order = np.argsort(-importances[:-1], kind="stable")
    values = {
        names[index]: round(float(importances[index]), 4)
        for index in order
        if importances[index] >= 5e-5
    }
    return FeatureImportance(values, bool(importances[-1] < MIN_IMPORTANCE))
