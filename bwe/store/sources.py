"""Our own models, by bundled name or checkpoint path."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from pathlib import Path

from bwe.errors import BweError
from bwe.store.checkpoint import Checkpoint, open_checkpoint

BUNDLE = Path(__file__).parents[1] / "bundled"
METADATA_KEY = "bwe.offline"
SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
# For each name: the network's weights file, and which of its graphs.
BUNDLED = {
    "fullband": ("fullband", ""),
    "ubgan_blind": ("ubgan_blind", ""),
    "ubgan_guided": ("ubgan_guided", ""),
    "ubgan_guided_encoder": ("ubgan_guided", "encoder"),
    "streamwsr_8k": ("streamwsr", "8k"),
    "streamwsr_4k": ("streamwsr", "4k"),
    "streamwsr_2k": ("streamwsr", "2k"),
}
DEFAULT, WIDEBAND = "fullband", "ubgan_blind"
NARROW = {2000: "streamwsr_2k", 4000: "streamwsr_4k", 8000: "streamwsr_8k"}  # by input rate
NARROW_OUTPUT_RATE = 16000
GUIDED, ENCODER = "ubgan_guided", "ubgan_guided_encoder"


@dataclass(frozen=True)
class ModelSource:
    """One graph of one network. `graph_path` is a bundled model's weightless graph; a checkpoint's is traced anew."""

    name: str
    checkpoint: Checkpoint
    variant: str = ""
    graph_path: Path | None = None

    @property
    def weights(self) -> str:
        return self.checkpoint.weights

    @property
    def precision(self) -> str:
        """The fastest on the native backend, on this processor. A checkpoint has no INT8 ranges.

        The encoder gains nothing, and `fullband`'s rounded weights gain by x86's products of 16-bit words.
        """
        gains = self.name != ENCODER and (self.name != DEFAULT or platform.machine().lower() in ("x86_64", "amd64"))
        return "int8" if self.graph_path and gains else "fp32"

    def encoder(self) -> str:
        """The name that loads this guided model's side encoder."""
        return f"{self.name}_encoder" if self.graph_path else f"{self.checkpoint.path}:encoder"


def find(model: str | Path) -> ModelSource | None:
    """Resolve a bundled name, `FILE.safetensors` or `FILE.safetensors:VARIANT`. Anything else gives None."""
    text = str(model)
    if text in BUNDLED:
        network, variant = BUNDLED[text]
        return ModelSource(text, open_checkpoint(BUNDLE / f"{network}{SUFFIX}"), variant, BUNDLE / f"{text}.onnx")
    if text.lower().endswith(PICKLE_SUFFIXES):
        raise BweError(
            f"{text} is a pickle, which can run code, so it is not opened; load it in your own script and pass the "
            "module to bwe.export_stream, or save it with torch.onnx.export"
        )
    file, _, variant = (text, "", "") if text.lower().endswith(SUFFIX) else text.rpartition(":")
    if not file.lower().endswith(SUFFIX):
        return None
    return ModelSource("_".join(filter(None, [Path(file).stem, variant])), open_checkpoint(Path(file)), variant)
