"""Where a call of `predict` or `evaluate` runs: in this process, on a launcher's workers, or in a batch job."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.api.calls import Call
from cluster.api.signatures import SIGNATURES
from cluster.core.options import DeviceOptions, SpreadOptions
from cluster.core.run_folder import RunRecord
from cluster.core.settings import as_flags, build
from cluster.launchers import slurm
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.membership import membership
from cluster.launchers.options import LaunchOptions
from data_pipeline.core.errors import InputError
from data_pipeline.storage.locations import absolute, expand, location
from t2g.devices.wheels import require_gpu_build

if TYPE_CHECKING:
    from cluster.inference.loading import Workers

Work = Callable[["Workers | None"], dict[str, Any]]


def with_workers(call: Call, launching: LaunchOptions, place: Path, work: Work) -> dict[str, Any] | None:
    """The result of `work`, or None in a process that only follows another. place: a folder that all nodes share.

    Without --workers, each process under torchrun or srun scores the source that it was given.
    """
    count = build(SpreadOptions, call.values).workers
    joins_a_job = count is not None and membership() is not None
    is_alone = launching.launcher == "local" and (count or 1) * (launching.nodes or 1) == 1
    if is_alone and not joins_a_job:
        return work(None)
    if call.frames and (joins_a_job or (launching.launcher == "ray" and launching.ray_address())):
        raise InputError("other nodes cannot read a data frame. Save it where they all see it.")

    def lead(launcher: Launcher) -> dict[str, Any]:
        from cluster.inference.loading import Workers

        return work(Workers(launcher, count or 1, place))

    return launched(launching, place, count or 1, lead)


def submit_scoring(call: Call, launching: LaunchOptions) -> dict[str, Any]:
    """Leave the call to a batch job. That is not requeued, since it would have to begin again."""
    if call.frames:
        raise InputError("a batch job cannot read a data frame. Save it where all nodes see it.")
    workers = build(SpreadOptions, call.values).workers or 1
    gpus = slurm.gpu_request(launching, workers, build(DeviceOptions, call.values).device)
    once = replace(launching, directive=("no-requeue", *launching.directive))
    script = slurm.sbatch_script(_arguments(call, launching, workers), once, launching.nodes or 1, workers, gpus)
    if launching.dry_run:
        return {"script": script}
    RunRecord.load(location(call.values["run"]))  # which refuses a folder that holds no run
    for source in call.listed("source"):
        if not expand(source):
            raise InputError(f"{source}: no such file or folder.")
    if "out" in call.values and location(call.values["out"]).exists():
        raise InputError(f"{call.values['out']} already exists. Choose another --out, or remove it.")
    if gpus:
        require_gpu_build()
    slurm.check(script)
    return slurm.submit(script)


def _arguments(call: Call, launching: LaunchOptions, workers: int) -> list[str]:
    arguments = [call.command, absolute(call.values["run"]), *map(absolute, call.listed("source"))]
    if "out" in call.values:
        arguments.append(f"--out={absolute(call.values['out'])}")
    for group in SIGNATURES[call.command].values():
        if group not in (LaunchOptions, SpreadOptions):
            values = asdict(build(group, call.values))
            given = {spec.name: values[spec.name] for spec in fields(group) if values[spec.name] != spec.default}
            arguments += as_flags(group, given)
    return [*arguments, f"--workers={workers}", *launching.timeout_flags()]
