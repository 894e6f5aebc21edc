"""Humming as a baseline: against a stand-in with its interface, and on a GPU against itself."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from kernelsteps.bench import run
from kernelsteps.bench.report import page
from kernelsteps.bench.suites import humming_peer
from kernelsteps.bench.suites.humming_peer import HUMMING
from kernelsteps.bench.suites.w4a16 import W4A16Problem
from kernelsteps.measure.room import NoRoomError
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16
from tests.bench.pretence import SETS

PROBLEM = W4A16Problem((2, 64, 64), FLOAT16)


@dataclasses.dataclass(repr=False, eq=False)
class Layer(torch.nn.Module):
    """The arguments, tensors and meaning of 0.1.21's HummingLayer, for int4 in groups."""

    shape_n: int
    shape_k: int
    weight_config: dict
    input_config: dict | None = None
    pad_n_to_multiple: int = 1
    pad_k_to_multiple: int = 1
    num_experts: int | None = None
    has_bias: bool = False
    torch_dtype: torch.dtype | None = None

    def __post_init__(self):
        super().__init__()
        assert self.weight_config["dtype"] == "int4"
        n, k, group = self.shape_n, self.shape_k, self.weight_config["group_size"]
        self.register_buffer("weight", torch.zeros(n, k // 8, dtype=torch.int32))
        self.register_buffer("weight_scale", torch.zeros(n, k // group, dtype=self.torch_dtype))

    def load_from_tensors(self, tensors, prefix=""):
        self.load_state_dict(tensors, strict=False)

    def transform(self, allow_inplace=False):
        assert self.shape_n % 64 == 0
        codes = self.weight[..., None] >> torch.arange(0, 32, 4) & 15
        groups = codes.view(*self.weight_scale.shape, -1) - 8
        self.values = (groups * self.weight_scale[..., None].float()).flatten(1)

    def forward(self, inputs):
        assert inputs.dtype == self.torch_dtype
        self.used.add(self)
        return (inputs.float() @ self.values.T).to(inputs.dtype)


@pytest.fixture
def installed(races, monkeypatch, tmp_path):
    """The stand-in, with a record of its version as pip leaves one."""
    (record := tmp_path / "humming_kernels-0.1.21.dist-info").mkdir()
    (record / "METADATA").write_text("Name: humming-kernels\nVersion: 0.1.21\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "humming.layer", SimpleNamespace(HummingLayer=Layer))
    monkeypatch.setattr(Layer, "used", set(), raising=False)


def entry_in(race):
    return next((entry for entry in race.entries if entry.kernel == HUMMING), None)


def table_of(race):
    return page.layer_tables(run.recorded((race,)))[0]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_it_is_timed_on_our_codes_and_scales(installed, dtype):
    race = dataclasses.replace(PROBLEM, dtype=dtype).race()
    assert entry_in(race).seconds and race.peer.kernel == "cuBLAS"
    assert len(Layer.used) == SETS  # its weights leave the L2 cache as ours do
    table = table_of(race)
    assert [HUMMING, "1.00"] in table.rows and "Humming: version 0.1.21" in table.notes


def test_it_is_not_mentioned_unless_it_is_installed(races, monkeypatch):
    monkeypatch.setattr(humming_peer.metadata, "distributions", lambda name: [])
    race = PROBLEM.race()
    assert HUMMING not in race.model_dump_json() + repr(table_of(race))


def test_it_stays_out_of_a_lessons_race_of_rungs(installed):
    assert HUMMING not in [call.name for call in PROBLEM.case(["w4a16_mma"]).calls]


def fail(error):
    def method(*_):
        raise error

    return method


@pytest.mark.parametrize(
    ("method", "broken", "note"),
    [
        ("load_from_tensors", lambda *_: None, "its result is not the product"),
        ("transform", fail(AssertionError()), "AssertionError"),
        ("forward", fail(ImportError("no triton")), "ImportError: no triton"),
    ],
)
def test_if_it_fails_the_race_goes_on_without_it(installed, monkeypatch, method, broken, note):
    monkeypatch.setattr(Layer, method, broken)
    race = PROBLEM.race()
    entry = entry_in(race)
    assert (entry.status, entry.seconds, entry.note) == ("unavailable", None, note)
    assert race.ratio(race.entries[0])


def test_a_full_card_is_not_blamed_on_it(installed, monkeypatch):
    monkeypatch.setattr(Layer, "transform", fail(torch.OutOfMemoryError()))
    with pytest.raises(NoRoomError):
        PROBLEM.race()


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.skipif(not humming_peer.version(), reason="humming-kernels is not installed")
def test_the_real_one_is_right_and_can_be_timed():
    entry = entry_in(W4A16Problem((16, 4096, 4096), FLOAT16).race())
    assert entry.seconds, entry.note
