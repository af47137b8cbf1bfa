"""The two ways that a network learns: from the waveforms that it makes, or from the band powers it predicts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bwe.models.fullband import Fullband, Prediction
from bwe.models.network import Network
from bwe.train import losses, sketch_losses
from bwe.train.data import Minibatch, Rounds, collate
from bwe.train.pool import Pool, Sketch
from bwe.train.recipe import Data, Stage
from bwe.train.survey import Clip

Example = tuple[Tensor, Tensor]  # An input and its target, each `[1, 1, time]`.


class Method:
    """A set of recordings as batches, and how a network is judged on one."""

    losses: ClassVar[Mapping[str, Callable[[Any], Tensor]]]
    makes_waveforms: ClassVar[bool]
    rounds: torch.utils.data.Dataset[Any]

    def __init__(self, network: Network, clips: list[Clip], data: Data, seed: tuple[int, ...], directory: Path) -> None:
        raise NotImplementedError

    def validation(self, batches: int, most_size: int) -> tuple[list[Any], Example]:
        """Batches that are the same in every run, and an example to show."""
        raise NotImplementedError

    @staticmethod
    def run(network: Any, batch: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def compare(network: Any, output: Any, batch: Any, stage: Stage) -> Any:
        """What each of `losses` takes."""
        raise NotImplementedError


class Waveforms(Method):
    losses = losses.LOSSES
    makes_waveforms = True
    rounds: Rounds

    def __init__(self, network: Network, clips: list[Clip], data: Data, seed: tuple[int, ...], directory: Path) -> None:
        self.rounds = Rounds(clips, data, data.input_rates or network.input_rates, network.output_rate, seed)

    def validation(self, batches: int, most_size: int) -> tuple[list[Minibatch], Example]:
        rng, rates = np.random.default_rng(0), self.rounds.input_rates
        size = min(most_size, self.rounds.data.batch_size)
        made = [collate([self.rounds.segment(rates[i % len(rates)], rng) for _ in range(size)]) for i in range(batches)]
        return made, (made[0].narrow[:1], made[0].wide[:1])

    @staticmethod
    def run(network: Network, batch: Minibatch) -> Tensor:
        return network(batch.narrow, batch.wide)

    @staticmethod
    def compare(network: Network, output: Tensor, batch: Minibatch, stage: Stage) -> Any:
        return losses.Comparison(output, batch, network.output_rate, stage.windows_ms)


class Sketches(Method):
    losses = sketch_losses.LOSSES
    makes_waveforms = False
    rounds: Pool

    def __init__(self, network: Network, clips: list[Clip], data: Data, seed: tuple[int, ...], directory: Path) -> None:
        self.rounds = Pool(clips, data, seed, directory)

    def validation(self, batches: int, most_size: int) -> tuple[list[Sketch], Example]:
        rng, data = np.random.default_rng(0), self.rounds.data
        segments = np.arange(batches * min(most_size, data.batch_size)) % data.pool_segments
        made = [self.rounds.batch(part, rng) for part in np.split(segments, batches)]
        narrow, wide = (torch.from_numpy(audio).float()[None, None] for audio in self.rounds.pair(0)[:2])
        return made, (narrow, wide)

    @staticmethod
    def run(network: Fullband, batch: Sketch) -> Prediction:
        """Crops are heard in pairs, one after the other, so that the network learns to get over what came before."""
        size, _, features = batch.features.shape
        joined = network.predict(batch.features.reshape(size // math.gcd(size, 2), -1, features))
        return Prediction(*(field.reshape(size, -1, field.shape[2]) for field in joined))

    @staticmethod
    def compare(network: Fullband, output: Prediction, batch: Sketch, stage: Stage) -> Any:
        return sketch_losses.Expectation(network, output, batch)


def method_of(network: Network) -> type[Method]:
    return Sketches if isinstance(network, Fullband) else Waveforms
