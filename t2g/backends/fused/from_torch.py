"""A live `Network` in the kernels."""

import torch
from torch import Tensor

from t2g.backends.fused.prediction import FusedNetwork
from t2g.backends.fused.threads import KernelThreads
from t2g.nn.network import Network


def fused_network(network: Network) -> FusedNetwork:
    """It shares the network's memory."""
    arrays = {name: values.numpy() for name, values in network.state_dict().items()}
    return FusedNetwork(network.node_schema, network.options, arrays, network.embedding.held_starts)


def fused_outputs(network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    """For `Network.kernel_outputs`. A network that has since been moved to a GPU takes plain PyTorch."""
    if not codes.is_cpu:
        return network.reference_outputs(codes, numbers)
    threads = KernelThreads(torch.get_num_threads())
    return torch.from_numpy(fused_network(network).outputs(codes.numpy(), numbers.detach().numpy(), threads))
