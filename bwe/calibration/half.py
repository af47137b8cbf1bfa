"""FP16: finds the nodes that can take it from ranges measured on streams, and retypes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx

from bwe.calibration.feeds import Feed
from bwe.calibration.graphs import MOVES
from bwe.calibration.streaming import Reference, Streamer
from bwe.contract import Contract, is_state
from bwe.graph.editable import Graph, Node

# A measured peak must leave a factor of 16 to FP16's largest and to its smallest normal number.
LARGEST_PEAK = 2.0**12
SMALLEST_PEAK = 2.0**-10

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ARITHMETIC = {"Add", "Div", "Mul", "Neg", "Sub"}
# Everything else stays FP32: norms, reductions, powers, logs, exponentials, recurrences, rounding and comparisons.
_HALF_OPS = _PRODUCTS | _ARITHMETIC | {"Abs", "AveragePool", "Clip", "Cos", "Elu", "Erf", "HardSigmoid", "LeakyRelu"}
_HALF_OPS |= {"Max", "MaxPool", "Min", "PRelu", "Relu", "Resize", "Selu", "Sigmoid", "Sin", "Softmax", "Tanh", "Where"}


@dataclass(frozen=True)
class Ranges:
    """The tensors that must stay FP32, by reason."""

    out_of_range: set[str]
    audio_level: set[str]
    accumulating: set[str]


def measure(model: onnx.ModelProto, feeds: dict[str, Feed]) -> tuple[Ranges, Reference]:
    """Stream `feeds`, which include the stress probes, and watch the peak of every computed tensor."""
    graph = Graph.from_proto(model)
    taps = [name for node in graph.nodes if node.op not in MOVES for name in node.outputs if _is_float(graph, name)]
    taps = [name for name in taps if all(graph.shape(name))]
    starts = np.cumsum([0, *(np.prod(graph.shape(name), dtype=int) for name in taps)])
    streamer = Streamer(model, taps)
    peaks, outputs = {}, {}
    for label, feed in feeds.items():
        peak = np.zeros(starts[-1], np.float32)

        def watch(values: list[np.ndarray], peak: np.ndarray = peak) -> None:
            np.maximum(peak, np.abs(np.concatenate(values, axis=None)), out=peak)

        outputs[label] = streamer.run(feed, watch if taps else None)
        peaks[label] = dict(zip(taps, np.maximum.reduceat(peak, starts[:-1]), strict=True)) if taps else {}

    overall = {name: np.max([peak[name] for peak in peaks.values()]) for name in taps}
    overall |= {name: np.abs(x).max(initial=0) for name, x in graph.constants.items() if x.dtype == np.float32}
    ranges = Ranges(
        out_of_range={name for name, peak in overall.items() if peak and not SMALLEST_PEAK <= peak <= LARGEST_PEAK},
        # What fades with the input carries the audio itself, whose 96 dB do not fit in FP16's eleven bits.
        audio_level={name for name in taps if peaks["a whisper"][name] < peaks["speech"][name] / 30},
        accumulating=_accumulating(graph),
    )
    return ranges, Reference(Contract.of(model), feeds, outputs)


def choose(graph: Graph, unsafe: set[str], excluded: Collection[str] = ()) -> set[str]:
    """The nodes, each named by its first output, that run in FP16 when the `unsafe` tensors may not."""
    # Moved values keep one type, so that no cast comes between a state and the nodes that carry it.
    moves = [node for node in graph.nodes if node.op in MOVES and _is_float(graph, node.outputs[0])]
    carried = ([name for name in _floats(graph, node) if name not in graph.constants] for node in moves)
    group_of = _groups([*carried, *graph.states().items()])
    unsafe = unsafe | {node.outputs[0] for node in moves if unsafe.intersection(node.inputs)}
    signals = {name for name in (*graph.inputs, *graph.outputs) if not is_state(name)}
    # TensorRT's compiler fails on a reshape, then a cast, then a recurrence over several steps.
    looped = {node.inputs[0] for node in graph.nodes if node.op in ("GRU", "LSTM", "RNN")}
    looped = {name for name in looped if graph.shape(name)[0] > 1}
    unsafe_groups = {group_of.get(name, name) for name in unsafe | signals | looped}

    able = [
        node
        for node in graph.nodes
        if node.op in _HALF_OPS
        and node.outputs[0] not in excluded
        and _is_float(graph, node.outputs[0])
        and not any(group_of.get(name, name) in unsafe_groups for name in _floats(graph, node))
    ]
    # Between FP32 neighbours, a run of cheap operators would gain nothing but two casts.
    island_of = _groups([group_of.get(n, n) for n in _floats(graph, node) if n not in graph.constants] for node in able)
    island = {node: island_of[group_of.get(node.outputs[0], node.outputs[0])] for node in able}
    worthwhile = {island[node] for node in able if node.op in _PRODUCTS}
    half = {node.outputs[0] for node in able if island[node] in worthwhile}

    # A group is FP16 if that loses nothing: all that write it, or all that read it, are.
    writers: dict[str, list[bool]] = defaultdict(list)
    readers: dict[str, list[bool]] = defaultdict(list)
    for node in graph.nodes:
        if node.op not in MOVES:
            for side, names in ((writers, node.outputs), (readers, node.inputs)):
                for name in group_of.keys() & names:
                    side[group_of[name]].append(node.outputs[0] in half)
    half_groups = {group for side in (writers, readers) for group, votes in side.items() if all(votes)}
    return half | {node.outputs[0] for node in moves if group_of[node.outputs[0]] in half_groups - unsafe_groups}


def retype(model: onnx.ModelProto, half: set[str]) -> onnx.ModelProto:
    """`model` with the nodes in `half`, their weights and their states in FP16, and casts at the borders."""
    graph = Graph.from_proto(model)
    typed = {node: _floats(graph, node) for node in graph.nodes}
    narrow = {name for node in graph.nodes if node.outputs[0] in half for name in node.outputs if name in typed[node]}
    narrow |= {old for old, new in graph.states().items() if new in narrow}
    for name in narrow:
        graph.types[name] = np.dtype(np.float16), graph.shape(name)

    @cache
    def other_type(name: str) -> str:
        dtype = np.dtype(np.float32 if name in narrow else np.float16)
        result = graph.cast(name, dtype)
        graph.types[result] = dtype, graph.shape(name)
        return result

    for node in graph.drain():
        for index, name in enumerate(node.inputs):
            is_data = name in typed[node] and (index == 0 or node.op != "Resize")
            if is_data and (name in narrow) != (node.outputs[0] in half):
                node.inputs[index] = other_type(name)
        graph.nodes.append(node)
    return graph.finished()


def _is_float(graph: Graph, name: str) -> bool:
    return name in graph.types and graph.dtype(name) == np.float32


def _floats(graph: Graph, node: Node) -> list[str]:
    """The float tensors that share the node's type; a Resize's scales are always FP32."""
    inputs = node.inputs[:1] if node.op == "Resize" else node.inputs
    return [name for name in (*inputs, *node.outputs) if _is_float(graph, name)]


def _groups(links: Iterable[Iterable[str]]) -> dict[str, str]:
    """Each name's representative, when the names in each link belong together."""
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while parent.setdefault(name, name) != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for link in links:
        roots = [root(name) for name in link]
        parent.update(dict.fromkeys(roots, roots[0]) if roots else {})
    return {name: root(name) for name in list(parent)}


def _accumulating(graph: Graph) -> set[str]:
    """States computed from their own past, and the arithmetic on them: no short probe shows where those end up."""
    moved: dict[str, set[str]] = defaultdict(set, {n: {n} for n in graph.states()})
    computed: dict[str, set[str]] = defaultdict(set)
    for node in graph.nodes:
        carried, changed = (set().union(*(side[name] for name in node.inputs)) for side in (moved, computed))
        for name in filter(None, node.outputs):
            moved[name], computed[name] = (carried, changed) if node.op in MOVES else (set(), carried | changed)
    found = {name for old, new in graph.states().items() if old in computed[new] for name in (old, new)}
    for node in graph.nodes:
        values = node.inputs[1:] if node.op == "Where" else node.inputs
        if node.op in MOVES | _ARITHMETIC | {"Cast", "CumSum", "Mod", "Where"} and found.intersection(values):
            found.update(node.outputs)
    return found
