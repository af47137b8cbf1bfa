"""The checkpoint format: a safetensors file with one JSON metadata entry. Nothing in it is ever unpickled.

The network's tensors have their parameter names. A resumable checkpoint also has tensors under `training/`.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bwe.errors import BweError, check_version
from bwe.store.files import replacing

METADATA_KEY = "bwe.checkpoint"
VERSION = 1
TRAINING = "training/"


@dataclass(frozen=True)
class Checkpoint:
    """`model` is the recipe's `[model]` table, `weights` a hash of the network, `run` how far it was trained."""

    path: Path
    model: dict[str, Any]
    weights: str
    run: dict[str, Any]

    def tensors(self, *, training: bool = False) -> dict[str, np.ndarray]:
        with safe_open(self.path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(TRAINING) == training]  # noqa: SIM118
            tensors = {name.removeprefix(TRAINING): file.get_tensor(name) for name in names}
        if not training and _hash(self.model, tensors) != self.weights:
            raise BweError(f"{self.path} is damaged: its weights do not match their checksum")
        return tensors


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the header alone."""
    if not path.is_file():
        raise BweError(f"{path} does not exist")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
        check_version(path, header["version"], VERSION)
        return Checkpoint(path, header["model"], header["weights"], header["run"])
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise BweError(f"{path} is damaged, or is not a checkpoint that bwe-train wrote") from error


def save_checkpoint(
    path: Path,
    model: dict[str, Any],
    network: dict[str, np.ndarray],
    run: dict[str, Any],
    training: dict[str, np.ndarray] | None = None,
) -> None:
    header = {"version": VERSION, "model": model, "weights": _hash(model, network), "run": run}
    tensors = network | {TRAINING + name: value for name, value in (training or {}).items()}
    with replacing(path) as scratch:
        contiguous = {name: np.asarray(value, order="C") for name, value in tensors.items()}
        scratch.write_bytes(save(contiguous, {METADATA_KEY: json.dumps(header)}))


def _hash(model: dict[str, Any], tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(model, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()[:16]
