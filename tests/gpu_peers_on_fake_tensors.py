"""Calls the benchmark's GPU peers of attention on tensors that have no memory, where there is no GPU.

That shows that PyTorch and FlashAttention-4 accept the arguments, and that each result has FlashCore's shape. Its
argument is the folder that FlashAttention-4 is installed in.
"""

import os
import site
import sys
import warnings
from pathlib import Path

os.environ |= {"CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_ARCH": "90", "FLASH_ATTENTION_NUM_SMS": "132"}
site.addsitedir(sys.argv[1])
sys.path.insert(0, str(Path(__file__).parents[1] / "crates/flashcore-bench/python/peers"))

import attention  # noqa: E402
import torch  # noqa: E402
from peer import Unavailable  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402

HEADS, KV_HEADS, SIZE = 8, 2, 128
# Each case's queries, keys and window.
CASES = {
    "prefill": ([300] * 2, [300] * 2, None),
    "window": ([300], [300], 100),
    "decode": ([1], [2048], None),
    "ragged": ([300, 17], [300, 17], None),
    "mixed": ([300, 1, 1], [500, 40, 900], None),
    "uneven decode": ([1, 1], [4096, 100], None),
}


def inputs(queries, keys, window):
    is_packed = len(set(queries)) > 1
    storage = "packed" if is_packed else "batched"
    settings = {"queries": queries, "keys": keys, "query_storage": storage, "key_storage": storage, "window": window}
    settings |= {"heads": HEADS, "kv_heads": KV_HEADS, "causal": True, "block_period": None}
    settings |= {"has_softcap": False, "has_alibi": False, "rule": None}

    def tensor(lengths, heads):
        shape = (sum(lengths), heads, SIZE) if is_packed else (len(lengths), heads, max(lengths), SIZE)
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    return settings, {"q": tensor(queries, HEADS), "k": tensor(keys, KV_HEADS), "v": tensor(keys, KV_HEADS)}


@torch.library.impl("aten::_cudnn_attention_forward", "Meta")
def cudnn_shapes(q, *_arguments, **_options):
    """PyTorch has no rule for it. The arguments are still held to its schema."""
    return torch.empty_like(q), *(q.new_empty(0) for _ in range(3)), 0, 0, *(q.new_empty(0) for _ in range(3))


with FakeTensorMode(allow_non_fake_inputs=True):
    for case, sizes in CASES.items():
        settings, tensors = inputs(*sizes)
        served = []
        for name, [way] in attention.peers(settings, on_gpu=True).items():
            if "varlen" in name or name == "FlashAttention-4":
                try:
                    call = way.make(tensors)
                except Unavailable:
                    continue
                warnings.simplefilter("ignore")
                assert call.finish(call.run()).shape == tensors["q"].shape, (case, name)
                served.append(name)
        assert "FlashAttention-4" in served
        print(f"{case}: {', '.join(served)}")
