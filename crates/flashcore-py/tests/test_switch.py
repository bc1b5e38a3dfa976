"""With the switch on, code that never names FlashCore reaches its kernels, and cannot tell."""

import itertools
import os
import random
import subprocess
import sys
import threading

import flashcore
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LEFT = "left to PyTorch"


def switched(run):
    torch.manual_seed(1)
    with flashcore.install(), flashcore.explain() as lines:
        return run(), lines


def assert_served(run, tolerance=1e-4):
    stock = run()
    got, lines = switched(run)
    assert_close(got, stock, rtol=tolerance, atol=tolerance)
    assert lines and LEFT not in "".join(lines), lines
    return got, stock


def assert_left(run, reason):
    torch.manual_seed(1)
    stock = run()
    got, lines = switched(run)
    assert_close(got, stock, rtol=0, atol=0, equal_nan=True)
    assert lines and all(LEFT in line and reason in line for line in lines), lines


def is_on():
    with flashcore.explain() as lines:
        sdpa(*[torch.ones(1, 1, 2, 8)] * 3)
    return bool(lines)


def random_tensor(generator, shape):
    order = list(range(len(shape)))
    if generator.random() < 0.5:
        last = len(order) - (generator.random() < 0.8)
        order[:last] = generator.sample(order[:last], last)
    return torch.randn([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def random_call(generator):
    def size():
        return generator.choice([0] + [1] * 4 + [2, 3, 8] * 8)

    def broadcast(shape):
        return [1 if generator.random() < 0.1 else length for length in shape[generator.random() < 0.1 :]]

    leading = [size() for _ in range(generator.choice([0, 1, 2, 2, 2, 2, 3]))]
    # With no heads, PyTorch 2.10 divides by zero.
    leading[-1:] = [max(heads, 1) for heads in leading[-1:]]
    queries, keys, width = size(), size(), size()
    options = {"scale": generator.choice([None, None, 0.3, 0.0, -1.0])}
    kv_leading = list(leading)
    if leading and generator.random() < 0.3:
        options["enable_gqa"] = True
        leading[-1] *= 2
    shapes = [[*broadcast(leading), queries, width], [*broadcast(kv_leading), keys, width]]
    shapes.append([*broadcast(kv_leading), keys, generator.choice([width, width, size()])])
    tensors = [random_tensor(generator, shape) for shape in shapes]
    if generator.random() < 0.5:
        mask = random_tensor(generator, broadcast([*leading, queries, keys]))
        tensors.append(mask > -0.5 if generator.random() < 0.5 else mask)
    else:
        options["is_causal"] = generator.random() < 0.4 and options["scale"] not in (0.0, -1.0)
    return tensors, options


def walked_strides(tensor):
    return [stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if length > 1]


@pytest.mark.parametrize("gradients", [False, True])
def test_random_shapes_have_pytorchs_values_and_strides(gradients):
    generator = random.Random(0)
    served = 0
    for _ in range(600):
        tensors, options = random_call(generator)
        inputs = [x.requires_grad_() for x in tensors if gradients and x.is_floating_point()]

        def run(tensors=tensors, options=options, inputs=inputs):
            out = sdpa(*tensors, **options)
            if not out.requires_grad:
                return (out,)
            return out, *torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)

        try:
            stock = run()
        except (RuntimeError, IndexError):
            continue
        got, lines = switched(run)
        case = f"{[(list(x.shape), x.stride()) for x in tensors]} {options}"
        assert_close(got, stock, rtol=2e-4, atol=2e-4, msg=lambda text, case=case: f"{case}: {text}")
        assert got[0].numel() == 0 or walked_strides(got[0]) == walked_strides(stock[0]), case
        served += LEFT not in lines[0]
    assert served > 400


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_type_in_every_mode_of_autograd(mode, dtype, device):
    with mode():
        q, k, v = (torch.randn(2, heads, 19, 16).to(device, dtype) for heads in (4, 2, 2))
        assert_served(lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True), 8 * torch.finfo(dtype).eps)


def test_autocast_with_gradients(device):
    q, k, mask = (torch.randn(1, 2, 16, 16).to(device).requires_grad_() for _ in range(3))

    def run():
        with torch.autocast(device, torch.bfloat16):
            out = sdpa(q, k, k.bfloat16(), mask)
        return out, *torch.autograd.grad(out.sum(), (q, k, mask))

    assert_served(run, 0.05)


def test_a_causal_bias_and_checkpointing(device):
    q, k = (torch.randn(1, 2, length, 8).to(device).requires_grad_() for length in (5, 9))

    def run():
        out = torch.utils.checkpoint.checkpoint(sdpa, q, k, k, use_reentrant=False)
        return torch.autograd.grad(out.square().sum(), (q, k))

    assert_served(run)
    assert_served(lambda: sdpa(q.cpu(), k.cpu(), k.cpu(), causal_lower_right(5, 9)))


def second_derivatives(function, inputs):
    first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


@pytest.mark.parametrize("kind", ["causal", "bias", "bool"])
def test_second_derivatives(kind, device):
    inputs = [torch.randn(shape).to(device).requires_grad_() for shape in [(4, 6, 8), (2, 7, 8), (2, 7, 4)]]
    options = {"enable_gqa": True, "is_causal": kind == "causal"}
    if kind == "bias":
        inputs.append(torch.randn(6, 7).to(device).requires_grad_())
    elif kind == "bool":
        options["attn_mask"] = torch.ones(6, 7, dtype=torch.bool, device=device).tril(-1)
    assert_served(lambda: second_derivatives(lambda *x: sdpa(*x, **options), inputs), 1e-3)


def test_second_derivatives_keep_the_pattern_of_dropout(device):
    inputs = [torch.randn(2, 2, 9, 8).to(device).requires_grad_() for _ in range(3)]
    uniform, identity = torch.zeros_like(inputs[0]), torch.eye(9, device=device).expand(2, 2, 9, 9)
    kept = 9 * switched(lambda: sdpa(uniform, uniform, identity, dropout_p=0.25))[0]
    assert 0.1 < kept.eq(0).float().mean() < 0.4
    got, _ = switched(lambda: second_derivatives(lambda *x: sdpa(*x, dropout_p=0.25), inputs))
    wanted = second_derivatives(lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept) @ v, inputs)
    assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_a_jacobian_in_one_batch():
    x = torch.randn(2, 3, 4)
    assert_served(lambda: torch.autograd.functional.jacobian(lambda x: sdpa(x, x, x), x, vectorize=True))
    x = x[0]
    assert_served(lambda: torch.autograd.functional.hessian(lambda x: sdpa(x, x, x).sum(), x, vectorize=True))


def test_what_pytorch_lets_a_caller_overwrite():
    x = torch.randn(2, 2, 6, 8, requires_grad=True)

    def run():
        mask, q = torch.ones(6, 6, dtype=torch.bool), x[0] * 2
        fused, plain = sdpa(x, x, x, mask), sdpa(q, x[0], x[1, ..., :1])
        mask[:, 2] = False
        q += 1
        plain *= 2
        return torch.autograd.grad((fused + plain).square().sum(), x)

    assert_served(run, 1e-3)


class Subclass(torch.Tensor):
    pass


def with_a_tangent(x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        return torch.autograd.forward_ad.unpack_dual(sdpa(dual, x, x[..., :4])).tangent


def under(backend, x):
    with sdpa_kernel(backend):
        return sdpa(x[None], x[None], x[None])


UNSERVED = {
    "float64": lambda x: sdpa(*[x.double()] * 3),
    "meta": lambda x: sdpa(*[x.to("meta")] * 3).shape,
    "1024": lambda x: sdpa(*[x.repeat(1, 1, 200)[None]] * 3),
    "dropout_p": lambda x: sdpa(x, x, x, dropout_p=1.0),
    "sdpa_kernel": lambda x: (under(SDPBackend.MATH, x), under(SDPBackend.FLASH_ATTENTION, x)),
    "Subclass": lambda x: sdpa(x.as_subclass(Subclass), x, x),
    "forward-mode": with_a_tangent,
    "torch.func": lambda x: torch.func.grad(lambda x: sdpa(x, x, x).sum())(x),
    "nested": lambda x: sdpa(*[torch.nested.as_nested_tensor([x, x[:, :3]])] * 3).unbind(),
    "export": lambda x: str(torch.export.export(Attend(), (x,)).run_decompositions().graph),
}


class Attend(nn.Module):
    def forward(self, x):
        return sdpa(x, x, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reason", UNSERVED)
def test_what_is_not_served_gets_pytorchs_bits_and_a_line(reason):
    x = torch.randn(2, 5, 8)
    if reason == "export":
        graph, lines = switched(lambda: UNSERVED[reason](x))
        assert "flashcore" not in graph and "export" in "".join(lines)
    else:
        assert_left(lambda: UNSERVED[reason](x), reason)


@pytest.mark.filterwarnings("ignore")
def test_transforms_jagged_tensors_and_tracers_keep_working():
    x = torch.randn(3, 2, 5, 8)
    jagged = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=torch.jagged).transpose(1, 2)

    def run():
        attend = Attend()
        return (
            torch.vmap(attend)(x),
            torch.func.hessian(lambda x: attend(x).sum())(x[0, 0, :2]),
            attend(jagged).values(),
            make_fx(attend)(x)(2 * x),
            torch.fx.symbolic_trace(attend)(x),
        )

    assert_close(switched(run)[0], run(), rtol=1e-4, atol=1e-4)


def test_a_wrong_call_gets_pytorchs_error():
    x = torch.randn(1, 2, 5, 8)
    for arguments in [(x, x[..., :4], x), (x, x.half(), x), (x, x, x, x.long()), (x, x, x, x), (x[0, 0, 0],) * 3]:
        with pytest.raises(RuntimeError) as stock:
            sdpa(*arguments)
        with flashcore.install(), pytest.raises(RuntimeError) as ours:
            sdpa(*arguments)
        assert str(ours.value) == str(stock.value)


def padding(device):
    return torch.arange(12, device=device) >= torch.tensor([[12], [5], [1]], device=device)


@pytest.mark.parametrize("masks", ["none", "padding", "gaps", "causal", "both", "floats"])
@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_even_in_its_padded_rows(training, masks):
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).train(training), torch.randn(3, 12, 32)
    later = torch.ones(12, 12, dtype=torch.bool).triu(1)
    options = {
        "none": {},
        "padding": {"src_key_padding_mask": padding("cpu")},
        "gaps": {"src_key_padding_mask": padding("cpu").flip(1)},
        "causal": {"mask": later},
        "both": {"mask": later, "src_key_padding_mask": padding("cpu")},
        "floats": {"mask": torch.randn(12, 12).triu(1)},
    }[masks]
    with torch.set_grad_enabled(training):
        assert_served(lambda: encoder(x, **options))


@torch.no_grad()
def test_multihead_attention(device):
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(3, 12, 32)
    wanted = layer(x, x, x, padding("cpu"), need_weights=False)
    assert_left(lambda: layer(x, x, x), "need_weights")
    with torch.autocast("cpu", torch.bfloat16):
        assert_served(lambda: layer(x, x, x, need_weights=False), 0.02)
    layer, x = layer.to(device), x.to(device)
    got, lines = switched(lambda: layer(x, x, x, padding(device), need_weights=False))
    assert_close(got, wanted, check_device=False)
    assert lines and LEFT not in lines[0]


def test_installations_end_in_any_order():
    for order in itertools.permutations(range(3)):
        installations = [flashcore.install() for _ in order]
        for index in order:
            assert is_on()
            installations[index].remove()
            installations[index].remove()
        assert not is_on()
    with pytest.raises(KeyError), flashcore.install():
        raise KeyError
    assert not is_on()


def test_a_backward_pass_outlives_the_switch():
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    out, _ = switched(lambda: sdpa(x, x, x))
    assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(sdpa(x, x, x).sum(), x))


def test_as_pytorchs_flash_back_end():
    x = torch.randn(2, 5, 8)
    torch.nn.attention.activate_flash_attention_impl("FlashCore")
    try:
        with flashcore.explain() as lines:
            under(SDPBackend.FLASH_ATTENTION, x)
            under(SDPBackend.MATH, x)
    finally:
        # PyTorch 2.10 cannot undo it.
        getattr(torch.nn.attention, "restore_flash_attention_impl", flashcore._switch._installations[0].remove)()
    assert [LEFT in line for line in lines] == [False, True]
    assert not is_on()


@torch.no_grad()
def test_threads_keep_calling_while_it_goes_on_and_off():
    x, layer = torch.randn(1, 2, 64, 16), nn.MultiheadAttention(16, 2, batch_first=True).eval().requires_grad_(False)

    def run(y=x[0]):
        return sdpa(x, x, x), layer(y, y, y, need_weights=False)[0]

    wanted, results = run(), []
    threads = [threading.Thread(target=lambda: results.extend(run() for _ in range(100))) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        with flashcore.install():
            run()
    assert_close(results, [wanted] * 300, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_follows_the_switch(mode, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Attend(), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    x = torch.randn(2, 3, 9, 8, requires_grad=True)

    def run():
        with mode():
            out = compiled(x)
        return torch.autograd.grad(out.square().sum(), x) if out.requires_grad else out

    _, stock = assert_served(run)
    with flashcore.explain() as lines:
        assert_close(run(), stock, rtol=0, atol=0)
    assert not lines


def test_a_call_between_two_graphs_is_not_compiled():
    graphs = []
    attend = torch.compiler.disable(lambda x: sdpa(x, x, x), recursive=False)
    compiled = torch.compile(lambda x: attend(x), backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(1, 2, 9, 8)
    assert_served(lambda: compiled(x))
    assert not graphs


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, capture_output=True, timeout=600, **options)


@pytest.mark.full
def test_inductors_cache_on_disk_keeps_the_two_apart(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import flashcore, torch
x = torch.randn(1, 2, 9, 8)
with flashcore.explain() as lines:
    torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))(x)
print(len(lines), end="")
""")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    printed = [run_python(*flags, script, env=environment).stdout for flags in ([], ["-m", "flashcore"], [])]
    assert printed == ["0", "1", "0"]


def test_the_command_runs_a_script_as_python_does(tmp_path):
    (tmp_path / "neighbour.py").write_text("import torch\nx = torch.randn(1, 2, 9, 8)")
    (tmp_path / "script.py").write_text("""
import pickle, sys, torch
from neighbour import x
class Own: pass
pickle.dumps(Own())
torch.nn.functional.scaled_dot_product_attention(x, x, x)
print(__name__, sys.argv[1:], [name for name in ("torch._dynamo", "triton") if name in sys.modules])
sys.exit(3)
""")
    result = run_python("-m", "flashcore", "--explain", tmp_path / "script.py", "--help", "-m", "--", "x")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--help', '-m', '--', 'x'] []\n")
    assert result.stderr.startswith("q [1, 2, 9, 8]") and LEFT not in result.stderr
