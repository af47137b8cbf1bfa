"""What is streamed through a graph to measure it: built-in stress signals, or the user's own recordings."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path

import numpy as np
import onnx

from bwe import audio
from bwe.audio import TELEPHONE_HZ
from bwe.calibration.progress import progress
from bwe.contract import Contract, Signal
from bwe.errors import BweError
from bwe.graph.editable import declared

# One stream: for each signal, an array `[hops, *the signal's shape]`.
Feed = dict[str, np.ndarray]

AUDIO_RATE_HZ = 2000  # a signal that is slower than this holds frames, not samples
WHISPER_GAIN = 10 ** (-50 / 20)
PROBE_SECONDS = 0.5
CLIP_SECONDS = 1.0
LINES_HZ = (TELEPHONE_HZ, (0, 4000), (0, 8000), (0, math.inf))


def is_audio(signal: Signal) -> bool:
    return signal.axis is not None and (signal.rate or 0) >= AUDIO_RATE_HZ


class Feeder:
    """Cuts signals into hops for one step graph, and makes up the inputs that a signal does not cover."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.contract = Contract.of(model)
        types = {value.name: declared(value) for value in model.graph.input if value.name in self.contract.inputs}
        self._shapes = {name: list(shape) for name, (_, shape) in types.items()}
        self._dtypes = {name: dtype for name, (dtype, _) in types.items()}
        self._random = np.random.default_rng(0)
        self._audio = {name: signal for name, signal in self.contract.inputs.items() if is_audio(signal)}
        self.takes_audio = bool(self._audio)
        self._delay_hops = max(math.ceil(s.delay / max(s.hop, 1)) for s in self.contract.outputs.values())

    def probes(self, hops: int | None = None) -> dict[str, Feed]:
        """Speech, a whisper, full-scale noise and silence. An input that is not audio gets noise in place of speech."""
        hops = hops or min(self._hops(PROBE_SECONDS), 256) + self._delay_hops
        speech = self._feed(hops, {name: _speech(signal.rate or 0) for name, signal in self._audio.items()})
        noise = self._feed(hops, {name: self._random.uniform(-1, 1, hops * s.hop) for name, s in self._audio.items()})
        probes = {
            "speech": speech,
            "a whisper": self._scaled(speech, WHISPER_GAIN),
            "full-scale noise": noise,
            "silence": self._scaled(speech, 0),
        }
        if self.contract.only_adds:  # it would lie idle on full-band speech
            rates = {name: signal.rate or 0 for name, signal in self._audio.items()}
            waves = {name: _band(_speech(rate), rate, TELEPHONE_HZ) for name, rate in rates.items()}
            probes["telephone speech"] = self._feed(hops, waves)
        return probes

    def recordings(self, folder: Path, seconds: float) -> list[Feed]:
        """About `seconds` of clips spread over a folder's audio files, or its .npz files of one array an input."""
        if not folder.is_dir():
            raise BweError(f"the calibration data {folder} is not a folder")
        if archives := sorted(folder.rglob("*.npz")):
            return [self._archive(path) for path in archives]
        if not self._audio:
            raise BweError(
                f"this model takes no audio at a known rate: give bwe-export its --input-rate, or fill {folder} with "
                f".npz files that hold an array for each of {', '.join(self._shapes)}"
            )
        paths = audio.find_audio(folder)
        if not paths:
            raise BweError(f"there is no audio in {folder}")
        hops = self._hops(CLIP_SECONDS) + self._delay_hops
        clips = max(1, round(seconds / CLIP_SECONDS))
        picks = np.linspace(0, len(paths), clips, endpoint=False).astype(int)
        feeds = [feed for index in progress("reading", "clip", picks) if (feed := self._clip(paths[index], hops))]
        if not feeds:
            raise BweError(f"the recordings in {folder} are silent")
        return feeds

    def _hops(self, seconds: float) -> int:
        signal = next(iter(self._audio.values()), None)
        return max(2, math.ceil(seconds * (signal.rate or 0) / signal.hop)) if signal else 64

    def _clip(self, path: Path, hops: int) -> Feed | None:
        """A stretch around a sample drawn by its power, so seldom a pause, at a level from a spread of 30 dB."""
        channels, rate = audio.read(path)
        whole = channels[:, 0]
        power = np.cumsum(whole.astype(np.float64) ** 2)
        if not power[-1]:
            return None
        length = round(max(hops * signal.hop / (signal.rate or 1) for signal in self._audio.values()) * rate)
        start = max(0, int(np.searchsorted(power, self._random.uniform(0, power[-1]))) - length // 2)
        clip = whole[start : start + length]
        clip = clip * (10 ** self._random.uniform(-1.5, 0) / np.abs(clip).max())
        if self.contract.only_adds:
            clip = _band(clip, rate, LINES_HZ[self._random.integers(len(LINES_HZ))])
        return self._feed(hops, {name: audio.resample(clip, rate, s.rate or 0) for name, s in self._audio.items()})

    def _archive(self, path: Path) -> Feed:
        try:
            with np.load(path) as arrays:
                whole = {name: arrays[name] for name in self._shapes}
            signals = self.contract.inputs
            hops = min(whole[name].shape[s.axis] // s.hop for name, s in signals.items() if s.axis is not None)
            feed = {}
            for name, signal in signals.items():
                if signal.axis is None:
                    pieces = [whole[name]] * hops
                else:
                    pieces = np.split(whole[name].take(range(hops * signal.hop), signal.axis), hops, signal.axis)
                feed[name] = np.stack([np.broadcast_to(piece, self._shapes[name]) for piece in pieces])
            return {name: np.asarray_chkfinite(array, self._dtypes[name]) for name, array in feed.items()}
        except (KeyError, ValueError, IndexError, ZeroDivisionError, EOFError, zipfile.BadZipFile) as error:
            wanted = ", ".join(f"{name} {shape}" for name, shape in self._shapes.items())
            raise BweError(f"{path} must hold finite arrays {wanted}, any longer in time only: {error}") from error

    def _feed(self, hops: int, waves: dict[str, np.ndarray]) -> Feed:
        feed = {}
        for name, signal in self.contract.inputs.items():
            shape, dtype = self._shapes[name], self._dtypes[name]
            if name in waves:
                along_time = [signal.hop if axis == signal.axis else 1 for axis in range(len(shape))]
                values = np.resize(waves[name], (hops, *along_time))
            elif dtype.kind == "f":
                values = self._random.standard_normal((1 if signal.axis is None else hops, *shape))
            elif signal.range:
                codes = np.r_[[] if signal.lost is None else signal.lost, signal.range[0] : signal.range[1] + 1]
                values = self._random.choice(codes, (hops, *shape))
            else:  # an index, for which only zero is sure to be valid
                values = np.zeros(())
            feed[name] = np.ascontiguousarray(np.broadcast_to(values, (hops, *shape)), dtype)
        return feed

    def _scaled(self, feed: Feed, gain: float) -> Feed:
        timed = {name for name, signal in self.contract.inputs.items() if signal.axis is not None}
        return {name: x * gain if name in timed and x.dtype.kind == "f" else x for name, x in feed.items()}


def _band(wave: np.ndarray, rate: int, edges_hz: tuple[float, float]) -> np.ndarray:
    hz = np.fft.rfftfreq(len(wave), 1 / rate)
    return np.fft.irfft(np.fft.rfft(wave) * ((edges_hz[0] <= hz) & (hz <= edges_hz[1])), len(wave))


def _speech(rate: int) -> np.ndarray:
    """The bundled sample from its first word on, peaking at half of full scale."""
    channels, sample_rate = audio.read(audio.SAMPLE)
    speech = channels[:, 0] / (2 * np.abs(channels).max())
    speech = audio.resample(speech[np.argmax(np.abs(speech) > 0.1) :], sample_rate, rate)
    if rate > sample_rate:  # a quiet mirror image fills the band that the sample lacks
        speech[::2] *= 1.02
    return speech
