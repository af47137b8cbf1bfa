"""Sums of products: MatMul, Gemm and Einsum, and the 8-bit form that convolutions share with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bwe.graph.operators import einsum_labels
from bwe.graph.runs import is_bounded
from bwe.targets.c.expression import FLOAT, QUAD, Buffer, Expr, Role, View
from bwe.targets.c.layout import LANES, with_innermost
from bwe.targets.c.ops.matrices import integer_sums, structured_product
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor

_ROWS_TO_TRANSPOSE = 8  # that repay copying a signal so that its columns fill vectors


def product(x: Tensor, weights: Tensor, summed: int, target: Target) -> Tensor:
    """Multiply with broadcasting, and sum over the last `summed` axes, which go. Both have the same rank."""
    shape = np.broadcast_shapes(x.shape, weights.shape)
    kept, axes = shape[:-summed], range(len(shape) - summed, len(shape))
    codes, scale = _factored(weights, summed)
    if scale is not None and (result := _byte_product(x, codes, scale, summed, target)):
        return result.reshape(*kept)
    x, codes = _expanded(x).stored(), codes.stored()
    total = structured_product(x, codes, summed, target) or (x * codes).reduce("add", axes)
    return (total if scale is None else total * Tensor.constant(scale, FLOAT)).reshape(*kept)


def _expanded(x: Tensor) -> Tensor:
    """A quantised signal as floats, converted once rather than at every use."""
    views = x.expr.views()
    if x.expr.op != "dequantize" or len(views) != 1 or views[0].buffer.role is not Role.SCRATCH:
        return x
    flat = Tensor((views[0].buffer.size,), x.expr.with_views(lambda view: View(view.buffer, 0, (1,)))).copy([0])
    return Tensor(x.shape, Expr("load", FLOAT, view=replace(views[0], buffer=flat.view.buffer)))


def _factored(weights: Tensor, summed: int) -> tuple[Tensor, np.ndarray | None]:
    """Quantised weights as their codes and a scale that can be applied after the sum."""
    if weights.expr.op == "dequantize":
        codes, zero, scale = (Tensor(weights.shape, arg) for arg in weights.expr.args)
        scales, zeros = scale.value, zero.value
        if codes.value is not None and scales is not None and zeros is not None and not zeros.any():
            first = scales[tuple(map(slice, (*scales.shape[:-summed], *[1] * summed)))]
            if np.all(scales == first):
                return codes, first
    return weights, None


def _byte_product(x: Tensor, codes: Tensor, scale: np.ndarray, summed: int, target: Target) -> Tensor | None:
    """The product by dot-product instructions, if `x` is quantised too and its codes come in aligned groups."""
    weights = codes.value
    if x.expr.op != "dequantize" or not target.dot or weights is None or weights.dtype != np.int8:
        return None
    stored, zero, x_scale = x.expr.args
    view, depth = stored.view, x.shape[-1]
    if view is None or zero.op != "literal" or x_scale.op != "literal" or x.value is not None:
        return None
    uses = math.prod(np.broadcast_shapes(x.shape, weights.shape)) // weights.size
    is_fresh = view.buffer.role is Role.SCRATCH  # so whatever writes the codes can write another type instead
    dtype: np.dtype
    if is_fresh and target.runs and is_bounded(weights):
        dot, dtype, shift = "dotr", np.dtype(np.uint8), 128
    elif is_fresh and target.words_from is not None and uses >= target.words_from:
        dot, dtype, shift = "dotw", np.dtype(np.int16), 0
    else:
        dot, dtype, shift = "dotu" if target.dot == "unsigned" else "dots", view.buffer.dtype, 0
    group = QUAD.itemsize // dtype.itemsize
    if (
        view.strides[-1] != 1
        or any(n % group for n in (depth, view.offset, *view.strides[:-1]))
        or weights.min() < -127
    ):
        return None
    total = integer_sums(replace(view, buffer=_stored_as(view.buffer, dtype, shift)), x.shape, weights, summed, dot)
    axes = tuple(range(x.rank - summed, x.rank))
    if offset := zero.value + shift:
        total = total - Tensor.constant(offset * weights.sum(axes, np.int64, keepdims=True), FLOAT)
    return total * Tensor.constant(scale * x_scale.value, FLOAT)


def _stored_as(codes: Buffer, dtype: np.dtype, shift: int) -> Buffer:
    """The same codes plus `shift`, in this type. Whichever of the two nothing reads is never written."""
    if dtype != codes.dtype and dtype not in codes.copies:
        copy = codes.copies[dtype] = Buffer(codes.size, dtype)
        for kernel in codes.writers:
            shifted = _plus(kernel.expr, shift) if shift else kernel.expr
            copy.writers.append(replace(kernel, out=replace(kernel.out, buffer=copy), expr=shifted))
    return codes if dtype == codes.dtype else codes.copies[dtype]


def _plus(expr: Expr, shift: int) -> Expr:
    """Added before the clamp, where it joins the scaling in one multiply-add."""
    if expr.op in ("min", "max"):
        return replace(expr, args=tuple(_plus(arg, shift) for arg in expr.args))
    if expr.op == "literal":
        return replace(expr, value=expr.value + shift)
    return Expr("add", FLOAT, (expr, Expr("literal", FLOAT, value=shift)))


def matmul(a: Tensor, b: Tensor, target: Target) -> Tensor:
    if b.rank == 1:
        return matmul(a, b.reshape(-1, 1), target).reshape(*a.shape[:-1])
    if a.rank == 1:
        return matmul(a.reshape(1, -1), b, target).reshape(*b.shape[:-2], b.shape[-1])
    if a.shape[-2] >= _ROWS_TO_TRANSPOSE and b.shape[-1] >= LANES and a.value is None and b.value is None:
        b = b if b.order()[-1] == b.rank - 1 else b.copy(range(b.rank))
    if a.rank == b.rank > 2 and (inner := b.order()[-1]) < b.rank - 2 and a.value is None and b.value is None:
        # The vectors run across matrices, so the other operand's must too.
        order = with_innermost(a.order(), inner)
        a = a.copy(order) if a.shape[inner] > 1 and a.size < b.size and order != a.order() else a
    rank = max(a.rank, b.rank)
    rows = a.reshape(*[1] * (rank - a.rank), *a.shape[:-1], 1, a.shape[-1])
    columns = b.move(-1, -2).reshape(*[1] * (rank - b.rank), *b.shape[:-2], 1, b.shape[-1], b.shape[-2])
    return product(*((columns, rows) if a.value is not None else (rows, columns)), 1, target)


@rule("MatMul")
def matrix_product(node: Operation) -> Tensor:
    return matmul(node[0], node[1], node.target)


@rule("Gemm")
def gemm(node: Operation) -> Tensor:
    a, b = (node[slot].move(0, node.attribute(name, 0)) for slot, name in enumerate(("transA", "transB")))
    alpha, beta, bias = node.attribute("alpha", 1), node.attribute("beta", 1), node.optional(2)
    result = matmul(a, b, node.target)
    result = result if alpha == 1 else result * alpha
    return result if bias is None else result + (bias if beta == 1 else bias * beta)


@rule("Einsum")
def einsum(node: Operation) -> Tensor:
    terms, output = einsum_labels(node.attribute("equation"), [x.rank for x in node.inputs])
    if any(len(set(term)) < len(term) for term in terms):
        raise node.refusal("with a repeated index")
    labels = [*output, *dict.fromkeys(label for label in "".join(terms) if label not in output)]
    *firsts, last = (_aligned(x, term, labels) for term, x in zip(terms, node.inputs, strict=True))
    result = firsts[0] if firsts else Tensor.constant(1, last.kind)
    for factor in firsts[1:]:
        result = result * factor
    summed = len(labels) - len(output)
    return product(result, last, summed, node.target) if summed else result * last


def _aligned(x: Tensor, term: str, labels: Sequence[str]) -> Tensor:
    axes = [term.index(label) if label in term else None for label in labels]
    return x.index([(1, None, 0) if axis is None else (x.shape[axis], axis, 1) for axis in axes])
