"""bwe-run and bwe-run-trt: widen files, folders or a live pipe."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event

from bwe.audio import PIPE, SAMPLE, AudioReader, Layout, is_pipe
from bwe.audio.finding import SUFFIXES
from bwe.cli import common
from bwe.cli.common import positive
from bwe.cli.outputs import Pair, pair_up
from bwe.cli.summary import Summary
from bwe.contract import ADDED_DB_RANGE
from bwe.errors import BweError
from bwe.loading import load, load_plan
from bwe.runtime.model import Model
from bwe.runtime.ports import in_range
from bwe.runtime.side_info import SideInfo
from bwe.store import sources
from bwe.widening.chain import check_layout
from bwe.widening.recordings import Result, Widener

RAW_FORMATS = {"s16le": "PCM_16", "f32le": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.make_parser(
        "bwe-run", "Widen narrow speech, hop by hop: files, folders or a live pipe.", "bwe-run call.wav -o wide.wav"
    )
    _add_options(parser)
    common.add_model_option(parser, sources.DEFAULT)
    common.add_backend_options(parser)

    def load_models(args: argparse.Namespace) -> list[Model]:
        return [load(model, args.backend, args.precision) for model in args.model or ()]

    return common.run_command(parser, partial(_run, parser, load_models), argv)


def main_trt(argv: Sequence[str] | None = None) -> int:
    parser = common.make_parser(
        "bwe-run-trt", "bwe-run on a TensorRT engine from bwe-export.", "bwe-run-trt ubgan_blind.fp16.plan call.wav"
    )
    parser.add_argument("model", nargs=1, metavar="ENGINE.plan")
    _add_options(parser)
    parser.set_defaults(backend="tensorrt", precision=None)
    return common.run_command(parser, partial(_run, parser, _load_engine), argv)


def _load_engine(args: argparse.Namespace) -> list[Model]:
    from bwe.runtime.cuda import NoGpuError
    from bwe.runtime.tensorrt import plan_contract

    plan = Path(args.model[0])
    try:
        return [load_plan(plan)]
    except NoGpuError as error:
        name = plan_contract(plan).name
        command = ["bwe-run", *(args.inputs or ["--sample"])]
        command += ["--model", name if name in sources.BUNDLED else str(plan.with_suffix(".onnx"))]
        for option in ("output", "side_info", "rate", "added_db", "input_rate", "format", "output_format", "channels"):
            if value := getattr(args, option):
                command += [f"--{option.replace('_', '-')}", str(value)]
        raise BweError(f"{error}; on the CPU, run: {shlex.join(command)}") from error


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="IN", help="audio files or folders, or - for standard input")
    add("--sample", action="store_true", help="use the bundled speech sample as the input")
    add("-o", "--output", metavar="OUT", help="a file, a folder, or - (default: IN.wide.wav, never replacing a file)")
    add("--rate", type=positive(int), metavar="HZ", help="the output's rate")
    add("--added-db", type=float, default=0, metavar="DB", help="turn what fullband adds up or down")
    add("--side-info", type=Path, metavar="FILE", help="codes from bwe-encode, for the guided model")
    add("--jobs", type=positive(int), metavar="N", help="recordings at once (default: one a core)")
    timing = parser.add_mutually_exclusive_group().add_argument
    timing("--budget-ms", type=positive(float), metavar="MS", help="exit with status 3 if a hop's p99 is over this")
    timing("--throughput", action="store_true", help="take several hops a call, and report no latency")
    add("--report", type=Path, metavar="FILE.json", help="write the summary as JSON")
    add("--plot", type=Path, metavar="FILE.png", help="draw the spectrograms and the latency")
    raw = parser.add_argument_group("raw PCM").add_argument
    raw("--input-rate", type=positive(int), metavar="HZ", help="the input is raw PCM at this rate")
    raw(
        "--format", choices=RAW_FORMATS, help="of raw input and of output to a pipe, which is then raw (default: s16le)"
    )
    raw("--output-format", choices=RAW_FORMATS, help="of raw output, if it is not to be that of --format")
    raw("--channels", type=positive(int), metavar="N", help="of raw input (default: 1)")


def _run(
    parser: argparse.ArgumentParser, load_models: Callable[[argparse.Namespace], list[Model]], args: argparse.Namespace
) -> int:
    if bool(args.inputs) == args.sample:
        parser.error("name the recordings to widen, or give --sample")
    if args.channels and not args.input_rate:
        parser.error("--channels describes raw input, which needs --input-rate too")
    pairs, passed_over = pair_up(args.inputs or [str(SAMPLE)], args.output, raw=bool(args.input_rate))
    subtype = RAW_FORMATS[args.format or "s16le"]
    raw_input = args.input_rate and Layout(args.input_rate, args.channels or 1, subtype)
    _check(args, pairs, raw_input)
    widener = Widener(
        backend=args.backend,
        precision=args.precision,
        output_rate=args.rate,
        side_info=args.side_info and SideInfo.read(args.side_info),
        budget_ms=args.budget_ms,
        throughput=args.throughput,
        added_db=args.added_db,
        raw_input=raw_input,
        raw_subtype=RAW_FORMATS.get(args.output_format, subtype if args.input_rate or args.format else None),
        draw=bool(args.plot),
        models=load_models(args),
    )
    summary = Summary(args.throughput, passed_over)
    target = pairs[0][1]
    say = partial(_say, to_stderr=is_pipe(target))
    if args.sample:
        say(f"the sample is {SAMPLE}")
    status = 0
    if len(pairs) > 1:
        # Streams that share a core would be timed waiting for each other.
        _run_many(widener, pairs, summary, args.jobs or (1 if args.budget_ms else _cores()), parser.prog)
    else:
        result = _run_one(widener, pairs[0])
        say(summary.add(result))
        status = common.INTERRUPTED if result.interrupted else 0
        if args.plot:
            from bwe.evaluate.plots import plot_run

            plot_run(args.plot, result.spectrograms or (), {} if args.throughput else summary.stats)
    for line in summary.lines():
        say(line)
    if args.report:
        common.write_json(args.report, summary.report())
    if summary.failures:
        raise BweError(f"{len(summary.failures)} of {len(pairs)} recordings failed")
    if args.budget_ms and (slow := summary.over_budget()):
        _say(f"{parser.prog}: the p99 of {slow[0].name} is over the budget of {args.budget_ms:g} ms", to_stderr=True)
        return common.BUDGET_MISSED
    return status


def _check(args: argparse.Namespace, pairs: list[Pair], raw_input: Layout | None) -> None:
    """Refuse what can be seen to be wrong before a model is loaded, and make the output folders."""
    in_range(args.added_db, "--added-db", ADDED_DB_RANGE)
    if args.rate:
        check_layout(args.rate)
    if raw_input:
        check_layout(raw_input.rate, raw_input.channels)
    if len(pairs) > 1 and (args.side_info or args.plot):
        raise BweError("--side-info and --plot are for one recording at a time")
    common.check_picture(args.plot)
    for source, target in pairs:
        if args.input_rate and Path(source).suffix.lower() in SUFFIXES:
            raise BweError(f"{source} states its own rate; --input-rate is for raw PCM, and --rate sets the output's")
        if source == PIPE and os.isatty(0):
            raise BweError("standard input is a terminal; pipe audio in, or name a file")
        if target == PIPE and os.isatty(1):
            raise BweError("refusing to write audio to a terminal; give -o FILE, or pipe it to a player")
        if isinstance(target, Path) and args.output:
            target.parent.mkdir(parents=True, exist_ok=True)
    sources = ["/dev/stdin" if source == PIPE and Path("/dev/stdin").is_file() else source for source, _ in pairs]
    named = [target for _, target in pairs if isinstance(target, str) and target != PIPE]
    common.check_outputs([*named, args.report, args.plot], [*sources, args.side_info, *(args.model or ())])
    if len(pairs) == 1 and not is_pipe(pairs[0][0]):
        with AudioReader(pairs[0][0], raw_input) as reader:
            next(reader.blocks(1))


def _run_one(widener: Widener, pair: Pair) -> Result:
    if not sys.stderr.isatty() or PIPE in pair:
        return widener.run(*pair)
    from tqdm import tqdm

    with tqdm(bar_format="{n:.0f} s of audio [{elapsed}]", delay=1, leave=False) as bar:
        return widener.run(*pair, bar.update)


def _run_many(widener: Widener, pairs: list[Pair], summary: Summary, jobs: int, prog: str) -> None:
    from tqdm import tqdm

    stopping = Event()

    def stop_if_asked(_: float) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt

    with ExitStack() as stack:
        pool = ThreadPoolExecutor(jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(stopping.set)
        bar = stack.enter_context(tqdm(total=len(pairs), unit="file", leave=False))
        sources = {pool.submit(widener.run, *pair, stop_if_asked): str(pair[0]) for pair in pairs}
        for future in as_completed(sources):
            source = sources.pop(future)
            with bar.external_write_mode():
                try:
                    _say(summary.add(future.result()))
                except (BweError, OSError) as error:
                    summary.failures.append({"input": source, "error": str(error)})
                    _say(f"{prog}: {error}" if source in str(error) else f"{prog}: {source}: {error}", to_stderr=True)
            bar.update()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _say(line: str, to_stderr: bool = False) -> None:
    """Print a line, escaping any part of a file's name that the terminal's encoding lacks."""
    file = sys.stderr if to_stderr else sys.stdout
    encoding = file.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=file)
