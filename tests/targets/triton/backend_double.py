"""Triton's side of a model, for tests without the server: the Python backend's module and the direct sequence batcher.

The rules that it enforces are those that `test_server.py` meets in the real one.
"""

import json
import re
import runpy
import sys
from codecs import escape_decode
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

START, END = 1, 2
DTYPES = {"TYPE_FP32": np.float32, "TYPE_INT32": np.int32, "TYPE_INT64": np.int64}
_STRING = rb'"((?:[^"\\\n]|\\.)*)"'


class Tensor:
    def __init__(self, name, array):
        assert isinstance(array, np.ndarray)
        self.name, self.as_numpy = lambda: name, array.copy

    @classmethod
    def from_dlpack(cls, name, array):
        return cls(name, np.from_dlpack(array))


@dataclass
class TritonError:
    message: str
    code: int
    INVALID_ARG = 3


@dataclass
class InferenceResponse:
    output_tensors: list
    error: TritonError | None = None


MODULE = SimpleNamespace(
    Tensor=Tensor,
    TritonError=TritonError,
    InferenceResponse=InferenceResponse,
    TritonModelException=RuntimeError,
    Logger=SimpleNamespace(log_info=print),
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START=START,
)


def read_config(folder):
    """The fields of config.pbtxt that a script reads, as the JSON that it is given."""
    text = (folder / "config.pbtxt").read_bytes()

    def unescaped(string):
        return escape_decode(string)[0].decode()

    def tensors(side):
        pattern = rb"(?m)^%s { name: %s data_type: (\w+) dims: (\[.+\])( optional: true)? }$" % (side, _STRING)
        return [
            {"name": unescaped(name), "data_type": kind.decode(), "dims": json.loads(dims), "optional": bool(optional)}
            for name, kind, dims, optional in re.findall(pattern, text)
        ]

    parameters = re.findall(rb"(?m)^parameters { key: %s value { string_value: %s } }$" % (_STRING, _STRING), text)
    ready = re.search(rb"name: %s control { kind: CONTROL_SEQUENCE_READY" % _STRING, text)[1]
    return {
        "max_batch_size": int(re.search(rb"max_batch_size: (\d+)", text)[1]),
        "input": tensors(b"input"),
        "output": tensors(b"output"),
        "sequence_batching": {"control_input": [{"name": unescaped(ready)}]}
        | ({"direct": {}} if b"direct {}" in text else {}),
        "parameters": {unescaped(key): {"string_value": unescaped(value)} for key, value in parameters},
    }


class Instance:
    """One loaded model."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton_python_backend_utils", MODULE)
        self.config = read_config(folder)
        self.script = runpy.run_path(str(folder / "1" / "model.py"))["TritonPythonModel"]()
        self.script.initialize({"model_config": json.dumps(self.config)})

    def execute(self, slots):
        """From `{slot: (inputs, flags, parameters)}` to each slot's outputs by name, or its error's message."""
        assert max(slots) < self.config["max_batch_size"]
        first = slots[min(slots)][0]
        if others := {slot: request for slot, request in slots.items() if request[0].keys() != first.keys()}:
            return self.execute({slot: slots[slot] for slot in slots.keys() - others}) | self.execute(others)
        # Nothing in an idle slot's request has a meaning.
        idle = {name: np.full_like(x, np.nan if x.dtype.kind == "f" else 99) for name, x in first.items()}, START, {}
        requests = [self._request(*slots.get(slot, idle), slot in slots) for slot in range(max(slots) + 1)]
        responses = self.script.execute(requests)
        assert isinstance(responses, list) and len({*map(id, responses)}) == len(requests)
        assert all(isinstance(response, InferenceResponse) for response in responses)
        return {slot: self._answer(responses[slot]) for slot in slots}

    def _request(self, inputs, flags, parameters, ready):
        self._check(inputs, "input")
        control = {self.config["sequence_batching"]["control_input"][0]["name"]: np.array([[ready]], np.int32)}
        tensors = [Tensor(*item) for item in (inputs | control).items()]
        return SimpleNamespace(inputs=lambda: tensors, flags=lambda: flags, parameters=lambda: json.dumps(parameters))

    def _answer(self, response):
        if response.error:
            return response.error.message
        outputs = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors}
        self._check(outputs, "output")
        return outputs

    def _check(self, arrays, side):
        assert {name: (array.shape, array.dtype) for name, array in arrays.items()} == {
            tensor["name"]: ((1, *tensor["dims"]), DTYPES[tensor["data_type"]])
            for tensor in self.config[side]
            if tensor["name"] in arrays or not tensor["optional"]
        }
