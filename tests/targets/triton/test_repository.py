"""The repository, and its script under a stand-in for Triton."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import bwe
from bwe.cli.export import main
from bwe.contract import Contract
from bwe.runtime.model import Model
from bwe.runtime.onnx import OnnxBackend
from bwe.targets.triton import write_repository
from tests.export.graphs import Builder
from tests.runtime.gpu_double import Gpu
from tests.targets.triton.backend_double import START, Instance, read_config
from tests.targets.triton.graphs import ODD, mixer, mixer_hop


def solo():
    return Model(OnnxBackend(mixer().SerializeToString())).stream()


def assert_same(answer, expected):
    assert answer.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(answer[name].ravel(), values.ravel(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("backend", "streams"), [("native", 1), ("onnx", 1), ("onnx", 5), ("tensorrt", 5)])
def test_calls_that_share_and_reuse_slots_equal_their_solo_runs(backend, streams, tmp_path, monkeypatch):
    if backend == "tensorrt":
        Gpu(monkeypatch)
    instance = Instance(write_repository(mixer(streams), tmp_path, backend, 5).folder, monkeypatch)
    assert instance.script.model.backend == backend
    rng, calls, starts = np.random.default_rng(0), {}, 0
    for _ in range(60):
        requests, expected = {}, {}
        for slot in rng.choice(5, rng.integers(1, 6), replace=False).tolist():
            # The last call may have ended or timed out; the script is told of neither.
            if start := slot not in calls or rng.random() < 0.15:
                calls[slot], starts = solo(), starts + 1
            inputs, parameters = mixer_hop(rng), {"traceparent": "not ours"}
            if rng.random() < 0.1:
                inputs["added_db"] = rng.uniform(-9, 9, (1, 1)).astype("f4")
            controls = {"added_db": -2.5, "offset": 3} if rng.random() < 0.1 else {}
            requests[slot] = inputs, START * start, parameters | controls
            given = controls | {name: array[0] for name, array in inputs.items()}
            expected[slot] = calls[slot].step(given | {"audio": inputs["audio"]})
        for slot, answer in instance.execute(requests).items():
            assert_same(answer, expected[slot])
    assert starts > 20
    instance.script.finalize()


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ({"audio": np.full((1, 2, 8), np.nan, "f4")}, {"added_db": 5}, "audio holds NaN"),
        ({"side_info": np.array([[16]], "i4")}, {}, "side_info is from 0 to 15"),
        ({}, {"added_db": 21}, "from -100 to 20"),
        ({}, {"added_db": "loud"}, "must be a number that float32 holds, not 'loud'"),
        ({}, {"offset": 0.5}, "must be a number that int32 holds"),
        ({}, {"offset": 2**40}, "must be a number that int32 holds"),
    ],
)
def test_bad_input_fails_its_own_request_and_changes_no_call(inputs, parameters, message, tmp_path, monkeypatch):
    instance = Instance(write_repository(mixer(), tmp_path, "onnx", 5).folder, monkeypatch)
    rng, calls = np.random.default_rng(0), [solo() for _ in range(5)]
    for turn in range(3):
        requests = {slot: (mixer_hop(rng), START * (turn == 0), {}) for slot in range(5)}
        bad = [1, 4] if turn == 1 else []
        requests |= {slot: (mixer_hop(rng) | inputs, 0, parameters) for slot in bad}
        for slot, answer in instance.execute(requests).items():
            if slot in bad:
                assert message in answer
            else:
                assert_same(answer, calls[slot].step(requests[slot][0]))


def test_the_configuration_gives_the_signals_and_the_contract(tmp_path):
    config = read_config(write_repository(mixer(), tmp_path).folder)
    assert [tuple(tensor.values()) for tensor in config["input"] + config["output"]] == [
        ("audio", "TYPE_FP32", [2, 8], False),
        ("side_info", "TYPE_INT32", [1], False),
        ("added_db", "TYPE_FP32", [1], True),
        ("offset", "TYPE_INT32", [1], True),
        ("audio_out", "TYPE_FP32", [2, 8], False),
        (ODD, "TYPE_FP32", [1], False),
    ]
    assert Contract.from_json(config["parameters"]["bwe.stream"]["string_value"]) == Contract.of(mixer())
    assert config["max_batch_size"] == 64
    assert write_repository(mixer(3), tmp_path).slots == 3


def test_another_strategy_is_refused_as_it_would_mix_calls_up(tmp_path, monkeypatch):
    config = write_repository(mixer(), tmp_path).folder / "config.pbtxt"
    config.write_text(config.read_text().replace("direct {}", "oldest {}"))
    with pytest.raises(RuntimeError, match="only with sequence_batching"):
        Instance(config.parent, monkeypatch)


@pytest.mark.parametrize(("name", "folder"), [("my $(model); v1.2", "my_model_v1_2"), ("..", "model"), ("声", "model")])
def test_any_name_gives_a_plain_folder(name, folder, tmp_path):
    assert write_repository(mixer(name=name), tmp_path).folder == tmp_path / folder


def test_nothing_but_the_same_model_is_replaced(tmp_path):
    folder = write_repository(mixer(name="a b"), tmp_path).folder
    assert read_config(write_repository(mixer(name="a b"), tmp_path, slots=7).folder)["max_batch_size"] == 7
    with pytest.raises(bwe.BweError, match="holds another model"):
        write_repository(mixer(name="a+b"), tmp_path)
    (folder / "config.pbtxt").write_text("mine")
    with pytest.raises(bwe.BweError, match="not written by bwe-export"):
        write_repository(mixer(name="a b"), tmp_path)
    assert (folder / "config.pbtxt").read_text() == "mine"


@pytest.mark.parametrize(
    ("streams", "slots", "message"), [(1, 0, "from 1 to 1024"), (1, 1025, "from 1 to 1024"), (3, 4, "for 3 streams")]
)
def test_impossible_slots_are_refused_before_anything_is_written(streams, slots, message, tmp_path):
    with pytest.raises(bwe.BweError, match=message):
        write_repository(mixer(streams), tmp_path, slots=slots)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "options", "streams", "slots"),
    [
        ("offline", [], 1, 64),
        ("offline", ["--streams", "1"], 1, 1),
        ("offline", ["--streams", "3", "--backend", "native"], 1, 3),
        ("offline", ["--streams", "3", "--backend", "tensorrt"], 3, 3),
        ("offline", ["--backend", "onnx"], 64, 64),
        ("one", ["--streams", "3", "--backend", "tensorrt"], 1, 3),
        ("five", [], 5, 5),
        ("five", ["--streams", "3"], None, None),
        ("offline", ["--streams", "1025"], None, None),
    ],
)
def test_the_command_exports_the_streams_that_the_backend_batches(file, options, streams, slots, tmp_path, capsys):
    b = Builder()
    offline = b.model(b.Conv(b.input("x", "batch", 1, "time"), b.weights(1, 1, 5), pads=[4, 0]))
    onnx.save({"offline": offline, "one": mixer(), "five": mixer(5)}[file], model := tmp_path / "in.onnx")
    status = main(["--model", str(model), "--target", "triton", "--name", "it", "-o", str(tmp_path / "out"), *options])
    if slots is None:
        assert status == 1 and not (tmp_path / "out").exists()
        return
    assert status == 0 and f"Triton model it, for {slots} calls" in capsys.readouterr().out
    assert read_config(tmp_path / "out/it")["max_batch_size"] == slots
    assert Contract.of(onnx.load(tmp_path / "out/it/1/step.onnx")).streams == streams
