"""Prunes a language model by blocks, and prints what each density costs in quality and gains in speed.

Calibration and fine-tuning take their text from the start of the file, and perplexity is measured on its end.
"""

import argparse
import copy
import math
import pydoc_data.topics
from pathlib import Path

import flashcore
import torch
from torch import Tensor, nn
from torch.utils.benchmark import Timer
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQUENCE = 256
CALIBRATION_SEQUENCES = 32
TEST_SEQUENCES = 16
BATCH = 4
LEARNING_RATE = 2e-4


@torch.no_grad()
def perplexity(model: nn.Module, sequences: Tensor) -> float:
    losses = [model(tokens[None], labels=tokens[None]).loss.item() for tokens in sequences]
    return math.exp(sum(losses) / len(losses))


def fine_tuned(model: nn.Module, sequences: Tensor, steps: int) -> nn.Module:
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        tokens = sequences[step % len(sequences)][None]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.inference_mode()
def milliseconds(model: nn.Module, tokens: Tensor) -> float:
    scope = {"model": model, "tokens": tokens[None]}
    timer = Timer("model(tokens, logits_to_keep=1)", globals=scope, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=2).median * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the Python reference that comes with Python")
    parser.add_argument("--block", type=int, default=16)
    parser.add_argument("--densities", type=float, nargs="+", default=[0.9, 0.75, 0.5, 0.25])
    parser.add_argument("--steps", type=int, default=100, help="of fine-tuning, each on one sequence")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = (arguments.block, arguments.block)

    if arguments.text:
        text = arguments.text.read_text(encoding="utf-8")
    else:
        # Many paragraphs stand under several topics, and would be both learnt and tested.
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        text = "\n\n".join(dict.fromkeys(paragraphs))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    sequences = tokens[: len(tokens) // SEQUENCE * SEQUENCE].view(-1, SEQUENCE).to(device)
    if len(sequences) < CALIBRATION_SEQUENCES + TEST_SEQUENCES:
        parser.error(
            f"--text: expected {(CALIBRATION_SEQUENCES + TEST_SEQUENCES) * SEQUENCE} tokens, got {len(tokens)}"
        )
    testing = sequences[-TEST_SEQUENCES:]
    torch.manual_seed(0)
    training = sequences[torch.randperm(len(sequences) - TEST_SEQUENCES)]
    calibration = training[:CALIBRATION_SEQUENCES].split(BATCH)

    def report(density: float, by_magnitude: nn.Module, calibrated: nn.Module) -> None:
        models = (by_magnitude, calibrated, fine_tuned(calibrated, training, arguments.steps))
        figures = [perplexity(model, testing) for model in models]
        figures += [milliseconds(calibrated, testing[0, :length]) for length in (1, SEQUENCE)]
        print(f"| {density:.0%} |", *(f"{figure:.1f} |" for figure in figures), flush=True)

    print(f"| density | perplexity: by magnitude | calibrated | and fine-tuned | ms: 1 token | {SEQUENCE} tokens |")
    print("| --- " * 6 + "|")
    dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32").to(device)
    report(1, dense, dense)
    for density in arguments.densities:
        by_magnitude = flashcore.sparsify(copy.deepcopy(dense), block=block, density=density)
        calibrated = flashcore.sparsify(copy.deepcopy(dense), block=block, density=density, calibration=calibration)
        report(density, by_magnitude, calibrated)


if __name__ == "__main__":
    main()
