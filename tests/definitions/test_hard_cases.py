"""The further shapes and values of a definition: sound solutions pass them all."""

import pytest
import torch
from torch.nn import functional

import kernelsteps as ks
from kernelsteps.definitions import shipped
from kernelsteps.definitions.case import DefinitionCase
from tests.definitions.examples import course, define, outcome
from tests.zoo.solutions import PAGED_DEFINITION, retyped


def one_by_one(terms):
    """A float32 sum along the last axis, in the order that rounds the most."""
    total = torch.zeros_like(terms[..., 0])
    for term in terms.unbind(-1):
        total += term
    return total[..., None]


def softmax_by_exp2(x):
    scaled = x * 1.4426950408889634
    powers = (scaled - scaled.amax(-1, keepdim=True)).exp2()
    return powers * (1 / one_by_one(powers))


def rmsnorm_as_transformers(x, weight, eps):
    mean_square = one_by_one(x.float().square()) / x.shape[-1]
    return weight * (x.float() * (mean_square + eps).rsqrt()).to(x.dtype)


def attention_with_rounded_weights(q, k, v):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = one_by_one(q.float()[..., None, :] * k[:, :, None])[..., 0] * (1.4426950408889634 / 8)
    queries, keys = scores.shape[-2:]
    later = torch.ones_like(scores, dtype=torch.bool).triu(keys - queries + 1)
    scores = scores.masked_fill(later, -torch.inf)
    powers = (scores - scores.amax(-1, keepdim=True)).exp2()
    return (powers.to(q.dtype).float() @ v / powers.sum(-1, keepdim=True)).to(q.dtype)


def product_of_rounded_weights(x, w):
    d = w[..., :2].contiguous().view(torch.float16)
    q = torch.cat([w[..., 2:] & 15, w[..., 2:] >> 4], -1).half()
    return (x.float() @ (d * (q - 8)).flatten(-2).float().T).half()


SOUND = [
    ("gemm_fp32_nt", lambda a, b: one_by_one(a[:, None] * b)[..., 0]),
    ("gemm_q4_0_fp16", product_of_rounded_weights),
    ("softmax_fp32", softmax_by_exp2),
    ("softmax_fp32", lambda x: (x - x.logsumexp(-1, keepdim=True)).exp()),
    ("silu_fp16", lambda x: x * x.sigmoid()),
    ("silu_fp16", lambda x: (x.float() / 2 * (1 + (x.float() / 2).tanh())).to(x.dtype)),
    ("gelu_fp16", functional.gelu),
    ("rmsnorm_fp16_h4096", rmsnorm_as_transformers),
    ("attention_fp16_causal_d64", attention_with_rounded_weights),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "solution"), SOUND, ids=[name for name, _ in SOUND])
def test_any_sound_order_of_the_arithmetic_passes(name, solution):
    others = ("bfloat16", "float32") if "fp16" in name and "q4" not in name else ()
    for definition in (shipped.named(name), *(retyped(name, dtype) for dtype in others)):
        found = outcome(definition, solution=solution)
        assert found.passed, found.detail


def test_a_verdict_says_what_it_covered_or_where_it_failed():
    path = shipped.named("softmax_fp32")
    found = outcome(path, solution=lambda x: x.softmax(-1))
    assert found.covered.startswith("6 shapes, with rows from 1 to 131 and cols from 1 to 4139;")
    found = outcome(path, solution=lambda x: x.exp() / x.exp().sum(-1, keepdim=True))
    assert found.detail.startswith("at rows=131 cols=256, with large values, ")
    assert (found.axes, found.covered) == ({"rows": 131, "cols": 256}, "")


def test_fixed_axes_stay_fixed():
    seen = set()

    def solution(x):
        seen.add(x.shape[1])
        return x.softmax(-1)

    assert outcome(shipped.named("softmax_fp32"), axes={"cols": 50}, solution=solution).passed
    assert seen == {50}


def test_a_case_that_the_reference_cannot_answer_is_left_out():
    reference = "def run(x):\n  assert len(x) > 1\n  return x.exp() / x.exp().sum()"
    definition = define("f", "x:float32[M] -> y:float32[M]", "M", reference)
    found = outcome(definition, solution=lambda x: x.softmax(0))
    assert found.passed and "from 19 to 1031" in found.covered
    assert "very negative" not in found.covered


def test_a_reference_that_overflows_in_silence_condemns_no_kernel():
    reference = "def run(x, w):\n"
    reference += "  return (x * w / (x.square().float().mean(-1, True) + 1e-3).sqrt()).half()"
    definition = define(
        "rmsnorm", "x:float16[M,K] w:float16[K] -> y:float16[M,K]", "M K", reference
    )

    def sound(x, w):
        return (x * (x.float().square().mean(-1, True) + 1e-3).rsqrt() * w).half()

    found = outcome(definition, solution=sound, axes={"K": 301})
    assert found.passed and "large" not in found.covered, found.detail


@pytest.mark.parametrize(
    ("expression", "sound", "tried"),
    [
        ("x.softmax(-1).log()", lambda x: x.log_softmax(-1), False),
        ("x.where(x > 0, -torch.inf)", lambda x: x.where(x > 0, -torch.inf), True),
    ],
)
def test_minus_infinity_is_an_overflow_unless_it_is_a_mask(expression, sound, tried):
    reference = f"def run(x): return {expression}"
    definition = define("other", "x:float32[M,K] -> y:float32[M,K]", "M K=96", reference)
    found = outcome(definition, solution=sound)
    assert found.passed and ("large" in found.covered) == tried, found.detail


def test_a_block_of_zeros_may_have_any_scale():
    content = course("quantize_q8_1")
    content["reference"] = content["reference"].replace("[d, x.sum", "[d + (d == 0), x.sum")
    assert "blocks of zeros" in outcome(ks.Definition.from_dict(content)).covered


def test_an_unknown_operator_may_lose_accuracy_where_its_inputs_make_it():
    reference = "def run(x): return torch.nn.functional.layer_norm(x, x.shape[-1:])"
    definition = define("layernorm", "x:float32[M,K] -> y:float32[M,K]", "M K=96", reference)

    def two_passes(x):
        centred = x - one_by_one(x) / 96
        return centred * (one_by_one(centred.square()) / 96 + 1e-5).rsqrt()

    def cancelling(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).rsqrt()

    assert outcome(definition, solution=two_passes).passed
    assert "very negative" in outcome(definition, solution=cancelling).detail


def test_paged_sequences_have_realistic_lengths_and_pages_of_their_own():
    case = DefinitionCase(PAGED_DEFINITION, {})
    _, keys, _, starts, pages = case.given(case.rules()[0]).values
    assert starts.diff().max() > 32 and len(pages.unique()) == len(pages) < len(keys)
    assert not torch.equal(pages, pages.sort().values)


def test_an_unknown_operator_meets_a_peak_at_the_end_of_a_long_row():
    reference = "def run(x):\n    return x.logsumexp(-1)"
    definition = define("lse", "x:float32[R,C] -> y:float32[R]", "R C", reference)

    def with_maximum_of(columns):
        def run(x):
            top = x[:, :columns].amax(-1)
            return (x - top[:, None]).exp().sum(-1).log() + top

        return outcome(definition, solution=run)

    assert with_maximum_of(None).passed
    assert "with peaks at the ends" in with_maximum_of(1024).detail
