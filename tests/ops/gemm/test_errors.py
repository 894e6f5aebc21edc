"""Bad arguments get one clear message, before anything is launched or written. No GPU is needed."""

import numpy as np
import pytest
import torch

import kernelsteps as ks


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


INT8 = {
    "A": ones(4, 4, dtype="int8"),
    "B": ones(4, 4, dtype="int8"),
    "C": ones(4, 4, dtype="int32"),
}
TORCH = {"A": torch.ones(4, 4), "B": torch.ones(4, 4)}
REPEATED = np.lib.stride_tricks.as_strided(ones(4), (4, 4), (0, 4))

CASES = [
    ({"A": ones(64, 32), "B": ones(48, 16)}, ValueError,
     "A is (64, 32) and B is (48, 16), but A's columns must equal B's rows"),
    ({"A": ones(5, 4), "trans_a": True}, ValueError, "A's rows (trans_a=True) must equal"),
    ({"A": ones(4)}, ValueError, "A is (4,), but must have at least two axes"),
    ({"A": ones(2, 4, 4), "B": ones(3, 4, 4)}, ValueError, "leading axes"),
    ({"A": np.broadcast_to(ones(4), (2**31, 4))}, ValueError, "at most"),
    ({"C": ones(4, 5)}, ValueError, "C is (4, 5), but the product is (4, 4)"),
    ({"A": [[1.0]]}, TypeError, "A is of type list"),
    ({"A": np.ma.ones((4, 4), "float32")}, TypeError, "A is of type MaskedArray"),
    ({"B": ones(4, 4, dtype="float16")}, TypeError, "A is float32 and B is float16"),
    ({"A": ones(4, 4, dtype="i8"), "B": ones(4, 4, dtype="i8")}, TypeError, "int64, but must be"),
    ({"A": ones(4, 4, dtype=">f4"), "B": ones(4, 4, dtype=">f4")}, TypeError, ">f4, but must be"),
    ({"A": ones(4, 4, dtype=object)}, TypeError, "must hold numbers"),
    ({"C": ones(4, 4, dtype="float16")}, TypeError, "C is float16, but for float32 inputs"),
    ({"dtype": "float16"}, TypeError, "dtype is float16 and C is float32"),
    ({"dtype": "int32"}, TypeError, "float32 inputs give float32, float16 or bfloat16"),
    ({"dtype": "floaty"}, TypeError, "dtype is 'floaty'"),
    ({"B": torch.ones(4, 4)}, TypeError, "A is a NumPy array on the CPU and B is a torch array"),
    ({"A": torch.ones(4, 4).to_sparse()}, TypeError, "must be a dense one"),
    ({"A": torch.ones(4, 4, device="meta")}, TypeError, "on meta"),
    ({"C": read_only(ones(4, 4))}, ValueError, "C is read-only"),
    ({**TORCH, "C": torch.ones(4, 4, requires_grad=True)}, ValueError, "autograd"),
    ({"C": REPEATED}, ValueError, "overlap each other"),
    ({"C": None, "beta": 1.0}, ValueError, "there is no C"),
    ({"alpha": "2"}, TypeError, "alpha is '2'"),
    ({"alpha": 10**400}, ValueError, "alpha is too large"),
    ({"dtype": torch.device("cpu")}, TypeError, "dtype is device"),
    ({"beta": 1j}, TypeError, "beta is 1j"),
    ({**INT8, "alpha": 0.5}, ValueError, "whole number"),
    ({**INT8, "beta": float("nan")}, ValueError, "whole number"),
    ({"trans_a": "N"}, TypeError, "trans_a is 'N', but must be True or False"),
    ({"kernel": "gemm_niave"}, ValueError, "Did you mean gemm_naive?"),
    ({"kernel": "gemm_wmma"}, TypeError, "gemm_wmma takes float16 or bfloat16, not float32"),
    ({"stages": 5}, ValueError, "must be 2, 3 or 4"),
    ({"stages": 2.0}, ValueError, "must be 2, 3 or 4"),
    ({"stages": 2, "kernel": "gemm_naive"}, ValueError, "has no pipeline"),
    ({"stream": "fast"}, TypeError, "stream is of type str"),
    ({"device_id": 99}, ValueError, "device_id is 99, but the"),
    ({"device_id": "cuda"}, TypeError, "device_id is 'cuda', but must be a device's number"),
    ({"layout_b": "diagonal"}, ValueError, "layout_b is 'diagonal', but must be one of"),
    ({"layout_c": ks.Layout.COLUMN_MAJOR}, ValueError, "is COLUMN_MAJOR, but C is not stored so"),
    ({"layout_c": ks.Layout.ZN}, ValueError, "layout_c is ZN, but C is not stored so"),
]  # fmt: skip


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text):
    arguments = {"A": ones(4, 4), "B": ones(4, 4), "C": ones(4, 4)} | changes
    with pytest.raises(error) as caught:
        ks.gemm(**arguments)
    assert str(caught.value).startswith("gemm: ")
    assert text in str(caught.value)
    assert arguments["C"] is None or (arguments["C"] == 1).all()


@pytest.mark.parametrize("part", [np.s_[:4], np.s_[3:7], np.s_[6:2:-1]])
def test_an_output_that_overlaps_an_input(part):
    whole = ones(8, 4)
    with pytest.raises(ValueError, match="C overlaps B"):
        ks.gemm(ones(4, 4), whole[:4], whole[part])
    assert (whole == 1).all()


def test_a_tensor_without_memory():
    with pytest.raises(TypeError, match="A has no plain memory"):
        torch.vmap(lambda a: ks.matmul(a, a))(torch.ones(2, 4, 4))


def test_matmul_speaks_in_its_own_name():
    with pytest.raises(ValueError, match=r"^matmul: A is \(2, 3\)"):
        ks.matmul(ones(2, 3), ones(2, 3))


def test_an_unknown_ladder():
    with pytest.raises(ValueError, match=r"ladder is 'gem', but must be one of .*gemm"):
        ks.rungs("gem")
