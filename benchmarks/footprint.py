"""The size of each model as a C library: code, weights, RAM and stack for aarch64, and AVX2 instructions a hop.

These are counts, the same on every machine with the same compiler, so the tests hold them to limits.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.timing import print_table
from bwe.contract import Contract
from bwe.export.pipeline import step_graph
from bwe.store import sources
from bwe.targets.c import write_project

ARM_ROOT = Path("/usr/aarch64-linux-gnu")
_HOPS = 4
_MODELS = [(sources.DEFAULT, "fp32"), (sources.DEFAULT, "int8"), (sources.WIDEBAND, "int8"), (sources.ENCODER, "fp32")]
_MODELS += [(sources.NARROW[8000], "int8")]


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def qemu(cpu: str, root: Path = ARM_ROOT) -> list[str]:
    """The command that runs an aarch64 program as that processor would."""
    return ["qemu-aarch64", "-cpu", cpu, "-L", str(root)]


def _build(directory: Path, *options: str) -> Path:
    run("cmake", "-S", directory, "-B", directory / "build", *options)
    run("cmake", "--build", directory / "build")
    return directory / "build"


def arm_bytes(graph: onnx.ModelProto, directory: Path) -> dict[str, int]:
    """This leaves the model's programs in `directory/build`."""
    project = write_project(graph, directory)
    build = _build(directory, f"--toolchain={directory}/aarch64-linux-gnu.cmake", "-DCMAKE_C_FLAGS=-fstack-usage")
    code = int(run("aarch64-linux-gnu-size", next(build.rglob("model.c.o"))).splitlines()[1].split()[0])
    frames = re.findall(r":([^:\t]+)\t(\d+)\t", next(build.rglob("model.c.su")).read_text())
    # A step calls parts, which call kernels; nothing recurses.
    stack = sum(
        max(int(size) for name, size in frames if name.startswith(level)) for level in ("bwe", "part", "kernel")
    )
    return {"Code": code, "Weights": project.weight_bytes, "RAM a stream": project.memory_bytes, "Stack": stack}


def avx2_instructions(graph: onnx.ModelProto, directory: Path) -> int:
    """In one hop, counted by callgrind."""
    write_project(graph, directory, "avx2")
    example = next(_build(directory).glob("*_example"))
    contract, counts = Contract.of(graph), directory / "callgrind.out"
    files = [directory / f"signal{index}" for index in range(len(contract.inputs) + len(contract.outputs))]
    for file, signal in zip(files, contract.inputs.values(), strict=False):
        np.zeros(_HOPS * signal.hop, np.float32).tofile(file)
    options = ["--tool=callgrind", "--toggle-collect=bwe_*_step", "--compress-strings=no"]
    run("valgrind", *options, f"--callgrind-out-file={counts}", example, *files)
    text = counts.read_text()
    calls = sum(map(int, re.findall(r"^cfn=part0\S*\ncalls=(\d+)", text, re.MULTILINE)))
    return int(re.findall(r"^totals: (\d+)", text, re.MULTILINE)[0]) // calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="as for bwe-export")
    parser.add_argument("--precision", default="fp32", help="of those models")
    args = parser.parse_args()
    rows = []
    for model, precision in [(model, args.precision) for model in args.models] or _MODELS:
        graph = step_graph(model, precision)
        with tempfile.TemporaryDirectory() as scratch:
            sizes = arm_bytes(graph, Path(scratch, "arm"))
            count = avx2_instructions(graph, Path(scratch, "avx2"))
        label = f"`{model}`, {precision.upper()}"
        rows.append([label, *(f"{size / 1024:,.1f}" for size in sizes.values()), f"{count:,}"])
    print_compiler()
    print_table(["Model", *(f"{name}, KiB" for name in sizes), "AVX2 instructions a hop"], rows)


def print_compiler() -> None:
    print(f"GCC {run('aarch64-linux-gnu-gcc', '-dumpfullversion').strip()}.\n")


if __name__ == "__main__":
    main()
