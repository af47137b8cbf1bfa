"""A network's offline ONNX graph, with its parameters as inputs. Run as a module, it rewrites the bundled ones."""

from __future__ import annotations

import io
import json
import warnings

import onnx
import onnxsim
import torch

from bwe.errors import BweError
from bwe.models import load_network
from bwe.models.network import Network, OfflineSignal
from bwe.store import sources
from bwe.store.checkpoint import open_checkpoint

OPSET = 17
EXAMPLE_HOPS = 3


def weightless_graph(network: Network, variant: str = "") -> onnx.ModelProto:
    graphs = network.graphs()
    if variant and variant not in graphs:
        raise BweError(
            f"this checkpoint has no {variant!r} graph; its variants are: {', '.join(filter(None, graphs)) or 'none'}"
        )
    graph = graphs[variant] if variant else next(iter(graphs.values()))
    ports = (*graph.inputs, graph.output)
    file = io.BytesIO()
    # Tracing the network itself, with another forward, keeps the parameters' names.
    network.forward = graph.run
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                network,
                tuple(port.zeros(EXAMPLE_HOPS) for port in graph.inputs),
                file,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                export_params=False,
                do_constant_folding=False,
                input_names=[port.name for port in graph.inputs],
                output_names=[graph.output.name],
                dynamic_axes={port.name: _dynamic_axes(port) for port in ports},
            )
    finally:
        del network.forward
    model, _ = onnxsim.simplify(onnx.load_from_string(file.getvalue()))
    del model.graph.value_info[:]
    signals = {port.name: {key: getattr(port, key) for key in ("rate", "range", "lost", "slack")} for port in ports}
    facts = {"hop": graph.inputs[0].hop, "signals": signals, "only_adds": graph.only_adds}
    onnx.helper.set_model_props(model, {sources.METADATA_KEY: json.dumps(facts)})
    return model


def _dynamic_axes(port: OfflineSignal) -> dict[int, str]:
    return {0: "batch"} | ({port.zeros(1).ndim - 1: f"{port.name}_steps"} if port.hop else {})


def write_bundled_graphs() -> None:
    for name, (file, variant) in sources.BUNDLED.items():
        network = load_network(open_checkpoint(sources.BUNDLE / f"{file}{sources.SUFFIX}"))
        onnx.save(weightless_graph(network, variant), sources.BUNDLE / f"{name}.onnx")


if __name__ == "__main__":
    write_bundled_graphs()
