"""Operators that act within a frame. They only need their branches aligned, and are the rule for anything unlisted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bwe.export.rewrite import attention, positions
from bwe.export.rewrite.context import ANY, Context, Flow, Outcome, Value, rule
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.history import aligned
from bwe.export.rewrite.trace import Offline
from bwe.graph.editable import Node, Operand, ancestors
from bwe.graph.operators import einsum_labels

_REDUCTIONS = ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# The default of each operator's `axis` attribute.
_ONE_AXIS = {"LogSoftmax": -1, "Hardmax": -1, "LpNormalization": -1, "TopK": -1, "ArgMax": 0, "ArgMin": 0, "DFT": 1}
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_OVER_SPACE = ("InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")


def operands(ctx: Context, names: Sequence[str]) -> list[Value]:
    """What `names` have become, with the flows among them aligned and position tensors generated to match."""
    trace = ctx.trace
    generated = [n for n in names if n and not trace.is_data(n) and n not in ctx.values and trace.time_axes(n)]
    values = {name: ctx.value(name) for name in names if name not in generated}
    flows = {name: value for name, value in values.items() if isinstance(value, Flow)}
    # Padding stays ahead of the first hop only while it is the same for every input.
    settle = bool(generated) or any(trace.is_data(name) for name in values.keys() - flows.keys())
    branches = aligned(ctx, list(flows.values()), settle) if flows else []
    values.update(zip(flows, branches, strict=True))
    for name in generated:
        values[name] = positions.generate(ctx, name, branches[0].delay * branches[0].outer if branches else 0)
    return [values[name] for name in names]


def same_steps(
    ctx: Context, op: str, inputs: Sequence[Value | Operand], attrs: dict[str, Any], lead: Flow | None = None
) -> list[Value]:
    """Emit a node whose outputs keep the steps and the delay of `lead`, or of its first signal."""
    flows = [item for item in inputs if isinstance(item, Flow)]
    lead = lead or max(flows, key=lambda x: (x.band is not None, x.outer))
    results: list[Value] = []
    for index, name in enumerate(ctx.emit(op, inputs, attrs)):
        if name and lead.band:
            results.append(attention.result(ctx, name, flows, lead.band, index))
        else:
            results.append(name and ctx.result(name, flows, lead.steps, lead.delay, output=index, outer=lead.outer))
    return results


@rule(ANY)
def within_frames(ctx: Context, node: Node) -> Outcome:
    if any(isinstance(x, Flow) and x.band for x in map(ctx.values.get, node.inputs)):
        return same_steps(ctx, node.op, attention.operands(ctx, node), node.attrs)
    inputs = operands(ctx, node.inputs)
    if not any(isinstance(item, Flow) for item in inputs):
        raise ctx.refuse("the length of its output depends on that of the whole input", "Take it out of the graph")
    return same_steps(ctx, node.op, inputs, node.attrs)


def _mixed_axes(ctx: Context, node: Node, rank: int) -> Sequence[int]:
    if node.op in _OVER_SPACE:
        return range(2, rank)
    if node.op == "LayerNormalization":
        return range(node.attrs.get("axis", -1) % rank, rank)
    if node.op == "MeanVarianceNormalization":
        return node.attrs.get("axes", (0, 2, 3))
    if node.op == "Trilu":
        return -2, -1
    if node.op == "DFT" and ctx.trace.offline.opset >= 20:
        return ctx.integers(node.input(2), [-2])
    if node.op in _ONE_AXIS:
        return [node.attrs.get("axis", _ONE_AXIS[node.op])]
    axes = node.attrs.get("axes") or ctx.integers(node.input(1))
    return axes or ([] if node.attrs.get("noop_with_empty_axes") else range(rank))


def require_other_axes(ctx: Context, x: Flow, axes: Sequence[int]) -> None:
    if {x.axis, x.key_axis} & {axis % x.rank for axis in axes}:
        raise ctx.refuse(
            "it works over all of time, so every output depends on the end of the input",
            "Normalise or pool within a frame, over a bounded window, or cumulatively",
        )


@rule(*(f"Reduce{kind}" for kind in _REDUCTIONS), *_ONE_AXIS, *_OVER_SPACE)
@rule("LayerNormalization", "MeanVarianceNormalization", "Trilu")
def across_axes(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    axes = _mixed_axes(ctx, node, x.rank)
    require_other_axes(ctx, x, axes)
    if node.op == "DFT":
        return within_frames(ctx, replace(node, inputs=node.inputs[:2], attrs={**node.attrs, "axis": axes[0] % x.rank}))
    return within_frames(ctx, node)


@rule("Softmax")
def softmax(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    axis = node.attrs.get("axis", -1) % x.rank
    if axis == x.key_axis:
        return same_steps(ctx, node.op, [attention.without_empty_slots(ctx, x)], node.attrs)
    require_other_axes(ctx, x, [axis])
    return within_frames(ctx, node)


@rule("MatMul", "Einsum", "Gemm")
def product(ctx: Context, node: Node) -> Outcome:
    paired = [isinstance(x, Flow) and x.band is not None for x in map(ctx.values.get, node.inputs)]
    pairs_steps = len(ctx.trace.time_axes(node.outputs[0])) == 2
    if pairs_steps and not any(paired):
        return [attention.scores(ctx, node)]
    if any(paired) and not pairs_steps:
        return attention.weighted_sum(ctx, node)
    if any(paired) and _sums_over_time(ctx, node):
        raise ctx.refuse(
            "it multiplies two matrices that each pair steps with steps", "Apply them to the values in turn"
        )
    return within_frames(ctx, node)


def _sums_over_time(ctx: Context, node: Node) -> bool:
    axes, ranks = list(map(ctx.trace.time_axes, node.inputs)), [len(ctx.trace.shapes[x][0]) for x in node.inputs]
    if node.op != "Einsum":
        return ranks[0] - 1 in axes[0]
    terms, output = einsum_labels(node.attrs["equation"], ranks)
    return any(term[axis] not in output for term, own in zip(terms, axes, strict=True) for axis in own)


def require_no_chance(offline: Offline) -> None:
    """Before any trace, in which random numbers would seem to depend on the length."""
    for node in (offline.nodes[position] for position in ancestors(offline.nodes, offline.outputs)[0]):
        if node.op in _RANDOM:
            reason = "it draws random numbers, so no export could be checked"
            raise NotStreamableError(node, reason, "Feed the noise as an input")
        if (
            node.op == "Dropout"
            and offline.weights.get(node.input(2))
            and offline.weights.get(node.input(1), np.ones(1))
        ):
            reason = "it drops values at random, as in training"
            raise NotStreamableError(node, reason, "Call eval() before the export, and give dropout training=False")
