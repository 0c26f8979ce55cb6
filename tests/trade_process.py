"""Runs main.py in its own process, with the demo host rerouted: PORT TIME ARGUMENT..."""

import sys

from pytest import MonkeyPatch

import main
from a3c_trader.commands.trade import TradeCommand
from tests.fake_hosts import SimulatedClock, route_requests
from tests.fake_kis import DEMO_ORIGIN

if __name__ == "__main__":
    port, now, *arguments = sys.argv[1:]
    monkeypatch = MonkeyPatch()
    SimulatedClock(now).install(monkeypatch)
    route_requests(monkeypatch, {DEMO_ORIGIN: int(port)})
    monkeypatch.setattr(TradeCommand, "write_result", lambda *_: None)
    sys.exit(main.main(arguments))
