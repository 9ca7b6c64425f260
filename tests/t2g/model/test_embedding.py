"""The embedding table's update, and the dropout of rare values."""

import numpy as np
import pytest
import torch

from data_pipeline.dataset.schema import Feature, Schema, Target
from t2g.embeddings.row_optimizers import PRIOR_SQUARES, RowAdagrad, RowGradients
from t2g.model.embedding import ColumnEmbedding, drop_chances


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


def test_a_list_adds_the_sum_of_its_values_over_the_root_of_their_number():
    features = (Feature("tags", "tags", "list", values=4, length=3), Feature("city", "city", "text", values=2))
    embedding = ColumnEmbedding(Schema(features, Target("y", "regression")), width=5, frequencies=0)
    embedding.hold_table()
    table = embedding.table.data.normal_()
    codes = torch.tensor([[7, 2, 3, 5, 0], [0, 3, 0, 0, 0]])
    rows, numbers = embedding.tiles(codes, torch.empty(2, 0))
    nodes = (embedding(embedding.look_up(rows, torch.float32), numbers)[0] - embedding.offset).float()
    torch.testing.assert_close(nodes[0, :2], torch.stack([table[7] + (table[3] + table[5]) / 2**0.5, table[0]]))
    torch.testing.assert_close(nodes[1, :2], table[[11, 12]])


def test_rare_values_are_dropped_often_and_shared_codes_never():
    counts = torch.tensor([2, 10, 1000, np.inf]).expand(20_000, 4)
    dropped = torch.rand(20_000, 4) < drop_chances(counts, 10.0)
    torch.testing.assert_close(dropped.float().mean(dim=0), 10 / (10 + counts[0]), atol=0.01, rtol=0)
    assert not dropped[:, 3].any()
