"""Validation, and what TensorBoard shows of a run."""

from __future__ import annotations

from pathlib import Path

import torch
from matplotlib import colormaps
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from bwe.train import spectra
from bwe.train.learner import Learner
from bwe.train.losses import FLOOR
from bwe.train.methods import Method

VALIDATION_BATCHES = 12
VALIDATION_BATCH_SIZE = 8


class Monitor:
    def __init__(self, directory: Path, held_out: Method, first_step: int) -> None:
        self.writer = SummaryWriter(str(directory), purge_step=first_step + 1)
        self.batches, self.example = held_out.validation(VALIDATION_BATCHES, VALIDATION_BATCH_SIZE)

    def record(self, group: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{group}/{name}", value, step)

    @torch.no_grad()
    def validate(self, learner: Learner, step: int) -> dict[str, float]:
        """Score the averaged weights on the held-out segments, and show the first of them."""
        totals: dict[str, float] = {}
        for batch in map(learner.on_device, self.batches):
            for name, loss in learner.compare(learner.method.run(learner.average, batch), batch).items():
                totals[name] = totals.get(name, 0) + loss.item() / len(self.batches)
        narrow, wide = (audio.to(learner.device) for audio in self.example)
        for name, audio in (("output", learner.average(narrow, wide)), ("target", wide)):
            self._show(name, audio.cpu(), learner.network.output_rate, step)
        self.record("validation", totals, step)
        self.writer.flush()
        return totals

    def _show(self, name: str, audio: Tensor, rate: int, step: int) -> None:
        self.writer.add_audio(f"audio/{name}", audio[0].clamp(-1, 1), step, rate)
        level_db = 10 * torch.log10(spectra.power(spectra.stft(audio, 512, 128))[0] + FLOOR)
        picture = colormaps["magma"]((level_db.T.flip(0).numpy() + 100) / 90)[..., :3]
        self.writer.add_image(f"spectrogram/{name}", picture, step, dataformats="HWC")
