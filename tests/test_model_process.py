"""A model's child process returns what its parent would, and its failure only costs time."""

import multiprocessing
import os

import pytest

from a3c_trader.training import model_process
from a3c_trader.training.model_process import call_with_model, start_model_process


class FakeModel:
    is_prepared = False

    def prepare_state(self):
        self.is_prepared = True

    def get_state(self):
        return os.getpid(), self.is_prepared

    def raise_error(self):
        raise ValueError("damaged")


def start_child(model, prepare_model=FakeModel.prepare_state):
    old_children = set(multiprocessing.active_children())
    start_model_process(model, prepare_model)
    (child,) = set(multiprocessing.active_children()) - old_children
    return child


def test_child_serves_its_model_until_that_is_deleted():
    model = FakeModel()
    child = start_child(model)
    for _ in range(2):
        assert call_with_model(model, FakeModel.get_state) == (child.pid, True)
    assert call_with_model(FakeModel(), FakeModel.get_state) == (os.getpid(), False)
    del model
    child.join(30)
    assert child.exitcode == 0


def test_parent_replaces_a_killed_child():
    model = FakeModel()
    start_child(model).kill()
    assert call_with_model(model, FakeModel.get_state) == (os.getpid(), False)
    assert not model_process.has_model_process(model)


def test_only_the_parent_reports_an_error(capfd):
    model = FakeModel()
    child = start_child(model, FakeModel.raise_error)
    with pytest.raises(ValueError, match="damaged"):
        call_with_model(model, FakeModel.raise_error)
    child.join(30)
    assert capfd.readouterr().err == ""


def test_parent_runs_the_model_if_no_process_starts(monkeypatch):
    def refuse_process(*_, **__):
        raise BlockingIOError

    monkeypatch.setattr(model_process, "start_child_process", refuse_process)
    model = FakeModel()
    start_model_process(model, FakeModel.prepare_state)
    assert call_with_model(model, FakeModel.get_state) == (os.getpid(), False)
