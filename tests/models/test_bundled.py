"""The bundled graphs and weights, against the PyTorch modules and on awkward input."""

from functools import cache

import numpy as np
import pytest
import torch

import bwe
from bwe.audio import resample
from bwe.export.reading import read_model
from bwe.models import load_network
from bwe.models.trace import weightless_graph
from bwe.runtime.onnx import inference_session
from bwe.store import sources
from bwe.train.recipe import load_recipe
from tests.speech import kept_db, snr_db, speech

full = pytest.mark.full
SLOW = ("streamwsr_4k", "streamwsr_2k")
NAMES = [pytest.param(name, marks=[full] if name in SLOW else []) for name in sources.BUNDLED]
BLIND = [name for name in NAMES if name.values[0] in (sources.WIDEBAND, *sources.NARROW.values())]
loaded = cache(bwe.load)


def by_pytorch(name, seconds):
    source = sources.find(name)
    graphs = load_network(source.checkpoint).graphs()
    graph = graphs[source.variant]
    inputs = [speech(graph.inputs[0].rate, seconds)[None, None]]
    if name == sources.DEFAULT:
        inputs = [resample(speech(8000, seconds), 8000, 48000)[None, None], np.float32([[2]])]
    elif len(graph.inputs) > 1:
        inputs.append(np.random.default_rng(0).integers(-1, 16, (1, round(seconds * 50)), np.int32))
    with torch.no_grad():
        return inputs, graph.run(*map(torch.from_numpy, inputs)).numpy().ravel()


@pytest.mark.parametrize("backend", ["onnx", "native"])
@pytest.mark.parametrize("name", NAMES)
def test_streamed_equals_pytorch_from_first_sample_to_last(name, backend):
    inputs, expected = by_pytorch(name, 2)
    model = loaded(name, backend, "fp32")
    streamed = model.extend(dict(zip(model.contract.inputs, map(np.squeeze, inputs), strict=True)))
    for part in (slice(None), slice(400), slice(-400, None)):
        assert snr_db(expected[part], streamed[part]) > 90


@full
@pytest.mark.parametrize("name", sources.BUNDLED)
def test_the_bundled_graph_is_what_the_module_traces_to(name):
    """If this fails after a change to a network, run `python -m bwe.models.trace`."""
    source = sources.find(name)
    traced = weightless_graph(load_network(source.checkpoint), source.variant)
    assert [node.op_type for node in traced.graph.node] == [node.op_type for node in read_model(name).graph.node]


@pytest.mark.parametrize("name", sources.BUNDLED)
def test_the_offline_graph_equals_pytorch(name):
    inputs, expected = by_pytorch(name, 0.5)
    session = inference_session(read_model(name).SerializeToString())
    (output,) = session.run(None, {port.name: value for port, value in zip(session.get_inputs(), inputs, strict=True)})
    assert snr_db(expected, output.ravel()) > 90


def test_weights_are_small_trained_and_of_their_recipes():
    files = sorted(sources.BUNDLE.glob("*.safetensors"))
    assert {file.stem for file in files} == {network for network, _ in sources.BUNDLED.values()}
    assert sum(file.stat().st_size for file in files) < 25e6
    for file in files:
        checkpoint = sources.find(file).checkpoint
        assert checkpoint.model == load_recipe(file.stem).model
        assert checkpoint.run["steps"]["pretrain"] > 1000
        assert {value.dtype for value in checkpoint.tensors().values()} == {np.dtype("float16")}


def band_powers(model, audio):
    """Of the input and of the output's added band."""
    given, made = (np.abs(np.fft.rfft(x) / len(x)) ** 2 for x in (audio, model.extend(audio.astype(np.float32))))
    return given.sum(), made[int(0.55 * len(audio)) :].sum()


@pytest.mark.parametrize("name", BLIND)
def test_a_band_is_added_and_the_given_one_is_kept_at_any_level(name):
    model = loaded(name, "native")
    audio = resample(speech(32000), 32000, model.input_rate)
    given, added = band_powers(model, audio)
    _, quiet = band_powers(model, audio * 10 ** (-30 / 20))
    assert 1e-5 < added / given < 1
    assert kept_db(audio, model.extend(audio)) > 35
    assert 10 * np.log10(added / quiet) == pytest.approx(30, abs=1.5)
    assert not model.extend(np.zeros(model.input_rate, np.float32)).any()


@pytest.mark.parametrize("sound", ["noise", "hum", "offset", "clipped", "chord", "dtmf"])
@pytest.mark.parametrize("name", BLIND)
def test_other_sounds_give_no_burst(name, sound):
    model = loaded(name, "native")
    rate = model.input_rate
    time = np.arange(2 * rate) / rate

    def tones(*frequencies):
        return 0.2 * sum(np.sin(2 * np.pi * hz * time) for hz in frequencies if hz < rate / 2)

    audio = {
        "noise": 0.1 * np.random.default_rng(0).standard_normal(len(time)),
        "hum": tones(50, 100, 150),
        "offset": speech(rate, 2) + 0.2,
        "clipped": np.clip(30 * speech(rate, 2), -1, 1),
        "chord": tones(262, 330, 392, 784, 1568) * np.exp(-4 * (time % 0.5)),
        "dtmf": tones(770, 1336) * (time % 0.2 < 0.1),
    }[sound]
    given, added = band_powers(model, audio)
    assert added < given
