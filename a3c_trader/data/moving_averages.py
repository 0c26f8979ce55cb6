"""Compiled moving averages. On one ticker of thousands, pandas spends most of its time on setup."""

import numpy as np
from numba import njit

compile_average = njit(cache=True, nogil=True, error_model="numpy")


@compile_average
def compute_exponential_mean(values: np.ndarray, span: int, min_count: int) -> np.ndarray:
    """Return `pandas.Series(values).ewm(span=span, min_periods=min_count).mean()`."""
    retention = 1 - 2 / (span + 1)
    means = np.full(len(values), np.nan)
    mean = weight = 0.0
    count = 0
    for index, value in enumerate(values):
        weight *= retention
        if np.isfinite(value):
            weight += 1
            mean += (value - mean) / weight
            count += 1
        if count >= min_count:
            means[index] = mean
    return means


@compile_average
def compute_mean_and_std(values: np.ndarray, window_size: int) -> np.ndarray:
    """Return the mean and the sample standard deviation of each full window, as (2, values)."""
    result = np.full((2, len(values)), np.nan)
    for index in range(window_size - 1, len(values)):
        # Deviations from the last value make a constant window's deviation exactly 0.
        total = squared_total = 0.0
        for value in values[index + 1 - window_size : index]:
            total += value - values[index]
            squared_total += (value - values[index]) ** 2
        result[0, index] = values[index] + total / window_size
        result[1, index] = np.sqrt((squared_total - total**2 / window_size) / (window_size - 1))
    return result
