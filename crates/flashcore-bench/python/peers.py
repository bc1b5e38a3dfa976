"""FlashCore's peers in Python. Reads a JSON request from each line of stdin, and answers each on a line of stdout."""

import functools
import importlib
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import scipy
import scipy.sparse
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Json = Any
Tensors = dict[str, Tensor]
# Takes one copy of the inputs, and returns the call to time and what turns its result into FlashCore's layout.
Peer = Callable[[Tensors], tuple[Callable[[], Any], Callable[[Any], Tensor]]]
MASK_BLOCK = 128
MAX_DENSE_ELEMENTS = 1 << 28


class Unavailable(Exception):
    """A peer cannot run a case."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unavailable(reason)


def unchanged(result: Tensor) -> Tensor:
    return result


def contiguous_cache(case: Json, tensors: Tensors) -> tuple[Tensor, ...]:
    """Q, K and V as [batch, heads, tokens, size]. A peer gets a paged cache already gathered, for free."""
    require(not case["biased"], "it has no soft cap with ALiBi and sinks")
    k, v = tensors["k"], tensors["v"]
    if case["page"]:
        k, v = (cache[tensors["page_table"].long()].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    return tensors["q"], *(cache[:, :, : case["length"] or case["keys"]].contiguous() for cache in (k, v))


def visibility(case: Json) -> Callable[..., Tensor]:
    shift = (case["length"] or case["keys"]) - case["queries"]

    def sees(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query + shift if case["causal"] else key + query >= 0
        if case["window"]:
            seen = seen & (key >= query + shift - case["window"])
        if case["block_period"]:
            seen = seen & ((query // MASK_BLOCK + key // MASK_BLOCK) % case["block_period"] == 0)
        return seen

    return sees


def sdpa(case: Json, backend: SDPBackend, folded: bool, tensors: Tensors) -> Any:
    """With `folded`, a KV head's query heads become the rows of one head, which is the fast way to decode."""
    q, k, v = contiguous_cache(case, tensors)
    require(q.is_cuda or backend == SDPBackend.FLASH_ATTENTION, "it needs a GPU")
    causal, mask = case["causal"] and case["queries"] > 1, None
    if case["window"] or case["block_period"] or (causal and q.shape[2] != k.shape[2]):
        query, key = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        causal, mask = False, visibility(case)(0, 0, query[:, None], key[None])
    if folded:
        q = q.reshape(case["batch"], case["kv_heads"], -1, case["head_dim"])
    attend = torch.nn.functional.scaled_dot_product_attention
    return functools.partial(attend, q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]), unchanged


def flex(case: Json, tensors: Tensors) -> Any:
    module = importlib.import_module("torch.nn.attention.flex_attention")
    q, k, v = contiguous_cache(case, tensors)
    masked = case["causal"] or case["window"] or case["block_period"]
    require(
        q.is_cuda or bool(case["window"] or case["block_period"]), "on a CPU it is raced only where it skips blocks"
    )
    mask = module.create_block_mask(visibility(case), None, None, q.shape[2], k.shape[2], q.device) if masked else None
    compiled = torch.compile(module.flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1]), unchanged


def tokens_first(case: Json, tensors: Tensors) -> list[Tensor]:
    require(tensors["q"].is_cuda, "it needs a GPU")
    require(not case["block_period"], "it has no block mask")
    return [x.transpose(1, 2).contiguous() for x in contiguous_cache(case, tensors)]


def flash_attention_3(case: Json, tensors: Tensors) -> Any:
    inputs = tokens_first(case, tensors)
    attend = importlib.import_module("flash_attn_interface").flash_attn_func
    # With no splits given, it picks their number.
    run = functools.partial(
        attend, *inputs, causal=case["causal"], window_size=(case["window"] or -1, -1), num_splits=0
    )
    return run, lambda result: (result[0] if isinstance(result, tuple) else result).transpose(1, 2)


def xformers(case: Json, tensors: Tensors) -> Any:
    q, k, v = tokens_first(case, tensors)
    ops = importlib.import_module("xformers.ops")
    require(not case["window"], "this script gives it no window")
    q = q.unflatten(2, (case["kv_heads"], -1))
    k, v = (x.unsqueeze(3).expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
    bias = ops.fmha.attn_bias.LowerTriangularFromBottomRightMask() if case["causal"] else None
    return functools.partial(ops.memory_efficient_attention, q, k, v, bias), lambda out: out.flatten(2, 3).transpose(
        1, 2
    )


def attention_peers(case: Json) -> dict[str, tuple[Peer, SDPBackend | None]]:
    backends = {"cuDNN": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
    foldable = (
        case["queries"] == 1 and case["heads"] > case["kv_heads"] and not (case["window"] or case["block_period"])
    )
    peers: dict[str, tuple[Peer, SDPBackend | None]] = {}
    for name, member in backends.items():
        backend = getattr(SDPBackend, member)
        for folded in (False, True)[: 1 + foldable]:
            label = f"PyTorch SDPA {name}" + (", heads folded" if folded else "")
            peers[label] = functools.partial(sdpa, case, backend, folded), backend
    others = {"PyTorch FlexAttention": flex, "FlashAttention-3": flash_attention_3, "xFormers": xformers}
    return peers | {name: (functools.partial(peer, case), None) for name, peer in others.items()}


def block_rows(tensors: Tensors, at: int) -> Tensor:
    return torch.repeat_interleave(tensors[f"crow_indices{at}"].diff())


def densified(tensors: Tensors, at: int) -> Tensor:
    (rows, columns), values = tensors[f"shape{at}"].tolist(), tensors[f"values{at}"]
    require(rows * columns <= MAX_DENSE_ELEMENTS, "the matrix is too large to make dense")
    _, height, width = values.shape
    grid = values.new_zeros(-(-rows // height), -(-columns // width), height, width)
    grid[block_rows(tensors, at), tensors[f"col_indices{at}"]] = values
    return grid.transpose(1, 2).flatten(2).flatten(0, 1)[:rows, :columns].contiguous()


def square_blocks(tensors: Tensors, at: int = 0) -> Tensor:
    """The largest square blocks that tile both the matrix and its own blocks; CSR if those are single elements."""
    side = math.gcd(*tensors[f"shape{at}"].tolist(), *tensors[f"values{at}"].shape[1:], 128)
    return densified(tensors, at).to_sparse_bsr((side, side)) if side > 1 else densified(tensors, at).to_sparse_csr()


def dense_product(case: Json, tensors: Tensors) -> Any:
    if case["form"] == "sampled":

        def sample(result: Tensor) -> Tensor:
            grid = result.unflatten(1, (-1, case["block"][1])).unflatten(0, (-1, case["block"][0])).transpose(1, 2)
            return grid[block_rows(tensors, 0), tensors["col_indices0"]]

        return functools.partial(torch.mm, tensors["a"], tensors["b"]), sample
    if case["form"] == "linear":
        return functools.partial(torch.nn.functional.linear, tensors["a"], densified(tensors, 0)), unchanged
    right = densified(tensors, 1) if case["form"] == "spgemm" else tensors["b"]
    return functools.partial(torch.mm, densified(tensors, 0), right), unchanged


def bsr_product(case: Json, tensors: Tensors) -> Any:
    require(case["form"] in ("spmm", "linear"), "it has no such block-sparse product")
    if case["form"] == "linear":
        return functools.partial(torch.nn.functional.linear, tensors["a"], square_blocks(tensors)), unchanged
    return functools.partial(torch.mm, square_blocks(tensors), tensors["b"]), unchanged


def scipy_product(case: Json, tensors: Tensors) -> Any:
    require(not tensors["values0"].is_cuda, "it runs on the CPU alone")
    require(case["form"] == "spmm", "it is raced in sparse by dense alone")
    matrix, b = square_blocks(tensors), tensors["b"].numpy()
    parts = (matrix.values().numpy(), matrix.col_indices().numpy(), matrix.crow_indices().numpy())
    a = (scipy.sparse.bsr_array if matrix.layout == torch.sparse_bsr else scipy.sparse.csr_array)(parts, matrix.shape)
    # Its blocks pay only against a few columns.
    return functools.partial((a.tocsr() if b.shape[1] >= 8 else a).__matmul__, b), torch.from_numpy


def product_peers(case: Json) -> dict[str, tuple[Peer, SDPBackend | None]]:
    peers = {"PyTorch dense": dense_product, "PyTorch BSR": bsr_product, "SciPy": scipy_product}
    return {name: (functools.partial(peer, case), None) for name, peer in peers.items()}


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@functools.cache
def usable_cpu_types() -> list[torch.dtype]:
    """f32, and the types in which this CPU multiplies at least half as fast as in its fastest."""
    matrices = {dtype: torch.ones(256, 256, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)}
    times = {dtype: min(seconds_of(functools.partial(x.mm, x)) for _ in range(5)) for dtype, x in matrices.items()}
    return [dtype for dtype, seconds in times.items() if dtype == torch.float32 or seconds < 2 * min(times.values())]


@dataclass
class Entrant:
    """A peer that is ready: a call for each copy of the inputs, and on a GPU a graph of them."""

    runs: list[Callable[[], Any]]
    backend: SDPBackend | None
    graph: torch.cuda.CUDAGraph | None = None
    launches: int = 1
    calls: int = 0

    def call_seconds(self) -> float:
        self.calls += 1
        run, on_gpu = self.runs[self.calls % len(self.runs)], self.graph is not None
        wait = torch.cuda.current_stream().synchronize if on_gpu else None
        start = time.perf_counter()
        run()
        if wait:
            wait()
        return time.perf_counter() - start

    def capture(self, launches: int) -> None:
        self.graph, self.launches = torch.cuda.CUDAGraph(), launches
        with torch.cuda.graph(self.graph):
            for launch in range(launches):
                self.runs[launch % len(self.runs)]()
        self.device_seconds()

    def device_seconds(self) -> float:
        if self.graph is None:
            return self.call_seconds()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / self.launches


class Server:
    """Its public methods are the requests."""

    def start(self, device: str, threads: int | None) -> dict[str, str]:
        self.device = torch.device(device)
        versions = {"PyTorch": str(torch.__version__), "SciPy": scipy.__version__}
        if threads:
            torch.set_num_threads(threads)
            return versions
        require(torch.cuda.is_available(), "this PyTorch sees no GPU")
        torch.cuda.set_device(self.device)
        return versions | {"cuDNN": str(torch.backends.cudnn.version())}

    def load(self, case: Json, pools: str, shapes: dict[str, list[int]], matrices: list[str], copies: int) -> list[str]:
        self.entrants: dict[str, Entrant] = {}
        self.tensors, self.copies = load_file(pools, str(self.device)), copies
        for name, shape in shapes.items():
            pool, count = self.tensors[name], math.prod(shape)
            self.tensors[name] = pool.repeat(-(-count // len(pool)))[:count].view(shape)
        for at, path in enumerate(matrices):
            self.tensors |= {f"{name}{at}": part for name, part in load_file(path, str(self.device)).items()}
        self.is_attention = "attention" in case
        self.is_bound_by_memory = self.is_attention and case["attention"]["queries"] == 1
        self.peers = attention_peers(case["attention"]) if self.is_attention else product_peers(case["product"])
        torch.compiler.reset()
        return list(self.peers)

    def _types(self, name: str) -> list[torch.dtype | None]:
        if self.device.type == "cuda":
            return [None]
        if name in ("SciPy", "PyTorch BSR"):
            return [torch.float32]
        return [torch.float32, torch.bfloat16, torch.float16] if self.is_bound_by_memory else [*usable_cpu_types()]

    def prepare(self, name: str, launches: int, out: str) -> str:
        """On a CPU it takes the peer's fastest type, converted beforehand."""
        peer, backend = self.peers[name]
        best = math.inf
        with chosen_backend(backend):
            types = self._types(name)
            for dtype in types:
                convert = functools.partial(converted, self.tensors, dtype)
                calls = [peer(convert(copy=self.copies > 1)) for _ in range(self.copies)]
                entrant, result = Entrant([run for run, _ in calls], backend), calls[0][1](calls[0][0]())
                seconds = min(entrant.call_seconds() for _ in range(3)) if len(types) > 1 else 0.0
                if seconds < best:
                    best, self.entrants[name], chosen = seconds, entrant, result
            if self.device.type == "cuda":
                torch.cuda.synchronize()
                self.entrants[name].capture(launches)
        save_file({"out": chosen.float().contiguous().cpu()}, out)
        return str(chosen.dtype).removeprefix("torch.")

    def time(self, name: str, trials: int) -> list[list[float]]:
        entrant = self.entrants[name]
        with chosen_backend(entrant.backend):
            on_device = [entrant.device_seconds() for _ in range(trials)]
            return [on_device, [entrant.call_seconds() for _ in range(trials if entrant.graph else 0)]]


def chosen_backend(backend: SDPBackend | None) -> Any:
    return sdpa_kernel([backend] if backend is not None else [SDPBackend.MATH])


def converted(tensors: Tensors, dtype: torch.dtype | None, copy: bool) -> Tensors:
    return {
        name: x.to(dtype=dtype or x.dtype, copy=copy) if x.is_floating_point() else x for name, x in tensors.items()
    }


def main() -> None:
    # Libraries print, so the answers get stdout to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    server = Server()
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = {"value": getattr(server, request.pop("do"))(**request)}
        except Exception as error:  # Whatever stops a peer is reported as its reason.
            reason = str(error).strip().partition("\n")[0][:200]
            answer = {"failure": reason if isinstance(error, Unavailable) else f"{type(error).__name__}: {reason}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
