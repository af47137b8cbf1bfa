"""What a rule works with: the record that travels with each streaming tensor, and the graph being built."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from bwe.export.rewrite import opset
from bwe.export.rewrite.errors import HopError, NotStreamableError
from bwe.export.rewrite.proof import Proof
from bwe.export.rewrite.trace import Offline, Trace
from bwe.graph.editable import Graph, Node, Operand, Shape
from bwe.graph.operators import Rules


@dataclass(frozen=True)
class Options:
    """`hop` is None for the shortest possible. `paces` gives other inputs' steps for each step of the first, where the
    graph does not show it. `silent_start` zeroes the outputs' steps of delay."""

    hop: int | None = None
    streams: int = 1
    attention_window: int | None = None
    time_axes: Mapping[str, int] = field(default_factory=dict)
    paces: Mapping[str, Fraction] = field(default_factory=dict)
    silent_start: bool = False


@dataclass(frozen=True)
class Band:
    """The keys that one hop's queries attend to, in the attention that ends at the node `name`.

    On hop `h`, query `i` is offline step `h * queries + i - delay`, and key `j` of `width` is offline step
    `h * keys + j - key_delay`.
    """

    name: str
    queries: int
    delay: int
    keys: int
    key_delay: int
    width: int


@dataclass(frozen=True, eq=False)
class Flow:
    """One hop of a tensor. On hop `h`, step `j` along `axis` is step `h * steps + j - delay` of the offline tensor.

    Steps before offline step 0 hold anything. A negative `delay` means that the first offline steps, which are
    padding, come before the first hop: `prefix` holds them, for a history to start from. If that padding repeats the
    first real step, `edge` counts its steps instead. So it does for a reflection, and `mirror` then counts the later
    steps that are copied.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    axis: int
    delay: int = 0
    memory: float = 0  # how many hops back its inputs reach
    outer: int = 1  # the size of the axes that a Reshape has merged in front of time
    batch: int | None = None
    prefix: np.ndarray | None = None
    edge: int = 0
    mirror: int = 0
    band: Band | None = None  # set on attention scores, whose `key_axis` is time as well
    key_axis: int | None = None

    @property
    def steps(self) -> int:
        return self.shape[self.axis] // self.outer

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shape_of(self, steps: int) -> Shape:
        return (*self.shape[: self.axis], steps * self.outer, *self.shape[self.axis + 1 :])

    def along(self, values: np.ndarray) -> np.ndarray:
        """One value a step, shaped to broadcast against this tensor."""
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(self.rank)])


# A tensor with no time axis is just its name.
Value = Flow | str
# What a rule makes of a node's output, or of each of them. A refusal in an output's place is raised if that is read.
Outcome = Value | Sequence[Value | NotStreamableError]
RULES: Rules[Callable[[Context, Node], Outcome]] = Rules()
ANY = "*"
rule = RULES.register  # marks the function that rewrites these operators when an input has a time axis


class Context:
    """The step graph so far, and what each offline tensor has become in it."""

    node: Node

    def __init__(self, trace: Trace, options: Options) -> None:
        self.trace, self.proof, self.options = trace, Proof(trace), options
        self.streams = trace.streams
        self.graph = Graph([*(spec.name for spec in trace.inputs), *trace.offline.outputs, *trace.offline.weights])
        self.values: dict[str, Value | NotStreamableError] = {}
        self.shared: dict[Any, Any] = {}
        self.rewritten: list[Node] = []  # the offline nodes whose constants and bounds were read off the trace
        self.longest_cache_hops = 0
        self.windowed: list[tuple[Node, int, int]] = []  # each cut Softmax, and its time axes from the end
        self.amendments: list[tuple[Offline, str]] = []  # the offline graph after each, and what it assumed
        self.reflections: list[tuple[Node, int, int]] = []  # each with its steps, and its time axis

    def apply(self, node: Node) -> list[Value | NotStreamableError]:
        """Rewrite `node`, and return what each of its outputs has become."""
        before = getattr(self, "node", node)
        self.node, self.graph.scope = node, node.name
        try:
            timed = any(
                isinstance(self.values.get(name), Flow) or (name in self.trace.shapes and self.trace.time_axes(name))
                for name in (*node.inputs, *node.outputs)
            )
            if not timed:
                return list(self.emit(node.op, [self.value(name) for name in node.inputs], node.attrs))
            found = RULES.get(node.op, RULES[ANY])(self, node)
            return [found] if isinstance(found, Flow | str) else list(found)
        except (LookupError, ValueError, ArithmeticError) as error:
            reason = f"its rule does not cover this use of it ({type(error).__name__}: {error})"
            raise NotStreamableError(node, reason, "Write the step another way, or extend the rule") from error
        finally:
            self.node, self.graph.scope = before, before.name

    def refuse(self, reason: str, remedy: str) -> NotStreamableError:
        return NotStreamableError(self.node, reason, remedy)

    def whole(self, steps: Fraction) -> int:
        """`steps` a hop, which must be a whole number."""
        if steps.denominator != 1:
            raise HopError(self.node, steps.denominator)
        return int(steps)

    def value(self, name: str) -> Value:
        """What a data tensor or a constant has become."""
        if name and name not in self.values:
            array = self.constant(name)
            self.values[name] = stored = name if name in self.trace.offline.weights else self.graph.fresh(name)
            self.graph.constants[stored] = array
        found = self.values.get(name, "")
        if isinstance(found, NotStreamableError):
            raise found
        return found

    def flow(self, name: str) -> Flow:
        """An operand that a rule for time needs: one time axis, not merged with another."""
        found = self.value(name) if self.trace.is_data(name) or name in self.values else None
        if not isinstance(found, Flow):
            raise self.refuse(f"its operand {name!r} is not a signal", "Give the signal as its first input")
        return found

    def constant(self, name: str) -> np.ndarray:
        if not self.trace.is_constant(name):
            cause = "the input's values" if self.trace.is_data(name) else "the length of the whole input"
            raise self.refuse(f"{name!r} depends on {cause}", "Make it a constant")
        return self.trace.values[name]

    def initial_state(self, name: str) -> np.ndarray:
        if self.trace.is_data(name):
            raise self.refuse(
                f"its initial state {name!r} comes from an input, so the graph already has state",
                "Name the output that returns it with --state IN=OUT, or export the model without that input",
            )
        return self.constant(name)

    def final_state(self) -> NotStreamableError:
        return self.refuse(
            "its final state exists only once the input has ended", "Use its output sequence in place of that"
        )

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return [int(item) for item in self.constant(name).ravel()] if name else list(default)

    def emit(self, op: str, operands: Sequence[Value | Operand], attrs: dict[str, Any]) -> list[str]:
        """Add the node that stands for the current one, under its names, and return its outputs."""
        graph = self.graph
        inputs = [graph.operand(item.name if isinstance(item, Flow) else item) for item in operands]
        outputs = [name and graph.fresh(name) for name in self.node.outputs]
        node = Node(op, inputs, outputs, attrs, self.node.name)
        graph.nodes.append(opset.conform(node, graph.constants))
        node.name = graph.fresh(node.name)
        return outputs

    def result(
        self, name: str, sources: Sequence[Value], steps: int, delay: int, *, output: int = 0, outer: int = 1
    ) -> Flow:
        """Describe the step tensor `name`, computed from `sources`, as an output of the current node."""
        offline = self.node.outputs[output]
        axes = self.trace.time_axes(offline)
        if len(axes) != 1:
            problem = "relates every time step to every other" if axes else "collapses the whole time axis"
            raise self.refuse(f"it {problem}", "Use an operator that looks at a bounded stretch of time")
        (axis,), traced = axes, self.trace.values[offline]
        if delay < 0 and (outer > 1 or traced.shape[axis] < -delay):
            raise self.refuse("its padding cannot be kept as state", "Pad directly before the convolution")
        return Flow(
            name,
            (*traced.shape[:axis], steps * outer, *traced.shape[axis + 1 :]),
            traced.dtype,
            axis,
            delay,
            max((source.memory for source in sources if isinstance(source, Flow)), default=0),
            outer,
            self.trace.batch_axis(offline),
            # Nothing before the first hop depends on the input, so the trace shows what it always is.
            traced.take(range(-delay), axis) if delay < 0 else None,
        )

    def state(self, shape: Shape, dtype: np.dtype, batch: int | None) -> tuple[str, Callable[[str], None]]:
        """A new state, zero on the first hop: its tensor, and the function that stores its next value.

        `batch` is the axis that holds the streams; the state is stored with them in front.
        """
        graph, order = self.graph, list(range(len(shape)))
        if self.streams > 1:
            if batch is None:
                raise self.refuse("its state has no batch axis", "Export one stream")
            order.insert(0, order.pop(batch))
        turned = tuple(shape[axis] for axis in order)
        merged = self.streams > 1 and turned[0] > self.streams
        stored = (self.streams, turned[0] // self.streams, *turned[1:]) if merged else turned
        old, new = graph.add_state(dtype, stored)
        if stored != turned:
            old = graph.add("Reshape", old, turned)
        if order != sorted(order):
            old = graph.add("Transpose", old, perm=np.argsort(order).tolist())

        def store(name: str) -> None:
            if order != sorted(order):
                name = graph.add("Transpose", name, perm=order)
            if stored != turned:
                name = graph.add("Reshape", name, stored)
            graph.nodes.append(Node("Identity", [name], [new], name=graph.fresh(f"{graph.scope}/store")))

        return old, store

    def growth(self, name: str, axis: int) -> int:
        """The steps a hop of a tensor that no flow leads to."""
        return self.whole(self.trace.growth(name, axis))

    def note_cache(self, steps: int, steps_per_hop: int) -> None:
        self.longest_cache_hops = max(self.longest_cache_hops, math.ceil(steps / steps_per_hop))
