"""The sessions that a Korean universe lacks, from the broker's daily bars."""

import contextlib
import json
import logging
from pathlib import Path

import pandas as pd

from a3c_trader.brokers.kis import BAR_FIELDS, KisBroker
from a3c_trader.brokers.timing import SessionCalendar
from a3c_trader.data.top_up import append_sessions
from a3c_trader.data.universe import Universe
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

MAX_TOP_UP_SESSIONS = 3
AFTER_HOURS_DURATION = pd.Timedelta(hours=2.5)  # until which a bar's volume grows


def top_up_universe(
    universe: Universe, broker: KisBroker, calendar: SessionCalendar, settings: Settings
) -> Universe:
    """Return `universe` with the sessions that have ended since its last one."""
    dates = calendar.list_complete_dates(broker.clock.get_time() - AFTER_HOURS_DURATION)
    if dates.empty:
        return universe
    if len(dates) > MAX_TOP_UP_SESSIONS:
        raise UserError(
            f"The prices are stale: they lack {len(dates):,} sessions, and --top_up adds at most "
            f"{MAX_TOP_UP_SESSIONS}. Refresh them."
        )
    codes = [
        prices.code for prices in universe.price_series if prices.dates[-1] == calendar.last_date
    ]
    host = "live" if broker.connection.is_live else "demo"
    cache_path = Path(
        settings.run.home, "data", "downloads", f"kis-{host}-{dates[-1]:%Y%m%d}.jsonl"
    )
    bars_by_code = fetch_bars(broker, codes, dates[-1], cache_path)
    rows = [{"code": code} | bar for code in codes for bar in bars_by_code[code]]
    table = pd.DataFrame(rows, columns=["date", "code", *BAR_FIELDS])
    table["date"] = pd.to_datetime(table["date"], format="%Y%m%d")
    table = table[table["date"].isin(dates)]
    return append_sessions(universe, table, settings) if len(table) else universe


def fetch_bars(
    broker: KisBroker, codes: list[str], last_date: pd.Timestamp, cache_path: Path
) -> dict[str, list[JsonObject]]:
    """Return the recent bars of `codes`. Each takes a call, so `cache_path` keeps them all."""
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    for old_path in cache_path.parent.glob(f"{cache_path.stem[:-8]}*.jsonl"):
        if old_path != cache_path:
            old_path.unlink()
    bars_by_code: dict[str, list[JsonObject]] = {}
    for line in cache_path.read_bytes().splitlines() if cache_path.exists() else ():
        with contextlib.suppress(ValueError):  # an interrupted write
            bars_by_code |= json.loads(line)
    if new_codes := [code for code in codes if code not in bars_by_code]:
        minutes = len(new_codes) * broker.connection.call_interval_seconds / 60
        log.info(
            f"Fetching the bars of {len(new_codes):,} codes, in {minutes:.0f} minutes or more."
        )
    first_date = last_date - pd.DateOffset(weeks=3)  # beyond the longest holiday
    with cache_path.open("a", encoding="utf-8", buffering=1) as cache:
        for code in new_codes:
            bars = bars_by_code[code] = broker.fetch_daily_bars(code, first_date, last_date)
            if any(bar["date"] == f"{last_date:%Y%m%d}" for bar in bars):
                cache.write(f"\n{json.dumps({code: bars})}\n")
    return bars_by_code
