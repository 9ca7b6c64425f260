"""This machine's addresses and network interfaces, and the one that gloo and NCCL should take."""

import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE}
SIOCGIFADDR = 0x8915
"""Linux's request for an interface's IPv4 address."""
GLOO_ADVICE = "Set GLOO_SOCKET_IFNAME to an interface that joins all nodes, and open the firewall between them."
NCCL_ADVICE = (
    "NCCL_DEBUG=INFO shows the cause. Set NCCL_SOCKET_IFNAME to an interface that joins all nodes. Give a container "
    "1 GB of /dev/shm or more. Under srun, ask for --gpus-per-node, so that a node's tasks see each other's GPUs."
)


def network_advice(device: str) -> str:
    return NCCL_ADVICE if device == "gpu" else GLOO_ADVICE


def is_loopback(host: str) -> bool:
    """As this machine resolves it. Debian and Ubuntu resolve a machine's own name to 127.0.1.1."""
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
    except OSError:
        return False
    return ipaddress.ip_address(socket_address[0]).is_loopback


def address_towards(host: str) -> str | None:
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


def _name_is_routable() -> bool:
    name = socket.gethostname()
    return not is_loopback(name) and address_towards(name) is not None


def default_interfaces(addresses: Sequence[str]) -> dict[str, str]:
    """The interface variables for a job whose ranks reach the rendezvous from these addresses.

    NCCL skips loopback by itself. gloo listens on whatever the host name resolves to, which other machines
    may not be able to reach.
    """
    routable = [address for address in addresses if not is_loopback(address)]
    if not routable:
        return ON_LOOPBACK
    if _name_is_routable():
        return {}
    interface = _interface_with(address_towards(routable[0]))
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
