"""FISM and NAIS as a LightningModule, and the sample of target items that each step takes."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from data_pipeline.dataset.catalogue import Catalogue, Lists
from data_pipeline.dataset.datamodule import TableDataModule
from data_pipeline.dataset.loader import Users
from data_pipeline.dataset.order import TILE
from data_pipeline.randomness import permutation, uniform
from t2g.embeddings.row_optimizers import RowAdamW, RowGradients
from t2g.items.item_network import ItemNetwork, Nodes, Targets
from t2g.items.item_options import ItemOptions
from t2g.items.ranking import Ranker, RankScores
from t2g.learner import Learner
from t2g.reward import SAMPLED_LOSS_WEIGHT, Probes, plan_probes, relative_rewards
from t2g.training.stepping import SteppedModule

FEW_ITEMS = 2048


class TargetSampler:
    """Draws a step's targets: all items if they are few, else each with a probability that grows as sqrt(count)."""

    def __init__(self, counts: np.ndarray, size: int, seed: int) -> None:
        self.size = min(size, len(counts))
        self.seed = seed
        self.order = permutation(len(counts), seed, "targets")
        roots = np.sqrt(counts + 1.0)
        # The k commonest are certain, and the rest share what is left.
        falling = np.sort(roots)[::-1]
        factors = (self.size - np.arange(len(roots))) / falling[::-1].cumsum()[::-1]
        certain = np.argmax(factors * falling <= 1 + 1e-12)
        self.chances = np.minimum(1, roots * factors[certain])
        self.bounds = self.chances[self.order].cumsum()

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Ascending items, and the weights that make a sum over them stand for the sum over all."""
        if self.size == len(self.order):
            return np.arange(self.size), np.ones(self.size)
        points = uniform(np.array([step]), self.seed, "targets") + np.arange(self.size)  # systematic sampling
        items = np.unique(self.order[np.searchsorted(self.bounds[:-1], points, side="right")])
        return items, 1 / self.chances[items]


class _Step(NamedTuple):
    """What is the same for all users of a step, on all workers."""

    nodes: Nodes
    target_weights: Tensor
    """Weights that make a sum over the targets stand for the sum over all items."""
    attends: bool
    log_weights: Tensor | None
    """log A, (t, K), if there is a graph."""
    graph: Tensor | None
    """A, as a leaf that takes the task loss's gradient."""
    edges: Tensor | None
    """The edges of the sampled graphs, (g, t, s)."""
    probes: Probes


class ItemModule(SteppedModule):
    """Trains on a log's `TableDataModule`. It sums gradients over the workers itself."""

    options: ItemOptions
    network: ItemNetwork
    precision_in_use = "32"
    kernel_in_use = "torch"

    def __init__(self, data: TableDataModule, options: ItemOptions) -> None:
        catalogue = Catalogue(data.dataset.folder)
        network = ItemNetwork(catalogue, options)
        super().__init__()
        self.use(Learner(network, network.table))
        self.rows = data.dataset.rows["train"]
        self.scores = RankScores()
        if options.precision == "32" or len(catalogue.items) <= FEW_ITEMS:
            self.network.double()  # rounding that depends on the workers then stays far below a float32's
        self.mean_size = catalogue.counts.sum() / self.rows
        self.sampler = TargetSampler(catalogue.counts, options.targets, options.seed)
        self.attention_sampler = TargetSampler(catalogue.counts, options.attention_targets, options.seed)

    @property
    def provisional(self) -> bool:
        return self.network.attention is not None and not self.network.attends

    def model_writer(self, copied: bool) -> Callable[[Path], None]:
        return (deepcopy(self.network) if copied else self.network).save

    def configure_optimizers(self) -> Any:
        self.open_store()
        if self.device.type == "cuda":
            self.network.float()  # most GPUs take 32 to 64 times as long for float64
        options = self.options
        dense = [each for each in self.network.parameters() if each is not self.network.table]
        adam = torch.optim.Adam([{"params": dense}], options.learning_rate, fused=True)
        table = RowAdamW(self.network.table, options.embedding_learning_rate, options.weight_decay)
        self.learner.use_optimizers(adam, table)
        return [adam, table]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The network moves what it needs."""
        return batch

    def training_step(self, batch: Users, batch_index: int) -> dict[str, Tensor]:
        learner = self.learner
        step = self._plan_step(batch.size)
        self.network.zero_grad()
        loss_sum, probe_losses = self._backward(batch, step)

        leaves = [weights for weights in learner.network_weights if weights is not self.network.table]
        if step.graph is not None and step.graph.requires_grad:
            leaves.append(step.graph)
        gradients = [(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).double() for leaf in leaves]
        stop = loss_sum.new_tensor(learner.wants_stop)
        touched = learner.store.exchange([loss_sum, probe_losses, stop, *gradients], [self._touched()])

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        learner.watch(loss_sum + sum(part.values.sum() for part in touched))
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient.to(leaf.dtype)
        if self.network.attention is not None and not step.attends:
            self.network.attention.zero_grad()  # so that Adam passes over it
        loss = loss_sum / batch.size
        rewards = {}
        if step.log_weights is not None and step.edges is not None:  # Table2Graph's graph learns by equation 7
            relative = relative_rewards(*probe_losses)
            rewards = learner.graph_backward(step.log_weights, gradients[-1], step.edges, relative, loss)
        elif step.log_weights is not None and step.log_weights.requires_grad:  # and Fi-GNN's by the task's loss alone
            (step.log_weights.exp() * gradients[-1]).sum().backward()
        learner.update(touched)
        learner.check_finite()
        self.end_steps(loss)
        return {"loss": loss, "stop": stop} | rewards

    def _plan_step(self, batch_size: int) -> _Step:
        network = self.network
        is_pretrained = self.step >= self.options.pretraining * self.learner.schedule_steps
        attends = network.attends or (network.attention is not None and is_pretrained)
        sampler = self.attention_sampler if attends else self.sampler
        items, weights = sampler.draw(self.step)
        nodes = network.nodes(network.tensor(items))
        target_weights = network.tensor(weights).to(nodes.rows.dtype)

        samples_graphs = self.options.item_graph == "table2graph"
        probes = plan_probes(batch_size, self.options.graphs if samples_graphs else 0)
        log_weights = network.log_adjacency(nodes)
        graph = None
        edges = None
        if log_weights is not None:
            graph = log_weights.detach().exp().requires_grad_(log_weights.requires_grad)
            if samples_graphs:
                edges = self.learner.sample_graphs(graph.detach().double(), len(probes.rows))
        return _Step(nodes, target_weights, attends, log_weights, graph, edges, probes)

    def _backward(self, batch: Users, step: _Step) -> tuple[Tensor, Tensor]:
        """This worker's sum of losses; and on each sampled graph's users, the dense graph's and the sampled one's."""
        probes = step.probes
        probe_losses = torch.zeros(2, len(probes.rows), dtype=torch.float64, device=self.device)
        if not len(batch.user):
            return probe_losses.new_zeros(()), probe_losses
        losses = self._losses(batch.history, self.network.targets(step.nodes, step.graph), step)
        objective = losses.sum() / batch.size
        tile_of_user = (batch.start + np.arange(len(losses))) // TILE
        for number, edges in enumerate([] if step.edges is None else step.edges):
            users = np.flatnonzero(np.isin(tile_of_user, probes.tile[probes.graph == number]))
            if not len(users):
                continue
            edge_weights = step.nodes.rows.new_full(edges.shape, 1 / edges.shape[1])
            targets = self.network.targets(step.nodes, edge_weights, edges)
            sampled = self._losses(batch.history.take(users), targets, step).sum()
            objective = objective + sampled * SAMPLED_LOSS_WEIGHT / (len(probes.rows) * probes.rows[number])
            probe_losses[:, number] = torch.stack([losses[users].sum(), sampled]).detach()
        objective.backward()
        return losses.detach().sum(), probe_losses

    def _losses(self, histories: Lists, targets: Targets, step: _Step) -> Tensor:
        """Each user's log loss (users,). A history of n items counts as the root of n, so long ones do not rule."""
        scores, seen = self.network(histories, targets, step.attends)
        sizes = self.network.tensor(histories.sizes).to(scores.dtype)
        unseen_items = (self.network.items - sizes).clamp(min=1)
        unseen_weight = (self.options.negative_weight * sizes / unseen_items)[:, None]
        # A seen item weighs 1.
        weights = (seen * (1 - unseen_weight)).add_(unseen_weight).mul_(step.target_weights)
        losses = binary_cross_entropy_with_logits(scores, seen, weights, reduction="none").sum(dim=1)
        return losses.double() / (sizes.double().clamp(min=1) * self.mean_size).sqrt()

    def _touched(self) -> RowGradients:
        table = self.network.table
        if table.grad is None:
            return RowGradients(table.new_zeros(0, dtype=torch.int32), table.detach()[:0])
        return RowGradients(table.grad._indices()[0].int(), cast(Tensor, table.grad._values())).summed()

    def on_validation_start(self) -> None:
        self.ranker = Ranker(self.network)

    def validation_step(self, batch: Users, batch_index: int) -> None:
        self.scores.update(self.ranker.ranks(batch))
