"""The native backend: sessions, and what it says when it cannot run."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bwe.runtime import native
from bwe.targets.c import build_library
from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_session, speech_like


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("naïve -o library")
    build_library(speech_like(), path)
    return path


def test_sessions_share_nothing_but_weights(directory):
    backend, inputs = native.NativeBackend(directory), random_hops(speech_like(), 300)
    alone = run_session(backend.session(), inputs)["audio_out"]
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: run_session(backend.session(), inputs), range(3)):
            np.testing.assert_array_equal(result["audio_out"], alone)


def test_reset_forgets_even_nan(directory):
    session, inputs = native.NativeBackend(directory).session(), random_hops(speech_like(), 13)
    first = run_session(session, inputs)["audio_out"]
    run_session(session, {"audio": inputs["audio"] * np.nan})
    session.reset()
    np.testing.assert_array_equal(run_session(session, inputs)["audio_out"], first)


def test_a_step_outlives_its_backend_and_session(directory):
    session = native.NativeBackend(directory).session()
    session.inputs["audio"][...] = 1
    step, output = session.step, session.outputs["audio_out"]
    del session
    gc.collect()
    step(), step()
    assert np.isfinite(output).all() and output.any()


def test_subnormals_count_as_zero_within_a_hop_only(tmp_path):
    builder = Builder()
    builder.output(builder.Mul(builder.input(16), 1e30), "scaled")
    tiny = np.full((1, 16), 1e-40, np.float32)
    assert not run_native(builder.model(), {"input0": tiny}, tmp_path)["scaled"].any()
    assert (tiny * np.float32(1e30)).all()


def test_an_index_from_a_signal_stays_inside_its_table(tmp_path):
    builder = Builder()
    builder.output(builder.Gather([1.0, 2.0, 3.0], builder.input(3, dtype=np.int32)), "found")
    result = run_native(builder.model(), {"input0": np.array([[2**31 - 1, -(2**31), -2]], np.int32)}, tmp_path)
    assert result["found"].tolist() == [[3, 1, 2]]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda b, x: b.Hardmax(x), r"Hardmax \(node 'Hardmax0_0'\)"),
        (lambda b, x: b.Resize(x, None, [1.0, 2.0], mode="cubic"), "Resize in cubic mode"),
        (lambda b, x: b.Relu(x, slope=2.0), "Relu with the attribute slope"),
    ],
)
def test_what_the_generator_lacks_is_named(add, message, tmp_path):
    builder = Builder()
    builder.output(add(builder, builder.input(1, 4)))
    with pytest.raises(native.UnsupportedOperatorError, match=message):
        build_library(builder.model(), tmp_path)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "install gcc, clang or the extra `cc`"),
        ("CC", "no-such-cc", "no-such-cc"),
        ("BWE_CFLAGS", "-march=abacus", "abacus"),
    ],
)
def test_a_missing_or_failing_compiler_is_named(variable, value, message, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv(variable, value)
    with pytest.raises(native.NoCompilerError, match=message):
        build_library(speech_like(), tmp_path)


def test_zig_serves_a_machine_with_no_compiler(directory, monkeypatch, tmp_path):
    inputs, key = random_hops(speech_like(), 20), native.cache_key()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert native.compiler_command()[:2] == native.zig_command() and native.cache_key() != key
    expected = run_session(native.NativeBackend(directory).session(), inputs)
    assert_close(run_native(speech_like(), inputs, tmp_path)["audio_out"], expected["audio_out"])


def test_cache_key_follows_the_flags(monkeypatch):
    key = native.cache_key()
    assert native.cache_key() == key
    monkeypatch.setenv("BWE_CFLAGS", "-O1")
    assert native.cache_key() != key


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(native.NativeUnavailableError, match="cannot load the compiled model"):
        native.NativeBackend(tmp_path)
