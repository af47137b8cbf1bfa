"""The client of `benchmarks.triton`: calls at the real pace, through one gRPC stream. Runs in Triton's environment.

Arguments: ADDRESS MODEL SPEECH.npy CALLS SECONDS. Prints how many seconds after it was due each hop was answered.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc


def main(address: str, model: str, speech: str, calls: int, seconds: float) -> None:
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    config = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelConfig(service_pb2.ModelConfigRequest(name=model))
    ((name, dims),) = [(tensor.name, tensor.dims) for tensor in config.config.input if not tensor.optional]
    signal = json.loads(config.config.parameters["bwe.stream"].string_value)["inputs"][name]
    period = signal["hop"] / signal["rate"]
    hops = round(seconds / period)
    audio = np.resize(np.load(speech), (calls, hops, signal["hop"]))

    # Built beforehand, and read afterwards, so that the client is not what is measured.
    requests = []
    for hop, call in np.ndindex(hops, calls):
        request = service_pb2.ModelInferRequest(model_name=model, id=str(len(requests)))
        request.parameters["sequence_id"].int64_param = call + 1
        request.parameters["sequence_start"].bool_param = hop == 0
        request.parameters["sequence_end"].bool_param = hop == hops - 1
        request.inputs.add(name=name, datatype="FP32", shape=[1, *dims])
        request.raw_input_contents.append(audio[call, hop].tobytes())
        requests.append(request.SerializeToString())
    due = time.perf_counter() + 0.05 + np.arange(len(requests)) * period / calls  # the calls are spread over the hop

    def paced() -> Iterator[bytes]:
        for request, moment in zip(requests, due.tolist(), strict=True):
            if (wait := moment - time.perf_counter()) > 0:
                time.sleep(wait)
            yield request

    stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    late = np.full(len(requests), np.inf)
    for message, moment in [(message, time.perf_counter()) for message in stream(paced(), timeout=60)]:
        response = service_pb2.ModelStreamInferResponse.FromString(message)
        if response.error_message or not response.infer_response.raw_output_contents[0]:
            raise SystemExit(response.error_message or "the server's answer is empty")
        index = int(response.infer_response.id)
        late[index] = moment - due[index]
    print(json.dumps(late.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), float(sys.argv[5]))
