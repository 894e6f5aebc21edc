"""ks.auto_tune_gemm."""

import dataclasses

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps import DataType, GemmConfig, Layout
from kernelsteps.measure import runner, timer
from kernelsteps.measure.results import Timing
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import tuned
from kernelsteps.ops.gemm.dispatch import DispatchOptions
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.call import watching
from kernelsteps.tune import candidates
from kernelsteps.tune.gemm import Bench
from tests.support import (
    A100,
    H100,
    RTX5090,
    T4,
    V100,
    assert_equal,
    assert_refused,
    card,
    exact,
    imagined_product,
    small_integers,
    torch_device,
)

SHAPES = [(4096, 4096, 4096), (128, 128, 65536), (16, 4096, 4096), (1, 4096, 4096), (35, 79, 19)]


def test_without_a_gpu_it_says_so_and_gives_the_librarys_choice(tuning_file, capsys):
    a, b = small_integers((19, 16), "float16"), small_integers((16, 24), "float16", 1)
    with ks.use_backend("sim"), watching() as launches:
        config = ks.auto_tune_gemm(19, 24, 16)
        assert not launches
        assert_equal(ks.GemmOperation(19, 24, 16, config=config).run(a, b), exact(a, b))
        ks.matmul(a, b)
    assert launches[0] == launches[1]
    assert "needs a GPU" in capsys.readouterr().err
    assert not tuning_file.exists()


@pytest.mark.parametrize("other", [V100, T4, A100, H100, RTX5090], ids=lambda other: other.name)
@pytest.mark.parametrize("dtype", DataType)
def test_the_heuristic_and_every_tile_are_configs_that_the_card_can_follow(other, dtype):
    for shape in SHAPES:
        product = imagined_product(*shape, dtypes.parse("test", dtype))
        usual = gemm_dispatch.choose("test", product, other)
        spelled_out, *_ = (
            gemm_dispatch.choose("test", product, other, DispatchOptions(config=config))
            for config in [
                candidates.heuristic(product, other),
                *candidates.tiles_and_splits(product, other),
            ]
        )
        assert (spelled_out.rung.name, spelled_out.parts) == (usual.rung.name, usual.parts)


def test_a_candidate_that_is_wrong_or_impossible_is_never_chosen(monkeypatch):
    right, wrong, impossible = GemmConfig(), GemmConfig(split_k=1), GemmConfig((100, 100))
    seconds, run = {right: 2.0, wrong: 1.0, impossible: 1.0}, Bench.run

    def faulty(bench, config, index, c):
        return run(bench, config, index, c).add_(config == wrong)

    monkeypatch.setattr(Bench, "run", faulty)
    times = {repr(config): Timing(median=s, low=s, high=s) for config, s in seconds.items()}
    monkeypatch.setattr(timer, "in_graphs", lambda runs, _: {name: times[name] for name in runs})
    monkeypatch.setattr(runner, "measuring_card", card)
    bench = Bench.of(imagined_product(19, 24, 16), None, progress=False)
    assert bench.fastest([wrong, impossible, right], "tiles") == right
    with pytest.raises(ks.KernelError, match=r"no candidate .* elements are wrong"):
        bench.fastest([wrong, impossible], "tiles")


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.INT8], ids=str)
def test_the_callers_random_numbers_are_left_alone(dtype):
    torch.manual_seed(1)
    expected = torch.rand(4, device=torch_device())
    torch.manual_seed(1)
    Bench.of(imagined_product(19, 24, 16, dtype), None, progress=False)
    assert torch.equal(torch.rand(4, device=torch_device()), expected)


CASES = [
    ({"m": 0}, ValueError, "m is 0, but must be from 1"),
    ({"dtype": "int64"}, TypeError, "int64, but must be"),
    ({"layout_b": "T"}, ValueError, "layout_b is 'T'"),
    ({"arch": 91}, ValueError, "arch is 91"),
    ({"device_id": 99}, ValueError, "device_id is 99"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text, tuning_file):
    assert_refused(ks.auto_tune_gemm, {"m": 8, "n": 8, "k": 8} | changes, error, text)
    assert not tuning_file.exists()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [DataType.F16, DataType.I8])
def test_on_a_gpu_the_choice_is_right_and_is_remembered_and_used(dtype):
    (m, n, k), element = (96, 128, 2048), dtypes.parse("test", dtype)
    config = ks.auto_tune_gemm(m, n, k, dtype=dtype, layout_b=Layout.COLUMN_MAJOR)
    product = imagined_product(m, n, k, element)
    product = dataclasses.replace(product, b=product.b._replace(strides=(k, 1)))
    assert tuned.recall(card(), product) == config

    a, b = small_integers((m, k), dtype), small_integers((n, k), dtype, 1).T
    with watching() as usual:
        assert ks.auto_tune_gemm(m, n, k, dtype=dtype, layout_b=Layout.COLUMN_MAJOR) == config
        assert not usual
        result = ks.matmul(a, b)
    types = {"dtype_a": dtype, "dtype_b": dtype, "dtype_c": result.dtype}
    with watching() as told:
        np.testing.assert_array_equal(
            ks.GemmOperation(m, n, k, **types, config=config).run(a, b), result
        )
    assert_equal(result, exact(a, b))
    assert usual == told
