"""Batches of narrow input and wide target, read from disk as they are needed."""

from __future__ import annotations

import logging
from collections import Counter
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
from numpy.random import Generator
from scipy import fft, signal
from torch import Tensor

from bwe.audio import TELEPHONE_HZ
from bwe.data.narrowing import check_line, through_line
from bwe.train import augment
from bwe.train.recipe import Data
from bwe.train.survey import FULL_BANDWIDTH, Clip

log = logging.getLogger(__name__)
ROUND_STEPS = 48
SEGMENT_CROPS = 2  # A segment's length, in crops.
NOT_SPEECH_SHARE = 0.03
MARGIN = 512  # Zeros between a segment's two ends, which Fourier resampling joins.


class Minibatch(NamedTuple):
    """`narrow` and `wide` are `[batch, 1, time]`; the rest say where each target has content."""

    narrow: Tensor
    wide: Tensor
    bandwidth_hz: Tensor
    lossy: Tensor


class Segment(NamedTuple):
    narrow: np.ndarray
    wide: np.ndarray
    bandwidth_hz: float
    lossy: bool


class Rounds(torch.utils.data.Dataset[list[Minibatch]]):
    """Item r is the batches of `ROUND_STEPS` steps, and depends on nothing but r and the seed.

    Coding costs nearly as much as a small network's step, so a round codes a pool of segments once and cuts several
    crops from each. Memory does not grow with the corpus, and a resumed run needs only its step number.
    """

    def __init__(
        self, clips: list[Clip], data: Data, input_rates: tuple[int, ...], output_rate: int, seed: tuple[int, ...]
    ) -> None:
        self.clips, self.data, self.input_rates, self.output_rate, self.seed = (
            clips,
            data,
            input_rates,
            output_rate,
            seed,
        )
        self.crop_frames = max(1, round(data.crop_seconds * 50))  # Of 20 ms, which every network's hop divides.
        self.chances = chances(clips, data.lossless_share)
        self.has_native_rate = any(clip.rate == output_rate for clip in clips)
        self.codecs = {spec: weight for spec, weight in data.codecs.items() if weight}
        for spec in self.codecs:
            check_line(spec, max(input_rates))

    def __getitem__(self, index: int) -> list[Minibatch]:
        rng = np.random.default_rng([*self.seed, index])
        size, rates = self.data.batch_size, self.input_rates
        count = max(size, size * ROUND_STEPS // (len(rates) * self.data.crops_per_segment))
        pools = [[self.segment(rate, rng) for _ in range(count)] for rate in rates]
        chosen = (
            [pools[step % len(rates)][i] for i in rng.choice(count, size, replace=False)] for step in range(ROUND_STEPS)
        )
        return [collate([self._crop(segment, rng) for segment in segments]) for segments in chosen]

    def segment(self, input_rate: int, rng: Generator) -> Segment:
        rate, varied = self.output_rate, self.data.augment
        samples = SEGMENT_CROPS * self.crop_frames * rate // 50
        clip = self.clips[rng.choice(len(self.clips), p=self.chances)]
        # Playing faster or slower makes new voices out of few.
        speed = np.exp(rng.uniform(-0.18, 0.18)) if varied and rng.random() < 0.8 else 1.0
        # Files that need no resampling teach the very top, and a resampler's roll-off must not unteach it.
        wide = read_stretch(clip, samples, rate / speed, rng, flat=self.has_native_rate)
        bandwidth_hz, lossy = clip.bandwidth_hz * speed, clip.lossy
        if self.has_native_rate:
            bandwidth_hz = min(bandwidth_hz, FULL_BANDWIDTH * rate / 2)
        if not varied:
            narrow = soxr.resample(wide, rate, input_rate)
        else:
            if rng.random() < NOT_SPEECH_SHARE:
                wide, bandwidth_hz, lossy = augment.not_speech(samples, rate, input_rate, rng), rate / 2, False
            else:
                wide = augment.vary_recording(wide, rate, rng)
            narrow = augment.vary_line(augment.vary_narrowing(wide, rate, input_rate, rng), input_rate, rng)
        # No codec runs below 8 kHz.
        weights = np.array(list(self.codecs.values()))
        spec = str(rng.choice(list(self.codecs), p=weights / weights.sum())) if input_rate >= 8000 else "clean"
        coded = through_line(narrow, input_rate, spec)
        # Codecs at low rates lose about 1 dB, and an added band at the original's level would be that much too loud.
        gain = 1.0 if spec == "clean" else speech_level(coded, input_rate) / speech_level(narrow, input_rate)
        return Segment(coded, wide * gain, bandwidth_hz, lossy)

    def _crop(self, segment: Segment, rng: Generator) -> Segment:
        factor, length = len(segment.wide) // len(segment.narrow), len(segment.narrow) // SEGMENT_CROPS
        start, sign = rng.integers(len(segment.narrow) - length + 1), np.float32(rng.choice([-1, 1]))
        narrow, wide = segment.narrow[start : start + length], segment.wide[start * factor : (start + length) * factor]
        return segment._replace(narrow=sign * narrow, wide=sign * wide)


def collate(segments: list[Segment]) -> Minibatch:
    narrow, wide, bandwidth_hz, lossy = (torch.from_numpy(np.array(field)) for field in zip(*segments, strict=True))
    return Minibatch(narrow[:, None], wide[:, None], bandwidth_hz.float(), lossy)


def chances(clips: list[Clip], lossless_share: float) -> np.ndarray:
    """Draw speakers by their length to the power 2/3, and lossless files at least `lossless_share` of the time."""
    spoken: Counter[str] = Counter()
    for clip in clips:
        spoken[clip.speaker] += clip.frames * 1000 // clip.rate
    odds = np.array([clip.seconds / spoken[clip.speaker] ** (1 / 3) for clip in clips])
    odds /= odds.sum()
    lossy = np.array([clip.lossy for clip in clips])
    if 0 < (share := odds[~lossy].sum()) < lossless_share and lossy.any():
        odds *= np.where(lossy, (1 - lossless_share) / (1 - share), lossless_share / share)
    return odds


def speech_level(audio: np.ndarray, rate: int, top_hz: int = TELEPHONE_HZ[1]) -> float:
    """The amplitude in the telephone band, which every line passes, plus a little that keeps silence's ratio at 1."""
    low, high = (hz * len(audio) // rate for hz in (TELEPHONE_HZ[0], top_hz))
    return float(np.linalg.norm(fft.rfft(audio)[low:high])) + 1e-2


def read_stretch(clip: Clip, samples: int, rate: float, rng: Generator, flat: bool) -> np.ndarray:
    """A random stretch of the first channel, `samples` long at `rate`; a short file is padded with silence.

    With `flat` it has no roll-off below the Nyquist frequency.
    """
    frames = int(samples * clip.rate / rate) + 1
    start = rng.integers(max(1, clip.frames - frames))
    try:
        audio, _ = soundfile.read(clip.path, frames, start, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        log.warning("skipped a damaged part of %s: %s", clip.path, error.error_string)
        return np.zeros(samples, np.float32)
    audio = np.nan_to_num(audio[:, 0], posinf=0, neginf=0)
    if flat and rate != clip.rate:
        size = fft.next_fast_len(len(audio) + MARGIN, real=True)
        audio = signal.resample(np.pad(audio, (0, size - len(audio))), round(size * rate / clip.rate))[:samples]
    else:
        audio = soxr.resample(audio, clip.rate, rate)[:samples]
    return np.pad(audio, (0, samples - len(audio)))
