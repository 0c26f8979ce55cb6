"""Process lifecycle: stop requests, closed output streams, and spawning of child processes."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TextIO

from a3c_trader.startup import speed_up_imports

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
# A terminal sends these to the whole process group, on Ctrl-C, Ctrl-Break and hangup.
TERMINAL_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGBREAK", "SIGHUP")
]
_spawn_lock = threading.Lock()


class StopEvent(threading.Event):
    """A stop request. Once it is set, a run saves its progress and raises `KeyboardInterrupt`."""

    is_graceful_stop_enabled = (
        False  # while False, there is nothing to save, so a run may be aborted immediately
    )

    @contextlib.contextmanager
    def enable_graceful_stop(self, is_enabled: bool = True) -> Iterator[None]:
        """Set `is_graceful_stop_enabled` to `is_enabled`, and restore it on exit."""
        was_enabled = self.is_graceful_stop_enabled
        self.is_graceful_stop_enabled = is_enabled
        try:
            yield
        finally:
            self.is_graceful_stop_enabled = was_enabled

    def raise_if_set(self) -> None:
        """Raise `KeyboardInterrupt` if a stop has been requested."""
        if self.is_set():
            raise KeyboardInterrupt


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that request a stop. SIGHUP is excluded if ignored, as under nohup."""
    return [
        number
        for number in (*TERMINAL_SIGNALS, signal.SIGTERM)
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    ]


def discard_output(descriptor: int) -> None:
    """Redirect the file descriptor `descriptor` to the null device."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    if null_descriptor != descriptor:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
    os.set_inheritable(descriptor, True)


class BrokenPipeSafeStream:
    """A wrapper of stdout or stderr that discards all output after a write fails."""

    def __init__(self, stream: TextIO | None, descriptor: int) -> None:
        if stream is None:  # closed at startup, so the next opened file would reuse `descriptor`
            discard_output(descriptor)
            stream = os.fdopen(descriptor, "w", encoding="utf-8", errors="replace", closefd=False)
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._try_operation(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try_operation(self.stream.flush)

    def _try_operation(self, operation: Callable[..., object], *arguments: str) -> None:
        try:
            operation(*arguments)
        except OSError:
            discard_output(self.stream.fileno())


def ignore_broken_pipe() -> None:
    """Wrap stdout and stderr so that a closed pipe or terminal does not end the process."""
    sys.stdout = BrokenPipeSafeStream(sys.stdout, 1)
    sys.stderr = BrokenPipeSafeStream(sys.stderr, 2)


@contextlib.contextmanager
def block_terminal_signals() -> Iterator[None]:
    """Block `TERMINAL_SIGNALS` in this thread, and restore the signal mask on exit.

    A child inherits the mask, so only its parent handles them, even during the child's startup.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # otherwise the first spawn starts it, which unblocks them
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def hide_main_module() -> Iterator[None]:
    """Replace `__main__` with an empty module, and restore it and the start method on exit.

    Otherwise spawning would rerun the host script in each child and set the host's start method.
    """
    with _spawn_lock:
        main_module = sys.modules["__main__"]
        start_method = multiprocessing.get_start_method(allow_none=True)
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module
            multiprocessing.set_start_method(start_method, force=True)


@contextlib.contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Add `variables` to `os.environ`. On exit, undo that and every other change made since."""
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_environment.keys():
            del os.environ[name]
        os.environ.update(previous_environment)


def start_child_process(
    target: Callable[..., None],
    *arguments: Any,
    daemon: bool,
    variables: Mapping[str, str] | None = None,
) -> tuple[BaseProcess, Any]:
    """Spawn `target(connection, *arguments)`, with `variables` added to its environment.

    Return the process and the parent's end of the connection.
    """
    parent_connection, child_connection = SPAWN_CONTEXT.Pipe()
    process = SPAWN_CONTEXT.Process(
        target=target, args=(child_connection, *arguments), daemon=daemon
    )
    with block_terminal_signals(), hide_main_module(), override_environment(**variables or {}):
        process.start()
    child_connection.close()
    return process, parent_connection


def exit_with_parent() -> None:
    """Make this process exit when its parent does. Call this first in a child process.

    Also ignore terminal signals and broken pipes, and apply the import optimizations.
    """

    def monitor_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    for signal_number in TERMINAL_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    ignore_broken_pipe()
    speed_up_imports()
    threading.Thread(target=monitor_parent, daemon=True).start()
