"""Side information for guided models, as a file of 4-bit codes.

The file is a 24-byte little-endian header, then the codes, two a byte with the earlier in the high half, the channels
of each hop side by side. The header holds `BWES`, the version and the channel count (16 bits each), 8 bytes that
identify the weights, the hop count, and the CRC-32 of the codes (32 bits each).
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bwe.errors import BweError, check_version
from bwe.store.files import replacing

_HIGHEST = 15
_MAGIC = b"BWES"
_VERSION = 1
_HEADER = struct.Struct("<4sHH8sII")


def weights_tag(weights: str | None) -> bytes:
    return hashlib.sha256((weights or "").encode()).digest()[:8]


@dataclass(frozen=True, eq=False)
class SideInfo:
    """int32 `codes` shaped `[hops, channels]`, with the tag of the weights that made them."""

    codes: np.ndarray
    tag: bytes
    name: str = "the side information"

    @classmethod
    def read(cls, path: str | Path) -> SideInfo:
        try:
            with Path(path).open("rb") as file:
                header = file.read(_HEADER.size)
                if header[: len(_MAGIC)] != _MAGIC:
                    raise BweError(f"{path} is not a side-information file; make one with bwe-encode")
                payload = file.read()
        except OSError as error:
            raise BweError(f"cannot read {path}: {error.strerror}") from error
        if len(header) < _HEADER.size:
            raise BweError(f"{path} is truncated: it ends inside its header")
        _, version, channels, tag, hops, checksum = _HEADER.unpack(header)
        check_version(path, version, _VERSION)
        count = hops * channels
        if 2 * len(payload) < count:
            raise BweError(f"{path} is truncated: it holds {2 * len(payload)} of its {count} codes")
        if not channels or zlib.crc32(payload) != checksum:
            raise BweError(f"{path} is damaged: its checksum is wrong")
        packed = np.frombuffer(payload, np.uint8)
        codes = np.stack([packed >> 4, packed & _HIGHEST], axis=1).ravel()[:count]
        return cls(codes.astype(np.int32).reshape(hops, channels), tag, str(path))

    def write(self, path: str | Path) -> None:
        if ((self.codes < 0) | (self.codes > _HIGHEST)).any():
            raise BweError(f"a side-information file holds only codes from 0 to {_HIGHEST}")
        hops, channels = self.codes.shape
        codes = np.pad(self.codes.ravel(), (0, self.codes.size % 2)).astype(np.uint8)
        payload = (codes[::2] << 4 | codes[1::2]).tobytes()
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(_HEADER.pack(_MAGIC, _VERSION, channels, self.tag, hops, zlib.crc32(payload)) + payload)

    def split(self, channels: int) -> list[SideInfo]:
        """One `SideInfo` for each of the audio's `channels`."""
        if self.codes.shape[1] != channels:
            raise BweError(f"{self.name} is for {self.codes.shape[1]}-channel audio, and this has {channels}")
        return [replace(self, codes=self.codes[:, [channel]]) for channel in range(channels)]

    def codes_for(self, weights: str | None) -> np.ndarray:
        """The `[hops]` codes of a single channel, for a decoder with these weights."""
        if self.tag != weights_tag(weights):
            raise BweError(f"{self.name} was made with other weights than this model's; run bwe-encode again")
        return self.split(1)[0].codes[:, 0]
