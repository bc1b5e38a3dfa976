"""Times Python calls against the Rust one of `rust_call.rs`, on a problem of one row, where the call is all the cost.

The Rust call is the leanest there is: a plan that exists, run into an output that exists.
"""

import argparse
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path

import flashcore
import torch

CALLS = 500
BATCHES = 200


def microseconds(functions: dict[str, Callable[..., object]], x: torch.Tensor) -> dict[str, float]:
    """The best of many short batches, taken in turn, since other work on the machine only ever adds time."""
    timers = [timeit.Timer("f(x, x, x)", globals={"f": function, "x": x}) for function in functions.values()]
    rounds = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(BATCHES)]
    return dict(zip(functions, map(min, *rounds), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rust-call", help="that example's executable; by default Cargo builds it")
    arguments = parser.parse_args()
    manifest = str(Path(__file__).parents[1] / "Cargo.toml")
    cargo = ["cargo", "run", "--quiet", "--release", "--manifest-path", manifest, "--example", "rust_call"]
    rust = float(
        subprocess.check_output([*([arguments.rust_call] if arguments.rust_call else cargo), arguments.device])
    )
    print(f"{'call, in microseconds':42}{'whole':>7}{'added':>7}\n{'Rust':42}{rust:7.2f}")

    x = torch.ones(1, 1, 1, 64, dtype=torch.float16, device=arguments.device)
    names = ("scaled_dot_product_attention", "flash_attn_func", "flash_attn_with_kvcache")
    functions = {f"flashcore.{name}": getattr(flashcore, name) for name in names}
    times = microseconds(functions, x)
    # Last and alone, because its threads keep spinning after it returns.
    times |= microseconds({"PyTorch's own, for comparison": torch.nn.functional.scaled_dot_product_attention}, x)
    for name, time in times.items():
        print(f"{name:42}{time:7.2f}{time - rust:7.2f}")


if __name__ == "__main__":
    main()
