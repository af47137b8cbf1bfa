"""Nearest and linear Resize, as reads at constant positions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bwe.targets.c.ops.movement import select
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.tensor import Tensor

_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(node: Operation, old: int, new: int, scale: np.float32) -> np.ndarray:
    """Where each output lies on the input's axis, in single precision like ONNX Runtime, so that ties agree."""
    steps = np.arange(new, dtype=np.float32)
    mode = node.attribute("coordinate_transformation_mode", "half_pixel")
    if mode == "asymmetric":
        return steps / scale
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and new == 1):
        return steps * (old - 1) / max(new - 1, 1)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (steps + 0.5) / scale - 0.5
    raise node.refusal(f"with the coordinates {mode}")


@rule("Resize")
def resize(node: Operation) -> Tensor:
    x, mode = node[0], node.attribute("mode", "nearest")
    node.require(antialias=0, keep_aspect_ratio_policy="stretch")
    node.unread -= {"cubic_coeff_a", "exclude_outside", "extrapolation_value"}  # for modes that are refused
    rounding = _ROUNDING[node.attribute("nearest_mode", "round_prefer_floor")]
    if mode == "cubic":
        raise node.refusal("in cubic mode")
    sizes = node.integers(3)
    for i, axis in enumerate(axis % x.rank for axis in node.attribute("axes", range(x.rank))):
        old = x.shape[axis]
        scale = np.float32(sizes[i] / old if sizes else node.constant(2)[i])
        positions = _positions(node, old, sizes[i] if sizes else int(np.float32(old) * scale), scale).clip(0, old - 1)
        lower = rounding(positions) if mode == "nearest" else np.floor(positions)
        share = positions - lower
        if mode == "nearest" or not share.any():
            x = select(x, axis, lower.astype(np.int64))
            continue
        below, above = (select(x.stored(), axis, side.astype(np.int64)) for side in (lower, np.ceil(positions)))
        x = below + (above - below) * Tensor.constant(share.reshape(-1, *[1] * (x.rank - axis - 1)), x.kind)
    return x
