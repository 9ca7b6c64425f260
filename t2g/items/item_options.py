"""Options of the item models. Those that tables have too take their help from there."""

from dataclasses import dataclass
from typing import Literal

from data_pipeline.options import SeedOptions, option

ITEM_MODELS = ("fism", "nais")


@dataclass(frozen=True, kw_only=True)
class ItemOptions(SeedOptions):
    """Options of FISM, NAIS and their item graph. See docs/items.md."""

    model: str = option("fism", "the model to train", choices=ITEM_MODELS)
    item_graph: Literal["none", "fixed", "fi-gnn", "table2graph"] = option("table2graph", "the graph over the items")
    width: int = option(128, "numbers in an item's vector", least=1, most=1024)
    weight_decay: float = option(0.3, "AdamW's decay of the items' vectors", least=0)
    negative_weight: float = option(16.0, "what a user's unseen items weigh together, for each chosen one", least=1e-3)
    history_power: float = option(0.5, "a history of n items is summed and divided by n to this power", least=0, most=1)
    targets: int = option(4096, "items scored in a step; past this they are sampled", least=2, most=1 << 16)
    attention_targets: int = option(512, "nais: the same, once its attention is on", least=2, most=1 << 16)
    pretraining: float = option(0.8, "nais: the share of the steps that it takes as FISM", least=0, most=1)
    precision: Literal["auto", "32"] = option("auto", "32 sums in float64, as auto does for few items")
    lambda1: float = option(0.01, "weight of the reinforcement term", least=0)
    lambda2: float = option(0.0, "weight of the graph's logarithmic regulariser", least=0)
    lambda3: float = option(0.0001, "weight of the graph's squared norm", least=0)
    graphs: int = option(1, "graphs sampled in each step", least=0, most=64)
    edges: int = option(3, "edges sampled for each item", least=1, most=1000)
    learning_rate: float = option(0.01, "Adam's initial learning rate, for the graph and the attention", least=0)
    embedding_learning_rate: float = option(0.005, "AdamW's initial learning rate, for the items' vectors", least=0)
