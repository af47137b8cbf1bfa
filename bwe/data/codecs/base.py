"""A speech codec as training and evaluation see it: encode, decode, and a known lag."""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import soxr

from bwe.errors import BweError

FULL_SCALE = 32768


def to_pcm16(audio: np.ndarray) -> np.ndarray:
    return np.clip(np.round(audio * FULL_SCALE), -FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def from_pcm16(pcm: np.ndarray) -> np.ndarray:
    return pcm.astype(np.float32) / FULL_SCALE


def round_to_16_bits(audio: np.ndarray) -> np.ndarray:
    return from_pcm16(to_pcm16(audio))


@dataclass(frozen=True)
class Codec:
    """`transcode` takes int16 frames `[count, 20 ms]` at `rate` and returns the decoded samples, `lag_samples` late."""

    rate: int
    lag_samples: int
    transcode: Callable[[np.ndarray], np.ndarray]

    def late(self, audio: np.ndarray) -> np.ndarray:
        """What a listener gets of float32 `audio` at the codec's rate: late, and padded to whole frames."""
        frame = self.rate // 50
        padding = self.lag_samples + -(len(audio) + self.lag_samples) % frame
        return from_pcm16(self.transcode(np.pad(to_pcm16(audio), (0, padding)).reshape(-1, frame)).ravel())

    def __call__(self, audio: np.ndarray, rate: int) -> np.ndarray:
        """Coded `audio`, with its rate, length and alignment."""
        decoded = soxr.resample(self.late(soxr.resample(audio, rate, self.rate))[self.lag_samples :], self.rate, rate)
        return np.pad(decoded[: len(audio)], (0, max(0, len(audio) - len(decoded))))


@cache
def system_library(name: str, package: str) -> ctypes.CDLL:
    path = ctypes.util.find_library(name)
    if path is None:
        raise BweError(f"the codec library lib{name} is missing; install it with: sudo apt-get install {package}")
    return ctypes.CDLL(path)


def handle(create: ctypes._NamedFuncPointer, *args: object) -> ctypes.c_void_p:
    """Call a C function that returns a pointer."""
    create.restype = ctypes.c_void_p
    return ctypes.c_void_p(create(*args))
