"""How long a model trains: the defaults that follow a table's size, and early stopping."""

from dataclasses import dataclass, replace
from math import isfinite
from typing import Self

import numpy as np

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, option
from data_pipeline.dataset.order import LARGEST_BATCH, VALIDATION_ROWS, default_batch_size

MOST_CHECKS, LOG_CHECKS = 40, 10
MOST_USERS = 4096
LEAST_STEPS = 200
"""The loss often stands still for a while before an interaction is found, so no run stops sooner."""
KEPT_STEPS = 2000
"""Accuracy follows the number of steps. Where the GPUs' larger batch would leave fewer, epochs are added."""


@dataclass(frozen=True, kw_only=True)
class Length(Options):
    epochs: int | None = option(None, "most passes over the rows (default: 40 to 1, by the table's size)", least=1)
    max_steps: int | None = option(None, "most steps", least=1)
    patience: int = option(8, "stop after this many checks without a better validation loss; 0 never does", least=0)


@dataclass(frozen=True, kw_only=True)
class Schedule(Length):
    batch_size: int | None = option(
        None,
        "rows in a step over all workers (default: by the table's size, from 256 to 4,096, or to 8,192 for each GPU)",
        least=1,
        most=LARGEST_BATCH,
    )
    validate_every: int | None = option(None, "steps between validation checks (default: at most an epoch)", least=1)

    def for_table(self, rows: dict[str, int], gpus: int = 0) -> Self:
        """These options, with the batch size, the epochs and the checks decided."""
        batch_size = self.batch_size or default_batch_size(rows["train"], gpus)
        each_epoch = -(-rows["train"] // batch_size)
        usual = min(40, max(1, round((1e7 / rows["train"]) ** 0.5)))
        if not self.batch_size:
            steps_on_cpus = usual * rows["train"] / default_batch_size(rows["train"])
            usual = max(usual, round(min(steps_on_cpus, KEPT_STEPS) / each_epoch))
        epochs = self.epochs or (-(-self.max_steps // each_epoch) if self.max_steps else usual)
        decided = replace(self, batch_size=batch_size, epochs=epochs)
        # Scoring a row costs about a third of training on it, so checks take at most about a tenth of the time.
        affordable = 3 * min(rows["valid"], VALIDATION_ROWS) // batch_size
        interval = min(each_epoch, max(1, affordable, decided.steps(rows["train"]) // MOST_CHECKS))
        return replace(decided, validate_every=self.validate_every or interval)

    def for_log(self, rows: dict[str, int]) -> Self:
        """The same, where a row is a user."""
        if (self.batch_size or 0) > MOST_USERS:
            raise InputError(f"--batch-size counts the users of a log, and takes {MOST_USERS:,} at most.")
        batch_size = self.batch_size or min(512, max(32, 1 << max(0, (rows["train"] // 40).bit_length() - 1)))
        each_epoch = -(-rows["train"] // batch_size)
        usual = None if self.max_steps else int(np.clip(6000 // each_epoch, 1, 30))
        decided = replace(self, batch_size=batch_size, epochs=self.epochs or usual).for_table(rows)
        return replace(
            decided, validate_every=self.validate_every or max(1, decided.steps(rows["train"]) // LOG_CHECKS)
        )

    def steps(self, rows: int) -> int:
        assert self.batch_size is not None and self.epochs is not None
        steps = self.epochs * -(-rows // self.batch_size)
        return min(steps, self.max_steps or steps)


class Patience:
    def __init__(self, steps: int, patience: int) -> None:
        self.steps, self.patience = steps, patience
        self.loss: float | None = None
        self.waited, self.ended = 0, False

    def improves(self, loss: float, step: int) -> bool:
        """Take in a validation check. `ended` then says whether training is over."""
        if not isfinite(loss):
            raise FloatingPointError(f"the validation loss is no longer finite at step {step:,}.")
        better = self.loss is None or loss < self.loss
        self.loss, self.waited = (loss, 0) if better else (self.loss, self.waited + 1)
        self.ended = step == self.steps or (0 < self.patience <= self.waited and step >= LEAST_STEPS)
        return better
