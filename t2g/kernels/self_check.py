"""Before the Triton kernels train on a GPU, they take a few steps beside plain PyTorch, and are timed against it.

The steps are those of a stand-in: the run's own shapes and options, with small vocabularies and random weights and
rows. So the verdict costs the same for any table, and is the same when the run resumes.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from timeit import repeat

import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batches, BatchPlace
from data_pipeline.dataset.order import worker_share
from data_pipeline.dataset.schema import MISSING, Feature, Scale, Schema, Target
from t2g.kernels import support
from t2g.kernels.reference import StepBackend, TorchBackend
from t2g.learner import TableLearner
from t2g.model.zoo import build_network, with_task
from t2g.options import LARGE_ROWS, ModelOptions
from t2g.own_models import naming

STEPS = 4
"""One warms up, two are replayed from a CUDA graph, and the last is ragged."""
MAX_ROWS = 8192
VOCABULARIES = (1, 30, 1000)
"""The columns have these many values in turn, so that some ids are hot and some are rare."""
FIRST_STEP = 100
TOLERANCE = {"32": 0.02, "bf16": 0.2}
"""The error allowed in each tensor's change, in norm. Rounding flips a few ReLUs; a wrong kernel is off by about 1."""
CPU_ROWS = 512
LONGEST_CAUSE = 200
MakeBackend = Callable[[TableLearner, str], StepBackend]


@dataclass(frozen=True)
class KernelVerdict:
    """How a back end did against plain PyTorch."""

    failure: str | None = None
    difference: float = 0.0
    """The largest of any tensor's, as a share of its change."""
    speedup: float = 0.0


def check_triton(learner: TableLearner, precision: str, batch_size: int) -> KernelVerdict:
    """Compare the Triton kernels with plain PyTorch, at the shape of one worker's steps."""
    from data_pipeline.kernel_cache import node_cache

    # Ranks that compile into one cache on a network filesystem can lose each other's files (triton #11512).
    if folder := node_cache():
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
    _, rows = worker_share(batch_size, 0, learner.store.world_size)
    # Both settle before their first step, while they have the same weights and so keep the same edges.
    options = replace(learner.options, settle_steps=min(FIRST_STEP, learner.options.settle_steps or 0))
    with naming([options.model]):  # whose class has built the run's own network already
        stand_in = StandIn(learner.network.node_schema, options, learner.device, min(rows, MAX_ROWS))
        return check_backend(support.triton_backend, stand_in, precision)


def check_backend(make: MakeBackend, stand_in: "StandIn", precision: str) -> KernelVerdict:
    expected = stand_in.changes(stand_in.start(TorchBackend, "32"))
    try:
        candidate = stand_in.start(make, precision)
        found = stand_in.changes(candidate)
    except Exception as error:  # a compiler or a driver can raise anything
        last_line = [line.strip()[:LONGEST_CAUSE] for line in str(error).strip().splitlines()[-1:]]
        return KernelVerdict(f"the kernel does not build or run ({': '.join([type(error).__name__, *last_line])})")

    shares = {name: (found[name] - change).norm() / (change.norm() + 1e-9) for name, change in expected.items()}
    differences = {name: float(share.nan_to_num(nan=torch.inf, posinf=torch.inf)) for name, share in shares.items()}
    worst = max(differences, key=differences.__getitem__)
    if differences[worst] > TOLERANCE[precision]:
        return KernelVerdict(f"the kernel differs from plain PyTorch by {differences[worst]:.0%} in {worst}")

    speedup = stand_in.seconds(stand_in.start(TorchBackend, precision)) / stand_in.seconds(candidate)
    failure = f"the kernel takes {1 / speedup:.1f} times as long as plain PyTorch" if speedup < 1 else None
    return KernelVerdict(failure, differences[worst], speedup)


def _random_labels(target: Target, rows: int, random: torch.Generator) -> Tensor:
    """Labels far from what the model predicts give gradients that do not cancel."""
    if target.classes:
        return (torch.rand(rows, generator=random) ** 4 * len(target.classes)).floor().double()
    return target.restore(1 + torch.randn(rows, generator=random).double())


class StandIn:
    """A seeded problem of a run's shape, on which any back end can start from the same state."""

    def __init__(self, schema: Schema, options: ModelOptions, device: torch.device, rows: int) -> None:
        features = tuple(
            replace(feature, values=VOCABULARIES[i % len(VOCABULARIES)], buckets=0)
            for i, feature in enumerate(schema.features)
        )
        self.schema = with_task(replace(schema, features=features), options)
        # With the run's own rates, a run that is set to diverge would fail the check.
        self.options = replace(options, seed=0, learning_rate=1e-4, embedding_learning_rate=0.01)
        self.device = device
        self.rows = rows
        self.batches = self._random_batches().to(device)

    def _random_batches(self) -> Batches:
        """The last batch is a row short, so that its last tile is ragged."""
        random = torch.Generator().manual_seed(0)
        sizes = [self.rows] * (STEPS - 1) + [max(1, self.rows - 1)]
        rows = sum(sizes)
        target = self.schema.target
        features = self.schema.features
        codes = [torch.randint(features[i].codes, (rows,), generator=random) for i in self.schema.embedded_as]
        labels = torch.stack([_random_labels(each, rows, random) for each in self.schema.targets], dim=1).squeeze(1)
        return Batches(
            codes=torch.stack(codes, dim=1).int(),
            numbers=torch.randn(rows, len(self.schema.numeric), generator=random),
            target=labels,
            row=torch.arange(rows),
            weight=2 * target.mean_weight * torch.rand(rows, 1, generator=random),
            places=tuple(BatchPlace(0, size, size) for size in sizes),
        )

    def start(self, make: MakeBackend, precision: str) -> StepBackend:
        random = torch.Generator().manual_seed(0)
        network = build_network(self.schema, self.options)
        network.embedding.table.data.normal_(0, 0.3, generator=random)
        for weights in network.links.parameters() if network.links else ():
            weights.data.normal_(0, 1, generator=random)
        counts = torch.randint(1, 100, (len(network.embedding.table),), generator=random).float()
        counts[network.embedding.starts + MISSING] = torch.inf  # as in a dataset, so an unused entry stays unused
        learner = TableLearner(network)
        learner.count_codes(counts)
        for module in (network, learner.average, learner.loss, learner.reward):
            module.to(self.device)
        learner.asynchronous = True
        learner.step = FIRST_STEP
        learner.schedule_steps = 3 * FIRST_STEP

        backend = make(learner, precision)
        backend.most_steps_at_once = STEPS
        learner.make_optimizers(backend.table_optimizer)
        # From zero, Adam's first steps are the gradients' signs, which rounding flips. From here they are linear.
        for trained in (*learner.network_weights, *learner.graph_weights):
            learner.dense_optimizer.state[trained] = {
                "step": torch.tensor(float(FIRST_STEP), device=self.device),
                "exp_avg": torch.zeros_like(trained),
                "exp_avg_sq": torch.full_like(trained, 1e-2),
            }
        backend.start(self.rows)
        return backend

    def changes(self, backend: StepBackend) -> dict[str, Tensor]:
        """What the steps report, and how far they move each weight."""
        learner = backend.learner
        tensors: dict[str, Tensor] = dict(learner.network.named_parameters(prefix="network"))
        tensors |= dict(learner.average.named_parameters(prefix="average"))
        tensors["the table's sums of squares"] = learner.store.squares
        before = {name: values.detach().double().clone() for name, values in tensors.items()}
        results = backend.train(self.batches)
        changes = {name: values.detach().double() - before[name] for name, values in tensors.items()}
        changes["the loss"] = results["loss"].double()
        if "reward" in results:
            changes["the reward"] = results["reward"].double().exp()
        return changes

    def seconds(self, backend: StepBackend) -> float:
        """The best of three calls, since the first may still be loading kernels."""
        return min(repeat(lambda: backend.train(self.batches)["loss"].cpu(), repeat=3, number=1))


def diagnose(device: torch.device) -> tuple[bool, str]:
    """Whether the device's kernels pass their self-check at the default shape, and a sentence on how they did."""
    verdict = _check_default_shape(device)
    if verdict.failure:
        remedy = "Reinstall PyTorch's CUDA build, and a C compiler" if device.type == "cuda" else "Reinstall Numba"
        return False, f"{verdict.failure}. {remedy}, or train with --kernel torch."
    agreement = f"the kernels match plain PyTorch within {verdict.difference:.1%}"
    return True, f"{agreement}, at {verdict.speedup:.1f} times its speed."


def _check_default_shape(device: torch.device) -> KernelVerdict:
    """The defaults are made for Criteo's 13 numbers and 26 categories."""
    numbers = [Feature(f"I{i}", f"I{i}", "number", scale=Scale()) for i in range(1, 14)]
    categories = [Feature(f"C{i}", f"C{i}", "text") for i in range(1, 27)]
    schema = Schema((*numbers, *categories), Target("label", "binary", classes=("0", "1"), counts=(3, 1)))
    options = ModelOptions().for_table(LARGE_ROWS, len(schema.features))
    fallback_reason = support.triton_fallback_reason if device.type == "cuda" else support.fused_fallback_reason
    if reason := fallback_reason(build_network(schema, options), device):
        return KernelVerdict(reason)
    if device.type != "cuda":
        return check_backend(support.fused_backend, StandIn(schema, options, device, CPU_ROWS), "32")
    precision = support.choose_precision("auto", LARGE_ROWS, device)
    return check_backend(support.triton_backend, StandIn(schema, options, device, MAX_ROWS), precision)
