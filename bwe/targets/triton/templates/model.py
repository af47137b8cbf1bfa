"""Drives the step graph beside this file for Triton's Python backend. It needs bwe-edge, and only its public API."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import bwe


class TritonPythonModel:
    """One batch, whose slots are the sequence batcher's.

    With the direct strategy, a request's place in the list is its slot, and an idle slot gets a request that is marked
    as not ready. Triton does not tell of a call that times out, so a slot is reset when the next one starts in it.
    """

    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        config = json.loads(args["model_config"])
        if "direct" not in config.get("sequence_batching", {}):
            raise triton.TritonModelException("calls keep their slots only with sequence_batching { direct {} }")
        backend = config["parameters"]["bwe.backend"]["string_value"]
        self.model = bwe.load(Path(__file__).with_name("step.onnx"), backend=backend)
        self.batch = self.model.batch(config["max_batch_size"])
        self.inputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in self.batch.hop_types().items()}
        # Of each input that a request may leave out, the last value that its call was not refused.
        self.controls = {
            tensor["name"]: self.inputs[tensor["name"]].copy() for tensor in config["input"] if tensor.get("optional")
        }
        self.output_dims = {tensor["name"]: [int(size) for size in tensor["dims"]] for tensor in config["output"]}
        triton.Logger.log_info(f"{self.model}, for {self.batch.size} calls")

    def execute(self, requests: list[Any]) -> list[Any]:
        ready, responses = [], {}
        for slot, request in enumerate(requests):
            tensors = {tensor.name(): tensor for tensor in request.inputs()}
            if not tensors["bwe.ready"].as_numpy().item():
                responses[slot] = triton.InferenceResponse([])
                continue
            if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.batch.reset(slot)
                for values in self.controls.values():
                    values[slot] = 0
            try:
                for name, rows in self.inputs.items():
                    given = tensors[name].as_numpy() if name in tensors else self._control(name, slot, request)
                    rows[slot] = given.reshape(rows.shape[1:])
                ready.append(slot)
            except bwe.BweError as error:
                responses[slot] = _refusal(error)
        responses |= self._step(ready)
        return [responses[slot] for slot in range(len(requests))]

    def _control(self, name: str, slot: int, request: Any) -> np.ndarray:
        """The request's parameter of this name, or the call's last value.

        Triton batches only requests that have the same inputs, so a parameter is how one call changes a control
        without waiting for the others to pause.
        """
        last, parameters = self.controls[name][slot], json.loads(request.parameters())
        if name not in parameters:
            return last
        value = parameters[name]
        if not isinstance(value, int | float) or (
            last.dtype.kind != "f" and np.array(value).astype(last.dtype) != value
        ):
            raise bwe.BweError(f"the parameter {name} must be a number that {last.dtype} holds, not {value!r}")
        return np.full_like(last, value)

    def _step(self, slots: list[int]) -> dict[int, Any]:
        """Advance these slots, and return their responses. Bad input fails its own request and no other."""
        active = np.zeros(self.batch.size, bool)
        active[slots] = True
        try:
            result = self.batch.step(self.inputs, active)
        except bwe.BweError as error:
            if len(slots) > 1:  # a refused step has changed no slot, so each half can be tried alone
                return self._step(slots[: len(slots) // 2]) | self._step(slots[len(slots) // 2 :])
            return {slot: _refusal(error) for slot in slots}
        for name, values in self.controls.items():
            values[active] = self.inputs[name][active]
        outputs = {
            name: (result[name] if isinstance(result, dict) else result).reshape(len(active), 1, *dims)
            for name, dims in self.output_dims.items()
        }
        return {
            slot: triton.InferenceResponse([triton.Tensor(name, rows[slot]) for name, rows in outputs.items()])
            for slot in slots
        }

    def finalize(self) -> None:
        self.model.close()


def _check_numpy() -> None:
    """Under NumPy 2, a Triton built for NumPy 1 silently repeats a tensor's first value, and sends empty answers."""
    probe = np.arange(2, dtype=np.float32)
    if not np.__version__.startswith("1.") and (triton.Tensor.from_dlpack("probe", probe).as_numpy() != probe).any():
        raise triton.TritonModelException(f"this Triton loses data with NumPy {np.__version__}; pip install 'numpy<2'")


def _refusal(error: bwe.BweError) -> Any:
    return triton.InferenceResponse([], triton.TritonError(str(error), triton.TritonError.INVALID_ARG))
