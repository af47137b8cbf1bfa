"""The given band's spectrum every 5 ms, which is finer in time than UBGAN's mel and in frequency than its subbands."""

from __future__ import annotations

from fractions import Fraction

import torch
from torch import Tensor, nn

from bwe.models import filters
from bwe.models.layers import CausalConv, interpolate
from bwe.models.subbands import BANDS, FRAME_STEPS

SPECTRA = 4  # In a frame.
STEPS = FRAME_STEPS // SPECTRA
NARROW_BANDS = 20


class Detail(nn.Module):
    def __init__(self, condition_channels: int, gain_channels: int) -> None:
        super().__init__()
        hop = BANDS * STEPS
        self.power = filters.MelPower(16000, 2 * hop, hop, NARROW_BANDS, pre_emphasis=True, knee_hz=40000)
        self.log_power = filters.LogBands(NARROW_BANDS, frames=20 * SPECTRA)
        self.to_condition = CausalConv(NARROW_BANDS, condition_channels, SPECTRA, stride=SPECTRA, bias=False)
        self.to_gain = CausalConv(NARROW_BANDS, gain_channels, 2, bias=False)
        with torch.no_grad():
            self.to_condition.weight.mul_(0.2)
            weights = torch.linspace(0, 1, NARROW_BANDS)[:, None, None] ** 3
            self.to_gain.weight[:] = weights / weights.sum()

    def forward(self, audio: Tensor, envelope: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to the conditioning of each frame, and to the log gains of each 5 ms.

        The gains start out turning `envelope` into a geometric mean of the upper bands, which one formant cannot rule.
        """
        power = self.power(audio)
        shape = power / interpolate(envelope * envelope, Fraction(1, STEPS))
        # The factor 256 brings a usual `shape` to about 1.
        return self.to_condition(self.log_power(power)), self.to_gain(0.25 * torch.log(256 * shape + 1e-4))
