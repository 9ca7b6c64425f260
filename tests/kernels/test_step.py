"""The Triton kernels against plain PyTorch."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from data_pipeline.dataset.schema import MISSING
from t2g.kernels.gpu.replayed_step import TritonBackend
from t2g.kernels.reference import TorchBackend
from t2g.kernels.self_check import FIRST_STEP, TOLERANCE
from tests.kernels.problems import HAS_GPU, Waits, assert_close, gpu, problem

CRITEO = {"numbers": 13, "categories": 26, "rows": 4096}
ROUNDING = 5e-3 if HAS_GPU else 1e-5
"""Among a GPU's many rows, rounding puts a few ReLUs on their other side."""


def weights_of(backend):
    return {name: values.detach().clone() for name, values in backend.learner.network.named_parameters()}


def first_gradients(backend, batches):
    """Adam's first moments start at zero, so after one step they are a tenth of the gradients."""
    backend.train(next(batches.split(1)))
    state = backend.learner.dense_optimizer.state
    trained = [(name, weights) for name, weights in backend.learner.network.named_parameters() if weights.requires_grad]
    return {name: 10 * state[weights]["exp_avg"] for name, weights in trained}


@pytest.mark.parametrize(
    "options",
    [
        {"task": "binary", "class_weight": ("yes=3",), "lambda1": 1, "lambda3": 0.1, "settle_steps": 0},
        {"task": "binary", "categories": 40, "graph_interval": 2},
        {"task": "multiclass", "class_weight": ("balanced",), "layers": 3, "width": 6, "self_loops": False},
        {"task": "regression", "layers": 1, "width": 20, "graphs": 0, "value_dropout": 0},
        {"task": "regression", "regression_loss": "poisson", "layers": 1, "rows": 20, "graphs": 0},
        {"task": "binary", "lists": (3, 2), "rows": 40, "graphs": 1},
        {"task": "binary", "hidden": 24, "knots": 4, "graph": "factorized", "rows": 40, "graphs": 1},
        {"task": "binary", "categories": 6, "rows": 40, "graphs": 1, "edges": 1, "settle_steps": FIRST_STEP + 2},
        pytest.param({"task": "binary", **CRITEO}, marks=gpu),
        pytest.param({"task": "regression", "numbers": 0, "categories": 1}, marks=gpu),
        pytest.param({"task": "multiclass", "numbers": 50, "categories": 50, "rows": 500}, marks=gpu),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_gradients_and_updated_rows_are_those_of_plain_pytorch(options):
    stand_in = problem(**options)
    batches = stand_in.batches
    assert (batches.codes == MISSING).any() and batches.places[-1].rows % 32
    plain, triton = stand_in.start(TorchBackend, "32"), stand_in.start(TritonBackend, "32")

    assert_close(first_gradients(triton, batches), first_gradients(plain, batches), ROUNDING)
    assert_close(stand_in.changes(triton), stand_in.changes(plain), ROUNDING)


@pytest.mark.skipif(not HAS_GPU or torch.cuda.get_device_capability() < (8, 0), reason="there is no GPU with bf16")
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_bf16_products_stay_near_float32(task):
    stand_in = problem(task, **CRITEO)
    found = stand_in.changes(stand_in.start(TritonBackend, "bf16"))
    assert_close(found, stand_in.changes(stand_in.start(TorchBackend, "32")), TOLERANCE["bf16"] / 2)


@gpu
@pytest.mark.parametrize("make", [TritonBackend, TorchBackend])
@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_steps_repeat_to_the_bit(make, precision):
    stand_in, ends = problem(**CRITEO), []
    for _ in range(3):
        backend = stand_in.start(make, precision)
        for _ in range(10):
            backend.train(stand_in.batches)
        ends.append(weights_of(backend))
    assert all(torch.equal(end[name], ends[0][name]) for end in ends for name in end)


class Operations(TorchDispatchMode):
    """Notes each operation, with the shapes of its tensors and the values of its other arguments."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if "set_" not in str(operation) and "profiler" not in str(operation):  # the interpreter's and Adam's own
            self.found.append((operation, tree_map_only(torch.Tensor, lambda each: each.shape, (arguments, options))))
        return operation(*arguments, **options or {})


@pytest.mark.skipif(HAS_GPU, reason="a GPU captures the work itself")
def test_what_a_cuda_graph_would_capture_is_the_same_in_every_step_and_never_waits():
    """A graph keeps every number that the host gave, so none may depend on the step."""
    stand_in = problem(rows=40, graphs=1, hidden=8, knots=4, graph_interval=2)
    backend, captured = stand_in.start(TritonBackend, "32"), defaultdict(list)

    def watched(name, work):
        with Waits() as waits, Operations() as operations:
            result = work()
        assert not waits.found
        captured[name].append(operations.found)
        return result

    backend.train(next(stand_in.batches.split(1)))  # which settles the graph
    for name in ("replay_gradients", "replay_update"):
        replay = getattr(backend, name)
        replay.work = partial(watched, name, replay.work)
    backend.train(stand_in.batches)
    assert len(captured) == 2
    for _warm_up, second, third in captured.values():
        assert second == third and len(second) > 20


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("make", [TritonBackend, TorchBackend])
def test_cuda_sees_no_wait_in_training_or_prediction(make):
    stand_in = problem()
    backend, batches = stand_in.start(make, "32"), stand_in.batches
    average = backend.learner.average
    for mode in ("default", "error"):  # a capture waits
        torch.cuda.set_sync_debug_mode(mode)
        try:
            backend.train(batches)
            average(batches.codes, batches.numbers)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@gpu
def test_a_full_step_is_two_graphs():
    stand_in = problem()
    backend = stand_in.start(TritonBackend, "32")
    backend.train(stand_in.batches)
    with torch.profiler.profile() as profile:
        backend.train(stand_in.batches)["loss"].cpu()
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 2 * (len(stand_in.batches.places) - 1)
