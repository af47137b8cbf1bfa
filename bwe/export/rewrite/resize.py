"""Resize: local to a hop when it repeats steps, and a sliding window when it interpolates."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from bwe.export.rewrite.context import Context, Value, rule
from bwe.export.rewrite.history import edge_padded, part, require_plain_time, settled, windows
from bwe.graph.editable import Node, Operand, ancestors

_LONGEST_PERIOD_STEPS = 4096
_HALF = Fraction(1, 2)
# Output step o reads around (o + a) / scale - b.
_CENTRES: dict[str, tuple[Fraction | int, Fraction | int]] = {
    "asymmetric": (0, 0),
    "half_pixel": (_HALF, _HALF),
    "half_pixel_symmetric": (_HALF, _HALF),
    "pytorch_half_pixel": (_HALF, _HALF),
    "tf_half_pixel_for_nn": (_HALF, 0),
}
_ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
}


def centres(ctx: Context, node: Node) -> tuple[Fraction | int, Fraction | int]:
    mapping = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    if mapping not in _CENTRES or node.attrs.get("antialias"):
        raise ctx.refuse(
            "where it samples depends on the length of the whole input", "Use align_corners=False, without antialiasing"
        )
    return _CENTRES[mapping]


def _reach(ctx: Context, node: Node, scale: Fraction) -> tuple[int, int]:
    """The first and last input steps that the first `scale.numerator` outputs read."""
    ahead, back = centres(ctx, node)
    first, last = ((step + ahead) / scale - back for step in (0, scale.numerator - 1))
    mode = node.attrs.get("mode", "nearest")
    if mode == "nearest":
        rounded = _ROUNDINGS[node.attrs.get("nearest_mode", "round_prefer_floor")]
        return rounded(first), rounded(last)
    return math.floor(first) - (mode == "cubic"), math.ceil(last) + (mode == "cubic")


def _require_known_pace(ctx: Context, node: Node) -> None:
    """A Resize to the length of another input runs at any ratio between the two, so the graph does not show it."""
    offline = ctx.trace.offline
    clocks = {spec.name: spec.clock for spec in ctx.trace.inputs if spec.clock}
    own, target = ({clocks[n] for n in ancestors(offline.nodes, [name])[1] if n in clocks} for name in node.inputs[::3])
    if target - own and not ctx.options.paces and len({spec.hop for spec in ctx.trace.inputs if spec.clock}) == 1:
        raise ctx.refuse(
            "it stretches one input to the length of another, so their rates are unknown",
            "Give the first input's hop with --hop, and the other's with --input-hop INPUT=N",
        )


def time_scale(ctx: Context, node: Node, axis: int) -> tuple[Fraction, np.ndarray | None]:
    """The ratio along time; and the scale of every axis, unless the node is given sizes."""
    inputs, outputs = ctx.trace.shapes[node.inputs[0]], ctx.trace.shapes[node.outputs[0]]
    scales = None
    if node.input(2) and ctx.constant(node.inputs[2]).size:
        scales = np.ones(len(inputs[0]), np.float32)
        scales[node.attrs.get("axes", slice(None))] = ctx.constant(node.inputs[2])
        ratios = {Fraction(float(scales[axis])).limit_denominator(_LONGEST_PERIOD_STEPS)}
        if not math.isclose(min(ratios), scales[axis], rel_tol=2**-22):
            raise ctx.refuse(
                f"its scale of {scales[axis]:.8g} would drift away from {min(ratios)}, the nearest simple ratio",
                "Resize by an exact ratio of small whole numbers",
            )
    else:
        _require_known_pace(ctx, node)
        ratios = {Fraction(new[axis], old[axis]) for old, new in zip(inputs, outputs, strict=True)}
    if len(ratios) > 1:
        raise ctx.refuse("its scale changes with the length of the input", "Resize by a constant factor")
    return ratios.pop(), scales


@rule("Resize")
def resize(ctx: Context, node: Node) -> Value:
    x = ctx.flow(node.inputs[0])
    scale, scales = time_scale(ctx, node, x.axis)
    up, down, steps = scale.numerator, scale.denominator, ctx.whole(x.steps * scale)
    x = settled(ctx, x) if x.edge else x
    delay, behind = x.delay, 0
    if scale != 1:
        require_plain_time(ctx, x)
        first, last = _reach(ctx, node, scale)
        behind, ahead = max(-(first // down), 0), max(last // down, 0)
        x, blocks = windows(ctx, edge_padded(ctx, x, behind * down), (behind + 1 + ahead) * down, down)
        x, delay = part(ctx, x, 0, x.steps - x.steps % down), blocks * up
    length = int(x.shape[x.axis] * scale)
    attrs = dict(node.attrs)
    mapping = attrs.get("coordinate_transformation_mode", "")
    if mapping == "half_pixel_symmetric" or (mapping == "pytorch_half_pixel" and length == 1):
        attrs["coordinate_transformation_mode"] = "half_pixel"
    sizes = [length if axis == x.axis else size for axis, size in enumerate(ctx.trace.shapes[node.outputs[0]][0])]
    target: list[Operand] = ["", sizes] if scales is None else [scales]
    (name,) = ctx.emit("Resize", [x, "", *target], attrs)
    if length != steps * x.outer:
        name = ctx.graph.slice(name, x.axis, behind * up, behind * up + steps)
    return ctx.result(name, [x], steps, delay, outer=x.outer)
