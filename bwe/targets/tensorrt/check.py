"""Streams a new engine on the local GPU, against FP32."""

from __future__ import annotations

from contextlib import closing

import numpy as np
import onnx

from bwe.calibration.conversion import LIMITS_DB, describe_error
from bwe.calibration.feeds import Feed, Feeder
from bwe.calibration.graphs import as_float32
from bwe.calibration.streaming import Error, Reference, hops_of
from bwe.calibration.sums import with_fp16_sums
from bwe.errors import BweError
from bwe.runtime.backend import Session
from bwe.runtime.tensorrt import TensorRTBackend

HOPS = 1000
_PROBES = 4
_MARGIN_DB = 3


def check_engine(plan: bytes, graph: onnx.ModelProto, reference: onnx.ModelProto | None) -> Error:
    """The engine's error against `reference`, or against `graph` in FP32 arithmetic. Raises if it is too large."""
    with closing(TensorRTBackend(plan)) as backend:
        session = backend.session()
        reference = reference or as_float32(graph, rounding=False)
        expected = Reference.of(reference, Feeder(reference).probes(HOPS // _PROBES))
        error = expected.error_of(lambda feed: stream_session(session, feed))
    precision = backend.contract.precision
    if error.band_snr_db >= LIMITS_DB[precision]:
        return error
    # The engine is not to blame for what the graph itself loses, on probes that are unlike its calibration data.
    if error.band_snr_db > max(0, expected.error_of_graph(with_fp16_sums(graph)).band_snr_db - _MARGIN_DB):
        return error
    raise BweError(
        f"the engine's output is wrong on this GPU ({describe_error(error, precision)}), so no plan was written; "
        "try a wider --precision, or --no-optimize"
    )


def stream_session(session: Session, feed: Feed) -> Feed:
    """The outputs of one stream from the initial state."""
    session.reset()
    outputs: dict[str, list[np.ndarray]] = {name: [] for name in session.outputs}
    for inputs in hops_of(feed):
        for name, values in inputs.items():
            session.inputs[name][...] = values
        session.step()
        for name, values in session.outputs.items():
            outputs[name].append(values.copy())
    return {name: np.stack(hops) for name, hops in outputs.items()}
