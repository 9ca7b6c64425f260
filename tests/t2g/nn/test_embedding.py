"""The embedding table's update, and the dropout of rare values."""

import numpy as np
import pytest
import torch

from data_pipeline.dataset.schema import RARE
from t2g.nn.embedding import drop_values
from t2g.nn.sparse import PRIOR_SQUARES, RowAdagrad, RowGradients


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("padded", [False, True])
def test_row_adagrad_is_its_dense_formula_and_leaves_other_rows_untouched(padded):
    table = torch.randn(50, 3)
    start, expected, squares = table.clone(), table.clone(), torch.full((50, 1), PRIOR_SQUARES)
    optimizer = RowAdagrad(table, 0.1)
    optimizer.padded = padded
    for _ in range(5):
        rows, values = torch.randint(20, (30,), dtype=torch.int32), torch.randn(30, 3)
        optimizer.gradients = [RowGradients(rows, values) if padded else RowGradients(rows, values).summed()]
        optimizer.step()
        gradient = torch.zeros(50, 3).index_add_(0, rows, values)
        squares += gradient.square().mean(dim=1, keepdim=True)
        expected -= 0.1 * gradient / squares.sqrt()
    torch.testing.assert_close(table, expected)
    assert torch.equal(table[20:], start[20:])


def test_rare_values_are_dropped_often_and_shared_codes_never():
    counts = torch.tensor([2, 10, 1000, np.inf]).expand(20_000, 4)
    dropped = drop_values(torch.full((20_000, 4), 7), counts, torch.rand(20_000, 4), 10.0) == RARE
    torch.testing.assert_close(dropped.float().mean(dim=0), 10 / (10 + counts[0]), atol=0.01, rtol=0)
    assert not dropped[:, 3].any()
