"""Hosts on one bridge, each with its own address, host name, processes and /dev/shm. Use them in a closed network.

No host has a route beyond the bridge, and the bridge leads nowhere else.
"""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]
BRIDGE = "t2g-bridge"
BOOT = """
hostname "$1"
mount -t tmpfs tmpfs /dev/shm
mount --bind "$2/hosts-$1" /etc/hosts
mount --bind "$2/resolv.conf" /etc/resolv.conf
ip link set lo up
echo booted
exec cat
"""


def ip(*arguments, on=()):
    subprocess.run([*on, "ip", *map(str, arguments)], check=True)


def address_of(number):
    return f"10.77.0.{number}"


class Host:
    """All its processes end with its first one, which ends with its stdin."""

    def __init__(self, number, count, folder):
        self.name = f"host{number}"
        self.address = address_of(number)
        self.number = number
        # As on Debian and Ubuntu, a host's own name resolves to loopback.
        others = [f"{address_of(other)} host{other}" for other in range(1, count + 1) if other != number]
        names = ["127.0.0.1 localhost", f"127.0.1.1 {self.name}", *others]
        (folder / f"hosts-{self.name}").write_text("\n".join(names) + "\n")
        self.folder = folder
        self.boot()

    def boot(self):
        namespaces = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        command = [*namespaces, "sh", "-ec", BOOT, "sh", self.name, self.folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline() == "booted\n"
        self.link = f"veth{self.process.pid}"
        mac = f"02:00:00:00:00:{self.number:02x}"  # the same after a reboot, as the others remember it
        ip("link", "add", self.link, "type", "veth", "peer", "eth0", "address", mac, "netns", self.process.pid)
        ip("link", "set", self.link, "up")
        self.plug_in()
        ip("addr", "add", f"{self.address}/24", "dev", "eth0", on=self.enter)
        ip("link", "set", "eth0", "up", on=self.enter)

    @property
    def enter(self):
        """A command after these words runs on the host."""
        pid = self.process.pid
        processes = f"--pid=/proc/{pid}/ns/pid_for_children"
        nsenter = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", processes, f"--wdns={ROOT}"]
        return [*nsenter, "env", "--unset=GLOO_SOCKET_IFNAME"]  # the job has to find its own interface

    def unplug(self):
        """Its packets vanish, and neither end is told."""
        ip("link", "set", self.link, "nomaster")

    def plug_in(self):
        ip("link", "set", self.link, "master", BRIDGE)

    def power_off(self):
        if self.process.poll() is None:
            self.unplug()  # or its kernel would still close the connections
            self.process.communicate()


@contextmanager
def separate_hosts(count):
    ip("link", "add", BRIDGE, "up", "type", "bridge")
    hosts = []
    with TemporaryDirectory() as name:
        (Path(name) / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        try:
            for number in range(1, count + 1):
                hosts.append(Host(number, count, Path(name)))
            yield hosts
        finally:
            for host in hosts:
                host.power_off()
            ip("link", "delete", BRIDGE)
