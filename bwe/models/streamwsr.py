"""StreamWSR: 8, 4 or 2 kHz to 16 kHz, as a residual on the interpolated waveform."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from bwe.models.layers import CausalConv, FixedUpsampler, as_channels, as_rows
from bwe.models.network import EntryPoint, Network, OfflineSignal
from bwe.models.settings import Settings
from bwe.models.streamwsr_heads import (
    FACTORS,
    FRAME_CHANNELS,
    HOP,
    RATE,
    SINC_REACH,
    LearntFramesHead,
    SpectralHead,
    sinc,
)

MASKED = -1e4  # Finite in FP16.
Size = Annotated[int, Meta(gt=0)]


class StreamWsrConfig(Settings, frozen=True):
    """The defaults are the paper's shape. docs/models.md explains each setting."""

    channels: Size = 352
    hidden_channels: Size = 512
    blocks: Size = 8
    heads: Size = 8
    window_frames: Size = 200
    spectral_head: bool = False

    def __post_init__(self) -> None:
        if self.channels % self.heads:
            raise ValueError("channels must be a multiple of heads")


class SnakeBeta(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.zeros(channels))
        self.log_beta = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        wave = torch.sin(x * torch.exp(self.log_alpha).to(x.dtype))
        return x + wave * wave * torch.exp(-self.log_beta).to(x.dtype)


class Block(nn.Module):
    """Short-term modelling by convolution, then long-term by attention, on `[batch, frames, channels]`."""

    def __init__(self, config: StreamWsrConfig) -> None:
        super().__init__()
        width, hidden = config.channels, config.hidden_channels
        self.heads, self.head_width = config.heads, width // config.heads
        self.depthwise = CausalConv(width, width, 7, dilation=2, groups=width)
        self.pointwise = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), SnakeBeta(hidden), nn.Linear(hidden, width)
        )
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor, unseen: Tensor) -> Tensor:
        x = x + self.pointwise(as_rows(self.depthwise(as_channels(x))))
        batch, frames, width = x.shape
        parts = self.project(self.norm(x)).split(self.heads * self.head_width, dim=2)
        query, key, value = (part.reshape(batch, frames, self.heads, self.head_width).transpose(1, 2) for part in parts)
        scores = ((query * self.head_width**-0.5) @ key.transpose(2, 3)).masked_fill(unseen, MASKED)
        return x + self.merge((torch.softmax(scores, dim=3) @ value).transpose(1, 2).reshape(batch, frames, width))


class Backbone(nn.Module):
    def __init__(self, config: StreamWsrConfig) -> None:
        super().__init__()
        self.window_frames = config.window_frames
        self.embed = CausalConv(FRAME_CHANNELS, config.channels, 7)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.channels)

    def forward(self, frames: Tensor) -> Tensor:
        x = as_rows(self.embed(frames)).float()
        position = torch.arange(x.shape[1], device=x.device)
        age = position[:, None] - position
        unseen = (age < 0) | (age >= self.window_frames)
        for block in self.blocks:
            x = block(x, unseen)
        return self.norm(x)


class StreamWsr(Network):
    input_rates = tuple(RATE // factor for factor in FACTORS)
    output_rate = RATE

    def __init__(self, config: StreamWsrConfig) -> None:
        super().__init__()
        self.interpolate = nn.ModuleDict()
        for factor in FACTORS:
            self.interpolate[str(factor)] = FixedUpsampler(sinc(factor)[None, None], stride=factor)
        self.head = (SpectralHead if config.spectral_head else LearntFramesHead)(config.channels)
        self.backbone = Backbone(config)

    def graphs(self) -> dict[str, EntryPoint]:
        return {
            f"{rate // 1000}k": EntryPoint(
                partial(self.extend, RATE // rate),
                (OfflineSignal("audio", HOP * rate // RATE, rate),),
                OfflineSignal("audio_out", HOP, RATE),
            )
            for rate in self.input_rates
        }

    def forward(self, narrow: Tensor, wide: Tensor) -> Tensor:
        return self.extend(wide.shape[-1] // narrow.shape[-1], narrow)

    def extend(self, factor: int, audio: Tensor) -> Tensor:
        """`[batch, 1, time]` to `[batch, 1, factor * time]` at 16 kHz."""
        delay = SINC_REACH * factor
        padding = HOP * (delay // HOP + 1)
        narrow = F.pad(audio, (0, padding // factor)).unsqueeze(2)
        audio = self.interpolate[str(factor)](narrow)
        return (audio + self.head(narrow, audio, self.backbone, factor)).squeeze(2)[..., delay : delay - padding]
