"""The host's side of `kernels.plan`: the plans of some steps, as one array to upload."""

from functools import lru_cache

import numpy as np
from triton import next_power_of_2

from data_pipeline.core.randomness import stream
from data_pipeline.loading.loader import BatchPlace
from t2g.backends.triton.kernels import plan as field
from t2g.optimization.averaging import averaging_weight
from t2g.optimization.table_learner import TableLearner
from t2g.reward import TILES_PER_GRAPH, plan_probes


def plan_fields(graphs: int) -> int:
    """The length of a plan. It has room for a probe even without graphs, since every tile reads one."""
    return next_power_of_2(int(field.PROBES) + int(field.PROBE_FIELDS) * max(1, graphs * TILES_PER_GRAPH))


def _float_bits(values: object) -> np.ndarray:
    return np.asarray(values, np.float32).view(np.int32)


@lru_cache(maxsize=8)
def _batch_plan(place: BatchPlace, graphs: int) -> np.ndarray:
    """The fields that follow from a worker's place in a batch."""
    plan = np.zeros(plan_fields(graphs), np.int64)
    probes = plan_probes(place.size, graphs)
    plan[field.OWN_ROWS] = place.rows
    plan[field.BATCH_START] = place.start
    plan[field.BATCH_SIZE] = place.size
    plan[field.SAMPLED_GRAPHS] = len(probes.rows)

    tiles, graph_numbers, loss_weights = probes.within(place)
    slots = plan[int(field.PROBES) :][: int(field.PROBE_FIELDS) * graphs * TILES_PER_GRAPH]
    slots = slots.reshape(-1, int(field.PROBE_FIELDS))
    slots[:, 0] = -1
    slots[: len(tiles)] = np.c_[tiles, graph_numbers, _float_bits(loss_weights)]
    return plan


def plan_steps(learner: TableLearner, places: tuple[BatchPlace, ...]) -> np.ndarray:
    """(steps, fields) int64, for the learner's next steps."""
    options = learner.options
    steps = range(learner.step, learner.step + len(places))
    plans = np.stack([_batch_plan(place, options.graphs) for place in places])
    own_rows = plans[:, field.OWN_ROWS]
    plans[:, field.FIRST_ROW] = own_rows.cumsum() - own_rows
    plans[:, field.RESULT_ROW] = np.arange(len(steps))
    plans[:, field.WANTS_STOP] = learner.wants_stop
    for place, purpose in ((field.DROPOUT_KEY, "dropout"), (field.EDGE_KEY, "links")):
        keys = np.array([stream(options.seed, purpose, step) for step in steps], np.uint64)
        plans[:, place] = keys.view(np.int64)

    network_group, graph_group = learner.dense_optimizer.param_groups
    (table_group,) = learner.table_optimizer.param_groups
    beta1, beta2 = network_group["betas"]
    updates = np.array(steps) + 1
    decay = np.array([learner.decay(step) for step in steps])
    adam_decay = decay / (1 - beta1**updates)
    plans[:, field.DENSE_RATE] = _float_bits(network_group["initial_lr"] * adam_decay)
    plans[:, field.GRAPH_RATE] = _float_bits(graph_group["initial_lr"] * adam_decay)
    plans[:, field.TABLE_RATE] = _float_bits(table_group["initial_lr"] * decay)
    plans[:, field.SQUARES_CORRECTION] = _float_bits((1 - beta2**updates) ** -0.5)
    plans[:, field.AVERAGING_WEIGHT] = _float_bits([averaging_weight(step) for step in steps])
    return plans
