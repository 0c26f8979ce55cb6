"""A3C: spawned actor-learner processes that apply gradients to one shared global network.

Updates are asynchronous and lock-free, so a killed worker cannot cause a deadlock. The parent
process only supervises: it receives metrics and checkpoints, and validates and saves them.
"""

import contextlib
import math
import os
import queue
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from a3c_trader.processes import SPAWN_CONTEXT, exit_with_parent
from a3c_trader.settings import Settings
from a3c_trader.utils import RunError, UserError

if TYPE_CHECKING:
    from a3c_trader.agents.base import Agent
    from a3c_trader.agents.types import OptimizerSchedule, TrainingData, Update

ADAM_BETAS = (0.9, 0.999)
STATISTICS_UPDATE_RATE = 0.1  # of batch normalization's moving statistics
CHECKPOINT_COUNT = 16  # over the whole budget
LOG_INTERVAL_GROWTH_UPDATES = 64  # the logging interval grows by 1 after this many updates
MIN_CHECKPOINT_INTERVAL_UPDATES = 20  # per worker, so that validation takes less time than training


@dataclass(frozen=True)
class Checkpoint:
    """The weights and the Adam state, from which training can resume."""

    weights: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray
    update_count: int

    @classmethod
    def from_weights(cls, weights: np.ndarray) -> Checkpoint:
        """Return a checkpoint of `weights` with zero moments and no updates."""
        return cls(weights, np.zeros_like(weights), np.zeros_like(weights), 0)


@dataclass(frozen=True)
class TrainingProgress:
    """A run's totals over all workers, with one worker's mean metrics since its last report."""

    progress: float  # the fraction of the budget used
    updates: int
    steps: int
    windows: int
    seconds: float
    metrics: dict[str, float]
    checkpoint: Checkpoint | None = None
    notes: dict[str, dict[str, float]] = field(
        default_factory=dict
    )  # further fields of the summary


class TrainingJob(NamedTuple):
    """The message that starts a run in a worker."""

    settings: Settings
    training_data: TrainingData
    checkpoint_steps: int | None


class SharedMemoryTooSmallError(Exception):
    """The network exceeds the shared memory's capacity. The argument is its weight count."""


class GlobalNetwork:
    """The global weights, their moving average and Adam's moments, in shared memory.

    The memory is anonymous, so the operating system frees it even if the processes are killed.
    """

    # Indices into `_header`, and column indices into `counters`.
    WEIGHT_COUNT, INITIAL_UPDATE_COUNT, IS_STOP_REQUESTED, IS_LOADED = range(4)
    UPDATE_COUNT, STEP_COUNT, WINDOW_COUNT, FIRST_UPDATE_TIME, LAST_UPDATE_TIME = range(5)

    def __init__(self, capacity: int, worker_count: int) -> None:
        self.capacity = capacity
        self._vectors = SPAWN_CONTEXT.RawArray("f", 5 * capacity)
        self._header = SPAWN_CONTEXT.RawArray("q", 4)
        self._counters = SPAWN_CONTEXT.RawArray(
            "d", 5 * worker_count
        )  # each worker writes only its row
        self.reset_state()

    @property
    def vectors(self) -> np.ndarray:
        """Five rows: weights, first moment, second moment, averaged weights, initial weights."""
        weight_count = self._header[self.WEIGHT_COUNT]
        return np.frombuffer(self._vectors, np.float32).reshape(5, -1)[:, :weight_count]

    @property
    def counters(self) -> np.ndarray:
        return np.frombuffer(self._counters, np.float64).reshape(-1, 5)

    @property
    def is_stop_requested(self) -> bool:
        return bool(self._header[self.IS_STOP_REQUESTED])

    def request_stop(self) -> None:
        self._header[self.IS_STOP_REQUESTED] = 1

    def reset_state(self) -> None:
        self._header[:] = [0, 0, 0, 0]
        self.counters[:] = [0, 0, 0, math.inf, -math.inf]

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Copy `checkpoint` into shared memory, and then set `is_loaded` for the workers."""
        self._header[self.WEIGHT_COUNT] = len(checkpoint.weights)
        self._header[self.INITIAL_UPDATE_COUNT] = checkpoint.update_count
        self.vectors[:] = (
            checkpoint.weights,
            checkpoint.first_moment,
            checkpoint.second_moment,
            checkpoint.weights,
            checkpoint.weights,
        )
        self._header[self.IS_LOADED] = 1

    @property
    def is_loaded(self) -> bool:
        return bool(self._header[self.IS_LOADED])

    @property
    def total_update_count(self) -> int:
        """The number of updates in this run, plus those of the loaded checkpoint."""
        run_update_count = int(self.counters[:, self.UPDATE_COUNT].sum())
        return run_update_count + self._header[self.INITIAL_UPDATE_COUNT]

    def create_checkpoint(self) -> Checkpoint:
        """Return a copy of the averaged weights and the Adam state."""
        _, first_moment, second_moment, averaged_weights = self.vectors[:4].copy()
        return Checkpoint(averaged_weights, first_moment, second_moment, self.total_update_count)

    def apply_update(
        self, worker_index: int, update: Update, schedule: OptimizerSchedule, settings: Settings
    ) -> None:
        """Clip the gradient g to the norm `max_gradient`, and take one AdamW step on the weights w.

            m = beta1 * m + (1 - beta1) * g
            v = beta2 * v + (1 - beta2) * g^2
            rate = lr * lr_scale / (1 + lr_decay * n) * min(t / warm_up_updates, 1)
            w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + 1e-8)
                 + min(rate * decay, 1) * (w - decay_target)

        t is `total_update_count` + 1, and n counts the earlier updates of this run. The moving
        statistics and the averaged weights are updated too.

        Args:
            worker_index: The row of `counters` to increment.
            update: g, (trainable weights,), and the batch statistics.
            schedule: The per-weight hyperparameters.
            settings: Provides `lr`, `max_gradient` and `averaging`.

        Raises:
            UserError: `update` is not finite. The weights are unchanged.
        """
        learner_settings = settings.learner
        gradient = update.gradient
        gradient_norm = math.sqrt(np.einsum("i,i", gradient, gradient))
        if not (math.isfinite(gradient_norm) and np.isfinite(update.statistics).all()):
            raise UserError(
                f"Training stopped, because the gradient (norm {gradient_norm:g}) or the batch "
                f"statistics became non-finite. Reduce --lr (currently {learner_settings.lr:g}), "
                "and check the data for outliers."
            )
        gradient = gradient * min(1.0, learner_settings.max_gradient / max(gradient_norm, 1e-30))
        trainable_count = len(gradient)
        all_weights, first_moment, second_moment, averaged_weights, _ = self.vectors
        weights = all_weights[:trainable_count]
        statistics = all_weights[trainable_count:]
        run_update_count = self.get_progress(settings).updates
        adam_step = self.total_update_count + 1

        # Local copies, so that a concurrent update cannot pair a new m with an old v.
        beta1, beta2 = ADAM_BETAS
        new_first_moment = beta1 * first_moment[:trainable_count] + (1 - beta1) * gradient
        new_second_moment = beta2 * second_moment[:trainable_count] + (1 - beta2) * np.square(
            gradient
        )
        first_moment[:trainable_count] = new_first_moment
        second_moment[:trainable_count] = new_second_moment

        # The copies are overwritten in place, to avoid allocations.
        weight_delta = new_first_moment
        weight_delta *= math.sqrt(1 - beta2**adam_step) / (1 - beta1**adam_step)
        weight_delta /= np.sqrt(new_second_moment, out=new_second_moment) + 1e-8
        learning_rates = (
            learner_settings.lr * schedule.lr_scale / (1 + schedule.lr_decay * run_update_count)
        )
        learning_rates *= min(adam_step / schedule.warm_up_updates, 1)
        weight_delta *= learning_rates
        weight_delta += np.minimum(learning_rates * schedule.compute_decay(weights), 1.0) * (
            weights - schedule.decay_target
        )
        weights -= weight_delta
        statistics_rate = max(STATISTICS_UPDATE_RATE, 1 / adam_step)
        update_moving_average(statistics, update.statistics, statistics_rate)
        averaging_rate = 1 / (1 + learner_settings.averaging * run_update_count)
        update_moving_average(averaged_weights, all_weights, averaging_rate)
        self._count_update(worker_index, update)

    def _count_update(self, worker_index: int, update: Update) -> None:
        timestamp = time.monotonic()
        counters = self.counters[worker_index]
        counters[self.FIRST_UPDATE_TIME] = min(counters[self.FIRST_UPDATE_TIME], timestamp)
        counters[self.LAST_UPDATE_TIME] = timestamp
        counters[: self.FIRST_UPDATE_TIME] += 1, update.step_count, update.window_count

    def get_progress(self, settings: Settings) -> TrainingProgress:
        """Return this run's totals and the used fraction of `settings.budget`, without metrics."""
        counters = self.counters.copy()
        totals = counters[:, : self.FIRST_UPDATE_TIME].sum(0)
        update_count, step_count, window_count = map(int, totals)
        start_time = counters[:, self.FIRST_UPDATE_TIME].min()
        end_time = counters[:, self.LAST_UPDATE_TIME].max()
        seconds = max(float(end_time - start_time), 0.0)
        progress = settings.budget.compute_progress(step_count, seconds)
        return TrainingProgress(progress, update_count, step_count, window_count, seconds, {})


def update_moving_average(average: np.ndarray, values: np.ndarray, rate: float) -> None:
    """Set `average` to (1 - `rate`) * `average` + `rate` * `values`, in place.

    It assigns, because two concurrent `+=` operations could overshoot to a negative variance.
    """
    average[:] = (1 - rate) * average + rate * values


def run_actor_learner(
    worker_index: int,
    agent: Agent,
    global_network: GlobalNetwork,
    settings: Settings,
    training_data: TrainingData,
    checkpoint_steps: int | None = None,
) -> Iterator[TrainingProgress]:
    """Apply updates from `agent` to `global_network` until the budget is used, and yield reports.

    The worker with `worker_index` 0 also creates the checkpoints: one every `checkpoint_steps`
    steps, or about `CHECKPOINT_COUNT` over the budget if that is None.
    """
    agent.start_run(
        training_data, settings, np.random.default_rng([settings.run.seed, worker_index])
    )
    schedule = agent.build_optimizer_schedule(global_network.vectors[4], training_data, settings)
    is_chief = worker_index == 0
    unlogged_metrics: dict[str, list[float]] = defaultdict(list)
    unlogged_count = 0
    last_checkpoint_update = 0
    last_checkpoint_index = 0
    worker_count = len(global_network.counters)
    min_interval = 0 if checkpoint_steps else MIN_CHECKPOINT_INTERVAL_UPDATES * worker_count
    is_finished = False
    while not is_finished:
        agent.set_weights(global_network.vectors[0])
        update = agent.compute_update()
        global_network.apply_update(worker_index, update, schedule, settings)
        report = global_network.get_progress(settings)
        is_finished = report.progress >= 1 or global_network.is_stop_requested
        for name, value in update.metrics.items():
            unlogged_metrics[name].append(float(value))
        unlogged_count += 1

        if checkpoint_steps:
            checkpoint_index = report.steps // checkpoint_steps
        else:  # checkpoints are denser early in the run, when the weights change fastest
            checkpoint_index = int(CHECKPOINT_COUNT * report.progress**0.75)
        unsaved_count = report.updates - last_checkpoint_update
        is_checkpoint_due = is_chief and (
            unsaved_count >= settings.budget.save_model_interval
            or (checkpoint_index > last_checkpoint_index and unsaved_count >= min_interval)
        )
        log_interval = min(
            settings.budget.log_interval, 1 + report.updates // LOG_INTERVAL_GROWTH_UPDATES
        )
        if is_finished or is_checkpoint_due or unlogged_count >= log_interval:
            metrics = {name: float(np.mean(values)) for name, values in unlogged_metrics.items()}
            unlogged_metrics.clear()
            unlogged_count = 0
            checkpoint = None
            if is_checkpoint_due and not is_finished:
                checkpoint = global_network.create_checkpoint()
                last_checkpoint_update = report.updates
                last_checkpoint_index = checkpoint_index
            notes = agent.get_summary_fields() if is_chief else {}
            yield replace(report, metrics=metrics, checkpoint=checkpoint, notes=notes)


def initialize_global_network(
    worker_index: int,
    agent: Agent,
    global_network: GlobalNetwork,
    settings: Settings,
    training_data: TrainingData,
) -> None:
    """Block until `global_network` is loaded. If it is empty, worker 0 loads new weights.

    A worker creates them so that training does not wait for the parent to import TensorFlow.
    """
    if worker_index == 0 and not global_network.is_loaded:
        weights = agent.initialize_weights(settings.run.seed, training_data)
        if len(weights) > global_network.capacity:
            raise SharedMemoryTooSmallError(len(weights))
        global_network.load_checkpoint(Checkpoint.from_weights(weights))
    while not global_network.is_loaded:
        time.sleep(0.005)


def run_worker(pipe: Connection, worker_index: int, global_network: GlobalNetwork) -> None:
    """Run each `TrainingJob` received on `pipe`. This is the entry point of a worker process.

    For each job it sends the progress reports, and then None on success or the exception.
    """
    exit_with_parent()
    # A separate thread sends the messages, so that training continues while the parent validates.
    send_queue: queue.Queue[TrainingProgress | Exception | None] = queue.Queue(maxsize=256)

    def send_messages() -> None:
        with contextlib.suppress(OSError):
            while True:
                pipe.send(send_queue.get())

    threading.Thread(target=send_messages, daemon=True).start()
    # These imports are local, so the parent can spawn workers before it imports the agents. The
    # slow TensorFlow import then runs while the parent reads the prices.
    import a3c_trader.networks  # noqa: F401
    from a3c_trader.agents import borrow_agent

    while True:
        try:
            settings, training_data, checkpoint_steps = pipe.recv()
        except EOFError, OSError:
            os._exit(0)
        try:
            with borrow_agent(settings, training_data.spaces) as agent:
                initialize_global_network(
                    worker_index, agent, global_network, settings, training_data
                )
                for report in run_actor_learner(
                    worker_index, agent, global_network, settings, training_data, checkpoint_steps
                ):
                    send_queue.put(report)
            send_queue.put(None)
        except (UserError, SharedMemoryTooSmallError) as error:
            send_queue.put(error)
        except Exception:
            send_queue.put(RunError(f"A worker failed:\n{traceback.format_exc()}"))
