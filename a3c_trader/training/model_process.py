"""A child process that runs a model, so that TensorFlow starts while this one loads prices.

A thread would not do, because an import holds the GIL. The child runs the same functions as its
parent would, so if it fails, the parent runs them itself and reports any error.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from a3c_trader.processes import exit_with_parent, start_child_process
from a3c_trader.utils import get_cpu_count

if TYPE_CHECKING:  # the child tunes its interpreter before it imports any large library
    from a3c_trader.training.model import Model

log = logging.getLogger("a3c_trader")


class ModelProcess(NamedTuple):
    """The parent's end of a child process, which exits when `connection` is closed."""

    process: BaseProcess
    connection: Connection

    def wait_until_ready(self) -> None:
        """Wait until the child can receive a function. Raise `EOFError` if it has ended."""
        # On Windows, the pipe stays open if the child is killed before it has taken its end.
        if self.connection not in wait([self.connection, self.process.sentinel]):
            raise EOFError
        self.connection.recv()


_process_by_model: WeakKeyDictionary[Model, ModelProcess] = WeakKeyDictionary()


def serve_model(connection: Connection) -> None:
    """Receive a model on `connection`, then return the result of each function of it."""
    exit_with_parent()
    with contextlib.suppress(Exception):
        model, prepare_model = connection.recv()
        prepare_model(model)
        while True:
            connection.send(None)  # for `wait_until_ready`
            connection.send(connection.recv()(model))


def can_overlap_import() -> bool:
    """Return whether TensorFlow has yet to be imported, and another CPU could do that."""
    return "tensorflow" not in sys.modules and get_cpu_count() > 1


def start_model_process(model: Model, prepare_model: Callable[[Model], object]) -> None:
    """Start a process for `call_with_model`, which first calls `prepare_model(model)`."""
    try:
        process, connection = start_child_process(serve_model, daemon=True)
    except OSError as error:
        log.debug(f"The model's process did not start: {error}")
        return

    def send_model() -> None:
        with contextlib.suppress(OSError):
            connection.send((model, prepare_model))

    # Sending blocks until the child has initialized.
    threading.Thread(target=send_model, daemon=True).start()
    _process_by_model[model] = ModelProcess(process, connection)


def has_model_process(model: Model) -> bool:
    return model in _process_by_model


def call_with_model[T](model: Model, function: Callable[[Model], T]) -> T:
    """Return `function(model)`, computed in the process of `model` if it has one."""
    if process := _process_by_model.pop(model, None):
        try:
            process.wait_until_ready()
            process.connection.send(function)
            result: T = process.connection.recv()
        except EOFError, OSError:
            log.debug("The model's process has ended, so this one runs the model.")
        else:
            _process_by_model[model] = process  # only now, so that no reply is left unread
            return result
    return function(model)
