"""One hop through `stream.step` against other runtimes, on the plain export and on our own step graph."""

from __future__ import annotations

import argparse
import logging
import math
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import bwe
from benchmarks import peers
from benchmarks.timing import print_machine, print_table, side_by_side, speech
from bwe.contract import ADDED_DB
from bwe.export.check import snr_db
from bwe.export.pipeline import step_graph
from bwe.store import sources

HOPS = 100  # compared with ONNX Runtime's output before any timing

NATIVE, NATIVE_FP16, NATIVE_INT8 = (f"**bwe, native {precision}**" for precision in ("FP32", "FP16", "INT8"))
OUR_ONNX = "bwe, ONNX Runtime backend"
PLAIN, OURS, QUANTISED = "plain export", "our graph", "our INT8 graph"
# Each peer, with its label and the graph it is given.
PEERS: dict[str, list[tuple[str, str, Callable[[Path], peers.Step]]]] = {
    "onnxruntime": [("ONNX Runtime", PLAIN, peers.onnx_runtime), ("ONNX Runtime", OURS, peers.onnx_runtime)],
    "openvino": [("OpenVINO", PLAIN, peers.openvino), ("OpenVINO", OURS, peers.openvino)],
    "tract": [("tract", PLAIN, peers.tract)],
    "emx": [("emx-onnx-cgen", PLAIN, peers.emx_onnx_cgen)],
    "int8": [
        ("ONNX Runtime INT8", PLAIN, peers.onnx_runtime_int8),
        ("OpenVINO bf16", PLAIN, partial(peers.openvino, precision="bf16")),
        ("OpenVINO", QUANTISED, peers.openvino),
    ],
}
EAGER = "PyTorch, eager, with no history"
READING = "Only reading the graph's weights"


def sample_hops(graph: Path, model: bwe.Model) -> list[peers.Signals]:
    """Speech for audio, and noise or codes for any other signal, in the graph's shapes."""
    rng, hops = np.random.default_rng(0), [{} for _ in range(HOPS)]  # type: ignore[var-annotated]
    buffers = peers.Layout(graph).inputs
    for name, signal in model.contract.inputs.items():
        shape, dtype = (HOPS, *buffers[name].shape), buffers[name].dtype
        if signal.rate and buffers[name].size == signal.hop:
            values = np.resize(speech(signal.rate, 7), shape)
        elif name == ADDED_DB:
            values = np.zeros(shape)
        else:
            values = rng.uniform(-0.3, 0.3, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        for hop, value in zip(hops, values.astype(dtype), strict=True):
            hop[name] = value
    return hops


def our_calls(model: bwe.Model, hops: list[peers.Signals]) -> list[Callable[[], Any]]:
    stream = model.stream()
    shapes = stream.hop_types()
    calls = []
    for hop in hops:
        inputs = {name: value.reshape(shapes[name][0]) for name, value in hop.items() if name != ADDED_DB}
        arguments = [inputs] if len(inputs) > 1 + model.guided else inputs.values()
        calls.append(partial(stream.step, *arguments))
    return calls  # type: ignore[return-value]


def flatten(result: Any) -> np.ndarray:
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, list) else [result]
    return np.concatenate([np.ravel(part) for part in parts])


def compare(name: str, args: argparse.Namespace, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds a hop, and agreement in dB with ONNX Runtime on our graph, by label."""
    paths = {OURS: folder / "ours.onnx", PLAIN: folder / "plain.onnx", QUANTISED: folder / "int8.onnx"}
    for kind in (OURS, PLAIN):
        paths[kind].write_bytes(bwe.export_stream(name, args.hop, optimize=kind == OURS).SerializeToString())
    source = None if args.hop else sources.find(name)
    load = partial(bwe.load, name if source else paths[OURS])
    native = load("native", "fp32")
    hops = sample_hops(paths[OURS], native)
    calls = {NATIVE: our_calls(native, hops)}
    if source and source.graph_path:
        paths[QUANTISED].write_bytes(step_graph(str(paths[OURS]), "int8").SerializeToString())
        calls[NATIVE_FP16] = our_calls(load("native", "fp16"), hops)
        calls[NATIVE_INT8] = our_calls(load("native", "int8"), hops)
    calls[OUR_ONNX] = our_calls(load("onnx"), hops)
    makers = {
        f"{label}, {kind}": partial(make, paths[kind])
        for peer in args.peers
        for label, kind, make in PEERS.get(peer, [])
        if peer != "int8" or name in args.narrow
    }
    if source and "torch" in args.peers:
        makers[EAGER] = partial(peers.eager_pytorch, source)
    for label, make in makers.items():
        try:
            step = make()
        except Exception as error:  # a peer that is absent, or cannot take this graph, leaves a gap in the table
            print(f"{name}: {label} did not run: {str(error).strip()[:200]}", file=sys.stderr)
            continue
        calls[label] = [partial(step, hop) for hop in hops]

    reference = peers.onnx_runtime(paths[OURS])
    expected = np.concatenate([flatten(reference(hop)) for hop in hops])
    agreement = {
        label: snr_db(expected, np.concatenate([flatten(call()) for call in sequence]))
        for label, sequence in calls.items()
        if label != EAGER
    }
    turns = {label: partial(lambda turn: next(turn)(), cycle(sequence)) for label, sequence in calls.items()}
    if not source:  # a bound on any runtime that keeps a graph's FP32 weights
        count = sum(math.prod(constant.dims) for constant in onnx.load(paths[OURS]).graph.initializer)
        weights = np.ones(count, np.float32)
        turns[READING] = partial(np.dot, weights, weights)
    return side_by_side(turns, args.seconds), agreement


def lead(seconds: dict[str, float], ours: str, *others: str) -> str:
    """How much faster `ours` is than the best of `others`, of which the first must have run."""
    times = [seconds[label] for label in others if label in seconds]
    return f"{min(times) / seconds[ours]:.3g}x" if {ours, others[0]} <= seconds.keys() else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [sources.WIDEBAND, sources.GUIDED, sources.ENCODER, sources.NARROW[8000]]
    parser.add_argument("models", nargs="*", default=default, help="bundled names or offline ONNX files")
    parser.add_argument("--hop", type=int, help="as for bwe-export")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "torch"], default=[*PEERS, "torch"])
    # OpenVINO did not finish compiling UBGAN for bf16 in minutes.
    parser.add_argument(
        "--narrow", nargs="*", default=default[-1:], help="models to give the peers at low precision too"
    )
    parser.add_argument("--seconds", type=float, default=1, help="of timing for each cell")
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    seconds, agreement = {}, {}
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            seconds[name], agreement[name] = compare(name, args, Path(folder))
    columns = [f"`{Path(name).stem}`" for name in args.models]
    labels = dict.fromkeys(label for times in seconds.values() for label in times)

    def cell(name: str, label: str) -> str:
        if label not in seconds[name]:
            return "-"
        decibels = agreement[name].get(label)
        accuracy = "" if decibels is None else " (exact)" if decibels == np.inf else f" ({decibels:.0f} dB)"
        return f"{seconds[name][label] * 1e6:,.1f}{accuracy}"

    print_machine("onnxruntime", "openvino", "tract", "emx-onnx-cgen", "torch")
    print_table(["µs a hop (agreement)", *columns], ([label, *(cell(n, label) for n in seconds)] for label in labels))
    plain, ours = ([f"{peer}, {kind}" for peer in ("ONNX Runtime", "OpenVINO")] for kind in (PLAIN, OURS))
    narrow = [f"{label}, {kind}" for label, kind, _ in PEERS["int8"]]
    leads = {
        "Native INT8 over the faster of ONNX Runtime and OpenVINO, plain FP32 export": (NATIVE_INT8, *plain),
        "Native FP32 over the same": (NATIVE, *plain),
        "Native FP32 over the faster of the two, our graph": (NATIVE, *ours),
        "Native FP32 over our ONNX Runtime backend": (NATIVE, OUR_ONNX),
        "Native INT8 over either at its fastest precision": (NATIVE_INT8, *narrow, *plain),
        "Our ONNX Runtime backend over a `session.run` loop, plain export": (OUR_ONNX, plain[0]),
    }
    rows = ([title, *(lead(times, *pair) for times in seconds.values())] for title, pair in leads.items())
    print_table(["Speed ratio", *columns], (row for row in rows if set(row[1:]) != {"-"}))


if __name__ == "__main__":
    main()
