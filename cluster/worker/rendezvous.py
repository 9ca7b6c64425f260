"""The rendezvous: workers find each other, and form one process group."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from cluster.launch.machine import NETWORK_ADVICE, ON_LOOPBACK, is_loopback
from cluster.launch.plan import JobPlan, WorkerInfo
from cluster.outcomes import JobFailed
from data_pipeline.errors import InputError
from t2g.torch_devices import open_device

SIOCGIFADDR = 0x8915
"""Linux's request for an interface's IPv4 address."""


def join_process_group(plan: JobPlan, worker: WorkerInfo, scratch: Path) -> torch.device:
    device = open_device(plan.device, worker.local_rank)
    store = open_store(plan, worker, scratch)
    form_process_group(plan, worker, device, store)
    return device


def open_store(plan: JobPlan, worker: WorkerInfo, scratch: Path) -> dist.Store:
    timeout = timedelta(seconds=plan.wait_seconds)
    if worker.host is None:
        store = dist.FileStore(str(scratch / "store"), -1)  # a TCP store would listen on every interface
        store.set_timeout(timeout)
        return store
    serves = worker.serves and worker.rank == 0
    try:
        return dist.PrefixStore(plan.job, dist.TCPStore(worker.host, worker.port, is_master=serves, timeout=timeout))
    except dist.DistError as error:
        raise JobFailed(
            f"rank {worker.rank} cannot reach the rendezvous at {worker.host}:{worker.port}: {first_line(error)}. "
            "Open the firewall between the nodes."
        ) from None


def all_gather_text(store: dist.Store, topic: str, text: str, rank: int, world_size: int) -> list[str]:
    """Every rank's text, by way of the store, for use before there is a process group."""
    keys = [f"{topic}/{each}" for each in range(world_size)]
    store.set(keys[rank], text)
    try:
        store.wait(keys)
    except RuntimeError:
        absent = [str(each) for each, key in enumerate(keys) if not store.check([key])]
        raise JobFailed(
            f"rank(s) {', '.join(absent)} did not reach the rendezvous in time. "
            "Check their nodes, or raise --wait-minutes."
        ) from None
    return [value.decode() for value in store.multi_get(keys)]


def form_process_group(plan: JobPlan, worker: WorkerInfo, device: torch.device, store: dist.Store) -> None:
    on_gpu = device.type == "cuda"
    if worker.host is not None:
        _choose_interfaces(store, worker.host, worker.rank, plan.world_size)
    if on_gpu and plan.world_size > 1:
        _refuse_shared_gpus(store, device, worker.rank, plan.world_size)
    try:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=worker.rank,
            world_size=plan.world_size,
            timeout=timedelta(seconds=plan.wait_seconds),
            # Without it a first barrier guesses its GPU from the global rank, and can hang.
            device_id=device if on_gpu else None,
        )
    except RuntimeError as error:
        fault = f"rank {worker.rank} on {socket.gethostname()} cannot join the process group: {first_line(error)}."
        raise JobFailed(f"{fault} {NETWORK_ADVICE[plan.device]}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _choose_interfaces(store: dist.Store, host: str, rank: int, world_size: int) -> None:
    """Set the network interfaces, unless the user has. No rank can tell alone whether the job spans machines.

    NCCL skips loopback by itself. gloo listens on whatever the host name resolves to, which other machines
    may not be able to reach.
    """
    addresses = all_gather_text(store, "address", _address_towards(host) or host, rank, world_size)
    routable = [address for address in addresses if not is_loopback(address)]
    own_name = socket.gethostname()
    if not routable:
        for name, loopback in ON_LOOPBACK.items():
            os.environ.setdefault(name, loopback)
    elif is_loopback(own_name) or not _address_towards(own_name):
        interface = _interface_with(_address_towards(routable[0]))
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _address_towards(host: str) -> str | None:
    """The address from which this machine reaches that one. Connecting a UDP socket sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return None


def _interface_with(address: str | None) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _refuse_shared_gpus(store: dist.Store, device: torch.device, rank: int, world_size: int) -> None:
    """Refuse ranks that share a GPU. An index does not tell: tasks bound to a GPU each all call theirs 0."""
    own = f"GPU {torch.cuda.get_device_properties(device).uuid} of {socket.gethostname()}"
    gpus = all_gather_text(store, "gpu", own, rank, world_size)
    sharing = [str(each) for each, gpu in enumerate(gpus) if gpu == own]
    if len(sharing) > 1:
        raise InputError(
            f"ranks {', '.join(sharing)} would share {own}, and each needs its own. "
            "Start fewer processes on that node, give it more GPUs, or pass --device cpu."
        )
