"""The interface of an embedding table in training, and the table of one process."""

from abc import ABC, abstractmethod
from collections import Counter

from torch import Tensor

from t2g.nn.sparse import RowGradients, RowOptimizer


class EmbeddingStore(ABC):
    """Holds a worker's rows of the table, exchanges their gradients with the other workers, and updates them.

    All workers call `fetch`, an exchange and `update` together, once in a step.
    """

    world_size: int
    optimizer: RowOptimizer
    """Of `table`. The learner sets it when training starts."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        """The rows that this worker holds."""
        self.traffic = Counter[str]()
        """The `steps` that have exchanged anything, their `collectives`, and the `bytes` that this worker received."""

    def fetch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors (n, d) that include those of `rows`, and the place of each of `rows` among them.

        A store that holds every row has nothing to fetch.
        """
        return self.table, rows

    @abstractmethod
    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        """Returns all workers' gradients of the rows that this worker holds.

        totals: float64 losses and dense gradients, which are summed over the workers in place. They travel with the
            rows, so that a step needs only one collective.
        most_entries: a bound on any worker's number of gradients. With it the host never waits for the device, and the
            result is padded with zeros.
        """

    @abstractmethod
    def exchange_packed(self, own: Tensor, received: Tensor) -> None:
        """The same for kernels that pack their own message. Fills in `received`, (world size, bytes in `own`)."""

    def update(self, gradients: list[RowGradients]) -> None:
        """Apply what `exchange` returned."""
        self.optimizer.gradients = gradients
        self.optimizer.step()


class LocalStore(EmbeddingStore):
    """One process holds the table, and exchanges nothing."""

    world_size = 1

    def exchange(
        self, totals: list[Tensor], gradients: list[RowGradients], most_entries: int | None = None
    ) -> list[RowGradients]:
        return gradients

    def exchange_packed(self, own: Tensor, received: Tensor) -> None:
        """With one worker, `received` is a view of `own`."""
