"""G.711 and G.722, through PyAV."""

from __future__ import annotations

from functools import partial

import av
import numpy as np

from bwe.data.codecs.base import Codec
from bwe.errors import BweError


def g711(law: str) -> Codec:
    if law not in ("", "mu", "a"):
        raise BweError(f"G.711 is g711:mu or g711:a, not g711:{law}")
    return Codec(8000, 0, partial(_transcode, f"pcm_{law or 'mu'}law", 8000))


def g722(kbps: str) -> Codec:
    if kbps not in ("", "64"):
        raise BweError(f"G.722 is coded at 64 kb/s, not {kbps}")
    return Codec(16000, 22, partial(_transcode, "g722", 16000))


def _transcode(name: str, rate: int, frames: np.ndarray) -> np.ndarray:
    encoder, decoder = (_context(name, mode, rate) for mode in "wr")
    frame = av.AudioFrame.from_ndarray(frames.reshape(1, -1), format="s16", layout="mono")
    frame.sample_rate = rate
    packets = encoder.encode(frame) + encoder.encode(None)
    return np.concatenate([out.to_ndarray()[0] for packet in packets for out in decoder.decode(packet)])


def _context(name: str, mode: str, rate: int) -> av.AudioCodecContext:
    context: av.AudioCodecContext = av.CodecContext.create(name, mode)  # type: ignore[call-overload]
    context.sample_rate, context.layout, context.format = rate, "mono", "s16"
    return context
