"""Whole recordings, from a file or pipe to a file or pipe, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock
from time import perf_counter

import numpy as np
import soxr

from bwe.audio import AudioReader, Layout, is_pipe, writing
from bwe.audio.finding import RAW_SUFFIXES
from bwe.audio.interrupts import on_interrupt
from bwe.audio.reading import BLOCK_FRAMES, Damage
from bwe.audio.spectrum import Spectrogram
from bwe.audio.writing import subtype_keeping
from bwe.contract import SIDE_INFO
from bwe.errors import BweError
from bwe.loading import Request
from bwe.runtime.model import Model
from bwe.runtime.side_info import SideInfo, weights_tag
from bwe.runtime.stats import LatencyStats
from bwe.widening.chain import Chain, check_layout

MAX_CODEC_DELAY_MS = 10_000


@dataclass
class Result:
    """What became of one recording. `stats` covers each running model and channel."""

    source: str | Path
    target: str | Path
    chain: Chain
    channels: int
    stats: list[tuple[Model, LatencyStats]] = field(default_factory=list)
    seconds: float = 0
    compute_seconds: float = 0
    clipped: int = 0
    interrupted: bool = False
    damage: Damage = field(default_factory=Damage)
    spectrograms: tuple[Spectrogram, Spectrogram] | None = None


@dataclass
class Widener:
    """The settings of one run, shareable between threads. With no `models`, each recording gets those for its rate."""

    models: Sequence[Model] = ()
    backend: str = "auto"
    precision: str | None = None
    output_rate: int | None = None
    side_info: SideInfo | None = None
    budget_ms: float | None = None
    throughput: bool = False
    added_db: float = 0
    raw_input: Layout | None = None
    raw_subtype: str | None = None
    draw: bool = False
    _chains: dict[int, Chain] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def _plan(self, reader: AudioReader) -> Chain:
        check_layout(rate := reader.rate, reader.channels)
        with self._lock:
            if rate not in self._chains:
                self._chains[rate] = self._chain(rate)
            return self._chains[rate]

    def _chain(self, rate: int) -> Chain:
        if self.models:
            return Chain(self.models, rate, self.output_rate)
        request = partial(Request.of, backend=self.backend, precision=self.precision)
        return Chain.choose(rate, output_rate=self.output_rate, guided=self.side_info is not None, load=request)

    def run(self, source: str | Path, target: str | Path, progress: Callable[[float], object] = float) -> Result:
        """Widen one recording, telling `progress` the seconds of each block.

        A pipe's reader may leave at any time. An interrupt ends a live input, and the file made of it is finished.
        """
        live = is_pipe(source)
        with AudioReader(source, self.raw_input) as reader:
            chain = self._plan(reader)
            result = Result(source, target, chain, reader.channels, damage=reader.damage)
            if self.draw:
                result.spectrograms = Spectrogram(chain.input_rate), Spectrogram(chain.output_rate)
            hop_frames = max(round(reader.rate * (chain.running[0].hop_ms or 0) / 1000), 1)
            blocks = reader.blocks(hop_frames if live and not self.throughput else BLOCK_FRAMES)
            subtype = self.raw_subtype or reader.layout.subtype
            if not (self.raw_subtype and (is_pipe(target) or Path(target).suffix.lower() in RAW_SUFFIXES)):
                subtype = subtype_keeping(subtype)
            layout = Layout(chain.output_rate, reader.channels, subtype)
            tags = reader.tags.resampled(reader.rate, chain.output_rate)
            recording = live and not is_pipe(target)
            if recording:
                blocks = _until_stopped(blocks, result)
            try:
                with (
                    on_interrupt(reader.stop) if recording else nullcontext(),
                    writing(target, layout, bool(self.raw_subtype), tags) as out,
                ):
                    for block in self._widened(blocks, result, progress):
                        out.write(block)
                        result.clipped = out.clipped
            except BrokenPipeError:
                pass
            except KeyboardInterrupt:
                if not (live and is_pipe(target) and result.seconds):
                    raise
                result.interrupted = True  # the usual end of a live run, whose figures are still wanted
        return result

    def _widened(
        self, blocks: Iterator[np.ndarray], result: Result, progress: Callable[[float], object]
    ) -> Iterator[np.ndarray]:
        chain = result.chain
        streams = [
            chain.stream(self.budget_ms, throughput=self.throughput, added_db=self.added_db)
            for _ in range(result.channels)
        ]
        result.stats = [
            (model, stage.stats)
            for stream in streams
            for model, stage in zip(chain.running, stream.streams, strict=True)
        ]
        if self.side_info:
            for stream, side_info in zip(streams, self.side_info.split(result.channels), strict=True):
                stream.process((), side_info)

        def advance(block: np.ndarray, last: bool) -> np.ndarray:
            start = perf_counter()
            pairs = zip(streams, block.T, strict=True)
            wide = np.stack([stream.flush(audio) if last else stream.process(audio) for stream, audio in pairs], axis=1)
            result.compute_seconds += perf_counter() - start
            result.seconds += len(block) / chain.input_rate
            if not np.isfinite(wide).all():
                raise BweError(f"{chain.names[-1]} gave NaN or infinity, so the output is not kept")
            for spectrogram, audio in zip(result.spectrograms or (), (block, wide), strict=False):
                spectrogram.add(audio)
            progress(len(block) / chain.input_rate)
            return wide

        for block in blocks:
            yield advance(block, last=False)
        if not (result.interrupted and self.side_info):  # where a flush would refuse the codes that are left over
            yield advance(np.empty((0, result.channels), np.float32), last=True)


def _until_stopped(blocks: Iterator[np.ndarray], result: Result) -> Iterator[np.ndarray]:
    try:
        yield from blocks
    except KeyboardInterrupt:
        if not result.seconds:
            raise
        result.interrupted = True


def encode(encoder: Model, source: str | Path, codec_delay_ms: float = 0) -> SideInfo:
    """The side information of an original recording, for decoded speech that comes `codec_delay_ms` late."""
    rate = encoder.input_rate
    if list(encoder.contract.outputs) != [SIDE_INFO] or not rate:
        raise BweError(f"{encoder.name} is not an encoder of side information")
    if not 0 <= codec_delay_ms <= MAX_CODEC_DELAY_MS:
        raise BweError(f"the codec delay is from 0 to {MAX_CODEC_DELAY_MS} ms, not {codec_delay_ms}")
    with AudioReader(source) as reader:
        check_layout(reader.rate, reader.channels)
        if reader.rate <= rate // 2:
            raise BweError(
                f"{reader.name} is at {reader.rate} Hz, so it lacks the band that side information describes;"
                f" give the original, at {rate} Hz or more"
            )
        streams = [encoder.stream() for _ in range(reader.channels)]
        resampler = soxr.ResampleStream(reader.rate, rate, reader.channels)

        def process(block: np.ndarray) -> np.ndarray:
            return np.stack([stream.process(audio) for stream, audio in zip(streams, block.T, strict=True)], axis=1)

        lag = np.zeros((round(codec_delay_ms * rate / 1000), reader.channels), np.float32)
        parts = [process(lag), *(process(resampler.resample_chunk(block)) for block in reader.blocks())]
    reader.log_damage()
    parts += [process(resampler.resample_chunk(lag[:0], last=True)), np.stack([s.flush() for s in streams], axis=1)]
    return SideInfo(np.concatenate(parts), weights_tag(encoder.contract.weights))
