import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bwe.store import cache


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("BWE_CACHE_DIR", str(tmp_path / "cache"))

    def fill(directory):
        fill.calls += 1
        (directory / "first").write_text("one")
        time.sleep(0.02)
        (directory / "second").write_text("two")

    fill.calls = 0
    return fill


def test_an_entry_is_built_once_for_each_key_however_many_ask_at_once(build):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda key: (cache.entry(key, build) / "second").read_text(), ["a", "a", "a", "b"]))
    assert texts == ["two"] * 4
    assert build.calls == 2


@pytest.mark.parametrize("name", ["second", "checksums.json"])
@pytest.mark.parametrize("content", [None, b"", b"twp", b"\xff"])
def test_a_damaged_entry_is_rebuilt(build, name, content):
    file = cache.entry("a", build) / name
    file.unlink() if content is None else file.write_bytes(content)
    assert (cache.entry("a", build) / "second").read_text() == "two"
    assert build.calls == 2


def test_an_interrupted_build_leaves_nothing(build):
    def interrupted(directory):
        build(directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("a", interrupted)
    assert not list(cache.directory().rglob("first"))


def test_an_unwritable_cache_does_not_stop_a_run(build, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, since permissions do not stop root")
    for _ in range(2):
        assert (cache.entry("a", build) / "second").read_text() == "two"
    assert build.calls == 1
    assert caplog.text.count("BWE_CACHE_DIR") == 1


def test_entries_unused_for_a_month_are_removed(build):
    old, used = cache.entry("old", build), cache.entry("used", build)
    for path in (old, used):
        os.utime(path, (0, 0))
    cache.entry("used", build)
    cache.entry("new", build)
    assert (old.exists(), used.exists()) == (False, True)
