"""What the tests of pruned models share."""

import os
import subprocess
from pathlib import Path

import torch
import transformers
from flashcore import BlockSparseLinear
from safetensors.torch import load_file

COMMAND = os.environ.get("FLASHCORE", Path(__file__).parents[3] / "target/release/flashcore")
TOKENS = torch.arange(3, 13)[None]
SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def flashcore_command(*arguments):
    """Gives what it printed."""
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def language_model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def sparse_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, BlockSparseLinear)]


@torch.no_grad()
def assert_same_logits(model, other):
    torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, rtol=1e-4, atol=1e-4)
