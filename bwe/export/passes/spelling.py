"""Spell operators that some target lacks, or runs slowly, with ones that all of them run well."""

from __future__ import annotations

import math

import numpy as np

from bwe.graph.editable import Graph, Node, Operand, Respelling, Shape
from bwe.graph.operators import Rules, einsum_labels

_RULES: Rules[Respelling] = Rules()


def respell(graph: Graph) -> None:
    """Each function below says what it does with its operator. For example:

    Before:  Einsum("bti,oi->bto", x, weights)
    After:   Reshape(MatMul(Reshape(x), Transpose(weights)))
    """
    graph.apply(_RULES)


def stft_as_convolution(
    graph: Graph, signal: str, shape: Shape, taper: np.ndarray, stride: int, dtype: np.dtype
) -> list[Operand]:
    """The operands of the Reshape that ends an STFT of the real `signal`, whose result has `shape`."""
    impulses = np.fft.fft(np.diag(taper.astype(np.float64)))[:, : shape[2]].T
    basis = np.stack([impulses.real, impulses.imag], 1).reshape(2 * shape[2], 1, -1).astype(dtype)
    spectra = graph.add("Conv", graph.add("Reshape", signal, [shape[0], 1, -1]), basis, strides=[stride])
    return [graph.add("Transpose", spectra, perm=[0, 2, 1]), shape]


@_RULES.register("Einsum")
def _einsum(graph: Graph, node: Node) -> str | None:
    """A product of two tensors as a batched MatMul, with a constant on the right."""
    if len(node.inputs) != 2:
        return None
    (left, right), result = einsum_labels(node.attrs["equation"], [len(graph.shape(name)) for name in node.inputs])
    (a, left), (b, right) = sorted(zip(node.inputs, (left, right), strict=True), key=lambda x: x[0] in graph.constants)
    pairs = {*zip(left, graph.shape(a), strict=True), *zip(right, graph.shape(b), strict=True)}
    sizes = dict(pairs)
    repeats = len(set(left)) < len(left) or len(set(right)) < len(right)
    if repeats or len(sizes) < len(pairs) or (set(left) ^ set(right)) - set(result):
        return None
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    summed = [label for label in left if label not in result]

    def matrices(name: str, labels: str, *groups: list[str]) -> str:
        turned = graph.add("Transpose", name, perm=[labels.index(label) for group in groups for label in group])
        return graph.add("Reshape", turned, [math.prod(map(sizes.__getitem__, group)) for group in groups][not batch :])

    product = graph.add("MatMul", matrices(a, left, batch, rows, summed), matrices(b, right, batch, summed, columns))
    order = batch + rows + columns
    product = graph.add("Reshape", product, [sizes[label] for label in order])
    return graph.add("Transpose", product, perm=[order.index(label) for label in result])


@_RULES.register("DFT")
def _dft(graph: Graph, node: Node) -> str | None:
    """A product with the Fourier basis; TensorRT has no DFT."""
    (dtype, shape), result = graph.types[node.inputs[0]], graph.shape(node.outputs[0])
    axis, inverse = node.attrs.get("axis", 1) % len(shape), node.attrs.get("inverse", 0)
    impulses = np.kron(np.eye(shape[axis]), np.array([[1], [1j]])[: shape[-1]])
    length = int(graph.constants[node.inputs[1]].item()) if node.input(1) else None
    if inverse:
        basis = np.fft.irfft(impulses, length) if node.attrs.get("onesided") else np.fft.ifft(impulses, length)
    else:
        basis = np.fft.fft(impulses, length)[:, : result[axis]]
    matrix = np.stack([basis.real, basis.imag], -1)[..., : result[-1]].reshape(len(impulses), -1).astype(dtype)
    order = [*(other for other in range(len(shape) - 1) if other != axis), axis, len(shape) - 1]
    rows = graph.add("Reshape", graph.add("Transpose", node.inputs[0], perm=order), [-1, len(matrix)])
    spectra = graph.add("Reshape", graph.add("MatMul", rows, matrix), [result[other] for other in order])
    return graph.add("Transpose", spectra, perm=np.argsort(order).tolist())


def _flat_indices(graph: Graph, node: Node) -> tuple[np.ndarray, Shape] | None:
    """Constant N-d indices as positions in their indexed axes flattened, and the shape of each item."""
    if node.inputs[1] not in graph.constants or node.attrs.get("batch_dims"):
        return None
    indices, shape = graph.constants[node.inputs[1]], graph.shape(node.inputs[0])
    depth = indices.shape[-1]
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[:depth], "wrap")), shape[depth:]


@_RULES.register("GatherND")
def _gather_nd(graph: Graph, node: Node) -> str | None:
    if not (found := _flat_indices(graph, node)):
        return None
    return graph.add("Gather", graph.add("Reshape", node.inputs[0], [-1, *found[1]]), found[0])


@_RULES.register("ScatterND")
def _scatter_nd(graph: Graph, node: Node) -> str | None:
    """An assignment to fixed places is a choice, for each place, between the old items and the new."""
    if node.attrs.get("reduction", "none") != "none" or not (found := _flat_indices(graph, node)):
        return None
    (places, item), shape = found, graph.shape(node.inputs[0])
    choice = np.arange(math.prod(shape) // math.prod(item))
    choice[places.ravel()] = len(choice) + np.arange(places.size)
    both = [graph.add("Reshape", name, [-1, *item]) for name in (node.inputs[0], node.inputs[2])]
    return graph.add("Reshape", graph.add("Gather", graph.add("Concat", *both, axis=0), choice), shape)


@_RULES.register("Transpose")
def _transpose(graph: Graph, node: Node) -> str | None:
    """Every later pass may count on `perm`."""
    if "perm" in node.attrs:
        return None
    return graph.add("Transpose", node.inputs[0], perm=list(range(len(graph.shape(node.inputs[0]))))[::-1])
