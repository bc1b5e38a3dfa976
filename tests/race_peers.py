"""Races small cases of every form on the CPU: each Python peer gives the right result, and a bad one harms no other."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

OURS = {"FlashCore", "FlashCore from Python"}
# It takes minutes to build, so only `.ci/run --full` has it.
GGML = {"ggml"} if "FLASHCORE_GGML" in os.environ else set()
SDPA = OURS | GGML | {"PyTorch SDPA flash", "PyTorch matmul", "OpenVINO", "ONNX Runtime"}
SERVING = {"FlashCore", "PyTorch matmul", "PyTorch SDPA flash"}
RULES = OURS | {"PyTorch SDPA, dense mask"}
FOLDED = SDPA | {"PyTorch SDPA flash, heads folded"}
DENSE = {"FlashCore", "PyTorch dense"}
SPMM = DENSE | {"FlashCore from Python", "PyTorch BSR", "SciPy", "OpenVINO dense"}
GROUPED = {"FlashCore", "FlashCore from Python", "PyTorch grouped_mm", "PyTorch loop"}
DELTA = OURS | {"Transformers fallback"}
# Each case, and the contenders that must be timed in it.
CASES = {
    "attention:h=2,q=64,d=64": SDPA,
    "attention:b=2,h=4,kv=2,q=9,k=70,length=50,d=32,causal,window=20": SDPA,
    "attention:h=4,kv=2,q=2x33+3x5..60,d=32,causal,bf16": SDPA - {"ONNX Runtime"},
    "attention:b=2,h=2,q=70,d=32,f32,mask=eager": SDPA,
    "attention:b=2,h=2,q=70,d=32,f32,mask=padding,sharp": SDPA,
    "attention:h=2,q=70,d=32,f32,mask=bias": SDPA,
    "attention:h=4,kv=2,q=1,k=300+3x20,d=32,page=16": FOLDED,
    "attention:h=4,kv=2,q=20+3x1,k=50+3x5..90,d=32,page=16,causal": FOLDED,
    "attention:b=2,h=4,kv=2,q=1,k=90,d=32,page=16,bf16,cache=e4m3": SERVING,
    "attention:b=2,h=4,kv=2,q=70,d=32,f32,causal,training": OURS | {"PyTorch SDPA flash"},
    "attention:h=2,q=3x5..60,d=32,f32,causal,backward": OURS | {"PyTorch SDPA flash"},
    "attention:h=2,q=70,d=32,f32,dropout": OURS | {"PyTorch SDPA math"},
    "attention:h=2,q=200,d=32,f32,rule=documents": RULES,
    "attention:h=2,q=200,d=32,f32,rule=relative,training": RULES,
    "spmm:m=128,block=32,percent=25,skewed": SPMM,
    "linear:m=128,n=40,block=32,percent=50": SPMM - {"SciPy"},
    "sampled:m=100,block=32,percent=50": DENSE,
    "spgemm:m=200,block=32x48,per_row=1": DENSE,
    "grouped:e=3,t=50,n=64,k=32,f32,fused": GROUPED,
    "grouped:e=3,t=48,n=64,k=32,bf16,gradient": GROUPED,
    "delta:b=2,t=70,h=2,hv=4,d=32,f32": DELTA | GGML,
    "delta:b=2,t=1,h=2,d=32,bf16,kda": DELTA | GGML,
    "delta:t=70,h=2,d=32,dv=48,f32,training": DELTA,
}
# In place of FlashCore's own package: right at first, and fatal once it is being timed.
DYING_PACKAGE = """
import os, torch
calls = 0
def scaled_dot_product_attention(*arguments, **options):
    global calls
    calls += 1
    if calls > 3:
        os._exit(7)
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)
"""


def race(folder, cases, **variables):
    """Returns the status, and each case's contenders by name."""
    # FlexAttention would spend a minute in the C++ compiler, and PyTorch's threads crawl on a busy machine.
    command = [sys.argv[1], "bench", "--threads=1", "--peers", "--without", "Flex", "--out", folder, *cases]
    environment = os.environ | {"FLASHCORE_PYTHON": sys.executable} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    races = json.loads(Path(folder, "results.json").read_text())["races"]
    return done.returncode, {race["case"]: {one["name"]: one for one in race["contenders"]} for race in races}


def timed(contenders):
    return {name for name, one in contenders.items() if one["device"]}


with tempfile.TemporaryDirectory() as folder:
    status, races = race(folder, CASES)
    for case, contenders in races.items():
        assert timed(contenders) == CASES[case], (case, {name: one["failure"] for name, one in contenders.items()})
    assert status == 0 and len(races) == len(CASES)

    Path(folder, "flashcore.py").write_text(DYING_PACKAGE)
    path = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
    status, races = race(folder, ["attention:h=2,q=64,d=64"], PYTHONPATH=path)
    [contenders] = races.values()
    assert status == 1 and timed(contenders) == SDPA - {"FlashCore from Python"}
    assert "exit status: 7" in contenders["FlashCore from Python"]["failure"]

print("the peers agree, and one that dies costs only its own figure")
