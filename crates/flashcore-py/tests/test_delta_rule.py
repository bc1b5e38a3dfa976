"""`flashcore.delta_rule` against the recurrence in float64, and against what Flash Linear Attention's keywords mean."""

import inspect

import flashcore
import pytest
import torch
import torch.nn.functional as F
from flashcore import delta_rule
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

# The largest error, as a share of the largest expected value.
BOUNDS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
FUNCTIONS = [getattr(delta_rule, name) for name in delta_rule.__all__]
CHUNKED = [delta_rule.chunk_gated_delta_rule, delta_rule.chunk_kda]
# Those of Flash Linear Attention 0.6, after `q, k, v`.
PARAMETERS = {
    "chunk_gated_delta_rule": "g beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
    "use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu chunk_indices cp_context "
    "return_intermediate_states disable_recompute use_graph max_num_seqs kwargs",
    "fused_recurrent_gated_delta_rule": "g gk gv beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
    "use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens kwargs",
    "chunk_kda": "g beta scale initial_state output_final_state use_qk_l2norm_in_kernel use_gate_in_kernel "
    "use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound disable_recompute return_intermediate_states "
    "state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph max_num_seqs kwargs",
    "fused_recurrent_kda": "g beta A_log dt_bias scale initial_state output_final_state use_qk_l2norm_in_kernel "
    "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval lower_bound state_v_first cu_seqlens kwargs",
}


def recurrence(q, k, v, g, beta, state):
    q, k, v, g, beta, state = (x.cpu().double() for x in (q, k, v, g, beta, state))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).unsqueeze(-2) for x in (q, k))
    decays = g.exp().reshape(*g.shape[:3], -1, 1)
    rows = []
    for t in range(v.shape[1]):
        state = decays[:, t] * state
        state = state + beta[:, t, :, None, None] * k[:, t].mT * (v[:, t].unsqueeze(-2) - k[:, t] @ state)
        rows.append((q[:, t] @ state).squeeze(-2) / q.shape[-1] ** 0.5)
    return torch.stack(rows, 1), state


def draw(function, device="cpu", dtype=torch.float32, batch=2, tokens=37):
    """Four value heads share two key heads."""
    q, k = torch.randn(2, batch, tokens, 2, 32).to(dtype)
    g = -torch.rand(batch, tokens, 4, *[32] * ("kda" in function.__name__))
    v, beta = torch.randn(batch, tokens, 4, 48).to(dtype), torch.rand(batch, tokens, 4).to(dtype)
    return [x.to(device) for x in (q, k, v, g, beta, torch.randn(batch, 4, 32, 48))]


def call(function, q, k, v, g, beta, state, **options):
    usual = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return function(q, k, v, g=g, beta=beta, initial_state=state, **usual | options)


def assert_near(got, expected, dtype=torch.float32):
    for x, y in zip(got, expected, strict=True):
        x, y = x.cpu().double(), y.cpu().double()
        torch.testing.assert_close(x, y, rtol=0, atol=BOUNDS[dtype] * y.abs().max().item())


def assert_same_with_gradients(got, expected, inputs, dtype=torch.float32):
    assert_near(got, expected, dtype)
    upstream = [torch.randn_like(x) for x in got]
    wanted = torch.autograd.grad(expected, inputs, [x.to(y) for x, y in zip(upstream, expected, strict=True)])
    assert_near(torch.autograd.grad(got, inputs, upstream), wanted, dtype)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_signature(function):
    assert list(inspect.signature(function).parameters) == ["q", "k", "v", *PARAMETERS[function.__name__].split()]


@pytest.mark.parametrize(("function", "tokens"), list(zip(FUNCTIONS, [70, 37, 1, 3], strict=True)))
def test_both_passes(function, tokens, device, dtype):
    inputs = [x.requires_grad_() for x in draw(function, device, dtype, tokens=tokens)]
    out, state = call(function, *inputs)
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    assert_same_with_gradients((out, state), recurrence(*inputs), inputs, dtype)


def test_either_result_alone_has_gradients(device):
    inputs = [x.requires_grad_() for x in draw(CHUNKED[0], device)]
    out, no_state = call(CHUNKED[0], *inputs, output_final_state=False)
    assert no_state is None
    for got, expected in zip((out, call(CHUNKED[0], *inputs)[1]), recurrence(*inputs), strict=True):
        wanted = torch.autograd.grad(expected.sum(), inputs[1:], retain_graph=True)
        assert_near(torch.autograd.grad(got.sum(), inputs[1:]), wanted)


def test_inputs_from_a_convolution_and_states_with_values_first(device):
    *tokens, state = draw(CHUNKED[1], device)
    across = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in tokens]
    out, final = call(CHUNKED[1], *across, state.mT, state_v_first=True)
    assert_near((out, final.mT), recurrence(*tokens, state))


def test_mixed_types_and_no_tokens(device):
    q, k, v, g, beta, state = draw(CHUNKED[0], device, torch.bfloat16)
    out, final = call(CHUNKED[0], q, k.float(), v, g, beta, state.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_near((out, final), recurrence(q, k, v, g, beta, state.bfloat16()), torch.bfloat16)
    out, final = call(CHUNKED[0], *(x[:, :0] for x in (q, k, v, g, beta)), state)
    assert out.shape == (2, 0, 4, 48) and final.equal(state)


def test_a_token_never_reaches_earlier_outputs():
    inputs = draw(CHUNKED[0])
    expected = call(CHUNKED[0], *inputs)[0]
    for x in inputs[:5]:
        x[:, 21] = torch.nan
    out = call(CHUNKED[0], *inputs)[0]
    assert out[:, :21].equal(expected[:, :21]) and out[:, 21:].isnan().all()


@pytest.mark.parametrize("function", CHUNKED)
def test_packed_sequences(function, device):
    *tokens, _ = draw(function, device, batch=1)
    inputs = [x.requires_grad_() for x in (*tokens, torch.randn(3, 4, 32, 48, device=device))]
    got = call(function, *inputs, cu_seqlens=torch.tensor([0, 20, 20, 35], device=device))
    first, last = (
        recurrence(*(x[:, a:b] for x in tokens), inputs[5][n, None]) for n, a, b in [(0, 0, 20), (2, 20, 35)]
    )
    out = F.pad(torch.cat([first[0], last[0]], 1), (0, 0, 0, 0, 0, 2))
    assert_same_with_gradients(got, (out, torch.cat([first[1], inputs[5][1, None].cpu(), last[1]])), inputs)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gates_in_the_kernel(function):
    q, k, v, g, beta, state = draw(function, tokens=5)
    a_log, bias = torch.randn(4, requires_grad=True), torch.randn(g[0, 0].numel(), requires_grad=True)
    rates, logits = a_log.exp().view(4, *[1] * (g.dim() - 3)), g + bias.view(g.shape[2:])
    options = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": bias}
    options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    if g.dim() == 4:
        bounded = recurrence(q, k, v, -5 * (rates * logits).sigmoid(), 2 * beta.sigmoid(), state)
        assert_near(call(function, q, k, v, g, beta, state, lower_bound=-5, **options), bounded)
    expected = recurrence(q, k, v, -rates * F.softplus(logits), 2 * beta.sigmoid(), state)
    assert_same_with_gradients(call(function, q, k, v, g, beta, state, **options), expected, [a_log, bias])


def test_optional_gates():
    function = delta_rule.fused_recurrent_gated_delta_rule
    q, k, v, gk, beta, state = draw(delta_rule.chunk_kda, tokens=5)
    assert_near(call(function, q, k, v, None, None, state), recurrence(q, k, v, 0 * gk, beta**0, state))
    assert_near(
        call(function, q, k, v, -beta, beta, state, gk=gk), recurrence(q, k, v, gk - beta[..., None], beta, state)
    )


def test_a_pool_is_updated_in_place(device):
    function = delta_rule.fused_recurrent_gated_delta_rule
    *tokens, _ = draw(function, device, batch=3, tokens=2)
    before = torch.randn(5, 4, 32, 48, device=device)
    pool = before.clone()
    out, returned = call(function, *tokens, pool, ssm_state_indices=torch.tensor([3, -1, 0], device=device))
    assert returned is pool and pool[[1, 2, 4]].equal(before[[1, 2, 4]]) and not out[1].any()
    assert_near((out[::2], pool[[3, 0]]), recurrence(*(x[::2] for x in tokens), before[[3, 0]]))


def test_drafts_leave_a_state_for_each_token(device):
    *tokens, _ = draw(delta_rule.fused_recurrent_kda, device, batch=1, tokens=3)
    before = torch.randn(4, 4, 32, 48, device=device)
    pool, slots = before.clone(), [2, 0, 3]
    tables = {"ssm_state_indices": torch.tensor([slots]), "num_accepted_tokens": torch.tensor([2])}
    call(delta_rule.fused_recurrent_kda, *tokens, pool, **{name: x.to(device) for name, x in tables.items()})
    for count, slot in enumerate(slots, 1):
        assert_near(pool[slot, None], recurrence(*(x[:, :count] for x in tokens), before[0, None])[1])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"head_first": True}, TypeError, "head_first"),
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"return_intermediate_states": True}, NotImplementedError, "return_intermediate_states"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ({"use_gate_in_kernel": True}, ValueError, "A_log"),
        ({"scale": torch.inf}, ValueError, "scale"),
        ({"state_v_first": True}, ValueError, "initial_state"),
        ({"cu_seqlens": [0, 37]}, TypeError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 38])}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 2**32 + 5])}, ValueError, "cu_seqlens"),
        ({"ssm_state_indices": torch.tensor([1])}, ValueError, "ssm_state_indices"),
        ({"ssm_state_indices": torch.tensor([0]), "inplace_final_state": False}, NotImplementedError, "inplace"),
        ({"num_accepted_tokens": torch.tensor([1])}, ValueError, "num_accepted_tokens"),
    ],
)
def test_refusals_name_their_cause(options, error, cause):
    with pytest.raises(error, match=f"^{cause}"):
        call(CHUNKED[0], *draw(CHUNKED[0], batch=1), **options)


@pytest.mark.parametrize(("place", "name"), list(enumerate(["q", "k", "v", "g", "beta", "initial_state"])))
def test_a_wrong_tensor_is_named(place, name):
    for spoil, error in [(lambda x: x[0], ValueError), (lambda x: x.tolist(), TypeError)]:
        inputs = draw(CHUNKED[0], tokens=2)
        inputs[place] = spoil(inputs[place])
        with pytest.raises(error, match=f"^{name}:"):
            call(CHUNKED[0], *inputs)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_compiles_whole(function):
    inputs = [x.requires_grad_() for x in draw(function, batch=1, tokens=20)]
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=function in CHUNKED)
    got = compiled(function, *inputs, cu_seqlens=torch.tensor([0, 20]))
    assert_same_with_gradients(got, recurrence(*inputs), inputs)


def test_a_pool_compiles_whole():
    *tokens, before = draw(CHUNKED[0], tokens=1)
    pool = before.clone()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    out, _ = compiled(CHUNKED[0], *tokens, pool, ssm_state_indices=torch.tensor([1, 0]))
    assert_near((out, pool.flip(0)), recurrence(*tokens, before.flip(0)))


def test_it_is_explained_and_counted():
    inputs = [x.requires_grad_() for x in draw(CHUNKED[0])]
    with flashcore.explain() as lines, FlopCounterMode(display=False) as counter:
        call(CHUNKED[0], *inputs)[0].sum().backward()
    assert len(lines) == 1 and "delta_chunked" in lines[0]
    assert counter.get_total_flops() == 3 * 6 * inputs[2].numel() * 32


def test_checkpointing_and_function_transforms():
    q, *rest = draw(CHUNKED[0], tokens=5)

    def loss(q):
        return call(CHUNKED[0], q, *rest)[0].square().sum()

    (expected,) = torch.autograd.grad(loss(q.requires_grad_()), q)
    assert torch.autograd.grad(checkpoint(loss, q, use_reentrant=False), q)[0].equal(expected)
    assert torch.func.grad(loss)(q.detach()).equal(expected)
    torch.testing.assert_close(torch.vmap(loss)(torch.stack([q, -q])), loss(q).expand(2))
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(loss(q), q, create_graph=True)[0].sum().backward()
