"""bwe-calibrate: measure a model's INT8 ranges on real recordings."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from bwe.calibration import ranges, sensitivity
from bwe.calibration.record import SUFFIX
from bwe.cli.common import add_model_option, check_outputs, make_parser, positive, run_command
from bwe.contract import Contract
from bwe.export.pipeline import source_graph
from bwe.store import sources

BULK_SECONDS = 0.1


def _calibrate(args: argparse.Namespace) -> None:
    graph = source_graph(args.model, hop=args.hop, input_rate=args.input_rate)
    contract = Contract.of(graph)
    path = args.output
    if path.is_dir():
        path /= Path(contract.name).name + SUFFIX
    check_outputs([path], args.model)
    # At a longer hop the same values pass through the layers, in far fewer calls.
    if sources.find(args.model[0]) and not (args.hop or contract.members):
        signal = next(iter(contract.inputs.values()))
        graph = source_graph(args.model, hop=signal.hop * math.ceil(BULK_SECONDS * (signal.rate or 1) / signal.hop))
    calibration = sensitivity.calibrate(
        graph, args.data, method=args.method, seconds=args.seconds, target_db=args.target_db
    )
    calibration.save(path)

    kept = sorted((entry for entry in calibration.layers if not entry.int8), key=lambda entry: entry.band_snr_db)
    share = 1 - sum(entry.size for entry in kept) / sum(entry.size for entry in calibration.layers)
    print(
        f"{len(calibration.layers) - len(kept)} of {len(calibration.layers)} dense layers, with {share:.0%} of their "
        f"weights, go to INT8, at {calibration.band_snr_db:.1f} dB band SNR against FP32"
    )
    if bounded := sum(entry.bounded for entry in calibration.layers):
        print(f"{bounded} of those have weights that fit 16-bit sums, which speeds up x86 processors without VNNI")
    if kept:
        print("kept in float, with the band SNR if that layer alone were INT8:")
        print(*(f"  {entry.band_snr_db:6.1f} dB  {entry.name}" for entry in kept), sep="\n")
    if calibration.rounded:
        print("weights rounded to 8 bits even in a float layer, with the band SNR if they alone were:")
        print(*(f"  {entry.band_snr_db:6.1f} dB  {entry.name}" for entry in calibration.rounded), sep="\n")
    print(f"wrote {path}; give it to bwe-export --precision int8 as --calibration")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "bwe-calibrate",
        "Stream real recordings through a model, measure its INT8 ranges, and find the layers that must stay float.",
        "bwe-calibrate speech/ --model ubgan_blind -o ubgan_blind.calibration.json",
    )
    parser.add_argument(
        "data", type=Path, metavar="DIR", help="audio files, or .npz files with an array for each input"
    )
    add_model_option(parser, kinds="checkpoint, offline graph or FP32 step graph")
    parser.add_argument("-o", "--output", type=Path, default=Path(), help=f"a file or a folder (default: NAME{SUFFIX})")
    parser.add_argument(
        "--method", choices=ranges.METHODS, default="mse", help="how a range is chosen (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds", type=positive(float), default=sensitivity.SECONDS, help="audio to stream (default: %(default)g)"
    )
    parser.add_argument(
        "--target-db",
        type=positive(float),
        default=sensitivity.TARGET_DB,
        help="band SNR to keep; a higher one leaves more layers in float (default: %(default)g)",
    )
    parser.add_argument("--hop", type=int, help="as for bwe-export; a longer one is faster, and fits every hop")
    parser.add_argument("--input-rate", type=int, metavar="HZ", help="as for bwe-export")
    return run_command(parser, _calibrate, argv)
