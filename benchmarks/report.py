"""Writes the table and the chart of docs/performance.md, from the rows that the benchmarks recorded."""

import re
from importlib import metadata
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from peak import peak_gflops
from results import HEADINGS, recorded
from training import SUITES

import braidflow as flow
from braidflow.kernel.targets.processor import current_target

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARKS = "<!-- make bench writes from here -->", "<!-- to here -->"
CHARTED = [*SUITES, "decoding", "inference"]
OTHERS = ["ddp", "sweep", "lazy_adam", "opencl", "overheads", "compiling", "planning"]
COLOURS = {"meets its target": "#2f6fb3", "misses its target": "#d98b2b", "has no target": "#8a96a3"}
# Longer bars would flatten the rest. They stay in the table.
LONGEST_BAR = 4


def processor():
    name = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    capability = flow.backends.cpu.get_cpu_capability()
    return f"{flow.get_num_threads()} cores of {name} ({current_target().cpu}, {capability})"


def machine():
    return (
        f"Measured on {processor()}, whose float32 multiply-add peak is {peak_gflops():.0f} GFLOP/s.\n"
        f"The peers are PyTorch {metadata.version('torch')}, ONNX Runtime {metadata.version('onnxruntime')} "
        f"and OpenVINO {metadata.version('openvino')}."
    )


def chart(rows):
    figure = Figure((9, 1.4 + 0.24 * len(rows)), layout="constrained", facecolor="white")
    axes, works = figure.subplots(), [row.work for row in rows]
    meets, misses, free = COLOURS.values()
    colours = [free if row.target is None else misses if row.misses else meets for row in rows]
    axes.barh(works, [row.ratio for row in rows], color=colours)
    for place, row in enumerate(rows):
        axes.text(0.04, place, f"{row.ratio:.2f}x", color="white", va="center", fontsize=9)
    ticks = axes.scatter([row.target for row in rows], works, marker="|", s=160, color="black", label="target")
    axes.axvline(1, color="grey", linewidth=1)
    axes.legend(handles=[*(Patch(color=colour, label=label) for label, colour in COLOURS.items()), ticks])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="Times as fast as the best peer", title=f"On {processor()}")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def table(rows):
    """No-break spaces keep each figure beside its unit."""
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(row.cells() for row in rows)]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return re.sub(r"(?<=[\d%]) (?=[mu]?s\b|/)|(?<=/) (?=\d)", "\N{NO-BREAK SPACE}", text)


def main():
    charted, others = ([row for section in each for row in recorded(section)] for each in (CHARTED, OTHERS))
    # Without a date or random names, equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "braidflow"}):
        figure = chart([row for row in charted if row.theirs and row.ratio <= LONGEST_BAR])
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
    before, rest = PAGE.read_text().split(MARKS[0])
    parts = before + MARKS[0], machine(), "![Speed against the best peer](performance.svg)", table(charted + others)
    PAGE.write_text("\n\n".join([*parts, MARKS[1] + rest.split(MARKS[1])[1]]))


if __name__ == "__main__":
    main()
