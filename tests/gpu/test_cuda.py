"""Buffers, graph capture and the state swap on real CUDA, around a stand-in kernel. TensorRT is not needed."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from bwe.contract import Contract, Signal
from bwe.runtime.cuda import TensorType
from bwe.runtime.cuda_session import CudaSession

pytestmark = pytest.mark.gpu

SLOTS, HOP = 2, 64
ARGUMENTS = ("audio", "state_in_0", "audio_out", "state_out_0")
# audio_out = state_out = state_in + audio, a thread an element. The driver compiles this itself.
PTX = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry running_sum(.param .u64 audio, .param .u64 old, .param .u64 out, .param .u64 updated)
{
    .reg .u32 %index;
    .reg .u64 %offset, %address;
    .reg .f32 %sample, %total;
    mov.u32 %index, %tid.x;
    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %address, [audio];
    add.u64 %address, %address, %offset;
    ld.f32 %sample, [%address];
    ld.param.u64 %address, [old];
    add.u64 %address, %address, %offset;
    ld.f32 %total, [%address];
    add.f32 %total, %total, %sample;
    ld.param.u64 %address, [out];
    add.u64 %address, %address, %offset;
    st.f32 [%address], %total;
    ld.param.u64 %address, [updated];
    add.u64 %address, %address, %offset;
    st.f32 [%address], %total;
    ret;
}
\0"""
HOPS = np.random.default_rng(0).integers(-9, 10, (1000, SLOTS, HOP)).astype(np.float32)  # whole, so sums are exact


class RunningSum:
    captures_itself = False

    def __init__(self, device, function):
        self.device, self._function = device, function
        self.contract = Contract({"audio": Signal(1, HOP)}, {"audio_out": Signal(1, HOP)}, streams=SLOTS)
        self.tensors = dict.fromkeys(ARGUMENTS, TensorType((SLOTS, HOP), np.dtype(np.float32)))

    def bind(self, addresses):
        assert all(address % 256 == 0 for address in addresses.values())
        parameters = tuple(addresses[name] for name in ARGUMENTS), (ctypes.c_void_p,) * len(ARGUMENTS)
        grid, block = (1, 1, 1), (SLOTS * HOP, 1, 1)
        return lambda stream: self.device.call(
            "cuLaunchKernel", self._function, *grid, *block, 0, stream, parameters, 0
        )


@pytest.fixture(params=["copied", "mapped"])
def session(request, device):
    device.integrated = request.param == "mapped"  # every GPU can do both, so any GPU tests a Jetson's path
    with device.current():
        module = device.call("cuModuleLoadData", PTX)
        function = device.call("cuModuleGetFunction", module, b"running_sum")
    with closing(CudaSession(RunningSum(device, function))) as session:
        yield session
    with device.current():
        device.call("cuModuleUnload", module)


def step(session, hop, active=None):
    session.inputs["audio"][...] = hop
    session.step_slots(active)
    return session.outputs["audio_out"].copy()


def test_state_carries_over_a_thousand_graph_launches_from_another_thread(session):
    assert session.captured
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(lambda: [step(session, hop) for hop in HOPS]).result()
    np.testing.assert_array_equal(outputs, HOPS.cumsum(0))
    session.reset()
    np.testing.assert_array_equal(step(session, HOPS[0]), HOPS[0])


def test_slots_idle_and_reset_alone(session):
    random, totals = np.random.default_rng(1), np.zeros((SLOTS, HOP), np.float32)
    for hop in HOPS[:200]:
        active = random.random(SLOTS) < 0.6
        totals[active] += hop[active]
        np.testing.assert_array_equal(step(session, hop, active)[active], totals[active])
        if random.random() < 0.1:
            session.reset_slot(slot := int(random.integers(SLOTS)))
            totals[slot] = 0


def test_device_arrays_on_the_callers_stream(session, device):
    result = np.empty_like(HOPS[0])
    with device.current():
        stream = device.call("cuStreamCreate", 1)
        pointer = int(device.call("cuMemAlloc", result.nbytes))
        interface = {"shape": result.shape, "typestr": "<f4", "data": (pointer, False), "version": 2}
        array = SimpleNamespace(__cuda_array_interface__=interface)
        for hop, expected in zip(HOPS[:9], HOPS[:9].cumsum(0), strict=True):
            device.call("cuMemcpyHtoDAsync", pointer, hop.ctypes.data, hop.nbytes, stream)
            session.step_device({"audio": array}, {"audio_out": array}, stream)
            device.call("cuMemcpyDtoH", result.ctypes.data, pointer, result.nbytes)
            np.testing.assert_array_equal(result, expected)
        device.call("cuMemFree", pointer)
        device.call("cuStreamDestroy", stream)
