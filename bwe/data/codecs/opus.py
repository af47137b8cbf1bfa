"""Opus, held to wideband, through libopus."""

from __future__ import annotations

import ctypes
from contextlib import ExitStack

import numpy as np

from bwe.data.codecs.base import Codec, handle, system_library
from bwe.errors import BweError

RATE = 16000
APPLICATION_VOIP, SET_BITRATE, SET_BANDWIDTH, WIDEBAND = 2048, 4002, 4008, 1103


def opus(kbps: str) -> Codec:
    bitrate = round(float(kbps or 9) * 1000)
    if not 6000 <= bitrate <= 510000:
        raise BweError(f"Opus runs at 6 to 510 kb/s, not {kbps}")
    library = system_library("opus", "libopus0")
    # Declaring only the fixed arguments makes ctypes pass the rest as variadic ones, which on Apple's Arm go elsewhere.
    library.opus_encoder_ctl.argtypes = [ctypes.c_void_p, ctypes.c_int]
    library.opus_strerror.restype = ctypes.c_char_p

    def checked(result: int) -> int:
        if result < 0:
            raise BweError(f"libopus failed: {library.opus_strerror(result).decode()}")
        return result

    def created(create: ctypes._NamedFuncPointer, *args: int) -> ctypes.c_void_p:
        error = ctypes.c_int()
        state = handle(create, *args, ctypes.byref(error))
        checked(error.value)
        return state

    def transcode(frames: np.ndarray) -> np.ndarray:
        with ExitStack() as stack:
            encoder = created(library.opus_encoder_create, RATE, 1, APPLICATION_VOIP)
            stack.callback(library.opus_encoder_destroy, encoder)
            decoder = created(library.opus_decoder_create, RATE, 1)
            stack.callback(library.opus_decoder_destroy, decoder)
            checked(library.opus_encoder_ctl(encoder, SET_BITRATE, ctypes.c_int32(bitrate)))
            # Left alone, the encoder drops to narrowband below 10 kb/s.
            checked(library.opus_encoder_ctl(encoder, SET_BANDWIDTH, ctypes.c_int32(WIDEBAND)))
            packet, decoded = ctypes.create_string_buffer(1500), np.zeros_like(frames)
            for frame, out in zip(frames, decoded, strict=True):
                size = checked(library.opus_encode(encoder, frame.ctypes, len(frame), packet, len(packet)))
                checked(library.opus_decode(decoder, packet, size, out.ctypes, len(out), 0))
        return decoded

    return Codec(RATE, 104, transcode)
