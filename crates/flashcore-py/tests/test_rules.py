import runpy
from pathlib import Path

import flashcore
import pytest
import torch
from reference import assert_rounded
from torch.nn.attention import flex_attention as theirs
from transformers.models.t5.modeling_t5 import T5Attention

READY = runpy.run_path(str(Path(__file__).parents[1] / "examples/rules.py"))
TOKENS = 300
SECONDS = torch.arange(2, dtype=torch.float64) + 1.7e9
VECTORS = torch.ones(2, 4)


def dense(q, k, v, score_mod=None, mask_mod=None):
    """In float64, with the functions run on whole tensors of places."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * q.shape[-1] ** -0.5
    places = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *places)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*places), -torch.inf)
    return scores.softmax(-1) @ v


def inputs(device, queries=TOKENS):
    shapes = [(2, 4, queries, 16), (2, 2, TOKENS, 16), (2, 2, TOKENS, 16)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_same_in_both_passes(got, wanted, leaves):
    assert_rounded(got, wanted)
    d_out = torch.randn_like(got)
    gradients = [torch.autograd.grad(out, leaves, d_out.to(out.dtype)) for out in (got, wanted)]
    for ours, exact in zip(*gradients, strict=True):
        assert_rounded(ours, exact)


MASKS = {
    "documents": lambda device: [torch.arange(TOKENS, device=device) // 140],
    "prefix_lm": lambda device: [torch.tensor([3, 200], device=device)],
    "local_and_global": lambda device: [20, 2],
    "neighbourhood": lambda device: [20, 15, 2],
    "draft_tree": lambda device: [
        torch.tensor([297, 100], device=device),
        torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=device).bool(),
    ],
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.filterwarnings("ignore:.*create_block_mask")
def test_ready_made_masks(name, device):
    mask_mod, queries = READY[name](*MASKS[name](device)), 3 if name == "draft_tree" else TOKENS
    qkv = inputs(device, queries)
    masks = [library.create_block_mask(mask_mod, 2, None, queries, TOKENS, device) for library in (flashcore, theirs)]
    assert masks[0].to_dense().equal(masks[1].to_dense())
    for mask in masks:
        got = flashcore.flex_attention(*qkv, block_mask=mask, enable_gqa=True)
        assert_same_in_both_passes(got, dense(*qkv, mask_mod=mask_mod), qkv)
    assert_rounded(flashcore.attention(*qkv, mask_mod=mask_mod), dense(*qkv, mask_mod=mask_mod))


def test_t5s_buckets_and_their_gradient(device):
    qkv, biases = inputs(device), torch.randn(32, 4, device=device, requires_grad=True)
    got = flashcore.flex_attention(*qkv, READY["t5_bias"](biases), enable_gqa=True)
    wanted = dense(*qkv, lambda s, b, h, i, j: s + biases.double()[T5Attention._relative_position_bucket(j - i), h])
    assert_same_in_both_passes(got, wanted, [*qkv, biases])


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: torch.tanh(s / 3) * 3,
        lambda s, b, h, i, j: torch.where(i >= j, s, -float("inf")),
        lambda s, b, h, i, j: s - torch.exp2(-(h + 1.0)) * (i - j).abs() / 64,
        lambda s, b, h, i, j: s.sigmoid() + torch.log(1 + (i - j) % 5) + (j - i) // 100,
        lambda s, b, h, i, j: torch.maximum(s, s * 0.5) + (i > j).float() * b + s**2 / 8,
    ],
)
def test_score_functions(score_mod, device):
    qkv = inputs(device)
    assert_same_in_both_passes(flashcore.flex_attention(*qkv, score_mod, enable_gqa=True), dense(*qkv, score_mod), qkv)


def test_captures_change_between_calls_and_negative_indices_count_from_the_end(device):
    qkv, table = inputs(device), torch.randn(TOKENS, device=device)
    for factor in (0.5, 2.0):
        table.normal_()

        def score_mod(s, b, h, i, j, factor=factor):
            return s + factor * table[j - i]

        assert_rounded(flashcore.flex_attention(*qkv, score_mod, enable_gqa=True), dense(*qkv, score_mod))


def test_packed_sequences_count_their_own_places(device):
    q, k, v = torch.randn(3, 50, 2, 16, device=device)
    starts = torch.tensor([0, 20, 50], dtype=torch.int32, device=device)
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    got = flashcore.attention(q, k, v, mask_mod=lambda b, h, i, j: j <= i, **packing)
    assert_rounded(got, flashcore.attention(q, k, v, causal=True, align="top-left", **packing))


def test_integers_that_need_64_bits(device, dtype):
    q, k, v = (x.detach().to(dtype) for x in inputs(device))
    tokens = torch.arange(TOKENS, device=device)
    times, document = tokens * 5000 + 2**40, (tokens // 99) << 32
    offsets = torch.tensor([[[[7]]], [[[2**33]]]], device=device)

    def score_mod(s, b, h, i, j):
        return s - (times[i] - times[j]) ** 2 / 1e11

    def mask_mod(b, h, i, j):
        return (document[i] == document[j]) & (j <= i + offsets[b, 0, 0, 0])

    got = flashcore.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)
    assert_rounded(got, dense(q, k, v, score_mod, mask_mod))


@pytest.mark.parametrize(("keys", "factor"), [(300, 3), (300, 2**30), (70_000, 3)])
def test_integers_widen_with_the_lengths_and_the_scalars(keys, factor):
    q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 1, keys, 8)

    def score_mod(s, b, h, i, j):
        return s + (i - j) ** 2 % 7 + j * factor % 5

    assert_rounded(flashcore.flex_attention(q, k, k, score_mod), dense(q, k, k, score_mod))


def test_it_runs_under_the_compiler(device):
    qkv, slopes = inputs(device), torch.rand(4, device=device) / 64

    def score_mod(s, b, h, i, j):
        return s - slopes[h] * (i - j).abs()

    def doubled(*qkv):
        return 2 * flashcore.flex_attention(*qkv, score_mod, enable_gqa=True)

    attend = torch.compile(doubled, backend="aot_eager", fullgraph=True)
    assert_same_in_both_passes(attend(*qkv), 2 * dense(*qkv, score_mod), qkv)


def too_deep(s, b, h, i, j):
    while True:
        s = s.tanh()


@pytest.mark.parametrize(
    ("score_mod", "cause"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.sum(), "sum"),
        (lambda s, b, h, i, j: s if i > j else -s, "torch.where"),
        (lambda s, b, h, i, j: s + (i + 2**70), "64 bits"),
        (lambda s, b, h, i, j: s + (SECONDS[i] - SECONDS[j]), "float64"),
        (lambda s, b, h, i, j: s + SECONDS[i].long(), "float64"),
        (lambda s, b, h, i, j: s + i**-1, "pow"),
        (lambda s, b, h, i, j: s + torch.dot(VECTORS[i], VECTORS[j]), "dot: "),
        (lambda s, b, h, i, j: s + VECTORS[i] @ VECTORS[j], "matmul: "),
        (lambda s, b, h, i, j: s + (VECTORS[i] * VECTORS[j]).sum(), "dot product"),
        (lambda s, b, h, i, j: s.round(decimals=1), "round: "),
        (lambda s, b, h, i, j: s.add_(1), "add_"),
        (too_deep, "at most 256 operations"),
    ],
)
def test_what_cannot_be_expressed_is_named(score_mod, cause):
    x = torch.ones(1, 1, 2, 8)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=cause):
        flashcore.flex_attention(x, x, x, score_mod)
