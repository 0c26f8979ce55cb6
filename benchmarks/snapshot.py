"""Record the outputs of every mode, and compare two recordings.

A change that must not alter behaviour is checked by recording before and after it:

    python -m benchmarks.snapshot record before
    python -m benchmarks.snapshot record after
    python -m benchmarks.snapshot compare before after

Only the command line and the public calls are used, so the same file runs on any commit.
"""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from a3c_trader.main import main as run_command

import a3c_trader as at
from a3c_trader.threads import limit_blas_threads
from benchmarks.make_market import make_market
from benchmarks.make_universe import make_universe

BUDGET = "--workers 1 --steps 40000"
SHORT_BUDGET = "--workers 1 --steps 4000"
SHARES = "--portfolio --data shares.parquet"
FUTURES = "--portfolio --data shares.parquet --market futures --multiplier 1"
COMMANDS = {
    "lstm": f"--data TREND.csv {BUDGET}",
    "dnn": f"--data TREND.csv --model DNN --stop_loss 0.03 --ensemble 2 {BUDGET}",
    "noise": "--data NOISE.csv --model DNN --workers 1 --language ko",
    "short": f"--data TREND.csv --model DNN --market perpetual --leverage 3 --holdout 0 {BUDGET}",
    "qlearning": f"--data TREND.csv --model QLEARNING {SHORT_BUDGET}",
    "gru": f"--data TREND.csv --model GRU --orders increment {SHORT_BUDGET}",
    "dvrl": f"--data TREND.csv --model DVRL --particles 4 {SHORT_BUDGET}",
    "hike": f"--config mountain_hike --model GRU {SHORT_BUDGET}",
    "test": "--mode test --load lstm --fee 0.002",
    "test-network": "--mode test --load noise --no_fallback",
    "update": f"--mode update --load dnn {BUDGET}",
    "monkey": "--mode monkey --data TREND.csv",
    "predict": "--mode predict --load dnn --cash 50000 --position 3 --entry_price 100",
    "predict-noise": "--mode predict --load noise",
    "predict-gru": "--mode predict --load gru --no_fallback",
    "data": "--mode data --data TREND.csv",
    "folds": f"--mode walkforward --folds 2 --data NOISE.csv --model DNN {BUDGET}",
    "search": f"--mode search --trials 2 --data TREND.csv --model DNN {BUDGET}",
    "pool": f"--pool --data TREND.csv NOISE.csv --model DNN {BUDGET}",
    "batch": f"--data TREND.csv NOISE.csv --model DNN {BUDGET}",
    "compare": "--mode compare --runs lstm noise monkey",
    "shares": f"{SHARES} --model DNN --take_profit 0.1 {BUDGET}",
    "shares-noise": f"--portfolio --data fair.parquet --model DNN {BUDGET}",
    "futures": f"{FUTURES} --model DNN {BUDGET}",
    "shares-test": "--mode test --load shares --positions 3",
    "shares-update": f"--mode update --load shares {BUDGET}",
    "shares-monkey": "--mode monkey --load shares",
    "fair-monkey": "--mode monkey --portfolio --data fair.parquet --home empty",
    "shares-predict": "--mode predict --load shares --cash 100000 --holdings holdings.csv",
    "futures-predict": "--mode predict --load futures --no_fallback --cash 1000000",
    "shares-data": f"--mode data {SHARES}",
    "shares-folds": f"--mode walkforward --folds 2 {SHARES} --model DNN {BUDGET}",
    "shares-compare": "--mode compare --runs shares shares-noise shares-monkey",
}
PAPER_ACCOUNTS = {
    "paper": ("--load dnn --cash 1e7", "--position 5 --entry_price 100"),
    "shares-paper": ("--load shares --cash 100000", "--holdings holdings.csv --cash 90000"),
}
PAPER_DATES = ("20221121", "20221122", "20221123", "20221215", "20221216", "20221219", "20221220")
VOLATILE_KEYS = {"seconds", "created", "written_at", "version"}
VOLATILE_KEYS |= {"steps_per_second", "windows_per_second"}
# These hold times, or paths of the recording.
IGNORED_FILES = ("*.log", "*.keras", "*.pdf", "*.toml", "*.lock", "batch.json", "*.mp4")


def write_inputs() -> None:
    make_market("trend", 900, edge=0.8)[0].to_csv("TREND.csv")
    make_market("noise", 900)[0].to_csv("NOISE.csv")
    make_universe(30, 500, edge=0.5).to_parquet("shares.parquet")
    make_universe(30, 500, seed=1).to_parquet("fair.parquet")
    Path("holdings.csv").write_text("code,quantity\nS0001X,10\nS0002X,20\n", encoding="utf-8")


def record_command(name: str, flags: str) -> None:
    with (
        Path(f"{name}.log").open("a", encoding="utf-8") as output,
        contextlib.redirect_stdout(output),
        limit_blas_threads(),
    ):
        if run_command([*flags.split(), "--name", name]):
            raise SystemExit(f"Failed: {flags}")


def record_library_calls() -> None:
    budget: dict[str, Any] = {"model": "DNN", "workers": 1, "steps": 40_000}
    prices = at.load_prices("TREND.csv")
    model = at.update(at.train(prices, **budget), prices, workers=1, steps=4000)
    at.backtest(model, prices).save("logs/library-model")
    at.backtest((prices["close"].diff(20) > 0) * 1.0, prices).save("logs/library-rule")
    universe = at.load_prices("shares.parquet", portfolio=True)
    portfolio_model = at.train(universe, **budget)
    at.backtest(portfolio_model, universe).save("logs/library-shares")
    weights = (universe["close"].pct_change(5).rank(axis=1) <= 4) / 4
    at.backtest(weights, universe).save("logs/library-weights")
    predictions = [
        model.predict(prices, cash=1e6).summary,
        portfolio_model.predict(universe, cash=1e5, holdings={"S0001X": 10}).summary,
    ]
    Path("predictions.json").write_text(json.dumps(predictions), encoding="utf-8")


def record_outputs(directory: Path) -> None:
    directory.mkdir(parents=True)
    os.chdir(directory)
    write_inputs()
    for name, flags in COMMANDS.items():
        record_command(name, flags)
    for name, (opening, correction) in PAPER_ACCOUNTS.items():
        for date in PAPER_DATES:
            flags = {PAPER_DATES[0]: opening, PAPER_DATES[-2]: correction}.get(date, "")
            record_command(name, f"--mode paper --end_date {date} {flags}")
    record_command("paper-compare", "--mode compare --runs paper shares-paper")
    record_library_calls()


def flatten_json(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in VOLATILE_KEYS:
                yield from flatten_json(item, f"{path}/{key}")
    else:
        yield path, value


def read_output(path: Path, root: Path) -> dict[str, Any]:
    """Return the parts of the file at `path` that must repeat, without the directory `root`."""
    content = path.read_bytes().replace(root.absolute().as_posix().encode(), b"")
    if path.suffix == ".json":
        return dict(flatten_json(json.loads(content)))
    if path.suffix == ".jsonl":
        return dict(flatten_json([json.loads(line) for line in content.splitlines() if line]))
    if path.suffix == ".csv":
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        table = table.drop(columns=list(VOLATILE_KEYS), errors="ignore")
        return {"columns": list(table)} | table.to_dict("list")
    return {"content": re.sub(rb"a3c-trader \d[\d.]+", b"", content)}


def list_differences(before: Path, after: Path) -> Iterator[str]:
    names = {path.relative_to(root) for root in (before, after) for path in root.rglob("*.*")}
    for name in sorted(name for name in names if not any(map(name.match, IGNORED_FILES))):
        if not ((before / name).exists() and (after / name).exists()):
            yield f"{name}: only in one recording"
            continue
        old, new = (read_output(root / name, root) for root in (before, after))
        if keys := [key for key in old | new if old.get(key, ...) != new.get(key, ...)]:
            yield f"{name}: {' '.join(keys[:6])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("directories", nargs="+", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "record":
        record_outputs(*arguments.directories)
    elif differences := list(list_differences(*arguments.directories)):
        raise SystemExit("\n".join(differences))


if __name__ == "__main__":
    main()
