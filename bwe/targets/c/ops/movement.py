"""Operators that only rearrange elements. Most change a view and cost nothing."""

from __future__ import annotations

import numpy as np

from bwe.targets.c.expression import INT
from bwe.targets.c.layout import LANES
from bwe.targets.c.ops.arithmetic import clip
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.tensor import Tensor, apply, concat, pad, take

_RUN_ELEMENTS = 32  # that take as long to fetch by their indices as a kernel that copies one run


def select(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    """`np.take` with constant positions, `[count]`."""
    steps = set(np.diff(positions).tolist()) or {1}
    if len(steps) == 1:
        return x.slice(axis, int(positions[0]), len(positions), steps.pop())
    runs = _runs(positions)
    straight = all(len(run) == np.ptp(run) + 1 >= LANES // 2 for run in runs)
    if straight and len(runs) * _RUN_ELEMENTS <= x.size // x.shape[axis] * len(positions):
        return concat([select(x.stored(), axis, run) for run in runs], axis)
    indices = Tensor.constant(positions.reshape(-1, *[1] * (x.rank - axis - 1)))
    return take(x, axis, indices.broadcast((*x.shape[:axis], len(positions), *x.shape[axis + 1 :])))


def _runs(positions: np.ndarray) -> list[np.ndarray]:
    """`positions` cut wherever they stop rising or falling by one."""
    return np.split(positions, np.flatnonzero(np.abs(np.diff(positions)) != 1) + 1)


def _in_range(indices: Tensor, length: int) -> Tensor:
    """Indices that come from signals are clamped, so that no input can read outside a table."""
    indices = indices.stored()
    return clip(apply("where", apply("less", indices, 0), indices + length, indices), 0, length - 1)


@rule("Identity", "Dropout")
def identity(node: Operation) -> Tensor:
    node.attribute("seed")
    if node.optional(2) and node.constant(2).any():
        raise node.refusal("in training mode")
    return node[0]


@rule("Transpose")
def transpose(node: Operation) -> Tensor:
    return node[0].transpose(*node.attribute("perm", reversed(range(node[0].rank))))


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: Operation) -> Tensor:
    node.unread -= {"allowzero", "axis"}  # the graph has the shape that they lead to
    return node[0].reshape(*node.shape())


@rule("Expand")
def expand(node: Operation) -> Tensor:
    return node[0].broadcast(node.shape())


@rule("Tile")
def tile(node: Operation) -> Tensor:
    x, repeats = node[0], node.integers(1)
    axes = [item for axis, size in enumerate(x.shape) for item in ((repeats[axis], None, 0), (size, axis, 1))]
    return x.index(axes).reshape(*node.shape())


@rule("Slice")
def sliced(node: Operation) -> Tensor:
    x, starts = node[0], node.integers(1)
    axes, steps = node.integers(3, default=range(len(starts))), node.integers(4, default=[1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.integers(2), steps, strict=True):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.slice(axis, kept.start, len(kept), step)
    return x


@rule("Split")
def split(node: Operation) -> list[Tensor]:
    x, axis = node[0], node.axis(0)
    node.attribute("num_outputs")
    sizes = [node.shape(part)[axis] for part in range(len(node.outputs))]
    return [x.slice(axis, sum(sizes[:part]), size) for part, size in enumerate(sizes)]


@rule("Concat")
def concatenate(node: Operation) -> Tensor:
    return concat(node.inputs, node.axis(0))


@rule("Pad")
def padded(node: Operation) -> Tensor:
    x, counts, mode = node[0], node.integers(1), node.attribute("mode", "constant")
    axes = [axis % x.rank for axis in node.integers(3, default=range(x.rank))]
    pads = {axis: (counts[i], counts[i + len(axes)]) for i, axis in enumerate(axes)}
    if mode == "constant":
        fill = node.optional(2)
        return pad(x, pads, fill if fill and fill.size else 0)
    x = pad(x, {axis: (min(before, 0), min(after, 0)) for axis, (before, after) in pads.items()})
    for axis, sides in pads.items():
        x = select(x, axis, np.pad(np.arange(x.shape[axis]), np.maximum(sides, 0), mode))
    return x


@rule("Gather")
def gather(node: Operation) -> Tensor:
    x, indices, axis = node[0], node[1], node.axis(0)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if (positions := indices.value) is not None:
        result = select(x, axis, positions.reshape(-1) % x.shape[axis])
    else:
        column = _in_range(indices, x.shape[axis]).reshape(-1, *[1] * len(after))
        result = take(x, axis, column.broadcast((*before, indices.size, *after)))
    return result.reshape(*before, *indices.shape, *after)


@rule("GatherElements")
def gather_elements(node: Operation) -> Tensor:
    return take(node[0], node.axis(0), _in_range(node[1].cast(INT), node[0].shape[node.axis(0)]))


@rule("DepthToSpace")
def depth_to_space(node: Operation) -> Tensor:
    (batch, _, height, width), block = node[0].shape, node.attribute("blocksize")
    if node.attribute("mode", "DCR") == "DCR":
        blocks = node[0].reshape(batch, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = node[0].reshape(batch, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(*node.shape())


@rule("SpaceToDepth")
def space_to_depth(node: Operation) -> Tensor:
    (batch, channels, height, width), block = node[0].shape, node.attribute("blocksize")
    blocks = node[0].reshape(batch, channels, height // block, block, width // block, block)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(*node.shape())


@rule("Trilu")
def triangle(node: Operation) -> Tensor:
    keep = np.triu if node.attribute("upper", 1) else np.tril
    mask = keep(np.ones(node[0].shape[-2:], bool), node.integers(1, default=[0])[0])
    return apply("where", Tensor.constant(mask), node[0], 0)
