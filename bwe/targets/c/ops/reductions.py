"""Reductions, and what is made of them: softmax, norms, running sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bwe.targets.c.expression import FLOAT, INT
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.tensor import Tensor, apply, pad

_Axes = Sequence[int]


def _log_sum_exp(x: Tensor, axes: _Axes) -> Tensor:
    peak = x.stored().reduce("max", axes).stored()
    return apply("log", apply("exp", x - peak).reduce("add", axes)) + peak


_REDUCERS: dict[str, Callable[[Tensor, _Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceMean": lambda x, axes: x.mean(axes),
    "ReduceL1": lambda x, axes: apply("abs", x).reduce("add", axes),
    "ReduceL2": lambda x, axes: apply("sqrt", (x * x).reduce("add", axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("add", axes),
    "ReduceLogSum": lambda x, axes: apply("log", x.reduce("add", axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _kept(node: Operation, result: Tensor) -> Tensor:
    return result if node.attribute("keepdims", 1) else result.reshape(*node.shape())


@rule(*_REDUCERS)
def reduction(node: Operation) -> Tensor:
    x = node[0]
    everything = [] if node.attribute("noop_with_empty_axes", 0) else list(range(x.rank))
    axes = [axis % x.rank for axis in node.integers(1, "axes")] or everything
    return _kept(node, _REDUCERS[node.op](x, axes))


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Operation) -> Tensor:
    return _REDUCERS["ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"](node[0], range(2, node[0].rank))


@rule("ArgMax", "ArgMin")
def position_of_extreme(node: Operation) -> Tensor:
    x, axis, last = node[0].stored(), node.axis(0), node.attribute("select_last_index", 0)
    length = x.shape[axis]
    positions = Tensor.constant(np.arange(length).reshape(-1, *[1] * (x.rank - axis - 1)), FLOAT)
    found = apply("equal", x, x.reduce(node.op[3:].lower(), [axis]))
    result = apply("where", found, positions, 0 if last else length - 1).reduce("max" if last else "min", [axis])
    return _kept(node, result.stored().cast(INT))


@rule("Softmax", "LogSoftmax")
def softmax(node: Operation) -> Tensor:
    x, axes = node[0].stored(), [node.axis(-1)]
    if node.op == "LogSoftmax":
        return x - _log_sum_exp(x, axes)
    weights = apply("exp", x - x.reduce("max", axes)).stored()
    return weights * (1 / weights.reduce("add", axes))


def _affine(node: Operation, x: Tensor, trailing: int = 0) -> Tensor:
    """Apply the node's scale and bias, whose last axis is `trailing` axes before the last of `x`."""
    for operation, slot, neutral in (("mul", 1, 1), ("add", 2, 0)):
        operand = node.optional(slot)
        if operand and not np.all(operand.value == neutral):
            x = apply(operation, x, operand.reshape(*operand.shape, *[1] * trailing))
    return x


def _standardised(node: Operation, axes: _Axes) -> Tensor:
    x = node[0].stored()
    mean = x.mean(axes).stored()
    deviation = x - mean
    variance = (deviation * deviation).mean(axes)
    return (x - mean) * (1 / apply("sqrt", variance + node.attribute("epsilon", 1e-5)))


@rule("LayerNormalization")
def layer_norm(node: Operation) -> Tensor:
    node.attribute("stash_type")
    return _affine(node, _standardised(node, range(node.axis(-1), node[0].rank)))


@rule("InstanceNormalization")
def instance_norm(node: Operation) -> Tensor:
    return _affine(node, _standardised(node, range(2, node[0].rank)), node[0].rank - 2)


@rule("BatchNormalization")
def batch_norm(node: Operation) -> Tensor:
    node.require(training_mode=0)
    node.attribute("momentum")
    x = node[0]
    gain, bias, mean, variance = (tensor.reshape(-1, *[1] * (x.rank - 2)) for tensor in node.inputs[1:])
    return (x - mean) * (gain / apply("sqrt", variance + node.attribute("epsilon", 1e-5))) + bias


@rule("LpNormalization")
def unit_norm(node: Operation) -> Tensor:
    x = node[0].stored()
    norm = _REDUCERS[f"ReduceL{node.attribute('p', 2)}"](x, [node.axis(-1)])
    return x / apply("max", norm, float(np.finfo(np.float32).tiny))


@rule("CumSum")
def running_sum(node: Operation) -> Tensor:
    """By doubling: a few whole-tensor additions, where a loop over steps would not vectorise."""
    x, axis = node[0], node.integers(1)[0] % node[0].rank
    direction = -1 if node.attribute("reverse", 0) else 1

    def shifted(tensor: Tensor, steps: int) -> Tensor:
        return pad(tensor.stored(), {axis: (steps * direction, -steps * direction)})

    if node.attribute("exclusive", 0):
        x = shifted(x, 1)
    for doubling in range((x.shape[axis] - 1).bit_length()):
        x = shifted(x, 2**doubling) + x
    return x
