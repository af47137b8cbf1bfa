"""The networks, as plain offline causal PyTorch modules. Everything that streams is derived from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from bwe.errors import BweError
from bwe.models.fullband import Fullband, FullbandConfig
from bwe.models.network import Network
from bwe.models.settings import parse_settings
from bwe.models.streamwsr import StreamWsr, StreamWsrConfig
from bwe.models.ubgan import Ubgan, UbganConfig
from bwe.store.checkpoint import Checkpoint

FAMILIES: dict[str, tuple[Callable[[Any], Network], type]] = {
    "fullband": (Fullband, FullbandConfig),
    "ubgan": (Ubgan, UbganConfig),
    "streamwsr": (StreamWsr, StreamWsrConfig),
}


def build_network(settings: dict[str, Any]) -> Network:
    """Make an untrained network from a recipe's `[model]` table."""
    rest = dict(settings)
    family = rest.pop("family", None)
    if family not in FAMILIES:
        raise BweError(f"model.family must be one of {', '.join(FAMILIES)}, not {family!r}")
    network, config = FAMILIES[family]
    return network(parse_settings(config, rest, "model"))


def load_weights(network: Network, checkpoint: Checkpoint, partly: bool = False) -> None:
    """With `partly`, layers that the checkpoint lacks keep their values: so a guided model starts from a blind one."""
    tensors = {name: torch.from_numpy(value) for name, value in checkpoint.tensors().items()}
    own = network.state_dict()
    misfits = [name for name, value in tensors.items() if name not in own or own[name].shape != value.shape]
    if misfits := misfits or ([] if partly else [name for name in own if name not in tensors]):
        raise BweError(f"{checkpoint.path} is of another model: its weights do not fit at {misfits[0]}")
    network.load_state_dict(tensors, strict=False)


def load_network(checkpoint: Checkpoint) -> Network:
    network = build_network(checkpoint.model)
    load_weights(network, checkpoint)
    return network.eval()
