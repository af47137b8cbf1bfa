"""One pass over a corpus that finds each file's length and bandwidth, and leaves out what cannot teach anything."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal
from tqdm import tqdm

from bwe.corpus import Recording
from bwe.errors import BweError

log = logging.getLogger(__name__)
LOSSY = ("MPEG", "VORBIS", "OPUS", "ADPCM", "GSM")
LOOK_SECONDS = 10
LEAST_BANDWIDTH = 0.7  # Of the output's Nyquist frequency.
FULL_BANDWIDTH = 0.98  # Of a Nyquist frequency: above it, a recording holds only a filter's roll-off.
LEAST_SECONDS = 0.2


@dataclass(frozen=True)
class Clip:
    path: Path
    speaker: str
    rate: int
    frames: int
    bandwidth_hz: float
    lossy: bool

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


def survey(recordings: list[Recording], output_rate: int) -> list[Clip]:
    """The usable recordings. Each one left out is logged with the reason."""
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda recording: _examine(recording, output_rate), recordings)
        clips = [clip for clip in tqdm(results, "reading", len(recordings), leave=False, disable=None) if clip]
    if not clips:
        least_hz = LEAST_BANDWIDTH * output_rate / 2
        raise BweError(f"none of the {len(recordings)} recordings is readable and reaches {least_hz:.0f} Hz")
    return clips


def _examine(recording: Recording, output_rate: int) -> Clip | None:
    try:
        with recording.path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            file.seek(max(0, (file.frames - LOOK_SECONDS * file.samplerate) // 2))
            audio = file.read(LOOK_SECONDS * file.samplerate, "float32", always_2d=True)[:, 0]
            rate, frames, lossy = file.samplerate, file.frames, any(kind in file.subtype for kind in LOSSY)
    except (OSError, soundfile.LibsndfileError) as error:
        reason = f"unreadable ({getattr(error, 'strerror', None) or getattr(error, 'error_string', error)})"
    else:
        if len(audio) < LEAST_SECONDS * rate or not audio.any() or not np.isfinite(audio).all():
            reason = "too short, silent or not finite"
        elif (bandwidth := _bandwidth_hz(audio, rate)) < LEAST_BANDWIDTH * output_rate / 2:
            reason = f"too narrow (it ends near {bandwidth:.0f} Hz)"
        else:
            return Clip(recording.path, recording.speaker, rate, frames, bandwidth, lossy)
    log.warning("skipped %s: %s", recording.path, reason)
    return None


def _bandwidth_hz(audio: np.ndarray, rate: int) -> float:
    """Where the mean spectrum ends: at a cliff that it never climbs again, or else at the Nyquist frequency."""
    frequencies, power = signal.welch(audio, rate, "blackmanharris", rate // 100, 0)
    level = 10 * np.log10(power + 1e-30)
    highest_beyond = np.maximum.accumulate(level[::-1])[::-1]
    reach = 8  # 800 Hz
    cliffs = np.flatnonzero((level[:-reach] - highest_beyond[reach:] > 18) & (frequencies[:-reach] > 2500))
    if not len(cliffs):
        return FULL_BANDWIDTH * rate / 2
    return float(frequencies[np.flatnonzero(highest_beyond > level[cliffs[0]] - 6)[-1]])
