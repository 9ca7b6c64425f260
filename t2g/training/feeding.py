"""What a job gives Lightning to train on: the steps up to the next validation, one at a time or many for each call."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from lightning.pytorch.utilities import move_data_to_device

from data_pipeline.dataset.datamodule import TableDataModule
from data_pipeline.dataset.device_loader import DeviceLoader, stays_resident
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import Batch, Batches, StepLoader
from t2g.training.schedule import Schedule


def next_multiple(step: int, interval: int) -> int:
    """The first multiple of `interval` after `step`."""
    return (step // interval + 1) * interval


def split_steps(steps: range, most: int, intervals: list[int], stops: Sequence[int] = ()) -> Iterator[range]:
    """Ranges of `most` steps at most, which also end at every multiple of each interval, and at each stop."""
    start = steps.start
    while start < steps.stop:
        boundaries = [next_multiple(start, interval) for interval in intervals]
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
    """Each of Lightning's epochs is the range of steps up to the next validation, wherever it starts."""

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
        if self._stream is None:
            self._stream = self._open_stream(module)
        calls = list(split_steps(steps, module.steps_at_once, self.intervals))
        return NextBatches(self._stream, len(calls))

    def _open_stream(self, module: Any) -> Generator[Batches]:
        """One stream serves the whole job, so that it keeps prefetching during a validation."""
        loader = super().train_dataloader()
        remaining = range(module.step, module.trainer.max_steps)
        resident = stays_resident(loader, module.device, len(remaining))
        on_device = DeviceLoader(loader, module.device, resident)
        return on_device.batches(
            split_steps(remaining, module.steps_at_once, self.intervals, self.schedule.early_validations)
        )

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
