"""How long a model trains, and how often it validates: the defaults that follow a table's size."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from data_pipeline.dataset.order import LARGEST_BATCH, TILE, VALIDATION_ROWS, default_batch_size
from data_pipeline.errors import InputError
from data_pipeline.options import Options, option
from t2g.metrics.definitions import LOSS, METRICS

MAX_EPOCHS = 40
LARGE_LOG_EPOCHS = 2
MAX_VALIDATIONS = 40
EARLIEST_VALIDATION = 16
REFIT_STEPS = 100
REFIT_ROWS = 50_000
MAX_REFIT_EPOCHS = 10
VALIDATIONS_OF_A_LOG = 10
MAX_USERS = 4096


@dataclass(frozen=True, kw_only=True)
class Length(Options):
    """The options that decide when training ends."""

    epochs: int | None = option(None, "most passes over the rows (default: 40 to 1, by the table's size)", least=1)
    max_steps: int | None = option(None, "most steps", least=1)
    patience: int = option(8, "stop after this many validations without a better model; 0 never does", least=0)


@dataclass(frozen=True, kw_only=True)
class Schedule(Length):
    """The length of training, with its batches and validations."""

    batch_size: int | None = option(
        None,
        "rows in a step over all workers (default: 256 to 4,096 by the table's size, or up to 8,192 for each GPU)",
        least=1,
        most=LARGEST_BATCH,
    )
    validate_every: int | None = option(None, "steps between validations (default: at most an epoch)", least=1)
    first_validation: int | None = option(
        None,
        "also validate after a half, a quarter and so on of that interval, from this step on "
        "(default: an eighth; none with --validate-every)",
        least=1,
    )
    best_by: str = option(
        LOSS, "the validation score that picks the best model and stops training early", choices=(LOSS, *METRICS)
    )

    def for_table(self, rows: dict[str, int], gpus: int = 0, is_large_log: bool = False) -> Self:
        """These options, with the batch size, the epochs and the validation interval decided."""
        batch_size = self.batch_size or default_batch_size(rows["train"], gpus)
        steps_per_epoch = -(-rows["train"] // batch_size)
        most_epochs = LARGE_LOG_EPOCHS if is_large_log else MAX_EPOCHS
        by_size = min(most_epochs, max(1, round((1e7 / rows["train"]) ** 0.5)))
        epochs = self.epochs or (-(-self.max_steps // steps_per_epoch) if self.max_steps else by_size)
        decided = replace(self, batch_size=batch_size, epochs=epochs)
        # Scoring a row costs about a third of training on it, so validation takes at most about a tenth of the time.
        affordable = 3 * min(rows["valid"], VALIDATION_ROWS) // batch_size
        interval = max(1, affordable, decided.steps(rows["train"]) // MAX_VALIDATIONS)
        every = self.validate_every or min(steps_per_epoch, interval)
        first = every if self.validate_every else min(every, max(EARLIEST_VALIDATION, every // 8))
        return replace(decided, validate_every=every, first_validation=self.first_validation or first)

    @property
    def early_validations(self) -> list[int]:
        """The steps of those before the first interval ends. On a log the best model often comes that soon."""
        every = self.validate_every or 1
        halves = [every >> times for times in range(every.bit_length(), 0, -1)]
        return [step for step in halves if step >= (self.first_validation or every)]

    def next_validation(self, step: int) -> int:
        every = self.validate_every or 1
        return next((early for early in self.early_validations if early > step), (step // every + 1) * every)

    def for_refit(self, rows: int) -> Self:
        """One pass over the held-out rows. Few rows get several, as a small table gets many epochs."""
        assert self.batch_size is not None
        epochs = int(np.clip(round((REFIT_ROWS / rows) ** 0.5), 1, MAX_REFIT_EPOCHS))
        batch_size = min(self.batch_size, TILE * max(1, epochs * rows // REFIT_STEPS // TILE))
        steps = epochs * -(-rows // batch_size)
        return replace(
            self, batch_size=batch_size, epochs=epochs, max_steps=None, validate_every=steps, first_validation=steps
        )

    def for_part(self, rows: int, all_rows: int, gpus: int = 0, is_large_log: bool = False) -> Self:
        """The schedule of the newest rows or a sample: the epochs and the batches of a run on all the rows."""
        whole = self.for_table({"train": all_rows, "valid": 0}, gpus, is_large_log)
        # A default batch leaves 400 steps to an epoch, so this one leaves 100.
        batch_size = self.batch_size or default_batch_size(min(all_rows, 4 * rows), gpus)
        return replace(self, batch_size=batch_size, epochs=self.epochs if self.max_steps else whole.epochs)

    def for_log(self, rows: dict[str, int]) -> Self:
        """These options, with the defaults decided for a log, where a row is a user."""
        if (self.batch_size or 0) > MAX_USERS:
            raise InputError(f"--batch-size counts the users of a log, and takes {MAX_USERS:,} at most.")
        users = rows["train"]
        power_of_two = 1 << max(0, (users // 40).bit_length() - 1)
        batch_size = self.batch_size or min(512, max(32, power_of_two))
        steps_per_epoch = -(-users // batch_size)
        default_epochs = None if self.max_steps else int(np.clip(6000 // steps_per_epoch, 1, 30))
        decided = replace(self, batch_size=batch_size, epochs=self.epochs or default_epochs).for_table(rows)
        interval = max(1, decided.steps(users) // VALIDATIONS_OF_A_LOG)
        every = self.validate_every or interval
        return replace(decided, validate_every=every, first_validation=self.first_validation or every)

    def steps(self, rows: int) -> int:
        assert self.batch_size is not None and self.epochs is not None
        steps = self.epochs * -(-rows // self.batch_size)
        return min(steps, self.max_steps or steps)
