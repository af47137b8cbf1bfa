"""A step graph with every kind of signal."""

import numpy as np
import onnx

from bwe.contract import METADATA_KEY, Contract, Signal

ODD = 'peak "é"\\ }\n'  # a name that has to be escaped


def mixer(streams=1, name="mixer"):
    """A leaky sum of two channels, with a code added, a control that scales it and one that is an integer."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        step (float[{streams}, 2, 8] audio, int32[{streams}, 1] side_info, float[{streams}] added_db,
              int32[{streams}] offset, float[{streams}, 2, 8] state_in_0)
          => (float[{streams}, 2, 8] audio_out, float[{streams}, 1] peak, float[{streams}, 2, 8] state_out_0)
        <int64[3] column = {{{streams}, 1, 1}}, float half = {{0.5}}> {{
            code_column = Reshape(side_info, column)
            offset_column = Reshape(offset, column)
            level = Reshape(added_db, column)
            whole = Add(code_column, offset_column)
            shift = Cast<to = 1>(whole)
            kept = Mul(state_in_0, half)
            total = Add(kept, audio)
            state_out_0 = Add(total, shift)
            added = Mul(state_out_0, level)
            audio_out = Add(state_out_0, added)
            flat = Flatten(audio_out)
            peak = ReduceMax<axes = [1]>(flat)
        }}""")
    model.graph.output[1].name = model.graph.node[-1].output[0] = ODD
    inputs = {
        "audio": Signal(2, 8),
        "side_info": Signal(1, 1, range=[0, 15], lost=-1),
        "added_db": Signal(None, 0, range=[-100, 20]),
        "offset": Signal(None, 0),
    }
    contract = Contract(inputs, {"audio_out": Signal(2, 8), ODD: Signal(1, 1)}, name, streams=streams)
    onnx.helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
    return model


def mixer_hop(rng):
    return {"audio": rng.uniform(-1, 1, (1, 2, 8)).astype("f4"), "side_info": rng.integers(-1, 16, (1, 1), np.int32)}
