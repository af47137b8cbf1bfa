"""Single hops with warm state, and their FP32 results, in the files with which Polygraphy checks an engine."""

from __future__ import annotations

import json
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from polygraphy.comparator import RunResults
from polygraphy.json import to_json

from bwe.calibration.conversion import LIMITS_DB
from bwe.calibration.feeds import Feeder
from bwe.calibration.graphs import as_float32
from bwe.calibration.streaming import BEST_DB, hops_of
from bwe.calibration.sums import with_fp16_sums
from bwe.contract import Contract
from bwe.export.check import snr_db
from bwe.graph.editable import declared
from bwe.graph.report import REPORT_KEY, metadata
from bwe.graph.sessions import Values, initial_state, literal_session, run_hops

HOPS = 4
_MARGIN_DB = 6  # for another order of summing, below what the precision costs on a CPU


@dataclass(frozen=True)
class Vectors:
    """Each hop's inputs and outputs, state included, the SNR that outputs should reach, and any that get less."""

    inputs: list[Values]
    outputs: list[Values]
    limit_db: float
    lower_limits_db: dict[str, int]

    def inputs_json(self) -> bytes:
        return to_json(self.inputs).encode()

    def outputs_json(self) -> bytes:
        results = RunResults()
        results.add(self.outputs, runner_name="fp32")
        return to_json(results).encode()

    def command(self, graph: Path, inputs: Path, outputs: Path) -> str:
        files = ["--load-inputs", str(inputs), "--load-outputs", str(outputs)]
        comparison = ["--compare", "snr", "--snr-threshold", f"{self.limit_db:g}"]
        comparison += [f"{name}:{limit}" for name, limit in self.lower_limits_db.items()]
        return shlex.join(["polygraphy", "run", str(graph), "--onnxrt", *files, *comparison])


def vectors(graph: onnx.ModelProto, reference: onnx.ModelProto) -> Vectors:
    """The loudest hops of the speech probe once every cache is full, in the types of `graph`.

    `reference` is the FP32 step graph that `graph` was converted from.
    """
    feeder, first = Feeder(reference), next(iter(Contract.of(reference).inputs))
    warm = json.loads(metadata(reference).get(REPORT_KEY, "{}")).get("checked_hops", 0)  # more than the longest cache
    feed = feeder.probes(warm + max(HOPS, len(feeder.probes()["speech"][first])))["speech"]
    levels = [np.linalg.norm(hop.astype(float)) for hop in feed[first][warm:]]
    chosen = warm + np.argsort(levels, kind="stable")[-HOPS:]

    types = {value.name: declared(value)[0] for value in graph.graph.input}
    session = literal_session(reference)
    state, inputs, outputs = initial_state(session), [], []
    for index, signals in enumerate(hops_of(feed)):
        given = signals | state
        (results,) = run_hops(session, [signals], state)
        if index in chosen:
            inputs.append({name: values.astype(types[name]) for name, values in given.items()})
            outputs.append(results)
    limit_db = LIMITS_DB[Contract.of(graph).precision]
    reached = {name: snr - _MARGIN_DB for name, snr in _worst_snrs_db(graph, inputs, outputs).items()}
    return Vectors(inputs, outputs, limit_db, {name: math.floor(x) for name, x in reached.items() if x < limit_db})


def _worst_snrs_db(graph: onnx.ModelProto, inputs: list[Values], outputs: list[Values]) -> dict[str, float]:
    """What `graph` itself gives each output. A small inner state may be much noisier than the signals."""
    session = literal_session(as_float32(with_fp16_sums(graph), rounding=True))
    widened = ({n: x.astype(np.float32) if x.dtype == np.float16 else x for n, x in hop.items()} for hop in inputs)
    pairs = list(zip(outputs, run_hops(session, widened, {}), strict=True))
    return {name: max(-BEST_DB, min(snr_db(a[name], b[name]) for a, b in pairs)) for name in outputs[0]}
