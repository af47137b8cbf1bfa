"""Keep images with their channels last between convolutions, so that caches, softmaxes and norms do not stride."""

from __future__ import annotations

import numpy as np

from bwe.export.passes.shapes import ELEMENTWISE, repeats
from bwe.graph.editable import Graph, History, Node

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_DEFAULT_AXES = {"Concat": 0, "Split": 0, "Softmax": -1}


def channels_last(graph: Graph) -> None:
    """Each rewritten node also leaves a Transpose back, under its old name, which is pruned if nothing needs it.

    Before:  Conv(History(Softmax(Conv(x), axis=1), axis=3))
    After:   Conv(Transpose(History(Softmax(Transpose(Conv(x)), axis=3), axis=2)))
    """
    last: dict[str, str] = {}
    users, strided = graph.users(), [history for history in graph.histories() if history.axis == 3]
    if not strided:
        return  # where the last axis is frequency, rows are long already
    images = {name for node in graph.nodes if node.op == "Conv" for name in node.outputs if _rank(graph, name) == 4}
    images |= {x.inputs[1] for x in strided if x.step == 1 and all(node.op == "Conv" for node in users[x.outputs[0]])}

    def turned(name: str) -> str:
        if name in graph.constants:
            array = graph.constants[name]
            return graph.operand(np.array(array, ndmin=4).transpose(_TO_LAST)) if array.ndim else name
        if name and name not in last:
            last[name] = graph.add("Transpose", name, perm=_TO_LAST)
        return name and last[name]

    for node in graph.drain():
        source, result = node.inputs[0], node.outputs[0]
        signals = [name for name in node.inputs if name and name not in graph.constants]
        if node.op == "Transpose" and node.attrs["perm"] == _TO_FIRST:
            last[result] = source
            images.add(result)
        elif node.op == "Transpose" and node.attrs["perm"] == _TO_LAST and source in images:
            node = Node("Identity", [turned(source)], node.outputs, name=node.name)
        elif images.intersection(signals) and all(_rank(graph, name) == 4 for name in (*signals, *node.outputs)):
            if isinstance(node, History):
                graph.types[source] = graph.types[node.outputs[1]] = graph.dtype(source), _turn(graph.shape(source))
                node.inputs[1], node.axis = turned(node.inputs[1]), _TO_FIRST[node.axis]
            elif node.op in ELEMENTWISE or node.op == "Concat":
                node.inputs = list(map(turned, node.inputs))
            elif node.op in _DEFAULT_AXES:
                node.inputs[0] = turned(source)
            elif node.op == "Slice" and node.input(3):
                axes = [_TO_FIRST[axis] for axis in graph.constants[node.inputs[3]].tolist()]
                node.inputs = [turned(source), *node.inputs[1:3], graph.operand(axes), *node.inputs[4:]]
            elif node.op == "Resize" and (factor := repeats(graph, node)):
                picks = np.arange(graph.shape(source)[3]).repeat(factor)
                node.op, node.inputs, node.attrs = "Gather", [turned(source), graph.operand(picks)], {"axis": 2}
            elif node.op == "Conv" and _is_product(graph, node):
                node = _product(graph, node, turned(source))
            else:
                images.update(node.outputs)
                graph.nodes.append(node)
                continue
            if node.op in _DEFAULT_AXES:
                node.attrs = {**node.attrs, "axis": _TO_FIRST[node.attrs.get("axis", _DEFAULT_AXES[node.op])]}
            graph.nodes.append(node)
            for index, name in enumerate(node.outputs[:1] if isinstance(node, History) else node.outputs):
                node.outputs[index] = last[name] = graph.fresh(f"{name}/last")
                graph.nodes.append(Node("Transpose", [last[name]], [name], {"perm": _TO_FIRST}, graph.fresh(name)))
                images.add(name)
            continue
        graph.nodes.append(node)


def _is_product(graph: Graph, conv: Node) -> bool:
    """Whether a convolution is one matrix product on channels-last data, which spares reordering it twice."""
    if conv.inputs[1] not in graph.constants or any(conv.attrs.get("pads", ())) or conv.attrs.get("group", 1) != 1:
        return False
    given, kernel, made = (graph.shape(name)[2:] for name in (*conv.inputs[:2], conv.outputs[0]))
    return given == kernel or (kernel == (1, 1) and given == made and not conv.input(2))


def _product(graph: Graph, conv: Node, source: str) -> Node:
    """Append all but the last node of that product, and return the last."""
    weights = graph.constants[conv.inputs[1]].transpose(2, 3, 1, 0)
    matrix = weights.reshape(-1, weights.shape[3])
    if weights.shape[:2] == (1, 1) and not conv.input(2):
        return Node("MatMul", [source, graph.operand(matrix)], conv.outputs, name=conv.name)
    rows = graph.add("Gemm", graph.add("Reshape", source, [-1, len(matrix)]), matrix, *conv.inputs[2:])
    return Node("Reshape", [rows, graph.operand(_turn(graph.shape(conv.outputs[0])))], conv.outputs, name=conv.name)


def _rank(graph: Graph, name: str) -> int:
    return len(graph.shape(name)) if name else 0


def _turn(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in _TO_LAST)
