"""The free graph's side of a step: its adjacency and samples (equation 4), the reward (5), and its gradient (7)."""

import triton
import triton.language as tl

from t2g import objective, reward
from t2g.backends.triton.kernels.arithmetic import from_fixed, random_bits
from t2g.backends.triton.kernels.plan import (
    BATCH_SIZE,
    EDGE_KEY,
    LOSS,
    OVERFLOWS,
    PROBE_LOSSES,
    RESULT_ROW,
    SAMPLED_GRAPHS,
    STOP_VOTES,
)

DECAY = tl.constexpr(reward.DECAY)
USUAL_LOSS = tl.constexpr(objective.USUAL_LOSS)
RESULTS = ("loss", "stop", "reward", "reward_average")
RESULT_FIELDS = tl.constexpr(len(RESULTS))


@triton.jit
def _edges(NODES: tl.constexpr, PADDED_NODES: tl.constexpr, SELF_LOOPS: tl.constexpr) -> tl.tuple:
    """Each cell's two nodes, and whether A may weigh it. A lone node keeps its edge to itself."""
    left = tl.arange(0, PADDED_NODES)[:, None]
    right = tl.arange(0, PADDED_NODES)[None, :]
    exists = (left < NODES) & (right < NODES)
    if SELF_LOOPS and NODES > 1:
        exists &= left != right
    return left, right, exists


@triton.jit
def sample_graphs(
    plan: tl.tensor,
    scores: tl.tensor,
    adjacency: tl.tensor,
    edge_counts: tl.tensor,
    graphs: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    SELF_LOOPS: tl.constexpr,
    SAMPLED_EDGES: tl.constexpr,
) -> None:
    """Program 0 writes A and the whole graph. Each other one writes a sampled graph, and its draws of each edge."""
    number = tl.program_id(0)
    left, right, exists = _edges(NODES, PADDED_NODES, SELF_LOOPS)
    cell = left * PADDED_NODES + right
    own = tl.load(scores + left * NODES + right, mask=exists, other=0.0)
    logits = tl.where(exists, (own + tl.trans(own)) / 2, -1e30)
    weights = tl.where(exists, tl.exp(logits - tl.max(logits, axis=1)[:, None]), 0.0)
    weights /= tl.maximum(tl.sum(weights, axis=1), 1.0)[:, None]
    if number == 0:
        tl.store(adjacency + cell, weights)
    else:
        cumulative = tl.cumsum(weights, axis=1)
        total = tl.max(cumulative, axis=1)[:, None]
        first_draw = (left * tl.load(plan + SAMPLED_GRAPHS) + number - 1) * SAMPLED_EDGES
        counts = tl.zeros((PADDED_NODES, PADDED_NODES), tl.float32)
        for nth in range(SAMPLED_EDGES):
            draw = random_bits(first_draw + nth, tl.load(plan + EDGE_KEY)).to(tl.float32) * 2.0**-53
            passed = (cumulative <= draw * total) & (right < NODES - 1)
            chosen = tl.sum(tl.where(passed, 1, 0), axis=1)[:, None]
            counts += tl.where(exists & (right == chosen), 1.0, 0.0)
        tl.store(edge_counts + (number - 1) * PADDED_NODES * PADDED_NODES + cell, counts)
        weights = counts / SAMPLED_EDGES
    if SELF_LOOPS:
        weights += tl.where((left == right) & (left < NODES), 1.0, 0.0)
    tl.store(graphs + number * PADDED_NODES * PADDED_NODES + cell, weights)


@triton.jit
def _mean_loss(plan: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return from_fixed(tl.load(sums + LOSS)) / tl.load(plan + BATCH_SIZE).to(tl.float32)


@triton.jit
def reward_graphs(
    plan: tl.tensor,
    sums: tl.tensor,
    reward_average: tl.tensor,
    reward_variance: tl.tensor,
    reward_updates: tl.tensor,
    advantages: tl.tensor,
    results: tl.tensor,
    PADDED_GRAPHS: tl.constexpr,
) -> None:
    """One program, as `reward.RunningReward`. It also writes the step's RESULTS; a loss that overflowed is NaN."""
    result = results + tl.load(plan + RESULT_ROW) * RESULT_FIELDS
    tl.store(result, tl.where(tl.load(sums + OVERFLOWS) > 0, float("nan"), _mean_loss(plan, sums)))
    tl.store(result + 1, tl.load(sums + STOP_VOTES).to(tl.float32))
    count = tl.load(plan + SAMPLED_GRAPHS).to(tl.float32)
    if count > 0:
        graph = tl.arange(0, PADDED_GRAPHS)
        sampled = graph < count
        dense_loss = from_fixed(tl.load(sums + PROBE_LOSSES + 2 * graph, mask=sampled, other=0))
        sampled_loss = from_fixed(tl.load(sums + PROBE_LOSSES + 2 * graph + 1, mask=sampled, other=0))
        rewards = tl.where(sampled, tl.log((dense_loss + 1e-12) / (sampled_loss + 1e-12)), 0.0)
        mean = tl.sum(rewards) / count

        updates = tl.load(reward_updates) + 1
        average = tl.load(reward_average).to(tl.float32)
        variance = tl.load(reward_variance).to(tl.float32)
        share = tl.maximum(1 / updates.to(tl.float32), 1 - DECAY)
        surprise = tl.where(sampled, rewards - tl.where(updates == 1, mean, average), 0.0)
        average += share * (mean - average)
        variance += share * (tl.sum(surprise * surprise) / count - variance)
        tl.debug_barrier()  # every thread has read the old state
        tl.store(reward_updates, updates)
        tl.store(reward_average, average)
        tl.store(reward_variance, variance)
        tl.store(advantages + graph, surprise / (tl.sqrt(variance) + 1e-8))
        tl.store(result + 2, mean)
        tl.store(result + 3, average)


@triton.jit
def graph_backward(
    plan: tl.tensor,
    sums: tl.tensor,
    adjacency: tl.tensor,
    edge_counts: tl.tensor,
    advantages: tl.tensor,
    lambda1: tl.tensor,
    lambda2: tl.tensor,
    lambda3: tl.tensor,
    score_gradients: tl.tensor,
    NODES: tl.constexpr,
    PADDED_NODES: tl.constexpr,
    SELF_LOOPS: tl.constexpr,
    PADDED_GRAPHS: tl.constexpr,
    FIRST_WEIGHT_SUM: tl.constexpr,
    FIRST_SCORE: tl.constexpr,
) -> None:
    """One program: equation 7's gradient by the free scores, in closed form."""
    left, right, exists = _edges(NODES, PADDED_NODES, SELF_LOOPS)
    cell = left * PADDED_NODES + right
    weights = tl.load(adjacency + cell)
    by_graph = from_fixed(tl.load(sums + FIRST_WEIGHT_SUM + FIRST_SCORE + left * NODES + right, mask=exists, other=0))
    by_graph /= tl.load(plan + BATCH_SIZE).to(tl.float32)

    penalties = 2 * lambda3 * weights * weights - 2 * lambda2
    count = tl.load(plan + SAMPLED_GRAPHS).to(tl.int32)
    for graph in range(PADDED_GRAPHS):
        if graph < count:
            counts = tl.load(edge_counts + graph * PADDED_NODES * PADDED_NODES + cell)
            penalties -= lambda1 / count * tl.load(advantages + graph) * counts
    penalty_scale = tl.minimum(_mean_loss(plan, sums) / USUAL_LOSS, 1.0) / NODES

    by_logarithm = tl.where(exists, weights * by_graph + penalty_scale * penalties, 0.0)
    by_logit = by_logarithm - weights * tl.sum(by_logarithm, axis=1)[:, None]
    is_score = (left < NODES) & (right < NODES)
    tl.store(score_gradients + left * NODES + right, (by_logit + tl.trans(by_logit)) / 2, mask=is_score)
