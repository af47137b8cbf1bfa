"""Calibration itself: measures ranges and each layer's harm, and picks the layers that go to INT8."""

from __future__ import annotations

import bisect
from pathlib import Path

import onnx

from bwe.calibration import ranges
from bwe.calibration.feeds import Feeder
from bwe.calibration.layers import Layer, find_layers, quantize
from bwe.calibration.progress import progress
from bwe.calibration.record import Calibration, Entry
from bwe.calibration.streaming import Reference
from bwe.errors import BweError
from bwe.graph.editable import Graph

SECONDS = 30.0
TARGET_DB = 30.0
SENSITIVITY_CLIPS = 2
CHECK_CLIPS = 8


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
    layers = find_layers(Graph.from_proto(model))
    if not layers:
        raise BweError("the model has no convolution or matrix product with constant weights, so nothing can be INT8")
    clips = feeder.recordings(data, seconds)
    # Audio must survive the extremes too. Made-up features would say nothing about another kind of model.
    probes = feeder.probes() if feeder.takes_audio else {}
    extremes = {label: feed for label, feed in probes.items() if label != "speech"}

    sizes = ranges.gather(model, list(dict.fromkeys(x.activation for x in layers)), [*clips, *extremes.values()])
    limit_of = {name: ranges.METHODS[method](values) if values.any() else 0.0 for name, values in sizes.items()}

    def snr_db(reference: Reference, chosen: list[Layer]) -> float:
        return reference.error_of_graph(quantize(model, {x: limit_of[x.activation] for x in chosen})).band_snr_db

    def spread(count: int) -> dict:
        return {f"clip {index}": clip for index, clip in enumerate(clips[:: max(1, len(clips) // count)][:count])}

    quick = Reference.of(model, spread(SENSITIVITY_CLIPS) | extremes)
    alone = {x: snr_db(quick, [x]) for x in progress("each layer alone", "layer", layers)}

    # Least added noise for each multiply-add first; then the longest run of them that, together, meets the target.
    bearable = [layer for layer in layers if alone[layer] >= target_db]
    ranked = sorted(bearable, key=lambda layer: 10 ** (-alone[layer] / 10) / layer.multiply_adds)
    with progress("layers together", "trial", total=len(ranked).bit_length()) as trials:
        thorough = Reference.of(model, spread(CHECK_CLIPS) | extremes)

        def falls_short(last: int) -> bool:
            found = snr_db(thorough, ranked[: last + 1])
            trials.update()
            return found < target_db

        count = bisect.bisect(range(len(ranked)), False, key=falls_short)
    if not count:
        raise BweError(f"no layer of this model keeps {target_db:g} dB of band SNR in INT8; use --precision fp16")
    chosen = ranked[:count]
    entries = [
        Entry(x.name, x.size, x.norm, float(f"{limit_of[x.activation]:.5g}"), alone[x], x in chosen) for x in layers
    ]
    own = feeder.contract.member()
    return Calibration(own.weights, own.inputs, method, snr_db(thorough, chosen), entries)
