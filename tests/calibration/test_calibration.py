import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from bwe.calibration import ranges
from bwe.calibration.conversion import convert, describe
from bwe.calibration.feeds import Feeder
from bwe.calibration.layers import find_layers, find_matrices, quantize
from bwe.calibration.record import Calibration
from bwe.calibration.sensitivity import TARGET_DB, calibrate
from bwe.calibration.streaming import Reference
from bwe.cli.calibrate import main
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.graph.editable import Graph
from tests.calibration.graphs import HOP, Builder, small_model, write_recordings


def test_the_layer_that_hurts_is_kept_in_float_and_reported(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(small_model(outlier=500).SerializeToString())
    arguments = [write_recordings(tmp_path), "--model", tmp_path / "m.onnx", "-o", tmp_path, "--seconds", 3]
    assert main(list(map(str, arguments))) == 0
    calibration = Calibration.load(tmp_path / "small.calibration.json")
    assert {entry.name for entry in calibration.layers if not entry.int8} == {"analysis/Conv", "pointwise1/Conv"}
    assert calibration.band_snr_db >= TARGET_DB
    assert "dB  pointwise1/Conv" in capsys.readouterr().out


def test_a_higher_target_first_bounds_fewer_layers(tmp_path):
    data, model = write_recordings(tmp_path), small_model()
    loose = calibrate(model, data, seconds=2)
    strict = calibrate(model, data, seconds=2, target_db=loose.band_snr_db + 2)
    assert sum(x.bounded for x in strict.layers) < sum(x.bounded for x in loose.layers)
    assert all(x.int8 == y.int8 for x, y in zip(strict.layers, loose.layers, strict=True))
    assert strict.band_snr_db >= loose.band_snr_db + 2


def test_a_higher_target_keeps_more_in_float(tmp_path, monkeypatch):
    monkeypatch.setattr("bwe.calibration.sensitivity.LEAST_BOUNDED_SHARE", 2)  # none is bounded
    data, model = write_recordings(tmp_path), small_model()
    loose = calibrate(model, data, seconds=2)
    strict = calibrate(model, data, seconds=2, target_db=loose.band_snr_db + 2)
    assert 0 < sum(x.int8 for x in strict.layers) < sum(x.int8 for x in loose.layers)
    assert strict.band_snr_db >= loose.band_snr_db + 2
    with pytest.raises(BweError, match="no layer"):
        calibrate(model, data, seconds=2, target_db=140)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_calibration_inside_an_export_shows_progress_only_on_a_terminal(is_terminal, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    convert(small_model(), "int8", calibration_data=write_recordings(tmp_path))
    printed = capsys.readouterr()
    stages = ("reading", "ranges", "each layer alone", "layers together")
    assert all(f"calibrating: {stage}" in printed.err for stage in stages) if is_terminal else not printed.err
    assert not printed.out


def test_a_layer_that_the_calibration_lacks_is_named(tmp_path, caplog):
    model = small_model(weights="ab" * 8)
    calibration, layers = calibrate(model, write_recordings(tmp_path), seconds=2), find_layers(Graph.from_proto(model))
    assert "pointwise0/Conv" in {layer.name for layer in calibration.limits(layers)}
    assert not caplog.text

    rescaled = find_layers(Graph.from_proto(small_model(inner_gain=2)))
    shorter = replace(calibration, weights=None, layers=[x for x in calibration.layers if x.name != "pointwise0/Conv"])
    for lacking, found in [(calibration, rescaled), (shorter, layers)]:
        caplog.clear()
        assert "pointwise0/Conv" not in {layer.name for layer in lacking.limits(found)}
        assert "no range for pointwise0/Conv, which stays in float" in caplog.text


def test_ranges_come_from_warm_caches():
    g = Builder()
    old, new = g.state(1, HOP)
    g.rename({g.add("Identity", g.audio): new})
    late = g.add("Neg", old)
    sizes = ranges.gather(g.finish(late), [late], [{"audio": np.full((3, 1, 1, HOP), 0.25, np.float32)}])
    assert sizes[late].max() == 0.25


def test_each_method_treats_an_outlier_as_it_should():
    sizes = np.append(np.abs(np.random.default_rng(0).standard_normal(400_000)), 30).astype(np.float32)
    limits = {name: method(sizes) for name, method in ranges.METHODS.items()}
    assert limits.pop("minmax") == 30
    assert all(3 < limit < 15 for limit in limits.values()), limits


@pytest.mark.parametrize(("op", "attributes"), [("MatMul", {}), ("Gemm", {}), ("Gemm", {"transB": 1})])
def test_weights_are_scaled_by_output_channel_even_if_one_is_dead(op, attributes):
    g = Builder()
    gains = np.geomspace(1e-3, 1e3, HOP).astype("f4")
    weights = g.weights(HOP, HOP) * gains
    weights[:, 0] = 0
    product = g.add(op, g.add("Reshape", g.audio, [1, HOP]), weights.T if attributes else weights, **attributes)
    model = g.finish(g.add("Div", product, gains))
    converted = quantize(model, dict.fromkeys(find_layers(Graph.from_proto(model)), 1.0))
    noise = {"noise": Feeder(model).probes()["full-scale noise"]}
    assert 35 < Reference.of(model, noise).error_of_graph(converted).snr_db < 55


def test_band_snr_sees_an_error_in_a_quiet_band_that_snr_misses():
    model, time = small_model(), np.arange(50 * HOP).reshape(50, 1, 1, HOP)
    loud, quiet = 0.5 * np.sin(0.1 * time), 0.002 * np.sin(2.5 * time)
    reference = Reference(Contract.of(model), {"tones": {}}, {"tones": {"audio_out": loud + quiet}})
    error = reference.error_of(lambda feed: {"audio_out": loud})
    assert error.snr_db > 45 and error.band_snr_db < 12
    assert reference.error_of(lambda feed: {"audio_out": loud * np.nan}).band_snr_db < 0


def test_a_model_with_no_rate_is_calibrated_on_arrays(tmp_path):
    model = small_model(rate=None)
    with pytest.raises(BweError, match=r"--input-rate.*\.npz"):
        calibrate(model, write_recordings(tmp_path))
    np.savez(tmp_path / "a.npz", audio=np.random.default_rng(0).standard_normal((1, 1, 40 * HOP + 7)))
    assert Contract.of(convert(model, "int8", calibration_data=tmp_path)).precision == "int8"
    for arrays in ({"other": np.zeros(3)}, {"audio": np.zeros((1, 1, 3))}, {"audio": np.full((1, 1, HOP), np.nan)}):
        np.savez(tmp_path / "b.npz", **arrays)
        with pytest.raises(BweError, match=r"b\.npz must hold finite arrays audio"):
            calibrate(model, tmp_path)


def test_unusable_data_is_refused_by_name(tmp_path):
    feeder = Feeder(small_model())
    for folder, reason in [(tmp_path / "missing", "not a folder"), (tmp_path, "no audio")]:
        with pytest.raises(BweError, match=reason):
            feeder.recordings(folder, 1)
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    with pytest.raises(BweError, match="silent"):
        feeder.recordings(tmp_path, 1)
    (tmp_path / "a.wav").write_text("not audio")
    with pytest.raises(BweError, match=r"a\.wav"):
        feeder.recordings(tmp_path, 1)


def test_weights_alone_are_rounded_where_the_input_needs_more_than_8_bits(tmp_path):
    g = Builder()
    x = g.add("Add", g.add("Reshape", g.audio, [1, HOP]), np.float32(50) * (np.arange(HOP) == 0).astype("f4"))
    weights = g.weights(HOP, HOP)
    weights[0] = 0
    model = g.finish(g.add("MatMul", x, weights))
    calibrate(model, write_recordings(tmp_path), seconds=2, target_db=20).save(tmp_path / "c.json")
    calibration = Calibration.load(tmp_path / "c.json")
    assert [entry.size for entry in calibration.rounded] == [HOP * HOP] and not calibration.layers[0].int8
    converted = convert(model, "int8", calibration=calibration)
    (rounded,) = (x for x in Graph.from_proto(converted).constants.values() if x.shape == weights.shape)
    assert max(len(np.unique(column)) for column in rounded.T) < len(np.unique(weights[:, 1]))
    assert "rounded to 8 bits in FP32 layers: 25,600 weights" in describe(converted)


def test_a_carried_rounding_error_nearly_cancels_on_a_smooth_input():
    g = Builder()
    model = g.finish(g.add("MatMul", g.add("Reshape", g.audio, [1, HOP]), g.weights(HOP, HOP)))
    (matrix,) = find_matrices(Graph.from_proto(model))
    tone = np.sin(0.03 * np.arange(9 * HOP, dtype="f4")).reshape(9, 1, 1, HOP)
    reference = Reference.of(model, {"tone": {"audio": tone}})
    plain, carried = (
        reference.error_of_graph(quantize(model, {}, [replace(matrix, carried=x)])) for x in (False, True)
    )
    assert 35 < plain.snr_db < carried.snr_db - 15
