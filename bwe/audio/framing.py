"""The little that must be known of a format before FFmpeg reads it.

Left alone, FFmpeg waits for 64 KB of live PCM and stops at a false length, fails on Ogg files of different rates that
were joined, cannot go back in a piped MP4, and hides the bytes that it skips in AAC.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from bwe.audio.source import ByteSource

OGG_PAGE = b"OggS\0"
_OGG_FIRST_PAGE = OGG_PAGE + b"\2"
_OGG_HEADER_BYTES = 27
_MOST_HEADER_BYTES = 1 << 26
_AIFF_STAND_IN = 0x7F000000  # SoX's


@dataclass(frozen=True)
class Header:
    """All that comes before the samples, and their size in bytes, which is infinite if the writer did not know it."""

    format: str
    data: bytes
    size: float


def pcm_header(source: ByteSource) -> Header | None:
    """The header of WAV, AIFF or AU that `source` is at, if any. Nothing is taken."""
    start = source.peek(12)
    if start[:4] in (b"RIFF", b"RF64", b"BW64") and start[8:] == b"WAVE":
        return _wav_header(source)
    if start[:4] == b"FORM" and start[8:] in (b"AIFF", b"AIFC"):
        return _aiff_header(source)
    if start[:4] == b".snd" and 24 <= (end := int.from_bytes(start[4:8], "big")) < _MOST_HEADER_BYTES:
        return Header("au", source.peek(end), _size(int.from_bytes(start[8:], "big")))
    return None


def _chunks(source: ByteSource, order: Literal["little", "big"]) -> Iterator[tuple[bytes, int, int]]:
    """The name of each chunk, and where its content starts, and its size."""
    end = 12
    while end < _MOST_HEADER_BYTES and len(chunk := source.peek(8, end)) == 8:
        size = int.from_bytes(chunk[4:], order)
        yield chunk[:4], end + 8, size
        end += 8 + size + size % 2


def _wav_header(source: ByteSource) -> Header | None:
    long_size = None
    for name, start, size in _chunks(source, "little"):
        if name == b"ds64":
            long_size = int.from_bytes(source.peek(8, start + 8), "little")
        if name == b"data":
            return Header("wav", source.peek(start), _size(size if long_size is None else long_size))
    return None


def _aiff_header(source: ByteSource) -> Header | None:
    described = False
    for name, start, size in _chunks(source, "big"):
        described |= name == b"COMM"
        if name == b"SSND":
            lead = 8 + int.from_bytes(source.peek(4, start), "big")
            if not described or lead > _MOST_HEADER_BYTES:
                return None
            data = bytearray(source.peek(start + lead))
            data[4:8] = data[start - 4 : start] = _AIFF_STAND_IN.to_bytes(4, "big")  # FFmpeg refuses sizes of zero
            return Header("aiff", bytes(data), _size(max(size - lead, 0)))
    return None


def _size(stated: int) -> float:
    """Infinite for what writers of streams put in place of an unknown size."""
    limits = 0, _AIFF_STAND_IN, 1 << 31, 1 << 32, 1 << 63, 1 << 64
    return math.inf if any(limit - (1 << 16) <= stated <= limit for limit in limits) else stated


def next_header(source: ByteSource, last: Header) -> Header | None:
    """Pass the chunks that follow the samples of `last`, up to the header of a file that was joined to it."""
    while True:
        if source.peek(1) == b"\0":  # pads a chunk of odd size
            source.take(1)
        chunk = source.peek(8)
        if (header := pcm_header(source)) or len(chunk) < 8 or not chunk[:3].isalnum():
            return header
        size = int.from_bytes(chunk[4:], "little" if last.format == "wav" else "big")
        deque(source.pieces(8 + size), maxlen=0)


def ogg_pages(source: ByteSource) -> Iterator[bytes]:
    """The pages of one Ogg file, and any damage between them, up to the first page of one that was joined to it."""
    begun = False
    while head := source.peek(_OGG_HEADER_BYTES):
        if head.startswith(_OGG_FIRST_PAGE) and begun:
            return
        begun = not head.startswith(_OGG_FIRST_PAGE)
        if head.startswith(OGG_PAGE):
            page = source.peek(_OGG_HEADER_BYTES + head[-1] + sum(source.peek(head[-1], _OGG_HEADER_BYTES)))
            size = page.find(_OGG_FIRST_PAGE, 1)  # found only if this page was cut short
            yield source.take(size if size > 0 else len(page))
        else:
            size = source.peek(1024 + len(OGG_PAGE)).find(OGG_PAGE)
            yield source.take(size if size > 0 else 1024)


def is_bare_aac(source: ByteSource) -> bool:
    start = source.peek(10)
    tag_bytes = 10 + reduce(lambda size, byte: size << 7 | byte, start[6:], 0) if start.startswith(b"ID3") else 0
    return int.from_bytes(source.peek(2, tag_bytes), "big") & 0xFFF6 == 0xFFF0


def has_index_last(source: ByteSource) -> bool:
    """Whether `source` is an MP4 whose samples come before their index."""
    if source.peek(4, 4) != b"ftyp":
        return False
    end = 0
    while end < _MOST_HEADER_BYTES and (box := source.peek(8, end))[4:] not in (b"moov", b"mdat", b""):
        end += max(int.from_bytes(box[:4], "big"), 8)
    return box[4:] == b"mdat"
