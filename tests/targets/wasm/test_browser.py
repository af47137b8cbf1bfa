"""The worklet and the page, in headless Chromium."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import bwe
from bwe import audio
from bwe.export.pipeline import step_graph
from bwe.targets.wasm import write_site
from tests.targets.c.graphs import assert_close

pytestmark = pytest.mark.full

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"),
    f"--use-file-for-fake-audio-capture={audio.SAMPLE}",
]
RENDER = """async (channels) => {
  const { load, info } = await import("./bwe_fullband.js"), length = channels[0].length;
  const context = new OfflineAudioContext(2, length + info.audio.delaySamples, 48000);
  const buffer = context.createBuffer(2, length, 48000);
  channels.forEach((samples, channel) => buffer.copyToChannel(Float32Array.from(samples), channel));
  const source = new AudioBufferSourceNode(context, { buffer });
  const node = await (await load()).node(context, { channels: 2 });
  node.parameters.get("added_db").value = -3;
  source.connect(node).connect(context.destination);
  source.start();
  const output = await context.startRendering();
  return [0, 1].map((channel) => [...output.getChannelData(channel).subarray(info.audio.delaySamples)]);
}"""
# The mean red, which follows the level, of a picture's last columns between two frequencies.
GLOW = """(id, low, high, width = 1400) => {
  const rows = (high - low) * 512 / 24000, top = 512 - high * 512 / 24000;
  const { data } = document.getElementById(id).getContext("2d").getImageData(1400 - width, top, width, rows);
  return data.filter((_, i) => i % 4 == 0).reduce((sum, red) => sum + red) / (data.length / 4);
}"""
# Keeps the gain of every fader, so that a test can tell which path is heard.
WATCH_FADERS = """
  const connect = AudioNode.prototype.connect;
  window.heard = [];
  AudioNode.prototype.connect = function (target, ...rest) {
    if (this instanceof GainNode && target instanceof AudioDestinationNode) heard.push(this.gain);
    return connect.call(this, target, ...rest);
  };"""


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    folder = tmp_path_factory.mktemp("site")
    write_site(step_graph("fullband"), folder)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(visit):
    browser, address = visit
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.add_init_script(f"window.glow = {GLOW}; {WATCH_FADERS}")
    page.goto(address)
    expect(page.locator("#play")).to_be_enabled(timeout=30000)
    yield page
    page.close()
    assert not errors and all(url.startswith(address) for url in requests)


def test_the_worklet_equals_the_native_backend(page):
    channels = audio.read(audio.SAMPLE, 48000)[0][:96002, 0].reshape(2, -1)
    model = bwe.load("fullband", "native", "fp32")
    for given, made in zip(channels, page.evaluate(RENDER, channels.tolist()), strict=True):
        assert_close(np.array(made, np.float32) - given, model.extend(given, added_db=-3) - given, 60)


def test_the_page_shows_the_sample_and_follows_its_settings(page):
    assert page.evaluate("glow('before', 9000, 18000)") < 12 < 30 < page.evaluate("glow('after', 9000, 18000)")
    assert page.evaluate("glow('before', 4500, 6000)") > 50
    page.get_by_text("Telephone").click()
    page.wait_for_function("glow('before', 4500, 6000) < 15 && glow('after', 4500, 6000) > 50")
    loud = page.evaluate("glow('after', 9000, 18000)")
    page.get_by_label("Added level").fill("-24")
    page.wait_for_function(f"glow('after', 9000, 18000) < {loud / 2}")
    expect(page.locator("#speed")).to_contain_text("×")  # noqa: RUF001


def test_the_switch_chooses_what_is_heard(page):
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("heard.map((gain) => gain.value.toFixed(2)).join() == '0.00,1.00'")
    page.get_by_role("switch").click()
    page.wait_for_function("heard.map((gain) => gain.value.toFixed(2)).join() == '1.00,0.00'")
    page.get_by_role("button", name="Pause").click()


def test_a_file_at_44100_is_widened_and_one_that_is_not_audio_is_named(page, tmp_path):
    soundfile.write(tmp_path / "mine.flac", audio.read(audio.SAMPLE, 44100)[0][:88200].repeat(2, axis=1), 44100)
    page.set_input_files("#file", tmp_path / "mine.flac")
    expect(page.locator("#pictures")).to_have_attribute("data-shows", "mine.flac", timeout=30000)
    assert page.evaluate("glow('before', 9000, 18000)") < 15 < 30 < page.evaluate("glow('after', 9000, 18000)")
    (tmp_path / "<b>.wav").write_text("not audio")
    page.set_input_files("#file", tmp_path / "<b>.wav")
    expect(page.get_by_role("status").first).to_have_text("This browser cannot read <b>.wav as audio.")


def test_the_microphone_is_widened_and_stays_silent_until_asked(page):
    page.get_by_text("Telephone").click()
    page.get_by_role("button", name="Microphone").click()
    expect(page.locator("#status")).to_have_text("Microphone, live", timeout=30000)
    page.wait_for_function("glow('before', 9000, 18000, 200) < 12 && glow('after', 9000, 18000, 200) > 30")
    assert page.evaluate("heard.map((gain) => gain.value)") == [0, 0]
    page.get_by_label("Listen").check()
    page.wait_for_function("heard[1].value > 0.99")
