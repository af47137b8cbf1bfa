import csv

import pytest

from bwe.data.corpus import find_recordings
from bwe.errors import BweError


def test_vctk_is_split_by_speaker_and_uses_one_microphone(tmp_path):
    for speaker in ("p225", "p360"):
        for name in (f"wav48_silence_trimmed/{speaker}/{speaker}_001_mic{n}.flac" for n in (1, 2)):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
    (tmp_path / "txt/p360").mkdir(parents=True)
    (tmp_path / "txt/p360/p360_001.txt").write_text("Please call Stella.\n")
    (training,), (test,) = (find_recordings(tmp_path, for_training=choice) for choice in (True, False))
    assert (training.path.name, training.transcript()) == ("p225_001_mic1.flac", None)
    assert (test.speaker, test.transcript()) == ("p360", "Please call Stella.")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('path,speaker,transcript\na/café.wav,ann,"Yes, that is it."\n', "utf-8"),
        ("Recordings\r\n\r\nSpeaker;Path;Transcript\r\nann;a\\café.wav;Yes, that is it.\r\n;;\r\n", "utf-8-sig"),
        ("path\tspeaker\ttranscript\na/café.wav\tann\tYes, that is it.", "utf-8"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    (found,) = find_recordings(tmp_path / "list.csv", for_training=False)
    assert (found.path, found.speaker, found.transcript()) == (tmp_path / "a/café.wav", "ann", "Yes, that is it.")


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    "said",
    [
        ['"Well he said', "second", "third"],
        ['"Well he said', "second", 'and that was all."'],
        ['"Well" he said', 'a 12" record', '"'],
        ['"Well he said', *["word " * 20] * 2000],  # beyond the csv module's limit on a cell
        ["Yes, typed with no quotes", "a line\u2028separator"],
    ],
)
def test_stray_quotes_and_commas_are_text(tmp_path, delimiter, said):
    rows = [("path", "transcript"), *((f"{index}.wav", words) for index, words in enumerate(said))]
    (tmp_path / "list.tsv").write_text("\n".join(map(delimiter.join, rows)), "utf-8")
    found = find_recordings(tmp_path / "list.tsv", for_training=True)
    assert [(item.path.name, item.transcript()) for item in found] == [(name, text.strip()) for name, text in rows[1:]]


@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_a_spreadsheet_s_quotes_are_undone(tmp_path, delimiter):
    said = ['"Well," she said', f"two\nlines{delimiter} one cell", "plain"]
    with (tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "transcript"), *(("a.wav", text) for text in said)])
    assert [item.transcript() for item in find_recordings(tmp_path / "list.csv", for_training=True)] == said


@pytest.mark.parametrize(("row", "message"), [("Yes, it is,a.wav", "has 3 cells under 2"), ("Yes", "has no path")])
def test_a_row_that_cannot_be_read_is_named(tmp_path, row, message):
    (tmp_path / "list.csv").write_text(f"\ntranscript,path\n{row}\n")
    with pytest.raises(BweError, match=f"line 3, {message}"):
        find_recordings(tmp_path / "list.csv", for_training=True)


def test_a_plain_list_has_one_path_a_line(tmp_path):
    (tmp_path / "list.txt").write_text("# mine\na, b.wav\n\nc.flac\n")
    assert [item.path.name for item in find_recordings(tmp_path / "list.txt", for_training=True)] == [
        "a, b.wav",
        "c.flac",
    ]


def test_nothing_to_read_is_refused(tmp_path):
    (tmp_path / "list.txt").write_bytes("café.wav".encode("utf-16"))
    with pytest.raises(BweError, match="save it as UTF-8"):
        find_recordings(tmp_path / "list.txt", for_training=True)
    with pytest.raises(BweError, match="holds no recordings"):
        find_recordings(tmp_path, for_training=True)
    with pytest.raises(BweError, match="does not exist"):
        find_recordings(tmp_path / "nowhere", for_training=True)
