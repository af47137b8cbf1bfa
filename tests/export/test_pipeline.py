"""Bundled models and other people's graphs, from name or file to step graph."""

import onnx
import pytest

from bwe import BweError
from bwe.export import pipeline
from bwe.export.passes import finish
from bwe.export.reading import read_model
from bwe.store import sources
from bwe.targets.tensorrt import build_engine
from tests.export.graphs import Builder, assert_streams, contract
from tests.speech import SHARED, needs_shared

QUICK = ("ubgan_guided", "ubgan_guided_encoder", "streamwsr_2k")
OUTSIDE = ("deepfilternet3-enc", "steerable-nafx-2_blocks-libtorch-dynamic", "steerable-nafx-libtorch-dynamic")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in sources.BUNDLED]
)
def test_bundled_models_stream(name):
    step = pipeline.step_graph(name)
    onnx.checker.check_model(step, full_check=True)
    assert contract(step)["name"] == name
    assert contract(step)["weights"] == sources.find(name).weights
    assert_streams(read_model(name), step, hops=200 if name.startswith("streamwsr") else 60)


def test_a_hop_and_streams_show_in_the_name():
    step = pipeline.step_graph("ubgan_blind", hop=960, streams=2, optimize=False)
    assert contract(step)["name"] == "ubgan_blind_hop960_streams2"
    assert {value.type.tensor_type.shape.dim[0].dim_value for value in (*step.graph.input, *step.graph.output)} == {2}
    assert_streams(read_model("ubgan_blind"), step, hops=20)


@needs_shared
@pytest.mark.parametrize("hop", [pytest.param(1, marks=pytest.mark.full), pytest.param(4, marks=pytest.mark.full), 64])
@pytest.mark.parametrize("name", OUTSIDE)
def test_outside_models_stream_and_build_an_engine(name, hop):
    path = SHARED / "outside-models" / f"{name}.onnx"
    step = pipeline.step_graph(path, hop=hop)
    assert_streams(onnx.load(path), step, hops=256 // hop)
    assert build_engine(step, "rtx").layers


def small_model():
    b = Builder()
    y = b.Conv(b.input("x", 1, 1, "time"), b.weights(1, 1, 9), b.weights(1), strides=[2])
    return b.model(b.ConvTranspose(y, b.weights(1, 1, 6), strides=[3]))


def test_rates_follow_from_the_input_rate():
    described = contract(pipeline.export_stream(small_model(), input_rate=16000))
    assert [signal["rate"] for side in ("inputs", "outputs") for signal in described[side].values()] == [16000, 24000]


def test_a_step_graph_is_taken_as_it_is(tmp_path):
    step, path = pipeline.export_stream(small_model(), 4), tmp_path / "step.onnx"
    onnx.save(step, path)
    assert pipeline.step_graph(path, hop=4) == step
    with pytest.raises(BweError, match="already has state"):
        pipeline.step_graph(path, hop=8)


@pytest.mark.parametrize(
    "options", [{"hop": 0}, {"hop": 2.0}, {"hop": 10**9}, {"streams": 0}, {"attention_window": -1}, {"input_rate": 0}]
)
def test_sizes_out_of_range(options):
    with pytest.raises(BweError, match="must be a whole number from 1 to"):
        pipeline.export_stream(small_model(), **options)


@pytest.mark.parametrize("model", ["ubgan_blind", small_model()], ids=["ours", "theirs"])
def test_too_many_steps_in_one_call_are_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", None)
    with pytest.raises(BweError, match="524288 at most, not 64000 x 1024; use a shorter hop, or 8 streams"):
        pipeline.export_stream(model, 64000, streams=1024)


def test_running_out_of_memory_is_one_message(monkeypatch):
    monkeypatch.setattr(pipeline, "check", lambda *arguments: bytes(1 << 60))
    with pytest.raises(BweError, match="not enough memory"):
        pipeline.export_stream(small_model())


def test_a_batch_that_fails_the_check_is_reported_though_copies_pass_it(monkeypatch, caplog):
    b = Builder()
    model = b.model(b.Conv(b.input("x", "batch", 1, "time"), b.weights(1, 1, 3), pads=[2, 0]))
    pipeline.export_stream(model, 4, streams=2)
    assert not caplog.text

    def faulty(graph, optimize):
        if len(convolutions := [node for node in graph.nodes if node.op == "Conv"]) == 1:
            convolutions[0].inputs[1] = graph.operand(2 * graph.constants[convolutions[0].inputs[1]])
        return finish(graph, optimize)

    monkeypatch.setattr(pipeline, "finish", faulty)
    assert_streams(model, pipeline.export_stream(model, 4, streams=2), hops=8)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "failed the self-check" in record.message and "not 90" in record.message


def test_the_check_catches_a_cache_that_is_off_by_one_step(monkeypatch):
    def faulty(graph, optimize):
        graph.histories()[0].step -= 1
        return finish(graph, optimize)

    monkeypatch.setattr(pipeline, "finish", faulty)
    with pytest.raises(BweError, match=r"node 'Conv0'.*not 90"):
        pipeline.export_stream(small_model())
