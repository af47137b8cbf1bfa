"""From any model to a checked step graph."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from bwe.calibration.conversion import convert, find_calibration
from bwe.contract import METADATA_KEY, Contract, Signal
from bwe.errors import BweError
from bwe.export.adoption import Adopted, Wishes, adopt, pair_caches
from bwe.export.check import Agreement, check
from bwe.export.composition import compose
from bwe.export.passes import finish
from bwe.export.reading import read_model
from bwe.export.rewrite import LONGEST_HOP, Options, Rewritten, rewrite
from bwe.graph.copies import side_by_side
from bwe.graph.report import REPORT_KEY, Report, is_step_graph, metadata
from bwe.runtime.route import Route, ends
from bwe.store import sources

if TYPE_CHECKING:
    import torch

MOST_STREAMS = 1024
MOST_STEPS = 2**19  # of all streams in one call; exporting UBGAN takes about 5 KB of memory for each
WIDEST_ATTENTION_WINDOW = 2048
_FOR_FILES = ("time_axes", "input_hops", "states", "fixed", "context")  # options that name what is in a file

Models = str | Path | Sequence[str | Path]

log = logging.getLogger(__name__)


def export_stream(
    model: onnx.ModelProto | torch.nn.Module | str | Path,
    hop: int | None = None,
    *,
    streams: int = 1,
    optimize: bool = True,
    attention_window: int | None = None,
    input_rate: int | None = None,
    time_axes: Mapping[str, int] | None = None,
    input_hops: Mapping[str, int] | None = None,
    states: Mapping[str, str] | None = None,
    fixed: Mapping[str, float] | None = None,
    context: int | None = None,
    example: Any = None,
    name: str | None = None,
) -> onnx.ModelProto:
    """Turn an offline causal model, or a graph with caches of its own, into a checked FP32 step graph.

    Args:
        model: An ONNX model or file, a bundled name, a checkpoint, or a PyTorch module.
        hop: Steps of the first time input that a call advances by; the fewest possible if None.
        streams: Independent streams in one call, on axis 0. Times the hop, at most `MOST_STEPS`.
        optimize: False gives the plain export: one Concat and one Slice a cache, then onnxsim.
        attention_window: Cut attention to this many keys, the current one included. This changes the model.
        input_rate: Steps a second of the first time input, recorded so that the graph can play audio.
        time_axes: The time axis of inputs by name ("" for all), where the graph does not make it plain.
        input_hops: The hops of other inputs by name, where the graph does not show how fast they go.
        states: For a graph with caches, each one's output by its input, where names and shapes do not show it.
        fixed: For such a graph, inputs that always have one value. `input_rate` fixes an input that takes the rate.
        context: For such a graph, the earlier steps that its caller is meant to put before each hop.
        example: For a module, a tensor or tuple of tensors that it accepts; by default, guessed from its first layer.
        name: The name to record; the file's or the model's own by default.
    """
    for option, value, most in (
        ("hop", hop, LONGEST_HOP),
        *((f"hop of {key!r}", steps, LONGEST_HOP) for key, steps in (input_hops or {}).items()),
        ("number of streams", streams, MOST_STREAMS),
        ("attention window", attention_window, WIDEST_ATTENTION_WINDOW),
        ("context", context or None, LONGEST_HOP),
        ("input rate", input_rate, 768_000),
    ):
        if value is not None and not (hasattr(value, "__index__") and 1 <= value <= most):
            raise BweError(f"the {option} must be a whole number from 1 to {most}, not {value!r}")
    example_paces: Mapping[str, Fraction] = {}
    if isinstance(model, str | Path):
        model, name = read_model(model), name or _file_name(model)
    elif not isinstance(model, onnx.ModelProto):
        if states:
            raise BweError("states= names an ONNX graph's caches; export the module with torch.onnx.export first")
        from bwe.export.module import offline_graph

        name = name or type(model).__name__
        model, time_axes, example_paces = offline_graph(model, example, hop, time_axes or {})
    if is_step_graph(model):
        raise BweError(
            "this graph already has state, so it is a step graph; run it as it is, or export the offline one"
        )

    own = json.loads(metadata(model).get(sources.METADATA_KEY, "{}"))
    hop, streams = int(hop) if hop else own.get("hop"), int(streams)
    if own and hop % own["hop"]:
        raise BweError(f"{own['name']} has a total stride of {own['hop']} steps; use a hop that is a multiple of that")
    longest = max([hop or 1, *(input_hops or {}).values()])
    if longest * streams > MOST_STEPS:
        raise BweError(
            f"the hop times the number of streams can be {MOST_STEPS} at most, not {longest} x {streams}; "
            f"use a shorter hop, or {MOST_STEPS // longest} streams or fewer"
        )
    if own and not name:
        name = own["name"] + f"_hop{hop}" * (hop != own["hop"]) + f"_streams{streams}" * (streams > 1)
    if input_hops and not hop:
        raise BweError("other inputs' hops mean nothing without the first one's; give --hop as well")
    if caches := pair_caches(model, states or {}, {*(time_axes or ()), *(input_hops or ()), *(fixed or ())}):
        if attention_window:
            raise BweError("a graph with its own caches has set its attention window; leave that option out")
        wishes = Wishes(
            hop, streams, optimize, input_rate, int(context or 0), time_axes or {}, input_hops or {}, fixed or {}
        )
        return _adopted(model, caches, wishes, name or "model")
    if fixed or context:
        raise BweError("--fix and --context are for a graph with its own caches; name those with --state IN=OUT")
    paces = {key: Fraction(int(steps), hop) for key, steps in (input_hops or {}).items()} or example_paces
    window = attention_window and int(attention_window)
    try:
        step, rewritten, agreement = _checked(model, Options(hop, streams, window, time_axes or {}, paces), optimize)
    except MemoryError:
        raise BweError("there is not enough memory to check this export; use a shorter hop or fewer streams") from None

    inputs, outputs = _described(rewritten, input_rate, own.get("signals", {}))
    contract = Contract(
        inputs, outputs, name or "model", "fp32", streams, own.get("weights"), own.get("only_adds", False)
    )
    report = Report(rewritten.receptive_steps, agreement.hops, _finite(agreement.snr_db))
    report = replace(report, differing_steps=rewritten.differing_steps, notes=list(rewritten.notes))
    for note in report.notes:
        log.info("%s", note)
    if agreement.window_snr_db is not None:
        report = replace(report, attention_window=window, window_snr_db=_finite(agreement.window_snr_db))
        log.info("an attention window of %d steps changes the output: %.1f dB SNR", window, agreement.window_snr_db)
    onnx.helper.set_model_props(step, {METADATA_KEY: contract.to_json(), REPORT_KEY: report.to_json()})
    return step


def _adopted(model: onnx.ModelProto, caches: dict[str, str], wishes: Wishes, name: str) -> onnx.ModelProto:
    adopted = adopt(model, caches, wishes)
    inputs, outputs = _described(adopted, wishes.input_rate, {})
    contract = Contract(inputs, outputs, name, "fp32", wishes.streams)
    report = Report(None, adopted.hops, _finite(adopted.snr_db), caches=caches)
    onnx.helper.set_model_props(adopted.step, {METADATA_KEY: contract.to_json(), REPORT_KEY: report.to_json()})
    return adopted.step


def adopted_file(path: Path, **options: Any) -> onnx.ModelProto:
    """The step graph of a file with caches of its own. An offline file needs the choices of `bwe-export`."""
    model = read_model(path)
    if not pair_caches(model, options.get("states") or {}):
        raise BweError(
            f"{path} is an offline graph, which cannot stream; make a step graph of it with bwe-export. If it has "
            "caches of its own, name them with states={IN: OUT}, or there with --state IN=OUT"
        )
    return export_stream(model, name=path.stem, **options)


def _file_name(model: str | Path) -> str | None:
    return None if sources.find(model) else Path(model).stem


def _checked(model: onnx.ModelProto, options: Options, optimize: bool) -> tuple[onnx.ModelProto, Rewritten, Agreement]:
    def attempt(rewritten: Rewritten) -> tuple[onnx.ModelProto, Rewritten, Agreement]:
        step = finish(rewritten.graph, optimize)
        agreement = check(step, rewritten, options)
        if agreement.starts_finite or options.silent_start:
            return step, rewritten, agreement
        return _checked(model, replace(options, silent_start=True), optimize)

    if options.streams == 1:
        return attempt(rewrite(model, options))
    batched = None
    try:
        return attempt(batched := rewrite(model, options))
    except BweError as error:
        cause = str(error)
    # Whatever the cause, the one-stream rewrite either gets past it or reports it.
    single = rewrite(model, replace(options, streams=1))
    graph, inputs, outputs = side_by_side(single.graph, single.inputs, single.outputs, options.streams)
    copies = attempt(replace(single, graph=graph, inputs=inputs, outputs=outputs, flows=[]))
    if batched is None:
        log.info("each stream gets its own copy of the graph, as they cannot be one batch: %s", cause)
    else:
        log.warning("each stream gets its own copy of the graph, as one batch failed the self-check: %s", cause)
    return copies


def _finite(decibels: float) -> float | None:
    return None if decibels == math.inf else round(max(decibels, -999), 1)


def _described(
    rewritten: Rewritten | Adopted, input_rate: int | None, known: Mapping[str, Any]
) -> list[dict[str, Signal]]:
    """The inputs and the outputs, with what is `known` of each, and the rates that follow from `input_rate`."""
    hop = next(signal.hop for signal in rewritten.inputs.values() if signal.hop)

    def described(name: str, signal: Signal) -> Signal:
        signal = replace(signal, **known.get(name, {}))
        rate, remainder = divmod(int(input_rate or 0) * signal.hop, hop)
        return replace(signal, rate=rate if rate and not remainder else None) if input_rate else signal

    return [{n: described(n, s) for n, s in side.items()} for side in (rewritten.inputs, rewritten.outputs)]


@dataclass(frozen=True)
class Parts:
    """Each model's own step graph, and the `route` that joins them, unless there is just one to take as it is."""

    steps: list[onnx.ModelProto]
    route: Route | None = None

    @cached_property
    def graph(self) -> onnx.ModelProto:
        return compose(self.steps, self.route) if self.route else self.steps[0]

    def converted(self, precision: str, calibrations: Sequence[Path] = (), data: Path | None = None) -> onnx.ModelProto:
        """Each model is converted and checked alone, so the filters stay FP32. See `conversion.convert`."""
        needs_ranges = precision == "int8" and any(Contract.of(step).precision == "fp32" for step in self.steps)
        ranges = find_calibration(self.graph, calibrations, data) if needs_ranges else None
        steps = [convert(step, precision, calibration=ranges, calibration_data=data) for step in self.steps]
        return replace(self, steps=steps).graph


def step_graph(model: Models, precision: str = "fp32", **options: Any) -> onnx.ModelProto:
    """What `export_parts` gives with these options, as one graph at `precision`."""
    return export_parts(model, **options).converted(precision)


def source_graph(model: Models, **options: Any) -> onnx.ModelProto:
    """The same, in FP32 or a step graph's own precision."""
    return export_parts(model, **options).graph


def export_parts(
    model: Models,
    *,
    hop: int | None = None,
    input_rate: int | None = None,
    output_rate: int | None = None,
    **options: Any,
) -> Parts:
    """Export a bundled name, a checkpoint, an offline file or a step graph, or several to run in sequence.

    An offline graph that states no rate is taken to have that of its input. Any other model gets resamplers from
    `input_rate` and to `output_rate`. Other options are those of `export_stream`.
    """
    models = [model] if isinstance(model, str | Path) else list(model)
    graphs = [read_model(each) for each in models]
    unrated = [not (is_step_graph(graph) or sources.METADATA_KEY in metadata(graph)) for graph in graphs]
    if len(models) == 1 and output_rate is None and (input_rate is None or unrated[0]):
        return Parts([_exported(models[0], graphs[0], hop=hop, input_rate=input_rate, **options)])

    exports: list[Callable[..., onnx.ModelProto]] = []
    steps, rate = [], input_rate
    for each, graph, takes_rate in zip(models, graphs, unrated, strict=True):
        own = {key: value for key, value in options.items() if takes_rate or not any(unrated) or key not in _FOR_FILES}
        exports.append(partial(_exported, each, graph, input_rate=rate if takes_rate else None, **own))
        steps.append(exports[-1](streams=options.get("streams", 1) if is_step_graph(graph) else 1))
        rate = ends(Contract.of(steps[-1]))[1].rate
    contracts = [Contract.of(step) for step in steps]
    if not is_step_graph(graphs[0]) and Route.plan(contracts, input_rate, output_rate, None).is_one_model:
        return Parts([exports[0](hop=hop)])  # which takes any multiple of the model's stride
    route = Route.plan(contracts, input_rate, output_rate, hop)
    for index, (contract, needed) in enumerate(zip(contracts, route.model_hops(), strict=True)):
        if not is_step_graph(graphs[index]) and (needed, options.get("streams", 1)) != (ends(contract)[0].hop, 1):
            steps[index] = exports[index](hop=needed)
    return Parts(steps, None if route.is_one_model and route.hop == ends(contracts[0])[0].hop else route)


def _exported(
    model: str | Path, graph: onnx.ModelProto, *, hop: int | None = None, streams: int = 1, **options: Any
) -> onnx.ModelProto:
    """`graph` itself if it is a step graph, which must then have the hop and streams asked for; else its export."""
    if not is_step_graph(graph):
        return export_stream(graph, hop, streams=streams, name=_file_name(model), **options)
    contract = Contract.of(graph)
    own_hop = next((signal.hop for signal in contract.inputs.values() if signal.axis is not None), None)
    fixed = any(options.get(key) for key in ("attention_window", *_FOR_FILES))
    if hop not in (None, own_hop) or streams not in (1, contract.streams) or fixed:
        raise BweError(
            f"{model} already has state: it is a step graph with a hop of {own_hop} and {contract.streams} stream(s). "
            "To change how it streams, export the graph that it was made from again."
        )
    return graph
