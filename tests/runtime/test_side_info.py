import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bwe
from bwe.runtime.side_info import SideInfo, weights_tag
from tests.runtime.graphs import HOP, SLACK_HOPS, noise, running

CODES = np.random.default_rng(0).integers(0, 16, 51).astype(np.int32)
AUDIO = noise(50 * HOP + 7)


def guided_by(codes):
    return (AUDIO + 0.01 * codes.repeat(HOP)[: len(AUDIO)]).repeat(2)


@pytest.fixture
def model():
    return running(guided=True)


@pytest.fixture
def file(tmp_path, model):
    SideInfo(CODES[:, None], weights_tag(model.contract.weights)).write(tmp_path / "call.side")
    return tmp_path / "call.side"


def test_a_file_holds_four_bits_a_code_and_guides_like_its_codes(model, file):
    assert file.stat().st_size == 24 + 26
    assert_allclose(model.extend(AUDIO, CODES), guided_by(CODES), atol=1e-6)
    assert_array_equal(model.extend(AUDIO, side_info=file), model.extend(AUDIO, CODES))


def test_channels_keep_their_own_codes(tmp_path):
    SideInfo(CODES.reshape(17, 3), b"8 bytes.").write(tmp_path / "three.side")
    parts = SideInfo.read(tmp_path / "three.side").split(3)
    assert_array_equal(np.hstack([part.codes for part in parts]), CODES.reshape(17, 3))


@pytest.mark.parametrize("lead", [-3, 0, 51], ids=["late", "in step", "all ahead"])
def test_the_result_does_not_depend_on_when_codes_arrive(model, lead):
    stream, parts, sent = model.stream(), [], 0
    for at in range(0, len(AUDIO), 130):
        due = max(at // HOP + lead, 0)
        parts.append(stream.process(AUDIO[at : at + 130], CODES[sent:due]))
        sent = due
    assert_array_equal(np.concatenate([*parts, stream.flush(side_info=CODES[sent:])]), model.extend(AUDIO, CODES))


def test_codes_missing_at_the_end_count_as_lost(model):
    lost = np.where(np.arange(51) < 51 - SLACK_HOPS, CODES, -1)
    assert_allclose(model.extend(AUDIO, CODES[:-SLACK_HOPS]), guided_by(lost), atol=1e-6)
    assert_array_equal(model.extend(AUDIO, np.pad(CODES, (0, SLACK_HOPS))), model.extend(AUDIO, CODES))


@pytest.mark.parametrize("code", [5, np.int32(5), np.int32([5]), [5], np.uint8([[5]])], ids=repr)
def test_step_takes_a_code_in_any_form(model, code):
    assert model.stream().step(np.zeros(HOP, np.float32), side_info=code)[-1] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1] + b"\xff", "damaged"),
        (lambda data: b"", "not a side-information file"),
        (lambda data: data[:4] + b"\x02" + data[5:], "version 2"),
        (lambda data: data[:8] + b"anothers" + data[16:], "other weights"),
    ],
)
def test_a_bad_file_is_refused_by_name(model, file, change, message):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(bwe.BweError, match=f"call.side.*{message}"):
        model.extend(AUDIO, file)


@pytest.mark.parametrize("hops", [30, 70])
def test_a_file_for_other_audio_is_refused_by_name(model, file, hops):
    with pytest.raises(bwe.BweError, match=rf"call\.side is for audio of another length.*51 hops.*{hops}"):
        model.extend(noise(hops * HOP), file)


def test_other_mistakes_are_named(model):
    hop = AUDIO[:HOP]
    for call, message in [
        (lambda: model.extend(hop), "needs side information"),
        (lambda: model.stream().process(AUDIO), "needs side information"),
        (lambda: model.stream().step(hop), "-1 for a lost code"),
        (lambda: model.stream().step(hop, 16), "from 0 to 15"),
        (lambda: model.extend(hop, [-2]), "from 0 to 15"),
        (lambda: model.extend(hop, [0.5]), "integers"),
        (lambda: model.extend(hop, "absent.side"), "cannot read absent.side"),
        (lambda: running().stream().step(hop, 3), "takes no side_info"),
    ]:
        with pytest.raises(bwe.BweError, match=message):
            call()
