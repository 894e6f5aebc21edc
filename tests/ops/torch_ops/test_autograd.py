"""The products' gradients equal those of float64, and autograd is used only where it is needed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import kernelsteps as ks
from kernelsteps.ops import torch_ops
from kernelsteps.runtime.call import watching
from tests.ops.linear.test_linear import whole_weights
from tests.support import torch_device


def whole(*shape, dtype=torch.float16, seed=0):
    """Values whose products and sums are exact, so that results can be equal."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
    return values.to(torch_device(), dtype)


def exact_weights(n, k, form="q4_0"):
    dense = torch.from_numpy(whole_weights(n, k, form)[0]).to(torch_device())
    return dense.double(), ks.quantize(dense, form)


def with_gradients(function, arrays):
    arrays = [x.detach().requires_grad_() for x in arrays]
    result = function(*arrays)
    weights = whole(*result.shape, dtype=result.dtype, seed=7)
    return result, *torch.autograd.grad(result, arrays, weights)


def assert_gradients(ours, plain, *arrays, tolerance=0):
    right = with_gradients(plain, [x.double() for x in arrays])
    for result, expected in zip(with_gradients(ours, arrays), right, strict=True):
        torch.testing.assert_close(
            result, expected.to(result.dtype), rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((2,), ()), ((2, 1), (3,))], ids=str)
def test_matmul(trans_a, trans_b, batches):
    assert_gradients(
        lambda a, b: ks.matmul(a, b, trans_a=trans_a, trans_b=trans_b),
        lambda a, b: (a.mT if trans_a else a) @ (b.mT if trans_b else b),
        whole(*batches[0], *((4, 3) if trans_a else (3, 4))),
        whole(*batches[1], *((5, 4) if trans_b else (4, 5))),
    )


@pytest.mark.parametrize("shapes", [((0, 3, 4), (4, 5)), ((3, 0), (0, 5)), ((0, 4), (4, 5))])
def test_empty_products(shapes):
    assert_gradients(ks.matmul, torch.matmul, whole(*shapes[0]), whole(*shapes[1]))


@pytest.mark.parametrize(("given", "asked"), [(torch.float16, "float32"), (torch.float32, "f2")])
def test_gemm_with_alpha_and_another_result_type(given, asked):
    assert_gradients(
        lambda a, b: ks.gemm(a, B=b, alpha=np.float32(-2), dtype=asked),
        lambda a, b: -2 * a @ b,
        whole(3, 4, dtype=given),
        whole(4, 5, dtype=given),
    )


@pytest.mark.parametrize(
    "multiply",
    [
        partial(ks.optimized_gemm, arch=ks.Architecture.SM75, layout_c=ks.Layout.COLUMN_MAJOR),
        partial(ks.splitk_gemm, split_k=2, layout_a="COLUMN_MAJOR", dtype=ks.DataType.F32),
        ks.gemm_with_activation,
    ],
    ids=["optimized_gemm", "splitk_gemm", "gemm_with_activation"],
)
def test_a_variant_whose_result_is_then_changed_in_place(multiply):
    arrays = whole(3, 4), whole(4, 5)
    assert_gradients(lambda a, b: multiply(a, b).mul_(2), lambda a, b: 2 * a @ b, *arrays)


@pytest.mark.parametrize(("shape", "axis"), [((3,), 1), ((3,), 0), ((2, 1, 3), 1), ((), 1)])
def test_a_bias(shape, axis):
    assert_gradients(
        lambda a, b, bias: ks.gemm_with_bias(a, b, bias, bias_axis=axis, alpha=2),
        lambda a, b, bias: 2 * a @ b + (bias if axis else bias[:, None]),
        *(whole(2, 3, 4), whole(4, 3), whole(*shape)),
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "plain"),
    [("relu", functional.relu), ("gelu", functional.gelu), ("swish", functional.silu)],
)
def test_an_activation(name, plain):
    a, b, bias = (whole(*shape, dtype=torch.float32) for shape in ((4, 3), (4, 5), (3,)))
    options = {"activation": name, "alpha": 0.25, "trans_a": True}
    assert_gradients(
        partial(ks.gemm_with_bias, bias_axis=0, **options),
        lambda a, b, bias: plain(a.T @ b / 4 + bias[:, None]),
        *(a, b, bias),
        tolerance=1e-5,
    )
    assert_gradients(  # A alone is tracked, and yet its gradient reads it
        lambda a: ks.gemm_with_activation(a, b, **options),
        lambda a: plain(a.T @ b.double() / 4),
        a,
        tolerance=1e-5,
    )


@pytest.mark.parametrize("trans", [False, True])
def test_gemv(trans):
    assert_gradients(
        lambda a, x: ks.gemv(a, x, alpha=2, trans=trans).add_(1),
        lambda a, x: 2 * (a.T if trans else a) @ x + 1,
        whole(3, 4),
        whole(3 if trans else 4),
    )


def test_fp8_operands_do_not_round_the_incoming_gradient():
    a = whole(1, 1, dtype=torch.float32).fill_(1).to(torch.float8_e4m3fn).requires_grad_()
    result = ks.matmul(a, a.detach().expand(1, 2))
    result.backward(result.new_tensor([[255, -254]]))
    assert a.grad.item() == 1


@pytest.mark.parametrize(("scale", "value", "right"), [(1e-8, 1e3, 8e-5), (1e5, 1e-3, 800)])
@pytest.mark.parametrize(
    "multiply", [ks.matmul, lambda a, b, dtype: ks.gemv(b.T, a[0], dtype=dtype)]
)
def test_the_gradient_of_a_float32_result_may_lie_beyond_float16(multiply, scale, value, right):
    a, b = whole(1, 64).fill_(value).requires_grad_(), whole(64, 8).fill_(value)
    (multiply(a, b, dtype="float32") * scale).sum().backward()
    assert a.grad[0].tolist() == pytest.approx([right] * 64, rel=2e-3)


def test_a_broadcast_operand_sums_its_gradient_in_float32():
    a = torch.tensor([2048.0, 1, 1], device=torch_device()).half().view(3, 1, 1)
    b = a.new_ones(1, 1).requires_grad_()
    ks.matmul(a, b).sum().backward()
    assert b.grad.item() == 2050


def test_a_second_derivative():
    def penalty(multiply):
        def of(a, b):
            return torch.autograd.grad(multiply(a, b), a, a @ b, create_graph=True)[0]

        return of

    assert_gradients(penalty(ks.matmul), penalty(torch.matmul), whole(2, 3), whole(3, 2))


@pytest.mark.parametrize("leading", [(), (2, 3), (0,)], ids=str)
def test_a_dense_layer(leading):
    arrays = whole(*leading, 8), whole(5, 8), whole(5)
    assert_gradients(ks.linear, functional.linear, *arrays)


@pytest.mark.parametrize(("form", "prepared"), [("q4_0", False), ("q4_0", True), ("q8_0", False)])
def test_a_quantized_layer(form, prepared):
    dense, w = exact_weights(5, 64, form)
    w = w.prepare() if prepared else w
    arrays = whole(1, 2, 64), whole(5)
    assert_gradients(lambda x, b: ks.linear(x, w, b), lambda x, b: x @ dense.T + b, *arrays)


def test_gradients_pass_straight_through_the_rounding_of_activations():
    (dense, w), x = exact_weights(5, 64), whole(2, 64).requires_grad_()
    ks.linear(x, w, activations="q8_1").sum().backward()
    assert torch.equal(x.grad.double(), dense.sum(0).expand(2, 64))
    bias = whole(5, dtype=torch.float32).requires_grad_()
    ks.linear(ks.quantize(x, "q8_1"), w, bias).sum().backward()
    assert torch.equal(x.grad.double(), 2 * dense.sum(0).expand(2, 64))
    assert bias.grad.tolist() == [2] * 5


def test_only_what_the_gradients_read_is_saved():
    x, w, saved = whole(2, 8).requires_grad_(), whole(5, 8), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one) or one, lambda x: x
    ):
        ks.linear(x, w)
    assert [one.shape for one in saved] == [w.shape]
    y = ks.linear(x, w)
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("function", [ks.matmul, lambda a, b: ks.flash_attention(a, b, b)])
def test_the_backward_pass_stays_on_the_backend_of_the_forward_pass(function, monkeypatch):
    with ks.use_backend("sim"):
        a = whole(8, 8).requires_grad_()
        loss = function(a, whole(8, 8)).sum()
    monkeypatch.setenv("KERNELSTEPS_BACKEND", "neither")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert a.grad.isfinite().all()


def test_the_backward_pass_multiplies_with_our_kernels():
    a = whole(3, 4).cpu().requires_grad_()  # autograd has no thread of its own for the CPU
    loss = ks.matmul(a, whole(4, 5).cpu()).sum()
    with watching() as launches:
        loss.backward()
    assert sum(launch.kernel.name.startswith("gem") for launch in launches) >= 1


def test_attention_has_no_second_derivative():
    q = whole(4, 8).requires_grad_()
    (d_q,) = torch.autograd.grad(ks.flash_attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="flash_attention_backward"):
        d_q.sum().backward()


def test_calls_that_need_no_gradient_leave_the_dispatcher_out(monkeypatch):
    monkeypatch.setattr(torch_ops, "run", None)
    a, tracked = whole(4, 4), whole(4, 4).requires_grad_()
    ks.matmul(a, a)
    ks.silu(a)
    with torch.no_grad():
        ks.matmul(tracked, a)


@pytest.mark.parametrize(
    "changes",
    [
        {"B": torch.ones(3, 4)},
        {"B": np.ones((4, 4), np.float32)},
        {"B": torch.ones(4, 4).half()},
        {"trans_a": "N"},
        {"alpha": "2"},
        {"alpha": 10**400},
        {"beta": 1.0},
        {"dtype": "floaty"},
        {"kernel": "gemm_niave"},
        {"stages": 2.0},
        {"device_id": False},
        {"layout_c": "diagonal"},
        {"transpose": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_errors_are_the_same_with_a_gradient(changes):
    def error(a):
        with pytest.raises((TypeError, ValueError)) as caught:
            ks.gemm(**{"A": a, "B": torch.ones(4, 4)} | changes)
        return caught.type, str(caught.value)

    assert error(torch.ones(4, 4, requires_grad=True)) == error(torch.ones(4, 4))
