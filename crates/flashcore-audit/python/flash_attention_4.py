"""Compiles FlashAttention-4 for an H100, with no GPU, for some of the audit's cases.

Its arguments are the folder that pip installed it into, and one for the results. For line N of `cases.txt` those are
`N.cubin` and `N.ptx`; a backward pass also has `N.preprocess.ptx` and `N.postprocess.ptx`.
"""

import os
import shutil
import site
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

CASES = [
    "attention:b=32,q=512,d=64",
    "attention:b=2,h=32,q=4096,d=64,causal",
    "attention:b=2,h=16,q=8192,d=128",
    "attention:b=2,h=16,q=8192,d=128,causal,bf16",
    "attention:b=2,h=8,q=4096,d=256,causal",
    "attention:b=2,h=32,q=4096,d=64,backward",
    "attention:b=2,h=16,q=8192,d=128,backward",
    "attention:b=2,h=16,q=8192,d=128,backward,deterministic",
    "attention:b=2,h=16,q=8192,d=128,causal,bf16,backward",
    "attention:b=2,h=16,q=8192,d=128,causal,bf16,backward,deterministic",
]
H100 = {"CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_ARCH": "90", "FLASH_ATTENTION_NUM_SMS": "132"}
# The kernels that run before and after the backward one.
HELPERS = ["preprocess", "postprocess"]


def compile_case(case: str) -> None:
    """On tensors that have no memory, it compiles its kernels and launches nothing."""
    import torch
    from flash_attn.cute import interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    words = case.partition(":")[2].split(",")
    sizes = {"h": 8} | {word.split("=")[0]: int(word.split("=")[1]) for word in words if "=" in word}
    dtype = torch.bfloat16 if "bf16" in words else torch.float16
    causal = "causal" in words
    # Its deterministic mode asks which GPU is current.
    with FakeTensorMode(), warnings.catch_warnings(), mock.patch("torch.cuda.current_device", return_value=0):
        warnings.simplefilter("ignore")
        shape = [sizes[axis] for axis in "bqhd"]
        q, k, v, out, d_out = (torch.empty(shape, dtype=dtype, device="cuda") for _ in range(5))
        if "backward" in words:
            lse = torch.empty([sizes[axis] for axis in "bhq"], device="cuda")
            interface._flash_attn_bwd(q, k, v, out, d_out, lse, causal=causal, deterministic="deterministic" in words)
        else:
            interface.flash_attn_func(q, k, v, causal=causal)


def keep(dump: Path, results: Path, number: int, is_backward: bool) -> None:
    for suffix in [".cubin", ".ptx"]:
        [file] = dump.glob(f"*_sm90*{suffix}")
        shutil.move(file, results / f"{number}{suffix}")
    for helper in HELPERS if is_backward else []:
        # A case that shares its helpers with the one before it compiles none.
        files = dump.glob(f"*_{helper}*.ptx")
        shutil.copy(max(files, key=os.path.getmtime), results / f"{number}.{helper}.ptx")


def main() -> None:
    packages, results = map(Path, sys.argv[1:])
    site.addsitedir(str(packages))
    warnings.simplefilter("ignore")
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as dump:
        os.environ |= H100 | {"CUTE_DSL_KEEP": "ptx,cubin", "CUTE_DSL_DUMP_DIR": dump}
        for number, case in enumerate(CASES):
            compile_case(case)
            keep(Path(dump), results, number, "backward" in case)
    (results / "cases.txt").write_text("\n".join(CASES))


if __name__ == "__main__":
    main()
