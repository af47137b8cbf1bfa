"""Arm instructions a second of audio, for the C library and for Opus BBWE, counted under QEMU.

These are counts and not times: they leave out caches, and how many instructions a core runs at once.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx

from benchmarks.footprint import ARM_ROOT, arm_bytes, print_compiler, qemu
from benchmarks.timing import print_table, speech
from bwe.contract import Contract
from bwe.data.codecs.base import to_pcm16
from bwe.export.pipeline import step_graph
from bwe.runtime.route import ends
from bwe.store import sources

CORES = {"Cortex-A53": "cortex-a53", "Cortex-A76": "cortex-a76"}
_FEATURES = {"cortex-a53": "fp asimd", "cortex-a76": "fp asimd asimddp"}
_LENGTHS_SECONDS = 0.02, 0.06
# Each in the precision that is its default on Arm.
_MODELS = [(sources.DEFAULT, "fp32", {"input_rate": rate, "output_rate": 48000}) for rate in (8000, 16000)]
_MODELS += [(sources.WIDEBAND, "int8", {}), (sources.NARROW[8000], "int8", {})]

# The command that processes so many seconds of speech, with its files in a folder.
Command = Callable[[float, Path], Sequence[object]]


@contextmanager
def _system(cpu: str) -> Iterator[Path]:
    """A root with that processor's /proc/cpuinfo, where Opus looks for dot products. QEMU 7 would show the host's."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "lib").symlink_to(ARM_ROOT / "lib")
        (root / "proc").mkdir()
        (root / "proc" / "cpuinfo").write_text(f"Features\t: {_FEATURES[cpu]}\n")
        yield root


@contextmanager
def _logged(command: Sequence[object]) -> Iterator[Iterable[bytes]]:
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE) as process:
        yield process.stderr or ()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def instructions(command: Sequence[object], cpu: str) -> int:
    """Of a whole run. QEMU lists a block's instructions when it first meets it, and names it whenever it runs."""
    sizes: dict[bytes, int] = {}
    runs: Counter[bytes] = Counter()
    listed = 0
    with _system(cpu) as root, _logged([*qemu(cpu, root), "-d", "in_asm,exec,nochain", *command]) as log:
        for line in log:
            listed += line.startswith(b"0x")
            if line.startswith(b"Trace"):
                runs[line] += 1
                if listed:
                    sizes[line], listed = listed, 0
    return sum(sizes[block] * count for block, count in runs.items())


def instructions_a_second(command: Command, cpu: str) -> float:
    """From two lengths of speech, so that starting and ending cancel."""
    counts = []
    for seconds in _LENGTHS_SECONDS:
        with tempfile.TemporaryDirectory() as folder:
            counts.append(instructions(command(seconds, Path(folder)), cpu))
    return (counts[1] - counts[0]) / (_LENGTHS_SECONDS[1] - _LENGTHS_SECONDS[0])


def example(graph: onnx.ModelProto, project: Path, seconds: float, folder: Path) -> list[object]:
    """The example program that `arm_bytes` built in `project`. Any control stays at zero."""
    contract = Contract.of(graph)
    rate = int(ends(contract)[0].rate or 0)
    speech(rate, 1 + seconds)[rate:].tofile(folder / "in")
    controls = ["/dev/null"] * (len(contract.inputs) - 1)
    return [next(project.glob("build/*_example")), folder / "in", *controls, folder / "out"]


def bbwe(demo: Path, seconds: float, folder: Path) -> list[object]:
    to_pcm16(speech(16000, 1 + seconds)[16000:]).tofile(folder / "in")
    return [demo, folder / "in", folder / "out"]


def _millions(command: Command) -> list[str]:
    return [f"{instructions_a_second(command, cpu) / 1e6:,.1f}" for cpu in CORES.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bbwe", type=Path, help="the bwe_demo program of Opus 1.6, cross-built for aarch64")
    args = parser.parse_args()
    rows = []
    for name, precision, rates in _MODELS:
        graph = step_graph(name, precision, **rates)
        contract = Contract.of(graph)
        kilohertz = " to ".join(f"{(signal.rate or 0) / 1000:g}" for signal in ends(contract))
        with tempfile.TemporaryDirectory() as project:
            sizes = arm_bytes(graph, Path(project))
            counts = _millions(partial(example, graph, Path(project)))
        kibibytes = (f"{sizes[part] / 1024:,.0f}" for part in ("Weights", "RAM a stream"))
        rows.append([f"`{name}`, {precision.upper()}, {kilohertz} kHz", *counts, *kibibytes])
    if args.bbwe:
        rows.append(["Opus BBWE, 16 to 48 kHz", *_millions(partial(bbwe, args.bbwe.absolute())), "-", "-"])
    print_compiler()
    print_table(["Million instructions a second of audio", *CORES, "Weights, KiB", "RAM a stream, KiB"], rows)


if __name__ == "__main__":
    main()
