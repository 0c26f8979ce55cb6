"""The sizes of derivative positions, from their action values, their covariance and their costs."""

import numpy as np

from a3c_trader.backtesting.fill_rules import compile_kernel
from a3c_trader.backtesting.panel import MAX_MARGIN_FRACTION, TARGET_ANNUAL_VOLATILITY, MarketPanel
from a3c_trader.backtesting.panel_bars import COVARIANCE_WINDOW_BARS
from a3c_trader.backtesting.portfolio_simulator import (
    PortfolioSimulator,
    Targets,
    estimate_cost_rates,
)
from a3c_trader.backtesting.selection_kernel import interpolate_action_values
from a3c_trader.evaluation.metrics import divide_or_zero

HALF_SHRINKAGE_CODE_COUNT = 50  # with this many codes, their estimated correlations are halved
MAX_RISK_RATIO = 2.0  # a position's risk, relative to that of equal, uncorrelated positions
SWEEP_COUNT = 30


def estimate_correlations(panel: MarketPanel, date_index: int, codes: np.ndarray) -> np.ndarray:
    """Return the correlation matrix of `codes` up to `date_index`, shrunk toward the identity."""
    window = slice(date_index + 1, date_index + 1 + COVARIANCE_WINDOW_BARS)
    returns = panel.return_history[codes, window].astype(float)
    shrinkage = HALF_SHRINKAGE_CODE_COUNT / (HALF_SHRINKAGE_CODE_COUNT + len(codes))
    return shrink_correlations(returns @ returns.T, shrinkage)


@compile_kernel
def shrink_correlations(covariances: np.ndarray, shrinkage: float) -> np.ndarray:
    """Return the correlations of `covariances`, times `shrinkage` off the diagonal."""
    scales = np.array([variance**-0.5 if variance else 0.0 for variance in np.diag(covariances)])
    correlations = covariances * np.outer(scales, shrinkage * scales)
    np.fill_diagonal(correlations, 1)
    return correlations


@compile_kernel
def optimize_risks(
    values: np.ndarray,
    correlations: np.ndarray,
    current_risks: np.ndarray,
    trading_costs: np.ndarray,
    holding_costs: np.ndarray,
    bounds: tuple[float, float],
) -> np.ndarray:
    """Return the x within `bounds` that maximizes this, by coordinate descent from the current x:

    values . x - x' correlations x / 2 - trading_costs . |x - current_risks| - holding_costs . |x|
    """
    risks = current_risks.copy()
    gradient = values - (correlations * risks).sum(1)
    for _ in range(SWEEP_COUNT):
        for index in range(len(risks)):
            optimum = risks[index] + gradient[index]
            # Each cost moves the optimum toward its own kink, but not past it.
            current = current_risks[index]
            total_cost = trading_costs[index] + holding_costs[index]
            low_kink, high_kink = min(current, 0.0), max(current, 0.0)
            middle_slope = np.sign(current) * (trading_costs[index] - holding_costs[index])
            risk = min(max(optimum + middle_slope, low_kink), high_kink)
            risk = min(max(risk, optimum - total_cost), optimum + total_cost)
            change = min(max(risk, bounds[0]), bounds[1]) - risks[index]
            if change:
                gradient -= change * correlations[index]
                risks[index] += change
    return risks


def select_sizes(simulator: PortfolioSimulator, action_values: np.ndarray) -> Targets:
    """Select each derivative's size, as a multiple of its weight in the benchmark.

    Without costs or caps, they have the highest expected Sharpe ratio at the target volatility.
    A position without a signal, or that cannot be traded, is kept.
    """
    panel = simulator.panel
    date_index = simulator.date_index
    equity = max(simulator.accounts["equity"][0], 0)
    unit_weights = panel.get_benchmark_weights(date_index)
    cost_rates = estimate_cost_rates(panel, date_index, unit_weights * equity)
    side_values = interpolate_action_values(action_values, cost_rates.sum(0))
    has_shorts = side_values.shape[1] > 1
    values = (side_values[:, 0] - side_values[:, 1]) / 2 if has_shorts else side_values[:, 0]
    lot_values = np.nan_to_num(panel.compute_lot_values(date_index), posinf=0)
    weights = divide_or_zero(simulator.lots[0] * lot_values, equity)
    weights *= panel.get_retainable_mask(date_index)
    is_free = panel.get_tradable_constituents(date_index) & (unit_weights > 0) & ~np.isnan(values)
    if len(codes := np.flatnonzero(is_free)):
        weights[codes] = optimize_weights(
            panel,
            date_index,
            codes,
            values[codes],
            weights[codes],
            cost_rates.mean(0)[codes],
            has_shorts,
        )
    # A position without a benchmark weight is untradable, so only its side matters.
    sizes = np.where(unit_weights > 0, divide_or_zero(weights, unit_weights), np.sign(weights))
    return Targets.from_codes(np.flatnonzero(sizes), sizes[sizes != 0], is_tied=True)


def optimize_weights(
    panel: MarketPanel,
    date_index: int,
    codes: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    cost_rates: np.ndarray,
    has_shorts: bool,
) -> np.ndarray:
    """Return the new `weights` of `codes`, whose long positions are worth `values` per unit."""
    volatility = panel.volatility[date_index, codes]
    if panel.is_market_neutral:
        scaled_betas = panel.compute_betas(date_index)[codes] / volatility
        values = values - volatility * scaled_betas * (
            (values / volatility) @ scaled_betas / (scaled_betas @ scaled_betas)
        )
    correlations = estimate_correlations(panel, date_index, codes)
    scaled_values = values / volatility
    risk_aversion = (scaled_values @ np.linalg.solve(correlations, scaled_values)) ** 0.5
    if not risk_aversion > 0:
        return np.zeros(len(codes))
    risk_scales = volatility * panel.bars_per_year**0.5 / TARGET_ANNUAL_VOLATILITY
    roll_rates = panel.market_data.bars["roll"][panel.bar_indices[date_index, codes]]
    max_risk = MAX_RISK_RATIO / len(codes) ** 0.5
    risks = optimize_risks(
        scaled_values / risk_aversion,
        correlations,
        weights * risk_scales,
        cost_rates / (volatility * risk_aversion),
        roll_rates / (volatility * risk_aversion),
        (-max_risk * has_shorts, max_risk),
    )
    weights = risks / risk_scales
    return weights / max(abs(weights).sum() / (MAX_MARGIN_FRACTION * panel.leverage), 1)
