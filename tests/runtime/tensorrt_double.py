"""A strict stand-in for TensorRT 10.3 and TensorRT for RTX, whose engines run graphs at the bound addresses.

The rules are those in the real library's messages and docstrings, and in its samples. What the library reports, this
logs and refuses in the same way; what it leaves undefined fails the test.
"""

import itertools
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as real

from bwe.calibration.graphs import as_float32
from bwe.calibration.sums import with_fp16_sums
from bwe.contract import Contract
from bwe.graph.sessions import literal_session
from tests.runtime import old_parser

ERROR = real.ILogger.Severity.ERROR
STRATEGY = real.ExecutionContextAllocationStrategy
ONLY_RTX = ("ComputeCapability", "CudaGraphStrategy", "IRuntimeConfig")
OLD_DRIVER = "cudaError 35: CUDA driver version is insufficient for CUDA runtime version"


class _Subclass:
    def __del__(self):
        """Python would otherwise call the real class's, which is deprecated."""


def module(gpu, name):
    """`tensorrt_rtx` is the build for CUDA 13, and `tensorrt` that for CUDA 12."""
    rtx, parsed = name == "tensorrt_rtx", []

    class OnnxParser(_Subclass, real.OnnxParser):
        def __init__(self, network, logger):
            super().__init__(network, logger)
            self.refusals = []

        def parse(self, model):
            parsed.append(onnx.load_from_string(model))
            self.refusals = [] if rtx else old_parser.refusals(parsed[-1])
            return not self.refusals and super().parse(model)

        def get_error(self, index):
            if not self.refusals:
                return super().get_error(index)
            node, reason = self.refusals[index]
            return SimpleNamespace(node_operator=lambda: node.op_type, node_name=lambda: node.name, desc=lambda: reason)

    class Builder(_Subclass, real.Builder):
        def __init__(self, logger):
            if not rtx:
                _start(gpu, logger)
            super().__init__(logger)
            self.contexts = list(gpu.driver.contexts)

        def build_serialized_network(self, network, config):
            assert gpu.driver.contexts == self.contexts, "the CUDA context changed under the builder"
            if (built := super().build_serialized_network(network, config)) is None:
                return None
            plan = bytes(built) if rtx else b"ftrt" + bytes(built)[4:]
            gpu.plans[plan] = parsed[-1], rtx and config.get_flag(real.BuilderFlag.REQUIRE_USER_ALLOCATION)
            return plan

    def attribute(key):
        if key in ONLY_RTX and not rtx:
            raise AttributeError(key)
        return getattr(real, key)

    double = ModuleType(name)
    double.__getattr__, double.__version__ = attribute, real.__version__ if rtx else "10.3.0"
    double.Builder, double.OnnxParser, double.Runtime = Builder, OnnxParser, lambda logger: Runtime(gpu, logger, rtx)
    return double


def _start(gpu, logger):
    assert gpu.driver.contexts, "TensorRT would make a context of its own, on GPU 0"
    if gpu.driver.version < 12000:
        logger.log(ERROR, "Error Code 6: API Usage Error (CUDA initialization failure with error: 35.)")
        raise TypeError("pybind11::init(): factory function returned nullptr")


class _Owned:
    """Must be destroyed before its owner, and with the CUDA context current."""

    def _belong(self, owner):
        self._gpu, self._logger, self._rtx, self._owner = owner._gpu, owner._logger, owner._rtx, weakref.ref(owner)

    def _refuse(self, text, result=None):
        self._logger.log(ERROR, text)
        return result

    def __del__(self):
        if not (self._owner() and self._gpu.driver.contexts):
            self._gpu.driver.faults.append(f"{type(self).__name__} outlived its owner or its CUDA context")


class Runtime:
    def __init__(self, gpu, logger, rtx):
        self._gpu, self._logger, self._rtx = gpu, logger, rtx
        if not rtx:
            _start(gpu, logger)

    def deserialize_cuda_engine(self, serialized_engine):
        gpu = self._gpu
        assert gpu.driver.contexts
        if self._rtx and gpu.driver.version < 13000:
            errors = [OLD_DRIVER]
        elif gpu.rejects_plans or serialized_engine not in gpu.plans or serialized_engine.startswith(b"v") != self._rtx:
            errors = ["The engine plan file is not compatible\nwith this version", "a later error"]
        else:
            return ICudaEngine(self, *gpu.plans[serialized_engine])
        for text in errors:
            self._logger.log(ERROR, text)
        return None


class ICudaEngine(_Owned):
    def __init__(self, runtime, model, requires_user_allocation):
        self._belong(runtime)
        self._requires_user_allocation = requires_user_allocation
        model = self._gpu.impostors.get(Contract.of(model).to_json(), model)
        computed = with_fp16_sums(model) if self._gpu.sums_in_fp16 else model
        self._session = literal_session(as_float32(computed, rounding=True))
        self._inputs = [value.name for value in model.graph.input]
        self._types = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_shape(self, name):
        return real.Dims([dim.dim_value for dim in self._types[name].shape.dim])

    def get_tensor_dtype(self, name):
        label = onnx.TensorProto.DataType.Name(self._types[name].elem_type)
        return getattr(real.DataType, label.replace("FLOAT16", "HALF"))

    def create_runtime_config(self):
        assert self._rtx, "TensorRT 10.3 has no runtime configuration"
        return IRuntimeConfig(self)

    def create_execution_context(self, runtime_config=None):
        assert self._gpu.driver.contexts and (runtime_config is None or runtime_config._owner() is self)
        config = runtime_config or IRuntimeConfig
        if self._requires_user_allocation and config._strategy != STRATEGY.USER_MANAGED:
            return self._refuse(
                "Engine was built with BuilderFlag::kREQUIRE_USER_ALLOCATION. A context needs kUSER_MANAGED."
            )
        return IExecutionContext(self, config)

    def _execute(self, addresses):
        assert self._owner(), "the runtime was destroyed before its engine"
        arrays, spans = {}, []
        for name, tensor in self._types.items():
            shape = [dim.dim_value for dim in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            block = self._gpu.driver.memory(addresses[name], int(np.prod(shape)) * dtype.itemsize)
            arrays[name] = block.view(dtype).reshape(shape)
            spans.append((addresses[name], addresses[name] + max(1, len(block))))
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans))), "two tensors share memory"
        feed = {n: arrays[n].astype("f4") if arrays[n].dtype == "f2" else arrays[n] for n in self._inputs}
        for output, value in zip(self._session.get_outputs(), self._session.run(None, feed), strict=True):
            arrays[output.name][...] = value


class IRuntimeCache:
    pass


class IRuntimeConfig(_Owned):
    _strategy, _graphs, _cache = STRATEGY.STATIC, real.CudaGraphStrategy.DISABLED, None

    def __init__(self, engine):
        self._belong(engine)

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(real.IRuntimeConfig, name), name
        super().__setattr__(name, value)

    @property
    def cuda_graph_strategy(self):
        return self._graphs

    @cuda_graph_strategy.setter
    def cuda_graph_strategy(self, strategy):
        assert isinstance(strategy, real.CudaGraphStrategy)
        self._graphs = strategy

    def set_execution_context_allocation_strategy(self, strategy=STRATEGY.STATIC):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # it stays the caller's
        return True


class IExecutionContext(_Owned):
    def __init__(self, engine, config):
        self._belong(engine)
        self._strategy, self._cache = config._strategy, config._cache
        self._captures_itself = config._graphs == real.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._addresses, self._runs, self._busy = {}, 0, []

    def __del__(self):
        super().__del__()
        if self._busy and not self._gpu.driver.failures:
            self._gpu.driver.faults.append("an execution context was destroyed while it ran")

    def set_tensor_address(self, name, memory):
        assert type(memory) is int
        if name not in self._owner()._types:
            return self._refuse(f"there is no tensor {name}", False)
        if memory % 256:
            return self._refuse(f"{name}: data must be aligned on 256 bytes", False)
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        gpu, driver = self._gpu, self._gpu.driver
        assert driver.contexts and type(stream_handle) is int
        assert self._cache is None or self._cache(), "the runtime cache was destroyed before a context that uses it"
        assert set(self._busy) <= {stream_handle}, "one execution context on two streams at once"
        if unset := [name for name in self._owner()._types if not self._addresses.get(name)]:
            return self._refuse(f"Address is not set for tensor {unset[0]}", False)
        if self._strategy == STRATEGY.USER_MANAGED:
            return self._refuse("setDeviceMemoryV2 should be called before enqueue", False)
        if capturing := stream_handle in driver.captures:
            assert self._runs, "captured before a first enqueue"
            assert not self._captures_itself, "captured while its own capture is on"
            assert not self._rtx or self._owner()._requires_user_allocation, "it may allocate during this capture"
        if gpu.refuses_enqueue or (capturing and gpu.refuses_capture):
            return self._refuse("the enqueue failed", False)
        # With its own capture on, the first run loads kernels, the second is captured, and later ones are replayed.
        driver.calls["engine graph launch" if self._captures_itself and self._runs > 1 else "execute_async_v3"] += 1
        frozen, context = dict(self._addresses), weakref.ref(self)
        self._busy += [] if capturing else [stream_handle]

        def work():
            assert context(), "the execution context was destroyed before its work or its graph"
            context()._runs += 1
            del context()._busy[: not capturing]
            context()._owner()._execute(frozen)

        driver.submit(stream_handle, work)
        return True
