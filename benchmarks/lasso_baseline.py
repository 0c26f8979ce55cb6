"""Fit a lasso on the agent's features, and print its held-out Sharpe ratio.

    lasso_baseline.py DIRECTORY [--holdout X] [--fee X]

DIRECTORY is as for sb3_baseline.py. The L1 penalty is selected on validation bars, and the position
is proportional to the forecast. Requires scikit-learn.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import lasso_path

WINDOW_LENGTH = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--holdout", type=float, default=0.3)
    parser.add_argument("--fee", type=float, default=0.0003)
    args = parser.parse_args()

    features = np.log1p(pd.read_csv(args.directory / "features.csv", index_col="date").clip(-0.99))
    opens = pd.read_csv(args.directory / "bars.csv", index_col="date")["open"]
    holdout_start = opens.index[round(len(opens) * (1 - args.holdout))]
    validation_start = opens.index[round(len(opens) * (1 - args.holdout) * 0.85)]
    training_features = features[features.index < validation_start]
    scaled_features = ((features - training_features.mean()) / training_features.std()).clip(-5, 5)
    lagged_features = pd.concat(
        [scaled_features.shift(lag) for lag in range(WINDOW_LENGTH)], axis=1
    ).dropna()[:-2]
    returns = opens.pct_change().shift(-2)[lagged_features.index].to_numpy()
    is_training = lagged_features.index < validation_start
    is_holdout = lagged_features.index >= holdout_start
    is_validation = ~is_training & ~is_holdout
    design_matrix = lagged_features.to_numpy()

    targets = returns[is_training] - returns[is_training].mean()
    _, coefficients, _ = lasso_path(
        design_matrix[is_training], targets, eps=0.02, precompute=True, tol=1e-3
    )
    forecasts = design_matrix @ coefficients[:, coefficients.any(0)]
    validation_errors = np.square(forecasts[is_validation] - returns[is_validation, None]).mean(0)
    best_forecast = forecasts[:, validation_errors.argmin()]
    positions = (best_forecast[is_holdout] / (2 * best_forecast[is_training].std())).clip(-1, 1)
    net_returns = positions * returns[is_holdout] - args.fee * np.abs(np.diff(positions, prepend=0))
    sharpe_ratio = net_returns.mean() / net_returns.std() * 252**0.5
    print(json.dumps({"sharpe": sharpe_ratio, "first": holdout_start}))


if __name__ == "__main__":
    main()
