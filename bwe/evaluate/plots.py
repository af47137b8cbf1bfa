"""Pictures of a run: spectrograms, and per-hop latency against the budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from bwe.runtime.stats import LatencyStats
from bwe.store.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bwe.audio.spectrum import Spectrogram
    from bwe.runtime.model import Model

RANGE_DB = 90


def plot_run(path: Path, spectrograms: Sequence[Spectrogram], stats: Mapping[Model, LatencyStats]) -> None:
    """The input beside the output on the same scales, above each model's latency."""
    figure = Figure(figsize=(10, 6 if stats else 3.8), layout="constrained")
    grid = figure.add_gridspec(2 if stats else 1, 2, height_ratios=[3, 2] if stats else None)
    images = [spectrogram.image_db() for spectrogram in spectrograms]
    peak_db = max(image.max() for image, _ in images)
    for column, (spectrogram, (image, seconds)) in enumerate(zip(spectrograms, images, strict=True)):
        axes = figure.add_subplot(grid[0, column], facecolor="black")
        extent = (0, seconds, 0, spectrogram.rate / 2000)
        drawn = axes.imshow(
            image - peak_db, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=-RANGE_DB, vmax=0
        )
        axes.set_title(f"{'Output' if column else 'Input'}, {spectrogram.rate / 1000:g} kHz")
        axes.set(xlabel="s", ylabel="kHz", ylim=(0, max(other.rate for other in spectrograms) / 2000))
    figure.colorbar(drawn, label="dB")
    if stats:
        _draw_latency(figure.add_subplot(grid[1, :]), {str(model): hops for model, hops in stats.items()})
    _save(figure, path)


def plot_latency(path: Path, stats: Mapping[str, LatencyStats]) -> None:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    _draw_latency(figure.add_subplot(), stats)
    _save(figure, path)


def _draw_latency(axes: Axes, stats: Mapping[str, LatencyStats]) -> None:
    low = min(hops.percentile_ms(0) for hops in stats.values()) / 2
    high = max(max(hops.max_ms, hops.budget_ms or 0) for hops in stats.values()) * 2
    for index, (label, hops) in enumerate(stats.items()):
        times_ms, counts = hops.histogram()
        label = label.replace("$", r"\$") + f": p50 {hops.p50_ms:.3f}, p99 {hops.p99_ms:.3f} ms"
        axes.hist(times_ms, np.geomspace(low, high, 160).tolist(), weights=counts, log=True, alpha=0.7, label=label)
        if hops.budget_ms:
            axes.axvline(hops.budget_ms, color=f"C{index}", linestyle="--", label=f"budget, {hops.budget_ms:g} ms")
    axes.set(xscale="log", xlabel="ms a hop", ylabel="hops", xlim=(low, high), ylim=(0.5, None))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="upper center")


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=100)
