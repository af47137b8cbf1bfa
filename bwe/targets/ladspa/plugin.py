"""Building the plugin from generated C, and the PipeWire file that makes it an output."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import onnx

from bwe.export.origin import Origin
from bwe.targets.c.audio import AudioPath
from bwe.targets.c.emit import literal
from bwe.targets.c.exported import check_owner, write_files
from bwe.targets.c.expression import FLOAT
from bwe.targets.c.interface import Interface, identifier, symbol_prefix
from bwe.targets.c.library import link_shared, native_target

_TEMPLATES = Path(__file__).with_name("templates")
_HOST = "a LADSPA plugin"
_FIRST_ID, _LAST_ID = 0x10000, 0xFFFFFF  # above those given out to other plugins, and as high as hosts may assume


@dataclass(frozen=True)
class Plugin:
    """What `write_plugin` made. `delays` are in samples, for each rate that it runs at."""

    library: Path
    pipewire: Path
    delays: dict[int, int]

    def describe(self) -> list[str]:
        latencies = ", ".join(f"{1000 * delay / rate:.1f} ms at {rate} Hz" for rate, delay in self.delays.items())
        return [
            f"LADSPA plugin: {self.library}, labelled {self.library.stem} (latency {latencies})",
            f"PipeWire output: {self.pipewire}",
        ]


def check_plugin(graph: onnx.ModelProto, directory: Path, origin: Origin) -> None:
    """Refuse a model that cannot be a plugin, or whose files in `directory` are another's."""
    AudioPath.for_host(graph, _HOST)
    check_owner(_pipewire_path(directory, origin), origin)


def _pipewire_path(directory: Path, origin: Origin) -> Path:
    return directory / f"{symbol_prefix(origin.name)}.pipewire.conf"


def write_plugin(graph: onnx.ModelProto, directory: Path) -> Plugin:
    """Write `bwe_<name>.so`, compiled for this processor, and `bwe_<name>.pipewire.conf`."""
    path, target, origin = AudioPath.for_host(graph, _HOST), native_target(), Origin.of(graph)
    main = Interface(graph, target)
    variants = [main]
    paths = [variant.path for variant in variants if variant.path]
    delays = {int(each.output.rate or 0): each.delay_samples for each in paths}
    library, pipewire = directory / f"{main.prefix}.so", _pipewire_path(directory, origin)
    fields = {
        "includes": "\n".join(f'#include "{variant.prefix}.h"' for variant in variants),
        "variants": " ".join(f"EACH({variant.prefix}, {variant.prefix.upper()})" for variant in variants),
        "rates": " and ".join(map(str, delays)),
        "rate": str(next(iter(delays))),
        "id": str(_FIRST_ID + zlib.crc32(main.prefix.encode()) % (_LAST_ID - _FIRST_ID)),
        "ports": " ".join(_ports(main, path)),
        "port_arguments": ", ".join(f"ports[{port}]" for port in range(len(main.signals))),
        "library": json.dumps(str(library.absolute()), ensure_ascii=False),
    }
    texts = {"plugin.c": main.fill(_TEMPLATES / "plugin.c", fields)}
    for variant in variants:
        texts |= {f"{variant.prefix}.h": variant.header(), f"{variant.prefix}.c": variant.code()}
        texts[f"{variant.prefix}.weights.c"] = variant.weights()
    binary = link_shared(texts, "-fvisibility=hidden")
    write_files({library: binary, pipewire: main.fill(_TEMPLATES / "pipewire.conf", fields)}, pipewire, origin)
    return Plugin(library, pipewire, delays)


def _ports(interface: Interface, path: AudioPath) -> list[str]:
    """Entries of plugin.c's PORTS, in the order of `process`'s parameters."""
    ports = []
    for label, (port, signal) in interface.signals.items():
        if port.name in path.controls:
            low, high = (literal(limit, FLOAT) for limit in path.controls[port.name])
            hints = "BOUNDED | DEFAULT_0" if signal.range else "DEFAULT_0"
            ports.append(f'EACH("{identifier(port.name)}", INPUT | CONTROL, {hints}, {low}, {high})')
        else:
            side = "output" if label == "output" else "input"
            ports.append(f'EACH("{side}", {side.upper()} | AUDIO, 0, 0, 0)')
    return ports
