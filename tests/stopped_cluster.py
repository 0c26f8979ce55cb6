"""Send SIGTERM to a batch while a Ray cluster trains its first run.

test_batch.py runs this script in a network namespace that has only the loopback interface.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import build_command, wait_until

NODE_OPTIONS = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}


def main(root_directory, batch_flags):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The directory is in /tmp because Ray's socket paths have a length limit.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        os.environ.update(RAY_TMPDIR=ray_directory, HOME=ray_directory, TMPDIR=ray_directory)
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args=NODE_OPTIONS | {"include_dashboard": False})
        flags = f"{batch_flags} --cluster {cluster.address} --name interrupted"
        driver = subprocess.Popen(build_command(root_directory, flags))
        wait_until(lambda: any(Path(ray_directory).glob("*/logs/interrupted/*/metrics.csv")))
        driver.terminate()
        exit_status = driver.wait()
        cluster.shutdown()
    sys.exit(exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
