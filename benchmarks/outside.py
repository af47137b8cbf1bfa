"""Other people's graphs: what each needs to export, how well it agrees, and its speed against ONNX Runtime."""

from __future__ import annotations

import argparse
import io
import logging
import shlex
import tempfile
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx

import bwe
from benchmarks import peers
from benchmarks.hop import flatten, our_calls, sample_hops
from benchmarks.timing import print_machine, print_table, side_by_side
from bwe.cli import export
from bwe.export.adoption.original import Original
from bwe.export.check import snr_db
from bwe.graph.report import REPORT_KEY, Report, metadata
from bwe.runtime.onnx import inference_session

SILERO = "--input-rate 16000 --hop 512"
# The files that are looked for in a folder, each with its title and its options.
PUBLIC = [
    ("gtcrn-stream.onnx", "GTCRN, streaming", ""),
    ("dtln-1-stream.onnx", "DTLN's first stage, streaming", ""),
    ("silero_vad.onnx", "Silero VAD 6, streaming", f"{SILERO} --context 64"),
    ("silero_vad_legacy.onnx", "Silero VAD 4, streaming", SILERO),
    ("deepfilternet3-enc.onnx", "DeepFilterNet3's encoder", ""),
    ("steerable-nafx-libtorch-dynamic.onnx", "Steerable NAFX", "--hop 64"),
    ("flashsr.onnx", "FlashSR", "--hop 160"),
]


def exported(path: Path, options: list[str], folder: Path) -> Path:
    with redirect_stdout(io.StringIO()):
        if export.main(["--model", str(path), *options, "--target", "onnx", "--name", "step", "-o", str(folder)]):
            raise SystemExit(f"{path} does not export")
    return next(folder.glob("step.*.onnx"))


def as_shipped(path: Path, step: Path, options: list[str], caches: dict[str, str]) -> peers.Step:
    """The `session.run` loop that a graph's authors write, on their own file."""
    args, layout = export.parser().parse_args(["--model", str(path), *options]), peers.Layout(step)
    model, session, contract = onnx.load(path), inference_session(path), bwe.load(step, "onnx").contract
    known = Original(model, caches, {})
    fixed = {name: dict(args.fix).get(name, args.input_rate) for name in known.inputs if name not in contract.inputs}
    original, (main, signal) = Original(model, caches, fixed), next(iter(contract.inputs.items()))
    sizes = [(0, (args.context or 0) * (axis == signal.axis)) for axis in range(layout.inputs[main].ndim)]
    feed = {name: layout.inputs[name] for name in contract.inputs} | {main: np.pad(layout.inputs[main], sizes)}
    feed |= original.zeros(original.settled({name: values.shape for name, values in feed.items()})) | original.fixed
    names, kept = (
        [*caches.values(), *contract.outputs],
        (slice(None),) * (signal.axis or 0) + (slice(signal.hop, None),),
    )

    def call(signals: peers.Signals) -> list[np.ndarray]:
        if args.context:
            signals = signals | {main: np.concatenate([feed[main][kept], signals[main]], signal.axis)}
        feed.update(signals)
        results = session.run(names, feed)
        feed.update(zip(caches, results, strict=False))
        return results[len(caches) :]

    return call


def measure(path: Path, options: list[str], folder: Path, seconds: float) -> list[str]:
    step = exported(path, options, folder)
    if caches := Report.from_json(metadata(onnx.load(step))[REPORT_KEY]).caches:
        theirs = as_shipped(path, step, options, caches)
    else:
        theirs = peers.onnx_runtime(exported(path, [*options, "--no-optimize"], folder / "plain"))
    native = bwe.load(step, "native")
    hops = sample_hops(step, native)
    calls = {"theirs": [partial(theirs, hop) for hop in hops], "native": our_calls(native, hops)}
    calls["onnx"] = our_calls(bwe.load(step, "onnx"), hops)
    expected, found = (np.concatenate([flatten(call()) for call in calls[key]]) for key in ("theirs", "native"))
    turns = {key: partial(lambda turn: next(turn)(), cycle(sequence)) for key, sequence in calls.items()}
    times = side_by_side(turns, seconds)
    return [
        f"`{shlex.join(options)}`" if options else "Nothing",
        f"{snr_db(expected, found):.0f} dB",
        *(f"{times[key] * 1e6:,.1f}" for key in ("theirs", "onnx", "native")),
        f"{times['theirs'] / times['native']:.3g}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "graphs",
        nargs="+",
        help="an ONNX file, in one argument with any options of bwe-export, or a folder that holds some of: "
        + ", ".join(name for name, _, _ in PUBLIC),
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for each cell")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    folders = [Path(each) for each in args.graphs if Path(each).is_dir()]
    cases = [
        (title, f / name, shlex.split(text)) for name, title, text in PUBLIC for f in folders if (f / name).exists()
    ]
    for each in (each for each in args.graphs if not Path(each).is_dir()):
        file, *options = [each] if Path(each).exists() else shlex.split(each)
        cases.append((f"`{Path(file).stem}`", Path(file), options))

    def row(title: str, path: Path, options: list[str]) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return [title, *measure(path, options, Path(folder), args.seconds)]

    print_machine("onnxruntime")
    header = ["Model", "Needs", "Agreement", "ONNX Runtime, µs", "Our ONNX backend, µs", "Native, µs", "Native's lead"]
    print_table(header, (row(*case) for case in cases))


if __name__ == "__main__":
    main()
