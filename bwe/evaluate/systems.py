"""What can be scored: plain resampling, one of our runtime's models, or the files that another tool wrote."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import signal

from bwe.audio import find_audio, read, resample
from bwe.errors import BweError
from bwe.runtime.model import Model
from bwe.widening.chain import Chain

MOST_LAG_SECONDS = 0.1


@dataclass(frozen=True)
class Trial:
    """One recording after one codec. `name` is a relative path with no suffix, the same in every run."""

    name: Path
    original: np.ndarray
    narrow: np.ndarray
    input_rate: int
    output_rate: int

    def resampled(self) -> np.ndarray:
        return resample(self.narrow, self.input_rate, self.output_rate)


System = Callable[[Trial], np.ndarray]


def model_system(model: Model, encoder: Model | None) -> System:
    def extend(trial: Trial) -> np.ndarray:
        stream = Chain([model], trial.input_rate, trial.output_rate).stream()
        wide = stream.flush(trial.narrow, encoder.extend(trial.original) if encoder else None)
        return wide[: len(trial.original)]

    return extend


def folder_system(folder: Path) -> System:
    """Files under the trials' names, in any format and at any rate. Each is aligned, as tools differ in delay."""
    files = {path.relative_to(folder).with_suffix(""): path for path in find_audio(folder)}

    def fetch(trial: Trial) -> np.ndarray:
        if trial.name not in files:
            raise BweError(f"{folder / trial.name}.wav is missing; --write-inputs writes the files to process")
        output, given = read(files[trial.name], trial.output_rate)[0][:, 0], trial.resampled()
        reach = round(MOST_LAG_SECONDS * trial.output_rate)
        if len(output) < len(given) - 2 * reach:
            raise BweError(f"{files[trial.name]} is shorter than its input")
        padded = np.pad(output, (reach, 3 * reach))[: len(given) + 2 * reach]
        start = int(np.abs(signal.correlate(padded, given, "valid")).argmax())
        return padded[start : start + len(given)]

    return fetch
