"""The export of signals.csv, which is derived from the journal and is therefore append-only."""

import contextlib
import csv
import io
from pathlib import Path

from a3c_trader.paper.journal import Journal
from a3c_trader.report.run_directory import escape_csv_formula
from a3c_trader.utils import atomic_write, resolve_latest_path

SIGNALS_FILE = "signals.csv"
SIGNAL_COLUMNS = "date", "code", "quantity", "written_at", "late", "model"


def encode_signals(journal: Journal) -> bytes:
    """Return the content of signals.csv for `journal`.

    The first signal determines the byte-order mark, because later signals may only append bytes.
    """
    buffer = io.StringIO()
    encoding = ""
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(SIGNAL_COLUMNS)
    for signal, entry in journal.signals:
        for order in signal.orders or [{"code": entry.code, "quantity": 0}]:
            row = (
                order["code"],
                order["quantity"],
                signal.written_at,
                signal.is_late,
                entry.model.name,
            )
            writer.writerow([signal.date, *map(escape_csv_formula, row)])
        encoding = encoding or ("utf-8" if buffer.getvalue().isascii() else "utf-8-sig")
    return buffer.getvalue().encode(encoding, "replace")


def write_signals(journal: Journal, directory: Path) -> None:
    """Write signals.csv in `directory`, unless it is up to date with `journal`."""
    content = encode_signals(journal)
    with contextlib.suppress(FileNotFoundError):
        if resolve_latest_path(directory / SIGNALS_FILE).read_bytes() == content:
            return
    with atomic_write(directory / SIGNALS_FILE) as temporary_path:
        temporary_path.write_bytes(content)
