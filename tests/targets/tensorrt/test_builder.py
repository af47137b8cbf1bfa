import numpy as np
import onnx
import pytest
import tensorrt_rtx

from bwe.calibration.conversion import convert
from bwe.calibration.layers import find_layers, quantize
from bwe.cli.export import main
from bwe.errors import BweError
from bwe.graph.editable import Graph
from bwe.runtime.cuda import NoGpuError
from bwe.runtime.tensorrt import Messages
from bwe.targets.tensorrt import build_engine
from bwe.targets.tensorrt.lint import lint
from tests.calibration.graphs import HOP, Builder, small_model
from tests.runtime.gpu_double import Gpu, remove_gpu

MODEL = small_model()


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.fixture(autouse=True)
def no_real_gpu(monkeypatch):
    remove_gpu(monkeypatch)


def test_an_fp16_engine_has_fp16_layers_fewer_than_the_plain_one_and_says_it_was_not_run():
    graph = convert(MODEL, "fp16")
    engine, plain = (build_engine(graph, "rtx", compute_capabilities=["8.6"], optimize=x) for x in (True, False))
    assert any("Half" in layer for layer in engine.layers) and len(engine.layers) < len(plain.layers)
    assert engine.error is None and engine.describe()[-1].startswith("the engine was not run: no NVIDIA GPU")


def test_an_fp16_layer_can_feed_a_recurrence_of_several_steps():
    g = Builder()
    x = g.add("Reshape", g.add("Tanh", g.conv("first", g.audio, g.weights(1, 1, 1, 1))), [1, 4, 40])
    x = g.add("Reshape", g.add("Relu", g.add("MatMul", x, g.weights(40, 40))), [4, 1, 40])
    graph = convert(
        g.finish(g.add("GRU", x, g.weights(1, 120, 40), g.weights(1, 120, 40), hidden_size=40), None), "fp16"
    )
    assert any("Half" in layer for layer in build_engine(graph, "rtx").layers)


def test_a_compiler_failure_on_the_rewritten_graph_falls_back_to_the_plain_one(monkeypatch, caplog):
    plain, real = build_engine(MODEL, "rtx", optimize=False), tensorrt_rtx.Builder.build_serialized_network
    outcomes = iter([None, real, None, None])

    def build(*arguments):
        return (outcome := next(outcomes)) and outcome(*arguments)

    monkeypatch.setattr(tensorrt_rtx.Builder, "build_serialized_network", build)
    assert len(build_engine(MODEL, "rtx").layers) == len(plain.layers) and "trying again" in caplog.text
    with pytest.raises(BweError, match="could not build the engine"):
        build_engine(MODEL, "rtx")


def test_an_error_that_the_parser_only_logged_does_not_hide_the_cause(monkeypatch):
    logger, real = Messages.of(tensorrt_rtx).logger, tensorrt_rtx.OnnxParser.parse

    def parse(*arguments):
        logger.log(logger.ERROR, "a harmless complaint")
        return real(*arguments)

    monkeypatch.setattr(tensorrt_rtx.OnnxParser, "parse", parse)
    monkeypatch.setattr(
        tensorrt_rtx.Builder, "build_serialized_network", lambda *_: logger.log(logger.ERROR, "no room")
    )
    with pytest.raises(BweError, match="no room"):
        build_engine(MODEL, "rtx", optimize=False)


def test_int8_layers_are_int8_in_the_engine():
    layers = find_layers(Graph.from_proto(MODEL))[1:]
    engine = build_engine(quantize(MODEL, dict.fromkeys(layers, 4.0)), "rtx")
    assert len(engine.int8_layers) == engine.quantized == len(layers) == 4
    assert all(any(f"ONNX Layer: {layer.name}]" in line for line in engine.int8_layers) for layer in layers)
    assert not build_engine(MODEL, "rtx", optimize=False).int8_layers


def test_with_a_gpu_the_engine_is_streamed_against_fp32(gpu):
    engine = build_engine(convert(MODEL, "fp16"), "rtx", reference=MODEL)
    assert 50 < engine.error.band_snr_db < 90 and "over 1000 hops" in engine.describe()[-1]
    assert gpu.driver.calls["engine graph launch"] >= 1000 and gpu.driver.leaks == 0


def test_an_engine_that_computes_something_else_is_not_written(gpu, tmp_path, capsys):
    gpu.plan(MODEL, behaves_like=small_model(seed=1))
    onnx.save(MODEL, tmp_path / "copied.onnx")
    assert main(["--model", str(tmp_path / "copied.onnx"), "--target", "rtx", "-o", str(tmp_path)]) == 1
    assert "wrong on this GPU" in capsys.readouterr().err and not list(tmp_path.glob("*.plan"))


def test_a_plan_that_does_not_load_is_an_error_only_on_a_gpu_that_it_is_for(gpu):
    gpu.rejects_plans = True
    assert "not for this GPU" in build_engine(MODEL, compute_capabilities=["7.5", "12.0"]).describe()[-1]
    with pytest.raises(BweError, match="cannot load this plan"):
        build_engine(MODEL, compute_capabilities=["8.9"])


def test_impossible_targets_are_refused_with_the_way_out(gpu, monkeypatch):
    with pytest.raises(BweError, match=r"no compute capability 8\.7, only .*8\.9.*--target tensorrt"):
        build_engine(MODEL, compute_capabilities=["8.7"])
    with pytest.raises(BweError, match="only --target rtx"):
        build_engine(MODEL, "tensorrt", compute_capabilities=["8.9"])
    remove_gpu(monkeypatch)
    with pytest.raises(NoGpuError, match="--target rtx needs none"):
        build_engine(MODEL, "tensorrt")


def test_an_operator_that_tensorrt_lacks_is_named():
    g = Builder()
    g.scope = "odd"
    model = g.finish(g.add("Expand", g.add("Det", g.add("Reshape", g.audio, [HOP, 1, 1])), [HOP]))
    with pytest.raises(BweError, match="cannot take Det node odd/Det"):
        build_engine(model, "rtx")


def test_what_only_the_rtx_builder_takes_is_reported():
    newer = onnx.version_converter.convert_version(MODEL, 21)
    assert "will not build on TensorRT 10.3: opset 21 is outside 9 to 20" in build_engine(newer, "rtx").describe()


def through_qdq(g, scale, zero):
    return g.add("DequantizeLinear", g.add("QuantizeLinear", g.audio, scale, zero, axis=3), scale, zero, axis=3)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda g: g.add("Det", g.add("Reshape", g.audio, [HOP, 1, 1])), "not supported"),
        (lambda g: g.add("Pow", g.audio, np.int64(2)), "differ in type"),
        (lambda g: g.add("MaxPool", g.audio, kernel_shape=[1, 2], dilations=[1, 2], pads=[0, 2, 0, 0]), "dilations"),
        (lambda g: g.add("ScatterND", g.audio, np.zeros((1, 1), int), g.audio, reduction="none"), "reduction"),
        (lambda g: g.add("Cast", g.add("Cast", g.audio, to=11), to=1), "float64"),
        (lambda g: through_qdq(g, np.float32(1), np.uint8(0)), "int8 zero"),
        (lambda g: through_qdq(g, np.float32(1), np.int8(3)), "int8 zero"),
        (lambda g: through_qdq(g, np.float32(0), np.int8(0)), "positive"),
        (lambda g: through_qdq(g, np.ones(HOP, "f4"), np.zeros(HOP, "i1")), "single scale"),
        (lambda g: g.add("CumSum", g.audio, g.add("Neg", np.int32(1))), "constants"),
    ],
)
def test_lint_finds_what_the_old_parser_refuses(body, problem):
    g = Builder()
    assert any(problem in line for line in lint(g.finish(body(g))))
    assert lint(MODEL) == []
