"""The choice of a universe's constituents on each date: the codes that may be bought."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from a3c_trader.data.code_calendars import DELISTING_GRACE_SESSIONS, fill_closed_dates
from a3c_trader.data.exclusions import compute_exclusion_mask, describe_exclusions
from a3c_trader.data.liquidity import compute_mean_traded_value
from a3c_trader.data.symbol_matching import format_code_list, normalize_code
from a3c_trader.data.timestamps import DAY, infer_bar_interval
from a3c_trader.data.universe import ConstituentRules, Universe
from a3c_trader.settings import Settings
from a3c_trader.settings.account import AccountSettings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

# In bars of the calendar. Daily reconstitution would cause turnover near the liquidity cutoff.
RECONSTITUTION_INTERVAL_BARS = 30
EXCLUSION_SETTINGS = ("exclude", "min_price", "standard_exclusions")


def assign_constituents(
    universe: Universe, settings: Settings, intervals: pd.DataFrame | None
) -> Universe:
    """Return `universe` with the constituents of the membership `intervals`, or else of --liquid.

    The selected range is trimmed to the first and last dates that have constituents.
    """
    max_count = settings.universe.liquid
    if intervals is not None:
        warn_of_missing_members(universe, intervals)
    elif universe.is_tradable.sum(1).max() > max_count and all(
        prices.bars["traded"].isna().all() for prices in universe.price_series
    ):
        raise UserError(
            f"There are no volumes to choose the {max_count:,} most liquid codes by. "
            f"Give --members, or --liquid {len(universe.price_series)} for all."
        )
    is_member = compute_member_mask(universe, intervals)
    rows = universe.rows
    offsets = np.flatnonzero(is_member[rows.start : rows.stop].any(1))
    if not len(offsets):
        raise UserError("No code is a member between those dates. Check --members and the dates.")
    trimmed_rows = range(rows.start + int(offsets[0]), rows.start + int(offsets[-1]) + 1)
    if trimmed_rows.stop < rows.stop:
        end = universe.format_date_range(trimmed_rows)["last"]
        log.warning(f"The membership ends on {end}, so later bars are left out. Extend --members.")
    rules = ConstituentRules(settings.universe, settings.account, intervals)
    return select_constituents(replace(universe, rows=trimmed_rows), is_member, rules)


def update_exclusions(universe: Universe, settings: Settings) -> Universe:
    """Return `universe` under the exclusions of `settings`, if it was loaded under others."""
    rules = universe.constituent_rules
    assert rules
    exclusions = {name: getattr(settings.universe, name) for name in EXCLUSION_SETTINGS}
    portfolio_settings = replace(rules.settings, **exclusions)
    if portfolio_settings == rules.settings:
        return universe
    is_member = compute_member_mask(universe, rules.intervals)
    return select_constituents(universe, is_member, rules._replace(settings=portfolio_settings))


def select_constituents(
    universe: Universe, is_member: np.ndarray, rules: ConstituentRules
) -> Universe:
    """Return `universe` with those of `is_member` as constituents that `rules` allow."""
    is_constituent = is_member & ~compute_exclusion_mask(universe, rules.settings)
    description = describe_exclusions(universe, rules.settings)
    if description:
        log.info(description)
    if not is_constituent[universe.rows.start : universe.rows.stop].any():
        raise UserError(f"Every code is excluded on every date. {description} Exclude fewer.")
    if rules.intervals is None:
        is_constituent = select_liquid_constituents(
            universe, is_constituent, rules.settings.liquid, rules.account
        )
    return replace(universe, is_constituent=is_constituent, constituent_rules=rules)


def compute_member_mask(universe: Universe, intervals: pd.DataFrame | None) -> np.ndarray:
    """Return a (dates, codes) mask of the active codes, within their `intervals` if given."""
    is_member = compute_active_mask(universe)
    if intervals is not None:
        is_member &= select_declared_constituents(universe, intervals)
    return is_member


def warn_of_missing_members(universe: Universe, intervals: pd.DataFrame) -> None:
    first_date, last_date = universe.calendar[[universe.rows.start, universe.rows.stop - 1]]
    is_in_range = ~(intervals["start"] > last_date) & ~(intervals["end"] < first_date)
    is_missing = is_in_range & ~intervals["code"].map(normalize_code).isin(universe.code_indices)
    if missing_codes := intervals["code"][is_missing].unique().tolist():
        log.warning(
            f"{len(missing_codes):,} of the members have no bars here: "
            f"{format_code_list(missing_codes)}."
        )


def extend_by_grace_period(is_tradable: np.ndarray) -> np.ndarray:
    """Return whether `is_tradable` was true in any of the last `DELISTING_GRACE_SESSIONS` rows."""
    is_active = is_tradable.copy()
    for lag in range(1, DELISTING_GRACE_SESSIONS):
        is_active[lag:] |= is_tradable[:-lag]
    return is_active


def compute_active_mask(universe: Universe) -> np.ndarray:
    """Return a (dates, codes) mask of the listed codes that traded in their own recent sessions."""
    is_active = extend_by_grace_period(universe.is_tradable)
    for column, is_closed in universe.listings.calendars.list_closures():
        is_active_by_session = extend_by_grace_period(universe.is_tradable[~is_closed, column])
        is_active[:, column] = fill_closed_dates(is_active_by_session, is_closed)
    for column, start_row, stop_row, _ in universe.listings.delistings.tolist():
        is_active[start_row:stop_row, column] = False
    return is_active


def select_declared_constituents(universe: Universe, intervals: pd.DataFrame) -> np.ndarray:
    """Return a (dates, codes) mask of the tickers within their membership `intervals`."""
    calendar = universe.calendar
    is_declared = np.zeros(universe.is_tradable.shape, bool)
    start_indices = calendar.searchsorted(intervals["start"].fillna(calendar[0]))
    end_times = intervals["end"].fillna(calendar[-1])
    is_date_only = end_times == end_times.dt.normalize()
    end_times = end_times.mask(is_date_only, end_times + DAY - pd.Timedelta(1, "us"))
    stop_indices = calendar.searchsorted(end_times, "right")
    for code, start_index, stop_index in zip(
        intervals["code"].map(normalize_code), start_indices, stop_indices, strict=True
    ):
        if code in universe.code_indices:
            is_declared[start_index:stop_index, universe.code_indices[code]] = True
    return is_declared


def select_liquid_constituents(
    universe: Universe, is_eligible: np.ndarray, max_count: int, account: AccountSettings
) -> np.ndarray:
    """Return a (dates, codes) mask of the `max_count` eligible tickers of highest traded value.

    Tickers are ranked at each reconstitution. Between reconstitutions, the next in rank replaces
    a constituent that is no longer in `is_eligible`.
    """
    is_selected = is_eligible.copy()
    if is_selected.sum(1).max() <= max_count:
        return is_selected
    calendar = universe.calendar
    periods = (calendar - pd.Timestamp(0)) // (
        RECONSTITUTION_INTERVAL_BARS * infer_bar_interval(calendar)
    )
    start_indices = np.flatnonzero(np.diff(periods, prepend=periods[0] - 1))
    start_times = calendar.values[start_indices]
    liquidity = np.zeros((len(start_indices), len(universe.price_series)))
    for code_index, prices in enumerate(universe.price_series):
        bar_counts = prices.dates.values.searchsorted(start_times, "right")
        multiplier = (
            universe.build_instrument(prices.code, prices.market, account).multiplier
            if universe.is_derivative
            else 1
        )
        liquidity[:, code_index] = (
            np.append(0, compute_mean_traded_value(prices.bars))[bar_counts] * multiplier
        )
    for start_index, stop_index, period_liquidity in zip(
        start_indices, [*start_indices[1:], None], liquidity, strict=True
    ):
        period_mask = is_selected[start_index:stop_index]
        ranking = np.flatnonzero(period_mask.any(0))
        ranking = ranking[np.argsort(-period_liquidity[ranking], kind="stable")]
        # No code can be selected that ranks below `max_count` codes that are eligible throughout.
        candidates = ranking[: period_mask.all(0)[ranking].cumsum().searchsorted(max_count) + 1]
        is_active = period_mask[:, candidates]
        period_mask[:] = False
        period_mask[:, candidates] = is_active & (is_active.cumsum(1) <= max_count)
    return is_selected
