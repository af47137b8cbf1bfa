"""8-bit weights that are small enough to be summed in 16 bits, which nearly doubles the rate of x86 without VNNI.

Its byte product adds neighbouring pairs of terms into 16-bit sums. A *run* is the terms that one such sum collects
before it is widened: every other pair in a block of neighbouring channels. Times unsigned bytes, a run cannot overflow
if its positive weights add up to `LIMIT` at most, and its negative ones too.
"""

from __future__ import annotations

import numpy as np

LIMIT = 2**15 // 255
RUN_AXES = (-3, -1)
_MOST_PAIRS = 8  # twice as many would save 3% of the arithmetic, and round the weights 3 dB more coarsely


def pairs_a_run(channels: int) -> int:
    """The most that divide the channels into equal blocks, or 0 if they have no runs."""
    return max((pairs for pairs in range(2, _MOST_PAIRS + 1) if channels % (4 * pairs) == 0), default=0)


def as_runs(weights: np.ndarray) -> np.ndarray:
    """`[..., channels]` as `[..., blocks, pairs, 2, 2]`, in which `RUN_AXES` span one run."""
    return weights.reshape(*weights.shape[:-1], -1, pairs_a_run(weights.shape[-1]), 2, 2)


def run_sizes(weights: np.ndarray) -> np.ndarray:
    """For each run, the larger of its positive and its negative sum."""
    runs = as_runs(weights.astype(np.float32))
    return np.maximum(runs.clip(min=0).sum(RUN_AXES), -runs.clip(max=0).sum(RUN_AXES))


def is_bounded(codes: np.ndarray) -> bool:
    """Whether `[..., channels]` has runs, and none can overflow."""
    return pairs_a_run(codes.shape[-1]) > 0 and bool(run_sizes(codes).max() <= LIMIT)
