import flashcore
import pytest
import torch
from flashcore import flash_attn_func
from flashcore import scaled_dot_product_attention as sdpa
from reference import assert_rounded, flash_reference
from torch.nn.functional import scaled_dot_product_attention as pytorch
from torch.utils.checkpoint import checkpoint


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(got, wanted, inputs):
    upstream = [torch.randn_like(x) for x in got]
    ours = torch.autograd.grad(got, inputs, upstream)
    exact = torch.autograd.grad(wanted, inputs, [d.to(x.dtype) for d, x in zip(upstream, wanted, strict=True)])
    for our_gradient, exact_gradient in zip(ours, exact, strict=True):
        assert_rounded(our_gradient, exact_gradient)


@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}, {"window_size": (9, 2)}], ids=str)
def test_gradients_come_from_out_and_lse(options, device, dtype):
    qkv = leaves(device, (2, 37, 4, 32), (2, 70, 2, 32), (2, 70, 2, 32), dtype=dtype)
    got = flash_attn_func(*qkv, return_attn_probs=True, **options)[:2]
    assert_same_gradients(got, flash_reference(*qkv, **options), qkv)


@pytest.mark.parametrize("needs", [(True, True, True), (False, True, False), (True, False, False)], ids=str)
def test_a_call_on_three_tensors_gives_the_gradients_that_are_needed_and_no_second_ones(needs, device):
    qkv = [
        x.detach().requires_grad_(need) for x, need in zip(leaves(device, *[(2, 3, 24, 16)] * 3), needs, strict=True)
    ]
    inputs = [x for x in qkv if x.requires_grad]
    assert_same_gradients([sdpa(*qkv, is_causal=True)], [pytorch(*(x.double() for x in qkv), is_causal=True)], inputs)
    first = torch.autograd.grad(sdpa(*qkv).sum(), inputs, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first[0].sum().backward()


def test_a_broadcast_bias_and_sinks_get_gradients(device):
    inputs = q, k, v, bias, sinks = leaves(device, *[(2, 3, 20, 8)] * 3, (3, 1, 20), (3,))
    scores = q.double() @ k.double().mT * 8**-0.5 + bias
    weights = torch.cat([scores, sinks.double().view(3, 1, 1).expand(2, 3, 20, 1)], -1).softmax(-1)[..., :-1]
    assert_same_gradients([flashcore.attention(q, k, v, mask=bias, sinks=sinks)], [weights @ v.double()], inputs)


def test_packed_tokens_outside_every_sequence_get_zeros(device):
    (qkv,) = leaves(device, (30, 3, 2, 16))
    starts = torch.tensor([0, 9, 9, 26], dtype=torch.int32, device=device)
    got = flashcore.flash_attn_varlen_qkvpacked_func(qkv, starts, 17, causal=True)[:26]
    wanted = torch.cat([flash_reference(*part.unbind(1), causal=True)[0] for part in qkv[:26].split([9, 17])])
    assert_same_gradients([got], [wanted], [qkv])


def test_merged_parts_have_the_gradients_of_the_whole(device):
    qkv = q, k, v = leaves(device, *[(1, 12, 2, 8)] * 3)
    parts = [
        flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)[:2] for keys in (slice(5), slice(5, 12))
    ]
    assert_same_gradients(flashcore.merge_attention(*parts[0], *parts[1]), flash_reference(*qkv), qkv)


def test_gradients_for_each_sample(device):
    def each(attend, x):
        return torch.vmap(torch.func.grad(lambda x: attend(x, x, x).square().sum()))(x)

    x = torch.randn(3, 1, 2, 6, 8, device=device)
    torch.testing.assert_close(each(sdpa, x), each(pytorch, x.double()).float())


def test_what_has_no_gradient_is_refused_in_the_backward_pass(device):
    q, slopes = leaves(device, (1, 5, 2, 8), (2,))
    with pytest.raises(NotImplementedError, match="^alibi_slopes"):
        flash_attn_func(q, q, q, alibi_slopes=slopes).sum().backward()
    (gradient,) = torch.autograd.grad(flash_attn_func(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()


def test_dropout_follows_the_generator_and_is_the_same_in_both_passes(device):
    qkv = q, k, v = leaves(device, *[(2, 2, 64, 64)] * 3)

    def attend(values):
        torch.manual_seed(5)
        return sdpa(q, k, values, dropout_p=0.25)

    is_kept = attend(torch.eye(64, device=device).expand_as(v)) != 0
    assert abs(is_kept.float().mean() - 0.75) < 0.02
    weights = (q.double() @ k.double().mT / 8).softmax(-1) * is_kept / 0.75
    assert_same_gradients([attend(v)], [weights @ v.double()], qkv)
    assert not attend(v).equal(sdpa(q, k, v, dropout_p=0.25))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
    ],
    ids=["checkpoint", "compile"],
)
def test_dropout_survives(wrap, device):
    (x,) = leaves(device, (1, 2, 30, 8))
    results = []
    for attend in (lambda x: sdpa(x, x, x, dropout_p=0.5), wrap(lambda x: sdpa(x, x, x, dropout_p=0.5))):
        torch.manual_seed(1)
        out = attend(x) + attend(x)
        results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    torch.testing.assert_close(*results)
