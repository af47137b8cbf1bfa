"""Assignment to places that the signals or the state choose, as in a ring. Each place looks for its own update."""

from __future__ import annotations

import math

import numpy as np

from bwe.targets.c.expression import INT
from bwe.targets.c.ops.arithmetic import clip
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.tensor import Tensor, apply, take


def _wrapped(indices: Tensor, length: int) -> Tensor:
    return apply("where", apply("less", indices, 0), indices + length, indices)


def _assigned(data: Tensor, axis: int, places: Tensor, updates: Tensor) -> Tensor:
    """`data` with `updates` at `places` along `axis`. Of two for one place, the later stands."""
    before, after, count = places.shape[:axis], places.shape[axis + 1 :], places.shape[axis]
    here = Tensor.constant(np.arange(data.shape[axis]).reshape(-1, *[1] * len(after)))
    if count == 1:
        return apply("where", apply("equal", places, here), updates, data)
    serials = Tensor.constant(np.arange(count).reshape(-1, 1, *[1] * len(after)))
    hits = apply("where", apply("equal", places.stored().reshape(*before, count, 1, *after), here), serials, -1)
    latest = hits.reduce("max", [axis]).reshape(*before, data.shape[axis], *after).stored()
    chosen = take(updates, axis, clip(latest, 0, None).stored().broadcast(data.shape))
    return apply("where", apply("less", latest, 0), data, chosen)


@rule("ScatterElements")
def scatter_elements(node: Operation) -> Tensor:
    node.require(reduction="none")
    data, axis = node[0], node.axis(0)
    if any(size != data.shape[other] for other, size in enumerate(node[1].shape) if other != axis):
        raise node.refusal("with indices for only a part of the other axes")
    return _assigned(data, axis, _wrapped(node[1].cast(INT), data.shape[axis]), node[2])


@rule("ScatterND")
def scatter_nd(node: Operation) -> Tensor:
    node.require(reduction="none")
    data, depth = node[0], node[1].shape[-1]
    coordinates = node[1].cast(INT).reshape(-1, depth).stored().split(1, depth)
    places = _wrapped(coordinates[0], data.shape[0])
    for coordinate, size in zip(coordinates[1:], data.shape[1:], strict=False):
        places = places * size + _wrapped(coordinate, size)
    rows = data.reshape(math.prod(data.shape[:depth]), -1)
    return _assigned(rows, 0, places, node[2].reshape(places.shape[0], -1)).reshape(*data.shape)
