"""Options of the model and its optimisation, and the defaults that follow a table's size."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from data_pipeline.options import SeedOptions, option

MOST_FREE_FEATURES = 500
LARGE_ROWS = 200_000
SMALL_ROWS = 25_000


@dataclass(frozen=True, kw_only=True)
class ModelOptions(SeedOptions):
    """See docs/model.md."""

    model: Literal["table2graph"] = option("table2graph", "the model to train")
    width: int | None = option(None, "numbers in a node (default: 8 to 32, by the table's size)", least=1, most=1024)
    layers: int = option(2, "graph convolutions", least=1, most=16)
    graph: Literal["auto", "free", "factorized"] = option(
        "auto", f"factorized is the paper's equation 1; auto is free up to {MOST_FREE_FEATURES} columns"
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
    links: int = option(3, "links sampled for each column", least=1, most=1000)
    learning_rate: float = option(0.01, "Adam's first rate, which then decays along a cosine", least=0)
    embedding_learning_rate: float | None = option(
        None, "Adagrad's first rate, for the embedding table (default: 0.05 to 0.2, by the table's size)", least=0
    )
    value_dropout: float = option(
        10.0, "K: in training, a value that n rows hold counts as unseen with chance K / (K + n)", least=0
    )
    precision: Literal["auto", "32", "bf16"] = option("auto", "auto takes bf16 for large tables where it is faster")

    def for_table(self, rows: int, features: int) -> "ModelOptions":
        """These options, with every default that follows the table decided."""
        wide = features > MOST_FREE_FEATURES
        # The evidence for a link grows as the root of the rows, so what holds the graph back fades in step.
        fade = min(1.0, SMALL_ROWS / rows) ** 0.5
        weights = {"lambda1": 0.01 * fade, "lambda2": 0.003 * fade, "lambda3": 0.001 * fade}
        weights["embedding_learning_rate"] = min(0.2, 0.05 / fade)
        defaults: dict[str, Any] = {name: float(f"{value:.2g}") for name, value in weights.items()}
        defaults["width"] = 8 if wide else 16 if rows >= LARGE_ROWS else 32
        return replace(
            self,
            graph=self.graph if self.graph != "auto" else "factorized" if wide else "free",
            **{name: value for name, value in defaults.items() if getattr(self, name) is None},
        )
