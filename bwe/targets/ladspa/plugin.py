"""Building the plugin from generated C, and the PipeWire file that makes it an output."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import onnx

from bwe.contract import Contract
from bwe.export.composition import compose
from bwe.export.origin import Origin
from bwe.runtime.route import Route, ends
from bwe.targets.c.audio import AudioPath
from bwe.targets.c.emit import literal
from bwe.targets.c.exported import check_owner, write_files
from bwe.targets.c.expression import FLOAT
from bwe.targets.c.interface import Interface, identifier, symbol_prefix
from bwe.targets.c.library import link_shared, native_target

_TEMPLATES = Path(__file__).with_name("templates")
_HOST = "a LADSPA plugin"
_CARD_RATES = {44100, 48000}
_MOST_COPIES = 4  # of a model's code, where several of its hops make whole samples at the other rate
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
    variants = [main, *(Interface(other, target, f"_{rate}") for rate, other in _at_other_rates(graph).items())]
    paths = [variant.path for variant in variants if variant.path]
    delays = {int(each.output.rate or 0): each.delay_samples for each in paths}
    library, pipewire = directory / f"{main.prefix}.so", _pipewire_path(directory, origin)
    fields = {
        "includes": "\n".join(f'#include "{variant.prefix}.h"' for variant in variants),
        "variants": " ".join(_variant(variant, main) for variant in variants),
        "rates": " and ".join(map(str, delays)),
        "rate": str(next(iter(delays))),
        "id": str(_FIRST_ID + zlib.crc32(main.prefix.encode()) % (_LAST_ID - _FIRST_ID)),
        "ports": " ".join(_ports(main, path)),
        "library": json.dumps(str(library.absolute()), ensure_ascii=False),
    }
    texts = {"plugin.c": main.fill(_TEMPLATES / "plugin.c", fields)}
    for variant in variants:
        texts |= {f"{variant.prefix}.h": variant.header(), f"{variant.prefix}.c": variant.code()}
        texts[f"{variant.prefix}.weights.c"] = variant.weights()
    binary = link_shared(texts, "-fvisibility=hidden")
    write_files({library: binary, pipewire: main.fill(_TEMPLATES / "pipewire.conf", fields)}, pipewire, origin)
    return Plugin(library, pipewire, delays)


def _at_other_rates(graph: onnx.ModelProto) -> dict[int, onnx.ModelProto]:
    """A model at one of the two rates of sound cards, with resampling to the other, if its hop allows that."""
    contract = Contract.of(graph)
    own, graphs = ends(contract)[0], {}
    for rate in _CARD_RATES - {own.rate} if own.rate in _CARD_RATES else ():
        route = Route.plan([contract], rate, rate, None)
        if route.model_hops()[0] <= _MOST_COPIES * own.hop:
            graphs[rate] = compose([graph], route)
    return graphs


def _variant(variant: Interface, main: Interface) -> str:
    """An entry of plugin.c's VARIANTS. Resampling may reorder the inputs, and the ports are those of `main`."""

    def roles(interface: Interface) -> list[tuple[str, bool | str]]:
        signals = interface.signals.items()
        return [
            ("audio", x == "output") if x in interface.audio else ("control", port.name) for x, (port, _) in signals
        ]

    ports = ", ".join(f"ports[{roles(main).index(role)}]" for role in roles(variant))
    return f"EACH({variant.prefix}, {variant.prefix.upper()}, {ports})"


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
