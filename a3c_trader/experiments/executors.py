"""Executors that run the jobs of a batch in child processes or in the current process."""

import contextlib
import gc
import queue
import shutil
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from a3c_trader.commands.context import RunContext
from a3c_trader.console import enable_debug_logging, suppress_logging
from a3c_trader.processes import StopEvent, exit_with_parent, start_child_process
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.utils import RunError, UserError

type JobFunction = Callable[[RunContext, RunDirectory], object]

POLL_INTERVAL_SECONDS = 0.2


class Failure(NamedTuple):
    message: str
    exit_status: int  # the exit status that the run would have as a separate command


STOPPED = Failure("It was stopped.", 130)
PROCESS_DIED = Failure("Its process died, perhaps for lack of memory. Try fewer --jobs.", 1)


class Executor(Protocol):
    def has_capacity(self) -> bool: ...

    def submit(self, context: RunContext, run: RunDirectory) -> None: ...

    def collect_result(self) -> tuple[RunDirectory, Failure | None]:
        """Wait until any submitted run ends, forwarding a stop request to the running jobs."""

    def close(self) -> None: ...


def run_job(job_function: JobFunction, context: RunContext, run: RunDirectory) -> Failure | None:
    """Delete any outputs of an interrupted `run`, call `job_function`, and return any failure."""
    enable_debug_logging()
    try:
        run.stop_event.raise_if_set()
        delete_run_outputs(run)
        run.log_directory.mkdir(
            parents=True, exist_ok=True
        )  # it still exists if a file in it is locked
        with run.capture_log():
            job_function(context, run)
    except (UserError, RunError, OSError) as error:
        return Failure(str(error), 2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        return STOPPED
    except Exception:
        return Failure(traceback.format_exc(), 1)
    finally:
        gc.collect()  # figures keep large buffers in reference cycles, which would accumulate
    return None


def delete_run_outputs(run: RunDirectory) -> None:
    for directory in (run.log_directory, run.model_directory):
        shutil.rmtree(directory, ignore_errors=True)


def serve_jobs(pipe: Connection, job_function: JobFunction) -> None:
    """Run the jobs received on `pipe` and send their results, until None or SIGTERM arrives."""
    exit_with_parent()
    stop_event = StopEvent()
    # SIGTERM may be sent to the whole process group.
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    jobs: queue.SimpleQueue[tuple[RunContext, Path, str]] = queue.SimpleQueue()

    def receive_jobs() -> None:
        with contextlib.suppress(EOFError, OSError):
            while job := pipe.recv():
                jobs.put(job)
        stop_event.set()

    threading.Thread(target=receive_jobs, daemon=True).start()
    with contextlib.suppress(OSError):
        while not stop_event.is_set():
            with contextlib.suppress(queue.Empty):
                context, root_directory, run_name = jobs.get(timeout=POLL_INTERVAL_SECONDS)
                run = RunDirectory(root_directory, run_name, stop_event)
                pipe.send(run_job(job_function, context, run))


class LocalExecutor:
    """A pool of `job_count` reusable processes, so TensorFlow is initialised once per process.

    `ProcessPoolExecutor` would need more code: one executor per job to isolate a dead process, and
    a separate channel for stop requests. Its queues also use named semaphores on POSIX, for which
    the resource tracker prints tracebacks after SIGHUP and leak warnings after SIGKILL.
    """

    def __init__(self, job_function: JobFunction, job_count: int, stop_event: StopEvent) -> None:
        self.job_function = job_function
        self.job_count = job_count
        self.stop_event = stop_event
        self.is_stop_sent = False
        self.processes: dict[Connection, BaseProcess] = {}
        self.active_runs: dict[Connection, RunDirectory] = {}

    def has_capacity(self) -> bool:
        return len(self.active_runs) < self.job_count

    def submit(self, context: RunContext, run: RunDirectory) -> None:
        pipe = next((pipe for pipe in self.processes if pipe not in self.active_runs), None)
        if pipe is None:
            process, pipe = start_child_process(serve_jobs, self.job_function, daemon=False)
            self.processes[pipe] = process
        self.active_runs[pipe] = run
        with contextlib.suppress(OSError):  # `collect_result` reports a dead process
            pipe.send((context, run.root_directory, run.name))

    def collect_result(self) -> tuple[RunDirectory, Failure | None]:
        while not (ready_pipes := wait(list(self.active_runs), POLL_INTERVAL_SECONDS)):
            if self.stop_event.is_set() and not self.is_stop_sent:
                self.is_stop_sent = True
                for pipe in self.active_runs:
                    with contextlib.suppress(OSError):
                        pipe.send(None)
        pipe = cast(Connection, ready_pipes[0])
        run = self.active_runs.pop(pipe)
        try:
            return run, pipe.recv()
        except EOFError, OSError:
            self.processes.pop(pipe).join()
            return run, PROCESS_DIED

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()  # its worker processes exit with it
            process.join()


class InProcessExecutor:
    """An executor for a caller that loads TensorFlow anyway: it runs jobs in the same process."""

    def __init__(self, job_function: JobFunction, stop_event: StopEvent) -> None:
        self.job_function = job_function
        self.stop_event = stop_event
        self.pending_jobs: list[tuple[RunContext, RunDirectory]] = []

    def has_capacity(self) -> bool:
        return not self.pending_jobs

    def submit(self, context: RunContext, run: RunDirectory) -> None:
        self.pending_jobs.append((context, run))

    def collect_result(self) -> tuple[RunDirectory, Failure | None]:
        context, run = self.pending_jobs.pop()
        with suppress_logging():
            return run, run_job(
                self.job_function, context, replace(run, stop_event=self.stop_event)
            )

    def close(self) -> None:
        self.pending_jobs.clear()
