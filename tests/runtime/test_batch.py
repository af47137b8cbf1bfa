import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwe
from tests.runtime.graphs import HOP, noise, running


@pytest.mark.parametrize("streams", [1, 3], ids=["sessions in turn", "batched graph"])
def test_slots_join_leave_and_reset_as_if_alone(streams):
    rng, batch = np.random.default_rng(0), running(guided=True, streams=streams).batch(3)
    alone = [running(guided=True).stream() for _ in range(3)]
    for turn in range(30):
        hops, codes, active = noise((3, HOP), turn), rng.integers(-1, 16, 3), rng.random(3) < 0.6
        hops[~active] = np.nan
        if turn % 7 == 6:
            batch.reset(turn % 3)
            alone[turn % 3].reset()
        out = batch.step(hops, active, side_info=codes)
        for slot, stream in enumerate(alone):
            assert_array_equal(out[slot], stream.step(hops[slot], codes[slot]) if active[slot] else 0)
    assert batch.stats.hops == 30


def test_refusals_leave_every_slot_alone():
    batch, untouched, hops = running().batch(2), running().batch(2), noise((2, HOP))
    for call, message in [
        (lambda: batch.step(hops[:1]), r"not \[2, 80\]"),
        (lambda: batch.step(hops * [[1], [np.nan]]), "NaN"),
        (lambda: batch.step(hops * np.float32([[1], [np.inf]])), "infinity"),
        (lambda: batch.step(hops * np.float32(1e9)), "beyond the limit"),
        (lambda: batch.step(hops, [0, 1, 1]), "2 booleans"),
        (lambda: batch.reset(2), "slots 0 to 1"),
        (lambda: running().batch(0), "from 1 to 1024"),
        (lambda: running().batch(10**9), "from 1 to 1024"),
        (lambda: running(streams=3).batch(2), "exported for 3 streams"),
        (lambda: running(streams=3).stream(), "model.batch"),
    ]:
        with pytest.raises(bwe.BweError, match=message):
            call()
    assert_array_equal(batch.step(hops), untouched.step(hops))
