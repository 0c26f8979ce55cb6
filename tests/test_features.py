import numpy as np
import pandas as pd
import pytest

from a3c_trader.data.moving_averages import compute_exponential_mean, compute_mean_and_std
from a3c_trader.preprocessing import (
    FEATURE_WARM_UP_BARS,
    Scaler,
    compute_features,
    compute_log_ratios,
    extract_windows,
)
from tests.helpers import make_bars, make_synthetic_bars


def test_features_match_closed_form_on_linear_prices():
    close = np.arange(100.0, 200.0)
    bars = make_bars(close - 0.5, close, high=close + 1, low=close - 2, volume=close * 10)
    last_row = compute_features(bars).iloc[-1]
    weights = (1 - 2 / 16) ** np.arange(100)[::-1]
    std = 0.945 * 35**0.5  # the sample variance of 20 consecutive numbers is 35
    expected = {
        "close_ema15_ratio": 199 / np.average(close, weights=weights) - 1,
        "open_lastclose_ratio": 0.5 / 198,
        "volume_lastvolume_ratio": 1 / 198,
        "high_close_ratio": 1 / 199,
        "close_low_ratio": 2 / 197,
        "max26_close_ratio": 1 / 199,
        "close_min9_ratio": 10 / 189,
        "close_fspan1_ratio": 199 / ((175 + 164) / 4 + (175 + 147) / 4) - 1,
        "close_fspan2_ratio": 199 / ((175 + 121) / 2) - 1,
        "bbupper_close_ratio": (189.5 + 2 * std) / 199 - 1,
        "std20_mean20_ratio": std / 189.5,
    }
    assert last_row[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("volume", [0.0, np.arange(200) % 2.0])
def test_features_are_finite_with_zero_volume_and_negative_prices(volume):
    bars = make_synthetic_bars("noise", 200).assign(volume=volume)
    bars.iloc[120, :4] *= -1
    features = compute_features(bars).to_numpy()
    assert features.shape == (200, 24)
    assert np.isnan(features[FEATURE_WARM_UP_BARS - 1]).any()
    assert np.isfinite(compute_log_ratios(features[FEATURE_WARM_UP_BARS:])).all()


def test_moving_averages_match_pandas_with_missing_and_constant_values():
    values = np.random.default_rng(0).normal(1e6, 1, 300)
    values[[0, 1, 50, 51, 52]] = np.nan
    values[200:230] = 1e6 + 0.1
    series = pd.Series(values)
    expected_means = series.ewm(span=15, min_periods=20).mean()
    np.testing.assert_allclose(compute_exponential_mean(values, 15, 20), expected_means, rtol=1e-13)
    means, stds = compute_mean_and_std(values, 20)
    np.testing.assert_allclose(means, series.rolling(20).mean(), rtol=1e-13)
    np.testing.assert_allclose(stds, series.rolling(20).std(), atol=1e-4)
    assert not stds[219:230].any()


def test_features_have_no_lookahead():
    bars = make_synthetic_bars("trend", 300)
    pd.testing.assert_frame_equal(compute_features(bars)[:200], compute_features(bars[:200]))


def test_scaler_standardizes_clips_and_handles_constant_column():
    scaler = Scaler.fit([np.array([[1.0, 7.0], [3.0, 7.0]])])
    assert scaler.transform(np.array([[3.0, 7.0], [90.0, 7.0]])).tolist() == [[1, 0], [5, 0]]


def test_windows_end_at_requested_rows():
    assert extract_windows(np.arange(10), np.array([3, 9]), 3, first_row=2).tolist() == [
        [2, 2, 3],
        [7, 8, 9],
    ]
