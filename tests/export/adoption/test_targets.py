"""A graph with its own cache, through the command, to a built C project and a plugin in a host."""

import numpy as np
import onnx
import pytest

from bwe.cli.export import main
from bwe.runtime.onnx import inference_session
from tests.export.adoption import layouts
from tests.speech import snr_db
from tests.targets.hosting import noise, run, through_ffmpeg

HOP, HOPS = 48, 20
ORIGINAL = layouts.convolution((1, 1, HOP))
AUDIO = noise(HOP * HOPS)


@pytest.fixture(scope="module")
def expected():
    session, cache, pieces = inference_session(ORIGINAL.SerializeToString()), np.zeros((1, 1, 6), np.float32), []
    for x in AUDIO.reshape(HOPS, 1, 1, HOP):
        y, cache = session.run(["y", "cache_out"], {"x": x, "cache": cache})
        pieces.append(y.ravel())
    return np.concatenate(pieces)


def export(target, folder):
    onnx.save(ORIGINAL, path := folder / "effect.onnx")
    assert main(["--model", str(path), "--input-rate", "48000", "--target", target, "-o", str(folder / target)]) == 0
    return folder / target


def test_the_c_example_gives_the_original_s_output(expected, tmp_path):
    run("cmake", "-S", export("c", tmp_path), "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build", "--target", "bwe_effect_example")
    AUDIO.tofile(tmp_path / "in.raw")
    run(tmp_path / "build" / "bwe_effect_example", tmp_path / "in.raw", tmp_path / "out.raw")
    found = np.fromfile(tmp_path / "out.raw", np.float32)
    assert len(found) == len(expected) and snr_db(expected, found) > 90


def test_the_plugin_gives_the_original_s_output(expected, tmp_path):
    found = through_ffmpeg(export("ladspa", tmp_path) / "bwe_effect.so", AUDIO, tmp_path, ":latency=1")
    assert len(found) == len(expected) and snr_db(expected, found) > 90
