"""From its second alike call on, ks.linear replays a plan. Nobody must be able to tell."""

import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime.call import watching

pytestmark = pytest.mark.gpu


def draw(*shape):
    return torch.randn(shape, device="cuda").half()


def afresh(*arguments, **options):
    with watching():
        return ks.linear(*arguments, **options)


@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize(
    ("format", "activations"), [(None, None), ("q4_0", None), ("q4_0", "q8_1"), ("nf4", None)]
)
def test_new_arrays_each_time(replays, tokens, format, activations):
    held = []
    for _ in range(5):
        x, w, bias = draw(tokens, 2, 1024)[:, 0], draw(200, 1024), draw(200)
        w = ks.quantize(w, format).prepare() if format else w
        held.append((x, w, bias, ks.linear(x, w, bias, activations=activations)))
    assert len(replays) == 4
    for *arguments, y in held:
        assert torch.equal(y, afresh(*arguments, activations=activations))


def test_weights_whose_storages_look_alike_are_told_apart():
    x, w = draw(3, 128), draw(32, 128)
    books = torch.linspace(-1, 1, 16), torch.linspace(-1, 1, 16) ** 3
    alike = [ks.quantize(w, "q4_0"), ks.quantize(w[:30], "q4_0"), ks.quantize(w, "fp4")]
    alike += [ks.quantize(w, "nf4", code=book) for book in (None, *books)]
    for q in [q.prepare() for q in alike] * 4:
        assert torch.equal(ks.linear(x, q), afresh(x, q))
    with pytest.raises(TypeError, match="outlier_threshold needs"):
        ks.linear(x, q, outlier_threshold=6)
