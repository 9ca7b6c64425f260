"""Rows/s of torch-rechub's DeepFM, under its own trainer, on the codes of a prepared dataset."""

import sys
from itertools import islice
from time import perf_counter

import torch
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer

from data_pipeline.dataset import Dataset
from data_pipeline.loader import BatchLoader

WARM_UP_STEPS = 5


def rows_per_second(dataset: Dataset, width: int, batch_size: int, steps: int) -> float:
    """Its batches are made beforehand and its first steps go untimed, both in its favour."""
    features = [SparseFeature(feature.name, feature.codes, width) for feature in dataset.schema.features]
    model = DeepFM(features, features, {"dims": [256], "activation": "relu"})
    trainer, names = CTRTrainer(model, device="cpu"), [feature.name for feature in features]
    batches = [
        (dict(zip(names, batch.codes.T.long().contiguous(), strict=True)), batch.target.to(torch.float32))
        for batch in islice(BatchLoader(dataset, "train", batch_size), WARM_UP_STEPS + steps)
    ]
    trainer.train_one_epoch(batches[:WARM_UP_STEPS])
    start = perf_counter()
    trainer.train_one_epoch(batches[WARM_UP_STEPS:])
    return sum(len(target) for _, target in batches[WARM_UP_STEPS:]) / (perf_counter() - start)


if __name__ == "__main__":
    print(rows_per_second(Dataset(sys.argv[1]), *map(int, sys.argv[2:])))
