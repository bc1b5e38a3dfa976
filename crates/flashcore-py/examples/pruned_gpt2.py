"""Prunes GPT-2's linear layers by blocks, and compares it with the same model as masked dense matrices.

Pruning with no retraining ruins the text; this shows the arithmetic and the speed.
"""

import argparse
import copy

import torch
from flashcore import BlockSparseLinear
from torch.utils.benchmark import Timer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

TEXT = "A sparse matrix stores only the blocks that matter, and a product skips all the rest. "
# Of the largest logit.
TOLERANCE = {"float32": 1e-4, "float16": 1e-2}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--block", type=int, default=64)
    parser.add_argument("--density", type=float, default=0.25)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    device, dtype = ("cuda", "float16") if torch.cuda.is_available() else ("cpu", "float32")

    dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    sparse = copy.deepcopy(dense)
    for name, layer in dense.named_modules():
        if isinstance(layer, Conv1D):  # Its weight is [in, out].
            block = (arguments.block, arguments.block)
            pruned = BlockSparseLinear.from_dense(layer.weight.T, layer.bias, block=block, density=arguments.density)
            sparse.set_submodule(name, pruned)
            layer.weight.copy_(pruned.to_dense().T)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(TEXT * 64, truncation=True, max_length=arguments.tokens, return_tensors="pt").input_ids.to(
        device
    )
    wanted = dense(tokens).logits
    error = ((sparse(tokens).logits - wanted).abs().max() / wanted.abs().max()).item()
    print(f"{tokens.numel()} tokens in {dtype} on {device}: logits agree to {error:.1e} of the largest")
    for name, model in (("masked dense", dense), ("block-sparse", sparse)):
        scope = {"model": model, "tokens": tokens}
        timer = Timer("model(tokens, logits_to_keep=1)", globals=scope, num_threads=torch.get_num_threads())
        print(f"{name}: {timer.blocked_autorange(min_run_time=3).median * 1e3:.1f} ms")
    if not error <= TOLERANCE[dtype]:
        raise SystemExit("the logits differ")


if __name__ == "__main__":
    main()
