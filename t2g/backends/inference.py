"""Prediction through whichever kernels suit the model and the device that it is on."""

from torch import Tensor

from t2g.backends.support import fused_fallback_reason, triton_fallback_reason
from t2g.nn.network import Network


def with_kernels(network: Network) -> Network:
    """The same network, which from now on predicts through kernels where it can."""
    network.kernel_outputs = _outputs
    return network


def _outputs(network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    if not fused_fallback_reason(network.options, network.node_schema, codes.device.type):
        from t2g.backends.fused.from_torch import fused_outputs

        return fused_outputs(network, codes, numbers)
    if codes.is_cuda and not triton_fallback_reason(network, codes.device, training=False):
        from t2g.backends.triton.prediction import checked_outputs

        return checked_outputs(network, codes, numbers)
    return network.reference_outputs(codes, numbers)
