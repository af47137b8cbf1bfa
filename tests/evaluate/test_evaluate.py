import json

import numpy as np
import pytest
import soundfile
from scipy import signal

import bwe
from bwe.audio import SAMPLE, find_audio, read, resample
from bwe.cli.evaluate import main
from bwe.data.corpus import find_recordings
from bwe.evaluate import metrics
from bwe.evaluate.artefacts import Artefacts
from bwe.evaluate.protocol import Protocol
from bwe.evaluate.recognition import error_rates
from tests.speech import SHARED, kept_db, needs_shared, speech, write_corpus


def report_of(tmp_path, *arguments):
    assert main([*map(str, arguments), "--report", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    return report, {(row["codec"], row["system"]): row["scores"] for row in report["rows"]}


def test_lsd_counts_decades_of_power():
    noise = np.random.default_rng(0).standard_normal(32000)
    assert metrics.lsd(noise, noise, 32000) == 0
    assert metrics.lsd(noise, 10 * noise, 32000) == pytest.approx(2)


@pytest.mark.parametrize(("fault", "least_db"), [("tone_db", 4), ("seam_db", 6), ("hole_db", 10)])
def test_each_artefact_is_found_and_clean_noise_has_none(fault, least_db):
    noise, other = np.random.default_rng(0).standard_normal((2, 32000 * 30))
    if fault == "tone_db":
        faulty = other + 0.1 * np.sin(2 * np.pi * 11000 / 32000 * np.arange(len(other)))
    else:
        stop = (7700, 8300) if fault == "seam_db" else (12000, 13000)
        faulty = signal.sosfilt(signal.butter(4, stop, "bandstop", fs=32000, output="sos"), other)
    clean, found = Artefacts(32000, 8000), Artefacts(32000, 8000)
    clean.add(noise, other)
    found.add(noise, faulty)
    assert max(clean.scores().values()) < 1.5
    assert found.scores()[fault] > least_db


def test_error_rates_ignore_case_and_punctuation():
    assert error_rates(["Call Stella, now.", "A b"], [" call stella now", "a c"]) == {
        "wer": 20,
        "cer": pytest.approx(100 / 18),
    }


def test_a_model_is_scored_beside_resampling_with_its_cost(tmp_path, capsys):
    corpus = write_corpus(tmp_path / "corpus", 1)
    (corpus / "broken.wav").write_text("not audio")
    report, scores = report_of(
        tmp_path, corpus, "--model", "ubgan_guided", "--metrics", "lsd", "visqol", "stoi", "artefacts"
    )
    for codec in ("clean", "opus:9", "amr-wb:6.6"):
        plain, widened = scores[codec, "resampling"], scores[codec, "ubgan_guided"]
        assert widened["lsd"] < plain["lsd"] - 0.3 and widened["visqol"] > plain["visqol"]
        assert widened["stoi"] == pytest.approx(plain["stoi"], abs=0.01)
    assert (report["version"], report["parameters"] // 1000) == (1, 254)
    assert 0.12 < report["gmacs"] < 0.22
    printed = capsys.readouterr()
    assert "| amr-wb:6.6 | ubgan_guided |" in printed.out and "broken.wav" in printed.err


def test_another_tools_late_48_khz_files_are_aligned_and_scored(tmp_path, capsys):
    corpus = write_corpus(tmp_path / "corpus")
    common = [corpus, "--codecs", "clean", "opus:9", "--metrics", "lsd", "stoi"]
    assert main([*map(str, common), "--write-inputs", str(tmp_path / "in")]) == 0
    for path in find_audio(tmp_path / "in"):
        target = (tmp_path / "out" / path.relative_to(tmp_path / "in")).with_suffix(".aiff")
        target.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(target, np.pad(read(path, 48000)[0][:, 0], (900, 0)), 48000, "FLOAT")
    _, scores = report_of(tmp_path, *common, "--outputs", tmp_path / "out")
    for codec in ("clean", "opus:9"):
        assert scores[codec, str(tmp_path / "out")] == pytest.approx(scores[codec, "resampling"], abs=0.01)
    target.unlink()
    assert main([*map(str, common), "--outputs", str(tmp_path / "out")]) == 1
    assert "take.wav is missing" in capsys.readouterr().err


def test_recordings_that_differ_only_in_suffix_get_an_input_each(tmp_path):
    for seed, name in enumerate(["a.wav", "a.flac", "b.wav"]):
        soundfile.write(tmp_path / name, speech(32000, 1, seed), 32000)
    assert main([str(tmp_path), "--codecs", "clean", "--write-inputs", str(tmp_path / "in")]) == 0
    assert {path.name for path in (tmp_path / "in" / "clean").iterdir()} == {"a.wav.wav", "a.flac.wav", "b.wav"}


@pytest.mark.parametrize(
    ("options", "message"), [(["--model", "ubgan_guided_encoder"], "cannot be scored"), (["--codecs", "mp9"], "mp9")]
)
def test_what_cannot_be_scored_is_refused(options, message, capsys):
    assert main([str(SAMPLE), "--metrics", "lsd", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_the_2f_model_ranks_bandwidths_and_leaves_its_input_alone():
    wide = speech(48000, 2).astype(np.float64)
    before = wide.copy()
    wider, narrower = (
        metrics.two_f(wide, resample(resample(wide, 48000, rate), rate, 48000), 48000) for rate in (16000, 4000)
    )
    assert 0 <= narrower < wider <= 100
    np.testing.assert_array_equal(wide, before)


@pytest.mark.full
def test_whisper_is_held_to_a_transcript_or_else_to_the_original(tmp_path):
    soundfile.write(tmp_path / "take.wav", speech(16000), 16000)
    arguments = [
        tmp_path,
        "--model",
        "streamwsr_8k",
        "--metrics",
        "wer",
        "--whisper",
        "openai/whisper-tiny",
        "--no-baseline",
    ]
    assert report_of(tmp_path, *arguments)[1]["clean", "streamwsr_8k"]["wer"] < 30
    (tmp_path / "take.txt").write_text("Something else entirely.")
    assert report_of(tmp_path, *arguments)[1]["clean", "streamwsr_8k"]["wer"] >= 100


@pytest.mark.full
@needs_shared
@pytest.mark.parametrize(("name", "codec"), [("ubgan_blind", "amr-wb:6.6"), ("streamwsr_2k", "clean")])
def test_the_given_band_of_every_file_is_kept(name, codec):
    model = bwe.load(name)
    recordings = find_recordings(SHARED / "speech/dev", for_training=False)
    protocol = Protocol(recordings, model.input_rate, model.output_rate, [codec], 10)
    for file, original, _ in protocol.originals():
        ((_, trial),) = protocol.trials(file, original)
        assert kept_db(trial.narrow, model.extend(trial.narrow)) > 35


@pytest.mark.full
@needs_shared
@pytest.mark.parametrize(
    ("model", "codec", "lsd", "visqol", "visqol_to_reach"),
    [
        ("ubgan_blind", "clean", 2.61, 2.39, 3.50),
        ("ubgan_blind", "opus:9", 2.63, 2.27, 3.35),
        ("ubgan_blind", "amr-wb:6.6", 2.72, 2.19, 3.10),
        ("streamwsr_8k", "clean", 2.70, 4.14, 4.60),
        ("streamwsr_4k", "clean", 3.58, 3.22, 4.12),
        ("streamwsr_2k", "clean", 4.02, 2.35, 3.60),
    ],
)
def test_resampling_scores_as_measured_elsewhere_and_the_model_keeps_its_score(
    tmp_path, model, codec, lsd, visqol, visqol_to_reach
):
    """StreamWSR's targets; and for UBGAN, whose targets are in the next test, floors under the model card's scores."""
    _, scores = report_of(
        tmp_path, SHARED / "speech/dev", "--model", model, "--codecs", codec, "--metrics", "lsd", "visqol"
    )
    assert scores[codec, "resampling"] == pytest.approx({"lsd": lsd, "visqol": visqol}, abs=0.05)
    assert scores[codec, model]["visqol"] >= visqol_to_reach


@pytest.mark.full
@needs_shared
@pytest.mark.parametrize(
    ("model", "rate", "codec", "least"),
    [
        ("ubgan_blind", 16000, "clean", {"nisqa": 4.524 - 0.08}),
        ("ubgan_blind", 16000, "opus:9", {"nisqa": 3.467 - 0.08}),
        ("ubgan_blind", 16000, "amr-wb:6.6", {"nisqa": 3.300 - 0.08}),
        ("fullband", 16000, "clean", {"visqol": 3.60, "nisqa": 4.49}),
        ("fullband", 16000, "opus:9", {"visqol": 3.45, "nisqa": 3.45}),
        ("fullband", 16000, "amr-wb:6.6", {"visqol": 3.17, "nisqa": 3.32}),
        ("fullband", 8000, "clean", {"visqol": 3.25, "nisqa": 3.92}),
        ("fullband", 8000, "telephone+g711:mu", {"nisqa": 3.05}),
        ("fullband", 11025, "clean", {"visqol": 3.25, "nisqa": 4.27}),
        ("fullband", 24000, "clean", {"visqol": 4.10}),
    ],
)
def test_the_targets_that_the_model_card_gives_as_met(tmp_path, monkeypatch, model, rate, codec, least):
    monkeypatch.setattr("torchmetrics.functional.audio.nisqa.NISQA_DIR", str(SHARED / "judges/nisqa"))
    options = ["--rates", str(rate), "32000", "--codecs", codec, "--no-baseline", "--metrics", *least]
    _, scores = report_of(tmp_path, SHARED / "speech/dev", "--model", model, *options)
    assert all(scores[codec, model][metric] >= score for metric, score in least.items()), scores


def test_missing_nisqa_weights_say_where_they_belong(tmp_path, monkeypatch):
    from torchmetrics.functional.audio import nisqa

    def offline():
        raise ConnectionError

    monkeypatch.setattr(nisqa, "NISQA_DIR", str(tmp_path))
    monkeypatch.setattr(nisqa, "_download_weights", offline)
    nisqa._load_nisqa_model.cache_clear()
    with pytest.raises(bwe.BweError, match=f"put nisqa.tar.* in {tmp_path}"):
        metrics.nisqa(speech(32000, 1), speech(32000, 1), 32000)
