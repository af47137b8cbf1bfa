"""Overlap-add by a scatter."""

import numpy as np
import onnx
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.graph.report import describe
from tests.export.graphs import Builder, assert_natively, assert_streams, drive, noise, run_offline
from tests.speech import snr_db


def overlap_add(op, size, stride, start=0, ahead=0, reduction="add", end=None, kind=onnx.TensorProto.INT64):
    b = Builder()
    frames = b.Conv(b.input("x", "batch", 1, "time"), b.weights(size, 1, 1 + ahead), b.weights(size))
    count, values = b.length(frames, [2]), b.Reshape(b.Transpose(frames, perm=[0, 2, 1]), [0, -1])
    firsts = b.Mul(b.Unsqueeze(b.Range(0, b.Squeeze(count), 1), [1]), stride)
    places = b.Cast(b.Reshape(b.Add(firsts, start + np.arange(size)), [-1]), to=kind)
    zeros = b.ConstantOfShape(b.Concat(b.length(frames, [0]), b.Add(b.Mul(count, stride), start + size), axis=0))
    if op == "ScatterND":
        y = b.ScatterND(b.Transpose(zeros), b.Unsqueeze(places, [1]), b.Transpose(values), reduction=reduction)
        y = b.Transpose(y)
    else:
        y = b.ScatterElements(zeros, b.Expand(places, b.Shape(values)), values, axis=1, reduction=reduction)
    return b.model(b.Identity(b.Slice(y, [size // 2], [end], [1]) if end else b.Add(zeros, y), name="y"))


def assert_like(offline, step, hops):
    (name, found), *_ = drive(step, signals := noise(step, hops), hops).items()
    expected = run_offline(offline, signals)[name]
    assert snr_db(expected[:, : found.shape[1]], found) > 90


@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
@pytest.mark.parametrize(
    ("size", "stride", "start", "ahead"), [(8, 4, 0, 0), (10, 3, 2, 1), (4, 4, 0, 0), (2, 5, 1, 2), (3, 1, 0, 0)]
)
def test_frames_of_any_size(op, size, stride, start, ahead):
    offline = overlap_add(op, size, stride, start, ahead)
    assert_streams(offline, export_stream(offline), 30)
    assert_streams(offline, export_stream(offline, 3, streams=2), 10)


def test_indices_in_int32_and_native_code():
    step = export_stream(overlap_add("ScatterND", 10, 4, kind=onnx.TensorProto.INT32), 2)
    assert_streams(overlap_add("ScatterND", 10, 4), step, 10)
    assert_natively(step, 10)


def test_the_older_exporter_s_spelling_of_a_sum():
    step = export_stream(overlap_add("ScatterElements", 8, 4, reduction="none"), 2)
    assert "assumed to add up" in describe(step)[-1]
    assert_like(overlap_add("ScatterElements", 8, 4), step, 10)


def test_the_length_that_an_inverse_stft_freezes():
    step = export_stream(overlap_add("ScatterND", 8, 4, end=204), 2)
    assert "keeps only 200 steps" in describe(step)[-1]
    assert_streams(overlap_add("ScatterND", 8, 4, end=-4), step, 100)


def test_any_other_reduction_is_refused():
    with pytest.raises(BweError, match="does not add up"):
        export_stream(overlap_add("ScatterElements", 8, 4, reduction="mul"))
