"""Makes calls with Triton's own client, in Triton's environment: `python client.py ADDRESS MODEL < CALLS > ANSWERS`.

Each call has a thread and a gRPC stream. It is a list of requests, each with `inputs`, `options` for the client, and
`pause`, the seconds to wait first. An answer is the outputs by name, or an error's message.
"""

import json
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient import grpc
from tritonclient.utils import np_to_triton_dtype


def call(address, model, requests, together):
    results, answers = queue.Queue(), []
    with grpc.InferenceServerClient(address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        together.wait()
        for request in requests:
            time.sleep(request["pause"])
            arrays = {name: np.array(values, dtype) for name, (dtype, values) in request["inputs"].items()}
            inputs = [
                grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
                for name, array in arrays.items()
            ]
            client.async_stream_infer(model, inputs, **request["options"])
            result = results.get(timeout=120)
            if isinstance(result, Exception):
                answers.append(str(result))
            else:
                answers.append({x.name: result.as_numpy(x.name).tolist() for x in result.get_response().outputs})
    return answers


if __name__ == "__main__":
    calls = json.load(sys.stdin)
    barrier = threading.Barrier(len(calls), timeout=120)
    with ThreadPoolExecutor(len(calls)) as pool:
        json.dump(list(pool.map(lambda requests: call(*sys.argv[1:], requests, barrier), calls)), sys.stdout)
