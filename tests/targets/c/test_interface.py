"""The 16-bit step, and `process`."""

import ctypes
import itertools
import re

import numpy as np
import pytest

import bwe
from bwe.export.pipeline import step_graph
from bwe.targets.c.interface import Interface
from bwe.targets.c.library import link_shared, native_target
from bwe.targets.c.target import CPUS
from tests.speech import speech
from tests.targets.c.graphs import Builder, assert_close
from tests.targets.hosting import echo, noise, processed, stepped

BLOCKS = (1, 0, 7, 47, 48, 1, 1, 333, 2, 96)
GUARD = 77


class Library:
    """One stream of a compiled interface, in memory that ends in a guard."""

    def __init__(self, model, folder):
        interface = Interface(model, native_target())
        texts = {f"{interface.prefix}.h": interface.header(), "model.c": interface.code(), "w.c": interface.weights()}
        texts["size.c"] = f"""#include "{interface.prefix}.h"
            size_t {interface.prefix}_size(size_t count) {{ return {interface.prefix.upper()}_PROCESS_SIZE(count); }}"""
        (folder / "library.so").write_bytes(link_shared(texts))
        self.model, self.prefix, self.code = model, interface.prefix, ctypes.CDLL(str(folder / "library.so"))
        self.facts = {
            name: int(x) for name, x in re.findall(rf"{self.prefix.upper()}_(\w+) (\d+)\n", interface.header())
        }
        self.memory = np.full(self.facts["BYTES"] + 65, GUARD, np.uint8)
        self.stream = ctypes.c_void_p(self.call("create", self.memory[1:], self.facts["BYTES"]))

    def call(self, name, *arguments):
        function = getattr(self.code, f"{self.prefix}_{name}")
        function.restype = ctypes.c_size_t
        pointers = (ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in arguments)
        return function(*(ctypes.c_size_t(x) if isinstance(x, int) else x for x in pointers))

    def step_int16(self, audio, control=0):
        self.call("reset", self.stream)
        hops = audio.reshape(-1, self.facts["INPUT_SIZE"])
        output = np.empty((len(hops), self.facts["OUTPUT_SIZE"]), np.int16)
        for hop, out in zip(hops, output, strict=True):
            self.call("step_int16", self.stream, hop, np.array([control], np.float32), out)
        return output.reshape(-1)

    def process(self, audio, control=None, blocks=BLOCKS):
        self.call("reset", self.stream)
        name = "process_int16" if audio.dtype == np.int16 else "process"
        control, parts, read = None if control is None else np.array([control], np.float32), [], 0
        for size in itertools.cycle(blocks):
            block = audio[read : read + size]
            most = self.call("size", len(block))
            output = np.full(most + 1, GUARD, audio.dtype)
            written = self.call(name, self.stream, block, control, output, len(block))
            parts.append(output[:written])
            read += len(block)
            assert written <= most and (output[written:] == GUARD).all() and (self.memory[-64:] == GUARD).all()
            assert sum(map(len, parts)) == read * self.facts["OUTPUT_SIZE"] // self.facts["INPUT_SIZE"]
            if read == len(audio):
                return np.concatenate(parts)


def as_int16(audio):
    return np.rint(np.clip(audio * 32768, -32768, 32767)).astype(np.int16)


def assert_rounds_to(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - np.clip(expected * 32768, -32768, 32767)).max() < 0.55


@pytest.fixture(scope="module")
def equal(tmp_path_factory):
    return Library(echo(), tmp_path_factory.mktemp("equal"))


@pytest.mark.parametrize(("hop", "output_hop", "lag"), [(48, 48, 47), (8, 48, 42), (48, 8, 7), (44, 48, 46)])
def test_any_blocks_give_the_steps_late_by_the_stated_delay(hop, output_hop, lag, tmp_path):
    library, audio = Library(echo(hop, output_hop), tmp_path), as_int16(noise(1501))
    assert library.facts["PROCESS_DELAY"] == 5 + lag
    expected = processed(library.model, audio / np.float32(32768), 5 + lag, 0.5)
    for blocks in (BLOCKS, [1], [len(audio)]):
        assert_close(library.process(audio / np.float32(32768), 0.5, blocks), expected)
        assert_rounds_to(library.process(audio, 0.5, blocks), expected)


def test_the_16_bit_step_rounds_and_saturates(equal):
    audio = as_int16(5 * noise(4800))
    output = equal.step_int16(audio, 2)
    assert_rounds_to(output, stepped(equal.model, audio / np.float32(32768), 2))
    assert min((output == 32767).sum(), (output == -32768).sum(), (np.abs(output // 2) < 8000).sum()) > 100
    assert not equal.step_int16(audio, np.nan).any()


def test_a_telephone_frame_becomes_a_full_band_one_as_in_python(tmp_path):
    rates, audio = {"input_rate": 8000, "output_rate": 48000}, as_int16(speech(8000, 1))
    library, model = Library(step_graph("fullband", **rates), tmp_path), bwe.load("fullband", "onnx", **rates)
    assert [library.facts[name] for name in ("INPUT_SIZE", "OUTPUT_SIZE", "OUTPUT_DELAY")] == [
        80,
        480,
        model.delay_samples,
    ]
    expected = model.extend(audio)
    for output, delay in ((library.step_int16(audio), "OUTPUT_DELAY"), (library.process(audio), "PROCESS_DELAY")):
        assert len(output) == 48000
        assert_rounds_to(output[library.facts[delay] :], expected[: -library.facts[delay]])


def test_process_works_in_place(equal):
    audio = noise(500)
    expected = equal.process(audio)
    equal.call("reset", equal.stream)
    for block in np.split(audio, [30, 200]):
        assert equal.call("process", equal.stream, block, None, block, len(block)) == len(block)
    np.testing.assert_array_equal(audio, expected)


def test_wild_samples_count_as_silence(equal):
    clean = noise(500)
    clean[100:105] = 0
    wild = clean.copy()
    wild[100:105] = np.nan, np.inf, -np.inf, 3e38, 1e-40
    np.testing.assert_array_equal(equal.process(wild), equal.process(clean))


@pytest.mark.parametrize(("given", "taken"), [(None, 0), (np.nan, 0), (1e9, 3), (-np.inf, -1)])
def test_a_control_is_held_to_its_range(equal, given, taken):
    assert_close(equal.process(noise(200), given), processed(equal.model, noise(200), 52, taken))


def test_only_audio_gets_the_calls_that_are_for_it():
    builder = Builder()
    builder.output(builder.Add(builder.input(1, 1, 8), builder.Cast(builder.input(1, 1, dtype=np.int32), to=1)))
    guided, plain = (Interface(builder.model(rate=rate), CPUS["neon"]).header() for rate in (8000, None))
    assert "_step_int16(bwe_model *stream, const int16_t *input, const int32_t *input1, int16_t *output)" in guided
    assert "process" not in guided + plain and "int16" not in plain
