"""FISM and NAIS as a LightningModule. A row is a user, scored on all of the step's target items."""

from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.item_lists import Lists
from data_pipeline.dataset.order import TILE
from data_pipeline.loading.datamodule import TableDataModule
from data_pipeline.loading.user_loader import Users
from t2g.items.network import ItemNetwork, Nodes, Targets
from t2g.items.options import ItemOptions
from t2g.items.ranking import Ranker, RankScores
from t2g.items.sampling import TargetSampler
from t2g.nn.sparse import RowAdamW, RowGradients
from t2g.optimization.learner import Learner
from t2g.reward import SAMPLED_LOSS_WEIGHT, Probes, plan_probes, relative_rewards
from t2g.training.stepping import SteppedModule

FEW_ITEMS = 2048


class ItemModule(SteppedModule):
    options: ItemOptions
    network: ItemNetwork
    precision_in_use = "32"
    kernel_in_use = "torch"

    def __init__(self, data: TableDataModule, options: ItemOptions) -> None:
        catalogue = Catalogue(data.dataset.folder)
        network = ItemNetwork(catalogue, options)
        super().__init__(Learner(network, network.table))
        self.rows = data.dataset.rows["train"]
        self.scores = RankScores()
        if options.precision == "32" or len(catalogue.items) <= FEW_ITEMS:
            self.network.double()  # rounding that depends on the workers then stays far below a float32's
        self.mean_size = catalogue.counts.sum() / self.rows
        sizes = options.targets, options.attention_targets
        self.samplers = [TargetSampler(catalogue.counts, size, options.seed) for size in sizes]

    @property
    def provisional(self) -> bool:
        return self.network.attention is not None and not self.network.attends

    def save_model(self, path: Path) -> None:
        self.network.save(path)

    def configure_optimizers(self) -> Any:
        self.open_store()
        if self.device.type == "cuda":
            self.network.float()  # most GPUs take 32 to 64 times as long for float64
        options, dense = self.options, [each for each in self.network.parameters() if each is not self.network.table]
        adam = torch.optim.Adam([{"params": dense}], options.learning_rate, fused=True)
        table = RowAdamW(self.network.table, options.embedding_learning_rate, options.weight_decay)
        self.learner.use_optimizers(adam, table)
        return [adam, table]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The network moves what it needs."""
        return batch

    def _losses(self, histories: Lists, targets: Targets, weights: Tensor, attends: bool) -> Tensor:
        """Each user's log loss (users,). A history of n items counts as the root of n, so long ones do not rule."""
        scores, seen = self.network(histories, targets, attends)
        sizes = self.network.tensor(histories.sizes).to(scores.dtype)
        unseen = (self.options.negative_weight * sizes / (self.network.items - sizes).clamp(min=1))[:, None]
        each = (seen * (1 - unseen)).add_(unseen).mul_(weights)
        losses = binary_cross_entropy_with_logits(scores, seen, each, reduction="none").sum(dim=1)
        return losses.double() / (sizes.double().clamp(min=1) * self.mean_size).sqrt()

    def training_step(self, batch: Users, batch_index: int) -> dict[str, Tensor]:
        network, options, learner = self.network, self.options, self.learner
        late = self.step >= options.pretraining * learner.schedule_steps
        attends = network.attends or (network.attention is not None and late)
        items, weights = map(network.tensor, self.samplers[attends].draw(self.step))
        log_weights = network.log_adjacency(nodes := network.nodes(items))
        learned = options.item_graph == "table2graph"
        probes = plan_probes(batch.size, options.graphs if learned else 0)
        graph = None if log_weights is None else log_weights.detach().exp().requires_grad_(log_weights.requires_grad)
        links = None
        if graph is not None and learned:
            links = learner.sample_graphs(graph.detach().double(), len(probes.rows))
        dense = [each for each in learner.network_weights if each is not network.table]
        dense += [graph] if graph is not None and graph.requires_grad else []
        network.zero_grad()
        total, probe_losses = self._backward(
            batch, nodes, graph, links, probes, (weights.to(nodes.rows.dtype), attends)
        )

        gradients = [torch.zeros_like(x, dtype=torch.float64) if x.grad is None else x.grad.double() for x in dense]
        stop = total.new_tensor(learner.wants_stop)
        touched = learner.store.exchange([total, probe_losses, stop, *gradients], [self._touched()])
        results = {"loss": total / batch.size, "stop": stop}
        learner.watch(total + sum(part.values.sum() for part in touched))
        for each, gradient in zip(dense, gradients, strict=True):
            each.grad = gradient.to(each.dtype) if attends or not self._is_attention(each) else None
        if log_weights is not None and links is not None:
            rewards = relative_rewards(*probe_losses)
            results |= learner.graph_backward(log_weights, gradients[-1], links, rewards, results["loss"])
        elif log_weights is not None and log_weights.requires_grad:
            (log_weights.exp() * gradients[-1]).sum().backward()
        learner.update(touched)
        learner.check_finite()
        return results

    def _is_attention(self, weights: Tensor) -> bool:
        return self.network.attention is not None and any(weights is x for x in self.network.attention.parameters())

    def _backward(
        self,
        batch: Users,
        nodes: Nodes,
        graph: Tensor | None,
        links: Tensor | None,
        probes: Probes,
        how: tuple[Tensor, bool],
    ) -> tuple[Tensor, Tensor]:
        """This worker's sum of losses; and on each sampled graph's users, the whole graph's and the sampled one's."""
        probe_losses = torch.zeros(2, len(probes.rows), dtype=torch.float64, device=self.device)
        if not len(batch.user):
            return probe_losses.new_zeros(()), probe_losses
        losses = self._losses(batch.history, self.network.targets(nodes, graph), *how)
        objective, tiles = losses.sum() / batch.size, (batch.start + np.arange(len(losses))) // TILE
        for number, own in enumerate([] if links is None else links):
            if len(users := np.flatnonzero(np.isin(tiles, probes.tile[probes.graph == number]))):
                targets = self.network.targets(nodes, nodes.rows.new_full(own.shape, 1 / own.shape[1]), own)
                sampled = self._losses(batch.history.take(users), targets, *how).sum()
                objective = objective + sampled * SAMPLED_LOSS_WEIGHT / (len(probes.rows) * probes.rows[number])
                probe_losses[:, number] = torch.stack([losses[users].sum(), sampled]).detach()
        objective.backward()
        return losses.detach().sum(), probe_losses

    def _touched(self) -> RowGradients:
        table = self.network.table
        if table.grad is None:
            return RowGradients(table.new_zeros(0, dtype=torch.int32), table.detach()[:0])
        return RowGradients(table.grad._indices()[0].int(), cast(Tensor, table.grad._values())).summed()

    def on_validation_start(self) -> None:
        self.ranker = Ranker(self.network)

    def validation_step(self, batch: Users, batch_index: int) -> None:
        self.scores.update(self.ranker.ranks(batch))
