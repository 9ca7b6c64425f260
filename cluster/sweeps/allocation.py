"""A sweep under SLURM: one batch job, whose first node starts Ray and drives it, and whose other nodes join."""

import os
import time
from dataclasses import asdict
from math import ceil
from pathlib import Path
from typing import Any

from cluster.core.outcomes import JobFailed, ignoring_signals
from cluster.core.run_folder import CONFIG_FILE
from cluster.core.settings import write_config
from cluster.jobs.submission import submit, write_script
from cluster.launchers import slurm
from cluster.launchers.membership import membership, node_addresses
from cluster.launchers.ray.connection import Allocated, connected, joined
from cluster.machine.network import is_loopback
from cluster.sweeps.definition import Definition
from cluster.sweeps.driver import Driver, check, sweep
from data_pipeline.core.errors import InputError
from data_pipeline.storage.atomic import new_folder, replacing
from data_pipeline.storage.locations import absolute, remove
from t2g.devices.wheels import require_gpu_build

TOKEN = "T2G_SWEEP_TOKEN"
"""The batch script draws it, and srun hands it to every node. It is Ray's password, and is stored nowhere."""
PREAMBLE = f"export {TOKEN}=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')"
FORWARDED_OPTIONS = ("nodes", "cpus_per_worker", "wait_minutes", "heartbeat_timeout", "max_restarts")


def start_sweep(folder: Path, definition: Definition) -> dict[str, Any] | None:
    """Submit the sweep to SLURM, take part in its batch job, or run it from this process."""
    if definition.launching.launcher == "slurm":
        return _submit(folder, definition)
    if TOKEN in os.environ and "SLURM_JOB_ID" in os.environ:
        return _take_part(folder, definition)
    return sweep(folder, definition)


def _batch_script(folder: Path, definition: Definition) -> str:
    launching = definition.launching
    options = definition.options
    trial_nodes = launching.nodes or 1
    trial_world_size = definition.most_workers * trial_nodes
    nodes = options.allocation or trial_nodes
    gpus = launching.gpu_count * nodes
    if nodes < trial_nodes or 0 < gpus < trial_world_size:
        raise InputError("a trial would not fit the allocation. Raise --allocation or --gpus.")
    if options.concurrent:
        concurrent = options.concurrent
    elif gpus:
        concurrent = int(gpus / options.gpu_share) // trial_world_size
    else:
        concurrent = max(1, nodes // trial_nodes)
    workers_per_node = definition.most_workers * ceil(concurrent * trial_nodes / nodes)
    arguments = ["sweep", f"--config={absolute(folder / CONFIG_FILE)}", f"--out={absolute(folder)}"]
    return slurm.sbatch_script(arguments, launching, nodes, workers_per_node, launching.gpus, PREAMBLE)


def _submit(folder: Path, definition: Definition) -> dict[str, Any]:
    script = _batch_script(folder, definition)
    if definition.launching.dry_run:
        return {"script": script}
    check(folder, definition)
    if any(config.training.device == "gpu" for config in definition.corners):
        require_gpu_build()
    slurm.check(script)
    with new_folder(folder, definition.record):
        record = definition.record(folder)
        record.state = "running"
        record.error = None
        record.save(folder)
        values = asdict(definition.preparing) | definition.base | asdict(definition.options)
        values |= asdict(definition.tracking)
        values |= {name: getattr(definition.launching, name) for name in FORWARDED_OPTIONS}
        write_config(folder / CONFIG_FILE, {"source": definition.sources} | values)
        write_script(folder, script)
    return submit(folder, script)


def _take_part(folder: Path, definition: Definition) -> dict[str, Any] | None:
    """Run this node of the batch job. Only the first node has a result."""
    member = membership()
    env = os.environ
    # Every node's address counts, since the first node may resolve its own name to loopback.
    one_machine = not member or all(map(is_loopback, node_addresses()))
    node = Allocated(env[TOKEN], int(env["SLURM_CPUS_PER_TASK"]), loopback=one_machine)
    address_file = folder / f".t2g-address_file-{env['SLURM_JOB_ID']}-{env.get('SLURM_RESTART_COUNT', 0)}"
    deadline = time.monotonic() + definition.launching.wait_seconds
    if member and member.rank:
        while not address_file.exists():
            _wait(deadline, "the first node's Ray")
        with ignoring_signals(), joined(address_file.read_text(), node) as is_alive:
            while address_file.exists() and is_alive():
                time.sleep(1)
        return None
    with connected(None, 1, node):
        import ray

        try:
            with replacing(address_file) as partial:
                partial.write_text(ray.get_runtime_context().gcs_address)
            while member and len(ray.nodes()) < member.nodes:
                _wait(deadline, "the other nodes")
            return Driver(folder, definition, private=True).run()
        finally:
            remove(address_file)


def _wait(deadline: float, what: str) -> None:
    if time.monotonic() > deadline:
        raise JobFailed(f"{what} did not appear within --wait-minutes.")
    time.sleep(0.5)
