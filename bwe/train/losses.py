"""Reconstruction losses. Each ignores the cells where the target has no content."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bwe.models.filters import mel_filters
from bwe.train import spectra
from bwe.train.data import Minibatch

FLOOR = 2.0**-30 / 12  # The power of 16-bit rounding noise.
HOLE_DB = 22
STEADY_DB = 0.2  # Smaller changes of level have no structure.


class Powers(NamedTuple):
    """`[batch, frames, bins]`. `mask` is 1 where the target counts."""

    output: Tensor
    target: Tensor
    mask: Tensor

    def mean(self, cells: Tensor) -> Tensor:
        return (cells * self.mask).sum() / self.mask.sum().clamp(min=1)

    def log_ratio(self) -> Tensor:
        """Of the magnitudes."""
        return 0.5 * torch.log(self.output / self.target)

    def pooled(self, bands: int) -> Powers:
        """Sum the unmasked cells over `bands` stretches of equal width."""
        output, target, mask = (
            cells.unflatten(2, (bands, -1)).mean(3)
            for cells in (self.output * self.mask, self.target * self.mask, self.mask)
        )
        return Powers(output + FLOOR / 100, target + FLOOR / 100, mask)


class Comparison:
    """An output beside its target, with the spectra that several losses share."""

    def __init__(self, output: Tensor, batch: Minibatch, rate: int, windows_ms: tuple[int, ...]) -> None:
        self.output, self.batch, self.rate, self.windows_ms = output, batch, rate, windows_ms

    @cached_property
    def resolutions(self) -> list[Powers]:
        return [self.powers(self.rate * ms // 1000, self.rate * ms // 2000) for ms in self.windows_ms]

    def powers(self, size: int, hop: int, window: int | None = None) -> Powers:
        output, target = (
            spectra.power(spectra.stft(audio, size, hop, window)[..., 1:]) + FLOOR
            for audio in (self.output, self.batch.wide)
        )
        return Powers(output, target, content_mask(target, self.batch, self.rate))


def content_mask(target: Tensor, batch: Minibatch, rate: int) -> Tensor:
    """Mask power spectra above each file's bandwidth, and in the holes that lossy coding leaves above 8 kHz."""
    bins = target.shape[-1]
    frequencies = torch.arange(1, bins + 1, device=target.device) * (rate / 2 / bins)
    mask = (frequencies <= batch.bandwidth_hz[:, None, None]).expand_as(target)
    if rate > 16000:
        width = max(1, bins * 500 // rate)  # 250 Hz
        local = target.unflatten(2, (-1, width)).mean(3).log10().repeat_interleave(width, 2)
        usual = local[..., (frequencies > 5000) & (frequencies < 8000)].mean(2, keepdim=True)
        empty = (local < usual - HOLE_DB / 10) | (local < np.log10(1.5 * FLOOR))
        mask = mask & ~(empty & (frequencies > 8000) & batch.lossy[:, None, None])
    return mask.float()


def spectral_convergence(pair: Comparison) -> Tensor:
    def one(powers: Powers) -> Tensor:
        return (
            powers.mean((powers.output.sqrt() - powers.target.sqrt()) ** 2) / (powers.mean(powers.target) + FLOOR)
            + 1e-12
        ).sqrt()

    return _average(one, pair.resolutions)


def log_magnitude(pair: Comparison) -> Tensor:
    return _average(lambda powers: powers.mean(powers.log_ratio().abs()), pair.resolutions)


def log_distance(pair: Comparison) -> Tensor:
    """The root mean square of each frame's log difference, as in LSD."""
    powers = pair.resolutions[0]
    return ((powers.log_ratio() ** 2 * powers.mask).mean(2) + 1e-6).sqrt().mean()


def band_level(pair: Comparison) -> Tensor:
    """Log magnitudes pooled over bands, where the chance fine structure of a noise-like band averages out."""
    pooled = [powers.pooled(min(max(ms, 8), 32)) for powers, ms in zip(pair.resolutions, pair.windows_ms, strict=True)]
    return _average(lambda powers: powers.mean(powers.log_ratio().abs()), pooled)


def overshoot(pair: Comparison) -> Tensor:
    """Only the bands that are too loud, which are the more audible fault (Nilsson and Kleijn, ICASSP 2001)."""
    powers = pair.resolutions[0].pooled(32)
    return powers.mean(powers.log_ratio().relu())


def edge_level(pair: Comparison) -> Tensor:
    """Each crop's whole power within 3% of the old band edge, where losses on logarithms settle for a dip."""
    powers = pair.resolutions[0]
    edge = powers.mask.shape[2] * pair.batch.narrow.shape[-1] / pair.output.shape[-1]
    near = slice(round(0.97 * edge) - 1, round(1.03 * edge))
    output, target = ((cells[..., near] * powers.mask[..., near]).sum((1, 2)) + FLOOR for cells in powers[:2])
    return 0.5 * torch.log(output / target).abs().mean()


def band_contour(pair: Comparison) -> Tensor:
    """How each band's level moves over time, apart from its mean, which a microphone sets and nothing can foretell."""
    powers = pair.resolutions[0].pooled(16)
    error = powers.log_ratio()
    offset = (error * powers.mask).sum(1, keepdim=True) / (powers.mask.sum(1, keepdim=True) + 1e-6)
    return powers.mean((error - offset).abs())


def band_structure(pair: Comparison) -> Tensor:
    """One minus the correlation of auditory band levels with the target's, among neighbours in time and frequency.

    This is SSIM's structure term. Losses on levels are ruled by the loud errors that nothing can foretell, and leave
    onsets, decays and formant slopes blurred.
    """
    powers = pair.powers(pair.rate * 80 // 1000, pair.rate * 20 // 1000)
    filters = torch.from_numpy(_gammatones(powers.mask.shape[2], pair.rate)).to(powers.mask)
    output, target = (10 * torch.log10((cells * powers.mask) @ filters + FLOOR / 10) for cells in powers[:2])
    return structure(output, target, (powers.mask @ filters) / filters.sum(0))


def structure(output_db: Tensor, target_db: Tensor, known: Tensor) -> Tensor:
    """One minus the local correlation of two sets of levels, `[batch, frames, bands]`."""
    # Each cell against its four neighbours, which keeps the variances exact in FP32.
    made, true = (
        torch.stack([db[:, :-2, 2:-2], db[:, 2:, 2:-2], db[:, 1:-1, :-4], db[:, 1:-1, 4:]]) - db[:, 1:-1, 2:-2]
        for db in (output_db, target_db)
    )

    def covariance(first: Tensor, second: Tensor) -> Tensor:
        return 0.1 * (first * second).sum(0) - 0.01 * first.sum(0) * second.sum(0) + STEADY_DB**2

    correlation = covariance(made, true) * (covariance(made, made) * covariance(true, true)).rsqrt()
    return ((1 - correlation) * known[:, 1:-1, 2:-2] ** 2).mean()


@cache
def _gammatones(bins: int, rate: int) -> np.ndarray:
    return gammatones(np.arange(1, bins + 1) * rate / 2 / bins, 500, 0.6 * rate) / bins


def gammatones(frequencies_hz: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    """Power responses `[frequencies, bands]` of auditory filters that are 0.7 bandwidths apart."""
    widths = np.exp(np.arange(np.log(24.7 + low_hz / 9.26), np.log(24.7 + high_hz / 9.26), 0.7 / 9.26))
    return (1 + ((frequencies_hz[:, None] - (widths - 24.7) * 9.26) / widths) ** 2) ** -4


def weighted_mdct(pair: Comparison) -> Tensor:
    """The squared error of 40 MDCT bins, weighted from 1 at the lowest to 2 at the highest."""
    error = spectra.mdct(pair.output - pair.batch.wide, 40)
    position = torch.linspace(0, 1, 40, device=error.device)
    return (error**2 * (1 + position) * (position * pair.rate / 2 <= pair.batch.bandwidth_hz[:, None, None])).mean()


def mel(pair: Comparison) -> Tensor:
    """L1 plus L2 between 80-band log-mel spectrograms."""
    powers = pair.powers(1024, 40, 320)
    filters = torch.from_numpy(mel_filters(np.arange(1, 513) * pair.rate / 1024, 80, pair.rate / 2).T).to(powers.mask)
    output, target = (torch.log((cells.sqrt() * powers.mask) @ filters + FLOOR**0.5) for cells in powers[:2])
    return F.l1_loss(output, target) + F.mse_loss(output, target)


def _average(loss: Callable[[Powers], Tensor], resolutions: list[Powers]) -> Tensor:
    return torch.stack([loss(powers) for powers in resolutions]).mean()


LOSSES = {
    loss.__name__: loss
    for loss in (
        spectral_convergence,
        log_magnitude,
        log_distance,
        band_level,
        overshoot,
        edge_level,
        band_contour,
        band_structure,
        weighted_mdct,
        mel,
    )
}
