"""The small operators' gradients, against torch's in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import kernelsteps as ks
from kernelsteps.measure.small_reference import exact_rope_table, expect_rope
from kernelsteps.ops.small.backward import rows
from kernelsteps.runtime import dtypes, simulator
from kernelsteps.runtime.call import watching
from tests.support import H100, T4, kernel_names, torch_device

F32, F16, BF16 = TYPES = torch.float32, torch.float16, torch.bfloat16


def normal(*shape, dtype=F32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(torch_device(), dtype)


def gradients(function, arrays, tracked, incoming_type):
    arrays = [x.detach().requires_grad_(i in tracked) for i, x in enumerate(arrays)]
    results = function(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    incoming = [
        normal(*y.shape, dtype=incoming_type, seed=7 + i).to(y.dtype) for i, y in enumerate(results)
    ]
    return torch.autograd.grad(results, [arrays[i] for i in tracked], incoming)


def assert_gradients(ours, plain, *arrays, tracked=None):
    """Each element is right to a few roundings of itself, or of a usual element."""
    tracked, dtype = tracked or range(len(arrays)), arrays[0].dtype
    right = gradients(plain, [x.double() for x in arrays], tracked, dtype)
    tolerance = 2e-5 if dtype == F32 else 2 * torch.finfo(dtype).eps
    for found, expected in zip(gradients(ours, arrays, tracked, dtype), right, strict=True):
        usual = expected.square().mean().sqrt().item() if expected.numel() else 0
        least = 4 * torch.finfo(dtype).tiny * torch.finfo(dtype).eps  # softmax may be subnormal
        bound = {"rtol": tolerance, "atol": tolerance * usual + least}
        torch.testing.assert_close(found.double(), expected, **bound)


def softmax(x):
    return x.softmax(-1)


def rmsnorm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def add_rmsnorm(x, residual, weight):
    return rmsnorm(x + residual, weight), x + residual


def assert_row_gradients(shape, dtype):
    x, other = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    weight = normal(shape[-1], dtype=dtype)
    assert_gradients(ks.softmax, softmax, x)
    assert_gradients(ks.rmsnorm, rmsnorm, x, weight)
    assert_gradients(ks.add_rmsnorm, add_rmsnorm, x, other, weight)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 35, 64), BF16), ((19, 1001), F16), ((5, 3), F32)], ids=str
)
def test_rows(shape, dtype):
    assert_row_gradients(shape, dtype)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 4096), F16), ((3, 8200), F32), ((2, 16387), BF16), ((2, 140001), F32), ((700, 7), F16)],
    ids=str,
)
def test_rows_for_a_block_for_a_cluster_and_too_long_for_one(shape, dtype):
    assert_row_gradients(shape, dtype)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((37, 1001), F16),
        pytest.param((19, 16385), F32, marks=pytest.mark.thorough),
        pytest.param((5, 40000), BF16, marks=pytest.mark.thorough),
    ],
    ids=str,
)
@pytest.mark.parametrize("sm", [75, 90])
def test_a_team_takes_many_rows(shape, dtype, sm):
    """On a card with one SM. Without clusters, the longer rows do not fit a team's registers."""
    tiny = type(H100)("tiny", sm, 1, 64 << 10, 1 << 20)
    with ks.use_backend("sim"), simulator.dispatching_as(tiny):
        assert_row_gradients(shape, dtype)


@pytest.mark.parametrize("card", [T4, H100], ids=lambda card: card.name)
@pytest.mark.parametrize(
    "choose", [rows.softmax_team, lambda n, t, card: rows.rmsnorm_team(n, t, t, card)]
)
def test_a_team_holds_its_row_wherever_that_starts(card, choose):
    for cols in (*range(1, 300), 4089, 4095, 4097, 8191, 65535):
        team = choose(cols, dtypes.FLOAT16, card)
        longest = cols + max(row * cols % 8 for row in range(8))
        assert team.long_rows or team.threads * team.vectors * 8 >= longest
        assert team.blocks == 1 or card is H100


def test_rmsnorm_with_float32_weights_and_with_either_argument_frozen():
    x, weight = normal(5, 40, dtype=F16), normal(40)
    for tracked in ([0], [1], [0, 1]):
        assert_gradients(ks.rmsnorm, rmsnorm, x, weight, tracked=tracked)


@pytest.mark.parametrize("used", [0, 1])
def test_add_rmsnorm_with_one_result_unused(used):
    arrays = normal(5, 3), normal(5, 3, seed=1), normal(3)
    assert_gradients(
        lambda *given: ks.add_rmsnorm(*given)[used],
        lambda *given: add_rmsnorm(*given)[used],
        *arrays,
        tracked=[0, 1] if used else None,
    )


def test_a_weight_sums_its_gradient_in_float32():
    x, weight = normal(3, 8, dtype=F16).fill_(1), normal(8, dtype=F16).requires_grad_()
    ks.rmsnorm(x, weight, eps=0).backward(x.new_tensor([[2048], [1], [1]]).expand(3, 8))
    assert weight.grad.tolist() == [2050] * 8


def test_a_masked_row_of_softmax_has_no_gradient():
    x = normal(2, 3).new_tensor([[-torch.inf] * 3, [0, -torch.inf, 0]]).requires_grad_()
    ks.softmax(x).backward(x.new_tensor([[1, 2, 3]] * 2))
    assert x.grad.tolist() == [[0, 0, 0], [-0.5, 0, 0.5]]


ACTIVATIONS = {
    "silu": (ks.silu, functional.silu),
    "gelu": (ks.gelu, functional.gelu),
    "tanh": (partial(ks.gelu, approximate="tanh"), partial(functional.gelu, approximate="tanh")),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_activations(name, dtype):
    assert_gradients(*ACTIVATIONS[name], 3 * normal(7, 301, dtype=dtype).T)
    far = normal(1, dtype=dtype).new_tensor([-3e38, -1e20, -200, 200, 1e20, 3e38]).requires_grad_()
    ACTIVATIONS[name][0](far).sum().backward()
    assert far.grad.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize("positions", [None, [[5, 0, 99999], [-(2**31), 1, 1]]], ids=str)
def test_rope(style, positions):
    places = positions and torch.tensor(positions, dtype=torch.int32, device=torch_device())
    options = {"positions": places, "theta": 500.0, "style": style}
    assert_gradients(
        partial(ks.rope, **options),
        lambda x: expect_rope(x, **options).exact,
        normal(2, 3, 5, 16).transpose(1, 2),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize(
    ("x", "table", "positions", "dtype"),
    [
        ((2, 5, 3, 32), (4, 16), None, F16),
        ((2, 5, 3, 32), (2, 3, 32), None, BF16),  # as transformers' tables
        ((2, 2, 3, 12), (1, 6, 4), [[5, 0, 5], [1, 5, 2]], F32),  # only the first pairs turn
        ((35, 70), (3, 35), [2, 0] * 17 + [2], F32),
    ],
    ids=["by pair", "by element", "in part", "odd"],
)
def test_rope_table(x, table, positions, dtype, style):
    places = positions and torch.tensor(positions, device=torch_device())
    options = {"positions": places, "style": style}
    arrays = (
        normal(*x, dtype=dtype),
        normal(*table, dtype=dtype),
        normal(*table, dtype=dtype, seed=1),
    )
    assert_gradients(
        partial(ks.rope_table, **options), partial(exact_rope_table, **options), *arrays
    )


def test_a_position_outside_the_tables_gives_nan_gradients():
    x, table = normal(2, 4).requires_grad_(), normal(3, 1)
    ks.rope_table(x, table, table, torch.tensor([0, 3], device=x.device)).sum().backward()
    assert x.grad.isnan().tolist() == [[False] * 4, [True, True, False, False]]


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 40), (3, 40)),
        ((70, 8), (8,)),
        ((3, 1), (3, 1100)),
        ((2, 3, 4, 8), (2, 1, 4, 8)),
        ((2, 3, 4, 5), (3, 1, 1)),
        ((3, 1), (1, 5)),
        ((7,), ()),
        ((), (1, 1)),
    ],
    ids=str,
)
def test_mul(shapes):
    arrays = normal(*shapes[0], dtype=F16), normal(*shapes[1], dtype=F16, seed=1)
    for tracked in ([0], [1], [0, 1]):
        assert_gradients(ks.mul, torch.mul, *arrays, tracked=tracked)


def test_mul_in_float64():
    a, b = normal(40, 3).double().requires_grad_(), normal(3).double().requires_grad_()
    ks.mul(a, b).backward(a.detach())
    torch.testing.assert_close((a.grad, b.grad), (a * b, a.square().sum(0)), rtol=1e-14, atol=0)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_arrays(shape):
    x, weight, table = normal(*shape), normal(shape[1]), normal(3, shape[1] // 2)
    for function, others in (
        *((one, ()) for one in (ks.softmax, ks.silu, ks.gelu, ks.rope)),
        *((one, (weight,)) for one in (ks.rmsnorm, ks.mul)),
        (ks.rope_table, (table, table)),
    ):
        arrays = x, *others
        found = gradients(function, arrays, range(len(arrays)), F32)
        torch.testing.assert_close(found, [torch.zeros_like(one) for one in arrays])


def test_a_residual_does_not_hide_a_norm():
    x, weight = normal(5, 3), normal(3)
    assert_gradients(lambda x, w: x + ks.rmsnorm(x, w), lambda x, w: x + rmsnorm(x, w), x, weight)


def test_the_backward_pass_runs_our_kernels():
    x = normal(5, 3).cpu().requires_grad_()  # autograd has no thread of its own for the CPU
    y = ks.softmax(ks.silu(ks.mul(x, x)))
    with watching() as launches:
        y.backward(x.detach())
    assert kernel_names(launches) == [
        "softmax_backward",
        "activation_backward",
        "multiply_backward",
    ]


def test_a_second_derivative_is_refused():
    x = normal(5, 3).requires_grad_()
    (d_x,) = torch.autograd.grad(ks.silu(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (d_x + x).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", [(40001, 64), (9001, 1001), (2100, 4096), (301, 32771)], ids=str)
def test_many_rows_give_the_same_bits_every_time(shape, dtype):
    assert_row_gradients(shape, dtype)
    arrays = normal(*shape, dtype=dtype), normal(shape[1], dtype=dtype)
    assert_gradients(ks.mul, torch.mul, *arrays)
    for function in (ks.rmsnorm, ks.mul):
        first, second = (gradients(function, arrays, [0, 1], dtype) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
