"""A small audio model for the targets that serve blocks of any length, and what they must make of a signal."""

import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from onnx import helper

from bwe.contract import METADATA_KEY, Contract, Signal
from tests.targets.c.graphs import Builder, run_reference


def run(*command, status=0, **options):
    """The finished command. The test is skipped if its program is missing."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def through_ffmpeg(library, samples, folder, options="", rate=48000, block=333):
    """Through the LADSPA plugin in `library`. `samples` is `[time]` or `[time, channels]`."""
    soundfile.write(folder / "in.wav", samples, rate, "FLOAT")
    chain = f"asetnsamples=n={block}:p=0,ladspa=f={library.stem}:p={library.stem}{options}"
    command = ["ffmpeg", "-y", "-i", folder / "in.wav", "-af", chain, "-c:a", "pcm_f32le", folder / "out.wav"]
    run(*command, env=os.environ | {"LADSPA_PATH": str(library.parent)})
    return soundfile.read(folder / "out.wav", dtype="float32")[0]


def echo(hop=48, output_hop=48, name="echo"):
    """Hops of 1 ms, with a history, a state that fades, a delay of 5, and a control that doubles the level at 1."""
    b = Builder()
    audio, level = b.input(1, 1, hop, name="audio"), b.input(1, 1, name="level")
    fading = b.state(1, 1, output_hop)
    total = b.Add(b.MatMul(b.history(audio, (1, 1, 7), 2), b.weights(hop + 7, output_hop)), b.Mul(fading, 0.75))
    b.update(fading, total)
    b.output(b.Mul(total, b.Add(level, 1.0)), "audio_out")
    model = b.model(name)
    inputs = {"audio": Signal(2, hop, rate=1000 * hop), "level": Signal(None, 0, range=(-1, 3))}
    contract = replace(
        Contract.of(model), inputs=inputs, outputs={"audio_out": Signal(2, output_hop, 5, 1000 * output_hop)}
    )
    helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
    return model


def noise(samples, seed=0):
    return np.random.default_rng(seed).uniform(-0.1, 0.1, samples).astype(np.float32)


def stepped(model, audio, control=0):
    """ONNX Runtime's steps over `audio` and the zeros that complete its last hop."""
    (name, signal), *controls = Contract.of(model).inputs.items()
    hops = np.pad(audio, (0, -len(audio) % signal.hop)).reshape(-1, 1, 1, signal.hop)
    inputs = {name: hops} | {other: np.full((len(hops), 1, 1), control, np.float32) for other, _ in controls}
    return run_reference(model, inputs)["audio_out"].reshape(-1)


def processed(model, audio, delay, control=0):
    """What `process` must return in all, if it states this delay."""
    contract = Contract.of(model)
    given, made = contract.inputs["audio"], contract.outputs["audio_out"]
    return np.pad(stepped(model, audio, control), (delay - made.delay, 0))[: len(audio) * made.hop // given.hop]
