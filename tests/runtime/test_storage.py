"""No tensor whose values are not in memory reaches a kernel."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import kernelsteps as ks
from tests.ops.torch_ops.test_autograd import assert_gradients, whole
from tests.ops.torch_ops.test_no_gradient_is_lost import copied


def square():
    return whole(4, 4, dtype=torch.float32)


def freed(bytes_left=0):
    x = square()
    x.untyped_storage().resize_(bytes_left)
    return x


CALLS = {
    "matmul": lambda x: ks.matmul(x, square()),
    "as a result": lambda x: ks.gemm(square(), square(), x),
    "silu": ks.silu,
    "attention": lambda x: ks.flash_attention(square(), x, square()),
    "RawKernel": copied,
}
WITHOUT_STORAGE = {
    "freed": (freed, "freed or resized"),
    "shrunk": (lambda: freed(60), "has only 60"),
    "meta": (lambda: square().to("meta"), "on meta"),
    "sparse": (lambda: square().to_sparse(), "sparse"),
    "wrapped": (lambda: TwoTensor(square(), square()), "TwoTensor"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", WITHOUT_STORAGE)
def test_it_is_refused_even_after_calls_just_like_it(call, kind):
    for _ in range(3):  # on a GPU, later calls skip the checks
        CALLS[call](square())
    make, text = WITHOUT_STORAGE[kind]
    with pytest.raises((TypeError, ValueError), match=text):
        CALLS[call](make())


def test_a_tensor_under_vmap_is_refused():
    with pytest.raises(TypeError, match=r"under torch\.func"):
        torch.vmap(ks.silu)(square())


def test_implied_zeros_and_signs_are_read_as_their_values():
    x = square()
    for _ in range(3):
        product = ks.matmul(x, x)
    assert not ks.matmul(torch._efficientzerotensor(x.shape, device=x.device), x).any()
    assert torch.equal(ks.matmul(torch._neg_view(x), x), -product)


def test_the_zero_gradient_of_a_sign():
    a, w = square().requires_grad_(), square().requires_grad_()
    ks.silu(ks.matmul(a, w)).sgn().sum().backward()
    ks.matmul(a, w).sgn().sum().backward()
    assert a.grad.tolist() == w.grad.tolist() == [[0] * 4] * 4


def test_a_gradient_penalty_on_an_absolute_value():
    def penalty(multiply):
        def of(x, w):
            return torch.autograd.grad(multiply(x, w).abs().sum(), x, create_graph=True)[0] + x

        return of

    assert_gradients(penalty(ks.matmul), penalty(torch.matmul), square(), square().T)
