import flashcore
import pytest
import torch


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def compile_whole(request):
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend=request.param, fullgraph=True, **options)


def test_one_graph_serves_every_length(compile_whole, device):
    def attend(q, k, mask):
        first = flashcore.scaled_dot_product_attention(
            q.transpose(1, 2), *[k.transpose(1, 2)] * 2, mask, enable_gqa=True
        )
        out, lse, _ = flashcore.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
        return flashcore.merge_attention(first.transpose(1, 2), lse, out, lse + 1)

    compiled = compile_whole(attend, dynamic=True)
    for length, stance in ((9, "default"), (21, "fail_on_recompile")):
        q, k = torch.randn(3, length, 4, 16, device=device), torch.randn(3, length + 2, 2, 16, device=device)
        mask = torch.rand(length, length + 2, device=device) > 0.3
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(q, k, mask), attend(q, k, mask))


def test_packed_attention_and_a_written_cache(compile_whole, device):
    def decode(x, k_cache, v_cache, lengths, starts):
        packed = flashcore.flash_attn_varlen_func(x[:, 0], x[:, 0], x[:, 0], starts, starts, 2, 2)
        return packed, flashcore.flash_attn_with_kvcache(x, k_cache, v_cache, x, -x, cache_seqlens=lengths)

    x, caches = torch.randn(2, 1, 2, 8, device=device), [torch.randn(2, 6, 2, 8, device=device) for _ in "kv"]
    copies = [cache.clone() for cache in caches]
    tables = torch.tensor([[3, 1], [0, 2]], dtype=torch.int32, device=device).unbind()
    torch.testing.assert_close(compile_whole(decode)(x, *caches, *tables), decode(x, *copies, *tables))
    torch.testing.assert_close(caches, copies)


def test_other_forms_are_one_graph(compile_whole, device):
    def attend(qkv, starts, used):
        q, k, v = qkv.unbind(1)
        return (
            flashcore.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, causal=True),
            flashcore.flash_attn_3.flash_attn_varlen_func(q, k, v, starts, starts, 5, 5, used, used, attention_chunk=2),
            flashcore.varlen_attn(q, k, v, starts, starts, 5, 5, window_size=(-1, 0)),
            flashcore.attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, sinks=q[0, :, 0], return_lse=True),
        )

    tables = [torch.tensor(values, dtype=torch.int32, device=device) for values in ([0, 3, 8], [2, 4])]
    qkv = torch.randn(8, 3, 2, 8, device=device)
    torch.testing.assert_close(compile_whole(attend)(qkv, *tables), attend(qkv, *tables))


def test_jagged_tensors_are_one_graph(compile_whole, device):
    def attend(x):
        heads_first = x.transpose(1, 2)
        return x + flashcore.scaled_dot_product_attention(*[heads_first] * 3, is_causal=True).transpose(1, 2)

    x = torch.nested.nested_tensor([torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=torch.jagged, device=device)
    torch.testing.assert_close(compile_whole(attend)(x).values(), attend(x).values())


def test_a_layer_trains(compile_whole, device):
    weight, x = torch.randn(20, 24, device=device), torch.randn(5, 24, device=device, requires_grad=True)
    layer = flashcore.BlockSparseLinear.from_dense(weight, weight[:, 0], block=(8, 8), density=0.5)
    losses = [form(x).square().sum() for form in (layer, compile_whole(layer))]
    torch.testing.assert_close(*[torch.autograd.grad(loss, [x, *layer.parameters()]) for loss in losses])


def test_gradients_of_attention_compile(compile_whole, device):
    q = torch.randn(1, 5, 2, 8, device=device, requires_grad=True)

    def loss(q):
        return flashcore.flash_attn_func(q, q, q, causal=True).square().sum()

    torch.testing.assert_close(*[torch.autograd.grad(form(q), q) for form in (loss, compile_whole(loss))])


def test_a_product_with_a_sparse_tensor_runs_between_graphs(device):
    sparse, x = torch.eye(8, device=device).to_sparse_bsr((2, 4)), torch.randn(8, 3, device=device)
    assert torch.compile(lambda x: flashcore.bsr_matmul(sparse, -x) * 2, backend="aot_eager")(x).equal(-2 * x)


def test_operators_keep_their_schemas(device):
    x = torch.randn(2, 4, 3, 8, device=device).transpose(1, 2)
    lse, lengths = torch.randn(2, 4, 3, device=device), torch.full((2,), 3, dtype=torch.int32, device=device)
    sparse = torch.eye(8, device=device).to_sparse_bsr((2, 4))
    values, dense = sparse.values().clone().requires_grad_(), x[0, 0].clone().requires_grad_()
    indices = (sparse.crow_indices(), sparse.col_indices())
    for name, arguments in {
        "attention": ([x.clone().requires_grad_(), x, x, lengths], "q k v kv_lens", False, True, None, -1, 0),
        "append": (x.clone(), x.clone(), x, x, lengths, None),
        "merge": (x, lse, x, lse),
        "bsr_matmul": (values, dense, None, *indices, 8, 8, False, True),
        "sampled_matmul": (x[0, 0].T, x[0, 1], *indices, [2, 4]),
        "grouped_mm": (dense, x[:, 0].mT, lengths, None, None, "", False, torch.float32),
    }.items():
        report = torch.library.opcheck(getattr(torch.ops.flashcore, name).default, arguments)
        assert set(report.values()) == {"SUCCESS"}
