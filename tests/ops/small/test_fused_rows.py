"""add_rmsnorm and rope_table against float64."""

import pytest
import torch

import kernelsteps as ks
from kernelsteps.measure.small_reference import exact_rope_table, expect_rmsnorm, expect_rope
from tests.support import torch_device


def draw(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(torch_device())


@pytest.mark.parametrize("cols", [1, 64, 77, 4096, 70001])
def test_add_rmsnorm_on_views(cols):
    x, residual = ((300 * draw(3, cols + gap)).half()[:, gap:] for gap in (8, 1))
    normalized, total = ks.add_rmsnorm(x, residual, weight := draw(cols), 1e-5)
    exact = x.double() + residual.double()
    assert torch.equal(total, exact.float().half())
    expected = expect_rmsnorm(exact, weight, 1e-5).exact
    torch.testing.assert_close(normalized.double(), expected, rtol=5e-4, atol=1e-7)


@pytest.mark.parametrize("style", ["neox", "interleaved"])
def test_tables_of_the_usual_angles_give_rope(style):
    x, positions = draw(2, 5, 3, 12).transpose(1, 2), (7 * draw(2, 5).abs()).long()
    angles = torch.outer(torch.arange(40.0), 10000 ** (-torch.arange(6) / 6)).to(x.device)
    given = x, angles.cos(), angles.sin(), positions
    expected = expect_rope(x, positions, style=style).exact
    for function in (ks.rope_table, exact_rope_table):
        torch.testing.assert_close(
            function(*given, style=style).double(), expected, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize(
    ("x", "table"),
    [((5, 8), (5, 4)), ((3, 5, 8), (9, 1)), ((2, 3, 5, 8), (2, 5, 8)), ((2, 5, 8), (1, 5, 3))],
)
def test_any_table(style, x, table):
    given = draw(*x[::-1]).permute(*reversed(range(len(x)))), *draw(*table, 2).unbind(-1)
    expected = exact_rope_table(*given, style=style)
    torch.testing.assert_close(ks.rope_table(*given, style=style), expected.float())


def test_a_position_beyond_the_table_gives_nan_for_its_token_alone():
    positions = torch.tensor([-1, 2, 3], device=torch_device())
    result = ks.rope_table(draw(3, 4), *draw(2, 3, 2), positions)
    assert result.isnan().sum(1).tolist() == [4, 0, 4]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: ks.add_rmsnorm(draw(2, 4), draw(4), draw(4)),
            ValueError,
            "residual is float32 of",
        ),
        (
            lambda: ks.add_rmsnorm(draw(4), draw(4).half(), draw(4)),
            TypeError,
            "residual is float16",
        ),
        (lambda: ks.rope_table(draw(3, 8), *draw(2, 3, 5)), ValueError, "8 columns, or at most 4"),
        (lambda: ks.rope_table(draw(3, 8), *draw(2, 2, 4)), ValueError, "a row for each token"),
        (lambda: ks.rope_table(draw(3, 8), *draw(2, 2, 3, 4)), ValueError, "x's first"),
        (lambda: ks.rope_table(draw(3, 8), draw(3, 4), draw(3, 2)), ValueError, "must agree"),
        (lambda: ks.rope_table(draw(3, 7), *draw(2, 3, 3)), ValueError, "rope_table: .* even"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
