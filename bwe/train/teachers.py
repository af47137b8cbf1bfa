"""Distillation: trained networks whose mean output stands in for the recordings as the target."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bwe.errors import BweError
from bwe.models import load_network
from bwe.models.fullband import Fullband
from bwe.models.network import Network
from bwe.models.ubgan import Ubgan
from bwe.store.checkpoint import Checkpoint
from bwe.train.data import Minibatch


class Teachers:
    """Only networks that shape the same noise can be averaged as waveforms, so `fullband` teaches alone."""

    def __init__(self, checkpoints: Sequence[Checkpoint], student: Network, device: torch.device) -> None:
        self.networks = []
        for checkpoint in checkpoints:
            network = load_network(checkpoint)
            if not (checkpoint.model.get("carrier") or (isinstance(network, Fullband) and len(checkpoints) == 1)):
                raise BweError(
                    f"{checkpoint.path} cannot teach: a teacher must be a UBGAN with model.carrier, or fullband alone"
                )
            if not isinstance(student, Ubgan):
                raise BweError(f"{checkpoint.path} cannot teach this recipe's model, which must be a UBGAN too")
            self.networks.append(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]

    @torch.no_grad()
    def retarget(self, batch: Minibatch) -> Minibatch:
        """The batch with their target, which fills the whole band even where a recording did not."""
        if not self.networks:
            return batch
        mean = torch.stack([_output(network, batch) for network in self.networks]).mean(0)
        whole_band = torch.full_like(batch.bandwidth_hz, Ubgan.output_rate / 2)
        return Minibatch(batch.narrow, mean, whole_band, torch.zeros_like(batch.lossy))


def _output(network: Network, batch: Minibatch) -> Tensor:
    samples = batch.wide.shape[-1]
    given = _stretched(batch.narrow, samples * network.input_rates[0] // Ubgan.output_rate)
    return _stretched(network(given, batch.wide), samples)


def _stretched(audio: Tensor, samples: int) -> Tensor:
    return torch.fft.irfft(torch.fft.rfft(audio, norm="forward"), samples, norm="forward")
