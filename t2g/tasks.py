"""A task is a target as a model sees it: what the outputs mean, their loss and its derivatives, and the prior.

| Task            | An output is                    | A row's loss                    |
|-----------------|---------------------------------|---------------------------------|
| `Binary`        | the positive class's logit      | the cross-entropy (equation 3)  |
| `Multiclass`    | a class's logit                 | the cross-entropy               |
| `Regression`    | (prediction - mean) / deviation | the squared error in deviations |
| `LogRegression` | log(prediction / mean)          | Tweedie's deviance              |
| `Quantiles`     | a quantile, as in `Regression`  | the sum of the pinball losses   |

Outputs are (..., outputs). Labels are (...), as values in the target's own units or as indices of classes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from data_pipeline.dataset.schema import Target

RowLoss = Callable[[Tensor, Tensor], Tensor]
"""A function from outputs and labels to each row's loss."""
SMALLEST_LABEL = 1e-30
"""This stands for 0 under a logarithm."""
RANGE_MARGIN = 0.05
"""How far past the training labels a prediction may go, as a share of their range."""
UNBOUNDED = 1e30


class Shrinkage(NamedTuple):
    """Outputs are drawn toward the base rate's, as trust * output + offset."""

    trust: float
    offsets: list[float]


class Task(Target, ABC):
    """One target's loss, derivatives, prior and predictions."""

    terms: ClassVar[tuple[str, ...]]
    """The names of `row_terms`, from whose sums the metrics are computed."""
    unit: ClassVar[str]
    """What the outputs are measured in."""

    @classmethod
    def of(cls, target: Target, **settings: Any) -> Self:
        return cls(**{spec.name: getattr(target, spec.name) for spec in fields(Target)} | settings)

    @property
    def output_unit(self) -> float:
        """What an output of 1 is in the raw score, to which an offset is added."""
        return 1.0

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss."""

    @abstractmethod
    def derivatives(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss's first derivative by each output, and the second's expected value. A regression halves both."""

    @abstractmethod
    def prior(self) -> Tensor:
        """The best outputs for a row of which nothing is known."""

    @abstractmethod
    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> Tensor:
        """The outputs that fit these rows best, if all rows get the same."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""

    @abstractmethod
    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        """What each row adds to the sums that `terms` names."""

    @abstractmethod
    def curvature(self, change: np.ndarray, outputs: np.ndarray) -> float:
        """The mean loss's second derivative along a change in the outputs."""

    @abstractmethod
    def size(self, change: np.ndarray, outputs: np.ndarray) -> float:
        """The root mean square of a change in the outputs."""

    @abstractmethod
    def reported(self, effects: np.ndarray, output: int) -> tuple[np.ndarray, str]:
        """Effects on one of the outputs as a report shows them, and their unit."""

    def centred(self, effects: np.ndarray) -> np.ndarray:
        """Effects on the outputs, less what changes no prediction."""
        return effects

    def raw_scores(self, contributions: np.ndarray, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert the contributions, (rows, columns, outputs), and the base outputs to those of a row's score."""
        return contributions[..., 0], base.repeat(len(contributions))


class Classification(Task):
    """A task whose outputs are logits."""

    unit = "log-odds"

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs with a column for every class."""
        return outputs

    @abstractmethod
    def from_log_odds(self, logarithms: Tensor) -> Tensor:
        """The outputs under which the classes' odds have these logarithms."""

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Each class's probability, (rows, classes)."""
        return torch.from_numpy(self.logits(outputs)).softmax(dim=1).numpy()

    def derivatives(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self.probabilities(outputs)[:, -self.outputs :]
        is_label = labels[:, None] == np.arange(len(self.classes))[-self.outputs :]
        return probabilities - is_label, probabilities * (1 - probabilities)

    def prior(self) -> Tensor:
        return self.from_log_odds(torch.from_numpy(np.log(np.array(self.counts) + 0.5)))

    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> Tensor:
        counts = np.bincount(labels.astype(int), weights, len(self.classes))
        return self.from_log_odds(torch.from_numpy(np.log(counts.clip(0.5))))

    def curvature(self, change: np.ndarray, outputs: np.ndarray) -> float:
        probabilities = self.probabilities(outputs)
        change = self.logits(change)
        centred = change - (probabilities * change).sum(axis=1, keepdims=True)
        return float((probabilities * np.square(centred)).sum(axis=1).mean())

    def size(self, change: np.ndarray, outputs: np.ndarray) -> float:
        """A logit counts by how much it moves the probabilities, since no label holds back one that is saturated."""
        probabilities = self.probabilities(outputs)
        uncertainty = max((probabilities * (1 - probabilities)).sum(axis=1).mean(), 1e-300)
        return float(np.sqrt(2 * self.curvature(change, outputs) / uncertainty))

    def reported(self, effects: np.ndarray, output: int) -> tuple[np.ndarray, str]:
        return effects[..., output], f"log-odds of {self.name} = {self.classes[output - self.outputs]}"


class Binary(Classification):
    terms = ("logloss", "label", "prediction")

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        return np.pad(outputs, ((0, 0), (1, 0)))

    def from_log_odds(self, logarithms: Tensor) -> Tensor:
        return logarithms.diff()

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs[..., 0], labels, reduction="none")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].sigmoid()

    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        return [Binary.losses(self, outputs, labels), labels, self.predictions(outputs)]


class Multiclass(Classification):
    terms = ("logloss", "correct")

    def from_log_odds(self, logarithms: Tensor) -> Tensor:
        return logarithms - logarithms.mean()

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs.log_softmax(dim=-1).gather(-1, labels.long().unsqueeze(-1))[..., 0]

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        return [Multiclass.losses(self, outputs, labels), (outputs.argmax(dim=1) == labels).double()]

    def centred(self, effects: np.ndarray) -> np.ndarray:
        return effects - effects.mean(axis=-1, keepdims=True)

    def raw_scores(self, contributions: np.ndarray, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row's score is the likeliest class's logit, less the mean of all."""
        likeliest = (base + contributions.sum(axis=1)).argmax(axis=1)
        return self.centred(contributions)[np.arange(len(likeliest)), :, likeliest], self.centred(base)[likeliest]


class Regression(Task):
    """A task whose one output `restore` turns into the target's units."""

    terms: ClassVar[tuple[str, ...]] = ("squared_error", "absolute_error", "label", "squared_label")
    unit = "deviations of the target"

    @property
    def output_unit(self) -> float:
        return self.deviation

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs[..., 0] - self.standardise(labels)).square()

    def derivatives(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs - self.standardise(labels)[:, None], np.ones_like(outputs)

    def prior(self) -> Tensor:
        return torch.zeros(1, dtype=torch.float64)

    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> Tensor:
        return torch.from_numpy(np.average(self.standardise(labels), weights=weights, keepdims=True))

    def output_range(self, labels: np.ndarray) -> np.ndarray:
        """The lowest and the highest output that a model of these labels may give."""
        labels = self.standardise(labels)
        margin = RANGE_MARGIN * np.ptp(labels)
        return np.array([labels.min() - margin, labels.max() + margin])

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.restore(outputs[:, 0])

    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        """Errors and labels are in deviations of the target."""
        errors = (self.predictions(outputs) - labels) / self.deviation
        standardised = (labels - self.mean) / self.deviation
        return [errors.square(), errors.abs(), standardised, standardised.square()]

    def curvature(self, change: np.ndarray, outputs: np.ndarray) -> float:
        _, curvatures = self.derivatives(outputs, np.zeros(len(outputs)))
        return float(curvatures[:, 0] @ np.square(change[:, 0]) / len(outputs))

    def size(self, change: np.ndarray, outputs: np.ndarray) -> float:
        return float(np.sqrt(np.square(change).mean()))

    def reported(self, effects: np.ndarray, output: int) -> tuple[np.ndarray, str]:
        return effects[..., 0] * self.deviation, self.name

    def raw_scores(self, contributions: np.ndarray, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().raw_scores(contributions * self.deviation, self.restore(base))


@dataclass(frozen=True, kw_only=True)
class LogRegression(Regression):
    """The task of a count or a skewed amount. Its predictions are positive."""

    terms = (*Regression.terms, "deviance", "actual", "expected")
    unit = "logarithms of the target"
    output_unit = 1.0
    power: float
    """The variance grows as this power of the mean: 1 is Poisson's loss, 2 the gamma loss, and between is Tweedie's."""

    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        deviances = LogRegression.losses(self, outputs, labels) * self.mean ** (2 - self.power)
        return [*super().row_terms(outputs, labels), deviances, labels, self.predictions(outputs)]

    def standardise(self, values: Any) -> Any:
        """The deviance has no value for a negative label, which new rows may hold."""
        return values.clip(0) / self.mean

    def restore(self, standard: Any) -> Any:
        return self.mean * math.e**standard

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return tweedie_deviance(outputs[..., 0], self.standardise(labels), self.power)

    def derivatives(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curvatures = np.exp((2 - self.power) * outputs)
        return curvatures - self.standardise(labels)[:, None] * np.exp((1 - self.power) * outputs), curvatures

    def best_constant(self, labels: np.ndarray, weights: np.ndarray) -> Tensor:
        return super().best_constant(labels, weights).clamp(min=1e-12).log()

    def output_range(self, labels: np.ndarray) -> np.ndarray:
        return np.array([-UNBOUNDED, np.log(self.standardise(labels).max() * (1 + RANGE_MARGIN))])

    def reported(self, effects: np.ndarray, output: int) -> tuple[np.ndarray, str]:
        return effects[..., 0], f"logarithm of {self.name}"

    def raw_scores(self, contributions: np.ndarray, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return Task.raw_scores(self, contributions, np.log(self.restore(base)))


@dataclass(frozen=True, kw_only=True)
class Quantiles(Regression):
    """Some quantiles of a regression's target. They are sorted, so they never cross."""

    terms = ("covered", "width")
    levels: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return len(self.levels)

    def prior(self) -> Tensor:
        return torch.special.ndtri(torch.tensor(self.levels, dtype=torch.float64))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = self.standardise(labels)[..., None] - outputs
        parts = zip(self.levels, errors.unbind(-1), strict=True)
        return torch.stack([level * error - error.clamp(max=0) for level, error in parts]).sum(dim=0)

    def predictions(self, outputs: Tensor) -> Tensor:
        """(rows, levels). A target that was never negative has no negative quantile."""
        quantiles = self.restore(outputs.sort(dim=1).values)
        return quantiles.clamp(min=0) if self.low is not None and self.low >= 0 else quantiles

    def row_terms(self, outputs: Tensor, labels: Tensor) -> list[Tensor]:
        """A lone quantile covers the labels below it, and has no width."""
        quantiles = self.predictions(outputs)
        low = quantiles[:, 0] if self.outputs > 1 else -torch.inf
        return [((low <= labels) & (labels <= quantiles[:, -1])).double(), quantiles[:, -1] - low]


def tweedie_deviance(log_means: Tensor, labels: Tensor, power: float) -> Tensor:
    """2 * the integral from the mean to the label of (label - t) / t^power dt. It is 0 where they are equal."""
    log_labels = labels.clamp(min=SMALLEST_LABEL).log()

    def integral(exponent: float) -> Tensor:
        """The integral of t^(exponent - 1), from the mean to the label."""
        if exponent == 0:
            return log_labels - log_means
        return ((exponent * log_labels).exp() - (exponent * log_means).exp()) / exponent

    return 2 * (labels * integral(1 - power) - integral(2 - power))


def task_of(target: Target, power: float = 0.0) -> Task:
    """The usual task of a target, unless it is a task already. power: Tweedie's, or 0."""
    if isinstance(target, Task):
        return target
    if power and target.task == "regression":
        return LogRegression.of(target, power=power)
    kinds: dict[str, type[Task]] = {"binary": Binary, "multiclass": Multiclass, "regression": Regression}
    return kinds[target.task].of(target)
