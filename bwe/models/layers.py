"""Causal layers on `[batch, channels, 1, time]`.

The unit height lets PyTorch train in channels-last layout, and spares TensorRT a reshape around every convolution.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def pad_past(x: Tensor, steps: int) -> Tensor:
    return F.pad(x, (steps, 0)) if steps else x


def delay(x: Tensor, steps: int) -> Tensor:
    return pad_past(x, steps)[..., :-steps]


def as_rows(x: Tensor) -> Tensor:
    """`[batch, channels, 1, frames]` to `[batch, frames, channels]`."""
    return x.squeeze(2).transpose(1, 2)


def as_channels(x: Tensor) -> Tensor:
    return x.transpose(1, 2).unsqueeze(2)


def interpolate(x: Tensor, factor: Fraction | int) -> Tensor:
    """Change the rate by area interpolation, which never reads past a frame that `factor` divides evenly."""
    if factor.numerator > 1:
        x = F.interpolate(x, scale_factor=(1.0, float(factor.numerator)))
    return F.avg_pool2d(x, (1, factor.denominator)) if factor.denominator > 1 else x


def gate(x: Tensor) -> Tensor:
    """Softmax over one half of the channels times tanh of the other, scaled so that wide layers do not fade."""
    # PyTorch is quick only along the last axis; an exported graph is better off without the transposes.
    axis = 1 if torch.jit.is_tracing() else 3
    select, value = x.movedim(1, axis).chunk(2, axis)
    return (torch.softmax(select, axis) * torch.tanh(value.contiguous()) * (int(x.shape[1]) / 4)).movedim(axis, 1)


def bounded_gain(x: Tensor) -> Tensor:
    """From a prediction of its logarithm. It starts at -17 dB and stays within 70 dB of that, which FP16 can hold."""
    return torch.exp(8 * torch.tanh(x / 8) - 2)


class CausalConv(nn.Conv2d):
    """Output step t ends at the last input step of stride t."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, (1, kernel), (1, stride), 0, (1, dilation), groups, bias)
        self.history = (kernel - 1) * dilation + 1 - stride

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_past(x, self.history))


class SeparableConv(nn.Module):
    """A depthwise convolution, then a pointwise one."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 7, dilation: int = 1) -> None:
        super().__init__()
        self.depthwise = CausalConv(inputs, inputs, kernel, dilation=dilation, groups=inputs, bias=False)
        self.pointwise = CausalConv(inputs, outputs)
        # Start near a pass-through that keeps variance: the default would smear and fade over dozens of layers.
        with torch.no_grad():
            self.depthwise.weight.mul_(0.5)[..., -1] += 0.8
        nn.init.normal_(self.pointwise.weight, std=inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))


class FixedConv(nn.Module):
    """A causal filter that is not learnt. `taps` is `[outputs, inputs / groups, kernel]`, oldest step first.

    It always runs in FP32: these filters carry the audio itself, or levels that span 100 dB.
    """

    weight: Tensor

    def __init__(self, taps: np.ndarray, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor(taps.copy(), dtype=torch.float32)[:, :, None], persistent=False)
        self.stride, self.groups, self.history = stride, groups, taps.shape[-1] - stride

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.conv2d(pad_past(x.float(), self.history), self.weight, stride=(1, self.stride), groups=self.groups)


class FixedUpsampler(FixedConv):
    """The transpose of `FixedConv`: each step adds `taps[inputs, outputs, kernel]` from its own stride onwards."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            x = F.conv_transpose2d(x.float(), self.weight, stride=(1, self.stride))
        return x[..., : -self.history] if self.history else x


class ChannelNorm(nn.Module):
    """Zero mean and unit variance over the channels of each step."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.permute(0, 2, 3, 1), (self.channels,), eps=1e-3).permute(0, 3, 1, 2)
