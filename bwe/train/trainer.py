"""A run: its stages, processes and checkpoints."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as distributed
from tqdm import tqdm

from bwe.audio.interrupts import uninterrupted
from bwe.data.corpus import find_recordings
from bwe.errors import BweError
from bwe.models import build_network, load_weights
from bwe.store.checkpoint import Checkpoint, open_checkpoint, save_checkpoint
from bwe.train.data import ROUND_STEPS
from bwe.train.learner import Learner, arrays
from bwe.train.methods import Method, method_of
from bwe.train.monitor import Monitor
from bwe.train.recipe import Recipe
from bwe.train.survey import Clip, survey
from bwe.train.teachers import Teachers

log = logging.getLogger(__name__)
LAST, DECODED = "last.safetensors", "decoded"
STAGES = ("pretrain", "adversarial")
HELD_OUT_EVERY = 50
MOST_BAD_STEPS = 20


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    data: Path
    directory: Path
    validation: Path | None = None
    init: Checkpoint | None = None
    device: str = "auto"
    workers: int = 0
    teachers: Sequence[Checkpoint] = ()


def train(run: Run) -> Path:
    """Train, or go on from the directory's last checkpoint. Returns the file of the final weights."""
    with _processes(run.device) as device:
        trainer = Trainer(run, device)
        first_step = trainer.step
        for name in STAGES:
            trainer.run_stage(name)
    if not trainer.step:
        raise BweError("the recipe has no steps: give pretrain or adversarial some steps or epochs")
    if trainer.step == first_step:
        log.warning("the run in %s had ended already; raise its steps, or choose another folder with -o", run.directory)
    return run.directory / "weights.safetensors"


class Trainer:
    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.recipe = run, run.recipe
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        recipe, data = self.recipe, self.recipe.data
        torch.manual_seed(recipe.seed)
        network = build_network(recipe.model)
        method = method_of(network)
        _check(recipe, method, network.input_rates)

        self.last = open_checkpoint(run.directory / LAST) if (run.directory / LAST).exists() else None
        if self.last and self.last.model != msgspec.json.decode(msgspec.json.encode(recipe.model)):
            raise BweError(f"{run.directory} holds a run of another model; choose another folder with -o")
        if start := self.last or run.init:
            load_weights(network, start, partly=start is run.init)
        self.learner = Learner(network, recipe, method, Teachers(run.teachers, network, device), device)
        self.progress: dict[str, int] = dict.fromkeys(STAGES, 0) | (self.last.run["steps"] if self.last else {})

        clips, held_out = _split(run, network.output_rate)
        self.steps_per_epoch = max(
            1, sum(clip.seconds for clip in clips) / (data.batch_size * self.world * data.crop_seconds)
        )
        self.rounds = method(network, clips, data, (recipe.seed, self.rank), run.directory).rounds
        self.bad_steps = 0
        self.monitor = None
        if self.rank == 0:
            plain = msgspec.structs.replace(data, augment=False)
            self.monitor = Monitor(run.directory, method(network, held_out, plain, (), run.directory), self.step)
            log.info(
                "%d files, %.1f minutes, on %s; starting at step %d",
                len(clips),
                sum(c.seconds for c in clips) / 60,
                device,
                self.step,
            )

    @property
    def step(self) -> int:
        return sum(self.progress.values())

    def run_stage(self, name: str) -> None:
        stage, done = getattr(self.recipe, name), self.progress[name]
        steps = round(stage.epochs * self.steps_per_epoch) if stage.steps is None else stage.steps
        self.learner.begin(stage, steps, self.steps_per_epoch)
        if self.last and self.last.run["stage"] == name:
            self.learner.restore(self.last.tensors(training=True))
        if done >= steps or any(self.progress[later] for later in STAGES[STAGES.index(name) + 1 :]):
            return
        with closing(self._batches(steps - done)) as batches:
            bar = tqdm(batches, name, steps, initial=done, disable=self.rank > 0 or None, dynamic_ncols=True)
            try:
                for batch in bar:
                    with uninterrupted():
                        bar.set_postfix(self._learn(batch, name, steps), refresh=False)
            except KeyboardInterrupt:
                if self.monitor and self.progress[name] > done:
                    with uninterrupted():
                        self._save(name, ended=False)
                if self.monitor and self.step:
                    log.info(
                        "stopped at step %d, which %s holds; the same command goes on from there",
                        self.step,
                        self.run.directory / LAST,
                    )
                raise

    def _learn(self, batch: Any, stage: str, steps: int) -> dict[str, float] | None:
        torch.manual_seed(int(np.random.SeedSequence([self.recipe.seed, self.rank, self.step]).generate_state(1)[0]))
        losses = self.learner.step(batch, self.progress[stage], self.step)
        self.bad_steps = 0 if losses else self.bad_steps + 1
        if self.bad_steps == MOST_BAD_STEPS:
            raise BweError(f"training diverged at step {self.step}; lower {stage}.optimiser.learning_rate and resume")
        self.progress[stage] += 1
        self._report(stage, losses or {}, ended=self.progress[stage] == steps)
        return losses

    def _batches(self, count: int) -> Generator[Any]:
        first, skip = divmod(self.step, ROUND_STEPS)
        rounds = range(first, (self.step + count - 1) // ROUND_STEPS + 1)
        loader = torch.utils.data.DataLoader(
            self.rounds, None, sampler=rounds, num_workers=self.run.workers, worker_init_fn=_leave_signals_to_the_run
        )
        loaded: Any = iter(loader)
        try:
            yield from islice(chain.from_iterable(loaded), skip, skip + count)
        finally:
            # PyTorch leaves this to the garbage collector. A worker that is left ignores SIGTERM, so exit would hang.
            if self.run.workers:
                with uninterrupted():
                    loaded._shutdown_workers()

    def _report(self, stage: str, losses: dict[str, float], ended: bool) -> None:
        if self.monitor is None:
            return
        self.monitor.record("train", losses, self.step)
        if ended or self.step % self.recipe.validate_every == 0:
            scores = self.monitor.validate(self.learner, self.step)
            log.info("step %d: %s", self.step, ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
        if ended or self.step % self.recipe.save_every == 0:
            self._save(stage, ended)

    def _save(self, stage: str, ended: bool) -> None:
        directory, model, average = self.run.directory, self.recipe.model, arrays(self.learner.average)
        run: dict[str, Any] = {"stage": stage, "steps": self.progress}
        narrow = {name: value.astype(np.float16) for name, value in average.items()}
        for name in ["weights", stage] if ended else ["weights"]:
            save_checkpoint(directory / f"{name}.safetensors", model, narrow, run)
        save_checkpoint(directory / LAST, model, average, run, self.learner.state())


def _leave_signals_to_the_run(_: int) -> None:
    """A terminal or a scheduler signals every process, and a worker that died of it would fail the last step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _check(recipe: Recipe, method: type[Method], rates: tuple[int, ...]) -> None:
    if not set(recipe.data.input_rates) <= set(rates):
        raise BweError(f"data.input_rates must be among {rates}")
    for table in ("codecs", "lines"):
        if not any(getattr(recipe.data, table).values()):
            raise BweError(f"data.{table} needs an entry with a weight above zero")
    for name in STAGES:
        stage = getattr(recipe, name)
        if set(stage.losses) - set(method.losses) or not any(stage.losses.values()):
            known = ", ".join(method.losses)
            raise BweError(f"{name}.losses must weigh some of {known}; it has {', '.join(stage.losses)}")
        if stage.adversary and not method.makes_waveforms:
            raise BweError(f"{name}.adversary needs waveforms, and this model learns from band powers")


def _split(run: Run, rate: int) -> tuple[list[Clip], list[Clip]]:
    """The training files and the held-out ones. With no validation set, one file in fifty is held out."""
    clips = survey(find_recordings(run.data, for_training=True), rate, run.directory / DECODED)
    if run.validation:
        return clips, survey(find_recordings(run.validation, for_training=False), rate, run.directory / DECODED)
    held_out = set(clips[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY])
    if not held_out:
        log.warning("too few files to hold any out, so validation uses the training files; give --validation")
    return [clip for clip in clips if clip not in held_out], [clip for clip in clips if clip in held_out] or clips


@contextmanager
def _processes(choice: str) -> Iterator[torch.device]:
    """Pick this process's device and, under torchrun, join the others."""
    if choice == "cuda" and not torch.cuda.is_available():
        raise BweError("--device cuda needs an NVIDIA GPU and a CUDA build of PyTorch")
    device = torch.device("cpu")
    if choice != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
