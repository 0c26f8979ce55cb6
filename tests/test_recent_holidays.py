"""Computing only XKRX's recent holidays changes no schedule."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

# The library memoizes holidays in global state, so each order of requests needs a new process.
SCRIPT = """
import sys
import pandas as pd
from a3c_trader.data.calendars import KOREAN_RECENT_RANGE, build_schedule
start, end = KOREAN_RECENT_RANGE
def format_schedule(margin_days):
    margin = pd.Timedelta(days=margin_days)
    return build_schedule("XKRX", start - margin, end + margin)[0].to_csv()
print(*map(format_schedule, map(int, sys.argv[1:])), sep="|", end="")
"""


def read_schedules(*margin_days):
    command = [sys.executable, "-c", SCRIPT, *margin_days]
    return subprocess.check_output(command, cwd=ROOT, text=True).split("|")


@pytest.mark.slow
def test_recent_schedule_is_part_of_the_complete_one():
    recent, complete_after_recent = read_schedules("-1", "800")
    (complete,) = read_schedules("800")
    assert complete_after_recent == complete
    rows = recent.partition("\n")[2]
    assert rows.startswith("2020-01-02") and rows in complete
    assert "\n2025-05-06" not in rows  # a substitute for a lunar holiday on Children's Day
