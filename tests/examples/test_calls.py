"""The examples, inside the real libraries, through changes of codec. Nothing opens a socket."""

import asyncio
from fractions import Fraction

import av
import numpy as np
import pytest
from aiortc import MediaStreamTrack, RTCRtpCodecParameters
from aiortc.codecs import get_decoder, get_encoder
from aiortc.codecs.base import EncoderConfig
from aiortc.jitterbuffer import JitterFrame
from aiortc.mediastreams import MediaStreamError
from numpy.testing import assert_allclose

import bwe
from bwe.data.codecs.base import to_pcm16
from tests.speech import speech

CONFIG = EncoderConfig(max_payload_size=1200)
CODECS = {"PCMU": 8000, "G722": 8000, "opus": 48000}  # by the clock rate that SDP gives


def assert_widened(wide, parts):
    """Each part, given as samples and their rate, comes out whole and in turn, as a stream of its own would give it."""
    for samples, rate in parts:
        model = bwe.load("fullband", input_rate=rate, output_rate=48000)
        expected = 32768 * model.extend(samples)
        found, wide = np.split(wide, [len(expected)])
        assert_allclose(found[model.delay_samples :], expected[: len(expected) - model.delay_samples], atol=0.51)
        spectrum = np.abs(np.fft.rfft(found * np.hanning(len(found))))
        assert rate == 48000 or spectrum[len(spectrum) // 2 :].mean() > 1e-4 * spectrum.max()
    assert not wide.size


def received(name):
    """Half a second of speech, as aiortc's receiver decodes it from that codec's packets."""
    codec = RTCRtpCodecParameters(f"audio/{name}", CODECS[name])
    encoder, decoder, frames = get_encoder(codec), get_decoder(codec), []
    for index, samples in enumerate(to_pcm16(speech(48000, 1.5))[48000:].reshape(-1, 1, 960)):
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), 960 * index
        packets, timestamp = encoder.encode(frame, config=CONFIG)
        frames += [decoded for packet in packets for decoded in decoder.decode(JitterFrame(packet, timestamp))]
    return frames


class Playing(MediaStreamTrack):
    kind = "audio"

    def __init__(self, frames):
        super().__init__()
        self.frames = iter(frames)

    async def recv(self):
        if (frame := next(self.frames, None)) is None:
            raise MediaStreamError
        return frame


def test_the_aiortc_track():
    from examples.aiortc_track import WidenedTrack

    calls, frames = [received(name) for name in (*CODECS, "PCMU")], []

    async def listen():
        track = WidenedTrack(Playing(frame for call in calls for frame in call))
        while True:
            frames.append(await track.recv())

    with pytest.raises(MediaStreamError):
        asyncio.run(listen())
    assert [(frame.pts, frame.samples) for frame in frames] == [(480 * index, 480) for index in range(len(frames))]
    mono = [av.AudioResampler("s16", "mono") for _ in calls]
    parts = [
        (np.hstack([mix.resample(frame)[0].to_ndarray()[0] for frame in call]), call[0].sample_rate)
        for call, mix in zip(calls, mono, strict=True)
    ]
    assert [rate for _, rate in parts] == [8000, 16000, 48000, 8000]
    assert_widened(np.hstack([frame.to_ndarray()[0] for frame in frames]), parts)
    sender = get_encoder(RTCRtpCodecParameters("audio/opus", 48000))
    assert sum(len(sender.encode(frame, config=CONFIG)[0]) for frame in frames) == len(frames) // 2


def test_the_pipecat_processor():
    from pipecat.frames.frames import InputAudioRawFrame, TextFrame
    from pipecat.tests.utils import SleepFrame, run_test

    from examples.pipecat_processor import Widen

    parts = [(to_pcm16(speech(rate, 1.5))[rate:], rate) for rate in (8000, 16000, 8000)]
    sent = [
        InputAudioRawFrame(x.tobytes(), rate, 1) for samples, rate in parts for x in np.split(samples, [7, 160, 999])
    ]
    sent += [SleepFrame(0.01), TextFrame("other frames pass")]
    *frames, text = asyncio.run(
        run_test(Widen(), frames_to_send=sent, expected_down_frames=[*[InputAudioRawFrame] * 9, TextFrame])
    )[0]
    assert text is sent[-1] and {(frame.sample_rate, frame.num_frames % 480) for frame in frames} == {(48000, 0)}
    assert_widened(np.frombuffer(b"".join(frame.audio for frame in frames), np.int16), parts)
