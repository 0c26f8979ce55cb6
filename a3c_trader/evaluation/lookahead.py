"""Detection of look-ahead bias in a user-supplied series."""

import numpy as np
import pandas as pd

MAX_PLAUSIBLE_RANK_IC = 0.5  # a very good real signal has a rank correlation of 0.1
MIN_Z_SCORE = 4.0
MAX_ROW_COUNT = 20_000


def detect_lookahead(values: np.ndarray, bars: pd.DataFrame, rows: range) -> str | None:
    """Describe the future return that `values` predict implausibly well in `rows`, or return None.

    The differences of `values` and their ratio to the close are tested too, which detects a future
    price. No bar after `rows` is read.
    """
    first_row = max(rows.start, rows.stop - MAX_ROW_COUNT)
    open_, close = (bars[name].iloc[first_row : rows.stop] for name in ("open", "close"))
    series = pd.Series(values[first_row : rows.stop], close.index)
    predictors = [series, series.diff()]
    if 0.5 < (series / close).median() < 2 and series.nunique() > 1 and series.corr(close) > 0.5:
        predictors.append(series / close)
    targets = {  # by description and horizon in bars
        ("the next open", 1): open_.shift(-1) / close,
        ("the next bar's move", 1): (close / open_).shift(-1),
        ("the return after the next fill", 1): open_.shift(-2) / open_.shift(-1),
        **{
            (f"the next {horizon}-bar return", horizon): close.shift(-horizon) / close
            for horizon in (1, 5, 20)
        },
        **{
            (f"the return {offset} bars ahead", 1): close.shift(-offset) / close.shift(1 - offset)
            for offset in (2, 3, 4, 5)
        },
    }
    predictor_count = len(predictors)
    ranks = pd.concat([*predictors, *targets.values()], axis=1, ignore_index=True).rank()
    correlations = ranks.corr().abs().fillna(0).to_numpy()[:predictor_count, predictor_count:]
    # Overlapping returns reduce the effective sample size, and in a short sample they correlate
    # spuriously with a price level.
    horizons = [horizon for _, horizon in targets]
    effective_counts = ranks.count().to_numpy()[:predictor_count, None] / horizons
    thresholds = np.maximum(MAX_PLAUSIBLE_RANK_IC, MIN_Z_SCORE / np.sqrt(effective_counts + 1e-9))
    correlations = np.where(correlations > thresholds, correlations, 0)
    if not correlations.any():
        return None
    description, _ = list(targets)[correlations.max(0).argmax()]
    return f"has a correlation of {correlations.max():.2f} with {description}"
