"""A GPU for tests: the stand-ins for CUDA and for both kinds of TensorRT, put in place of the real modules."""

import struct
import sys
from types import SimpleNamespace

import numpy as np

from bwe.contract import METADATA_KEY, Contract
from bwe.graph.report import metadata
from tests.runtime import tensorrt_double
from tests.runtime.cuda_double import Driver


def remove_gpu(monkeypatch):
    """Make the bindings behave as they do on a machine with no driver, even where there is one."""

    def no_library(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace(cuInit=no_library))


class Gpu:
    """`rtx` says whose plans `plan` makes; `tensorrt` is release 10.3. Both build with the real RTX builder."""

    def __init__(self, monkeypatch, integrated=False, rtx=False):
        self.driver, self.rtx = Driver(integrated), rtx
        self.plans = {}  # for each, the graph that the parser was given, and whether it requires user allocation
        self.impostors = {}
        self.rejects_plans = self.refuses_capture = self.refuses_enqueue = self.sums_in_fp16 = False
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self.driver.module())
        for name in ("tensorrt_rtx", "tensorrt"):
            monkeypatch.setitem(sys.modules, name, tensorrt_double.module(self, name))

    def plan(self, model, behaves_like=None):
        """Bytes that stand for a plan of `model`. With `behaves_like`, every plan of it computes that instead."""
        if behaves_like:
            self.impostors[Contract.of(model).to_json()] = behaves_like
        header = struct.pack("<4s12xQB39x", b"vtrt", 64, 1) if self.rtx else b"ftrt" + bytes(60)
        plan = header + metadata(model)[METADATA_KEY].encode() + b"\x01\x80"
        self.plans[plan] = model, False
        return plan

    def array(self, values, stream=None, **interface):
        """Another library's device array, filled by work that is still queued on `stream` (or the default one)."""
        address = int(self.driver.cuMemAlloc(values.nbytes)[1])
        content = self.driver.device_memory[address].view(values.dtype).reshape(values.shape)
        self.driver.submit(stream or 0, lambda: np.copyto(content, values))
        fields = {"shape": values.shape, "typestr": values.dtype.str, "data": (address, False), "version": 2}
        return SimpleNamespace(__cuda_array_interface__=fields | interface, content=content)
