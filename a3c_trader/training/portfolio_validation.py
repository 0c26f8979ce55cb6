"""Validation of a portfolio's networks: by their forecasts, and by their account after costs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from a3c_trader.agents.panel import SCORE_HORIZON_INDEX, QuantizedInputs
from a3c_trader.backtesting.allocation import build_actor_strategy
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_ledger import simulate_portfolio
from a3c_trader.backtesting.signals import build_signals, predict_ensemble_outputs
from a3c_trader.evaluation.metrics import compute_returns, compute_sharpe_ratio
from a3c_trader.training.metadata import ModelMetadata
from a3c_trader.training.panel_dataset import PanelDataset, subtract_date_means
from a3c_trader.training.validation import Score

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent

MAX_SIMULATED_BARS = 750  # the last validation bars, which the account trades
MAX_FORECAST_SAMPLES = 100_000  # unless the simulated bars have more
BLOCK_BARS = 10  # consecutive dates, whose overlapping returns count as one observation
COST_MULTIPLIERS = (0.7, 1.0, 1.5, 2.2, 3.3, 5.0, 10.0)  # those that are simulated
CANDIDATE_COST_MULTIPLIERS = np.geomspace(COST_MULTIPLIERS[0], COST_MULTIPLIERS[-1], 29).round(2)
PRIOR_COST_MULTIPLIER = 1.5  # which usually earns most, as slow signals weaken out of sample
UNDELAYED_STOCK_COST_MULTIPLIER = 1.0  # the prior where the steadier one-bar signal can be traded
PRIOR_WEIGHT = 3.0  # of the squared log distance from a prior, in variances of the net score
STOCK_MARGIN = 1.5  # the standard errors by which the forecasts' score must exceed 0
MIN_SIGNAL_FRACTION = 0.1
COMMON_WEIGHTS = (1.0, 0.0, 3.0)  # the first is the default
COMMON_WEIGHT_MARGIN = 0.5  # the standard errors by which another must exceed it
# The account pays this multiple of its costs, so of two level policies the slower one scores more.
VALIDATION_COST_FACTOR = 4 / 3


class PortfolioValidator:
    """Scores networks on the validation `rows`, of which `market_panel` has the last."""

    def __init__(
        self,
        dataset: PanelDataset,
        inputs: QuantizedInputs,
        forward_returns: np.ndarray,
        rows: range,
        market_panel: MarketPanel,
        metadata: ModelMetadata,
    ) -> None:
        self.dataset = dataset
        self.inputs = inputs
        self.market_panel = market_panel
        self.metadata = structs.replace(metadata, cost_multiplier=1.0, common_weight=1.0)
        sample_count = max(len(dataset.select_samples(rows)), 1)
        row_count = max(MAX_FORECAST_SAMPLES * len(rows) // sample_count, MAX_SIMULATED_BARS)
        self.samples = dataset.select_samples(rows[-row_count:])
        self.forward_returns = forward_returns[self.samples, SCORE_HORIZON_INDEX]
        self.has_outcomes = not np.isnan(self.forward_returns).all()
        self.fill_panel = market_panel.copy_with_scaled_costs(VALIDATION_COST_FACTOR)
        is_hedged = market_panel.universe.is_derivative or market_panel.is_market_neutral
        self.benchmark_returns = 0 if is_hedged else market_panel.compute_benchmark_returns()
        self.prior_multiplier = PRIOR_COST_MULTIPLIER
        if not (market_panel.universe.is_derivative or market_panel.execution.delay):
            self.prior_multiplier = UNDELAYED_STOCK_COST_MULTIPLIER

    def predict_outputs(self, agents: Sequence[Agent]) -> np.ndarray:
        return predict_ensemble_outputs(
            agents, self.dataset, self.inputs, self.samples, self.metadata
        )

    def build_action_values(self, outputs: np.ndarray, common_weight: float = 1.0) -> np.ndarray:
        """Return the action values on `market_panel`, from the `outputs` for `samples`."""
        dataset = self.dataset
        rows = self.market_panel.rows
        outputs = outputs[dataset.date_indices[self.samples] + dataset.first_row >= rows.start]
        metadata = structs.replace(self.metadata, common_weight=common_weight)
        return build_signals(self.market_panel, rows, dataset, outputs, metadata).action_values

    def score_agents(self, agents: Sequence[Agent], _is_windowed: bool) -> Score:
        """Return the score of the forecasts of `agents`, with the net score of their account."""
        outputs = self.predict_outputs(agents)
        net_score = self.score_account(self.build_action_values(outputs), self.prior_multiplier)
        scores = [self.score_forecasts(outputs[:, 0], is_cross_sectional=True)]
        if self.market_panel.universe.is_derivative:
            scores.append(self.score_forecasts(outputs[:, 0], is_cross_sectional=False))
        best_score = max(scores, key=lambda score: score.value / max(score.standard_error, 1e-12))
        return best_score._replace(net_score=net_score)

    def score_forecasts(self, scores: np.ndarray, is_cross_sectional: bool) -> Score:
        """Return the correlation of `scores` with the forward returns.

        It is far less noisy than an account's return, so it decides whether there is a signal.
        """
        has_outcome = ~np.isnan(self.forward_returns)
        scores = scores[has_outcome]
        sample_dates = self.dataset.date_indices[self.samples[has_outcome]]
        date_indices = np.unique(sample_dates, return_inverse=True)[1]
        if is_cross_sectional:
            scores = subtract_date_means(scores, date_indices)
        normalizer = max(float(np.sqrt(np.mean(scores**2))), 1e-9) * len(scores)
        products = scores * self.forward_returns[has_outcome]
        block_sums = np.bincount(date_indices // BLOCK_BARS, products) / normalizer
        # Without the squared mean, a single block would have a standard error of 0.
        variance = len(block_sums) * block_sums.var() + block_sums.mean() ** 2
        return Score(float(block_sums.sum()), float(variance**0.5))

    def score_account(self, action_values: np.ndarray, cost_multiplier: float) -> Score:
        """Return the information ratio after costs, or with short positions the Sharpe ratio."""
        panel = self.market_panel
        strategy = build_actor_strategy(
            panel, action_values / cost_multiplier, varies_sizes=self.metadata.has_extended_features
        )
        simulation = simulate_portfolio(panel, strategy, fill_panel=self.fill_panel)
        returns = compute_returns(simulation.accounts["equity"][:, 0]) - self.benchmark_returns
        ratio = float(compute_sharpe_ratio(returns, panel.bars_per_year))
        return Score(ratio, (panel.bars_per_year / max(len(returns), 1)) ** 0.5)

    def calibrate_allocation(
        self, agents: Sequence[Agent], metadata: ModelMetadata
    ) -> ModelMetadata:
        """Return `metadata` with the common weight and cost multiplier of the best net score."""
        outputs = self.predict_outputs(agents)
        common_weight = COMMON_WEIGHTS[0]
        if self.market_panel.universe.is_derivative and metadata.has_extended_features:
            common_weight = select_common_weight(
                [
                    self.score_account(
                        self.build_action_values(outputs, weight), self.prior_multiplier
                    )
                    for weight in COMMON_WEIGHTS
                ]
            )
        action_values = self.build_action_values(outputs, common_weight)
        scores = [self.score_account(action_values, factor) for factor in COST_MULTIPLIERS]
        prior_multiplier = self.prior_multiplier
        # A few derivatives give validation too little statistical power for this shrinkage.
        if not self.market_panel.universe.is_derivative:
            forecast_score = self.score_forecasts(outputs[:, 0], is_cross_sectional=True)
            prior_multiplier /= estimate_signal_fraction(forecast_score)
        cost_multiplier = select_cost_multiplier(scores, prior_multiplier)
        return structs.replace(
            metadata, common_weight=common_weight, cost_multiplier=cost_multiplier
        )


def select_common_weight(scores: Sequence[Score]) -> float:
    """Return the one of `COMMON_WEIGHTS` with the highest of `scores`, favouring the first."""
    values = [score.value for score in scores]
    values[0] += COMMON_WEIGHT_MARGIN * scores[0].standard_error
    return COMMON_WEIGHTS[int(np.argmax(values))]


def estimate_signal_fraction(score: Score) -> float:
    """Return the James-Stein factor of forecasts with `score`, which is lowest at the fallback."""
    noise_ratio = STOCK_MARGIN * score.standard_error / max(score.value, 1e-9)
    return max(1 - noise_ratio**2, MIN_SIGNAL_FRACTION)


def select_cost_multiplier(scores: Sequence[Score], prior_multiplier: float) -> float:
    """Return the cost multiplier m that maximizes this, given the `scores` of `COST_MULTIPLIERS`:

        parabola(log m) - PRIOR_WEIGHT * standard_error^2 * log(m / prior_multiplier)^2

    One backtest is noisy, so the parabola smooths `scores`, and a short one counts for less.
    """
    parabola = np.polyfit(np.log(COST_MULTIPLIERS), [score.value for score in scores], 2)
    logarithms = np.log(CANDIDATE_COST_MULTIPLIERS)
    penalty_weight = PRIOR_WEIGHT * scores[0].standard_error ** 2
    penalties = penalty_weight * (logarithms - np.log(prior_multiplier)) ** 2
    return float(
        CANDIDATE_COST_MULTIPLIERS[np.argmax(np.polyval(parabola, logarithms) - penalties)]
    )
