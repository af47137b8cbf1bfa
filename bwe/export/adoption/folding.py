"""At fixed shapes a graph needs no branches, loops or shape arithmetic: run it, and keep what its signals reach."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bwe.errors import BweError
from bwe.export.adoption.sizes import WAY_OUT
from bwe.export.rewrite import NotStreamableError, opset
from bwe.graph.editable import Graph, Node
from bwe.graph.sessions import Values, literal_session, run_quietly

_MOST_TURNS = 256  # of a loop, each of which becomes a copy of its body
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def fold(source: onnx.ModelProto, feeds: Values, fixed: Values) -> Graph:
    """The graph in opset 17, for inputs with the shapes of `feeds`. The inputs in `fixed` become constants."""
    model = opset.prepare(source, keep_final_states=True)
    del model.graph.input[:]
    for name, array in feeds.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in fixed.items())
    flattener = _Flattener(model.graph)
    while True:
        flattener.count_turns()
        taps = [name for node in model.graph.node for name in node.output if name]
        values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feeds
        try:
            values |= run_quietly(literal_session(model, taps), feeds)
        except BweError as error:
            if flattener.choice is None:
                raise
            reason = f"its condition changes, so both branches must run and give one shape, but {error}"
            raise NotStreamableError(flattener.choice, reason, WAY_OUT) from error
        varying = set(feeds)
        for node in model.graph.node:
            has_body = any(attribute.HasField("g") for attribute in node.attribute)
            if (
                has_body
                or node.op_type.startswith(_RANDOM)
                or (node.op_type not in ("Shape", "Size") and varying.intersection(node.input))
            ):
                varying.update(filter(None, node.output))
        if not flattener.flatten(values, varying):
            return _graph(model, values, varying)


def _graph(model: onnx.ModelProto, values: Values, varying: set[str]) -> Graph:
    graph = Graph([*values, *(node.name for node in model.graph.node)])
    arrays = {name: array for name, array in values.items() if isinstance(array, np.ndarray)}
    graph.types = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    graph.constants = {name: array for name, array in arrays.items() if name not in varying}
    graph.inputs, graph.outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
    graph.nodes = [Node.from_proto(node) for node in model.graph.node if varying.intersection(node.output)]
    for node in graph.drain():
        if node.op.startswith(_RANDOM):
            raise NotStreamableError(node, "it is random, so nothing can check it", "Make the noise an input")
        if node.op == "Scan" or not arrays.keys() >= set(filter(None, (*node.inputs, *node.outputs))):
            reason = "a step graph has only tensors, and no Scan, sequence or optional value"
            remedy = "Trace the model (dynamo=False, and no torch.jit.script), which writes these out"
            raise NotStreamableError(node, reason, remedy)
        graph.nodes.append(opset.conform(node, graph.constants))
        _restate(graph, node)
    return graph


def _restate(graph: Graph, node: Node) -> None:
    """Say in opset 17 what later opsets leave to an attribute or to one more input."""
    if node.op == "Split" and not node.input(1):
        axis = node.attrs.get("axis", 0)
        node.inputs = [node.inputs[0], graph.operand([graph.shape(name)[axis] for name in node.outputs])]
    elif node.op == "Pad" and node.input(3):
        pads = np.zeros((2, len(graph.shape(node.inputs[0]))), np.int64)
        pads[:, graph.constants[node.inputs[3]]] = graph.constants[node.inputs[1]].reshape(2, -1)
        node.inputs = [node.inputs[0], graph.operand(pads.ravel()), node.inputs[2]]
    elif node.op == "DFT" and node.input(2):
        node.attrs["axis"] = int(graph.constants[node.inputs.pop()])


class _Flattener:
    """Replaces each If and Loop of a graph by the nodes that it runs, one level of nesting at a time."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._serials = graph, count()
        self._nodes: list[onnx.NodeProto] = []
        self.choice: Node | None = None  # the last If of which both sides were kept

    def count_turns(self) -> None:
        """Give each Loop one more output, with an item for each turn."""
        for node in self._graph.node:
            if node.op_type == "Loop" and not node.output[-1].endswith("/turns"):
                body, name = helper.get_node_attr_value(node, "body"), f"loop_{next(self._serials)}"
                body.node.append(helper.make_node("Identity", [body.input[0].name], [f"{name}/turn"]))
                body.output.add(name=f"{name}/turn")
                node.output.append(f"{name}/turns")

    def flatten(self, values: Values, varying: set[str]) -> bool:
        """Whether there was anything to replace. A condition that may yet prove constant waits for its turn."""
        self._nodes, changed = [], False
        for node in self._graph.node:
            if node.op_type == "Loop":
                self._unroll(node, len(values[node.output[-1]]))
            elif node.op_type == "If" and node.input[0] not in varying:
                branch = helper.get_node_attr_value(node, "then_branch" if values[node.input[0]] else "else_branch")
                self._finish(node, self._inline(branch, []))
            elif node.op_type == "If" and not changed:
                self._choose(node)
            else:
                self._nodes.append(deepcopy(node))
                continue
            changed = True
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)
        return changed

    def _add(self, op: str, *inputs: str | np.ndarray, **attrs: Any) -> str:
        name = f"{op}_{next(self._serials)}/flat"
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        self._nodes.append(helper.make_node(op, names, [name], name, **attrs))
        return name

    def _add_constant(self, value: np.ndarray) -> str:
        self._graph.initializer.append(numpy_helper.from_array(value, f"constant_{next(self._serials)}/flat"))
        return self._graph.initializer[-1].name

    def _finish(self, node: onnx.NodeProto, results: Sequence[str]) -> None:
        pairs = zip(results, node.output, strict=True)
        self._nodes += [helper.make_node("Identity", [old], [new], f"{new}/result") for old, new in pairs if new]

    def _inline(self, body: onnx.GraphProto, arguments: Sequence[str]) -> list[str]:
        body, serial = deepcopy(body), next(self._serials)
        own = [*(tensor.name for tensor in body.initializer), *(name for node in body.node for name in node.output)]
        names = {name: f"{name}/{serial}" for name in own if name}
        _rename(body, names | {value.name: name for value, name in zip(body.input, arguments, strict=True)})
        for node in body.node:
            node.name = f"{node.name or node.output[0]}/{serial}"
        self._graph.initializer.extend(body.initializer)
        self._nodes += body.node
        return [value.name for value in body.output]

    def _choose(self, node: onnx.NodeProto) -> None:
        """A choice that the signals or the caches make: compute both sides."""
        self.choice = Node(node.op_type, [], [], name=node.name)
        sides = [helper.get_node_attr_value(node, key) for key in ("then_branch", "else_branch")]
        condition = self._add("Reshape", node.input[0], np.zeros(0, np.int64))
        pairs = zip(*(self._inline(side, []) for side in sides), strict=True)
        self._finish(node, [self._add("Where", condition, *pair) for pair in pairs])

    def _unroll(self, node: onnx.NodeProto, turns: int) -> None:
        if not 0 < turns <= _MOST_TURNS:
            reason = f"it turns {turns} times a call, and only a loop of 1 to {_MOST_TURNS} turns is written out"
            raise NotStreamableError(Node.from_proto(node), reason, "Use a shorter hop, or an RNN, GRU or LSTM node")
        body, stacked = helper.get_node_attr_value(node, "body"), []
        carried = [node.input[1] or self._add_constant(np.array(True)), *node.input[2:]]
        for turn in range(turns):
            results = self._inline(body, [self._add_constant(np.array(turn)), *carried])
            carried = results[: len(carried)]
            stacked.append([self._add("Unsqueeze", name, np.array([0])) for name in results[len(carried) :]])
        self._finish(node, [*carried[1:], *(self._add("Concat", *x, axis=0) for x in zip(*stacked, strict=True))])


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    del graph.value_info[:]
    for value in (*graph.initializer, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            hidden = {value.name for value in body.input}
            _rename(body, {old: new for old, new in names.items() if old not in hidden})
