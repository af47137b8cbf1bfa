import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from bwe.calibration import record, sensitivity
from bwe.calibration.bounding import bounded_codes
from bwe.calibration.conversion import convert, describe
from bwe.calibration.layers import find_layers
from bwe.calibration.sensitivity import calibrate
from bwe.errors import BweError
from bwe.graph.editable import Graph
from bwe.graph.runs import is_bounded
from bwe.targets.tensorrt.lint import lint
from tests.calibration.graphs import small_model, write_recordings

WEIGHTS = "ab" * 32
MODEL = small_model(weights=WEIGHTS)
DENSE = {"entry/Conv", "pointwise0/Conv", "pointwise1/Conv", "exit/Conv"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def calibration(data):
    return calibrate(MODEL, data, seconds=4)


@pytest.fixture
def file(calibration, tmp_path):
    calibration.save(path := tmp_path / f"small{record.SUFFIX}")
    return path


def quantized(model):
    graph = Graph.from_proto(model)
    behind = {node.outputs[0] for node in graph.nodes if node.op == "DequantizeLinear"}
    return {node.name for node in graph.nodes if len(behind.intersection(node.inputs)) == 2}


def test_a_folder_of_audio_gives_qdq_that_tensorrt_takes(data):
    converted = convert(MODEL, "int8", calibration_data=data)
    onnx.checker.check_model(converted, full_check=True)
    assert quantized(converted) == DENSE and lint(converted) == []
    assert (
        sum(x.size for x in Graph.from_proto(converted).constants.values() if x.dtype == np.int8 and x.ndim == 4)
        == 2560
    )
    assert describe(converted)[2] == "kept in FP32: analysis/Conv"


def test_one_calibration_serves_any_stream_count(file):
    assert quantized(convert(small_model(streams=3, weights=WEIGHTS), "int8", calibration=file)) == DENSE


def test_a_bundled_calibration_serves_only_its_own_weights(file, monkeypatch):
    monkeypatch.setattr(record, "BUNDLE", file.parent)
    assert quantized(convert(MODEL, "int8")) == DENSE
    for other in (small_model(), small_model(weights="cd" * 32), small_model(weights=WEIGHTS, rate=8000)):
        with pytest.raises(BweError, match="--calibration-data DIR"):
            convert(other, "int8")


def test_a_file_for_another_model_is_refused(calibration, file):
    with pytest.raises(BweError, match="another model or other weights"):
        convert(small_model(weights="cd" * 32), "int8", calibration=file)
    replace(calibration, weights=None).save(file)
    with pytest.raises(BweError, match="other weights or another graph"):
        convert(small_model(seed=1), "int8", calibration=file)


def test_a_layer_with_a_scale_folded_in_stays_float(file):
    assert quantized(convert(small_model(inner_gain=2, weights=WEIGHTS), "int8", calibration=file)) == DENSE - {
        "pointwise0/Conv"
    }


def test_ranges_that_ruin_the_output_fail_the_export(calibration, file):
    replace(calibration, layers=[replace(x, limit=x.limit / 50) for x in calibration.layers]).save(file)
    with pytest.raises(BweError, match="int8 is too far from FP32"):
        convert(MODEL, "int8", calibration=file)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"limit": ', '"limit": -'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": record.VERSION + 1}), "upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(file, spoil, reason):
    file.write_text(spoil(file.read_text()))
    with pytest.raises(BweError, match=reason):
        convert(MODEL, "int8", calibration=file)


def bounded(model):
    """The INT8 layers whose codes fit 16-bit sums."""
    graph = Graph.from_proto(model)
    codes = {x.outputs[0]: graph.constants.get(x.inputs[0]) for x in graph.nodes if x.op == "DequantizeLinear"}
    layers = (node for node in graph.nodes if node.name in quantized(model))
    return {node.name for node in layers if is_bounded(np.moveaxis(codes[node.inputs[1]], 1, -1))}


def test_harmless_layers_are_bounded_as_far_as_the_target_allows(calibration, file):
    marked = {entry.name for entry in calibration.layers if entry.bounded}
    assert marked and bounded(convert(MODEL, "int8", calibration=file)) == marked
    assert calibration.band_snr_db >= sensitivity.TARGET_DB
    plain = replace(calibration, layers=[replace(entry, bounded=False) for entry in calibration.layers])
    assert bounded(convert(MODEL, "int8", calibration=plain)) == set()


def test_a_layer_that_cannot_be_bounded_leaves_the_others_their_turn():
    layers = find_layers(Graph.from_proto(MODEL))
    chosen = sensitivity._with_bounds(layers, layers, lambda trial: trial[1].bounded)
    assert [layer.bounded for layer in chosen] == [True, False, True, True, True]


def test_a_layer_with_too_little_of_the_work_stays_float(data, monkeypatch):
    monkeypatch.setattr(sensitivity, "LEAST_WORK_SHARE", 0.2)
    assert {x.name for x in calibrate(MODEL, data, seconds=4).layers if x.int8} == {
        "pointwise0/Conv",
        "pointwise1/Conv",
    }


@pytest.mark.parametrize("channels", [8, 20, 48, 352])
@pytest.mark.parametrize("kind", ["normal", "standard_cauchy", "exponential"])
def test_bounded_codes_fit_and_stay_near_their_weights(kind, channels):
    weights = getattr(np.random.default_rng(channels), kind)(size=(9, 3, channels)).astype(np.float32)
    weights[0] = 0
    codes, scales = bounded_codes(weights, 1e-12)
    assert is_bounded(codes) and codes.min() >= -127 and not codes[0].any() and (scales > 0).all()
    assert np.linalg.norm(codes * scales - weights) < 0.1 * np.linalg.norm(weights)
