"""The Triton kernels against plain PyTorch."""

import pytest
import torch

from data_pipeline.dataset.order import worker_share
from data_pipeline.dataset.schema import MISSING
from data_pipeline.loading.loader import Batches, BatchPlace
from t2g.backends.reference import TorchBackend
from t2g.backends.self_check import TOLERANCE
from t2g.backends.triton.backend import TritonBackend
from t2g.backends.triton.launching import Launch
from t2g.backends.triton.prediction import kernel_outputs
from t2g.distributed.store import LocalStore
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
        {"task": "binary", "class_weight": ("yes=3",), "lambda1": 1, "lambda3": 0.1, "graph_interval": 2},
        {"task": "multiclass", "class_weight": ("balanced",), "layers": 3, "width": 6, "self_loops": False},
        {"task": "regression", "layers": 1, "width": 20, "graphs": 0, "value_dropout": 0},
        {"task": "regression", "regression_loss": "poisson", "layers": 1, "rows": 20, "graphs": 0},
        {"task": "binary", "lists": (3, 2), "rows": 40, "graphs": 1},
        pytest.param({"task": "binary", **CRITEO}, marks=gpu),
        pytest.param({"task": "regression", "numbers": 0, "categories": 1}, marks=gpu),
        pytest.param({"task": "multiclass", "numbers": 50, "categories": 50, "rows": 500}, marks=gpu),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_outputs_gradients_and_updated_rows_are_those_of_plain_pytorch(options):
    stand_in = problem(**options)
    batches = stand_in.batches
    assert (batches.codes == MISSING).any() and batches.places[-1].rows % 32
    plain, triton = stand_in.start(TorchBackend, "32"), stand_in.start(TritonBackend, "32")

    network = triton.learner.network
    with torch.no_grad():
        expected = network.reference_outputs(batches.codes, batches.numbers)
    assert torch.allclose(kernel_outputs(network, batches.codes, batches.numbers), expected, atol=1e-5, rtol=1e-5)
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


def share_of(batches, rank, workers):
    rows, places, first = [], [], 0
    for whole in batches.places:
        start, stop = worker_share(whole.size, rank, workers)
        rows += range(first + start, first + stop)
        places.append(BatchPlace(start, stop - start, whole.size))
        first += whole.size
    columns = (batches.codes, batches.numbers, batches.target, batches.row, batches.weight)
    return Batches(*(values[rows] for values in columns), tuple(places))


class ThreeWorkers(LocalStore):
    world_size = 3


def test_three_workers_reach_the_bits_of_one():
    """Messages are passed by hand, since NCCL takes one process for each GPU. The last worker may have no rows."""

    def make(learner, precision):
        learner.store = ThreeWorkers(learner.store.table)
        return TritonBackend(learner, precision)

    stand_in = problem(**CRITEO) if HAS_GPU else problem(rows=40, graphs=1)
    batches = next(stand_in.batches.split(2))
    alone, team = stand_in.start(TritonBackend, "32"), [stand_in.start(make, "32") for _ in range(3)]
    alone.train(batches)
    for rank, worker in enumerate(team):
        worker._load_inputs(share_of(batches, rank, 3))
    for _ in batches.places:
        for worker in team:
            worker.compute_gradients()
        messages = torch.stack([worker.step.messages.own for worker in team])
        for worker in team:
            worker.step.messages.received.copy_(messages)
            worker.apply_gradients()
    for worker in team:
        assert all(torch.equal(values, weights_of(alone)[name]) for name, values in weights_of(worker).items())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_code_outside_its_vocabulary_is_never_read_and_ends_the_run():
    stand_in = problem(rows=8, graphs=0)
    batch = next(stand_in.batches.split(1))
    batch.codes[3, 1] = 10**9
    backend = stand_in.start(TritonBackend, "32")
    outputs = kernel_outputs(backend.learner.network, batch.codes, batch.numbers)
    assert outputs[3].isnan().all()
    backend.train(batch)
    with pytest.raises(FloatingPointError):
        backend.learner.check_finite()


def test_a_step_is_eleven_launches_and_the_host_never_waits(monkeypatch):
    """On a GPU they are replayed from two CUDA graphs. What PyTorch does besides is paid once for all the steps."""
    stand_in, launched = problem(), []
    backend = stand_in.start(TritonBackend, "32")
    backend.compute_gradients.graph = backend.apply_gradients.graph = None
    monkeypatch.setattr(Launch, "__call__", lambda launch: launched.append(launch.name))
    backend.train(stand_in.batches)
    operations = []
    for batches in (next(stand_in.batches.split(1)), stand_in.batches):
        launched.clear()
        with Waits() as waits:
            backend.train(batches)
        assert len(launched) == 11 * len(batches.places) and not waits.found
        operations.append(waits.operations)
    assert operations[0] == operations[1] <= 30


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("make", [TritonBackend, TorchBackend])
def test_cuda_sees_no_wait_in_training_or_prediction(make):
    stand_in = problem()
    backend, batches = stand_in.start(make, "32"), stand_in.batches
    average = backend.learner.average
    for mode in ("default", "error"):  # the first prediction checks itself, and waits for that
        torch.cuda.set_sync_debug_mode(mode)
        try:
            backend.train(batches)
            average(batches.codes, batches.numbers)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@gpu
def test_the_host_makes_two_calls_for_a_step():
    stand_in = problem()
    backend = stand_in.start(TritonBackend, "32")
    with torch.profiler.profile() as profile:
        backend.train(stand_in.batches)["loss"].cpu()
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 2 * len(stand_in.batches.places)
    assert not any(name.startswith("cuLaunchKernel") for name in calls)
