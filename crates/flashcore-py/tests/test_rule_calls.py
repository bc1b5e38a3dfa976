"""When rules are recorded, how they compile and export, and which block masks fit a call."""

import functools
import gc
import inspect
import os
import sys
import types
import weakref

import flashcore
import pytest
import torch
import torch.nn.functional as F
from reference import assert_rounded
from test_rules import dense
from torch.nn.attention import flex_attention as theirs
from torch.utils._python_dispatch import TorchDispatchMode

GAIN = 1.0


def causal(b, h, i, j):
    return j <= i


def small(device="cpu", batch=1, tokens=40):
    return torch.randn(batch, 2, tokens, 16, device=device)


def assert_follows(score_mod, x):
    for _ in range(2):
        assert_rounded(flashcore.flex_attention(x, x, x, score_mod), dense(x, x, x, score_mod))


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_signatures_start_with_pytorchs(name):
    ours, stock = (list(inspect.signature(getattr(x, name)).parameters.values()) for x in (flashcore, theirs))
    assert [(x.name, x.kind, x.default) for x in ours[: len(stock)]] == [(x.name, x.kind, x.default) for x in stock]


def test_a_plain_rule_is_called_once():
    x, slopes, calls = small(), torch.rand(2), []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "alibi":
            calls.append(event)

    sys.setprofile(count)
    try:
        for _ in range(3):
            slopes = torch.rand(2)

            def alibi(s, b, h, i, j):
                return s - F.softplus(slopes[h]) * (i - j).abs() / len(slopes)  # noqa: B023

            flashcore.flex_attention(x, x, x, alibi)
    finally:
        sys.setprofile(None)
    assert len(calls) == 1


def test_no_change_goes_unseen(monkeypatch):
    x, table, offset, listed = small(), torch.randn(40), torch.tensor(3), [0.5]
    settings = types.SimpleNamespace(inner=types.SimpleNamespace(width=4))
    other, factor, helper, draws = table, 2, torch.tanh, iter([1.0] * 1000)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.rand(2))

        def rule(self, s, b, h, i, j):
            return s + self.slopes[h] * (j % 3)

    layer = Layer()
    rules = [
        lambda s, b, h, i, j: helper(s) * factor * GAIN + table[j] - other[i - j] * listed[0],
        lambda s, b, h, i, j: s + j % settings.inner.width + j % len(table),
        lambda s, b, h, i, j: s + table.exp()[j],
        lambda s, b, h, i, j: s + j % int(offset),
        lambda s, b, h, i, j: s * (2 if offset > 3 else 1),
        lambda s, b, h, i, j: s * next(draws),
        functools.partial(lambda gains, s, b, h, i, j: s * gains[0], listed),
        layer.rule,
    ]

    def check():
        for rule in rules:
            assert_follows(rule, x)

    check()
    table.normal_(), offset.fill_(5)
    check()
    other = torch.randn(41)
    check()
    table, layer.slopes = torch.randn(50).half(), torch.nn.Parameter(torch.rand(2))
    check()
    factor, listed[0], settings.inner.width, draws = 0.5, 2.0, 7, iter([3.0] * 1000)
    check()
    helper = torch.sigmoid
    check()
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    check()


def test_no_captured_tensor_is_kept():
    x, table = small(), torch.randn(40)
    flashcore.flex_attention(x, x, x, lambda s, b, h, i, j, table=table: s + table[j])
    alive = weakref.ref(table)
    del table
    assert alive() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ever_new_rules_keep_memory_flat():
    x = small(tokens=4)

    def resident_after(first, end):
        for shift in range(first, end):
            # These numbers are too wide to be scalars.
            flashcore.attention(x, x, x, score_mod=lambda s, b, h, i, j, n=2**40 + shift: s + ((i * n) ^ j).sin().cos())
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(0, 300)
    assert resident_after(300, 900) - before < 4 << 20


def test_a_warm_call_runs_none_of_pytorchs_kernels(device):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            names.append(operator.name())
            return operator(*arguments, **(options or {}))

    x, document, names = small(device), torch.arange(40, device=device) // 9, []
    with torch.inference_mode():
        mask = flashcore.create_block_mask(lambda b, h, i, j: document[i] == document[j], 1, 1, 40, 40, device, 16)
    with Listing():
        flashcore.flex_attention(x, x, x, block_mask=mask)
    assert names == ["flashcore::read_block_lists", "flashcore::attention"]


def test_lists_that_change_in_place_or_hold_nonsense(device):
    x = small(device, tokens=32)
    counts = torch.tensor([[[1, 9]]], dtype=torch.int32, device=device)
    indices = torch.tensor([[[[0, 1, 7], [-1, 1, 2]]]], dtype=torch.int32, device=device)
    mask = theirs.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, seq_lengths=(32, 32), compute_q_blocks=False)
    for rule in (lambda b, h, i, j: i // 16 == j // 16, lambda b, h, i, j: (i < 16) | (j >= 16)):
        assert_rounded(flashcore.flex_attention(x, x, x, block_mask=mask), dense(x, x, x, mask_mod=rule))
        counts.data.add_(1)


@pytest.mark.parametrize("maker", [flashcore, theirs])
def test_a_shared_mask_is_refused_if_its_rule_tells_sequences_or_heads_apart(maker):
    x = small(batch=2)
    for rule, cause in ((lambda b, h, i, j: j <= i + b, "sequences"), (lambda b, h, i, j: j <= i + h, "heads")):
        with pytest.raises(ValueError, match=f"block_mask: .* all 2 {cause}"):
            flashcore.flex_attention(x, x, x, block_mask=maker.create_block_mask(rule, None, None, 40, 40, "cpu", 8))
        mask = maker.create_block_mask(rule, 2, 2, 40, 40, "cpu", 8)
        assert_rounded(flashcore.flex_attention(x, x, x, block_mask=mask), dense(x, x, x, mask_mod=rule))


@pytest.mark.parametrize("form", ["packed", "paged"])
def test_a_mask_serves_only_sequences_that_it_has_room_for(form, device):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    q, k = torch.randn(50, 2, 16, device=device), torch.randn(4, 16, 2, 16, device=device)
    options = {"cu_seqlens_q": ints(0, 20, 50), "kv_lens": ints(20, 30), "page_table": ints([0, 1], [2, 3])}
    if form == "packed":
        k, options = q, {"cu_seqlens_q": ints(0, 20, 50), "cu_seqlens_k": ints(0, 20, 50)}

    def attend(keys):
        mask = flashcore.create_block_mask(causal, None, None, 30, keys, device, 16)
        out = flashcore.attention(q, k, k, block_mask=mask, **options)
        flashcore.check_lengths()
        return out

    assert_rounded(attend(30), flashcore.attention(q, k, k, mask_mod=causal, **options))
    for keys in (10, 29):
        with pytest.raises(ValueError, match=r"cu_seqlens_k|kv_lens"):
            attend(keys)


def test_create_block_mask_gives_pytorchs_lists():
    keywords = inspect.signature(theirs.create_block_mask).parameters
    for options in ({}, {"separate_full_blocks": False}, {"compute_dq_write_order": True, "dq_kv_order": False}):
        if options.keys() <= keywords.keys():
            ours, stock = (
                x.create_block_mask(causal, 2, None, 64, 48, "cpu", 16, **options) for x in (flashcore, theirs)
            )
            for mine, other in zip(ours.as_tuple(), stock.as_tuple(), strict=True):
                assert mine.equal(other) if isinstance(other, torch.Tensor) else mine == other


def test_max_scores(device, dtype):
    q, k = (small(device, tokens=70).to(dtype).requires_grad_() for _ in "qk")
    bias = torch.tensor([0.0, 1e-3, 300.0, -3e38, 2e10], device=device).repeat(14)
    mask = flashcore.create_block_mask(lambda b, h, i, j: j < i, None, None, 70, 70, device, 16)
    request = theirs.AuxRequest(max_scores=True)
    _, aux = flashcore.flex_attention(q, k, k, lambda s, b, h, i, j: s + bias[i], mask, return_aux=request)
    scores = q.double() @ k.double().mT / 4 + bias[:, None]
    wanted = scores.masked_fill(torch.ones(70, 70, device=device).triu().bool(), -torch.inf).amax(-1)
    assert aux.lse is None and not aux.max_scores.requires_grad
    torch.testing.assert_close(aux.max_scores, wanted.float(), rtol=1e-6, atol=1e-5)


class Attends(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.biases = torch.nn.Parameter(torch.randn(2, 40))
        self.register_buffer("document", torch.arange(40) // 15)
        self.reach = 9
        self.mask = flashcore.create_block_mask(theirs.and_masks(causal, self.is_near), None, None, 40, 40, "cpu", 16)

    def is_near(self, b, h, i, j):
        return (self.document[i] == self.document[j]) & (i - j < self.reach)

    def rule(self, s, b, h, i, j):
        bias = F.gelu(self.biases[h][i - j]).to(s.dtype) + self.biases[h, j].unsqueeze(0).squeeze(0)
        return torch.where(j % 2 == 0, s, 2 * torch.tanh(s / 2)) + bias - (self.biases[0, 0] - s).abs() ** 2 / 8

    def forward(self, x):
        return flashcore.flex_attention(x, x, x, self.rule, self.mask) + flashcore.attention(x, x, x, mask_mod=causal)

    def exact(self, x):
        def rule(s, b, h, i, j):
            bias = F.gelu(self.biases[h, i - j]) + self.biases[h, j]
            return torch.where(j % 2 == 0, s, 2 * torch.tanh(s / 2)) + bias - (self.biases[0, 0] - s).abs() ** 2 / 8

        masked = dense(x, x, x, rule, lambda *places: causal(*places) & self.is_near(*places))
        return masked + dense(x, x, x, mask_mod=causal)


def test_one_graph_in_both_passes_and_after_changes():
    torch.compiler.reset()
    layer, x = Attends(), small().requires_grad_()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        got, wanted = compiled(x), layer.exact(x)
        assert_rounded(got, wanted)
        for pair in zip(
            *(torch.autograd.grad(y.square().sum(), (x, layer.biases)) for y in (got, wanted)), strict=True
        ):
            assert_rounded(*pair)
        layer.reach = 5
        layer.mask = flashcore.create_block_mask(layer.mask.mask_mod, None, None, 40, 40, "cpu", 16)


def test_one_graph_for_all_lengths_with_its_own_block_mask():
    torch.compiler.reset()

    def attend(q, k):
        shift = k.shape[2] - q.shape[2]
        mask = flashcore.create_block_mask(
            lambda b, h, i, j: j <= i + shift, None, None, q.shape[2], k.shape[2], "cpu", 8
        )
        return flashcore.flex_attention(q, k, k, lambda s, b, h, i, j: s + j / k.shape[2], mask)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for queries, keys in ((20, 45), (27, 70)):
            q, k = small(tokens=queries), small(tokens=keys)
            assert_rounded(compiled(q, k), attend(q, k))


@pytest.mark.parametrize("tracer", ["compile", "strict export"])
def test_the_compiler_keeps_the_order_of_a_tensor_and_a_position(tracer):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("three", torch.tensor(3))

        def rule(self, s, b, h, i, j):
            n, t = j % 5 + 1, self.three
            total = (n - t) * (t - n) + n // t + 2 * (t // n) + n % t - t % n + (n & t) + (t | n) + (n << t) - (t << n)
            total += t
            total -= t * 2
            total *= t
            total = total % 11 + (n < t) + 2 * (t <= n) + 3 * (n >= t) + (n == t) + n / t + t / n + (n**t - t**n) % 4
            return s + torch.where(n > t, total, torch.maximum(t, n)) / 4

        def forward(self, x):
            return flashcore.flex_attention(x, x, x, self.rule)

    torch.compiler.reset()
    layer, x = Layer(), small()
    if tracer == "compile":
        traced = torch.compile(layer, backend="aot_eager", fullgraph=True)
    else:
        traced = torch.export.export(layer, (x,), strict=True).module()
    assert_rounded(traced(x), dense(x, x, x, layer.rule))


def test_a_rule_that_breaks_the_graph():
    torch.compiler.reset()
    x, table, width = small(), torch.randn(2, 40), torch.tensor(3)

    def rule(s, b, h, i, j):
        bias = table[h, j] * 0.5
        return s + bias + table[h, j % (3 if width == 3 else 4)]

    compiled = torch.compile(flashcore.flex_attention, backend="aot_eager")
    for _ in range(2):
        assert_rounded(compiled(x, x, x, rule), dense(x, x, x, rule))
        width += 1


def test_a_block_mask_under_vmap():
    x, mask = torch.randn(3, 1, 2, 40, 16), flashcore.create_block_mask(causal, None, None, 40, 40, "cpu", 16)
    got = torch.vmap(lambda y: flashcore.flex_attention(y, y, y, block_mask=mask))(x)
    assert_rounded(got, torch.stack([dense(y, y, y, mask_mod=causal) for y in x]))


def test_the_compiler_passes_a_refusal_on():
    torch.compiler.reset()
    x = small()
    with pytest.raises(NotImplementedError, match="float64"):
        torch.compile(flashcore.flex_attention, backend="eager")(x, x, x, lambda s, b, h, i, j: s.double())


@pytest.mark.parametrize("first_use", ["strict export", "export", "func.grad"])
def test_a_first_use_under_a_tracer_spoils_nothing(first_use):
    layer, sample, x = Attends(), small(), small()
    if first_use == "func.grad":
        leaf = x.clone().requires_grad_()
        assert_rounded(
            torch.func.grad(lambda y: layer(y).sum())(x), torch.autograd.grad(layer.exact(leaf).sum(), leaf)[0]
        )
    else:
        program = torch.export.export(layer, (sample,), strict=first_use == "strict export")
        assert_rounded(program.module()(x), layer.exact(x))
    assert_rounded(layer(x), layer.exact(x))
