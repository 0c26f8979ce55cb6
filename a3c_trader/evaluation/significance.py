"""The market timing test, bootstrap confidence intervals and multiple-testing corrections."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.metrics import (
    compute_sharpe_from_moments,
    compute_sharpe_ratio,
    divide_or_zero,
    stack_moments,
)
from a3c_trader.evaluation.types import (
    HELD,
    IN_SAMPLE,
    NEVER_TRADED,
    NO_EVIDENCE,
    ONE_SIDED,
    SIGNIFICANCE_LEVEL,
    SKILL,
    TRADED,
    Metrics,
    SharpeDifference,
    Significance,
)

SIGN_FLIP_COUNT = 4000
MAX_TEST_TERMS = 2048
MIXTURE_PRIOR_BARS = 30.0  # gives the anytime-valid test its highest power near 250 bars
RESAMPLE_COUNT = 1000
MAX_BOOTSTRAP_UNITS = 4096  # a longer series is aggregated into this many blocks of adjacent bars
MIN_HOLD_EXPOSURE_RATIO = 0.8  # of the 1st to the 99th percentile, for the pattern HELD


class HoldoutStatus(NamedTuple):
    """The properties of the tested bars and the strategy that the significance test depends on.

    Attributes:
        is_out_of_sample: Whether the bars are out of sample. In-sample bars get no p-value.
        test_count: The number of tests on these bars, for Bonferroni's correction.
        is_random: Whether the strategy is the random baseline.
    """

    is_out_of_sample: bool = True
    test_count: int = 1
    is_random: bool = False


def compute_timing_terms(
    exposure: np.ndarray, returns: np.ndarray, half_spread: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the per-bar terms of the timing test statistic.

        (exposure - running mean) * (return - running mean) - half_spread * |exposure change|

    `returns[t]` is the fill-to-fill return on `exposure[t]`. Both means use only these bars: with
    earlier history, any exposure that rose during a bull market would count as timing.
    `half_spread` offsets the bid-ask bounce, which is predictable but not tradable.
    """
    counts = np.arange(1, len(exposure) + 1)
    previous_mean_return = (returns.cumsum() - returns) / np.maximum(counts - 1, 1)
    terms = (exposure - exposure.cumsum() / counts) * (returns - previous_mean_return)
    return terms - half_spread * np.abs(np.diff(exposure, prepend=exposure[:1]))


def compute_timing_p_value(terms: np.ndarray) -> float:
    """Return the one-sided p-value of a sign-flip permutation test on the sum of `terms`.

    Uniform flips cannot resolve a p-value below 1 / SIGN_FLIP_COUNT, which an experiment with many
    runs needs. The signs are therefore importance-sampled, with an exponential tilt toward the
    observed sum.
    """
    if len(terms) > MAX_TEST_TERMS:
        # Under the null hypothesis, sums of adjacent terms are symmetric too.
        terms = np.add.reduceat(terms, np.arange(MAX_TEST_TERMS) * len(terms) // MAX_TEST_TERMS)
    if not terms.any():
        return 1.0
    terms = terms / np.sqrt(np.square(terms).sum())
    magnitudes = np.abs(terms)
    observed_sum = terms.sum()
    tilt = 0.0
    for _ in range(12):  # Newton's method for the tilt whose expected sum is observed_sum
        mean_signs = np.tanh(tilt * magnitudes)
        derivative = max(magnitudes**2 @ (1 - mean_signs**2), 1e-9)
        tilt = max(tilt + (observed_sum - magnitudes @ mean_signs) / derivative, 0.0)
    uniforms = np.random.default_rng(0).random((SIGN_FLIP_COUNT, len(terms)), np.float32)
    is_positive = uniforms < (1 + np.tanh(tilt * magnitudes)) / 2
    sums = 2 * np.einsum("ft,t->f", is_positive, magnitudes) - magnitudes.sum()
    log_cosh = (np.logaddexp(tilt * magnitudes, -tilt * magnitudes) - np.log(2)).sum()
    weights = np.exp(log_cosh - tilt * sums[sums >= observed_sum - 1e-9])
    return float(np.clip(weights.sum() / SIGN_FLIP_COUNT, 1e-300, 1))


def compute_anytime_p_value(terms: np.ndarray) -> float:
    """Return an anytime-valid p-value: testing after every bar keeps the false positive rate.

    It is 1 / M, for Robbins's one-sided mixture martingale. With S the sum of the scaled `terms`,
    P = MIXTURE_PRIOR_BARS, and V the sum of their squares plus P:

        M = 2 * sqrt(P / V) * exp(S^2 / 2V) * Phi(S / sqrt(V))
    """
    terms = terms[terms != 0]
    scaled_terms = terms / np.sqrt(np.square(terms).cumsum() / np.arange(1, len(terms) + 1))
    variance = float(scaled_terms @ scaled_terms) + MIXTURE_PRIOR_BARS
    z_score = max(float(scaled_terms.sum()), 0.0) / variance**0.5
    scale = 2 * (MIXTURE_PRIOR_BARS / variance) ** 0.5 * NormalDist().cdf(z_score)
    return float(np.clip(np.exp(-(z_score**2) / 2) / scale, 1e-300, 1))


def classify_position_pattern(exposure: np.ndarray) -> str:
    """Classify `exposure` from its first nonzero value: NEVER_TRADED, TRADED, HELD or ONE_SIDED."""
    exposure = exposure[np.argmax(exposure != 0) :]
    if not exposure.any():
        return NEVER_TRADED
    if (exposure * exposure[0] <= 0).any():
        return TRADED
    lower_quantile, upper_quantile = np.quantile(np.abs(exposure), [0.01, 0.99])
    return HELD if lower_quantile > MIN_HOLD_EXPOSURE_RATIO * upper_quantile else ONE_SIDED


def classify_significance(
    p_value: float | None, profit: float, position_pattern: str, is_random: bool
) -> str:
    """Return SKILL if `p_value` is significant and `profit` is positive, else NO_EVIDENCE.

    Return IN_SAMPLE if `p_value` is None.
    """
    if p_value is None:
        return IN_SAMPLE
    # A significant random baseline is a false positive. The exposure of buy-and-hold varies with
    # the price, which is not market timing.
    if is_random or position_pattern in (NEVER_TRADED, HELD):
        return NO_EVIDENCE
    return SKILL if p_value < SIGNIFICANCE_LEVEL and profit > 0 else NO_EVIDENCE


def build_significance(
    dates: pd.DatetimeIndex,
    uncorrected_p_value: float | None,
    profit: float,
    position_pattern: str,
    status: HoldoutStatus,
) -> Significance:
    """Correct `uncorrected_p_value` for `status.test_count`, and derive the verdict."""
    p_value = apply_bonferroni_correction(uncorrected_p_value, status.test_count)
    return Significance(
        first_date=format_timestamp(dates[0]),
        last_date=format_timestamp(dates[-1]),
        p_value=p_value,
        verdict=classify_significance(p_value, profit, position_pattern, status.is_random),
        position_pattern=position_pattern,
        uncorrected_p_value=uncorrected_p_value,
        test_count=status.test_count,
        is_random=status.is_random,
    )


def apply_bonferroni_correction(p_value: float | None, test_count: int) -> float | None:
    return None if p_value is None else min(p_value * test_count, 1.0)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's correction, which bounds the family-wise error rate.

    For the ascending p(1) ... p(n), the corrected p(i) is max over j <= i of (n - j + 1) * p(j).
    """
    order = np.argsort(p_values)
    corrected_p_values = np.empty(len(order))
    scaled_p_values = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    corrected_p_values[order] = np.minimum(np.maximum.accumulate(scaled_p_values), 1.0)
    return corrected_p_values.tolist()


def resample_rows(row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `row_count` indices from Politis and Romano's stationary bootstrap.

    The blocks have random lengths and start rows. The `arch` package implements this too, but
    importing it takes a fifth of the run time of --mode test.
    """
    block_starts = np.flatnonzero(rng.random(row_count) < row_count ** (-1 / 3))
    block_bounds = np.concatenate(([0], block_starts, [row_count]))
    block_lengths = block_bounds[1:] - block_bounds[:-1]
    offsets = rng.integers(row_count, size=len(block_lengths)).repeat(block_lengths)
    return (np.arange(row_count) + offsets) % row_count


@lru_cache(maxsize=2)  # the evaluations of a run, and often of a batch, have equal lengths
def count_bootstrap_draws(unit_count: int, resample_count: int) -> np.ndarray:
    """Return how often each resample draws each unit: (`resample_count`, `unit_count`)."""
    rng = np.random.default_rng(0)
    resamples = (resample_rows(unit_count, rng) for _ in range(resample_count))
    counts = np.array([np.bincount(rows, minlength=unit_count) for rows in resamples], np.uint16)
    counts.flags.writeable = False
    return counts


def bootstrap_sharpe(returns: np.ndarray, bars_per_year: float) -> np.ndarray:
    """Return the Sharpe ratio of each column of `returns` per resample: (resamples, columns).

    All columns use the same resampled dates, so the ratios are paired.
    """
    unit_count = min(len(returns), MAX_BOOTSTRAP_UNITS)
    unit_starts = np.arange(unit_count) * len(returns) // unit_count
    moment_sums = np.add.reduceat(stack_moments(returns), unit_starts, axis=1)
    draw_counts = count_bootstrap_draws(unit_count, RESAMPLE_COUNT).astype(float)
    return compute_sharpe_from_moments(draw_counts @ moment_sums, bars_per_year)


def compute_confidence_interval(samples: np.ndarray) -> list[float]:
    """Return the two-sided percentile interval of the bootstrap `samples`."""
    return np.quantile(samples, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]).tolist()


def add_sharpe_intervals(
    metrics: Metrics, benchmark: Metrics, returns: np.ndarray, bars_per_year: float
) -> SharpeDifference:
    """Set the intervals of `metrics` and `benchmark` from their `returns` of shape (bars, 2).

    Return the difference of their Sharpe ratios.
    """
    samples = bootstrap_sharpe(returns, bars_per_year)
    metrics.sharpe_interval = compute_confidence_interval(samples[:, 0])
    benchmark.sharpe_interval = compute_confidence_interval(samples[:, 1])
    difference = metrics.sharpe - benchmark.sharpe
    return SharpeDifference(difference, compute_confidence_interval(samples[:, 0] - samples[:, 1]))


def compute_residual_returns(returns: np.ndarray, benchmark_returns: np.ndarray) -> np.ndarray:
    """Return `returns - beta * benchmark_returns`, with beta estimated by least squares."""
    centered_returns = benchmark_returns - benchmark_returns.mean()
    beta = divide_or_zero(centered_returns @ returns, centered_returns @ centered_returns)
    return returns - beta * benchmark_returns


def compute_deflated_sharpe(returns: np.ndarray, trial_sharpes: Sequence[float]) -> float:
    """Return Bailey and Lopez de Prado's deflated Sharpe ratio of the best trial's `returns`.

    It is the probability that the true Sharpe ratio exceeds the expected maximum of
    `trial_sharpes` under the null hypothesis. The ratios are per bar, not annualised.
    """
    from scipy import stats

    if returns.std() < 1e-12:
        return 0.0
    trial_count = len(trial_sharpes)
    best_sharpe = float(compute_sharpe_ratio(returns, 1))
    expected_max = 0.0
    if trial_count > 1:
        lower_z, upper_z = stats.norm.ppf([1 - 1 / trial_count, 1 - 1 / (trial_count * np.e)])
        # Correlated trials understate the sampling error, so it is the lower bound.
        sharpe_std = max(float(np.std(trial_sharpes, ddof=1)), len(returns) ** -0.5)
        expected_max = sharpe_std * ((1 - np.euler_gamma) * lower_z + np.euler_gamma * upper_z)
    skewness = stats.skew(returns)
    kurtosis = stats.kurtosis(returns, fisher=False)
    variance_factor = 1 - skewness * best_sharpe + (kurtosis - 1) / 4 * best_sharpe**2
    variance = variance_factor / (len(returns) - 1)
    return float(stats.norm.cdf((best_sharpe - expected_max) / np.sqrt(max(variance, 1e-18))))
