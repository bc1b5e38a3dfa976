"""Runs the manual's Python snippets and `flashcore` commands, and checks that a test runs each Rust snippet.

usage: manual_snippets.py FLASHCORE [--full]

A snippet that downloads a model runs only under --full. Its `cargo xtask` lines take minutes or a GPU, so they are
only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import flashcore
import numpy as np
import scipy.io
import scipy.sparse
import torch
import transformers
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("crates/*/README.md"))]
CANDLE_TEST = ROOT / "crates/flashcore-candle/tests/adapter/manual.rs"
DOCTESTED = ROOT / "crates/flashcore-api/README.md"
DOCTESTS = ROOT / "crates/flashcore-bench/src/manual.rs"


def snippets(language):
    for page in PAGES:
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            yield page, text


def words(code):
    return re.sub(r"//.*", "", code).split()


def check_rust():
    for page, _ in snippets("rust"):
        assert page == DOCTESTED or f'/{page.relative_to(ROOT)}"' in DOCTESTS.read_text(), f"{DOCTESTS} lacks {page}"
    # The workspace does not build candle, so the adapter's tests hold these.
    tested = " ".join(words(CANDLE_TEST.read_text()))
    for page, text in snippets("rust,ignore"):
        assert " ".join(words(text)) in tested, f"no test has this snippet of {page}:\n{text}"


def tiny_model():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    attention = flashcore.register_with_transformers()
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def check_python(may_download):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", Path("rendezvous").resolve().as_uri(), rank=0, world_size=1)
    tokens = torch.randint(50, (2, 12))
    for page, text in snippets("python"):
        if "HuggingFaceTB/" in text and not may_download:
            print(f"left for --full: a snippet of {page.name} that downloads a model")
            continue
        given = {name: torch.randn(1, 2, 16, 32) for name in "qkv"}
        given |= {"model": tiny_model(), "inputs": {"input_ids": tokens}, "batches": [tokens]}
        given |= {"flashcore": flashcore, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
        exec(compile(text, page, "exec"), given)
    torch.distributed.destroy_process_group()


def write_inputs():
    dense = np.random.default_rng(0).standard_normal((128, 128), dtype=np.float32)
    for name in ("weights", "x", "b"):
        np.save(name, dense)
    scipy.sparse.save_npz("a.npz", scipy.sparse.bsr_array(dense, blocksize=(16, 16)))
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(dense))
    save_file({name: torch.randn(1, 2, 16, 32) for name in "qkv"}, "qkv.safetensors")
    tiny_model().save_pretrained("SmolLM2")


def check_commands(program):
    write_inputs()
    for page, text in snippets("sh"):
        for line in text.splitlines():
            # The tuner would use up the time that it is given.
            name, *arguments = shlex.split(re.sub(r"--seconds \d+", "", line), comments=True)
            if name != "flashcore":
                continue
            if arguments[:2] in (["tune", "attention"], ["tune", "spmm"]):
                arguments += ["--seconds", "1"]
            run = subprocess.run([program, *arguments], capture_output=True, text=True)
            assert run.returncode == 0, f"{page}: {line}: {run.stderr}"


def check_tasks():
    for page, text in snippets("sh"):
        for line in text.splitlines():
            if line.startswith("cargo xtask"):
                # An unknown task or flag is an error before the help is reached.
                run = subprocess.run([*shlex.split(line, comments=True), "--help"], capture_output=True, text=True)
                assert run.returncode == 0, f"{page}: {line}: {run.stderr}"


def main():
    program = Path(sys.argv[1]).resolve()
    check_rust()
    with tempfile.TemporaryDirectory() as for_python, tempfile.TemporaryDirectory() as for_commands:
        os.environ["FLASHCORE_TUNING"] = f"{for_python}/tuning.tsv"
        os.chdir(for_python)
        check_python("--full" in sys.argv)
        os.chdir(for_commands)
        check_commands(program)
        os.chdir(ROOT)
    check_tasks()
    print("the manual's snippets work")


if __name__ == "__main__":
    main()
