"""The compiled search for the stocks with the highest priorities, net of their covariance."""

import numpy as np
from numba import njit

from a3c_trader.backtesting.fill_rules import compile_kernel

# A sum is vectorized only if its terms may be reordered, and its indices are not checked.
compile_reduction = njit(cache=True, nogil=True, fastmath={"reassoc"})


@compile_reduction
def _compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return float(total)


@compile_reduction
def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(first)):
        difference = first[index] - second[index]
        total += difference * difference
    return float(total)


@compile_reduction
def _add_scaled(totals: np.ndarray, values: np.ndarray, scale: float) -> None:
    for index in range(len(totals)):
        totals[index] += np.float32(scale) * values[index]


@compile_kernel
def interpolate_action_values(
    action_values: np.ndarray, round_trip_costs: np.ndarray
) -> np.ndarray:
    """Interpolate `action_values` linearly at `round_trip_costs`, to shape (codes, sides)."""
    code_count, row_count, level_count = action_values.shape
    side_values = np.empty((code_count, row_count - 1))
    for code in range(code_count):
        table = action_values[code]
        for row in range(1, row_count):
            change = 0.0
            for level in range(level_count - 1):
                cost_step = table[0, level + 1] - table[0, level]
                weight = (round_trip_costs[code] - table[0, level]) / cost_step
                weight = 0.0 if weight < 0 else 1.0 if weight > 1 else weight
                change += weight * (table[row, level + 1] - table[row, level])
            side_values[code, row - 1] = table[row, 0] + change
    return side_values


@compile_kernel
def search_selection(
    return_history: np.ndarray,
    start: int,
    stop: int,
    codes: np.ndarray,
    priorities: np.ndarray,
    is_selected: np.ndarray,
    slot_count: int,
    median_penalty: float,
) -> None:
    """Change `is_selected` to `slot_count` of `codes`, by one addition, removal or swap at a time.

    It ends when no swap improves the selection. Each code changes at most once.

    Args:
        return_history: (all codes, dates), whose dates from `start` to `stop` give the covariances.
        start: The first index of those dates.
        stop: The index after their last.
        codes: The candidates' rows in `return_history`, more than `slot_count`.
        priorities: Each candidate's value before its risk.
        is_selected: Whether each candidate is held.
        slot_count: The number of positions to select.
        median_penalty: The penalty on the median variance of the demeaned returns.
    """
    means = np.zeros(stop - start, np.float32)
    for code in codes:
        _add_scaled(means, return_history[code, start:stop], 1 / len(codes))
    variances = np.empty(len(codes))
    portfolio_returns = np.zeros_like(means)  # demeaned
    selected_count = 0
    for index, code in enumerate(codes):
        variances[index] = _compute_squared_distance(return_history[code, start:stop], means)
        if is_selected[index]:
            _add_scaled(portfolio_returns, return_history[code, start:stop], 1.0)
            _add_scaled(portfolio_returns, means, -1.0)
            selected_count += 1
    risk_penalty = median_penalty / max(np.median(variances), 1e-12)
    is_fixed = np.zeros(len(codes), np.bool_)
    while True:
        mean_covariance = _compute_dot(means, portfolio_returns)
        entry_index, entry_logit = 0, -np.inf
        exit_index, exit_logit = 0, np.inf
        for index, code in enumerate(codes):
            if is_fixed[index]:
                continue
            covariance = _compute_dot(return_history[code, start:stop], portfolio_returns)
            risk = covariance - mean_covariance + variances[index] * (0.5 - is_selected[index])
            logit = priorities[index] - risk_penalty * risk
            if is_selected[index] and logit < exit_logit:
                exit_index, exit_logit = index, logit
            elif not is_selected[index] and logit > entry_logit:
                entry_index, entry_logit = index, logit
        free_slot_count = slot_count - selected_count
        if not free_slot_count and entry_logit <= exit_logit:
            return
        for index, sign in ((entry_index, 1), (exit_index, -1)):
            if sign * free_slot_count >= 0:
                _add_scaled(portfolio_returns, return_history[codes[index], start:stop], 1.0 * sign)
                _add_scaled(portfolio_returns, means, -1.0 * sign)
                is_selected[index] = sign > 0
                is_fixed[index] = True
                selected_count += sign
