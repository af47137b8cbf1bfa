"""From a step graph to a list of kernels: signals, states and histories, and one rule for each node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwe.contract import is_state, next_state
from bwe.graph.editable import Graph, History, Node
from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.coarse import fits_half
from bwe.targets.c.expression import DTYPES, STORABLE, Buffer, Expr, Kernel, Role, Shape, View, kind_of
from bwe.targets.c.layout import LANES, dense_strides, filling_order
from bwe.targets.c.ops import RULES, Operation
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor, concat

_OLDEST_OPSET = 13
# A history of this many hops or more lives in a ring. A shorter one is copied, which keeps the work in the L1 cache.
_RING_HOPS = 8
_NARROW_RING = 8192  # elements; from there on, fetching a window takes longer than widening it


@dataclass(frozen=True)
class SignalBuffer:
    """A signal: memory that the caller owns, in the graph's shape and type."""

    name: str
    shape: Shape
    buffer: Buffer


@dataclass(frozen=True)
class Program:
    """`states` says, by input name, where each state lies."""

    kernels: list[Kernel]
    states: dict[str, View]
    inputs: list[SignalBuffer]
    outputs: list[SignalBuffer]


def lower(graph: Graph, target: Target) -> Program:
    if graph.opset < _OLDEST_OPSET:
        raise UnsupportedOperatorError(f"the C generator lacks the operators of opset {graph.opset}")
    for name in (*graph.constants, *graph.inputs, *graph.outputs):
        if (dtype := graph.dtype(name) if name in graph.types else None) not in STORABLE:
            raise UnsupportedOperatorError(f"the C generator lacks the type {dtype} of {name!r}")
    return _Lowering(graph, target).run()


class _Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.tensors: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}  # by input name; rings are not here, since they need no update
        self.rings: dict[str, View] = {}
        self.uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in set(node.inputs))])

    def run(self) -> Program:
        graph = self.graph
        for name, value in graph.constants.items():
            narrow = value.dtype if value.dtype in (np.int8, np.uint8) else None
            self.tensors[name] = Tensor.constant(value, dtype=narrow)
        for name in graph.states():
            kind, shape = kind_of(graph.dtype(name)), graph.shape(name)
            buffer = Buffer(math.prod(shape), DTYPES[kind], Role.STATE)
            self.tensors[name] = self.states[name] = Tensor.of(buffer, shape, kind)
        inputs, outputs = self.signals(graph.inputs), self.signals(graph.outputs)
        self.tensors.update({x.name: Tensor.of(x.buffer, x.shape, kind_of(x.buffer.dtype)) for x in inputs})
        for node in graph.nodes:
            self.add_node(node)
        for signal in outputs:
            result = self.tensors[signal.name]
            Tensor.of(signal.buffer, signal.shape, result.kind).assign(result)
        states = {name: state.view for name, state in self.states.items()} | self.rings
        return Program(self.finish([signal.buffer for signal in outputs]), states, inputs, outputs)

    def signals(self, names: list[str]) -> list[SignalBuffer]:
        types = ((name, *self.graph.types[name]) for name in names if not is_state(name))
        return [SignalBuffer(name, shape, Buffer(math.prod(shape), dtype, Role.SIGNAL)) for name, dtype, shape in types]

    def add_node(self, node: Node) -> None:
        operation = Operation(self.graph, node, self.tensors, self.target)
        if node.op not in RULES and not isinstance(node, History):
            raise operation.refusal()
        results: Tensor | Sequence[Tensor]
        try:
            if isinstance(node, History):
                results = self.history(node)
            elif node.op == "Concat" and (state := node.inputs[0]) in self.states and self.uses[state] == 1:
                results = self.extended(state, concat(operation.inputs[1:], operation.axis(0)), operation.axis(0))
            else:
                results = RULES[node.op](operation)
        except (ValueError, LookupError) as error:
            raise operation.refusal("with these operands") from error
        results = [results] if isinstance(results, Tensor) else results
        if operation.unread:
            raise operation.refusal(f"with the attribute {min(operation.unread)}")
        if any(self.uses[name] for name in node.outputs[len(results) :] if name):
            raise operation.refusal(f"with {len(node.outputs)} outputs")
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                self.tensors[name] = result.stored() if self.uses[name] > 1 else result

    def history(self, node: History) -> list[Tensor]:
        state, new = node.inputs[0], self.tensors[node.inputs[1]]
        is_long = node.length >= _RING_HOPS * node.step
        window = self.ring(node, new) if is_long else self.extended(state, new, node.axis)
        return [window, window.slice(node.axis, node.step, node.length)]

    def extended(self, state: str, new: Tensor, axis: int) -> Tensor:
        """A copy of a state with `new` behind it. This decides the state's layout."""
        old, order = self.states[state], _time_outermost(new, axis)
        past, steps = old.shape[axis], new.shape[axis]
        if steps >= LANES and new.size // steps < LANES // 2:  # few channels: steps fill the vectors better
            order = [*order[1:], axis]
        self.states[state] = Tensor.of(old.view.buffer, old.shape, old.kind, order)
        window = Tensor.empty((*old.shape[:axis], past + steps, *old.shape[axis + 1 :]), old.kind, order)
        window.slice(axis, past, steps).place(new)
        window.slice(axis, 0, past).assign(self.states[state])
        return window

    def ring(self, node: History, new: Tensor) -> Tensor:
        """The ring holds everything twice, one turn apart, so that a window never wraps and nothing is ever moved."""
        old, (stored, shape) = self.states.pop(node.inputs[0]), self.graph.types[node.outputs[0]]
        turn = node.hops * new.size
        is_coarse = self.target.halves and turn >= _NARROW_RING and fits_half(new.expr)
        dtype = np.dtype(np.float16) if stored == np.float16 or is_coarse else DTYPES[old.kind]
        ring = Buffer(2 * turn, dtype, Role.STATE, ring=(node.hops, new.size * dtype.itemsize))
        order = _time_outermost(new, node.axis)
        if turn >= _NARROW_RING:
            order = filling_order(new.shape, order, self.target.lanes)
        strides = dense_strides(shape, order)
        window = Tensor(shape, Expr("load", old.kind, view=View(ring, turn - old.size, strides)))
        self.rings[node.inputs[0]] = window.view
        newest = window.slice(node.axis, node.length, node.step)
        newest.place(new)
        window.slice(node.axis, node.length - node.hops * node.step, node.step).assign(newest)
        return window

    def finish(self, outputs: list[Buffer]) -> list[Kernel]:
        """Write the states back, drop what nothing needs, and put the kernels in order."""
        results = {name: self.tensors[next_state(name)] for name in self.states}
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


def _time_outermost(new: Tensor, axis: int) -> list[int]:
    """The layout in which a window of steps is one block of memory."""
    return [axis, *(other for other in new.order() if other != axis)]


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
