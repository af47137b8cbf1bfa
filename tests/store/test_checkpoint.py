import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from bwe.errors import BweError
from bwe.store import sources
from bwe.store.checkpoint import METADATA_KEY, open_checkpoint, save_checkpoint


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.safetensors"
    save_checkpoint(path, {"family": "ubgan"}, {"w": np.arange(64, dtype=np.float16)}, {"stage": "pretrain"})
    return path


def test_version_1_opens_whole(path):
    checkpoint = open_checkpoint(path)
    assert (checkpoint.model, checkpoint.run, checkpoint.tensors()["w"][63]) == (
        {"family": "ubgan"},
        {"stage": "pretrain"},
        63,
    )


def test_damage_is_named(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + b"\0")
    with pytest.raises(BweError, match="checksum"):
        open_checkpoint(path).tensors()
    path.write_bytes(whole[:-9])
    with pytest.raises(BweError, match="damaged"):
        open_checkpoint(path)


def test_a_later_version_asks_for_an_upgrade(path):
    save_file({}, path, {METADATA_KEY: json.dumps({"version": 2})})
    with pytest.raises(BweError, match="upgrade"):
        open_checkpoint(path)


def test_a_variant_follows_a_colon_and_a_pickle_is_refused(path):
    assert sources.find(f"{path}:encoder").name == "a_encoder"
    assert sources.find("theirs.onnx") is None
    with pytest.raises(BweError, match="pickle"):
        sources.find("theirs.pt")
