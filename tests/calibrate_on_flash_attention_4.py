"""Runs FlashAttention-4's kernels on the emulator, and compares their results with f64.

Its argument is the folder in which `cargo xtask setup --flash-attention` has left their PTX. Their host code needs a
real driver, so this file lays out their arguments, as the pinned version takes them.
"""

import ctypes
import math
import re
import struct
import sys
from pathlib import Path

import torch

# Ragged against every tile. Its six blocks are more than the emulator holds at once.
BATCH, LENGTH, HEADS = 1, 300, 2
KEY_TILE = 128
# The queries in each case's tile.
CASES = {
    "attention:b=2,h=16,q=8192,d=128": 128,
    "attention:b=2,h=32,q=4096,d=64,backward": 128,
    "attention:b=2,h=16,q=8192,d=128,backward": 80,
    "attention:b=2,h=16,q=8192,d=128,backward,deterministic": 80,
    "attention:b=2,h=16,q=8192,d=128,causal,bf16,backward": 64,
    "attention:b=2,h=16,q=8192,d=128,causal,bf16,backward,deterministic": 64,
}
# Roundings of the 16-bit type, against the largest value: the operands of the second products have one, and so has
# the result.
ALLOWED_ROUNDINGS = 2

MAX_SHARED_BYTES = 227 << 10
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
MAP_TYPES = {torch.float16: 6, torch.bfloat16: 9}
SWIZZLE_128 = 3
MAP_BYTES = 128

driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def array(kind, values):
    return (kind * len(values))(*values)


class Buffer:
    """A contiguous tensor on the GPU."""

    def __init__(self, host):
        self.host = host.contiguous()
        self.address = ctypes.c_uint64()
        self.size = ctypes.c_size_t(host.nbytes)
        call("cuMemAlloc_v2", ctypes.byref(self.address), self.size)
        call("cuMemcpyHtoD_v2", self.address, ctypes.c_void_p(self.host.data_ptr()), self.size)

    @classmethod
    def unwritten(cls, shape, dtype=torch.float32):
        return cls(torch.full(shape, math.nan, dtype=dtype))

    def read(self):
        result = torch.empty_like(self.host)
        call("cuMemcpyDtoH_v2", ctypes.c_void_p(result.data_ptr()), self.address, self.size)
        return result

    def view(self, axes=None):
        """A CuTe tensor's argument: the address, the sizes, and the strides other than the last axis's."""
        last = self.host.dim() - 1
        axes = axes or range(last + 1)
        sizes = [self.host.shape[axis] for axis in axes]
        strides = [self.host.stride(axis) for axis in axes if axis != last]
        return struct.pack(f"Q{len(sizes)}i{len(strides)}q", self.address.value, *sizes, *strides)

    def transposed_view(self):
        """With the positions first and the batch last, as most of its kernels take tensors."""
        return self.view([1, 3, 2, 0] if self.host.dim() == 4 else [2, 1, 0])

    def coordinates(self):
        """The argument that goes with its tensor map."""
        return struct.pack("4i", *self.host.permute(1, 3, 2, 0).shape)

    def tensor_map(self, rows):
        ordered = self.host.permute(3, 1, 2, 0)
        sizes = array(ctypes.c_uint64, ordered.shape)
        strides = array(ctypes.c_uint64, [stride * ordered.itemsize for stride in ordered.stride()[1:]])
        box = array(ctypes.c_uint32, [64, rows, 1, 1])
        steps = array(ctypes.c_uint32, [1] * 4)
        # PyTorch aligns its memory as a map needs.
        encoded = torch.empty(MAP_BYTES, dtype=torch.uint8)
        head = [ctypes.c_void_p(encoded.data_ptr()), MAP_TYPES[ordered.dtype], 4, self.address]
        call("cuTensorMapEncodeTiled", *head, sizes, strides, box, steps, 0, SWIZZLE_128, 0, 0)
        return bytes(encoded.tolist())


def launch(path, grid, arguments):
    ptx = path.read_text()
    module = ctypes.c_void_p()
    kernel = ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, re.search(r"\.entry (\w+)", ptx)[1].encode())
    call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, MAX_SHARED_BYTES)
    parameters = re.findall(r"^\s*\.param ", ptx, re.MULTILINE)
    assert len(parameters) == len(arguments), f"{path} takes {len(parameters)} arguments, not {len(arguments)}"
    threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
    pointers = array(ctypes.c_char_p, arguments)
    call("cuLaunchKernel", kernel, *grid, threads, 1, 1, MAX_SHARED_BYTES, None, pointers, None)
    call("cuCtxSynchronize")


def f32(value):
    return struct.pack("f", value)


def i32(value):
    return struct.pack("i", value)


def unread(size):
    return bytes(size)


def divisor(value):
    """The two shifts, the multiplier and the value of a division by multiplication."""
    bits = (value - 1).bit_length()
    multiplier = (((1 << bits) - value) << 32) // value + 1
    return [bytes([min(bits, 1)]), bytes([max(bits - 1, 0)]), struct.pack("I", multiplier), i32(value)]


class Problem:
    """Random inputs as (batch, position, head, column), and the results in f64."""

    def __init__(self, case):
        self.dtype = torch.bfloat16 if "bf16" in case else torch.float16
        self.columns = int(re.search(r"d=(\d+)", case)[1])
        self.is_causal = "causal" in case
        self.scale = self.columns**-0.5
        self.shape = [BATCH, LENGTH, HEADS, self.columns]
        self.inputs = [torch.randn(self.shape).to(self.dtype) for _ in range(4)]

        q, k, v, d_out = (tensor.double() for tensor in self.inputs)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * self.scale
        if self.is_causal:
            scores = scores.masked_fill(torch.ones(LENGTH, LENGTH).triu(1).bool(), -math.inf)
        weights = scores.softmax(-1)
        self.out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
        self.lse = scores.logsumexp(-1)

        d_weights = torch.einsum("bqhd,bkhd->bhqk", d_out, v)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * self.scale
        self.d_q = torch.einsum("bhqk,bkhd->bqhd", d_scores, k)
        self.d_k = torch.einsum("bhqk,bqhd->bkhd", d_scores, q)
        self.d_v = torch.einsum("bhqk,bqhd->bkhd", weights, d_out)

    def output(self):
        return Buffer.unwritten(self.shape, self.dtype)

    def check(self, name, buffer, expected):
        roundings = (buffer.read() - expected).abs().max() / expected.abs().max() / (torch.finfo(self.dtype).eps / 2)
        assert roundings <= ALLOWED_ROUNDINGS, f"{name} is off by {roundings:.2f} roundings"
        print(f"    {name} is off by {roundings:.2f} roundings")


def forward(stem, problem, query_tile):
    q, k, v, _ = map(Buffer, problem.inputs)
    out = problem.output()
    arguments = [buffer.coordinates() for buffer in [q, k, v, out]]
    arguments += [q.tensor_map(query_tile), k.tensor_map(KEY_TILE), v.tensor_map(KEY_TILE), out.tensor_map(query_tile)]
    arguments += [f32(problem.scale * math.log2(math.e)), unread(1), unread(1)]
    launch(stem.with_suffix(".ptx"), [math.ceil(LENGTH / query_tile), HEADS, BATCH], arguments)
    problem.check("out", out, problem.out)


def ordered_schedule(problem, key_tiles, turns):
    """The deterministic kernel's further arguments, for sections of one head."""
    arguments = [i32(key_tiles * HEADS * BATCH)]
    if problem.is_causal:
        # It then takes the key tiles from the last.
        arguments.append(i32(key_tiles))
    arguments += [i32(1), *[unread(12)] * 4, i32(HEADS * BATCH), turns.transposed_view()]
    return arguments + divisor(key_tiles) + divisor(1) + divisor(1) + divisor(HEADS)


def backward(stem, problem, query_tile, is_deterministic):
    q, k, v, d_out = map(Buffer, problem.inputs)
    d_q, d_k, d_v = (problem.output() for _ in range(3))
    query_tiles = math.ceil(LENGTH / query_tile)
    key_tiles = math.ceil(LENGTH / KEY_TILE)
    rows = query_tiles * query_tile
    row_sums = Buffer.unwritten([BATCH, HEADS, rows])
    lse_log2 = Buffer.unwritten([BATCH, HEADS, rows])
    d_q_sums = Buffer.unwritten([BATCH, HEADS, rows * problem.columns])

    out = Buffer(problem.out.to(problem.dtype))
    lse = Buffer(problem.lse.float())
    arguments = [buffer.transposed_view() for buffer in [out, d_out, row_sums, lse, lse_log2, d_q_sums]]
    launch(stem.with_suffix(".preprocess.ptx"), [query_tiles, HEADS, BATCH], arguments)

    tiled = {q: query_tile, k: KEY_TILE, v: KEY_TILE, d_out: query_tile, d_k: KEY_TILE, d_v: KEY_TILE}
    arguments = [buffer.coordinates() for buffer in tiled]
    arguments += [buffer.tensor_map(tile) for buffer, tile in tiled.items()]
    arguments += [buffer.transposed_view() for buffer in [lse_log2, row_sums, d_q_sums]]
    arguments += [unread(1)] * 3
    arguments += [f32(problem.scale * math.log2(math.e)), f32(problem.scale)]
    grid = [key_tiles, HEADS, BATCH]
    if is_deterministic:
        turns = Buffer(torch.zeros([BATCH, HEADS, query_tiles], dtype=torch.int32))
        arguments += ordered_schedule(problem, key_tiles, turns)
        grid = [math.prod(grid), 1, 1]
    launch(stem.with_suffix(".ptx"), grid, arguments)

    arguments = [d_q_sums.view(), d_q.view(), f32(problem.scale)]
    launch(stem.with_suffix(".postprocess.ptx"), [query_tiles, HEADS, BATCH], arguments)
    problem.check("d_q", d_q, problem.d_q)
    problem.check("d_k", d_k, problem.d_k)
    problem.check("d_v", d_v, problem.d_v)


def main():
    folder = Path(sys.argv[1])
    compiled = (folder / "cases.txt").read_text().splitlines()
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    torch.manual_seed(0)
    for case, query_tile in CASES.items():
        print(case, flush=True)
        stem = folder / str(compiled.index(case))
        if "backward" in case:
            backward(stem, Problem(case), query_tile, "deterministic" in case)
        else:
            forward(stem, Problem(case), query_tile)


if __name__ == "__main__":
    main()
