"""Calibration itself: measures ranges and each layer's harm, and picks the layers that go to INT8."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from bwe.calibration import ranges
from bwe.calibration.feeds import Feeder
from bwe.calibration.layers import Layer, Matrix, find_layers, find_matrices, quantize
from bwe.calibration.progress import progress
from bwe.calibration.record import Calibration, Entry, RoundedEntry
from bwe.calibration.streaming import Reference
from bwe.errors import BweError
from bwe.graph.editable import Graph
from bwe.graph.runs import pairs_a_run

SECONDS = 30.0
TARGET_DB = 30.0
SENSITIVITY_CLIPS = 2
CHECK_CLIPS = 8
LEAST_WORK_SHARE = 1e-3  # a smaller layer saves no time in INT8, and can still spoil a quiet signal
LEAST_BOUNDED_SHARE = 0.1  # of the work; 16-bit sums for less would add noise and save no time
SETTLED_DB = 10.0  # above the target: such a layer is so harmless in INT8 that its weights alone are not tried
ROUNDING_MARGIN_DB = 3.0  # above the target, so that no one matrix uses up all the noise that is allowed

type Choice = Sequence[Layer | Matrix]


def calibrate(
    model: onnx.ModelProto,
    data: Path,
    *,
    method: str = "mse",
    seconds: float = SECONDS,
    target_db: float = TARGET_DB,
) -> Calibration:
    """Calibrate an FP32 step graph on the folder `data`, keeping in float what would take it below `target_db`."""
    feeder = Feeder(model)
    if feeder.contract.precision != "fp32":
        raise BweError(f"calibration needs the fp32 step graph, and this one is {feeder.contract.precision}")
    graph = Graph.from_proto(model)
    layers = find_layers(graph)
    if not layers:
        raise BweError("the model has no convolution or matrix product with constant weights, so nothing can be INT8")
    clips = feeder.recordings(data, seconds)
    # Audio must survive the extremes too. Made-up features would say nothing about another kind of model.
    probes = feeder.probes() if feeder.takes_audio else {}
    extremes = {label: feed for label, feed in probes.items() if label != "speech"}

    sizes = ranges.gather(model, list(dict.fromkeys(x.activation for x in layers)), [*clips, *extremes.values()])
    limit_of = {name: ranges.METHODS[method](values) if values.any() else 0.0 for name, values in sizes.items()}

    def snr_db(reference: Reference, chosen: Choice) -> float:
        limits = {x: limit_of[x.activation] for x in chosen if isinstance(x, Layer)}
        rounded = [x for x in chosen if isinstance(x, Matrix)]
        return reference.error_of_graph(quantize(model, limits, rounded)).band_snr_db

    def spread(count: int) -> dict:
        return {f"clip {index}": clip for index, clip in enumerate(clips[:: max(1, len(clips) // count)][:count])}

    quick = Reference.of(model, spread(SENSITIVITY_CLIPS) | extremes)
    alone: dict[Layer | Matrix, float] = {x: snr_db(quick, [x]) for x in progress("each layer alone", "layer", layers)}
    # Where a layer's input cannot be 8-bit, its weights alone may: reading them is most of a short hop's time.
    settled = {(x.size, x.norm) for x in layers if alone[x] >= target_db + SETTLED_DB}
    unsettled, matrices = [x for x in find_matrices(graph) if (x.size, x.norm) not in settled], []
    for matrix in progress("weights alone", "matrix", unsettled):
        alone |= {x: snr_db(quick, [x]) for x in (matrix, replace(matrix, carried=True))}
        matrices.append(max(matrix, replace(matrix, carried=True), key=alone.__getitem__))

    # Least added noise for each multiply-add first; then the longest run of them that, together, meets the target.
    work = sum(layer.multiply_adds for layer in layers)
    least_work = LEAST_WORK_SHARE * work
    bearable: list[Layer | Matrix] = [x for x in layers if alone[x] >= target_db and x.multiply_adds >= least_work]
    bearable += [matrix for matrix in matrices if alone[matrix] >= target_db + ROUNDING_MARGIN_DB]
    ranked = sorted(bearable, key=lambda x: 10 ** (-alone[x] / 10) / x.multiply_adds)
    with progress("layers together", "trial") as trials:
        thorough = Reference.of(model, spread(CHECK_CLIPS) | extremes)

        def falls_short(chosen: Choice) -> bool:
            trials.update()
            return snr_db(thorough, chosen) < target_db

        narrow = ranked[: bisect.bisect(range(len(ranked)), False, key=lambda last: falls_short(ranked[: last + 1]))]
        if not narrow:
            raise BweError(f"no layer of this model keeps {target_db:g} dB of band SNR in INT8; use --precision fp16")
        # What is left of the allowance buys 16-bit sums, for the layers that are harmless.
        harmless = [x for x in narrow if isinstance(x, Layer) and alone[x] >= target_db + SETTLED_DB]
        harmless = [x for x in harmless if pairs_a_run(x.channels)]
        repays = sum(x.multiply_adds for x in harmless) >= LEAST_BOUNDED_SHARE * work
        chosen = _with_bounds(narrow, harmless if repays else [], falls_short)
    bounded = {x for x in chosen if isinstance(x, Layer) and x.bounded}
    limits = {name: float(f"{limit:.5g}") for name, limit in limit_of.items()}
    entries = [Entry(x.name, x.size, x.norm, limits[x.activation], alone[x], x in narrow, x in bounded) for x in layers]
    own = feeder.contract.member()
    rounded = [RoundedEntry(x.name, x.size, x.norm, alone[x], x.carried) for x in matrices if x in chosen]
    return Calibration(own.weights, own.inputs, method, snr_db(thorough, chosen), entries, rounded)


def _with_bounds(chosen: Choice, layers: Sequence[Layer], falls_short: Callable[[Choice], bool]) -> Choice:
    """`chosen` with all these `layers` bounded if that meets the target, and otherwise with each half tried in turn."""
    trial = [replace(x, bounded=True) if isinstance(x, Layer) and x in layers else x for x in chosen]
    if not layers or not falls_short(trial):
        return trial
    half = len(layers) // 2
    return (
        _with_bounds(_with_bounds(chosen, layers[:half], falls_short), layers[half:], falls_short) if half else chosen
    )
