"""Run the offline graph at three lengths, so that no rule has to understand shape arithmetic.

A tensor is *data* if it depends on an input's values. Any other tensor is a *constant* if it is the same at each
length, and a *position* tensor (a mask, a ramp, a rotary table) if it is not. An axis is time if it grows.
Three lengths only suggest all this; `proof/` finds out how far one must look to be sure.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from bwe.errors import BweError
from bwe.export.rewrite.signals import Input
from bwe.graph.editable import Node, Shape, ancestors, opset_of
from bwe.graph.sessions import Values, literal_session, run_quietly

MEASURES = ("Shape", "Size")
# When one of these turns a growing tensor into a fixed one, the input was shorter than a stride.
_KEEP_TIME = ("Pad", "Conv", "MaxPool", "AveragePool", "Reshape", "Resize", "STFT", "Concat")
_ABORT_WHEN_EMPTY = ("GRU", "LSTM", "RNN", "ConvTranspose", "Einsum")
_STRIDES = {"Div": 1, "Range": 2, "Slice": 4}  # the operand by which each divides a length
_MOST_KEPT_BYTES = 2**27  # of one run; below that, a second session takes longer to open than it saves
_SHAPE = "/outline"


def _captured(node: onnx.NodeProto) -> list[str]:
    """The tensors that the bodies of an If or a Loop read from outside."""
    names = []
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {"", *(v.name for v in (*body.input, *body.initializer)), *(name for n in body.node for name in n.output)}
        names += [name for inner in body.node for name in (*inner.input, *_captured(inner)) if name not in own]
    return names


def _guarded(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which too short an input raises an error where it would abort the process."""
    model = deepcopy(source)
    graph, guards = model.graph, []
    for node in (node for node in graph.node if node.op_type in _ABORT_WHEN_EMPTY):
        shape, one, least, checked = (f"{node.name}/{part}" for part in ("shape", "one", "least", "not_empty"))
        guards += [
            helper.make_node("Shape", [node.input[0]], [shape]),
            helper.make_node("Constant", [], [one], value_int=1),
            helper.make_node("Max", [shape, one], [least]),
            helper.make_node("Reshape", [node.input[0], least], [checked], checked),
        ]
        node.input[0] = checked
    graph.node.extend(guards)
    return model


def _run(session: ort.InferenceSession, inputs: Sequence[Input], hops: int, streams: int) -> Values:
    rng = np.random.default_rng(hops)
    feeds = {spec.name: spec.noise(hops, streams, rng) for spec in inputs}
    values = run_quietly(session, feeds).items()
    return feeds | {name: value for name, value in values if isinstance(value, np.ndarray)}


class Offline:
    """An offline graph, opened so that every tensor can be read."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.opset = opset_of(model)
        self.nodes = [Node.from_proto(node) for node in model.graph.node]
        for node, proto in zip(self.nodes, model.graph.node, strict=True):
            node.inputs += _captured(proto)
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        # For each data tensor, the inputs that it depends on.
        self.sources = {value.name: frozenset([value.name]) for value in model.graph.input}
        for node in self.nodes:
            reached = [self.sources[name] for name in node.inputs if name in self.sources]
            if reached and node.op not in MEASURES:
                self.sources.update(dict.fromkeys(filter(None, node.outputs), frozenset().union(*reached)))
        self._session = literal_session(_guarded(model), self.producers)
        self._heads: dict[int, Offline] = {}
        self._outliner: ort.InferenceSession | None = None

    def run(self, inputs: Sequence[Input], hops: int, streams: int) -> Values:
        """Every tensor's value for `hops` hops of noise."""
        return _run(self._session, inputs, hops, streams)

    def outline(self, inputs: Sequence[Input], hops: int, streams: int, like: Values) -> Values:
        """As `run`, which gave `like`, but data tensors have only their shapes: keeping them all can take gigabytes."""
        if sum(value.nbytes for value in like.values()) <= _MOST_KEPT_BYTES:
            return self.run(inputs, hops, streams)
        data = [name for name in like if name in self.sources and name in self.producers]
        if self._outliner is None:
            model = _guarded(self.model)
            model.graph.node.extend(helper.make_node("Shape", [name], [name + _SHAPE]) for name in data)
            taps = [name + _SHAPE * (name in self.sources) for name in like if name in self.producers]
            # In this order a Shape runs as soon as it can, so its tensor is freed.
            self._outliner = literal_session(model, taps, execution_order=ort.ExecutionOrder.PRIORITY_BASED)
        values = _run(self._outliner, inputs, hops, streams)
        shapes = {name: values.pop(name + _SHAPE) for name in data}
        return values | {name: np.broadcast_to(np.zeros((), like[name].dtype), shapes[name]) for name in data}

    def failed_node(self, error: BweError) -> int | None:
        """The position of the node that an error of `run` names."""
        names = ((f"node {node.name!r}", f"node {node.name + '/not_empty'!r}") for node in self.nodes)
        return next((position for position, starts in enumerate(names) if str(error).startswith(starts)), None)

    def first_nodes(self, count: int) -> Offline:
        if count not in self._heads:
            self._heads[count] = Offline(self.part([n for node in self.nodes[:count] for n in node.outputs if n]))
        return self._heads[count]

    def part(self, wanted: Sequence[str], given: Values | None = None) -> onnx.ModelProto:
        """The graph that computes `wanted`, from the graph's inputs or from tensors like those in `given`."""
        kept, needed = ancestors(self.nodes, wanted, given or ())
        source = self.model.graph
        inputs = [value for value in source.input if value.name in needed] + [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
            for name, value in (given or {}).items()
            if name in needed
        ]
        graph = helper.make_graph(
            [source.node[position] for position in kept],
            "part",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in wanted],
            [tensor for tensor in source.initializer if tensor.name in needed],
        )
        return helper.make_model(graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)


class Trace:
    """Every tensor's shape over three evenly spaced numbers of `hops`, and its value over the first."""

    def __init__(self, offline: Offline, inputs: Sequence[Input], unit: int, streams: int) -> None:
        self.offline, self.inputs, self.streams = offline, inputs, streams
        self.hops = (2 * unit, 3 * unit, 4 * unit)
        self.values = offline.run(inputs, self.hops[0], streams)
        self.shapes: dict[str, list[Shape]] = {name: [value.shape] for name, value in self.values.items()}
        self._varying: dict[str, list[np.ndarray]] = {}
        self._parts: dict[str, ort.InferenceSession] = {}
        later = [self._record(offline.outline(inputs, hops, streams, self.values)) for hops in self.hops[1:]]
        wider = offline.outline(inputs, self.hops[0], streams + 1, self.values) if streams > 1 else {}
        self._wider = {name: value.shape for name, value in wider.items()}
        for name, first in self.values.items():
            if name not in offline.sources and not all(_same(first, values[name]) for values in later):
                self._varying[name] = [first, *(values[name] for values in later)]
        for name, weight in offline.weights.items():
            self.values[name], self.shapes[name] = weight, [weight.shape] * 3
        measures = (node for node in offline.nodes if node.op in MEASURES and self.is_data(node.inputs[0]))
        self.lengths = {node.outputs[0]: self.values[node.outputs[0]] for node in measures}  # the shapes of data

    def _record(self, values: Values) -> Values:
        for name, value in values.items():
            self.shapes[name].append(value.shape)
        return {name: value for name, value in values.items() if name not in self.offline.sources}

    def is_data(self, name: str) -> bool:
        return name in self.offline.sources

    def is_constant(self, name: str) -> bool:
        return name in self.values and not self.is_data(name) and name not in self._varying

    def probes(self, name: str) -> list[np.ndarray]:
        """The three values of a tensor that is not data."""
        return self._varying.get(name) or [self.values[name]] * 3

    def time_axes(self, name: str) -> list[int]:
        first, _, last = self.shapes[name]
        return [axis for axis, (short, long) in enumerate(zip(first, last, strict=False)) if short != long]

    def batch_axis(self, name: str) -> int | None:
        """Known only when there are several streams."""
        pairs = zip(self.shapes[name][0], self._wider.get(name, ()), strict=False)
        return next((axis for axis, (narrow, wide) in enumerate(pairs) if narrow != wide), None)

    def growth(self, name: str, axis: int) -> Fraction:
        """How much `axis` grows with each hop."""
        first, _, last = self.shapes[name]
        return Fraction(last[axis] - first[axis], self.hops[2] - self.hops[0])

    def extended(self, first: np.ndarray, last: np.ndarray, hops: int | Fraction) -> np.ndarray:
        """The integers that go on in a straight line from `first` and `last`, which the trace had at its ends."""
        share = Fraction(hops - self.hops[0], self.hops[2] - self.hops[0])
        return np.asarray(first + (last - first) * share.numerator // share.denominator)

    def shape_at(self, name: str, hops: int | Fraction) -> Shape:
        first, _, last = np.array(self.shapes[name], np.int64)
        return tuple(self.extended(first, last, hops).tolist())

    def position(self, name: str, hops: int | Fraction, given: Values | None = None) -> np.ndarray:
        """A tensor that is not data, over any number of hops, computed without running the network.

        It may also be data that depends only on the tensors `given`.
        """
        if name in self.offline.weights:
            return self.offline.weights[name]
        known = dict(given or {})
        if name not in self._parts and name not in self.lengths:
            self._parts[name] = literal_session(self.offline.part([name], self.lengths | known))
        wanted = [name] if name in self.lengths else [value.name for value in self._parts[name].get_inputs()]
        for length in self.lengths.keys() & wanted:
            first, _, last = self.probes(length)
            known[length] = self.extended(first, last, hops)
        if name in self.lengths:
            return known[name]
        return run_quietly(self._parts[name], {source: known[source] for source in wanted})[name]

    def is_regular(self) -> bool:
        """Whether the lengths were long enough, and multiples of every stride."""
        for name in self.offline.sources.keys() & self.shapes.keys():
            first, middle, last = self.shapes[name]
            if any(a + c != 2 * b for a, b, c in zip(first, middle, last, strict=False)):
                return False
            if first == last and (node := self.offline.producers.get(name)):
                source = node.inputs[0]
                if node.op in _KEEP_TIME and self.is_data(source) and self.time_axes(source):
                    return False
            elif 0 in first and 0 not in last:
                return False
        if any(map(self._counts_part_of_a_stride, self.offline.nodes)):
            return False
        return all(0 not in self.shapes[name][0] for name in self.offline.outputs if name in self.shapes)

    def _counts_part_of_a_stride(self, node: Node) -> bool:
        """A count of frames can grow evenly by chance: 48, 72 and 96 steps hold 1, 2 and 3 strides of 32."""
        result = node.outputs[0]
        if (
            node.op not in _STRIDES
            or result not in self._varying
            or not self.is_constant(node.input(_STRIDES[node.op]))
        ):
            return False
        stride = self.values[node.inputs[_STRIDES[node.op]]]
        if node.op == "Slice":
            axes = self.values[node.inputs[3]] if node.input(3) else np.arange(stride.size)
            spans = [np.take(shape, axes) for shape in self.shapes[node.inputs[0]]]
        elif node.op == "Range":
            spans = [end - start for start, end in zip(*map(self.probes, node.inputs[:2]), strict=True)]
        elif self.time_axes(result):  # a ramp is divided, and no length
            return False
        else:
            spans = self.probes(node.inputs[0])
        return stride.dtype.kind == "i" and bool(((spans[1] - spans[0]) % stride).any())


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
