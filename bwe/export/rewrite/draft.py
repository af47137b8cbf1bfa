"""An offline graph in which some nodes are being replaced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import onnx
from onnx import helper, numpy_helper

from bwe.export.rewrite.trace import Offline
from bwe.graph.editable import Graph, Node, Operand


class Draft:
    """Inside `with draft.replacing(node)`, added nodes take its place, and the last gets its name and output."""

    def __init__(self, offline: Offline) -> None:
        self._offline, self._replaced = offline, dict[str, list[Node]]()
        self._graph = Graph([*offline.sources, *offline.producers, *offline.weights, *(n.name for n in offline.nodes)])

    def __bool__(self) -> bool:
        return bool(self._replaced)

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        return self._graph.add(op, *inputs, **attrs)

    @contextmanager
    def replacing(self, node: Node) -> Iterator[None]:
        graph = self._graph
        graph.scope, graph.nodes = node.name, []
        yield
        graph.nodes[-1].name, graph.nodes[-1].outputs = node.name, node.outputs
        self._replaced[node.name] = graph.nodes

    def model(self) -> onnx.ModelProto:
        model = deepcopy(self._offline.model)
        del model.graph.node[:]
        for proto in self._offline.model.graph.node:
            new = self._replaced.get(proto.name, ())
            model.graph.node.extend(
                [helper.make_node(n.op, n.inputs, n.outputs, n.name, **n.attrs) for n in new] or [proto]
            )
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in self._graph.constants.items())
        return model
