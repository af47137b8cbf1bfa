"""Every stored format, as an earlier commit wrote it, still opens whole. README.md says where the files come from."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from safetensors.numpy import load_file

import bwe
from bwe.calibration import conversion
from bwe.calibration.record import Calibration
from bwe.cli import bench, evaluate, run, train
from bwe.contract import Contract
from bwe.graph import report
from bwe.runtime.side_info import SideInfo
from bwe.store.checkpoint import open_checkpoint
from tests.speech import snr_db, speech, write_corpus

STORED = Path(__file__).parent
EXPECTED = dict(np.load(STORED / "expected.npz"))
SMALL = ["--model", str(STORED / "small.fp32.onnx"), "--backend", "onnx"]
RUN_SETTINGS = [
    *("data.batch_size=2", "data.crop_seconds=0.2", "data.crops_per_segment=24", "adversarial.steps=0"),
    *("model.channels=2", "model.hidden_channels=2", "model.blocks=1", "model.heads=1", "model.window_frames=4"),
]


def test_a_checkpoint_gives_the_same_sound():
    with bwe.load(STORED / "guided.safetensors", backend="onnx") as model:
        found = model.extend(EXPECTED["audio"], side_info=np.int32([0, 7, 14]))
    assert snr_db(EXPECTED["checkpoint"], found) > 70


def test_a_run_goes_on_from_its_last_checkpoint(tmp_path):
    last = Path(shutil.copy(STORED / "last.safetensors", tmp_path))
    before = open_checkpoint(last)
    state = before.tensors(training=True)
    assert len(before.tensors()) + len(state) == len(load_file(last)) == 130
    settings = (word for change in (*RUN_SETTINGS, "pretrain.steps=3") for word in ("--set", change))
    corpus = write_corpus(tmp_path / "speech")
    assert train.main([str(corpus), "--recipe", "streamwsr_paper", "-o", str(tmp_path), *settings]) == 0
    after = open_checkpoint(last)
    assert after.run["steps"] == {"pretrain": 3, "adversarial": 0}
    assert after.weights != before.weights and after.tensors(training=True).keys() >= state.keys()


@pytest.mark.parametrize("backend", ["onnx", "native"])
@pytest.mark.parametrize("kind", ["fp32", "int8"])
def test_a_step_graph_gives_the_same_sound(kind, backend):
    with bwe.load(STORED / f"small.{kind}.onnx", backend=backend) as model:
        assert (model.input_rate, model.output_rate, model.hop_samples, model.delay_samples) == (16000, 32000, 160, 2)
        assert snr_db(EXPECTED[kind], model.extend(EXPECTED["audio"])) > 80


def test_a_first_version_contract_gains_what_the_name_side_info_implied():
    stored = Contract.from_json((STORED / "guided.contract.json").read_text())
    with bwe.load(STORED / "guided.safetensors", backend="onnx") as model:
        assert stored == model.contract and stored.inputs["side_info"].lost == -1


def test_the_reports_inside_a_step_graph():
    graph = onnx.load(STORED / "small.int8.onnx")
    assert Contract.of(graph).precision == "int8"
    lines = "\n".join([*report.describe(graph), *conversion.describe(graph)])
    for fact in ("field: 10 steps", "over 18 hops", "47.7 dB SNR", "30.0 dB band SNR", "17%", "FP32: Conv2"):
        assert fact in lines


def with_defaults(calibration):
    """The file's fields, and those that later versions added."""
    fields = json.loads(calibration.read_text())
    return {"rounded": [], **fields, "layers": [{"bounded": False, **layer} for layer in fields["layers"]]}


def test_a_calibration_gives_the_same_int8_graph(tmp_path):
    path = STORED / "small.calibration.json"
    assert with_defaults(path) == {"version": 1, **asdict(Calibration.load(path))}
    onnx.save(
        conversion.convert(onnx.load(STORED / "small.fp32.onnx"), "int8", calibration=path), tmp_path / "new.onnx"
    )
    with bwe.load(tmp_path / "new.onnx", backend="onnx") as model:
        assert snr_db(EXPECTED["int8"], model.extend(EXPECTED["audio"])) > 80


@pytest.mark.parametrize(("stem", "rounded", "bounded"), [("small", 0, 0), ("rounded", 6, 0), ("bounded", 0, 34)])
def test_a_calibration_keeps_every_field_and_is_saved_at_the_third_version(stem, rounded, bounded, tmp_path):
    path = STORED / f"{stem}.calibration.json"
    Calibration.load(path).save(tmp_path / path.name)
    new = json.loads((tmp_path / path.name).read_text())
    assert new == with_defaults(path) | {"version": 3}
    assert (len(new["rounded"]), sum(layer["bounded"] for layer in new["layers"])) == (rounded, bounded)


def test_side_information_has_every_code_and_fits_its_checkpoint():
    codes = SideInfo.read(STORED / "call.side").codes_for(open_checkpoint(STORED / "guided.safetensors").weights)
    assert codes.tolist() == [7 * hop % 16 for hop in range(101)]


def paths(value, path=""):
    """Where each value in a JSON document is."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in paths(item, f"{path}.{key}")}
    return {found for item in value for found in paths(item, f"{path}[]")} if isinstance(value, list) else {path}


def assert_reads_alike(name, folder, gone=frozenset()):
    """A script that reads the stored report finds the same fields in today's, or a new version without `gone`."""
    old, new = (json.loads((place / name).read_text()) for place in (STORED, folder))
    assert new["version"] == old["version"] + bool(gone) and paths(old) - paths(new) == gone


def test_a_benchmark_report_serves_as_a_baseline(tmp_path):
    options = ["--seconds", "0.05", "--baseline", str(STORED / "bench.json"), "--report", str(tmp_path / "bench.json")]
    assert bench.main([*SMALL, *options, "--tolerance", "1e6"]) == 0
    assert_reads_alike("bench.json", tmp_path)


def test_a_run_report_keeps_its_fields(tmp_path):
    soundfile.write(tmp_path / "call.wav", speech(16000, 1), 16000)
    files = [tmp_path / "call.wav", "-o", tmp_path / "wide.wav", "--report", tmp_path / "run.json"]
    assert run.main([*SMALL, *map(str, files)]) == 0
    assert_reads_alike("run.json", tmp_path, gone={".files[].bandwidth_hz"})


def test_an_evaluation_report_keeps_its_fields(tmp_path):
    files = [write_corpus(tmp_path / "speech"), "--report", tmp_path / "eval.json"]
    assert evaluate.main([*map(str, files), *SMALL, "--metrics", "lsd", "--codecs", "clean"]) == 0
    assert_reads_alike("eval.json", tmp_path)
