"""Compare both networks with the random baseline on NASDAQ, then train on a simulated market.

    python examples/demo.py [flags for every run, such as --workers 1]

The simulated market has a signal, so it shows a significant result (`skill`). The runs use a
separate `--home` directory under logs/, so they are not counted among your holdout tests or models.
"""

import datetime as dt
import os
import sys
import webbrowser
from pathlib import Path

from a3c_trader.main import main

ROOT_DIRECTORY = Path("logs", f"demo-{dt.datetime.now():%Y%m%d-%H%M%S}")


def run_command(name: str, flags: str) -> Path:
    """Run the command line with `flags` as the run `name`, and return the path of its plot."""
    print(f"\n$ python main.py {flags} --name {name}", flush=True)
    arguments = [*flags.split(), "--name", name, "--home", str(ROOT_DIRECTORY), *sys.argv[1:]]
    if exit_status := main(arguments):
        sys.exit(exit_status)
    return ROOT_DIRECTORY / "logs" / name / "pl.png"


def open_plot(path: Path) -> None:
    """Show `path` in the system's viewer, if there is a display."""
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        webbrowser.open(path.absolute().as_uri())


run_command("LSTMDNN", "--code NASDAQ --model LSTMDNN")
run_command("DNN", "--code NASDAQ --model DNN")
run_command("monkey", "--code NASDAQ --mode monkey")
comparison_plot = run_command("NASDAQ", "--mode compare --runs LSTMDNN DNN monkey")
open_plot(comparison_plot)
simulated_plot = run_command("SIMULATED", "--code SIMULATED")
open_plot(simulated_plot)
print(f"\nReal prices: {comparison_plot}\nSkill, on a simulated market: {simulated_plot}")
