"""`fullband`'s losses. They judge the powers that its gains are expected to give, so no upper band is ever made."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bwe.models.fullband import BASS, Fullband, Prediction, as_features
from bwe.models.fullband_signals import BASS_RATE, BASS_STEPS, FRAME, RATE, TOP_HZ, UpperBand, cosine_frames
from bwe.train import spectra
from bwe.train.losses import gammatones, structure
from bwe.train.pool import BAND_SHARES, BANDS_HZ, KEPT_SHARE, WINDOW, Sketch, band_matrix

KEPT_DB = 47  # The SNR of the given band past which `kept` soon asks for no more.
WHOLE_WEIGHT = 8  # Of crops that lack nothing, such as music, where no other loss asks for anything to be added.
BASS_TOP_HZ = 345
PAUSE_DB = 15  # Under the input.
BREATH_WEIGHT = 8  # Of the upper band in a telephone line's pauses, where a breath is much like a fricative.
FORGETTING_HOPS = 16
MASKED_DB = 50  # Under the input's whole power, where a band's level stops mattering.
RIPPLE_DB = 0.8  # How far the carrier moves an auditory band's level.


@cache
def _responses() -> tuple[Tensor, Tensor, Tensor]:
    """What a gain of 1 adds: to the bands of its own frame and of its neighbours, and in all below each 50 Hz."""
    frames = np.pad(cosine_frames(UpperBand.BINS), ((0, 0), (FRAME, FRAME)))
    hann = np.hanning(WINDOW + 1)[:-1] / np.linalg.norm(np.hanning(WINDOW + 1))
    own, beside, alone = (
        UpperBand.spread() @ np.abs(np.fft.rfft(seen)) ** 2
        for seen in (frames * hann, np.roll(frames, FRAME, 1) * hann, frames)
    )
    below = np.cumsum(alone, axis=1).T * 2 / (WINDOW * FRAME)
    own, beside, below = (
        torch.tensor(array, dtype=torch.float32)
        for array in (own @ band_matrix(WINDOW), beside @ band_matrix(WINDOW), below)
    )
    return own, beside, below


class Expectation:
    """A network's gains beside what a batch wants. Powers are `[batch, frames, bands]`."""

    def __init__(self, network: Fullband, prediction: Prediction, batch: Sketch) -> None:
        self.network, self.batch, self.prediction = network, batch, prediction
        self.gains = prediction.upper.exp()
        tones = batch.tones.unflatten(2, (BASS_STEPS, BASS))
        self.relative_level = (batch.log_level - batch.log_level.amax(1, keepdim=True)).exp()
        amplitudes = (prediction.bass / 2).exp() * self.relative_level.sqrt() * batch.lacks_bass
        self.bass = network.ears.bass.shape(tones, amplitudes)[:, 0]
        self.given, self.wanted, self.known = (
            field.reshape(len(field), -1, len(BANDS_HZ))
            for field in (batch.log_given.exp(), batch.log_wanted.exp(), batch.known)
        )

    @cached_property
    def output(self) -> Tensor:
        own, beside, _ = (matrix.to(self.gains.device) for matrix in _responses())
        padded = F.pad(self.gains, (0, 0, 1, 1))
        return self.given + self.gains @ own + (padded[:, 2:] + padded[:, :-2]) @ beside

    @cached_property
    def error(self) -> Tensor:
        return (self.output / self.wanted).log() * self.known


@cache
def _auditory() -> Tensor:
    return torch.tensor(gammatones(BANDS_HZ, BANDS_HZ[2], BANDS_HZ[-1]) * BAND_SHARES[:, None], dtype=torch.float32)


def band_level(pair: Expectation) -> Tensor:
    return pair.error.abs().mean()


def overshoot(pair: Expectation) -> Tensor:
    return pair.error.relu().mean()


def edge_level(pair: Expectation) -> Tensor:
    """The power around each crop's cut-off, where losses on logarithms settle for a dip. So a dip costs treble.

    Each of the louder frames counts against what belongs above the cut-off, or a few fricatives would hide the vowels.
    """
    cut_hz = pair.batch.kept_khz.repeat_interleave(2, 1) * (1000 / KEPT_SHARE)
    place = torch.from_numpy(BANDS_HZ).to(cut_hz) / cut_hz
    total = (pair.batch.log_total.exp() * pair.relative_level).repeat_interleave(2, 1)
    above = (pair.wanted * pair.known * (place > 1)).sum(2, keepdim=True) + 1e-9
    weight = pair.known * ((place - 1).abs() < 0.04) * (total >= total.median(1, keepdim=True).values) / above
    output, wanted = ((cells * weight).sum((1, 2)) + 1e-12 for cells in (pair.output, pair.wanted))
    error = (output / wanted).log()
    return (error.abs() + 2 * (-error).relu()).mean()


def band_structure(pair: Expectation) -> Tensor:
    """Of auditory bands over 80 ms, every 20 ms."""
    level = pair.relative_level.repeat_interleave(2, 1)
    hann = torch.hann_window(18, device=level.device)[1:-1] ** 2
    smoothing = torch.eye(level.shape[1], device=level.device).unfold(0, len(hann), 4) @ (hann / hann.sum())
    filters, weight = _auditory().to(level.device), level * pair.known
    floor = smoothing @ (level * pair.batch.log_total.exp().repeat_interleave(2, 1)) * 10 ** (-MASKED_DB / 10) + 1e-20
    given, output, wanted = (smoothing @ (cells * weight) @ filters for cells in (pair.given, pair.output, pair.wanted))
    output = given + (output - given).clamp(min=0) * 10 ** (RIPPLE_DB / 10 * torch.randn_like(output))
    known = smoothing @ pair.known @ filters / filters.sum(0)
    return structure(10 * torch.log10(output + floor), 10 * torch.log10(wanted + floor), known)


def kept(pair: Expectation) -> Tensor:
    """What each crop gains inside the band that it was given, against its whole power."""
    batch, below = pair.batch, _responses()[2].to(pair.gains.device)
    edges = (batch.kept_khz[..., 0] * 1000 * WINDOW / RATE).long().clamp(max=len(below) - 1)
    upper = (pair.gains.unflatten(1, (-1, 2)).mean(2) * below[edges] * pair.relative_level).sum(2).mean(1)
    spilt = spectra.power(spectra.stft(pair.bass, 96, 48))[..., 96 * BASS_TOP_HZ // BASS_RATE + 1 :]
    bass = spilt.sum(2).mean(1) / 48
    total = (batch.log_total.exp() * pair.relative_level).mean((1, 2))
    weight = torch.where(batch.kept_khz.amin((1, 2)) > TOP_HZ / 1000, WHOLE_WEIGHT, 1)
    return (weight * torch.log1p((upper + bass) / (total * 10 ** (-KEPT_DB / 10) + 1e-12))).mean()


def pauses(pair: Expectation) -> Tensor:
    """By how much each crop's quietest hops gain more than `PAUSE_DB` allows, above the given band and below it.

    They are those of the target, since a fricative or a nasal is as quiet as a pause once its band is gone.
    """
    batch, level = pair.batch, pair.relative_level.mT
    total = batch.log_total.exp().mT * level
    lost_upper = ((pair.wanted - pair.given) * pair.known) @ torch.from_numpy(BAND_SHARES).to(total)
    lost_bass = (batch.wanted_bass - batch.given_bass).square().mean(2)
    whole = total + (F.avg_pool1d(lost_upper[:, None], 2) + lost_bass[:, None]) * level
    around = F.avg_pool1d(whole, 9, 1, 4, count_include_pad=False)
    quiet = (around <= around.quantile(0.25, 2, keepdim=True)) & (around < around.amax(2, keepdim=True) / 200)
    upper = pair.gains.unflatten(1, (-1, 2)).mean(2) @ _responses()[2][-1].to(total.device)
    added = torch.cat([upper[:, None] * level, F.avg_pool1d(pair.bass.square(), BASS_STEPS)], dim=1)
    added, total = ((power * quiet).sum(2) for power in (added, total))
    excess = (((added + 1e-14) / (total + 1e-12)).log() + PAUSE_DB / 4.34).relu()
    upper_weight = 1 + (BREATH_WEIGHT - 1) * batch.lacks_bass.mean((1, 2))
    # The cost grows faster than the excess at first, so that the few bad pauses count and the usual ones hardly do.
    return (upper_weight * excess[:, 0] * excess[:, 0].clamp(max=2) + excess[:, 1]).mean()


def bass(pair: Expectation) -> Tensor:
    """Log spectra below 300 Hz on telephone lines, at two resolutions. They stop 30 dB under the given band."""
    batch = pair.batch
    given, wanted = (
        (part * pair.relative_level.sqrt()).flatten(1)[:, None] for part in (batch.given_bass, batch.wanted_bass)
    )
    floor = (batch.log_total.exp() * pair.relative_level).mean((1, 2), keepdim=True) * 1e-3 + 1e-12
    share = batch.lacks_bass.amin(1, keepdim=True)

    def one(size: int) -> Tensor:
        made, true = (
            spectra.power(spectra.stft(audio, size, size // 4))[..., size * 50 // BASS_RATE : size // 4 + 1] + floor
            for audio in (given + pair.bass, wanted)
        )
        return ((made / true).log().abs() * share).mean()

    return (one(24) + one(96)) / 2


def telephone(pair: Expectation) -> Tensor:
    """Whether the bass is missing. Adding it where it is not costs more than leaving it out."""
    lacks_bass = pair.batch.lacks_bass
    return F.binary_cross_entropy_with_logits(pair.prediction.telephone, lacks_bass, 5 - 4 * lacks_bass)


def loudness(pair: Expectation) -> Tensor:
    """Levels on a scale like the ear's, where a dull fricative counts for more than a pause."""
    level = pair.relative_level.repeat_interleave(2, 1)
    output, wanted = ((cells * level + 1e-20).sqrt().sqrt() for cells in (pair.output, pair.wanted))
    return (((output - wanted).abs() * pair.known).mean((1, 2)) / wanted.mean((1, 2))).mean()


def forgetting(pair: Expectation) -> Tensor:
    """How much random memories still differ after a short digital silence, which should end any sound's influence.

    A second silence starts near where the first one ended, so that no unit can come to a standstill there.
    """
    silence = as_features(torch.zeros_like(pair.batch.features[:, :1])).expand(-1, FORGETTING_HOPS, -1)
    memory, spreads = torch.zeros_like(pair.prediction.memory[:, -1]), []
    for size in (1, 0.2):
        start = (memory.detach() + size * (2 * torch.rand_like(memory) - 1)).clamp(-1, 1)
        memory = pair.network.predict(silence, start[None]).memory[:, -1]
        spreads.append(memory.var(0, correction=0).add(1e-6).sqrt().mean() / size)
    return torch.stack(spreads).sum()


LOSSES: dict[str, Callable[[Expectation], Tensor]] = {
    loss.__name__: loss
    for loss in (band_level, overshoot, edge_level, band_structure, loudness, kept, pauses, bass, telephone, forgetting)
}
