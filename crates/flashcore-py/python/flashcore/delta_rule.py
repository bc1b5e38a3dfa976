"""The gated delta rule, with the functions and signatures of Flash Linear Attention 0.6.

Each value head keeps a state `S` of key size × value size, in float32. For each token:

    S ← diag(exp g) S
    S ← S + β k (v − Sᵀk)ᵀ
    out = scale · Sᵀq

All four functions reach the same kernels, of which dispatch picks a chunked or a recurrent one by the sizes. So all
have gradients, and compile with `fullgraph=True`. `chunk_gated_delta_rule` describes the arguments that they share.
"""

from typing import Any

import torch
from torch import Tensor

from . import _delta
from ._operators import needs_gradient
from ._routing import FLOAT_TYPES, expect_tensors

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]

Results = tuple[Tensor, Tensor | None]

_POOL_KEYWORDS = ("ssm_state_indices", "num_accepted_tokens", "inplace_final_state")


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet, which has one decay for each token and head.

    Args:
        q, k: `[batch, tokens, key heads, key size]`, in float16, bfloat16 or float32. Sizes go up to 512.
        v: `[batch, tokens, value heads, value size]`. Each key head serves a run of the value heads.
        g: The logarithm of the decay, `[batch, tokens, value heads]`.
        beta: The strength of each update, of the same shape.
        scale: The factor of the output. The default is `1 / √(key size)`.
        initial_state: `[sequences, value heads, key size, value size]`. The default is zeros.
        output_final_state: Whether to return each sequence's last state.
        use_qk_l2norm_in_kernel: Whether to divide each row of `q` and `k` by `√(Σx² + 10⁻⁶)` first.
        use_beta_sigmoid_in_kernel: Whether `beta` holds logits. With `allow_neg_eigval` their sigmoid is doubled.
        state_v_first: Whether the last two axes of the states are swapped.
        cu_seqlens: The offsets of packed sequences, in a batch of 1. int32 spares a conversion.
        cu_seqlens_cpu, chunk_indices, disable_recompute, use_graph, max_num_seqs, chunk_size: Hints that change no
            result. FlashCore needs none, since it reads the offsets on the device and can always be captured.
        use_gate_in_kernel, A_log, dt_bias: With the first, the log decay is `-exp(A_log) * softplus(g + dt_bias)`.
        ssm_state_indices, num_accepted_tokens, inplace_final_state: As in vLLM. `initial_state` is then a pool of
            float32 states, which is updated in place and returned. There are no gradients.

    Returns:
        The output, of `v`'s shape and `q`'s type, and the final states in float32 or None.

    Raises:
        TypeError: A type is wrong, or a keyword is unknown.
        ValueError: A shape, a device, an offset or a slot is wrong. On a GPU the last two are raised later: see
            `flashcore.check_lengths`.
        NotImplementedError: For `cp_context` and `return_intermediate_states`.

    >>> k = torch.tensor([1.0, 0.0]).expand(1, 2, 1, 2)
    >>> v = torch.tensor([5.0, 7.0]).view(1, 2, 1, 1)
    >>> g, beta = torch.zeros(1, 2, 1), torch.ones(1, 2, 1)
    >>> out, state = flashcore.delta_rule.chunk_gated_delta_rule(k, k, v, g, beta, 1.0, output_final_state=True)
    >>> out.flatten(), state.flatten()
    (tensor([5., 7.]), tensor([7., 0.]))
    """
    _refuse_unserved(cp_context, return_intermediate_states)
    kwargs.pop("chunk_size", None)
    _expect_rank("g", g, 3)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if kwargs.pop("use_gate_in_kernel", False):
        g = _log_decay(g, a_log, dt_bias, None)
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    fields = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first)
    return _run(fields, output_final_state, kwargs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_gated_delta_rule`. Without `g` nothing decays, and without `beta` it is 1.

    `gk` is a further log decay for each column of the keys, as `chunk_kda` takes. `gv` raises NotImplementedError.
    """
    if gv is not None:
        raise NotImplementedError("gv: FlashCore does not serve a decay for each column of the values")
    if g is not None or use_gate_in_kernel:
        g = _expect_rank("g", g, 3)
        g = _log_decay(g, A_log, dt_bias, None) if use_gate_in_kernel else g
    if gk is not None:
        _expect_rank("gk", gk, 4)
        g = gk if g is None else g.float().unsqueeze(-1) + gk
    if g is None:
        g = _expect_rank("v", v, 4).new_zeros(v.shape[:3])
    if beta is None:
        beta = _expect_rank("v", v, 4).new_ones(v.shape[:3])
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    fields = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first)
    return _run(fields, output_final_state, kwargs)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention: as `chunk_gated_delta_rule`, with `g` of shape `[batch, tokens, value heads, key size]`.

    With `use_gate_in_kernel` and `lower_bound`, the log decay is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
    `safe_gate` promises mild decays, and changes no result: FlashCore's kernels take any.
    """
    _refuse_unserved(cp_context, return_intermediate_states)
    kwargs.pop("chunk_size", None)
    _expect_rank("g", g, 4)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if use_gate_in_kernel:
        if safe_gate and lower_bound is None:
            raise ValueError("lower_bound: expected one beside safe_gate and use_gate_in_kernel, got None")
        g = _log_decay(g, a_log, dt_bias, lower_bound)
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    fields = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first)
    return _run(fields, output_final_state, kwargs)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """As `chunk_kda`."""
    _expect_rank("g", g, 4)
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    fields = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first)
    return _run(fields, output_final_state, kwargs)


def _refuse_unserved(cp_context: Any, return_intermediate_states: bool) -> None:
    if cp_context is not None:
        raise NotImplementedError("cp_context: FlashCore does not serve the delta rule across devices")
    if return_intermediate_states:
        raise NotImplementedError("return_intermediate_states: FlashCore's kernels keep no state for each chunk")


def _expect_rank(name: str, tensor: Any, rank: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        expect_tensors(**{name: tensor})
    if tensor.dim() != rank:
        axes = ["batch", "tokens", "heads", "head size"][:rank]
        raise ValueError(f"{name}: expected [{', '.join(axes)}], got shape {list(tensor.shape)}")
    return tensor


def _log_decay(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    if a_log is None and g.dim() == 3:
        raise ValueError("A_log: expected one beside use_gate_in_kernel, got None")
    shape = g.shape[2:]
    for name, tensor, count in (("A_log", a_log, shape[0]), ("dt_bias", dt_bias, shape.numel())):
        if tensor is not None and tensor.numel() != count:
            raise ValueError(f"{name}: expected {count} elements, got shape {list(tensor.shape)}")
    logits = g.float() if dt_bias is None else g.float() + dt_bias.float().reshape(shape)
    rates = 1.0 if a_log is None else a_log.float().exp().reshape(-1, *[1] * (g.dim() - 3))
    if lower_bound is None:
        return -rates * torch.nn.functional.softplus(logits)
    return lower_bound * torch.sigmoid(rates * logits)


def _strength(beta: Tensor, has_logits: bool, is_doubled: bool) -> Tensor:
    _expect_rank("beta", beta, 3)
    if has_logits:
        beta = beta.float().sigmoid()
        return 2 * beta if is_doubled else beta
    if is_doubled:
        raise ValueError("allow_neg_eigval: expected use_beta_sigmoid_in_kernel beside it")
    return beta


def _run(fields: tuple[Any, ...], output_final_state: bool, keywords: dict[str, Any]) -> Results:
    """`fields` are those of `_delta.Arguments`, as the caller gave them."""
    q, k, v, g, beta, state, offsets, scale, l2_norm, value_first = fields
    dtype = _expect_rank("q", q, 4).dtype
    if _expect_rank("k", k, 4).dtype != dtype or _expect_rank("v", v, 4).dtype != dtype:
        q, k, v = _delta.in_one_type(q, k, _expect_rank("v", v, 4))
    if offsets is not None:
        offsets = _table("cu_seqlens", offsets)
    if state is not None and not isinstance(state, Tensor):
        expect_tensors(initial_state=state)
    value_first = keywords.pop("transpose_state_layout", False) or value_first
    settings = (None if scale is None else float(scale), bool(l2_norm), bool(value_first))

    if keywords and _names_pool(keywords):
        out = _run_in_pool(_delta.Arguments(q, k, v, g, beta, state, offsets, *settings), keywords)
    else:
        if state is not None and state.dtype != torch.float32 and state.dtype in FLOAT_TYPES:
            state = state.float()
        out, state = _delta.run(q, k, v, g, beta, state, offsets, *settings, bool(output_final_state))
        state = state if output_final_state else None
    return (out if out.dtype == dtype else out.to(dtype)), state


def _table(name: str, table: Any) -> Tensor:
    expect_tensors(**{name: table})
    return _delta.as_int32(table)


def _names_pool(keywords: dict[str, Any]) -> bool:
    for name in keywords:
        if name not in _POOL_KEYWORDS:
            raise TypeError(f"{name}: FlashCore's delta rule has no such keyword")
    return any(value is not None and value is not False for value in keywords.values())


def _run_in_pool(arguments: _delta.Arguments, keywords: dict[str, Any]) -> Tensor:
    indices, counts, is_in_place = (keywords.get(name) for name in _POOL_KEYWORDS)
    pool = arguments.initial_state
    if pool is None:
        raise ValueError("initial_state: expected a pool of states to update in place, got None")
    if is_in_place is not None and not is_in_place:
        raise NotImplementedError("inplace_final_state: FlashCore updates a pool in place only")
    if needs_gradient(*arguments[:6]):
        raise NotImplementedError("ssm_state_indices: a pool has no gradients; call it under torch.no_grad()")
    if indices is None:
        indices = torch.arange(len(pool), dtype=torch.int32, device=pool.device)
    counts = None if counts is None else _table("num_accepted_tokens", counts)
    return _delta.run_in_pool(arguments, _table("ssm_state_indices", indices), counts)
