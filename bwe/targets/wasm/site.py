"""The files that a web server or Node.js needs to run a model."""

from __future__ import annotations

import html
import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import onnx

from bwe.audio import SAMPLE
from bwe.export.origin import Origin
from bwe.targets.c.exported import check_owner, write_files
from bwe.targets.c.interface import Interface, symbol_prefix
from bwe.targets.c.target import WASM
from bwe.targets.wasm.binary import TEMPLATES, build_binary, compiler
from bwe.targets.wasm.fading import zero_faded_state

_PAGE_SAMPLE = "bwe-sample.wav"


@dataclass(frozen=True)
class Site:
    """What `write_site` made. Only a model with one rate for its audio has a `page`, and a worklet."""

    binary: Path
    module: Path
    page: Path | None

    def describe(self) -> list[str]:
        made = f"WebAssembly: {self.binary} ({self.binary.stat().st_size / 1000:.0f} kB), and its module {self.module}"
        if not self.page:
            return [made, "no worklet or page: they need audio in and out at one rate (--input-rate, --output-rate)"]
        serve = f"python -m http.server -b 127.0.0.1 -d {shlex.quote(str(self.page.parent))}"
        return [made, f"page: {self.page}; to try it, run `{serve}` and open http://127.0.0.1:8000"]


def check_site(graph: onnx.ModelProto, directory: Path, origin: Origin) -> None:
    """Refuse if there is no compiler, or if the model's files in `directory` are another's."""
    compiler()
    check_owner(directory / f"{symbol_prefix(origin.name)}.js", origin)


def write_site(graph: onnx.ModelProto, directory: Path) -> Site:
    """Write `bwe_<name>.wasm` and `.js`, and for audio at one rate `bwe_<name>.worklet.js` and `index.html`."""
    interface = Interface(zero_faded_state(graph), WASM)
    binary, module = (directory / f"{interface.prefix}.{suffix}" for suffix in ("wasm", "js"))
    files: dict[Path, str | bytes] = {binary: build_binary(interface)}
    files[module] = interface.fill(TEMPLATES / "module.js", {"info": _info(interface)})
    page = None
    if interface.path and interface.path.input.rate == interface.path.output.rate:
        page = directory / "index.html"
        parts = {part: interface.fill(TEMPLATES / f"page.{part}") for part in ("css", "js")}
        parts["js"] = interface.fill(TEMPLATES / "spectrogram.js") + parts["js"]
        facts = {"title": html.escape(interface.contract.name), "kilobytes": f"{len(files[binary]) / 1000:.0f}"}
        files[page] = interface.fill(TEMPLATES / "page.html", parts | facts | {"sample": _PAGE_SAMPLE})
        files[directory / f"{interface.prefix}.worklet.js"] = interface.fill(TEMPLATES / "worklet.js")
        files[directory / _PAGE_SAMPLE] = SAMPLE.read_bytes()
    write_files(files, module, Origin.of(graph))
    return Site(binary, module, page)


def _info(interface: Interface) -> str:
    """The module's `info`, as JSON."""
    signals = [
        {"name": port.name, "type": port.buffer.dtype.name, "size": port.buffer.size, "shape": port.shape}
        | {fact: getattr(signal, fact) for fact in ("hop", "delay", "rate", "range")}
        for port, signal in interface.signals.values()
    ]
    count, path = len(interface.source.inputs), interface.path
    info = {"name": interface.contract.name, "precision": interface.contract.precision}
    audio = path and {
        "input": path.input_name,
        "inputRate": path.input.rate,
        "outputRate": path.output.rate,
        "hopSamples": path.input.hop,
        "delaySamples": path.delay_samples,
        "controls": [{"name": name, "min": low, "max": high} for name, (low, high) in path.controls.items()],
    }
    return json.dumps(info | {"inputs": signals[:count], "outputs": signals[count:], "audio": audio})
