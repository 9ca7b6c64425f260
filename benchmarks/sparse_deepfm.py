"""DeepFM with sparse embedding updates, as a careful PyTorch user would write it. It needs torch and nothing else."""

from collections.abc import Callable, Sequence
from time import perf_counter

import torch
from torch import Tensor, nn

WIDTH = 16
HIDDEN = 256
WARM_UP_STEPS = 5
EMBEDDING_RATE = 0.05


class DeepFM(nn.Module):
    """A linear term, a factorization machine and one hidden layer, all on the same embeddings."""

    def __init__(self, embed: Callable[[Tensor], Tensor], columns: int) -> None:
        """embed: from codes (rows, columns) to vectors (rows, columns, WIDTH)."""
        super().__init__()
        self.embed = embed
        self.linear = nn.Linear(columns * WIDTH, 1)
        self.deep = nn.Sequential(nn.Linear(columns * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, codes: Tensor) -> Tensor:
        vectors = self.embed(codes)
        joined = vectors.flatten(1)
        pairs = (vectors.sum(dim=1).square().sum(dim=1) - joined.square().sum(dim=1)) / 2
        return pairs + (self.linear(joined) + self.deep(joined))[:, 0]

    def dense_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([*self.linear.parameters(), *self.deep.parameters()], fused=True)


class SparseTable(nn.Module):
    """One `nn.Embedding` for all columns, whose gradient holds only the rows of the batch."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("starts", torch.tensor([0, *sizes[:-1]]).cumsum(0))
        self.table = nn.Embedding(sum(sizes), WIDTH, sparse=True)
        nn.init.normal_(self.table.weight, std=0.01)

    def forward(self, codes: Tensor) -> Tensor:
        return self.table(codes + self.starts)


def sparse_deepfm(sizes: Sequence[int], device: str = "cpu") -> tuple[DeepFM, list[torch.optim.Optimizer]]:
    """The model and its optimisers: Adagrad for the table, and Adam for the rest. sizes: each column's codes."""
    table = SparseTable(sizes)
    model = DeepFM(table, len(sizes)).to(device)
    return model, [model.dense_optimizer(), torch.optim.Adagrad(table.parameters(), lr=EMBEDDING_RATE)]


def rows_per_second(
    model: DeepFM, optimizers: Sequence[torch.optim.Optimizer], batches: Sequence[tuple[Tensor, Tensor]]
) -> float:
    """Train on batches of codes and float32 labels that are on the model's device. The first few go untimed."""

    def train(some: Sequence[tuple[Tensor, Tensor]]) -> float:
        for codes, labels in some:
            loss = nn.functional.binary_cross_entropy_with_logits(model(codes), labels)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if not loss.isfinite():  # which also waits for a GPU
            raise FloatingPointError("DeepFM's loss is not finite.")
        return perf_counter()

    start = train(batches[:WARM_UP_STEPS])
    timed = batches[WARM_UP_STEPS:]
    return sum(len(labels) for _, labels in timed) / (train(timed) - start)
