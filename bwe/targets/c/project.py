"""A step graph as a self-contained CMake project, for devices with no Python."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx

from bwe.errors import BweError
from bwe.export.origin import Origin
from bwe.targets.c.exported import check_owner, write_files
from bwe.targets.c.interface import Interface, symbol_prefix
from bwe.targets.c.library import FLAGS, INCLUDE
from bwe.targets.c.source import TEMPLATES
from bwe.targets.c.target import CPUS


@dataclass(frozen=True)
class Project:
    """What `write_project` made. `memory_bytes` is for each stream."""

    header: Path
    weight_bytes: int
    memory_bytes: int

    def describe(self) -> list[str]:
        sizes = f"{self.weight_bytes / 1024:.0f} KiB of weights, {self.memory_bytes / 1024:.0f} KiB of RAM a stream"
        return [f"C library: {self.header} ({sizes})"]


def write_project(graph: onnx.ModelProto, directory: Path, cpu: str = "neon") -> Project:
    """Write `directory/CMakeLists.txt`, and the model in a folder beside those of any exported there before.

    The code is tuned for `cpu`, one of CPUS. That for `neon` also builds and runs on any other processor.
    """
    if cpu not in CPUS:
        raise BweError(f"there is no tuning for {cpu!r}; choose from {', '.join(CPUS)}")
    interface = Interface(graph, CPUS[cpu])
    folder = directory / interface.prefix
    header = folder / "include" / f"{interface.prefix}.h"
    templates = {
        directory / "CMakeLists.txt": TEMPLATES / "project.cmake",
        directory / "aarch64-linux-gnu.cmake": TEMPLATES / "aarch64-linux-gnu.cmake",
        folder / "CMakeLists.txt": TEMPLATES / "model.cmake",
        **{folder / name: TEMPLATES / name for name in ("programs.h", "example.c", "bench.c")},
        **{folder / path.name: path for path in INCLUDE.glob("*.h")},
    }
    flags = {"flags": " ".join([*FLAGS, *CPUS[cpu].flags])}
    files = {path: interface.fill(template, flags) for path, template in templates.items()}
    files |= {
        header: interface.header(),
        folder / "model.c": interface.code(),
        folder / "weights.c": interface.weights(),
        **{folder / name: text for name, text in interface.batch_files().items()},
    }
    write_files(files, folder / "CMakeLists.txt", Origin.of(graph))
    return Project(header, len(interface.source.weights), interface.memory_bytes)


def check_project(graph: onnx.ModelProto, directory: Path, origin: Origin) -> None:
    """Refuse to write a model whose folder in `directory` holds another."""
    check_owner(directory / symbol_prefix(origin.name) / "CMakeLists.txt", origin)
