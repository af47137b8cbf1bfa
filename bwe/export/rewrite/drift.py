"""Interpolation with exact positions.

An offline graph works out where to sample in float32, so its weights get coarser as the input grows: after a second of
audio they have nine bits left. Here a position is a whole number over a constant, and stays exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from bwe.export.rewrite.context import Context
from bwe.export.rewrite.draft import Draft
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.proof import require_known_lengths
from bwe.export.rewrite.resize import centres, time_scale
from bwe.graph.editable import Node, ancestors

_LARGEST_DENOMINATOR = 4096
_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze")

# A function that adds the nodes for int64 numerators, and their denominator.
Ratio = tuple[Callable[[], str], int]


class _InexactError(Exception):
    """A tensor is not made of whole numbers and simple fractions."""


def with_exact_positions(ctx: Context, draft: Draft) -> None:
    """Redo each interpolation whose positions are not binary fractions, be it a Resize or spelt out with Gather."""
    trace, offline = ctx.trace, ctx.trace.offline
    gathers = [n for n in offline.nodes if n.op.startswith("Gather") and trace.is_data(n.inputs[0])]
    indices = ancestors(offline.nodes, [n.inputs[1] for n in gathers], offline.sources)[1] - offline.sources.keys()
    for node in offline.nodes:
        ctx.node = node
        try:
            if node.op == "Resize" and trace.is_data(node.inputs[0]):
                _resize(ctx, draft, node)
            elif node.op == "Sub" and not trace.is_data(node.outputs[0]) and trace.time_axes(node.outputs[0]):
                _fraction(ctx, draft, node, indices)
        except (_InexactError, NotStreamableError):  # the rules stream it as it is, or say why not
            continue


def _is_binary(denominator: int) -> bool:
    return denominator.bit_count() == 1


def _cast(ctx: Context, draft: Draft, name: str, like: str) -> str:
    return draft.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(ctx.trace.values[like].dtype))


def _rounded(draft: Draft, rounding: Node, numerators: str, denominator: int) -> str:
    """Floor rounds down. A Cast rounds towards zero, as Div does."""
    if rounding.op == "Floor":
        numerators = draft.add("Sub", numerators, draft.add("Mod", numerators, np.int64(denominator)))
    return draft.add("Div", numerators, np.int64(denominator))


def _fraction(ctx: Context, draft: Draft, node: Node, indices: set[str]) -> None:
    """`position - floor(position)`, where that floor also picks steps of a signal."""
    trace, (position, name) = ctx.trace, node.inputs
    while (maker := trace.offline.producers.get(name)) and maker.op == "Cast" and maker.inputs[0] != position:
        name = maker.inputs[0]
    roundings = [n for n in trace.offline.nodes if n.inputs[:1] == [position] and _rounds(ctx, n)]
    if not maker or maker not in roundings or not any(rounding.outputs[0] in indices for rounding in roundings):
        return
    numerators, denominator = _ratio(ctx, draft, position)
    if _is_binary(denominator):
        return
    for rounding in roundings:
        with draft.replacing(rounding):
            _cast(ctx, draft, _rounded(draft, rounding, numerators(), denominator), rounding.outputs[0])
    with draft.replacing(node):
        steps = numerators()
        rest = draft.add(
            "Sub", steps, draft.add("Mul", _rounded(draft, maker, steps, denominator), np.int64(denominator))
        )
        draft.add("Div", _cast(ctx, draft, rest, position), np.asarray(denominator, trace.values[position].dtype))


def _rounds(ctx: Context, node: Node) -> bool:
    if node.op != "Cast":
        return node.op == "Floor"
    return (ctx.trace.values[node.inputs[0]].dtype.kind, ctx.trace.values[node.outputs[0]].dtype.kind) == ("f", "i")


def _simple(ctx: Context, name: str) -> Fraction:
    """The simple fraction that a constant is the rounding of."""
    if not ctx.trace.is_constant(name) or (value := ctx.trace.values[name]).size != 1 or not abs(value) < 2**31:
        raise _InexactError
    require_known_lengths(ctx.proof, Node("Identity", [name], [name], name=ctx.node.name))
    fraction = Fraction(float(value.item())).limit_denominator(_LARGEST_DENOMINATOR)
    if np.asarray(float(fraction), value.dtype) != value:
        raise _InexactError
    return fraction


def _ratio(ctx: Context, draft: Draft, name: str) -> Ratio:
    """A tensor that is not data, in whole numbers."""
    trace, node = ctx.trace, ctx.trace.offline.producers.get(name)

    def times(numerators: Callable[[], str], factor: int) -> str:
        return draft.add("Mul", numerators(), np.int64(factor))

    if trace.values[name].dtype.kind == "i":
        return partial(draft.add, "Cast", name, to=TensorProto.INT64), 1
    if node is None or trace.is_constant(name):
        value = _simple(ctx, name)
        whole = np.full(trace.values[name].shape, value.numerator, np.int64)
        return partial(draft.add, "Identity", whole), value.denominator
    op, inputs = node.op, node.inputs
    if op == "Cast":
        return _ratio(ctx, draft, inputs[0])
    if op in _VIEWS:
        source, denominator = _ratio(ctx, draft, inputs[0])
        return lambda: draft.add(op, source(), *inputs[1:], **node.attrs), denominator
    if op in ("Mul", "Div"):
        moving, fixed = sorted(inputs, key=trace.is_constant) if op == "Mul" else inputs
        (source, denominator), factor = _ratio(ctx, draft, moving), _simple(ctx, fixed)
        if not factor or trace.values[moving].ndim < trace.values[fixed].ndim:
            raise _InexactError
        factor = (factor if op == "Mul" else 1 / factor) / denominator
        return partial(times, source, factor.numerator), factor.denominator
    if op in ("Add", "Sub", "Min", "Max", "Clip", "Range"):
        terms = {operand: _ratio(ctx, draft, operand) for operand in inputs if operand}
        common = math.lcm(*(denominator for _, denominator in terms.values()))
        return lambda: draft.add(op, *(x and times(terms[x][0], common // terms[x][1]) for x in inputs)), common
    raise _InexactError


def _weights(node: Node, denominator: int) -> dict[int, np.ndarray]:
    """For each step around a position's floor, its weight at every fraction."""
    past = np.arange(denominator) / denominator
    if node.attrs["mode"] == "linear":
        return {0: 1 - past, 1: past}
    a = node.attrs.get("cubic_coeff_a", -0.75)
    near, far = np.poly1d([a + 2, -a - 3, 0, 1]), np.poly1d([a, -5 * a, 8 * a, -4 * a])
    return {-1: far(1 + past), 0: near(past), 1: near(1 - past), 2: far(2 - past)}


def _resize(ctx: Context, draft: Draft, node: Node) -> None:
    """Other axes are resized as before, and time by a weighted sum of Gathers."""
    trace, source = ctx.trace, node.inputs[0]
    axes = trace.time_axes(source)
    if node.attrs.get("mode", "nearest") == "nearest" or node.attrs.get("exclude_outside") or len(axes) != 1:
        return
    (axis,), like = axes, trace.values[source]
    scale, scales = time_scale(ctx, node, axis)
    ahead, back = centres(ctx, node)
    pace, first = 1 / scale, ahead / scale - back
    denominator = math.lcm(pace.denominator, first.denominator)
    if _is_binary(denominator):
        return
    require_known_lengths(ctx.proof, node)
    if scales is None:
        scales = np.divide(trace.shapes[node.outputs[0]][0], like.shape).astype(np.float32)
    scales[axis], weights = 1, _weights(node, denominator)
    attrs = {key: value for key, value in node.attrs.items() if key != "axes"}
    with draft.replacing(node):
        length = draft.add("Gather", draft.add("Shape", source), np.int64(axis))
        length = draft.add("Div", draft.add("Mul", length, np.int64(scale.numerator)), np.int64(scale.denominator))
        margin = max(-min(weights) - math.floor(first), 0)
        steps = draft.add("Mul", draft.add("Range", np.int64(0), length, np.int64(1)), np.int64(pace * denominator))
        steps = draft.add("Add", steps, np.int64((first + margin) * denominator))
        whole, rest = (draft.add(op, steps, np.int64(denominator)) for op in ("Div", "Mod"))
        source = draft.add("Resize", source, "", scales, **attrs) if (scales != 1).any() else source
        pads = [side * (other == axis) for side in (margin, max(weights)) for other in range(like.ndim)]
        source = draft.add("Pad", source, pads, mode="edge")
        places = draft.add("Add", draft.add("Unsqueeze", whole, [1]), list(weights))
        table = np.stack(list(weights.values()), 1).reshape(denominator, -1, *[1] * (like.ndim - axis - 1))
        shares = draft.add("Gather", table.astype(like.dtype), rest)
        terms = draft.add("Mul", draft.add("Gather", source, places, axis=axis), shares)
        draft.add("ReduceSum", terms, [axis + 1], keepdims=0)
