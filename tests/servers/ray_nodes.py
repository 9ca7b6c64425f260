"""A Ray cluster of two nodes. Run as a program, it takes one order a line, and ends with its stdin."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil

from cluster.launch.ray.connection import private_environment
from tests.servers.network import CLONE_NEWNS, libc

NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
"""Ray runs its workers at nice 15, where they get almost no CPU time while other tests are busy."""


@contextmanager
def ray_cluster():
    with TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # short, because Ray puts Unix sockets there
        variables = private_environment(Path(folder)) | NORMAL_PRIORITY | {"RAY_TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
        with subprocess.Popen([sys.executable, "-m", __name__], env=os.environ | variables, **pipes) as process:

            def order(line):
                print(line, file=process.stdin, flush=True)
                answer = process.stdout.readline().strip()
                assert answer, "the Ray cluster has died"
                return answer

            yield SimpleNamespace(address=order("add"), order=order, variables=variables, process=process)


def _children_titled(process, pattern):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.fullmatch(pattern, "".join(child.cmdline())):
                found.append(child)
    return found


def agents_of(process):
    return _children_titled(process, r".*Agent")


def trials_of(process):
    return _children_titled(process, r"ray::\w+\.train")


def node_of(process):
    return next(parent.pid for parent in process.parents() if parent.name() == "raylet")


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, "_system_config": quick})
    for line in sys.stdin:
        verb, *hidden = line.strip().split(" ", 1)
        if hidden:
            assert libc.unshare(CLONE_NEWNS) == 0
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", *hidden], check=True)
        if verb == "add":
            cluster.add_node(num_cpus=1)
        elif verb == "add-gpu":
            gpu_node = cluster.add_node(num_cpus=1, num_gpus=1)  # Ray takes our word for it
        elif verb == "remove-gpu":
            cluster.remove_node(gpu_node)
        else:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        print(cluster.address, file=answers, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    serve()
