"""The kernels compile for GPUs that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_KILOBYTES = {75: 64, 80: 163, 90: 227, 100: 227}
"""The most that a block may ask for, by the CUDA programming guide."""
KERNELS = {"convolve_forward", "layer_backward", "edges_backward", "elect_leaders", "add_to_leaders", "update_rows"}
KERNELS |= {"drop_values", "embed_forward", "embed_backward"}


@pytest.mark.parametrize(
    ("capability", "precisions"), [(75, ["32"]), *((each, ["32", "bf16"]) for each in (80, 90, 100))]
)
def test_every_kernel_fits_its_registers_and_shared_memory(capability, precisions):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.t2g.kernels.compile_kernels", str(capability), *precisions]
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert max(kernel["shared"] for kernel in kernels) <= 1024 * SHARED_KILOBYTES[capability]
