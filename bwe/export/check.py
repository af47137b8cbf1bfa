"""The check that guards every export: the step graph, hop by hop, against the offline graph on the same noise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.rewrite import NotStreamableError, Options, Rewritten
from bwe.graph.editable import Node
from bwe.graph.sessions import Values, initial_state, literal_session, run_hops, run_quietly

REQUIRED_SNR_DB = 90.0
# A graph that magnifies rounding errors may fall short of that, by as much as it does against itself, and this margin.
_ROUNDING_MARGIN_DB = 20.0
_LEAST_SNR_DB = 60.0
_SPARE_HOPS = 16
_TRANSFORMED = {"DFT": (0,), "STFT": (0, 2)}  # the operands that hold real numbers


@dataclass(frozen=True)
class Agreement:
    """The worst output's SNR over `hops` hops; `window_snr_db` is against the graph whose attention was not cut."""

    snr_db: float
    hops: int
    window_snr_db: float | None
    starts_finite: bool  # in the steps of the delay, which the offline graph does not have


def snr_db(reference: np.ndarray, other: np.ndarray) -> float:
    """Infinite where the two are equal, NaNs and infinities included."""
    reference, other = reference.astype(np.float64), other.astype(np.float64)
    differs = (reference != other) & ~(np.isnan(reference) & np.isnan(other))
    if not differs.any():
        return math.inf
    noise = np.sum((reference[differs] - other[differs]) ** 2)
    power = np.sum(reference[np.isfinite(reference)] ** 2)
    return 10 * math.log10(power / noise) if np.isfinite(noise) and power > 0 else -math.inf


def least_snr_db(floor_db: float) -> float:
    """What is asked of a graph that agrees with itself to `floor_db` when its input is `nudged`."""
    return max(floor_db - _ROUNDING_MARGIN_DB, _LEAST_SNR_DB)


def _run_hops(session: ort.InferenceSession, graph: Rewritten, signals: Values, hops: int, state: Values) -> Values:
    """Drive a step graph, advancing `state`, and return its outputs joined."""

    def at(hop: int) -> Values:
        timed = ((name, signal.axis, signal.hop) for name, signal in graph.inputs.items() if signal.axis is not None)
        return signals | {name: _steps(signals[name], axis, hop * n, (hop + 1) * n).copy() for name, axis, n in timed}

    pieces: dict[str, list[np.ndarray]] = {name: [] for name in graph.outputs}
    for results in run_hops(session, map(at, range(hops)), state):
        for name, kept in pieces.items():
            kept.append(results[name])
    return {
        name: pieces[name][-1] if signal.axis is None else np.concatenate(pieces[name], signal.axis)
        for name, signal in graph.outputs.items()
    }


def _steps(values: np.ndarray, axis: int, start: int, end: int | None = None) -> np.ndarray:
    return values[(slice(None),) * axis + (slice(start, end),)]


def _worst(reference: Values, other: Values, outputs: Mapping[str, Signal]) -> tuple[float, str]:
    """The lowest SNR of any output over the steps that both have, and that output's name."""
    scores = []
    for name, signal in outputs.items():
        expected, found = reference[name], other[name]
        if signal.axis is not None:
            steps = min(expected.shape[signal.axis], found.shape[signal.axis])
            expected, found = (_steps(values, signal.axis, 0, steps) for values in (expected, found))
        if expected.shape != found.shape or expected.size == 0:
            scores.append((-math.inf, name))
        elif expected.dtype.kind != "f" and np.mean(expected != found) <= 1e-3:
            scores.append((math.inf, name))  # a value on the edge of a quantiser's step may fall either way
        else:
            scores.append((snr_db(expected, found), name))
    return min(scores)


def _with_exact_transforms(source: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's float32 Fourier transforms are good to 90 dB or less where the length is not a power of two."""
    if not any(node.op_type in _TRANSFORMED for node in source.graph.node):
        return source
    model = deepcopy(source)
    for position, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type in _TRANSFORMED:
            result, node.output[0] = node.output[0], f"{node.output[0]}/float64"
            model.graph.node.insert(
                position + 1, helper.make_node("CastLike", [node.output[0], node.input[0]], [result])
            )
            for index in (index for index in _TRANSFORMED[node.op_type] if any(node.input[index : index + 1])):
                cast = helper.make_node("Cast", [node.input[index]], [f"{result}/{index}"], to=onnx.TensorProto.DOUBLE)
                node.input[index] = cast.output[0]
                model.graph.node.insert(position, cast)
    return model


class _Reference:
    """An offline graph, run on each stream alone."""

    def __init__(self, model: onnx.ModelProto, graph: Rewritten, streams: int) -> None:
        self._session, self._types, self._streams = (
            literal_session(_with_exact_transforms(model)),
            graph.graph.types,
            streams,
        )

    def spread(self, parts: list[Values]) -> Values:
        """The tensors of a few streams, repeated to fill the step graph's."""
        if self._streams == 1:
            return parts[0]
        chosen = [parts[stream % len(parts)] for stream in range(self._streams)]
        has_batch = {name: values.ndim == len(self._types[name][1]) for name, values in parts[0].items()}
        return {n: (np.concatenate if has_batch[n] else np.stack)([part[n] for part in chosen]) for n in has_batch}

    def __call__(self, feeds: list[Values]) -> Values:
        return self.spread([run_quietly(self._session, feed) for feed in feeds])


def _test_case(reference: _Reference, graph: Rewritten, streams: int, hops: int) -> tuple[list[Values], Values]:
    """Noise for up to three streams, over at least `hops` hops, and the offline output for it."""
    rng, length = np.random.default_rng(0), max(-(-(hops + 1) // graph.unit_hops), 2) * graph.unit_hops
    feeds = [{spec.name: spec.noise(length, 1, rng) for spec in graph.noise} for _ in range(min(streams, 3))]
    for _ in range(2):
        try:
            expected = reference(feeds)
        except BweError as error:
            raise BweError(f"the export cannot be checked, since on {length} hops of input {error}") from error
        if _finite(expected):
            return feeds, expected
        # Logs and roots need positive input.
        feeds = [{name: np.asarray(abs(values)) for name, values in feed.items()} for feed in feeds]
    raise BweError("the export cannot be checked, since the offline graph gives NaN or infinity on noise")


def _finite(tensors: Values) -> bool:
    return all(np.isfinite(values).all() for values in tensors.values())


def check(step: onnx.ModelProto, graph: Rewritten, options: Options) -> Agreement:
    """Raise unless `step` gives the offline output, from its first step until well after every cache has filled.

    Where the stream starts from zeros for a reflection, that is the output of the offline graph with those zeros, and
    past the steps that are said to differ, also that of the graph as it was given.

    Of several streams, each must give what it would alone, and the first is reset while the others are under way.
    """
    window, streams, outputs = options.attention_window, options.streams, graph.outputs
    whole = _Reference(graph.given, graph, streams)
    is_cut = bool(window and graph.windowed)
    amended = _windowed(graph, window) if window and is_cut else graph.prepared if graph.differing_steps else None
    reference = _Reference(amended, graph, streams) if amended else whole
    delay_hops = max(-(-signal.delay // signal.hop) for signal in outputs.values() if signal.hop)
    differing_hops = max((-(-steps // outputs[name].hop) for name, steps in graph.differing_steps.items()), default=0)
    filling_hops = max(delay_hops + differing_hops, graph.longest_cache_hops)
    spare_hops = 3 * graph.longest_cache_hops if is_cut else min(graph.longest_cache_hops, 64)
    # Offline attention takes memory in the square of the length.
    queries = max((x.band.queries for _, _, x in graph.flows if x.band), default=1)
    try:
        hops = filling_hops + spare_hops + min(_SPARE_HOPS, 2 + 256 // queries)
        feeds, expected = _test_case(reference, graph, streams, hops)
    except BweError:  # a table of positions in the graph may not be that long
        hops = filling_hops + 2
        feeds, expected = _test_case(reference, graph, streams, hops)

    session, signals = literal_session(step), reference.spread(feeds)
    state = initial_state(session)
    late = _run_hops(session, graph, signals, hops, state)
    found = _without_delay(late, graph)
    snr, name = _worst(expected, found, outputs)
    as_given = (snr, name) if reference is whole else _past_the_start(whole(feeds), found, graph)
    if not is_cut:
        snr, name = min((snr, name), as_given)
    if streams > 1:
        for values in state.values():
            values[0] = 0
        again = _without_delay(_run_hops(session, graph, signals, delay_hops + 2, state), graph)
        snr, name = min((snr, name), _worst(_first_stream(expected), _first_stream(again), outputs))
    if snr < REQUIRED_SNR_DB:
        floor, _ = _worst(expected, reference([nudged(feed) for feed in feeds]), outputs)
        if snr < least_snr_db(floor):
            problem = f"output {name!r} agrees with the offline graph to {snr:.0f} dB, not {REQUIRED_SNR_DB:.0f}"
            remedy = "Check that a shorter input gives the start of the same output; if so, this node needs a rule"
            if culprit := streams == 1 and not is_cut and _first_wrong(graph, signals, hops):
                raise NotStreamableError(culprit, f"{problem}, and the difference starts here", remedy)
            raise BweError(f"when streamed, {problem}")
    return Agreement(snr, hops, as_given[0] if is_cut else None, _finite(late))


def _past_the_start(expected: Values, found: Values, graph: Rewritten) -> tuple[float, str]:
    skipped = [(name, graph.outputs[name].axis or 0, steps) for name, steps in graph.differing_steps.items()]
    expected, found = (
        run | {n: _steps(run[n], axis, steps) for n, axis, steps in skipped} for run in (expected, found)
    )
    return _worst(expected, found, graph.outputs)


def _first_stream(tensors: Values) -> Values:
    return {name: values[:1] for name, values in tensors.items()}


def _first_wrong(graph: Rewritten, signals: Values, hops: int) -> Node | None:
    """The first node whose streamed output is far from its offline one."""
    made = {name for node in graph.graph.nodes for name in node.outputs}
    watched = [(node, name, x) for node, name, x in graph.flows if x.name in made and not x.band and x.outer == 1]
    session = literal_session(graph.graph.to_proto(), (x.name for _, _, x in watched))
    expected = run_quietly(literal_session(graph.prepared, (name for _, name, _ in watched)), signals)
    outputs = graph.outputs | {x.name: Signal(x.axis, x.steps) for _, _, x in watched}
    found = _run_hops(session, replace(graph, outputs=outputs), signals, hops, initial_state(session))
    for node, name, x in watched:
        pair = (
            {name: _steps(expected[name], x.axis, max(-x.delay, 0))},
            {name: _steps(found[x.name], x.axis, max(x.delay, 0))},
        )
        if not x.edge and _worst(*pair, {name: outputs[x.name]})[0] < _LEAST_SNR_DB:
            return node
    return None


def _without_delay(late: Values, graph: Rewritten) -> Values:
    return {n: late[n] if s.axis is None else _steps(late[n], s.axis, s.delay) for n, s in graph.outputs.items()}


def nudged(feed: Values) -> Values:
    """The same input, with each number moved to a neighbouring one."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(np.nextafter(x, rng.choice([-9, 9], x.shape).astype(x.dtype))) if x.dtype.kind == "f" else x
        for name, x in feed.items()
    }


def _windowed(rewritten: Rewritten, window: int) -> onnx.ModelProto:
    """The offline graph with each over-long attention cut to its last `window` keys."""
    model = deepcopy(rewritten.prepared)
    sites = {node.name: (query, key) for node, query, key in rewritten.windowed}
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *operands: object) -> str:
        name = f"/window_{len(nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{index}" for index, x in enumerate(operands)]
        constants = (pair for pair in zip(operands, names, strict=True) if not isinstance(pair[0], str))
        model.graph.initializer.extend(numpy_helper.from_array(np.array(x), label) for x, label in constants)
        nodes.append(helper.make_node(op, names, [name]))
        return name

    def steps(softmax: onnx.NodeProto, axis: int) -> str:
        length = add("Gather", add("Shape", softmax.input[0]), axis)
        return add("Reshape", add("Range", 0, length, 1), [-1, *[1] * (-1 - axis)])

    for node in model.graph.node:
        if node.name in sites:
            query, key = (steps(node, axis) for axis in sites[node.name])
            recent = add("Less", add("Sub", query, key), window)
            node.input[0] = add("Where", recent, node.input[0], np.float32(-3e38))
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
