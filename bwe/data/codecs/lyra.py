"""Lyra V2 at 3.2 kb/s, from the three TFLite files in `lyra/model_coeffs` of github.com/google/lyra."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bwe.data.codecs.base import Codec, from_pcm16, to_pcm16
from bwe.errors import BweError

FILES = ("soundstream_encoder.tflite", "quantizer.tflite", "lyragan.tflite")
STAGES = 16
UNUSED = -1


def lyra(folder: str) -> Codec:
    paths = [Path(folder).expanduser() / name for name in FILES]
    for path in paths:
        if not path.is_file():
            raise BweError(f"Lyra needs {path}: write lyra:FOLDER, naming lyra/model_coeffs of github.com/google/lyra")

    def transcode(frames: np.ndarray) -> np.ndarray:
        # New interpreters each time, because the encoder and the generator keep state.
        encoder, quantiser, generator = (Interpreter(str(path), num_threads=1) for path in paths)
        encoder.allocate_tensors()
        generator.allocate_tensors()
        quantise, restore = (quantiser.get_signature_runner(name) for name in ("encode", "decode"))
        decoded = []
        for frame in from_pcm16(frames):
            indices = quantise(input_frames=_run(encoder, frame), num_quantizers=np.array(STAGES, np.int32))["output_0"]
            indices[STAGES:] = UNUSED
            decoded.append(_run(generator, restore(encoding_indices=indices)["output_0"]))
        return to_pcm16(np.array(decoded))

    return Codec(16000, 0, transcode)


def _run(interpreter: Interpreter, value: np.ndarray) -> np.ndarray:
    port = interpreter.get_input_details()[0]
    interpreter.set_tensor(port["index"], value.reshape(port["shape"]))
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
