"""Writing float32 blocks to a file, atomically, or to a pipe, at once."""

from __future__ import annotations

import functools
import io
import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile

from bwe.audio.encoding import encoding
from bwe.audio.finding import RAW_SUFFIXES
from bwe.audio.interrupts import uninterrupted
from bwe.audio.layout import SAMPLE_BYTES, Layout
from bwe.audio.reading import AudioReader
from bwe.audio.source import PIPE, is_pipe
from bwe.audio.tags import Tags, copy_with_tags
from bwe.errors import BweError
from bwe.store.files import replacing

log = logging.getLogger(__name__)

WAV_LIMIT_BYTES = (1 << 32) - (1 << 17)
_MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_SNDFILE_CODECS = {"OGG": "VORBIS", "MP3": "MPEG_LAYER_III"}


@dataclass(frozen=True)
class _Format:
    """libsndfile writes the format `name`, unless FFmpeg has the `encoder`. FFmpeg's `muxer` puts in the tags."""

    name: str
    muxer: str | None = None
    muxer_options: dict[str, str] = field(default_factory=dict)
    encoder: str | None = None
    most_channels: int = 255
    highest_rate: int = 655350
    rates: tuple[int, ...] = ()  # if it takes only some


_FORMATS = {
    ".wav": _Format("WAV", "wav", {"rf64": "auto"}),
    ".flac": _Format("FLAC", "flac", most_channels=8),
    ".rf64": _Format("RF64", "wav", {"rf64": "always"}),
    ".w64": _Format("W64"),
    **dict.fromkeys((".aiff", ".aif"), _Format("AIFF", "aiff", {"write_id3v2": "1"})),
    ".au": _Format("AU", "au"),
    ".caf": _Format("CAF", "caf"),
    **dict.fromkeys(RAW_SUFFIXES, _Format("RAW")),
    ".ogg": _Format("OGG", "ogg", highest_rate=200000),
    ".opus": _Format("Opus", "opus", encoder="libopus", most_channels=8),
    ".mp3": _Format("MP3", "mp3", most_channels=2, rates=_MP3_RATES),
    ".m4a": _Format("AAC", "mp4", encoder="aac", most_channels=5, rates=(7350, *_MP3_RATES, 64000, 88200, 96000)),
}
OUTPUT_SUFFIXES = tuple(_FORMATS)
_FLOAT_TYPES = {"FLOAT": "<f4", "DOUBLE": "<f8"}
_COMPANDED = ("ULAW", "ALAW")


def subtype_keeping(subtype: str) -> str:
    """The linear encoding that holds every bit of `subtype`, and at least 16."""
    return subtype if SAMPLE_BYTES[subtype] > 1 else "PCM_16"


class AudioWriter:
    """Takes float32 `[frames, channels]` blocks. Integer samples saturate, and `clipped` counts those that did."""

    def __init__(self, subtype: str, emit: Callable[[np.ndarray], None]) -> None:
        self.frames = self.clipped = 0
        self._subtype, self._emit = subtype, emit

    def write(self, block: np.ndarray) -> None:
        self.frames += len(block)
        if self._subtype in _FLOAT_TYPES:
            self._emit(block.astype(_FLOAT_TYPES[self._subtype], copy=False))
            return
        bits = 8 * SAMPLE_BYTES[subtype_keeping(self._subtype)]
        scale = 2.0 ** (bits - 1)
        levels = np.rint(np.multiply(block, scale, dtype=np.float64))
        self.clipped += int(np.count_nonzero(np.abs(levels) > scale))
        lowest = -scale + (self._subtype in _COMPANDED)  # libsndfile would turn the lowest level's sign
        self._emit(levels.clip(lowest, scale - 1).astype("<i4") << (32 - bits))


@contextmanager
def writing(path: str | Path, layout: Layout, raw: bool = False, tags: Tags | None = None) -> Iterator[AudioWriter]:
    """Write a file in the format of its suffix, with those `tags` that it has a place for.

    A pipe (`-` is standard output) gets WAV, or bare samples if `raw`.
    """
    try:
        with _to_pipe(path, layout, raw) if is_pipe(path) else _to_file(Path(path), layout, tags or Tags()) as writer:
            yield writer
    except BrokenPipeError:
        raise
    except soundfile.LibsndfileError as error:
        raise BweError(f"cannot write {path}: {error.error_string}") from error
    except (OSError, av.FFmpegError) as error:
        raise BweError(f"cannot write {path}: {error.strerror}") from error


def _file_format(path: Path, layout: Layout) -> _Format:
    """The format that `path` names, if it can hold such audio."""
    if (format := _FORMATS.get(path.suffix.lower())) is None:
        raise BweError(f"cannot tell the format of {path} from its name; end it with one of {' '.join(_FORMATS)}")
    if layout.channels > format.most_channels:
        limit = f"at most {format.most_channels} channels, not {layout.channels}; write WAV"
    elif layout.rate > format.highest_rate:
        limit = f"at most {format.highest_rate} Hz, not {layout.rate}; give a lower --rate, or write WAV"
    elif format.rates and layout.rate not in format.rates:
        limit = f"{', '.join(map(str, format.rates))} Hz, not {layout.rate}; give one of them as --rate, or write WAV"
    else:
        return format
    raise BweError(f"cannot write {path}: {format.name} takes {limit}")


class _File(io.FileIO):
    """Keeps the first failure to write, which libsndfile would blur or, while closing, lose."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        view, done = memoryview(data).cast("B"), 0
        try:
            while done < len(view):
                done += super().write(view[done:])
        except OSError as error:
            self.failure = self.failure or error
        return len(view)

    def check(self) -> None:
        if self.failure:
            raise self.failure


@functools.cache
def _g711_table(subtype: str) -> np.ndarray:
    """The byte for each 16-bit level, with the negative ones at the end."""
    file = io.BytesIO()
    soundfile.write(file, np.arange(1 << 16, dtype=np.uint16).view(np.int16), 8000, subtype, format="RAW")
    return np.frombuffer(file.getvalue(), np.uint8)


@contextmanager
def _to_pipe(path: str | Path, layout: Layout, raw: bool) -> Iterator[AudioWriter]:
    width = SAMPLE_BYTES[layout.subtype]
    with _File(1, "w", closefd=False) if path == PIPE else _File(path, "w") as file:

        def emit(samples: np.ndarray) -> None:
            if layout.subtype in _COMPANDED:
                samples = _g711_table(layout.subtype)[samples >> 16]
            file.write(samples.reshape(-1, 1).view(np.uint8)[:, -width:].tobytes())
            file.check()

        if not raw:
            # libsndfile writes no WAV to a pipe. The largest size is the custom for one that is not known.
            tag, frame, unknown = 3 if layout.subtype in _FLOAT_TYPES else 1, width * layout.channels, 0xFFFFFFFF
            fields = tag, layout.channels, layout.rate, layout.rate * frame, frame, 8 * width
            file.write(struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", unknown, b"WAVEfmt ", 16, *fields, b"data", unknown))
        yield AudioWriter(layout.subtype, emit)


@contextmanager
def _to_file(path: Path, layout: Layout, tags: Tags) -> Iterator[AudioWriter]:
    format = _file_format(path, layout)
    if format.encoder and format.muxer:
        with replacing(path) as scratch, encoding(scratch, format.muxer, format.encoder, layout, tags) as emit:
            yield AudioWriter("PCM_24", emit)
        return
    with replacing(path) as scratch:
        with _through_libsndfile(scratch, format.name, layout) as writer:
            yield writer
        if tags and format.muxer:
            # libsndfile writes no cover and no broadcast fields.
            with replacing(scratch) as copy:
                copy_with_tags(scratch, copy, format.muxer, tags, **format.muxer_options)


@contextmanager
def _through_libsndfile(path: Path, container: str, layout: Layout) -> Iterator[AudioWriter]:
    codec = _SNDFILE_CODECS.get(container)
    subtype = "PCM_24" if codec or (container == "FLAC" and layout.subtype != "PCM_16") else layout.subtype
    if not codec and subtype != layout.subtype:
        log.warning("FLAC holds at most 24 bits a sample; write WAV to keep all of the input's")

    # libsndfile calls back into `_File`, where an interrupt would be swallowed and its bytes lost.
    with ExitStack() as stack:

        @uninterrupted()
        def start(container: str) -> tuple[_File, soundfile.SoundFile]:
            file = _File(path, "w+")
            stack.callback(file.check)
            stack.enter_context(file)
            sound = soundfile.SoundFile(file, "w", layout.rate, layout.channels, codec or subtype, format=container)
            stack.callback(uninterrupted()(sound.close))
            return file, sound

        file, sound = start(container)

        def emit(samples: np.ndarray) -> None:
            nonlocal file, sound
            if sound.format == "WAV" and file.tell() + samples.nbytes > WAV_LIMIT_BYTES:
                # Plain WAV is what every program reads, so RF64 waits until the length is known to need it.
                stack.close()
                short = path.rename(path.with_suffix(".short"))
                stack.callback(short.unlink)
                file, sound = start("RF64")
                with AudioReader(short) as reader:
                    for block in reader.blocks():
                        AudioWriter(subtype, emit).write(block)
            with uninterrupted():
                sound.write(samples)
            file.check()

        yield AudioWriter(subtype, emit)
