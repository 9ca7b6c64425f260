"""`RowAdagrad` through the kernels, for a sharded table, whose gradients have no fixed number."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from t2g.backends.triton.kernels import optimizers
from t2g.backends.triton.launching import Launch
from t2g.nn.sparse import RowAdagrad, RowGradients


def row_launches(arguments: dict[str, Any], workers: int) -> list[Launch]:
    """They apply the gradients in so many messages to the table."""
    blocks = (cdiv(arguments["own_entries"], arguments["ENTRY_BLOCK"]), workers)
    kernels = (optimizers.elect_leaders, optimizers.add_to_leaders, optimizers.update_rows)
    return [Launch(kernel, blocks, arguments) for kernel in kernels]


class KernelAdagrad(RowAdagrad):
    """It rounds as the step of a replicated table does. The rate is that of the step's plan."""

    arguments: dict[str, Any]
    """Those of the `KernelStep`."""

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        rows, values = RowGradients.joined(parts)
        values = pad(values, (0, self.arguments["PADDED_WIDTH"] - values.shape[1]))
        message = {
            "table": table,
            "all_rows": rows,
            "all_values": values,
            "own_entries": len(rows),
            "leader_sums": self.arguments["leader_sums"].new_zeros(values.shape),
        }
        for launch in row_launches(self.arguments | message, workers=1):
            launch()
