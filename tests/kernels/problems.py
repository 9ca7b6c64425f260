"""Small problems for the Triton kernels. They run on a GPU if there is one, and otherwise under the interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from data_pipeline.dataset.schema import Feature, Scale, Schema, Target
from t2g.kernels.self_check import StandIn
from t2g.options import LARGE_ROWS, ModelOptions

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")

TARGETS = {
    "binary": Target("y", "binary", classes=("no", "yes"), counts=(3, 1)),
    "multiclass": Target("y", "multiclass", classes=("a", "b", "c"), counts=(5, 3, 2), mean_weight=1.5),
    "regression": Target("y", "regression", mean=5e6, deviation=1000.0),
}


def problem(task="binary", numbers=2, categories=3, rows=70, lists=(), **options):
    """Its columns have 1, 30 and 1,000 values in turn, so ids repeat. Code 0, a missing value, is among them."""
    features = [Feature(f"n{i}", f"n{i}", "number", scale=Scale()) for i in range(numbers)]
    features += [Feature(f"c{i}", f"c{i}", "text") for i in range(categories)]
    for i, length in enumerate(lists):
        features.insert(2 * i, Feature(f"l{i}", f"l{i}", "list", length=length))
    decided = ModelOptions(**{"hidden": 0, "knots": 0, "frequencies": 0, "settle_steps": 1} | options).for_table(
        LARGE_ROWS, len(features)
    )
    return StandIn(Schema(tuple(features), TARGETS[task]), decided, DEVICE, rows)


def assert_close(found, expected, tolerance):
    """Both are tensors by name. The tolerance is of each one's norm."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert (found[name] - values).norm() <= tolerance * values.norm() + 1e-9, name


class Waits(TorchDispatchMode):
    """Notes the operations whose results, or their shapes, the host would have to fetch from a device."""

    def __init__(self):
        super().__init__()
        self.found = []
        self.operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operation.tags)
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        self.operations += not operation.is_view
        self.found += [str(operation)] * bool(waits)
        return operation(*arguments, **options or {})
