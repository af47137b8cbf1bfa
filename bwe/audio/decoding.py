"""From bytes to FFmpeg's frames, in the same way for a file and for a pipe."""

from __future__ import annotations

import io
import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import av
from av.container import InputContainer

from bwe.audio import framing
from bwe.audio.layout import CODECS, SAMPLE_BYTES, Layout
from bwe.audio.source import ByteSource, open_container
from bwe.audio.tags import Tags, read_tags
from bwe.audio.timeline import Gap, decoded

_SUBTYPES = {codec: subtype for subtype, codec in CODECS.items()}
_LOSSLESS_SUBTYPES = {"s32": "PCM_24", "flt": "FLOAT", "dbl": "DOUBLE"}  # by the format of the decoder's samples
_STATING_LENGTH = {"wav", "w64", "aiff", "au", "caf", "flac", "wv", "mov", "matroska", "mp3"}
_PADDING_SECONDS = 0.25  # that a codec may count in a file's length, and not play


@dataclass(frozen=True)
class Part:
    """One of the files that were joined to make a recording, which is usually the only one.

    Its header gives its length as `promised_seconds`, if at all, and may be `slack_seconds` too high.
    """

    layout: Layout
    sounds: Iterator[av.AudioFrame | Gap]
    lossy: bool = False
    tags: Tags = field(default_factory=Tags)
    promised_seconds: float = 0
    slack_seconds: float = 0
    tracks: int = 1


def parts(source: ByteSource, raw: Layout | None) -> Generator[Part, None, None]:
    """The parts that hold audio. Each must be read to its end before the next is asked for."""
    if raw:
        yield Part(raw, _bare_frames(source, CODECS[raw.subtype], raw, math.inf))
    elif (header := framing.pcm_header(source)) and (pcm := _pcm_part(source, header)):
        yield from _pcm_parts(source, header, pcm)
    elif source.peek(len(framing.OGG_PAGE)) == framing.OGG_PAGE:
        while source.peek(1):
            yield from _coded(source.container_of(framing.ogg_pages(source), "ogg"))
    elif framing.is_bare_aac(source):
        yield from _coded(source.container(fflags="+noparse"))
    else:
        if not source.seekable() and framing.has_index_last(source):
            source.spool()
        yield from _coded(source.container())


def _pcm_part(source: ByteSource, header: framing.Header) -> Part | None:
    """Take `header`, and give the samples after it, unless they are compressed."""
    with open_container(io.BytesIO(header.data), header.format) as container:
        stream = next((stream for stream in container.streams.audio if stream.codec_context), None)
        if not stream or not (subtype := _pcm_subtype(codec := stream.codec_context.name)):
            return None
        layout = Layout(stream.codec_context.sample_rate, stream.codec_context.channels, subtype)
        tags = read_tags(container, stream, [])
    if not layout.rate or not layout.channels:
        return None
    source.take(len(header.data))
    frames = 0 if math.isinf(header.size) else header.size // (layout.channels * SAMPLE_BYTES[subtype])
    sounds = _bare_frames(source, codec, layout, header.size)
    return Part(layout, sounds, False, tags, frames / layout.rate, 0.5 / layout.rate)


def _pcm_parts(source: ByteSource, header: framing.Header, first: Part) -> Iterator[Part]:
    if source.seekable() and (start := source.tell()) + header.size < source.size():
        # Tags may follow the samples, where only a file shows them in time.
        with source.container() as container:
            stream = container.streams.audio[0]
            first = replace(first, tags=read_tags(container, stream, _packets(container, stream)[0]))
        source.seek(start)
    yield first
    while following := framing.next_header(source, header):
        header = following
        if part := _pcm_part(source, header):
            yield part
        else:
            yield from _coded(source.container_of(source.pieces(), header.format))


def _pcm_subtype(codec: str) -> str | None:
    return _SUBTYPES.get(codec.replace("be", "le"))


def _bare_frames(source: ByteSource, codec: str, layout: Layout, size: float) -> Iterator[av.AudioFrame]:
    """PCM as soon as it arrives, where a demuxer would wait to fill a packet."""
    decoder: av.AudioCodecContext = av.CodecContext.create(codec, "r")  # type: ignore[assignment]
    decoder.sample_rate, decoder.layout = layout.rate, f"{layout.channels} channels"
    frame_bytes, data = layout.channels * SAMPLE_BYTES[layout.subtype], b""
    for piece in source.pieces(size):
        data += piece
        if whole := len(data) - len(data) % frame_bytes:
            yield from decoder.decode(av.Packet(data[:whole]))
            data = data[whole:]


def _coded(container: InputContainer) -> Iterator[Part]:
    with container:
        tracks = [stream for stream in container.streams.audio if stream.codec_context]
        if container.streams.audio and not tracks:
            raise av.error.DecoderNotFoundError(0, "there is no decoder for its codec")
        if not tracks:
            return
        stream = max(tracks, key=lambda track: bool(track.disposition & av.stream.Disposition.default))
        pictures, packets = _packets(container, stream)
        sounds = decoded(container, stream, packets)
        opening = []
        for sound in sounds:  # a header may be wrong about the layout, as it is for HE-AAC
            opening.append(sound)
            if isinstance(sound, av.AudioFrame):
                codec = stream.codec_context.codec
                layout = Layout(sound.sample_rate, sound.layout.nb_channels, _subtype(codec, sound))
                tags, promised = read_tags(container, stream, pictures), _promised_seconds(container, stream)
                lossy = not codec.lossless
                slack = 0.5 / layout.rate if container.format.name == "flac" else _PADDING_SECONDS
                yield Part(layout, chain(opening, sounds), lossy, tags, promised, slack, len(tracks))
                return


def _packets(container: InputContainer, stream: av.AudioStream) -> tuple[list[av.Packet], Iterator[av.Packet]]:
    """The attached pictures, which come first, and the packets of `stream`."""
    attached = {other.index for other in container.streams if other.disposition & av.stream.Disposition.attached_pic}
    for other in container.streams:
        if other.index != stream.index and other.index not in attached:
            other.discard = av.stream.Discard.all
    pictures: list[av.Packet] = []
    packets = _demuxed(container)
    for packet in packets:
        if packet.stream is stream:
            return pictures, (item for item in chain([packet], packets) if item.stream is stream)
        if packet.size and packet.stream_index in attached:
            pictures.append(packet)
    return pictures, iter(())


def _demuxed(container: InputContainer) -> Iterator[av.Packet]:
    with suppress(IndexError):  # PyAV 17 raises it after the last packet, if a stream has appeared since the header
        yield from container.demux()


def _subtype(codec: av.Codec, frame: av.AudioFrame) -> str:
    if linear := _pcm_subtype(codec.name):
        return linear
    return _LOSSLESS_SUBTYPES.get(frame.format.packed.name, "PCM_16") if codec.lossless else "PCM_16"


def _promised_seconds(container: InputContainer, stream: av.AudioStream) -> float:
    """The length that the header states, as against one that FFmpeg guesses from the size of the file."""
    name = container.format.name.split(",")[0]
    if name not in _STATING_LENGTH or (size := container.size or 0) <= 0:  # a pipe's writer only guesses
        return 0
    if stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
    else:
        seconds = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
    # A guess fits the bit rate and the size exactly.
    return 0 if name == "mp3" and seconds * (stream.codec_context.bit_rate or 0) / 8 <= 1.01 * size else seconds
