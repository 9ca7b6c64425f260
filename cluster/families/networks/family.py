"""Table2Graph and its baselines as a `ModelFamily`."""

import csv
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.families.family import ModelFamily
from cluster.options import TrainOptions
from cluster.report.pairs import describe_confirmed, pair_table, remarks
from cluster.run_folder import GRAPH_FILE
from cluster.scoring.trained import TrainedModel
from cluster.worker.task import TrainingTask
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.negative_sample import with_sampled_negatives
from data_pipeline.errors import InputError, suggestion
from data_pipeline.progress import log, warn
from t2g.discovery.sample import is_large_log, named_keys, named_views, options_for
from t2g.loss_options import class_weights
from t2g.options import MODELS, RETRAINING_SLOWDOWN, ModelOptions
from t2g.own_models import installed_networks, is_own_model, require_named

if TYPE_CHECKING:
    import torch

USED_ONLY_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("lambda1", "lambda2", "lambda3", "graph", "graph_interval", "reward", "graphs", "edges", "settle_steps"),
        ("table2graph",),
    ),
    **dict.fromkeys(("scan", "crosses", "aggregates", "blend"), ("table2graph",)),
    **dict.fromkeys(("hidden", "self_loops"), ("table2graph", "fixed-gnn")),
    "layers": ("table2graph", "fixed-gnn", "fi-gnn", "cin", "dcn-v2", "deep-crossing"),
}
"""The options that only some of the networks use, each with those networks."""


def verdict(explanation: Mapping[str, Any]) -> str:
    return " ".join([_of_pairs(explanation), *remarks(explanation)])


def _of_pairs(explanation: Mapping[str, Any]) -> str:
    pairs = explanation["pairs"]
    split = "validation" if explanation["split"] == "valid" else "test"
    tested = sum(pair["p_value"] is not None for pair in pairs)
    confirmed = sum(pair["confirmed"] for pair in pairs)
    if not pairs:
        return "The table has one column to predict from, so nothing can interact."
    if not tested:
        return f"No interaction is confirmed: there are too few {split} rows to test any."
    triples = sum(triple["confirmed"] for triple in explanation["triples"])
    if not confirmed and not triples:
        return (
            f"No interaction is confirmed. On the {split} rows, none of the {tested} likeliest pairs is shown to do "
            "more than its columns do apart. A weak interaction may need more rows to show."
        )
    found = f"{confirmed}, and {triples} triple(s)" if triples else confirmed
    counted = f"Of the {tested} likeliest pairs, the {split} rows confirm {found}."
    if explanation["on_later_rows"]:
        counted += " Those rows are later than all that the model trained on, so these hold on later rows."
    return describe_confirmed(explanation, counted)


class NetworkFamily(ModelFamily[ModelOptions]):
    """Networks that take gradient steps on the rows of a table."""

    title = "table2graph and its baselines"
    models = tuple(dict.fromkeys([*MODELS, *installed_networks()]))
    options = ModelOptions
    column_options = ("increasing", "decreasing")
    takes_further_roles = True
    retunable_options = (
        *("learning_rate", "embedding_learning_rate", "value_dropout", "class_weight", "negative_rate"),
        *("lambda1", "lambda2", "lambda3", "reward", "graphs", "edges", "precision", "seed"),
    )

    def for_retraining(self, options: ModelOptions) -> ModelOptions:
        return options.slowed(RETRAINING_SLOWDOWN)

    def training_rows(self, options: ModelOptions, dataset: Dataset) -> int:
        return with_sampled_negatives(dataset, options.negative_rate, options.seed).rows["train"]

    def resolve_defaults(
        self, options: ModelOptions, training: TrainOptions, dataset: Dataset, gpus: int
    ) -> tuple[ModelOptions, TrainOptions]:
        class_weights(options.class_weight, dataset.schema.target)  # which refuses a label that the target lacks
        for text in options.cross:
            named_views(dataset.schema, text)  # which refuses a column that the table lacks
        options = options_for(dataset, options)
        if not training.init:
            named_keys(dataset, options.aggregate)
        rows = self.training_rows(options, dataset)
        all_rows = (training.init and dataset.schema.rows) or dataset.rows["train"]
        if rows < all_rows:
            training = training.for_part(rows, all_rows, gpus, is_large_log(dataset))
        return options, training.for_table(dataset.rows | {"train": rows}, gpus, is_large_log(dataset))

    def check_columns(self, options: ModelOptions, columns: list[str]) -> None:
        for name in (*options.increasing, *options.decreasing):
            if name.casefold() not in map(str.casefold, columns):
                raise InputError(f"the table has no column {name!r} to be monotone in. {suggestion(name, columns)}")

    def idle_options(self, model: str) -> set[str]:
        return {name for name, models in USED_ONLY_BY.items() if model in MODELS and model not in models}

    def warn_of_combinations(self, given: Mapping[str, Any]) -> None:
        if "tweedie_power" in given and given.get("regression_loss") != "tweedie":
            warn("--tweedie-power has an effect only where the loss is tweedie. Pass --regression-loss tweedie.")

    def takes(self, model: str) -> bool:
        return model in self.models or is_own_model(model)

    def require_model(self, model: str) -> None:
        if model in MODELS:
            return
        if require_named(model).startswith("__main__:"):
            raise InputError(f"workers cannot import {model} from a script or a notebook. Put the class in a module.")
        from t2g.model.zoo import network_class

        network_class(model)

    def set_up_run(self, run: Path, options: ModelOptions, dataset: Dataset) -> None:
        if options.power:
            name = options.regression_loss
            log.info(f"the loss is {name}, so predictions are positive. --regression-loss chooses another.")

    def load_trainer(self) -> Callable[[TrainingTask], None]:
        from cluster.families.networks.training import train

        return train

    def load(self, run: Path, device: "torch.device") -> TrainedModel:
        from cluster.families.networks.trained import TrainedNetwork

        return TrainedNetwork(run, device)

    def load_estimator(self, run: Path) -> Any:
        from t2g.estimators import load

        return load(run)

    def default_grid(self, model: str) -> dict[str, list[Any]]:
        if model == "table2graph":
            return {"lambda1": [0.0, 0.003, 0.01, 0.03], "lambda2": [0.0003, 0.001, 0.003]}
        return {"value_dropout": [3.0, 10.0, 30.0], "learning_rate": [0.003, 0.01, 0.03]}

    def top_pairs(self, run: Path, most: int) -> list[tuple[str, str]]:
        """The heaviest edges of the learned graph: a third of them at most, so that a narrow table's lists differ."""
        if not (run / GRAPH_FILE).exists():
            return []
        with (run / GRAPH_FILE).open(encoding="utf-8", newline="") as file:
            edges = [(row["left"], row["right"]) for row in islice(csv.DictReader(file), 3 * most)]
        return edges[: max(1, len(edges) // 3)]

    def describe_explanation(self, explanation: Mapping[str, Any]) -> str:
        lines = pair_table(explanation["pairs"]) + pair_table(explanation["triples"], "triple")
        lines.append(verdict(explanation))
        for kind in ("crosses", "aggregates"):
            if explanation.get(kind):
                lines.append(f"{kind}: {'; '.join(cross['name'] for cross in explanation[kind])}")
        if "communities" in explanation:
            lines.append(f"the graph's communities, for --groups, in {explanation['communities']}")
        lines.append(f"report in {explanation['report']}")
        return "\n".join(lines)
