"""Run a command's work under the launcher that its options and its environment call for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cluster.launch.launcher import Launcher
from cluster.launch.membership import membership
from cluster.launch.plan import LaunchOptions
from cluster.launch.ray.connection import GiveUp, connected, exit_at_once
from data_pipeline.errors import InputError

Work = Callable[[Launcher], dict[str, Any]]


def launched(
    options: LaunchOptions, folder: Path, workers: int, work: Work, give_up: GiveUp = exit_at_once
) -> dict[str, Any] | None:
    """Run `work` under a launcher. Return its result, or None in a process that only follows another.

    workers: the most that a private Ray cluster has to hold.
    """
    if options.launcher == "ray":
        address = options.ray_address()
        if not address and (options.nodes or 1) > 1:
            raise InputError("a private Ray cluster has one node. Name a larger one with --address.")
        with connected(address, workers * options.cpus, give_up=give_up):
            from cluster.launch.ray.ray_launcher import RayLauncher

            return work(RayLauncher(options, private=not address))
    member = membership()
    if member:
        from cluster.launch.torchrun import JoinedLauncher

        return JoinedLauncher(options, member, folder).take_part(work)
    return work(Launcher(options))
