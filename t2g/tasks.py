"""What the network's outputs mean for each kind of target: a loss, and a prediction."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from data_pipeline.dataset.schema import Target


def row_losses(outputs: Tensor, labels: Tensor, target: Target) -> Tensor:
    """Equation 3's cross-entropy, or the squared error in deviations. outputs: (..., outputs). labels: (...)."""
    if target.task == "binary":
        return binary_cross_entropy_with_logits(outputs[..., 0], labels, reduction="none")
    if target.task == "multiclass":
        return -outputs.log_softmax(dim=-1).gather(-1, labels.long().unsqueeze(-1))[..., 0]
    return (outputs[..., 0] - (labels - target.mean) / target.deviation).square()


def predictions(outputs: Tensor, target: Target) -> Tensor:
    """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
    if target.task == "binary":
        return outputs[:, 0].sigmoid()
    if target.task == "multiclass":
        return outputs.softmax(dim=1)
    return target.restore(outputs[:, 0])
