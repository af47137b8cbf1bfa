"""The C interface around generated kernels, which a CMake project, a plugin and WebAssembly all compile."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from bwe.contract import Contract, Signal
from bwe.runtime.ports import MAX_AUDIO_PEAK
from bwe.targets.c.audio import AudioPath, audio_signals
from bwe.targets.c.batch import generate_tile
from bwe.targets.c.emit import c_type, literal
from bwe.targets.c.expression import FLOAT
from bwe.targets.c.lower import SignalBuffer
from bwe.targets.c.memory import ALIGNMENT
from bwe.targets.c.source import TEMPLATES, generate
from bwe.targets.c.target import Target

_LINE_BYTES = 64


class Interface:
    """One model's C. `fields` fill the `@field@` places of templates, and `signals` are by their names in C."""

    def __init__(self, graph: onnx.ModelProto, target: Target, suffix: str = "") -> None:
        self.contract, self.source = Contract.of(graph), generate(graph, target)
        self.prefix = symbol_prefix(self.contract.name) + suffix
        self.path = AudioPath.find(graph)
        self.signals: dict[str, tuple[SignalBuffer, Signal]] = {}
        for side, ports, described in (
            ("input", self.source.inputs, self.contract.inputs),
            ("output", self.source.outputs, self.contract.outputs),
        ):
            self.signals |= {f"{side}{i or ''}": (port, described[port.name]) for i, port in enumerate(ports)}
        names = audio_signals(graph)
        self.audio = {label: port.buffer.size for label, (port, _) in self.signals.items() if port.name in names}
        buffer_bytes = 4 * (1 + sum(self.audio.values())) if self.audio else 0
        self.memory_bytes = self.source.memory.size + buffer_bytes + ALIGNMENT
        self.fields = self._step_fields()
        self._add_part("int16", self._int16_fields() if self.audio else None)
        self._add_part("process", self._process_fields(self.path) if self.path else None)

    def fill(self, template: Path, fields: Mapping[str, str] = {}) -> str:
        known = {**self.fields, **fields}
        return re.sub(r"@(\w+)@", lambda key: known[key[1]], template.read_text("utf-8"))

    def header(self) -> str:
        return self.fill(TEMPLATES / "interface.h")

    def code(self) -> str:
        return self.fill(TEMPLATES / "model.c")

    def weights(self) -> str:
        return array_text(f"{self.prefix}_weights", self.source.weights)

    def batch_files(self) -> dict[str, str]:
        """The header, code and weights of the call that advances many streams, by their paths in a project."""
        tile = generate_tile(self.source)
        rows = (f"(void *)({label} + slot * {port.buffer.size})" for label, (port, _) in self.signals.items())
        fields = {
            "tile_kernels": tile.text,
            "tile_streams": str(tile.streams),
            "tile_bytes": str(tile.scratch_bytes + ALIGNMENT),
            "rows": ", ".join(rows),
            "left": ", ".join(f"left[{index}]" for index in range(1 + len(self.signals))),
        }
        return {
            f"include/{self.prefix}_batch.h": self.fill(TEMPLATES / "batch.h", fields),
            "batch.c": self.fill(TEMPLATES / "batch.c", fields),
            "batch_weights.c": array_text(f"{self.prefix}_batch_weights", tile.weights),
        }

    def _add_part(self, name: str, fields: Mapping[str, str] | None) -> None:
        """The declarations and the code of calls that only some models have."""
        self.fields |= fields or {}
        for suffix in "hc":
            self.fields[f"{name}_{suffix}"] = "\n" + self.fill(TEMPLATES / f"{name}.{suffix}") if fields else ""

    def _parameters(self, audio_type: str) -> str:
        types = {label: c_type(port.buffer.dtype) for label, (port, _) in self.signals.items()}
        types |= dict.fromkeys(self.audio, audio_type)
        return ", ".join(f"{'const ' * label.startswith('input')}{kind} *{label}" for label, kind in types.items())

    def _step_fields(self) -> dict[str, str]:
        contract, source, prefix = self.contract, self.source, self.prefix
        constants, buffers, table = [], [], []
        for label, (port, signal) in self.signals.items():
            dtype, size = port.buffer.dtype, port.buffer.size
            facts = {"SIZE": size, "HOP": signal.hop, "RATE": signal.rate or 0}
            facts |= {} if port in source.inputs else {"DELAY": signal.delay}
            limits = ", from {:g} to {:g}".format(*map(float, signal.range)) if signal.range else ""
            constants.append(f"\n/* {label}: {identifier(port.name)}, {dtype.name} {list(port.shape)}{limits} */")
            constants += [f"#define {f'{prefix}_{label}'.upper()}_{fact} {int(value)}" for fact, value in facts.items()]
            buffers.append(f"static {c_type(dtype)} {label}[{size}];")
            timed = signal.axis is not None
            outermost = timed and math.prod(port.shape[: signal.axis]) == 1
            delay = int(signal.delay) * size // int(signal.hop) if outermost else 0
            table.append(
                f"    {{{label}, {size}, sizeof *{label}, {delay}, {int(dtype == np.float32)}, {int(timed)}}},"
            )
        return {
            "name": prefix.removeprefix("bwe_"),
            "prefix": prefix,
            "PREFIX": prefix.upper(),
            "precision": identifier(contract.precision),
            "streams": str(int(contract.streams)),
            "weights": identifier(contract.weights) if contract.weights else "",
            "constants": "\n".join(constants),
            "parameters": self._parameters("float"),
            "arguments": ", ".join(self.signals),
            "pointers": ", ".join(f"(void *){label}" for label in self.signals),
            "buffers": "\n".join(buffers),
            "table": "\n".join(table),
            "inputs": str(len(source.inputs)),
            "signals": str(len(self.signals)),
            "hop_ms": str(max(_milliseconds(signal.hop, signal) for signal in contract.inputs.values())),
            "delay_ms": str(max(_milliseconds(signal.delay, signal) for signal in contract.outputs.values())),
            "kernels": source.text,
            "alignment": str(ALIGNMENT),
            "bytes": str(self.memory_bytes),
            "state_bytes": str(source.memory.state_bytes),
            "buffers_start": str(source.memory.size),
            "buffers_bytes": str(self.memory_bytes - source.memory.size - ALIGNMENT),
            "weight_bytes": str(len(source.weights)),
        }

    def _int16_fields(self) -> dict[str, str]:
        arguments = ", ".join(f"hop->{label}" if label in self.audio else label for label in self.signals)
        inputs = {label: size for label, size in self.audio.items() if label.startswith("input")}
        lines = [f"from_int16({label}, hop->{label}, {size});" for label, size in inputs.items()]
        lines.append(f"{self.prefix}_step(stream, {arguments});")
        lines += [f"to_int16(hop->{x}, {x}, {size});" for x, size in self.audio.items() if x not in inputs]
        return {
            "int16_parameters": self._parameters("int16_t"),
            "hop_members": ", ".join(f"{label}[{size}]" for label, size in self.audio.items()),
            "int16_step": "\n  ".join(lines),
        }

    def _process_fields(self, path: AudioPath) -> dict[str, str]:
        arguments = []
        for label, (port, _) in self.signals.items():
            limits = ", ".join(literal(limit, FLOAT) for limit in path.controls.get(port.name, ()))
            arguments.append(f"&(float){{control({label}, {limits})}}" if limits else f"hop->{label}")
        return {
            "audio": next(iter(self.audio)),
            "input_hop": str(int(path.input.hop)),
            "output_hop": str(int(path.output.hop)),
            "lag": str(path.lag_samples),
            "process_delay": str(path.delay_samples),
            "peak": literal(MAX_AUDIO_PEAK, FLOAT),
            "any_parameters": self._parameters("void"),
            "process_arguments": ", ".join(arguments),
        }


def symbol_prefix(name: str) -> str:
    """What a model's symbols and files start with. A name with no ASCII letters gets a number of its own."""
    if name.isascii() or re.search("[A-Za-z]", name):
        return f"bwe_{identifier(name)}"
    return f"bwe_model_{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def identifier(text: str) -> str:
    """All that a name from a graph keeps on its way into C and CMake: lower-case ASCII letters, digits and `_`."""
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:64] or "model"


def _milliseconds(steps: int, signal: Signal) -> float:
    return 1000 * int(steps) / int(signal.rate) if signal.rate else 0.0


def array_text(name: str, content: bytes) -> str:
    """Bytes as one string, which compilers read many times faster than a list of numbers."""
    lines = [content[start : start + _LINE_BYTES].hex(" ") for start in range(0, len(content), _LINE_BYTES)]
    body = "".join(f'\n" {line}"' for line in lines).replace(" ", "\\x")
    return (
        '#pragma GCC diagnostic ignored "-Woverlength-strings"\n'
        f'__attribute__((aligned({ALIGNMENT}), visibility("hidden")))\n'
        f'const unsigned char {name}[] = ""{body};\n'
    )
