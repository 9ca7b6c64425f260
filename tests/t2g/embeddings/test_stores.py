"""The embedding stores, with threads for workers. The tests of `t2g train` run them in real process groups."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.distributed as dist

from t2g.embeddings.replicated import ReplicatedStore
from t2g.embeddings.row_optimizers import RowAdagrad, RowGradients
from t2g.embeddings.store import EmbeddingStore
from t2g.embeddings.transports import Transport

WORLD_SIZE = 3


class ThreadTransport:
    def __init__(self, rank, messages, barrier):
        self.rank = rank
        self.messages = messages
        self.barrier = barrier

    def all_gather(self, size, device, write):
        self.messages[self.rank] = torch.zeros(size, dtype=torch.int32)
        write(self.messages[self.rank])
        self.barrier.wait()
        received = list(self.messages)
        self.barrier.wait()
        return received


def take_step(store, loss, gradients, most_entries):
    total = torch.tensor(loss, dtype=torch.float64)
    store.update(store.exchange([total], gradients, most_entries))
    return float(total)


@pytest.mark.parametrize(("most_entries", "collectives"), [(None, 6), (200, 4)])
def test_every_replica_ends_with_the_table_of_one_process(most_entries, collectives):
    """Without a bound, the first step and the third outgrow the messages and are sent again."""
    messages = [None] * WORLD_SIZE
    barrier = Barrier(WORLD_SIZE, timeout=60)
    local = EmbeddingStore(torch.zeros(50, 4))
    replicas = [
        ReplicatedStore(torch.zeros(50, 4), rank, WORLD_SIZE, ThreadTransport(rank, messages, barrier))
        for rank in range(WORLD_SIZE)
    ]
    for store in (local, *replicas):
        store.optimizer = RowAdagrad(store.table, 0.1)

    random = torch.Generator().manual_seed(0)
    for counts in ([10, 9, 0], [11, 3, 7], [5, 200, 5], [0, 0, 0]):
        gradients = [
            RowGradients(torch.randint(50, [count], generator=random).int(), torch.randn(count, 4, generator=random))
            for count in counts
        ]
        take_step(local, 6.0, gradients, most_entries)
        with ThreadPoolExecutor(WORLD_SIZE) as pool:
            steps = [
                pool.submit(take_step, store, rank + 1.0, [gradients[rank]], most_entries)
                for rank, store in enumerate(replicas)
            ]
        assert [step.result() for step in steps] == [6.0] * WORLD_SIZE

    assert local.table.any() and not local.traffic["collectives"]
    for store in replicas:
        assert torch.equal(store.table, local.table)
        assert (store.traffic["steps"], store.traffic["collectives"]) == (4, collectives)


def test_bf16_gradients_of_an_odd_width_pass_through_the_process_group(monkeypatch):
    """Their messages have an odd length, and each one's totals must still be aligned for float64."""
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_gather", lambda received, own: [each.copy_(own) for each in received])
    store = ReplicatedStore(torch.zeros(50, 5), 0, 2, Transport())
    total = torch.tensor(1.5, dtype=torch.float64)
    gradients = RowGradients(torch.arange(32).int(), torch.ones(32, 5, dtype=torch.bfloat16))
    received = store.exchange([total], [gradients], most_entries=32)
    assert total == 3 and [float(each.values.sum()) for each in received] == [160, 160]
