"""Runs a real model and the flagship product on CUDA tensors, and checks their results and which kernels they got.

The model generates the stock attention's tokens and takes a training step with its loss and gradients.
"""

import argparse
from typing import Any

import flashcore
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]
# The label of a token that has no loss.
IGNORED = -100
# float16 keeps three digits in each of thirty layers.
TOLERANCE = 2e-2
# The flagship product is 8192³, with 16 blocks of 512×112 stored in each block row.
SIDE = 8192
BLOCK = (512, 112)
STORED_BLOCKS = 16


def expect(is_true: object, what: str) -> None:
    if not is_true:
        raise SystemExit(f"not so: {what}")
    print(what, flush=True)


def expect_near(got: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    error = float(
        (got.detach().cpu().float() - wanted.detach().cpu().float()).norm() / wanted.detach().cpu().float().norm()
    )
    expect(error < TOLERANCE, f"{what} within {error:.1e}")


def expect_tuned_kernels(lines: list[str]) -> None:
    family = "sm90_" if torch.cuda.get_device_capability() == (9, 0) else "sm80_"
    print(*lines, sep="\n")
    expect(lines and all(family in line for line in lines), f"every call got a kernel of {family}")


def train(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """One step's loss, and the gradient that has passed through every layer's attention."""
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
    loss = model.train()(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return loss, model.model.layers[0].self_attn.q_proj.weight.grad


def check_model(name: str, new_tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # On a GPU, Transformers would otherwise download kernels for the other layers.
    ours, stock = (
        AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float16, attn_implementation=attention, use_kernels=False
        ).cuda()
        for attention in (flashcore.register_with_transformers(), "sdpa")
    )
    prompts = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to("cuda")
    texts = tokenizer(PROMPTS, padding=True, padding_side="right", return_tensors="pt").to("cuda")
    with flashcore.explain() as lines:
        tokens = [
            model.generate(**prompts, max_new_tokens=new_tokens, do_sample=False).cpu() for model in (ours, stock)
        ]
        print(*map(repr, tokenizer.batch_decode(tokens[0], skip_special_tokens=True)), sep="\n")
        expect(tokens[0].equal(tokens[1]), "the tokens are those of sdpa")
        for got, wanted, what in zip(train(ours, texts), train(stock, texts), ("loss", "gradient"), strict=True):
            expect_near(got, wanted, f"the {what} is that of sdpa")
    expect_tuned_kernels(lines)


def check_product(rows: int, columns: int) -> None:
    """The weight is a layer's, since PyTorch's own sparse tensors need blocks that divide the matrix."""
    scores = torch.rand(rows // BLOCK[0], -(-SIDE // BLOCK[1]))
    kept = scores >= scores.topk(STORED_BLOCKS).values[:, -1:]
    dense = (
        torch.randn(rows, SIDE) * kept.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)[:, :SIDE]
    ).half()
    layer = flashcore.BlockSparseLinear.from_dense(dense, block=BLOCK).cuda()
    x = (torch.randn(columns, SIDE) / 32).half()
    with torch.no_grad(), flashcore.explain() as lines:
        out = layer(x.cuda())
    expect_near(out, x.float() @ dense.float().T, f"the product of {rows}×{SIDE}×{columns} is the dense one")
    expect_tuned_kernels(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--small", action="store_true", help="fewer tokens and rows, for the emulator")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    check_product(*((BLOCK[0], 1024) if arguments.small else (SIDE, SIDE)))
    check_model(arguments.model, 6 if arguments.small else 20)


if __name__ == "__main__":
    main()
