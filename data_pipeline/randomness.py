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
    mask = (1 << half) - 1
    positions = index.astype(np.uint64)
    pending = np.arange(len(positions))
    while len(pending):
        left = positions[pending] >> half
        right = positions[pending] & mask
        for turn in range(6):
            left, right = right, left ^ (bits(right, *key, turn) & mask)
        positions[pending] = (left << half) | right
        pending = pending[positions[pending] >= size]
    return positions.astype(np.int64)


def permutation(size: int, *key: int | str) -> np.ndarray:
    """The numbers of range(size) in random order."""
    return np.argsort(bits(np.arange(size), *key), kind="stable")
