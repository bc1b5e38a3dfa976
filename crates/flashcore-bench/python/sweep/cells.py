"""What a cell of the sweep is, and how its inputs are drawn."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

SIZES = ("tiny", "odd", "large")
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# Longer tensors repeat this many random values, which is a prime so that no two rows are alike.
FRESH_VALUES = 262_139

T = TypeVar("T")
# A range is drawn log-uniformly, and anything else uniformly.
Sizes = Sequence[int]


class Draw:
    """The settings and tensors of one cell. They depend only on the seed and the cell's name."""

    def __init__(self, seed: int, name: str, fixed: dict[str, str]) -> None:
        *_, passes, self.size_class, self.type_name = name.split("/")
        self.is_training = passes == "training"
        self.dtype = DTYPES[self.type_name]
        self.settings: dict[str, object] = {}
        self._fixed = fixed
        self._random = random.Random(f"{seed}/{name}")
        torch.manual_seed(self._random.getrandbits(32))

    def description(self) -> str:
        return " ".join(f"{name}={value}".replace(" ", "") for name, value in self.settings.items())

    def by_size(self, tiny: T, odd: T, large: T) -> T:
        return (tiny, odd, large)[SIZES.index(self.size_class)]

    def choice(self, name: str, options: Sequence[T]) -> T:
        chosen = self._random.choice(options)
        if name in self._fixed:
            named = {str(option): option for option in options}
            if self._fixed[name] not in named:
                raise SystemExit(f"--set {name}: expected one of {', '.join(named)}, got {self._fixed[name]}")
            chosen = named[self._fixed[name]]
        self.settings[name] = chosen
        return chosen

    def flag(self, name: str) -> bool:
        return self.choice(name, (False, True))

    def size(self, name: str, tiny: Sizes, odd: Sizes, large: Sizes) -> int:
        options = self.by_size(tiny, odd, large)
        share = self._random.random()
        if isinstance(options, range):
            drawn = int(options.start * math.pow(options.stop / options.start, share))
        else:
            drawn = options[int(share * len(options))]
        self.settings[name] = chosen = int(self._fixed.get(name, drawn))
        return chosen

    def count(self, name: str, work_each: int, odd: float, large: float, tiny: int = 4) -> int:
        """How many parts the cell has: up to `tiny`, up to `odd` work in all, or about `large` work in all."""
        most = max(1, int(odd / work_each))
        return self.size(name, range(1, tiny + 1), range(1, most + 1), [max(1, round(large / work_each))])

    def lengths(self, count: int, longest: int, shortest: int = 1) -> list[int]:
        """Uneven ones, of which the first is the longest."""
        return [longest] + [self._random.randint(shortest, longest) for _ in range(count - 1)]

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        count = math.prod(shape)
        values = (torch.randn(min(count, FRESH_VALUES)) * scale).to(dtype or self.dtype)
        if count > FRESH_VALUES:
            values = values.repeat(-(-count // FRESH_VALUES))[:count]
        return values.view(shape)


def int32(values: Any) -> Tensor:
    return torch.as_tensor(values).int()


@dataclass
class Contender:
    """`function(*inputs)` gives one result or several. In training every input gets a gradient from the first result.

    Two contenders are compared by their results, and by the gradients of the inputs that they share.
    """

    function: Callable[..., Any]
    inputs: Sequence[Tensor] = ()
    # Brings the results into the form in which they are compared. It is not timed.
    compared: Callable[[Any], Any] | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass
class Race:
    ours: Contender
    peers: dict[str, Contender]
    # With dropout the results can only be checked for their shapes, and for being finite.
    is_random: bool = False


def on_same_inputs(inputs: Sequence[Tensor], ours: Callable[..., Any], peers: dict[str, Callable[..., Any]]) -> Race:
    return Race(Contender(ours, inputs), {name: Contender(peer, inputs) for name, peer in peers.items()})


@dataclass
class Family(Generic[T]):
    name: str
    # Gives what its face races.
    make: Callable[[Draw], T]
    # The public functions that it times, by their names in the package.
    covers: Sequence[str] = field(default_factory=list)
    trains: bool = True
    types: Sequence[str] = tuple(DTYPES)

    def cells(self, face: str) -> Iterator[str]:
        for passes in ("forward", "training") if self.trains else ("forward",):
            for size in SIZES:
                for type_name in self.types:
                    # PyTorch's float16 products take seconds on most processors.
                    if type_name != "f16" or size == "odd":
                        yield f"{face}/{self.name}/{passes}/{size}/{type_name}"
