"""UBGAN's two ways to turn the U-Net's output into signal: what to add to the fourth subband, and four new ones."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from bwe.models import filters
from bwe.models.layers import CausalConv, FixedConv, delay
from bwe.models.subbands import BANDS, LOOK_AHEAD_STEPS

SUBBAND_HZ = 2000
TAPS = 33
# The stretches that have a gain each, by subband. Codecs and resamplers empty those of the first, and the last 170 Hz.
EDGES_HZ = {
    3: (6900, 7300, 7650, 8000),
    4: (8000, 8600, 9250, 10000),
    5: (10000, 10650, 11300, 12000),
    6: (12000, 12650, 13300, 14000),
    7: (14000, 14650, 15300, 15830),
}


class WaveformHead(nn.Module):
    """The paper's post-convolution and overlap compensation."""

    channels = BANDS

    def __init__(self, width: int) -> None:
        super().__init__()
        self.post = CausalConv(width, BANDS, 7)
        self.overlap = nn.Sequential(CausalConv(2, width, 7), nn.Tanh(), CausalConv(width, 2, 7), nn.Tanh())

    def forward(self, ahead: Tensor, hidden: Tensor, gain: Tensor | int) -> Tensor:
        made = self.post(hidden).float() * gain
        repair = self.overlap(torch.cat([delay(ahead[:, -1:], LOOK_AHEAD_STEPS), made[:, :1]], dim=1))
        below, above = (0.1 * repair.float()).chunk(2, dim=1)
        return torch.cat([below, made[:, :1] + above, made[:, 1:]], dim=1)


class NoiseHead(nn.Module):
    """Gains on narrow bands of steady noise, which is scrambled from the input so that a stream needs no generator."""

    channels = 3 * len(EDGES_HZ) + 1

    def __init__(self) -> None:
        super().__init__()
        count = len(EDGES_HZ)
        self.scramble = FixedConv(
            4 * np.cos(np.outer(np.arange(1, count + 1), np.arange(1, BANDS + 1) ** 2))[..., None]
        )
        stretches = [_band_pass(band, *ends) for band, edges in EDGES_HZ.items() for ends in pairwise(edges)]
        self.split = FixedConv(np.array(stretches)[:, None], groups=count)
        self.power = filters.smoother(len(stretches), 0, 23)
        self.edge = FixedConv(4 * filters.lowpass(2 * LOOK_AHEAD_STEPS + 1, 0.17, 2.5)[None, None])
        self.join = FixedConv(np.repeat(np.eye(count), 3, axis=1)[..., None] / 2)
        self.guard = FixedConv(filters.lowpass(21, 0.56, 3)[None, None])

    def forward(self, ahead: Tensor, hidden: Tensor, gain: Tensor) -> Tensor:
        noise = self.split(torch.sin(self.scramble(ahead)))
        added = self.join(noise / torch.sqrt(self.power(noise * noise) + 1e-3) * gain[:, :-1])
        # A fast gain spreads its noise, which must stay out of the given band. The last gain lifts, in phase, what is
        # left of the input's top 350 Hz.
        seam = self.guard(added[:, :1]) + self.edge(ahead[:, -1:]) * gain[:, -1:]
        return torch.cat([seam, added[:, 1:]], dim=1)


def _band_pass(band: int, low_hz: float, high_hz: float) -> np.ndarray:
    """A filter for that stretch of a subband. The spectra of odd subbands are upside down."""
    low, high = sorted(abs(hz / SUBBAND_HZ - band - band % 2) for hz in (low_hz, high_hz))
    return filters.lowpass(TAPS, high, 4) - filters.lowpass(TAPS, low, 4)
