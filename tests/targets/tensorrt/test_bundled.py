"""Real engines for the bundled models, and what their precisions must hold."""

import functools
import math

import pytest

from bwe.calibration.conversion import PRECISIONS, convert
from bwe.calibration.feeds import Feeder
from bwe.calibration.layers import find_layers, find_matrices
from bwe.calibration.record import bundled_for
from bwe.calibration.streaming import Reference
from bwe.contract import Contract
from bwe.export.pipeline import source_graph
from bwe.graph.editable import Graph
from bwe.runtime.tensorrt import plan_contract
from bwe.store.sources import BUNDLED
from bwe.targets.tensorrt import build_engine
from bwe.targets.tensorrt.adaptation import adapt
from tests.runtime.gpu_double import remove_gpu

source = functools.cache(source_graph)


@pytest.fixture(autouse=True)
def no_real_gpu(monkeypatch):
    remove_gpu(monkeypatch)


@functools.cache
def engine(name, precision, optimize=True):
    graph = source(name) if optimize else source_graph(name, optimize=False)
    return build_engine(convert(graph, precision), "rtx", optimize=optimize)


def full_but(*quick):
    return lambda *case: pytest.param(*case, marks=[] if case in quick else pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "precision"),
    [full_but(("ubgan_blind", "fp16"), ("streamwsr_8k", "int8"))(name, p) for name in BUNDLED for p in PRECISIONS],
)
def test_every_model_builds_at_every_precision(name, precision):
    built = engine(name, precision)
    contract = plan_contract(built.plan)
    assert (contract.name, contract.precision) == (name, precision)
    assert built.old_parser_problems == []
    assert any("Half" in layer for layer in built.layers) == (precision == "fp16")
    assert len(built.int8_layers) == built.quantized and bool(built.quantized) == (precision == "int8")


@pytest.mark.parametrize(
    ("name", "most", "ratio"),
    [
        ("ubgan_blind", 120, 0.5),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("ubgan_guided", 120, 0.5), ("streamwsr_8k", 120, 1), ("fullband", 40, 1)]
        ),
    ],
)
def test_the_fp16_engine_has_few_layers_and_fewer_than_the_plain_exports(name, most, ratio):
    assert 0 < len(engine(name, "fp16").layers) <= min(most, ratio * len(engine(name, "fp16", optimize=False).layers))


@pytest.mark.parametrize(
    ("name", "precision"), [full_but(("fullband", "fp32"))(name, p) for name in BUNDLED for p in ("fp32", "fp16")]
)
def test_the_graph_that_tensorrt_is_given_keeps_the_samples(name, precision):
    expected = Reference.of(source(name), Feeder(source(name)).probes())
    graph = convert(source(name), precision)
    before, after = (expected.error_of_graph(x).snr_db for x in (graph, adapt(graph, optimize=True)))
    assert after > min(before - 2, 80)


@pytest.mark.parametrize("name", [full_but(("ubgan_blind",), ("streamwsr_8k",))(name) for name in BUNDLED])
def test_the_bundled_calibration_is_for_these_weights_and_covers_enough(name):
    calibration = bundled_for(Contract.of(source(name)).member())
    assert calibration, f"run: bwe-calibrate SPEECH --model {name} -o bwe/bundled"
    graph = Graph.from_proto(source(name))
    layers = find_layers(graph)
    int8 = calibration.limits(layers)
    if name.startswith("streamwsr"):
        weights = sum(array.size for array in graph.constants.values() if array.dtype.kind == "f")
        assert sum(layer.size for layer in int8) >= 0.8 * weights
    elif name == "fullband":  # its other products are filters, whose range INT8 cannot hold
        assert sum(layer.size for layer in int8) >= 9_000 and min(int8.values()) > 0
        in_8_bits = {(x.size, x.norm) for x in (*int8, *calibration.rounds(find_matrices(graph)))}
        assert sum(size for size, _ in in_8_bits) >= 200_000
    elif not name.endswith("encoder"):
        kernels = {n.outputs[0]: graph.constants[n.inputs[1]].shape[2:] for n in graph.nodes if n.op == "Conv"}
        pointwise = [layer for layer in layers if math.prod(kernels.get(layer.result, ())) == 1]
        assert sum(x.multiply_adds for x in pointwise if x in int8) >= 0.5 * sum(x.multiply_adds for x in pointwise)
