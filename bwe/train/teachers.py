"""Distillation: trained networks whose mean output stands in for the recordings as the target."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bwe.checkpoint import Checkpoint
from bwe.errors import BweError
from bwe.models import load_network
from bwe.models.network import Network
from bwe.train.data import Batch


class Teachers:
    """Only networks that shape the same noise can be averaged as waveforms. Others would partly cancel."""

    def __init__(self, checkpoints: Sequence[Checkpoint], student: Network, device: torch.device) -> None:
        self.networks = []
        for checkpoint in checkpoints:
            if not checkpoint.model.get("carrier"):
                raise BweError(f"{checkpoint.path} cannot teach: a teacher must be a UBGAN with model.carrier")
            network = load_network(checkpoint)
            if network.output_rate != student.output_rate:
                raise BweError(f"{checkpoint.path} cannot teach this recipe's model, which must be a UBGAN too")
            self.networks.append(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]

    @torch.no_grad()
    def retarget(self, batch: Batch) -> Batch:
        """The batch with their target, which fills the whole band even where a recording did not."""
        if not self.networks:
            return batch
        mean = torch.stack([network(batch.narrow, batch.wide) for network in self.networks]).mean(0)
        whole_band = torch.full_like(batch.bandwidth_hz, self.networks[0].output_rate / 2)
        return Batch(batch.narrow, mean, whole_band, torch.zeros_like(batch.lossy))
