"""Speed is guarded by counts that do not vary from run to run. The limits leave a tenth for other compilers."""

import platform
import shutil
from functools import partial

import pytest

from benchmarks.arm import example, instructions_a_second
from benchmarks.footprint import arm_bytes, avx2_instructions
from bwe.export.pipeline import step_graph
from bwe.store import sources
from bwe.targets.c import CPUS
from bwe.targets.c.source import generate

# Instructions a hop with AVX2, then KiB of weights and of a stream's memory.
LIMITS = {
    ("fullband", "int8"): (131_000, 480, 26),  # the default model's weights fit the second cache
    ("ubgan_blind", "int8"): (740_000, 570, 145),
    ("fullband", "fp32"): (159_000, 720, 26),
    ("ubgan_blind", "fp32"): (1_000_000, 710, 145),
    ("ubgan_guided_encoder", "fp32"): (84_000, 245, 12),
    ("streamwsr_8k", "fp32"): (2_850_000, 15_400, 3_430),
    ("streamwsr_8k", "int8"): (980_000, 8_000, 1_880),
}
QUICK = list(LIMITS)[:2]


@pytest.fixture(
    scope="module",
    params=[pytest.param(key, id=" ".join(key), marks=[] if key in QUICK else pytest.mark.full) for key in LIMITS],
)
def case(request):
    return step_graph(*request.param), *LIMITS[request.param]


def test_every_default_precision_has_limits():
    assert {(name, sources.find(name).precision) for name, _ in LIMITS} <= LIMITS.keys()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86-64")
def test_instructions_a_hop(case, tmp_path):
    graph, limit, _, _ = case
    assert limit / 4 < avx2_instructions(graph, tmp_path) <= limit


def test_bytes_that_a_hop_can_touch(case):
    graph, _, weights_kib, memory_kib = case
    source = generate(graph, CPUS["avx2"])
    assert len(source.weights) <= weights_kib * 1024
    assert source.memory.size <= memory_kib * 1024


def test_a_telephone_call_fits_a_small_arm_core(tmp_path):
    graph = step_graph("fullband", input_rate=8000, output_rate=48000)
    sizes = arm_bytes(graph, tmp_path)
    assert sizes["Weights"] <= 1024 * 1024 and sizes["RAM a stream"] <= 64 * 1024
    assert 10e6 < instructions_a_second(partial(example, graph, tmp_path), "cortex-a53") <= 34e6


@pytest.mark.full
@pytest.mark.parametrize(("name", "a53", "a76"), [("ubgan_blind", 89e6, 64e6), ("streamwsr_8k", 710e6, 323e6)])
def test_arm_instructions_a_second_in_int8(name, a53, a76, tmp_path):
    graph = step_graph(name, "int8")
    arm_bytes(graph, tmp_path)
    for cpu, limit in (("cortex-a53", a53), ("cortex-a76", a76)):
        assert limit / 4 < instructions_a_second(partial(example, graph, tmp_path), cpu) <= limit
