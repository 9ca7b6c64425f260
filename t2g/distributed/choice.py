"""Which store holds a run's embedding table."""

from torch import Tensor

from t2g.distributed.replicated import ReplicatedStore
from t2g.distributed.store import EmbeddingStore, LocalStore
from t2g.distributed.transports import Transport


def choose_store(table: Tensor, world_size: int, transport: Transport) -> EmbeddingStore:
    if world_size == 1:
        return LocalStore(table)
    return ReplicatedStore(table, world_size, transport)
