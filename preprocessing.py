"""Feature engineering: OHLCV bars -> 24 technical features -> standardised input windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from msgspec import Struct, field

from a3c_trader.data import rolling
from a3c_trader.data.funding import get_known_rates
from a3c_trader.data.liquidity import compute_mean_traded_value
from a3c_trader.data.moving_averages import compute_exponential_mean, compute_mean_and_std
from a3c_trader.data.rolling import shift_values
from a3c_trader.settings.data import InputSettings
from a3c_trader.training import extended_features
from a3c_trader.utils import UserError

if TYPE_CHECKING:  # worker processes do not import the price readers
    from a3c_trader.data.prices import Prices

BASE_FEATURE_COUNT = 24
FEATURE_WARM_UP_BARS = 76  # Ichimoku's leading span B needs 52 bars and is shifted by 25
ICHIMOKU_SHIFT_BARS = 25
MAX_SCALED_VALUE = 5.0  # standard deviations
FUNDING_FEATURE_NAMES = tuple(f"funding{window}" for window in extended_features.FUNDING_WINDOWS)

# Parameters of the portfolio features.
LOOKBACK_BARS = 1500  # after these, every moving average is independent of its initial value
TREND_WINDOWS = (5, 21, 63, 126, 252)  # bars
SLOW_TREND_INDICES = range(BASE_FEATURE_COUNT + 2, BASE_FEATURE_COUNT + len(TREND_WINDOWS))
PORTFOLIO_FEATURE_COUNT = BASE_FEATURE_COUNT + len(TREND_WINDOWS) + 2  # excluding custom columns
VOLATILITY_SPAN_BARS = 60
MIN_VOLATILITY_BARS = 20
VOLATILITY_FLOOR_BARS = 252
MAX_ABSOLUTE_RETURN = 0.5


def compute_ratio(values: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return `(values - base) / base`, or 0 where `base` is 0, as it is for missing volume."""
    return np.divide(values - base, base, out=np.zeros(len(base)), where=base != 0)


def compute_feature_columns(bars: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the 24 features of `bars` by name, without look-ahead. Warm-up rows are NaN."""
    open_, high, low, close, volume = (
        np.array(bars[name].to_numpy(float)) for name in ("open", "high", "low", "close", "volume")
    )
    columns = {}
    for span in (15, 33, 56, 112):
        close_ema = compute_exponential_mean(close, span, 1)
        volume_ema = compute_exponential_mean(volume, span, 1)
        columns[f"close_ema{span}_ratio"] = compute_ratio(close, close_ema)
        columns[f"volume_ema{span}_ratio"] = compute_ratio(volume, volume_ema)
    columns["open_lastclose_ratio"] = compute_ratio(open_, shift_values(close))
    columns["close_lastclose_ratio"] = compute_ratio(close, shift_values(close))
    columns["volume_lastvolume_ratio"] = compute_ratio(volume, shift_values(volume))
    columns["high_close_ratio"] = compute_ratio(high, close)
    columns["close_low_ratio"] = compute_ratio(close, low)

    periods = (9, 26, 52)
    highs = {period: rolling.compute_max(high, period) for period in periods}
    lows = {period: rolling.compute_min(low, period) for period in periods}
    for period in periods:
        highs[period][: period - 1] = lows[period][: period - 1] = np.nan
    for period in periods:
        columns[f"max{period}_close_ratio"] = compute_ratio(highs[period], close)
    for period in periods:
        columns[f"close_min{period}_ratio"] = compute_ratio(close, lows[period])

    midpoints = {period: (highs[period] + lows[period]) / 2 for period in periods}
    leading_span_a = shift_values((midpoints[9] + midpoints[26]) / 2, ICHIMOKU_SHIFT_BARS)
    leading_span_b = shift_values(midpoints[52], ICHIMOKU_SHIFT_BARS)
    columns["close_fspan1_ratio"] = compute_ratio(close, leading_span_a)
    columns["close_fspan2_ratio"] = compute_ratio(close, leading_span_b)

    mean, std = compute_mean_and_std(close, 20)
    std *= 0.945
    columns["bbupper_close_ratio"] = compute_ratio(mean + 2 * std, close)
    columns["close_bblower_ratio"] = compute_ratio(close, mean - 2 * std)
    columns["std20_mean20_ratio"] = compute_ratio(mean + std, mean)
    return columns


def compute_features(bars: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(compute_feature_columns(bars), bars.index)


def list_feature_names() -> list[str]:
    empty_bars = pd.DataFrame(columns=["open", "high", "low", "close", "volume"], dtype=float)
    return list(compute_features(empty_bars))


def compute_log_ratios(features: np.ndarray) -> np.ndarray:
    """Return `log(1 + features)`, so that a doubling and a halving have equal magnitude.

    The lower bound of -0.99 keeps the result finite for zero volume.
    """
    return np.log1p(np.maximum(features, -0.99), dtype=np.float32)


def compute_funding_features(prices: Prices) -> np.ndarray:
    """Return the (bars, features) funding features of `prices`, with NaN where no rate is known."""
    bars = prices.bars.iloc[: prices.rows.stop]
    close = bars["close"].to_numpy()
    with np.errstate(all="ignore"):
        returns = extended_features.compute_log_change(close, shift_values(close))
    statistics = extended_features.RollingStatistics(
        {"return": returns, "funding": get_known_rates(bars)}, np.arange(len(bars))
    )
    columns = extended_features.compute_funding_features(statistics)
    return np.array([columns[name] for name in FUNDING_FEATURE_NAMES], np.float32).T


def list_portfolio_feature_names() -> list[str]:
    trend_names = [f"return{window}" for window in TREND_WINDOWS]
    return [*list_feature_names(), *trend_names, "risk", "traded_value"]


def compute_volatility(returns: np.ndarray) -> np.ndarray:
    """Return the exponentially weighted RMS of `returns`, or NaN where it is zero or undefined.

    It is floored at half of its long-run mean, so that stale prices do not drive it to zero.
    """
    variance = compute_exponential_mean(returns**2, VOLATILITY_SPAN_BARS, MIN_VOLATILITY_BARS)
    volatility = np.sqrt(variance)
    volatility = np.maximum(volatility, rolling.compute_mean(volatility, VOLATILITY_FLOOR_BARS) / 2)
    return np.where(volatility > 0, volatility, np.nan)


def compute_price_volatility(bars: pd.DataFrame) -> np.ndarray:
    """Return the per-bar volatility of `bars` in price points, valid for negative prices too."""
    close = bars["close"].to_numpy()
    return compute_volatility(close - shift_values(close))


def compute_portfolio_features(bars: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Return the portfolio features of `bars` at `rows`, with shape (features, rows).

    They are the 24 log ratios, the volatility-scaled trends, log volatility and log traded value.
    """
    close = bars["close"].to_numpy()
    with np.errstate(all="ignore"):
        returns = (close - shift_values(close)) / abs(shift_values(close))
        log_returns = np.log1p(returns.clip(-MAX_ABSOLUTE_RETURN, MAX_ABSOLUTE_RETURN))
    log_price = np.nancumsum(log_returns)
    volatility = compute_volatility(log_returns)
    trends = [
        (log_price - shift_values(log_price, window, 0)) / (volatility * window**0.5)
        for window in TREND_WINDOWS
    ]
    turnover = compute_mean_traded_value(bars)
    log_scales = [np.log(volatility), np.log(np.where(turnover > 0, turnover, np.nan))]
    ratios, extra_features = (
        np.array([column[rows] for column in columns], np.float32)
        for columns in (compute_feature_columns(bars).values(), [*trends, *log_scales])
    )
    return np.concatenate([compute_log_ratios(ratios), extra_features])


class Scaler(Struct, frozen=True):
    """A z-score scaler whose per-feature statistics are fixed before training."""

    mean: tuple[float, ...] = field(name="mean")
    std: tuple[float, ...] = field(name="deviation")

    @classmethod
    def fit(cls, samples: Sequence[np.ndarray]) -> Scaler:
        rows = np.concatenate(samples)
        std = rows.std(0, dtype=np.float64)
        std[std < 1e-9] = 1.0
        return cls(tuple(rows.mean(0, dtype=np.float64).tolist()), tuple(std.tolist()))

    def transform(self, values: np.ndarray) -> np.ndarray:
        scaled = values.astype(np.float32)
        scaled -= np.array(self.mean, np.float32)
        scaled /= np.array(self.std, np.float32)
        return scaled.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled)


def extract_windows(
    values: np.ndarray,
    rows: np.ndarray,
    length: int,
    first_row: np.ndarray | int = FEATURE_WARM_UP_BARS,
) -> np.ndarray:
    """Return the windows of `length` rows of `values` that end at `rows`.

    The shape is `rows.shape + (length,) + values.shape[1:]`. A window that would start before
    `first_row` is padded with that row.
    """
    return values[np.maximum(rows[..., None] + np.arange(1 - length, 1), first_row)]


class CustomFeatureScaler(Struct, frozen=True):
    """A robust scaler and imputer for one custom column, of any scale and with missing values."""

    name: str = field(name="name")
    centre: float = field(name="centre")
    scale: float = field(name="scale")
    persistence: float = field(name="persistence")  # the lag-1 autocorrelation

    @classmethod
    def fit(cls, name: str, samples: Sequence[np.ndarray]) -> CustomFeatureScaler:
        values = np.concatenate(samples)
        valid_rows = np.flatnonzero(~np.isnan(values))
        centre = float(np.median(values[valid_rows])) if len(valid_rows) else 0.0
        distances = np.abs(values[valid_rows] - centre)
        if not distances.any():
            raise UserError(
                f"The column {name} is empty or constant in the training bars. "
                "Remove it from --features, or change the dates."
            )
        scale = 3 * float(np.median(distances[distances > 0]))
        scaled = np.arcsinh((values[valid_rows] - centre) / scale)
        scaled -= scaled.mean()
        autocorrelation = max(float(scaled[1:] @ scaled[:-1] / max(scaled @ scaled, 1e-300)), 0.0)
        if autocorrelation < 3 / len(scaled) ** 0.5:
            return cls(name, centre, scale, 0.0)
        median_lag = float(np.median(np.diff(valid_rows)))
        return cls(name, centre, scale, autocorrelation ** (1 / median_lag))

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Scale `values` with asinh, which compresses heavy tails.

        A missing value is imputed as the last valid one, decayed by `persistence` per bar.
        """
        rows = np.arange(len(values))
        last_valid_rows = np.maximum.accumulate(np.where(np.isnan(values), 0, rows))
        scaled = np.nan_to_num(np.arcsinh((values - self.centre) / self.scale))
        return scaled[last_valid_rows] * self.persistence ** (rows - last_valid_rows)


def read_lagged_columns(
    prices: Prices, input_settings: InputSettings, stop_row: int | None = None
) -> pd.DataFrame:
    """Return the --features columns of `prices` before `stop_row`, shifted by --feature_lag.

    After the shift, every value is available at the close of its bar.
    """
    names = list(input_settings.features)
    values = prices.custom_columns.read_values(names) if names else None
    return (
        pd.DataFrame(values, prices.dates, names, float)
        .shift(input_settings.feature_lag)
        .iloc[: prices.rows.stop if stop_row is None else stop_row]
    )


@dataclass(frozen=True)
class FeaturePipeline:
    """The transformation from bars to network inputs, fitted on training bars only.

    The inputs are the 24 features, the custom ones, and with a `funding_scaler` those of funding.
    """

    scaler: Scaler
    custom_scalers: tuple[CustomFeatureScaler, ...] = ()
    funding_scaler: Scaler | None = None

    @property
    def feature_names(self) -> list[str]:
        custom_names = [scaler.name for scaler in self.custom_scalers]
        funding_names = FUNDING_FEATURE_NAMES if self.funding_scaler else ()
        return [*list_feature_names(), *custom_names, *funding_names]

    @classmethod
    def fit(
        cls,
        price_series: Sequence[Prices],
        training_rows: Sequence[range],
        input_settings: InputSettings,
        allows_funding: bool = True,
    ) -> tuple[FeaturePipeline, list[np.ndarray]]:
        """Fit a pipeline on the `training_rows` of `price_series`.

        Return it with the scaled features of every series, which are expensive to recompute.
        """
        row_slices = [slice(rows.start, rows.stop) for rows in training_rows]
        custom_tables = [
            read_lagged_columns(prices, input_settings).iloc[rows]
            for prices, rows in zip(price_series, row_slices, strict=True)
        ]
        custom_scalers = tuple(
            CustomFeatureScaler.fit(name, [table[name].to_numpy() for table in custom_tables])
            for name in input_settings.features
        )
        unscaled = [
            compute_unscaled_features(prices, input_settings, custom_scalers)
            for prices in price_series
        ]
        scaler = Scaler.fit(
            [values[rows] for values, rows in zip(unscaled, row_slices, strict=True)]
        )
        funding_scaler = fit_funding_scaler(price_series, row_slices) if allows_funding else None
        pipeline = cls(scaler, custom_scalers, funding_scaler)
        return pipeline, list(map(pipeline.scale_features, price_series, unscaled, strict=True))

    def transform(self, prices: Prices, input_settings: InputSettings) -> np.ndarray:
        return self.scale_features(
            prices, compute_unscaled_features(prices, input_settings, self.custom_scalers)
        )

    def scale_features(self, prices: Prices, unscaled: np.ndarray) -> np.ndarray:
        """Scale `unscaled`, and append any funding features. A missing one is the training mean."""
        features = self.scaler.transform(unscaled)
        if not self.funding_scaler:
            return features
        funding_features = self.funding_scaler.transform(compute_funding_features(prices))
        return np.hstack([features, np.nan_to_num(funding_features)])


def fit_funding_scaler(
    price_series: Sequence[Prices], row_slices: Sequence[slice]
) -> Scaler | None:
    """Fit on the bars in `row_slices` whose rates are known. Return None if none has a payment."""
    training_parts = list(zip(price_series, row_slices, strict=True))
    if not any(has_payments(prices, rows) for prices, rows in training_parts):
        return None
    samples = [compute_funding_features(prices)[rows] for prices, rows in training_parts]
    return Scaler.fit([values[~np.isnan(values).any(1)] for values in samples])


def has_payments(prices: Prices, rows: slice) -> bool:
    return bool(np.nan_to_num(get_known_rates(prices.bars)[rows]).any())


def compute_unscaled_features(
    prices: Prices, input_settings: InputSettings, custom_scalers: Sequence[CustomFeatureScaler]
) -> np.ndarray:
    """Return the log ratios and custom features of `prices`, with shape (bars, features)."""
    ratios = compute_features(prices.bars.iloc[: prices.rows.stop]).to_numpy(np.float32)
    custom_columns = read_lagged_columns(prices, input_settings).to_numpy().T
    custom_features = (
        scaler.transform(values)[:, None]
        for scaler, values in zip(custom_scalers, custom_columns, strict=True)
    )
    return np.concatenate([compute_log_ratios(ratios), *custom_features], 1, dtype=np.float32)
