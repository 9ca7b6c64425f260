"""Options of Group FHIM."""

from dataclasses import dataclass
from typing import Literal

from data_pipeline.errors import InputError
from data_pipeline.options import Options, SeedOptions, option

MODEL = "group-fhim"


@dataclass(frozen=True, kw_only=True)
class SolverOptions(Options):
    """The options that the command and the estimators share. See docs/fhim.md."""

    loss: Literal["auto", "logistic", "hinge", "squared-hinge", "squared"] = option(
        "auto", "auto is logistic for classes, and squared for a number"
    )
    lambda_linear: float | None = option(None, "penalty on the linear part (default: chosen on held-out rows)", least=0)
    lambda_factors: float | None = option(None, "penalty on the factors (default: chosen on held-out rows)", least=0)
    max_rank: int = option(10, "most factors; 0 gives the lasso or the group lasso", least=0, most=100)
    asymmetric: bool = option(False, "also try factors that multiply one set of groups by another; each counts as two")
    reweights: int = option(2, "refits in which weak groups are penalised more, and strong ones less", least=0, most=20)
    solver: Literal["joint", "paper"] = option("joint", "paper: Algorithm 1 as printed")
    tolerance: float = option(
        0.01, "how nearly the optimality conditions must hold, as a share of the penalty", least=0
    )
    max_iterations: int = option(2000, "most proximal steps in one solve", least=1, most=10**7)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.asymmetric and self.solver == "paper":
            raise InputError("the paper's solver has no asymmetric factors. Use 'joint'.")

    @property
    def fixes_penalties(self) -> bool:
        """Whether no penalty is left to choose."""
        return self.lambda_linear is not None and (self.lambda_factors is not None or not self.max_rank)

    @property
    def reweightings(self) -> int:
        return 0 if self.solver == "paper" else self.reweights

    def check_classes(self, classes: int) -> None:
        if self.solver == "paper" and classes > 2:
            raise InputError(f"the paper's solver takes two classes or a number, not {classes} classes. Use 'joint'.")


@dataclass(frozen=True, kw_only=True)
class FhimOptions(SolverOptions, SeedOptions):
    """The options of `--model group-fhim`."""

    model: str = option(MODEL, "the model to train", choices=(MODEL,))
    groups: str | None = option(None, "a GMT file: a group on each line, as name, description and columns, with tabs")
    group: tuple[str, ...] = option(
        (), "a group of columns; shell-style patterns work (repeatable)", whole="[NAME=]PATTERN,PATTERN"
    )
    through: tuple[float, ...] = option((), "with both penalties given: larger --lambda-factors to warm-start from")
    levels: int = option(1000, "commonest values of a category that get a weight of their own", least=1, most=10**6)
    search_rows: int | None = option(
        None, "rows held in memory to find factors and penalties; more are streamed (default: by the width)", least=10
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("group", "through"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON gives a list
        if not all(0 <= penalty < float("inf") for penalty in self.through):
            raise InputError(f"--through takes penalties of 0 or more, not {self.through}.")
