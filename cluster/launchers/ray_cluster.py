"""A connection to a Ray cluster: the user's, by its address, or a private one that contacts nothing outside."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from threading import Timer
from typing import Any

from cluster.devices import cores
from cluster.endings import BAD_INPUT, JobFailed
from cluster.launch import is_loopback
from data_pipeline.errors import InputError
from data_pipeline.progress import log

SECONDS_TO_CONNECT = 45
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Without it Ray asks a public address for its own, and listens there. Ray reads it on import."""


def private_environment(home: Path) -> dict[str, str]:
    """For Ray's daemons. They probe the clouds' metadata services unless their home holds this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return NO_REPORTS | LOOPBACK | {"HOME": str(home), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex(32)}


def _reach(address: str) -> dict[str, str]:
    """The variables for this address. Ray itself would try a wrong one for minutes."""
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


def _give_up(address: str) -> None:
    log.error(f"no Ray cluster answered at {address} within {SECONDS_TO_CONNECT} s.")
    os._exit(BAD_INPUT)  # Ray's wait cannot be interrupted, and nothing has been written yet


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


@contextmanager
def connected(address: str | None, least_cpus: int) -> Iterator[None]:
    with TemporaryDirectory(prefix="t2g-") as folder, redirect_stdout(sys.stderr):
        variables = _reach(address) if address else private_environment(Path(folder))
        home = {"HOME": variables.pop("HOME")} if "HOME" in variables else {}
        with _environment(variables):
            try:
                import ray
                import ray.train
            except ModuleNotFoundError as error:
                raise InputError(f"--launcher ray needs {error.name}: pip install 'ray[train]'.") from None
            try:
                with _environment(home):
                    _init(address, least_cpus)
                yield
            except ray.exceptions.RayError as error:
                raise JobFailed(f"Ray failed: {error}") from None
            finally:
                ray.shutdown()


def _init(address: str | None, least_cpus: int) -> None:
    import ray

    private: dict[str, Any] = {"num_cpus": max(cores(), least_cpus), "include_dashboard": False}
    private["object_store_memory"] = 200 << 20  # rows never pass through it
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    watchdog = Timer(SECONDS_TO_CONNECT, _give_up, [address])
    if address:
        watchdog.start()
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **({} if address else private))
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = " ".join(str(error).split())
        if address:
            raise InputError(f"the Ray cluster at {address} cannot be joined: {cause}") from None
        raise JobFailed(f"Ray does not start: {cause}") from None
    finally:
        watchdog.cancel()
        signal.signal(signal.SIGTERM, handler)
        sys.excepthook = hook
