"""`fullband`'s examples, as band powers. Making one costs far more than learning from it, so each is kept on disk."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import soxr
import torch
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from bwe.data.codecs.base import round_to_16_bits
from bwe.models.fullband import BASS, FEATURES, Ears
from bwe.models.fullband_signals import (
    BASS_LAG_STEPS,
    BASS_RATE,
    BASS_STEPS,
    FRAME,
    HOP,
    RATE,
    TOP_HZ,
    band_centres,
    triangles,
)
from bwe.store.files import replacing
from bwe.train import augment, lines, spectra
from bwe.train.data import ROUND_STEPS, chances, read_stretch, speech_level
from bwe.train.losses import FLOOR, HOLE_DB
from bwe.train.music import music
from bwe.train.recipe import Data
from bwe.train.survey import FULL_BANDWIDTH, Clip

VERSION = 3  # Of the examples; raise it when they change, so that no run meets stale ones.
SEGMENT_HOPS = 400
BANDS_HZ = band_centres(56, 2100, TOP_HZ, 3000)
BAND_SHARES = np.gradient(BANDS_HZ) / (RATE / 2)  # Of the whole spectrum.
WINDOW = 4 * FRAME
KEPT_SHARE = 0.86  # Of a cut-off: nothing may be added below it.
MUSIC_SHARE, NOT_SPEECH_SHARE, CHANGE_SHARE = 0.08, 0.04, 0.15
PAUSE_SHARE = 10**-1.5  # Of the input's power: the most that steady noise may be given.


class Sketch(NamedTuple):
    """Hops of one example or, with a first axis, of a batch. Powers and amplitudes count against the running level.

    Each field is `[hops, values]`. The three that have bands hold a hop's two frames side by side.
    """

    features: Tensor
    tones: Tensor
    log_level: Tensor
    log_total: Tensor  # The input's whole power.
    log_given: Tensor
    log_wanted: Tensor
    known: Tensor  # 1 where the recording tells what belongs in a band.
    kept_khz: Tensor
    lacks_bass: Tensor
    given_bass: Tensor
    wanted_bass: Tensor


_WIDTHS = [FEATURES, BASS_STEPS * BASS, 1, 1, *[2 * len(BANDS_HZ)] * 3, 1, 1, BASS_STEPS, BASS_STEPS]


class Pair(NamedTuple):
    """A segment's input and target, and for each of its hops what the line took away."""

    narrow: np.ndarray
    wide: np.ndarray
    cut_hz: np.ndarray
    lacks_bass: np.ndarray
    top_hz: float = RATE
    lossy: bool = False


class Pool(torch.utils.data.Dataset[list[Sketch]]):
    """Item r is the batches of `ROUND_STEPS` steps, cut from `data.pool_segments` segments that the seed decides."""

    def __init__(self, clips: list[Clip], data: Data, seed: tuple[int, ...], directory: Path) -> None:
        self.clips, self.data, self.seed = clips, data, seed
        self.chances = chances(clips, data.lossless_share)
        self.lines = {line: weight for line, weight in data.lines.items() if weight}
        for line in self.lines:
            lines.check(line, RATE)
        makers = [
            VERSION,
            seed,
            self.lines,
            data.augment,
            data.lossless_share,
            [(c.path.name, c.frames) for c in clips],
        ]
        self.folder = directory / "pool" / hashlib.sha256(msgspec.json.encode(makers)).hexdigest()[:12]
        self.ears = Ears()

    def __getitem__(self, index: int) -> list[Sketch]:
        rng = np.random.default_rng([*self.seed, 1, index])
        return [
            self.batch(rng.integers(self.data.pool_segments, size=self.data.batch_size), rng)
            for _ in range(ROUND_STEPS)
        ]

    def batch(self, segments: np.ndarray, rng: Generator) -> Sketch:
        hops = min(round(self.data.crop_seconds * RATE / HOP), SEGMENT_HOPS)
        # A stream's first hops, before the level has settled, come up more often than their share.
        starts = rng.integers(-hops // 8, SEGMENT_HOPS - hops + 1, len(segments)).clip(0)
        crops = [self.rows(index)[start : start + hops] for index, start in zip(segments, starts, strict=True)]
        return Sketch(*torch.from_numpy(np.stack(crops)).float().split(_WIDTHS, dim=2))

    def rows(self, index: int) -> np.ndarray:
        path = self.folder / f"{index}.f16"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                torch.cat(sketch(self.pair(index), self.ears), dim=1).half().numpy().tofile(scratch)
        return np.fromfile(path, np.float16).reshape(SEGMENT_HOPS, -1)

    def pair(self, index: int) -> Pair:
        rng, samples = np.random.default_rng([*self.seed, 0, index]), SEGMENT_HOPS * HOP
        kind = rng.random() if self.data.augment else 1
        if kind < MUSIC_SHARE + NOT_SPEECH_SHARE:
            sound = (
                augment.vary_recording(music(samples, RATE, rng), RATE, rng)
                if kind < MUSIC_SHARE
                else augment.not_speech(samples, RATE, int(rng.choice([8000, 16000, RATE])), rng)
            )
            # However narrow it is, nothing is missing from it.
            narrow = self._through_line(sound, rng, lines.FULL if rng.random() < 0.5 else None).audio
            return Pair(narrow, narrow, np.full(SEGMENT_HOPS, RATE), np.zeros(SEGMENT_HOPS, bool))
        wide, top_hz, lossy = self._speech(samples, rng)
        first = second = self._through_line(wide, rng)
        if self.data.augment and rng.random() < CHANGE_SHARE:
            second = self._through_line(wide, rng, lines.FULL if rng.random() < 0.4 else None)
        # One or two changes of line, each at the edge of a hop.
        changed = np.searchsorted(np.sort(rng.integers(30, SEGMENT_HOPS + 60, 2)), np.arange(SEGMENT_HOPS)) == 1
        changed ^= rng.random() < 0.5
        narrow = np.where(changed.repeat(HOP), second.audio, first.audio)
        cut_hz, lacks_bass = (np.where(changed, second[field], first[field]) for field in (1, 2))
        # Codecs at low rates lose about 1 dB, and an added band at the original's level would be that much too loud.
        return Pair(
            narrow,
            wide * (speech_level(narrow, RATE, 2600) / speech_level(wide, RATE, 2600)),
            cut_hz,
            lacks_bass,
            top_hz,
            lossy,
        )

    def _speech(self, samples: int, rng: Generator) -> tuple[np.ndarray, float, bool]:
        clip = self.clips[rng.choice(len(self.clips), p=self.chances)]
        speed = np.exp(rng.uniform(-0.16, 0.17)) if self.data.augment and rng.random() < 0.8 else 1.0
        wide = read_stretch(clip, samples, RATE / speed, rng, flat=False)
        # A short file is repeated, since made-up silence would hide its noise floor.
        wide = np.resize(wide[: max(1, int(clip.seconds / speed * RATE))], samples)
        top_hz = min(clip.bandwidth_hz, 0.96 * FULL_BANDWIDTH * clip.rate / 2) * speed
        return augment.vary_recording(wide, RATE, rng) if self.data.augment else wide, top_hz, clip.lossy

    def _through_line(self, wide: np.ndarray, rng: Generator, line: str | None = None) -> lines.Narrowed:
        weights = np.array(list(self.lines.values()))
        result = lines.narrowed(wide, RATE, line or str(rng.choice(list(self.lines), p=weights / weights.sum())), rng)
        audio, finish = result.audio, rng.random()
        if finish < 0.1:  # A noise floor that came after the line, such as dither.
            audio = audio + rng.standard_normal(len(audio), np.float32) * audio.std() * 10 ** rng.uniform(-4, -2.4)
        return result._replace(audio=round_to_16_bits(audio) if finish < 0.45 else audio)


def band_matrix(size: int) -> np.ndarray:
    """`[bins, bands]`: from the power spectrum of `size` samples to the mean power in each of `BANDS_HZ`."""
    bands = triangles(np.fft.rfftfreq(size, 1 / RATE), np.r_[2 * BANDS_HZ[0] - BANDS_HZ[1], BANDS_HZ, 1.02 * TOP_HZ])
    return (bands / bands.sum(axis=0))[:, 1:-1].astype(np.float32)


_BANDS = torch.from_numpy(band_matrix(WINDOW))


@torch.no_grad()
def sketch(pair: Pair, ears: Ears) -> Sketch:
    """What the network hears of a segment, and what it should add."""
    narrow, wide = (torch.from_numpy(audio.astype(np.float32))[None, None] for audio in pair[:2])
    heard = ears(narrow[None])
    level = heard.level[0].numpy()
    total = narrow.reshape(-1, HOP).square().mean(1, keepdim=True).numpy() + 1e-20

    def powers(audio: Tensor) -> np.ndarray:
        """Each window has the same middle as the cosine frame that starts with its 5 ms."""
        spectrum = spectra.stft(torch.nn.functional.pad(audio, (0, FRAME)), WINDOW, FRAME)[0]
        return (spectra.power(spectrum) @ _BANDS).numpy() + FLOOR

    given, true = powers(narrow), powers(wide)
    kept_hz = KEPT_SHARE * pair.cut_hz[:, None]
    open_bands = kept_hz.repeat(2, 0) < BANDS_HZ
    missing = (true - given).clip(0) * open_bands
    scale = _speech_share(missing @ BAND_SHARES, total[:, 0].repeat(2))[:, None]
    wanted = np.where(open_bands, np.minimum(true, given) + scale * missing, given)
    usual = np.log10(true[:, (BANDS_HZ > 5000) & (BANDS_HZ < 8000)]).mean(1, keepdims=True)
    holes = pair.lossy & (BANDS_HZ > 8000) & (np.log10(true) < usual - HOLE_DB / 10)
    known = (pair.top_hz > BANDS_HZ) & ~holes

    given_bass, true_bass = (
        np.pad(soxr.resample(audio, RATE, BASS_RATE), (0, BASS_LAG_STEPS))[BASS_LAG_STEPS:].reshape(-1, BASS_STEPS)
        for audio in pair[:2]
    )
    lost = (true_bass - given_bass) * pair.lacks_bass[:, None]
    lost = lost * np.sqrt(_speech_share((lost**2).mean(1), total[:, 0]))[:, None]
    # Where the input falls silent and the target does not, these would pass the range of FP16.
    bass = (np.clip(part / np.sqrt(level), -1e3, 1e3) for part in (given_bass, given_bass + lost))
    fields = (
        heard.features[0],
        heard.tones[0],
        np.log(level),
        np.log(total / level),
        *(np.log(part / level.repeat(2, 0)) for part in (given, wanted)),
        known,
        np.minimum(kept_hz, pair.top_hz) / 1000,
        pair.lacks_bass,
        *bass,
    )
    return Sketch(*(torch.as_tensor(field).float().reshape(len(level), -1) for field in fields))


def _speech_share(missing: np.ndarray, total: np.ndarray) -> np.ndarray:
    """How much of the missing power to ask for: all that stands out of its own noise floor, and little of the floor."""
    missing, total = (ndimage.uniform_filter1d(power.astype(float), 5).clip(1e-30) for power in (missing, total))
    floor = np.percentile(missing, 10)
    return np.minimum(1, (PAUSE_SHARE * total + (missing - 2 * floor).clip(0)) / missing)
