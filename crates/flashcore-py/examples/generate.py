"""Generates text through Transformers with FlashCore's attention, and checks it against the stock attention."""

import argparse
import json
from typing import Any

import flashcore
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]
# float32 sums in another order, through every layer, on logits of some tens.
LOGIT_TOLERANCE = 1e-3


def generate(model_name: str, attention: str, inputs: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation=attention)
    return model.to(inputs.input_ids.device).generate(
        **inputs, max_new_tokens=20, do_sample=False, output_logits=True, return_dict_in_generate=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    for prompts in (arguments.prompts[:1], arguments.prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(
            "cuda" if torch.cuda.is_available() else "cpu"
        )
        ours = generate(arguments.model, flashcore.register_with_transformers(), inputs)
        stock = generate(arguments.model, "sdpa", inputs)
        for text in tokenizer.batch_decode(ours.sequences, skip_special_tokens=True):
            print(json.dumps(text, ensure_ascii=False))
        if not ours.sequences.equal(stock.sequences):
            raise SystemExit("the stock attention chose other tokens")
        difference = (torch.stack(ours.logits) - torch.stack(stock.logits)).abs().max().item()
        print(f"  against stock attention: logits within {difference:.1e}, and the same tokens")
        if not difference <= LOGIT_TOLERANCE:
            raise SystemExit("the logits differ")


if __name__ == "__main__":
    main()
