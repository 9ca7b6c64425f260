"""Every back end's step against autograd on equation 7, with the network written out in float64."""

from dataclasses import replace

import pytest
import torch

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.fused_step import FusedBackend
from t2g.kernels.gpu.replayed_step import TritonBackend
from t2g.kernels.reference import TorchBackend
from t2g.objective import USUAL_LOSS, objective, sparsity_loss
from t2g.options import ModelOptions
from t2g.reward import RunningReward, plan_probes, printed_reward, relative_rewards, sampled_adjacency
from tests.kernels.problems import HAS_GPU, assert_close, problem

BACKENDS = {
    "torch": TorchBackend,
    "fused": FusedBackend,
    "triton": TritonBackend,
}
OPTIONS = {"lambda1": 0.5, "lambda2": 0.02, "lambda3": 0.3, "graphs": 2, "value_dropout": 0, "settle_steps": 0}
TOLERANCE = 5e-3 if HAS_GPU else 1e-4


def weighted_losses(network, table, adjacency, batch):
    """Equations 2 and 3 for each row, (rows,)."""
    embedding = network.embedding
    numbers = table.new_zeros(batch.codes.shape)
    numbers[:, network.schema.numeric] = batch.numbers.double()
    first = table[batch.codes + embedding.starts] + numbers[..., None] * embedding.slope[:, 0] + embedding.offset[:, 0]
    nodes = first
    for weights in network.layers:
        nodes = first + torch.relu(network.with_loops(adjacency) @ nodes @ weights)
    outputs = nodes.flatten(1) @ network.head.weight * network.head.scale + network.bias
    target = network.schema.target
    return target.losses(outputs, batch.target) * batch.weight[:, 0] / target.mean_weight


def gradients_of_the_objective(learner, batch):
    """Returns the task's loss too."""
    network = learner.network
    table = network.embedding.table.detach().double().requires_grad_()
    log_weights = network.log_adjacency()
    losses = weighted_losses(network, table, log_weights.exp(), batch)
    as_printed = learner.options.reward == "paper"
    edges = learner.sample_graphs(log_weights.detach().exp(), 1 if as_printed else learner.options.graphs)

    if as_printed:
        sampled_losses = None
        rewards = printed_reward(losses.mean())
    else:
        probes = plan_probes(batch.size, len(edges))
        tile_of_row = torch.arange(batch.size) // TILE
        on_dense = []
        on_sampled = []
        for number, adjacency in enumerate(sampled_adjacency(edges, torch.float64)):
            rows = torch.isin(tile_of_row, torch.from_numpy(probes.tile[probes.graph == number]))
            on_dense.append(losses[rows].mean())
            on_sampled.append(weighted_losses(network, table, adjacency, batch)[rows].mean())
        sampled_losses = torch.stack(on_sampled)
        rewards = relative_rewards(torch.stack(on_dense), sampled_losses)

    running = RunningReward().to(learner.device)
    running.load_state_dict(learner.reward.state_dict())
    advantages = running.advantages(rewards.detach(), standardise=not as_printed)
    loss = objective(
        losses.mean(),
        log_weights,
        edges,
        advantages,
        learner.options,
        sampled_losses=sampled_losses,
        as_printed=as_printed,
    )
    leaves = {name: weights for name, weights in network.named_parameters() if weights.requires_grad} | {"table": table}
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)), losses.mean()


def gradients_of_a_step(backend, batches):
    """They are read back from the optimisers. Adam's first moments start at zero, and take a tenth of the gradient."""
    learner = backend.learner
    table = learner.network.embedding.table
    before = table.detach().double()
    rate = learner.options.embedding_learning_rate * learner.decay(learner.step)
    backend.train(batches)

    trained = {name: weights for name, weights in learner.network.named_parameters() if weights.requires_grad}
    gradients = {name: 10 * learner.dense_optimizer.state[weights]["exp_avg"] for name, weights in trained.items()}
    # Adagrad takes the gradient of the batch's sum, and not of its mean.
    squares = learner.store.optimizer.state[table]["squares"]
    gradients["table"] = (before - table) * squares.sqrt()[:, None] / rate / len(batches.target)
    return gradients


def check_a_step(backend_name, row_weight, **options):
    """Returns the task's loss."""
    if backend_name == "fused" and HAS_GPU:
        pytest.skip("the problem is on the GPU")
    stand_in = problem(rows=100, **OPTIONS, **options)
    # A large rate makes the table's change stand out from float32's rounding.
    stand_in.options = replace(stand_in.options, embedding_learning_rate=1.0)
    batches = next(stand_in.batches.split(1))
    batches.weight.mul_(row_weight)
    backend = stand_in.start(BACKENDS[backend_name], "32")
    # After an earlier step the advantages do not sum to zero.
    backend.learner.reward.advantages(torch.tensor([0.3, -0.1]).double().to(backend.learner.device), standardise=True)

    expected, task_loss = gradients_of_the_objective(backend.learner, next(iter(batches)))
    assert all(gradient.any() for gradient in expected.values())
    assert_close(gradients_of_a_step(backend, batches), expected, TOLERANCE)
    return task_loss


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("task", "row_weight"), [("binary", 1.0), ("multiclass", 0.1)])
def test_every_back_end_gives_the_gradient_of_equation_7(backend, task, row_weight):
    task_loss = check_a_step(backend, row_weight, task=task)
    assert (task_loss < USUAL_LOSS) == (row_weight < 1), "one case is to shrink the graph's terms, and one is not"


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_gives_the_gradient_of_the_papers_printed_forms(backend):
    check_a_step(backend, 1.0, task="regression", reward="paper", graph="factorized", self_loops=False)


def test_as_printed_the_objective_is_the_sum_of_equations_3_5_and_6():
    log_weights = torch.randn(3, 3, generator=torch.Generator().manual_seed(0)).log_softmax(dim=1)
    edges = torch.tensor([[[1], [2], [0]]])
    options = ModelOptions(lambda1=0.5, lambda2=0.02, lambda3=0.3)
    reinforcement = -0.5 * 2.0 * (log_weights[0, 1] + log_weights[1, 2] + log_weights[2, 0])
    found = objective(torch.tensor(0.1), log_weights, edges, torch.tensor([2.0]), options, as_printed=True)
    torch.testing.assert_close(found, 0.1 + reinforcement + sparsity_loss(log_weights, 0.02, 0.3))
