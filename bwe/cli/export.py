"""bwe-export: a step graph from any model, and from it an engine, a C library or another target."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bwe.cli.common import add_model_option, make_parser, run_command
from bwe.cli.targets import ANY_ENGINE, TARGETS, Export, write_file
from bwe.contract import METADATA_KEY, PRECISIONS, Contract
from bwe.errors import BweError

_UNSAFE = re.compile(r"[/\\\x00-\x1f]")


def _for_input(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    try:
        return name, int(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in a whole number") from None


def _pair(text: str) -> tuple[str, str]:
    name, _, other = text.partition("=")
    if not (name and other):
        raise argparse.ArgumentTypeError(f"{text!r} is not two parts with = between them")
    return name, other


def _setting(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in a number") from None


def _name(text: str) -> str:
    if not text.strip() or _UNSAFE.search(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be part of a file's name; -o chooses the folder")
    return text


def parser() -> argparse.ArgumentParser:
    from bwe.loading import BACKENDS

    made = make_parser(
        "bwe-export",
        "Write a model's step graph, which advances a stream by one hop, and build it for a target.",
        "bwe-export --model ubgan_blind --precision fp16 -o build",
    )
    add = made.add_argument
    targets = "; ".join(f"{name}, {target.makes}" for name, target in TARGETS.items())
    add_model_option(made, kinds="checkpoint or ONNX file")
    add("--precision", choices=PRECISIONS, help="default: fp32, or a step graph's own")
    add(
        "--target",
        choices=TARGETS,
        help=f"what to make beside the step graph: {targets} (default: {ANY_ENGINE.makes})",
    )
    add("--input-rate", type=int, metavar="HZ", help="resample from this rate; for your own file, its own rate")
    add("--output-rate", type=int, metavar="HZ", help="resample to this rate")
    add("--hop", type=int, metavar="N", help="steps of the first time input a call (default: the fewest possible)")
    add("--streams", type=int, metavar="N", help="independent streams in one call (default: 1; for Triton, 64)")
    add("--no-optimize", action="store_true", help="the plain export: one Concat and one Slice a cache, then onnxsim")
    add("--name", type=_name, help="what the files, and a C library's symbols, are called (default: the model's name)")
    add("-o", "--output", type=Path, default=Path(), metavar="DIR", help="where to write (default: here)")

    add = made.add_argument_group("your own models").add_argument
    add("--attention-window", type=int, metavar="N", help="cut attention to the last N steps; this changes the model")
    add = partial(add, type=_for_input, action="append", default=[])
    add("--time-axis", metavar="[INPUT=]AXIS", help="every input's time axis, or one's, if the graph leaves it open")
    add("--input-hop", metavar="INPUT=N", help="another input's hop, if the graph leaves it open")

    add = made.add_argument_group("graphs with caches of their own").add_argument
    add("--context", type=int, metavar="N", help="put the last N steps before each hop, as Silero VAD's callers do")
    add = partial(add, action="append", default=[])
    add("--state", type=_pair, metavar="IN=OUT", help="a cache's input and output, if the graph leaves that open")
    add("--fix", type=_setting, metavar="INPUT=VALUE", help="make an input a constant")

    add = made.add_argument_group("precisions and targets").add_argument
    add("--calibration", type=Path, action="append", metavar="FILE", help="ranges from bwe-calibrate; one a model")
    add("--calibration-data", type=Path, metavar="DIR", help="a folder of real input to measure ranges on")
    add("--compute-capability", nargs="+", default=(), metavar="X.Y", help="the GPUs that an RTX engine is for")
    add("--polygraphy", action="store_true", help="also write inputs and FP32 outputs for `polygraphy run`")
    add("--cpu", choices=("neon", "avx2", "avx512"), default="neon", help="what --target c tunes for (default: neon)")
    add("--backend", choices=BACKENDS, default="auto", help="what --target triton runs on (default: native, else onnx)")
    return made


def _export(args: argparse.Namespace) -> None:
    from onnx.helper import set_model_props

    from bwe.calibration import conversion
    from bwe.export import origin, pipeline
    from bwe.export.reading import read_model
    from bwe.graph import report

    if args.output.exists() and not args.output.is_dir():
        raise BweError(f"{args.output} is a file; -o takes a folder")
    target = TARGETS[args.target] if args.target else ANY_ENGINE
    parts = pipeline.export_parts(
        args.model,
        hop=args.hop,
        streams=target.streams(args),
        optimize=not args.no_optimize,
        attention_window=args.attention_window,
        input_rate=args.input_rate,
        output_rate=args.output_rate,
        time_axes=dict(args.time_axis),
        input_hops=dict(args.input_hop),
        states=dict(args.state),
        fixed=dict(args.fix),
        context=args.context,
    )
    source = parts.graph
    contract = Contract.of(source)
    wanted = args.precision or contract.precision
    if args.polygraphy and contract.precision != "fp32":
        raise BweError(
            f"--polygraphy needs the FP32 results, and {contract.name} is {contract.precision}; give the model"
        )

    name = args.name or contract.name
    stem = _UNSAFE.sub("_", f"{name}.{wanted}")
    path = args.output / f"{stem}.onnx"
    is_input = path.exists() and any(Path(model).exists() and path.samefile(model) for model in args.model)
    if is_input and not (
        not parts.route
        and report.is_step_graph(read_model(path))
        and (name, wanted) == (contract.name, contract.precision)
    ):
        raise BweError(f"{path} is the input, and would be overwritten; choose another folder with -o")
    source_origin = replace(origin.trace(args.model, source, args.output), name=name)
    if not is_input:
        origin.check_files(source_origin, path)
    target.check(source, args.output, source_origin)

    graph = parts.converted(wanted, args.calibration or (), args.calibration_data) if args.precision else source
    named = replace(Contract.of(graph), name=name).to_json()
    set_model_props(graph, report.metadata(graph) | {METADATA_KEY: named, origin.KEY: source_origin.to_json()})
    print(*report.describe(graph), *conversion.describe(graph), sep="\n", flush=True)

    args.output.mkdir(parents=True, exist_ok=True)
    if not is_input:
        write_file(path, graph.SerializeToString())
    if args.polygraphy:
        from bwe.targets.tensorrt import polygraphy

        vectors = polygraphy.vectors(graph, source)
        write_file(inputs := path.with_suffix(".inputs.json"), vectors.inputs_json())
        write_file(outputs := path.with_suffix(".outputs.json"), vectors.outputs_json())
        print(f"to check it: {vectors.command(path, inputs, outputs)}", flush=True)

    target.build(Export(graph, source, path, args))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), _export, argv)
