"""Feature selection for a portfolio, and an estimate of the signal in its training samples."""

import numpy as np

from a3c_trader.agents.panel import Panel
from a3c_trader.preprocessing import PORTFOLIO_FEATURE_COUNT, SLOW_TREND_INDICES
from a3c_trader.training.extended_features import FUNDING_WINDOWS, list_extended_feature_names

MAX_REGRESSION_SAMPLES = 150_000
MIN_T_STATISTIC = 4.0  # in both halves of the training dates
CORRELATED_GROUP_SIZE = 3  # this many correlated derivatives count as one independent sample


def select_portfolio_features(
    panel: Panel, sample_indices: np.ndarray, targets: np.ndarray, is_derivative: bool
) -> tuple[tuple[int, ...], float]:
    """Return the indices of the selected inputs, and the information estimate.

    Every cross-sectional z-score is selected. The estimate is the effective sample count times the
    adjusted R² of a linear forecast of `targets`, which has one next-bar target per element of
    `sample_indices`. If `panel` already has `input_indices`, they are kept.
    """
    valid_indices = np.flatnonzero(~np.isnan(targets))
    subsample = valid_indices[:: len(valid_indices) // MAX_REGRESSION_SAMPLES + 1]
    x = panel.build_inputs(sample_indices[subsample])
    x -= x.mean(0)
    y = targets[subsample]
    y = y - y.mean()
    input_indices = panel.input_indices
    if not input_indices:
        feature_count = len(panel.scaler.mean)
        custom_start = PORTFOLIO_FEATURE_COUNT + len(list_extended_feature_names(is_derivative))
        scaled_indices = [*range(PORTFOLIO_FEATURE_COUNT), *range(custom_start, feature_count)]
        if is_derivative:
            date_indices = panel.date_indices[sample_indices[subsample]]
            # The funding features are the last of the extended ones.
            first_index = custom_start - len(FUNDING_WINDOWS)
            base_indices = [*SLOW_TREND_INDICES, *range(first_index, feature_count)]
            scaled_indices = select_derivative_inputs(
                x[:, :feature_count], y, date_indices, base_indices
            )
        input_indices = (*scaled_indices, *range(feature_count, 2 * feature_count))
        x = x.take(input_indices, 1)
    regressor_count = np.count_nonzero(x.any(0))
    r_squared = 1 - compute_residuals(x, y).var() / max(y.var(), 1e-12) - regressor_count / len(y)
    group_size = CORRELATED_GROUP_SIZE if is_derivative else 1
    return input_indices, max(float(r_squared), 0.0) * len(valid_indices) / group_size


def compute_residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the residuals of a ridge regression of `y` on `x`, with a penalty of 1."""
    gram_matrix = (x.T @ x).astype(float) + np.eye(x.shape[1])
    return y - x @ np.linalg.solve(gram_matrix, x.T @ y).astype(np.float32)


def select_derivative_inputs(
    x: np.ndarray, y: np.ndarray, date_indices: np.ndarray, base_indices: list[int]
) -> list[int]:
    """Return `base_indices`, and the other columns of `x` that predict `y`.

    A few dozen derivatives are too few to fit them all. A column is selected if its partial
    correlation with `y` is significant, with one sign, in both halves of `date_indices`.
    """
    regressors = x[:, base_indices]
    residual_products = compute_residuals(regressors, x) * compute_residuals(regressors, y)[:, None]
    # Instruments are correlated, so the standard errors are clustered by date.
    cluster_indices = np.unique(date_indices, return_inverse=True)[1]
    date_sums = np.transpose(
        [np.bincount(cluster_indices, column) for column in residual_products.T]
    )
    first_half_t, second_half_t = (
        half.sum(0) / np.sqrt(np.square(half).sum(0) + 1e-9)
        for half in np.array_split(date_sums, 2)
    )
    has_same_sign = first_half_t * second_half_t > 0
    is_significant = np.minimum(abs(first_half_t), abs(second_half_t)) > MIN_T_STATISTIC
    return np.union1d(base_indices, np.flatnonzero(has_same_sign & is_significant)).tolist()
