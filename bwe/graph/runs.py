"""8-bit weights that are small enough to be summed in 16 bits, which doubles the rate of x86 without VNNI.

Its byte product adds neighbouring pairs of terms into 16-bit sums. A *run* is the terms that one such sum collects
before it is widened: every other pair of `BLOCK` neighbours. Times unsigned bytes, a run cannot overflow if its
positive weights add up to `LIMIT` at most, and its negative ones too.
"""

from __future__ import annotations

import numpy as np

BLOCK = 32
LIMIT = 2**15 // 255


def as_runs(weights: np.ndarray) -> np.ndarray:
    """`[..., terms]` as `[..., blocks, BLOCK // 4, 2, 2]`, in which `RUN_AXES` span one run."""
    return weights.reshape(*weights.shape[:-1], -1, BLOCK // 4, 2, 2)


RUN_AXES = (-3, -1)


def run_sizes(weights: np.ndarray) -> np.ndarray:
    """For each run along the last axis, the larger of its positive and its negative sum."""
    runs = as_runs(weights.astype(np.float32))
    return np.maximum(runs.clip(min=0).sum(RUN_AXES, keepdims=True), -runs.clip(max=0).sum(RUN_AXES, keepdims=True))


def is_bounded(codes: np.ndarray) -> bool:
    """Whether no run along the last axis can overflow."""
    return codes.shape[-1] % BLOCK == 0 and bool(run_sizes(codes).max() <= LIMIT)
