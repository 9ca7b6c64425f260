from types import SimpleNamespace

import pytest
import torch

from cluster.core.run_folder import RunRecord
from cluster.worker.selection import KeepBest
from t2g.training.schedule import Schedule


@pytest.mark.parametrize(("patience", "every", "last"), [(2, 100, 6), (3, 100, 7), (1, 25, 8), (0, 100, None)])
def test_a_run_stops_after_its_patience_since_the_best_validation_and_not_before_step_200(patience, every, last):
    callback = KeepBest(None, RunRecord(dataset=""), 10_000, Schedule(patience=patience), saves=False)
    stops = []
    for validation, loss in enumerate([5, 4, 4.5, 3, 3, 3.5, 4, 4, 4], start=1):
        trainer = SimpleNamespace(callback_metrics={"valid_loss": torch.tensor(loss), "valid_rows": torch.tensor(1)})
        module = SimpleNamespace(step=validation * every, provisional=False, is_sharded=False, thresholds=None)
        callback.on_validation_end(trainer, module)
        if trainer.should_stop:
            stops.append(validation)
    assert min(stops, default=None) == last
