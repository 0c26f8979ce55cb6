"""The extended features of a code in a portfolio. Each reads only its own bar and earlier ones."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np
import pandas as pd

from a3c_trader.data import rolling
from a3c_trader.data.funding import get_known_rates
from a3c_trader.data.rolling import shift_values

WEEK, MONTH, QUARTER, YEAR = 5, 20, 60, 250  # in bars
EXTENDED_LOOKBACK_BARS = YEAR + MONTH  # no feature reads an earlier bar
MAX_LOG_RETURN = 0.4
# These keep ratios and logarithms finite where the price does not move.
MIN_RETURN = 1e-3
MIN_VARIANCE = 1e-8
FUNDING_WINDOWS = (1, 3, 7, 30, 90)  # in bars
FUNDING_SCALE = 0.01  # of the volatility; larger rates are compressed

type Columns = dict[str, np.ndarray]


class RollingStatistics:
    """Trailing statistics of the named `series`, at `rows`. Each mean is computed only once."""

    def __init__(self, series: Columns, rows: np.ndarray) -> None:
        self.series = series
        self.rows = rows
        self.means: dict[tuple[int, tuple[str, ...]], np.ndarray] = {}

    def compute_mean(self, window: int, *names: str) -> np.ndarray:
        """Return the mean over `window` bars of the product of the series `names`."""
        if (window, names) not in self.means:
            product = reduce(np.multiply, (self.series[name] for name in names))
            self.means[window, names] = rolling.compute_mean(product, window)[self.rows]
        return self.means[window, names]

    def compute_covariance(self, window: int, first: str, second: str) -> np.ndarray:
        mean_product = self.compute_mean(window, first) * self.compute_mean(window, second)
        return self.compute_mean(window, first, second) - mean_product

    def compute_std(self, window: int, name: str) -> np.ndarray:
        return np.sqrt(abs(self.compute_covariance(window, name, name)) + MIN_VARIANCE)

    def compute_rms(self, window: int, name: str) -> np.ndarray:
        return np.sqrt(abs(self.compute_mean(window, name, name)) + MIN_VARIANCE)

    def compute_correlation(self, window: int, first: str, second: str) -> np.ndarray:
        """Return the correlation of two series, which must have NaN on the same bars."""
        stds = self.compute_std(window, first) * self.compute_std(window, second)
        return self.compute_covariance(window, first, second) / stds

    def compute_extreme(
        self, statistic: Callable[[np.ndarray, int], np.ndarray], window: int, name: str
    ) -> np.ndarray:
        return statistic(self.series[name], window)[self.rows]

    def get_lagged(self, lag: int, name: str) -> np.ndarray:
        """Return the series `name` `lag` bars earlier, or its first value."""
        return self.series[name][np.maximum(self.rows - lag, 0)]


def compute_log_change(values: np.ndarray, bases: np.ndarray) -> np.ndarray:
    changes = np.log(values / bases).clip(-MAX_LOG_RETURN, MAX_LOG_RETURN)
    return np.where(np.isnan(changes), 0, changes)


def build_statistics(bars: pd.DataFrame, rows: np.ndarray) -> RollingStatistics:
    """Return the statistics of the per-bar series that the features are made from."""
    open_, high, low, close, volume = (
        bars[name].to_numpy(float) for name in ("open", "high", "low", "close", "volume")
    )
    returns = compute_log_change(close, shift_values(close))
    overnight = compute_log_change(open_, shift_values(close))
    bar_indices = np.arange(len(volume))
    last_trade_indices = np.maximum.accumulate(np.where(volume > 0, bar_indices, -YEAR))
    series = {
        "high": high,
        "low": low,
        "close": close,
        "volume": volume,
        "last_trade_index": last_trade_indices,
        "log_volume": np.log(np.where(volume > 0, volume, np.nan)),
        "return": returns,
        "absolute": abs(returns),
        "log_price": returns.cumsum(),
        "overnight": overnight,
        "gap": abs(overnight),
        "intraday": returns - overnight,
        "upper_wick": compute_log_change(high, np.maximum(open_, close)),
        "lower_wick": compute_log_change(np.minimum(open_, close), low),
        "range": compute_log_change(high, low),
        "funding": get_known_rates(bars),
    }
    log_volume = series["log_volume"]
    # Unlike the volume times the adjusted close, this does not change with later dividends.
    traded_values = bars["traded"].to_numpy(float) * close
    traded_values[traded_values <= 0] = np.nan
    series["illiquidity"] = np.log((abs(returns) + MIN_RETURN) / traded_values)
    series["volume_shock"] = log_volume - rolling.compute_mean(log_volume, MONTH)
    for name in ("return", "absolute", "log_price"):
        series[f"traded_{name}"] = np.where(volume > 0, series[name], np.nan)
    return RollingStatistics(series, rows)


def compute_candle_features(statistics: RollingStatistics) -> Columns:
    """Return the overnight and intraday returns, the wicks and the range."""
    mean = statistics.compute_mean
    columns = {}
    for window in (WEEK, MONTH, QUARTER, YEAR):
        columns[f"overnight{window}"] = mean(window, "overnight")
        columns[f"intraday{window}"] = mean(window, "intraday")
    columns["intraday1"] = statistics.get_lagged(0, "intraday")
    typical_range = mean(MONTH, "range") + MIN_RETURN
    columns["gap20"] = mean(MONTH, "gap") / typical_range
    for name in ("upper_wick", "lower_wick"):
        columns[f"{name}1"] = statistics.get_lagged(0, name) / typical_range
        columns[f"{name}20"] = mean(MONTH, name) / typical_range
    columns["range1"] = np.log(abs(statistics.get_lagged(0, "range")) + MIN_RETURN)
    columns["range20"] = np.log(abs(typical_range))
    return columns


def compute_return_features(statistics: RollingStatistics) -> Columns:
    """Return the recent returns, their distribution, and the price's position in its past years."""
    lagged = statistics.get_lagged
    extreme = statistics.compute_extreme
    close = lagged(0, "close")
    columns = {f"return_lag{lag}": lagged(lag, "return") for lag in range(1, WEEK)}
    for window in (WEEK, MONTH, YEAR):
        columns[f"volatility{window}"] = np.log(
            statistics.compute_rms(window, "return") + MIN_RETURN
        )
    third_moment = statistics.compute_mean(QUARTER, "return", "return", "return")
    return columns | {
        "max_return20": extreme(rolling.compute_max, MONTH, "return"),
        "min_return20": extreme(rolling.compute_min, MONTH, "return"),
        "skew60": third_moment / statistics.compute_rms(QUARTER, "return") ** 3,
        "year_high": np.log(close / extreme(rolling.compute_max, YEAR, "high")),
        "year_low": np.log(close / extreme(rolling.compute_min, YEAR, "low")),
        "return10": lagged(0, "log_price") - lagged(2 * WEEK, "log_price"),
        "momentum12_1": lagged(MONTH, "log_price") - lagged(YEAR, "log_price"),
    }


def compute_volume_features(statistics: RollingStatistics) -> Columns:
    """Return Amihud's illiquidity, and the volume's trend, dispersion and relation to the price."""
    mean = statistics.compute_mean
    correlation = statistics.compute_correlation
    close = statistics.get_lagged(0, "close")
    columns = {"illiquidity20": mean(MONTH, "illiquidity")}
    for window in (MONTH, QUARTER):
        columns[f"return_volume{window}"] = correlation(window, "traded_return", "volume_shock")
        columns[f"price_volume{window}"] = correlation(window, "traded_log_price", "log_volume")
    columns["move_volume20"] = correlation(MONTH, "traded_absolute", "volume_shock")
    for short, long in ((WEEK, MONTH), (MONTH, YEAR), (QUARTER, YEAR)):
        columns[f"volume{short}_{long}"] = mean(short, "log_volume") - mean(long, "log_volume")
    for window in (MONTH, QUARTER, YEAR):
        columns[f"volume_std{window}"] = statistics.compute_std(window, "log_volume")
        mean_price = mean(window, "volume", "close") / mean(window, "volume")
        # Without trades in the window, both means are rounding errors.
        has_trades = statistics.rows - statistics.get_lagged(0, "last_trade_index") < window
        columns[f"vwap{window}"] = np.where(has_trades, np.log(close / mean_price), np.nan)
    return columns


def compute_funding_features(statistics: RollingStatistics) -> Columns:
    """Return the mean funding rates, relative to the volatility."""
    scale = FUNDING_SCALE * (statistics.compute_rms(QUARTER, "return") + MIN_RETURN)
    return {
        f"funding{window}": np.arcsinh(statistics.compute_mean(window, "funding") / scale)
        for window in FUNDING_WINDOWS
    }


def compute_extended_columns(bars: pd.DataFrame, rows: np.ndarray, is_derivative: bool) -> Columns:
    with np.errstate(all="ignore"):
        statistics = build_statistics(bars, rows)
        return (
            compute_candle_features(statistics)
            | compute_return_features(statistics)
            | compute_volume_features(statistics)
            | (compute_funding_features(statistics) if is_derivative else {})
        )


def compute_extended_features(
    bars: pd.DataFrame, rows: np.ndarray, is_derivative: bool
) -> np.ndarray:
    """Return the features of `bars` at `rows`, as (features, rows), with NaN where undefined."""
    table = np.array([*compute_extended_columns(bars, rows, is_derivative).values()], np.float32)
    table[np.isinf(table)] = np.nan
    return table


@cache
def list_extended_feature_names(is_derivative: bool) -> tuple[str, ...]:
    bars = pd.DataFrame(1.0, [0], ["open", "high", "low", "close", "volume", "traded"])
    return tuple(compute_extended_columns(bars, np.zeros(1, int), is_derivative))
