"""Spell operators that some target lacks, or runs slowly, with ones that all of them run well."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from bwe.graph.editable import Graph, Node, Shape

# A rule appends the nodes that replace `node` and returns the last one's result. Or it returns None to keep the node,
# which it may have edited.
Rule = Callable[[Graph, Node], str | None]


def respell(graph: Graph) -> None:
    apply_rules(graph, _RULES)


def apply_rules(graph: Graph, rules: Mapping[str, Rule]) -> None:
    for node in graph.drain():
        typed = all(name in graph.types for name in filter(None, (*node.inputs, *node.outputs)))
        if node.op in rules and typed and rules[node.op](graph, node):
            graph.nodes[-1].outputs = node.outputs
        else:
            graph.nodes.append(node)


def _shape(graph: Graph, name: str) -> Shape:
    return graph.types[name][1]


def einsum_labels(graph: Graph, node: Node) -> tuple[list[str], str]:
    """One label for each axis of each input, and of the result. Digits stand for the axes of an ellipsis."""
    terms, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in terms) + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    *inputs, result = (
        term.replace("...", "0123456789"[7 + len(term) - len(_shape(graph, name)) :])
        for term, name in zip([*terms.split(","), result], [*node.inputs, node.outputs[0]], strict=True)
    )
    return inputs, result


def fourier_basis(taper: np.ndarray, bins: int) -> np.ndarray:
    """Convolution weights `[2 * bins, 1, len(taper)]`: the real and the imaginary part of each bin."""
    impulses = np.fft.fft(np.diag(taper.astype(np.float64)))[:, :bins].T
    return np.stack([impulses.real, impulses.imag], 1).reshape(2 * bins, 1, -1)


def _einsum(graph: Graph, node: Node) -> str | None:
    """A product of two tensors as a batched MatMul, with a constant on the right."""
    if len(node.inputs) != 2:
        return None
    (left, right), result = einsum_labels(graph, node)
    (a, left), (b, right) = sorted(zip(node.inputs, (left, right), strict=True), key=lambda x: x[0] in graph.constants)
    pairs = {*zip(left, _shape(graph, a), strict=True), *zip(right, _shape(graph, b), strict=True)}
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


def _dft(graph: Graph, node: Node) -> str | None:
    """A product with the Fourier basis; TensorRT has no DFT."""
    (dtype, shape), result = graph.types[node.inputs[0]], _shape(graph, node.outputs[0])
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
    indices, shape = graph.constants[node.inputs[1]], _shape(graph, node.inputs[0])
    depth = indices.shape[-1]
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[:depth], "wrap")), shape[depth:]


def _gather_nd(graph: Graph, node: Node) -> str | None:
    if not (found := _flat_indices(graph, node)):
        return None
    return graph.add("Gather", graph.add("Reshape", node.inputs[0], [-1, *found[1]]), found[0])


def _scatter_nd(graph: Graph, node: Node) -> str | None:
    """An assignment to fixed places is a choice, for each place, between the old items and the new."""
    if node.attrs.get("reduction", "none") != "none" or not (found := _flat_indices(graph, node)):
        return None
    (places, item), shape = found, _shape(graph, node.inputs[0])
    choice = np.arange(math.prod(shape) // math.prod(item))
    choice[places.ravel()] = len(choice) + np.arange(places.size)
    both = [graph.add("Reshape", name, [-1, *item]) for name in (node.inputs[0], node.inputs[2])]
    return graph.add("Reshape", graph.add("Gather", graph.add("Concat", *both, axis=0), choice), shape)


def _transpose(graph: Graph, node: Node) -> str | None:
    """Every later pass may count on `perm`."""
    if "perm" in node.attrs:
        return None
    return graph.add("Transpose", node.inputs[0], perm=list(range(len(_shape(graph, node.inputs[0]))))[::-1])


_RULES: dict[str, Rule] = {
    "Transpose": _transpose,
    "Einsum": _einsum,
    "DFT": _dft,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
}
