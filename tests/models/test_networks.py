import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bwe.audio import resample
from bwe.errors import BweError
from bwe.models import build_network, filters
from bwe.train.recipe import load_recipe
from tests.speech import snr_db, speech

SMALL_WSR = {"family": "streamwsr", "channels": 16, "hidden_channels": 24, "blocks": 1, "heads": 2, "window_frames": 8}


def network_of(recipe):
    torch.manual_seed(0)
    return build_network(load_recipe(recipe).model).eval()


def run(network, narrow, factor=2):
    narrow = torch.from_numpy(narrow)[None, None]
    with torch.no_grad():
        return network(narrow, narrow.repeat_interleave(factor, 2))[0, 0].numpy()


@pytest.mark.parametrize(
    ("recipe", "parameters", "most_gmacs"),
    [
        ("ubgan_paper", 250e3, 0.22),
        ("ubgan_blind", 250e3, 0.22),
        ("ubgan_guided_paper", 364e3, 0.25),
        ("ubgan_guided", 364e3, 0.25),
        ("streamwsr_paper", 7.03e6, 2.12),
        ("streamwsr", 7.03e6, 2.12),
    ],
)
def test_sizes_are_the_papers(recipe, parameters, most_gmacs):
    network = network_of(recipe)
    with FlopCounterMode(display=False) as counter:
        run(network, speech(network.input_rates[0], 1))
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(parameters, rel=0.04)
    assert most_gmacs / 2 < counter.get_total_flops() / 2e9 <= most_gmacs


@pytest.mark.parametrize("recipe", ["ubgan_paper", "ubgan_guided"])
def test_ubgan_output_is_final_7_ms_before_the_last_hop_ends(recipe):
    network, audio = network_of(recipe), speech(16000, 1)
    changed = np.concatenate([audio[:8000], audio[:8000]])
    moved = np.flatnonzero(run(network, audio) != run(network, changed))
    assert 16000 - 7 * 32 <= moved[0] < 16000


@pytest.mark.parametrize("spectral_head", [False, True])
@pytest.mark.parametrize(("factor", "delay_ms"), [(2, 2), (4, 4), (8, 8)])
def test_streamwsr_looks_no_further_than_its_filter_and_forgets_beyond_its_window(factor, delay_ms, spectral_head):
    torch.manual_seed(0)
    network, rate = build_network({**SMALL_WSR, "spectral_head": spectral_head}).eval(), 16000 // factor
    audio = speech(rate, 1.5)
    changed = audio.copy()
    changed[rate // 2 : rate // 2 + 10] += 0.1
    moved = np.flatnonzero(run(network, audio, factor) != run(network, changed, factor))
    assert 8000 - delay_ms * 16 <= moved[0] < 8000
    assert moved[-1] < 8000 + 100 * 80


def test_the_two_filter_banks_join_into_an_aligned_resampler():
    narrow = speech(16000, 1)
    output = run(network_of("ubgan_blind"), narrow)
    assert snr_db(resample(narrow, 16000, 12000), resample(output, 32000, 12000)) > 50


def test_the_split_dft_equals_a_plain_one():
    audio, bins = speech(16000, 1), np.arange(240) + 0.5
    mel = filters.MelPower(16000, 480, 320, 80, pre_emphasis=False)(torch.from_numpy(audio)[None, None, None])
    frame = audio[30 * 320 - 480 : 30 * 320] * np.hanning(482)[1:-1] / 480
    power = np.abs(np.exp(-2j * np.pi * bins[:, None] * np.arange(480) / 480) @ frame) ** 2
    expected = filters.mel_filters(bins * 16000 / 480, 80, 8000) @ power / 2
    np.testing.assert_allclose(mel[0, :, 0, 29], expected, rtol=1e-3)


def test_the_quantiser_gives_16_levels_and_passes_gradients():
    encoder = network_of("ubgan_guided_paper").encoder.train()
    codes = encoder(torch.from_numpy(speech(32000, 1))[None, None])
    codes.sum().backward()
    assert codes.shape == (1, 50)
    assert set(codes.detach().round(decimals=4).flatten().tolist()) <= set(range(16))
    assert encoder.window.weight.grad.abs().sum() > 0


def test_training_loses_some_codes_and_evaluation_none():
    encoder, wide = network_of("ubgan_guided").encoder, torch.from_numpy(speech(32000, 0.2)).expand(64, 1, -1)
    assert (encoder.eval().transmit(wide) >= 0).all()
    assert 0.02 < (encoder.train().transmit(wide) == -1).float().mean() < 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "wavenet"}, "wavenet"),
        ({"family": "ubgan", "carier": True}, "carier"),
        ({"family": "ubgan", "detail": True}, "detail needs"),
        ({**SMALL_WSR, "heads": 3}, "heads"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(BweError, match=message):
        build_network(settings)
