"""Step graphs joined into one, with a resampler wherever two rates differ.

Each model takes its input as late as it comes, so delays add up, and none waits for the start of a frame.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import onnx

from bwe.calibration.conversion import joint_report
from bwe.calibration.layers import unshare_int8_weights
from bwe.contract import METADATA_KEY, PRECISIONS, SIDE_INFO, Contract, Signal, is_state
from bwe.errors import BweError
from bwe.export.resampler import REACH, Polyphase
from bwe.graph.editable import Graph, Node, Shape
from bwe.graph.report import REPORT_KEY, RESAMPLER_SCOPE, Report
from bwe.runtime.ports import check_shapes, main_signal
from bwe.runtime.route import Route, ends
from bwe.store.cache import digest

INPUT, OUTPUT = "audio", "audio_out"
_FLOAT = np.dtype(np.float32)
_REACH_BEFORE_HALVING = 10  # where the next filter takes away the top half of the band, with all that this lets by


@dataclass(frozen=True)
class _Audio:
    """A tensor `[streams, 1, samples]`, and how many seconds it is behind the input."""

    name: str
    rate: int
    delay: Fraction = Fraction(0)


def compose(steps: Sequence[onnx.ModelProto], route: Route) -> onnx.ModelProto:
    """One step graph from those of the route's models. One with a shorter hop than the route's runs several times."""
    parts = [_Part(step) for step in steps]
    for what, found in (
        ("numbers of streams", {part.contract.streams for part in parts}),
        ("ONNX opsets", {part.graph.opset for part in parts}),
    ):
        if len(found) > 1:
            raise BweError(f"these models have different {what}, {sorted(found)}; export them again from the source")
    return _Composer(parts, route).finished(joint_report(steps))


class _Part:
    """One model, which takes one channel of audio."""

    def __init__(self, step: onnx.ModelProto) -> None:
        self.graph, self.contract = Graph.from_proto(step), Contract.of(step)
        for signals, names in ((self.contract.inputs, self.graph.inputs), (self.contract.outputs, self.graph.outputs)):
            check_shapes(signals, {x: self.graph.shape(x) for x in names if not is_state(x)}, self.contract.streams)
        self.input, self.output = main_signal(self.contract.inputs), main_signal(self.contract.outputs)
        self.source, self.result = ends(self.contract)
        audio = {self.input: self.source} | ({self.output: self.result} if self.result.rate else {})
        if len(self.contract.outputs) > 1 or not all(self._is_mono(*pair) for pair in audio.items()):
            raise BweError(f"{self.contract.name} does not turn one channel of audio into one output, so it runs alone")
        for node in self.graph.nodes:
            if "." in node.op or any(isinstance(value, onnx.GraphProto) for value in node.attrs.values()):
                raise BweError(f"{self.contract.name} has a {node.op} node, which cannot be copied, so it runs alone")

    def _is_mono(self, name: str, signal: Signal) -> bool:
        dtype, shape = self.graph.types[name]
        return dtype == _FLOAT and math.prod(shape) == self.contract.streams * signal.hop


class _Composer:
    def __init__(self, parts: list[_Part], route: Route) -> None:
        self.parts, self.route, self.streams = parts, route, parts[0].contract.streams
        self.graph = graph = Graph([INPUT, OUTPUT, *(name for part in parts for name in part.contract.inputs)])
        graph.opset, graph.ir_version = parts[0].graph.opset, max(part.graph.ir_version for part in parts)
        self.inputs: dict[str, Signal] = {}
        self.filter_seconds = Fraction(0)  # how far back the resamplers read, in all
        self._declare(INPUT, Signal(2, route.hop, 0, route.input_rate), _FLOAT, self._shape(route.input_rate))
        for part in parts:
            for name, signal in part.contract.inputs.items():
                if name != part.input:
                    self._declare(name, *self._repeated(part, name, signal))

    def finished(self, metadata: dict[str, str]) -> onnx.ModelProto:
        graph, route, last = self.graph, self.route, self.parts[-1]
        audio = _Audio(INPUT, route.input_rate)
        next_rates = [*(part.source.rate for part in self.parts[1:]), route.output_rate]
        for part, rate in zip(self.parts, next_rates, strict=True):
            audio = self._through(part, audio, rate)
        if rate := route.output_rate:
            name, shape = OUTPUT, self._shape(rate)
            output, graph.types[name] = Signal(2, shape[2], round(audio.delay * rate), rate), (_FLOAT, shape)
        else:
            name = last.output
            output, dtype, shape = self._repeated(last, name, last.result)
            graph.types[name] = dtype, shape
        graph.nodes.append(Node("Identity", [audio.name], [name], name=graph.fresh(f"{name}/output")))
        graph.outputs.insert(0, name)
        graph.metadata = {METADATA_KEY: self._contract({name: output}).to_json(), **self._report(), **metadata}
        unshare_int8_weights(graph)
        graph.prune()
        graph.infer_types()
        return graph.to_proto(typed=True)

    def _shape(self, rate: int) -> Shape:
        return self.streams, 1, int(self.route.seconds * rate)

    def _runs(self, part: _Part) -> int:
        return self._shape(part.source.rate or 0)[2] // part.source.hop

    def _repeated(self, part: _Part, name: str, signal: Signal) -> tuple[Signal, np.dtype, Shape]:
        """One of a model's other signals, for all its runs in a hop."""
        (dtype, shape), runs = part.graph.types[name], self._runs(part)
        shape = tuple(size * runs if axis == signal.axis else size for axis, size in enumerate(shape))
        return replace(signal, hop=signal.hop * runs), dtype, shape

    def _declare(self, name: str, signal: Signal, dtype: np.dtype, shape: Shape) -> None:
        """Add an input. Models share one that they name alike, as they would the added level."""
        if name not in self.inputs:
            self.graph.inputs.append(name)
        elif name == INPUT or (signal, (dtype, shape)) != (self.inputs[name], self.graph.types[name]):
            raise BweError(f"{self.route.name()} would have two different inputs called {name}; rename one")
        self.inputs[name], self.graph.types[name] = signal, (dtype, shape)

    def _through(self, part: _Part, given: _Audio, rate: int | None) -> _Audio:
        """What a model makes of `given`, at `rate`."""
        only_adds = part.contract.only_adds
        halves = only_adds and rate and 2 * rate <= given.rate < (part.source.rate or 0)
        heard = self._resampled(given, part.source.rate or 0, _REACH_BEFORE_HALVING if halves else REACH)
        made = self._inlined(part, heard)
        if not rate:
            return made
        if not (only_adds and given.rate == rate != made.rate):
            return self._resampled(made, rate)
        # Only what the model adds goes through the second filter. The given signal goes round both.
        added = self.graph.add("Sub", made.name, self._delayed(heard, made.delay))
        late = self._resampled(replace(made, name=added), rate)
        return replace(late, name=self.graph.add("Add", self._delayed(given, late.delay), late.name))

    def _resampled(self, audio: _Audio, rate: int, reach: int = REACH) -> _Audio:
        """The filter's delay is rounded up, so that the result is late by whole samples."""
        if audio.rate == rate:
            return audio
        resampler = Polyphase(audio.rate, rate, reach)
        delay = Fraction(math.ceil((audio.delay + resampler.least_delay) * rate), rate)
        self.filter_seconds += delay - audio.delay + Fraction(reach, min(audio.rate, rate))
        self.graph.scope = f"{RESAMPLER_SCOPE}{audio.rate}to{rate}"
        steps = self._shape(audio.rate)[2]
        return _Audio(resampler.append(self.graph, audio.name, self.streams, steps, delay - audio.delay), rate, delay)

    def _delayed(self, audio: _Audio, delay: Fraction) -> str:
        if not (samples := round((delay - audio.delay) * audio.rate)):
            return audio.name
        self.graph.scope, shape = "given", self._shape(audio.rate)
        return self.graph.slice(self.graph.add_history(audio.name, _FLOAT, shape, 2, samples), 2, 0, shape[2])

    def _inlined(self, part: _Part, audio: _Audio) -> _Audio:
        """Copy a model's nodes once for each of its hops. The copies share weights, and pass the state along."""
        graph, own, runs = self.graph, part.graph, self._runs(part)
        graph.scope = scope = graph.fresh(f"model_{self.parts.index(part)}")
        nodes, states = list(own.plain_nodes()), own.states()
        names = {"": ""} | {name: graph.fresh(f"{scope}/{name}") for name in own.constants}
        graph.constants.update({names[name]: array for name, array in own.constants.items()})
        stored = {}
        for old, new in states.items():
            names[old], stored[new] = graph.add_state(*own.types[old])
        results = []
        for run in range(runs):
            for name, signal in part.contract.inputs.items():
                piece, axis = (audio.name, 2) if name == part.input else (name, signal.axis)
                if runs > 1 and axis is not None:
                    piece = graph.slice(piece, axis, run * signal.hop, (run + 1) * signal.hop)
                names[name] = graph.add("Reshape", piece, own.shape(name)) if name == part.input else piece
            for node in nodes:
                inputs = [names[name] for name in node.inputs]
                for name in filter(None, node.outputs):
                    last = run == runs - 1 and name in stored
                    names[name] = stored[name] if last else graph.fresh(f"{scope}/{name}")
                outputs, label = [names[name] for name in node.outputs], graph.fresh(f"{scope}/{node.name or node.op}")
                graph.nodes.append(Node(node.op, inputs, outputs, node.attrs, label))
            results.append(names[part.output])
            names |= {old: names[new] for old, new in states.items()}
        result = results[0] if runs == 1 else graph.add("Concat", *results, axis=part.result.axis)
        if not (rate := part.result.rate):
            return replace(audio, name=result)
        result = graph.add("Reshape", result, self._shape(rate))
        return _Audio(result, rate, audio.delay + Fraction(part.result.delay, rate))

    def _contract(self, outputs: dict[str, Signal]) -> Contract:
        contracts, route = [part.contract for part in self.parts], self.route
        members = [member for contract in route.contracts for member in contract.members or [contract.member()]]
        # Side information is made for one model's weights, and must fit whatever path that model is in.
        coded = [x.weights for x in contracts if SIDE_INFO in x.inputs | x.outputs]
        known = [member.weights or "" for member in members]
        weights = coded[0] if coded else digest(" ".join(known).encode())[:16] if all(known) else None
        return Contract(
            self.inputs,
            outputs,
            route.name() + f"_streams{self.streams}" * (self.streams > 1),
            max((contract.precision for contract in contracts), key=PRECISIONS.index),
            self.streams,
            weights,
            len(contracts) == 1 and contracts[0].only_adds and route.input_rate == route.output_rate,
            members,
        )

    def _report(self) -> dict[str, str]:
        """The worst of the models' self-checks, and their reach with the filters'. None if one was written by hand."""
        if not all(REPORT_KEY in part.graph.metadata for part in self.parts):
            return {}
        reports = [Report.from_json(part.graph.metadata[REPORT_KEY]) for part in self.parts]
        seconds = self.filter_seconds + sum(
            math.inf if report.receptive_steps is None else report.receptive_steps / (part.source.rate or 0)
            for part, report in zip(self.parts, reports, strict=True)
        )
        worst = min(reports, key=lambda report: math.inf if report.snr_db is None else report.snr_db)
        steps = math.ceil(seconds * self.route.input_rate) if math.isfinite(seconds) else None
        notes = [note for report in reports for note in report.notes]
        return {REPORT_KEY: replace(worst, receptive_steps=steps, differing_steps={}, notes=notes).to_json()}
