"""Audio files and pipes as float32 blocks."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Self

import av
import numpy as np
import soxr

from bwe.audio.decoding import Part, parts
from bwe.audio.layout import Layout
from bwe.audio.source import PIPE, ByteSource
from bwe.audio.timeline import Gap
from bwe.errors import BweError

log = logging.getLogger(__name__)

BLOCK_FRAMES = 1 << 15


@dataclass
class Damage:
    """What a recording lacks.

    Silence stands for `missing_seconds`. `promised_seconds` is the length in its header, if it ends before that.
    It is `broken_off` if it goes on in bytes that cannot be read.
    """

    missing_seconds: float = 0
    promised_seconds: float | None = None
    broken_off: bool = False

    def lines(self, name: str, seconds: float) -> list[str]:
        lines = []
        if self.missing_seconds:
            lines.append(f"{name} is damaged: {self.missing_seconds:.2f} s are missing, and silence takes their place")
        if self.promised_seconds:
            lines.append(f"{name} ends after {seconds:.2f} s, but its header promises {self.promised_seconds:.2f} s")
        if self.broken_off:
            lines.append(f"{name} cannot be read beyond {seconds:.2f} s")
        return lines


class AudioReader:
    """An open recording, read once from front to back. `-` is standard input, and `raw` describes headerless PCM.

    `layout`, `tags` and `lossy` are known at once; `damage` and `seconds` once every block has been read.
    """

    def __init__(self, path: str | Path, raw: Layout | None = None) -> None:
        self.name = "standard input" if path == PIPE else str(path)
        self.damage = Damage()
        self._frames = 0
        try:
            self._source = ByteSource(path)
        except OSError as error:
            raise self._failure(error) from error
        with ExitStack() as stack, self._decoding():
            stack.callback(self._source.close)
            found = parts(self._source, raw)
            stack.callback(found.close)
            if (first := next(found, None)) is None:
                self._raise_any_interrupt()
                raise BweError(f"{self.name} holds no audio")
            self._resources = stack.pop_all()
        self._parts = chain([first], found)
        self.layout, self.tags, self.lossy = first.layout, first.tags, first.lossy
        self.rate, self.channels = self.layout.rate, self.layout.channels

    @property
    def seconds(self) -> float:
        return self._frames / self.rate

    def stop(self) -> None:
        """For a signal handler: end a pipe at what has arrived. `blocks` gives that, then raises KeyboardInterrupt."""
        self._source.stop()

    def _raise_any_interrupt(self) -> None:
        if self._source.interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            self._raise_any_interrupt()
            raise self._failure(error) from error

    def _failure(self, error: av.FFmpegError | OSError) -> BweError:
        if isinstance(error, av.FFmpegError):
            # Its codes tell a user nothing: an empty file, a playlist or a text may each give "Invalid argument".
            return BweError(f"{self.name} is not readable audio: it is in no known format, or is too damaged")
        return BweError(f"cannot read {self.name}: {error.strerror}")

    def blocks(self, frames: int = BLOCK_FRAMES) -> Iterator[np.ndarray]:
        """Yield finite float32 `[frames, channels]` blocks, of which the last may be shorter. There is at least one."""
        with self._decoding():
            for block in _regrouped(self._pieces(), frames):
                if not np.isfinite(block).all():
                    raise BweError(f"{self.name} holds NaN or infinity")
                yield block
        self._raise_any_interrupt()
        if not self._frames:
            raise BweError(f"{self.name} holds no audio")

    def _pieces(self) -> Iterator[np.ndarray]:
        try:
            for part in self._parts:
                yield from self._samples(part)
        except av.FFmpegError:
            if not self._frames:
                raise
            self.damage.broken_off = not self._source.interrupted

    def _samples(self, part: Part) -> Iterator[np.ndarray]:
        if part.tracks > 1:
            log.warning("%s has %d audio tracks; only the main one is read", self.name, part.tracks)
        start = self.seconds
        for shape, sounds in groupby(part.sounds, _shape):
            for piece in self._converted(sounds, *shape[1:]) if shape else self._silence(sounds):
                self._frames += len(piece)
                yield piece
        if (
            short := start + part.promised_seconds - self.seconds
        ) > part.slack_seconds and not self._source.interrupted:
            self.damage.promised_seconds = self.seconds + short

    def _converted(self, frames: Iterable, rate: int, channels: int) -> Iterator[np.ndarray]:
        """Frames of one shape, as float32 at the recording's rate and channels."""
        if (rate, channels) != (self.rate, self.channels):
            log.warning(
                "%s changes to %d Hz and %d channel(s), which is converted to its first %d Hz and %d",
                *(self.name, rate, channels, self.rate, self.channels),
            )
        converter = av.AudioResampler("flt", rate=self.rate)
        for frame in chain(frames, [None]):
            for converted in converter.resample(frame):
                audio = converted.to_ndarray().reshape(-1, channels)
                yield audio if channels == self.channels else audio.mean(1, keepdims=True).repeat(self.channels, 1)

    def _silence(self, gaps: Iterable) -> Iterator[np.ndarray]:
        for gap in gaps:
            frames = round(gap.seconds * self.rate)
            self.damage.missing_seconds += frames / self.rate if gap.lost else 0
            for start in range(0, frames, BLOCK_FRAMES):
                yield np.zeros((min(BLOCK_FRAMES, frames - start), self.channels), np.float32)

    def log_damage(self) -> None:
        for line in self.damage.lines(self.name, self.seconds):
            log.warning("%s", line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()


def _shape(sound: av.AudioFrame | Gap) -> tuple[str, int, int] | None:
    """What must stay the same for one converter."""
    if isinstance(sound, Gap):
        return None
    return f"{sound.format.name} {sound.layout.name}", sound.sample_rate, sound.layout.nb_channels


def _regrouped(pieces: Iterable[np.ndarray], frames: int) -> Iterator[np.ndarray]:
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= frames:
            audio, whole = np.concatenate(held), count - count % frames
            held, count = [audio[whole:]], count - whole
            yield from (audio[start : start + frames] for start in range(0, whole, frames))
    if count:
        yield np.concatenate(held)


def read(path: str | Path, rate: int | None = None) -> tuple[np.ndarray, int]:
    """A whole recording as float32 `[frames, channels]` and its rate, which is `rate` if given. Damage is logged."""
    with AudioReader(path) as reader:
        audio = np.concatenate(list(reader.blocks()))
    reader.log_damage()
    rate = rate or reader.rate
    return resample(audio, reader.rate, rate), rate


def resample(audio: np.ndarray, from_rate: float, to_rate: float) -> np.ndarray:
    """`[frames]` or `[frames, channels]` at another rate, aligned with the input."""
    return audio if from_rate == to_rate else soxr.resample(audio, from_rate, to_rate)
