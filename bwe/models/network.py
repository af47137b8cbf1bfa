"""What training and export need of a network."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class OfflineSignal:
    """A signal of an offline graph: float32 audio `[batch, 1, time]`, or int32 codes `[batch, frames]` with no rate.

    With a hop of 0 it is a float32 control, `[batch, 1]`. The other fields are those of the contract's `Signal`.
    """

    name: str
    hop: int
    rate: int | None = None
    range: tuple[int, int] | None = None
    lost: int | None = None
    slack: int = 0

    def zeros(self, hops: int) -> Tensor:
        if not self.hop:
            return torch.zeros(1, 1)
        if self.rate is None:
            return torch.zeros(1, hops * self.hop, dtype=torch.int32)
        return torch.zeros(1, 1, hops * self.hop)


@dataclass(frozen=True)
class EntryPoint:
    """One deployable entry point: `run` takes whole hops and returns aligned output."""

    run: Callable[..., Tensor]
    inputs: tuple[OfflineSignal, ...]
    output: OfflineSignal
    only_adds: bool = False


class Network(nn.Module):
    """One set of weights. `forward(narrow, wide)` is the training pass, from an input at any of `input_rates`."""

    input_rates: tuple[int, ...]
    output_rate: int

    def graphs(self) -> dict[str, EntryPoint]:
        """The graphs by variant name. The first is the default."""
        raise NotImplementedError
