"""Which keys an attention's masks let each query see, over an input long enough to show all that they do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bwe.export.rewrite.context import Context
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.proof import Course, IrregularError, joined
from bwe.graph.editable import Node

BLOCKS_BELOW = -9e3
MOST_MASK_ELEMENTS = 2**29
WIDEST_PATTERN_STEPS = 3200  # a band of 2,048 steps, and two periods of its chunks
_MASKINGS: dict[str, Callable[..., np.ndarray]] = {"Add": np.add, "Sub": np.subtract, "Where": np.where}
_VIEWS = ("Cast", "Expand", "Identity", "Reshape", "Unsqueeze")


@dataclass(frozen=True)
class Site:
    """One attention: its Softmax, the nodes that may mask it, and the key axis of every tensor on the way."""

    softmax: Node
    masks: list[Node]
    key_axes: dict[str, int]


def find_site(ctx: Context, scores: str) -> Site:
    trace, reached = ctx.trace, {scores}
    for softmax in trace.offline.nodes:
        if reached.intersection(softmax.inputs) and len(trace.time_axes(softmax.outputs[0])) == 2:
            if softmax.op == "Softmax":
                break
            reached.update(softmax.outputs)
    else:
        raise ctx.refuse("it relates every time step to every other", "Follow it with a banded mask and a Softmax")
    source = softmax.inputs[0]
    key_axes = {source: softmax.attrs.get("axis", -1) % len(trace.shapes[source][0])}
    if key_axes[source] not in trace.time_axes(source):
        raise NotStreamableError(softmax, "its input relates every time step to every other", "Normalise over keys")
    masks, pending = [], [source]
    while pending:
        name = pending.pop()
        node = trace.offline.producers[name]
        masks += [node] if node.op in ("Add", "Sub", "Where") else []
        for operand in filter(None, node.inputs):
            if len(axes := trace.time_axes(operand)) == 2 and operand not in key_axes:
                turned = node.op == "Transpose" and "perm" in node.attrs
                order = trace.time_axes(name).index(key_axes[name])
                key_axes[operand] = node.attrs["perm"][key_axes[name]] if turned else axes[order]
                pending += [operand] if trace.is_data(operand) else []
    return Site(softmax, masks, key_axes)


class Masks:
    """The terms of a site's masks that are known for ever.

    Any other term, such as a bias by the logarithm of the lag, is taken to block nothing. That can only widen the band.
    """

    def __init__(self, ctx: Context, site: Site, steps_per_hop: int, least_steps: int) -> None:
        self._ctx, self._site, self._steps_per_hop, self._least_steps = ctx, site, steps_per_hop, least_steps
        trace = ctx.trace
        self._nodes = [
            n for n in site.masks if any(not trace.is_data(x) and len(trace.time_axes(x)) > 1 for x in n.inputs)
        ]
        self._known: list[str] = []
        self.unknown: list[Course] = []
        for node in self._nodes:
            for name in node.inputs:
                self._sort(name)
        self.course = joined(map(ctx.proof.course, self._known))

    def _pattern_hops(self, course: Course) -> int:
        return self._ctx.proof.hops(course.onset + course.lag + 2 * course.period)

    def _is_near(self, course: Course) -> bool:
        return self._pattern_hops(course) * self._steps_per_hop <= max(WIDEST_PATTERN_STEPS, self._least_steps)

    def _sort(self, name: str) -> None:
        if self._ctx.trace.is_data(name):
            return
        course = self._ctx.proof.course(name)
        # A window is the way out for a band that is too wide, and cuts off whatever lies that far back.
        windowed = self._ctx.options.attention_window and self._is_near(Course(course.turns, 0, course.period))
        if not course.curve and (course.stored or windowed or self._is_near(course)):
            self._known.append(name)
        elif parts := self._parts(name):
            for part in parts:
                self._sort(part)
        else:
            self.unknown.append(course)

    def _parts(self, name: str) -> list[str]:
        """The terms of a float tensor that is a sum or a choice."""
        trace, node = self._ctx.trace, self._ctx.trace.offline.producers[name]
        if trace.values[name].dtype.kind != "f" or node.op not in (*_MASKINGS, *_VIEWS):
            return []
        if node.op in _MASKINGS:
            return node.inputs
        before, after = (trace.values[x] for x in (node.inputs[0], name))
        return node.inputs[:1] if before.dtype.kind == "f" and before.shape[-2:] == after.shape[-2:] else []

    def allowed(self, delay_hops: int) -> tuple[np.ndarray | None, int | None]:
        """As [queries, keys], or None if nothing masks the scores; and how many last hops feel the end, if known.

        The later half of the queries is past every onset.
        """
        ctx, course = self._ctx, self.course
        is_cut = ctx.options.attention_window and not self._is_near(course) and not course.stored
        course = Course(course.turns, 0, course.period) if is_cut else course
        period, end_hops = (
            course.period * ctx.proof.tick_hops,
            ctx.proof.hops(course.onset + course.lag + 1) + delay_hops,
        )
        least = max(self._least_steps // self._steps_per_hop, 2 * (end_hops + math.ceil(2 * period)))
        wanted = -(-(least + delay_hops) // period) * period
        try:
            hops, values = ctx.proof.whole(list(dict.fromkeys(self._known)), course, wanted, MOST_MASK_ELEMENTS)
        except IrregularError:
            raise ctx.refuse("its mask cannot be computed for a longer input", "Build it from arange") from None
        allowed = None
        for node in self._nodes:
            output = node.outputs[0]
            rank, key = len(ctx.trace.shapes[output][0]), self._site.key_axes[output]
            query = sum(ctx.trace.time_axes(output)) - key
            seen = self._bias(node, values) > BLOCKS_BELOW
            if seen.ndim < rank - min(query, key) or 1 in (seen.shape[query - rank], seen.shape[key - rank]):
                continue
            seen = np.moveaxis(seen, (query - rank, key - rank), (-2, -1))
            seen = np.asarray(seen.any(axis=tuple(range(seen.ndim - 2))))
            allowed = seen if allowed is None else allowed & seen
        return allowed, end_hops if hops == wanted and not is_cut else None

    def _bias(self, node: Node, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """What `node` adds to the scores, with zero for the data and for what is not known."""
        trace = self._ctx.trace

        def term(name: str) -> np.ndarray:
            if name in values:
                return values[name]
            is_opaque = trace.is_data(name) or not self._parts(name)
            return np.zeros((), np.float32) if is_opaque else self._bias(trace.offline.producers[name], values)

        if node.op in _VIEWS:
            return term(node.inputs[0])
        if node.op == "Where" and node.inputs[0] not in values:
            return np.maximum(*map(term, node.inputs[1:]))
        return np.asarray(_MASKINGS[node.op](*map(term, node.inputs)))

    def refusal(self, reason: str, remedy: str) -> NotStreamableError:
        """For an attention with no band. A term that is not known is the likelier cause."""
        softmax = self._site.softmax
        if far := next((course for course in self.unknown if not course.curve), None):
            steps = self._ctx.proof.hops(far.reach) * self._steps_per_hop
            reason = f"node {(far.cause or softmax).name!r} still changes its mask after about {steps:,} steps"
            remedy = "Use one band of up to 2,048 steps at every position, or cut a wider one with --attention-window N"
        elif curve := next((course.curve for course in self.unknown), None):
            reason += f", unless node {curve.name!r} ({curve.op}) bounds it, which cannot be known for every position"
            remedy += "; build a mask by comparing differences of positions with constants"
        return NotStreamableError(softmax, reason, remedy)
