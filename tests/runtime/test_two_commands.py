"""`bwe-export`, then `bwe-run-trt`, as a user with an RTX card or a Jetson runs them, on the stand-ins."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import tensorrt_rtx

import bwe
from bwe.cli import export, run
from bwe.targets.tensorrt import check
from tests.calibration.graphs import small_model
from tests.runtime.gpu_double import Gpu
from tests.runtime.graphs import repeater
from tests.speech import snr_db, speech

SMALL = ["--model", "small.fp32.onnx", "--precision", "fp16"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check, "HOPS", 40)  # the stand-in takes milliseconds a hop
    soundfile.write("in.wav", speech(16000, 2), 16000, "FLOAT")
    onnx.save(small_model(), "small.fp32.onnx")


def machine(monkeypatch, kind):
    gpu = Gpu(monkeypatch, integrated=kind == "jetson")
    monkeypatch.setitem(sys.modules, "tensorrt" if kind == "rtx" else "tensorrt_rtx", None)
    return gpu


@pytest.mark.parametrize(
    ("kind", "sums_in_fp16"),
    [("rtx", False), *(pytest.param(kind, True, marks=pytest.mark.full) for kind in ("rtx", "jetson"))],
)
def test_a_recording_matches_the_cpu(monkeypatch, capsys, kind, sums_in_fp16):
    gpu = machine(monkeypatch, kind)
    gpu.sums_in_fp16 = sums_in_fp16
    assert export.main(["--model", "ubgan_blind", "--precision", "fp16"]) == 0
    assert "engine against FP32" in capsys.readouterr().out
    assert run.main_trt(["ubgan_blind.fp16.plan", "in.wav", "-o", "out.wav"]) == 0
    with bwe.load("ubgan_blind", "onnx", "fp32") as model:
        assert snr_db(model.extend(speech(16000, 2)), soundfile.read("out.wav")[0]) >= 40
    assert gpu.driver.leaks == 0


@pytest.mark.parametrize("kind", ["rtx", "jetson"])
def test_a_plan_makes_a_context_with_the_defaults_that_other_tools_use(monkeypatch, kind):
    machine(monkeypatch, kind)
    assert export.main(SMALL) == 0
    with bwe.load("small.fp16.plan") as model, model._backend.device.current():
        assert model._backend._loaded["engine"].create_execution_context() is not None


def test_a_plan_that_requires_user_allocation_names_the_command_that_mends_it(monkeypatch, capsys):
    machine(monkeypatch, "rtx")
    with monkeypatch.context() as patch:
        flag = tensorrt_rtx.BuilderFlag.REQUIRE_USER_ALLOCATION
        patch.setattr(tensorrt_rtx.IBuilderConfig, "clear_flag", lambda config, _: config.set_flag(flag))
        patch.setattr("bwe.targets.tensorrt.builder.check_engine", lambda *arguments: None)
        assert export.main([*SMALL, "-o", "my plans"]) == 0
    command = ["my plans/small.fp16.plan", "in.wav", "-o", "out.wav"]
    assert run.main_trt(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert export.main(shlex.split(line.partition("build it again with bwe-export")[2])) == 0
    assert run.main_trt(command) == 0


def test_an_old_driver_is_named_with_the_package_for_it_and_the_plan_is_written(monkeypatch, capsys):
    machine(monkeypatch, "rtx").driver.version = 12080
    assert export.main(SMALL) == 0
    assert run.main_trt(["small.fp16.plan", "in.wav"]) == 1
    for text in capsys.readouterr():
        assert "driver runs CUDA 12.8" in text and "tensorrt-rtx-cu12" in text and "damaged" not in text


def test_a_driver_that_no_package_suits_is_to_be_updated(monkeypatch, capsys):
    machine(monkeypatch, "discrete").driver.version = 11040
    assert export.main(SMALL) == 1
    assert "CUDA 11.4" in (text := capsys.readouterr().err) and "update the driver" in text and "pip" not in text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('libnvdla_compiler.so: cannot open')", ["libnvdla_compiler.so", "nvidia-l4t-dla-compiler"]),
        ("import tensorrt_bindings_that_are_gone", ["tensorrt_bindings_that_are_gone"]),
        ("raise OSError('libcudart.so.13: cannot open')", ["libcudart.so.13"]),
    ],
)
def test_a_tensorrt_that_fails_to_import_shows_its_error(monkeypatch, tmp_path, capsys, source, words):
    machine(monkeypatch, "jetson")
    monkeypatch.delitem(sys.modules, "tensorrt")
    Path("tensorrt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert export.main(SMALL) == 1
    out, err = capsys.readouterr()
    assert all(word in err for word in words) and "not installed" not in out + err


@pytest.mark.parametrize("kind", ["discrete", "jetson", "rtx"])
def test_the_real_bindings_take_every_call(tmp_path, kind):
    onnx.save(repeater(), "repeater.onnx")
    arguments = [kind, *(tmp_path / name for name in ("repeater.onnx", "in.wav", "out.wav"))]
    command = [sys.executable, "-m", "tests.runtime.stub_driver", *arguments]
    calls = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).split()
    assert ("cuGraphLaunch" in calls) == (kind != "rtx") and ("cuMemcpyHtoDAsync" in calls) == (kind != "jetson")
    np.testing.assert_allclose(soundfile.read("out.wav")[0], speech(16000, 2).repeat(2), atol=1e-4)
