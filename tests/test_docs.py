"""Runs the sh and python blocks of the README and the docs, each page in a folder of its own.

A comment on the line before a block changes that: `<!-- full -->` leaves it to `pytest -m full`, and
`<!-- not run: REASON -->` leaves it out, though its commands' options are still checked.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from bwe import audio
from bwe.data.codecs import find_codec
from tests.speech import speech, write_corpus

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = {entry.name: entry for entry in distribution("bwe-edge").entry_points}


def blocks(page):
    """(marker, language, code) for each block."""
    pattern = r"(?:^<!-- (full|not run)[^\n]*-->\n)?^```(sh|bash|python)\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def write_examples(folder):
    (folder / "calls").mkdir()
    for name, rate in {"call": 16000, "calls/a": 16000, "calls/b": 16000, "phone": 8000, "original": 32000}.items():
        soundfile.write(folder / f"{name}.wav", speech(rate, 1), rate)
    decoded = find_codec("opus:9").late(audio.resample(speech(32000, 1), 32000, 16000))
    soundfile.write(folder / "decoded.wav", decoded, 16000)
    write_corpus(folder / "speech")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        causal (float[batch, 1, time] audio) => (float[batch, 1, time] audio_out) {
            hidden = Conv<pads = [4, 0]>(audio, first)
            active = Tanh(hidden)
            audio_out = Conv<pads = [8, 0], dilations = [2]>(active, second)
        }""")
    for name, shape in {"first": (16, 1, 5), "second": (1, 16, 5)}.items():
        weights = np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "model.onnx")


def cases():
    for page in PAGES:
        markers = {marker for marker, _, _ in blocks(page)}
        if "" in markers:
            yield pytest.param(page, [""], id=page.name)
        if "full" in markers:
            yield pytest.param(page, ["", "full"], id=f"{page.name} in full", marks=pytest.mark.full)


@pytest.mark.parametrize(("page", "markers"), list(cases()))
def test_the_examples_run(page, markers, tmp_path, monkeypatch):
    write_examples(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    variables = {"__name__": "example"}
    for marker, language, code in blocks(page):
        if marker in markers and language == "python":
            exec(compile(code, str(page), "exec"), variables)
        elif marker in markers:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_every_documented_option_exists(name, capsys):
    with suppress(SystemExit):
        COMMANDS[name].load()(["--help"])
    options, _, example = capsys.readouterr().out.partition("example:\n")
    assert name in example
    text = "\n".join([example, *(code.replace("\\\n", " ") for page in PAGES for _, _, code in blocks(page))])
    used = re.findall(r" (--[\w-]+)", " ".join(re.findall(rf"{name}( [^|#\n]*)", text)))
    assert set(used) <= set(re.findall(r"--[\w-]+", options))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
