"""Modules that go from a waveform to spectra and back."""

import pytest
import torch
from torch import nn

import bwe
from tests.export.graphs import assert_natively, contract, drive, noise
from tests.speech import snr_db

pytestmark = pytest.mark.filterwarnings("ignore")


def low_passed(spectra):
    spectra[:, 9:] = 0
    return spectra


MASKS = {
    "real": lambda x, mask: mask * x,
    "polar": lambda x, mask: torch.polar(x.abs() * mask, x.angle()),
    "phase": lambda x, mask: torch.abs(x) ** 0.5 * mask * torch.exp(1j * torch.angle(x)),
    "complex": lambda x, mask: x * torch.complex(mask, 1 - mask).conj() / (2 + 1j * mask),
    "parts": lambda x, mask: (x.real * mask + 1j * x.imag) - x / 3,
    "pairs": lambda x, mask: torch.view_as_complex((torch.view_as_real(x) * mask[..., None]).contiguous()),
    "bands": lambda x, mask: torch.cat([x[:, :5], (x * mask).mT.permute(0, 2, 1)[:, 5:]], 1),
    "gate": lambda x, mask: low_passed(torch.where(mask > 0.5, x, 0.1 * x)),
    "newer exporter": lambda x, mask: (1j * x.mT * mask.mT).mT,
}


class Enhancer(nn.Module):
    def __init__(self, mask, window=torch.hann_window, keeps_length=False, recurrent=False, **framing):
        super().__init__()
        self.mask, self.keeps_length, self.framing = MASKS[mask], keeps_length, framing
        self.register_buffer("window", window and window(framing.get("win_length", framing["n_fft"])))
        bins = framing["n_fft"] // 2 + 1 if framing.get("onesided", True) else framing["n_fft"]
        self.gains, self.memory = nn.Linear(bins, bins), nn.GRU(bins, bins, batch_first=True) if recurrent else None

    def forward(self, audio):
        spectra = torch.stft(audio, window=self.window, return_complex=True, **self.framing)
        features = spectra.abs().transpose(1, 2)
        mask = self.gains(self.memory(features)[0] if self.memory else features).sigmoid().transpose(1, 2)
        length = audio.shape[-1] if self.keeps_length else None
        return torch.istft(self.mask(spectra, mask), window=self.window, length=length, **self.framing)


def assert_like(module, step, hops=60):
    signals, ((name, signal),) = noise(step, hops), contract(step)["outputs"].items()
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, signals.values())).numpy()
    found = drive(step, signals, hops)[name][:, signal["delay"] :]
    start = contract(step, "bwe.export").get("differing_steps", {}).get(name, 0)
    assert start < found.shape[1] // 2
    assert snr_db(expected[:, start : found.shape[1]], found[:, start:]) > 90


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ("polar", {"n_fft": 64, "hop_length": 20, "win_length": 50, "normalized": True}),
        ("complex", {"n_fft": 60, "hop_length": 15, "window": torch.hamming_window, "keeps_length": True}),
        ("bands", {"n_fft": 32, "hop_length": 16, "window": torch.hamming_window, "center": False}),
        full("phase", {"n_fft": 63, "hop_length": 20}),
        full("parts", {"n_fft": 32, "hop_length": 16, "window": None, "onesided": False}),
        full("newer exporter", {"n_fft": 32, "keeps_length": True}),
        full("gate", {"n_fft": 32}),
        full("pairs", {"n_fft": 960, "hop_length": 480}),
        full("real", {"n_fft": 1200, "window": torch.blackman_window}),
    ],
)
def test_any_framing_and_mask(mask, options):
    torch.manual_seed(0)
    module = Enhancer(mask, **options)
    assert_like(module, bwe.export_stream(module, example=torch.randn(1, 4800)))


@pytest.mark.parametrize("streams", [1, full(2)])
def test_the_defaults_are_exact_from_the_first_step(streams):
    torch.manual_seed(0)
    module = Enhancer("real", keeps_length=True, recurrent=True, n_fft=64)
    step = bwe.export_stream(module, hop=32, streams=streams)
    assert "differing_steps" not in contract(step, "bwe.export")
    assert contract(step)["outputs"]["output"]["delay"] == 64 - 16
    assert_like(module, step)
    assert_natively(step, 20)


@pytest.mark.full
@pytest.mark.parametrize("keeps_length", [False, True])
def test_a_file_from_the_newer_exporter(keeps_length):
    torch.manual_seed(0)
    module = Enhancer("real", keeps_length=keeps_length, n_fft=64).eval()
    program = torch.onnx.export(module, (torch.randn(1, 640),), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
    assert_like(module, bwe.export_stream(program.model_proto))


@pytest.mark.full
def test_an_operator_with_no_stand_in_goes_to_the_newer_exporter_and_leaves_pytorch_as_it_was():
    module = Enhancer("real", n_fft=32)
    module.mask = lambda x, mask: (x * mask).roll(1, 1)
    assert_like(module, bwe.export_stream(module, example=torch.randn(1, 320)))
    assert isinstance(torch.stft(torch.randn(64), 32, return_complex=True), torch.Tensor)
    assert "forward" not in vars(module)


class IndexAdd(nn.Module):
    def forward(self, audio, gains):
        frames = (audio.reshape(1, gains.shape[1], -1) * gains[..., None]).repeat(1, 1, 2)
        places = (torch.arange(gains.shape[1])[:, None] * 4 + torch.arange(8)).flatten()
        signal = audio.new_zeros(1, audio.shape[1] + 4)
        signal.index_add_(1, places, frames.flatten(1))
        return signal


def test_index_add_with_the_ratio_of_the_example():
    step = bwe.export_stream(IndexAdd(), example=(torch.randn(1, 40), torch.randn(1, 10)))
    assert [signal["hop"] for signal in contract(step)["inputs"].values()] == [4, 1]
    assert_like(IndexAdd(), step)
