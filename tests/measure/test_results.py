import json

import pytest

from kernelsteps.bench import stored
from kernelsteps.measure.results import load
from kernelsteps.runtime import sources

# Written by the first release. Never regenerate it: every later one must open it.
FORMAT_1 = sources.BUNDLED / "tests/measure/results_format_1.json"


def test_format_1_opens_whole(tmp_path):
    load(FORMAT_1).save(tmp_path / "again.json")
    again = load(tmp_path / "again.json")
    assert again == load(FORMAT_1)
    whole = load(FORMAT_1).model_dump_json(exclude_unset=True)
    assert json.loads(whole) == json.loads(FORMAT_1.read_text())


@pytest.mark.parametrize(
    ("study", "packed", "fields"),
    [
        ("fp8", "float16 NT", ("NT", "float16 NT", "", "")),
        ("nf4", "nf4", ("nf4", "nf4", "", "")),
        ("adam8", "float16 parameters", ("", "float16 parameters", "", "")),
        ("conv2d", "NCHW, 8 of 7×7, stride 1", ("NCHW", "NCHW", "8 of 7×7, stride 1", "")),
        ("llama_parts", "Llama-3-8B", ("", "", "", "Llama-3-8B")),
    ],
)
def test_an_older_studys_layout_is_unpacked_once(tmp_path, study, packed, fields):
    content, path = json.loads(FORMAT_1.read_text()), tmp_path / "r.json"
    content["races"][0] |= {"ladder": study, "dtype": "float16", "layout": packed}
    path.write_text(json.dumps(content))
    for _ in range(2):
        race = (results := load(path)).races[0]
        assert (race.layout, race.label, race.sizes, race.model) == fields
        results.save(path)


def test_the_stored_run_keeps_its_layouts():
    assert all(race.layout and not race.label for race in stored.whole().races)


def test_rates_and_ratios():
    race = load(FORMAT_1).races[0]
    entry, (m, n, k) = race.entries[0], race.shape
    assert race.rate(entry) * 1e12 * entry.seconds.median == pytest.approx(2 * m * n * k)
    assert race.ratio(entry) == pytest.approx(race.rate(entry) / race.rate(race.peer))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "r.json").write_text(FORMAT_1.read_text(), encoding=encoding, newline="\r\n")
    assert load(tmp_path / "r.json") == load(FORMAT_1)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda text: text[:200], "is not JSON"),
        (lambda text: "[]", "no format number"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade kernelsteps"),
        (lambda text: text.replace('"median": ', '"median": -'), "races.0.peer.seconds.median"),
    ],
)
def test_refused(tmp_path, change, text):
    (tmp_path / "r.json").write_text(change(FORMAT_1.read_text()))
    with pytest.raises(ValueError, match=f"r.json .*{text}"):
        load(tmp_path / "r.json")
