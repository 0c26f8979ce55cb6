"""Train reinforcement-learning agents to trade, and test them honestly.

    import a3c_trader as at

    prices = at.load_prices("NASDAQ")
    result = at.backtest(at.train(prices), prices)

Importing this changes nothing in the host program. Each name is loaded when it is first used.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.7.0"
__all__ = [
    "Model",
    "Prices",
    "Result",
    "RunError",
    "Universe",
    "UserError",
    "backtest",
    "load_model",
    "load_prices",
    "train",
    "update",
    "walk_forward",
]

# In a checkout, six of the modules lie beside the package. The wheel has them inside it.
if not Path(__file__).with_name("learner.py").exists():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from a3c_trader.api import (
        Model,
        Prices,
        Result,
        RunError,
        Universe,
        UserError,
        backtest,
        load_model,
        load_prices,
        train,
        update,
        walk_forward,
    )


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("a3c_trader.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
