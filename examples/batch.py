"""Train both networks on several tickers and seeds, and then compare all the runs.

    python examples/batch.py [flags for every run, such as --max_seconds 10]

Run it again to resume after an interruption: completed runs are reused.
"""

import subprocess
import sys
from pathlib import Path

MAIN_COMMAND = [sys.executable, str(Path(__file__).resolve().parent.parent / "main.py")]
CODES = ["NASDAQ", "SP500"]  # or other tickers, such as "005380" and "005930"
BATCH_NAMES = {"LSTMDNN": "example-lstm", "DNN": "example-dnn"}

extra_flags = sys.argv[1:]
for model, name in BATCH_NAMES.items():
    flags = ["--code", *CODES, "--model", model, "--seeds", "2", "--jobs", "2", "--name", name]
    subprocess.run([*MAIN_COMMAND, *flags, "--resume", *extra_flags], check=True)
compare_flags = ["--mode", "compare", "--runs", *BATCH_NAMES.values()]
subprocess.run([*MAIN_COMMAND, *compare_flags, *extra_flags], check=True)
