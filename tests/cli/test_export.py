"""bwe-export."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.json import load_json

import bwe
from bwe.calibration.sensitivity import calibrate
from bwe.cli.export import main
from bwe.runtime.tensorrt import NoTensorRTError, plan_contract
from bwe.targets import tensorrt
from tests.calibration.graphs import small_model, write_recordings
from tests.export.graphs import Builder, contract
from tests.runtime.graphs import noise
from tests.speech import snr_db


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    y = b.Tanh(b.Conv(b.input("x", 1, 1, "time"), b.weights(4, 1, 5), b.weights(4), pads=[2, 2]))
    onnx.save(b.model(b.Conv(y, b.weights(1, 4, 3), dilations=[4], pads=[8, 0], name="y")), "my model.onnx")
    return ["--model", "my model.onnx", "--hop", "16"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_it_prints_what_it_found(theirs, tmp_path, capsys):
    assert main([*theirs, "--input-rate", "8000", "--target", "onnx"]) == 0
    assert capsys.readouterr().out.splitlines()[:4] == [
        "hop: 16 steps (2 ms) of 'x'",
        "delay: 2 steps (0.25 ms) of 'y:0'",
        "receptive field: 13 steps (1.625 ms)",
        "state: 148 bytes in 3 tensors",
    ]
    assert names(tmp_path) == ["my model.fp32.onnx", "my model.onnx"]


def test_by_default_it_builds_an_engine(theirs, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert main([*theirs, "--precision", "fp16", "-o", "new/folder"]) == 0
    assert names(tmp_path / "new/folder") == ["my model.fp16.onnx", "my model.fp16.plan"]
    assert plan_contract(tmp_path / "new/folder/my model.fp16.plan").precision == "fp16"


def test_no_tensorrt_fails_only_when_an_engine_was_asked_for(theirs, monkeypatch, capsys):
    def missing(*args, **options):
        raise NoTensorRTError("install it")

    monkeypatch.setattr(tensorrt, "build_engine", missing)
    assert main(theirs) == 0
    assert "no engine was built: install it" in capsys.readouterr().out
    assert main([*theirs, "--target", "rtx"]) == 1


def test_a_step_graph_goes_on_to_c(theirs, tmp_path):
    assert main([*theirs, "--target", "onnx"]) == 0
    before = (tmp_path / "my model.fp32.onnx").read_bytes()
    assert main(["--model", "my model.fp32.onnx", "--target", "c"]) == 0
    assert (tmp_path / "CMakeLists.txt").exists()
    assert (tmp_path / "my model.fp32.onnx").read_bytes() == before


def test_a_recorded_name_cannot_choose_the_folder(theirs, tmp_path):
    main([*theirs, "--target", "onnx"])
    step = onnx.load("my model.fp32.onnx")
    step.metadata_props[0].value = step.metadata_props[0].value.replace("my model", "../other")
    onnx.save(step, "renamed.onnx")
    assert main(["--model", "renamed.onnx", "--target", "onnx", "-o", "out"]) == 0
    assert [contract(onnx.load(path))["name"] for path in (tmp_path / "out").iterdir()] == ["../other"]


def save_scaled(path, gain):
    Path(path).parent.mkdir(exist_ok=True)
    b = Builder()
    onnx.save(b.model(b.Conv(b.input("x", 1, 1, "time"), np.full((1, 1, 3), gain, "f4"), pads=[2, 0])), path)
    return ["--model", path, "--hop", "4", "-o", "out"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_name_reaches_the_files_the_contract_and_the_symbols(theirs, tmp_path):
    assert main([*theirs, "--target", "c", "--name", "Voice 2"]) == 0
    assert contract(onnx.load("Voice 2.fp32.onnx"))["name"] == "Voice 2"
    assert "bwe_voice_2_step" in Path("bwe_voice_2/include/bwe_voice_2.h").read_text()
    assert main(["--model", "Voice 2.fp32.onnx", "--target", "rtx", "--name", "third"]) == 0
    assert plan_contract(tmp_path / "third.fp32.plan").name == "third"
    with pytest.raises(SystemExit, match="2"):
        main([*theirs, "--name", "../up"])


def test_names_with_no_ascii_letters_get_c_folders_of_their_own(theirs, tmp_path):
    for gain, name in enumerate(["模型.onnx", "модель.onnx"], 2):
        assert main([*save_scaled(name, gain), "--target", "c"]) == 0
    folders = [include.parent for include in tmp_path.glob("out/bwe_model_*/include")]
    assert len(folders) == 2 and all((folder / "include" / f"{folder.name}.h").is_file() for folder in folders)


@pytest.mark.parametrize(
    ("second", "options"),
    [("b/net.onnx", ["--target", "onnx"]), ("b/net.onnx", ["--precision", "fp16"]), ("a/Net!.onnx", [])],
    ids=["the step graph", "the C folder", "the C folder, under another name"],
)
def test_another_models_files_are_never_replaced(theirs, tmp_path, capsys, second, options):
    assert main([*save_scaled("a/net.onnx", 2), "--target", "c"]) == 0
    before, command = contents(tmp_path / "out"), [*save_scaled(second, 3), "--target", "c", *options]
    assert main(command) == 1
    assert "holds another model; give this one a --name" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before
    assert main([*command, "--name", "other"]) == 0


def test_a_model_replaces_its_own_files_when_retrained_moved_or_converted(theirs, tmp_path):
    for path, gain in (("a/net.onnx", 2), ("a/net.onnx", 3), ("b/net.onnx", 3)):
        assert main([*save_scaled(path, gain), "--target", "c"]) == 0
        assert np.full(3, gain, "f4").tobytes() in Path("out/net.fp32.onnx").read_bytes()
    assert main(["--model", "out/net.fp32.onnx", "--precision", "fp16", "--target", "c", "-o", "out"]) == 0
    Path("out/net.fp32.onnx").write_text("damaged")
    assert main([*save_scaled("b/net.onnx", 3), "--target", "onnx"]) == 0


def test_step_graphs_of_two_runs_are_told_apart(theirs):
    for gain, run in enumerate("ab", 2):
        assert main([*save_scaled(f"{run}/net.onnx", gain), "--target", "onnx", "-o", run]) == 0
    assert [main(["--model", f"{run}/net.fp32.onnx", "--target", "onnx"]) for run in "aab"] == [0, 0, 1]


def test_a_lone_plan_and_an_offline_graph_are_kept_too(theirs, tmp_path):
    for weights in "ab":
        onnx.save(small_model(weights=weights * 64), f"{weights}.onnx")
    assert main(["--model", "a.onnx", "--target", "rtx"]) == 0
    Path("small.fp32.onnx").unlink()
    assert main(["--model", "b.onnx", "--target", "rtx"]) == 1
    shutil.copy("my model.onnx", "my model.fp32.onnx")
    assert main([*theirs, "--target", "onnx"]) == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_polygraphy_passes_the_graph_and_fails_another(theirs, tmp_path, capsys, precision):
    onnx.save(small_model(), "given.onnx")
    options = ["--target", "onnx", "--precision", precision, "--calibration-data", str(write_recordings(tmp_path))]
    assert main(["--model", "given.onnx", *options, "--polygraphy"]) == 0
    command = shlex.split(capsys.readouterr().out.partition("to check it: ")[2])
    command[0] = Path(sys.executable).with_name("polygraphy")
    hops = load_json(f"small.{precision}.inputs.json")
    assert len(hops) == 4 and all(values.all() for hop in hops for name, values in hop.items() if name != "audio")
    assert subprocess.run(command, capture_output=True).returncode == 0
    if precision == "fp32":
        onnx.save(small_model(seed=1), "small.fp32.onnx")
        assert b"Mismatched outputs" in subprocess.run(command, capture_output=True).stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "absent.onnx"], "neither a file nor a bundled model"),
        (["--model", "empty.onnx"], "not an ONNX file"),
        (["--model", "text.onnx"], "not an ONNX file"),
        (["--model", "ubgan_blind", "--hop", "100"], "multiple of"),
        (["--model", "my model.onnx", "--streams", "0"], "from 1 to"),
        (["--model", "my model.onnx", "--time-axis", "audio=2"], "no input 'audio'"),
        (["--model", "my model.onnx", "--precision", "int8"], "--calibration-data"),
        (["--model", "my model.onnx", "-o", "text.onnx"], "takes a folder"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(theirs, tmp_path, capsys, arguments, words):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "text.onnx").write_text("not a graph at all")
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert names(tmp_path) == ["empty.onnx", "my model.onnx", "text.onnx"]


def test_models_and_rates_become_one_graph_in_the_order_given(theirs, step_file, capsys):
    models = [*theirs[:2], "--model", step_file().name, "--target", "onnx"]
    rates = ["--input-rate", "8000", "--output-rate", "48000"]
    assert main([*models, *rates, "--hop", "160"]) == 0
    assert "hop: 160 steps (20 ms) of 'audio'" in capsys.readouterr().out
    assert main([*theirs, *rates[:2], "--target", "onnx"]) == 0
    whole = bwe.load("my model+repeater_8000to48000_hop160.fp32.onnx", "onnx")
    loaded = bwe.load(["my model.fp32.onnx", "repeater.onnx"], "onnx", output_rate=48000)
    assert whole.delay_samples == loaded.delay_samples
    assert snr_db(loaded.extend(noise(999)), whole.extend(noise(999))) > 110

    assert main([*models, *rates, "--name", "call"]) == main([*models, *rates, "--name", "call"]) == 0
    assert main([*models[2:], *models[:2], "--name", "call"]) == 1
    assert main([*models, *rates, "--hop", "100"]) == 1
    assert main(["--model", "call.fp32.onnx", "--output-rate", "8000", "--name", "call"]) == 1
    refusals = capsys.readouterr().err
    assert all(text in refusals for text in ("holds another model", "nearest that works is 80", "is the input"))


def test_each_model_of_a_path_takes_its_own_calibration(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("first", "second")):
        onnx.save(small_model(seed=seed, weights=name), f"{name}.onnx")
        calibrate(onnx.load(f"{name}.onnx"), write_recordings(tmp_path), seconds=1).save(Path(f"{name}.json"))
    command = ["--model", "first.onnx", "--model", "second.onnx", "--precision", "int8", "--target", "onnx"]
    assert main([*command, "--output-rate", "48000", "--calibration", "first.json"]) == 1
    assert "come with none" in capsys.readouterr().err
    assert (
        main([*command, "--output-rate", "48000", "--calibration", "first.json", "--calibration", "second.json"]) == 0
    )
    assert capsys.readouterr().out.count("small: int8 against FP32") == 2
    (written,) = tmp_path.glob("*.int8.onnx")
    assert bwe.load(written, "onnx").extend(noise(160)).shape == (480,)
