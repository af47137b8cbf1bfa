import gc
import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx
from cuda.bindings import driver

import bwe.runtime.cuda
from bwe.calibration.conversion import convert
from bwe.calibration.graphs import as_float32
from bwe.calibration.streaming import Streamer
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.runtime.cuda import CudaError, Device, NoGpuError
from bwe.runtime.tensorrt import NoTensorRTError, TensorRTBackend, cache_key, import_tensorrt, plan_contract
from bwe.targets.tensorrt import build_engine
from tests.calibration.graphs import HOP, small_model
from tests.runtime import cuda_double, gpu_double, stub_driver, tensorrt_double
from tests.runtime.graphs import repeater

MODEL = small_model()
HOPS = np.random.default_rng(1).uniform(-0.5, 0.5, (9, 1, 1, HOP)).astype(np.float32)


@pytest.fixture(params=["discrete", "jetson", "rtx"])
def gpu(request, monkeypatch):
    return gpu_double.Gpu(monkeypatch, integrated=request.param == "jetson", rtx=request.param == "rtx")


captured_by_us = pytest.mark.parametrize("gpu", ["discrete", "jetson"], indirect=True)


@pytest.fixture
def backend(gpu):
    with closing(TensorRTBackend(gpu.plan(MODEL))) as backend:
        yield backend


@pytest.fixture(scope="module")
def real_plan():
    return build_engine(MODEL, "rtx").plan


def step(session, hop):
    session.inputs["audio"][...] = hop
    session.step()
    return session.outputs["audio_out"].copy()


def assert_streamed(outputs, hops=HOPS, model=MODEL, atol=1e-5):
    expected = Streamer(as_float32(model, rounding=True)).run({"audio": hops})["audio_out"]
    np.testing.assert_allclose(np.reshape(outputs, expected.shape), expected, atol=atol, equal_nan=False)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_real_plan_streams_like_its_graph_from_the_first_hop(gpu, precision):
    model = convert(MODEL, precision)
    with closing(TensorRTBackend(build_engine(model, "rtx" if gpu.rtx else "tensorrt").plan)) as backend:
        session = backend.session()
        assert backend.contract == Contract.of(model)
        assert_streamed([step(session, hop) for hop in HOPS], model=model, atol=1e-3)


@captured_by_us
def test_a_hop_is_one_launch_and_one_wait(gpu, backend):
    session = backend.session()
    gpu.driver.calls.clear()
    for hop in HOPS:
        step(session, hop)
    once = ("cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent")
    assert gpu.driver.calls == dict.fromkeys(once, len(HOPS))
    assert len(gpu.driver.mapped) == (2 if gpu.driver.integrated else 0)


@pytest.mark.parametrize("gpu", ["rtx"], indirect=True)
def test_tensorrt_for_rtx_replays_its_own_graph_from_the_first_hop(gpu, backend, caplog):
    session = backend.session()
    gpu.driver.calls.clear()
    assert_streamed([step(session, hop) for hop in HOPS])
    once = ("cuCtxPushCurrent", "cuMemcpyHtoDAsync", "engine graph launch", "cuMemcpyDtoHAsync")
    assert gpu.driver.calls == dict.fromkeys((*once, "cuStreamSynchronize", "cuCtxPopCurrent"), len(HOPS))
    assert not caplog.text


@pytest.mark.parametrize("played", [1, 2])
def test_reset_works_on_either_side_of_the_swap(backend, played):
    session = backend.session()
    for hop in HOPS[-played:]:
        step(session, hop)
    session.reset()
    assert_streamed([step(session, hop) for hop in HOPS])


@captured_by_us
@pytest.mark.parametrize("refuser", ["tensorrt", "cuStreamEndCapture", "cuGraphInstantiate"])
def test_a_refused_capture_falls_back_to_enqueue(gpu, backend, refuser, caplog):
    gpu.refuses_capture = refuser == "tensorrt"
    gpu.driver.failures[refuser] = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    session = backend.session()
    assert_streamed([step(session, hop) for hop in HOPS])
    assert not session.captured and not gpu.driver.calls["cuGraphLaunch"] and not gpu.driver.graphs
    assert "one by one" in caplog.text


def test_a_refused_enqueue_is_an_error_and_not_stale_audio(gpu, backend):
    gpu.refuses_capture = True
    session = backend.session()
    first = step(session, HOPS[0])
    gpu.refuses_enqueue = True
    with pytest.raises(CudaError, match="could not run the engine"):
        step(session, HOPS[5])
    gpu.refuses_enqueue = False
    assert_streamed([first, *(step(session, hop) for hop in HOPS[1:])])


@captured_by_us
@pytest.mark.parametrize(
    "call",
    ["cuMemAlloc", "cuMemHostRegister", "cuStreamCreate", "cuMemsetD8Async", "cuGraphLaunch", "cuStreamSynchronize"],
)
def test_a_failed_call_is_named_and_leaks_nothing(gpu, backend, call):
    gpu.driver.failures[call] = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(CudaError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        backend.session()
    backend.close()
    assert gpu.driver.leaks == 0


def test_sessions_run_on_other_threads_at_once(gpu, backend):
    def play(session, hops):
        outputs = [step(session, hop) for hop in hops]
        assert not gpu.driver.contexts
        return outputs

    sessions = [backend.session(), backend.session()]
    with ThreadPoolExecutor(2) as pool:
        forward, backward = pool.map(play, sessions, [HOPS, HOPS[::-1]])
    assert_streamed(forward)
    assert_streamed(backward, HOPS[::-1])


def test_close_frees_everything_and_later_use_is_refused(gpu, backend):
    session = backend.session()
    backend.close()
    backend.close()
    assert gpu.driver.leaks == 0
    for use in (lambda: step(session, HOPS[0]), session.reset, backend.session):
        with pytest.raises(BweError, match="closed"):
            use()


def test_what_is_dropped_is_freed(gpu):
    backend = TensorRTBackend(gpu.plan(MODEL))
    before = gpu.driver.leaks
    backend.session()
    assert gpu.driver.leaks == before
    del backend
    gc.collect()
    assert gpu.driver.leaks == 0


def test_slots_join_idle_and_reset_as_if_alone(gpu):
    random = np.random.default_rng(2)
    with closing(TensorRTBackend(gpu.plan(small_model(streams=3)))) as backend:
        session = backend.session()
        calls = [[] for _ in range(3)]
        ended = []
        for _ in range(60):
            active = random.random(3) < 0.6
            session.inputs["audio"][...] = hops = random.uniform(-0.5, 0.5, (3, 1, HOP)).astype(np.float32)
            session.step_slots(active)
            for slot in np.flatnonzero(active):
                calls[slot].append((hops[slot : slot + 1], session.outputs["audio_out"][slot].copy()))
            if random.random() < 0.2:
                session.reset_slot(slot := int(random.integers(3)))
                ended.append(calls[slot])
                calls[slot] = []
        with pytest.raises(BweError, match="slots 0 to 2"):
            session.reset_slot(3)
    assert len(ended) > 5
    for call in filter(None, ended + calls):
        hops, outputs = zip(*call, strict=True)
        assert_streamed(outputs, np.stack(hops), atol=1e-4)


@pytest.mark.parametrize("named_by", ["argument", "array", "nobody"])
def test_device_arrays_follow_their_stream_and_mix_with_host_hops(gpu, backend, named_by):
    session = backend.session()
    theirs = None if named_by == "nobody" else int(gpu.driver.cuStreamCreate(1)[1])
    outputs = []
    for index, hop in enumerate(HOPS):
        if index % 3 == 2:
            outputs.append(step(session, hop).ravel())
            continue
        source, target = gpu.array(hop.ravel(), theirs), gpu.array(np.zeros(HOP, np.float32), theirs)
        if named_by == "array":
            source.__cuda_array_interface__["stream"] = theirs
        stream = SimpleNamespace(handle=theirs) if named_by == "argument" else None
        session.step_device({"audio": source}, {"audio_out": target}, stream)
        outputs.append(target.content.copy())
    assert_streamed(outputs)


def test_signals_left_out_of_a_device_step_use_the_host_buffers(gpu):
    with closing(TensorRTBackend(gpu.plan(repeater(guided=True)))) as backend:
        session = backend.session()
        session.inputs["side_info"][...] = 7
        session.step_device({"audio": gpu.array(np.ones(80, np.float32))}, {})
        np.testing.assert_allclose(session.outputs["audio_out"].ravel(), [0] * 6 + [1.07] * 154)


def test_unfit_device_arrays_are_refused_and_change_nothing(gpu, backend):
    session, hop = backend.session(), HOPS[0].ravel()
    good = gpu.array(hop)
    for source, target, reason in [
        (gpu.array(hop[:-1]), good, r"audio is float32 \[159\], but the model needs"),
        (gpu.array(hop.astype(np.float16)), good, "is float16"),
        (gpu.array(hop, strides=(8,)), good, "contiguous"),
        (good, gpu.array(hop, data=(256, True)), "read-only"),
        (good, hop, "audio_out must be a device array"),
    ]:
        with pytest.raises(BweError, match=reason):
            session.step_device({"audio": source}, {"audio_out": target})
    with pytest.raises(BweError, match="must be a CUDA stream"):
        session.step_device({"audio": good}, {}, "fast")
    assert_streamed([step(session, hop) for hop in HOPS])


def test_a_plan_for_another_version_or_gpu_says_how_to_rebuild(gpu):
    gpu.rejects_plans = True
    with pytest.raises(BweError, match=r"another version or GPU; .*bwe-export.*not compatible with this version\)$"):
        TensorRTBackend(gpu.plan(MODEL))
    assert gpu.driver.leaks == 0


def test_the_cache_key_follows_the_gpu(gpu):
    with closing(Device()) as device:
        assert cache_key(device) == "tensorrt-10.3.0-sm8.9"


def test_a_real_plan_carries_its_contract(real_plan):
    assert plan_contract(real_plan) == Contract.of(MODEL)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda plan: plan[:-1], "truncated"),
        (lambda plan: b"", "not a TensorRT plan"),
        (lambda plan: b'{"prefix": 1}' + plan, "not a TensorRT plan"),
        (lambda plan: plan.replace(b'{"version"', b"Unnamed Ne"), "not built by bwe-export"),
        (lambda plan: plan.replace(b'"outputs":', b"\xff" * 10), "damaged"),
    ],
)
def test_a_spoilt_plan_is_refused_by_name_before_tensorrt_sees_it(real_plan, tmp_path, spoil, reason):
    (tmp_path / "a.plan").write_bytes(spoil(real_plan))
    with pytest.raises(BweError, match=f"a.plan .*{reason}.*bwe-export"):
        TensorRTBackend(tmp_path / "a.plan")


def test_no_gpu_is_one_sentence(real_plan, monkeypatch):
    gpu_double.remove_gpu(monkeypatch)
    no_device = SimpleNamespace(cuInit=lambda flags: (driver.CUresult.CUDA_ERROR_NO_DEVICE,), CUresult=driver.CUresult)
    for module in (sys.modules["cuda.bindings.driver"], no_device, None):
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", module)
        with pytest.raises(NoGpuError, match=r"^no (usable )?NVIDIA GPU[^.\n]*$"):
            TensorRTBackend(real_plan)


def test_a_missing_or_old_tensorrt_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(NoTensorRTError, match=r"pip install .\.\[rtx\].*--system-site-packages"):
        import_tensorrt()
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="8.6.2"))
    with pytest.raises(BweError, match=r"8\.6\.2 is too old: the minimum is 10\.3"):
        import_tensorrt()


def test_a_broken_tensorrt_gives_way_to_one_that_imports(monkeypatch, tmp_path, caplog):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    assert import_tensorrt()[0] == "rtx" and "libnvinfer.so.10" in caplog.text


def test_the_double_has_the_drivers_signatures_for_every_call_that_is_made():
    sources = "".join(path.read_text() for path in Path(bwe.runtime.cuda.__file__).parent.glob("cuda*.py"))
    doubled = {name for name in vars(cuda_double.Driver) if name.startswith("cu")}
    assert doubled == stub_driver.CALLS.keys() == set(re.findall(r'"(cu[A-Z]\w+)"', sources))
    for name in doubled:
        ours, theirs = (list(inspect.signature(getattr(x, name)).parameters) for x in (cuda_double.Driver, driver))
        assert ours[1:] == theirs, name


@pytest.mark.parametrize("kind", ["Runtime", "ICudaEngine", "IRuntimeConfig", "IExecutionContext"])
def test_the_double_has_tensorrts_signatures(kind):
    for name, member in vars(getattr(tensorrt_double, kind)).items():
        if not name.startswith("_"):
            real = getattr(getattr(tensorrt_rtx, kind), name)
            if isinstance(member, property):
                assert isinstance(real, property)
                continue
            overloads = [
                re.findall(r"(?:^|, )(\w+): ", line) for line in re.findall(rf"{name}\((.*)\) ->", real.__doc__)
            ]
            assert list(inspect.signature(member).parameters) in overloads, name


def test_the_double_enforces_its_rules(gpu, backend):
    with backend.device.current():
        block = int(backend.device.call("cuMemAlloc", 1 << 20))
        apart = {name: block + (index << 14) for index, name in enumerate(backend.tensors)}
        with pytest.raises(CudaError, match="aligned"):
            backend.bind(apart | {"audio": block + 4})
        with pytest.raises(CudaError, match="not set"):
            backend.bind({"audio": block})(0)
        (enqueue := backend.bind(apart | {"state_out_0": apart["state_in_0"]}))(0)
        with pytest.raises(AssertionError, match="share memory"):
            backend.device.call("cuStreamSynchronize", 0)
    with pytest.raises(AssertionError):
        enqueue(0)
    with pytest.raises(AssertionError, match="no current context"):
        backend.device.call("cuMemFree", block)
