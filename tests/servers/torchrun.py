"""Two nodes of torchrun, on this machine."""

import sys
from contextlib import ExitStack, contextmanager

from tests.resumption import started
from tests.servers.network import free_ports


@contextmanager
def two_nodes(*arguments, folders=(None, None), processes=(1, 1)):
    (port,) = free_ports(1)
    with ExitStack() as stack:
        nodes = []
        for rank in (0, 1):
            flags = f"--nnodes 2 --node-rank {rank} --nproc-per-node {processes[rank]} --master-port {port}"
            command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "--master-addr", "127.0.0.1"]
            nodes.append(stack.enter_context(started("-m", "cluster", *arguments, command=command, cwd=folders[rank])))
        yield nodes
