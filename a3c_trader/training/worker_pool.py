"""A pool of learner processes, which are started once and reused across training runs."""

import atexit
import contextlib
import heapq
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from operator import attrgetter
from typing import TYPE_CHECKING

from a3c_trader.learner import (
    Checkpoint,
    GlobalNetwork,
    SharedMemoryTooSmallError,
    TrainingJob,
    TrainingProgress,
    run_worker,
)
from a3c_trader.processes import start_child_process
from a3c_trader.settings import Settings
from a3c_trader.utils import RunError

if TYPE_CHECKING:
    from a3c_trader.agents.types import TrainingData

# By default glibc unmaps each update's large tensors, which causes page faults in the next update.
ALLOCATOR_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_TOP_PAD_": str(2**26),
}
# In weights. It fits LSTMDNN, so shared memory can be allocated before TensorFlow is imported.
DEFAULT_CAPACITY = 2**18


class WorkerPool:
    """Worker processes that persist between runs, so that a batch imports TensorFlow only once."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.pipes: list[Connection] = []
        self.global_network: GlobalNetwork | None = None

    def start_processes(self, worker_count: int, capacity: int = DEFAULT_CAPACITY) -> GlobalNetwork:
        """Start `worker_count` workers, and return their global network of `capacity` weights.

        The current workers are reused if they match `worker_count` and have enough capacity.
        """
        is_alive = [process.is_alive() for process in self.processes]
        has_workers = len(is_alive) == worker_count and all(is_alive)
        if self.global_network and self.global_network.capacity >= capacity and has_workers:
            return self.global_network
        self.close()
        self.global_network = GlobalNetwork(capacity, worker_count)
        for worker_index in range(worker_count):
            process, pipe = start_child_process(
                run_worker,
                worker_index,
                self.global_network,
                daemon=True,
                variables=ALLOCATOR_VARIABLES,
            )
            self.processes.append(process)
            self.pipes.append(pipe)
        return self.global_network

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=False):
            process.join()
            pipe.close()
        self.processes = []
        self.pipes = []
        self.global_network = None

    def train_network(
        self,
        settings: Settings,
        training_data: TrainingData,
        initial_checkpoint: Checkpoint | None,
        worker_count: int,
        stop_event: threading.Event,
        checkpoint_steps: int | None = None,
    ) -> Generator[TrainingProgress]:
        """Yield progress reports until the budget is exhausted or `stop_event` is set.

        The last report has a checkpoint. If `initial_checkpoint` is None, a new network is
        initialized. For `checkpoint_steps`, see `run_actor_learner`.

        Raises:
            KeyboardInterrupt: `stop_event` was set before the first update.
        """
        job = TrainingJob(settings, training_data, checkpoint_steps)
        weight_count = len(initial_checkpoint.weights) if initial_checkpoint else 0
        try:
            global_network = self.start_processes(worker_count, max(weight_count, DEFAULT_CAPACITY))
            yield from self._supervise_job(global_network, job, initial_checkpoint, stop_event)
        except SharedMemoryTooSmallError as error:
            global_network = self.start_processes(worker_count, *error.args)
            yield from self._supervise_job(global_network, job, initial_checkpoint, stop_event)

    def request_stop(self) -> None:
        """End the current run after each worker's next update, without ending the processes."""
        assert self.global_network
        self.global_network.request_stop()

    def _supervise_job(
        self,
        global_network: GlobalNetwork,
        job: TrainingJob,
        initial_checkpoint: Checkpoint | None,
        stop_event: threading.Event,
    ) -> Iterator[TrainingProgress]:
        """Send `job` to every worker, and yield their reports in order of step count."""
        global_network.reset_state()
        if initial_checkpoint:
            global_network.load_checkpoint(initial_checkpoint)
        active_pipes = list(self.pipes)
        last_report = global_network.get_progress(job.settings)

        def receive_reports(pipe: Connection) -> Iterator[TrainingProgress]:
            while True:
                if stop_event.is_set():
                    if not global_network.get_progress(job.settings).updates:
                        raise KeyboardInterrupt
                    global_network.request_stop()
                if not wait([pipe], timeout=0.1):
                    if not all(process.is_alive() for process in self.processes):
                        raise WorkerDiedError
                    continue
                with translate_pipe_errors():
                    message = pipe.recv()
                if isinstance(message, Exception):
                    raise message
                if message is None:
                    active_pipes.remove(pipe)
                    return
                yield message

        try:
            for pipe in active_pipes:
                with translate_pipe_errors():
                    pipe.send(job)
            for report in heapq.merge(*map(receive_reports, self.pipes), key=attrgetter("steps")):
                last_report = replace(report, notes=report.notes or last_report.notes)
                # After a stop request, queued reports are dropped: validating them delays the exit.
                if not global_network.is_stop_requested and (
                    last_report.checkpoint or last_report.progress < 1
                ):
                    yield last_report
        except WorkerDiedError:
            # A SIGTERM to the process group ends the workers, but shared memory keeps the weights.
            time.sleep(0.3)
            if not stop_event.is_set():
                raise
            if not last_report.updates:
                raise KeyboardInterrupt from None
        finally:
            if active_pipes:
                self.close()
        yield replace(
            global_network.get_progress(job.settings),
            metrics=last_report.metrics,
            notes=last_report.notes,
            checkpoint=global_network.create_checkpoint(),
        )


class WorkerDiedError(RunError):
    def __init__(self) -> None:
        super().__init__("A worker process died, perhaps for lack of memory. Try fewer --workers.")


@contextlib.contextmanager
def translate_pipe_errors() -> Iterator[None]:
    """Raise `WorkerDiedError` in place of an `EOFError` or `OSError` from a worker's pipe."""
    try:
        yield
    except EOFError, OSError:
        raise WorkerDiedError from None


_idle_pools: list[WorkerPool] = []


@contextlib.contextmanager
def borrow_worker_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Yield a pool of `worker_count` started workers for exclusive use, and cache it afterwards."""
    try:
        pool = _idle_pools.pop()
    except IndexError:
        pool = WorkerPool()
    try:
        pool.start_processes(worker_count)
        yield pool
    finally:
        close_idle_pools()
        _idle_pools.append(pool)


def start_workers(worker_count: int) -> None:
    """Start `worker_count` workers in the background, for the next run to use."""
    with borrow_worker_pool(worker_count):
        pass


@atexit.register
def close_idle_pools() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle_pools.pop().close()
