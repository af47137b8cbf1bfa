"""What FP16 and INT8 cost, and the size of the TensorRT for RTX engines that hold them. No GPU is needed."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import onnx

from benchmarks.timing import print_machine, print_table
from bwe.calibration.conversion import PRECISIONS, REPORT_KEY, convert
from bwe.calibration.graphs import as_float32
from bwe.cli import evaluate
from bwe.export.pipeline import source_graph
from bwe.graph.report import metadata
from bwe.store import sources
from bwe.targets.tensorrt import build_engine

METRICS = ("lsd", "visqol")


def engine_rows(name: str) -> list[list[str]]:
    source, plain = source_graph(name), convert(source_graph(name, optimize=False), "fp16")
    rows = []
    for precision in PRECISIONS:
        graph = convert(source, precision)
        engine = build_engine(graph, "rtx")
        layers = str(len(engine.layers))
        if precision == "fp16":
            layers += f" (plain: {len(build_engine(plain, 'rtx', optimize=False).layers)})"
        cells = ["", "", ""]
        if report := json.loads(metadata(graph).get(REPORT_KEY, "{}")):
            cells = [f"{report['error']['band_snr_db']}", f"{report['weights']:.0%}", f"{report['multiply_adds']:.0%}"]
        rows.append([f"`{name}`", precision, layers, *cells])
    return rows


def scores(graph: onnx.ModelProto, data: Path, codecs: list[str]) -> dict[str, list[float]]:
    """Each codec's scores, with every FP16 and INT8 rounding that a GPU would make."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        model, report = Path(folder, "model.onnx"), Path(folder, "scores.json")
        onnx.save(as_float32(graph, rounding=True), model)
        options = ["--backend", "onnx", "--no-baseline", "--metrics", *METRICS, *(["--codecs", *codecs] * bool(codecs))]
        if status := evaluate.main([str(data), "--model", str(model), "--report", str(report), *options]):
            raise SystemExit(status)
        return {row["codec"]: list(row["scores"].values()) for row in json.loads(report.read_text())["rows"]}


def cost_rows(name: str, data: Path, codecs: list[str]) -> list[list[str]]:
    source = source_graph(name)
    wide, *narrow = (scores(convert(source, precision), data, codecs) for precision in PRECISIONS)
    rows = []
    for codec, base in wide.items():
        changes = [" / ".join(f"{a - b:+.3f}" for a, b in zip(x[codec], base, strict=True)) for x in narrow]
        rows.append([f"`{name}`", codec, " / ".join(f"{score:.3f}" for score in base), *changes])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(sources.BUNDLED))
    parser.add_argument(
        "--speech", type=Path, metavar="DIR", help="score LSD and ViSQOL on this full-band speech instead"
    )
    parser.add_argument("--codecs", nargs="+", default=[], help="as for bwe-eval")
    args = parser.parse_args()
    if args.speech:
        rows = [
            row for name in args.models if name != sources.ENCODER for row in cost_rows(name, args.speech, args.codecs)
        ]
        print_table(["Model", "Input", "FP32 LSD / ViSQOL", "FP16 change", "INT8 change"], rows)
    else:
        header = ["Model", "Precision", "Engine layers", "Band SNR, dB", "Narrow weights", "Narrow multiply-adds"]
        print_table(header, [row for name in args.models for row in engine_rows(name)])
    print_machine("tensorrt-rtx", "onnxruntime")


if __name__ == "__main__":
    main()
