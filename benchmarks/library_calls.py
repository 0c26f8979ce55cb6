"""Time each library call on one price file, in a new process, and print the seconds as JSON."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import a3c_trader as at

TRAINING_FLAGS = {"steps": 500_000, "fee": 0.00001, "slippage": 0, "holdout": 0.1}


def time_library_calls(price_path: str, output_directory: Path) -> dict[str, float]:
    """Return the elapsed seconds of each library call on `price_path`, by row label."""
    seconds_by_label = {}

    def time_call(label: str, function: Callable[[], Any]) -> Any:
        start_time = time.perf_counter()
        return_value = function()
        seconds_by_label[label] = time.perf_counter() - start_time
        return return_value

    prices = time_call("`load_prices`, with the imports", lambda: at.load_prices(price_path))
    model = time_call("`train`, 500,000 steps", lambda: at.train(prices, **TRAINING_FLAGS))
    time_call("`update`, as many", lambda: at.update(model, prices, **TRAINING_FLAGS))
    result = time_call("`backtest` of the model", lambda: at.backtest(model, prices))
    target_weights = (prices["close"] > prices["close"].rolling(50).mean()).astype(float)
    time_call("`backtest` of a rule", lambda: at.backtest(target_weights, prices, holdout=0.1))
    time_call("`Result.save`", lambda: result.save(output_directory / "logs"))
    time_call("`Model.save`", lambda: model.save(output_directory / "model"))
    loaded_model = time_call("`load_model`", lambda: at.load_model(output_directory / "model"))
    time_call("`predict`", lambda: loaded_model.predict(prices))
    return seconds_by_label


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(time_library_calls(sys.argv[1], Path(temporary_directory))))
