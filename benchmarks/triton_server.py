"""A real Triton server on 127.0.0.1, for the benchmark and the tests.

It comes in the `nvidia-pytriton` wheel, which needs NumPy 1 and so Python 3.12. It and its clients run in an
environment of their own, which is made on first use from the `python3.12` on the path.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
REQUIREMENT = "nvidia-pytriton==0.7.0"
START_SECONDS = 600  # the first load compiles each model

ROOT = Path(__file__).parents[1]
_VERSION = "3.12"
ENVIRONMENT = ROOT / "build" / f"triton-python{_VERSION}"
PYTHON = ENVIRONMENT / "bin" / "python"
_PACKAGES = ENVIRONMENT / "lib" / f"python{_VERSION}" / "site-packages"
_LIBRARIES = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
_TRITON = _PACKAGES / "pytriton" / "tritonserver"


@dataclass(frozen=True)
class Server:
    """`address` takes gRPC."""

    address: str
    pid: int


def install() -> None:
    """Make the environment, unless it is there and was made for today's dependencies."""
    stamp, wanted = ENVIRONMENT / "installed", REQUIREMENT.encode() + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    variables = os.environ | {"PYENV_VERSION": _VERSION}  # or pyenv would follow .python-version
    subprocess.run([f"python{_VERSION}", "-m", "venv", "--clear", ENVIRONMENT], check=True, env=variables)
    for action in (["install", "--no-compile", REQUIREMENT, ROOT], ["uninstall", "-y", "bwe-edge"]):
        subprocess.run([PYTHON, "-I", "-m", "pip", "-q", *action], check=True, stdout=sys.__stderr__)
    (_PACKAGES / "checkout.pth").write_text(str(ROOT))  # in place of that copy, which would go stale
    stub = _TRITON / "backends" / "python" / "triton_python_backend_stub"
    stub.unlink(missing_ok=True)
    stub.symlink_to(Path("../../python_backend_stubs", _VERSION, stub.name))
    stamp.write_bytes(wanted)


@contextmanager
def serving(repository: Path, *options: str, python: Path = PYTHON) -> Iterator[Server]:
    """Serve `repository` in the environment of `python`, once every model is loaded. gRPC is the only open port."""
    install()
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        str(_TRITON / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={_TRITON / 'backends'}",
        f"--grpc-address={HOST}",
        f"--grpc-port={port}",
        *(f"--allow-{endpoint}=false" for endpoint in ("http", "metrics", "sagemaker", "vertex-ai")),
        "--grpc-infer-allocation-pool-size=100000",  # see docs/triton.md
        "--exit-timeout-secs=10",
        *options,
    ]
    variables = {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # how the backend chooses its environment
        "LD_LIBRARY_PATH": subprocess.check_output([PYTHON, "-c", _LIBRARIES], text=True).strip(),
    }
    log = repository / "server.log"
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file)
    try:
        end = time.monotonic() + START_SECONDS
        while b"Started GRPCInferenceService" not in log.read_bytes():
            if process.poll() is not None or time.monotonic() > end:
                raise RuntimeError(f"Triton did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.1)
        yield Server(f"{HOST}:{port}", process.pid)
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
