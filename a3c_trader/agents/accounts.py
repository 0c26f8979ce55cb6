"""Simulated accounts on the training bars, and their training rewards."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from a3c_trader.agents.types import MAX_NORMALIZED_RETURN, MarketFeatures, SingleTrainingData, Step
from a3c_trader.backtesting.single_queue import assume_positions, compute_market_schedule
from a3c_trader.data.market_data import ROUNDING_TOLERANCE
from a3c_trader.environment import Simulator
from a3c_trader.settings import Settings

MEAN_EPISODE_BARS = 128


class StepOutcome(NamedTuple):
    """The result of one decision per account, measured from its fill to the next fill."""

    net_return: np.ndarray  # the normalized return on equity, after costs
    exposure: np.ndarray  # as a fraction of the maximum exposure


class TrainingAccounts:
    """A batch of `settings.learner.segments` accounts, one per episode.

    With a delay, `simulator` runs on bars that are as much later than its rows, so that a decision
    has its own fill and reward in the same step. An agent observes only `observe_accounts`.
    """

    def __init__(
        self, training_data: SingleTrainingData, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.training_data = training_data
        self.settings = settings
        self.rng = rng
        self.start_rows, self.stop_rows = np.transpose(
            [(rows.start, rows.stop) for rows in training_data.rows]
        )
        initial_rows = self.sample_start_rows(settings.learner.segments, 1)
        market_data = training_data.market_features.market_data
        execution = training_data.market_features.execution
        delay = execution.delay
        fill_data = replace(market_data, bars=market_data.bars[delay:])
        self.simulator = Simulator(fill_data, settings.account, initial_rows)
        # The accounts of the last `delay` steps. The oldest is at the close of the decision's bar.
        self.history = deque((self.simulator.accounts.copy() for _ in range(delay)), delay)
        # NaN lets the action decide.
        self.fixed_lots = np.where(compute_market_schedule(market_data, execution), np.nan, 0.0)

    def restart_accounts(self, mask: np.ndarray, rows: np.ndarray) -> None:
        """Reset the accounts selected by `mask` to the initial cash and no position, at `rows`."""
        self.simulator.restart_accounts(mask, rows)
        for accounts in self.history:
            accounts[mask] = self.simulator.accounts[mask]

    def observe_accounts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the accounts at the decision's close, with their delayed orders as if filled.

        The second result is their account features.
        """
        simulator = self.simulator
        accounts = simulator.accounts
        if self.history:
            accounts = self.history[0].copy()
            accounts["row"] = simulator["row"]
            bars = self.training_data.market_features.market_data.bars[accounts["row"]]
            accounts["close"] = bars["close"]
            assume_positions(accounts, simulator.rules[bars["code"]], simulator["lots"])
        return accounts, simulator.compute_account_features(accounts)

    def sample_start_rows(self, row_count: int, min_step_count: int) -> np.ndarray:
        """Sample `row_count` training rows uniformly from those with `min_step_count` steps left.

        A code with fewer bars than that contributes only its first row.
        """
        candidate_counts = np.maximum(self.stop_rows - self.start_rows - min_step_count + 1, 1)
        code_indices = self.rng.choice(
            len(candidate_counts), row_count, p=candidate_counts / candidate_counts.sum()
        )
        return self.start_rows[code_indices] + self.rng.integers(candidate_counts[code_indices])

    def count_remaining_steps(self) -> np.ndarray:
        """Return each account's number of steps until the end of its code's training bars."""
        rows = self.simulator["row"]
        return self.stop_rows[np.searchsorted(self.start_rows, rows, "right") - 1] - rows

    def step(self, actions: np.ndarray, sizes: np.ndarray) -> StepOutcome:
        """Fill `actions` at the order `sizes`, and advance every account by one bar."""
        simulator = self.simulator
        previous_equity = simulator.compute_next_open_equity()
        if self.history:
            self.history.append(simulator.accounts.copy())
        simulator.step_many(actions[None], sizes[None], self.fixed_lots[simulator["row"]][None])
        equity_change = simulator.compute_next_open_equity() - previous_equity
        equity_return = equity_change / np.maximum(np.abs(previous_equity), ROUNDING_TOLERANCE)
        exposure = simulator["exposure"] / simulator.instrument.leverage
        reward_scale = self.training_data.market_features.compute_reward_scale(simulator["row"])
        return StepOutcome(equity_return / reward_scale, exposure)

    def compute_reward(self, outcome: StepOutcome) -> np.ndarray:
        """Return the training reward for `outcome`, with its return r and exposure e clipped.

        reward = r - (drift - shrunk_drift) * e - risk_aversion * forecast_rms * e^2

        The second term removes the part of the training bars' drift that is attributed to noise.
        """
        selection = self.training_data.feature_selection
        code_indices = self.training_data.market_features.market_data.get_code_indices(
            self.simulator["row"]
        )
        exposure = outcome.exposure.clip(-2, 2)
        excess_drift = (selection.drift - selection.shrunk_drift)[code_indices]
        risk_penalty = self.settings.trader.risk_aversion * selection.forecast_rms * exposure**2
        net_return = outcome.net_return.clip(-MAX_NORMALIZED_RETURN, MAX_NORMALIZED_RETURN)
        return net_return - excess_drift * exposure - risk_penalty


class TradingEpisodes:
    """An adapter from `TrainingAccounts` to the `Episodes` protocol of the recurrent agents."""

    def __init__(self, accounts: TrainingAccounts) -> None:
        self.accounts = accounts
        self.is_done = np.ones(len(accounts.simulator), bool)

    def step(self, actions: np.ndarray, sizes: np.ndarray) -> Step:
        accounts = self.accounts
        episode_count = len(self.is_done)
        training_reward = accounts.compute_reward(accounts.step(actions, sizes)) * ~self.is_done
        if self.is_done.any():
            accounts.restart_accounts(self.is_done, accounts.sample_start_rows(episode_count, 3))
        is_truncated = accounts.rng.random(episode_count) < 1 / MEAN_EPISODE_BARS
        self.is_done = is_truncated | (accounts.count_remaining_steps() <= 1)
        observation, reward = build_observation(
            accounts.training_data.market_features, *accounts.observe_accounts()
        )
        is_terminated = np.zeros(episode_count, bool)
        return Step(observation, reward, training_reward, is_terminated, self.is_done)


def build_observation(
    market_features: MarketFeatures, accounts: np.ndarray, account_features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the observation and the observable reward of each of `accounts`.

    That reward is the return up to the current close. The training reward depends on the next
    open, so observing it would be look-ahead bias.
    """
    rows = accounts["row"]
    reward = accounts["gain"] / market_features.compute_reward_scale(rows)
    observation = np.concatenate([market_features.features[rows], account_features], 1)
    return observation, reward.clip(-MAX_NORMALIZED_RETURN, MAX_NORMALIZED_RETURN)
