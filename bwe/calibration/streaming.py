"""Streams feeds through a graph exactly as it is written, and measures how far two sets of outputs differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bwe.calibration.feeds import Feed, is_audio
from bwe.calibration.graphs import as_float32
from bwe.contract import Contract, Signal
from bwe.graph.sessions import initial_state, literal_session, run_hops

BANDS = 8
FRAME_SECONDS = 0.016
BEST_DB = 150.0
_PCM16_NOISE = 2.0**-30 / 12
_WINDOW_LEAKAGE = 1e-7


class Streamer:
    """An FP32 step graph in ONNX Runtime, with no fusion that could skip a rounding. `taps` are tensors to watch."""

    def __init__(self, model: onnx.ModelProto, taps: Sequence[str] = ()) -> None:
        self._signals = list(Contract.of(model).outputs)
        self._taps = list(taps)
        self._session = literal_session(model, taps)

    def run(self, feed: Feed, watch: Callable[[list[np.ndarray]], None] | None = None) -> Feed:
        """The outputs of one stream from the initial state. `watch` is given the taps of each hop."""
        outputs = []
        for results in run_hops(self._session, hops_of(feed), initial_state(self._session)):
            outputs.append([results[name] for name in self._signals])
            if watch:
                watch([results[name] for name in self._taps])
        return dict(zip(self._signals, map(np.stack, zip(*outputs, strict=True)), strict=True))


def hops_of(feed: Feed) -> Iterator[dict[str, np.ndarray]]:
    for hop in range(len(next(iter(feed.values())))):
        yield {name: values[hop, ...] for name, values in feed.items()}


@dataclass(frozen=True)
class Error:
    """How close outputs are to their reference, in dB, on the worst of some feeds; higher is closer.

    `band_snr_db` gives each of eight bands of each 16 ms of audio the same weight, however quiet it is. A plain SNR
    would see only the loud low band, which a bandwidth extender passes through.
    """

    snr_db: float
    band_snr_db: float
    worst: str


class Reference:
    """An FP32 graph's outputs on named feeds."""

    def __init__(self, contract: Contract, feeds: dict[str, Feed], outputs: dict[str, Feed]) -> None:
        self._signals, self.feeds, self._outputs = contract.outputs, feeds, outputs

    @classmethod
    def of(cls, model: onnx.ModelProto, feeds: dict[str, Feed]) -> Reference:
        streamer = Streamer(model)
        return cls(Contract.of(model), feeds, {name: streamer.run(feed) for name, feed in feeds.items()})

    def error_of_graph(self, model: onnx.ModelProto) -> Error:
        """The error of an FP16 or INT8 graph, in the arithmetic that it asks for."""
        return self.error_of(Streamer(as_float32(model, rounding=True)).run)

    def error_of(self, run: Callable[[Feed], Feed]) -> Error:
        rows = []
        for label, feed in self.feeds.items():
            for name, actual in run(feed).items():
                expected = self._outputs[label][name]
                if expected.dtype.kind == "f":
                    rows.append((*_snrs_db(expected, actual, self._signals[name]), label))
                else:  # a code is no louder for being large, so its errors count against the span of the codes
                    span = np.ptp(np.concatenate([x[name] for x in self._outputs.values()]).astype(float))
                    snr_db = _decibels(np.mean((actual.astype(float) - expected) ** 2) / max(span, 1) ** 2)
                    rows.append((snr_db, snr_db, label))
        _, band_snr_db, worst = min(rows, key=lambda row: row[1])
        return Error(round(min(row[0] for row in rows), 1), round(band_snr_db, 1), worst)


def _snrs_db(expected: np.ndarray, actual: np.ndarray, signal: Signal) -> tuple[float, float]:
    if not np.isfinite(actual).all():
        return -BEST_DB, -BEST_DB
    expected = expected.astype(np.float64)
    error = actual - expected
    plain = _decibels(np.mean(error**2) / (np.mean(expected**2) + _PCM16_NOISE))
    frame = round((signal.rate or 0) * FRAME_SECONDS / (2 * BANDS)) * 2 * BANDS
    if not is_audio(signal) or len(expected) * signal.hop < frame:
        return plain, plain
    wanted, unwanted = (_band_powers(x, signal.axis or 0, frame) for x in (expected, error))
    floor = _PCM16_NOISE + _WINDOW_LEAKAGE * wanted.sum(-1, keepdims=True)
    return plain, _decibels(np.mean(unwanted / (wanted + floor)))


def _band_powers(hops: np.ndarray, axis: int, frame: int) -> np.ndarray:
    """`[..., frames, BANDS]`, scaled so that white noise has its variance in every band."""
    whole = np.moveaxis(np.concatenate(list(hops), axis), axis, -1)
    window = np.hanning(frame)
    frames = np.lib.stride_tricks.sliding_window_view(whole, frame, -1)[..., :: frame // 2, :]
    power = np.abs(np.fft.rfft(frames * window)[..., 1:]) ** 2 / np.sum(window**2)
    return power.reshape(*power.shape[:-1], BANDS, -1).mean(-1)


def _decibels(noise_ratio: float) -> float:
    return float(-10 * np.log10(max(noise_ratio, 10 ** (-BEST_DB / 10))))
