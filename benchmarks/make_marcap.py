"""A synthetic Korean market in the format of FinanceData's marcap, by default of its size too."""

from pathlib import Path

import numpy as np
import pandas as pd

RETURN_STD = 0.02
SIGNAL_STRENGTH = 0.05  # of a volume shock on each of the next returns, in units of RETURN_STD
SIGNAL_BAR_COUNT = 5
INITIAL_FRACTION = 0.07  # of the codes, which are listed on the first date
DELISTED_FRACTION = 0.44
MIN_LISTED_BARS = 10
ISSUE_LISTING_BARS = 15  # from the ex-date of a bonus issue
MARKET_IDS = {"KOSPI": "STK", "KOSDAQ": "KSQ", "KONEX": "KNX"}


def make_marcap(
    code_count: int = 5000,
    start: str = "1995-05-02",
    end: str = "2026-06-30",
    seed: int = 0,
    event_rate: float = 0.0004,
) -> pd.DataFrame:
    """Return the rows of `code_count` shares on the weekdays from `start` to `end`.

    Splits, bonus issues and halts each begin on a fraction `event_rate` of the rows.
    """
    rng = np.random.default_rng(seed)
    dates = pd.bdate_range(start, end).to_numpy("datetime64[ns]")
    shares = []
    for code_index in range(code_count):
        is_initial = code_index < INITIAL_FRACTION * code_count
        last_start_index = len(dates) - MIN_LISTED_BARS - 1
        start_index = 0 if is_initial else int(rng.triangular(0, 1, 1) * last_start_index)
        stop_index = len(dates)
        if code_index and rng.random() < DELISTED_FRACTION:
            stop_index = rng.integers(start_index + MIN_LISTED_BARS, len(dates))
        columns = make_share_columns(rng, stop_index - start_index, event_rate)
        code_indices = np.full(stop_index - start_index, code_index)
        shares.append(columns | {"Date": dates[start_index:stop_index], "index": code_indices})
    rows = pd.DataFrame(
        {name: np.concatenate([share.pop(name) for share in shares]) for name in list(shares[0])}
    )
    rows = rows.sort_values(["Date", "Marcap"], ascending=[True, False], ignore_index=True)
    labels = make_labels(rng, code_count).take(rows.pop("index")).reset_index(drop=True)
    return pd.concat([labels, rows], axis=1).assign(
        ChangeCode=pd.array(["2", "3", "1"], "str").take(np.sign(rows["Changes"]).astype(int) + 1),
        ChangesRatio=(100 * rows["Changes"] / (rows["Close"] - rows["Changes"])).round(2),
        Amount=rows["Volume"] * rows["Close"],
        Rank=rows.groupby("Date").cumcount() + 1,
    )


def make_labels(rng: np.random.Generator, code_count: int) -> pd.DataFrame:
    """Return the text columns of each code. A few are preferred shares, SPACs or on KONEX."""
    indices = np.arange(code_count)
    is_preferred = indices % 25 == 24
    is_spac = indices % 25 == 23
    markets = np.where(indices % 25 == 22, "KONEX", rng.choice(["KOSPI", "KOSDAQ"], code_count))
    suffixes = np.select([is_preferred, is_spac], ["우", "스팩"], "")
    return pd.DataFrame(
        {
            "Code": [f"{10 * (index + 1) + 5 * is_preferred[index]:06}" for index in indices],
            "Name": [f"합성{index}{suffixes[index]}" for index in indices],
            "Dept": np.where(is_spac, "SPAC(소속부없음)", "중견기업부"),
            "Market": markets,
            "MarketId": [MARKET_IDS[market] for market in markets],
        }
    )


def make_share_columns(
    rng: np.random.Generator, bar_count: int, event_rate: float
) -> dict[str, np.ndarray]:
    """Return the numeric columns of one share. A volume shock predicts its next returns."""
    is_split, is_issue, starts_halt = rng.random((3, bar_count)) < event_rate
    is_halted = np.convolve(starts_halt, np.ones(rng.integers(1, 15)))[:bar_count] > 0
    volume_shocks, return_noise, open_noise, range_noise = rng.normal(size=(4, bar_count))
    signal = np.convolve(volume_shocks, [0, *[SIGNAL_STRENGTH] * SIGNAL_BAR_COUNT])[:bar_count]
    returns = np.where(is_halted, 0, RETURN_STD * (return_noise + signal))
    split_ratios = np.where(is_split & ~is_halted, rng.choice([5, 0.2], bar_count), 1)
    issue_ratios = np.where(is_issue & ~is_halted & ~is_split, 1.5, 1)
    ratios = split_ratios * issue_ratios
    closes = np.ceil(rng.uniform(5e3, 1e5) * np.exp(returns.cumsum()) / ratios.cumprod())
    base_prices = np.ceil(np.append(closes[0], closes[:-1] / ratios[1:]))
    opens = np.ceil(base_prices * (1 + open_noise * RETURN_STD / 4))
    range_factors = 1 + abs(range_noise) * RETURN_STD / 4
    listed_ratios = np.append(np.ones(ISSUE_LISTING_BARS), issue_ratios)[:bar_count]
    share_counts = np.rint(rng.uniform(1e7, 1e8) * (split_ratios * listed_ratios).cumprod())
    volumes = np.ceil(share_counts * rng.uniform(0.002, 0.02) * np.exp(0.4 * volume_shocks))
    is_traded = ~is_halted
    return {
        "Close": closes,
        "Changes": closes - base_prices,
        "Volume": volumes * is_traded,
        "Open": opens * is_traded,
        "High": np.ceil(np.maximum(opens, closes) * range_factors) * is_traded,
        "Low": np.ceil(np.minimum(opens, closes) / range_factors) * is_traded,
        "Marcap": closes * share_counts,
        "Stocks": share_counts.astype(int),
    }


def write_marcap(rows: pd.DataFrame, directory: Path) -> None:
    """Write `rows` to `directory`, as one file for each of their years."""
    directory.mkdir(parents=True, exist_ok=True)
    for year, year_rows in rows.groupby(rows["Date"].dt.year):
        year_rows.to_parquet(directory / f"marcap-{year}.parquet", index=False)
