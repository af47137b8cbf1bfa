import onnx

from bwe.calibration.layers import find_layers, quantize
from bwe.evaluate.cost import cost
from bwe.graph.editable import Graph
from tests.calibration.graphs import small_model


def test_int8_has_the_parameters_and_the_arithmetic_of_fp32(tmp_path):
    model = small_model()
    narrow = quantize(model, dict.fromkeys(find_layers(Graph.from_proto(model)), 1.0))
    assert len(narrow.graph.initializer) > len(model.graph.initializer)
    onnx.save(model, tmp_path / "fp32.onnx")
    onnx.save(narrow, tmp_path / "int8.onnx")
    assert cost(tmp_path / "int8.onnx") == cost(tmp_path / "fp32.onnx")
    assert cost(tmp_path / "int8.onnx")["parameters"] > 3000
