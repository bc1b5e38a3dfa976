import pytest
import torch
import torch.nn.functional as F
import transformers
from flashcore import check_lengths, grouped_mm, register_with_transformers
from reference import assert_rounded
from torch.testing import assert_close

SIZES = [5, 0, 70, 1]
TOKENS = sum(SIZES)


def ends(device):
    return torch.tensor(SIZES, device=device).cumsum(0).int()


def by_rows(a, b):
    return torch.cat([rows @ matrix for rows, matrix in zip(a[:TOKENS].split(SIZES), b, strict=True)])


FORMS = {
    "rows": ((TOKENS, 24), (4, 24, 40), by_rows),
    "inner": (
        (24, TOKENS),
        (TOKENS, 40),
        lambda a, b: torch.stack([*map(torch.mm, a.split(SIZES, 1), b.split(SIZES))]),
    ),
    "columns": ((4, 24, 40), (40, TOKENS), lambda a, b: by_rows(b.T, a.mT).T),
    "batches": ((4, 9, 24), (4, 24, 40), torch.bmm),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("by_column", [False, True])
def test_pytorchs_four_forms_and_their_gradients(form, by_column, device, dtype):
    *shapes, exact = FORMS[form]
    a, b = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    inputs = [x.requires_grad_() for x in (a, b.mT.contiguous().mT if by_column else b)]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out, wanted = grouped_mm(*inputs, offs=None if form == "batches" else ends(device)), exact(*wide)
    assert_rounded(out, wanted)
    upstream = torch.randn_like(out)
    gradients = torch.autograd.grad(out, inputs, upstream), torch.autograd.grad(wanted, wide, upstream.double())
    for got, exact_gradient in zip(*gradients, strict=True):
        assert_rounded(got, exact_gradient)


@pytest.mark.parametrize("gated", [False, True])
def test_what_is_fused_and_its_gradients_of_two_orders(gated, device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 24), (4, 24, 40), (4, 40))]
    x, experts, bias = inputs
    rows = torch.cat([torch.randint(9, (TOKENS,)), torch.tensor([-5, 99])]).to(device)

    def ours():
        return grouped_mm(x, experts, offs=ends(device), bias=bias, gather=rows, activation="silu", gated=gated)

    sums = by_rows(x[rows[:TOKENS]], experts) + bias.repeat_interleave(torch.tensor(SIZES, device=device), 0)
    wanted = F.pad(F.silu(sums[:, :20]) * sums[:, 20:] if gated else F.silu(sums), (0, 0, 0, 2))
    with torch.no_grad():
        assert_close(ours(), wanted, rtol=1e-4, atol=1e-4)

    def derivatives(out):
        first = torch.autograd.grad(out.sum(), inputs, create_graph=True)
        return [*first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)]

    for got, exact in zip(derivatives(ours()), derivatives(wanted), strict=True):
        assert_close(got, exact, rtol=0, atol=1e-5 * exact.abs().max().item())


def test_it_compiles_whole_and_follows_autocast(device):
    a, b = torch.randn(TOKENS, 24, device=device), torch.randn(4, 24, 40, device=device, requires_grad=True)
    compiled = torch.compile(grouped_mm, backend="aot_eager", fullgraph=True)
    out = compiled(a, b, offs=ends(device), activation="relu")
    assert_close(*(torch.autograd.grad(y.sum(), b) for y in (out, by_rows(a, b).relu())), rtol=1e-4, atol=1e-4)
    with torch.autocast(device, torch.bfloat16):
        assert_rounded(grouped_mm(a, b, offs=ends(device)), by_rows(a.bfloat16().double(), b.bfloat16().double()))


A, B = torch.ones(4, 8), torch.ones(2, 8, 3)
OFFS = torch.tensor([1, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"offs": None}, ValueError, "offs: expected the ends"),
        ({"offs": OFFS.flip(0)}, ValueError, "offs: expected ends of groups that do not decrease"),
        ({"offs": OFFS.long() + 2**32}, ValueError, "offs: expected ends"),
        ({"offs": OFFS.float()}, TypeError, "offs: expected type i32"),
        ({"offs": OFFS[:1]}, ValueError, "mat_b: expected shape"),
        ({"mat_b": B.half()}, TypeError, "mat_b: expected type f32"),
        ({"mat_b": B[:, :7]}, ValueError, "mat_b: expected 8 rows"),
        ({"mat_a": A[0]}, ValueError, "2 or 3 axes"),
        ({"gather": torch.tensor([0, 1, 2, 4])}, ValueError, "gather: expected indices of rows"),
        ({"gated": True}, ValueError, "even number"),
        ({"mat_b": B[0], "bias": A}, ValueError, "they need mat_a"),
    ],
)
def test_mistakes_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        grouped_mm(**{"mat_a": A, "mat_b": B, "offs": OFFS} | arguments)
        check_lengths()


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_models_experts_match_its_own_loop(kind):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"num_local_experts": 6, "num_experts_per_tok": 2, "pad_token_id": 0}
    tokens, results = torch.randint(50, (2, 9)), []
    for name in (register_with_transformers(), "eager"):
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=name).eval()
        for key, parameter in model.named_parameters():
            if key.endswith("proj_bias"):
                torch.nn.init.normal_(parameter)
        model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():
            results.append([model(tokens).logits, *(parameter.grad for parameter in model.parameters())])
    assert_close(*results, rtol=1e-4, atol=1e-4)
