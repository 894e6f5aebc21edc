"""Attention's peers compute what we do, and a card before SM80 has one for decoding."""

from types import SimpleNamespace

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import stored
from kernelsteps.bench.report import attention_tables
from kernelsteps.bench.suites import attention
from kernelsteps.measure.attention_reference import expect, reference
from kernelsteps.runtime.dtypes import FLOAT16
from tests.bench.pretence import pretend_gpu
from tests.support import T4

SHAPES = [(2, 8, 2, 1, 40, 64), (2, 8, 2, 5, 40, 64), (2, 4, 2, 9, 9, 64), (1, 2, 2, 5, 40, 64)]


@pytest.fixture
def efficient(monkeypatch):
    """torch's attention on the host, which now refuses what its efficient backend does."""

    def attend(q, k, v, *mask, **options):
        if q.shape[1] != k.shape[1]:
            raise RuntimeError("No available kernel")
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, *mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    monkeypatch.setitem(attention._BACKENDS, attention.EFFICIENT, attention.SDPBackend.MATH)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_peer_without_gqa_computes_the_same(efficient, shape, causal):
    arrays = [
        x.double() for x in attention.AttentionProblem(shape, FLOAT16).inputs(torch.Generator())
    ]
    found = attention.peer_attention(*arrays, causal, takes_gqa=False)
    torch.testing.assert_close(found, reference(*arrays, causal)[0])


def test_a_t4s_decoding_table_has_a_peer(efficient, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(attention, "backends", SimpleNamespace(card=lambda: T4))
    with ks.use_backend("sim"):
        race = attention.AttentionProblem(SHAPES[0], FLOAT16).race()
    (table,) = attention_tables.library(stored.whole().model_copy(update={"races": (race,)}))
    assert "as a multiple of torch's efficient attention's speed" in table.title
    assert table.rows == [["float16, batch 2", "1.00", "1.00"], ["Geometric mean", "1.00", "1.00"]]
    assert table.notes == []


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_efficient_backend_itself_takes_the_views(shape, causal):
    arrays = attention.AttentionProblem(shape, FLOAT16).inputs(
        torch.Generator("cuda").manual_seed(0)
    )
    found = attention._torchs(attention.EFFICIENT, causal, *arrays)
    torch.testing.assert_close(found.double(), expect(*arrays, causal).exact, rtol=0, atol=5e-3)
