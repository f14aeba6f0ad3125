"""Counter-based random numbers: a pure function of (seed, step, index in the mini-batch).

There is no generator state, so all engines, devices, shards and resumed runs get the same numbers.
"""

import torch
from torch import Tensor

# The random streams. Hidden layer k's dropout uses DROPOUT + k.
ERASING, FLIPPING, SAMPLING, DISTORTION, INPUT_DROPOUT, DROPOUT = range(-2, 4)

_GOLDEN_RATIO = 0x61C88647  # consecutive multiples of it spread evenly over 32 bits


def hash_int32(x: Tensor) -> Tensor:
    """Hash int32 values bijectively. The masks emulate an unsigned shift, which torch lacks."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


def derive_step_keys(seed: int, steps: Tensor) -> Tensor:
    steps = steps.int()
    return hash_int32(hash_int32(steps) ^ hash_int32(steps.new_full((), seed) + _GOLDEN_RATIO))


def derive_sample_keys(step_key: Tensor, stream: int, sample_indices: Tensor) -> Tensor:
    """Return a distinct random int32 key for each of `sample_indices`, in the random stream `stream`."""
    return hash_int32(hash_int32(sample_indices) ^ hash_int32(step_key + stream))


def uniform(keys: Tensor, width: int) -> Tensor:
    """Return numbers in [0, 1) with shape (m, width), from sample `keys` of shape (m, 1)."""
    columns = torch.arange(width, dtype=torch.int32, device=keys.device)
    return (hash_int32(keys + columns * _GOLDEN_RATIO) & 0xFFFFFF).float() / 2**24


def generate_dropout_mask(keys: Tensor, width: int, rate: float) -> Tensor:
    """Return an inverted-dropout mask of shape (m, width): 0 with probability `rate`, otherwise 1 / (1 − rate)."""
    return (uniform(keys, width) >= rate).float() / (1 - rate)
