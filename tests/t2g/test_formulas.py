"""Each of the paper's formulas against a plain version of it."""

import pytest
import torch

from data_pipeline.dataset.loader import BatchLoader
from t2g.graph import FactorizedGraph, log_adjacency
from t2g.kernels.reference import accumulate_gradients
from t2g.learner import TrainingLoss
from t2g.model.zoo import build_network
from t2g.objective import sparsity_loss
from t2g.options import ModelOptions
from t2g.reward import (
    SAMPLED_LOSS_WEIGHT,
    RunningReward,
    plan_probes,
    reinforcement_loss,
    relative_rewards,
    sample_edges,
    sampled_adjacency,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_network(schema, **options):
    network = build_network(schema, ModelOptions(width=6, graph="free", **options))
    with torch.no_grad():
        network.embedding.table.normal_(std=0.3)
        network.links.scores.normal_()
    return network


def plain_output(network, table, adjacency, codes, numbers):
    """Equation 2 and the head for one row."""
    values = torch.zeros(len(codes), 1, dtype=torch.float64)
    values[network.schema.numeric, 0] = numbers.double()
    embedding = network.embedding
    first = nodes = table[(codes + embedding.starts).long()] + values * embedding.slope[:, 0] + embedding.offset[:, 0]
    for weights in network.layers:
        nodes = first + torch.relu(adjacency @ nodes @ weights)
    return nodes.flatten() @ network.head.weight * network.head.scale + network.bias


def test_equation_1():
    scores = FactorizedGraph(5, 4, self_loops=False)
    expected = torch.softmax(torch.relu(scores.columns @ scores.left) @ torch.relu(scores.columns @ scores.right).T, 1)
    torch.testing.assert_close(log_adjacency(scores(), without_diagonal=False).exp(), expected)


@pytest.mark.parametrize("self_loops", [True, False])
def test_the_tiled_network_is_equation_2_row_by_row(mixed_dataset, self_loops):
    network = random_network(mixed_dataset.schema, self_loops=self_loops, layers=3)
    batch = next(iter(BatchLoader(mixed_dataset, "train", 45)))
    adjacency = network.log_adjacency().exp()
    torch.testing.assert_close(adjacency.sum(dim=1), torch.ones(4, dtype=torch.float64))
    assert adjacency.diagonal().any() != self_loops
    graph, table = adjacency + self_loops * torch.eye(4), network.embedding.table.double()
    expected = torch.stack([plain_output(network, table, graph, *row) for row in zip(*batch[:2], strict=True)])
    torch.testing.assert_close(network(batch.codes, batch.numbers), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("workers", [1, 3, 5])
def test_the_workers_shares_add_up_to_the_gradient_of_the_plain_loss(mixed_dataset, workers, dtype, tolerance):
    network, size = random_network(mixed_dataset.schema), 110
    graph = network.with_loops(network.log_adjacency().exp().detach()).requires_grad_()
    probes, edges = plan_probes(size, 2), torch.randint(4, (2, 4, 3))
    dense = [
        graph,
        network.layers,
        network.head.weight,
        network.bias,
        network.embedding.slope,
        network.embedding.offset,
    ]

    whole, table = (
        next(iter(BatchLoader(mixed_dataset, "train", size))),
        network.embedding.table.double().requires_grad_(),
    )

    def mean_loss(adjacency, rows):
        logits = torch.cat([plain_output(network, table, adjacency, whole.codes[i], whole.numbers[i]) for i in rows])
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, whole.target[list(rows)])

    graph_rows, sampled = [range(64), range(64, size)], network.with_loops(sampled_adjacency(edges, torch.float64))
    on_sampled = torch.stack([mean_loss(*each) for each in zip(sampled, graph_rows, strict=True)])
    on_dense = torch.stack([mean_loss(graph, rows) for rows in graph_rows])
    loss = mean_loss(graph, range(size))
    expected = torch.autograd.grad(loss + SAMPLED_LOSS_WEIGHT * on_sampled.mean(), [*dense, table])

    batches = [next(iter(BatchLoader(mixed_dataset, "train", size, rank=i, workers=workers))) for i in range(workers)]
    plain = TrainingLoss(network)
    shares = [accumulate_gradients(network, plain, batch, graph, edges, probes, dtype) for batch in batches]
    table_gradient = torch.zeros_like(table)
    for share in shares:
        table_gradient.index_add_(0, share.touched[0].rows, share.touched[0].values.double())
    for found, wanted in zip([*(each.grad for each in dense), table_gradient], expected, strict=True):
        assert (found / size - wanted).norm() < tolerance * wanted.norm()
    assert sum(share.loss for share in shares) / size == pytest.approx(loss.item(), rel=tolerance)
    rewards = relative_rewards(*sum(share.probe_losses for share in shares))
    torch.testing.assert_close(rewards, (on_dense / on_sampled).log(), atol=tolerance, rtol=0)


def test_equation_4_draws_edges_with_their_weights_as_chances():
    adjacency = log_adjacency(torch.randn(5, 5, dtype=torch.float64), without_diagonal=True).exp()
    edges = sample_edges(adjacency, torch.rand(5, 40_000, dtype=torch.float64))
    drawn = sampled_adjacency(edges[None], torch.float64)[0]
    torch.testing.assert_close(drawn, adjacency, atol=0.01, rtol=0)
    assert not drawn.diagonal().any()


def test_equation_5():
    logs, edges, advantages = torch.randn(4, 4).log_softmax(1), torch.randint(4, (3, 4, 2)), torch.randn(3)
    expected = -sum(advantages[g] * logs[i, j] for g in range(3) for i in range(4) for j in edges[g, i]) / 3
    torch.testing.assert_close(reinforcement_loss(logs, edges, advantages), expected)


def test_equation_6():
    logs = log_adjacency(torch.randn(6, 6, dtype=torch.float64), without_diagonal=True)
    weights = logs.exp()[~torch.eye(6, dtype=torch.bool)]
    expected = -0.3 / 6 * (weights * weights).log().sum() + 0.7 / 6 * torch.linalg.matrix_norm(logs.exp()) ** 2
    torch.testing.assert_close(sparsity_loss(logs, 0.3, 0.7), expected)


def test_the_reward_alone_finds_the_edge_that_earns_it():
    scores, running = torch.zeros(5, 5, dtype=torch.float64, requires_grad=True), RunningReward()
    optimizer = torch.optim.Adam([scores], 0.05)
    for _ in range(200):
        logs = log_adjacency(scores, without_diagonal=True)
        edges = sample_edges(logs.detach().exp(), torch.rand(5, 8, dtype=torch.float64)).view(5, 4, 2).transpose(0, 1)
        advantages = running.advantages((edges[:, 0] == 3).double().mean(dim=1), standardise=True)
        optimizer.zero_grad()
        reinforcement_loss(logs, edges, advantages).backward()
        optimizer.step()
    assert log_adjacency(scores, without_diagonal=True)[0, 3].exp() > 0.9


def test_the_reward_average_is_a_mean_at_first_and_then_decays():
    rewards, running, expected = torch.randn(60, 4, dtype=torch.float64), RunningReward(), 0.0
    for step, each in enumerate(rewards, 1):
        advantages = running.advantages(each, standardise=False)
        torch.testing.assert_close(advantages, each - (expected if step > 1 else each.mean()))
        expected = rewards[:step].mean() if step <= 20 else 0.95 * expected + 0.05 * each.mean()
        torch.testing.assert_close(running.average, expected)


@pytest.mark.parametrize("rows", [1, 31, 33, 100, 256, 4096, 4097])
def test_each_sampled_graph_has_rows_of_its_own(rows):
    probes = plan_probes(rows, 4)
    assert len(set(probes.tile)) == len(probes.tile) and probes.tile.max() * 32 < rows
    assert (probes.rows > 0).all() and probes.rows.sum() == min(rows, 256)
