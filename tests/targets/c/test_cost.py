"""Speed is guarded by counts that do not vary from run to run. The limits leave a tenth for other compilers."""

import platform
import shutil

import pytest

from benchmarks.footprint import avx2_instructions
from bwe.export.pipeline import step_graph
from bwe.targets.c import CPUS
from bwe.targets.c.source import generate

# Instructions a hop with AVX2, then KiB of weights and of a stream's memory.
LIMITS = {
    "ubgan_blind": (1_000_000, 710, 145),
    "ubgan_guided_encoder": (84_000, 245, 12),
    "streamwsr_8k": (2_850_000, 15_400, 3_430),
}


@pytest.fixture(
    scope="module", params=["ubgan_blind", *(pytest.param(n, marks=pytest.mark.full) for n in list(LIMITS)[1:])]
)
def case(request):
    return step_graph(request.param), *LIMITS[request.param]


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86-64")
def test_instructions_a_hop(case, tmp_path):
    graph, limit, _, _ = case
    assert limit / 4 < avx2_instructions(graph, tmp_path) <= limit


def test_bytes_that_a_hop_can_touch(case):
    graph, _, weights_kib, memory_kib = case
    source = generate(graph, CPUS["avx2"])
    assert len(source.weights) <= weights_kib * 1024
    assert source.memory.size <= memory_kib * 1024


def test_the_default_model_fits_the_second_cache():
    assert len(generate(step_graph("fullband", "int8"), CPUS["avx2"]).weights) <= 480 * 1024
