"""The betas of a market's constituents."""

import numpy as np

BETA_PRIOR_STD = 0.5  # around the mean of 1
MIN_RELATIVE_BETA = 0.1  # so that every side has a positive beta-adjusted size


def estimate_betas(returns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each code's beta to the market that holds `weights`, scaled to a sum of 1.

    Least-squares betas are shrunk by their standard errors (Vasicek, 1973), toward the beta at
    which every code contributes equally to the market: 1 if `weights` are equal.

    Args:
        returns: (codes, bars), with 0 before a code's first return.
        weights: (codes,), all positive.
    """
    scales = weights / weights.mean()
    scaled_returns = returns * scales[:, None]
    is_listed = np.logical_or.accumulate(returns != 0, 1)
    market_returns = scaled_returns.sum(0) / np.maximum(is_listed.sum(0), 1)
    market_squares = is_listed @ market_returns**2
    products = scaled_returns @ market_returns
    squares = np.einsum("ct,ct->c", scaled_returns, scaled_returns)
    residual_squares = squares - products**2 / np.maximum(market_squares, 1e-300)
    # The prior's residuals are as large as the market's return, so one bar cannot decide a beta.
    residual_variances = (residual_squares + np.mean(market_returns**2)) / np.maximum(
        is_listed.sum(1) - 1, 1
    )
    prior_weights = np.maximum(residual_variances / BETA_PRIOR_STD**2, 1e-300)
    betas = (products + prior_weights) / (market_squares + prior_weights)
    return np.maximum(betas, MIN_RELATIVE_BETA) / scales
