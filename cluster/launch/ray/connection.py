"""A connection to a Ray cluster: the user's, by its address, or a private one that contacts nothing outside."""

import logging
import os
import signal
import site
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from secrets import token_hex
from threading import Timer
from typing import Any, NoReturn

from cluster.launch.machine import cores, is_loopback
from cluster.launch.ray.internals import running_node, stays_on_loopback
from cluster.launch.ray.reaper import MARK, reaped_home
from cluster.outcomes import BAD_INPUT, JobFailed, JobStopped
from data_pipeline.errors import InputError
from data_pipeline.progress import log

SECONDS_TO_CONNECT = 45
OBJECT_STORE_BYTES = 200 << 20
"""The size of Ray's object store, which is small since rows never pass through it."""
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The variable that keeps Ray on loopback. Ray reads it on import.
Without it Ray asks a public address for its own, and listens there.
"""
GiveUp = Callable[[str], NoReturn]
"""Reports that a cluster does not answer, and ends the process. It is called from another thread."""
OWN_TOKEN = token_hex(32)
"""The token of all the clusters that this process starts, since Ray keeps the first that it has read."""


def private_environment(home: Path) -> dict[str, str]:
    """The variables for Ray's daemons. They probe the clouds' metadata services unless their home holds this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Python looks under the home for what `pip install --user` has installed, which may be Ray itself.
    folders = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    password = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": OWN_TOKEN}
    marks = {MARK: str(home), "SPT_NOENV": "1"}  # without the second, an agent writes its title over its environment
    return NO_REPORTS | LOOPBACK | folders | password | marks


def _client_environment(address: str) -> dict[str, str]:
    """The variables for a cluster at this address. It is tried first, since Ray would try a wrong one for minutes."""
    if address == "auto":
        return NO_REPORTS
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 65536):
        raise InputError(
            f"--address takes auto or HOST:PORT, such as 10.0.0.1:6379, not {address!r}. "
            "Run the command on a node of the cluster, for instance through 'ray job submit'."
        )
    host = host.strip("[]")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray cluster can be reached at {address}: {error}.") from None
    return NO_REPORTS | (LOOPBACK if is_loopback(host) else {})


def exit_at_once(message: str) -> NoReturn:
    log.error(message)
    os._exit(BAD_INPUT)  # Ray's wait cannot be interrupted, and nothing has been written yet


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables within the block."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def allocation_environment(token: str, on_one_machine: bool) -> dict[str, str]:
    """The variables in which a cluster of our own on a scheduler's nodes differs from a private one."""
    on_the_network = {name: os.environ.get(name, "1") for name in LOOPBACK}
    return {"RAY_AUTH_TOKEN": token} | (LOOPBACK if on_one_machine else on_the_network)


@contextmanager
def _ignoring_time_limit_warning() -> Iterator[None]:
    """Daemons that start within the block survive SLURM's warning of the time limit, so that trials can still save."""
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, handler)


@contextmanager
def joined(address: str, cpus: int, allocation: dict[str, str]) -> Iterator[Callable[[], bool]]:
    """Add this node to a cluster of our own. Yields a test of whether it is still a part of it."""
    with reaped_home() as home, environment(private_environment(home) | allocation), ExitStack() as stack:
        with _ignoring_time_limit_warning():
            is_alive = stack.enter_context(running_node(address, cpus, OBJECT_STORE_BYTES))
        yield is_alive


@contextmanager
def connected(
    address: str | None, cpus: int, allocation: dict[str, str] | None = None, give_up: GiveUp = exit_at_once
) -> Iterator[None]:
    """Connect to the cluster at this address. Without one, start a cluster for the length of the block.

    cpus: what that cluster offers. A private one offers all cores, if that is more.
    allocation: the `allocation_environment`, on a scheduler's first node.
    """
    _refuse_the_programs_own_ray(is_private=not address and not allocation)
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if address:
            variables = _client_environment(address)
        else:
            variables = private_environment(stack.enter_context(reaped_home())) | (allocation or {})
        daemons_only = {name: variables.pop(name) for name in ("HOME", MARK) if name in variables}
        stack.enter_context(environment(variables))
        try:
            import ray
        except ModuleNotFoundError as error:
            raise InputError(f"this needs {error.name}: pip install 'ray[train,tune]'.") from None

        cpus = cpus if allocation else max(cores(), cpus)
        try:
            with environment(daemons_only), _ignoring_time_limit_warning() if allocation else nullcontext():
                _init(address, cpus, give_up)
            yield
        except ray.exceptions.RayError as error:
            raise JobFailed(f"Ray failed: {error}") from None
        finally:
            ray.shutdown()


def _refuse_the_programs_own_ray(is_private: bool) -> None:
    """A program that calls the API may have imported Ray, or connected it, before."""
    if "ray" not in sys.modules:
        return
    if sys.modules["ray"].is_initialized():
        raise InputError(
            "this program is connected to Ray already. Call ray.shutdown(), and pass the cluster's address."
        )
    if is_private and not stays_on_loopback():
        ((name, value),) = LOOPBACK.items()
        raise InputError(
            "this program has imported Ray in a way that would open a private cluster to the network. "
            f"Set {name}={value} before 'import ray', or name a cluster with launcher='ray' and its address."
        )


def _init(address: str | None, cpus: int, give_up: GiveUp) -> None:
    """Call `ray.init` with a deadline, with short errors, and without its handlers of SIGTERM and exceptions."""
    import ray

    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if not address:
        settings |= {"num_cpus": cpus, "include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
    handler = signal.getsignal(signal.SIGTERM)
    hook = sys.excepthook
    silence = f"no Ray cluster answered at {address} within {SECONDS_TO_CONNECT} s. Check --address with 'ray status'."
    watchdog = Timer(SECONDS_TO_CONNECT, give_up, [silence])
    if address:
        watchdog.start()
    try:
        ray.init(address or "local", **settings)
    except SystemExit as stop:
        if stop.code == signal.SIGTERM:  # from the handler that Ray sets while it starts
            raise JobStopped(signal.SIGTERM) from None
        raise
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = " ".join(str(error).split())
        if address:
            raise InputError(f"the Ray cluster at {address} cannot be joined: {cause}") from None
        raise JobFailed(f"Ray does not start: {cause}") from None
    finally:
        watchdog.cancel()
        if signal.getsignal(signal.SIGTERM) is not handler:  # off the main thread, Ray sets none
            signal.signal(signal.SIGTERM, handler)
        sys.excepthook = hook
