"""The WebAssembly and its module, in Node.js. Zig's first build on a machine takes half a minute."""

import json
import sys

import numpy as np
import pytest

from bwe.cli.export import main
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.export.pipeline import step_graph
from bwe.targets.wasm import write_site
from bwe.targets.wasm.fading import zero_faded_state
from tests.speech import speech
from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_reference
from tests.targets.c.test_operators import CASES
from tests.targets.hosting import echo, noise, processed, run, stepped

PRELUDE = """
import {{ readFileSync as read, writeFileSync as write }} from "node:fs";
import {{ throws, rejects }} from "node:assert";
import {{ load, info }} from "./{0.module.name}";
const model = await load(read("{0.binary.name}")), stream = await model.stream();
const bytes = (name) => new Uint8Array(read(name)).buffer;
"""
STEPS = """
const inputs = info.inputs.map(({ name }, i) => new stream.inputs[name].constructor(bytes(`in${i}`)));
for (let hop = 0; hop < inputs[0].length / info.inputs[0].size; hop++) {
  info.inputs.forEach(({ name, size }, i) => stream.inputs[name].set(inputs[i].subarray(hop * size, (hop + 1) * size)));
  stream.step();
  info.outputs.forEach(({ name }, i) => write(`out${i}`, stream.outputs[name], { flag: "a" }));
}
"""


def in_node(site, script):
    folder = site.module.parent
    (folder / "test.js").write_text(PRELUDE.format(site) + script)
    return run("node", "test.js", cwd=folder).stdout


def assert_steps_equal(model, inputs, expected, folder, decibels=100):
    site = write_site(model, folder)
    for index, values in enumerate(inputs.values()):
        values.tofile(folder / f"in{index}")
    in_node(site, STEPS)
    for index, values in enumerate(expected.values()):
        assert_close(np.fromfile(folder / f"out{index}", values.dtype).reshape(values.shape), values, decibels)
    return site


def test_a_faded_state_becomes_zero_and_nothing_else_changes():
    click = np.pad(noise(48), (0, 48 * 300))
    plain, flushed = (stepped(model, click) for model in (echo(), zero_faded_state(echo())))
    np.testing.assert_array_equal(flushed[: 48 * 150], plain[: 48 * 150])
    assert plain[48 * 260 :].any() and not flushed[48 * 260 :].any()
    assert np.abs(flushed[flushed != 0]).min() > np.finfo(np.float32).tiny


def test_without_zig_the_extra_is_named_and_nothing_is_written(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    (tmp_path / "echo.onnx").write_bytes(echo().SerializeToString())
    assert main(["--model", str(tmp_path / "echo.onnx"), "--target", "wasm", "-o", str(tmp_path / "out")]) == 1
    assert "extra `cc`" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.full
@pytest.mark.parametrize("hop", [48, 8])
def test_process_takes_any_blocks(hop, tmp_path):
    site = write_site(echo(hop), tmp_path)
    noise(2001).tofile(tmp_path / "in")
    script = """
        const input = new Float32Array(bytes("in"));
        stream.inputs.level[0] = 0.5;
        stream.process(input.subarray(0, 99));
        stream.reset();
        for (let at = 0, size = 0; at < input.length; at += size, size = (5 * size + 1) % 211)
          write("out", stream.process(input.subarray(at, at + size)), { flag: "a" });
        throws(() => stream.process(new Int16Array(9)), /Float32Array/);
        throws(() => stream.process(input, new Float32Array(9)), /holds 9 samples/);
        await rejects(model.node({ sampleRate: 44100 }), /runs at 48000 Hz, not 44100|at one rate/);
        console.log(JSON.stringify(info.audio));"""
    facts = json.loads(in_node(site, script))
    assert (facts["inputRate"], facts["controls"]) == (1000 * hop, [{"name": "level", "min": -1, "max": 3}])
    expected = processed(echo(hop), noise(2001), facts["delaySamples"], 0.5)
    assert_close(np.fromfile(tmp_path / "out", np.float32), expected)
    assert (site.page is not None) == (hop == 48) == (tmp_path / "index.html").exists()


@pytest.mark.full
def test_every_operator_equals_onnx_runtime(tmp_path):
    builder = Builder()
    for name, case in CASES.items():
        builder.output(case(builder), name)
    model = builder.model()
    inputs = random_hops(model, 2)
    assert_steps_equal(model, inputs, run_reference(model, inputs), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "precision", "decibels"),
    [("fullband", "fp32", 90), ("fullband", "fp16", 70), ("ubgan_guided", "fp32", 80), ("ubgan_blind", "int8", 40)],
)
def test_bundled_models_equal_the_native_backend(name, precision, decibels, tmp_path):
    model = step_graph(name, precision)
    signal = Contract.of(model).inputs["audio"]
    inputs = {key: np.abs(values) for key, values in random_hops(model, 50).items()}
    inputs["audio"] = speech(signal.rate)[: 50 * signal.hop].reshape(inputs["audio"].shape)
    site = assert_steps_equal(model, inputs, run_native(model, inputs, tmp_path / "native"), tmp_path, decibels)
    assert name != "fullband" or site.binary.stat().st_size < 1_000_000


@pytest.mark.full
def test_a_name_stays_text_and_a_page_of_the_user_is_never_replaced(tmp_path):
    name = '</script><b>"@js@\u2028é'
    for _ in range(2):
        site = write_site(echo(name=name), tmp_path)
    assert json.loads(in_node(site, "console.log(JSON.stringify(info.name))")) == name
    assert "<b>" not in site.page.read_text("utf-8")
    site.page.write_text("mine")
    with pytest.raises(BweError, match=r"index\.html was not written by bwe-export"):
        write_site(echo(), tmp_path)
    assert site.page.read_text() == "mine" and not (tmp_path / "bwe_echo.wasm").exists()
