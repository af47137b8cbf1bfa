"""The ONNX Runtime backend: one thread, and every buffer bound once."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from bwe.contract import IN_PLACE_KEY, METADATA_KEY, TAILS_KEY, Contract, next_state, state_pairs
from bwe.errors import BweError


def inference_session(graph: bytes | str | Path, skip: Sequence[str] = (), **settings: object) -> ort.InferenceSession:
    """A quiet CPU session that starts no threads, so that an idle stream costs nothing.

    `skip` names optimisers, and `settings` are attributes of `SessionOptions`.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or INT8 sums saturate on x86 without VNNI.
    for setting, value in settings.items():
        setattr(options, setting, value)
    try:
        return ort.InferenceSession(
            graph, options, ["CPUExecutionProvider"], enable_fallback=False, disabled_optimizers=skip
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        name = "the graph" if isinstance(graph, bytes) else graph
        raise BweError(f"ONNX Runtime cannot load {name}: {str(error).strip()}") from error


class OnnxBackend:
    """A step graph, given as bytes or a path, loaded in ONNX Runtime."""

    name = "onnx"

    def __init__(self, graph: bytes | str | Path) -> None:
        # These optimisers would undo a tuned graph's layout, and pooling small tensors costs more than it saves.
        skip = ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
        self._runtime = inference_session(graph, skip, enable_mem_reuse=False, enable_cpu_mem_arena=False)
        metadata = self._runtime.get_modelmeta().custom_metadata_map
        self.contract = Contract.from_metadata(metadata, "this" if isinstance(graph, bytes) else str(graph))
        self._in_place, self._tails = (json.loads(metadata.get(key, "[]")) for key in (IN_PLACE_KEY, TAILS_KEY))

    def session(self) -> OnnxSession:
        return OnnxSession(self._runtime, self.contract, self._in_place, self._tails)

    def close(self) -> None:
        self._runtime = None


class OnnxSession:
    """One caller's state, held twice: a hop reads one copy and writes the other, so that no cache is copied back."""

    def __init__(
        self, runtime: ort.InferenceSession, contract: Contract, in_place: Sequence[str], tails: Sequence[str]
    ) -> None:
        self._run = runtime.run_with_iobinding
        arguments = {argument.name: argument for argument in (*runtime.get_inputs(), *runtime.get_outputs())}
        states = state_pairs(arguments)

        def read(key: str, written: np.ndarray) -> np.ndarray:
            shape = arguments[key].shape
            return (written.ravel()[-math.prod(shape) :] if states[key] in tails else written).reshape(shape)

        try:
            self.inputs = {name: zeros_for(arguments[name]) for name in contract.inputs}
            self.outputs = {name: zeros_for(arguments[name]) for name in contract.outputs}
            first = {key: zeros_for(arguments[states[key]]) for key in states}
            second = {key: array if states[key] in in_place else array.copy() for key, array in first.items()}
            self._state, self._spare = ({key: read(key, copy[key]) for key in states} for copy in (first, second))
        except (KeyError, TypeError, ValueError) as error:
            raise BweError(f"the graph does not match its {METADATA_KEY} metadata; export it again") from error
        self._binding = self._bind(runtime, self._state, second)
        self._next_binding = self._bind(runtime, self._spare, first)

    def _bind(
        self, runtime: ort.InferenceSession, old: dict[str, np.ndarray], new: dict[str, np.ndarray]
    ) -> ort.IOBinding:
        binding = runtime.io_binding()
        for bind, arrays in (
            (binding.bind_input, self.inputs | old),
            (binding.bind_output, self.outputs | {next_state(key): array for key, array in new.items()}),
        ):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return binding

    def step(self) -> None:
        self._run(self._binding)
        self._binding, self._next_binding = self._next_binding, self._binding
        self._state, self._spare = self._spare, self._state

    def step_slots(self, active: np.ndarray) -> None:
        self.step()
        idle = np.flatnonzero(~active)
        if len(idle):
            for key, array in self._state.items():
                array[idle] = self._spare[key][idle]

    def reset(self) -> None:
        for array in self._state.values():
            array.fill(0)

    def reset_slot(self, slot: int) -> None:
        for array in self._state.values():
            array[slot] = 0


def zeros_for(argument: ort.NodeArg) -> np.ndarray:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    return np.zeros(argument.shape, "float32" if element == "float" else element)
