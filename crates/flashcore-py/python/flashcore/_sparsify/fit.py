"""Finds the block-sparse weight whose outputs on sample inputs are nearest to those of a dense layer.

The blocks are chosen by ADMM: it alternates between the best dense weight near a sparse one, and the largest blocks of
that, while the density falls. Conjugate gradients then solve for the values of the blocks that stay. Both work on
inputs that are whitened within each column of blocks, where a block's size is its effect on the output.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._parts import blocks_of
from .._pruning import largest

# Added to the diagonal, as a share of its mean, so that inputs which the samples never excite keep their weights.
DAMPING = 0.01
# The steps of ADMM in which the density falls, those that follow, and those of conjugate gradients.
FALLING_STEPS = 16
SETTLING_STEPS = 4
REFITTING_STEPS = 16
# How strongly ADMM ties the dense weight to the sparse one, beside the whitened inputs' variance of 1.
PENALTY = 1.0


@dataclass
class Moments:
    """Of a layer's inputs in the pruned model, with themselves, and with those in the dense model."""

    own: Tensor
    with_dense: Tensor
    samples: int = 0

    @classmethod
    def zeros(cls, features: int, device: torch.device) -> "Moments":
        return cls(torch.zeros(features, features, device=device), torch.zeros(features, features, device=device))

    def add(self, inputs: Tensor, dense_inputs: Tensor) -> None:
        self.own.addmm_(inputs.T, inputs)
        self.with_dense.addmm_(dense_inputs.T, inputs)
        self.samples += len(inputs)


def _by_column_block(matrix: Tensor, factors: Tensor) -> Tensor:
    """`matrix @ block_diag(factors)`."""
    return torch.einsum("rcw,cwv->rcv", matrix.unflatten(1, factors.shape[:2]), factors).flatten(1)


def fit(weight: Tensor, moments: Moments, block: tuple[int, int], density: float) -> tuple[Tensor, Tensor]:
    """`weight` is `[out, in]`. Returns the new one, and which of its blocks are kept."""
    outputs, inputs = weight.shape
    padding = -inputs % block[1]
    scale = moments.own.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    damping = DAMPING * torch.eye(inputs + padding, device=weight.device)
    own, with_dense = (
        torch.nn.functional.pad(x / scale, (0, padding, 0, padding)) + damping
        for x in (moments.own, moments.with_dense)
    )

    # In whitened coordinates the loss is `trace(W gram Wᵀ) - 2 trace(W targetᵀ)`.
    diagonal = blocks_of(own, (block[1], block[1])).diagonal().permute(2, 0, 1)
    roots = torch.linalg.cholesky(diagonal.double())
    whiten = torch.linalg.inv(roots).mT.float()
    gram = _by_column_block(_by_column_block(own, whiten).T, whiten)
    padded = torch.nn.functional.pad(weight.float(), (0, padding))
    target = _by_column_block(padded @ with_dense, whiten)

    sparse, kept = _choose(_by_column_block(padded, roots.float()), gram, target, block, density)
    refitted = _refit(sparse, gram, target, _spread(kept, block, outputs))
    return _by_column_block(refitted, whiten.mT)[:, :inputs].to(weight.dtype), kept


def _spread(kept: Tensor, block: tuple[int, int], rows: int) -> Tensor:
    return kept.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)


def _choose(
    weight: Tensor, gram: Tensor, target: Tensor, block: tuple[int, int], density: float
) -> tuple[Tensor, Tensor]:
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram + PENALTY * torch.eye(len(gram), device=gram.device)))
    owed = torch.zeros_like(weight)
    for step in range(1, FALLING_STEPS + SETTLING_STEPS + 1):
        share = density + (1 - density) * max(0, 1 - step / FALLING_STEPS) ** 3
        wanted = weight + owed
        kept = largest(blocks_of(wanted, block).square().sum(dim=(2, 3)), share)
        sparse = wanted * _spread(kept, block, len(weight))
        owed = wanted - sparse
        weight = (target + PENALTY * (sparse - owed)) @ inverse
    return sparse, kept


def _refit(weight: Tensor, gram: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Each row is a system of its own."""
    tiny = torch.finfo(torch.float32).tiny
    residual = (target - weight @ gram) * mask
    direction = residual
    size = residual.square().sum(dim=1, keepdim=True)
    for _ in range(REFITTING_STEPS):
        image = (direction @ gram) * mask
        step = size / (direction * image).sum(dim=1, keepdim=True).clamp(min=tiny)
        weight = weight + step * direction
        residual = residual - step * image
        last_size = size
        size = residual.square().sum(dim=1, keepdim=True)
        direction = residual + size / last_size.clamp(min=tiny) * direction
    return weight
