import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bwe
from bwe.cli.train import main
from bwe.export.pipeline import step_graph
from bwe.models import load_network
from bwe.store import sources
from bwe.store.checkpoint import open_checkpoint, save_checkpoint
from bwe.targets.tensorrt import build_engine
from bwe.train.recipe import load_recipe
from bwe.train.trainer import Run, train
from tests.speech import snr_db, speech, write_corpus

SHORT = [
    "data.batch_size=2",
    "data.crop_seconds=0.2",
    "data.crops_per_segment=24",
    "pretrain.steps=2",
    "adversarial.steps=2",
]
THIN = ["adversarial.adversary.channels=2"]
SMALL_UBGAN = [*THIN, "model.channels=[8,8,8,8,8,8]"]
SMALL_WSR = [*THIN, "model.channels=16", "model.hidden_channels=16", "model.blocks=1", "model.window_frames=8"]
SMALL_FULLBAND = ["model.channels=16", "model.memory_channels=8", "data.pool_segments=6", "adversarial.steps=0"]
RECIPES = ["ubgan_paper", "ubgan_blind", "ubgan_guided_paper", "ubgan_guided", "streamwsr_paper", "streamwsr"]
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def arguments(corpus, directory, recipe, *changes):
    settings = (word for change in (*SHORT, *changes) for word in ("--set", change))
    return [str(corpus), "--recipe", recipe, "-o", str(directory), *settings]


def weights(directory, name="last"):
    return open_checkpoint(directory / f"{name}.safetensors")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_through_both_stages(recipe, corpus, tmp_path):
    assert main(arguments(corpus, tmp_path, recipe, *(SMALL_WSR if "wsr" in recipe else SMALL_UBGAN))) == 0
    first, second = weights(tmp_path, "pretrain").tensors(), weights(tmp_path).tensors()
    assert weights(tmp_path).run["steps"] == {"pretrain": 2, "adversarial": 2}
    assert all(np.isfinite(value).all() for value in second.values())
    assert any(not np.array_equal(first[name], second[name].astype(np.float16)) for name in first)
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert {"train/adversarial", "train/features", "train/discriminator"} <= set(tags["scalars"])
    assert any(tag.startswith("validation/") for tag in tags["scalars"])
    assert "audio/output" in tags["audio"] and "spectrogram/output" in tags["images"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "variant"),
    [("ubgan_paper", ""), ("ubgan_guided_paper", ""), ("ubgan_guided_paper", "encoder"), ("streamwsr_paper", "8k")],
)
def test_the_papers_exact_models_train_export_and_stream(recipe, variant, corpus, tmp_path):
    assert main(arguments(corpus, tmp_path, recipe)) == 0
    name = f"{tmp_path / 'weights.safetensors'}:{variant}"
    graph = load_network(weights(tmp_path, "weights")).graphs()[variant]
    inputs = [speech(graph.inputs[0].rate, 3)[None, None], np.arange(150, dtype=np.int32)[None] % 16][
        : len(graph.inputs)
    ]
    expected = graph.run(*map(torch.from_numpy, inputs)).detach().numpy().ravel()
    for backend in ("onnx", "native"):
        assert snr_db(expected, bwe.load(name, backend).extend(*(value.ravel() for value in inputs))) > 90
    for precision in ("fp32", "fp16"):
        assert len(build_engine(step_graph(name, precision), "rtx").plan) > 10000


def test_training_lowers_the_validation_loss(corpus, tmp_path):
    changes = ["pretrain.steps=96", "adversarial.steps=0", "validate_every=8", "pretrain.optimiser.warmup_steps=0"]
    assert (
        main(arguments(corpus, tmp_path, "streamwsr", *SMALL_WSR, *changes, "pretrain.optimiser.learning_rate=0.01"))
        == 0
    )
    curve = [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("validation/band_level")]
    assert curve[-1] < 0.8 * curve[0]


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(corpus, tmp_path):
    def command(name):
        changes = [*SMALL_UBGAN, "adversarial.steps=24", "save_every=3"]
        return [sys.executable, "-m", "bwe.cli.train", *arguments(corpus, tmp_path / name, "ubgan_guided", *changes)]

    with subprocess.Popen(command("broken"), env=ONE_THREAD) as process:
        while (
            not (tmp_path / "broken/last.safetensors").exists()
            or weights(tmp_path / "broken").run["stage"] == "pretrain"
        ):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert weights(tmp_path / "broken").run["steps"]["adversarial"] < 24
    for name in ("broken", "whole"):
        subprocess.run(command(name), env=ONE_THREAD, check=True)
    assert weights(tmp_path / "broken").weights == weights(tmp_path / "whole").weights


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_every_step_and_says_how_to_go_on(number, corpus, tmp_path):
    def command(name, steps):
        changes = [*SMALL_FULLBAND, f"pretrain.steps={steps}", "pretrain.optimiser.cooldown=0", "validate_every=1"]
        return arguments(corpus, tmp_path / name, "fullband", *changes, "save_every=100000")

    run = [sys.executable, "-m", "bwe.cli.train", *command("stopped", 200), "--workers", "1"]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        run, env=ONE_THREAD, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=interruptible
    ) as process:
        assert any("step 2:" in line for line in process.stderr)
        os.killpg(process.pid, number)
        said = process.stderr.read()
    steps = weights(tmp_path / "stopped").run["steps"]["pretrain"]
    assert process.returncode == 130
    assert f"stopped at step {steps}," in said and "the same command goes on" in said and "Traceback" not in said
    for name in ("stopped", "whole"):
        assert main(command(name, steps + 2)) == 0
    for name, value in weights(tmp_path / "whole").tensors().items():
        np.testing.assert_allclose(weights(tmp_path / "stopped").tensors()[name], value, atol=1e-5)


@pytest.mark.parametrize(
    "place", ["bwe.train.learner.Learner.step", "torch.utils.data.dataloader._BaseDataLoaderIter.__next__"]
)
def test_no_worker_outlives_an_interrupt_whose_traceback_is_still_held(place, corpus, tmp_path, monkeypatch):
    """Workers ignore SIGTERM, so Python would wait for one for ever as it exits."""

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(place, interrupt)
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt) as held:
        train(Run(load_recipe("fullband", [*SHORT, *SMALL_FULLBAND]), corpus, tmp_path, workers=1))
    assert held.traceback and set(multiprocessing.active_children()) <= before


def test_fullband_learns_from_band_powers_and_its_checkpoint_runs(corpus, tmp_path):
    changes = [*SMALL_FULLBAND, "pretrain.steps=48", "validate_every=4", "pretrain.optimiser.warmup_steps=0"]
    assert main(arguments(corpus, tmp_path, "fullband", *changes, "pretrain.optimiser.learning_rate=0.02")) == 0
    for loss in ("band_structure", "telephone"):
        curve = [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars(f"validation/{loss}")]
        assert curve[-1] < 0.8 * curve[0]
    given = speech(48000, 1)
    expected = load_network(weights(tmp_path, "weights")).extend(torch.from_numpy(given)[None, None]).detach()
    assert snr_db(expected.numpy().ravel(), bwe.load(tmp_path / "weights.safetensors", "onnx").extend(given)) > 90


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('data.lines."44100 clean"=1', "a rate that divides 48000"),
        ('data.lines."8000 morse"=1', "unknown codec"),
        ("pretrain.losses.mel=1", "must weigh some of band_level"),
        (
            'pretrain.adversary={kind="stft",channels=2,objective="hinge",optimiser={learning_rate=1}}',
            "needs waveforms",
        ),
    ],
)
def test_what_fullband_cannot_learn_from_is_refused(change, cause, corpus, tmp_path, capsys):
    assert main(arguments(corpus, tmp_path, "fullband", *SMALL_FULLBAND, change)) == 1
    assert cause in capsys.readouterr().err


def test_two_processes_learn_together_from_different_data(corpus, tmp_path):
    script = tmp_path / "each.py"
    script.write_text(
        "import os, pathlib, sys\n"
        "from bwe.cli.train import main\n"
        "from bwe.train.learner import Learner\n"
        "step = Learner.step\n"
        "def watched(self, batch, *steps):\n"
        "    losses = step(self, batch, *steps)\n"
        "    sums = batch.wide.sum().item(), sum(p.sum().item() for p in self.network.parameters())\n"
        "    pathlib.Path(__file__).with_name(os.environ['RANK']).write_text('%r %r' % sums)\n"
        "    return losses\n"
        "Learner.step = watched\n"
        "sys.exit(main())\n"
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [*launch, script, *arguments(corpus, tmp_path / "run", "streamwsr", *SMALL_WSR)], env=ONE_THREAD, check=True
    )
    first, second = ((tmp_path / rank).read_text().split() for rank in "01")
    assert first[0] != second[0]
    assert first[1] == second[1]
    assert weights(tmp_path / "run").run["steps"] == {"pretrain": 2, "adversarial": 2}


def test_init_fine_tunes_a_bundled_model_and_the_checkpoint_runs(corpus, tmp_path):
    assert main([*arguments(corpus, tmp_path, "ubgan_guided", "adversarial.steps=0"), "--init", "ubgan_blind"]) == 0
    bundled, tuned = sources.find("ubgan_blind").checkpoint.tensors(), weights(tmp_path).tensors()
    assert 0 < max(np.abs(tuned[name] - bundled[name]).max() for name in bundled) < 0.01
    codes = bwe.load(f"{tmp_path / 'last.safetensors'}:encoder", "onnx").extend(speech(32000, 1))
    assert codes.shape == (50,)


def added_db(name):
    network = load_network(sources.find(name).checkpoint)
    wide = network.extend(torch.from_numpy(speech(16000, 2))[None, None]).detach().numpy().ravel()
    return 20 * np.log10(np.linalg.norm(np.fft.rfft(wide)[len(wide) * 9 // 32 :]))


def test_a_student_learns_from_fullband(corpus, tmp_path):
    bundled, quieter = sources.find("fullband").checkpoint, tmp_path / "quieter.safetensors"
    tensors = bundled.tensors()
    save_checkpoint(quieter, bundled.model, tensors | {"gains.bias": tensors["gains.bias"] - 1}, bundled.run)
    changes = ["pretrain.steps=20", "adversarial.steps=0", "pretrain.optimiser.warmup_steps=0", "ema_decay=0"]
    models = ["--init", "ubgan_blind", "--teacher", str(quieter)]
    assert main([*arguments(corpus, tmp_path, "ubgan_blind", *changes), *models]) == 0
    assert added_db(tmp_path / "weights.safetensors") < added_db("ubgan_blind") - 6


def test_a_student_learns_the_mean_of_its_teachers(corpus, tmp_path):
    bundled = sources.find("ubgan_blind").checkpoint
    tensors, louder = bundled.tensors(), tmp_path / "louder.safetensors"
    save_checkpoint(louder, bundled.model, tensors | {"gain.bias": tensors["gain.bias"] + 1.5}, bundled.run)
    changes = ["pretrain.steps=90", "adversarial.steps=0", "pretrain.optimiser.warmup_steps=0", "ema_decay=0"]
    models = ["--init", "ubgan_blind", "--teacher", "ubgan_blind", "--teacher", str(louder)]
    assert main([*arguments(corpus, tmp_path, "ubgan_blind", *changes), *models]) == 0
    low, high, student = map(added_db, ("ubgan_blind", louder, tmp_path / "weights.safetensors"))
    assert high > low + 9
    assert student == pytest.approx(20 * np.log10((10 ** (low / 20) + 10 ** (high / 20)) / 2), abs=1.5)


@pytest.mark.parametrize(
    ("recipe", "teacher", "cause"),
    [
        ("ubgan_blind", "streamwsr_8k", "a teacher must be a UBGAN"),
        ("streamwsr", "ubgan_blind", "must be a UBGAN too"),
        ("ubgan_blind", "nobody", "--teacher takes a .safetensors checkpoint"),
    ],
)
def test_an_unfit_teacher_is_refused(recipe, teacher, cause, corpus, tmp_path, capsys):
    assert main([*arguments(corpus, tmp_path, recipe), "--teacher", teacher]) == 1
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_another_model_is_refused_and_the_run_is_left_alone(corpus, tmp_path, capsys):
    assert main(arguments(corpus, tmp_path, "streamwsr", *SMALL_WSR, "adversarial.steps=0")) == 0
    before = weights(tmp_path).weights
    assert main(arguments(corpus, tmp_path, "ubgan_blind")) == 1
    assert main([*arguments(corpus, tmp_path / "other", "streamwsr", *SMALL_WSR), "--init", "ubgan_blind"]) == 1
    assert capsys.readouterr().err.count("another model") == 2
    assert weights(tmp_path).weights == before
