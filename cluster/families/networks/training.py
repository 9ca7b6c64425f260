"""One worker's part in training a network."""

from cluster.worker.task import TrainingTask
from cluster.worker.training import train_module
from t2g.training.module import Table2GraphModule


def train(task: TrainingTask) -> None:
    train_module(task, lambda data: Table2GraphModule(data, task.model_options, task.options.kernel))
