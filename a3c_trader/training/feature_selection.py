"""Forward feature selection on the training bars, and shrinkage of their mean return.

A network can overfit a few thousand bars through any input. So it receives only the features that
pass a significance test with a Bonferroni correction. All returns are normalized.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from a3c_trader.agents.types import MAX_NORMALIZED_RETURN, FeatureSelection, MarketFeatures
from a3c_trader.preprocessing import BASE_FEATURE_COUNT

FAMILY_WISE_ERROR_RATE = 0.05
WINDOW_LENGTHS = (1, 3, 6)  # in bars, of a regressor's rolling sums, because effects may persist
MAX_LAG_COUNT = 40
MAX_REGRESSOR_COUNT = 6
MAX_INTERACTION_FEATURES = 32
MAX_MATRIX_ELEMENTS = 8_000_000  # a family's regressor count times its row count
MIN_RELATIVE_Z_SCORE = 0.87  # as a fraction of the best regressor's z-score
RESIDUAL_WEIGHT = 0.25  # in the forecast targets; the residual is mostly noise
MIN_PROXY_CORRELATION = 0.5
TAIL_THRESHOLD = 1.3  # in standard deviations
STOCK_PRIOR_SHARPE_RATIO = 0.35  # the prior annual Sharpe ratio of stocks
PRIOR_WEIGHT_YEARS = 25.0  # of bars have the same weight as the prior

TRANSFORMS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "linear": lambda values, _: values,
    "absolute": lambda values, _: np.abs(values),
    "upper_tail": lambda values, _: values > TAIL_THRESHOLD,
    "lower_tail": lambda values, _: values < -TAIL_THRESHOLD,
    "product": lambda left, right: left.clip(-2, 2) * right.clip(-2, 2),
}


class Regressor(NamedTuple):
    """One of `TRANSFORMS`, applied to two features. A unary one has the same index twice."""

    transform_name: str
    first_index: int
    second_index: int


class CandidateSet(NamedTuple):
    """The rolling sums of one family of regressors, for one window length."""

    regressors: list[Regressor]
    rolling_sums: np.ndarray  # (the latest bars, regressors)
    critical_value: float
    window_length: int


def select_features(
    market_features: MarketFeatures,
    row_ranges: Sequence[range],
    lag_count: int,
    prior_sharpe_ratios: np.ndarray,
    bars_per_year: float,
    has_memory: bool = True,
) -> FeatureSelection:
    """Select the features that predict the next return, and estimate each code's drift.

    Args:
        market_features: The bars and scaled features of all codes.
        row_ranges: Each code's training rows.
        lag_count: The number of lags to test, up to `MAX_LAG_COUNT`.
        prior_sharpe_ratios: (codes,) annual Sharpe ratios, toward which the drift is shrunk.
        bars_per_year: Converts those ratios and `PRIOR_WEIGHT_YEARS` to bars.
        has_memory: Whether the network can read a lagged regressor. If not, the features that
            correlate with the fitted values are selected too.
    """
    rows = np.concatenate([np.arange(row_range.start, row_range.stop) for row_range in row_ranges])
    code_indices = market_features.market_data.get_code_indices(rows)
    returns = market_features.compute_normalized_returns(rows)
    returns = returns.clip(-MAX_NORMALIZED_RETURN, MAX_NORMALIZED_RETURN)
    code_count = len(prior_sharpe_ratios)
    bar_counts = np.bincount(code_indices, minlength=code_count)
    drift = np.bincount(code_indices, returns, code_count) / np.maximum(bar_counts, 1)
    data_weights = bar_counts / (bar_counts + PRIOR_WEIGHT_YEARS * bars_per_year)
    shrunk_drift = (
        data_weights * drift + (1 - data_weights) * prior_sharpe_ratios / bars_per_year**0.5
    )
    # Funding is not noise, so its mean is restored in full.
    funding = market_features.compute_normalized_funding(rows)
    funding = funding.clip(-MAX_NORMALIZED_RETURN, MAX_NORMALIZED_RETURN)
    mean_funding = np.bincount(code_indices, funding, code_count) / np.maximum(bar_counts, 1)
    shrunk_drift -= (1 - data_weights) * mean_funding
    centered_returns = returns - drift[code_indices]
    # Returns on the same date are correlated across codes, which inflates a z-score's variance.
    date_indices = np.unique(market_features.market_data.dates[rows], return_inverse=True)[1]
    date_sums = np.bincount(date_indices, centered_returns)
    variance_ratio = date_sums @ date_sums / (centered_returns @ centered_returns + 1e-12)
    variance_inflation = max(float(variance_ratio), 1.0)
    features = market_features.features[rows]
    feature_mask, excess_z_score, fitted_values = run_forward_selection(
        features, centered_returns, min(lag_count, MAX_LAG_COUNT), variance_inflation
    )
    if not has_memory:
        feature_mask = feature_mask | find_proxies(features, fitted_values)
    targets = np.zeros(len(market_features.features), np.float32)
    targets[rows] = fitted_values + RESIDUAL_WEIGHT * (centered_returns - fitted_values)
    forecast_rms = float(np.hypot(fitted_values.std(), shrunk_drift.mean()))
    return FeatureSelection(
        feature_mask, excess_z_score, forecast_rms, drift, shrunk_drift, targets
    )


def find_proxies(features: np.ndarray, fitted_values: np.ndarray) -> np.ndarray:
    """Return a mask of the `features` (bars, features) that correlate with `fitted_values`."""
    centered_values = (fitted_values - fitted_values.mean()).astype(np.float32)
    covariances = centered_values @ features / len(features)
    return np.abs(covariances) > MIN_PROXY_CORRELATION * fitted_values.std() * features.std(0)


def build_regressor_families(feature_count: int) -> list[list[Regressor]]:
    """Return the regressors of `feature_count` features, in separately tested families.

    The families are the 24 features, any custom or funding ones, and the nonlinear transforms.
    """
    linear = [Regressor("linear", index, index) for index in range(feature_count)]
    nonlinear = [
        Regressor(transform_name, index, index)
        for transform_name in ("absolute", "upper_tail", "lower_tail")
        for index in range(feature_count)
    ]
    index_pairs = combinations(range(min(feature_count, MAX_INTERACTION_FEATURES)), 2)
    interactions = [Regressor("product", *index_pair) for index_pair in index_pairs]
    families = (linear[:BASE_FEATURE_COUNT], linear[BASE_FEATURE_COUNT:], nonlinear + interactions)
    return [family for family in families if family]


def evaluate_regressors(regressors: Sequence[Regressor], features: np.ndarray) -> np.ndarray:
    """Return the (bars, regressors) values of `regressors` on `features` (bars, features)."""
    columns = np.ascontiguousarray(features.T)
    values = [
        TRANSFORMS[transform_name](columns[first_index], columns[second_index])
        for transform_name, first_index, second_index in regressors
    ]
    return np.array(values, np.float32).T


def compute_rolling_sums(values: np.ndarray, window_length: int) -> np.ndarray:
    """Return the sums of `values` over the last `window_length` rows, with each column centered."""
    sums = values.copy()
    for lag in range(1, window_length):
        sums[lag:] += values[:-lag]
    sums -= sums.mean(0)
    return sums


def build_candidate_sets(features: np.ndarray, lag_count: int) -> list[CandidateSet]:
    """Evaluate every family of regressors on `features`, for each of `WINDOW_LENGTHS`.

    A family's critical value is corrected for its regressors, windows and `lag_count` lags.
    """
    candidate_sets = []
    for family in build_regressor_families(features.shape[1]):
        test_count = len(family) * len(WINDOW_LENGTHS) * lag_count
        critical_value = -NormalDist().inv_cdf(FAMILY_WISE_ERROR_RATE / 2 / test_count)
        values = evaluate_regressors(family, features[-MAX_MATRIX_ELEMENTS // len(family) :])
        candidate_sets += [
            CandidateSet(family, compute_rolling_sums(values, length), critical_value, length)
            for length in WINDOW_LENGTHS
        ]
    return candidate_sets


def compute_z_scores(
    shifted_residuals: np.ndarray, regressor_values: np.ndarray, variance_inflation: float
) -> np.ndarray:
    """Compute the heteroskedasticity-robust z-score of each regressor at each lag.

        z = |sum(x * y)| / sqrt(variance_inflation * sum(x^2 * y^2))

    Args:
        shifted_residuals: y, (lags, bars). Row k is shifted k bars earlier.
        regressor_values: x, (the latest bars, regressors).
        variance_inflation: The correction for correlated rows.

    Returns:
        z, (lags, regressors).
    """
    residuals = shifted_residuals[:, -len(regressor_values) :]
    variances = variance_inflation * (residuals**2 @ regressor_values**2)
    return np.abs(residuals @ regressor_values) / np.sqrt(variances + 1e-12)


def run_forward_selection(
    features: np.ndarray, returns: np.ndarray, lag_count: int, variance_inflation: float = 1.0
) -> tuple[np.ndarray, float, np.ndarray]:
    """Add the most significant regressor to a least-squares fit, until none is significant.

    Args:
        features: (bars, features).
        returns: (bars,), with a mean of 0.
        lag_count: The number of lags to test, from 0.
        variance_inflation: See `compute_z_scores`.

    Returns:
        A mask of the selected features, or of all if none is significant; the largest excess of a
        z-score over its critical value; and the fitted values, (bars,).
    """
    candidate_sets = build_candidate_sets(features, lag_count)
    feature_mask = np.zeros(features.shape[1], bool)
    residuals = returns
    excess_z_score = -np.inf
    design_columns: list[np.ndarray] = []
    while len(design_columns) < MAX_REGRESSOR_COUNT:
        shifted_residuals = np.stack(
            [np.pad(residuals[lag:], (0, lag)) for lag in range(lag_count)]
        ).astype(np.float32)
        z_scores_by_set = [
            compute_z_scores(shifted_residuals, candidates.rolling_sums, variance_inflation)
            for candidates in candidate_sets
        ]
        excess_by_set = [
            z_scores.max() - candidates.critical_value
            for z_scores, candidates in zip(z_scores_by_set, candidate_sets, strict=True)
        ]
        best_set_index = int(np.argmax(excess_by_set))
        regressors, _, critical_value, window_length = candidate_sets[best_set_index]
        z_scores = z_scores_by_set[best_set_index]
        excess_z_score = max(excess_z_score, float(excess_by_set[best_set_index]))
        if z_scores.max() < critical_value:
            break
        # Among collinear features, noise decides which scores highest, so select the near-ties too.
        threshold = max(MIN_RELATIVE_Z_SCORE * z_scores.max(), critical_value)
        for index in np.flatnonzero(z_scores.max(0) >= threshold):
            feature_mask[[regressors[index].first_index, regressors[index].second_index]] = True
        lag, best_index = np.unravel_index(z_scores.argmax(), z_scores.shape)
        best_values = evaluate_regressors([regressors[best_index]], features)
        column = compute_rolling_sums(best_values, window_length)[: len(returns) - lag, 0]
        design_columns.append(np.pad(column, (int(lag), 0)))
        design_matrix = np.transpose(design_columns)
        coefficients = np.linalg.lstsq(design_matrix, returns, rcond=None)[0]
        residuals = returns - design_matrix @ coefficients
    return feature_mask if design_columns else ~feature_mask, excess_z_score, returns - residuals
