"""Run a batch on a Ray head node and a worker node, and kill the worker node during a run.

test_batch.py runs this script in a network namespace that has only the loopback interface.
"""

import os
import socket
import subprocess
import sys
import tempfile

import psutil

from tests.helpers import build_command, wait_until
from tests.stopped_cluster import NODE_OPTIONS


def is_training(node):
    """Return whether the Ray `node` has spawned a training worker process."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    try:
        descendants = raylet.children(recursive=True)
        return any("spawn_main" in " ".join(process.cmdline()) for process in descendants)
    except psutil.NoSuchProcess:
        return False


def main(root_directory, batch_flags):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The directory is in /tmp because Ray's socket paths have a length limit.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        # Ray writes its access token under HOME.
        os.environ.update(RAY_TMPDIR=ray_directory, HOME=ray_directory)
        from ray.cluster_utils import Cluster

        # Folds run one at a time, so they reach the worker node only if the head has no CPU.
        is_sequential = "walkforward" in batch_flags
        head_options = {"include_dashboard": False} | ({"num_cpus": 0} if is_sequential else {})
        cluster = Cluster(True, head_node_args=NODE_OPTIONS | head_options)
        worker_node = cluster.add_node(**NODE_OPTIONS)
        flags = f"{batch_flags} --cluster {cluster.address} --name cluster"
        driver = subprocess.Popen(build_command(root_directory, flags))
        wait_until(lambda: driver.poll() is not None or is_training(worker_node))
        assert driver.poll() is None, "the batch ended before a run reached the worker node"
        if is_sequential:
            cluster.add_node(**NODE_OPTIONS)
        cluster.remove_node(worker_node, allow_graceful=False)
        exit_status = driver.wait()
        cluster.shutdown()
    sys.exit(exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
