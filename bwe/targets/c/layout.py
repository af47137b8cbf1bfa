"""Layout inference. An order lists a tensor's axes from the outermost in memory to the innermost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from bwe.targets.c.expression import Expr, Role, Shape

LANES = 16  # of the widest vectors; a layout that fills those fills narrower ones too


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. Axes of length 1 get 0, so that equal layouts have equal strides."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return tuple(strides)


def with_innermost(order: Iterable[int], inner: int) -> list[int]:
    return [*(axis for axis in order if axis != inner), inner]


def natural_order(shape: Shape, expr: Expr) -> list[int]:
    """The order in which `expr` is cheapest to store: its largest operand's, or what fills a product's vectors."""
    reduction = expr.reduction()
    operands = (reduction.args[0] if reduction else expr).views()
    variables = [view for view in operands if view.buffer.role is not Role.CONSTANT]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    units = [axis for axis, size in enumerate(shape) if size <= 1]
    if not variables:
        return units + axes
    largest = max(variables, key=lambda view: math.prod(shape[axis] for axis in axes if view.strides[axis]))
    if reduction is None:
        return units + sorted(axes, key=lambda axis: -abs(largest.strides[axis]) or -math.inf)

    axes.sort(key=lambda axis: -abs(variables[0].strides[axis]))
    # Constants are repacked to suit, so only the variables decide which axes can be loaded as vectors.
    loadable = [axis for axis in axes if shape[axis] >= 4 and all(view.strides[axis] in (0, 1) for view in variables)]
    if loadable:
        inner = max(reversed(loadable), key=lambda axis: min(shape[axis], LANES))
        axes = with_innermost(axes, inner)
    return units + axes


def filling_order(shape: Shape, order: Sequence[int], lanes: int) -> list[int]:
    """`order`, but if its innermost axis would waste part of a vector, one that is exactly a vector goes there.

    The outermost stays. Attention's heads can be such an axis, and then no sum or softmax has to cross lanes.
    """
    axes = [axis for axis in order[1:] if shape[axis] > 1]
    whole = [axis for axis in axes if shape[axis] == lanes]
    if not whole or shape[axes[-1]] % lanes == 0:
        return list(order)
    return with_innermost(order, whole[-1])


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Split a reshape into the shortest runs of old and new axes that hold the same elements."""
    sources = [axis for axis, size in enumerate(old) if size != 1]
    targets = [axis for axis, size in enumerate(new) if size != 1]
    groups = []
    while sources:
        before, after = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(old[axis] for axis in before) - math.prod(new[axis] for axis in after):
            if gap < 0:
                before.append(sources.pop(0))
            else:
                after.append(targets.pop(0))
        groups.append((before, after))
    return groups
