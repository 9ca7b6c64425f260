"""The fused kernels against plain PyTorch."""

import sys
from math import fsum

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from data_pipeline import TableDataModule
from data_pipeline.dataset.loader import Batch, Batches, BatchLoader
from t2g import ModelOptions, Table2GraphModule
from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients
from t2g.kernels.cpu.forward import FusedNetwork
from t2g.kernels.cpu.fused_step import FusedBackend
from t2g.kernels.cpu.gradients import FusedGradients
from t2g.kernels.cpu.optimizers import FusedAdagrad
from t2g.kernels.cpu.touched_rows import append_exactly
from t2g.kernels.reference import StepGraph, TorchBackend
from t2g.kernels.self_check import FIRST_STEP
from tests.kernels.problems import DEVICE, assert_close, problem
from tests.runs import training_state
from tests.tables import mixed_table, prepared, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
PLAIN = {"hidden": 0, "frequencies": 0, "crosses": 0}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def plain_gradients(learner, batch):
    _, sums, (*of_weights, of_graph) = TorchBackend(learner, "32").own_gradients(batch)
    return sums.touched, sums.loss, sums.probe_losses, *(each.clone() for each in (of_graph, *of_weights))


def fused_gradients(learner, batch):
    graph = StepGraph(learner, batch.size)
    kernels = FusedGradients(learner)
    (rows,) = kernels.rows_by_step(Batches.of(batch))
    touched = kernels.accumulate(rows, batch.place, graph, learner.step)
    dense = {
        name: np.zeros(each.shape)
        for name, each in learner.network.named_parameters()
        if any(each is x for x in learner.network_weights)
    }
    of_graph = kernels.write_means(1, dense)
    sums = (kernels.counters[0], kernels.probe_losses(len(graph.probes.rows)), of_graph.numpy(), *dense.values())
    return touched, *map(torch.tensor, sums)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("bought", {}),
        ("bought", {"class_weight": ("yes=3",), "layers": 1, "value_dropout": 0, "graphs": 0}),
        ("tier", {"class_weight": ("balanced",), "layers": 3, "self_loops": False}),
        ("spend", {"width": 32, "graph": "factorized", "graph_interval": 3}),
        ("bought", {"hidden": 128, "knots": 32}),
        ("tier", {"hidden": 70, "knots": 5, "width": 32, "cross": ("extra:age",)}),
        ("spend", {"hidden": 330, "knots": 1, "layers": 1}),
    ],
)
def test_outputs_losses_and_gradients_are_those_of_plain_pytorch(tmp_path, threads, target, options):
    random = np.random.default_rng(0)
    table = mixed_table(1300) | {"w": random.integers(0, 4, 1300), "extra": random.random(1300)}
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target=target, weight="w")
    module = Table2GraphModule(TableDataModule(dataset), ModelOptions(**PLAIN | options))
    network, learner = module.network, module.learner
    torch.manual_seed(0)
    for weights in (network.embedding.table, *network.links.parameters()):
        weights.data.normal_(0, 0.3)
    for name, weights in network.named_parameters():
        if "curves" in name or "bias" in name:
            weights.data.normal_(0, 0.2)
    batch = next(iter(BatchLoader(dataset, "train", 2000)))
    batch = batch._replace(codes=network.node_codes(batch.codes, batch.numbers))
    found = []
    for gradients, predict in (
        (plain_gradients, network.reference_outputs),
        (fused_gradients, FusedNetwork(network).outputs),
    ):
        touched, *sums = gradients(learner, batch)
        rows = RowGradients.joined(touched)
        table = torch.zeros_like(network.embedding.table, dtype=torch.float64)
        table.index_add_(0, rows.rows.long(), rows.values.double())
        network.eval()
        found.append([predict(batch.codes, batch.numbers), table, *sums])
        network.train()
    for plain, fused in zip(*found, strict=True):
        assert plain.shape == fused.shape and (plain - fused).norm() <= 1e-4 * plain.norm()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the problem is on a GPU")
def test_lists_are_pooled_and_trained_as_in_plain_pytorch():
    stand_in = problem(lists=(5, 1, 3), width=32)
    plain, fused = stand_in.start(TorchBackend, "32"), stand_in.start(FusedBackend, "32")
    network, rows = plain.learner.network, (stand_in.batches.codes, stand_in.batches.numbers)
    assert torch.allclose(FusedNetwork(network).outputs(*rows), network.reference_outputs(*rows), atol=1e-5)
    assert_close(stand_in.changes(fused), stand_in.changes(plain), 1e-4)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the problem is on a GPU")
@pytest.mark.parametrize("columns", [*range(1, 15), 50, 131, 501])
def test_any_number_of_columns_trains_as_in_plain_pytorch(columns):
    """The products' blocks change with every column, and the strips and the graph's form at the larger sizes."""
    stand_in = problem(numbers=columns // 2, categories=columns - columns // 2, width=16, graph_interval=2)
    plain, fused = stand_in.start(TorchBackend, "32"), stand_in.start(FusedBackend, "32")
    assert_close(stand_in.changes(fused), stand_in.changes(plain), 2e-3)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the problem is on a GPU")
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (1, {}),
        (2, {}),
        (7, {"self_loops": False, "edges": 1}),
        (13, {"hidden": 64, "knots": 4, "width": 32, "layers": 3}),
        (50, {"graph": "factorized", "graph_interval": 2}),
        (131, {}),
    ],
)
def test_a_graph_settles_and_then_trains_and_predicts_as_in_plain_pytorch(columns, options):
    stand_in = problem(numbers=columns // 2, categories=columns - columns // 2, settle_steps=FIRST_STEP + 1, **options)
    plain, fused = stand_in.start(TorchBackend, "32"), stand_in.start(FusedBackend, "32")
    assert_close(stand_in.changes(fused), stand_in.changes(plain), 2e-3)
    network, rows = fused.learner.average.eval(), (stand_in.batches.codes, stand_in.batches.numbers)
    assert torch.allclose(FusedNetwork(network).outputs(*rows), network.reference_outputs(*rows), atol=1e-5)
    graph = network.log_adjacency().exp()
    assert graph.sum(dim=1) == pytest.approx(np.ones(columns))
    assert graph.count_nonzero() <= (2 * network.options.edges + 1) * columns


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the problem is on a GPU")
@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
def test_the_losses_of_counts_and_amounts_train_as_in_plain_pytorch(loss):
    stand_in = problem("regression", regression_loss=loss)
    plain, fused = stand_in.start(TorchBackend, "32"), stand_in.start(FusedBackend, "32")
    assert_close(stand_in.changes(fused), stand_in.changes(plain), 1e-4)
    assert fused.train(stand_in.batches)["loss"] == pytest.approx(plain.train(stand_in.batches)["loss"], rel=1e-4)


@pytest.mark.parametrize("gradients", [plain_gradients, fused_gradients])
def test_every_third_tile_of_the_global_batch_stands_for_three_in_the_graphs_gradient(mixed_dataset, gradients):
    def of_graph(interval, first, stop):
        options = ModelOptions(**PLAIN, graphs=0, value_dropout=0, graph_interval=interval)
        learner = Table2GraphModule(TableDataModule(mixed_dataset), options).learner
        own = Batch(*(values[32 * first : 32 * stop] for values in batch[:5]), start=32 * first, size=batch.size)
        return gradients(learner, own)[3]

    batch = next(iter(BatchLoader(mixed_dataset, "train", 8 * 32)))
    expected = 3 * (of_graph(1, 3, 4) + of_graph(1, 6, 7))
    assert expected.any() and torch.allclose(of_graph(3, 2, 8), expected, atol=1e-5)


def test_codes_that_the_table_lacks_are_refused_and_never_read(mixed_dataset):
    network = Table2GraphModule(TableDataModule(mixed_dataset), ModelOptions(**PLAIN)).network
    for codes in (torch.full((3, 4), 10**6), torch.full((3, 4), -1), torch.zeros(3, 5)):
        with pytest.raises((IndexError, ValueError), match="column"):
            FusedNetwork(network).outputs(codes, torch.zeros(3, 2))


def test_without_numba_the_module_says_why_it_takes_plain_pytorch(mixed_dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    module = Table2GraphModule(data := TableDataModule(mixed_dataset), ModelOptions(**PLAIN))
    Trainer(accelerator="cpu", max_steps=1, **QUIET).fit(module, data)
    assert "needs Numba" in module.fallback_reason
    assert module.kernel_in_use == "torch" and module.network.embedding.table.any()


def test_a_sum_sent_as_float32_entries_is_exact():
    sums = np.random.default_rng(0).normal(size=(50, 16)) * 10.0 ** np.arange(-8, 8)
    sums[:20] = sums[:20].astype(np.float32)
    rows, values = np.zeros(150, np.int32), np.zeros((150, 16), np.float32)
    count = append_exactly(np.arange(50, dtype=np.int32), sums.flatten(), rows, values, 0)
    assert count == 20 + 3 * 30
    assert [list(map(fsum, values[:count][rows[:count] == i].T)) for i in range(50)] == sums.tolist()


def test_the_update_is_row_wise_adagrad_on_the_summed_rows(threads):
    random, tables = torch.Generator().manual_seed(0), torch.zeros(2, 30_000, 32)
    optimizers = RowAdagrad(tables[0], 0.1), FusedAdagrad(tables[1], 0.1)
    for sizes in ([20_000, 0, 9000], [1, 1], [0, 0]):
        parts = [
            RowGradients(torch.randint(30_000, [n], generator=random).int(), torch.randn(n, 32, generator=random))
            for n in sizes
        ]
        for optimizer in optimizers:
            optimizer.gradients = parts
            optimizer.step()
    assert tables[0].any() and torch.allclose(*tables, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"lambda1": 1, "lambda3": 0.1}, {"self_loops": False, "graphs": 0}, {"reward": "paper"}]
)
def test_training_follows_plain_pytorch(mixed_dataset, options):
    data, states = TableDataModule(mixed_dataset), []
    for kernel in ("auto", "torch"):
        module = Table2GraphModule(data, ModelOptions(**PLAIN, **options), kernel)
        Trainer(accelerator="cpu", max_steps=25, **QUIET).fit(module, data)
        assert module.kernel_in_use == {"auto": "fused", "torch": "torch"}[kernel]
        states.append(training_state(module))
    fused, plain = states
    # Rounding may put a ReLU on its other side. Adagrad's sums are large, so that moves them by more than 1e-3.
    torch.testing.assert_close(fused["optimizers"], plain["optimizers"], atol=1e-3, rtol=0.01)
    torch.testing.assert_close(fused["weights"], plain["weights"], atol=1e-3, rtol=1e-5)
    assert_close(fused["weights"], plain["weights"], 0.01)
