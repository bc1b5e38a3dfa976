"""What a cell gave, and the table of a whole draw."""

import statistics
from dataclasses import dataclass, field

# Two runs of the same code differ by about 5%, so a lead from here to 1 is level.
BEHIND = 0.95


@dataclass
class Outcome:
    cell: str
    settings: str = ""
    our_seconds: float = 0.0
    peer: str = ""
    peer_seconds: float = 0.0
    failure: str | None = None
    # Peers that were left out, each with the reason.
    differing: dict[str, str] = field(default_factory=dict)
    unserved: dict[str, str] = field(default_factory=dict)

    @property
    def face(self) -> str:
        return self.cell.partition("/")[0]

    @property
    def lead(self) -> float:
        return self.peer_seconds / self.our_seconds

    def row(self) -> str:
        lead = f"**{self.lead:.2f}×**" if self.lead < BEHIND else f"{self.lead:.2f}×"
        times = [f"{1e6 * seconds:,.1f}" for seconds in (self.our_seconds, self.peer_seconds)]
        return f"| {' | '.join([lead, self.cell, self.settings, *times, self.peer])} |"


def table(outcomes: list[Outcome], shown: int | None = None) -> str:
    """The timed cells, the worst first. All that are behind are shown, and others up to `shown` rows."""
    timed = sorted((x for x in outcomes if x.our_seconds), key=lambda x: x.lead)
    behind = sum(x.lead < BEHIND for x in timed)
    lines = []
    if timed:
        lines += ["| lead | cell | settings | FlashCore, µs | peer, µs | fastest peer |", "| --- " * 6 + "|"]
        lines += [x.row() for x in (timed if shown is None else timed[: max(shown, behind)])]
        lines.append("")
    for face in sorted({x.face for x in timed}):
        leads = [x.lead for x in timed if x.face == face]
        counts = f"{len(leads)} cells, {sum(lead < BEHIND for lead in leads)} behind"
        lines.append(f"{face}: {counts}, {statistics.geometric_mean(leads):.2f}× in the geometric mean.")
    for x in outcomes:
        name = f"{x.cell} ({x.settings})"
        if x.failure:
            lines.append(f"FAILED: {name}: {x.failure}")
        else:
            lines += [f"Left out of {name}: {peer}, whose {reason}" for peer, reason in x.differing.items()]
    return "\n".join(lines)
