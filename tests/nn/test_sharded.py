"""Two processes each hold half of a quantized layer's output columns."""

import datetime
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed

from kernelsteps.nn import QuantizedLinear
from tests.nn.test_quantized_linear import dense_layer
from tests.ops.torch_ops.test_autograd import whole, with_gradients
from tests.support import torch_device

RANKS, N, K = 2, 12, 64


def one_rank(rank, rendezvous):
    dense, own = dense_layer(N, K), slice(rank * N // RANKS, (rank + 1) * N // RANKS)
    state = QuantizedLinear.from_linear(dense).state_dict()
    shard = QuantizedLinear(K, N // RANKS, device=torch_device(), dtype=torch.float16)
    shard.load_state_dict(state | {name: state[name][own] for name in ("weight", "bias")})

    x = whole(3, K).requires_grad_()
    y = shard(x)
    y.backward(whole(3, N, seed=7)[:, own])
    parts, d_x = [torch.empty(y.shape) for _ in range(RANKS)], x.grad.float().cpu()
    distributed.init_process_group(
        "gloo", rendezvous, datetime.timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    try:
        distributed.all_gather(parts, y.detach().float().cpu())
        distributed.all_reduce(d_x)
    finally:
        distributed.destroy_process_group()

    right_y, right_d_x = with_gradients(dense.double(), [x.double()])
    assert torch.equal(torch.cat(parts, 1), right_y.half().float().cpu())
    assert torch.equal(d_x, right_d_x.float().cpu())


@pytest.mark.thorough
def test_a_layer_that_is_sharded_by_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rendezvous = (tmp_path / "rendezvous").as_uri()
    command = [sys.executable, "-m", "tests.nn.test_sharded", rendezvous]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as other:
        try:
            one_rank(0, rendezvous)
            assert other.wait(120) == 0
        finally:
            other.kill()


if __name__ == "__main__":
    one_rank(1, sys.argv[1])
