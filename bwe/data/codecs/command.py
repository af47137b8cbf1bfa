"""Any codec that has command-line programs, such as the EVS reference.

`command:EVS_cod 7200 16 {input} {coded} && EVS_dec 16 {coded} {output}` runs each part without a shell. `{input}` and
`{output}` are raw 16-bit little-endian mono at 16 kHz (8 kHz for `command-nb:`). The lag is measured on the sample.
"""

from __future__ import annotations

import shlex
import subprocess
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy import signal

from bwe.audio import SAMPLE, read
from bwe.data.codecs.base import Codec
from bwe.errors import BweError

MOST_LAG_SECONDS = 0.2


def wideband_command(line: str) -> Codec:
    return _command(line, 16000)


def narrowband_command(line: str) -> Codec:
    return _command(line, 8000)


def _command(line: str, rate: int) -> Codec:
    if "{input}" not in line or "{output}" not in line:
        raise BweError("a codec command must read {input} and write {output}")
    commands = [list(words) for is_join, words in groupby(shlex.split(line), "&&".__eq__) if not is_join]

    def transcode(frames: np.ndarray) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, f"{name}.raw") for name in ("input", "coded", "output")}
            frames.astype("<i2").tofile(files["input"])
            for words in commands:
                for name, path in files.items():
                    words = [word.replace(f"{{{name}}}", str(path)) for word in words]
                _run(words)
            if not files["output"].is_file() or not files["output"].stat().st_size:
                raise BweError(f"the codec command wrote nothing to {{output}}: {line}")
            decoded = np.fromfile(files["output"], "<i2")
        return np.pad(decoded, (0, max(0, frames.size - len(decoded))))

    speech = read(SAMPLE, rate)[0][:, 0]
    reach = round(MOST_LAG_SECONDS * rate)
    decoded = Codec(rate, reach, transcode).late(speech)[: len(speech) + reach]
    # Differences weigh the frequencies more evenly, since codecs shift the phase of the lowest.
    return Codec(rate, int(np.abs(signal.correlate(np.diff(decoded), np.diff(speech), "valid")).argmax()), transcode)


def _run(words: list[str]) -> None:
    try:
        subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except OSError as error:
        raise BweError(f"cannot run the codec program {words[0]}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise BweError(
            f"the codec program {words[0]} failed with status {error.returncode}: {''.join(said)}"
        ) from error
