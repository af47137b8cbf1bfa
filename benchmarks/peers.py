"""Other runtimes, each driving a step graph on one thread in its own fastest ordinary way.

Each function takes the graph's path and returns a call that advances one hop: signals by name in, outputs in order out.
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bwe.contract import Contract, state_pairs
from bwe.graph.editable import declared
from bwe.runtime.native import compiler_command
from bwe.runtime.onnx import inference_session
from bwe.store import sources

Signals = dict[str, np.ndarray]
Step = Callable[[Signals], list[np.ndarray]]


class Layout:
    """A step graph's inputs and outputs as zeros, in the graph's order, and which output feeds which input."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path)
        self.inputs, self.outputs = (
            {value.name: np.zeros(*declared(value)[::-1]) for value in values}
            for values in (model.graph.input, model.graph.output)
        )
        self.states = state_pairs(self.inputs)
        self.signals = list(Contract.of(model).outputs)
        position = list(self.outputs).index
        self.state_positions = {name: position(output) for name, output in self.states.items()}
        self.signal_positions = [position(name) for name in self.signals]


def onnx_runtime(path: Path) -> Step:
    """The `session.run` loop that people write."""
    layout, session = Layout(path), inference_session(path)
    feed, names = dict(layout.inputs), list(layout.outputs)

    def step(signals: Signals) -> list[np.ndarray]:
        feed.update(signals)
        results = session.run(names, feed)
        for name, position in layout.state_positions.items():
            feed[name] = results[position]
        return [results[position] for position in layout.signal_positions]

    return step


def onnx_runtime_int8(path: Path) -> Step:
    """ONNX Runtime's own dynamic quantisation of the matrix products."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantised = path.with_suffix(".dynamic.onnx")
    quantize_dynamic(path, quantised, op_types_to_quantize=["MatMul", "Gemm"], weight_type=QuantType.QInt8)
    return onnx_runtime(quantised)


def openvino(path: Path, precision: str = "f32") -> Step:
    """A stateful model, so that the caches stay inside the runtime."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # it sends telemetry when imported
    import openvino as ov
    from openvino._offline_transformations import apply_make_stateful_transformation

    layout, core = Layout(path), ov.Core()
    model = core.read_model(path)
    apply_make_stateful_transformation(model, layout.states)
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    inputs = {name: request.get_tensor(name).data for name in layout.inputs if name not in layout.states}
    outputs = [request.get_tensor(name) for name in layout.signals]

    def step(signals: Signals) -> list[np.ndarray]:
        for name, array in signals.items():
            inputs[name][...] = array
        request.infer(share_outputs=True)
        return [output.data.copy() for output in outputs]

    return step


def tract(path: Path) -> Step:
    import tract

    layout = Layout(path)
    state = tract.onnx().load(str(path)).into_model().into_runnable().spawn_state()
    feed = dict(layout.inputs)

    def step(signals: Signals) -> list[np.ndarray]:
        feed.update(signals)
        results = state.run(list(feed.values()))
        for name, position in layout.state_positions.items():
            feed[name] = results[position]
        return [results[position].to_numpy() for position in layout.signal_positions]

    return step


def emx_onnx_cgen(path: Path) -> Step:
    """Its C, with temporaries on the stack, built for this processor with fast maths, on two sets of state."""
    source, library = path.with_suffix(".emx.c"), path.with_suffix(".emx.so")
    options = ["--model-name", "peer", "--large-temp-threshold", "0", "--large-weight-threshold", "1"]
    generate = [str(Path(sys.executable).with_name("emx-onnx-cgen")), "compile", *options, str(path), str(source)]
    compiler = [*compiler_command(), "-O3", "-fPIC"]
    # Linking with fast maths would change the floating-point mode of this whole process.
    translate = [*compiler, "-ffast-math", "-c", str(source), "-o", f"{library}.o"]
    for command in (generate, translate, [*compiler, "-shared", f"{library}.o", "-o", str(library), "-lm"]):
        subprocess.run(command, check=True, capture_output=True, timeout=300)
    code = ctypes.CDLL(str(library))
    code.peer_load(bytes(path.with_name("peer.bin")))

    layout = Layout(path)
    swapped_inputs = layout.inputs | {name: layout.outputs[output] for name, output in layout.states.items()}
    swapped_outputs = layout.outputs | {output: layout.inputs[name] for name, output in layout.states.items()}
    calls = [
        partial(code.peer, *(ctypes.c_void_p(array.ctypes.data) for array in (*inputs.values(), *outputs.values())))
        for inputs, outputs in ((layout.inputs, layout.outputs), (swapped_inputs, swapped_outputs))
    ]

    def step(signals: Signals) -> list[np.ndarray]:
        for name, array in signals.items():
            layout.inputs[name][...] = array
        calls[0]()
        calls.reverse()
        return [layout.outputs[name].copy() for name in layout.signals]

    return step


def eager_pytorch(source: sources.ModelSource) -> Step:
    """The offline module on a single hop. It has no state, so this is its cost only: the output lacks all history."""
    import torch

    from bwe.models import load_network

    torch.set_num_threads(1)
    graphs = load_network(source.checkpoint).eval().graphs()
    run = (graphs[source.variant] if source.variant else next(iter(graphs.values()))).run

    @torch.inference_mode()
    def step(signals: Signals) -> list[np.ndarray]:
        return [run(*map(torch.from_numpy, signals.values())).numpy()]

    return step
