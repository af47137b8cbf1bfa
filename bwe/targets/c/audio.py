"""Which signals of a step graph are audio, and whether it can take blocks of any length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from bwe.contract import Contract, Signal
from bwe.errors import BweError
from bwe.graph.editable import declared

_ANY_LEVEL = float(np.finfo(np.float32).max)


def _floats(graph: onnx.ModelProto) -> dict[str, int]:
    """The elements in each float32 input and output."""
    types = {value.name: declared(value) for value in (*graph.graph.input, *graph.graph.output)}
    return {name: int(np.prod(shape)) for name, (dtype, shape) in types.items() if dtype == np.float32}


def audio_signals(graph: onnx.ModelProto) -> list[str]:
    """The signals that have a rate, and one float32 a step and stream."""
    contract, sizes = Contract.of(graph), _floats(graph)
    signals = contract.inputs | contract.outputs
    return [
        name
        for name, signal in signals.items()
        if signal.rate and signal.axis is not None and sizes.get(name) == signal.hop * contract.streams
    ]


@dataclass(frozen=True)
class AudioPath:
    """One channel in and one out. Any other input is a control: one float without time, here with its range."""

    input_name: str
    input: Signal
    output: Signal
    controls: dict[str, tuple[float, float]]

    @classmethod
    def find(cls, graph: onnx.ModelProto) -> AudioPath | None:
        contract, sizes, audio = Contract.of(graph), _floats(graph), audio_signals(graph)
        controls = {name: x for name, x in contract.inputs.items() if x.axis is None and sizes.get(name) == 1}
        names = [name for name in (*contract.inputs, *contract.outputs) if name not in controls]
        if contract.streams != 1 or len(contract.outputs) != 1 or len(names) != 2 or names != audio:
            return None
        ranges = {name: signal.range or (-_ANY_LEVEL, _ANY_LEVEL) for name, signal in controls.items()}
        limits = {name: (float(low), float(high)) for name, (low, high) in ranges.items()}
        return cls(names[0], contract.inputs[names[0]], contract.outputs[names[1]], limits)

    @classmethod
    def for_host(cls, graph: onnx.ModelProto, host: str) -> AudioPath:
        """The path of a graph that `host`, which has one rate, can run."""
        name = Contract.of(graph).name
        if not (path := cls.find(graph)):
            raise BweError(
                f"{host} needs one stream of audio in and out, with a rate (--input-rate records one), and no other "
                f"input but controls; {name} has not"
            )
        if path.input.rate != path.output.rate:
            raise BweError(
                f"{host} has one rate, and {name} goes from {path.input.rate} to {path.output.rate} Hz; "
                "export it with --input-rate 48000 --output-rate 48000"
            )
        return path

    @property
    def lag_samples(self) -> int:
        """The output that is due by the last sample of a hop but one, before the first step can run."""
        return (int(self.input.hop) - 1) * int(self.output.hop) // int(self.input.hop)

    @property
    def delay_samples(self) -> int:
        """Of `process`, at the output's rate."""
        return int(self.output.delay) + self.lag_samples
