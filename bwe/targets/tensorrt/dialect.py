"""Respells what the oldest parser that we build with, TensorRT 10.3's, refuses or gets wrong.

Every build gets these rewrites, so one that passes with TensorRT for RTX has tried the graph that a Jetson is given.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from bwe.export.passes.spelling import stft_as_convolution
from bwe.graph.editable import Graph, Node, Respelling, Shape
from bwe.graph.operators import Rules, einsum_labels

MOST_COMPARISONS = 1 << 24  # of places with indices, in a scatter that is spelt out
_FLOAT = np.dtype(np.float32)
RULES: Rules[Respelling] = Rules()


def drop_omitted(node: Node) -> None:
    """The parser counts an omitted last input or output as one that is given."""
    for names in (node.inputs, node.outputs):
        while names and not names[-1]:
            names.pop()


def taps(graph: Graph, node: Node, source: str, kernel: list[int]) -> list[str]:
    """For each position in the node's kernel, in row-major order, the values of the padded `source` that it meets."""
    shape = graph.shape(node.outputs[0])
    strides, dilations = (np.array(node.attrs.get(key, [1] * len(kernel))) for key in ("strides", "dilations"))
    if math.prod(kernel) == math.prod(strides) == 1:
        return [source]
    spans, axes = (np.array(shape[2:]) - 1) * strides + 1, range(2, len(shape))
    starts = [np.array(position) * dilations for position in np.ndindex(*kernel)]
    return [graph.add("Slice", source, start, start + spans, axes, strides) for start in starts]


@RULES.register("Selu")
def _selu(graph: Graph, node: Node) -> None:
    """The parser has other defaults than the standard."""
    node.attrs = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875} | node.attrs


@RULES.register("Conv")
def _convolution(graph: Graph, node: Node) -> None:
    """It does not infer the kernel's shape from weights that are computed, as INT8 weights are."""
    node.attrs = {"kernel_shape": list(graph.shape(node.inputs[1])[2:])} | node.attrs


@RULES.register("Slice")
def _slice(graph: Graph, node: Node) -> None:
    """It cannot skip the axes to reach the steps."""
    if not node.input(3):
        dtype, (count,) = graph.types[node.inputs[1]]
        node.inputs[3:4] = [graph.operand(np.arange(count, dtype=dtype))]


@RULES.register("Pow")
def _power(graph: Graph, node: Node) -> str | None:
    """Both operands must be floats of one type."""
    (base, exponent), dtype = node.inputs, graph.dtype(node.inputs[0])
    if dtype.kind == "f":
        node.inputs[1] = graph.cast(exponent, dtype)
        return None
    fixed = graph.constants.get(exponent)
    if fixed is not None and fixed.ndim == 0 and fixed in range(2, 64):  # as products, which are exact
        return reduce(partial(graph.add, "Mul"), [base] * int(fixed))
    power = graph.add("Pow", graph.cast(base, _FLOAT), graph.cast(exponent, _FLOAT))
    return graph.cast(power if graph.dtype(exponent).kind == "f" else graph.add("Round", power), dtype)


@RULES.register("Gemm")
def _gemm(graph: Graph, node: Node) -> str | None:
    """It makes FP32 constants of alpha and beta, whatever the product's type."""
    dtype, attrs = graph.dtype(node.outputs[0]), dict(node.attrs)
    alpha, beta = (np.array(attrs.pop(key, 1), dtype) for key in ("alpha", "beta"))
    if dtype == _FLOAT or not {"alpha", "beta"} & node.attrs.keys():
        return None
    if alpha == beta == 1:
        return graph.add("Gemm", *node.inputs, **attrs)
    result = graph.add("Mul", graph.add("Gemm", *node.inputs[:2], **attrs), alpha)
    return graph.add("Add", result, graph.add("Mul", node.inputs[2], beta)) if node.input(2) else result


@RULES.register("MatMul")
def _matmul(graph: Graph, node: Node) -> str | None:
    """It takes no integers, and drops the wrong axis after a vector times a stack of matrices."""
    (dtype, left), (_, right) = (graph.types[name] for name in node.inputs)
    if dtype.kind == "f" and (len(left) > 1 or len(right) < 3):
        return None
    a = node.inputs[0] if len(left) > 1 else graph.add("Unsqueeze", node.inputs[0], [0])
    b = node.inputs[1] if len(right) > 1 else graph.add("Unsqueeze", node.inputs[1], [1])
    if dtype.kind == "f":
        product = graph.add("MatMul", a, b)
    else:
        terms = graph.add("Mul", graph.add("Unsqueeze", a, [-1]), graph.add("Unsqueeze", b, [-3]))
        product = graph.add("ReduceSum", terms, [-2], keepdims=0)
    return graph.add("Reshape", product, graph.shape(node.outputs[0]))


@RULES.register("Einsum")
def _einsum(graph: Graph, node: Node) -> str | None:
    """It takes no capitals, diagonals or broadcasting, so those become a product and a sum."""
    shapes = [graph.shape(name) for name in node.inputs]
    terms, result = einsum_labels(node.attrs["equation"], [*map(len, shapes)])
    sizes = {pair for term, shape in zip(terms, shapes, strict=True) for pair in zip(term, shape, strict=True)}
    if len(sizes) == len(dict(sizes)) and all(len(set(term)) == len(term) and term == term.lower() for term in terms):
        return None
    labels = [*result, *sorted(set("".join(terms)) - set(result))]
    factors = []
    for name, term, shape in zip(node.inputs, terms, shapes, strict=True):
        own = [label for label in labels if label in term]
        places = np.einsum(np.arange(math.prod(shape)).reshape(shape), [*map(own.index, term)], [*range(len(own))])
        places = np.expand_dims(places, tuple(axis for axis, label in enumerate(labels) if label not in term))
        factors.append(graph.add("Gather", graph.add("Reshape", name, [-1]), np.ascontiguousarray(places)))
    product = reduce(partial(graph.add, "Mul"), factors)
    summed = range(len(result), len(labels))
    return graph.add("ReduceSum", product, summed, keepdims=0) if summed else product


@RULES.register("LayerNormalization")
def _layer_norm(graph: Graph, node: Node) -> str | None:
    """It sets a precision on the layer, which a strongly typed network does not allow."""
    shape = graph.shape(node.inputs[0])
    if len(node.outputs) > 1:
        return None
    axes = range(node.attrs.get("axis", -1) % len(shape), len(shape))
    return normalised(graph, node, node.inputs[0], axes, node.inputs[1:])


def normalised(graph: Graph, norm: Node, source: str, axes: Sequence[int], affine: Sequence[str]) -> str:
    """What the LayerNormalization `norm` makes of `source` over these `axes`, with this scale and any bias."""
    dtype, shape = graph.types[norm.inputs[0]]
    count = np.float32(math.prod(shape[norm.attrs.get("axis", -1) :]))

    def mean(name: str) -> str:
        return graph.add("Div", graph.add("ReduceSum", name, axes), count)

    source = graph.cast(source, _FLOAT)
    centred = graph.add("Sub", source, mean(source))
    variance = graph.add("Add", mean(graph.add("Mul", centred, centred)), np.float32(norm.attrs.get("epsilon", 1e-5)))
    normal = graph.add("Div", centred, graph.add("Sqrt", variance))
    result = graph.add("Mul", normal if dtype == _FLOAT else graph.cast(normal, dtype), affine[0])
    return graph.add("Add", result, affine[1]) if affine[1:] else result


def _windows(graph: Graph, node: Node, source: str, fill: float) -> list[str]:
    """The taps of a pool over `source`, padded with `fill` as far as the output reaches."""
    (dtype, given), made = graph.types[node.inputs[0]], graph.shape(node.outputs[0])
    kernel = node.attrs["kernel_shape"]
    strides, dilations = (np.array(node.attrs.get(key, [1] * len(kernel))) for key in ("strides", "dilations"))
    missing = np.maximum((np.array(made[2:]) - 1) * strides + (np.array(kernel) - 1) * dilations + 1 - given[2:], 0)
    same = {"SAME_UPPER": missing // 2, "SAME_LOWER": missing - missing // 2}
    before = same.get(node.attrs.get("auto_pad", ""), np.array(node.attrs.get("pads", 0 * missing)[: len(kernel)]))
    pads = [0, 0, *before, 0, 0, *np.maximum(missing - before, 0)]
    return taps(graph, node, graph.add("Pad", source, pads, np.array(fill, dtype)) if any(pads) else source, kernel)


@RULES.register("MaxPool")
def _max_pool(graph: Graph, node: Node) -> str | None:
    """No pool may be dilated."""
    dtype = graph.dtype(node.inputs[0])
    if max(node.attrs.get("dilations", [1])) == 1 or len(node.outputs) > 1 or dtype.kind != "f":
        return None
    return graph.add("Max", *_windows(graph, node, node.inputs[0], np.finfo(dtype).min))


@RULES.register("GlobalLpPool", "LpPool")
def _lp_pool(graph: Graph, node: Node) -> str | None:
    """It pools only over two or three axes and for a `p` of 1 or 2, and a global pool forgets the absolute value."""
    (dtype, shape), p = graph.types[node.inputs[0]], node.attrs.get("p", 2)
    powers = graph.add("Pow", graph.add("Abs", node.inputs[0]), np.array(p, dtype))
    if node.op == "GlobalLpPool":
        total = graph.add("ReduceSum", powers, range(2, len(shape)))
    else:
        total = graph.add("Sum", *_windows(graph, node, powers, 0))
    return graph.add("Pow", total, np.array(1 / p, dtype))


@RULES.register("Pad")
def _pad(graph: Graph, node: Node) -> str | None:
    """It cannot crop."""
    pads = graph.constants.get(node.inputs[1])
    if pads is None or node.input(3) or (pads >= 0).all():
        return None
    shape, (before, after) = graph.shape(node.inputs[0]), np.split(np.maximum(-pads, 0), 2)
    cropped = graph.add("Slice", node.inputs[0], before, shape - after, range(len(shape)))
    return graph.add("Pad", cropped, np.maximum(pads, 0), *node.inputs[2:], **node.attrs)


@RULES.register("Relu")
def _relu(graph: Graph, node: Node) -> str | None:
    """Activations take no integers."""
    dtype = graph.dtype(node.inputs[0])
    return None if dtype.kind == "f" else graph.add("Max", node.inputs[0], np.zeros((), dtype))


@RULES.register("ReduceLogSumExp")
def _log_sum_exp(graph: Graph, node: Node) -> str | None:
    """It does not take out the largest value first, so it overflows."""
    if len(node.inputs) > 1:
        return None
    peak = graph.add("ReduceMax", node.inputs[0], **node.attrs | {"keepdims": 1})
    rest = graph.add(node.op, graph.add("Sub", node.inputs[0], peak), **node.attrs | {"keepdims": 1})
    return graph.add("Reshape", graph.add("Add", rest, peak), graph.shape(node.outputs[0]))


@RULES.register("Trilu")
def _triangle(graph: Graph, node: Node) -> str | None:
    """It takes the lower triangle by default, and makes its zeros by multiplying, which turns a mask's -inf to NaN."""
    if node.input(1) and node.inputs[1] not in graph.constants:
        node.attrs = {"upper": 1} | node.attrs
        return None
    (dtype, shape), diagonal = graph.types[node.inputs[0]], graph.constants[node.inputs[1]] if node.input(1) else 0
    kept = (np.triu if node.attrs.get("upper", 1) else np.tril)(np.ones(shape[-2:], bool), int(np.sum(diagonal)))
    return graph.add("Where", kept, node.inputs[0], np.zeros((), dtype))


@RULES.register("STFT")
def _stft(graph: Graph, node: Node) -> str | None:
    """It has none. This is the transform within a frame; the export spells out one over time."""
    (dtype, shape), made = graph.types[node.inputs[0]], graph.shape(node.outputs[0])
    if shape[2:] not in ((), (1,)) or any(name and name not in graph.constants for name in node.inputs[1:]):
        return None
    taper = graph.constants[node.inputs[2]] if node.input(2) else np.ones(graph.constants[node.inputs[3]].item())
    stride = graph.constants[node.inputs[1]].item()
    return graph.add("Reshape", *stft_as_convolution(graph, node.inputs[0], made, taper, stride, dtype))


@RULES.register("ScatterElements", "ScatterND")
def _scatter(graph: Graph, node: Node) -> str | None:
    """ScatterND may not name a reduction, even "none", and ScatterElements needs a plug-in for one.

    So every place is compared with every index, and reduces the updates that are meant for it.
    """
    node.attrs = dict(node.attrs)
    if node.attrs.get("reduction") == "none":
        del node.attrs["reduction"]
    (data, indices, updates), reduction = node.inputs, node.attrs.get("reduction")
    (dtype, shape), (index_type, index_shape) = graph.types[data], graph.types[indices]
    depth = index_shape[-1] if node.op == "ScatterND" else len(shape)
    places = math.prod(shape[:depth])
    if reduction not in ("add", "mul") or places * math.prod(graph.shape(updates)) > MOST_COMPARISONS:
        return None
    flat = _flat_places(graph, node, shape[:depth], index_type, index_shape)
    meant = graph.add(
        "Equal", graph.add("Reshape", flat, [1, -1, 1]), np.arange(places, dtype=index_type)[:, None, None]
    )
    items = graph.add("Reshape", updates, [1, -1, math.prod(shape[depth:])])
    chosen = graph.add("Where", meant, items, np.array(reduction == "mul", dtype))
    total = graph.add("ReduceSum", chosen, [1]) if reduction == "add" else graph.add("ReduceProd", chosen, axes=[1])
    return graph.add(reduction.title(), data, graph.add("Reshape", total, shape))


def _flat_places(graph: Graph, node: Node, sizes: Shape, dtype: np.dtype, shape: Shape) -> str:
    """A scatter's indices, of this `dtype` and `shape`, as positions in axes of these `sizes` flattened."""
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], dtype)
    if node.op == "ScatterND":
        steps = graph.add("Mul", graph.add("Mod", node.inputs[1], np.array(sizes, dtype)), strides)
        return graph.add("ReduceSum", steps, [-1])
    axis = node.attrs.get("axis", 0) % len(sizes)
    others = np.tensordot(np.where(np.arange(len(sizes)) == axis, 0, strides), np.indices(shape), 1).astype(dtype)
    along = graph.add("Mod", node.inputs[1], np.array(sizes[axis], dtype))
    return graph.add("Add", graph.add("Mul", along, strides[axis]), others)
