"""StreamWSR's two ways from audio into frames and back out, around the same backbone."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bwe.models import filters
from bwe.models.layers import CausalConv, FixedConv, FixedUpsampler, as_channels, bounded_gain

RATE = 16000
HOP = 80
FACTORS = (2, 4, 8)
FRAME_CHANNELS = 40
BRIEF_BANDS = 20
SINC_REACH = 16  # Input samples to either side: all the look-ahead that the model has.
TOP_HZ = 7850  # Above it, a converter's or resampler's filter leaves nothing.


def sinc(factor: int) -> np.ndarray:
    """The interpolation filter."""
    return factor * filters.lowpass(2 * SINC_REACH * factor + 1, 1 / factor, 5.7)


class LearntFramesHead(nn.Module):
    """The paper's way in and out: learnt frames of 80 samples."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame = CausalConv(1, FRAME_CHANNELS, HOP, stride=HOP)
        self.project = nn.Linear(width, FRAME_CHANNELS)
        self.unframe = nn.ConvTranspose2d(FRAME_CHANNELS, 1, (1, HOP), (1, HOP))

    def forward(self, narrow: Tensor, audio: Tensor, backbone: nn.Module, factor: int) -> Tensor:
        return self.unframe(as_channels(self.project(backbone(self.frame(audio))))).float()


class SpectralHead(nn.Module):
    """Works free of the input's level, and sets the gains of a carrier's 80 cosine coefficients."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame = CausalConv(1, FRAME_CHANNELS, HOP, stride=HOP, bias=False)
        self.stuff = nn.ModuleDict({str(f): FixedUpsampler(f * np.eye(1, f)[None], stride=f) for f in FACTORS})
        self.mel, self.brief_mel = GivenMel(4 * HOP, FRAME_CHANNELS), GivenMel(2 * HOP, BRIEF_BANDS)
        self.log_mel = filters.LogBands(FRAME_CHANNELS, frames=64)
        self.level = FixedConv(np.full((1, FRAME_CHANNELS, 1), 1700 / FRAME_CHANNELS))  # To the power of a sample.
        self.features = CausalConv(FRAME_CHANNELS + BRIEF_BANDS, FRAME_CHANNELS)
        with torch.no_grad():
            self.features.weight.mul_(0.2)[:, :FRAME_CHANNELS, 0, 0] += torch.eye(FRAME_CHANNELS)
        self.project = nn.Linear(width, 2 * HOP)
        nn.init.normal_(self.project.weight, std=0.005)
        self.carrier = Carrier()
        self.synthesis = nn.ModuleDict({str(f): FixedUpsampler(_added_basis(f)[:, None], stride=HOP) for f in FACTORS})

    def forward(self, narrow: Tensor, audio: Tensor, backbone: nn.Module, factor: int) -> Tensor:
        """`audio` is `narrow` interpolated, and so later than it by the filter's delay."""
        stuffed = self.stuff[str(factor)](narrow)
        mel = self.mel(stuffed, factor)
        envelope = torch.sqrt(self.level(mel) + filters.SILENCE)
        features = self.features(self.log_mel(mel, self.brief_mel(stuffed, factor)))
        hidden = backbone(features + 0.1 * torch.tanh(self.frame(audio) / envelope * 0.3))
        voicing, gain = as_channels(self.project(hidden)).float().chunk(2, dim=1)
        spectrum = self.carrier(narrow, factor, torch.tanh(voicing)) * bounded_gain(gain)
        return self.synthesis[str(factor)](spectrum * envelope)


class GivenMel(nn.Module):
    """Mel powers of an input that has zeros between its samples, less the bands that hold only its images."""

    def __init__(self, window: int, bands: int) -> None:
        super().__init__()
        self.mel = filters.MelPower(RATE, window, HOP, bands, pre_emphasis=True)
        frequencies = np.arange(RATE // 2)
        mel = filters.mel_filters(frequencies, bands, RATE / 2)
        for factor in FACTORS:
            given = mel[:, frequencies < 0.95 * RATE / 2 / factor].sum(axis=1) > 0.05
            self.register_buffer(f"given_{factor}", torch.from_numpy(given).float()[:, None, None], persistent=False)

    def forward(self, stuffed: Tensor, factor: int) -> Tensor:
        return self.mel(stuffed) * self.get_buffer(f"given_{factor}")


class Carrier(nn.Module):
    """A flat cosine spectrum: the input's harmonics continued upwards where `voicing` is 1, noise where it is -1."""

    scramble: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.difference = FixedConv(np.array([[[-1.0, 1.0]]]))
        self.slope = nn.ModuleDict({str(f): FixedUpsampler(_slope_taps(f)[None, None], stride=f) for f in FACTORS})
        self.power = filters.smoother(1, 0, 4 * HOP - 1)
        self.analysis = FixedConv(filters.cosine_basis(HOP)[:, None], stride=HOP)
        bins = np.arange(HOP)
        self.neighbours = FixedConv(np.stack([np.abs(bins[:, None] - bins) <= 1] * 2, axis=2) / 6)
        self.register_buffer("scramble", 8 + 8 * (torch.arange(HOP)[:, None, None] * 0.618 % 1), persistent=False)

    def forward(self, narrow: Tensor, factor: int, voicing: Tensor) -> Tensor:
        slope = self.slope[str(factor)](self.difference(narrow))
        size = torch.abs(slope) / torch.sqrt(self.power(slope * slope) + filters.SILENCE)
        # The peaks alone are a train of pulses at the pitch.
        spectrum = self.analysis(F.relu(size - 1.3) + 0.05 * size)
        harmonics = spectrum / torch.sqrt(self.neighbours(spectrum * spectrum) + 1e-9)
        noise = 1.4 * torch.sin(harmonics * self.scramble)
        # Mostly only the signs are kept, so that a band's level follows its gain and not chance.
        return 1.3 * torch.tanh(2.5 * (harmonics + noise + voicing * (harmonics - noise)))


def _slope_taps(factor: int) -> np.ndarray:
    """From the input's differences to the interpolated signal's, which taken directly would magnify its rounding."""
    differences = np.diff(sinc(factor), prepend=0)[:-1]
    return differences.reshape(-1, factor).cumsum(axis=0).ravel()


def _added_basis(factor: int) -> np.ndarray:
    """The cosine basis above 85% of the given band, changed as little as keeps it out of that band and the very top."""
    basis, edge_hz = filters.cosine_basis(HOP).copy(), RATE / 2 / factor
    basis[: math.ceil(0.85 * HOP / factor)] = 0
    time, empty_hz = np.arange(2 * HOP) + 0.5, np.r_[0.82 * edge_hz : 0 : -40, TOP_HZ : RATE / 2 : 5]
    leakage = np.cos(2 * np.pi * empty_hz[:, None, None] * (time[:, None] - time) / RATE).sum(axis=0)
    return np.linalg.solve(np.eye(2 * HOP) + 30 * np.sin(np.pi * time / (2 * HOP))[:, None] ** 2 * leakage, basis.T).T
