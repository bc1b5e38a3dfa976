"""Compiles FlashAttention-4 for an H100, with no GPU, for some of the audit's cases.

Its arguments are the folder that pip installed it into, and one for the results: `N.cubin` for line N of `cases.txt`.
"""

import os
import shutil
import site
import sys
import tempfile
import warnings
from pathlib import Path

CASES = [
    "attention:b=32,q=512,d=64",
    "attention:b=2,h=32,q=4096,d=64,causal",
    "attention:b=2,h=16,q=8192,d=128",
    "attention:b=2,h=16,q=8192,d=128,causal,bf16",
    "attention:b=2,h=8,q=4096,d=256,causal",
]
H100 = {"CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_ARCH": "90", "FLASH_ATTENTION_NUM_SMS": "132"}


def compile_case(case: str) -> None:
    """On tensors that have no memory, it compiles its kernel and launches nothing."""
    import torch
    from flash_attn.cute import flash_attn_func
    from torch._subclasses.fake_tensor import FakeTensorMode

    words = case.partition(":")[2].split(",")
    sizes = {"h": 8} | {word.split("=")[0]: int(word.split("=")[1]) for word in words if "=" in word}
    dtype = torch.bfloat16 if "bf16" in words else torch.float16
    with FakeTensorMode(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        q, k, v = (torch.empty([sizes[axis] for axis in "bqhd"], dtype=dtype, device="cuda") for _ in range(3))
        flash_attn_func(q, k, v, causal="causal" in words)


def main() -> None:
    packages, results = sys.argv[1:]
    site.addsitedir(packages)
    warnings.simplefilter("ignore")
    Path(results).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as dump:
        os.environ |= H100 | {"CUTE_DSL_KEEP": "cubin", "CUTE_DSL_DUMP_DIR": dump}
        for number, case in enumerate(CASES):
            compile_case(case)
            [cubin] = Path(dump).glob("*.cubin")
            shutil.move(cubin, Path(results, f"{number}.cubin"))
    Path(results, "cases.txt").write_text("\n".join(CASES))


if __name__ == "__main__":
    main()
