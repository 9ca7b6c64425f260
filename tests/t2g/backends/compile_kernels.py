"""Compile every kernel at the default shape for one kind of GPU, without one, and print what each needs as JSON.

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

from t2g.backends.diagnosis import criteo_schema
from t2g.backends.self_check import StandIn
from t2g.backends.triton.backend import TritonBackend
from t2g.backends.triton.launching import Launch
from t2g.backends.triton.prediction import KernelPrediction
from t2g.options import LARGE_ROWS, ModelOptions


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


def launches(capability, precision):
    def make(learner, precision):
        backend = TritonBackend(learner, precision)
        backend.capability = capability
        return backend

    schema = criteo_schema()
    stand_in = StandIn(schema, ModelOptions().for_table(LARGE_ROWS, len(schema.features)), torch.device("cpu"), 64)
    backend = stand_in.start(make, precision)
    training = [*backend.step.before_exchange(), *backend.step.after_exchange()]
    rows = stand_in.batches
    prediction = KernelPrediction(backend.learner.network, capability)
    predicting = prediction.launches(rows.codes, rows.numbers, torch.zeros(len(rows.codes), 1))
    return [each for each in (*training, *predicting) if isinstance(each, Launch)]


def needs(launch):
    compiled = launch.compile()
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": launch.name, "registers": registers, "spilled": stack, "shared": compiled.metadata.shared}


if __name__ == "__main__":
    capability, precisions = int(sys.argv[1]), sys.argv[2:]
    triton.runtime.driver.set_active(AbsentDevice(capability))
    print(json.dumps([needs(each) for precision in precisions for each in launches(capability, precision)]))
