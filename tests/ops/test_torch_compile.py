"""The registered operators pass torch's own checks, and compiled code equals eager code."""

import doctest
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kernelsteps as ks
from kernelsteps.ops.torch_ops import OPERATORS
from kernelsteps.runtime import sources
from tests.ops.test_torch_autograd import exact_weights, whole, with_gradients


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=0, atol=0, check_stride=True)


def tracked(*shape):
    return whole(*shape).requires_grad_()


def integers(*values):
    return whole(1).new_tensor(values, dtype=torch.int32)


def packed():
    return {"cu_seqlens_q": integers(0, 1, 3), "cu_seqlens_k": integers(0, 2, 3)}


# For each case the function's name, its arguments and its options.
CASES = {
    "matmul": lambda: ((tracked(2, 4, 3), tracked(4, 5)), {"trans_a": True}),
    "matmul int8": lambda: ((whole(3, 4).char(), whole(4, 5).char()), {}),
    "gemm": lambda: ((tracked(3, 4), whole(4, 5)), {"alpha": 2, "dtype": np.float32}),
    "gemm C": lambda: ((whole(3, 4), whole(4, 5), whole(5, 3).T), {"beta": 2.0}),
    "linear": lambda: ((tracked(3, 8), tracked(5, 8), tracked(5)), {}),
    "linear prepared": lambda: ((tracked(2, 64), exact_weights(5, 64)[1].prepare()), {}),
    "linear q8_1": lambda: ((ks.quantize(whole(2, 64), "q8_1"), exact_weights(5, 64)[1]), {}),
    "quantized_gemm": lambda: ((whole(3, 4), ks.prepare_weights(whole(4, 5).char())), {}),
    "quantized_gemm C": lambda: (
        (whole(3, 4), whole(4, 5).char(), None, whole(5), whole(3, 5)),
        {},
    ),
    "flash_attention O": lambda: (
        [whole(3, 2, 8, seed=seed) for seed in range(4)],
        {"return_lse": True, "causal": "top_left", **packed()},
    ),
    "flash_attention": lambda: ((tracked(3, 8), whole(4, 8), whole(4, 8)), {"causal": True}),
    "softmax": lambda: ((whole(8, 3).T,), {}),
    "rmsnorm": lambda: ((whole(3, 8), whole(8), 1e-3), {}),
    "silu": lambda: ((whole(3, 8),), {}),
    "gelu": lambda: ((whole(3, 8), "tanh"), {}),
    "rope": lambda: ((whole(3, 8), integers(4, 0, 9)), {"style": "interleaved"}),
    "mul": lambda: ((whole(3, 1), whole(8)), {}),
    "dequantize": lambda: ((exact_weights(5, 64)[1], "float16"), {}),
}
every_case = pytest.mark.parametrize("case", CASES)


def test_every_operator_has_a_case():
    assert {case.split()[0] for case in CASES} == set(OPERATORS)


@every_case
def test_opcheck(case):
    operator = OPERATORS[case.split()[0]]
    values = operator.bind(*CASES[case]())
    registered = operator.out if operator.writes(values) else operator.new
    torch.library.opcheck(registered, tuple(operator.flatten(values)))


@every_case
def test_compiled_equals_eager(case):
    function = getattr(ks, case.split()[0])
    (ours, options), (eager, _) = CASES[case](), CASES[case]()
    result = compiled(lambda *given: function(*given, **options), dynamic=True)(*ours)
    assert_same(result, function(*eager, **options))
    assert_same(*([x for x in given if torch.is_tensor(x)] for given in (ours, eager)))


def test_one_graph_serves_every_size_in_both_directions():
    w = exact_weights(8, 64)[1].prepare()

    def block(x, b):
        h = ks.matmul(ks.linear(x, w), b) / 64
        return ks.flash_attention(h, h, h, causal=True, softmax_scale=1 / np.sqrt(8))

    fast = compiled(block, dynamic=True)
    for rows, stance in ((3, "default"), (6, "fail_on_recompile")):
        arrays = whole(2, rows, 64), whole(8, 8)
        with torch.compiler.set_stance(stance):
            assert_same(with_gradients(fast, arrays), with_gradients(block, arrays))


def test_the_dense_weights_are_not_kept_for_the_backward_pass():
    w, saved = exact_weights(5, 64)[1], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one) or one, lambda x: x
    ):
        compiled(lambda x: ks.linear(x, w))(tracked(2, 64))
    assert [one.dtype for one in saved] == [torch.uint8]


def test_a_function_without_a_derivative_records_none():
    assert not compiled(ks.silu)(tracked(3, 8)).requires_grad


def test_a_call_without_a_tensor_among_its_arguments():
    dense, w = exact_weights(5, 64)
    assert torch.equal(compiled(ks.dequantize)(w).double(), dense)


def test_a_function_without_an_operator_breaks_the_graph():
    def function(x):
        return ks.linear(x + 1, ks.quantize(x, "q4_0").prepare()) * 2

    with pytest.raises(Exception, match="quantize: it has no torch operator"):
        compiled(function)(whole(2, 64))
    assert_same(compiled(function, fullgraph=False)(whole(2, 64)), function(whole(2, 64)))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: ks.matmul(x, x) + x.new_ones(7),
        lambda x: ks.matmul(x[0], x),
        lambda x: ks.matmul(x, x.T.float()),
        lambda x: ks.matmul(x, x, trans_a="N"),
        lambda x: ks.gemm(x, x.T, x),
        lambda x: ks.linear(x, x.T),
        lambda x: ks.mul(x, x.T),
        lambda x: ks.gelu(x, "fast"),
        lambda x: ks.dequantize(x),
        lambda x: ks.flash_attention(x, x, x, causal="yes"),
    ],
)
def test_errors_keep_their_words(mistake):
    with pytest.raises((TypeError, ValueError)) as eager:
        mistake(whole(3, 4))
    words = re.sub(
        r"is of type \w+", "is of type .*", re.escape(str(eager.value)).replace(r"\ ", " ")
    )
    with pytest.raises(Exception, match=words):
        compiled(mistake)(whole(3, 4))


def test_other_tracers_see_the_operators():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ks.silu(ks.matmul(x, x, trans_b=True))

    x, other = whole(3, 4), whole(3, 4, seed=1)
    for graph in (make_fx(Model())(x), torch.export.export(Model(), (x,)).module()):
        assert_same(graph(other), Model()(other))


def test_no_kernel_is_given_a_fake_tensor():
    with FakeTensorMode(), pytest.raises(TypeError, match="quantize: it has no torch operator"):
        ks.quantize(torch.ones(32), "q4_0")


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
import sys, numpy as np, kernelsteps as ks
ks.silu(np.ones(3, np.float32))
assert "torch" not in sys.modules
import torch
x = torch.ones(4, 4, dtype=torch.float16, requires_grad=True)
fast = torch.compile(lambda x: ks.matmul(x, x), fullgraph=True, backend="aot_eager")
fast(x).sum().backward()
with torch.compiler.set_stance("fail_on_recompile"):
    assert (fast(x) == 4).all() and (x.grad == 8).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_the_manual():
    text = (sources.BUNDLED / "docs/torch.md").read_text().replace("\n```\n", "\n\n")
    examples = doctest.DocTestParser().get_doctest(text, {}, "torch.md", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted
    assert not failed
