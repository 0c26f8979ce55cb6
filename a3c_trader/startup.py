"""Startup optimizations for this program's processes. Library calls never apply them to a host."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader

LAZY_MODULE_PREFIX = "tensorflow._api.v2."


class LazyTensorFlowFinder:
    """An import hook that loads each public TensorFlow namespace, such as `tf.lite`, on first use.

    Most are never used, and loading them costs each process 0.4 s and 70 MB.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(LAZY_MODULE_PREFIX) else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


def speed_up_imports() -> None:
    """Tune the interpreter for imports. Call this before the large libraries are imported."""
    gc.set_threshold(100_000)  # the imports allocate millions of long-lived objects
    # A thread that parses a file reacquires the GIL often, and by default waits 5 ms each time
    # for an importing thread to release it.
    sys.setswitchinterval(2e-4)
    sys.meta_path.insert(0, LazyTensorFlowFinder())
