"""A paper account's append-only journal, with one line of JSON for each update.

The account's other files are derived from it. A partially written last line is ignored.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct, field

from a3c_trader.migrations import JOURNAL_FORMAT, NewerFormatError, migrate_journal_entry
from a3c_trader.paper.account import ActionRecord, BarRecord, PaperAccount
from a3c_trader.serialization import JsonObject, encode_json, to_json_object
from a3c_trader.utils import UserError, retry_on_permission_error

JOURNAL_FILE = "journal.jsonl"


class Signal(Struct, frozen=True):
    """The orders after the close of `date`.

    Attributes:
        is_late: Whether the open that they are for had passed at `written_at`.
        is_replay: Whether it simulates a past date, so that it fills at that open anyway.
        orders: The rows of orders.csv.
        stops: The rows of stops.csv.
        prediction: The value of `prediction` in summary.json.
        delay: The bars between the next open and the one that they are for.
    """

    date: str = field(name="date")
    written_at: str = field(name="written_at")
    is_late: bool = field(name="late")
    orders: list[JsonObject] = field(name="orders")
    stops: list[JsonObject] = field(name="stops")
    prediction: JsonObject = field(name="about")
    is_replay: bool = field(name="replay")
    delay: int = field(default=0, name="delay")


class ModelReference(Struct, frozen=True):
    """The model that the account uses. A copy of it is in the subdirectory `directory`."""

    name: str = field(name="name")
    created_at: str = field(name="created")
    directory: str = field(name="folder")


class JournalEntry(Struct, frozen=True):
    """The result of one update of the account.

    Attributes:
        code: The traded code, or the universe's name.
        is_fallback: Whether the baseline policy generated the orders.
        flags: The settings that later sessions inherit.
        bars: The bars since the previous entry.
        account: The account, with the orders of `signal` pending.
        signal: The new orders, or None if those of the previous entry stand.
        revised_actions: The corporate actions of earlier bars that were settled before `bars`.
        renames: The new code of each code that was renamed before `bars`.
        code_count: The number of a portfolio's codes that traded on the account's date.
        is_corrected: Whether the user corrected the account.
        replaced_count: The number of preceding effective entries that this one replaces, apart
            from their signals.
    """

    code: str = field(name="code")
    is_portfolio: bool = field(name="is_portfolio")
    is_fallback: bool = field(name="only_holds")
    bars_per_year: float = field(name="bars_per_year")
    flags: JsonObject = field(name="flags")
    model: ModelReference = field(name="model")
    bars: list[BarRecord] = field(name="days")
    account: PaperAccount = field(name="account")
    signal: Signal | None = field(name="signal")
    revised_actions: list[ActionRecord] = field(default_factory=list, name="revised")
    renames: dict[str, str] = field(default_factory=dict, name="renamed")
    code_count: int | None = field(default=None, name="code_count")
    is_corrected: bool = field(default=False, name="corrected")
    replaced_count: int = field(default=0, name="replaces")


@dataclass
class Journal:
    """The `entries` of the journal file at `path`. The caller must hold the account's lock."""

    path: Path
    entries: list[JournalEntry]
    end_offset: int = 0  # bytes up to the end of the last complete entry, without its newline

    @classmethod
    def from_directory(cls, directory: Path) -> Journal:
        """Read the journal in `directory`. A missing file gives an empty journal."""
        journal = cls(directory / JOURNAL_FILE, [])
        lines = journal.path.read_bytes().split(b"\n") if journal.path.exists() else []
        offset = 0
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                journal._load_line(line, line_number, offset, is_last=line_number == len(lines))
            offset += len(line) + 1
        return journal

    def _load_line(self, line: bytes, line_number: int, offset: int, is_last: bool) -> None:
        try:
            fields = migrate_journal_entry(json.loads(line))
            self.entries.append(msgspec.convert(fields, JournalEntry))
            self.end_offset = offset + len(line)
        except NewerFormatError:
            raise UserError(
                f"{self.path} was written by a newer a3c-trader. Upgrade this one."
            ) from None
        except ValueError, KeyError, TypeError, AttributeError:
            if not is_last:  # an unterminated last line is an interrupted write
                raise UserError(
                    f"Line {line_number} of {self.path} is damaged. Restore the file from a "
                    "backup, or start an account under another --name."
                ) from None

    def append_entry(self, entry: JournalEntry) -> None:
        """Write `entry` after the last complete entry, and sync the file to disk."""
        text = encode_json({"format": JOURNAL_FORMAT, **to_json_object(entry)})
        separator = b"\n" if self.end_offset else b""
        line = separator + text.encode()
        self.path.touch()
        retry_on_permission_error(self._write_bytes, line + b"\n")
        self.entries.append(entry)
        self.end_offset += len(line)

    def _write_bytes(self, content: bytes) -> None:
        """Write `content` at `end_offset`. On failure, truncate after the last entry's newline."""
        with self.path.open("rb+", buffering=0) as file:
            try:
                file.truncate(self.end_offset)
                file.seek(self.end_offset)
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(self.end_offset + 1 if self.end_offset else 0)
                raise

    @property
    def last_entry(self) -> JournalEntry | None:
        return self.entries[-1] if self.entries else None

    @property
    def effective_entries(self) -> list[JournalEntry]:
        """The entries that no later one replaces."""
        entries: list[JournalEntry] = []
        for entry in self.entries:
            entries[len(entries) - entry.replaced_count :] = [entry]
        return entries

    @property
    def bars(self) -> list[BarRecord]:
        return [bar for entry in self.effective_entries for bar in entry.bars]

    @property
    def replayed_signal_count(self) -> int:
        return sum(signal.is_replay for signal, _ in self.signals)

    @property
    def signals(self) -> list[tuple[Signal, JournalEntry]]:
        return [(entry.signal, entry) for entry in self.entries if entry.signal]
