"""Causal attention over a sequence split among processes: `torchrun --standalone --nproc-per-node 2 ring.py`."""

import os

import flashcore
import torch
import torch.distributed as dist

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
backend, device = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
dist.init_process_group(backend)
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 4096, 8, 64).to(device, torch.float16)
mine = flashcore.ring_attention(*(x.tensor_split(size, dim=1)[rank] for x in (q, k, v)), causal=True)

whole = flashcore.flash_attn_func(q, k, v, causal=True)
difference = (mine - whole.tensor_split(size, dim=1)[rank]).abs().max().item()
print(f"rank {rank} of {size}: within {difference:.1e} of one process")
dist.destroy_process_group()
