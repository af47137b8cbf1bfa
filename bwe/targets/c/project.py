"""A step graph as a self-contained CMake project, for devices with no Python."""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from bwe.contract import Contract, Signal
from bwe.errors import BweError
from bwe.export.origin import Origin
from bwe.store.files import replacing
from bwe.targets.c.emit import c_type
from bwe.targets.c.library import FLAGS, INCLUDE
from bwe.targets.c.lower import SignalBuffer
from bwe.targets.c.source import ALIGNMENT, GeneratedC, generate
from bwe.targets.c.target import CPUS

_MARK = "Written by bwe-export, which replaces this file on every export."
_TEMPLATES = Path(__file__).with_name("templates")
_LINE_BYTES = 64
_ORIGIN = "# Exported from: "  # ends a model's CMakeLists.txt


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
    check_folder(directory, Origin.of(graph))
    contract, source = Contract.of(graph), generate(graph, CPUS[cpu])
    fields = _fields(contract, source)
    fields["flags"] = " ".join([*FLAGS, *CPUS[cpu].flags])
    prefix = fields["prefix"]
    folder = directory / prefix
    header = folder / "include" / f"{prefix}.h"
    origins = {
        directory / "CMakeLists.txt": _TEMPLATES / "project.cmake",
        directory / "aarch64-linux-gnu.cmake": _TEMPLATES / "aarch64-linux-gnu.cmake",
        folder / "CMakeLists.txt": _TEMPLATES / "model.cmake",
        header: _TEMPLATES / "interface.h",
        **{folder / name: _TEMPLATES / name for name in ("model.c", "programs.h", "example.c", "bench.c")},
        **{folder / path.name: path for path in INCLUDE.glob("*.h")},
    }
    texts = {
        path: re.sub(r"@(\w+)@", lambda key: fields[key[1]], origin.read_text()) for path, origin in origins.items()
    }
    texts[folder / "weights.c"] = _weights_text(prefix, source.weights)
    texts[folder / "CMakeLists.txt"] += f"\n{_ORIGIN}{Origin.of(graph).to_json()}\n"
    for path in texts:
        if path.exists() and _MARK.encode() not in path.read_bytes()[: 2 * len(_MARK)]:
            raise BweError(
                f"{path} was not written by bwe-export, and would be replaced; choose another folder with -o"
            )
    header.parent.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        with replacing(path) as scratch:
            scratch.write_text(f"/* {_MARK} */\n{text}" if path.suffix in (".c", ".h") else f"# {_MARK}\n{text}")
    return Project(header, len(source.weights), source.memory_bytes + ALIGNMENT)


def check_folder(directory: Path, origin: Origin) -> None:
    """Refuse to write a model whose folder in `directory` holds another."""
    path = directory / f"bwe_{_model_identifier(origin.name)}" / "CMakeLists.txt"
    if path.is_file() and (recorded := path.read_text(errors="replace").partition(_ORIGIN)[2]):
        origin.check_replaces(Origin.from_json(recorded), path.parent)


def _model_identifier(name: str) -> str:
    """A name with no ASCII letters gets a number of its own."""
    if name.isascii() or re.search("[A-Za-z]", name):
        return _identifier(name)
    return f"model_{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def _identifier(text: str) -> str:
    """All that a name from a graph keeps on its way into C and CMake: lower-case ASCII letters, digits and `_`."""
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:64] or "model"


def _milliseconds(steps: int, signal: Signal) -> float:
    return 1000 * int(steps) / int(signal.rate) if signal.rate else 0.0


def _fields(contract: Contract, source: GeneratedC) -> dict[str, str]:
    name = _model_identifier(contract.name)
    prefix = f"bwe_{name}"
    signals: dict[str, tuple[SignalBuffer, Signal]] = {}
    for side, ports, described in (
        ("input", source.inputs, contract.inputs),
        ("output", source.outputs, contract.outputs),
    ):
        signals |= {f"{side}{index or ''}": (port, described[port.name]) for index, port in enumerate(ports)}

    constants, parameters, buffers, table = [], [], [], []
    for label, (port, signal) in signals.items():
        dtype, size, is_input = port.buffer.dtype, port.buffer.size, port in source.inputs
        facts = {"SIZE": size, "HOP": signal.hop, "RATE": signal.rate or 0} | (
            {} if is_input else {"DELAY": signal.delay}
        )
        constants.append(f"\n/* {label}: {_identifier(port.name)}, {dtype.name} {list(port.shape)} */")
        constants += [f"#define {prefix.upper()}_{label.upper()}_{fact} {int(value)}" for fact, value in facts.items()]
        parameters.append(f"{'const ' if is_input else ''}{c_type(dtype)} *{label}")
        buffers.append(f"static {c_type(dtype)} {label}[{size}];")
        timed = signal.axis is not None
        outermost = timed and math.prod(port.shape[: signal.axis]) == 1
        delay = int(signal.delay) * size // int(signal.hop) if outermost else 0
        table.append(f"    {{{label}, {size}, sizeof *{label}, {delay}, {int(dtype == np.float32)}, {int(timed)}}},")
    return {
        "name": name,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "precision": _identifier(contract.precision),
        "streams": str(int(contract.streams)),
        "weights": _identifier(contract.weights) if contract.weights else "",
        "constants": "\n".join(constants),
        "parameters": ", ".join(parameters),
        "arguments": ", ".join(signals),
        "pointers": ", ".join(f"(void *){label}" for label in signals),
        "buffers": "\n".join(buffers),
        "table": "\n".join(table),
        "inputs": str(len(source.inputs)),
        "signals": str(len(signals)),
        "hop_ms": str(max(_milliseconds(signal.hop, signal) for signal in contract.inputs.values())),
        "delay_ms": str(max(_milliseconds(signal.delay, signal) for signal in contract.outputs.values())),
        "kernels": source.text,
        "alignment": str(ALIGNMENT),
        "bytes": str(source.memory_bytes + ALIGNMENT),
        "state_bytes": str(source.state_bytes),
        "weight_bytes": str(len(source.weights)),
    }


def _weights_text(prefix: str, weights: bytes) -> str:
    """As one string, which compilers read many times faster than a list of numbers."""
    lines = [weights[start : start + _LINE_BYTES].hex(" ") for start in range(0, len(weights), _LINE_BYTES)]
    body = "".join(f'\n" {line}"' for line in lines).replace(" ", "\\x")
    return (
        '#pragma GCC diagnostic ignored "-Woverlength-strings"\n'
        f'__attribute__((aligned({ALIGNMENT}), visibility("hidden")))\n'
        f'const unsigned char {prefix}_weights[] = ""{body};\n'
    )
