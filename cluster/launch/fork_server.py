"""The parent of a node's workers. It loads their libraries once, forks them, and is kept for the launcher's next job.

The launcher cannot fork them itself, since a fork after Polars or Ray has started can deadlock. The fork server of
`multiprocessing` would run the user's script again, and keep the variables of its first job.
This file is also the server's program. It imports only the standard library, so that a fork of it is safe anywhere.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

PROGRAM = "cluster.worker_main"
"""The module whose `preload` the server calls, and whose `run` each child calls."""


class ForkServer:
    """The launcher's end of a server, which runs one job at a time. It shares a process group with its children."""

    def __init__(self, environment: dict[str, str], preloads: bool, signals: Collection[int]) -> None:
        """Start the server. signals: those that it passes on, which wait until a child has its handlers."""
        self.connection, servers_end = Pipe()
        self.exit_codes: list[int | None] = []
        descriptor = servers_end.fileno()
        command = [sys.executable, "-P", "-m", __name__, str(descriptor), *(str(int(each)) for each in signals)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            with servers_end:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], env=environment, process_group=0
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.preloads = preloads

    def fork(self, job: Any, children: list[Any], stderr: int) -> list[socket.socket]:
        """Start `run(job, child, its socket)` for each child. Returns the other ends of those sockets."""
        self.exit_codes = [None] * len(children)
        pairs = [socket.socketpair() for _ in children]
        with suppress(ConnectionError):  # `poll` tells of a server that has died
            self.connection.send((job, children, self.preloads, Path.cwd()))
            for descriptor in (stderr, *(childs_end.fileno() for _, childs_end in pairs)):
                send_handle(self.connection, descriptor, self.process.pid)
        for _, childs_end in pairs:
            childs_end.close()
        return [own_end for own_end, _ in pairs]

    def poll(self) -> int | None:
        """Bring `exit_codes` up to date. Returns the server's own, if it has died."""
        own_code = self.process.poll()
        with suppress(EOFError, ConnectionError):
            while self.connection.poll():
                index, code = self.connection.recv()
                self.exit_codes[index] = code
        return own_code

    @property
    def is_idle(self) -> bool:
        return self.poll() is None and None not in self.exit_codes

    def kill(self) -> None:
        """End the server, and all that it has started."""
        if self.process.poll() is None or None in self.exit_codes:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()


_idle: dict[str, ForkServer] = {}
"""The last job's server, under all that it has inherited."""


@contextmanager
def fork_server(environment: dict[str, str], preloads: bool, signals: Collection[int]) -> Iterator[ForkServer]:
    """The last job's server if a new one would be the same. Children that outlast the block are killed."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
    inherited = repr((sorted(environment.items()), cores, preloads, os.getpid()))
    if inherited in _idle and _idle[inherited].is_idle:
        server = _idle.pop(inherited)
    else:
        end_idle_server()
        server = ForkServer(environment, preloads, signals)
    try:
        yield server
    finally:
        if server.is_idle:
            end_idle_server()
            _idle[inherited] = server
        else:
            server.kill()


@atexit.register
def end_idle_server() -> None:
    while _idle:
        _idle.popitem()[1].kill()


def _serve_job(launcher: Connection, signals: list[int]) -> None:
    job, children, preloads, folder = launcher.recv()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    stderr, *sockets = (recv_handle(launcher) for _ in range(1 + len(children)))
    for stream in (1, 2):  # the command's stdout is for its result alone
        os.dup2(stderr, stream)
    os.close(stderr)
    os.chdir(folder)
    if preloads:
        with suppress(Exception):  # each child meets the same error, and reports it
            import_module(PROGRAM).preload(job)

    running: dict[int, int] = {}
    for index, child in enumerate(children):
        pid = os.fork()
        if not pid:
            for descriptor in (launcher.fileno(), *sockets[index + 1 :]):
                os.close(descriptor)
            _run_child(job, child, sockets[index])
        running[pid] = index
        os.close(sockets[index])
    _report_exits(launcher, running, signals)


def _run_child(job: Any, child: Any, descriptor: int) -> NoReturn:
    status = 1
    try:
        os.set_inheritable(descriptor, False)
        status = import_module(PROGRAM).run(job, child, socket.socket(fileno=descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        # After a failure, an orderly exit could wait for ever on the connections to the other workers.
        os._exit(status)


def _report_exits(launcher: Connection, running: dict[int, int], signals: list[int]) -> None:
    """Report the children's exits. running: their indices by process id. With none left, a signal ends the server."""

    def pass_on(number: int, _: object) -> None:
        for pid in list(running):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in signals:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    while running:
        pid, status = os.wait()
        if pid in running:
            launcher.send((running.pop(pid), os.waitstatus_to_exitcode(status)))
    for number in signals:
        signal.signal(number, signal.SIG_DFL)


def _serve(descriptor: int, *signals: int) -> NoReturn:
    # The libraries' only threads at this point are those of BLAS and of Arrow's allocator, which provide for a fork.
    warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
    # These processes are outside the terminal's foreground group, and still draw the progress bar.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    launcher = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            _serve_job(launcher, list(signals))
    os._exit(0)  # an orderly exit would take a second to unload the libraries


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
