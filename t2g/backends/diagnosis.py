"""Whether the kernels work on a device, for `t2g doctor`."""

import torch

from data_pipeline.dataset.schema import Feature, Scale, Schema, Target
from t2g.backends.self_check import MAX_ROWS, StandIn, Verdict, check_backend, check_triton
from t2g.backends.support import fused_fallback_reason, triton_fallback_reason
from t2g.models import build_network
from t2g.optimization.precision import choose_precision
from t2g.options import LARGE_ROWS, ModelOptions

CPU_ROWS = 512


def criteo_schema() -> Schema:
    """13 numbers and 26 categories: the shape that the defaults are made for."""
    numbers = [Feature(f"I{i}", f"I{i}", "number", scale=Scale()) for i in range(1, 14)]
    categories = [Feature(f"C{i}", f"C{i}", "text") for i in range(1, 27)]
    return Schema((*numbers, *categories), Target("label", "binary", classes=("0", "1"), counts=(3, 1)))


def diagnose(device: torch.device) -> tuple[bool, str]:
    """Whether the device's kernels pass their self-check at the default shape, and a sentence on how they did."""
    schema = criteo_schema()
    options = ModelOptions().for_table(LARGE_ROWS, len(schema.features))
    check = _check_gpu if device.type == "cuda" else _check_cpu
    verdict = check(schema, options, device)
    if verdict.failure:
        remedy = "Reinstall PyTorch's CUDA build, and a C compiler" if device.type == "cuda" else "Reinstall Numba"
        return False, f"{verdict.failure}. {remedy}, or train with --kernel torch."
    agreement = f"the kernels match plain PyTorch within {verdict.difference:.1%}"
    return True, f"{agreement}, at {verdict.speedup:.1f} times its speed."


def _check_gpu(schema: Schema, options: ModelOptions, device: torch.device) -> Verdict:
    if reason := triton_fallback_reason(build_network(schema, options), device):
        return Verdict(reason)
    return check_triton(schema, options, choose_precision("auto", LARGE_ROWS, device), device, MAX_ROWS)


def _check_cpu(schema: Schema, options: ModelOptions, device: torch.device) -> Verdict:
    if reason := fused_fallback_reason(build_network(schema, options), device.type):
        return Verdict(reason)
    from t2g.backends.fused.backend import FusedBackend

    return check_backend(lambda learner, _: FusedBackend(learner), StandIn(schema, options, device, CPU_ROWS), "32")
