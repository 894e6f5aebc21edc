"""Whether a torch tensor's values are in memory, where its address and strides say that they are.

Many are not. Autograd stands for zeros with a tensor that has no memory, FSDP frees a parameter's
memory and keeps its shape, and a subclass may wrap other tensors.
"""

import sys
from typing import Any


def with_storage(operator: str, name: str, tensor: Any) -> Any:
    """The tensor, or a copy if its zeros or its sign are only implied. Any other is refused."""
    if reason := _why_not_dense(tensor):
        raise TypeError(f"{operator}: {name} {reason}")
    if tensor._is_zerotensor():
        return sys.modules["torch"].zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if (held := _bytes_held(tensor)) < (needed := _bytes_spanned(tensor)):
        raise ValueError(
            f"{operator}: {name} is {tuple(tensor.shape)} and spans {needed:,} bytes, but its "
            f"storage has only {held:,} of them: it has been freed or resized"
        )
    return tensor.resolve_neg().resolve_conj()


def has_storage(tensor: Any) -> bool:
    """Whether a kernel can use the tensor where it is."""
    if _why_not_dense(tensor) or tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj():
        return False
    return _bytes_held(tensor) >= _bytes_spanned(tensor)


def is_parameter(tensor: Any) -> bool:
    """Whether autograd gathers a gradient for the tensor, or for the one that it is a view of."""
    whole = tensor._base if tensor._base is not None and tensor._base.requires_grad else tensor
    return bool(whole.requires_grad and whole.is_leaf)


def _bytes_held(tensor: Any) -> int:
    """How many bytes a dense tensor's storage has, from the tensor's first element on."""
    skipped = tensor.storage_offset() * tensor.element_size()
    return max(int(tensor.untyped_storage().nbytes() - skipped), 0)


def _bytes_spanned(tensor: Any) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def _why_not_dense(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        return (
            f"is a {tensor.layout} tensor on {tensor.device}, but must be a dense one on the CPU "
            "or a CUDA device"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            f"is a {type(tensor).__name__}, which has no plain memory of its own: pass the "
            "ordinary tensor that it stands for"
        )
    if tensor.is_nested or not torch._C._has_storage(tensor) or _is_transformed(tensor):
        return (
            "has no plain memory of its own, as a nested tensor or one under torch.func has not: "
            "pass an ordinary tensor"
        )
    return None


def _is_transformed(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return bool(wrapped or torch._is_functional_tensor(tensor))
