"""w4a16_ring and w4a16_persistent, which `linear` runs on Hopper and `kernel` cannot name."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import gemm_draw, w4a16
from kernelsteps.ops.linear import persistent, ring, w4a16_ladder
from kernelsteps.ops.linear.persistent import PERSISTENT, Division
from kernelsteps.ops.linear.ring import RING, RingTiling
from kernelsteps.quant.encodings import ENCODINGS
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16
from kernelsteps.runtime.kernel import from_course
from kernelsteps.runtime.spec import macro_options
from tests.ops.linear.test_decoders import columns, every_type
from tests.ops.test_compilation import assert_in_registers, compiler_for
from tests.quant.blocks import DECODED, random_matrix
from tests.support import H100, assert_equal, exact, normal, small_integers

FORMATS = ("q4_0", "nf4", "fp4", *DECODED)
QUICK = ("q4_0", "nf4", "q4_k")
every_format = pytest.mark.parametrize(
    "form",
    [pytest.param(one, marks=() if one in QUICK else pytest.mark.thorough) for one in FORMATS],
)


@pytest.fixture
def force(monkeypatch):
    """Makes the library choose the ring in one tiling, or these launches of the other kernel."""
    if reason := RING.refuses(FLOAT16, backends.card()):
        pytest.skip(reason)

    def choose(*launches):
        kernel = RING if isinstance(launches[0], RingTiling) else PERSISTENT
        monkeypatch.setattr(w4a16_ladder, "choose", lambda *_: kernel)
        monkeypatch.setattr(ring, "tiling_for", lambda *_: launches[0])
        monkeypatch.setattr(persistent, "plan", lambda *_: launches)

    with watching():  # so that no call replays the choice of an earlier test
        yield choose


def weights(form, n, blocks):
    """Prepared ones with about so many times 256 columns, and their values."""
    if form in ("nf4", "fp4"):
        q = ks.quantize(normal((n, 256 * blocks - 64), "float32"), form)
        return q.prepare(), ks.dequantize(q)
    q, values = random_matrix(form, n, columns(form, blocks))
    return q.prepare(), values


def as_tensor(array):
    return torch.from_numpy(array.astype("f4")).to(getattr(torch, array.dtype.name))


def assert_product(m, q, values, dtype=FLOAT16):
    x = np.random.default_rng(1).normal(1, 2, (m, q.shape[1])).astype(dtype.numpy)
    bias = values[:, 0].astype(dtype.numpy)
    expected = w4a16.expect(as_tensor(x), torch.from_numpy(values), as_tensor(bias))
    verdict = expected.judge(as_tensor(ks.linear(x, q, bias)))
    assert verdict.passed, verdict.detail


@every_format
@every_type
@pytest.mark.parametrize("launch", [RingTiling(16, 32, 2), Division(24, 1, 32)], ids=str)
def test_each_weight_is_the_one_that_the_rung_makes(form, dtype, launch, force):
    q, values = weights(form, 24, 1)
    picked = np.random.default_rng(0).permutation(q.shape[1])[: launch.tokens]
    x = np.eye(q.shape[1], dtype=dtype.numpy)[picked]
    if form in ("nf4", "fp4"):  # the code book is rounded too
        rung = "w4a16_mma" if isinstance(launch, RingTiling) else "w4a16_wgmma"
        expected = ks.linear(x, q, kernel=rung)
    else:
        expected = values.T[picked].astype(x.dtype)
    force(launch)
    np.testing.assert_array_equal(ks.linear(x, q), expected)


@every_type
def test_q4_0_is_rounded_once_at_any_scale(dtype, force):
    """In bfloat16 the scale goes in two parts, of which either may be subnormal or zero."""
    scales = np.float16([6e-8, 3e-6, 6.1e-5, 7.77e-5, 0.0123, -1, -15.99, 8188])
    data = np.tile(np.arange(18, dtype=np.uint8) * 15, (8, 1))
    data[:, :2] = scales[:, None].view(np.uint8)
    q = ks.QuantizedTensor.from_bytes(data, "q4_0", (8, 32))
    force(Division(8, 1, 32))
    y = ks.linear(np.eye(32, dtype=dtype.numpy), q.prepare())
    np.testing.assert_array_equal(y, ks.dequantize(q).T.astype(dtype.numpy))


@every_format
@every_type
def test_the_ring_goes_round_on_a_ragged_product(form, dtype, force):
    force(RingTiling(16, 80, 1))
    assert_product(11, *weights(form, 85, 7), dtype)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "tiling", "blocks"),
    [
        ("nf4", RingTiling(8, 112, 1), 7),
        ("q6_k", RingTiling(16, 112, 1), 7),
        ("q5_1", RingTiling(16, 64, 2), 13),
        ("q4_0", RingTiling(8, 32, 2), 29),
    ],
)
def test_the_rings_other_tilings(form, tiling, blocks, force):
    force(tiling)
    assert_product(tiling.tokens - 3, *weights(form, tiling.rows + 4, blocks))


@pytest.mark.parametrize(
    ("form", "shape", "expected"),
    [
        ("q4_k", (16, 14336, 4096), (16, 112, 1)),  # 128 blocks
        ("nf4", (16, 14336, 4096), (16, 64, 1)),  # seven bands would spill
        ("q4_k", (8, 18944, 4096), (8, 80, 1)),  # 237
        ("q8_0", (1, 14336, 4096), (8, 64, 1)),  # seven of its tiles would not fit
        ("q6_k", (9, 4096, 4096), (16, 64, 2)),
        ("q4_0", (9, 4096, 4096), (16, 32, 1)),
        ("q4_0", (9, 4096, 14336), (16, 64, 2)),
    ],
)
def test_the_ring_shares_the_rows_evenly(form, shape, expected):
    assert ring.tiling_for(shape, ENCODINGS[form], H100) == RingTiling(*expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "m", "blocks", "launches"),
    [
        ("q4_0", 50, 5, [Division(328, 2, 64, 3)]),
        ("nf4", 20, 9, [Division(72, 2, 32, 8)]),
        ("q6_k", 70, 2, [Division(128, 1, 48), Division(72, 1, 80, 2)]),
        ("nf4", 250, 2, [Division(136, 2, 208)]),
    ],
)
def test_ragged_tiles_clusters_and_two_launches(form, m, blocks, launches, force):
    force(*launches)
    assert_product(m, *weights(form, sum(one.rows for one in launches), blocks))


@pytest.mark.thorough
@pytest.mark.parametrize("blocks", [1, 4])
def test_a_block_takes_tiles_of_several_sizes(blocks, force, monkeypatch):
    """With two blocks, each has a tile of three groups, two of two, and both sizes of token."""
    launch = persistent._launch

    def on_two_sms(call, *arguments):
        call.card = dataclasses.replace(call.card, multiprocessors=2)
        launch(call, *arguments)

    monkeypatch.setattr(persistent, "_launch", on_two_sms)
    force(Division(312, 2, 32))
    assert_product(77, *weights("q4_0", 312, blocks))


def test_many_tokens_take_several_launches(monkeypatch):
    if reason := PERSISTENT.refuses(FLOAT16, backends.card()):
        pytest.skip(reason)
    monkeypatch.setattr(persistent, "_LAUNCH_TOKENS", 32)
    with watching() as launches:
        assert_product(35, *weights("q4_0", 8, 1))
    assert [one.kernel.name for one in launches].count(PERSISTENT.name) == 2


@pytest.mark.parametrize("sms", [132, 114, 14])
def test_every_plan_covers_its_product_within_the_kernels_limits(sms):
    card = dataclasses.replace(H100, multiprocessors=sms)
    for m, n, k in [(17, 8, 32), (8192, 8, 10**5), *itertools.islice(gemm_draw.shapes(0), 60)]:
        launches = persistent.plan((m, n, k), BFLOAT16, ENCODINGS["q4_0"], card)
        assert sum(one.rows for one in launches) == n
        assert all(one.rows % 64 == 0 for one in launches[:-1])
        for one in launches:
            groups, larger = one.groups
            assert 1 <= groups <= persistent.most_groups(one.tokens) - (larger > 0)
            blocks = -(-m // one.tokens) * one.row_tiles * one.split
            assert one.split == 1 or (blocks <= sms and k >= 256 * one.split)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((20, 4096, 4096), [(4096, 64, 32, 2)]),  # few tiles, so pairs of blocks divide K
        ((64, 14336, 4096), [(14336, 132, 64, 1)]),  # one or two groups for every SM
        ((700, 6144, 4096), [(6144, 32, 176, 1)]),  # four tiles of 176 tokens waste only four
        ((256, 8512, 12480), [(8448, 66, 128, 1), (64, 1, 32, 8)]),  # one group over a whole wave
    ],
)
def test_the_plan_fills_the_sms(shape, expected):
    assert list(persistent.plan(shape, FLOAT16, ENCODINGS["q4_0"], H100)) == expected


def compiled(kernel, form, dtype, options):
    options = *ENCODINGS[form].tile_decoder(dtype), *options, *macro_options(ELEMENT=dtype)
    target = compiler_for(H100), H100.architecture
    found = from_course(kernel.file, kernel.name, *target, options, kernel.expressions)
    assert "warning #" not in found.log
    assert "Potential Performance Loss" not in found.log
    assert_in_registers(found)
    return found, found.constants[kernel.shared_bytes] + found.resources.static_shared_bytes


@pytest.mark.thorough
@pytest.mark.parametrize(("form", "tokens"), [("nf4", 8), *((one, 16) for one in FORMATS)])
def test_two_of_the_rings_largest_blocks_fit_an_sm(form, tokens):
    tiling = ring.tiling_for((tokens, 10**6, 4096), ENCODINGS[form], H100)
    assert 2 * compiled(RING, form, FLOAT16, tiling.options)[1] + 1024 <= H100.shared_bytes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "tokens"),
    [*(("nf4", one) for one in persistent.TOKENS), *((one, 192) for one in ("q4_0", *DECODED))],
)
def test_no_persistent_variant_spills_or_serializes(form, tokens):
    options = macro_options(TOKENS=tokens, GROUPS=persistent.most_groups(tokens))
    kernel, shared_bytes = compiled(PERSISTENT, form, BFLOAT16, options)
    assert shared_bytes <= H100.shared_bytes
    # With fewer registers at the start, the consumers' claim would hang.
    assert kernel.resources.registers == 65536 // kernel.constants["kThreads"] // 8 * 8


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["q4_0", "nf4"])
@pytest.mark.parametrize("m", [5, 16, 20, 100, 256, 700])
def test_a_whole_card_is_exact_every_time(form, m):
    """With two of the ring's blocks on an SM, a copy could overtake a warp's loads."""
    draw = torch.Generator("cuda").manual_seed(0)
    w = torch.randint(0, 2, (18944, 3584), generator=draw, device="cuda").half()
    q = ks.quantize(w, form).prepare()
    x = torch.from_numpy(small_integers((m, 3584), "float16")).cuda()
    expected = exact(x.cpu().numpy(), w[::37].T.cpu().numpy())
    first = ks.linear(x, q)
    assert_equal(first[:, ::37].cpu().numpy(), expected)
    assert all(torch.equal(ks.linear(x, q), first) for _ in range(50))
