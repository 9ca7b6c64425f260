"""Batches that are made ready on a device are those of the ordinary loader."""

import pytest
import torch

from data_pipeline.dataset.device_loader import DeviceLoader
from data_pipeline.dataset.loader import BatchLoader, StepLoader
from t2g.training.fit import split_steps
from tests.kernels.problems import DEVICE


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("rank", "workers"), [(0, 1), (2, 3)])
@pytest.mark.parametrize("interleave", [1, 4])
def test_steps_hold_the_same_rows_across_shards_and_epochs(clicks, resident, rank, workers, interleave):
    loader = BatchLoader(clicks, "train", 310, seed=3, rank=rank, workers=workers, interleave=interleave)
    steps = range(5, 30)
    calls = DeviceLoader(loader, DEVICE, resident).batches(split_steps(steps, 7, [10]))
    found = [batch for batches in calls for batch in batches]
    for ours, expected in zip(found, StepLoader(loader, steps), strict=True):
        assert ours.place == expected.place
        assert all(torch.equal(left.cpu(), right) for left, right in zip(ours[:5], expected[:5], strict=True))
    assert workers == 1 or any(not len(batch.row) for batch in found)


def test_a_call_ends_wherever_a_callback_has_to_look():
    ends = [steps.stop for steps in split_steps(range(3, 31), 6, [10, 12])]
    assert ends == [9, 10, 12, 18, 20, 24, 30, 31]
