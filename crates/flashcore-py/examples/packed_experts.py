"""Measures the memory and the speed of a model with GPT-OSS-20B's shapes, with its experts packed and widened.

The weights are random. To fit a small machine it has only some of the 24 layers, and the same share of the vocabulary,
so that experts, attention and the output head keep their proportions.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import flashcore
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GptOssConfig

LAYERS = 24
VOCABULARY = 201_088
EXPERTS = 32
MX_BLOCK = 32
# Of the largest logit, between two bfloat16 runs of the same weights.
TOLERANCE = 0.05


def random_tensors(name: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    """What the checkpoint has for one of the model's tensors."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        experts, inputs, outputs = shape
        grid = (experts, outputs, inputs // MX_BLOCK)
        words = torch.empty((*grid, 2), dtype=torch.int64).random_(-(2**63), None)
        return {f"{name}_blocks": words.view(torch.uint8), f"{name}_scales": torch.randint(118, 121, grid).byte()}
    if "norm" in name:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    return {name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.035, 0.035)}


def write_checkpoint(folder: Path, layers: int) -> None:
    """A file for each tensor, so that writing takes less memory than the model will."""
    config = GptOssConfig(num_hidden_layers=layers, num_local_experts=EXPERTS, vocab_size=VOCABULARY * layers // LAYERS)
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    files: dict[str, str] = {}
    for number, (name, tensor) in enumerate(state.items()):
        tensors = random_tensors(name, tensor.shape)
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.update({"dtype": torch.bfloat16, "quantization_config": {"quant_method": "mxfp4"}})
    config.save_pretrained(folder)


def timed(model: Any, tokens: torch.Tensor, cache: Any = None) -> tuple[float, Any]:
    start = time.perf_counter()
    result = model(tokens, cache=cache, logits_to_keep=1)
    # Reading a logit waits for a GPU.
    result.logits[0, 0, 0].item()
    return time.perf_counter() - start, result


def measure(label: str, model: Any, tokens: torch.Tensor, steps: int) -> torch.Tensor:
    """Prints a row of medians, and returns the prompt's last logits."""
    prompt, continuation = tokens[:, :-steps], tokens[:, -steps:]
    runs = [timed(model, prompt) for _ in range(8)]
    prefill = statistics.median(seconds for seconds, _ in runs[1:])
    result = runs[-1][1]
    decode = statistics.median(timed(model, token, result.cache)[0] for token in continuation.split(1, 1))
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    # Linux counts in KiB.
    peak = torch.cuda.max_memory_allocated() if tokens.is_cuda else 1024 * resource.getrusage(0).ru_maxrss
    print(
        f"| {label} | {weights / 1e9:.2f} | {peak / 1e9:.2f} | {1 / decode:.1f} | {prompt.numel() / prefill:.0f} |",
        flush=True,
    )
    return result.logits.float()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--steps", type=int, default=24, help="the tokens to decode")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = flashcore.register_with_transformers()
    options = {"attn_implementation": name, "experts_implementation": name, "device_map": device}

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), arguments.layers)
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        tokens = torch.randint(model.config.vocab_size, (1, arguments.prompt + arguments.steps), device=device)
        print("| experts | weights, GB | peak memory, GB | decoding, tokens/s | prefill, tokens/s |")
        print("| --- | --- | --- | --- | --- |")
        packed = measure("FlashCore, packed in MXFP4", model, tokens, arguments.steps)
        model.dequantize()
        wide = measure("FlashCore, widened to bf16", model, tokens, arguments.steps)
        model.set_experts_implementation("grouped_mm")
        measure("PyTorch's `grouped_mm`, widened to bf16", model, tokens, arguments.steps)
    torch.testing.assert_close(packed, wide, rtol=0, atol=TOLERANCE * wide.abs().max().item())


if __name__ == "__main__":
    main()
