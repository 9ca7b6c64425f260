"""The one way in which the commands and the estimators train a module: to its schedule's end, or to an early stop."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import move_data_to_device

from data_pipeline.dataset.datamodule import TableDataModule
from data_pipeline.dataset.device_loader import DeviceLoader, stays_resident
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import Batch, Batches, StepLoader
from data_pipeline.progress import warn
from t2g.metrics.definitions import LOSS, merit
from t2g.metrics.scores import validation_scores
from t2g.training.schedule import Schedule
from t2g.training.stepping import SteppedModule, WorkerStrategy

MIN_STEPS = 200
"""The loss often stands still for a while before an interaction is found, so no run stops sooner."""


def split_steps(steps: range, most: int, intervals: list[int], stops: Sequence[int] = ()) -> Iterator[range]:
    """Ranges of `most` steps at most, which also end at every multiple of each interval, and at each stop."""
    start = steps.start
    while start < steps.stop:
        boundaries = [(start // interval + 1) * interval for interval in intervals]
        boundaries += [stop for stop in stops if stop > start]
        stop = min(steps.stop, start + most, *boundaries)
        yield range(start, stop)
        start = stop


class NextBatches:
    """The next `count` of some batches, as a loader. Lightning would take a list for several loaders."""

    def __init__(self, batches: Iterable[Batch | Batches], count: int) -> None:
        self.batches = batches
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch | Batches]:
        return islice(self.batches, self.count)


class StepDataModule(TableDataModule):
    """A DataModule in which a Lightning epoch is the range of steps up to the next validation, wherever it starts."""

    def __init__(self, dataset: Dataset, schedule: Schedule, seed: int, intervals: Sequence[int | None] = ()) -> None:
        """schedule: with its defaults decided."""
        super().__init__(dataset, schedule.batch_size, seed)
        self.schedule = schedule
        intervals = (schedule.validate_every, *intervals)
        self.intervals = [interval for interval in intervals if interval]
        """The callbacks have to see every step that is a multiple of one of these."""
        self._stream: Generator[Batches] | None = None
        self._validation: list[Batch] | None = None

    def start_fetching(self, step: int) -> None:
        """Remote shards for this step and the first validation arrive while the job gets ready."""
        super().train_dataloader().read_ahead.before(step)
        if self.dataset.rows["valid"]:
            super().val_dataloader().read_ahead.before(0)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.steps = self.trainer.max_steps

    def train_dataloader(self) -> Any:
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        steps = range(module.step, min(self.schedule.next_validation(module.step), self.trainer.max_steps))
        if module.steps_at_once == 1 or not steps:
            return StepLoader(super().train_dataloader(), steps)
        if self._stream is None:  # one serves the whole job, so that it keeps prefetching during a validation
            loader = super().train_dataloader()
            remaining = range(module.step, self.trainer.max_steps)
            resident = stays_resident(loader, module.device, len(remaining))
            ranges = split_steps(remaining, module.steps_at_once, self.intervals, self.schedule.early_validations)
            self._stream = DeviceLoader(loader, module.device, resident).batches(ranges)
        calls = list(split_steps(steps, module.steps_at_once, self.intervals))
        return NextBatches(self._stream, len(calls))

    def val_dataloader(self) -> Any:
        """A table's validation rows are always the same few, so a GPU keeps them."""
        loader = super().val_dataloader()
        if self.trainer is None or self.dataset.schema.is_log or not self._on_gpu():
            return loader
        if self._validation is None:
            device = self.trainer.strategy.root_device
            self._validation = [move_data_to_device(batch, device) for batch in loader]
        return NextBatches(self._validation, len(self._validation))

    def close(self) -> None:
        if self._stream:
            self._stream.close()


class KeepBest(Callback):
    """Keeps the model with the best validation, and stops early. Every worker sees the same scores."""

    state_key = "selection"

    def __init__(self, steps: int, schedule: Schedule, keep: Callable[[SteppedModule], None]) -> None:
        """keep: stores the module's model as the best one. Without validation rows, that is the last one."""
        self.steps = steps
        self.schedule = schedule
        self.keep = keep
        self.best_by = schedule.best_by
        self.step: int | None = None
        self.scores: dict[str, Any] | None = None
        """The best model's step and validation scores."""
        self.loss: float | None = None
        """The best value of `best_by` so far, as a number of which less is better."""
        self.waited = 0
        self.ended = False

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("step", "loss", "scores", "waited", "ended")}
        return state | {"plan": [self.steps, self.schedule.patience]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.scores = state["scores"]
        self.loss = state["loss"]
        is_extended = state["ended"] and state["plan"] != [self.steps, self.schedule.patience]
        self.waited = 0 if is_extended else state["waited"]
        self.ended = state["ended"] and not is_extended

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self.ended

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.step == self.steps and not trainer.enable_validation:
            module.calibrate()
            self.step = module.step
            self.ended = True
            self.keep(module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        logged = trainer.callback_metrics
        if not isfinite(logged[f"valid_{LOSS}"]):
            raise FloatingPointError(f"the validation loss is no longer finite at step {module.step:,}.")
        if not isfinite(logged[f"valid_{self.best_by}"]):  # the labels decide that, so it holds for every validation
            warn(f"{self.best_by} is not defined on the validation rows, so the loss picks the best model.")
            self.best_by = LOSS
        loss = -merit(float(logged[f"valid_{self.best_by}"]), self.best_by)
        if self.loss is None or loss < self.loss:
            self.step = module.step
            self.loss = loss
            self.scores = validation_scores(logged) | module.details
            self.waited = 0
            self.keep(module)
        elif module.step not in self.schedule.early_validations:
            self.waited += 1
        if module.provisional:
            self.loss = None  # so that the next model replaces this one, better or not
        is_out_of_patience = 0 < self.schedule.patience <= self.waited and module.step >= MIN_STEPS
        trainer.should_stop = self.ended = module.step == self.steps or is_out_of_patience


def fit(
    module: SteppedModule,
    data: StepDataModule,
    strategy: WorkerStrategy,
    best: KeepBest,
    callbacks: Sequence[Callback] = (),
    checkpoint: Path | None = None,
) -> None:
    """Train a module. All workers call this together. checkpoint: to resume from, for the strategy's `CheckpointIO`."""
    device = strategy.root_device
    with _quiet_lightning(), closing(data):
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=strategy,
            plugins=[LightningEnvironment()],
            max_epochs=-1,
            max_steps=best.steps,
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=None if data.dataset.rows["valid"] else 0,
            use_distributed_sampler=False,
            callbacks=[best, *callbacks],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # On SIGTERM, Lightning's handler starts a collective that hangs the workers which got no signal.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
