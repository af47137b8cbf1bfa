"""Running graphs in ONNX Runtime exactly as they are written, to trace, check and measure them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bwe.contract import is_state, next_state
from bwe.errors import BweError
from bwe.runtime.onnx import inference_session, zeros_for

Values = dict[str, np.ndarray]


def literal_session(model: onnx.ModelProto, taps: Iterable[str] = (), **options: Any) -> ort.InferenceSession:
    """A session that runs the nodes as they are written, and is quick to open. The `taps` become outputs too."""
    tapped, outputs = onnx.ModelProto(), {value.name for value in model.graph.output}
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(taps) if name not in outputs)
    return inference_session(
        model.SerializeToString() + tapped.SerializeToString(),  # protobuf merges messages that follow each other
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        enable_mem_pattern=False,  # both keep what the longest run needed
        enable_cpu_mem_arena=False,
        **options,
    )


def run_quietly(session: ort.InferenceSession, feeds: Values) -> Values:
    """Every output by name. A failure, which ONNX Runtime reports with classes of its own, becomes a `BweError`."""
    options = ort.RunOptions()
    options.log_severity_level = 4
    try:
        return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds, options), strict=True))
    except Exception as error:
        text = str(error).strip()
        found = re.search(r"running (\w+) node\. Name:'(.*?)' Status Message: (?:\S+:\d+ .*?\) )?(.*)", text, re.S)
        raise BweError(f"node {found[2]!r} ({found[1]}) fails: {found[3][-200:]}" if found else text) from error


def initial_state(session: ort.InferenceSession) -> Values:
    return {value.name: zeros_for(value) for value in session.get_inputs() if is_state(value.name)}


def run_hops(session: ort.InferenceSession, hops: Iterable[Values], state: Values) -> Iterator[Values]:
    """Drive a step graph with each hop's signals, advancing `state`, and yield all its outputs by name."""
    for signals in hops:
        results = run_quietly(session, signals | state)
        state.update({name: results[next_state(name)] for name in state})
        yield results
