"""Progress bars, since calibration can take minutes, also in the middle of an export."""

from __future__ import annotations

from collections.abc import Iterable

from tqdm import tqdm


def progress(stage: str, unit: str, items: Iterable | None = None) -> tqdm:
    """A bar on standard error if that is a terminal, which is cleared when the stage ends."""
    return tqdm(items, f"calibrating: {stage}", leave=False, unit=unit, disable=None)
