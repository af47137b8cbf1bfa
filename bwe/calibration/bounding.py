"""The nearest 8-bit codes whose runs fit 16-bit sums. See `bwe.graph.runs`."""

from __future__ import annotations

import numpy as np

from bwe.graph.runs import LIMIT, RUN_AXES, as_runs, run_sizes

# Of the scale at which an output's largest run just fits. A finer one rounds better, and must shrink more runs.
_SCALES = (1.0, 0.94, 0.88, 0.82)
_LARGEST_CODE = 127


def bounded_codes(weights: np.ndarray, smallest_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The codes of `[outputs, taps, channels]`, and `[outputs, 1, 1]` scales."""
    widest = np.maximum(run_sizes(weights).max((1, 2, 3)) / LIMIT, smallest_scale)[:, None, None]
    scales = np.stack([widest * share for share in _SCALES]).astype(np.float32)
    steps = weights / scales
    codes = _fitted(steps.clip(0, _LARGEST_CODE)) - _fitted((-steps).clip(0, _LARGEST_CODE))
    best = ((codes * scales - weights) ** 2).sum((2, 3)).argmin(0), np.arange(len(weights))
    return codes[best].astype(np.int8), scales[best]


def _fitted(sizes: np.ndarray) -> np.ndarray:
    """Rounded, and then each run that is too large lowered one step at a time, wherever that adds the least error."""
    runs = np.moveaxis(as_runs(sizes), RUN_AXES, (-2, -1))
    exact = runs.reshape(-1, runs.shape[-2] * runs.shape[-1])
    codes = np.rint(exact)
    over = np.arange(len(codes))
    while len(over := over[codes[over].sum(1) > LIMIT]):
        codes[over, np.where(codes[over] > 0, codes[over] - exact[over], -np.inf).argmax(1)] -= 1
    return np.moveaxis(codes.reshape(runs.shape), (-2, -1), RUN_AXES).reshape(sizes.shape)
