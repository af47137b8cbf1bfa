"""bwe-bench: per-hop latency, flat out and at the real hop rate, against a budget or an earlier run."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bwe.cli import common
from bwe.cli.common import positive
from bwe.cli.summary import describe_latency
from bwe.evaluate import bench
from bwe.loading import load
from bwe.store import sources


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.make_parser(
        "bwe-bench",
        "Measure a model's latency a hop. The exit status is 3 on a missed budget or a regression.",
        "bwe-bench --model ubgan_blind --budget-ms 2 --report new.json --baseline old.json",
    )
    add = parser.add_argument
    common.add_model_option(parser, sources.WIDEBAND)
    common.add_backend_options(parser)
    add("--input-rate", type=int, metavar="HZ", help="time the whole path from this rate (default: the model's own)")
    add("--output-rate", type=int, metavar="HZ", help="and to this one")
    add("--hop", type=int, metavar="N", help="input samples a call (default: the fewest possible)")
    add("--streams", type=positive(int), metavar="N", help="time a batch of this many streams")
    add("--seconds", type=positive(float), default=3, help="of each of the two runs (default: %(default)s)")
    add("--budget-ms", type=positive(float), metavar="MS", help="the limit for p99 in both runs")
    add("--strict", action="store_true", help="count the time that other programs take against the budget too")
    add("--baseline", type=Path, metavar="OLD.json", help="an earlier --report to compare with")
    add("--tolerance", type=positive(float), default=bench.TOLERANCE, help="slowdown to allow (default: %(default)s)")
    add("--report", "-o", type=Path, metavar="FILE.json", help="write the figures as JSON")
    add("--plot", type=Path, metavar="FILE.png", help="draw the histogram")
    return common.run_command(parser, _bench, argv)


def _bench(args: argparse.Namespace) -> int:
    models = args.model or [sources.WIDEBAND]
    common.check_outputs([args.report, args.plot], [*models, args.baseline])
    common.check_picture(args.plot)
    path = {name: getattr(args, name) for name in ("input_rate", "output_rate", "hop")}
    with load(models, args.backend, args.precision, **path) as model:
        limits = {
            name: getattr(args, name) for name in ("seconds", "streams", "budget_ms", "baseline", "tolerance", "strict")
        }
        measurement = bench.measure(model, **limits)
    report, stats = measurement.report, measurement.stats

    streams = f", {report['streams']} streams" if report["streams"] > 1 else ""
    print(f"{model}{streams}, {report['machine']}")
    print(f"{'ms a hop':<9}{'p50':>9}{'p99':>9}{'p99.9':>9}{'max':>9}{'hops':>9}  over budget  real-time factor")
    for name in stats:
        run = report[name]
        times = "".join(f"{run[key]:9.4f}" for key in ("p50_ms", "p99_ms", "p999_ms", "max_ms"))
        factor = f"{run['real_time_factor']:.4f}" if model.hop_ms else "-"
        print(f"{name.replace('_', ' '):<9}{times}{run['hops']:9}{run['misses']:13}{factor:>18}")
    if model.hop_ms:
        latency = describe_latency(model.hop_ms, model.delay_ms or 0, stats["paced"].p99_ms)
        print(f"{latency}; {report['paced']['missed_deadlines']} deadlines missed")
    if report["memory_mb"]:
        print(f"memory: {report['memory_mb']:.0f} MB for the whole process")

    if args.report:
        common.write_json(args.report, report)
    if args.plot:
        from bwe.evaluate.plots import plot_latency

        plot_latency(args.plot, {f"{model}, {name.replace('_', ' ')}": run for name, run in stats.items()})
    for problem in measurement.problems:
        print(f"bwe-bench: {problem}", file=sys.stderr)
    return common.BUDGET_MISSED if measurement.problems else 0
