"""bwe-train: run or resume a recipe."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from bwe.cli.common import make_parser, run_command
from bwe.errors import BweError, needing_extra
from bwe.store import sources
from bwe.store.checkpoint import Checkpoint


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "bwe-train",
        "Train a model on full-band speech. The same command again goes on from the last checkpoint.",
        "bwe-train speech/ --init ubgan_blind -o runs/mine --set pretrain.steps=2000",
    )
    parser.add_argument("data", type=Path, help="a folder of audio, a VCTK folder, or a manifest")
    parser.add_argument("--recipe", help="a shipped recipe or a TOML file (default: --init's, else ubgan_blind)")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the run's folder (default: runs/RECIPE)")
    parser.add_argument("--init", metavar="MODEL", help="start from a bundled model or a checkpoint")
    parser.add_argument(
        "--teacher",
        action="append",
        default=[],
        metavar="MODEL",
        help="a UBGAN learns fullband's output, or the mean of several UBGANs', in place of the recordings",
    )
    parser.add_argument("--validation", type=Path, metavar="DATA", help="default: one training file in fifty")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting of the recipe"
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument(
        "--workers", type=int, default=0, metavar="N", help="processes that prepare data; a GPU needs several"
    )
    return run_command(parser, _train, argv)


def _train(args: argparse.Namespace) -> None:
    with needing_extra("train"):
        from bwe.train.recipe import load_recipe, recipe_of
        from bwe.train.trainer import Run, train
    init = _checkpoint(args.init, "--init") if args.init else None
    teachers = [_checkpoint(model, "--teacher") for model in args.teacher]
    name = args.recipe or (recipe_of(init.model) if init else sources.WIDEBAND)
    directory = args.output or Path("runs") / Path(name).stem
    recipe = load_recipe(name, args.set)
    run = Run(recipe, args.data, directory, args.validation, init, args.device, args.workers, teachers)
    with logging_redirect_tqdm([logging.getLogger("bwe")]):
        print(f"The weights are in {train(run)}; pass that to --model.")


def _checkpoint(model: str, option: str) -> Checkpoint:
    source = sources.find(model)
    if source is None:
        raise BweError(f"{option} takes a .safetensors checkpoint or one of {', '.join(sources.BUNDLED)}")
    return source.checkpoint


if __name__ == "__main__":
    raise SystemExit(main())
