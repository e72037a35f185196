"""What the benchmarks found. Each keeps its rows in build/bench/, from which report.py writes the manual's table."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[1] / "build" / "bench"
HEADINGS = "Work", "braidflow", "Spread", "Peer", "Ratio", "Target", "Of peak", "Notes"


def duration(seconds):
    unit, scale = next(
        each for each in (("s", 1), ("ms", 1e3), ("us", 1e6)) if seconds * each[1] >= 1 or "u" in each[0]
    )
    return f"{seconds * scale:.3g} {unit}"


def spread(seconds):
    """The distance between the quartiles, as a part of the median."""
    if len(seconds) < 3:
        return "-"
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return f"{(high - low) / middle:.0%}"


class Row(NamedTuple):
    work: str
    # Every timing, in seconds.
    ours: Sequence[float] = ()
    peer: str = ""
    theirs: Sequence[float] = ()
    target: float | None = None
    # How long the work's arithmetic takes at the machine's peak.
    seconds_at_peak: float = 0
    notes: str = ""

    @property
    def ratio(self):
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def misses(self):
        return self.target is not None and self.ratio < self.target

    def cells(self):
        return (
            self.work,
            duration(statistics.median(self.ours)) if self.ours else "",
            " / ".join(spread(each) for each in (self.ours, self.theirs) if each),
            f"{duration(statistics.median(self.theirs))}, {self.peer}" if self.theirs else "",
            f"{self.ratio:.2f}x" if self.theirs else "",
            "" if self.target is None else f"{self.target}x" + " **missed**" * self.misses,
            f"{self.seconds_at_peak / statistics.median(self.ours):.0%}" if self.seconds_at_peak else "",
            self.notes,
        )


def against_fastest(work, ours, peers, **fields):
    """`peers` gives the timings of each peer, or of each of its settings."""
    name = min(peers, key=lambda each: statistics.median(peers[each]))
    return Row(work, ours, name, peers[name], **fields)


def record(section, rows):
    """Prints each row as it comes, and then replaces the section."""
    kept = []
    for row in rows:
        print(" | ".join(row.cells()), flush=True)
        kept.append(row)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{section}.json").write_text(json.dumps(kept))


def recorded(section):
    return [Row(*fields) for fields in json.loads((FOLDER / f"{section}.json").read_text())]
