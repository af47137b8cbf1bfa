"""A Pipecat processor that widens the caller's speech to 48 kHz, at whichever rate it arrives.

Pipeline([transport.input(), Widen(), ...])
"""

import numpy as np
from pipecat.frames.frames import Frame, InputAudioRawFrame
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor

import bwe

RATE = 48000
# The first load compiles, so it must not wait for a call. All calls share these. List the rates of your transport.
MODELS = {rate: bwe.load("fullband", input_rate=rate, output_rate=RATE) for rate in (8000, 16000, 48000)}


class Widen(FrameProcessor):
    """Gives mono frames of whole 10 ms hops. What is left of a frame waits for the next."""

    def __init__(self) -> None:
        super().__init__()
        self._rate = 0

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            wide = self._widened(frame)
            if not wide.size:
                return
            frame.audio, frame.sample_rate, frame.num_channels, frame.num_frames = wide.tobytes(), RATE, 1, wide.size
        await self.push_frame(frame, direction)

    def _widened(self, frame: InputAudioRawFrame) -> np.ndarray:
        model = MODELS[frame.sample_rate]
        if frame.sample_rate != self._rate:
            self._rate, self._stream, self._held = frame.sample_rate, model.stream(), np.zeros(0, np.int16)
        mono = np.frombuffer(frame.audio, np.int16).reshape(-1, frame.num_channels).mean(1).astype(np.int16)
        samples = np.concatenate([self._held, mono])
        hops, self._held = np.split(samples, [len(samples) - len(samples) % model.hop_samples])
        wide = np.empty((len(hops) // model.hop_samples, model.output_hop_samples), np.int16)
        for hop, out in zip(hops.reshape(-1, model.hop_samples), wide, strict=True):
            self._stream.step(hop, out=out)
        return wide
