"""Conversion to FP16 or INT8, checked in that arithmetic against FP32, with a report in the graph's metadata."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bwe.calibration import half
from bwe.calibration.feeds import Feed, Feeder
from bwe.calibration.graphs import MOVES
from bwe.calibration.layers import find_layers, find_matrices, quantize, unshare_int8_weights
from bwe.calibration.record import Calibration, bundled_for
from bwe.calibration.sensitivity import calibrate
from bwe.calibration.streaming import Error, Reference
from bwe.calibration.sums import with_fp16_sums
from bwe.contract import METADATA_KEY, PRECISIONS, Contract
from bwe.errors import BweError
from bwe.graph.editable import Graph
from bwe.graph.report import ROUNDED_MARK, metadata

# The least band SNR against FP32 that is accepted. The first applies to engines, whose sums run in another order.
LIMITS_DB = {"fp32": 40.0, "fp16": 30.0, "int8": 20.0}
REPORT_KEY = "bwe.precision"
REPORT_VERSION = 1

_CHECK_SECONDS = 4
_SECTIONS = 12
_NAMED_LAYERS = 6


def convert(
    graph: onnx.ModelProto,
    precision: str,
    *,
    calibration: Path | Calibration | None = None,
    calibration_data: Path | None = None,
) -> onnx.ModelProto:
    """An FP32 step graph in `precision`. Its signals stay FP32. Raises `BweError` if the error is past the limit.

    INT8 takes its ranges from the file `calibration`, else from the folder `calibration_data`, else from the
    calibration that is bundled with the graph's weights. That folder also widens what FP16 is measured on.
    """
    if precision not in PRECISIONS:
        raise BweError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    contract = Contract.of(graph)
    if contract.precision == precision:
        return graph
    if contract.precision != "fp32":
        raise BweError(f"this step graph is {contract.precision} already; make {precision} from the fp32 one")

    feeder = Feeder(graph)
    clips = feeder.recordings(calibration_data, _CHECK_SECONDS) if calibration_data else []
    recordings = {f"calibration clip {number}": clip for number, clip in enumerate(clips, 1)}
    if precision == "fp16":
        result, error, report = _to_fp16(graph, feeder.probes() | recordings)
    else:
        if not isinstance(calibration, Calibration):
            calibration = find_calibration(graph, [calibration] if calibration else [], calibration_data)
        feeds = feeder.probes() | recordings if feeder.takes_audio or not recordings else recordings
        result, error, report = _to_int8(graph, calibration, feeds)
    worst = min(error, Error(**report.get("fp16_sums", asdict(error))), key=lambda x: x.band_snr_db)
    if worst.band_snr_db < LIMITS_DB[precision]:
        way_out = "fp32" if precision == "fp16" else "fp16, or calibrate on other data or with a higher --target-db"
        raise BweError(f"{precision} is too far from FP32 ({describe_error(worst, precision)}); use {way_out}")

    report = {"version": REPORT_VERSION, "error": asdict(error), **report}
    entries = {METADATA_KEY: replace(contract, precision=precision).to_json(), REPORT_KEY: json.dumps(report)}
    onnx.helper.set_model_props(result, metadata(result) | entries)
    return result


def describe(graph: onnx.ModelProto) -> list[str]:
    """Lines that say what `convert` measured and what it left wider; none for an FP32 graph."""
    if REPORT_KEY not in metadata(graph):
        return []
    try:
        return _describe(json.loads(metadata(graph)[REPORT_KEY]), Contract.of(graph).precision)
    except (ValueError, KeyError, TypeError) as error:
        raise BweError(f"the graph's {REPORT_KEY} metadata is damaged; export it again") from error


def joint_report(graphs: Sequence[onnx.ModelProto]) -> dict[str, str]:
    """The metadata for a graph that is composed of these, from that of those which were converted."""
    converted = [(Contract.of(graph), metadata(graph)[REPORT_KEY]) for graph in graphs if REPORT_KEY in metadata(graph)]
    models = [[contract.name, contract.precision, json.loads(report)] for contract, report in converted]
    return {REPORT_KEY: json.dumps({"version": REPORT_VERSION, "models": models})} if models else {}


def _describe(report: dict[str, Any], precision: str) -> list[str]:
    if "models" in report:
        return [f"{name}: {line}" for name, own, part in report["models"] for line in _describe(part, own)]
    kept, summed = report["kept"], report.get("fp16_sums")
    names = ", ".join(kept[:_NAMED_LAYERS]) + (f" and {more} more" if (more := len(kept[_NAMED_LAYERS:])) else "")
    return [
        f"{precision} against FP32: {describe_error(Error(**report['error']), precision)}",
        f"in {precision}: {report['weights']:.0%} of the dense layers' weights, and "
        f"{report['multiply_adds']:.0%} of their multiply-adds",
        *([f"kept in FP32: {names}"] if kept else []),
        *([f"rounded to 8 bits in FP32 layers: {report['rounded']:,} weights"] if report.get("rounded") else []),
        *([f"if a GPU also sums in FP16: {describe_error(Error(**summed), precision)}"] if summed else []),
    ]


def describe_error(error: Error, precision: str) -> str:
    return (
        f"{error.snr_db:.1f} dB SNR, {error.band_snr_db:.1f} dB band SNR at worst, on {error.worst}; "
        f"the limit is {LIMITS_DB[precision]:g} dB"
    )


def _to_fp16(model: onnx.ModelProto, feeds: dict[str, Feed]) -> tuple[onnx.ModelProto, Error, dict[str, Any]]:
    graph = Graph.from_proto(model)
    ranges, reference = half.measure(model, feeds)
    unsafe = ranges.out_of_range | ranges.accumulating
    # In a network with no norms or biases everything follows the audio's level, so there the error has to decide.
    if _shares(graph, half.choose(graph, unsafe | ranges.audio_level))["weights"] > 0.5:
        unsafe |= ranges.audio_level

    def attempt(excluded: set[str]) -> tuple[onnx.ModelProto, Error, set[str]]:
        """With the error where sums run in FP16 too, which is the one to decide by."""
        chosen = half.choose(graph, unsafe, excluded)
        result = half.retype(model, chosen)
        return result, reference.error_of_graph(with_fp16_sums(result)), chosen

    result, error, chosen = attempt(set())
    if error.band_snr_db < LIMITS_DB["fp16"] and chosen:
        # Ranges do not show cancellation or a large phase, so start from FP32 and add each section that is harmless.
        order = [node.outputs[0] for node in graph.nodes if node.outputs[0] in chosen and node.op not in MOVES]
        excluded = set(order)
        result, error, chosen = attempt(excluded)
        for section in np.array_split(np.array(order, object), min(_SECTIONS, len(order))):
            trial = attempt(excluded.difference(section))
            if trial[1].band_snr_db >= LIMITS_DB["fp16"]:
                excluded.difference_update(section)
                result, error, chosen = trial
    return result, reference.error_of_graph(result), _shares(graph, chosen) | {"fp16_sums": asdict(error)}


def find_calibration(model: onnx.ModelProto, files: Sequence[Path], data: Path | None) -> Calibration:
    """That of the whole graph, or else those of the models that it is composed of, put together."""
    contract, given = Contract.of(model), {file: Calibration.load(file) for file in files}
    if data and not given:
        given = {data: calibrate(model, data)}
    whole = [contract.member()]
    members = whole if any(x.is_for(*whole) for x in given.values()) else contract.members or whole
    for file, calibration in given.items():
        if not any(map(calibration.is_for, members)):
            raise BweError(f"{file} is for another model or other weights; make a new one with bwe-calibrate")
    found = []
    for member in members:
        own = [x for x in given.values() if x.is_for(member)] or list(filter(None, [bundled_for(member)]))
        if not own:
            raise BweError(
                f"INT8 needs ranges measured on real input, and these weights of {member.name} come with none: "
                "give --calibration-data DIR, or --calibration FILE from bwe-calibrate"
            )
        found += own
    if not contract.members:
        return found[0]
    # With `weights` set, each model passes over the others' layers.
    layers, rounded = ([entry for each in found for entry in getattr(each, key)] for key in ("layers", "rounded"))
    return replace(found[0], weights=contract.name, layers=layers, rounded=rounded)


def _to_int8(
    model: onnx.ModelProto, calibration: Calibration, feeds: dict[str, Feed]
) -> tuple[onnx.ModelProto, Error, dict[str, Any]]:
    graph = Graph.from_proto(model)
    limits = calibration.limits(find_layers(graph))
    rounded, narrow = calibration.rounds(find_matrices(graph)), {layer.result for layer in limits}
    quantized = Graph.from_proto(quantize(model, limits, rounded))
    unshare_int8_weights(quantized)
    result = quantized.finished()
    count = sum(value.size for name, value in quantized.constants.items() if ROUNDED_MARK in name)
    return result, Reference.of(model, feeds).error_of_graph(result), _shares(graph, narrow) | {"rounded": count}


def _shares(graph: Graph, narrow: set[str]) -> dict[str, Any]:
    """How much of the dense layers is narrow, and the others' names, largest first."""
    layers = sorted(find_layers(graph), key=lambda layer: -layer.multiply_adds)
    chosen = [layer for layer in layers if layer.result in narrow]
    return {
        "weights": sum(x.size for x in chosen) / max(1, sum(x.size for x in layers)),
        "multiply_adds": sum(x.multiply_adds for x in chosen) / max(1, sum(x.multiply_adds for x in layers)),
        "kept": [layer.name for layer in layers if layer.result not in narrow],
    }
