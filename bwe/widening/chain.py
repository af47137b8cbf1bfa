"""Choosing the models for a rate, and running them one after another between any two rates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from bwe.audio.resampling import Resampler, wait_ms
from bwe.errors import BweError
from bwe.loading import Request
from bwe.runtime.model import Model
from bwe.runtime.ports import MAX_AUDIO_PEAK, as_float
from bwe.runtime.route import ends
from bwe.runtime.stream import Stream
from bwe.store import sources

MIN_RATE, MAX_RATE = 1000, 384000
MAX_CHANNELS = 32
LEAST_OUTPUT_RATE = 32000  # unless another is asked for
LEAST_BANDWIDTH_HZ = 2000  # a band known to end here or lower needs StreamWSR, whatever its rate
_LONGEST_HOP_SECONDS = Fraction(20, 1000)  # what 22,050 Hz needs


def check_layout(rate: int, channels: int = 1) -> None:
    if not isinstance(rate, (int, np.integer)) or not MIN_RATE <= rate <= MAX_RATE:
        raise BweError(f"a rate is a whole number from {MIN_RATE} to {MAX_RATE} Hz, not {rate}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise BweError(f"audio has from 1 to {MAX_CHANNELS} channels, not {channels}")


class Chain:
    """Models in sequence, with resampling wherever two rates differ.

    `running` holds the one graph that `bwe.load` makes of them. Where it cannot, as at 11,025 Hz or from a plan, that
    holds the models themselves, and FFmpeg resamples around them.
    """

    def __init__(self, models: Sequence[Model | Request], input_rate: int, output_rate: int | None = None) -> None:
        check_layout(input_rate)
        if output_rate is not None:
            check_layout(output_rate)
        self._members, self.input_rate = list(models), input_rate
        joined = _joined(models, input_rate, output_rate)
        self.running = [joined] if joined else self.models
        for model in self.running:
            if not model.plays_audio:
                raise BweError(
                    f"{model.name} does not turn one stream of audio at a known rate into another"
                    + ("" if model.input_rate else "; if it is an audio model, export it with --input-rate")
                )
        self.output_rate = output_rate or self.running[-1].output_rate or 0
        check_layout(self.output_rate)
        members = (joined and joined.contract.members) or [model.contract.member() for model in self.running]
        self.names = [member.name for member in members]
        rate = next(filter(None, members[0].inputs.values()))
        kept = self.running[0].contract.only_adds and self.output_rate == input_rate
        self.resampled_to = None if kept or rate == input_rate else rate  # of the given signal, for the first model

    @cached_property
    def models(self) -> list[Model]:
        """Each model alone. A request is loaded only now."""
        return [model if isinstance(model, Model) else model() for model in self._members]

    @classmethod
    def choose(
        cls,
        input_rate: int,
        bandwidth_hz: float | None = None,
        output_rate: int | None = None,
        *,
        guided: bool = False,
        load: Callable[[str], Model | Request] = Request.of,
    ) -> Chain:
        """The bundled models for audio at this rate: `fullband`, after StreamWSR if the rate is under 8 kHz.

        `fullband` finds the bandwidth itself, so `bandwidth_hz` matters only if it is 2 kHz or less. The output is at
        32 kHz, or at the input's rate if that is higher.
        """
        check_layout(input_rate)
        output_rate = max(LEAST_OUTPUT_RATE, input_rate) if output_rate is None else output_rate
        if guided:
            return cls([load(sources.GUIDED)], input_rate, output_rate)
        needed = (
            min(input_rate, 2 * bandwidth_hz) if bandwidth_hz and bandwidth_hz <= LEAST_BANDWIDTH_HZ else input_rate
        )
        models = []
        if needed < max(sources.NARROW):
            models.append(load(sources.NARROW[min(rate for rate in sources.NARROW if rate >= needed)]))
        if not models or output_rate > sources.NARROW_OUTPUT_RATE:
            models.append(load(sources.DEFAULT))
        return cls(models, input_rate, output_rate)

    @property
    def delay_ms(self) -> float:
        """How long a sample may wait beyond the hops of the `running` models."""
        rates = [self.input_rate, *(x or 0 for model in self.running for x in (model.input_rate, model.output_rate))]
        changes = zip(rates[::2], [*rates[1::2], self.output_rate], strict=True)
        return sum(model.delay_ms or 0 for model in self.running) + sum(wait_ms(*change) for change in changes)

    def stream(self, budget_ms: float | None = None, *, throughput: bool = False, added_db: float = 0) -> ChainStream:
        *first, last = self.running
        streams = [model.stream(budget_ms, throughput=throughput) for model in first]
        return ChainStream(self, [*streams, last.stream(budget_ms, throughput=throughput, added_db=added_db)])


def _joined(models: Sequence[Model | Request], input_rate: int, output_rate: int | None) -> Model | None:
    """The models as one graph, or None if that is needless, impossible, or would make for a much longer hop."""
    first = models[0]
    if (
        isinstance(first, Model)
        and len(models) == 1
        and input_rate == first.input_rate
        and output_rate in (None, first.output_rate)
    ):
        return None
    requests = [model.request if isinstance(model, Model) else model for model in models]
    plain = [request for request in requests if isinstance(request, Request) and request.is_plain]
    if len(plain) < len(models) or len({model.backend for model in models}) > 1:
        return None
    request = Request(tuple(each.recipes[0] for each in plain), first.backend, input_rate, output_rate)
    with suppress(BweError):  # a fault of one of the models shows again when that runs alone
        route = request.route()
        own = max(Fraction(source.hop, source.rate or 0) for source, _ in map(ends, route.contracts))
        return request() if route.seconds <= max(own, _LONGEST_HOP_SECONDS) else None
    return None


class _Beside:
    """A model that only adds, at another rate than its own: what it adds is resampled, and the signal is not."""

    def __init__(self, stream: Stream, rate: int, model_rate: int) -> None:
        self._up, self._stream, self._down = Resampler(rate, model_rate), stream, Resampler(model_rate, rate)
        self._given = self._heard = np.zeros(0, np.float32)

    def process(self, chunk: np.ndarray) -> np.ndarray:
        return self._through("process", chunk)

    def flush(self, chunk: np.ndarray) -> np.ndarray:
        return self._through("flush", chunk)

    def _through(self, method: str, chunk: np.ndarray) -> np.ndarray:
        new = getattr(self._up, method)(chunk)
        made = getattr(self._stream, method)(new)
        heard, self._heard = np.split(np.concatenate([self._heard, new]), [len(made)])
        added = getattr(self._down, method)(made - heard)
        given, self._given = np.split(np.concatenate([self._given, chunk]), [len(added)])
        return given + added[: len(given)]


class ChainStream:
    """One channel through a chain, with `Stream`'s `process` and `flush`. `streams` holds each running model's own."""

    def __init__(self, chain: Chain, streams: list[Stream]) -> None:
        self.streams, self._chain = streams, chain
        self._stages: list[Any] = []
        rate = chain.input_rate
        for model, stream in zip(chain.running, self.streams, strict=True):
            input_rate, output_rate = model.input_rate or 0, model.output_rate or 0
            if rate == input_rate:
                self._stages.append(stream)
            elif model.contract.only_adds and rate == chain.output_rate:
                self._stages.append(_Beside(stream, rate, input_rate))
                continue
            else:
                self._stages += [Resampler(rate, input_rate), stream]
            rate = output_rate
        if rate != chain.output_rate:
            self._stages.append(Resampler(rate, chain.output_rate))
        self._alone = self._stages == streams[:1]
        self._taken = self._given = 0

    @property
    def added_db(self) -> float:
        """That of the last model's stream."""
        return self.streams[-1].added_db

    @added_db.setter
    def added_db(self, value: float) -> None:
        self.streams[-1].added_db = value

    def process(self, chunk: Any, side_info: Any = None) -> np.ndarray:
        if self._alone:
            return self.streams[0].process(chunk, side_info)
        return self._through("process", chunk, side_info)

    def flush(self, chunk: Any = (), side_info: Any = None) -> np.ndarray:
        if self._alone:
            return self.streams[0].flush(chunk, side_info)
        tail = self._through("flush", chunk, side_info)
        # Each resampler rounds the length up; the whole is held to the input's duration.
        missing = -(-self._taken * self._chain.output_rate // self._chain.input_rate) - self._given
        self._taken = self._given = 0
        return tail[: len(tail) + missing]

    def _through(self, method: str, chunk: Any, side_info: Any) -> np.ndarray:
        audio = np.ascontiguousarray(as_float(chunk, "audio", MAX_AUDIO_PEAK), np.float32)
        if np.ndim(chunk) != 1:
            raise BweError(f"audio has shape {list(np.shape(chunk))}; give each channel a stream of its own")
        taken = len(audio)
        for stage in self._stages:
            advance = getattr(stage, method)
            audio = advance(audio, side_info) if stage is self.streams[0] else advance(audio)
        self._taken += taken
        self._given += len(audio)
        return audio


def widen(
    audio: Any,
    rate: int,
    output_rate: int | None = None,
    *,
    backend: str = "auto",
    precision: str | None = None,
    added_db: float = 0,
) -> tuple[np.ndarray, int]:
    """Widen `[samples]` or `[samples, channels]` as `bwe-run` does.

    Returns float32 audio in the same layout, and its rate.
    """
    audio = as_float(audio, "audio", MAX_AUDIO_PEAK)
    if audio.ndim not in (1, 2) or (audio.ndim == 2 and not 1 <= audio.shape[1] <= MAX_CHANNELS):
        raise BweError(
            f"audio has shape {list(audio.shape)}, not [samples] or [samples, up to {MAX_CHANNELS} channels]"
        )
    chain = Chain.choose(rate, output_rate=output_rate, load=partial(Request.of, backend=backend, precision=precision))
    columns = audio if audio.ndim == 2 else audio[:, None]
    wide = np.stack([chain.stream(added_db=added_db).flush(column) for column in columns.T], axis=1)
    return (wide if audio.ndim == 2 else wide[:, 0]), chain.output_rate
