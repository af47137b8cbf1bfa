"""bwe-encode: the side information that guides the far end's extension."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from bwe.cli.common import add_backend_options, add_model_option, check_outputs, make_parser, run_command
from bwe.loading import load
from bwe.store import sources
from bwe.widening.recordings import encode


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "bwe-encode",
        "Describe a recording's high band in 200 bit/s, for bwe-run --side-info.",
        "bwe-encode original.wav -o call.side --codec-delay-ms 6.5",
    )
    parser.add_argument("original", help="the recording before it is narrowed or coded, or - for standard input")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--codec-delay-ms", type=float, default=0, metavar="MS", help="how late the decoded speech comes (default: 0)"
    )
    add_model_option(parser, sources.ENCODER)
    add_backend_options(parser)
    return run_command(parser, _encode, argv)


def _encode(args: argparse.Namespace) -> None:
    models = args.model or [sources.ENCODER]
    check_outputs([args.output], [args.original, *models])
    with load(models, args.backend, args.precision) as encoder:
        side_info = encode(encoder, args.original, args.codec_delay_ms)
    side_info.write(args.output)
    hops, channels = side_info.codes.shape
    print(
        f"wrote {args.output}: {hops} codes of 4 bits" + (f" for each of {channels} channels" if channels > 1 else "")
    )
