from datetime import timedelta

import flashcore
import pytest
import torch
import torch.distributed as dist
from reference import assert_rounded, flash_reference


def check_gradients(rank, size, device, causal, zigzag):
    *whole, d_out = (torch.randn(2, 47, heads, 16).to(device).requires_grad_() for heads in (4, 2, 2, 4))

    def own(x):
        return flashcore.zigzag_part(x, rank, size) if zigzag else x.tensor_split(size, dim=1)[rank]

    parts = [own(x).detach().requires_grad_() for x in whole]
    out = flashcore.ring_attention(*parts, causal=causal, zigzag=zigzag)
    wanted = flash_reference(*whole, causal=causal)[0]
    assert_rounded(out, own(wanted))
    gradients = torch.autograd.grad(out, parts, own(d_out))
    for got, exact in zip(gradients, torch.autograd.grad(wanted, whole, d_out.double()), strict=True):
        assert_rounded(got, own(exact))


def check_one_rank(rank, size, rendezvous):
    on_gpus = torch.cuda.device_count() >= size
    device = f"cuda:{rank}" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(rank)
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), size, rank)
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        for lengths in ([40, 40, 40][:size], [7, 90, 20][:size], [0, 9, 3][:size]):
            q, k, v = (torch.randn(2, sum(lengths), heads, 32).to(device, dtype) for heads in (4, 2, 2))
            for causal in (False, True):
                out = flashcore.ring_attention(*(x.split(lengths, dim=1)[rank] for x in (q, k, v)), causal=causal)
                assert out.dtype == dtype
                for whole in (
                    flashcore.flash_attn_func(q, k, v, causal=causal),
                    flash_reference(q, k, v, causal=causal)[0],
                ):
                    assert_rounded(out, whole.split(lengths, dim=1)[rank])
    for causal, zigzag in ((False, False), (True, False), (True, True)):
        check_gradients(rank, size, device, causal, zigzag)
    with pytest.raises(ValueError, match="rank 1: expected the batch size"):
        flashcore.ring_attention(q[rank:], k[rank:], v[rank:])
    with pytest.raises(ValueError, match="q, k and v of rank 1"):
        flashcore.ring_attention(q, k[0] if rank == 1 else k, v)
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_processes_match_one(size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_one_rank, (size, tmp_path / "rendezvous"), nprocs=size)
