"""The splits and cash distributions of cleaned bars, in the units quoted on each date."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

SPLIT_RATIO_TOLERANCE = 1e-4  # a ratio closer to 1 is rounding error in the adjusted close
MAX_DIVIDEND_RATIO = (
    1.1  # an unexplained adjustment from 1 to this is cash, and any other is shares
)

# Each takes effect at a bar's open. Bars omit a column that has only its neutral value.
NEUTRAL_VALUES = {
    "split": 1.0,  # new shares per old share
    "dividend": 0.0,  # cash per old share
    "unlisted": False,  # whether the shares from a bonus or rights issue are not listed yet
}

type ActionKind = Literal["split", "dividend"]
ACTION_KINDS: tuple[ActionKind, ...] = ("split", "dividend")


class CorporateAction(NamedTuple):
    """One action, identified by its ex-date and kind."""

    date: pd.Timestamp
    kind: ActionKind
    value: float


def get_action_column(bars: pd.DataFrame, name: str) -> np.ndarray:
    """Return the column `name` of `bars`, or its neutral value for each bar if it is absent."""
    return bars[name].to_numpy() if name in bars else np.full(len(bars), NEUTRAL_VALUES[name])


def drop_neutral_columns(actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the columns in `actions` that are not neutral throughout."""
    return {
        name: values for name, values in actions.items() if (values != NEUTRAL_VALUES[name]).any()
    }


def list_corporate_actions(bars: pd.DataFrame) -> list[CorporateAction]:
    """Return the splits and dividends of `bars`, sorted by date."""
    actions = []
    for kind in ACTION_KINDS:
        values = get_action_column(bars, kind)
        actions += [
            CorporateAction(bars.index[row_index], kind, float(values[row_index]))
            for row_index in np.flatnonzero(values != NEUTRAL_VALUES[kind])
        ]
    return sorted(actions)
