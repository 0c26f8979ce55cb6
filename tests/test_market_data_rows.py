"""Market data from a later bar equals the same rows of the whole."""

import pytest

from a3c_trader.data.market_data import MarketData
from benchmarks.make_marcap import make_marcap
from tests.helpers import resolve_universe_call


@pytest.mark.parametrize("is_unadjusted", [False, True])
def test_first_index_only_drops_rows(is_unadjusted):
    rows = make_marcap(6, "2022-01-03", "2023-03-31", event_rate=0.03)
    settings, universe = resolve_universe_call(rows)
    for prices in universe.price_series:
        instrument = universe.build_instrument(prices.code, prices.market, settings.account)
        bars = prices.bars.assign(funding=1e-4, assumed_rolls=0.01, assumed_carry=prices.bars.low)
        first_index = len(bars) // 2
        data = MarketData.from_bars(bars, instrument, 0, is_unadjusted, first_index)
        expected = MarketData.from_bars(bars, instrument, 0, is_unadjusted).slice_rows(first_index)
        for name in ("dates", "bars", "half_spreads"):
            assert getattr(data, name).tolist() == getattr(expected, name).tolist()
