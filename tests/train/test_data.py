import numpy as np
import pytest
import soundfile
import torch
from scipy import signal

from bwe.audio import Layout, resample, writing
from bwe.data.corpus import find_recordings
from bwe.errors import BweError
from bwe.train import spectra
from bwe.train.data import Minibatch, Rounds
from bwe.train.losses import LOSSES, Comparison
from bwe.train.recipe import RECIPES, Data, load_recipe, recipe_of
from bwe.train.survey import survey
from tests.speech import speech, write_corpus


def clips_of(folder):
    return survey(find_recordings(folder, for_training=True), 32000, folder / "copies")


def test_unreadable_and_narrow_files_are_reported_and_skipped(tmp_path, caplog):
    write_corpus(tmp_path, 1)
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "upsampled.wav", resample(speech(16000, 2), 16000, 48000), 48000)
    soundfile.write(tmp_path / "cut.wav", resample(speech(26000, 2), 26000, 48000), 48000, "FLOAT")
    soundfile.write(tmp_path / "silent.wav", np.zeros(32000), 32000)
    found = {clip.path.name: clip.bandwidth_hz for clip in clips_of(tmp_path)}
    assert found == {"cut.wav": pytest.approx(12500, abs=400), "take.flac": pytest.approx(15700, abs=100)}
    for message in ("text.wav: unreadable", "upsampled.wav: too narrow", "silent.wav: too short, silent"):
        assert message in caplog.text


def test_a_format_that_cannot_be_read_at_random_is_decoded_once(tmp_path):
    (tmp_path / "speech").mkdir()
    with writing(tmp_path / "speech/memo.m4a", Layout(32000, 1, "PCM_16")) as writer:
        writer.write(speech(32000, 2)[:, None])
    recordings = find_recordings(tmp_path / "speech", for_training=True)
    (clip,) = survey(recordings, 16000, tmp_path / "copies")
    written = clip.path.stat().st_mtime_ns
    assert (clip.lossy, clip.seconds) == (True, pytest.approx(2, abs=0.1))
    assert survey(recordings, 16000, tmp_path / "copies") == [clip]
    assert clip.path.stat().st_mtime_ns == written


def test_a_round_is_repeatable_varied_and_aligned(tmp_path):
    data = Data(batch_size=2, crop_seconds=0.4, codecs={"clean": 1, "opus:24": 1, "g722": 1})
    rounds = Rounds(clips_of(write_corpus(tmp_path)), data, (16000,), 32000, (0,))
    first, again, other = rounds[0], rounds[0], rounds[1]
    assert all(torch.equal(a.narrow, b.narrow) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].wide, other[0].wide)
    pairs = ((resample(batch.wide[0, 0].numpy(), 32000, 16000), batch.narrow[0, 0].numpy()) for batch in first)
    lags = [signal.correlate(np.diff(narrow), np.diff(wide)).argmax() - (len(wide) - 2) for wide, narrow in pairs]
    assert np.mean(np.abs(lags) <= 1) > 0.9


@pytest.mark.parametrize(("codec", "quieter"), [("opus:6", True), ("telephone+g722", False)])
def test_a_target_takes_the_level_that_its_line_leaves(tmp_path, codec, quieter):
    clips = clips_of(write_corpus(tmp_path, 1))

    def segment(codec):
        data = Data(batch_size=1, crop_seconds=1, codecs={codec: 1}, augment=False)
        return Rounds(clips, data, (16000,), 32000, ()).segment(16000, np.random.default_rng(0))

    def level_db(audio, rate):
        return 10 * np.log10(signal.welch(audio, rate, nperseg=rate // 50)[1][7:68].sum())

    clean, coded = segment("clean"), segment(codec)
    assert level_db(coded.wide, 32000) == pytest.approx(level_db(coded.narrow, 16000), abs=0.3)
    assert (level_db(clean.wide, 32000) - level_db(coded.wide, 32000) > 0.5) == quieter


def test_resampled_files_reach_as_high_as_those_at_the_output_rate(tmp_path):
    rng = np.random.default_rng(0)
    for rate in (32000, 48000):
        soundfile.write(tmp_path / f"{rate}.wav", rng.normal(0, 0.1, 3 * rate), rate)
    rounds = Rounds(clips_of(tmp_path), Data(batch_size=2, crop_seconds=1, augment=False), (16000,), 32000, ())
    segments = [rounds.segment(16000, rng) for _ in range(8)]
    assert np.ptp([segment.wide.std() for segment in segments]) > 0.01  # Both files were drawn.
    for segment in segments:
        _, power = signal.welch(segment.wide, 32000, nperseg=320)
        assert segment.bandwidth_hz > 15600
        assert power[150:157].mean() == pytest.approx(power[80:140].mean(), rel=0.1)


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "edge_level"])
def test_a_loss_sees_errors_only_where_the_target_has_content(name):
    wide = torch.from_numpy(speech(32000, 1))[None, None]
    hiss = signal.sosfilt(
        signal.butter(16, 14000, "highpass", fs=32000, output="sos"), np.random.default_rng(0).normal(0, 0.01, 32000)
    )
    output = wide + torch.from_numpy(hiss * np.hanning(32000)).float()

    def loss(audio, bandwidth_hz):
        batch = Minibatch(wide[..., ::2], wide, torch.tensor([bandwidth_hz]), torch.tensor([False]))
        return LOSSES[name](Comparison(audio, batch, 32000, (64, 16, 4))).item()

    assert loss(output, 9000.0) - loss(wide, 9000.0) < 0.02 * (loss(output, 16000.0) - loss(wide, 16000.0))


def loss_of(name, output, target):
    batch = Minibatch(target[..., ::2], target, torch.tensor([16000.0]), torch.tensor([False]))
    return LOSSES[name](Comparison(output, batch, 32000, (64,))).item()


def test_the_edge_loss_sees_only_the_old_band_edge():
    wide = 0.1 * torch.randn(1, 1, 32000, generator=torch.manual_seed(0))

    def halved(low_hz, high_hz):
        spectrum = torch.fft.rfft(wide)
        spectrum[..., low_hz:high_hz] /= 2
        return loss_of("edge_level", torch.fft.irfft(spectrum), wide)

    assert (halved(7600, 8400), halved(8400, 16000)) == pytest.approx((np.log(2), 0), abs=0.01)


def test_overshoot_is_one_sided_and_structure_is_blind_to_level():
    wide = torch.from_numpy(speech(32000, 1))[None, None]
    assert [loss_of("overshoot", gain * wide, wide) for gain in (0.5, 2)] == pytest.approx([0, np.log(2)], abs=0.05)
    assert loss_of("band_structure", 2 * wide, wide) < 0.01 < 0.2 < loss_of("band_structure", wide.roll(3200), wide)


def test_a_checkpoint_finds_its_recipe():
    assert [recipe_of(load_recipe(name).model) for name in ("streamwsr", "ubgan_paper")] == ["streamwsr", "ubgan_paper"]
    with pytest.raises(BweError, match="--recipe"):
        recipe_of({"family": "streamwsr", "blocks": 1})


def test_the_holes_of_a_lossy_target_are_masked():
    spectrum = torch.fft.rfft(torch.randn(2, 1, 32000, generator=torch.manual_seed(0)))
    spectrum[..., 10000:12000] = 0
    wide = 0.1 * torch.fft.irfft(spectrum)
    batch = Minibatch(wide[..., ::2], wide, torch.tensor([16000.0, 16000.0]), torch.tensor([True, False]))
    mask = Comparison(wide, batch, 32000, (64,)).powers(512, 256).mask[:, 2:-2].mean(1)
    assert (mask[0, 11000 * 512 // 32000], mask[0, 14000 * 512 // 32000], mask[1].min()) == (0, 1, 1)


def test_the_mdct_keeps_energy():
    audio = torch.randn(1, 1, 4000, generator=torch.manual_seed(0))
    assert spectra.mdct(audio, 40).square().sum().item() == pytest.approx(audio.square().sum().item(), rel=1e-5)


def test_recipes_extend_and_take_overrides(tmp_path):
    assert len([load_recipe(path.stem) for path in RECIPES.glob("*.toml")]) == 7
    (tmp_path / "mine.toml").write_bytes('extends = "ubgan_guided"\r\n[data]\r\nbatch_size = 3\r\n'.encode("utf-8-sig"))
    recipe = load_recipe(str(tmp_path / "mine.toml"), ["pretrain.optimiser.learning_rate = 1e-5"])
    assert (recipe.data.batch_size, recipe.pretrain.optimiser.learning_rate, recipe.model["carrier"]) == (3, 1e-5, True)


@pytest.mark.parametrize(
    ("change", "message"), [("data.batchsize=3", "batchsize"), ("data.batch_size=0", "batch_size"), ("x", "TOML")]
)
def test_a_mistake_in_a_recipe_is_named(change, message):
    with pytest.raises(BweError, match=message):
        load_recipe("ubgan_blind", [change])
