"""An aiortc track that gives another track's speech at 48 kHz, widened, whichever codec the call is using.

@connection.on("track")
def on_track(track):
    if track.kind == "audio":
        recorder.addTrack(WidenedTrack(track))
"""

from collections import deque
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack

import bwe

RATE = 48000
# For G.711, G.722 and Opus. The first load compiles, so it must not wait for a call. All calls share these.
MODELS = {rate: bwe.load("fullband", input_rate=rate, output_rate=RATE) for rate in (8000, 16000, 48000)}


class WidenedTrack(MediaStreamTrack):
    """Mono frames of 10 ms."""

    kind = "audio"

    def __init__(self, source: MediaStreamTrack) -> None:
        super().__init__()
        self._source, self._codec, self._pts = source, (0, ""), 0
        self._hops: deque[av.AudioFrame] = deque()

    async def recv(self) -> av.AudioFrame:
        while not self._hops:
            frame = await self._source.recv()
            if (codec := (frame.sample_rate, frame.layout.name)) != self._codec:
                self._codec, model = codec, MODELS[frame.sample_rate]
                self._stream = model.stream()
                self._to_hops = av.AudioResampler("s16", "mono", frame_size=model.hop_samples)
            self._hops.extend(self._to_hops.resample(frame))
        samples = np.empty((1, RATE // 100), np.int16)
        self._stream.step(self._hops.popleft().to_ndarray()[0], out=samples[0])
        wide = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        wide.sample_rate, wide.time_base, wide.pts = RATE, Fraction(1, RATE), self._pts
        self._pts += wide.samples
        return wide
