import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from bwe.calibration import record
from bwe.calibration.conversion import convert, describe
from bwe.calibration.sensitivity import calibrate
from bwe.errors import BweError
from bwe.graph.editable import Graph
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
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(file, spoil, reason):
    file.write_text(spoil(file.read_text()))
    with pytest.raises(BweError, match=reason):
        convert(MODEL, "int8", calibration=file)
