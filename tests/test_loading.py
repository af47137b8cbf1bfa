import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import bwe
from bwe import loading
from bwe.store import sources
from tests.export.graphs import Builder
from tests.runtime.graphs import noise, repeater


def test_a_warm_load_imports_no_exporter():
    bwe.load("ubgan_blind")
    script = "import sys, bwe, bwe.cli.run; print(bwe.load('ubgan_blind').backend, *sys.modules)"
    backend, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert backend == "native"
    assert not {"onnx", "onnxruntime", "bwe.export", "torch", "tensorrt_rtx", "matplotlib", "filelock"} & set(modules)


def test_without_a_compiler_one_line_says_that_onnx_runtime_runs(step_file, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert bwe.load(step_file()).backend == "onnx"
    assert [record.getMessage().startswith("using ONNX Runtime") for record in caplog.records] == [True]
    with pytest.raises(bwe.BweError, match="C compiler"):
        bwe.load(step_file(), "native")


def test_a_batched_graph_runs_on_onnx_runtime(step_file):
    for _ in ("cold", "warm"):
        assert bwe.load(step_file(streams=2)).batch().step(noise((2, 80))).shape == (2, 160)


def test_a_changed_file_with_the_same_name_is_compiled_again(step_file):
    models = [bwe.load(step_file(delay=delay)) for delay in (3, 4)]
    assert [(model.backend, model.delay_samples) for model in models] == [("native", 6), ("native", 8)]


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_a_change_to_external_weights_alone_is_seen(tmp_path, backend):
    path = tmp_path / "model.onnx"
    onnx.save(repeater(guided=True), path, save_as_external_data=True, location="weights", size_threshold=0)
    weights = (tmp_path / "weights").read_bytes()
    for scale in np.float32([0.01, 0.02]):
        (tmp_path / "weights").write_bytes(weights.replace(np.float32(0.01).tobytes(), scale.tobytes()))
        output = bwe.load(path, backend).stream().step(np.zeros(80, np.float32), side_info=1)
        assert output[-1] == scale


def test_an_edit_anywhere_in_the_package_misses_the_cache(tmp_path, monkeypatch):
    package = shutil.copytree(Path(bwe.__file__).parent, tmp_path / "bwe", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(loading, "_PACKAGE", package)
    monkeypatch.setattr(loading, "_package_digest", loading._package_digest.__wrapped__)
    key = loading._Recipe("model", "identity", None).key
    keys = [key()]
    (package / "__pycache__").mkdir(exist_ok=True)
    (package / "__pycache__" / "new.pyc").touch()
    assert key() == keys[0]
    for path in [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]:
        with path.open("rb+") as file:
            first = file.read(1)
            file.seek(0)
            file.write(b"b" if first == b"a" else b"a")
        keys.append(key())
    os.renames(package / "errors.py", package / "moved" / "errors.py")
    assert len({str(each) for each in (*keys, key())}) == len(keys) + 1 > 100


def test_two_processes_fill_one_cache_and_a_damaged_library_is_rebuilt(step_file, tmp_path, monkeypatch):
    monkeypatch.setenv("BWE_CACHE_DIR", str(tmp_path / "cache"))
    command = [sys.executable, "-c", "import sys, bwe; bwe.load(sys.argv[1], 'native')", step_file()]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    (library,) = tmp_path.rglob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert_array_equal(bwe.load(step_file(), "native").extend(noise(99)), noise(99).repeat(2))


def with_metadata(change):
    graph = repeater()
    fields = json.loads(graph.metadata_props[0].value)
    change(fields)
    graph.metadata_props[0].value = json.dumps(fields)
    return graph.SerializeToString()


def offline():
    b = Builder()
    return b.model(b.Tanh(b.input("audio", 1, "time"))).SerializeToString()


@pytest.mark.parametrize("backend", ["auto", "onnx"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "model.onnx"),
        (b"not a model", "model.onnx"),
        (repeater().SerializeToString()[:300], "model.onnx"),
        (offline(), "offline graph.*bwe-export"),
        (with_metadata(lambda fields: fields.update(version=99)), "version 99"),
        (with_metadata(lambda fields: fields.update(streams=4)), "metadata"),
        (with_metadata(lambda fields: fields.update(inputs={})), "metadata"),
        (with_metadata(lambda fields: fields["inputs"]["audio"].update(hop=81)), "metadata"),
        (with_metadata(lambda fields: fields["inputs"]["audio"].update(rate="fast")), "metadata"),
        (with_metadata(lambda fields: fields["inputs"]["audio"].update(range=["low", "high"])), "metadata"),
        (with_metadata(lambda fields: fields["outputs"]["audio_out"].update(delay=10**12)), "metadata"),
        (with_metadata(lambda fields: fields["inputs"].update(other=fields["inputs"].pop("audio"))), "metadata"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_damaged_or_mismatched_file_is_refused(tmp_path, backend, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(bwe.BweError, match=message):
        bwe.load(tmp_path / "model.onnx", backend)
    with pytest.raises(bwe.BweError, match=message):
        bwe.load(tmp_path / "model.onnx", backend, output_rate=48000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ubgan"], ", ".join(sources.BUNDLED)),
        (["weights.pt"], "pickle"),
        (["ubgan_blind", "cpu"], "auto, native, onnx, tensorrt"),
        (["ubgan_blind", "auto", "bf16"], "fp32, fp16, int8"),
    ],
)
def test_wrong_names_are_refused_with_the_choices(arguments, message):
    with pytest.raises(bwe.BweError, match=message):
        bwe.load(*arguments)


def test_every_public_name_exists():
    assert all(callable(getattr(bwe, name)) for name in bwe.__all__)
