"""Remove the nodes that only rename axes. With one step a hop, most of a model's Transposes are of that kind."""

from __future__ import annotations

import math

from bwe.graph.editable import Graph, Node, Shape

ELEMENTWISE = (
    *("Abs", "Add", "Cast", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "LeakyRelu", "Log", "Max", "Min", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Sub", "Tanh"),
)


def repeats(graph: Graph, resize: Node) -> int | None:
    """The factor of a Resize that only repeats each step of the last axis."""
    before, after = (graph.shape(names[0]) for names in (resize.inputs, resize.outputs))
    factor, rest = divmod(after[-1], max(before[-1], 1))
    scales = graph.constants[resize.inputs[2]].tolist() if resize.input(2) in graph.constants else []
    how = [
        resize.attrs.get("mode", "nearest"),
        *map(resize.attrs.get, ("nearest_mode", "coordinate_transformation_mode")),
    ]
    whole = not rest and before[:-1] == after[:-1] and scales in ([], [1] * (len(before) - 1) + [factor])
    return factor if whole and how == ["nearest", "floor", "asymmetric"] else None


def _is_view(graph: Graph, node: Node) -> bool:
    if node.op == "Transpose":
        shape = graph.shape(node.inputs[0])
        moved = [axis for axis in node.attrs["perm"] if shape[axis] != 1]
        return moved == sorted(moved)
    if node.op == "Gather":  # of the only item
        return math.prod(graph.shape(node.inputs[1])) == graph.shape(node.inputs[0])[node.attrs.get("axis", 0)] == 1
    return node.op in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")


def merge_views(graph: Graph) -> None:
    """Make each run of views one Reshape or none, and let frame-wise nodes work in the shape that their inputs had.

    Before:  Transpose(Relu(Unsqueeze(Squeeze(x)))), where the Transpose only moves axes of length 1
    After:   Reshape(Relu(x))
    """
    origins: dict[str, str] = {}  # for the result of a view, the tensor that it shows

    def view(source: str, result: str) -> None:
        origins[result] = source = origins.get(source, source)
        target = graph.operand(graph.shape(result))
        graph.nodes.append(Node("Reshape", [source, target], [result], name=graph.fresh(f"{result}/view")))

    def seen_as(name: str, wanted: Shape) -> str:
        if graph.shape(origins[name]) == wanted:
            return origins[name]
        if graph.shape(name) == wanted:
            return name
        other = graph.fresh(f"{name}/inner")
        graph.types[other] = graph.dtype(name), wanted
        view(name, other)
        return other

    for node in graph.drain():
        if _is_view(graph, node):
            view(node.inputs[0], node.outputs[0])
            continue
        inner = _inner_shape(graph, node, origins)
        node.inputs = [seen_as(name, inner or graph.shape(name)) if name in origins else name for name in node.inputs]
        graph.nodes.append(node)
        if inner:
            node.attrs = node.attrs if node.op in ELEMENTWISE else {**node.attrs, "axis": -1}
            results, node.outputs = node.outputs, [graph.fresh(f"{name}/inner") for name in node.outputs]
            for name, result in zip(node.outputs, results, strict=True):
                graph.types[name] = graph.dtype(result), (*inner[:-1], graph.shape(result)[-1])
                view(name, result)
    _skip_idle_views(graph)


def _inner_shape(graph: Graph, node: Node, origins: dict[str, str]) -> Shape | None:
    """If all of `node`'s signals are views: a shape that one of them had, in which it gives the same numbers."""
    signals = [name for name in node.inputs if name and name not in graph.constants]
    if not signals or not all(name in origins for name in signals) or not all(node.outputs):
        return None
    outer = graph.shape(signals[0])
    along_last = node.op in ("LayerNormalization", "Split") and node.attrs.get("axis", 0) in (-1, len(outer) - 1)
    if not outer or not (along_last or node.op in ELEMENTWISE):
        return None
    alike = all(graph.shape(name) == outer for name in signals)
    vectors = all(graph.constants[name].ndim <= 1 for name in node.inputs if name in graph.constants)
    if not (alike and vectors and (along_last or graph.shape(node.outputs[0]) == outer)):
        return None
    shapes = (graph.shape(origins[name]) for name in signals)
    return next((shape for shape in shapes if shape[-1:] == outer[-1:] and shape != outer), None)


def split_after_view(graph: Graph) -> None:
    """Where every part of a vector is reshaped alike, as queries, keys and values are, reshape the whole first.

    Before:  q, k, v = Split(x);  Reshape(q);  Reshape(k);  Reshape(v)
    After:   q, k, v = Split(Reshape(x))
    """
    users = graph.users()
    for split in [node for node in graph.nodes if node.op == "Split" and not set(node.outputs) & set(graph.outputs)]:
        views = [users[name][0] for name in split.outputs if [user.op for user in users[name]] == ["Reshape"]]
        shapes = {graph.shape(view.outputs[0]) for view in views}
        outer = graph.shape(split.inputs[0])[: split.attrs.get("axis", 0)]
        if len(views) < len(split.outputs) or len(shapes) > 1 or math.prod(outer) > 1 or math.prod(*shapes) == 1:
            continue
        (shape,) = shapes
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        whole, target = graph.fresh(f"{split.name}/view"), graph.operand([*shape[:axis], -1, *shape[axis + 1 :]])
        graph.replace(split, Node("Reshape", [split.inputs[0], target], [whole], name=whole), split)
        split.inputs, split.attrs = [whole, graph.operand([shape[axis]] * len(views))], {"axis": axis}
        split.outputs = [view.outputs[0] for view in views]
        graph.nodes = [node for node in graph.nodes if node not in views]


def _skip_idle_views(graph: Graph) -> None:
    """A graph output that is a view in the shape of its source takes the source's place."""
    fixed = {*graph.inputs, *graph.outputs, *graph.constants}
    for node in [node for node in graph.nodes if node.op == "Reshape" and node.outputs[0] in graph.outputs]:
        source, result = node.inputs[0], node.outputs[0]
        if source not in fixed and graph.types[source] == graph.types[result]:
            graph.nodes.remove(node)
            graph.rename({source: result})
