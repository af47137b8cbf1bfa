"""Lemmas for arithmetic: how the course of a result follows from its operands'. With no lemma, it is irregular.

A lemma is given the operands' courses joined. It raises `IrregularError` where it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import combinations

import numpy as np

from bwe.export.rewrite.proof.course import EVERYWHERE, Course, IrregularError, Pair, joined
from bwe.export.rewrite.proof.induction import Proof, Sample, lemma
from bwe.graph.editable import Node

ZERO: Pair = np.zeros(()), np.zeros(())
_FUNCTIONS = """
    Acos Acosh And Asin Asinh Atan Atanh BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Cos
    Cosh Elu Erf Exp HardSigmoid HardSwish IsInf IsNaN Log Not OneHot Or PRelu Reciprocal Selu Shrink Sigmoid Sin
    Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Xor
"""
_REDUCTIONS = "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"


def require(condition: object) -> None:
    if not condition:
        raise IrregularError


def drifts_of(proof: Proof, names: Iterable[str]) -> frozenset[str]:
    return frozenset().union(*map(proof.drifts, names))


def count_time_axes(proof: Proof, name: str) -> int:
    return len(proof.trace.time_axes(name))


def keeps_time(proof: Proof, node: Node) -> bool:
    """Whether no time axis is summed away, nor one that the trace is too short to show."""
    hidden = any(not proof.is_fixed(name) and not count_time_axes(proof, name) for name in node.inputs if name)
    return not hidden and all(
        count_time_axes(proof, x) <= count_time_axes(proof, node.outputs[0]) for x in node.inputs if x
    )


@lemma(*_FUNCTIONS.split())
def function(proof: Proof, node: Node, given: Course) -> Course:
    """Any function of what repeats, repeats."""
    drifts = drifts_of(proof, node.inputs)
    return given.curved(node, drifts) if drifts else replace(given, drifts=drifts)


@lemma("Pow")
def power(proof: Proof, node: Node, given: Course) -> Course:
    """`(-1) ** step`, which turns a spectrum over, repeats."""
    base, exponent = node.inputs
    if proof.course(base) == Course() and proof.drifts(exponent) and (proof.trace.values[base] == -1).all():
        return _repeating(rounded(proof, replace(node, op="Round", inputs=[exponent]), given))
    return function(proof, node, given)


@lemma("Identity", "Dropout", "Neg", "Where", "Transpose", "Squeeze", "Unsqueeze", "DepthToSpace", "SpaceToDepth")
def linear(proof: Proof, node: Node, given: Course) -> Course:
    return replace(given, drifts=drifts_of(proof, node.inputs)) if given.curve else given


@lemma("Add", "Sub", "Sum", "Mean")
def add(proof: Proof, node: Node, given: Course) -> Course:
    output = node.outputs[0]
    drifting = [name for name in node.inputs if proof.course(name).drifts]
    if (
        proof.trace.values[output].dtype.kind == "f"
        and not given.curve
        and count_time_axes(proof, output) < 2
        and drifting
    ):
        # In `1 + step / 1e12`, rounding would hide the drift from whatever measures the sum.
        sample = proof.sample(node.inputs)
        terms = [sample.values(name) for name in node.inputs]
        rounding = (
            16 * np.finfo(terms[0][0].dtype).eps * sum(abs(np.nan_to_num(x, posinf=0, neginf=0)) for x, _ in terms)
        )
        for widening in (found for term in terms for found in sample.ruler.widenings(term)):
            require(((widening.change == 0) | (abs(widening.change) > rounding)).all())
    return linear(proof, node, given)


@lemma("Mul")
def multiply(proof: Proof, node: Node, given: Course) -> Course:
    may_drift = [name for name in node.inputs if proof.course(name).drifts]
    return (function if len(may_drift) > 1 and all(map(proof.drifts, may_drift)) else linear)(proof, node, given)


@lemma("MatMul", "Gemm", "Einsum")
def product(proof: Proof, node: Node, given: Course) -> Course:
    require(sum(count_time_axes(proof, x) for x in node.inputs if x) == count_time_axes(proof, node.outputs[0]))
    require(keeps_time(proof, node))
    drifting = sum(bool(proof.drifts(name)) for name in node.inputs)
    return (function if drifting > 1 else linear)(proof, node, given)


def _piecewise(proof: Proof, node: Node, given: Course, step: Callable[[Sample], Course]) -> Course:
    """For an operator that is regular on regular operands, once `step` has measured them."""
    drifts = drifts_of(proof, node.inputs)
    if not drifts or given.curve:
        return function(proof, node, given)
    try:
        return replace(given | step(proof.sample([name for name in node.inputs if name])), drifts=drifts)
    except IrregularError:
        return given.curved(node, drifts)


def _repeating(course: Course) -> Course:
    return course if course.curve else replace(course, drifts=frozenset())


@lemma("Min", "Max", "Clip", "Abs", "Relu", "LeakyRelu")
def choose(proof: Proof, node: Node, given: Course) -> Course:
    """Two straight lines cross once."""

    def crossings(sample: Sample) -> Course:
        operands = [sample.values(name) for name in node.inputs if name]
        operands = [x for x in operands if not _is_no_limit(x)] if len(operands) > 1 else [*operands, ZERO]
        return joined(sample.ruler.crossings(*pair, node) for pair in combinations(operands, 2))

    return _piecewise(proof, node, given, crossings)


def _is_no_limit(bound: Pair) -> bool:
    """Exporters write a missing bound as the largest number of its type."""
    size = abs(bound[0].astype(np.float64))
    return bool(((size >= 2**62) | (size == 2**31 - 1) | (size == 2**31)).all())


@lemma("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Sign")
def compare(proof: Proof, node: Node, given: Course) -> Course:
    def crossings(sample: Sample) -> Course:
        first, second, *_ = *map(sample.values, node.inputs), ZERO
        return sample.ruler.crossings(first, second, node)

    return _repeating(_piecewise(proof, node, given, crossings))


@lemma("Floor", "Ceil", "Round")
def rounded(proof: Proof, node: Node, given: Course) -> Course:
    """Rounding repeats as soon as the drift comes to a whole number. Which way it rounds may change at zero."""

    def periods(sample: Sample) -> Course:
        values = sample.values(node.inputs[0])
        # Round goes to the even neighbour.
        divisor = sample.values(node.inputs[1])[0] if node.input(1) else np.array(2 if node.op == "Round" else 1)
        require(not proof.drifts(node.input(1)) and proof.is_fixed(node.input(1)))
        found = given.slowed(sample.ruler.periods_to_whole(values, divisor), node)
        return found | sample.ruler.crossings(values, ZERO, node) if node.op in ("Cast", "Div", "Mod") else found

    return _piecewise(proof, node, given, periods)


@lemma("Mod")
def remainder(proof: Proof, node: Node, given: Course) -> Course:
    return _repeating(rounded(proof, node, given))


@lemma("Div")
def divide(proof: Proof, node: Node, given: Course) -> Course:
    if not proof.drifts(node.inputs[1]):
        return (linear if proof.trace.values[node.outputs[0]].dtype.kind == "f" else rounded)(proof, node, given)
    if not given.curve and all(map(proof.is_fixed, node.inputs)):
        (a, b), (c, d) = map(proof.sample(node.inputs).values, node.inputs)
        if np.array_equal(a * d, b * c):  # two lengths in proportion
            return _repeating(given)
    return function(proof, node, given)


@lemma("Cast")
def cast(proof: Proof, node: Node, given: Course) -> Course:
    before, after = (proof.trace.values[name].dtype for name in (node.inputs[0], node.outputs[0]))
    if after.kind == "b":
        return compare(proof, node, given)
    if after.itemsize < 4 or after.kind == "u":  # it soon wraps round, or overflows
        return function(proof, node, given)
    return (rounded if before.kind == "f" and after.kind != "f" else linear)(proof, node, given)


@lemma(*_REDUCTIONS.split(), "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduction(proof: Proof, node: Node, given: Course) -> Course:
    source = node.inputs[0]
    if not keeps_time(proof, node):
        require(node.op in ("ReduceSum", "ReduceMax", "ReduceMin") and not proof.drifts(source))
        return replace(given, drifts=EVERYWHERE) if node.op == "ReduceSum" else given
    if node.op in ("ReduceSum", "ReduceMean"):
        return linear(proof, node, given)
    if proof.is_fixed(source) and not given.curve:  # a few lengths
        sample = proof.sample([source])
        short, long = (x.reshape(-1, 1) for x in sample.values(source))
        if node.op in ("ReduceMax", "ReduceMin"):
            return given | sample.ruler.crossings((short, long), (short.T, long.T), node)
        if node.op == "ReduceProd" and (short != long).sum() == 1:
            return given
    return function(proof, node, given)


@lemma("Softmax", "LogSoftmax", "LayerNormalization", "LpNormalization")
def normalize(proof: Proof, node: Node, given: Course) -> Course:
    axis = node.attrs.get("axis", -1) % len(proof.trace.shapes[node.inputs[0]][0])
    require(keeps_time(proof, node) and all(time < axis for time in proof.trace.time_axes(node.inputs[0])))
    return function(proof, node, given)


@lemma("CumSum")
def accumulate(proof: Proof, node: Node, given: Course) -> Course:
    if proof.is_fixed(node.inputs[0]):
        return given
    require(not drifts_of(proof, node.inputs) and not given.curve)
    return replace(given, drifts=EVERYWHERE)


# The lemmas of the operators whose every step comes from the same step of their operands.
STEP_BY_STEP = (
    function,
    power,
    linear,
    add,
    multiply,
    product,
    choose,
    compare,
    rounded,
    remainder,
    divide,
    cast,
    normalize,
)
