"""`flashcore.attention`, and the blocks that choose and explain kernels."""

import doctest
import os
import subprocess
import sys

import flashcore
import pytest
import torch
from reference import assert_rounded

X = torch.ones(1, 2, 4, 8)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_block_masks_sinks_and_lengths_intersect(layout, device):
    q, k, v = torch.randn(3, 2, 2, 12, 8, device=device)
    blocks, sinks = torch.rand(2, 3, 4, device=device) < 0.7, torch.randn(2, device=device)
    q_lens, kv_starts, kv_lens = torch.tensor([[12, 7], [2, 0], [12, 9]], dtype=torch.int32, device=device)
    out, lse = flashcore.attention(
        *(x if layout == "bhsd" else x.transpose(1, 2) for x in (q, k, v)),
        layout=layout,
        window=(5, 1),
        align="top-left",
        block_mask=blocks,
        block_size=(4, 3),
        sinks=sinks,
        q_lens=q_lens,
        kv_starts=kv_starts,
        kv_lens=kv_lens,
        return_lse=True,
    )
    places = torch.arange(12, device=device)
    seen = blocks.repeat_interleave(4, 1).repeat_interleave(3, 2).tril(1).triu(-5)
    seen = seen & (places >= kv_starts.view(2, 1, 1, 1)) & (places < kv_lens.view(2, 1, 1, 1))
    scores = (q.double() @ k.double().mT / 8**0.5).masked_fill(~seen, -torch.inf)
    scores = torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 12, 1)], -1)
    wanted, wanted_lse = scores.softmax(-1)[..., :-1] @ v.double(), scores.logsumexp(-1)
    wanted[1, :, 7:], wanted_lse[1, :, 7:] = 0, -torch.inf
    assert_rounded(out if layout == "bhsd" else out.transpose(1, 2), wanted)
    assert_rounded(lse, wanted_lse)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "sbhd"}, "^layout"),
        ({"align": "left"}, "^align"),
        ({"q": X[:, :, :1], "causal": True}, "^align"),
        ({"block_mask": X.bool()}, "^block_size"),
        ({"block_mask": X.bool(), "block_size": (2, 2)}, "^block_mask: expected a shape"),
        ({"window": (1,)}, "^window"),
        ({"kernel": "fastest"}, "^kernel: expected one that serves .*portable"),
    ],
)
def test_mistakes_name_the_argument(change, message):
    with pytest.raises(ValueError, match=message):
        flashcore.attention(**{"q": X, "k": X, "v": X} | change)


def test_batch_invariance_reaches_every_form(device):
    q, k = torch.randn(9, 1, 1, 32, device=device), torch.randn(9, 9000, 1, 32, device=device)

    def in_a_block(q, k):
        with flashcore.batch_invariant():
            return flashcore.scaled_dot_product_attention(q, k.transpose(1, 2), k.transpose(1, 2))

    invariant = flashcore.attention(q, k, k, layout="bshd", batch_invariant=True)
    assert in_a_block(q[:1], k[:1]).equal(invariant[:1])
    assert flashcore.flash_attn_with_kvcache(q[:1], k[:1], k[:1], num_splits=1).equal(invariant[:1])


def test_a_block_explains_each_kind_of_call_once_and_only_inside():
    with flashcore.explain() as lines, flashcore.warm_up() as warmed:
        for kernel in (None, None, "portable"):
            flashcore.attention(X, X, X, kernel=kernel)
    flashcore.flash_attn_func(X, X, X[..., :4])
    assert lines == warmed and len(lines) == 2
    assert lines[0].startswith("q [1, 2, 4, 8], k [1, 2, 4, 8]: ")
    assert "portable on cpu" in lines[1] and "asked for by name" in lines[1]


PUBLIC = [getattr(flashcore, name) for name in flashcore.__all__]


@pytest.mark.parametrize("item", [item for item in PUBLIC if ">>>" in (item.__doc__ or "")], ids=lambda x: x.__name__)
def test_the_examples_in_docstrings_run(item):
    examples = doctest.DocTestFinder().find(item, extraglobs={"flashcore": flashcore, "torch": torch})
    results = [doctest.DocTestRunner().run(example) for example in examples]
    assert any(result.attempted for result in results) and not any(result.failed for result in results)


def test_a_tuning_is_saved_and_used(tmp_path):
    table = tmp_path / "tunings.tsv"
    code = """
import flashcore, torch
x = torch.randn(1, 2, 40, 16)
for block in flashcore.explain(), flashcore.tune(0.05), flashcore.explain():
    with block as lines:
        flashcore.scaled_dot_product_attention(x, x, x)
    print("it was measured" in lines[0])
"""
    assert python(code, FLASHCORE_TUNING=str(table)).split() == ["False", "True", "True"]
    assert table.read_text().count("attention f32") == 1
    with pytest.raises(ValueError, match="^seconds"):
        flashcore.tune(float("nan"))


def test_an_untested_pytorch_is_not_asked_for_its_private_names():
    code = """
import torch
torch.__version__ = "2.99.0"
tracing = torch._C._is_tracing
del torch._C._is_tracing
import flashcore
torch._C._is_tracing = tracing
x = torch.ones(1, 1, 2, 8)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    out = flashcore.scaled_dot_product_attention(x, x, x)
print(out.equal(x), "flashcore::attention" in [event.name for event in profile.events()])
"""
    assert python(code).split() == ["True", "True"]
