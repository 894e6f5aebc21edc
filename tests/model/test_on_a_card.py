"""What only a GPU shows: the graph, whose kernels run, and the memory."""

import dataclasses
import gc

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import whole_model
from kernelsteps.model import generation, shapes
from kernelsteps.model import weights as loading
from kernelsteps.model.dispatch import fastest_decoder
from kernelsteps.model.recording import Recordings
from kernelsteps.model.session import Sampling, Session
from kernelsteps.ops.ladders import LADDERS
from kernelsteps.runtime import sources
from kernelsteps.runtime.call import watching
from tests.model.test_llama import exact

pytestmark = pytest.mark.gpu
PROMPT = list(range(100, 400))


@pytest.fixture(scope="module", params=["float16", "q4_0"])
def decoder(request):
    config = dataclasses.replace(shapes.CONFIGS[shapes.SMALL], layers=3, vocab=4000)
    return fastest_decoder(loading.load(shapes.random("three layers", config), request.param))


def answer(decoder, count=60):
    return Session(decoder).continuation(PROMPT, count, Sampling(1.0, 7))


def test_a_graph_gives_what_single_launches_give(decoder, monkeypatch):
    replayed = list(answer(decoder))
    with ks.Stream():
        assert list(answer(decoder)) == replayed
    monkeypatch.setattr(Recordings, "run", lambda self, key, work: work())
    assert list(answer(decoder)) == replayed


def test_later_tokens_are_replays_that_allocate_nothing(decoder):
    tokens = answer(decoder, 500)
    next(tokens), next(tokens)
    before = torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.memory_reserved()
    with watching() as launches:
        assert len(list(tokens)) == 498
    assert {launch.kernel.name for launch in launches} == {"sample"}
    after = torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.memory_reserved()
    assert after == before


def test_a_second_answer_records_nothing_and_gives_the_same_bits(decoder, monkeypatch):
    session = Session(decoder)
    list(session.continuation(PROMPT * 7, 3, Sampling()))  # so the cache is larger than it need be
    list(session.continuation(PROMPT[::-1][:290], 3, Sampling()))
    expected = list(answer(decoder))
    monkeypatch.setattr(Recordings, "_recorded", lambda *_: pytest.fail("it was recorded again"))
    session.forget()
    assert list(session.continuation(PROMPT, 60, Sampling(1.0, 7))) == expected


@pytest.mark.parametrize("length", [1, 1020, 2044])
def test_an_answer_follows_the_plain_logits_across_the_graphs_bounds(decoder, length):
    prompt = (PROMPT * 7)[:length]
    made = list(Session(decoder).continuation(prompt, 10, Sampling()))
    scores = generation.logits(decoder, prompt + made[:-1])[-10:].float()
    assert (scores.amax(1) - scores[range(10), made]).max() < 0.02


@pytest.mark.parametrize("length", [510, 2044, 4200])
@pytest.mark.parametrize(
    ("family", "window"), [("mistral", 8), ("mistral", 4096), ("gemma3", 8), ("gemma3", 512)]
)
def test_an_answer_follows_float64_beyond_the_window(family, window, length):
    """Gemma has the widths of its 1B model. The long windows are the real ones."""
    sizes = {"hidden": 1152, "heads": 4, "kv_heads": 1, "head_dim": 256, "intermediate": 6912}
    config = dataclasses.replace(shapes.CONFIGS[shapes.SMALL], layers=3, vocab=4000)
    if family == "gemma3":
        own = {"gemma": True, "qk_norm": True, "sliding_theta": 1e4, **sizes}
        config = dataclasses.replace(config, sliding_layers=(0, 2), window=window, **own)
    else:
        config = dataclasses.replace(config, sliding_layers=(0, 1, 2), window=window)
    weights = loading.load(shapes.random(family, config), "q4_0")
    prompt = (PROMPT * 14)[:length]
    made = list(Session(fastest_decoder(weights)).continuation(prompt, 10, Sampling()))
    scores = exact(weights, prompt + made[:-1])[-10:]
    assert (scores.amax(1) - scores[range(10), made]).max() < 0.1


def test_only_the_courses_kernels_compute(decoder):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        list(answer(decoder, 3))
    ran = {e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA}
    ours = {rung.name for ladder in LADDERS.values() for rung in ladder}
    ours |= {file.stem for file in (sources.BUNDLED / "common/kernels").glob("*.cu")}
    assert {"rope_cache", "sample"} <= ran
    # The cache starts as torch's zeros, and tokens are copied in and out.
    assert [
        n
        for n in ran - ours
        if not any(w in n for w in ("FillFunctor", "Memcpy", "Memset", "copy"))
    ] == []


def test_memory_stays_near_that_of_the_weights_and_the_cache():
    used = whole_model.footprint(shapes.random(shapes.LARGE, shapes.CONFIGS[shapes.LARGE]), 2048)
    # A prompt's activations alone are 4%, so less would mean that some memory was missed.
    assert 1.04 * used["needed"] <= used["held"] <= 1.15 * used["needed"]


def test_a_full_card_gives_one_message(decoder):
    gc.collect()
    torch.cuda.empty_cache()
    total = ks.get_device_memory_info().total
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 50e6) / total)
    try:
        # Another stream cannot borrow the gaps in what earlier tests still hold.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            with pytest.raises(ks.ModelError, match="too little memory for the weights"):
                loading.load(shapes.random(shapes.SMALL, shapes.CONFIGS[shapes.SMALL]))
            with pytest.raises(ks.ModelError, match="too little memory for 1,000,299 tokens"):
                next(answer(decoder, 1_000_000))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
