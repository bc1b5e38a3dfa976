from datetime import timedelta

import flashcore
import pytest
import torch
import torch.distributed as dist
from reference import assert_rounded, flash_reference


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
    with pytest.raises(ValueError, match="rank 1: expected the batch size"):
        flashcore.ring_attention(q[rank:], k[rank:], v[rank:])
    with pytest.raises(ValueError, match="q, k and v of rank 1"):
        flashcore.ring_attention(q, k[0] if rank == 1 else k, v)
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_processes_match_one(size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_one_rank, (size, tmp_path / "rendezvous"), nprocs=size)
