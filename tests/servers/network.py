"""A network of loopback alone, so that no server of the tests can reach or be reached from outside."""

import ctypes
import os
import socket
import subprocess
from contextlib import contextmanager
from functools import cache

from cluster.launch.agent import end_kept_agent

CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
libc = ctypes.CDLL(None)


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@cache
def _namespaces():
    """The outer network and the closed one, or None where making one is not allowed."""
    if not hasattr(libc, "unshare"):
        return None
    outer = _current()
    if libc.unshare(CLONE_NEWNET):
        return None
    try:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)  # SLURM's getaddrinfo needs two
        return outer, _current()
    except FileNotFoundError:
        return None
    finally:
        libc.setns(outer, CLONE_NEWNET)


@contextmanager
def closed_network():
    """For this thread, and all that it starts. Yields whether that was possible."""
    if not (namespaces := _namespaces()):
        yield False
        return
    end_kept_agent()  # which would fork workers in the network that it was started in
    libc.setns(namespaces[1], CLONE_NEWNET)
    try:
        yield True
    finally:
        end_kept_agent()
        libc.setns(namespaces[0], CLONE_NEWNET)


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports
