"""Console logging, progress bars and tables. Rich markup is disabled for user-supplied text."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from a3c_trader.utils import decode_surrogates

log = logging.getLogger("a3c_trader")
console = Console(markup=False, highlight=False, emoji=False)

PROGRESS_LOG_INTERVAL_SECONDS = 5.0
PROGRESS_DELAY_SECONDS = 1.0
METRIC_COLUMNS = {
    "return": ("Return", "{:+.1%}"),
    "sharpe": ("Sharpe", "{:.2f}"),
    "max_drawdown": ("Drawdown", "{:.1%}"),
    "exposure": ("Exposure", "{:.0%}"),
    "trades": ("Trades", "{:,.0f}"),
    "costs": ("Costs", "{:,.0f}"),
}
PORTFOLIO_METRIC_COLUMNS = {
    name: METRIC_COLUMNS[name] for name in ("return", "sharpe", "max_drawdown")
} | {
    "excess_return": ("Excess a year", "{:+.1%}"),
    "information_ratio": ("IR", "{:.2f}"),
    "turnover": ("Turnover", "{:.1f}"),
}

type MetricColumns = dict[str, tuple[str, str]]  # (title, format string) by metric name


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(decode_surrogates(record.getMessage()), soft_wrap=True)


def enable_debug_logging() -> None:
    """Log at DEBUG level without propagation, in an a3c-trader process that writes run.log."""
    log.setLevel(logging.DEBUG)
    log.propagate = False
    logging.raiseExceptions = False  # a full disk is reported once, when an output file fails


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """Detach the log handlers, to exclude a nested run from the console and the outer run.log."""
    previous_handlers = log.handlers
    log.handlers = [logging.NullHandler()]
    try:
        yield
    finally:
        log.handlers = previous_handlers


def configure_console_logging() -> None:
    for stream in (sys.stdout, sys.stderr):  # a legacy console cannot encode every character
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    log.handlers = [ConsoleHandler(logging.INFO)]
    enable_debug_logging()


@contextlib.contextmanager
def open_progress_bar(initial_status: str) -> Iterator[Callable[[float, float, str], None]]:
    """Yield a callback that takes `(fraction, elapsed_seconds, status)`.

    It updates a progress bar on a terminal, and otherwise logs a line periodically.
    """
    has_console_handler = any(isinstance(handler, ConsoleHandler) for handler in log.handlers)
    if has_console_handler and console.is_terminal:
        columns = (
            BarColumn(20),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console, transient=True, refresh_per_second=3) as progress:
            task_id = progress.add_task(initial_status, total=1.0)
            yield lambda fraction, _, status: progress.update(
                task_id, completed=fraction, description=f"left at most, {status}"
            )
        return
    last_log_time = -PROGRESS_LOG_INTERVAL_SECONDS

    def log_progress(fraction: float, elapsed_seconds: float, status: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= PROGRESS_LOG_INTERVAL_SECONDS and fraction < 1:
            last_log_time = time.monotonic()
            estimate = ""
            if elapsed_seconds and fraction:
                estimate = f"up to {elapsed_seconds * (1 - fraction) / fraction:.0f} s left, "
            log.info(f"{fraction:4.0%}  {estimate}{status}")

    yield log_progress


@contextlib.contextmanager
def open_delayed_progress_bar(status: str) -> Iterator[Callable[..., None]]:
    """Yield a callback for `(fraction, status)` that reports after PROGRESS_DELAY_SECONDS."""
    start_time = time.monotonic()
    with open_progress_bar(status) as show_progress:

        def show_progress_after_delay(fraction: float, status: str = status) -> None:
            if (elapsed_seconds := time.monotonic() - start_time) > PROGRESS_DELAY_SECONDS:
                show_progress(fraction, elapsed_seconds, status)

        yield show_progress_after_delay


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return `header` and `rows` as aligned plain text, without line wrapping."""
    table = Table(box=None, pad_edge=False)
    for column_index, title in enumerate(header):
        is_text = not column_index or title == "Name"
        table.add_column(title, justify="left" if is_text else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    wide_console = Console(width=1000, color_system=None, force_jupyter=False)
    with wide_console.capture() as capture:
        wide_console.print(table)
    return "\n" + capture.get()


def format_metric_values(
    metrics: Mapping[str, object], columns: MetricColumns = METRIC_COLUMNS
) -> list[str]:
    """Return one string of `metrics` for each of `columns`, or "" for a missing metric."""
    return [
        template.format(metrics[name]) if metrics.get(name) is not None else ""
        for name, (_, template) in columns.items()
    ]


def format_metrics_table(
    metrics_by_strategy: Mapping[str, Mapping[str, object]], columns: MetricColumns = METRIC_COLUMNS
) -> str:
    header = ["", *(title for title, _ in columns.values())]
    rows = [
        [name, *format_metric_values(metrics, columns)]
        for name, metrics in metrics_by_strategy.items()
    ]
    return format_table(header, rows)
