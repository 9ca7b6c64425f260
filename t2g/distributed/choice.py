"""Which store holds a run's embedding table."""

from torch import Tensor

from t2g.distributed.replicated import ReplicatedStore
from t2g.distributed.store import EmbeddingStore, LocalStore
from t2g.distributed.transports import Transport

LARGEST_REPLICATED_BYTES = 1 << 30
MAX_REPLICAS_OVER_A_NETWORK = 4
"""With more, a replicated table moves more bytes in a step than a sharded one. See docs/benchmarks.md."""


def choose_embeddings(asked: str, rows: int, width: int, world_size: int, nodes: int) -> tuple[str, str]:
    """'replicated' or 'sharded', and why. asked: as `--embeddings`. rows, width: of the table."""
    table_bytes = 4 * rows * (width + 2)
    size = f"its {rows:,} rows take {table_bytes / 1e6:,.0f} MB"
    if world_size == 1:
        return "replicated", "there is one worker"
    if asked != "auto":
        return asked, f"--embeddings says so, and {size}"
    if table_bytes > LARGEST_REPLICATED_BYTES:
        return "sharded", size
    if nodes > 1 and world_size > MAX_REPLICAS_OVER_A_NETWORK:
        return "sharded", f"{world_size} workers on {nodes} nodes then exchange less"
    return "replicated", f"{size}, and the workers are few or on one node"


def store_of_whole_table(table: Tensor, world_size: int, transport: Transport) -> EmbeddingStore:
    if world_size == 1:
        return LocalStore(table)
    return ReplicatedStore(table, world_size, transport)
