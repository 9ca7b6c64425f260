"""Compile every kernel for one kind of GPU, without one, and print what each needs as JSON.

A process of its own, since Triton decides on import whether it compiles or interprets.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget

from t2g.kernels.gpu import adagrad
from t2g.kernels.gpu import nodes as embedding
from t2g.kernels.gpu import trunk as convolution


class AbsentDevice:
    """All that Triton asks of a driver until a kernel is launched."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compiled_kernels(count, width, precision):
    nodes = torch.zeros(64, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    sizes = convolution.block_sizes(width) | {"grid": (1,)}
    rows, floats, sums = torch.zeros(64, dtype=torch.int32), torch.zeros(64), torch.zeros(64, dtype=torch.int64)
    entries, block = (rows, 64, rows), (adagrad.VALUES_IN_A_BLOCK // width, width, width)
    doubles, numbers = torch.zeros(64, dtype=torch.float64), (floats, sums, floats, 8192, 64)
    return [
        embedding.drop_values.warmup(
            rows, rows, floats, sums, rows, 0, 64, count, embedding.CODES_IN_A_BLOCK, grid=(1,)
        ),
        embedding.embed_forward.warmup(nodes, *[doubles] * 3, nodes, *numbers, **sizes),
        embedding.embed_backward.warmup(nodes, floats, floats, *numbers, **sizes),
        convolution.convolve_forward.warmup(*[nodes] * 6, sums, sums, count, 7 * count, **sizes),
        convolution.layer_backward.warmup(*[nodes] * 4, floats, count, **sizes),
        convolution.edges_backward.warmup(*[nodes] * 4, floats, sums, sums, sums, count, 7 * count, **sizes),
        adagrad.elect_leaders.warmup(*entries, block[0], grid=(1,)),
        adagrad.add_to_leaders.warmup(*entries, nodes, sums, *block, grid=(1,)),
        adagrad.update_rows.warmup(*entries, nodes, sums, floats, floats, 0.1, *block, grid=(1,)),
    ]


def needs(compiled):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": compiled.name, "registers": registers, "spilled": stack, "shared": compiled.metadata.shared}


if __name__ == "__main__":
    capability, precisions = int(sys.argv[1]), sys.argv[2:]
    triton.runtime.driver.set_active(AbsentDevice(capability))
    print(
        json.dumps(
            [
                needs(each) | {"precision": precision}
                for precision in precisions
                for count, width in ((40, 16), (128, 16), (512, 16), (40, 64))
                for each in compiled_kernels(count, width, precision)
            ]
        )
    )
