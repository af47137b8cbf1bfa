"""UBGAN: 16 kHz to 32 kHz by predicting the upper four of eight PQMF subbands."""

from __future__ import annotations

from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bwe.models import filters
from bwe.models.layers import CausalConv, ChannelNorm, SeparableConv, bounded_gain, delay, gate, interpolate
from bwe.models.network import EntryPoint, Network, OfflineSignal
from bwe.models.settings import Settings
from bwe.models.subbands import BANDS, FRAME_STEPS, LOOK_AHEAD_STEPS, SubbandLevels
from bwe.models.ubgan_detail import SPECTRA, Detail
from bwe.models.ubgan_heads import NoiseHead, WaveformHead
from bwe.models.ubgan_side import LEVELS, LOST, SideEmbedding, SideEncoder

HOP = BANDS * FRAME_STEPS
MEL_BANDS = 80
DELAY_SAMPLES = int((filters.PQMF_DELAY_STEPS + LOOK_AHEAD_STEPS) * 2 * BANDS)
FACTORS = (Fraction(1), Fraction(2), Fraction(2), Fraction(2), Fraction(5, 2), Fraction(2))


class UbganConfig(Settings, frozen=True):
    """The defaults are the paper's blind model. docs/models.md explains each setting."""

    channels: tuple[int, int, int, int, int, int] = (8, 16, 32, 48, 48, 64)
    guided: bool = False
    encoder_channels: int = 96
    level_normalisation: bool = False
    carrier: bool = False
    context_channels: int = 0
    detail: bool = False

    def __post_init__(self) -> None:
        if self.carrier and not self.level_normalisation:
            raise ValueError("carrier needs level_normalisation, whose gains shape it")
        if self.detail and not (self.level_normalisation and self.context_channels):
            raise ValueError("detail needs level_normalisation and context_channels, whose gains it adds to")


class ResidualFrames(nn.Module):
    """Residual layers on the conditioning, at the frame rate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = CausalConv(MEL_BANDS, width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                ChannelNorm(width),
                SeparableConv(width, width, 3, dilation),
                nn.LeakyReLU(0.1),
                CausalConv(width, width),
            )
            for dilation in (1, 2, 4)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        for layer in self.layers:
            x = x + layer(x)
        return x


class Level(nn.Module):
    """A downsample block and the upsample block that takes its TADE parameters."""

    def __init__(self, inputs: int, width: int, steps: int, factor: Fraction, context_channels: int) -> None:
        super().__init__()
        self.steps, self.factor, self.at_frame_rate = steps, factor, context_channels > 0
        self.tade_sets = 1 if self.at_frame_rate else 2
        self.entry = nn.Sequential(ChannelNorm(inputs), SeparableConv(inputs, 2 * width))
        self.before = SeparableConv(width, width)
        self.after = SeparableConv(width, width)
        self.condition = CausalConv(context_channels, width) if self.at_frame_rate else SeparableConv(MEL_BANDS, width)
        self.tade = SeparableConv(3 * width, 2 * self.tade_sets * width)
        self.norm = ChannelNorm(width)
        self.gated = nn.ModuleList(SeparableConv(width, 2 * width) for _ in range(2))
        self.exit = SeparableConv(width, inputs)

    def down(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.entry(x)
        if self.at_frame_rate:
            condition = interpolate(self.condition(condition), self.steps)
        else:
            condition = self.condition(interpolate(condition, self.steps))
        tade = self.tade(torch.cat([hidden, condition], dim=1))
        return self.after(interpolate(self.before(gate(hidden)), 1 / self.factor)), tade

    def up(self, x: Tensor, tade: Tensor) -> Tensor:
        parameters = tade.chunk(2 * self.tade_sets, dim=1)
        x = hidden = interpolate(x, self.factor)
        for conv, (gamma, beta) in zip(self.gated, (parameters[:2], parameters[-2:]), strict=True):
            hidden = gate(conv(self.norm(hidden) * gamma + beta))
        return self.exit(x + hidden)


class Ubgan(Network):
    input_rates = (16000,)
    output_rate = 32000

    def __init__(self, config: UbganConfig) -> None:
        super().__init__()
        self.config = config
        normalised, first = config.level_normalisation, config.channels[0]
        self.analysis = filters.pqmf_analysis(BANDS)
        self.synthesis = filters.pqmf_synthesis(2 * BANDS)
        self.mel = filters.MelPower(16000, 3 * HOP // 2, HOP, MEL_BANDS, pre_emphasis=normalised)
        self.log_mel = filters.LogBands(MEL_BANDS, frames=20 if normalised else None)
        self.subband_levels = SubbandLevels()
        self.context = ResidualFrames(config.context_channels) if config.context_channels else nn.Identity()

        self.pre = CausalConv(2 * BANDS if normalised else BANDS, first, 7)
        self.levels = nn.ModuleList()
        inputs, steps = first, FRAME_STEPS
        for width, factor in zip(config.channels, FACTORS, strict=True):
            self.levels.append(Level(inputs, width, steps, factor, config.context_channels))
            inputs, steps = width, int(steps / factor)

        self.head = NoiseHead() if config.carrier else WaveformHead(first)
        if normalised:
            self.gain = CausalConv(first, self.head.channels, 7)
            nn.init.normal_(self.gain.weight, std=0.01)
        if normalised and config.context_channels:
            self.frame_gain = CausalConv(config.context_channels, self.head.channels)
            self.fade = filters.smoother(self.head.channels, 0, 23)
        if config.detail:
            self.detail = Detail(MEL_BANDS, self.head.channels)
        if config.guided:
            self.encoder = SideEncoder(config.encoder_channels, normalised)
            self.embedding = SideEmbedding(MEL_BANDS)

    def graphs(self) -> dict[str, EntryPoint]:
        narrow, wide, codes = (
            OfflineSignal("audio", HOP, 16000),
            OfflineSignal("audio_out", 2 * HOP, 32000),
            # A codec pads or trims the end of its output by up to a few of its own frames.
            OfflineSignal("side_info", 1, range=(0, LEVELS - 1), lost=LOST, slack=8),
        )
        if not self.config.guided:
            return {"": EntryPoint(self.extend, (narrow,), wide)}
        return {
            "": EntryPoint(self.extend, (narrow, codes), wide),
            "encoder": EntryPoint(self.encode, (OfflineSignal("audio", 2 * HOP, 32000),), codes),
        }

    def forward(self, narrow: Tensor, wide: Tensor) -> Tensor:
        return self.extend(narrow, self.encoder.transmit(wide) if self.config.guided else None)

    def encode(self, wide: Tensor) -> Tensor:
        return self.encoder(wide).to(torch.int32)

    def extend(self, audio: Tensor, codes: Tensor | None = None) -> Tensor:
        """`[batch, 1, time]` at 16 kHz to `[batch, 1, 2 * time]`. `codes` is `[batch, frames]`, for a guided model."""
        audio = F.pad(audio, (0, HOP)).unsqueeze(2)
        condition = self.log_mel(self.mel(audio))
        if codes is not None:
            condition = condition + self.embedding(F.pad(codes.float(), (0, 1)))
        wide = self.synthesis(self._widen(audio, condition))
        return wide.squeeze(2)[..., DELAY_SAMPLES : DELAY_SAMPLES - 2 * HOP]

    def _widen(self, audio: Tensor, condition: Tensor) -> Tensor:
        """Eight subbands, late by the look-ahead."""
        ahead = self.analysis(audio)
        given = delay(ahead, LOOK_AHEAD_STEPS)
        if self.config.level_normalisation:
            added = self._add_by_level(audio, ahead, condition)
        else:
            added = self.head(ahead, self._unet(given, self.context(condition)), 1)
        return torch.cat([given[:, :-1], given[:, -1:] + added[:, :1], added[:, 1:]], dim=1)

    def _add_by_level(self, audio: Tensor, ahead: Tensor, condition: Tensor) -> Tensor:
        """The network sees nothing of the input's level, and its output is a gain on the input's envelope."""
        band_envelopes, envelope = self.subband_levels(ahead)
        if self.config.detail:
            detail, brief_gain = self.detail(audio, envelope)
            condition = condition + detail
        condition = self.context(condition)
        scale = self.subband_levels.emphasis / envelope
        x = torch.cat([2 * torch.tanh(0.3 * ahead * scale), torch.log(band_envelopes * scale)], dim=1)
        hidden = self._unet(x, condition)
        gain = self.gain(hidden).float()
        if self.config.context_channels:
            slow, steps = self.frame_gain(condition), FRAME_STEPS
            if self.config.detail:
                slow, steps = interpolate(slow, SPECTRA) + brief_gain, FRAME_STEPS // SPECTRA
            gain = gain + self.fade(interpolate(slow, steps))
        return envelope * self.head(ahead / band_envelopes, hidden, bounded_gain(gain))

    def _unet(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.pre(x)
        skips = []
        for level in self.levels:
            x, tade = level.down(x, condition)  # type: ignore[operator]
            skips.append((level, tade))
        for level, tade in reversed(skips):
            x = level.up(x, tade)
        return x
