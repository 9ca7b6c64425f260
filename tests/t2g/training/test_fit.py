import signal
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback

from cluster.outcomes import on_signals
from t2g.training.fit import KeepBest, StepDataModule, fit
from t2g.training.module import Table2GraphModule
from t2g.training.schedule import Schedule
from t2g.training.stepping import WorkerGroup, WorkerStrategy


@pytest.mark.parametrize(("patience", "every", "last"), [(2, 100, 6), (3, 100, 7), (1, 25, 8), (0, 100, None)])
def test_a_run_stops_after_its_patience_since_the_best_validation_and_not_before_step_200(patience, every, last):
    callback = KeepBest(10_000, Schedule(patience=patience), lambda module: None)
    stops = []
    for validation, loss in enumerate([5, 4, 4.5, 3, 3, 3.5, 4, 4, 4], start=1):
        trainer = SimpleNamespace(callback_metrics={"valid_loss": torch.tensor(loss), "valid_rows": torch.tensor(1)})
        module = SimpleNamespace(step=validation * every, provisional=False, is_sharded=False, details={})
        callback.on_validation_end(trainer, module)
        if trainer.should_stop:
            stops.append(validation)
    assert min(stops, default=None) == last


class SignalsItself(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.ranks = (trainer.global_rank, trainer.world_size, trainer.global_step == module.step)
        signal.raise_signal(signal.SIGTERM)


def test_lightning_counts_every_step_and_leaves_sigterm_to_the_callers_handler(mixed_dataset):
    schedule = Schedule(max_steps=50, validate_every=25).for_table(mixed_dataset.rows)
    data, kept, signals, watcher = StepDataModule(mixed_dataset, schedule, 0), [], [], SignalsItself()
    module = Table2GraphModule(data, scan=False, crosses=0)
    best = KeepBest(50, schedule, lambda module: kept.append(module.step))
    with on_signals(signals.append):
        fit(module, data, WorkerStrategy(WorkerGroup(torch.device("cpu"))), best, [watcher])
    assert (kept, module.trainer.global_step, watcher.ranks) == ([25, 50], 50, (0, 1, True))
    assert signals == [signal.SIGTERM] * 4  # a call takes 20 steps at most, and ends at a validation
