"""Ray's daemons on one of several hosts. Run as a program, this is their parent.

`ray start` would ask for the route to a public address. Here Ray is told each address, and looks for none.
"""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cluster.launch.ray.connection import OBJECT_STORE_BYTES, private_environment
from tests.processes import wait_until
from tests.resumption import started
from tests.servers.ray_nodes import NORMAL_PRIORITY

PORT = 6379
HEALTH_CHECKS = {"initial_delay_ms": 1000, "period_ms": 1000, "timeout_ms": 3000, "failure_threshold": 3}


@contextmanager
def ray_environment():
    with TemporaryDirectory() as home:
        yield os.environ | private_environment(Path(home)) | NORMAL_PRIORITY | {"RAY_TMPDIR": "/dev/shm"}


@contextmanager
def ray_node(host, head, environment):
    with started(
        host.address, head.address, command=[*host.enter, sys.executable, "-m", __name__], env=environment
    ) as node:
        wait_until(lambda: "is up" in node.log() or node.poll() is not None)
        assert node.poll() is None, node.log()
        yield node


def serve(address, head_address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = address == head_address
    settings = {"node_ip_address": address, "num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES}
    if is_head:
        checks = {f"health_check_{name}": value for name, value in HEALTH_CHECKS.items()}
        settings |= {"gcs_server_port": PORT, "include_dashboard": False, "no_monitor": True, "_system_config": checks}
    else:
        settings["gcs_address"] = f"{head_address}:{PORT}"
    node = Node(RayParams(include_log_monitor=False, **settings), head=is_head)
    print(f"node {node.node_id} is up", file=sys.stderr, flush=True)
    signal.pause()


if __name__ == "__main__":
    serve(*sys.argv[1:])
