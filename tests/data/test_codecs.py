import ctypes.util
import shlex
import sys

import numpy as np
import pytest
from scipy import signal

from bwe.data.codecs import base, find_codec, opus
from bwe.data.narrowing import through_line
from bwe.errors import BweError
from tests.speech import SHARED, needs_shared, snr_db, speech

SPECS = ["opus:9", "opus:24", "amr-wb:6.6", "amr-wb:23.85", "amr-nb:12.2", "g711:mu", "g711:a", "g722"]


@pytest.mark.parametrize("spec", SPECS)
def test_output_is_coded_aligned_and_as_long_as_the_input(spec):
    audio = speech(16000, 2.0071)
    coded = find_codec(spec)(audio, 16000)
    assert abs(signal.correlate(np.diff(coded), np.diff(audio)).argmax() - (len(audio) - 2)) <= 1
    assert snr_db(audio, coded) < 50
    assert np.corrcoef(*(x[:32000].reshape(-1, 320).std(axis=1) for x in (audio, coded)))[0, 1] > 0.9


def test_opus_stays_wideband_at_a_low_rate():
    frequencies, power = signal.welch(find_codec("opus:6")(speech(16000, 2), 16000), 16000)
    assert power[(frequencies > 5000) & (frequencies < 7000)].mean() > 1e-5 * power.mean()


def test_opus_declares_its_variadic_call_and_heeds_the_result(monkeypatch):
    codec = opus.opus("9")
    assert len(base.system_library("opus", "libopus0").opus_encoder_ctl.argtypes) == 2
    monkeypatch.setattr(opus, "WIDEBAND", 1)
    with pytest.raises(BweError, match="libopus failed: invalid argument"):
        codec(speech(16000, 0.1), 16000)


@needs_shared
def test_lyra_follows_the_level_and_starts_afresh():
    audio, codec = speech(16000, 2), find_codec(f"lyra:{SHARED / 'codecs/lyra'}")
    coded = codec(audio, 16000)
    assert np.corrcoef(*(x.reshape(-1, 320).std(axis=1) for x in (audio, coded)))[0, 1] > 0.9
    np.testing.assert_array_equal(coded, codec(audio, 16000))


def test_an_external_codec_has_its_lag_measured_and_removed(tmp_path):
    script = tmp_path / "late codec; $x.py"
    script.write_text("import sys\nopen(sys.argv[2], 'wb').write(bytes(100) + open(sys.argv[1], 'rb').read())")
    program = shlex.join([sys.executable, str(script)])
    codec = find_codec(f"command:{program} {{input}} {{coded}} && {program} {{coded}} {{output}}")
    audio = base.round_to_16_bits(speech(16000, 1))
    assert codec.lag_samples == 100
    np.testing.assert_array_equal(codec(audio, 16000), audio)


def test_the_telephone_filter_keeps_300_to_3400_hz():
    noise = np.random.default_rng(0).normal(0, 0.1, 40000).astype(np.float32)
    frequencies, power = signal.welch(through_line(noise, 8000, "telephone+clean"), 8000, detrend=False)
    outside = (frequencies < 150) | (frequencies > 3600)
    assert power[outside].max() < 1e-3 * power[(frequencies > 450) & (frequencies < 3250)].min()


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    base.system_library.cache_clear()
    with pytest.raises(BweError, match="apt-get install libopus0"):
        opus.opus("9")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("evs", "unknown codec"),
        ("opus:fast", "opus:fast"),
        ("amr-wb:7", "6.6, 8.85"),
        ("lyra:nowhere", "soundstream_encoder"),
        ("command:true", "must read"),
        ("command:no-such-program {input} {output}", "cannot run"),
        ("command:false {input} {output}", "status 1"),
        ("command:true {input} {output}", "wrote nothing"),
    ],
)
def test_bad_codecs_are_named(spec, message):
    with pytest.raises(BweError, match=message):
        find_codec(spec)
