"""`fullband`: adds whatever band is missing to 48 kHz speech, and never touches what it is given."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bwe.contract import ADDED_DB, ADDED_DB_RANGE
from bwe.models import filters
from bwe.models.fullband_signals import (
    FRAME,
    HOP,
    RATE,
    TOP_HZ,
    BandPowers,
    Bass,
    UpperBand,
    band_centres,
    earlier,
    fixed,
    skewed_hann,
)
from bwe.models.layers import FixedConv, as_channels, as_rows, delay
from bwe.models.network import EntryPoint, Network, OfflineSignal
from bwe.models.settings import Settings

LONG_HZ = band_centres(80, 50, TOP_HZ, 1500)
BRIEF_HZ = band_centres(32, 300, 16000, 4000)
LONG, BRIEF, GAINS, BASS = len(LONG_HZ), len(BRIEF_HZ), len(UpperBand.GAINS_HZ), len(Bass.CENTRES_HZ)
FEATURES = LONG + BASS + 1 + 2 * BRIEF
LEVEL_HOPS, SPEECH_HOPS = 32, 160


class FullbandConfig(Settings, frozen=True):
    channels: int = 160
    memory_channels: int = 128


class Heard(NamedTuple):
    """`features` is `[batch, hops, FEATURES]`, against the running `level`; `tones` is the bass's carrier."""

    features: Tensor
    level: Tensor
    tones: Tensor


class Prediction(NamedTuple):
    """Log powers against the level, `[batch, frames, GAINS]` and `[batch, hops, BASS]`.

    `telephone` is the log odds that a line took the bass away. Below even odds, none is added.
    `memory` is the recurrence's state after each hop.
    """

    upper: Tensor
    bass: Tensor
    telephone: Tensor
    memory: Tensor


def as_features(relative_powers: Tensor) -> Tensor:
    return torch.log(relative_powers + 1e-6) * 0.25 + 1


class Ears(nn.Module):
    """Log band powers of 20 ms once a hop and of 8 ms twice, against the level of a band that every line passes.

    That level sinks to the noise in a pause. So one more feature is the hop's power against the last 1.6 s, which is
    what tells a breath from a fricative on a telephone line.
    """

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.long = BandPowers(skewed_hann(720, 240), HOP, 24, LONG_HZ)
        self.brief = BandPowers(skewed_hann(240, 144), FRAME, 16, BRIEF_HZ)
        self.bass = Bass()
        weights = np.where((LONG_HZ > 350) & (LONG_HZ < 2600), 1, 0.003)
        fixed(self, weights=weights / weights.sum())
        self.running, self.speech = (FixedConv(np.full((1, 1, hops), 1 / hops)) for hops in (LEVEL_HOPS, SPEECH_HOPS))

    def forward(self, audio: Tensor) -> Heard:
        emphasised = 4 * (audio - 0.96 * delay(audio, 1))
        long, brief = self.long(emphasised), self.brief(emphasised)
        tones, beats = self.bass.carrier(audio)
        power = (long * self.weights).sum(2, keepdim=True)
        level, speech = (as_rows(mean(as_channels(power))) + filters.SILENCE for mean in (self.running, self.speech))
        powers = torch.cat(
            [long, 100 * beats, power / speech * level, brief.reshape(brief.shape[0], -1, 2 * BRIEF)], dim=2
        )
        return Heard(as_features(powers / level), level, tones)


class Fullband(Network):
    input_rates = (RATE,)
    output_rate = RATE

    def __init__(self, config: FullbandConfig) -> None:
        super().__init__()
        width, memory, outputs = config.channels, config.memory_channels, 2 * GAINS + BASS
        self.ears = Ears()
        self.upper = UpperBand()
        self.entry = nn.Linear(FEATURES + LONG - 1 + BASS + BRIEF, width)
        self.gru = nn.GRU(width, memory, batch_first=True)
        self.mix = nn.Linear(width + memory, width)
        self.gains = nn.Linear(width, outputs + 1)
        self.shortcut = nn.Linear(3 * BRIEF, outputs, bias=False)
        nn.init.zeros_(self.shortcut.weight)

    def graphs(self) -> dict[str, EntryPoint]:
        inputs = OfflineSignal("audio", HOP, RATE), OfflineSignal(ADDED_DB, 0, range=ADDED_DB_RANGE)
        return {"": EntryPoint(self.extend, inputs, OfflineSignal("audio_out", HOP, RATE), only_adds=True)}

    def forward(self, narrow: Tensor, wide: Tensor) -> Tensor:
        return self.extend(narrow)

    def extend(self, audio: Tensor, added_db: Tensor | None = None) -> Tensor:
        """`[batch, 1, time]` to the same. `added_db` is `[batch, 1]`."""
        given = audio.unsqueeze(2)
        features, level, tones = self.ears(given)
        if added_db is not None:
            level = level * torch.exp(added_db.unsqueeze(2) * (math.log(10) / 10))
        upper, bass, telephone, _ = self.predict(features)
        upper = (upper.exp().reshape(upper.shape[0], -1, 2 * GAINS) * level).reshape(upper.shape[0], -1, GAINS)
        added = self.upper(given, upper) + self.ears.bass(
            tones, (bass.exp() * level).sqrt() * torch.tanh(F.relu(telephone) / 2)
        )
        return audio + added

    def predict(self, features: Tensor, memory: Tensor | None = None) -> Prediction:
        # Without the last hop's lowest band, the entry's inputs fill whole vectors.
        before = earlier(torch.cat([features[..., 1 : LONG + BASS], features[..., -BRIEF:]], dim=2))
        recent = torch.cat([before, features], dim=2)
        x = F.silu(self.entry(recent))
        memory, _ = self.gru(x, memory)
        hidden = F.silu(self.mix(torch.cat([x, memory], dim=2)))
        brief = torch.cat([before[..., -BRIEF:], features[..., -2 * BRIEF :]], dim=2)
        outputs = self.gains(hidden).float()
        powers = 18 * torch.tanh((outputs[..., :-1] + self.shortcut(brief)) / 4.5) - 8
        upper = powers[..., :-BASS].reshape(powers.shape[0], -1, GAINS)
        return Prediction(upper, powers[..., -BASS:] + 6, outputs[..., -1:], memory)
