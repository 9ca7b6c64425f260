"""Group FHIM as a `ModelFamily`, with its results in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.families.family import ModelFamily, PathPosition
from cluster.options import TrainOptions
from cluster.report.pairs import describe_confirmed, pair_table, remarks
from cluster.report.selection import describe_selection
from cluster.run_folder import write_groups
from cluster.scoring.trained import TrainedModel
from cluster.worker.task import TrainingTask
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import listing
from data_pipeline.options import flag
from data_pipeline.storage.archives import MODEL_FILE
from fhim.groups import by_options
from fhim.model.fit import loss_of
from fhim.options import MODEL, FhimOptions

if TYPE_CHECKING:
    import torch


def verdict(explanation: Mapping[str, Any]) -> str:
    return " ".join([_of_pairs(explanation), *describe_selection(explanation["selection"]), *remarks(explanation)])


def _of_pairs(explanation: Mapping[str, Any]) -> str:
    pairs = len(explanation["pairs"])
    confirmed = sum(pair["confirmed"] for pair in explanation["pairs"])
    if not pairs:
        return "No interaction between groups is confirmed: the model has none."
    if not confirmed:
        return f"No interaction is confirmed, among the model's {pairs:,} pair(s). A weak one may need more rows."
    counted = f"Of the model's {pairs:,} pair(s) of groups, resampling confirms {confirmed}."
    return describe_confirmed(explanation, counted)


class GroupFhimFamily(ModelFamily[FhimOptions]):
    """A sparse model of groups of columns and their pairs, which is solved along a path of penalties."""

    title = MODEL
    models = (MODEL,)
    options = FhimOptions
    uses_gpus = False
    has_schedule = False
    path_options = ("groups",)
    column_options = ("groups", "group")

    def resolve_defaults(
        self, options: FhimOptions, training: TrainOptions, dataset: Dataset, gpus: int
    ) -> tuple[FhimOptions, TrainOptions]:
        classes = len(dataset.schema.target.classes)
        options.check_classes(classes)
        loss_of(options.loss, classes)  # which refuses a loss that does not fit the target
        return options, training

    def idle_options(self, model: str) -> set[str]:
        return super().idle_options(model) - {"refit"}

    def check_columns(self, options: FhimOptions, columns: list[str]) -> None:
        by_options(options, columns, quiet=True)

    def set_up_run(self, run: Path, options: FhimOptions, dataset: Dataset) -> None:
        groups, lacking = by_options(options, dataset.schema.columns)
        write_groups(run, groups, lacking)

    def load_trainer(self) -> Callable[[TrainingTask], None]:
        from cluster.families.group_fhim.training import train

        return train

    def load(self, run: Path, device: "torch.device") -> TrainedModel:
        from cluster.families.group_fhim.trained import TrainedGroupFhim

        return TrainedGroupFhim(run, device)

    def load_estimator(self, run: Path) -> Any:
        from fhim.runs import load

        return load(run)

    def default_grid(self, model: str) -> dict[str, list[Any]]:
        return {"lambda_linear": [0.03, 0.01, 0.003, 0.001], "lambda_factors": [0.1, 0.03, 0.01, 0.003, 0.001]}

    def warm_start(self, options: FhimOptions, grid: Mapping[str, Sequence[Any]]) -> PathPosition | None:
        """A path comes down through the grid's penalties on the factors. `--through` records those before a fit."""
        if options.lambda_linear is None or options.lambda_factors is None:
            return None
        larger = [penalty for penalty in grid.get("lambda_factors", []) if penalty > options.lambda_factors]
        through = options.through or tuple(sorted(larger, reverse=True))
        path = replace(options, lambda_factors=None)
        return PathPosition(path, -options.lambda_factors, replace(options, through=through))

    def kept(self, run: Path) -> dict[str, Any]:
        from fhim.dataset.stored_model import Model
        from fhim.dataset.terms import chosen_by_name

        return chosen_by_name(Model.load(run / MODEL_FILE, Schema.load(run)))

    def describe_fit(self, fit: Mapping[str, Any]) -> str:
        penalties = [name for name in ("lambda_linear", "lambda_factors") if fit[name] is not None]
        flags = " ".join(f"{flag(name)} {fit[name]:.3g}" for name in penalties)
        ending = "finished" if fit["converged"] else "did not converge, and ended"
        return f"{ending} with {fit['groups']:,} group(s) and {fit['rank']} factor(s), at {flags}"

    def describe_explanation(self, explanation: Mapping[str, Any]) -> str:
        names = [group["name"] for group in explanation["groups"]]
        lines = pair_table(explanation["pairs"])
        lines.append(f"chosen groups: {listing(names) or 'none'}")
        lines.append(verdict(explanation))
        lines.append(f"report in {explanation['report']}")
        return "\n".join(lines)
