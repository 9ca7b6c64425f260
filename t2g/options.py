"""Options of the model and its optimisation, and the defaults that follow a table's size."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from data_pipeline.dataset.schema import OFFSET_FORMS, Schema, Target
from data_pipeline.errors import InputError
from data_pipeline.options import AggregateOptions, SeedOptions, as_tuple, flag, option
from t2g.own_models import is_own_model

BASELINES = ("afm", "cin", "dcn-v2", "deep-crossing", "deepfm", "fi-gnn", "fixed-gnn", "fm", "lr", "mlp", "nfm")
"""The baselines stay as their papers have them. Any other network gets the scan, the crosses and the blend."""
MODELS = (*BASELINES, "table2graph")
"""Each model has a class in `t2g.model.zoo.NETWORKS`."""
NARROW_FEATURES = 64
MAX_FREE_FEATURES = 500
MAX_FUSED_FEATURES = 2000
SETTLING_COLUMN_STEPS = 12_800
"""A dense step costs the square of the columns, so a wider table settles sooner."""
HUGE_ROWS = 1_000_000
FULL_RATE_ROWS = 1_600_000
"""From here on the default batch is the largest."""
LARGE_ROWS = 200_000
SMALL_ROWS = 25_000
RETRAINING_SLOWDOWN = 10
"""A warm start slows Adam by this factor. The table needs none: Adagrad's sums already slow the well-known rows."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(AggregateOptions, SeedOptions):
    """Options of a network and its optimisation. See docs/model.md."""

    model: str = option("table2graph", "the model to train", choices=MODELS, also=is_own_model)
    width: int | None = option(None, "numbers in a node (default: 16; 8 past 2,000 columns)", least=1, most=1024)
    layers: int = option(2, "graph convolutions, or a baseline's crossing layers", least=1, most=16)
    hidden: int | None = option(
        None, "units in two hidden layers beside the head (default: 128 to 32, by the table's size)", least=0, most=4096
    )
    frequencies: int | None = option(
        None,
        "frequencies in a periodic embedding of each number, in place of --knots (default: 16 with --knots 0)",
        least=0,
        most=256,
    )
    knots: int | None = option(
        None,
        "intervals in each number's piecewise-linear embedding (default: 64 or 32; none past 500 columns)",
        least=0,
        most=256,
    )
    scan: bool = option(True, "start the graph and the embeddings from a scan of all pairs of columns")
    crosses: int = option(10, "most crosses that are searched for; 0 turns the search off", least=0, most=64)
    cross: tuple[str, ...] = option((), "a node for the cells of two or three columns (repeatable)", whole="A:B")
    blend: bool = option(True, "blend a small table's predictions with those of an additive model")
    extrapolate: bool = option(False, "let numbers and predictions go beyond their range in the training rows")
    graph: Literal["auto", "free", "factorized"] = option(
        "auto", f"factorized is the paper's equation 1; auto is free up to {MAX_FREE_FEATURES} columns"
    )
    self_loops: bool = option(True, "use A + I in equation 2; the paper uses A")
    reward: Literal["sampled", "paper"] = option("sampled", "paper: the reinforcement term as printed")
    lambda1: float | None = option(
        None, "weight of the reinforcement term (default: 0.01, less for a large table)", least=0
    )
    lambda2: float | None = option(
        None, "weight of the graph's logarithmic regulariser (default: 0.003, less for a large table)", least=0
    )
    lambda3: float | None = option(
        None, "weight of the graph's squared norm (default: 0.001, less for a large table)", least=0
    )
    graphs: int = option(4, "graphs sampled in each step; 0 turns sampling and the reward off", least=0, most=64)
    edges: int = option(
        3, "edges that are sampled for each column, and that it keeps when the graph settles", least=1, most=1000
    )
    settle_steps: int | None = option(
        None,
        "steps until the graph is sparse; 0 keeps it dense (default: 100 at most; 0 for a small, narrow table)",
        least=0,
    )
    graph_interval: int | None = option(
        None,
        "the graph's gradient is taken from every Nth tile of 32 rows (default: 4 from a million rows, else 1)",
        least=1,
        most=64,
    )
    learning_rate: float | None = option(
        None,
        "Adam's initial learning rate, which decays along a cosine (default: 0.01; less for a large table)",
        least=0,
    )
    embedding_learning_rate: float | None = option(
        None,
        "Adagrad's initial learning rate, for the embedding table (default: 0.05 to 0.2, by the table's size)",
        least=0,
    )
    value_dropout: float = option(
        10.0, "K: in training, a value that n rows hold counts as unseen with chance K / (K + n)", least=0
    )
    class_weight: tuple[str, ...] = option((), "balanced, or LABEL=WEIGHT,...; probabilities stay calibrated")
    negative_rate: float | None = option(
        None, "train on this share of the negative rows; probabilities stay calibrated", least=1e-6, most=1
    )
    regression_loss: str = option(
        "auto",
        "auto is poisson for counts, gamma or tweedie for skewed amounts, and otherwise squared",
        choices=("auto", "squared", "poisson", "tweedie", "gamma"),
    )
    tweedie_power: float = option(1.5, "for tweedie: from Poisson's 1 to gamma's 2", least=1.01, most=1.99)
    increasing: tuple[str, ...] = option((), "numeric columns with which the prediction never falls")
    decreasing: tuple[str, ...] = option((), "numeric columns with which the prediction never rises")
    quantiles: tuple[float, ...] = option((), "for a regression, also predict these quantiles, such as 0.1,0.9")
    precision: Literal["auto", "32", "bf16"] = option("auto", "auto takes bf16 for large tables where it is faster")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("class_weight", "cross", "aggregate", "increasing", "decreasing"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        object.__setattr__(self, "quantiles", tuple(sorted(set(map(float, as_tuple(self.quantiles))))))
        if not all(0 < level < 1 for level in self.quantiles):
            raise InputError("--quantiles takes numbers between 0 and 1, such as 0.1,0.9.")
        if self.frequencies and self.knots:
            raise InputError("--frequencies and --knots are two ways to embed a number. Give one of them.")

    def discovers(self, target: Target) -> bool:
        """Whether anything is worked out from a sample of the rows before the first step."""
        bounds_outputs = target.task == "regression" and not self.extrapolate
        adds_nodes = self.crosses or self.cross or self.aggregates or self.aggregate
        return bool(self.scan or adds_nodes or self.blend or self.knots or bounds_outputs)

    def monotone_features(self, schema: Schema) -> dict[int, int]:
        """The position of each monotone feature, with 1 if the prediction rises with it and -1 if it falls."""
        signs: dict[int, int] = {}
        for name, sign in (("increasing", 1), ("decreasing", -1)):
            for column in getattr(self, name):
                position = schema.numeric_column(column, flag(name))
                if signs.setdefault(position, sign) != sign:
                    raise InputError(f"column {column!r} cannot be both --increasing and --decreasing.")
        return dict(sorted(signs.items()))

    def direct_features(self, schema: Schema) -> list[int]:
        """The features that only their own term of the output may see: monotone ones, and offsets."""
        offsets = [i for i, feature in enumerate(schema.features) if feature.form in OFFSET_FORMS]
        return [*self.monotone_features(schema), *offsets]

    @property
    def power(self) -> float:
        """The power of the mean with which the regression loss takes a label's variance to grow."""
        return {"poisson": 1.0, "tweedie": self.tweedie_power, "gamma": 2.0}.get(self.regression_loss, 0.0)

    def slowed(self, factor: float) -> "ModelOptions":
        assert self.learning_rate is not None
        return replace(self, learning_rate=self.learning_rate / factor)

    def for_table(self, rows: int, features: int) -> "ModelOptions":
        """These options, with every default that follows the table decided."""
        is_wide = features > MAX_FREE_FEATURES
        is_narrow = features <= NARROW_FEATURES
        is_large = rows >= LARGE_ROWS
        # The evidence for an edge grows as the root of the rows, so what holds the graph back fades in step.
        fade = min(1.0, SMALL_ROWS / rows) ** 0.5
        defaults: dict[str, Any] = {
            "lambda1": _two_digits(0.01 * fade),
            "lambda2": _two_digits(0.003 * fade),
            "lambda3": _two_digits(0.001 * fade),
            "embedding_learning_rate": _two_digits(min(0.2, 0.05 / fade)),
            "graph_interval": 4 if rows >= HUGE_ROWS else 1,
            "learning_rate": _two_digits(0.01 * min(1.0, rows / FULL_RATE_ROWS) ** 0.5) if is_large else 0.01,
            "settle_steps": 0 if is_narrow and not is_large else min(100, max(20, SETTLING_COLUMN_STEPS // features)),
            "aggregates": 0 if self.model in BASELINES else 10,
            "width": 16 if features <= MAX_FUSED_FEATURES else 8,
            "hidden": 0 if is_wide else 32 if rows >= HUGE_ROWS else 64 if is_large else 128,
            "frequencies": 16 if self.knots == 0 and not (is_wide or is_large) else 0,
            "knots": 0 if is_wide or self.frequencies is not None else 64 if is_narrow else 32,
        }
        decided = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if self.graph == "auto":
            decided["graph"] = "factorized" if is_wide else "free"
        if is_large:
            decided["blend"] = False
        if self.model in BASELINES:
            decided |= {"scan": False, "crosses": 0, "aggregates": 0, "blend": False}
        return replace(self, **decided)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
