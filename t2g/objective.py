"""Equations 6 and 7 of the paper: what training minimises. Every back end is tested against `objective`."""

from typing import Protocol

from torch import Tensor

from t2g.reward import SAMPLED_LOSS_WEIGHT, reinforcement_loss

USUAL_LOSS = 0.25
"""Below this task loss the graph's own terms shrink with it, so that they never outweigh what is left to learn."""


class Lambdas(Protocol):
    """The weights of equations 5 and 6, as a model's options hold them."""

    lambda1: float
    lambda2: float
    lambda3: float


def sparsity_loss(log_weights: Tensor, lambda2: float, lambda3: float) -> Tensor:
    """Equation 6: (-lambda2 sum_ij log A_ij^2 + lambda3 sum_ij A_ij^2) / m, over the edges that exist.

    log_weights: log A, (m, m), with -inf where there is no edge.
    """
    log_squares = 2 * log_weights.masked_fill(log_weights.isneginf(), 0).sum()
    squares = (2 * log_weights).exp().sum()
    return (-lambda2 * log_squares + lambda3 * squares) / len(log_weights)


def objective(
    task_loss: Tensor,
    log_weights: Tensor,
    edges: Tensor,
    advantages: Tensor,
    lambdas: Lambdas,
    *,
    sampled_losses: Tensor | None = None,
    as_printed: bool = False,
) -> Tensor:
    """Equation 7: L = L_task + L_rl(A) + L_sp(A).

    Unless it is `as_printed`, L_rl is a mean over the m columns as L_sp is, both shrink with a small task loss, and the
    network also trains on the sampled graphs. docs/model.md gives the reasons.

    task_loss: (), equation 3's mean over the batch. log_weights: log A, (m, m).
    edges: (g, m, s), of g graphs sampled by equation 4. advantages: their R - R_avg, (g,).
    sampled_losses: (g,), the task's mean loss under each sampled graph. It does not depend on A.
    """
    sparsity = sparsity_loss(log_weights, lambdas.lambda2, lambdas.lambda3)
    reinforcement = reinforcement_loss(log_weights, edges, advantages) if len(edges) else 0.0
    if as_printed:
        return task_loss + lambdas.lambda1 * reinforcement + sparsity

    columns = len(log_weights)
    shrink = (task_loss.detach() / USUAL_LOSS).clamp(max=1)
    loss = task_loss + shrink * (lambdas.lambda1 / columns * reinforcement + sparsity)
    if sampled_losses is not None:
        loss = loss + SAMPLED_LOSS_WEIGHT * sampled_losses.mean()
    return loss
