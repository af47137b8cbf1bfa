"""Which output is which input's, and each refusal with its way out."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import bwe
from bwe import audio
from bwe.cli.export import main
from bwe.export.adoption import pair_caches
from tests.calibration.graphs import small_model, write_recordings
from tests.export.adoption import layouts
from tests.export.adoption.layouts import assert_same, named
from tests.export.graphs import END, Builder, contract
from tests.speech import snr_db

STATES = {"a": "q", "b": "p"}


def renamed(model, **names):
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    return model


@pytest.mark.parametrize(
    "pairs",
    [
        {"h": "hn", "c": "cn"},
        {"h0": "h_out", "c0": "c_out"},
        {"in_cache0": "out_cache0", "in_cache1": "out_cache1"},
        {"cached_key_0": "new_cached_key_0", "cached_val_0": "new_cached_val_0"},
        {"past_key_values.0.key": "present.0.key", "past_key_values.0.value": "present.0.value"},
        {"encIn": "encOut", "decIn": "decOut"},
        {"state_in_7": "state_out_7", "state_in_0": "state_out_0"},
    ],
    ids=" ".join,
)
def test_names(pairs):
    (a, q), (b, p) = pairs.items()
    model = renamed(layouts.cells(), a=a, b=b, p=p, q=q, x="audio_in", y="audio_out")
    assert pair_caches(model, {}) == pairs
    assert_same(model, bwe.export_stream(model), 10)


def test_nodes_tie_what_names_do_not():
    assert pair_caches(layouts.lstm(("in.1", "in.2", "31", "32")), {}) == {"in.1": "31", "in.2": "32"}
    assert pair_caches(layouts.convolution(names=("onnx::Concat_1", "17")), {}) == {"onnx::Concat_1": "17"}


@pytest.mark.parametrize("second", ["right", "memory", "hidden_states"])
def test_an_offline_graph_of_two_inputs_has_no_caches(second):
    b = Builder()
    both = b.Concat(b.input("left", 1, 2, "time"), b.input(second, 1, 2, "time"), axis=1)
    left, right = b.Split(both, axis=1, outputs=2)
    assert pair_caches(named(b, left_out=left, right_out=right), {}) == {}


def test_a_module_is_sent_to_its_exporter():
    with pytest.raises(bwe.BweError, match=r"torch\.onnx\.export"):
        bwe.export_stream(torch.nn.GRU(2, 2), states={"hx": "hn"})


def test_doubt_lists_the_candidates(tmp_path, capsys):
    onnx.save(model := layouts.cells(), path := tmp_path / "cells.onnx")
    command = ["--model", str(path), "--target", "onnx", "-o", str(tmp_path)]
    assert main(command) == 1
    assert "'a' [1, 5] may come from 'p' or 'q'; 'b' [1, 5] may come from 'p' or 'q'" in capsys.readouterr().err
    with pytest.raises(bwe.BweError, match=r"'b' \[1, 5\] may come from 'p'\. .*--state b=p"):
        bwe.load(path, states={"a": "q"})
    assert main([*command, "--state", "a=q", "--state", "b=p"]) == 0
    assert "caches: a=q, b=p" in capsys.readouterr().out
    assert_same(model, onnx.load(tmp_path / "cells.fp32.onnx"))

    x = np.ones((1, 9, 3), np.float32)
    right, crossed = (bwe.load(path, "onnx", states=states) for states in (STATES, {"a": "p", "b": "q"}))
    expected = bwe.load(tmp_path / "cells.fp32.onnx", "onnx").extend(x)
    assert np.array_equal(pickle.loads(pickle.dumps(right)).extend(x), expected)
    assert not np.allclose(crossed.extend(x), expected)


def growing(keep=None):
    b = Builder()
    window = b.Concat(b.input("past", 1, "steps", 4), b.input("x", 1, 1, 4), axis=1)
    return named(b, y=b.ReduceSum(window, [1]), present=b.Slice(window, [-keep], [END], [1]) if keep else window)


def dividing(offset=0.0):
    b = Builder()
    x, level = b.input("x", 1, 1, 4), b.Add(b.input("cache", 1, 4), offset)
    return named(b, y=b.Div(x, level), cache_out=b.Sub(b.Add(b.Abs(b.Squeeze(x, [1])), 1.0), offset))


def dithered(noise=None):
    b = Builder()
    x = b.Add(b.input("x", 1, 4), b.input("cache", 1, 4))
    return named(b, y=b.Add(x, b.input(noise, 1, 4) if noise else b.RandomNormalLike(x)), cache_out=b.Tanh(x))


def counting(wrap=False):
    b = Builder()
    at = b.input("cache", 1, kind=TensorProto.INT64)
    after = b.Mod(b.Add(at, [1]), [50]) if wrap else b.Add(at, [1])
    return named(b, y=b.Add(b.input("x", 1, 1, 4), b.Gather(b.weights(50, 4), at)), cache_out=after)


def widening():
    b = Builder()
    x = b.Add(b.input("x", 1, 1, 4), b.input("cache", 1, 1, 4))
    kept = b.Slice(x, [0], b.Add(b.input("width", 1, kind=TensorProto.INT64), [2]), [2])
    return named(b, y=b.ReduceSum(kept, [2]), cache_out=b.Tanh(x))


def listed(x: torch.Tensor, cache: torch.Tensor):
    rows = []
    for index in range(x.shape[2]):
        cache = torch.tanh(cache + x[:, :, index])
        rows.append(cache)
    return torch.stack(rows, 2), cache


def exported(function):
    return layouts.traced(function, {"x": (1, 2, 3), "cache": (1, 2)}, ["y", "cache_out"])


def scanning():
    b = Builder()
    body = onnx.parser.parse_graph(
        """cell (float[1, 2] old, float[1, 2] item) => (float[1, 2] new, float[1, 2] row) {
            total = Add(old, item)
            new = Tanh(total)
            row = Identity(new)
        }"""
    )
    axes = {"scan_input_axes": [2], "scan_output_axes": [2]}
    last, y = b.Scan(b.input("cache", 1, 2), b.input("x", 1, 2, 3), body=body, num_scan_inputs=1, outputs=2, **axes)
    return named(b, y=y, cache_out=last)


RATE = {"input_rate": 16000}
# The refused export, its words, and the export that follows its advice.
REFUSALS = {
    "no rate": (layouts.detector, {"hop": 32}, "sample rate as 'sr'; give --input-rate", None, {"hop": 32, **RATE}),
    "no hop": (layouts.detector, RATE, "give --hop", None, {"hop": 32, **RATE}),
    "a short hop": (layouts.detector, {"hop": 3, **RATE}, r"not run on 'input' \[1, 3\]", None, {"hop": 9, **RATE}),
    "a branch that fails": (
        lambda: renamed(layouts.detector(), sr="mode"),
        {"hop": 5},
        "both branches must run.*--fix",
        None,
        {"hop": 5, "fixed": {"mode": 8000}},
    ),
    "part of a call": (layouts.convolution, {"hop": 4}, "multiple of 3", None, {"hop": 6}),
    "all context": (layouts.convolution, {"context": 3}, "context must be fewer", None, {"context": 2}),
    "no such input": (layouts.cells, {"states": {"z": "p"}}, "no input 'z'.*'a'", None, {"states": STATES}),
    "another shape": (layouts.cells, {"states": {"a": "y"}}, "shapes or types differ", None, {"states": STATES}),
    "a cache's axis": (layouts.lstm, {"time_axes": {"z": 0}}, "no signal 'z'", None, {"time_axes": {"x": 1}}),
    "no such axis": (layouts.lstm, {"time_axes": {"x": 3}}, "has 3 axes", None, {"time_axes": {"x": -2}}),
    "a fraction": (layouts.detector, {"fixed": {"sr": 0.5}}, "holds int64", None, {"fixed": {"sr": 8e3}, "hop": 9}),
    "a window": (layouts.lstm, {"attention_window": 4}, "leave that option out", None, {}),
    "a growing cache": (growing, {}, "keeps only its last steps", lambda: growing(keep=1), {}),
    "no zero start": (dividing, {}, "stores the difference", lambda: dividing(offset=1.0), {}),
    "noise": (dithered, {}, "Make the noise an input", lambda: dithered("noise"), {}),
    "a table that ends": (counting, {}, "positions that wrap", lambda: counting(wrap=True), {}),
    "a long loop": (lambda: layouts.loop("time"), {"hop": 300}, "300 times.*shorter hop", None, {"hop": 3}),
    "a Scan": (scanning, {}, "no Scan.*Trace the model", lambda: exported(listed), {}),
    "a list": (
        lambda: exported(torch.jit.script(listed)),
        {},
        "sequence.*no torch.jit.script",
        lambda: exported(listed),
        {},
    ),
    "a size from an input": (widening, {}, "--fix INPUT=VALUE", None, {"fixed": {"width": 1}}),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_each_refusal_has_a_way_out_that_works(case):
    build, options, words, rebuild, advised = REFUSALS[case]
    with pytest.raises(bwe.BweError, match=words):
        bwe.export_stream(build(), **options)
    onnx.checker.check_model(bwe.export_stream((rebuild or build)(), **advised), full_check=True)


def test_audio_gets_rates_precisions_and_targets(tmp_path):
    model = small_model()
    ((source,), (result,)) = (contract(model)[side].values() for side in ("inputs", "outputs"))
    del model.metadata_props[:]
    onnx.save(model, path := tmp_path / "effect.onnx")
    x = audio.read(audio.SAMPLE)[0][16000:24000, 0]
    exact = bwe.load(path, "onnx", input_rate=source["rate"], hop=2 * source["hop"])
    assert (exact.hop_samples, exact.output_rate, exact.plays_audio) == (2 * source["hop"], result["rate"], True)
    twice = bwe.load([path, path], "onnx", input_rate=source["rate"], output_rate=3 * result["rate"])
    assert len(twice.extend(x)) == 3 * len(x)

    options = ["--input-rate", str(source["rate"]), "--calibration-data", str(write_recordings(tmp_path))]
    for precision, target, least_db in (("fp16", "onnx", 40), ("int8", "c", 20)):
        command = ["--model", str(path), *options, "--precision", precision, "--target", target]
        assert main([*command, "-o", str(tmp_path / target)]) == 0
        narrow = bwe.load(tmp_path / target / f"effect.{precision}.onnx", "onnx")
        assert least_db < snr_db(exact.extend(x), narrow.extend(x)) < 100
