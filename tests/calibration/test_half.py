import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from bwe.calibration.conversion import LIMITS_DB, convert, describe, half
from bwe.calibration.feeds import Feeder
from bwe.calibration.graphs import as_float32
from bwe.calibration.streaming import Reference, Streamer
from bwe.calibration.sums import with_fp16_sums
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.graph.editable import Graph
from tests.calibration.graphs import HOP, Builder, small_model
from tests.speech import snr_db


def narrow_nodes(model):
    graph = Graph.from_proto(model)
    return {node.name for node in graph.nodes if graph.types[node.outputs[0]][0] == np.float16 and node.op != "Cast"}


def band_snr_db(model, converted):
    return Reference.of(model, Feeder(model).probes()).error_of_graph(converted).band_snr_db


def all_in_half(model, *scopes):
    return half.retype(model, {n.outputs[0] for n in Graph.from_proto(model).nodes if n.name.startswith(scopes)})


def test_layers_and_caches_go_to_fp16_while_audio_logs_and_norms_do_not():
    model = small_model()
    converted = convert(model, "fp16")
    onnx.checker.check_model(converted, full_check=True)
    narrow, graph = narrow_nodes(converted), Graph.from_proto(converted)
    assert {"entry/Conv", "depthwise0/Conv", "depthwise0/Concat", "pointwise1/Conv", "exit/Conv"} <= narrow
    assert not [name for name in narrow if "Log" in name or "Norm" in name or name == "analysis/Conv"]
    for side in (graph.inputs, graph.outputs):
        assert [graph.types[name][0] for name in side] == ["f4", "f4", "f2", "f2"]
    assert Contract.of(converted).precision == "fp16" and Contract.of(model).precision == "fp32"
    found_db = band_snr_db(model, converted)
    assert 50 < found_db < 90
    assert f"{found_db:.1f} dB band SNR" in describe(converted)[0] and describe(converted)[2].endswith("analysis/Conv")


def in_numpy_fp16(converted, feed):
    graph, evaluator, outputs = Graph.from_proto(converted), ReferenceEvaluator(converted), []
    state = [np.zeros(graph.types[name][1], graph.types[name][0]) for name in graph.inputs[1:]]
    for hop in feed["audio"]:
        output, *state = evaluator.run(None, dict(zip(graph.inputs, [hop, *state], strict=True)))
        outputs.append(output)
    return {"audio_out": np.stack(outputs)}


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_rounded_graph_is_bit_for_bit_numpys_fp16():
    g = Builder()
    g.scope = "half"
    x = g.add("Div", g.add("Add", g.add("Mul", g.audio, g.audio), g.weights(1, HOP)), g.weights(1, HOP, gain=1e-3))
    g.scope = "rest"
    converted = all_in_half(g.finish(g.add("Neg", x)), "half")
    feed = {"audio": g.random.standard_normal((4, 1, 1, HOP)).astype("f4")}
    expected = in_numpy_fp16(converted, feed)["audio_out"]
    assert 0 < np.isinf(expected).sum() < expected.size / 2
    np.testing.assert_array_equal(Streamer(as_float32(converted, rounding=True)).run(feed)["audio_out"], expected)


def test_the_measured_error_is_that_of_numpys_fp16():
    model = small_model()
    converted = convert(model, "fp16")
    reference = Reference.of(model, {"speech": Feeder(model).probes(10)["speech"]})
    true = reference.error_of(lambda feed: in_numpy_fp16(converted, feed))
    assert reference.error_of_graph(converted).snr_db == pytest.approx(true.snr_db, abs=3)


@pytest.mark.parametrize("gain", [3e4, 1e-7])
def test_a_tensor_out_of_range_stays_fp32(gain):
    model = small_model(inner_gain=gain)
    assert band_snr_db(model, all_in_half(model, "depthwise0/Mul")) < LIMITS_DB["fp16"]
    converted = convert(model, "fp16")
    assert "pointwise0/Conv" not in narrow_nodes(converted) and "pointwise1/Conv" in narrow_nodes(converted)
    assert band_snr_db(model, converted) > 50


def test_an_overflow_that_ends_in_a_finite_value_is_seen():
    g = Builder()
    x = g.add("Mul", g.audio, np.float32(1000))
    g.scope = "square"
    x = g.add("Mul", x, x)
    g.scope = "rest"
    model = g.finish(g.add("Tanh", g.add("Mul", x, np.float32(1e-6))))
    assert band_snr_db(model, all_in_half(model, "square")) < 10


def test_cancellation_that_no_range_shows_is_found_by_its_error():
    g = Builder()
    x = g.add("Tanh", g.conv("first", g.audio, g.weights(16, 1, 1, 5)))
    x = g.add("Sub", g.add("Add", x, np.float32(1000)), np.float32(1000))
    for index in range(6):
        x = g.add("Tanh", g.conv(f"later{index}", x, g.weights(16, 16, 1, 1)))
    model = g.finish(g.conv("last", x, g.weights(1, 16, 1, 1)), rate=None)
    converted = convert(model, "fp16")
    assert "first/Add" not in narrow_nodes(converted) and "later4/Conv" in narrow_nodes(converted)
    assert band_snr_db(model, converted) >= LIMITS_DB["fp16"]


def long_sum(weights, op="MatMul"):
    """The product of each hop with `weights`, `[HOP, HOP]`, as one operator."""
    g = Builder()
    row = g.add("Tanh", g.add("Reshape", g.audio, [1, HOP]))
    g.scope = "sum"
    column = g.add("Reshape", row, [1, HOP, 1])
    operands = {
        "MatMul": (row, weights),
        "Gemm": (row, weights.T),
        "Conv": (column, weights.T[..., None]),
        "ConvTranspose": (column, weights[..., None]),
    }
    return g.finish(g.add("Neg", g.add(op, *operands[op], **{"transB": 1} if op == "Gemm" else {})))


@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Conv", "ConvTranspose"])
@pytest.mark.parametrize("cancelling", [0, 20])
def test_the_error_of_fp16_sums_is_that_of_rounding_after_every_term(op, cancelling):
    random = np.random.default_rng(0)
    weights = random.standard_normal((HOP, HOP)) + cancelling * np.repeat([[1], [-1]], HOP // 2, 0)
    weights, hops = weights.astype("f2"), random.uniform(0.8, 1, (20, 1, 1, HOP)).astype("f4")
    rows = np.tanh(hops.reshape(-1, HOP)).astype("f2")
    exact, total = rows.astype(float) @ weights.astype(float), np.zeros((len(rows), HOP), "f2")
    for term in range(HOP):
        total = (total + rows[:, term, None].astype(float) * weights[term]).astype("f2")
    model, seen = all_in_half(long_sum(weights.astype("f4"), op), "sum/" + op), []
    Streamer(as_float32(with_fp16_sums(model), rounding=True), ["sum/" + op]).run({"audio": hops}, seen.extend)
    assert snr_db(exact, np.reshape(seen, exact.shape)) == pytest.approx(snr_db(exact, total.astype(float)), abs=2)


def test_a_layer_that_only_fp32_sums_can_serve_stays_fp32():
    g = Builder()
    x = g.add("Sigmoid", g.conv("first", g.audio, g.weights(1, 1, 1, 1)))
    x = g.add("Expand", x, [1, 256, 1, HOP])
    weights = np.repeat(np.float32([64, -64]), 128).reshape(1, 256, 1, 1)
    weights[0, -1] = -63
    model = g.finish(g.add("Round", g.add("Mul", g.add("Abs", g.conv("sum", x, weights)), np.float32(999))), rate=None)
    assert band_snr_db(model, all_in_half(model, "sum/Conv")) > LIMITS_DB["fp16"]
    converted = convert(model, "fp16")
    assert "sum/Conv" not in narrow_nodes(converted)
    assert describe(converted)[-1].startswith("if a GPU also sums in FP16")


def test_a_running_total_stays_fp32_however_small_it_was_on_the_probes():
    g = Builder()
    x = g.add("Tanh", g.conv("first", g.audio, g.weights(4, 1, 1, 1)))
    x = g.add("Tanh", g.conv("second", x, g.weights(4, 4, 1, 1)))
    old, new = g.state(4, HOP)
    g.scope = "total"
    g.rename({g.add("Add", old, g.add("Mul", x, np.float32(0.1))): new})
    converted = convert(g.finish(g.conv("last", g.add("Sin", new), g.weights(1, 4, 1, 1)), rate=None), "fp16")
    assert "total/Add" not in narrow_nodes(converted)
    assert Graph.from_proto(converted).types[old][0] == np.float32 and "second/Conv" in narrow_nodes(converted)


def test_an_error_past_the_limit_fails_the_export(monkeypatch):
    monkeypatch.setitem(LIMITS_DB, "fp16", 200)
    with pytest.raises(BweError, match=r"too far from FP32 .*limit is 200 dB.*use fp32"):
        convert(small_model(), "fp16")


def test_only_an_fp32_step_graph_is_converted():
    model = small_model()
    converted = convert(model, "fp16")
    assert convert(converted, "fp16") is converted and convert(model, "fp32") is model and describe(model) == []
    with pytest.raises(BweError, match="fp16 already"):
        convert(converted, "int8")
    with pytest.raises(BweError, match="unknown precision"):
        convert(model, "bf16")
