"""One worker's part in training an item model."""

from cluster.worker.task import TrainingTask
from cluster.worker.train_module import process_group, train_module
from t2g.items.item_module import ItemModule


def train(task: TrainingTask) -> None:
    with process_group(task) as group:
        train_module(task, group, lambda data: ItemModule(data, task.model_options))
