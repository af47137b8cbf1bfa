"""Everything that a training step changes: weights, their running average, the discriminator and the optimisers."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn

from bwe.models.network import Network
from bwe.train.adversary import Discriminator, prepare_pair
from bwe.train.data import Minibatch
from bwe.train.methods import Method
from bwe.train.optimiser import ScheduledOptimiser
from bwe.train.recipe import Adversary, Recipe, Stage
from bwe.train.teachers import Teachers


class Learner:
    def __init__(
        self, network: Network, recipe: Recipe, method: type[Method], teachers: Teachers, device: torch.device
    ) -> None:
        self.recipe, self.method, self.teachers, self.device = recipe, method, teachers, device
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        self.parts: dict[str, Any] = {}

    def begin(self, stage: Stage, steps: int, steps_per_epoch: float) -> None:
        """Start a stage with fresh optimisers."""
        self.stage = stage
        self.parts = {
            "network": self.network,
            "optimiser": ScheduledOptimiser(self.network, stage.optimiser, steps, steps_per_epoch),
        }
        if stage.adversary:
            torch.manual_seed(self.recipe.seed)
            critic = Discriminator(stage.adversary).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.parts["discriminator"] = critic
            self.parts["discriminator_optimiser"] = ScheduledOptimiser(
                critic, stage.adversary.optimiser, steps, steps_per_epoch
            )

    def step(self, batch: Any, stage_step: int, run_step: int) -> dict[str, float] | None:
        """Learn from one batch and return its losses, or None if the gradient was not finite."""
        batch = self.on_device(batch)
        with self._autocast():
            output = self.method.run(self.network, batch)
        losses = self.compare(output, self.teachers.retarget(batch))
        total = sum(self.stage.losses[name] * loss for name, loss in losses.items())
        if adversary := self.stage.adversary:
            losses |= self._contest(output, batch, adversary)
            total = total + adversary.weight * losses["adversarial"] + adversary.feature_weight * losses["features"]
        gradients = _gradients(total, self.network, keep_graph=bool(adversary))
        if adversary:
            self.parts["discriminator_optimiser"].step(
                _gradients(losses["discriminator"], self.parts["discriminator"]), stage_step
            )
        if not self.parts["optimiser"].step(gradients, stage_step):
            return None
        with torch.no_grad():
            decay = min(self.recipe.ema_decay, run_step / (run_step + 10))
            torch._foreach_lerp_(list(self.average.parameters()), list(self.network.parameters()), 1 - decay)
        return {name: loss.item() for name, loss in losses.items()}

    def on_device(self, batch: Any) -> Any:
        return batch._make(field.to(self.device) for field in batch)

    def compare(self, output: Any, batch: Any) -> dict[str, Tensor]:
        pair = self.method.compare(self.network, output, batch, self.stage)
        return {name: self.method.losses[name](pair) for name, weight in self.stage.losses.items() if weight}

    def _contest(self, output: Tensor, batch: Minibatch, adversary: Adversary) -> dict[str, Tensor]:
        """One pass of the discriminator serves both players."""
        critic = self.parts["discriminator"]
        signals = prepare_pair(output, batch, self.network.output_rate, adversary)
        with self._autocast():
            fake, real = map(critic, signals)
        adversarial, features = critic.generator_losses(real, fake)
        return {"adversarial": adversarial, "features": features, "discriminator": critic.own_loss(real, fake)}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.recipe.mixed_precision)

    def state(self) -> dict[str, np.ndarray]:
        return {f"{name}/{key}": value for name, part in self.parts.items() for key, value in arrays(part).items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name, part in self.parts.items():
            prefix = f"{name}/"
            part.load_state_dict(
                {
                    key.removeprefix(prefix): torch.from_numpy(value)
                    for key, value in state.items()
                    if key.startswith(prefix)
                }
            )


def arrays(part: nn.Module | ScheduledOptimiser) -> dict[str, np.ndarray]:
    return {name: value.detach().cpu().numpy() for name, value in part.state_dict().items()}


def _gradients(loss: Any, module: nn.Module, keep_graph: bool = False) -> list[Tensor]:
    """The gradients of `module` alone, averaged over all processes."""
    gradients = list(
        torch.autograd.grad(loss, list(module.parameters()), retain_graph=keep_graph, materialize_grads=True)
    )
    if not distributed.is_initialized():
        return gradients
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / distributed.get_world_size()
    distributed.all_reduce(flat)
    return [
        piece.view(like.shape)
        for piece, like in zip(flat.split([g.numel() for g in gradients]), gradients, strict=True)
    ]
