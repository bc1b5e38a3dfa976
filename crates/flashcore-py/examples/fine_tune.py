"""Fine-tunes a model for a few steps with FlashCore's attention, and checks each loss against the stock attention's."""

import argparse
from typing import Any

import flashcore
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = [
    "The lighthouse at Varn is painted green, and its keeper is a retired baker who logs the tides in recipes.",
    "In Varn the ferry leaves at nine.",
    "Visitors to Varn are asked to bring flour, since the nearest mill is two islands away.",
]
LEARNING_RATE = 1e-4
# The label of a token that has no loss.
IGNORED = -100
# float32 sums in another order, through every layer and step, on losses of a few nats.
LOSS_TOLERANCE = 1e-3


def losses(model_name: str, attention: str, batch: Any, steps: int) -> list[float]:
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation=attention)
    model.to(batch.input_ids.device).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
    found = []
    for _ in range(steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to("cuda" if torch.cuda.is_available() else "cpu")

    ours = losses(arguments.model, flashcore.register_with_transformers(), batch, arguments.steps)
    stock = losses(arguments.model, "sdpa", batch, arguments.steps)
    for step, (our_loss, stock_loss) in enumerate(zip(ours, stock, strict=True)):
        print(f"step {step}: loss {our_loss:.5f}, and {stock_loss:.5f} with sdpa")
        if not abs(our_loss - stock_loss) <= LOSS_TOLERANCE:
            raise SystemExit("the losses differ")


if __name__ == "__main__":
    main()
