"""A calibration and its file."""

from __future__ import annotations

import json
import logging
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bwe.calibration.layers import Layer, Matrix
from bwe.contract import Member
from bwe.errors import BweError, check_version
from bwe.store.files import replacing
from bwe.store.sources import BUNDLE

VERSION = 3  # version 2 has no `bounded`, and version 1 no `rounded` either
SUFFIX = ".calibration.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """One layer: its weights' size and norm, its activation's limit, and the band SNR when it alone is INT8."""

    name: str
    size: int
    norm: float
    limit: float
    band_snr_db: float
    int8: bool
    bounded: bool = False


@dataclass(frozen=True)
class RoundedEntry:
    """Weights that go to 8 bits even if their layer stays float, and the band SNR when they alone do."""

    name: str
    size: int
    norm: float
    band_snr_db: float
    carried: bool


def _is_same(found: Layer | Matrix, entry: Entry | RoundedEntry) -> bool:
    return found.size == entry.size and math.isclose(found.norm, entry.norm, rel_tol=1e-7)


@dataclass(frozen=True)
class Calibration:
    """`weights` and `inputs` (each signal's rate) say which model this is for."""

    weights: str | None
    inputs: dict[str, int | None]
    method: str
    band_snr_db: float
    layers: list[Entry]
    rounded: list[RoundedEntry] = field(default_factory=list)

    def is_for(self, model: Member) -> bool:
        return (self.weights, self.inputs) == (model.weights, model.inputs)

    def limits(self, layers: list[Layer]) -> dict[Layer, float]:
        """The activation limit of each of a graph's `layers` that is to be INT8. Warns of any that it lacks."""
        entries: dict[Layer, list[Entry]] = {}
        for entry in self.layers:
            found = [x for x in layers if _is_same(x, entry)]
            # With a hash to vouch for the weights, a missing layer only had a scale folded in, and stays float.
            if entry.int8 and not found and not self.weights:
                raise BweError(
                    f"the calibration is for other weights or another graph: it has a layer {entry.name} that this "
                    "one lacks; calibrate again with bwe-calibrate, or give --calibration-data DIR"
                )
            for layer in found:
                entries.setdefault(layer, []).append(entry)
        if unknown := [layer.name for layer in layers if layer not in entries]:
            log.warning(
                "the calibration has no range for %s, which stay%s in float; calibrate this graph with bwe-calibrate, "
                "or give --calibration-data DIR",
                ", ".join(unknown),
                "s" * (len(unknown) == 1),
            )
        # Layers that share their weights cannot be told apart, so they get the most cautious of their entries.
        return {
            replace(layer, bounded=all(e.bounded for e in found)): max(e.limit for e in found)
            for layer, found in entries.items()
            if all(e.int8 for e in found)
        }

    def rounds(self, matrices: list[Matrix]) -> list[Matrix]:
        """Those of a graph's `matrices` that are to be rounded."""
        return [replace(x, carried=entry.carried) for x in matrices for entry in self.rounded if _is_same(x, entry)]

    def save(self, path: Path) -> None:
        fields = {"version": VERSION, **asdict(self)}
        layers, rounded = (",\n".join(map(json.dumps, fields.pop(key))) for key in ("layers", "rounded"))
        text = f'{json.dumps(fields)[:-1]}, "layers": [\n{layers}\n], "rounded": [\n{rounded}\n]}}\n'
        with replacing(path) as scratch:
            scratch.write_text(text, "utf-8")

    @classmethod
    def load(cls, path: Path) -> Calibration:
        try:
            fields = json.loads(path.read_bytes())
            check_version(path, fields.pop("version"), VERSION)
            fields["layers"] = [Entry(**entry) for entry in fields["layers"]]
            fields["rounded"] = [RoundedEntry(**entry) for entry in fields.get("rounded", [])]
            if not all(0 <= entry.limit < math.inf and entry.norm >= 0 for entry in fields["layers"]):
                raise ValueError("a range is negative or not finite")
            if not all(entry.norm >= 0 for entry in fields["rounded"]):
                raise ValueError("a norm is negative")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BweError(f"{path} is damaged or is not a calibration; make one with bwe-calibrate") from error


def bundled_for(model: Member) -> Calibration | None:
    """The calibration that ships with exactly these weights, if there is one."""
    calibrations = (Calibration.load(path) for path in sorted(BUNDLE.glob(f"*{SUFFIX}")))
    return next((calibration for calibration in calibrations if calibration.is_for(model)), None)
