"""Random numbers as pure functions of integers: the same on any worker, in any order, with any NumPy."""

from hashlib import blake2b

import numpy as np


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64, on uint64."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def stream(*key: int | str) -> int:
    """The 64-bit seed of the random stream that a key names."""
    return int.from_bytes(blake2b("/".join(map(str, key)).encode(), digest_size=8).digest(), "little")


def bits(index: np.ndarray, *key: int | str) -> np.ndarray:
    """64 random bits for each index. Different keys give independent streams."""
    return _mix(index.astype(np.uint64) * 0x9E3779B97F4A7C15 + stream(*key))


def uniform(index: np.ndarray, *key: int | str) -> np.ndarray:
    """A number in [0, 1) for each index."""
    return (bits(index, *key) >> 11) * 2.0**-53


def permute(index: np.ndarray, size: int, *key: int | str) -> np.ndarray:
    """Where a random permutation of range(size) sends each index, without building the permutation.

    A Feistel network permutes the enclosing power of four; what lands outside `size` goes through it again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    # Each round's random function of `half` bits, as a table.
    rounds = [(bits(np.arange(1 << half), *key, turn) % (1 << half)).astype(np.int64) for turn in range(6)]
    positions = index.astype(np.int64)
    pending = np.arange(len(positions))
    while len(pending):
        left, right = np.divmod(positions[pending], 1 << half)
        for function in rounds:
            left ^= function.take(right)
            left, right = right, left
        positions[pending] = permuted = (left << half) | right
        pending = pending[permuted >= size]
    return positions


def permutation(size: int, *key: int | str) -> np.ndarray:
    """The numbers of range(size) in random order."""
    return np.argsort(bits(np.arange(size), *key), kind="stable")
