"""Rules that models use, to copy. Each function gives a `mask_mod` or a `score_mod` for `flashcore.flex_attention`."""

import math
from collections.abc import Callable

import flashcore
import torch
from torch import Tensor

Mask = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Score = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def documents(document: Tensor) -> Mask:
    """A query sees the earlier keys of its own document. `document` has each token's."""
    return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)


def prefix_lm(prefix_lengths: Tensor) -> Mask:
    """Causal, but all see their sequence's prefix."""
    return lambda b, h, i, j: (j < prefix_lengths[b]) | (j <= i)


def local_and_global(reach: int, global_tokens: int) -> Mask:
    """Longformer's: a window to both sides, and first tokens that see all and are seen by all."""
    return lambda b, h, i, j: ((i - j).abs() <= reach) | (i < global_tokens) | (j < global_tokens)


def neighbourhood(height: int, width: int, radius: int) -> Mask:
    """A square about each pixel of a row-major image, which moves inwards at the edges."""

    def is_seen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        row = (i // width).clamp(radius, height - 1 - radius)
        column = (i % width).clamp(radius, width - 1 - radius)
        return ((j // width - row).abs() <= radius) & ((j % width - column).abs() <= radius)

    return is_seen


def draft_tree(cached_keys: Tensor, descends: Tensor) -> Mask:
    """The queries are drafts, whose keys follow the cached ones. `descends[i, j]` is whether draft `i` sees `j`."""
    return lambda b, h, i, j: (j < cached_keys[b]) | descends[i, (j - cached_keys[b]).clamp(0, len(descends) - 1)]


def t5_bias(biases: Tensor, most_distance: int = 128) -> Score:
    """The learnt bias of T5's encoder, from `[buckets, heads]`. Looking a bucket up is faster than its logarithm."""
    each_side = len(biases) // 2
    exact = each_side // 2
    offsets = torch.arange(-most_distance, most_distance + 1, device=biases.device)
    distances = offsets.abs()
    shares = (distances.clamp(min=1) / exact).log() / math.log(most_distance / exact)
    far = (exact + shares * (each_side - exact)).long().clamp(max=each_side - 1)
    buckets = (torch.where(distances < exact, distances, far) + each_side * (offsets > 0)).int()
    return lambda score, b, h, i, j: score + biases[buckets[(j - i + most_distance).clamp(0, 2 * most_distance)], h]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(1, 2, 1024, 64, device=device, dtype=torch.bfloat16)
    biases = torch.zeros(32, 2, device=device, requires_grad=True)
    mask = flashcore.create_block_mask(
        documents(torch.arange(1024, device=device) // 300), None, None, 1024, 1024, device
    )
    flashcore.flex_attention(x, x, x, t5_bias(biases), mask).square().sum().backward()
    print(f"{mask.sparsity():.0f}% of the blocks are skipped; the biases' gradient is\n{biases.grad}")


if __name__ == "__main__":
    main()
