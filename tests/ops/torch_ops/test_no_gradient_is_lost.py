"""Every public function has its derivative, or raises when a backward pass reaches it."""

import copy
import inspect
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import kernelsteps as ks
from tests.ops.torch_ops.test_autograd import whole

COPY = """template <typename T, int> struct Box { T value; };
extern "C" __global__ void copy(const float x[], Box<float, 1>* y) {
  y[threadIdx.x].value = x[threadIdx.x];
}"""


def constant(*shape, dtype=torch.float32):
    return whole(*shape, dtype=dtype, seed=3)


def indices(*values):
    return whole(1).new_tensor(values, dtype=torch.int32)


def copied(x):
    ks.RawKernel(COPY, "copy")((1,), (x.numel(),), (x, y := torch.empty_like(x.detach())))
    return y


def operation():
    return ks.GemmOperation(2, 8, 32, dtype_a="float32", dtype_b="float32")


# Each makes a result from an x of (2, 32). The first word is the public name.
DIFFERENTIABLE = {
    "matmul": lambda x: ks.matmul(x, constant(32, 8)),
    "gemm": lambda x: ks.gemm(x, constant(32, 8)),
    "optimized_gemm": lambda x: ks.optimized_gemm(x, constant(32, 8)),
    "splitk_gemm": lambda x: ks.splitk_gemm(x, constant(32, 8)),
    "gemm_with_bias": lambda x: ks.gemm_with_bias(x, constant(32, 8), constant(8)),
    "gemm_with_activation": lambda x: ks.gemm_with_activation(x, constant(32, 8)),
    "gemv": lambda x: ks.gemv(x, constant(32)),
    "linear": lambda x: ks.linear(x, constant(8, 32)),
    "quantize activations": lambda x: ks.linear(
        copy.copy(ks.quantize(x, "q8_1")), ks.quantize(constant(8, 32), "q4_0")
    ),
    "flash_attention": lambda x: ks.flash_attention(x, x, x),
    "softmax": ks.softmax,
    "rmsnorm": lambda x: ks.rmsnorm(x, constant(32)),
    "add_rmsnorm": lambda x: ks.add_rmsnorm(x, constant(2, 32), constant(32))[0],
    "silu": ks.silu,
    "gelu": ks.gelu,
    "rope": ks.rope,
    "rope_table": lambda x: ks.rope_table(x, constant(2, 16), constant(2, 16)),
    "mul": lambda x: ks.mul(x, x),
}
REFUSED = {
    "conv2d": lambda x: ks.conv2d(x[None, None], constant(1, 1, 2, 2)),
    "grouped_gemm": lambda x: ks.grouped_gemm([(2, 8, 32)], [x], [constant(32, 8)])[0],
    "GemmOperation": lambda x: operation().run(x, constant(32, 8)),
    "to_layout": lambda x: ks.to_layout(x, "column_major"),
    "BlockedMatrix as an operand": lambda x: ks.matmul(ks.to_layout(x, "zn"), constant(32, 8)),
    "BlockedMatrix as a result": lambda x: ks.matmul(x, constant(32, 8), layout_c="zn").data,
    "quantized_gemm": lambda x: ks.quantized_gemm(x.half(), constant(32, 8).char()),
    "spmm_coo": lambda x: ks.spmm_coo(indices(0), indices(1), constant(1), (2, 2), x),
    "dequantize": lambda x: ks.dequantize(ks.quantize(x, "q8_0")),
    "quantize weights": lambda x: ks.linear(constant(1, 32), ks.quantize(x, "q4_0")),
    "dequantize prepared": lambda x: ks.dequantize(ks.quantize(x, "q4_0").prepare()),
    "linear on a stream": lambda x: ks.linear(
        ks.quantize(x, "q8_1"), ks.quantize(constant(8, 32), "q4_0"), stream=ks.Stream()
    ),
    "fill": lambda x: ks.fill(x * 2, 1),
    "RawKernel": copied,
    "gemm into C": lambda x: ks.gemm(x, constant(32, 8), constant(2, 8)),
    "gemm onto C": lambda x: ks.gemm(constant(2, 8), constant(8, 32), x * 2, beta=1),
    "gemv into y": lambda x: ks.gemv(x, constant(32), constant(2)),
    "flash_attention into O": lambda x: ks.flash_attention(x, x, x, constant(2, 32)),
    "silu on a stream": lambda x: ks.silu(x, stream=ks.get_default_stream()),
}
# These make no floats from an array's values. ks.nn and ks.optim have tests of their own.
NO_ARITHMETIC = """
    Architecture CompileError DataType Definition DefinitionError GemmConfig KernelError Layout
    Llama MemoryPool ModelError PreparedWeights QuantizedTensor SetupError Stream arange
    auto_tune_gemm backend benchmark compare device_synchronize estimate get_default_stream
    get_device get_device_count get_device_memory_info int8_matmul managed_empty nn optim prefetch
    prepare_weights profile rungs set_device tensor_map use_backend verify
"""
CALLS = DIFFERENTIABLE | REFUSED


def test_every_public_name_is_in_one_of_the_lists():
    called = {case.split()[0] for case in CALLS}
    assert sorted([*called, *NO_ARITHMETIC.split()]) == sorted(ks.__all__)


def test_every_function_on_arrays_is_seen_by_autograd():
    functions = [getattr(ks, case.split()[0]) for case in CALLS]
    assert all(hasattr(one, "__wrapped__") for one in functions if inspect.isfunction(one))


def tracked():
    return (whole(2, 32, dtype=torch.float32) / 4).requires_grad_()


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_a_gradient_arrives(case):
    y = DIFFERENTIABLE[case](x := tracked())
    assert torch.equal(y, DIFFERENTIABLE[case](x.detach()))
    y.backward(whole(*y.shape, dtype=y.dtype, seed=5))
    assert x.grad.isfinite().all()
    assert x.grad.any()


@pytest.mark.parametrize("case", REFUSED)
def test_the_call_runs_and_the_backward_pass_raises(case):
    y = REFUSED[case](x := tracked())
    assert torch.equal(y, REFUSED[case](x.detach()))
    x.sum().backward()  # which does not reach it
    with pytest.raises(NotImplementedError, match="no derivative"):
        (x.sum() + y.sum()).backward()


@pytest.mark.thorough
@pytest.mark.parametrize("case", CALLS)
def test_without_a_gradient_nothing_is_recorded(case):
    x = tracked()
    with torch.no_grad():
        assert not CALLS[case](x).requires_grad


@pytest.mark.parametrize("case", CALLS)
def test_forward_mode_is_refused(case):
    x = tracked().detach()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        CALLS[case](forward_ad.make_dual(x, x))


def test_the_error_says_what_stood_in_the_derivative_s_way():
    for case, text in (("gemm into C", "leave C out"), ("silu on a stream", "torch.cuda.stream")):
        with pytest.raises(NotImplementedError, match=text):
            REFUSED[case](tracked()).sum().backward()


def test_a_loop_may_fill_one_buffer_without_keeping_its_history():
    x, w, buffer = tracked(), constant(32, 8), constant(2, 8)
    for _ in range(5):
        assert ks.gemm(x, w, buffer) is buffer
    assert torch.equal(buffer, x @ w)
    assert buffer.grad_fn.next_functions[0][0] is None


def test_the_parts_of_a_buffer_may_be_filled_in_turn():
    x, w, buffer = tracked(), constant(32, 8), constant(4, 8)
    for _ in range(2):
        for part in buffer.split(2):
            ks.gemm(x, w, part)
    assert torch.equal(buffer, (x @ w).repeat(2, 1))


def test_an_earlier_term_of_a_sum_is_not_forgotten():
    first, second, total = tracked(), tracked(), constant(2, 8)
    for x in (first, second):
        ks.gemm(x, constant(32, 8), total, beta=1)
    with pytest.raises(NotImplementedError, match="no derivative"):
        torch.autograd.grad(total.sum() + first.sum(), first)


def test_a_buffer_that_was_made_for_inference_stays_out_of_the_graph():
    with torch.inference_mode():
        buffer = constant(2, 8)
    assert not ks.gemm(tracked(), constant(32, 8), buffer).requires_grad


def test_quantized_weights_do_not_keep_the_dense_ones_alive_or_stop_other_gradients():
    dense, x = tracked(), tracked()
    weights, alive = ks.quantize(dense, "q4_0"), weakref.ref(dense)
    del dense
    assert alive() is None
    assert torch.autograd.grad(ks.linear(x, weights).sum(), x)[0].any()


def test_a_raw_kernel_does_not_change_what_a_backward_pass_needs_in_silence():
    loss = (tracked() * (factor := constant(2, 32))).sum()
    ks.RawKernel(COPY, "copy")((1,), (64,), (torch.zeros_like(factor), factor))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_func_is_refused_in_our_words():
    with pytest.raises(TypeError, match=r"silu: x .* under torch\.func"):
        torch.func.grad(lambda x: ks.silu(x).sum())(constant(3))


def test_a_parameter_is_not_written_behind_autograd_s_back():
    with pytest.raises(ValueError, match="tracked by autograd"):
        ks.gemm(constant(2, 8), constant(8, 32), tracked())


def test_a_raw_kernel_in_an_autograd_function_has_that_function_s_derivative():
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return copied(x)

        @staticmethod
        def backward(ctx, gradient):
            return copied(gradient.contiguous())

    Copy.apply(x := tracked()).sum().backward()
    assert (x.grad == 1).all()


def test_a_raw_kernel_leaves_the_history_of_what_it_only_reads():
    copied(doubled := 2 * (x := tracked()))
    doubled.sum().backward()
    assert (x.grad == 2).all()
