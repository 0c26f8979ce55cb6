"""Rolling statistics on NumPy arrays, because pandas is too slow for thousands of tickers."""

from collections.abc import Callable

import bottleneck
import numpy as np


def shift_values(values: np.ndarray, lag: int = 1, fill_value: float = np.nan) -> np.ndarray:
    """Return `values[t - lag]` for each row t, or `fill_value` if that index is out of range."""
    result = np.empty_like(values)
    copied_count = max(len(values) - abs(lag), 0)
    if lag >= 0:
        result[: len(values) - copied_count] = fill_value
        result[len(values) - copied_count :] = values[:copied_count]
    else:
        result[copied_count:] = fill_value
        result[:copied_count] = values[len(values) - copied_count :]
    return result


def apply_rolling_statistic(
    statistic: Callable[..., np.ndarray], values: np.ndarray, window_size: int
) -> np.ndarray:
    """Apply Bottleneck's `statistic` to the up to `window_size` `values` that end at each row.

    NaN values are ignored.
    """
    values = np.asarray(values, float)
    if not len(values):
        return values.copy()
    return statistic(values, min(window_size, len(values)), min_count=1)


def compute_max(values: np.ndarray, window_size: int) -> np.ndarray:
    return apply_rolling_statistic(bottleneck.move_max, values, window_size)


def compute_min(values: np.ndarray, window_size: int) -> np.ndarray:
    return apply_rolling_statistic(bottleneck.move_min, values, window_size)


def compute_mean(values: np.ndarray, window_size: int) -> np.ndarray:
    return apply_rolling_statistic(bottleneck.move_mean, values, window_size)


def compute_median(values: np.ndarray, window_size: int) -> np.ndarray:
    return apply_rolling_statistic(bottleneck.move_median, values, window_size)
