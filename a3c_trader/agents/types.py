"""The data types and protocols that agents train on. The data can be pickled for a worker.

A normalized return is a return divided by its code's volatility: the standard deviation of one
training bar's return.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, SupportsFloat

import numpy as np
from msgspec import Struct, field

from a3c_trader.data.market_data import MarketData
from a3c_trader.environment import ACCOUNT_FEATURE_COUNT, ACTION_COUNT
from a3c_trader.preprocessing import BASE_FEATURE_COUNT
from a3c_trader.settings.agents import AUTO, FORECAST, REWARD
from a3c_trader.settings.execution import NEXT_OPEN, ExecutionSettings

MAX_ROW_DECAY_FACTOR = 4.5  # limits the decay, so that an unused input's weights can recover
MAX_NORMALIZED_RETURN = 5.0  # clips outliers, so that one crash cannot dominate the loss


class Policy(Protocol):
    """A mapping from account states at a bar's close to action probabilities."""

    # If true, call it exactly once per bar, with the simulator's actual accounts.
    has_memory: bool

    def __call__(self, accounts: np.ndarray, account_features: np.ndarray, /) -> np.ndarray:
        """Return (N, actions) probabilities for N `accounts` and their `account_features`."""


class Spaces(Struct, frozen=True):
    """The observation shape, and the count of discrete actions or continuous action dimensions."""

    observation_shape: tuple[int, ...] = field(
        default=(BASE_FEATURE_COUNT + ACCOUNT_FEATURE_COUNT,), name="observation"
    )
    action_count: int = field(default=ACTION_COUNT, name="actions")
    is_continuous: bool = field(default=False, name="continuous")
    horizon_count: int = field(default=0, name="horizons")  # of a portfolio's forecasts

    @classmethod
    def from_custom_feature_count(cls, custom_feature_count: int) -> Spaces:
        """Return the spaces of a trading agent with `custom_feature_count` extra features."""
        return cls((BASE_FEATURE_COUNT + custom_feature_count + ACCOUNT_FEATURE_COUNT,))

    @property
    def feature_count(self) -> int:
        """The number of market features in an observation, excluding the account features."""
        return self.observation_shape[0] - ACCOUNT_FEATURE_COUNT

    @property
    def is_image(self) -> bool:
        return len(self.observation_shape) == 3


@dataclass(frozen=True)
class MarketFeatures:
    """Market data with the scaled features that an agent observes."""

    market_data: MarketData
    features: np.ndarray  # (bars, features), scaled
    volatility: np.ndarray  # (codes,) standard deviation of a training bar's return
    bar_seconds: float
    is_windowed: bool = False  # see `ModelMetadata.is_windowed`
    execution: ExecutionSettings = NEXT_OPEN  # of training and validation
    has_funding: bool = False  # whether it is among `features`, and so in the returns to learn

    @classmethod
    def concatenate_codes(cls, parts: Sequence[MarketFeatures]) -> MarketFeatures:
        """Concatenate the codes of `parts`, which must have the same `bar_seconds`."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            MarketData.from_parts([part.market_data for part in parts]),
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.volatility for part in parts]),
            parts[0].bar_seconds,
            parts[0].is_windowed,
            parts[0].execution,
            parts[0].has_funding,
        )

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The index of each code's first bar."""
        return np.searchsorted(self.market_data.bars["code"], np.arange(len(self.volatility)))

    def compute_reward_scale(self, rows: np.ndarray) -> np.ndarray:
        """Return volatility * leverage for each of `rows`: the divisor of an account's return."""
        return (
            self.volatility[self.market_data.get_code_indices(rows)]
            * self.market_data.instrument.leverage
        )

    def estimate_fill_cost(self, rows: np.ndarray) -> float:
        """Return the mean of (fee + slippage + both taxes / 2) / volatility over `rows`."""
        bars = self.market_data.bars[rows]
        fees = np.array([instrument.fee for instrument in self.market_data.instruments])
        mean_taxes = (bars["tax"] + bars["purchase_tax"]) / 2
        cost_rates = fees[bars["code"]] + bars["slippage"] + mean_taxes
        return float(np.mean(cost_rates / self.volatility[bars["code"]]))

    def compute_normalized_returns(self, rows: np.ndarray) -> np.ndarray:
        """Return a long position's normalized return after a decision at each of `rows`."""
        returns = self.market_data.compute_fill_returns(rows + self.execution.delay)
        returns /= self.volatility[self.market_data.get_code_indices(rows)]
        return returns - self.compute_normalized_funding(rows)

    def compute_normalized_funding(self, rows: np.ndarray) -> np.ndarray:
        """Return the funding that `compute_normalized_returns` deducts: 0 unless `has_funding`."""
        if not self.has_funding:
            return np.zeros(rows.shape)
        funding = self.market_data.compute_fill_funding(rows + self.execution.delay)
        return funding / self.volatility[self.market_data.get_code_indices(rows)]


@dataclass(frozen=True)
class FeatureSelection:
    """The result of feature selection on the training bars. All returns are normalized."""

    feature_mask: np.ndarray  # (features,) mask of the selected features
    excess_z_score: float  # the largest z-score of any regressor, minus its critical value
    forecast_rms: float  # the root mean square of the predicted return
    drift: np.ndarray  # (codes,) mean return
    shrunk_drift: np.ndarray  # (codes,) mean return, shrunk toward its prior
    targets: np.ndarray  # (bars,) regression targets of the forecast head

    @property
    def has_signal(self) -> bool:
        """Whether any feature passed the significance test."""
        return self.excess_z_score >= 0


@dataclass(frozen=True)
class SingleTrainingData:
    """The training data of an agent that trades one code per account."""

    market_features: MarketFeatures
    rows: tuple[range, ...]  # each code's training bars
    feature_selection: FeatureSelection
    objective: str = FORECAST  # of LSTMDNN and DNN; never AUTO

    def with_objective(self, objective: str) -> SingleTrainingData:
        """Return a copy for `objective`. AUTO selects FORECAST if `has_signal`, else REWARD.

        REWARD trains on all features, so it resets the feature mask.
        """
        if objective == FORECAST or (objective == AUTO and self.feature_selection.has_signal):
            return replace(self, objective=FORECAST)
        selection = replace(
            self.feature_selection, feature_mask=np.ones_like(self.feature_selection.feature_mask)
        )
        return replace(self, feature_selection=selection, objective=REWARD)

    @property
    def spaces(self) -> Spaces:
        return Spaces.from_custom_feature_count(
            self.market_features.features.shape[1] - BASE_FEATURE_COUNT
        )

    @property
    def bar_count(self) -> int:
        return sum(map(len, self.rows))

    @property
    def signal_energy(self) -> float:
        """The sum of squared predicted returns: `bar_count` * `forecast_rms`^2."""
        return self.bar_count * self.feature_selection.forecast_rms**2


@dataclass
class Step:
    """The result of one step in a batch of episodes.

    An episode that is done returns its final observation. It ignores the next action and returns
    a new episode's first observation, like the autoreset of Gymnasium's vector environments.
    """

    observation: np.ndarray
    reward: np.ndarray  # an input of the agent
    training_reward: np.ndarray  # used only in the loss
    is_terminated: np.ndarray
    is_done: np.ndarray  # terminated or truncated


class Episodes(Protocol):
    """A vectorized environment for the recurrent agents. The first step resets every episode."""

    def step(self, actions: np.ndarray, sizes: np.ndarray) -> Step: ...


class TrainingData(Protocol):
    """A `SingleTrainingData`, a `PortfolioTrainingData` or a Gymnasium task."""

    @property
    def spaces(self) -> Spaces: ...


@dataclass
class Update:
    """The result of one rollout, which a worker applies to the global network."""

    gradient: np.ndarray
    statistics: np.ndarray  # the batch's values of batch normalization's moving statistics
    step_count: int
    window_count: int  # distinct input windows
    metrics: dict[str, SupportsFloat]


@dataclass(frozen=True)
class OptimizerSchedule:
    """Per-weight AdamW hyperparameters. The vectors have the length of the gradient."""

    lr_scale: np.ndarray  # multiplies the learning rate
    decay: np.ndarray  # the weight decay rate
    decay_target: np.ndarray  # the value that the weight decays toward
    lr_decay: np.ndarray | float = 0.0  # divides the learning rate by 1 + lr_decay * updates
    warm_up_updates: int = 1  # over which a new network's learning rate rises from 0
    input_rows: np.ndarray | None = None  # (inputs, units) indices of the first layer's weights

    def compute_decay(self, weights: np.ndarray) -> np.ndarray:
        """Return `decay`, with each of `input_rows` scaled by mean(norm^2) / its norm^2.

        The norms are those of the rows of `weights`, and the factor is at most
        `MAX_ROW_DECAY_FACTOR`. This is automatic relevance determination: an input with small
        weights decays faster, so only the inputs with a persistent gradient keep large weights.
        """
        if self.input_rows is None:
            return self.decay
        squared_norms = np.square(weights[self.input_rows]).sum(1, keepdims=True) + 1e-18
        decay = self.decay.copy()
        decay[self.input_rows] *= np.minimum(
            squared_norms.mean() / squared_norms, MAX_ROW_DECAY_FACTOR
        )
        return decay
