"""AMR-WB and AMR-NB, through the OpenCORE and VisualOn libraries."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from bwe.data.codecs.base import Codec, handle, system_library
from bwe.errors import BweError

WIDEBAND_KBPS = (6.6, 8.85, 12.65, 14.25, 15.85, 18.25, 19.85, 23.05, 23.85)
NARROWBAND_KBPS = (4.75, 5.15, 5.9, 6.7, 7.4, 7.95, 10.2, 12.2)


def amr_wb(kbps: str) -> Codec:
    mode = _mode(kbps or "6.6", WIDEBAND_KBPS)
    encoding = system_library("vo-amrwbenc", "libvo-amrwbenc0")
    decoding = system_library("opencore-amrwb", "libopencore-amrwb0")
    encoder = encoding.E_IF_init, encoding.E_IF_encode, encoding.E_IF_exit
    decoder = decoding.D_IF_init, decoding.D_IF_decode, decoding.D_IF_exit
    return Codec(16000, 95, lambda frames: _transcode(frames, mode, encoder, decoder))


def amr_nb(kbps: str) -> Codec:
    mode = _mode(kbps or "12.2", NARROWBAND_KBPS)
    library = system_library("opencore-amrnb", "libopencore-amrnb0")
    encoder = library.Encoder_Interface_init, library.Encoder_Interface_Encode, library.Encoder_Interface_exit
    decoder = library.Decoder_Interface_init, library.Decoder_Interface_Decode, library.Decoder_Interface_exit
    return Codec(8000, 40, lambda frames: _transcode(frames, mode, encoder, decoder))


def _mode(kbps: str, modes: tuple[float, ...]) -> int:
    if float(kbps) not in modes:
        raise BweError(f"this AMR codec runs at {', '.join(map(str, modes))} kb/s, not {kbps}")
    return modes.index(float(kbps))


def _transcode(frames: np.ndarray, mode: int, encoding: tuple[Any, ...], decoding: tuple[Any, ...]) -> np.ndarray:
    (open_encoder, encode, close_encoder), (open_decoder, decode, close_decoder) = encoding, decoding
    encoder, decoder = handle(open_encoder, 0), handle(open_decoder)
    packet, decoded = ctypes.create_string_buffer(128), np.zeros_like(frames)
    for frame, out in zip(frames, decoded, strict=True):
        encode(encoder, mode, frame.ctypes, packet, 0)
        decode(decoder, packet, out.ctypes, 0)
    close_encoder(encoder)
    close_decoder(decoder)
    return decoded
