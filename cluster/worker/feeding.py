"""What a job gives Lightning to train on: the steps up to the next validation, one at a time or many for each call."""

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

from cluster.core.options import TrainOptions
from data_pipeline.dataset.folder import Dataset
from data_pipeline.loading.datamodule import TableDataModule
from data_pipeline.loading.device_loader import DeviceLoader, stays_resident
from data_pipeline.loading.loader import Batch, Batches, StepLoader


def split_steps(steps: range, most: int, intervals: list[int]) -> Iterator[range]:
    """Ranges of `most` steps at most, which also end at every multiple of each interval."""
    start = steps.start
    while start < steps.stop:
        stop = min(steps.stop, start + most, *((start // every + 1) * every for every in intervals))
        yield range(start, stop)
        start = stop


class Ready:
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

    def __init__(self, dataset: Dataset, options: TrainOptions, seed: int, pause_at: int | None) -> None:
        super().__init__(dataset, options.batch_size, seed)
        self.validate_every = options.validate_every or 1
        self.intervals = list(filter(None, [self.validate_every, options.checkpoint_every, pause_at]))
        """The callbacks have to see every step that is a multiple of one of these."""
        self._stream: Generator[Batches] | None = None
        self._validation: list[Batch] | None = None

    def train_dataloader(self) -> Any:
        module: Any = self.trainer and self.trainer.lightning_module
        next_validation = (module.step // self.validate_every + 1) * self.validate_every
        steps = range(module.step, min(next_validation, module.steps))
        if module.steps_at_once == 1:
            return StepLoader(super().train_dataloader(), steps)
        if self._stream is None:
            # One stream serves the whole job, so that it goes on prefetching during a validation.
            loader, remaining = super().train_dataloader(), range(module.step, module.steps)
            on_device = DeviceLoader(loader, module.device, stays_resident(loader, module.device, len(remaining)))
            self._stream = on_device.batches(split_steps(remaining, module.steps_at_once, self.intervals))
        return Ready(self._stream, len(list(split_steps(steps, module.steps_at_once, self.intervals))))

    def val_dataloader(self) -> Any:
        """A table's validation rows are always the same few, so a GPU keeps them."""
        loader = super().val_dataloader()
        if self.trainer is None or self.dataset.schema.is_log or not self._on_gpu():
            return loader
        if self._validation is None:
            device = self.trainer.strategy.root_device
            self._validation = [batch for each in loader for batch in Batches.of(each).to(device)]
        return Ready(self._validation, len(self._validation))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
