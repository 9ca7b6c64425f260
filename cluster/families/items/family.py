"""FISM and NAIS as a `ModelFamily`, with their results in words."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.families.family import ModelFamily
from cluster.options import TrainOptions
from cluster.report.summaries import printable
from cluster.scoring.trained import TrainedModel
from cluster.worker.task import TrainingTask
from data_pipeline.dataset.catalogue import copy_histories
from data_pipeline.dataset.folder import Dataset
from data_pipeline.options import ReadOptions, flag
from data_pipeline.progress import warn
from t2g.items.item_options import ITEM_MODELS, ItemOptions

if TYPE_CHECKING:
    import torch

LISTED_ITEMS = 10
LISTED_NEIGHBOURS = 3
VERDICT = "These are the model's edges among items that share users. None is tested, and none shows a cause."
GRAPH_LEARNING_OPTIONS = ("graphs", "lambda1", "lambda2", "lambda3", "edges")
ATTENTION_OPTIONS = ("attention_targets", "pretraining")


def item_name(item: Mapping[str, Any]) -> str:
    return item.get("title") or item["item"]


class ItemFamily(ModelFamily[ItemOptions]):
    """Models that rank the items of a log for each user, by the items that the user has chosen."""

    title = "fism and nais, which have their own defaults for some of the options above"
    models = ITEM_MODELS
    options = ItemOptions
    trains_on_logs = True

    def resolve_defaults(
        self, options: ItemOptions, training: TrainOptions, dataset: Dataset, gpus: int
    ) -> tuple[ItemOptions, TrainOptions]:
        return options, training.for_log(dataset.rows)

    def idle_options(self, model: str) -> set[str]:
        idle = super().idle_options(model)
        return idle if model == "nais" else idle.union(ATTENTION_OPTIONS)

    def warn_of_combinations(self, given: Mapping[str, Any]) -> None:
        item_graph = given.get("item_graph", "table2graph")
        for name in GRAPH_LEARNING_OPTIONS:
            if name in given and item_graph != "table2graph":
                warn(f"{flag(name)} has no effect with --item-graph {item_graph}.")

    def set_up_run(self, run: Path, options: ItemOptions, dataset: Dataset) -> None:
        copy_histories(dataset, run)

    def load_trainer(self) -> Callable[[TrainingTask], None]:
        from cluster.worker.train_module import process_group, train_module
        from t2g.items.item_module import ItemModule

        def train(task: TrainingTask) -> None:
            with process_group(task) as group:
                train_module(task, group, lambda data: ItemModule(data, task.model_options))

        return train

    def load(self, run: Path, device: "torch.device") -> TrainedModel:
        from cluster.families.items.trained import TrainedItemModel

        return TrainedItemModel(run, device)

    def load_estimator(self, run: Path) -> Any:
        from cluster.families.items.trained import TrainedItemModel

        return TrainedItemModel(run, "cpu").recommender(ReadOptions())

    def default_grid(self, model: str) -> dict[str, list[Any]]:
        return {"weight_decay": [0.1, 0.3, 1.0], "embedding_learning_rate": [0.003, 0.01]}

    def describe_explanation(self, explanation: Mapping[str, Any]) -> str:
        lines = []
        for item in explanation["items"][:LISTED_ITEMS]:
            neighbours = "; ".join(map(item_name, item["neighbours"][:LISTED_NEIGHBOURS]))
            lines.append(printable(f"{item_name(item)}: {neighbours}"))
        lines.append(VERDICT)
        lines.append(f"every item's neighbours in {explanation['neighbours']}")
        lines.append(f"report in {explanation['report']}")
        return "\n".join(lines)
