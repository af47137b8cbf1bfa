"""The two papers' discriminator ensembles and their objectives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from bwe.train import spectra
from bwe.train.data import Minibatch
from bwe.train.recipe import Adversary

Maps = list[list[Tensor]]  # For each branch, its layers' outputs; the last is the score.


class Branch(nn.Module):
    def __init__(self, transform: Callable[[Tensor], Tensor], layers: list[nn.Module], slope: float) -> None:
        super().__init__()
        self.transform, self.layers, self.slope = transform, nn.ModuleList(layers), slope

    def forward(self, audio: Tensor) -> list[Tensor]:
        with torch.autocast(audio.device.type, enabled=False):
            maps = [self.transform(audio).contiguous(memory_format=torch.channels_last)]
        for layer in self.layers[:-1]:
            maps.append(F.leaky_relu(layer(maps[-1]), self.slope))
        return [*maps[1:], self.layers[-1](maps[-1])]


def _conv(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1), dilation: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, (kernel[0] // 2 * dilation, kernel[1] // 2), (dilation, 1))


def _stft_branch(size: int, width: int) -> Branch:
    """Encodec's discriminator, on real and imaginary parts laid out frames by bins."""
    hidden = [_conv(width, width, (3, 9), (1, 2), dilation) for dilation in (1, 2, 4)]
    rest = [*hidden, _conv(width, width, (3, 3)), _conv(width, 1, (3, 3))]

    def transform(audio: Tensor) -> Tensor:
        return torch.view_as_real(spectra.stft(audio, size, size // 4)).movedim(3, 1)

    return Branch(transform, [_conv(2, width, (3, 9)), *map(weight_norm, rest)], slope=0.2)


def _mdct_branch(bins: int, width: int) -> Branch:
    """On signed MDCT coefficients laid out bins by frames."""
    shapes = [((5, 3), (2, 1)), ((5, 3), (2, 2)), ((3, 3), (2, 1)), ((3, 3), (2, 2))]
    layers = [
        _conv(1, width, (7, 5), (2, 2)),
        *(_conv(width, width, *shape) for shape in shapes),
        _conv(width, 1, (3, 3)),
    ]
    return Branch(lambda audio: spectra.mdct(audio, bins).mT[:, None], [*map(weight_norm, layers)], slope=0.1)


class Discriminator(nn.Module):
    def __init__(self, settings: Adversary) -> None:
        super().__init__()
        make, sizes = (
            (_stft_branch, (2048, 1024, 512, 256)) if settings.kind == "stft" else (_mdct_branch, (50, 200, 20))
        )
        self.branches = nn.ModuleList(map(partial(make, width=settings.channels), sizes))
        self.hinge = settings.objective == "hinge"

    def forward(self, audio: Tensor) -> Maps:
        return [branch(audio) for branch in self.branches]

    def own_loss(self, real: Maps, fake: Maps) -> Tensor:
        return self._miss(real, real=True) + self._miss(fake, real=False)

    def generator_losses(self, real: Maps, fake: Maps) -> tuple[Tensor, Tensor]:
        """The adversarial and the feature loss, each summed over branches."""
        pairs = [pair for branches in zip(fake, real, strict=True) for pair in zip(*branches, strict=True)]
        features = torch.stack([F.l1_loss(made.float(), true.detach().float()) for made, true in pairs]).sum()
        return self._miss(fake, real=True), features

    def _miss(self, maps: Maps, real: bool) -> Tensor:
        """How far the scores are from calling the audio `real`."""
        scores = [branch[-1].float() for branch in maps]
        if self.hinge:
            return torch.stack([F.relu(1 - score if real else 1 + score).mean() for score in scores]).sum()
        return torch.stack([(score - float(real)).square().mean() for score in scores]).sum()


def prepare_pair(output: Tensor, batch: Minibatch, rate: int, settings: Adversary) -> tuple[Tensor, Tensor]:
    """The fake and the real signals, cut at the target's bandwidth so that an empty band does not mark real speech.

    With `added_band_only` the given band goes too, and the rest is brought to one level. Otherwise the discriminator
    wins on a codec's faults in that far louder band, which the generator cannot mend.
    """
    count, samples = max(1, round(settings.batch_share * len(output))), output.shape[-1]
    frequencies = torch.fft.rfftfreq(samples, 1 / rate, device=output.device)
    keep = frequencies <= batch.bandwidth_hz[:count, None, None]
    if settings.added_band_only:
        keep = keep & (frequencies >= rate / 2 * batch.narrow.shape[-1] / samples)
    fake, real = (torch.fft.irfft(torch.fft.rfft(audio[:count]) * keep, samples) for audio in (output, batch.wide))
    level = real.std(2, keepdim=True) + fake.detach().std(2, keepdim=True) + 1e-5 if settings.added_band_only else 1
    return fake / level, real / level
