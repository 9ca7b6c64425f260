"""Tables whose interactions are known: noise-free functions, and noisy tables in which nothing interacts."""

from itertools import combinations

import numpy as np
import pandas as pd
from numpy import arccos, arctan, cos, exp, log, sin, sinh, sqrt, tanh

# Each with the groups of inputs that interact. F3 to F10 are from Tsang, Cheng and Liu (ICLR 2018).
FUNCTIONS = {
    "Equation 8": (
        lambda x: (
            1 / (1 + x[1] ** 2 + x[2] ** 2 + x[3] ** 2)
            + exp((x[4] + x[5]) / 2)
            + abs(x[6] + x[7])
            + x[8] * x[9] * x[10]
        ),
        [(1, 2, 3), (4, 5), (6, 7), (8, 9, 10)],
    ),
    "F3": (
        lambda x: (
            exp(abs(x[1] - x[2]))
            + abs(x[2] * x[3])
            - (x[3] ** 2) ** abs(x[4])
            + log(x[4] ** 2 + x[5] ** 2 + x[7] ** 2 + x[8] ** 2)
            + x[9]
            + 1 / (1 + x[10] ** 2)
        ),
        [(1, 2), (2, 3), (3, 4), (4, 5, 7, 8)],
    ),
    "F6": (
        lambda x: (
            exp(abs(x[1] * x[2]) + 1)
            - exp(abs(x[3] + x[4]) + 1)
            + cos(x[5] + x[6] - x[8])
            + sqrt(x[8] ** 2 + x[9] ** 2 + x[10] ** 2)
        ),
        [(1, 2), (3, 4), (5, 6, 8), (8, 9, 10)],
    ),
    "F8": (
        lambda x: (
            x[1] * x[2]
            + 2 ** (x[3] + x[5] + x[6])
            + 2 ** (x[3] + x[4] + x[5] + x[7])
            + sin(x[7] * sin(x[8] + x[9]))
            + arccos(0.9 * x[10])
        ),
        [(1, 2), (3, 5, 6), (3, 4, 5, 7), (7, 8, 9)],
    ),
    "F10": (
        lambda x: sinh(x[1] + x[2]) + arccos(tanh(x[3] + x[5] + x[7])) + cos(x[4] + x[5]) + 1 / cos(x[7] * x[9]),
        [(1, 2), (3, 5, 7), (4, 5), (7, 9)],
    ),
}
# Each has faint terms beside strong ones. The ranking was designed on the first two and the product of four.
FAINT_FUNCTIONS = {
    "F7": (
        lambda x: (
            (arctan(x[1]) + arctan(x[2])) ** 2
            + np.maximum(x[3] * x[4] + x[6], 0)
            - 1 / (1 + x[4:9].prod(axis=0) ** 2)
            + (abs(x[7]) / (1 + abs(x[9]))) ** 5
            + x[1:].sum(axis=0)
        ),
        [(1, 2), (3, 4, 6), (4, 5, 6, 7, 8), (7, 9)],
    ),
    "F9": (
        lambda x: (
            tanh(x[1] * x[2] + x[3] * x[4]) * sqrt(abs(x[5]))
            + exp(x[5] + x[6])
            + log((x[6] * x[7] * x[8]) ** 2 + 1)
            + x[9] * x[10]
            + 1 / (1 + abs(x[10]))
        ),
        [(1, 2, 3, 4, 5), (5, 6), (6, 7, 8), (9, 10)],
    ),
    "Faint pairs": (
        lambda x: (
            3 * sin(2 * x[1] + 2 * x[2]) + 2 * abs(x[3] - x[4]) + 0.05 * x[5] * x[6] + 0.03 * cos(2 * x[7] + x[8])
        ),
        [(1, 2), (3, 4), (5, 6), (7, 8)],
    ),
    "Faint product of four": (
        lambda x: exp(x[1] + x[2]) + 2 * x[3] * x[4] + 0.3 * x[5:9].prod(axis=0) + abs(x[9]) + x[5],
        [(1, 2), (3, 4), (5, 6, 7, 8)],
    ),
    "Faint bump": (
        lambda x: (
            2 * np.maximum(x[1], x[2]) + sin(3 * x[3] * x[4]) + 0.2 * exp(-(x[4:9] ** 2).sum(axis=0)) + x[10] ** 3
        ),
        [(1, 2), (3, 4), (4, 5, 6, 7, 8)],
    ),
    "Faint corner": (
        lambda x: 2 * (x[1] > 0.3) * x[2] + sin(8 * x[3]) + 0.3 * (x[4:7].min(axis=0) > 0.2) + 0.1 * x[7] * abs(x[8]),
        [(1, 2), (4, 5, 6), (7, 8)],
    ),
}
SHAPES = [
    lambda z: z,
    np.abs,
    np.square,
    lambda z: sin(3 * z),
    lambda z: z > 0.5,
    lambda z: exp(z / 2),
    lambda z: 0 * z,
]


def function_table(name: str, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, set[tuple[str, str]]]:
    """Inputs from U(-1, 1), the target, and the true pairs."""
    function, groups = (FUNCTIONS | FAINT_FUNCTIONS)[name]
    x = np.random.default_rng(seed).uniform(-1, 1, (11, rows))
    pairs = {(f"x{i}", f"x{j}") for group in groups for i, j in combinations(group, 2)}
    return pd.DataFrame({f"x{i}": x[i] for i in range(1, 11)}), function(x), pairs


def additive_table(rows: int, seed: int, classes: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Six numbers and three categories, all correlated. The mean, or each class's logit, is a sum over single columns.

    classes: 0 for a numeric target, whose noise has heavy tails and grows with the first column.
    """
    random = np.random.default_rng(seed)
    shared = random.choice([0.3, 0.6, 0.9])
    latent = sqrt(shared) * random.normal(size=(rows, 1)) + sqrt(1 - shared) * random.normal(size=(rows, 9))
    table = {}
    effects = []
    for i, z in enumerate(latent.T):
        if i < 6:
            table[f"x{i}"] = exp(z) if i == 5 else z
            effects.append(SHAPES[random.integers(len(SHAPES))](z))
        else:
            levels = np.digitize(z, np.linspace(-2, 2, count := (3, 12, 60)[i - 6]))
            table[f"c{i}"] = np.char.add("v", levels.astype(str))
            effects.append(random.normal(size=count + 1)[levels] * 0.7)
    signal = (np.transpose(effects) - np.mean(effects, axis=1)) @ random.normal(size=(9, max(1, classes))) * 0.6
    if classes:
        return pd.DataFrame(table), (signal + random.gumbel(size=signal.shape)).argmax(axis=1)
    noise = random.choice([0.1, 1.0]) * random.standard_t(5, rows) * (1 + abs(latent[:, 0]) / 2)
    return pd.DataFrame(table), signal[:, 0] + noise
