"""An epoch on four nodes, from a local disk and from S3 with a delay added to each request. It needs SeaweedFS."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from threading import Thread

import pytest

from benchmarks.click_dataset import write_click_dataset
from benchmarks.harness import header, row, scratch, t2g
from data_pipeline.storage.atomic import copy_folder
from data_pipeline.storage.locations import location
from tests.resumption import started
from tests.servers.network import closed_network, free_ports
from tests.servers.s3 import Proxy, s3_server

NODES = 4
BATCH_SIZE = 4096
REMOTE = "s3://bucket/dataset"


def resume_on_nodes(run: Path, dataset: object, proxies: Sequence[Proxy]) -> float:
    """The rows a second. Each node has an empty cache, and a proxy of its own in front of the store."""
    (port,) = free_ports(1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={NODES}", f"--master-port={port}"]
    arguments = ["-m", "cluster", "resume", run, "--dataset", dataset, "--epochs", 1, "--json"]
    with ExitStack() as stack:
        nodes = []
        for rank, proxy in enumerate(proxies):
            proxy.answered_bytes.clear()
            own = {"TMPDIR": str(stack.enter_context(scratch())), "OMP_NUM_THREADS": "1"}
            own["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{proxy.server_address[1]}"
            command = [*torchrun, "--master-addr=127.0.0.1", f"--node-rank={rank}"]
            nodes.append(stack.enter_context(started(*arguments, command=command, env=os.environ | own)))
        status, out, err = nodes[0].finish(3600)
    if status:
        sys.exit(err)
    return json.loads(out)["rows_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_200_000)
    parser.add_argument("--shards", type=int, default=32)
    parser.add_argument("--milliseconds", type=float, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(scratch())
        stack.enter_context(closed_network())
        store = stack.enter_context(s3_server(stack.enter_context(pytest.MonkeyPatch.context())))
        proxies = [stack.enter_context(Proxy(store.port)) for _ in range(NODES)]
        for proxy in proxies:
            proxy.delay = options.milliseconds / 1000
            Thread(target=proxy.serve_forever, daemon=True).start()
        local = write_click_dataset(folder / "dataset", options.rows, 10_000, -(-options.rows // options.shards)).folder
        copy_folder(local, location(REMOTE))
        dataset_bytes = sum(path.stat().st_size for path in local.iterdir())

        # All that a run does once, before its first step, is left out of the epoch.
        flags = ["--batch-size", BATCH_SIZE, "--validate-every", 100, "--patience", 0, "--device", "cpu"]
        t2g("train", REMOTE, *flags, "--max-steps", 1, "--cache-folder", folder, "--out", folder / "begun")
        config = folder / "begun/config.yaml"
        config.write_text(config.read_text().replace(f"cache_folder: {folder}", "cache_folder: null"))

        rates: dict[object, list[float]] = {local: [], REMOTE: []}
        for _ in range(options.repeats):
            for dataset, measured in rates.items():
                run = shutil.copytree(folder / "begun", folder / "run")
                measured.append(resume_on_nodes(run, dataset, proxies))
                shutil.rmtree(run)
        shares = ", ".join(f"{sum(proxy.answered_bytes) / dataset_bytes:.0%}" for proxy in proxies)
    header("Dataset", "Rows/s, median", "Each run", "Share of the dataset that each node fetched")
    names = {local: "Local disk", REMOTE: f"S3, {options.milliseconds:g} ms added"}
    for dataset, measured in rates.items():
        each = ", ".join(f"{rate:,.0f}" for rate in measured)
        row(names[dataset], f"{median(measured):,.0f}", each, shares if dataset == REMOTE else "")


if __name__ == "__main__":
    main()
