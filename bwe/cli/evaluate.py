"""bwe-eval: scores for a model, or for another tool's outputs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bwe.cli import common
from bwe.errors import BweError, needing_extra
from bwe.loading import PLAN_SUFFIXES, load
from bwe.runtime.model import Model
from bwe.store import sources

REPORT_VERSION = 1
USUAL_METRICS = ("lsd", "visqol", "2f", "stoi", "wer", "artefacts")
METRICS = (*USUAL_METRICS, "nisqa")  # whose weights are not for commercial use
WIDEBAND_CODECS = ("clean", "opus:9", "amr-wb:6.6")
RESAMPLING = "resampling"


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.make_parser(
        "bwe-eval",
        "Narrow and code full-band speech, widen it again, and score the result beside plain resampling.",
        "bwe-eval speech/ --model ubgan_blind --metrics lsd visqol artefacts --report scores.json",
    )
    parser.add_argument("data", type=Path, help="a recording, a folder of them, a VCTK folder, or a manifest")
    what = parser.add_mutually_exclusive_group()
    common.add_model_option(what, sources.WIDEBAND)
    what.add_argument("--write-inputs", type=Path, metavar="DIR", help="only write the inputs, for another tool")
    what.add_argument("--outputs", type=Path, metavar="DIR", help="score that tool's files, named as its inputs were")
    common.add_backend_options(parser)
    parser.add_argument("--encoder", metavar="MODEL", help="the side encoder of a guided step graph or plan")
    parser.add_argument(
        "--rates",
        type=common.positive(int),
        nargs=2,
        default=(16000, 32000),
        metavar=("IN", "OUT"),
        help="for another tool, or a model that takes any bandwidth (default: 16000 32000)",
    )
    parser.add_argument(
        "--codecs", nargs="+", metavar="CODEC", help=f"default: {' '.join(WIDEBAND_CODECS)}; below 16 kHz, clean"
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        choices=METRICS,
        default=USUAL_METRICS,
        help="default: all but nisqa; wer brings CER too",
    )
    parser.add_argument(
        "--seconds", type=common.positive(float), default=10, help="scored from the start of each file (default: 10)"
    )
    parser.add_argument(
        "--whisper", default="openai/whisper-base", metavar="MODEL", help="a Hugging Face name or a folder"
    )
    parser.add_argument("--no-baseline", action="store_true", help="leave out the rows of plain resampling")
    parser.add_argument("--report", type=Path, metavar="FILE.json", help="also write the scores, with each file's")
    return common.run_command(parser, _evaluate, argv)


def _evaluate(args: argparse.Namespace) -> None:
    with needing_extra("eval"):
        from bwe.data.corpus import find_recordings
        from bwe.evaluate import systems
        from bwe.evaluate.cost import cost
        from bwe.evaluate.protocol import Protocol, evaluate

        args.model = args.model or [sources.WIDEBAND]
        common.check_outputs([args.report], [args.data, *args.model])
        recordings = find_recordings(args.data, for_training=False)
        scored: dict[str, systems.System] = {} if args.no_baseline else {RESAMPLING: systems.Trial.resampled}
        facts: dict[str, Any] = {}
        rates = args.rates
        if args.outputs:
            scored[str(args.outputs)] = systems.folder_system(args.outputs)
        elif not args.write_inputs:
            model = load(args.model, args.backend, args.precision)
            if not model.plays_audio:
                raise BweError(f"{model.name} does not turn audio into audio, so it cannot be scored")
            scored[model.name] = systems.model_system(model, _encoder(model, args))
            if model.input_rate != model.output_rate:
                rates = model.input_rate, model.output_rate
            costs = [cost(each) for each in args.model if not each.lower().endswith(PLAN_SUFFIXES)]
            facts = model.describe() | {key: sum(each[key] for each in costs) for key in (costs[0] if costs else ())}

        codecs = list(dict.fromkeys(args.codecs or WIDEBAND_CODECS[: None if rates[0] >= 16000 else 1]))
        protocol = Protocol(recordings, rates[0], rates[1], codecs, args.seconds)
        if args.write_inputs:
            protocol.write_inputs(args.write_inputs)
            print(f"wrote {args.write_inputs}; process its files into another folder, and give that to --outputs")
            return
        rows = evaluate(protocol, scored, args.metrics, args.whisper)
    print(_table(rows))
    if "parameters" in facts:
        size = "{parameters:,} parameters, {gmacs:.3f} G multiply-accumulates ({gflops:.3f} GFLOP) a second"
        print(("\n{model}, {precision} on {backend}: " + size).format(**facts))
    if args.report:
        common.write_json(
            args.report, {"version": REPORT_VERSION, "rates": rates, "seconds": args.seconds, **facts, "rows": rows}
        )


def _encoder(model: Model, args: argparse.Namespace) -> Model | None:
    if not model.guided:
        return None
    source = sources.find(args.model[-1])
    name = args.encoder or (source.encoder() if source else sources.ENCODER)
    encoder = load(name, "auto" if model.backend == "tensorrt" else args.backend)
    if encoder.contract.weights != model.contract.weights:
        raise BweError(f"{name} has other weights than {args.model[-1]}; name its encoder with --encoder")
    return encoder


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [["codec", "system", *rows[0]["scores"]]]
    cells += [[row["codec"], row["system"], *(f"{score:.3f}" for score in row["scores"].values())] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


if __name__ == "__main__":
    raise SystemExit(main())
