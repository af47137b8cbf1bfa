"""Lemmas for the operators that size a tensor or move its steps. A change moves along by a bounded amount."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from bwe.export.rewrite.proof.arithmetic import (
    STEP_BY_STEP,
    ZERO,
    count_time_axes,
    drifts_of,
    function,
    keeps_time,
    linear,
    require,
)
from bwe.export.rewrite.proof.course import EVERYWHERE, LAG, Course, joined
from bwe.export.rewrite.proof.induction import LEMMAS, Proof, Sample, lemma
from bwe.graph.editable import Node

OPEN_END = 10**8  # exporters write "to the end" as 10**9 or more


@lemma("Range")
def count(proof: Proof, node: Node, given: Course) -> Course:
    require(not proof.drifts(node.inputs[2]))
    sample = proof.sample(node.inputs)
    start, limit, delta = map(sample.values, node.inputs)
    periods = sample.ruler.periods_to_whole((limit[0] - start[0], limit[1] - start[1]), delta[0])
    return replace(given.slowed(periods, node) | sample.ruler.crossings(limit, start, node), drifts=EVERYWHERE)


@lemma("ConstantOfShape", "Expand")
def fill(proof: Proof, node: Node, given: Course) -> Course:
    return replace(given, drifts=drifts_of(proof, node.inputs[:-1])) if given.curve else given


@lemma("Reshape", "Flatten")
def reshape(proof: Proof, node: Node, given: Course) -> Course:
    """Time may be merged with, or split from, the axes behind it. Anything else is only known element by element."""
    trace, names = proof.trace, (node.inputs[0], node.outputs[0])
    before, after = map(trace.time_axes, names)
    if len(before) == len(after) == 1 and not given.curve:
        require(
            len({math.prod(trace.shapes[x][0][: axes[0]]) for x, axes in zip(names, (before, after), strict=True)}) == 1
        )
    if len(before) == len(after) and not given.curve:
        return given
    return given.curved(node, proof.drifts(names[0]))


@lemma("Tile")
def tile(proof: Proof, node: Node, given: Course) -> Course:
    sample = proof.sample(node.inputs[1:], node.inputs[:1])
    short, long = sample.shapes(node.inputs[0])
    require(all((counts[short != long] == 1).all() for counts in sample.values(node.inputs[1])))
    return linear(proof, replace(node, inputs=node.inputs[:1]), given)


def _end_to_end(sample: Sample, node: Node, given: Course, pieces: Sequence[Sequence[int]]) -> Course:
    """Of the `pieces` of an axis, each with its size at both lengths, only one may go on growing."""
    growing = [long - short for short, long in pieces if short != long]
    require(len(growing) <= 1 and min(growing, default=1) > 0)
    fixed = sum(abs(short) for short, long in pieces if short == long)
    return given.shifted(fixed * sample.ruler.stride / growing[0], node) if growing else given


@lemma("Concat")
def concat(proof: Proof, node: Node, given: Course) -> Course:
    sample = proof.sample([], node.inputs)
    pieces = [sample.shapes(name)[:, node.attrs["axis"]].tolist() for name in node.inputs]
    return _end_to_end(sample, node, linear(proof, node, given), pieces)


@lemma("Pad")
def pad(proof: Proof, node: Node, given: Course) -> Course:
    sample = proof.sample(node.inputs[1:2], node.inputs[:1])
    sizes, pads = sample.shapes(node.inputs[0]), sample.values(node.inputs[1])
    axes = proof.trace.values[node.inputs[3]] if node.input(3) else range(sizes.shape[1])
    given = linear(proof, replace(node, inputs=[node.inputs[0], node.input(2)]), given)
    given |= sample.ruler.crossings(pads, ZERO, node)
    for axis, sides in zip(axes, np.reshape(pads, (2, 2, -1)).T, strict=True):
        given = _end_to_end(sample, node, given, [sizes[:, axis].tolist(), *sides.tolist()])
    return given


def _anchor_ticks(sample: Sample, index: Sequence[int], size: Sequence[int]) -> float | None:
    """How far an index along a growing axis stays from the start or the end; None if from neither."""
    for short, long in (index, np.subtract(size, np.abs(index))):
        if short == long:
            return float(abs(short) * sample.ruler.stride / (size[1] - size[0]))
    return None


@lemma("Slice")
def slice_(proof: Proof, node: Node, given: Course) -> Course:
    source, values = node.inputs[0], proof.trace.values
    require(not drifts_of(proof, node.inputs[3:]))
    sample = proof.sample(node.inputs[1:3], [source])
    sizes, (starts, ends) = sample.shapes(source), (np.array(sample.values(name)) for name in node.inputs[1:3])
    axes = values[node.inputs[3]] if node.input(3) else range(starts.shape[1])
    strides = values[node.inputs[4]].tolist() if node.input(4) else [1] * len(axes)
    found = given = linear(proof, replace(node, inputs=[source]), given)
    for axis, start, end, stride in zip(axes, starts.T, ends.T, strides, strict=True):
        size, is_pair = sizes[:, axis], count_time_axes(proof, source) > 1
        require(stride > 0 or size[0] == size[1] or not is_pair)
        for bound in (bound for bound in (start, end) if abs(float(bound[0])) < OPEN_END):
            limits = np.array([0 * size, size, -size])
            found |= sample.ruler.crossings((limits[:, 0], limits[:, 1]), (bound[:1], bound[1:]), node)
            if size[0] == size[1]:
                found = replace(found, stored=True) if bound[0] != bound[1] else found
            elif (ticks := _anchor_ticks(sample, bound.tolist(), size.tolist())) is not None:
                found |= given.shifted(ticks, node)
            else:
                require(bound is end and stride > 0 and not is_pair)
            found |= _strided(sample, node, int(bound[1] - bound[0]), stride)
        found |= _strided(sample, node, int(size[1] - size[0]), stride)
    return found


def _strided(sample: Sample, node: Node, growth: int, stride: int) -> Course:
    """A stride repeats once a whole number of them fit into what an axis has grown by."""
    return Course(period=Fraction(growth, sample.ruler.stride * stride).denominator, cause=node)


@lemma("Split")
def split(proof: Proof, node: Node, given: Course) -> Course:
    short, long = proof.sample([], node.inputs[:1]).shapes(node.inputs[0])[:, node.attrs.get("axis", 0)]
    require(short == long and not proof.drifts(node.input(1)))
    return linear(proof, node, given)


@lemma("Gather", "GatherElements", "GatherND")
def gather(proof: Proof, node: Node, given: Course) -> Course:
    source, indices = node.inputs
    axis, drifts = node.attrs.get("axis", node.attrs.get("batch_dims", 0)), proof.drifts(indices)
    if node.op == "GatherND" and proof.trace.shapes[indices][0][-1] > 1:
        require(proof.is_fixed(source))
        return function(proof, node, given)
    size = proof.sample([], [source]).shapes(source)[:, axis]
    if size[0] != size[1] and count_time_axes(proof, indices) == 2:
        return _by_distance(proof, node, given)
    ramp = proof.trace.offline.producers.get(source)
    if size[0] != size[1] and ramp and ramp.op == "Range" and count_time_axes(proof, indices):
        # Frames of a ramp, as in `arange(length).unfold(...)`, are a straight line in their indices.
        require(not given.curve and not proof.drifts(ramp.inputs[2]))
        sample = proof.sample([indices])
        return replace(given | sample.ruler.crossings(sample.values(indices), ZERO, node), drifts=EVERYWHERE)
    if size[0] != size[1]:  # the first or the last few steps
        require(proof.is_fixed(indices) and not drifts)
        sample = proof.sample([indices], [source])
        furthest = int(abs(sample.values(indices)[0]).max(initial=0)) + 1
        return linear(proof, node, given).shifted(
            _anchor_ticks(sample, [furthest] * 2, sample.shapes(source)[:, axis].tolist()) or 0, node
        )
    if not drifts:
        return linear(proof, node, given)
    if given.curve or drifts == {LAG}:
        return function(proof, node, given)
    sample = proof.sample([indices])
    ends = (sample.ruler.crossings(sample.values(indices), (end, end), node) for end in size[:1] * [[1], [-1]])
    return replace(given | joined(ends), drifts=proof.drifts(source), stored=True)


def _by_distance(proof: Proof, node: Node, given: Course) -> Course:
    """A bias that is computed step by step from one Range of distances, or sliced from a table, and then looked up."""
    trace, (name, indices) = proof.trace, node.inputs
    while (maker := trace.offline.producers[name]).op not in ("Range", "Slice"):
        timed = {operand for operand in maker.inputs if not proof.is_fixed(operand)}
        require(LEMMAS.get(maker.op) in STEP_BY_STEP and len(timed) == 1 and keeps_time(proof, maker))
        require(not drifts_of(proof, set(maker.inputs) - timed))
        (name,) = timed
    is_range = maker.op == "Range"
    start, stride = (maker.inputs[0], maker.inputs[2]) if is_range else (maker.inputs[1], maker.input(4))
    require(is_range or (proof.course(maker.inputs[0]) == Course() and proof.is_fixed(maker.inputs[0])))
    require(trace.values[start].size == 1 and not proof.drifts(stride))
    sample = proof.sample([indices, start])
    pace = trace.values[stride].item() if stride else 1
    short, long = (first.item() + pace * x for first, x in zip(*map(sample.values, (start, indices)), strict=True))
    return given.curved(node, sample.ruler.drifts((short, long)) | {LAG})


@lemma("NonZero")
def nonzero(proof: Proof, node: Node, given: Course) -> Course:
    """Of a row that repeats. The result is shorter, so the steps of the onset are more of its ticks."""
    source = node.inputs[0]
    require(proof.trace.values[source].ndim == 1 and not proof.drifts(source) and not given.curve)
    ratio = _slowest_rate(proof, source) / _slowest_rate(proof, node.outputs[0])
    return replace(given.shifted(given.onset * ratio, node), drifts=EVERYWHERE)


@lemma("ScatterND")
def scatter(proof: Proof, node: Node, given: Course) -> Course:
    """Assignment to a slice along at most one time axis, whose ends stay near those of the input."""
    target, indices, updates = node.inputs
    sample = proof.sample([indices], [target])
    sizes, rows = sample.shapes(target), [x.reshape(-1, x.shape[-1]) for x in sample.values(indices)]
    growing = np.flatnonzero(sizes[0] != sizes[1])
    require(len(growing) <= 1 and (len(growing) or not proof.drifts(indices)))
    found = given = linear(proof, replace(node, inputs=[target, updates]), given)
    for axis in growing[growing < rows[0].shape[1]] if len(rows[0]) else ():
        for end in (np.min, np.max):
            ticks = _anchor_ticks(sample, [end(x[:, axis]) for x in rows], sizes[:, axis].tolist())
            require(ticks is not None)
            found |= given.shifted((ticks or 0) + 1, node)
    return found


@lemma("Trilu")
def triangle(proof: Proof, node: Node, given: Course) -> Course:
    require(not proof.drifts(node.input(1)))
    sample = proof.sample([name for name in node.inputs[1:] if name], node.inputs[:1])
    short, long = sample.shapes(node.inputs[0])[:, -2:]
    diagonal = int(sample.values(node.inputs[1])[0].item()) if node.input(1) else 0
    growths, given = set((long - short).tolist()) - {0}, linear(proof, node, given)
    require(len(growths) <= 1)
    if not growths:
        return given
    ticks = (abs(diagonal) + 1 + int(short[short == long].sum())) * sample.ruler.stride / growths.pop()
    return given | Course(lag=math.ceil(ticks), cause=node) if (short != long).all() else given.shifted(ticks, node)


@lemma("Conv", "ConvTranspose", "Col2Im", "AveragePool", "MaxPool")
def window(proof: Proof, node: Node, given: Course) -> Course:
    """A window carries a change as far as it is wide."""
    trace, source, attrs = proof.trace, node.inputs[0], node.attrs
    kernels = node.inputs[2:] if node.op == "Col2Im" else node.inputs[1:]
    require(all(proof.is_fixed(name) and not proof.drifts(name) for name in kernels if name))
    require(keeps_time(proof, node) and trace.time_axes(source) and not any(node.outputs[1:]))
    if node.op == "Col2Im":
        kernel = trace.values[node.inputs[2]].tolist()
    else:
        kernel = attrs.get("kernel_shape") or trace.shapes[node.inputs[1]][0][2:]
    steps = (
        max(kernel) * max(attrs.get("dilations", [1])) + max(attrs.get("pads", [0])) + max(attrs.get("strides", [1]))
    )
    given = (function if node.op == "MaxPool" else linear)(proof, replace(node, inputs=[source]), given)
    if node.op in ("ConvTranspose", "Col2Im"):
        return given.shifted(steps / _slowest_rate(proof, node.outputs[0]), node)
    rate = _slowest_rate(proof, source)
    period = (rate / math.lcm(*attrs.get("strides", [1]))).denominator
    return given.shifted(steps / rate, node) | Course(period=period, cause=node)


def _slowest_rate(proof: Proof, name: str) -> Fraction:
    rates = [proof.rate(name, axis) for axis in proof.trace.time_axes(name)]
    require(rates and min(rates) > 0)
    return min(rates)


@lemma("Resize")
def resize(proof: Proof, node: Node, given: Course) -> Course:
    """By a whole factor."""
    scales = proof.trace.values.get(node.input(2), np.zeros(0))
    require(scales.size and (scales % 1 == 0).all() and not drifts_of(proof, node.inputs[1:]))
    require(node.attrs.get("coordinate_transformation_mode") not in ("align_corners", "tf_crop_and_resize"))
    return linear(proof, node, given).shifted(3 / _slowest_rate(proof, node.inputs[0]), node)
