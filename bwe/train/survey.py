"""One pass over a corpus that finds each file's length and bandwidth, and leaves out what cannot teach anything."""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal
from tqdm import tqdm

from bwe.audio import AudioReader, Layout, writing
from bwe.data.corpus import Recording
from bwe.errors import BweError

log = logging.getLogger(__name__)
LOSSY = ("MPEG", "VORBIS", "OPUS", "ADPCM", "GSM")
SEEKABLE = (".wav", ".flac", ".mp3", ".ogg", ".aif", ".aiff")  # Crops are read straight from these.
LOOK_SECONDS = 10
LEAST_BANDWIDTH = 0.7  # Of the output's Nyquist frequency...
WIDE_ENOUGH_HZ = 11200  # ...unless that is more than this.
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


def survey(recordings: list[Recording], output_rate: int, copies: Path) -> list[Clip]:
    """The usable recordings. Each one left out is logged with the reason.

    Those in a format that cannot be read at random are decoded into the folder `copies`, once.
    """
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda recording: _examine(recording, output_rate, copies), recordings)
        clips = [clip for clip in tqdm(results, "reading", len(recordings), leave=False, disable=None) if clip]
    if not clips:
        raise BweError(
            f"none of the {len(recordings)} recordings is readable and reaches {_least_hz(output_rate):.0f} Hz"
        )
    return clips


def _least_hz(output_rate: int) -> float:
    return min(LEAST_BANDWIDTH * output_rate / 2, WIDE_ENOUGH_HZ)


def _seekable(path: Path, copies: Path) -> tuple[Path, bool]:
    """A file with the recording's samples, and whether it hides that they were coded with loss."""
    if path.suffix.lower() in SEEKABLE:
        return path, False
    facts = path.resolve(), path.stat().st_size, path.stat().st_mtime_ns
    copy = copies / f"{hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]}.flac"
    with AudioReader(path) as reader:
        if not copy.exists():
            copies.mkdir(parents=True, exist_ok=True)
            with writing(copy, Layout(reader.rate, 1, "PCM_24")) as writer:
                for block in reader.blocks():
                    writer.write(block[:, :1])
            reader.log_damage()
        return copy, reader.lossy


def _examine(recording: Recording, output_rate: int, copies: Path) -> Clip | None:
    try:
        path, lossy = _seekable(recording.path, copies)
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            file.seek(max(0, (file.frames - LOOK_SECONDS * file.samplerate) // 2))
            audio = file.read(LOOK_SECONDS * file.samplerate, "float32", always_2d=True)[:, 0]
            rate, frames, lossy = file.samplerate, file.frames, lossy or any(kind in file.subtype for kind in LOSSY)
    except (BweError, OSError, soundfile.LibsndfileError) as error:
        reason = f"unreadable ({getattr(error, 'strerror', None) or getattr(error, 'error_string', error)})"
    else:
        if len(audio) < LEAST_SECONDS * rate or not audio.any() or not np.isfinite(audio).all():
            reason = "too short, silent or not finite"
        elif (bandwidth := _bandwidth_hz(audio, rate)) < _least_hz(output_rate):
            reason = f"too narrow (it ends near {bandwidth:.0f} Hz)"
        else:
            return Clip(path, recording.speaker, rate, frames, bandwidth, lossy)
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
