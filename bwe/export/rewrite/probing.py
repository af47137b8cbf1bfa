"""The search for lengths at which the offline graph can be traced.

It gives up after a fixed amount of arithmetic, not of time, so that every machine exports the same graphs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from bwe.errors import BweError
from bwe.export.rewrite.errors import UntraceableError
from bwe.export.rewrite.signals import Input
from bwe.export.rewrite.trace import Offline, Trace
from bwe.graph.editable import Node, Shape

_LONGEST_PROBE_STEPS = 2**20
_LONGEST_PERIOD_STEPS = 4096
_ALWAYS_TRIED_HOPS = 64
_LONG_HOP_STEPS = 4096  # two such hops show what four shorter ones do, in half the time and memory
# Work is counted in elements written. A desktop core writes a few hundred million a second, and in the time of one it
# does about 32 multiply-adds; starting a node takes as long as 2,000.
_MOST_PROBE_WORK = 4e8
_MOST_LAST_RESORT_WORK = 5 * _MOST_PROBE_WORK
_MULTIPLY_ADDS_AN_ELEMENT = 32
_NODE_WORK = 2000
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "GRU", "LSTM", "RNN")


def trace(offline: Offline, inputs: Sequence[Input], streams: int) -> Trace:
    """Trace at the shortest lengths that the graph accepts."""
    failure, furthest, irregular = None, -1, None
    # Inputs at a wrong ratio fail at every length, so there the runs that fail share one budget.
    may_be_out_of_step, wasted = len({spec.clock for spec in inputs if spec.clock}) > 1, 0.0
    for unit in _units(offline, max(spec.hop for spec in inputs)):
        try:
            found = Trace(offline, inputs, unit, streams)
            if found.is_regular():
                return found
            irregular = found
            runs = zip(*found.shapes.values(), strict=False)
            work = sum(_work(offline, dict(zip(found.shapes, shapes, strict=True))) for shapes in runs)
        except BweError as error:
            # Some lengths are just too short, or too long for a table. The run that gets furthest shows the cause.
            if (position := offline.failed_node(error) or 0) > furthest:
                failure, furthest = error, position
            work = _work_before(error, offline, inputs, 2 * unit, streams) if unit > _ALWAYS_TRIED_HOPS else 0
            wasted += work if may_be_out_of_step else 0
        if max(work, wasted) > _MOST_PROBE_WORK and unit > _ALWAYS_TRIED_HOPS:
            break
    if irregular is not None:
        return irregular
    spent, works = 0.0, {}
    for shifted, unit in _last_resorts(offline.nodes, inputs):
        try:
            return Trace(offline, shifted, unit, streams)
        except BweError as error:
            if unit not in works:
                works[unit] = _work_before(error, offline, shifted, 2 * unit, streams)
        spent += works[unit]
        if spent > _MOST_LAST_RESORT_WORK:
            break
    raise UntraceableError(failure)


def _work(offline: Offline, shapes: Mapping[str, Shape]) -> float:
    """Of a run whose tensors have these shapes."""
    total = 0.0
    for node in offline.nodes:
        weights = [offline.weights[name] for name in node.inputs if node.op in _PRODUCTS and name in offline.weights]
        terms = sum(weight.size / max(weight.shape, default=1) for weight in weights if weight.size)
        elements = sum(math.prod(shapes.get(name, ())) for name in node.outputs)
        total += _NODE_WORK + elements * (1 + terms / _MULTIPLY_ADDS_AN_ELEMENT)
    return total


def _work_before(error: BweError, offline: Offline, inputs: Sequence[Input], hops: int, streams: int) -> float:
    """A run that fails returns no tensors, so run the nodes before the one that its `error` names."""
    while failed := offline.failed_node(error):
        offline = offline.first_nodes(failed)
        try:
            values = offline.run([spec for spec in inputs if spec.name in offline.sources], hops, streams)
            return _work(offline, {name: value.shape for name, value in values.items()})
        except BweError as earlier:
            error = earlier
    return math.inf if failed is None else _NODE_WORK


def stride_products(nodes: Iterable[Node], upwards: bool = False) -> list[int]:
    """1, and the total stride after each layer that lowers the rate, or after each that raises it."""
    layers = (node for node in nodes if (node.op == "ConvTranspose") == upwards)
    return list(accumulate((s for node in layers for s in node.attrs.get("strides", ())), operator.mul, initial=1))


def written_sizes(offline: Offline) -> set[int]:
    """1, and the small integers in the graph, such as a Reshape's frame length."""
    small = (x for x in offline.weights.values() if x.dtype.kind == "i" and x.size <= 8)
    return {1, *(int(size) for x in small for size in x.flat if 1 < size <= _LONGEST_PERIOD_STEPS)}


def _units(offline: Offline, hop: int) -> list[int]:
    """Numbers of hops to try, shortest first: powers of two times whatever else the total stride may hold.

    That is the product of the first few strides, or a size that is written in the graph.
    """
    products, sizes = stride_products(offline.nodes), written_sizes(offline)
    factors = {3, 5, 15, *products, *sizes, *(size * products[-1] for size in sizes)}
    lacking = {factor // math.gcd(factor, hop) for factor in factors}
    units = {factor // (factor & -factor) << power for factor in lacking for power in range(20)}
    shortest = [1, 2] if hop >= _LONG_HOP_STEPS else [2]
    return [*shortest, *sorted(unit for unit in units if unit > 2 and 4 * unit * hop <= _LONGEST_PROBE_STEPS)]


def _last_resorts(nodes: Sequence[Node], inputs: Sequence[Input]) -> Iterator[tuple[Sequence[Input], int]]:
    """Very few hops, for a graph with a short table; then one more step of the slower inputs, as a centred STFT gives;
    then lengths that are not whole hops, which an unpadded encoder and decoder need for their skip connections."""
    yield inputs, 1
    hop = max(spec.hop for spec in inputs)
    if any(spec.clock and spec.hop < hop for spec in inputs):
        yield [replace(spec, extra=int(spec.hop < hop)) for spec in inputs], 8
    period = math.lcm(hop, stride_products(nodes)[-1])
    if len({spec.clock for spec in inputs if spec.clock}) == 1 and period <= _LONGEST_PERIOD_STEPS:
        for extra in range(1, period):
            yield [replace(spec, extra=extra) for spec in inputs], 4 * period // hop
