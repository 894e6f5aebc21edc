"""Storing a probed card, finding it again, and the command that does the first."""

import dataclasses
import json
import subprocess
import sys

import pytest

from kernelsteps.bench import probed_cards, probes, stored
from kernelsteps.bench.probed_cards import ProbedCard, find, names
from kernelsteps.cli import probing
from kernelsteps.cli.terminal import BadInput
from kernelsteps.runtime import backends, user_folders
from kernelsteps.sim.timing.speeds import Speeds
from tests.cli.test_commands import NO_GPU, kernelsteps
from tests.support import H100

HOPPERS = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
BUNDLED = sorted(probed_cards.BUNDLED.glob("*.json"))


def imagined(name, driver="1"):
    speeds = {field.name: 2 for field in dataclasses.fields(Speeds)} | {"wgmma_flops": None}
    card = dataclasses.replace(H100, name=name)
    return ProbedCard(
        date="2026-01-01", driver=driver, card=card, multiprocessor=stored.SM, speeds=speeds
    )


def put(folder, name, driver="1"):
    folder.mkdir(parents=True, exist_ok=True)
    imagined(name, driver).save(path := folder / f"{probed_cards.slug(name)}.json")
    return path


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(probed_cards, "BUNDLED", tmp_path / "bundled")
    monkeypatch.setattr(user_folders, "data", lambda: tmp_path / "data")
    for name in ("NVIDIA A100", *HOPPERS):
        put(probed_cards.BUNDLED, name)
    return probed_cards.own_folder()


def test_the_bundled_files_load():
    for path in BUNDLED:
        assert probed_cards.slug(probed_cards.load(path).card.name) == path.stem


@pytest.mark.parametrize("name", ["H100", "h100 80gb", "nvidia-h100-80gb-hbm3", HOPPERS[0], None])
def test_a_card_is_found_by_whole_words(name):
    assert find("f", name) == imagined(HOPPERS[0])


def test_a_full_name_is_never_ambiguous(own):
    put(own, "NVIDIA H200 NVL")
    assert find("f", "nvidia h200").card.name == "NVIDIA H200"


def test_a_path(tmp_path):
    path = put(tmp_path, "Mine")
    assert find("f", path) == find("f", str(path)) == imagined("Mine")
    with pytest.raises(ValueError, match=r"f: absent\.json cannot be read"):
        find("f", "absent.json")


@pytest.mark.parametrize(
    ("name", "text"), [("H10", "not been"), ("", "not been"), ("nvidia", "several")]
)
def test_a_refusal_lists_the_cards(name, text):
    with pytest.raises(ValueError, match=f"^f: .*{text}.*{', '.join(HOPPERS)}.*kernelsteps probe"):
        find("f", name)


def test_the_users_cards_win(own):
    put(own, HOPPERS[0], driver="2")
    put(own, "A card")
    assert names() == ["NVIDIA A100", *HOPPERS, "A card"]
    assert find("f", None).driver == "2"


def test_the_usual_card(monkeypatch):
    assert f"{probed_cards.STORED}.json" == stored.FILE
    monkeypatch.setattr(user_folders, "data", lambda: None)
    (probed_cards.BUNDLED / stored.FILE).unlink()
    assert find("f", None).card.name == "NVIDIA A100"
    for path in probed_cards.BUNDLED.iterdir():
        path.unlink()
    with pytest.raises(ValueError, match="no card has been probed"):
        find("f", None)


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("{", "", "is not JSON"),
        ('"format": 1', '"format": 2', "upgrade kernelsteps"),
        ('"format"', '"form"', "no format number"),
        ('"launch"', '"lunch"', "damaged at speeds.launch"),
        ('"port_bytes": 2.0', '"port_bytes": 0', "port_bytes is 0"),
        ('"launch": 2.0', '"launch": NaN', "launch is nan"),
        ('"multiprocessors": 132', '"multiprocessors": -1', "multiprocessors is -1"),
        ('"Mine"', json.dumps("Mine\x1b"), "must be printable"),
    ],
)
def test_a_damaged_file_spoils_only_its_card(own, old, new, text):
    path = put(own, "Mine")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=text) as caught:
        find("f", "mine")
    assert str(path) in str(caught.value)
    assert (names()[1:], find("f", "H200").card.name) == (list(HOPPERS), HOPPERS[1])


def test_no_torch_is_imported():
    code = "import sys, kernelsteps.bench.probed_cards; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def on_a_card(monkeypatch):
    probed = imagined("My card")
    monkeypatch.setattr(backends, "backend", lambda: "gpu")
    monkeypatch.setattr(backends, "card", lambda: probed.card)
    monkeypatch.setattr(probes, "measure", lambda _: probed.speeds)
    monkeypatch.setattr(probes, "record", lambda _: probed)
    return probed


def test_the_command_prints_and_saves(on_a_card, tmp_path, capsys):
    probing.probe()
    assert find("f", "my card") == on_a_card
    assert "dram_latency" in capsys.readouterr().out
    for _ in range(2):
        probing.probe(tmp_path / "new/card.json")
    assert find("f", tmp_path / "new/card.json") == on_a_card


def test_the_command_replaces_no_other_file(on_a_card, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BadInput, match="replaces only a card's file"):
        probing.probe(path)
    assert path.read_text() == "mine"


@pytest.mark.thorough
def test_the_command_without_a_gpu(tmp_path):
    status, output = kernelsteps("probe", "--output", "card.json", cwd=tmp_path, **NO_GPU)
    assert (status, output.count("\n"), "needs a GPU" in output) == (2, 1, True)
    assert not (tmp_path / "card.json").exists()
