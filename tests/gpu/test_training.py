import numpy as np
import pytest

from bwe.cli.train import main
from bwe.store.checkpoint import open_checkpoint

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["fullband", "ubgan_guided", "streamwsr"])
def test_training_runs_on_cuda_in_mixed_precision(recipe, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch and a GPU")
    from tests.speech import write_corpus

    changes = [f"--set={change}" for change in ("pretrain.steps=4", "adversarial.steps=4", "mixed_precision=true")]
    options = ["--recipe", recipe, "-o", str(tmp_path / "run"), "--device", "cuda", "--workers", "2"]
    assert main([str(write_corpus(tmp_path / "corpus")), *options, *changes]) == 0
    tensors = open_checkpoint(tmp_path / "run/last.safetensors").tensors()
    assert all(np.isfinite(value).all() for value in tensors.values())
