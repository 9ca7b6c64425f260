"""Table2Graph as a LightningModule, on any number of workers. A `StepBackend` takes the steps."""

import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from data_pipeline.dataset.datamodule import TableDataModule, global_seed
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import Batch, Batches, send
from data_pipeline.dataset.negative_sample import with_sampled_negatives
from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE, Schema
from data_pipeline.errors import InputError
from data_pipeline.storage.archives import TABLE_FOLDER
from data_pipeline.storage.atomic import copy_file
from t2g.discovery.aggregates import PastCodes, aggregated_nodes, keys_of
from t2g.discovery.discover import discover
from t2g.discovery.findings import DISCOVERY_FILE, Findings
from t2g.discovery.sample import options_for
from t2g.embeddings.placement import common_rows
from t2g.embeddings.sharded import ShardedStore
from t2g.embeddings.store import EmbeddingStore
from t2g.kernels.reference import StepBackend, TorchBackend
from t2g.kernels.support import choose_backend
from t2g.learner import TableLearner, copy_sharing_table
from t2g.metrics.scores import HeadScores
from t2g.model.layers import TABLE
from t2g.model.network import Network
from t2g.model.zoo import build_network, network_class
from t2g.model_file import save_network
from t2g.options import ModelOptions
from t2g.own_models import naming
from t2g.training.automatic import AutomaticSteps, automatic_reason
from t2g.training.calibration import Calibration
from t2g.training.carry_over import WarmStart
from t2g.training.stepping import SteppedModule, WorkerStrategy

NETWORKS_TABLE = f"network.{TABLE}"
AVERAGES_TABLE = f"average.{TABLE}"
"""Two names of one tensor in the module's state."""
TABLE_VECTORS = f"module/{NETWORKS_TABLE}"
TABLE_SQUARES = "optimizer1/0/squares"
"""Where a run's checkpoint has the table, and Adagrad's sum for each of its rows."""
FILES = "table2graph_files"
"""The key under which a checkpoint of your own Trainer has what `load_from_checkpoint` builds the network from."""
AGGREGATED_DROPOUT = 20
"""Where an aggregate tells what a value did, its own row would only memorise labels, so its K is this much larger."""
STEPS_BETWEEN_WAITS = 20
"""A GPU that is given one batch at a time is asked this rarely whether its loss is still finite."""


class Table2GraphModule(SteppedModule):
    """Trains on a `TableDataModule`, under one device or DDP. It sums gradients over the workers itself.

    It logs `train_loss`, `valid_loss`, and the task's metrics as `valid_*` and `test_*`, and resumes from
    `Trainer.fit(ckpt_path=...)`. Leave the Trainer's precision at its default, and set `options.precision`.
    """

    options: ModelOptions
    network: Network
    learner: TableLearner
    backend: StepBackend
    """The back end is chosen when training starts."""

    def __init__(
        self,
        data: TableDataModule | None = None,
        options: ModelOptions | None = None,
        kernel: str = "auto",
        *,
        start: WarmStart | None = None,
        findings: Findings | None = None,
        shard_on: torch.device | None = None,
        **settings: Any,
    ) -> None:
        """Only `load_from_checkpoint` does without `data`, which under `negative_rate` serves a sample from now on.

        kernel: as `--kernel`. findings: of the pair scan and the search for crosses, if those have been run.
        shard_on: this worker's device, if the table is to be sharded over the process group, which exists by now.
        settings: options that replace those in `options`. Unless they have it, a seed of 0 is `seed_everything`'s.
        """
        super().__init__()
        self.kernel = kernel
        self.dataset: Dataset | None = None
        self._files: dict[str, Tensor] = {}
        self._squares: Tensor | None = None
        """Adagrad's sums, from a warm start or a checkpoint, until there is an optimiser to take them."""
        options = options or ModelOptions()
        settings.setdefault("seed", options.seed or global_seed())
        self.options = replace(options, **settings)
        # A checkpoint's settings never import a class by themselves.
        is_imported = self.options.model.partition(":")[0] in sys.modules
        self._named = [self.options.model if is_imported else options.model]
        if data:
            with naming(self._named):
                self._start(data, start, findings, shard_on)
        self.save_hyperparameters(asdict(self.options) | {"kernel": kernel})

    def _start(
        self, data: TableDataModule, start: WarmStart | None, findings: Findings | None, shard_on: torch.device | None
    ) -> None:
        """Decide the options, and give a new network its first weights."""
        dataset = data.dataset
        if dataset.schema.is_log:
            raise InputError(f"{dataset.folder} holds a log of users and items, not a table.")
        self.options = options = options_for(dataset, self.options)
        whole = with_sampled_negatives(dataset, None, options.seed)
        findings = findings or (start.findings(whole, options) if start else discover(whole, options))
        self.findings = findings.followed(whole)
        schema = with_sampled_negatives(dataset, options.negative_rate, options.seed).schema
        network = network_class(options.model)(schema, options, self.findings.crosses)
        code_counts = self._read(data, network)
        if shard_on is None:
            network.embedding.hold_table()
            store = EmbeddingStore(network.embedding.table)
        else:
            own_rows = TILE * -(-data.batch_size // (TILE * dist.get_world_size()))
            resident = common_rows(network.node_schema, code_counts, self.rows, own_rows)
            store = ShardedStore(network.embedding, resident, own_rows, shard_on)
        self.findings.start(network, store)
        if start:
            self._squares = start.carry_over(network, store)
        self._hold(network, store)
        self.learner.count_codes(torch.from_numpy(code_counts))

    def _read(self, data: TableDataModule, network: Network) -> np.ndarray:
        """Take in what training needs of the rows. Returns how many of them hold each code."""
        options = self.options
        self.dataset = whole = with_sampled_negatives(data.dataset, None, options.seed)
        sampled = data.dataset = with_sampled_negatives(data.dataset, options.negative_rate, options.seed)
        self.rows = sampled.rows["train"]
        self.batch_size = data.batch_size
        self.calibration = Calibration(network, whole, sampled is not whole, bool(self.findings.past))
        self.is_past_a_trend = not sampled.rows["valid"] and any(each.is_trend for each in sampled.schema.features)
        past = self.findings.past
        self.past_codes = PastCodes(whole, keys_of(network.crossed), past) if past else None
        cell_counts = self.findings.cell_counts * np.float32(self.rows / whole.rows["train"])
        counts = np.concatenate([sampled.code_counts(), cell_counts])[: network.embedding.table_starts[-1]]
        for node in aggregated_nodes(whole.schema, network.crossed):
            counts[slice(*network.embedding.table_starts[node : node + 2])] /= AGGREGATED_DROPOUT
        return counts

    def _hold(self, network: Network, store: EmbeddingStore | None = None) -> None:
        self.use(TableLearner(network, store))
        self.average = self.learner.average
        """The model to use: it validates, tests and predicts."""
        self.loss = self.learner.loss
        self.scores = HeadScores(network.heads, loss=self.average.row_losses)

    @property  # type: ignore[misc]
    def automatic_optimization(self) -> bool:
        return bool(self._automatic_reason())

    def _automatic_reason(self) -> str | None:
        is_users = self._trainer and not isinstance(self.trainer.strategy, WorkerStrategy)
        return automatic_reason(self, Table2GraphModule, self.trainer) if is_users else None

    @property
    def provisional(self) -> bool:
        return bool(self.network.links and self.learner.settle_step) and not self.learner.is_settled

    @property
    def precision_in_use(self) -> str:
        """The precision of the steps: '32' or 'bf16'."""
        return self._backend().precision

    @property
    def fallback_reason(self) -> str | None:
        """Why plain PyTorch takes the steps, if it does."""
        return self._backend().fallback_reason

    @property
    def kernel_in_use(self) -> str:
        return self._backend().name

    @property
    def steps_at_once(self) -> int:
        return self._backend().steps_at_once(self.batch_size)

    def _backend(self) -> StepBackend:
        return getattr(self, "backend", None) or choose_backend(self.learner, self.kernel, self.rows, self.batch_size)

    def adjacency(self) -> Tensor:
        """The learned graph (m, m), in the order of the schema's features. Each row sums to 1."""
        graph = self.average.feature_graph()
        if graph is None:
            raise InputError(f"the model {self.options.model!r} learns no graph.")
        return graph

    def model_writer(self, copied: bool) -> Callable[[Path], None]:
        store = self.learner.store
        network = copy_sharing_table(self.average)
        table = store.table.detach().clone() if copied else store.table.detach()
        if not isinstance(store, ShardedStore):
            network.embedding.table = nn.Parameter(table, requires_grad=False)
            return partial(save_network, network=network)

        def write_shares(path: Path) -> None:
            record = store.write(table, path.parent, TABLE_FOLDER)
            if store.rank == 0:
                save_network(path, network, record)

        return write_shares

    def write_description(self, folder: Path) -> None:
        """Write the files that, with the weights, make up the model: the schema, the encoder and the findings."""
        if self.dataset is None:
            for name, content in self._files.items():
                (folder / name).write_bytes(content.cpu().numpy().tobytes())
            return
        for name in (SCHEMA_FILE, ENCODER_FILE):
            copy_file(self.dataset.folder / name, folder / name)
        self.findings.save(folder / DISCOVERY_FILE)

    def write_sharded_state(self, run: Path, folder: str) -> dict[str, Any]:
        store = self.learner.store
        if not isinstance(store, ShardedStore):
            return {}
        held = {TABLE_VECTORS: store.table, TABLE_SQUARES: store.squares}
        return {name: store.write(values, run, folder) for name, values in held.items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if isinstance(self.trainer.strategy, WorkerStrategy):
            return
        if len(checkpoint.get("optimizer_states", ())) == 1:
            checkpoint["optimizer_states"].append(self.learner.table_optimizer.state_dict())
        with TemporaryDirectory(prefix="t2g-") as folder:
            self.write_description(Path(folder))
            checkpoint[FILES] = {
                each.name: torch.from_numpy(np.fromfile(each, np.uint8)) for each in Path(folder).iterdir()
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A table that was saved in shares, or that is to be held in shares, passes through the store."""
        if not hasattr(self, "learner"):
            self._build_from(checkpoint)
        super().on_load_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        store = self.learner.store
        if weights[NETWORKS_TABLE].shape[0] != self.network.embedding.table_starts[-1]:
            raise InputError("the checkpoint belongs to a model with another embedding table.")
        store.fill(store.table, weights[NETWORKS_TABLE].__getitem__)
        weights[NETWORKS_TABLE] = weights[AVERAGES_TABLE] = self.network.embedding.table
        if self._trainer and "optimizer_states" in checkpoint:
            saved = checkpoint["optimizer_states"][1]
            self._squares = store.table.new_ones(len(store.table))
            store.fill(self._squares, saved["state"][0]["squares"].__getitem__)
            saved["state"] = {0: {"squares": self._squares}}

    def _build_from(self, checkpoint: dict[str, Any]) -> None:
        if FILES not in checkpoint:
            raise InputError("this checkpoint does not describe its model. Pass its data= and options= too.")
        self._files = checkpoint[FILES]
        with TemporaryDirectory(prefix="t2g-") as folder, naming(self._named):
            self.write_description(Path(folder))
            self.findings = Findings.load(Path(folder) / DISCOVERY_FILE)
            self._hold(build_network(Schema.load(Path(folder)), self.options, self.findings.crosses))

    def setup(self, stage: str) -> None:
        """A module that was loaded from a checkpoint meets its data here."""
        super().setup(stage)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.dataset is None and stage in ("fit", "validate"):
            if data is None or data.dataset.schema.features != self.network.schema.features:
                raise InputError("give the Trainer a TableDataModule of the dataset that this module was trained on.")
            self.learner.count_codes(torch.from_numpy(self._read(data, self.network)))
        self.has_optimizers = False

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.average.eval()(codes, numbers)

    def configure_optimizers(self) -> Any:
        self._make_optimizers()
        dense = self.learner.dense_optimizer
        return dense if self.automatic_optimization else [dense, self.learner.table_optimizer]

    def _make_optimizers(self) -> None:
        self.open_store()
        learner = self.learner
        learner.asynchronous = learner.asynchronous or self.device.type == "cuda"
        self.backend = choose_backend(learner, self.kernel, self.rows, self.batch_size, self._automatic_reason())
        learner.make_optimizers(self.backend.table_optimizer)
        self.has_optimizers = True

    def on_train_start(self) -> None:
        if not self.has_optimizers:
            self._make_optimizers()
        super().on_train_start()
        # The network needs steps to adapt to a sparse graph, and the last pass learns too slowly for that.
        is_last_pass = self.dataset is not None and not self.dataset.rows["valid"]
        if is_last_pass or self.learner.schedule_steps < 2 * self.learner.settle_step:
            self.learner.settle_step = 0
        if self._squares is not None:
            self.learner.store.squares.copy_(self._squares)
            self._squares = None
        self.backend.start(self.batch_size)
        self.automatic: AutomaticSteps | None = None
        if self.automatic_optimization:
            self.automatic = AutomaticSteps(cast(TorchBackend, self.backend), self.trainer.optimizers[0])

    def on_after_backward(self) -> None:
        if self.automatic:
            self.automatic.after_backward()

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self.automatic and gradient_clip_val:
            self.automatic.clip(gradient_clip_val, gradient_clip_algorithm)

    def training_step(self, batch: Batch | Batches, batch_index: int) -> dict[str, Tensor]:
        """Take a step. Returns the global batch's `loss`, `reward`, `reward_average`, and any worker's `stop`.

        Given `Batches`, it takes a step for each, waits for the device once, and returns a value for each step.
        """
        if isinstance(batch, Batches):
            on_device = self.backend.train(self._planned(batch))
            results = dict(zip(on_device, torch.stack(list(on_device.values())).cpu(), strict=True))
            self.learner.check_finite()
            self.end_steps(results["loss"][-1], steps=len(batch.places))
            return results
        planned = self._planned(Batches.of(batch))
        if self.automatic:
            results = self.automatic.results(*planned)
        else:
            results = {name: values[0] for name, values in self.backend.train(planned).items()}
        if not self.learner.asynchronous or self.step % STEPS_BETWEEN_WAITS == 0:
            self.learner.check_finite()
        self.end_steps(results["loss"].detach())
        return results

    def _planned(self, batches: Batches) -> Batches:
        """Add the crosses' codes to the batches, and map every code to this worker's embedding rows."""
        codes = self.network.node_codes(batches.codes, batches.numbers)
        if self.past_codes:
            steps = np.repeat(self.step + np.arange(len(batches.places)), [place.rows for place in batches.places])
            past = self.past_codes(batches.codes, batches.numbers, batches.row, send(steps, self.device))
            codes[:, len(self.network.schema.features) :][:, : past.shape[1]] = past
        planned = replace(batches, codes=self.learner.store.plan(codes, [place.rows for place in batches.places]))
        if self.network.bounds and self.is_past_a_trend:
            return replace(planned, numbers=self.network.bounds.numbers(batches.numbers))
        return planned

    def on_validation_epoch_start(self) -> None:
        self.calibrate()

    def calibrate(self) -> None:
        self.calibration.apply(self.average.eval())

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.scores.update(self(batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1), batch.group)

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        return self.network.heads.predictions(self(batch.codes, batch.numbers))
