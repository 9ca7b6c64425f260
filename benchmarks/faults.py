"""Cut a link, kill a node and freeze a worker, in a job on three separate hosts. Their namespaces need root."""

import argparse
import sys

from benchmarks.harness import header, row, scratch, t2g
from benchmarks.soak import differences
from tests.faults import FAULTS, FLAGS, under_ray, under_torchrun
from tests.servers.hosts import separate_hosts
from tests.servers.network import closed_network

LAUNCHERS = {"torchrun": under_torchrun, "ray": under_ray}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heartbeat-timeout", type=float, default=15)
    parser.add_argument("--launcher", choices=LAUNCHERS, action="append")
    options = parser.parse_args()
    with scratch() as folder, closed_network() as closed:
        if not closed:
            sys.exit("network namespaces are not allowed here")
        source, dataset, unbroken = (folder / name for name in ("table.parquet", "data", "unbroken"))
        t2g("generate", "equation8", "--rows", 5000, "--out", source)
        t2g("prepare", source, "--target", "y", "--out", dataset)
        t2g("train", dataset, "--workers", 3, *FLAGS, "--out", unbroken)
        header("Launcher", *(f"Seconds to name {fault}" for fault in FAULTS), "Against the unbroken run")
        for name in options.launcher or LAUNCHERS:
            with separate_hosts(3) as hosts:
                seconds = LAUNCHERS[name](hosts, dataset, folder / name, FAULTS, options.heartbeat_timeout)
            different = differences(folder / name, unbroken)
            verdict = f"differs in {', '.join(different)}" if different else "identical"
            row(name, *(f"{each:.0f}" for each in seconds), verdict)


if __name__ == "__main__":
    main()
