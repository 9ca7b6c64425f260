"""How much the additive model counts beside the network. Each validation chooses that anew."""

import torch

from data_pipeline.dataset.folder import Dataset, Rows
from data_pipeline.loading.transfer import send
from t2g.nn.additive import SHARES
from t2g.nn.network import Network

BLENDING_ROWS = 4096


def blending_rows(dataset: Dataset, seed: int) -> Rows:
    """Every worker scores all of these validation rows, so that all choose alike without a word between them."""
    return dataset.sample("valid", BLENDING_ROWS, seed)


@torch.no_grad()
def choose_share(network: Network, rows: Rows) -> None:
    """Set the share that has the least loss on the rows."""
    assert network.additive
    device = network.bias.device
    own, additive = network.own_and_additive(send(rows.codes, device), send(rows.numbers, device), network.own_outputs)
    labels = send(rows.target, device)
    weights = send(rows.weight, device).prod(dim=1)
    losses = []
    for share in SHARES:
        network.additive.share.fill_(share)
        losses.append((network.row_losses(network.blended(own, additive), labels) * weights).sum())
    network.additive.share.fill_(SHARES[int(torch.stack(losses).argmin())])
