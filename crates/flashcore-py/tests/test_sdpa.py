import multiprocessing
import sys
import threading
import time
from pathlib import Path

import flashcore
import pytest
import torch
from flashcore import scaled_dot_product_attention as sdpa
from reference import assert_rounded
from torch.nn.attention import SDPBackend, sdpa_kernel


def pytorch(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        wide = (x.double() if x.is_floating_point() else x for x in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*wide, **options)


SHAPES = {
    "plain": [(2, 3, 33, 16)] * 3,
    "more keys": [(2, 3, 5, 64), (2, 3, 150, 64), (2, 3, 150, 64)],
    "more queries": [(1, 2, 40, 8), (1, 2, 7, 8), (1, 2, 7, 8)],
    "value size": [(2, 3, 9, 24), (2, 3, 11, 24), (2, 3, 11, 5)],
    "two axes": [(9, 8), (11, 8), (11, 8)],
    "three axes": [(3, 9, 8), (3, 11, 8), (3, 11, 8)],
    "five axes": [(2, 3, 2, 9, 8), (2, 1, 2, 11, 8), (1, 3, 2, 11, 8)],
    "shared keys": [(2, 3, 9, 8), (1, 1, 11, 8), (11, 8)],
    "shared queries": [(9, 8), (2, 3, 11, 8), (2, 1, 11, 8)],
    "no queries": [(2, 3, 0, 8), (2, 3, 4, 8), (2, 3, 4, 8)],
    "no keys": [(2, 3, 4, 8), (2, 3, 0, 8), (2, 3, 0, 8)],
    "no batch": [(0, 3, 4, 8)] * 3,
    "no heads": [(2, 0, 4, 8)] * 3,
    "no query heads": [(2, 0, 4, 8), (2, 1, 4, 8), (2, 1, 4, 8)],
    "no batch of three axes": [(0, 4, 8)] * 3,
    "no columns": [(2, 3, 4, 0), (2, 3, 5, 0), (2, 3, 5, 6)],
    "no value columns": [(2, 3, 4, 8), (2, 3, 5, 8), (2, 3, 5, 0)],
    "more sequences than a grid has rows": [(70_000, 1, 2, 2)] * 3,
}


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": -0.2}], ids=str)
@pytest.mark.parametrize("shapes", SHAPES)
def test_it_means_what_pytorch_means(shapes, options, device, dtype):
    tensors = [torch.randn(shape, device=device, dtype=dtype) for shape in SHAPES[shapes]]
    out = sdpa(*tensors, **options)
    assert out.dtype == dtype
    assert_rounded(out, pytorch(*tensors, **options))


@pytest.mark.parametrize("heads", [(6, 2, 2), (6, 1, 1), (6, 2, 3), (6, 1, 3)])
def test_grouped_heads(heads, device):
    tensors = [torch.randn(2, count, 9, 16, device=device) for count in heads]
    assert_rounded(sdpa(*tensors, enable_gqa=True), pytorch(*tensors, enable_gqa=True))


@pytest.mark.parametrize("batch", [(2,), (3, 2)])
@pytest.mark.parametrize("shape", [(9, 11), (1, 11), (3, 1, 11), (2, 1, 9, 11), (2, 3, 9, 1)])
def test_masks_broadcast_and_a_hidden_row_is_zero(shape, batch, device, dtype):
    q, k, v = (torch.randn(*batch, 3, rows, 16, device=device, dtype=dtype) for rows in (9, 11, 11))
    bias = torch.randn(shape, device=device)
    for mask in (bias > 0, bias, bias.to(dtype), bias.masked_fill(bias < 0, -torch.inf)):
        assert_rounded(sdpa(q, k, v, mask), pytorch(q, k, v, mask))


def test_causal_bias_objects(device):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k = torch.randn(1, 2, 3, 8, device=device), torch.randn(1, 2, 7, 8, device=device)
    for bias, diagonal in ((causal_upper_left(3, 7), 0), (causal_lower_right(3, 7), 4)):
        mask = torch.ones(3, 7, dtype=torch.bool, device=device).tril(diagonal)
        assert_rounded(sdpa(q, k, k, bias), pytorch(q, k, k, mask))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("form", ["jagged", "jagged with gaps", "jagged of three axes", "strided"])
def test_nested_tensors(form, is_causal, device):
    def nested(lengths, heads):
        if form == "jagged with gaps":
            whole, starts = torch.randn(3, 12, heads, 8, device=device), torch.tensor([2, 0, 1], device=device)
            return torch.nested.narrow(whole, 1, starts, starts.new_tensor(lengths), torch.jagged).transpose(1, 2)
        if form == "jagged of three axes":
            return torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=torch.jagged, device=device)
        layout = torch.jagged if form == "jagged" else torch.strided
        parts = [torch.randn(length, heads, 8) for length in lengths]
        return torch.nested.nested_tensor(parts, layout=layout, device=device).transpose(1, 2)

    q, k = nested([3, 1, 9], 4), nested([5, 2, 9], 2)
    out = sdpa(q, k, k, is_causal=is_causal, enable_gqa=True)
    assert out.layout == q.layout
    for got, query, key in zip(out.unbind(), q.unbind(), k.unbind(), strict=True):
        assert_rounded(got, pytorch(query, key, key, is_causal=is_causal, enable_gqa=query.dim() > 2))
    if q.layout == torch.jagged:
        assert out.shape == q.shape, "a residual connection needs the same ragged axis"


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (1, None, None, None), (None, 3, 0, None), (None, None, None, 2)])
def test_vmap_is_one_call(axes, device):
    shapes = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4), (5, 7)]
    stacks = [
        torch.randn(1 if axis is None else 3, *shape, device=device) for shape, axis in zip(shapes, axes, strict=True)
    ]
    given = [stack[0] if axis is None else stack.movedim(0, axis) for stack, axis in zip(stacks, axes, strict=True)]
    with flashcore.explain() as lines:
        out = torch.vmap(sdpa, axes)(*given)
    assert lines[0].startswith("q [6, 2, 5, 8]")
    *tensors, mask = [stack.expand(3, *stack.shape[1:]) for stack in stacks]
    assert_rounded(out, pytorch(*tensors, mask[:, None, None]))


def test_views_are_read_in_place(device, dtype):
    fused = torch.randn(2, 20, 3, 4, 33, device=device, dtype=dtype)
    q, k, v = fused[:, 3:, ..., 1:].permute(2, 0, 3, 1, 4)
    for tensors in ((q, k, v), (q[..., ::2], k[:1, ..., ::2].expand(2, -1, -1, -1), v.mT.contiguous().mT)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = sdpa(*tensors)
        assert all("empty" in event.name for event in profile.events())
        assert_rounded(out, pytorch(*tensors))


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.randn(1, 2, 5, 8, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_rounded(sdpa(x, x, x), pytorch(x, x, x))


def test_autocast_chooses_the_type(device):
    q, v = torch.randn(1, 2, 5, 8, device=device), torch.randn(1, 2, 5, 8, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q, q, v)
    assert out.dtype == torch.bfloat16
    assert_rounded(out, pytorch(q.bfloat16(), q.bfloat16(), v))


X = torch.ones(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p"),
        ({"query": X.numpy()}, TypeError, "query: expected a torch.Tensor, got ndarray"),
        ({"key": None}, TypeError, "key: expected a torch.Tensor"),
        ({"attn_mask": [True]}, TypeError, "attn_mask: expected a torch.Tensor"),
        ({"query": X.double()}, TypeError, "query: .* got float64"),
        ({"value": X.half()}, TypeError, "value: expected type f32, got f16"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.int32)}, TypeError, "attn_mask: expected type bool"),
        ({"attn_mask": torch.ones(3, 5)}, ValueError, "attn_mask: expected a shape that broadcasts"),
        ({"key": X[..., :4]}, ValueError, "key: expected the head size"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "key: .*enable_gqa"),
        ({"key": torch.ones(3, 4, 3, 8)}, ValueError, "batch axes that broadcast"),
        ({"query": X[0, 0, 0]}, ValueError, "query: expected at least 2 axes"),
        ({"key": X.to_sparse()}, TypeError, "key: expected a dense tensor"),
        ({"key": X.to("meta")}, ValueError, "one device, got them on cpu, meta"),
        ({"query": torch.nested.as_nested_tensor(X)}, TypeError, "key: expected a nested tensor"),
        ({"value": X[:, :, :2]}, ValueError, "value: expected the keys' shape"),
        ({"scale": float("inf")}, ValueError, "scale: expected a finite number"),
    ],
)
def test_mistakes_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**{"query": X, "key": X, "value": X} | change)


def test_forward_mode_gradients_are_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        sdpa(torch.autograd.forward_ad.make_dual(X, X), X, X)


def test_other_threads_run_meanwhile():
    x, ticks = torch.randn(1, 4, 4096, 64), 0
    worker = threading.Thread(target=sdpa, args=(x, x, x))
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks += 1
    assert ticks > 5


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_is_started_beside_pytorchs():
    attend_to_ones()
    assert "flashcore" not in [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]


def attend_to_ones():
    x = torch.ones(1, 8, 64, 16)
    assert sdpa(x, x, x).numpy().min() == pytest.approx(1)


def test_a_forked_process_does_not_wait_for_its_parents_threads():
    attend_to_ones()
    child = multiprocessing.get_context("fork").Process(target=attend_to_ones, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("keys", ["its own", "shared"])
def test_three_axes_with_more_sequences_than_the_kernels_have_heads(keys):
    q = torch.randn(2**19 + 3, 1, 2)
    k = torch.randn(len(q) if keys == "its own" else 1, 2, 2)
    mask = torch.randn(len(q), 1, 2)
    wanted = (q.double() @ k.double().mT / 2**0.5 + mask).softmax(-1) @ k.double()
    assert_rounded(flashcore.scaled_dot_product_attention(q, k, k, mask), wanted)
