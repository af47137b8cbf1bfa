"""From a step graph to a list of kernels: signals, states and histories, and one rule for each node."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from bwe.contract import STATE_IN, STATE_OUT
from bwe.graph.editable import declared
from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.expression import DTYPES, STORABLE, Buffer, Expr, Kernel, Role, Shape, View, kind_of
from bwe.targets.c.layout import LANES
from bwe.targets.c.ops import RULES, Operation
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor, concat

_OLDEST_OPSET = 13
# A history of this many hops or more lives in a ring. A shorter one is copied, which keeps the work in the L1 cache.
_RING_HOPS = 8


@dataclass(frozen=True)
class SignalBuffer:
    """A signal: memory that the caller owns, in the graph's shape and type."""

    name: str
    shape: Shape
    buffer: Buffer


@dataclass(frozen=True)
class Program:
    kernels: list[Kernel]
    inputs: list[SignalBuffer]
    outputs: list[SignalBuffer]


def lower(model: onnx.ModelProto, target: Target) -> Program:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _OLDEST_OPSET:
        raise UnsupportedOperatorError(f"the C generator lacks the operators of opset {opset}")
    return _Lowering(model.graph, target).run()


def _port(value: onnx.ValueInfoProto) -> SignalBuffer:
    dtype, shape = declared(value)
    if dtype not in STORABLE or not all(dim.HasField("dim_value") for dim in value.type.tensor_type.shape.dim):
        raise UnsupportedOperatorError(f"the C generator needs a fixed shape and a numeric type for {value.name!r}")
    return SignalBuffer(value.name, shape, Buffer(math.prod(shape), dtype, Role.SIGNAL))


class _Lowering:
    def __init__(self, graph: onnx.GraphProto, target: Target) -> None:
        self.graph, self.target = graph, target
        self.tensors: dict[str, Tensor] = {}
        self.types: dict[str, np.dtype] = {}
        self.states: dict[str, Tensor] = {}  # by input name; rings are not here, since they need no update
        self.producers = {name: node for node in graph.node for name in node.output}
        self.uses = Counter(name for node in graph.node for name in set(node.input))
        self.uses.update(value.name for value in graph.output)

    def run(self) -> Program:
        for initializer in self.graph.initializer:
            self.add_constant(initializer.name, numpy_helper.to_array(initializer))
        inputs = []
        for value in (value for value in self.graph.input if value.name not in self.tensors):
            port = _port(value)
            kind = kind_of(port.buffer.dtype)
            if value.name.startswith(STATE_IN):
                state = Tensor.of(Buffer(port.buffer.size, DTYPES[kind], Role.STATE), port.shape, kind)
                self.tensors[value.name] = self.states[value.name] = state
                self.types[value.name] = port.buffer.dtype
            else:
                self.tensors[value.name] = Tensor.of(port.buffer, port.shape, kind)
                inputs.append(port)
        for node in self.graph.node:
            self.add_node(node)
        outputs = [_port(value) for value in self.graph.output if not value.name.startswith(STATE_OUT)]
        for port in outputs:
            result = self.tensors[port.name]
            Tensor.of(port.buffer, port.shape, result.kind).assign(result)
        return Program(self.finish([port.buffer for port in outputs]), inputs, outputs)

    def add_constant(self, name: str, value: np.ndarray) -> None:
        if value.dtype not in STORABLE:
            raise UnsupportedOperatorError(f"the C generator lacks the type {value.dtype} of {name!r}")
        narrow = value.dtype if value.dtype in (np.int8, np.uint8) else None
        self.tensors[name], self.types[name] = Tensor.constant(value, dtype=narrow), value.dtype

    def node(self, proto: onnx.NodeProto, given: dict[str, Tensor] | None = None) -> Operation:
        known = {name: self.tensors[name] for name in proto.input if name in self.tensors} | (given or {})
        types = {slot: self.types[name] for slot, name in enumerate(proto.input) if name in self.types}
        return Operation(proto, [known.get(name) for name in proto.input], types, self.target)

    def add_node(self, proto: onnx.NodeProto) -> None:
        node = self.node(proto)
        if node.op == "Constant" and (value := node.attribute("value")):
            self.add_constant(proto.output[0], numpy_helper.to_array(value))
            return
        if node.op not in RULES or proto.domain not in ("", "ai.onnx"):
            raise node.refusal()
        extends_state = node.op == "Concat" and proto.input[0] in self.states and self.uses[proto.input[0]] == 1
        try:
            results = self.history(node) if extends_state else RULES[node.op](node)
        except (ValueError, LookupError) as error:
            raise node.refusal("with these operands") from error
        results = [results] if isinstance(results, Tensor) else results
        if node.unread:
            raise node.refusal(f"with the attribute {min(node.unread)}")
        if any(self.uses[name] for name in proto.output[len(results) :] if name):
            raise node.refusal(f"with {len(proto.output)} outputs")
        for name, result in zip(proto.output, results, strict=False):
            if name:
                self.tensors[name] = result.stored() if self.uses[name] > 1 else result

    def history(self, node: Operation) -> Tensor:
        """`Concat(state, new)`, as a rule with time outermost, so that a window of steps is one block of memory."""
        name, axis = node.proto.input[0], node.axis(0)
        old, new = node[0], concat(node.inputs[1:], axis) if node.inputs[1:] else node[0]
        order = [axis, *(other for other in new.order() if other != axis)]
        past, steps = old.shape[axis], new.shape[axis]
        shape = (*old.shape[:axis], past + steps, *old.shape[axis + 1 :])
        if not steps or past < _RING_HOPS * steps or not self.shifts(node, Tensor.empty(shape, old.kind, order), steps):
            if steps >= LANES and new.size // steps < LANES // 2:  # few channels: steps fill the vectors better
                order = [*order[1:], axis]
            self.states[name] = Tensor.of(old.view.buffer, old.shape, old.kind, order)
            window = Tensor.empty(shape, old.kind, order)
            window.slice(axis, past, steps).place(new)
            window.slice(axis, 0, past).assign(self.states[name])
            return window

        # The ring holds everything twice, one turn apart, so that a window never wraps and nothing is ever moved.
        del self.states[name]
        dtype = self.types[name] if self.types[name] == np.float16 else DTYPES[old.kind]
        hops = math.ceil(past / steps) + 1
        turn = hops * new.size
        ring = Buffer(2 * turn, dtype, Role.STATE, ring=(hops, new.size * dtype.itemsize))
        strides = Tensor.of(ring, shape, old.kind, order).view.strides
        window = Tensor(shape, Expr("load", old.kind, view=View(ring, turn - old.size, strides)))
        newest = window.slice(axis, past, steps)
        newest.place(new)
        window.slice(axis, past - hops * steps, steps).assign(newest)
        return window

    def shifts(self, node: Operation, window: Tensor, steps: int) -> bool:
        """Whether the state's next value is this Concat's result without its first `steps`."""
        update = self.producers.get(STATE_OUT + node.proto.input[0].removeprefix(STATE_IN))
        if not update or update.op_type != "Slice" or update.input[0] != node.proto.output[0]:
            return False
        if not all(name in self.tensors for name in update.input[1:] if name):
            return False
        kept, axis = RULES["Slice"](self.node(update, {update.input[0]: window})), node.axis(0)
        expected = window.slice(axis, steps, node[0].shape[axis])
        return isinstance(kept, Tensor) and (kept.shape, kept.view) == (expected.shape, expected.view)

    def finish(self, outputs: list[Buffer]) -> list[Kernel]:
        """Write the states back, drop what nothing needs, and put the kernels in order."""
        results = {name: self.tensors[STATE_OUT + name.removeprefix(STATE_IN)] for name in self.states}
        for name, result in results.items():
            if any(view.buffer.role is Role.STATE and not view.buffer.ring for view in result.expr.views()):
                results[name] = result.copy(self.states[name].order())
        updates = [self.states[name].assign(result) for name, result in results.items() if result.size]
        kernels = _needed(outputs)
        last_read = {buffer: kernel.serial for kernel in kernels for buffer in kernel.reads()}
        for update in updates:
            # As early as is safe: its source is still in the cache, and its memory is then free for reuse.
            writes = [writer.serial for buffer in update.reads() for writer in buffer.writers]
            update.serial = max([last_read.get(update.out.buffer, -1), *writes]) + 0.5
        return sorted(kernels, key=lambda kernel: kernel.serial)


def _needed(outputs: list[Buffer]) -> list[Kernel]:
    kernels: dict[Kernel, None] = {}
    seen, pending = set(outputs), list(outputs)
    while pending:
        for kernel in pending.pop().writers:
            kernels[kernel] = None
            fresh = [buffer for buffer in kernel.reads() if buffer not in seen]
            seen.update(fresh)
            pending += fresh
    return sorted(kernels, key=lambda kernel: kernel.serial)
