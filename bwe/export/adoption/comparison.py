"""The check of an adopted graph: both it and the original run on the same input, each feeding back its own state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx

from bwe import audio
from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.adoption.original import Original
from bwe.export.adoption.sizes import WAY_OUT
from bwe.export.adoption.timing import Call
from bwe.export.check import REQUIRED_SNR_DB, least_snr_db, nudged, snr_db
from bwe.graph.sessions import Values, initial_state, literal_session, run_hops

_LEAST_CALLS = 128
_MOST_RING_CALLS = 2048


def compare(
    step: onnx.ModelProto, original: Original, call: Call, calls: int, context: int, streams: int, longest_hops: int
) -> tuple[float, int]:
    """The worst output's SNR and the hops that it was measured over, each of which is `calls` calls of the original.

    That is twice the longest history, or two turns of what may be a ring. Raises below the limit.
    """
    shapes = [call.shapes[name] for name in original.caches]
    has_counter = any(math.prod(shape) == 1 for shape in shapes)
    ring = min(max(max(shape, default=1) for shape in shapes), _MOST_RING_CALLS) * has_counter
    hops = max(2 * longest_hops, -(-max(_LEAST_CALLS, 2 * ring) // calls), 4)
    reference = _Reference(original, call, context)
    feeds, made = zip(*(reference.case(hops, calls, seed) for seed in range(min(streams, 3))), strict=True)

    def by_hop(runs: Sequence[list[Values]], name: str, signal: Signal) -> np.ndarray:
        """`[hops, streams, *one stream's shape]`"""
        joined = [[_joined(run[hop * calls : (hop + 1) * calls], name, signal) for hop in range(hops)] for run in runs]
        return np.stack([joined[stream % len(runs)] for stream in range(streams)], 1)

    session = literal_session(step)
    taken = {x.name: x.shape for x in session.get_inputs()}
    signals = {name: by_hop(feeds, name, signal).reshape(hops, *taken[name]) for name, signal in call.inputs.items()}
    each_hop = ({name: values[hop, ...] for name, values in signals.items()} for hop in range(hops))
    results = [{name: x[name] for name in call.outputs} for x in run_hops(session, each_hop, initial_state(session))]
    scores = []
    for name, signal in call.outputs.items():
        expected, found = by_hop(made, name, signal), np.stack([each[name] for each in results])
        is_shaped = found.size == expected.size and (streams == 1 or found.shape[1:2] == (streams,))
        snr = snr_db(expected.ravel(), found.ravel()) if is_shaped else -math.inf
        if snr < REQUIRED_SNR_DB:
            again = [reference.run([nudged(each) for each in feed]) for feed in feeds]
            if snr < least_snr_db(snr_db(expected, by_hop(again, name, signal))):
                raise BweError(
                    f"at fixed shapes, output {name!r} agrees with the original to {snr:.0f} dB, not "
                    f"{REQUIRED_SNR_DB:.0f}, so some size seems to follow a value that changes. {WAY_OUT}"
                )
        scores.append(snr)
    return min(scores), hops


def _joined(calls: Sequence[Values], name: str, signal: Signal) -> np.ndarray:
    return calls[-1][name] if signal.axis is None else np.concatenate([each[name] for each in calls], signal.axis)


class _Reference:
    """The original, with a caller that puts the `context` before each call's new steps."""

    def __init__(self, original: Original, call: Call, context: int) -> None:
        self._original, self._call = original, call
        self._main, signal = next(iter(call.inputs.items()))
        self._axis, self._hop = signal.axis or 0, signal.hop - context

    def case(self, hops: int, calls: int, seed: int) -> tuple[list[Values], list[Values]]:
        """The new steps of each call, and what the original makes of them. An input with no time lasts a hop."""
        count = hops * calls
        main, noise = self._main, self._original.noise(self._call.shapes, count, seed)
        for name in (name for name, signal in self._call.inputs.items() if signal.axis is None):
            for index, each in enumerate(noise):
                each[name] = noise[index - index % calls][name]
        feed = [each | {main: each[main].take(range(self._hop), self._axis)} for each in noise]
        first = feed[0][main]
        if first.dtype.kind == "f" and first.size == self._hop:  # a voice detector would lie idle on noise
            speech = np.resize(audio.read(audio.SAMPLE)[0][:, 0], (count // 2, *first.shape)).astype(first.dtype)
            for each, samples in zip(feed[count // 2 :], speech, strict=False):
                each[main] = samples + each[main] / 256
        for _ in range(2):
            made = self.run(feed)
            if all(np.isfinite(values).all() for results in made for values in results.values()):
                return feed, made
            feed = [{name: np.asarray(abs(x)) for name, x in each.items()} for each in feed]  # as logs and roots need
        raise BweError(
            "the original gives NaN or infinity on noise, from caches of zeros. If a cache must start at another "
            "value, export the model so that it stores the difference from that; if an input must, give "
            "--fix INPUT=VALUE"
        )

    def run(self, feed: list[Values]) -> list[Values]:
        main, axis, shapes = self._main, self._axis, self._call.shapes
        window, whole = np.zeros(shapes[main], feed[0][main].dtype), []
        for each in feed:
            window = np.concatenate([np.split(window, [self._hop], axis)[1], each[main]], axis)
            whole.append(each | {main: window})
        try:
            made = self._original.run(whole, shapes)
        except BweError as error:
            raise BweError(
                f"the original does not last {len(feed)} calls: {error}. State has one size however long the stream "
                "is, so export the model with positions that wrap"
            ) from error
        for name in self._call.outputs:
            if len({np.shape(results[name]) for results in made}) > 1:
                raise BweError(f"output {name!r} changes its size from call to call; export the model with it padded")
        return made
