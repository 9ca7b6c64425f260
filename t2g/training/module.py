"""Table2Graph as a LightningModule, on any number of workers. A `StepBackend` takes the steps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.negative_sample import with_sampled_negatives
from data_pipeline.dataset.order import TILE
from data_pipeline.loading.datamodule import TableDataModule
from data_pipeline.loading.loader import Batch, Batches
from data_pipeline.storage.table_files import TABLE_FOLDER
from t2g.backends.backend import StepBackend
from t2g.backends.choice import choose_backend
from t2g.discovery.discover import discover
from t2g.discovery.findings import Findings
from t2g.distributed.residents import common_rows
from t2g.distributed.sharded import ShardedStore
from t2g.distributed.store import EmbeddingStore, LocalStore
from t2g.judging.scores import Scores
from t2g.models import network_class
from t2g.nn.network import Network
from t2g.optimization.regression_loss import with_regression_loss
from t2g.optimization.table_learner import TableLearner
from t2g.options import ModelOptions
from t2g.own_models import naming
from t2g.tasks import predictions
from t2g.training.blending import blending_rows, choose_share
from t2g.training.recalibration import calibration_rows, recalibrate
from t2g.training.stepping import TABLE, SteppedModule
from t2g.training.warm_start import WarmStart
from t2g.weights import save_network

TABLE_VECTORS = f"module/{TABLE}"
TABLE_SQUARES = "optimizer1/0/squares"
"""Where `training_state` has the table, and Adagrad's sum for each of its rows."""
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
    """Chosen when training starts."""

    def __init__(
        self,
        data: TableDataModule,
        options: ModelOptions | None = None,
        kernel: str = "auto",
        start: WarmStart | None = None,
        findings: Findings | None = None,
        shard_on: torch.device | None = None,
    ) -> None:
        """Under `options.negative_rate`, `data` serves the sampled training rows from now on.

        kernel: as `--kernel`. findings: of the pair scan and the search for crosses, if those have been run.
        shard_on: this worker's device, if the table is to be sharded over the process group, which exists by now.
        """
        dataset = data.dataset
        if dataset.schema.is_log:
            raise InputError(f"{dataset.folder} holds a log of users and items, not a table.")
        options = options or ModelOptions()
        options = options.for_kernel(kernel).for_table(dataset.rows["train"], len(dataset.schema.features))
        options = with_regression_loss(options, dataset.schema.target)
        whole = with_sampled_negatives(dataset, None, options.seed)
        dataset = data.dataset = with_sampled_negatives(dataset, options.negative_rate, options.seed)
        rows = dataset.rows["train"]
        findings = findings or (start.findings(whole, options) if start else discover(whole, options))
        with naming([options.model]):
            network = network_class(options.model)(dataset.schema, options, findings.crosses)
        cell_counts = findings.cell_counts * np.float32(rows / whole.rows["train"])
        code_counts = np.concatenate([dataset.code_counts(), cell_counts])[: len(network.embedding.table)]
        store = _open_table(network, code_counts, rows, data.batch_size, shard_on)
        findings.start(network, store.add)
        squares = start.carry_over(network, store) if start else None
        super().__init__(TableLearner(network, torch.from_numpy(code_counts), store))
        if squares is not None:
            self._optimizer_state = {TABLE_SQUARES: squares}
        self.cell_counts = findings.cell_counts
        chooses_share = network.additive and dataset.rows["valid"]
        self.blending_rows = blending_rows(dataset, options.seed) if chooses_share else None
        self.calibration_rows = calibration_rows(whole, options.seed) if dataset is not whole else None
        self.is_past_a_trend = not dataset.rows["valid"] and any(each.is_trend for each in dataset.schema.features)
        self.kernel = kernel
        self.rows = rows
        self.batch_size = data.batch_size
        self.average = self.learner.average
        """The model to use: it validates, tests and predicts."""
        self.loss = self.learner.loss
        self.dropout = self.learner.dropout
        self.scores = Scores(network.schema.target, loss=self.average.row_losses)

    @property
    def precision_in_use(self) -> str:
        """'32' or 'bf16'."""
        return self._backend().precision

    @property
    def fallback_reason(self) -> str | None:
        """Why plain PyTorch takes the steps, if it does."""
        return self._backend().fallback_reason

    @property
    def obstacle(self) -> str | None:
        """Another name for `fallback_reason`."""
        return self.fallback_reason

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

    def save_model(self, path: Path) -> None:
        store = self.learner.store
        if not isinstance(store, ShardedStore):
            save_network(path, self.average)
            return
        record = store.write(store.table, path.parent, TABLE_FOLDER)
        if store.rank == 0:
            save_network(path, self.average, record)

    def training_state(self) -> dict[str, Tensor]:
        left_out = (TABLE_VECTORS, TABLE_SQUARES) if self.is_sharded else ()
        return {name: values for name, values in super().training_state().items() if name not in left_out}

    def write_sharded_state(self, run: Path, folder: str) -> dict[str, Any]:
        store = self.learner.store
        if not isinstance(store, ShardedStore):
            return {}
        held = {TABLE_VECTORS: store.table, TABLE_SQUARES: store.optimizer.state[store.table]["squares"]}
        return {name: store.write(values, run, folder) for name, values in held.items()}

    def restore(self, step: int, state: dict[str, Any]) -> None:
        store = self.learner.store
        if state[TABLE_VECTORS].shape[0] != self.network.embedding.table_starts[-1]:
            raise InputError("the checkpoint belongs to a model with another embedding table.")
        squares = store.table.new_ones(len(store.table))
        store.fill(store.table, state[TABLE_VECTORS].__getitem__)
        store.fill(squares, state[TABLE_SQUARES].__getitem__)
        super().restore(step, state | {TABLE_VECTORS: self.network.embedding.table, TABLE_SQUARES: squares})

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.average.eval()(codes, numbers)

    def configure_optimizers(self) -> Any:
        self.open_store()
        learner = self.learner
        learner.asynchronous = learner.asynchronous or self.device.type == "cuda"
        self.backend = choose_backend(learner, self.kernel, self.rows, self.batch_size)
        learner.make_optimizers(self.backend.table_optimizer)
        return [learner.dense_optimizer, learner.table_optimizer]

    def on_train_start(self) -> None:
        super().on_train_start()
        self.backend.start(self.batch_size)

    def training_step(self, batch: Batch | Batches, batch_index: int) -> dict[str, Tensor]:
        """Returns the global batch's `loss`, `reward` and `reward_average`, and whether any worker said `stop`.

        Given `Batches`, it takes a step for each, waits for the device once, and returns a value for each step.
        """
        if isinstance(batch, Batches):
            results = self._fetch(self.backend.train(self._planned(batch)))
            self.log_loss(results["loss"][-1], steps=len(batch.places))
            return results
        results = self.backend.train(self._planned(Batches.of(batch)))
        if self.waits_after(self.step):
            self.learner.check_finite()
        results = {name: values[0] for name, values in results.items()}
        self.log_loss(results["loss"])
        return results

    def _planned(self, batches: Batches) -> Batches:
        """With the codes that the back ends take: also those of the crosses, and into the rows that they are given."""
        codes = self.network.node_codes(batches.codes, batches.numbers)
        planned = replace(batches, codes=self.learner.store.plan(codes, [place.rows for place in batches.places]))
        if self.network.bounds and self.is_past_a_trend:
            return replace(planned, numbers=self.network.bounds.numbers(batches.numbers))
        return planned

    def waits_after(self, step: int) -> bool:
        """Whether the host waits for that step's results, where it is given one batch at a time."""
        return not self.learner.asynchronous or step % STEPS_BETWEEN_WAITS == 0

    looks = waits_after
    """Another name for it."""

    def _fetch(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        fetched = torch.stack(list(results.values())).cpu()
        self.learner.check_finite()
        return dict(zip(results, fetched, strict=True))

    def on_validation_epoch_start(self) -> None:
        self.calibrate()

    def calibrate(self) -> None:
        average = self.average.eval()
        if average.additive and self.blending_rows:
            if self.calibration_rows:  # the network alone, so that its offset does not count against it
                average.additive.share.zero_()
                recalibrate(average, self.calibration_rows)
            choose_share(average, self.blending_rows)
        if self.calibration_rows:
            recalibrate(average, self.calibration_rows)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.scores.update(self(batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1), batch.group)

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        return predictions(self(batch.codes, batch.numbers), self.network.schema.target)


def _open_table(
    network: Network, code_counts: np.ndarray, rows: int, batch_size: int, shard_on: torch.device | None
) -> EmbeddingStore:
    if shard_on is None:
        network.embedding.hold_table()
        return LocalStore(network.embedding.table)
    own_rows = TILE * -(-batch_size // (TILE * dist.get_world_size()))
    resident = common_rows(network.node_schema, code_counts, rows, own_rows)
    return ShardedStore(network.embedding, resident, own_rows, shard_on)
