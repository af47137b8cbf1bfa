"""A step graph as a model of a Triton repository: a configuration, the graph, and the script that drives it.

Triton's sequence batcher gives each call a slot for as long as it lasts. The state stays in our batch, because the
Python backend accepts a configuration with Triton's own implicit state and then never updates it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.text_encoding import CEscape

from bwe.contract import METADATA_KEY, Contract, Signal
from bwe.errors import BweError
from bwe.export import origin
from bwe.export.reading import read_model
from bwe.graph.editable import declared
from bwe.graph.report import is_step_graph
from bwe.runtime.batch import MAX_STREAMS
from bwe.store import sources
from bwe.store.files import replacing

DEFAULT_SLOTS = 64
IDLE_SECONDS = 5  # outlasts a stall of the network, which Triton's own single second does not

_MARK = "# Written by bwe-export, which replaces this file on every export.\n"
_CONFIG, _SCRIPT, _GRAPH = Path("config.pbtxt"), Path("1/model.py"), Path("1/step.onnx")
_TEMPLATE = Path(__file__).with_name("templates") / "model.py"


@dataclass(frozen=True)
class Served:
    """What `write_repository` made. Clients know the model by the name of its `folder`."""

    folder: Path
    slots: int

    def describe(self) -> list[str]:
        return [f"Triton model {self.folder.name}, for {self.slots} calls at once: {self.folder / _CONFIG}"]


def graph_streams(models: Sequence[str], backend: str, slots: int | None) -> int:
    """The streams to export `models` with. Generated C batches a graph of one, and the other backends one of all.

    A step graph keeps its own.
    """
    wanted = _checked(DEFAULT_SLOTS if slots is None else slots)
    for graph in (read_model(model) for model in models if not sources.find(model)):
        if is_step_graph(graph):
            own = Contract.of(graph).streams
            return (slots or own) if own > 1 else 1  # the export refuses any other number than its own
    return 1 if backend in ("auto", "native") else wanted


def check_repository(graph: onnx.ModelProto, directory: Path, source: origin.Origin) -> None:
    """Refuse to write a model whose folder in `directory` holds another, or files of somebody else's."""
    folder = _folder(directory, source.name)
    for path in (folder / _CONFIG, folder / _SCRIPT):
        if path.exists() and not path.read_bytes().startswith(_MARK.encode()):
            raise BweError(
                f"{path} was not written by bwe-export, and would be replaced; choose another folder with -o"
            )
    origin.check_files(source, folder / _GRAPH)


def write_repository(
    graph: onnx.ModelProto, directory: Path, backend: str = "auto", slots: int | None = None
) -> Served:
    """Write the model into the repository `directory`, beside any others. The server loads it on `backend`."""
    contract = Contract.of(graph)
    if contract.streams > 1 and slots not in (None, contract.streams):
        raise BweError(f"{contract.name} was exported for {contract.streams} streams, not {slots}")
    if slots is None:
        slots = contract.streams if contract.streams > 1 else DEFAULT_SLOTS
    check_repository(graph, directory, origin.Origin.of(graph))
    folder = _folder(directory, contract.name)
    contents = {
        _GRAPH: graph.SerializeToString(),
        _SCRIPT: _MARK.encode() + _TEMPLATE.read_bytes(),
        _CONFIG: (_MARK + _configuration(graph, backend, _checked(slots))).encode(),
    }
    (folder / _GRAPH).parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        with replacing(folder / path) as scratch:
            scratch.write_bytes(content)
    return Served(folder, slots)


def _checked(slots: int) -> int:
    if not 1 <= slots <= MAX_STREAMS:
        raise BweError(f"a Triton model holds from 1 to {MAX_STREAMS} calls an instance, not {slots}")
    return slots


def _folder(directory: Path, name: str) -> Path:
    """Triton puts this name in URLs and in the shell command that starts the script."""
    return directory / ("_".join(re.findall("[A-Za-z0-9_-]+", name)) or "model")


def _configuration(graph: onnx.ModelProto, backend: str, slots: int) -> str:
    contract = Contract.of(graph)
    values = {value.name: value for value in (*graph.graph.input, *graph.graph.output)}
    tensors = [
        _tensor(side, values[name], signal, contract.streams)
        for side, signals in (("input", contract.inputs), ("output", contract.outputs))
        for name, signal in signals.items()
    ]
    parameters = [
        f"parameters {{ key: {_quoted(key)} value {{ string_value: {_quoted(value)} }} }}"
        for key, value in {"bwe.backend": backend, METADATA_KEY: contract.to_json()}.items()
    ]
    lines = [
        'backend: "python"',
        f"max_batch_size: {slots}",
        *tensors,
        "sequence_batching {",
        f"  max_sequence_idle_microseconds: {IDLE_SECONDS * 1_000_000}",
        "  direct {}",
        '  control_input { name: "bwe.ready" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }',
        "}",
        "instance_group { count: 1 kind: KIND_CPU }",  # also on TensorRT, as the script takes host arrays
        *parameters,
    ]
    return "\n".join(lines) + "\n"


def _tensor(side: str, value: onnx.ValueInfoProto, signal: Signal, streams: int) -> str:
    """Triton leaves out the batch axis, which is a signal's first where that counts the streams."""
    dtype, shape = declared(value)
    dims = list(shape[1:] if shape[:1] == (streams,) else shape) or [1]
    data_type = "TYPE_" + dtype.name.upper().replace("FLOAT", "FP")
    optional = " optional: true" if side == "input" and signal.axis is None else ""
    return f"{side} {{ name: {_quoted(value.name)} data_type: {data_type} dims: {dims}{optional} }}"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
