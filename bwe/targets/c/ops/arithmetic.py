"""Elementwise operators, casts and quantisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx

from bwe.targets.c.expression import BOOL, FLOAT, INT, STORABLE, Expr, kind_of
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.tensor import Tensor, apply

_DIRECT = "Add Sub Mul Div Max Min Neg Abs Sqrt Exp Log Erf Round Floor Less Equal Where".split()  # noqa: SIM905
_TRIGONOMETRY = "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split()  # noqa: SIM905


def clip(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _below_zero(x: Tensor, replacement: Tensor) -> Tensor:
    return apply("where", apply("less", x, 0), replacement, x)


def _expm1(x: Tensor) -> Tensor:
    half = apply("tanh", x * 0.5)
    return half * 2 / (1 - half)


def _softplus(x: Tensor) -> Tensor:
    small = apply("exp", -apply("abs", x))
    log1p = apply("where", apply("less", small, 1e-2), small * (1 - small * (0.5 - small / 3)), apply("log", small + 1))
    return apply("max", x, 0) + log1p


# ACTIVATIONS also serves recurrent layers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Relu": lambda x: apply("max", x, 0),
    "Sigmoid": lambda x: 1 / (apply("exp", -x) + 1),
    "Tanh": lambda x: apply("tanh", x),
}
_FORMULAS = ACTIVATIONS | {
    "Reciprocal": lambda x: 1 / x,
    "Ceil": lambda x: -apply("floor", -x),
    "Not": lambda x: 1 - x,
}
# These read their input more than once, and take the node's attributes.
_BRANCHING: dict[str, Callable[[Tensor, Callable[[str, float], float]], Tensor]] = {
    "Sign": lambda x, _: (apply("less", 0, x) - apply("less", x, 0)).cast(x.kind),
    "IsNaN": lambda x, _: 1 - apply("equal", x, x),
    "LeakyRelu": lambda x, get: _below_zero(x, x * get("alpha", 0.01)),
    "ThresholdedRelu": lambda x, get: apply("where", apply("less", get("alpha", 1), x), x, 0),
    "Elu": lambda x, get: _below_zero(x, _expm1(x) * get("alpha", 1)),
    "Celu": lambda x, get: _below_zero(x, _expm1(x / get("alpha", 1)) * get("alpha", 1)),
    "Selu": lambda x, get: _below_zero(x, _expm1(x) * get("alpha", 1.6732632)) * get("gamma", 1.050701),
    "HardSigmoid": lambda x, get: clip(x * get("alpha", 0.2) + get("beta", 0.5), 0, 1),
    "HardSwish": lambda x, _: x * clip(x / 6 + 0.5, 0, 1),
    "Softplus": lambda x, _: _softplus(x),
    "Softsign": lambda x, _: x / (apply("abs", x) + 1),
}
_PAIRS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Greater": lambda a, b: apply("less", b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "LessOrEqual": lambda a, b: apply("less_equal", a, b),
    "And": lambda a, b: a * b,
    "Or": lambda a, b: apply("max", a, b),
    "Xor": lambda a, b: apply("abs", a - b),
    "PRelu": lambda x, slope: _below_zero(x.stored(), x * slope),
}


@rule(*_DIRECT, *_TRIGONOMETRY)
def direct(node: Operation) -> Tensor:
    operation = functools.partial(apply, node.op.lower())
    if node.op in ("Max", "Min"):
        return functools.reduce(operation, node.inputs)
    if node.op == "Div" and _is_power_of_two(node[1]):
        return node[0] * _reciprocal(node[1])
    return operation(*node.inputs)


def _is_power_of_two(divisor: Tensor) -> bool:
    """Only then is multiplying by the reciprocal exact, which a later Floor or Round may depend on."""
    value = divisor.expr.value
    return divisor.expr.op == "literal" and divisor.kind == FLOAT and math.frexp(value)[0] == 0.5 and value > 1e-30


def _reciprocal(constant: Tensor) -> Tensor:
    assert constant.value is not None
    return Tensor.constant(1 / constant.value, FLOAT)


@rule(*_FORMULAS, *_BRANCHING)
def formula(node: Operation) -> Tensor:
    if node.op in _FORMULAS:
        return _FORMULAS[node.op](node[0])
    return _BRANCHING[node.op](node[0].stored(), node.attribute)


@rule(*_PAIRS)
def pair(node: Operation) -> Tensor:
    return _PAIRS[node.op](node[0], node[1])


@rule("Sum", "Mean")
def total(node: Operation) -> Tensor:
    result = functools.reduce(Tensor.__add__, node.inputs)
    return result / len(node.inputs) if node.op == "Mean" else result


@rule("Clip")
def clipped(node: Operation) -> Tensor:
    return clip(node[0], node.optional(1), node.optional(2))


@rule("Pow")
def power(node: Operation) -> Tensor:
    base, exponent = node[0], node[1].expr.value if node[1].expr.op == "literal" else math.nan
    if exponent in (1, 2, 3, 4):
        return functools.reduce(Tensor.__mul__, [base] * int(exponent))
    real = base.cast(FLOAT) if base.kind == INT else base
    if abs(exponent) == 0.5:
        result = apply("sqrt", real) if exponent > 0 else 1 / apply("sqrt", real)
    elif math.isfinite(exponent) and exponent != int(exponent):
        result = apply("exp", apply("log", real) * exponent)
    else:
        result = apply("pow", real, node[1].cast(real.kind))
    return result.cast(base.kind)


@rule("Mod")
def modulo(node: Operation) -> Tensor:
    divisor = node[1].stored()
    rest = apply("fmod", node[0], divisor)
    if node.attribute("fmod", 0):
        return rest
    opposed = apply("less", rest.stored(), 0) * apply("less", 0, divisor) + apply("less", 0, rest) * apply(
        "less", divisor, 0
    )
    return apply("where", opposed, rest + divisor, rest)


@rule("Cast")
def cast(node: Operation) -> Tensor:
    node.attribute("saturate")  # concerns 8-bit floats, which are refused
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    if dtype not in STORABLE:
        raise node.refusal(f"to {dtype}")
    result = node[0].cast(kind_of(dtype))
    if result.kind == INT and node[0].kind == INT and dtype.itemsize < 4:
        span, low = 2 ** (8 * dtype.itemsize), int(np.iinfo(dtype).min)
        return apply("fmod", apply("fmod", result - low, span) + span, span) + low
    return result


@rule("CastLike")
def cast_like(node: Operation) -> Tensor:
    return node[0].cast(node[1].kind)


def _per_axis(node: Operation, slot: int) -> Tensor:
    """A scale or zero point, shaped to broadcast against the first input."""
    axis = node.attribute("axis", 1)
    value = np.zeros(()) if node.optional(slot) is None else node.constant(slot)
    if np.all(value == value.flat[0]):
        return Tensor.constant(value.flat[0], FLOAT)
    return Tensor.constant(value.reshape(-1, *[1] * (node[0].rank - axis % node[0].rank - 1)), FLOAT)


def _dequantized(codes: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    args = tuple(part.broadcast(codes.shape).expr for part in (codes, zero, scale))
    return Tensor(codes.shape, Expr("dequantize", FLOAT, args))


@rule("QuantizeLinear")
def quantize(node: Operation) -> Tensor:
    """Codes are stored in whichever byte type the target's dot product takes, and read back with an offset."""
    dtype = np.dtype(np.uint8) if node.optional(2) is None else node.types.get(2)
    if dtype is None or dtype not in (np.int8, np.uint8):
        raise node.refusal(f"to {dtype}")
    storage = np.dtype(np.uint8 if node.target.dot == "unsigned" else np.int8)
    limits = np.iinfo(storage)
    shift = limits.min - np.iinfo(dtype).min
    zero = _per_axis(node, 2).value
    assert zero is not None
    steps = node[0] * _reciprocal(_per_axis(node, 1))
    if np.any(zero + shift):  # otherwise the store rounds, and the rest is short enough to end the kernel before it
        steps = apply("round", steps) + Tensor.constant(zero + shift, FLOAT)
    codes = clip(steps, limits.min, limits.max)
    return _dequantized(codes.copy(codes.order(), storage), Tensor.constant(shift, FLOAT), Tensor.constant(1, FLOAT))


@rule("DequantizeLinear")
def dequantize(node: Operation) -> Tensor:
    codes, scale, zero = node[0], _per_axis(node, 1), _per_axis(node, 2)
    if codes.expr.op == "dequantize":
        stored, shift, _ = codes.expr.args
        assert zero.value is not None
        return _dequantized(Tensor(codes.shape, stored), Tensor.constant(zero.value + shift.value, FLOAT), scale)
    if codes.value is not None:
        narrow = node.types[0] if node.types.get(0) in (np.int8, np.uint8) else None
        return _dequantized(Tensor.constant(codes.value, FLOAT, narrow), zero, scale)
    return (codes.cast(FLOAT) - zero) * scale


@rule("IsInf")
def is_infinite(node: Operation) -> Tensor:
    x, found = node[0].stored(), Tensor.constant(0, BOOL)
    for name, infinity in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        if node.attribute(name, 1):
            found = found + apply("equal", x, infinity)
    return found.broadcast(x.shape)
