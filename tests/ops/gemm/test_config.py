"""GemmConfig: every field changes the kernel, and none changes the result."""

import dataclasses

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps import GemmConfig
from kernelsteps.ops.gemm import config as gemm_config
from kernelsteps.ops.gemm import other_kernels
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32, FLOAT64, FP8_E4M3
from tests.support import H100, assert_equal, assert_refused, exact, require, small_integers

BASE = GemmConfig((32, 32, 64), (16, 32, 64), swizzle_offset=2)
CHANGES = {
    "l1_tile_shape": (32, 32, 128),
    "l0_tile_shape": (16, 16, 64),
    "stages": 4,
    "enable_preload": False,
    "enable_padding": False,
    "enable_shuffle_k": True,
    "swizzle_offset": 3,
    "swizzle_direction": 1,
    "split_k": 2,
}


def work_of(config, m=130, n=72, k=255):
    """Each launch's code and sizes, for a product whose result is right."""
    a, b = small_integers((m, k), "float16"), small_integers((n, k), "float16", 1).T
    operation = ks.GemmOperation(m, n, k, layout_b=ks.Layout.COLUMN_MAJOR, config=config)
    with watching() as launches:
        assert_equal(operation.run(a, b), exact(a, b))
    return [(one.kernel.name, one.kernel.cubin, *one[1:]) for one in launches]


@pytest.fixture(scope="module")
def base():
    return work_of(BASE)


def test_no_field_goes_untested():
    assert {field.name for field in dataclasses.fields(GemmConfig)} == {*CHANGES, "cluster_size"}


@pytest.mark.thorough
@pytest.mark.parametrize("field", CHANGES)
def test_a_field_changes_the_kernel_and_not_the_result(field, base):
    assert work_of(dataclasses.replace(BASE, **{field: CHANGES[field]})) != base


def test_hoppers_rung_follows_its_fields():
    require("gemm_cluster", "float16")
    plain = GemmConfig((64, 64), (64, 64))
    order = {"enable_shuffle_k": True, "swizzle_offset": 1, "swizzle_direction": 1}
    configs = plain, dataclasses.replace(plain, cluster_size=2, stages=2, **order)
    (first,), (second,) = (work_of(config, k=256) for config in configs)
    assert first[0] == second[0] == "gemm_cluster"
    assert first[1] != second[1]
    assert second[2][0] % 2 == 0


def test_the_tiles_are_the_blocks_and_the_warps(base):
    _, _, grid, block, _ = base[-1]
    assert (grid, block) == ((3, 5, 1), (64, 1, 1))


@pytest.mark.parametrize(
    ("dtype", "tilings"),
    [
        (FLOAT16, gemm_tilings.HOPPER),
        (FLOAT16, gemm_tilings.MMA),
        (FP8_E4M3, gemm_tilings.FP8),
        (FLOAT32, gemm_tilings.FP32),
        (FLOAT64, other_kernels.block_tilings(FLOAT64, H100)),
    ],
    ids=["hopper", "mma", "fp8", "float32", "plain"],
)
def test_a_config_can_name_each_of_the_librarys_tilings(dtype, tilings):
    for tiling in tilings:
        config = gemm_config.describing(tiling, dtype)
        rung, _ = gemm_config.rung_for("test", config, dtype, H100, aligned=True)
        assert [one.macros for one in rung.tilings] == [tiling.macros]


def test_the_library_chooses_a_tile_that_has_room_for_the_stages():
    rung, stages = gemm_config.rung_for("test", GemmConfig(stages=8), FLOAT16, H100, aligned=True)
    assert stages == 8
    assert rung.tilings
    assert all(8 * 128 * (one.m + one.n) < H100.shared_bytes for one in rung.tilings)


def test_it_is_a_value():
    config = GemmConfig([np.int64(64), 64], stages=np.int32(2), enable_shuffle_k=np.True_)
    assert {config} == {GemmConfig((64, 64), stages=2, enable_shuffle_k=True)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stages = 3


CASES = [
    ({"l1_tile_shape": 128}, ValueError, "l1_tile_shape is 128, but must be (M, N) or (M, N, K)"),
    ({"l1_tile_shape": (128,)}, ValueError, "l1_tile_shape is (128,)"),
    ({"l0_tile_shape": (64, 0)}, ValueError, "l0_tile_shape is (64, 0)"),
    ({"l0_tile_shape": (64.0, 64)}, ValueError, "l0_tile_shape is (64.0, 64)"),
    ({"stages": 0}, ValueError, "stages is 0, but must be from 1 to 16"),
    ({"enable_preload": "no"}, TypeError, "enable_preload is 'no', but must be True or False"),
    ({"swizzle_direction": 2}, ValueError, "swizzle_direction is 2, but must be from 0 to 1"),
    ({"swizzle_offset": 0}, ValueError, "swizzle_offset is 0"),
    ({"cluster_size": 4}, ValueError, "cluster_size is 4, but must be from 1 to 2"),
]


@pytest.mark.parametrize(("fields", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_a_field_that_means_nothing(fields, error, text):
    assert_refused(GemmConfig, fields, error, text)


IMPOSSIBLE = [
    (GemmConfig((64, 64, 32)), "a block's K must be a multiple of 64 for float16"),
    (GemmConfig((64, 64), (8, 32)), "a warp's M and N must be multiples of 16"),
    (GemmConfig((64, 64), (48, 32)), "a warp's tile must divide the block's"),
    (GemmConfig((64, 64), (128, 128)), "a warp's tile must divide the block's"),
    (GemmConfig((100, 100)), "a warp's tile must divide the block's"),
    (GemmConfig((128, 128), (16, 16)), "that makes 64 warps"),
    (GemmConfig((256, 256), (64, 64)), "the sums must fit the registers"),
    (GemmConfig((48, 48), (16, 16)), "9 warps copy 36 rows at a time"),
    (GemmConfig((128, 128, 4096)), "holds 0 such stages"),
    (GemmConfig((128, 256), stages=16), "use smaller tiles or fewer stages"),
    (GemmConfig(stages=3, enable_preload=False), "without enable_preload there is only one"),
    (GemmConfig((32, 32), cluster_size=2), "cluster_size is 2, but that needs"),
]


@pytest.mark.parametrize(("config", "text"), IMPOSSIBLE, ids=[case[1] for case in IMPOSSIBLE])
def test_a_config_that_no_kernel_can_follow(config, text):
    operation, a = ks.GemmOperation(8, 8, 8, config=config), np.ones((8, 8), np.float16)
    assert not operation.can_implement()
    assert_refused(operation.run, {"A": a, "B": a, "C": a.copy()}, ValueError, text)
