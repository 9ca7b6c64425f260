"""One worker's part in training an item model."""

from cluster.worker.task import TrainingTask
from cluster.worker.training import train_module
from t2g.items.module import ItemModule


def train(task: TrainingTask) -> None:
    train_module(task, lambda data, device: ItemModule(data, task.model_options))
