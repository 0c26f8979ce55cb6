"""A run's log and model directories, and the readers and writers of its files."""

import contextlib
import csv
import datetime as dt
import io
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from a3c_trader.data.instruments import choose_instrument
from a3c_trader.data.symbols import infer_market_type
from a3c_trader.migrations import NewerFormatError, migrate_summary
from a3c_trader.processes import StopEvent
from a3c_trader.report.summary import RunSummary
from a3c_trader.serialization import JsonObject, encode_json
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import read_config, to_toml
from a3c_trader.training.model_files import METRICS_FILE, MODEL_FILE_PATTERNS
from a3c_trader.utils import (
    RunError,
    UserError,
    allocate_fallback_path,
    atomic_write,
    import_extra,
    resolve_latest_path,
    write_text,
)

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("a3c_trader")

SETTINGS_FILE = "settings.toml"
BATCH_FILE = "batch.json"
LOCK_FILE = ".lock"
SUMMARY_FILE = "summary.json"
ORDER_FILES = ("orders.csv", "stops.csv")
PLAIN_CODE_PATTERN = re.compile(r"[\w^][-\w.=/:^]*", re.ASCII)  # which needs no quotes or escapes


@dataclass(frozen=True)
class RunDirectory:
    root_directory: Path
    name: str  # contains a slash for a run inside a batch
    stop_event: StopEvent = field(default_factory=StopEvent, compare=False, repr=False)

    @property
    def log_directory(self) -> Path:
        return self.root_directory / "logs" / self.name

    @property
    def model_directory(self) -> Path:
        return self.root_directory / "models" / self.name

    def create_child(self, name: str) -> RunDirectory:
        """Return the nested run `name`, and create its log directory."""
        run = replace(self, name=f"{self.name}/{name}")
        run.log_directory.mkdir(parents=True, exist_ok=True)
        return run

    def write_settings(self, settings: Settings) -> None:
        write_text(self.log_directory / SETTINGS_FILE, to_toml(settings))

    def write_table(
        self,
        file_name: str,
        table: pd.DataFrame,
        float_format: Callable[[float], str] | None = None,
    ) -> None:
        """Write `table` as CSV. Non-ASCII text gets a byte-order mark, which Excel needs."""
        text_columns = table.select_dtypes(exclude=["number", "bool", "datetime"]).items()
        is_ascii = all(
            f"{name}{value}".isascii()
            for name, column in text_columns
            for value in column.astype("str").unique()
        )
        encoding = "utf-8" if is_ascii else "utf-8-sig"
        with atomic_write(self.log_directory / file_name) as temporary_path:
            table.to_csv(temporary_path, index=False, encoding=encoding, float_format=float_format)

    def write_order_table(self, file_name: str, table: pd.DataFrame) -> None:
        """Write a short `table` by code, with numbers as an order form takes them: 5, not 5.0."""
        float_format = partial(np.format_float_positional, trim="-")
        self.write_table(file_name, escape_text_columns(table), float_format)

    def write_numeric_table(self, file_name: str, table: pd.DataFrame) -> None:
        """Write a long `table` of dates, numbers and unquoted ASCII as CSV, faster than pandas."""
        from a3c_trader.report.tables import write_rows

        codes = table["code"].unique() if "code" in table else ()
        if "name" in table or not all(map(PLAIN_CODE_PATTERN.fullmatch, codes)):
            return self.write_table(file_name, escape_text_columns(table))

        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerow(map(escape_csv_formula, table))
        header = buffer.getvalue()
        with (
            atomic_write(self.log_directory / file_name) as temporary_path,
            temporary_path.open("wb") as stream,
        ):
            stream.write(header.encode("utf-8" if header.isascii() else "utf-8-sig"))
            write_rows(table, stream)

    def validate_order_files(self) -> None:
        """Raise RunError if a locked file of `ORDER_FILES` still has the previous orders."""
        for path in (self.log_directory / name for name in ORDER_FILES):
            if (latest_path := resolve_latest_path(path)) != path:
                raise RunError(
                    f"{path} is open in another program, so it still has the previous orders. "
                    f"The new ones are in {latest_path.name}. Close it, and repeat the command."
                )

    def write_summary(self, summary: RunSummary) -> None:
        """Write summary.json. Call this last, because the file marks the run as finished."""
        write_text(
            self.log_directory / SUMMARY_FILE,
            encode_json(summary.to_json_object(), indent=2) + "\n",
        )

    @property
    def is_finished(self) -> bool:
        return (self.log_directory / SUMMARY_FILE).is_file()

    def read_summary(self) -> RunSummary:
        try:
            fields = json.loads(resolve_latest_path(self.log_directory / SUMMARY_FILE).read_bytes())
            return RunSummary.from_json_object(migrate_summary(fields, self.read_costs))
        except NewerFormatError:
            raise UserError(
                f"{self.log_directory} was written by a newer a3c-trader. Upgrade this one."
            ) from None
        except OSError, ValueError, KeyError, TypeError:
            raise UserError(
                f"{self.log_directory} has no readable summary.json. Name a run that has finished."
            ) from None

    def read_settings(self) -> Settings:
        return Settings(**read_config(resolve_latest_path(self.log_directory / SETTINGS_FILE)))

    def read_costs(self, code: str) -> JsonObject | None:
        """Return the cost rates that this run's settings.toml gives `code`, if it is readable."""
        with contextlib.suppress(UserError):
            account = self.read_settings().account
            return choose_instrument(code, account.market or infer_market_type(code), account).costs
        return None

    def read_time_series(
        self, file_name: str, required_columns: Sequence[str] = ("equity",)
    ) -> pd.DataFrame:
        """Read a ledger or diagnostics table by date. `required_columns` must be fully numeric."""
        from a3c_trader.report.tables import read_time_series

        path = resolve_latest_path(self.log_directory / file_name)
        evaluation = self.read_summary().evaluation
        assert evaluation
        date_range = evaluation.significance.first_date, evaluation.significance.last_date
        try:
            return read_time_series(path, required_columns, date_range)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).strip()
            raise UserError(
                f"{path} is missing or damaged: {cause}. Run that test again."
            ) from None

    def read_metrics(self) -> pd.DataFrame:
        from a3c_trader.report.tables import read_metrics

        return read_metrics(resolve_latest_path(self.log_directory / METRICS_FILE))

    @contextlib.contextmanager
    def capture_log(self) -> Iterator[None]:
        """Copy log records to run.log.

        If a UserError ends the run before any results, delete its directory to free the name.
        """
        handler = open_log(self.log_directory / "run.log")
        log.addHandler(handler)
        has_user_error = False
        try:
            yield
        except BaseException as error:
            log.debug(f"Stopped: {str(error) or 'interrupted'}")
            has_user_error = isinstance(error, UserError)
            raise
        finally:
            log.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()
            file_names = {path.name for path in self.log_directory.rglob("*") if path.is_file()}
            if has_user_error and file_names <= {"run.log", SETTINGS_FILE, BATCH_FILE, LOCK_FILE}:
                shutil.rmtree(self.log_directory, ignore_errors=True)


def escape_csv_formula(value: Any) -> Any:
    """Escape `value` if it starts with a formula character, to prevent CSV injection."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def escape_text_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with `escape_csv_formula` applied to its `code` and `name`, if it has them."""
    names = table.columns.intersection(["code", "name"])
    return table.assign(**{name: table[name].map(escape_csv_formula) for name in names})


def open_log(path: Path) -> logging.FileHandler:
    """Return a handler that appends to `path`, or to a fallback file if `path` is locked."""
    try:
        handler = logging.FileHandler(resolve_latest_path(path), encoding="utf-8", errors="replace")
    except PermissionError:
        handler = logging.FileHandler(
            allocate_fallback_path(path), encoding="utf-8", errors="replace"
        )
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return handler


def create_run_directory(root_directory: str, name: str | None) -> RunDirectory:
    """Create the log directory of a new run, named `name` or else after the current time.

    mkdir is atomic, so concurrent processes never get the same directory.
    """
    timestamp = dt.datetime.now().strftime("%Y%m%d-%H%M%S")
    root = Path(root_directory)
    try:
        (root / "logs").mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(
            f"Cannot create {root / 'logs'}: {error.strerror}. Use another --home."
        ) from None
    for attempt in count(1):
        run = RunDirectory(root, name or (timestamp if attempt == 1 else f"{timestamp}-{attempt}"))
        with contextlib.suppress(FileExistsError):
            if not run.model_directory.exists():
                run.log_directory.mkdir()
                return run
        if name:
            break
    raise UserError(
        f"A run named {name} exists and will not be overwritten. Choose another --name."
    )


def list_model_runs(root_directory: Path) -> list[RunDirectory]:
    """Return the runs under `root_directory` that have model files, except hidden directories."""
    models_directory = root_directory / "models"
    directories = {
        path.parent.relative_to(models_directory)
        for pattern in MODEL_FILE_PATTERNS
        for path in models_directory.rglob(pattern)
    }
    return [
        RunDirectory(root_directory, directory.as_posix())
        for directory in sorted(directories)
        if not any(part.startswith(".") for part in directory.parts)
    ]


def format_csv_field(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class MetricsLog:
    """Appends rows to metrics.csv during training, and optionally to a TensorBoard log.

    Excel locks the files that it opens, so the content is buffered and rewritten after a failure.
    """

    def __init__(self, run: RunDirectory, uses_tensorboard: bool) -> None:
        self.path = run.log_directory / METRICS_FILE
        self.tensorboard_writer = None
        if uses_tensorboard:
            writer_class = import_extra("tensorboard.summary", "tensorboard").Writer
            self.tensorboard_writer = writer_class(str(run.log_directory / "tensorboard"))
        self.columns: list[str] = []
        self.content = bytearray()
        self.is_written = False

    def append_row(self, row: Mapping[str, float | None]) -> None:
        lines = []
        if not self.columns:
            self.columns = list(row)
            lines.append(self.columns)
        lines.append([format_csv_field(row.get(name)) for name in self.columns])
        new_content = "".join(",".join(fields) + "\r\n" for fields in lines).encode()
        self.content += new_content
        try:
            with self.path.open("ab" if self.is_written else "wb") as file:
                file.write(new_content if self.is_written else self.content)
            self.is_written = True
        except OSError:  # `close` reports any error that is not a file lock
            self.is_written = False
        if self.tensorboard_writer:
            for name, value in row.items():
                if value is not None and name != "steps":
                    self.tensorboard_writer.add_scalar(name, value, row["steps"])
            self.tensorboard_writer.flush()

    def close(self) -> None:
        if self.tensorboard_writer:
            self.tensorboard_writer.close()
        if self.content and (not self.is_written or resolve_latest_path(self.path) != self.path):
            with atomic_write(self.path) as temporary_path:
                temporary_path.write_bytes(self.content)
