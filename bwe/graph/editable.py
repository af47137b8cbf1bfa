"""A small mutable form of an ONNX graph, for the code that builds and edits step graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bwe.contract import STATE_IN, STATE_OUT

# What every TensorRT from JetPack 6 on parses, and the one dialect that the C generator reads.
OPSET = 17
IR_VERSION = 8
_SHAPE_SIZED = 256  # no larger constant decides a shape

Shape = tuple[int, ...]
# A tensor's name, or a constant. Python integers become int64.
Operand = str | np.ndarray | np.generic | Sequence[int]


@dataclass(eq=False)
class Node:
    """One operator. An omitted optional input or output is the empty string."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    @classmethod
    def from_proto(cls, proto: onnx.NodeProto) -> Node:
        attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        attrs = {key: value.decode() if isinstance(value, bytes) else value for key, value in attrs.items()}
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        return cls(op, list(proto.input), list(proto.output), attrs, proto.name)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


def declared(value: onnx.ValueInfoProto) -> tuple[np.dtype, Shape]:
    """A tensor's type and shape, with 0 for a size that is not fixed."""
    tensor = value.type.tensor_type
    return helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim)


def ancestors(nodes: Sequence[Any], wanted: Iterable[str], given: Iterable[str] = ()) -> tuple[list[int], set[str]]:
    """The positions of the sorted `nodes` that compute `wanted` from `given`, and every tensor involved."""
    needed, stop, kept = set(wanted), {"", *given}, []
    for position in reversed(range(len(nodes))):
        if any(name in needed and name not in stop for name in nodes[position].outputs):
            kept.append(position)
            needed.update(nodes[position].inputs)
    return kept[::-1], needed


class Graph:
    """Nodes in execution order, constants by name, and inputs and outputs with static shapes."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.types: dict[str, tuple[np.dtype, Shape]] = {}
        self.scope = "step"
        self._taken = set(reserved)
        self._literals: dict[tuple[str, Shape, bytes], str] = {}

    @classmethod
    def from_proto(cls, model: onnx.ModelProto) -> Graph:
        """Read a step graph; `types` is as complete as its value_info."""
        source = model.graph
        graph = cls()
        graph.nodes = [Node.from_proto(node) for node in source.node]
        graph.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
        graph.inputs = [value.name for value in source.input if value.name not in graph.constants]
        graph.outputs = [value.name for value in source.output]
        graph._read_types(source)
        graph._taken.update(graph.types, (name for node in graph.nodes for name in (node.name, *node.outputs)))
        return graph

    def _read_types(self, source: onnx.GraphProto) -> None:
        for value in (*source.value_info, *source.input, *source.output):
            if value.type.tensor_type.HasField("shape"):
                self.types[value.name] = declared(value)
        self.types.update({name: (array.dtype, array.shape) for name, array in self.constants.items()})

    def infer_types(self) -> None:
        """Complete `types`. Large constants go in as inputs, which spares copying them."""
        light = Graph()
        light.nodes, light.outputs, light.types = self.nodes, self.outputs, self.types
        self.types.update({name: (array.dtype, array.shape) for name, array in self.constants.items()})
        light.constants = {name: array for name, array in self.constants.items() if array.size <= _SHAPE_SIZED}
        light.inputs = [*self.inputs, *(self.constants.keys() - light.constants.keys())]
        self._read_types(onnx.shape_inference.infer_shapes(light.to_proto(), data_prop=True).graph)

    def fresh(self, stem: str) -> str:
        """A name that no tensor or node has yet."""
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def operand(self, value: Operand) -> str:
        """The name of `value`, which is stored if it is a constant."""
        if isinstance(value, str):
            return value
        array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else np.array(value, np.int64)
        key = array.dtype.str, array.shape, array.tobytes()
        name = self._literals.get(key)
        if name not in self.constants:
            name = self._literals[key] = self.fresh(f"constant_{len(self._literals)}")
            self.constants[name] = array
            self.types[name] = array.dtype, array.shape
        assert name is not None
        return name

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        """Append a node with one output, named after the current `scope`, and return that output."""
        name = self.fresh(f"{self.scope}/{op}")
        self.nodes.append(Node(op, [self.operand(value) for value in inputs], [name], attrs, name))
        return name

    @staticmethod
    def element_type(dtype: np.dtype) -> int:
        return helper.np_dtype_to_tensor_dtype(dtype)

    def slice(self, source: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", source, [start], [end], [axis])

    def users(self) -> defaultdict[str, list[Node]]:
        """For each tensor, the nodes that read it."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    def drain(self) -> Iterator[Node]:
        """Take the nodes out one by one, each as the `scope`, for a pass to put back or replace."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            self.scope = node.name or node.op
            yield node

    def prune(self) -> None:
        """Drop the nodes, constants and states that no signal output depends on, and renumber the states."""
        wanted = {name for name in self.outputs if not name.startswith(STATE_OUT)}
        while True:
            kept, needed = ancestors(self.nodes, wanted)
            states = {STATE_OUT + name.removeprefix(STATE_IN) for name in needed if name.startswith(STATE_IN)}
            if states <= wanted:
                break
            wanted |= states
        self.nodes = [self.nodes[position] for position in kept]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}
        self.inputs = [name for name in self.inputs if name in needed or not name.startswith(STATE_IN)]
        self.outputs = [name for name in self.outputs if name in wanted]
        keys = [name.removeprefix(STATE_IN) for name in self.inputs if name.startswith(STATE_IN)]
        self.rename({side + key: f"{side}{new}" for new, key in enumerate(keys) for side in (STATE_IN, STATE_OUT)})

    def rename(self, names: dict[str, str]) -> None:
        for listed in (self.inputs, self.outputs, *(side for n in self.nodes for side in (n.inputs, n.outputs))):
            listed[:] = [names.get(name, name) for name in listed]
        self.types.update({new: self.types[old] for old, new in names.items() if old in self.types})

    def to_proto(self, typed: bool = False) -> onnx.ModelProto:
        """With `typed`, every tensor's entry in `types` is written as well."""
        model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="bwe-edge")
        model.opset_import.add(domain="", version=OPSET)
        model.graph.name = "step"
        for node in self.nodes:
            model.graph.node.append(helper.make_node(node.op, node.inputs, node.outputs, node.name, **node.attrs))
        for name, array in self.constants.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        inner = [name for node in self.nodes for name in node.outputs if typed and name and name not in self.outputs]
        target = model.graph
        for side, names in ((target.input, self.inputs), (target.output, self.outputs), (target.value_info, inner)):
            for name in names:
                dtype, shape = self.types[name]
                side.append(helper.make_tensor_value_info(name, self.element_type(dtype), shape))
        return model
