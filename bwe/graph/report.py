"""What a step graph says about itself: its contract, and what its export found out."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field

import onnx

from bwe.contract import METADATA_KEY, Contract, Signal, is_state
from bwe.errors import BweError
from bwe.graph.editable import declared

REPORT_KEY = "bwe.export"
RESAMPLER_SCOPE = "bwe.resample_"  # in the name of each node of a composed graph's filters
ROUNDED_MARK = "/rounded"  # in the name of float weights that are 8-bit codes times a scale for each output
_NAMED_CACHES = 8
_DAMAGED = f"the graph's {REPORT_KEY} metadata is damaged; export it again"


@dataclass(frozen=True)
class Report:
    """The JSON in a step graph's `bwe.export` metadata entry.

    `receptive_steps` counts steps of the first time input, and is None behind a recurrence. An SNR of None means no
    difference at all. `window_snr_db` compares the cut attention with the graph as it was given. `differing_steps`
    counts each output's first steps that are not the offline graph's, and `notes` say what the export assumed.
    """

    receptive_steps: int | None
    checked_hops: int
    snr_db: float | None
    attention_window: int | None = None
    window_snr_db: float | None = None
    differing_steps: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    caches: dict[str, str] = field(default_factory=dict)  # of an adopted graph: each one's output, by its input
    version: int = 1

    def to_json(self) -> str:
        entries = {key: value for key, value in asdict(self).items() if value not in ([], {})}
        return json.dumps(entries, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Report:
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError) as error:
            raise BweError(_DAMAGED) from error


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def is_step_graph(model: onnx.ModelProto) -> bool:
    return METADATA_KEY in metadata(model)


def _steps(count: int, signal: Signal) -> str:
    return f"{count} step{'s' * (count != 1)}" + (f" ({1000 * count / signal.rate:.4g} ms)" if signal.rate else "")


def _agreement(snr_db: float | None) -> str:
    return "no difference" if snr_db is None else f"{snr_db:.1f} dB SNR"


def _caches(caches: dict[str, str]) -> str:
    pairs = [f"{old}={new}" for old, new in dict(caches).items()]
    return f"caches: {', '.join(pairs[:_NAMED_CACHES])}" + f" and {len(pairs) - _NAMED_CACHES} more" * (
        len(pairs) > _NAMED_CACHES
    )


def describe(model: onnx.ModelProto) -> list[str]:
    """Lines that give the hop, the delay, the receptive field, the size of the state and the result of the check."""
    contract = Contract.of(model)
    inputs, outputs = (
        {name: signal for name, signal in side.items() if signal.axis is not None}
        for side in (contract.inputs, contract.outputs)
    )
    states = [declared(value) for value in model.graph.input if is_state(value.name)]
    size = sum(math.prod(shape) * dtype.itemsize for dtype, shape in states)
    hops = ", ".join(f"{_steps(signal.hop, signal)} of {name!r}" for name, signal in inputs.items())
    delays = ", ".join(f"{_steps(signal.delay, signal)} of {name!r}" for name, signal in outputs.items())
    lines = [f"hop: {hops}", f"delay: {delays}", f"state: {size:,} bytes in {len(states)} tensors"]
    if REPORT_KEY not in metadata(model):
        return lines
    try:
        report = Report.from_json(metadata(model)[REPORT_KEY])
        reach = report.receptive_steps
        extent = "unbounded (recurrent)" if reach is None else _steps(reach, next(iter(inputs.values())))
        lines.insert(2, _caches(report.caches) if report.caches else f"receptive field: {extent}")
        reference = "the original" if report.caches else "offline"
        lines.append(f"streamed against {reference}: {_agreement(report.snr_db)} over {report.checked_hops} hops")
        if report.attention_window:
            error = _agreement(report.window_snr_db)
            lines.append(f"error from the attention window of {report.attention_window}, on noise: {error}")
        lines += [f"note: {note}" for note in report.notes]
    except (ValueError, TypeError, StopIteration) as error:
        raise BweError(_DAMAGED) from error
    return lines
