"""The fixed signal processing inside the graphs: filter banks, mel powers and level tracking."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from bwe.models.layers import FixedConv, FixedUpsampler

SILENCE = 1e-15  # Added to a power before dividing by it; far below one bit of 24-bit audio.
HTK_KNEE_HZ = 700
PQMF_DELAY_STEPS = 15.5  # Analysis plus synthesis, in subband steps.


def lowpass(taps: int, cutoff: float, beta: float) -> np.ndarray:
    """A Kaiser-windowed sinc; `cutoff` is a share of the Nyquist frequency."""
    return cutoff * np.sinc(cutoff * (np.arange(taps) - (taps - 1) / 2)) * np.kaiser(taps, beta)


def _pqmf(bands: int) -> np.ndarray:
    """Synthesis filters `[bands, 1, taps]`, and analysis filters reversed. Equal bands match between banks."""
    order = int(PQMF_DELAY_STEPS * bands)
    band, time = np.arange(bands)[:, None], np.arange(order + 1) - order / 2
    phase = (2 * band + 1) * np.pi / (2 * bands) * time - (-1.0) ** band * np.pi / 4
    return (2 * lowpass(order + 1, 0.568 / bands, 9.0) * np.cos(phase))[:, None]


def pqmf_analysis(bands: int) -> FixedConv:
    # The trailing zeros make step t end at the first sample of its stride, in banks of any size.
    return FixedConv(np.pad(_pqmf(bands), ((0, 0), (0, 0), (0, bands - 1))), stride=bands)


def pqmf_synthesis(bands: int) -> FixedUpsampler:
    return FixedUpsampler(_pqmf(bands) * bands, stride=bands)


def mel_filters(frequencies_hz: np.ndarray, bands: int, top_hz: float, knee_hz: float = HTK_KNEE_HZ) -> np.ndarray:
    """Triangular filters `[bands, len(frequencies_hz)]` of unit sum, on a scale that is linear below `knee_hz`."""
    position = np.log1p(frequencies_hz / knee_hz) / np.log1p(top_hz / knee_hz) * (bands + 1)
    filters = np.maximum(0, 1 - np.abs(position - np.arange(1, bands + 1)[:, None]))
    return filters / filters.sum(axis=1, keepdims=True)


def smoother(channels: int, peak: int, tail: int) -> FixedConv:
    """A weighted mean of each channel that peaks `peak` steps ago and dies away over `tail` steps more."""
    window = np.concatenate([np.exp(np.linspace(-4, 0, tail, endpoint=False)), np.hanning(2 * peak + 3)[peak + 1 : -1]])
    return FixedConv(np.tile(window / window.sum(), (channels, 1, 1)), groups=channels)


class MelPower(nn.Module):
    """Mel powers `[batch, bands, 1, frames]` of the Hann window that ends with each hop.

    The DFT is split into two grouped convolutions (Cooley-Tukey), with an eighth of the weights of one dense matrix,
    which alone would outweigh UBGAN. Its bins lie half a step off zero, so that all come in conjugate pairs.
    """

    PHASES = 16
    order: Tensor

    def __init__(
        self, rate: int, window: int, hop: int, bands: int, pre_emphasis: bool, knee_hz: float = HTK_KNEE_HZ
    ) -> None:
        super().__init__()
        phases, span = self.PHASES, window // self.PHASES
        groups = span // 2
        coarse = np.arange(groups) + 0.5
        bins = coarse[:, None] + span * np.arange(-phases // 2, phases // 2)

        hann = np.hanning(window + 2)[1:-1].reshape(span, phases).T / window
        inner = np.exp(-2j * np.pi * coarse[:, None] * np.arange(span) / span) * hann[:, None]
        outer = np.exp(-2j * np.pi * bins[..., None] * np.arange(phases) / window)
        frequencies = np.tile(np.abs(bins), 2).ravel() * rate / window
        mel = mel_filters(frequencies, bands, rate / 2, knee_hz)
        if pre_emphasis:
            mel = mel * ((frequencies + 200) / 2000) ** 2

        self.split = FixedConv(np.eye(phases)[:, None], stride=phases)
        self.inner = FixedConv(np.stack([inner.real, inner.imag], 2).reshape(-1, 1, span), hop // phases, phases)
        self.register_buffer("order", torch.arange(window).reshape(phases, span).T.flatten(), persistent=False)
        rotation = np.block([[outer.real, -outer.imag], [outer.imag, outer.real]])
        self.outer = FixedConv(rotation.reshape(window, 2 * phases, 1), groups=groups)
        self.mel = FixedConv(mel[..., None])

    def forward(self, audio: Tensor) -> Tensor:
        spectrum = self.outer(self.inner(self.split(audio)).index_select(1, self.order))
        return self.mel(spectrum * spectrum)


class LogBands(nn.Module):
    """Band powers as log features of about unit range: absolute, or against the level of the last `frames` frames."""

    def __init__(self, bands: int, frames: int | None) -> None:
        super().__init__()
        self.level = (
            None
            if frames is None
            else nn.Sequential(FixedConv(np.full((1, bands, 1), 1 / bands)), smoother(1, 0, frames - 1))
        )

    def forward(self, power: Tensor, *others: Tensor) -> Tensor:
        """`others` are more bands, which do not count towards the level."""
        bands = torch.cat([power, *others], dim=1) if others else power
        if self.level is None:
            return torch.log(bands + 1e-12) * 0.25 + 4
        return torch.log(bands / (self.level(power) + SILENCE) + 1e-6) * 0.3 + 1


@cache
def cosine_basis(bins: int) -> np.ndarray:
    """The orthonormal sine-windowed MDCT basis `[bins, 2 * bins]`."""
    time = np.arange(2 * bins) + 0.5
    cosines = np.cos(np.pi / bins * (time + bins / 2) * (np.arange(bins)[:, None] + 0.5))
    return np.sqrt(2 / bins) * np.sin(np.pi * time / (2 * bins)) * cosines
