"""Which back end takes a run's steps."""

import os

import torch.distributed as dist

from data_pipeline.dataset.order import worker_share
from data_pipeline.errors import InputError
from data_pipeline.progress import log
from t2g.kernels.backend import StepBackend
from t2g.kernels.reference import CompiledBackend, TorchBackend
from t2g.kernels.support import choose_precision, fused_fallback_reason, triton_fallback_reason
from t2g.learner import TableLearner

KERNELS = ("auto", "torch", "compiled", "triton")


def choose_backend(
    learner: TableLearner, kernel: str, rows: int, batch_size: int, forgone: str | None = None
) -> StepBackend:
    """Choose the back end that takes the steps. All workers call this together, and choose alike.

    kernel: as `--kernel`. rows: the table's training rows. forgone: the caller's reason for plain PyTorch.
    """
    if kernel not in KERNELS:
        raise InputError(f"kernel takes one of {', '.join(KERNELS)}, not {kernel!r}.")
    precision = choose_precision(learner.options.precision, rows, learner.device)
    backend: StepBackend | str
    if forgone or kernel in ("torch", "compiled"):
        backend = forgone or f"--kernel is {kernel}"
    elif kernel == "triton" or learner.device.type == "cuda":
        backend = _triton(learner, precision, batch_size, asked=kernel == "triton")
    else:
        backend = _fused(learner)
    if isinstance(backend, StepBackend):
        return backend
    plain = (CompiledBackend if kernel == "compiled" else TorchBackend)(learner, precision)
    plain.fallback_reason = backend
    return plain


def _fused(learner: TableLearner) -> StepBackend | str:
    """The back end, or why it cannot be had."""
    if reason := fused_fallback_reason(learner.network, learner.device.type):
        return reason
    from t2g.kernels.cpu.fused_step import FusedBackend

    return FusedBackend(learner)


def _triton(learner: TableLearner, precision: str, batch_size: int, asked: bool) -> StepBackend | str:
    """The back end, or why it cannot be had. On a GPU it has to pass its self-check on every worker."""
    on_gpu = learner.device.type == "cuda"
    precision = precision if on_gpu else "32"
    reason = triton_fallback_reason(learner.network, learner.device)
    worth_a_warning = asked or not reason
    if on_gpu and not reason:
        _cache_on_this_node()
        from t2g.kernels.self_check import check_triton

        _, own_rows = worker_share(batch_size, 0, learner.store.world_size)
        schema = learner.network.node_schema
        reason = check_triton(schema, learner.options, precision, learner.device, own_rows).failure
    reason = _any_workers_reason(reason, learner.store.world_size)
    if reason:
        if worth_a_warning:
            log.warning(f"plain PyTorch takes the steps: {reason}.")
        return reason
    from t2g.kernels.gpu.replayed_step import TritonBackend

    return TritonBackend(learner, precision)


def _cache_on_this_node() -> None:
    """Ranks that compile into one cache on a network filesystem can lose each other's files (triton #11512)."""
    from data_pipeline.kernel_cache import node_cache

    if folder := node_cache():
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def _any_workers_reason(reason: str | None, workers: int) -> str | None:
    """Back ends exchange different messages, so one worker's failure has to hold for all."""
    if workers == 1:
        return reason
    reasons: list[str | None] = [None] * workers
    dist.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)
