"""From a graph with caches of its own to a step graph that is checked against it."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.adoption.comparison import compare
from bwe.export.adoption.folding import fold
from bwe.export.adoption.original import Original
from bwe.export.adoption.pairing import declared_dims, fed_inputs, free_axes
from bwe.export.adoption.respelling import respell_layers
from bwe.export.adoption.sizes import fix_sizes
from bwe.export.adoption.timing import Call, find_call
from bwe.export.adoption.unpacking import unpack_caches
from bwe.export.passes import finish
from bwe.graph.copies import in_a_row, side_by_side
from bwe.graph.editable import Graph, Node, declared

_RATE_NAME = re.compile(r"(sr|fs|(sampl(e|ing)_?)?rate)(_hz)?(:0)?", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wishes:
    """The options of `export_stream` that bear on a graph which already streams."""

    hop: int | None = None
    streams: int = 1
    optimize: bool = True
    input_rate: int | None = None
    context: int = 0
    time_axes: Mapping[str, int] = field(default_factory=dict)
    input_hops: Mapping[str, int] = field(default_factory=dict)
    fixed: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Adopted:
    """A step graph without its metadata, and its worst output's SNR against the original over `hops` hops."""

    step: onnx.ModelProto
    inputs: dict[str, Signal]
    outputs: dict[str, Signal]
    snr_db: float
    hops: int


def adopt(model: onnx.ModelProto, caches: Mapping[str, str], wishes: Wishes) -> Adopted:
    """`caches` holds each cache's output by its input. They start as zeros."""
    original = Original(model, caches, _fixed_inputs(model, caches, wishes))
    steps = wishes.hop and wishes.hop + wishes.context
    call = find_call(model, original, wishes.time_axes, steps, wishes.input_hops, wishes.input_rate)
    if all(signal.axis is None for signal in call.outputs.values()):
        raise BweError("no output has an axis for time; export the model with one, even if it has length 1")
    own_hop = call.hop - wishes.context
    if own_hop < 1:
        raise BweError(f"a call takes {call.hop} steps, so the context must be fewer, not {wishes.context}")
    calls, rest = divmod(wishes.hop or own_hop, own_hop)
    if rest:
        raise BweError(
            f"the graph takes {own_hop} new step(s) a call, on axis {next(iter(call.inputs.values())).axis} of "
            f"{next(iter(call.inputs))!r}; use a hop that is a multiple of {own_hop}, or give another --time-axis"
        )

    def attempt(batch: int) -> Adopted:
        graph, inputs, outputs = _one_call(model, original, call, batch), dict(call.inputs), call.outputs
        if wishes.context:
            _keep_context(graph, inputs, wishes.context)
        if calls > 1:
            graph, inputs, outputs = in_a_row(graph, inputs, outputs, calls)
        if wishes.optimize:
            respell_layers(graph)
            graph.infer_types()
        if wishes.optimize and batch == 1:
            unpack_caches(graph)
        longest = max((history.hops for history in graph.histories()), default=1)
        if batch < wishes.streams:
            graph, inputs, outputs = side_by_side(graph, inputs, outputs, wishes.streams)
        step = finish(graph, wishes.optimize)
        return Adopted(
            step, inputs, outputs, *compare(step, original, call, calls, wishes.context, wishes.streams, longest)
        )

    if wishes.streams > 1 and _has_batch(original, call):
        try:
            return attempt(wishes.streams)
        except BweError as error:
            log.info("each stream gets its own copy of the graph, as they cannot be one batch: %s", error)
    return attempt(1)


def _fixed_inputs(model: onnx.ModelProto, caches: Mapping[str, str], wishes: Wishes) -> dict[str, float]:
    """Those that the user fixed, and the sample rate."""
    inputs, fixed = {value.name: value for value in fed_inputs(model) if value.name not in caches}, dict(wishes.fixed)
    for name, number in fixed.items():
        if name not in inputs:
            raise BweError(f"the graph has no input {name!r} to fix; it has {', '.join(map(repr, inputs))}")
        dtype = declared(inputs[name])[0]
        with np.errstate(all="ignore"):
            stored = np.array(number).astype(dtype) if isinstance(number, int | float | np.number) else np.nan
        if not (np.isfinite(stored) and (dtype.kind == "f" or stored == number)):
            raise BweError(f"input {name!r} holds {dtype}, so it cannot be fixed at {number!r}")
    for name, value in inputs.items():
        if name not in fixed and _RATE_NAME.fullmatch(name) and set(declared_dims(value) or ()) <= {1}:
            if not wishes.input_rate:
                raise BweError(
                    f"the graph takes its sample rate as {name!r}; give --input-rate (input_rate= in Python)"
                )
            fixed[name] = wishes.input_rate
    return fixed


def _batch_axes(original: Original, call: Call, name: str) -> list[int]:
    time = call.inputs[name].axis if name in call.inputs else None
    return [axis for axis in free_axes(original.dims[name]) if axis != time and call.shapes[name][axis] == 1]


def _has_batch(original: Original, call: Call) -> bool:
    signals = all(_batch_axes(original, call, name) == [0] for name in call.inputs)
    return signals and all(len(_batch_axes(original, call, name)) == 1 for name in original.caches)


def _one_call(model: onnx.ModelProto, original: Original, call: Call, batch: int) -> Graph:
    """The original at fixed shapes, with its caches as states, which hold a batch of several on axis 0."""
    shapes = {
        name: tuple(batch if axis in _batch_axes(original, call, name) else size for axis, size in enumerate(shape))
        for name, shape in call.shapes.items()
    }
    (signals,) = original.noise(shapes, 1)
    graph = fold(model, {name: signals[name] for name in call.inputs} | original.zeros(shapes), original.fixed)
    inner = {name: graph.fresh(f"cache/{name}") for name in (*original.caches, *original.caches.values())}
    inner |= {name: graph.fresh(f"{name}/value") for name in call.outputs if name in graph.constants}
    graph.rename(inner)
    graph.constants = {inner.get(name, name): values for name, values in graph.constants.items()}
    graph.inputs, graph.outputs, graph.scope = list(call.inputs), list(call.outputs), "cache"
    graph.nodes += [Node("Identity", [inner[name]], [name]) for name in call.outputs if name in inner]
    for old, new in original.caches.items():
        first = _batch_axes(original, call, old) if batch > 1 else []
        order = [*first, *(axis for axis in range(len(shapes[old])) if axis not in first)]
        if graph.shape(inner[new]) != shapes[old]:
            raise BweError(f"the cache {old!r} does not keep its size in a batch")
        taken, stored = graph.add_state(original.dtypes[old], tuple(shapes[old][axis] for axis in order))
        if order == sorted(order):
            graph.rename({inner[old]: taken})
            inner[old] = taken
            graph.nodes.append(Node("Identity", [inner[new]], [stored]))
        else:
            graph.nodes.insert(0, Node("Transpose", [taken], [inner[old]], {"perm": np.argsort(order).tolist()}))
            graph.nodes.append(Node("Transpose", [inner[new]], [stored], {"perm": order}))
    fix_sizes(graph)
    return graph


def _keep_context(graph: Graph, inputs: dict[str, Signal], context: int) -> None:
    """Take only new steps of the main input, and put the `context` before them from a history."""
    name, signal = next(iter(inputs.items()))
    (dtype, shape), axis, nodes = graph.types[name], signal.axis or 0, graph.nodes
    inputs[name] = replace(signal, hop=signal.hop - context)
    graph.nodes, graph.scope = [], "context"
    graph.types[name] = dtype, (*shape[:axis], signal.hop - context, *shape[axis + 1 :])
    window = graph.add_history(name, *graph.types[name], axis, context)
    graph.types[window] = dtype, shape
    for node in nodes:
        node.inputs = [window if each == name else each for each in node.inputs]
    graph.nodes += nodes
