"""INT8 on ONNX Runtime, which takes another path on x86 processors whose 8-bit sums can saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bwe
from bwe.calibration.conversion import convert
from bwe.calibration.graphs import as_float32
from bwe.calibration.layers import find_layers, quantize
from bwe.calibration.streaming import Streamer
from bwe.graph.editable import Graph
from bwe.graph.report import REPORT_KEY, Report, metadata
from bwe.runtime.onnx import inference_session
from tests.calibration.graphs import HOP, Builder, small_model, write_recordings
from tests.runtime.graphs import noise
from tests.speech import snr_db, speech

RUN = "import sys, bwe, numpy; numpy.save(sys.argv[3], bwe.load(sys.argv[1], 'onnx').extend(numpy.load(sys.argv[2])))"


def emulated(cpu):
    usable = platform.machine() == "x86_64" and shutil.which("qemu-x86_64")
    return pytest.param(["qemu-x86_64", "-cpu", cpu], id=cpu, marks=pytest.mark.skipif(not usable, reason="needs QEMU"))


def saturating_model():
    """Layers that share their weights and zero points, with pairs of products that overflow 16 bits."""
    g = Builder()
    weights, x = np.sign(g.weights(32, 32)) / 8, g.add("Reshape", g.audio, [HOP // 32, 32])
    for _ in range(2):
        x = g.add("Tanh", g.add("MatMul", x, weights))
    model = g.finish(x)
    onnx.helper.set_model_props(model, metadata(model) | {REPORT_KEY: Report(1, 1, None).to_json()})
    return quantize(model, dict.fromkeys(find_layers(Graph.from_proto(model)), 0.5))


# Haswell's sums saturate. Those of an Opteron, which has no AVX2, do not, so it keeps the signed weights, as a
# processor with VNNI does. It has FMA, without which NumPy cannot start where OPENBLAS_CORETYPE is Haswell.
@pytest.mark.parametrize("processor", [pytest.param([], id="this"), emulated("Haswell"), emulated("Opteron_G5")])
def test_it_loads_and_is_right_on_either_kind_of_processor(tmp_path, processor):
    model, audio = saturating_model(), noise(20 * HOP)
    paths = [tmp_path / name for name in ("model.onnx", "in.npy", "out.npy")]
    onnx.save(model, paths[0])
    np.save(paths[1], audio)
    bwe.load(paths[0], "onnx")  # fills the cache, which would be slow under emulation
    subprocess.run([*processor, sys.executable, "-c", RUN, *paths], check=True)
    expected = Streamer(as_float32(model, rounding=True)).run({"audio": audio.reshape(-1, 1, 1, HOP)})["audio_out"]
    assert snr_db(expected.ravel(), np.load(paths[2])) > 50


def test_a_written_graph_loads_as_it_is(tmp_path):
    graph = convert(small_model(), "int8", calibration_data=write_recordings(tmp_path))
    assert len(inference_session(graph.SerializeToString()).get_outputs()) == len(graph.graph.output)


@pytest.mark.parametrize("name", ["ubgan_blind", pytest.param("streamwsr_8k", marks=pytest.mark.full)])
def test_a_bundled_model_is_close_to_fp32(name):
    models = [bwe.load(name, "onnx", precision) for precision in ("fp32", "int8")]
    assert snr_db(*(model.extend(speech(model.input_rate, 1)) for model in models)) > 35
