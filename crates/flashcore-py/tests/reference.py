"""Attention in float64, and the bound that results are held to."""

import torch


def assert_rounded(got, wanted):
    """Within two roundings to the result's type, or a few dozen in float32, of the largest wanted value or 1."""
    unit = {torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}[got.dtype]
    finite = wanted[wanted.isfinite()].abs()
    largest = max(1.0, finite.max().item()) if finite.numel() else 1.0
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=unit * largest)


def flash_reference(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """`out` and `lse` for `[..., sequence, heads, head size]`, with the last query at the last key."""
    group = q.shape[-2] // k.shape[-2]
    k, v = (x.double().repeat_interleave(group, dim=-2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.masked_fill((ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0), -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)
