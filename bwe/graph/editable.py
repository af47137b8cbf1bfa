"""A step graph in the form in which every stage builds, edits and reads it: typed, and with explicit histories."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from bwe.contract import is_state, state_names, state_pairs

# What every TensorRT from 10.3 on parses, and the one dialect that the C generator reads.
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


@dataclass(eq=False, kw_only=True)
class History(Node):
    """Puts the last `length` steps of a tensor before the `step` steps that this hop brings, along `axis`.

        window, state_out = History(state_in, new)

    Only the window has readers, so a target may keep the state however it likes. A file has standard operators:

        window = Concat(state_in, new);  state_out = Slice(window, step, step + length)
    """

    op: str = field(default="History", init=False)
    axis: int
    length: int
    step: int

    @property
    def width(self) -> int:
        """The steps in the window."""
        return self.length + self.step

    @property
    def hops(self) -> int:
        """The hops that the window has steps of, this one included."""
        return -(-self.width // self.step)

    def join(self) -> Node:
        """The node that makes the window, and leaves the state as it is."""
        return Node("Concat", self.inputs, self.outputs[:1], {"axis": self.axis}, self.name)


def declared(value: onnx.ValueInfoProto) -> tuple[np.dtype, Shape]:
    """A tensor's type and shape, with 0 for a size that is not fixed."""
    tensor = value.type.tensor_type
    return helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim)


def unfixed(model: onnx.ModelProto) -> list[str]:
    """The inputs and outputs that have a size which is not fixed."""
    values = (*model.graph.input, *model.graph.output)
    return [x.name for x in values if not all(dim.HasField("dim_value") for dim in x.type.tensor_type.shape.dim)]


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators, or 0 if it names none."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def ancestors(nodes: Sequence[Any], wanted: Iterable[str], given: Iterable[str] = ()) -> tuple[list[int], set[str]]:
    """The positions of the sorted `nodes` that compute `wanted` from `given`, and every tensor involved."""
    needed, stop, kept = set(wanted), {"", *given}, []
    for position in reversed(range(len(nodes))):
        if any(name in needed and name not in stop for name in nodes[position].outputs):
            kept.append(position)
            needed.update(nodes[position].inputs)
    return kept[::-1], needed


# Appends the nodes that replace a node, and returns the last one's result. Or it returns None to keep the node, which
# it may have edited.
Respelling = Callable[["Graph", Node], str | None]


class Graph:
    """Nodes in execution order, constants by name, and inputs and outputs with static shapes."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.types: dict[str, tuple[np.dtype, Shape]] = {}
        self.opset, self.ir_version = OPSET, IR_VERSION
        self.metadata: dict[str, str] = {}
        self.scope = "step"
        self._taken = set(reserved)
        self._literals: dict[tuple[str, Shape, bytes], str] = {}

    @classmethod
    def from_proto(cls, model: onnx.ModelProto) -> Graph:
        """Read a step graph, with the type of every tensor that ONNX can infer one for."""
        source, graph = model.graph, cls()
        graph.opset, graph.ir_version = opset_of(model), model.ir_version
        graph.metadata = {entry.key: entry.value for entry in model.metadata_props}
        graph.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
        for node in map(Node.from_proto, source.node):
            if node.op == "Constant" and "value" in node.attrs:
                graph.constants[node.outputs[0]] = numpy_helper.to_array(node.attrs["value"])
            else:
                graph.nodes.append(node)
        graph.inputs = [value.name for value in source.input if value.name not in graph.constants]
        graph.outputs = [value.name for value in source.output]
        graph._read_types(source)
        if any(name and name not in graph.types for node in graph.nodes for name in node.outputs):
            graph._read_types(onnx.shape_inference.infer_shapes(model).graph)
        graph._taken.update(graph.types, (name for node in graph.nodes for name in (node.name, *node.outputs)))
        graph.recognise_histories()
        return graph

    def _read_types(self, source: onnx.GraphProto) -> None:
        for value in (*source.value_info, *source.input, *source.output):
            if value.type.tensor_type.HasField("shape"):
                self.types[value.name] = declared(value)
        self.types.update({name: (array.dtype, array.shape) for name, array in self.constants.items()})

    def infer_types(self) -> None:
        """Complete `types`. Large constants go in as inputs, which spares copying them."""
        self.types.update({name: (array.dtype, array.shape) for name, array in self.constants.items()})
        large = [name for name, array in self.constants.items() if array.size > _SHAPE_SIZED]
        light = self._written([*self.inputs, *large])
        self._read_types(onnx.shape_inference.infer_shapes(light, data_prop=True).graph)

    def dtype(self, name: str) -> np.dtype:
        return self.types[name][0]

    def shape(self, name: str) -> Shape:
        return self.types[name][1]

    def states(self) -> dict[str, str]:
        """Each state's output, by its input."""
        return state_pairs(self.inputs)

    def histories(self) -> list[History]:
        return [node for node in self.nodes if isinstance(node, History)]

    def fresh(self, stem: str) -> str:
        """A name that no tensor or node has yet."""
        name, numbers = stem, count(2)
        while name in self._taken:
            name = f"{stem}_{next(numbers)}"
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

    def add_state(self, dtype: np.dtype, shape: Shape) -> tuple[str, str]:
        """Declare a state, which is zero on the first hop. Returns its input, and the output that a node must make."""
        old, new = next(pair for pair in map(state_names, count(len(self.inputs))) if pair[0] not in self.inputs)
        self.inputs.append(old)
        self.outputs.append(new)
        self.types[old] = self.types[new] = dtype, shape
        return old, new

    def add_history(self, new: str, dtype: np.dtype, shape: Shape, axis: int, length: int) -> str:
        """Append a history of `new`, which has this type and shape, and return its window."""
        old, stored = self.add_state(dtype, (*shape[:axis], length, *shape[axis + 1 :]))
        name = self.fresh(f"{self.scope}/Concat")
        self.nodes.append(History([old, new], [name, stored], name=name, axis=axis, length=length, step=shape[axis]))
        return name

    def cast(self, name: str, dtype: DTypeLike) -> str:
        """`name` in this type. A constant is converted now."""
        if name in self.types and self.dtype(name) == dtype:
            return name
        if name in self.constants:
            return self.operand(self.constants[name].astype(dtype))
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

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

    def replace(self, old: Node, *new: Node) -> None:
        position = self.nodes.index(old)
        self.nodes[position : position + 1] = new

    def apply(self, rules: Mapping[str, Respelling]) -> None:
        """Give each node whose tensors have types to the rule for its operator."""
        for node in self.drain():
            typed = all(name in self.types for name in filter(None, (*node.inputs, *node.outputs)))
            if node.op in rules and typed and rules[node.op](self, node):
                self.nodes[-1].outputs = node.outputs
            else:
                self.nodes.append(node)

    def prune(self, keep_states: bool = False) -> None:
        """Drop the nodes, constants and states that no signal output depends on, and renumber the states."""
        states, wanted = self.states(), {name for name in self.outputs if keep_states or not is_state(name)}
        while True:
            kept, needed = ancestors(self.nodes, wanted)
            if not (more := {states[name] for name in needed & states.keys()} - wanted):
                break
            wanted |= more
        self.nodes = [self.nodes[position] for position in kept]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}
        if not keep_states:
            self.inputs = [name for name in self.inputs if name in needed or not is_state(name)]
            self.outputs = [name for name in self.outputs if name in wanted]
            pairs = enumerate(self.states().items())
            self.rename({old: new for key, pair in pairs for old, new in zip(pair, state_names(key), strict=True)})

    def rename(self, names: dict[str, str]) -> None:
        for listed in (self.inputs, self.outputs, *(side for n in self.nodes for side in (n.inputs, n.outputs))):
            listed[:] = [names.get(name, name) for name in listed]
        self.types.update({new: self.types[old] for old, new in names.items() if old in self.types})

    def recognise_histories(self) -> None:
        """Make a History of each Concat that alone reads a state, and whose last steps are sliced off as the next."""
        users = self.users()
        for old, stored in self.states().items():
            if [node.op for node in users[old]] != ["Concat"] or (join := users[old][0]).inputs[0] != old:
                continue
            (window,) = join.outputs
            store = next((node for node in users[window] if node.op == "Slice" and node.outputs == [stored]), None)
            if not store or window not in self.types or old in (*join.inputs[1:], *self.outputs):
                continue
            (dtype, shape), axis = self.types[window], join.attrs["axis"] % len(self.shape(window))
            length, step = self.shape(old)[axis], shape[axis] - self.shape(old)[axis]
            last = [range(step * (other == axis), size) for other, size in enumerate(shape)]
            if step <= 0 or self._sliced(store) != last:
                continue
            history = History(join.inputs, [window, stored], name=join.name, axis=axis, length=length, step=step)
            self.replace(join, history)
            if len(join.inputs) > 2:  # onnxsim has merged the Concat that makes the new steps into this one
                new = self.fresh(f"{window}/new")
                self.types[new] = dtype, (*shape[:axis], step, *shape[axis + 1 :])
                self.replace(history, Node("Concat", join.inputs[1:], [new], {"axis": axis}, new), history)
                history.inputs, users = [old, new], self.users()
            if users[stored]:  # they keep the Slice
                store.name = store.outputs[0] = copy = self.fresh(f"{window}/last")
                self.types[copy] = self.types[stored]
                for user in users[stored]:
                    user.inputs[:] = [copy if name == stored else name for name in user.inputs]
            else:
                self.nodes.remove(store)

    def _sliced(self, node: Node) -> list[range] | None:
        """The positions that a Slice keeps on each axis, if its bounds are constants."""
        if node.attrs or not all(name in self.constants for name in filter(None, node.inputs[1:])):
            return None
        starts, ends, axes, strides = (self.constants.get(node.input(slot), np.empty(0)) for slot in range(1, 5))
        kept = [range(size) for size in self.shape(node.inputs[0])]
        for index, (start, end, axis, stride) in enumerate(zip_longest(starts, ends, axes, strides)):
            axis = index if axis is None else axis
            kept[axis] = kept[axis][start:end:stride]
        return kept

    def plain_nodes(self) -> Iterator[Node]:
        """The nodes as a file has them, with each history as a Concat and a Slice."""
        for node in self.nodes:
            if isinstance(node, History):
                window, stored = node.outputs
                bounds = (self.operand([bound]) for bound in (node.step, node.width, node.axis))
                yield from (node.join(), Node("Slice", [window, *bounds], [stored], name=f"{window}/keep"))
            else:
                yield node

    def to_proto(self, typed: bool = False) -> onnx.ModelProto:
        """With `typed`, every tensor's entry in `types` is written as well."""
        model = self._written(self.inputs)
        inner = (name for node in self.nodes for name in node.outputs if typed and name not in self.outputs)
        model.graph.value_info.extend(self._value_info(name) for name in inner if name in self.types)
        helper.set_model_props(model, self.metadata)
        return model

    def finished(self) -> onnx.ModelProto:
        """The typed file of an edited graph, without the nodes that the edit left unused, and with the same states."""
        self.prune(keep_states=True)
        return self.to_proto(typed=True)

    def _written(self, inputs: list[str]) -> onnx.ModelProto:
        """A constant among `inputs` is declared without its values."""
        model = onnx.ModelProto(ir_version=self.ir_version, producer_name="bwe-edge")
        model.opset_import.add(domain="", version=self.opset)
        model.graph.name = "step"
        for node in self.plain_nodes():
            model.graph.node.append(helper.make_node(node.op, node.inputs, node.outputs, node.name, **node.attrs))
        used = {*self.outputs, *(name for node in model.graph.node for name in node.input)}.difference(inputs)
        for name in filter(used.__contains__, self.constants):
            model.graph.initializer.append(numpy_helper.from_array(self.constants[name], name))
        model.graph.input.extend(map(self._value_info, inputs))
        model.graph.output.extend(map(self._value_info, self.outputs))
        return model

    def _value_info(self, name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype(name)), self.shape(name))
