"""The scoring protocol: how originals become inputs, and how outputs become one row for each system and codec."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bwe.audio import Layout, read, resample, writing
from bwe.data.codecs.base import round_to_16_bits
from bwe.data.corpus import Recording
from bwe.data.narrowing import check_line, through_line
from bwe.errors import BweError
from bwe.evaluate.artefacts import Artefacts
from bwe.evaluate.metrics import PER_FILE
from bwe.evaluate.systems import System, Trial

log = logging.getLogger(__name__)
LEAST_SECONDS = 1  # ViSQOL and STOI cannot score less.


@dataclass(frozen=True)
class Protocol:
    recordings: Sequence[Recording]
    input_rate: int
    output_rate: int
    codecs: Sequence[str]
    seconds: float

    def __post_init__(self) -> None:
        if self.input_rate >= self.output_rate:
            raise BweError(
                f"the input rate, {self.input_rate} Hz, must be below the output rate, {self.output_rate} Hz"
            )
        for codec in self.codecs:
            check_line(codec, self.input_rate)

    def originals(self) -> Iterator[tuple[Path, np.ndarray, str | None]]:
        """The start of each usable recording's first channel, its name, and its transcript unless it was cut."""
        paths = [recording.path.absolute() for recording in self.recordings]
        root = os.path.commonpath([path.parent for path in paths])
        stems = Counter(path.with_suffix("") for path in paths)
        used = 0
        for recording, path in zip(tqdm(self.recordings, unit="file", leave=False, disable=None), paths, strict=True):
            try:
                audio, rate = read(recording.path)
                if rate < self.output_rate:
                    raise BweError(f"{recording.path} has a rate of {rate} Hz, below the output's {self.output_rate}")
                kept = resample(audio[: round(self.seconds * rate), 0], rate, self.output_rate)
                if len(kept) < LEAST_SECONDS * self.output_rate or not kept.any():
                    raise BweError(f"{recording.path} is silent or shorter than {LEAST_SECONDS} s")
            except BweError as error:
                log.warning("skipped: %s", error)
                continue
            used += 1
            whole = len(audio) <= round(self.seconds * rate)
            name = path if stems[path.with_suffix("")] > 1 else path.with_suffix("")
            yield name.relative_to(root), kept, recording.transcript() if whole else None
        if not used:
            raise BweError("no recording can be scored")

    def trials(self, name: Path, original: np.ndarray) -> Iterator[tuple[str, Trial]]:
        narrow = resample(original, self.output_rate, self.input_rate)[
            : len(original) * self.input_rate // self.output_rate
        ]
        original = original[: len(narrow) * self.output_rate // self.input_rate]
        for codec in self.codecs:
            folder = Path(re.sub(r"[^\w.+-]+", "_", codec)[:80])
            coded = through_line(narrow, self.input_rate, codec)
            yield codec, Trial(folder / name, original, coded, self.input_rate, self.output_rate)

    def write_inputs(self, folder: Path) -> None:
        """Save every trial's input for another tool to process."""
        for name, original, _ in self.originals():
            for _, trial in self.trials(name, original):
                path = folder / f"{trial.name}.wav"
                path.parent.mkdir(parents=True, exist_ok=True)
                with writing(path, Layout(self.input_rate, 1, "PCM_16")) as writer:
                    writer.write(trial.narrow[:, None])


@dataclass
class _Tally:
    artefacts: Artefacts
    files: list[dict[str, Any]] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)


def evaluate(
    protocol: Protocol, systems: dict[str, System], metrics: Sequence[str], whisper: str
) -> list[dict[str, Any]]:
    """One row for each codec and system, with `scores` over the set and the `files` that they average."""
    recogniser, rate = None, protocol.output_rate
    if "wer" in metrics:
        from bwe.evaluate.recognition import Recogniser, error_rates

        recogniser = Recogniser(whisper)
    per_file = [metric for metric in metrics if metric in PER_FILE]
    tallies: dict[tuple[str, str], _Tally] = defaultdict(lambda: _Tally(Artefacts(rate, protocol.input_rate / 2)))
    references = []
    for name, original, transcript in protocol.originals():
        if recogniser:
            references.append(transcript or recogniser.transcribe(original, rate))
        for codec, trial in protocol.trials(name, original):
            for label, system in systems.items():
                output, tally = round_to_16_bits(system(trial)), tallies[codec, label]
                tally.files.append(
                    {"name": name.as_posix(), **{metric: _score(metric, trial, output) for metric in per_file}}
                )
                if "artefacts" in metrics:
                    tally.artefacts.add(trial.original, output)
                if recogniser:
                    tally.heard.append(recogniser.transcribe(output, rate))

    rows = []
    for (codec, label), tally in tallies.items():
        scores = {metric: float(np.mean([file[metric] for file in tally.files])) for metric in per_file}
        scores |= error_rates(references, tally.heard) if recogniser else {}
        scores |= tally.artefacts.scores() if "artefacts" in metrics else {}
        rows.append({"codec": codec, "system": label, "scores": scores, "files": tally.files})
    return rows


def _score(metric: str, trial: Trial, output: np.ndarray) -> float:
    try:
        return PER_FILE[metric](trial.original, output, trial.output_rate)
    except ValueError as error:
        raise BweError(f"{metric} cannot score {trial.name}: {error}") from error
