"""The table of modes, which says what each value of `--mode` does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    """The properties of one `--mode`.

    Attributes:
        trains: It learns, so it reads the learning settings.
        loads_model: It starts from a saved model.
        runs_model: It builds or runs a network, so it reads that model's settings.
        makes_orders: It makes orders for the next open.
        reads_latest_bars: Its default range ends at the newest bar.
        reads_holdout_tests: It needs the registry of earlier tests on the same bars.
        supports_pool: It works with `--pool`.
        supports_tasks: It works with `--env`.
    """

    trains: bool = False
    loads_model: bool = False
    runs_model: bool = True
    makes_orders: bool = False
    reads_latest_bars: bool = False
    reads_holdout_tests: bool = True
    supports_pool: bool = False
    supports_tasks: bool = False


MODES = {
    "train": Mode(trains=True, supports_pool=True, supports_tasks=True),
    "test": Mode(loads_model=True, supports_pool=True, supports_tasks=True),
    "update": Mode(
        trains=True,
        loads_model=True,
        reads_latest_bars=True,
        supports_pool=True,
        supports_tasks=True,
    ),
    "monkey": Mode(loads_model=True, runs_model=False, reads_holdout_tests=False),
    "predict": Mode(loads_model=True, makes_orders=True, reads_latest_bars=True),
    "paper": Mode(
        loads_model=True, makes_orders=True, reads_latest_bars=True, reads_holdout_tests=False
    ),
    "trade": Mode(
        loads_model=True, makes_orders=True, reads_latest_bars=True, reads_holdout_tests=False
    ),
    "data": Mode(runs_model=False, reads_holdout_tests=False),
    "search": Mode(trains=True, supports_pool=True),
    "compare": Mode(runs_model=False),
    "walkforward": Mode(trains=True),
    "gui": Mode(runs_model=False),
}
