"""`FlopCounterMode` counts FlashCore's operators as it counts the plain products that they stand for."""

import subprocess
import sys

import flashcore
import pytest
import torch
from flashcore import _flops
from torch.utils.flop_counter import FlopCounterMode


def count(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def test_every_operator_has_a_formula():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("flashcore::")}
    assert names == set(_flops.FORMULAS)


def test_attention_in_both_passes():
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8)])
    pairs = 2 * 4 * 5 * 7
    forward, backward = 2 * pairs * (16 + 8), 2 * pairs * (3 * 16 + 2 * 8)
    assert count(lambda: flashcore.scaled_dot_product_attention(q, k, v, enable_gqa=True)) == forward
    assert count(lambda: flashcore.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)))) == forward
    assert count(lambda: flashcore.attention(q, k, v).sum().backward()) == forward + backward
    with flashcore.install():
        attend = torch.nn.functional.scaled_dot_product_attention
        assert count(lambda: attend(q, k, v, enable_gqa=True).sum().backward()) == forward + backward


def test_packed_paged_and_selected_keys():
    x, starts = torch.randn(12, 2, 8), torch.tensor([0, 6, 12], dtype=torch.int32)
    each_key = 4 * 12 * 2 * 8
    assert count(lambda: flashcore.varlen_attn(x, x, x, starts, starts, 6, 6)) == each_key * 6
    q, cache, table = x.view(2, 6, 2, 8), torch.randn(4, 5, 2, 8), torch.tensor([[0, 1], [2, 3]], dtype=torch.int32)
    options = {"cache_seqlens": 4, "block_table": table}
    assert count(lambda: flashcore.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, **options)) == each_key * 10
    picks = torch.arange(3, dtype=torch.int32).expand(2, 6, 3)
    assert count(lambda: flashcore.attention(q, q, q, layout="bshd", key_indices=picks)) == each_key * 3


def test_products():
    a, b = torch.randn(10, 16, requires_grad=True), torch.randn(3, 16, 8, requires_grad=True)
    offs = torch.tensor([2, 2, 10], dtype=torch.int32)
    assert count(lambda: flashcore.grouped_mm(a, b, offs=offs).sum().backward()) == 3 * 2 * 10 * 16 * 8
    layer = flashcore.BlockSparseLinear.from_dense(torch.randn(32, 16), None, block=(8, 8), density=0.5)
    assert count(lambda: layer(a).sum().backward()) == 3 * 2 * 10 * 32 * 16 // 2


@pytest.mark.full
@pytest.mark.parametrize("order", ["flashcore, torch.utils.flop_counter", "torch.utils.flop_counter, flashcore"])
def test_either_may_be_imported_first(order):
    program = f"import {order}; assert torch.ops.flashcore.attention in torch.utils.flop_counter.flop_registry"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
