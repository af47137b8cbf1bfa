"""The check of an adopted graph: both it and the original run on the same noise, each feeding back its own state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.adoption.original import Original
from bwe.export.adoption.timing import Call
from bwe.export.check import REQUIRED_SNR_DB, snr_db
from bwe.graph.sessions import Values, initial_state, literal_session, run_hops

_LEAST_CALLS = 128
_MOST_RING_CALLS = 1024


def compare(
    step: onnx.ModelProto, original: Original, call: Call, calls: int, context: int, streams: int, longest_hops: int
) -> tuple[float, int]:
    """The worst output's SNR and the hops that it was measured over, each of which is `calls` calls of the original.

    That is twice the longest history, or the longest axis of a cache, which may be a ring. Raises below the limit.
    """
    ring = min(max(max(call.shapes[name], default=1) for name in original.caches), _MOST_RING_CALLS)
    counts = any(original.dtypes[name].kind != "f" or np.prod(call.shapes[name]) == 1 for name in original.caches)
    hops = max(2 * longest_hops, -(-max(_LEAST_CALLS, 2 * ring * counts) // calls), 4)
    cases = [_case(original, call, hops * calls, context, seed) for seed in range(min(streams, 3))]
    session = literal_session(step)
    shapes = {value.name: value.shape for value in session.get_inputs()}

    def signals(hop: int) -> Values:
        chosen = [cases[stream % len(cases)][0][hop * calls : (hop + 1) * calls] for stream in range(streams)]
        return {n: np.stack([_joined(x, n, s) for x in chosen]).reshape(shapes[n]) for n, s in call.inputs.items()}

    found = [
        {n: x[n] for n in call.outputs} for x in run_hops(session, map(signals, range(hops)), initial_state(session))
    ]
    scores = []
    for name, signal in call.outputs.items():
        by_case = [[_joined(x[hop * calls : (hop + 1) * calls], name, signal) for hop in range(hops)] for _, x in cases]
        expected = np.stack([by_case[stream % len(cases)] for stream in range(streams)], 1)
        got = np.stack([results[name] for results in found])
        is_shaped = got.size == expected.size and (streams == 1 or got.shape[1] == streams)
        scores.append((snr_db(expected.ravel(), got.ravel()) if is_shaped else -np.inf, name))
    snr, name = min(scores)
    if snr < REQUIRED_SNR_DB:
        raise BweError(
            f"at fixed shapes, output {name!r} agrees with the original to {snr:.0f} dB, not {REQUIRED_SNR_DB:.0f}. "
            "If a size or a loop's length follows an input's value, give --fix INPUT=VALUE; if the graph magnifies "
            "rounding errors, give --no-optimize"
        )
    return snr, hops


def _joined(calls: Sequence[Values], name: str, signal: Signal) -> np.ndarray:
    return calls[-1][name] if signal.axis is None else np.concatenate([each[name] for each in calls], signal.axis)


def _case(original: Original, call: Call, count: int, context: int, seed: int) -> tuple[list[Values], list[Values]]:
    """The new steps of `count` calls, and what the original makes of them."""
    main, signal = next(iter(call.inputs.items()))
    axis, hop = signal.axis or 0, signal.hop - context
    noise = original.noise(call.shapes, count, seed)
    timeless = {name: noise[0][name] for name, each in call.inputs.items() if each.axis is None}
    fresh = [each | timeless | {main: each[main].take(range(hop), axis)} for each in noise]
    for _ in range(2):
        window, whole = np.zeros_like(noise[0][main]), []
        for each in fresh:
            window = np.concatenate([window.take(range(hop, signal.hop), axis), each[main]], axis)
            whole.append(each | {main: window})
        try:
            expected = original.run(whole, call.shapes)
        except BweError as error:
            raise BweError(
                f"the original does not last {count} calls on noise: {error}. State must have one size however long "
                "the stream is, so export the model with positions that wrap"
            ) from error
        for name in call.outputs:
            if len({np.shape(results[name]) for results in expected}) > 1:
                raise BweError(f"output {name!r} changes its size from call to call; export the model with it padded")
        if all(np.isfinite(values).all() for results in expected for values in results.values()):
            return fresh, expected
        fresh = [{name: np.asarray(abs(x)) for name, x in each.items()} for each in fresh]  # as logs and roots need
    raise BweError(
        "the original gives NaN or infinity on noise, from caches of zeros. If a cache must start at another value, "
        "export the model so that it stores the difference from that; if an input must, give --fix INPUT=VALUE"
    )
