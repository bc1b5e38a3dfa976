"""Checks the contenders of a race against each other, and times them in turns."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from cells import Contender, Draw, Race
from outcome import BEHIND, Outcome
from torch import Tensor

# Of a result's norm. A peer may round each step to 16 bits.
TOLERANCES = {"f32": 1e-3, "bf16": 5e-2, "f16": 1e-2}
# Inputs are of about 1, so a result below this, such as the gradient of a softmax over one key, is rounding.
SMALLEST_RMS = 0.05
ROUNDS = 3
# A cell that seems behind, or nearly so, gets this many in all.
CLOSE_ROUNDS = 9
CLOSE_LEAD = 1.15 * BEHIND
TURN_SECONDS = 2e-3
# A peer that takes this many times as long as the fastest is not timed again.
HOPELESS = 2.5
# A first call is a fair trial if it takes so long that setting up cannot be most of it.
LONG_SECONDS = 0.05


@dataclass
class Runner:
    contender: Contender
    call: Callable[[], tuple[Any, Any]]
    seconds: float = 0.0

    def first_results(self) -> dict[object, Tensor]:
        """Results by their place, and gradients by their input."""
        with self.contender.context():
            start = time.perf_counter()
            results, gradients = self.call()
            self.seconds = time.perf_counter() - start
        if self.contender.compared:
            results = self.contender.compared(results)
        found: dict[object, Any] = dict(enumerate(as_tuple(results)))
        found |= {f"gradient of {id(x)}": gradient for x, gradient in zip(self.contender.inputs, gradients)}  # noqa: B905
        return {key: torch.as_tensor(x).detach().to_dense().to(torch.float32, copy=True) for key, x in found.items()}

    def turn(self, calls: int) -> float:
        """Seconds for a call."""
        with self.contender.context():
            start = time.perf_counter()
            for _ in range(calls):
                self.call()
            self.seconds = (time.perf_counter() - start) / calls
        return self.seconds

    def full_turn(self) -> float:
        return self.turn(max(1, int(TURN_SECONDS / self.seconds)))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def runner_of(contender: Contender, draw: Draw, upstream: list[Tensor]) -> Runner:
    """`upstream` gets the gradient of the first result, which all contenders then share."""
    function, inputs = contender.function, contender.inputs
    if not draw.is_training:
        return Runner(contender, lambda: (function(*inputs), ()))
    for x in inputs:
        x.requires_grad_()

    def both_passes() -> tuple[Any, Any]:
        results = function(*inputs)
        out = as_tuple(results)[0]
        if not upstream:
            upstream.append(draw.normal(*out.shape, dtype=out.dtype))
        return results, torch.autograd.grad(out, inputs, upstream[0])

    return Runner(contender, both_passes)


def disagreement(ours: dict[object, Tensor], theirs: dict[object, Tensor], tolerance: float) -> str | None:
    for key in ours.keys() & theirs.keys():
        what = f"result {key}" if isinstance(key, int) else "a gradient"
        if ours[key].shape != theirs[key].shape:
            return f"{what} has shape {list(theirs[key].shape)}, and ours {list(ours[key].shape)}"
        norm = max(float(theirs[key].norm()), SMALLEST_RMS * theirs[key].numel() ** 0.5)
        difference = float(torch.dist(ours[key], theirs[key]))
        if not difference <= tolerance * norm:
            return f"{what} differs by {difference / norm:.1e} of its norm"
    return None


def checked_peers(race: Race, draw: Draw, outcome: Outcome) -> tuple[Runner, dict[str, Runner]]:
    """FlashCore, and the peers that run and agree with it."""
    upstream: list[Tensor] = []
    ours = runner_of(race.ours, draw, upstream)
    our_results = ours.first_results()
    tolerance = torch.finfo(torch.float32).max if race.is_random else TOLERANCES[draw.type_name]
    peers = {}
    for name, contender in race.peers.items():
        peer = runner_of(contender, draw, upstream)
        try:
            difference = disagreement(our_results, peer.first_results(), tolerance)
        except (RuntimeError, NotImplementedError) as error:
            outcome.unserved[name] = str(error).splitlines()[0]
            continue
        if difference:
            outcome.differing[name] = difference
        else:
            peers[name] = peer
    return ours, peers


def contenders_left(peers: dict[str, Runner]) -> dict[str, Runner]:
    fastest = min(peer.seconds for peer in peers.values())
    return {name: peer for name, peer in peers.items() if peer.seconds < HOPELESS * fastest}


def time_in_turns(ours: Runner, peers: dict[str, Runner], outcome: Outcome) -> None:
    for runner in (ours, *peers.values()):
        if runner.seconds < LONG_SECONDS:
            runner.turn(1)
            runner.full_turn()
    peers = contenders_left(peers)

    our_times: list[float] = []
    their_times: dict[str, list[float]] = {name: [] for name in peers}
    while len(our_times) < ROUNDS or (len(our_times) < CLOSE_ROUNDS and outcome.lead < CLOSE_LEAD):
        our_times.append(ours.full_turn())
        for name, peer in peers.items():
            their_times[name].append(peer.full_turn())
        outcome.our_seconds = statistics.median(our_times)
        outcome.peer_seconds, outcome.peer = min((statistics.median(x), name) for name, x in their_times.items())


def run_race(race: Race, draw: Draw, outcome: Outcome, is_timed: bool) -> None:
    with torch.set_grad_enabled(draw.is_training):
        ours, peers = checked_peers(race, draw, outcome)
        if not peers:
            outcome.failure = f"no peer agrees: {outcome.differing | outcome.unserved}"
        elif is_timed:
            time_in_turns(ours, peers, outcome)
