"""The peers of `benchmarks.speed`. Each runs as a process of its own, and prints its result as JSON.

Those that train step on ready-made batches after an untimed start, which is in their favour.
"""

import json
import sys
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows

BATCH_SIZE = 4096


def _batches(dataset: Dataset, steps: str) -> list[tuple[Any, Any]]:
    """Codes and labels for so many timed steps, after the untimed ones. A small dataset is gone through again."""
    from benchmarks.sparse_deepfm import WARM_UP_STEPS
    from data_pipeline.dataset.loader import BatchLoader

    batches = islice(cycle(BatchLoader(dataset, "train", BATCH_SIZE)), WARM_UP_STEPS + int(steps))
    return [(batch.codes.long(), batch.target.float()) for batch in batches]


def sparse(folder: str, steps: str) -> float:
    """Rows/s of DeepFM in plain PyTorch, with one sparse `nn.Embedding` under Adagrad."""
    from benchmarks.sparse_deepfm import rows_per_second, sparse_deepfm

    dataset = Dataset(folder)
    model, optimizers = sparse_deepfm([feature.codes for feature in dataset.schema.features])
    return rows_per_second(model, optimizers, _batches(dataset, steps))


def fbgemm(folder: str, steps: str) -> float:
    """Rows/s of the same DeepFM on TorchRec's kernels, which apply row-wise Adagrad within the backward pass."""
    import torch
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        EmbeddingLocation,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    from benchmarks.sparse_deepfm import EMBEDDING_RATE, WIDTH, DeepFM, rows_per_second

    dataset = Dataset(folder)
    tables = [(feature.codes, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU) for feature in dataset.schema.features]
    bags = SplitTableBatchedEmbeddingBagsCodegen(
        tables, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=EMBEDDING_RATE
    )
    bags.init_embedding_weights_uniform(-0.01, 0.01)
    offsets = torch.arange(BATCH_SIZE * len(tables) + 1)

    def embed(indices: torch.Tensor) -> torch.Tensor:
        return bags(indices, offsets[: len(indices) + 1]).view(-1, len(tables), WIDTH)

    # The kernels take the codes column after column. They are laid out so before the clock starts.
    batches = [(codes.T.flatten(), labels) for codes, labels in _batches(dataset, steps)]
    model = DeepFM(embed, len(tables))
    return rows_per_second(model, [model.dense_optimizer()], batches)


def rechub(folder: str, name: str, steps: str) -> float:
    """Rows/s under torch-rechub's trainer, which runs dense Adam over the whole embedding table."""
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DCNv2, DeepFM
    from torch_rechub.trainers import CTRTrainer

    from benchmarks.sparse_deepfm import HIDDEN, WARM_UP_STEPS, WIDTH

    dataset = Dataset(folder)
    hidden = {"dims": [HIDDEN], "activation": "relu"}
    features = [SparseFeature(feature.name, feature.codes, WIDTH) for feature in dataset.schema.features]
    model = DeepFM(features, features, hidden) if name == "deepfm" else DCNv2(features, 3, hidden)
    trainer = CTRTrainer(model, device="cpu")
    names = [feature.name for feature in features]
    batches = [
        (dict(zip(names, codes.T.contiguous(), strict=True)), labels) for codes, labels in _batches(dataset, steps)
    ]
    trainer.train_one_epoch(batches[:WARM_UP_STEPS])
    start = perf_counter()
    trainer.train_one_epoch(batches[WARM_UP_STEPS:])
    return sum(len(target) for _, target in batches[WARM_UP_STEPS:]) / (perf_counter() - start)


def lightgbm(folder: str) -> list[float]:
    """Its best validation AUC, untuned, and the seconds to that. Scoring goes untimed."""
    import lightgbm as lgb
    from sklearn.metrics import roc_auc_score

    dataset = Dataset(folder)
    train, valid = (Rows.joined(dataset.map(x, i) for i in range(len(dataset.shards[x]))) for x in ("train", "valid"))
    kinds = np.array([feature.kind == "categorical" for feature in dataset.schema.features])
    X, held = (np.c_[rows.codes[:, kinds].astype(np.float32), rows.numbers] for rows in (train, valid))
    start = perf_counter()
    settings = {"objective": "binary", "verbose": -1}
    booster = lgb.Booster(
        settings, lgb.Dataset(X, train.target, categorical_feature=list(range(kinds.sum())), params=settings)
    )
    seconds = perf_counter() - start
    best = [0.0, 0.0]
    scores = 0
    while True:
        start = perf_counter()
        for _ in range(20):
            booster.update()
        seconds += perf_counter() - start
        scores = scores + booster.predict(held, start_iteration=booster.current_iteration() - 20, raw_score=True)
        if (found := roc_auc_score(valid.target, scores)) <= best[0]:
            return best
        best = [found, seconds]


def vowpal_wabbit(examples: str) -> float:
    """Seconds for one pass of its linear model."""
    from vowpalwabbit import Workspace

    start = perf_counter()
    Workspace(arg_list=["--data", examples, "--loss_function", "logistic", "--bit_precision", "22", "--quiet"]).finish()
    return perf_counter() - start


def parse(source: str) -> float:
    """Seconds, the best of three, with Polars loaded."""
    import polars as pl

    def once() -> float:
        start = perf_counter()
        pl.read_csv(source, separator="\t", has_header=False, infer_schema_length=10_000)
        return perf_counter() - start

    return min(once() for _ in range(3))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]), separators=(",", ":")))
