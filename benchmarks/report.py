"""Writes the table and the chart of docs/performance.md, from the rows that the benchmarks recorded."""

import re
from importlib import metadata
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from peak import peak_gflops
from results import HEADINGS, recorded
from training import SUITES

import braidflow as flow
from braidflow.kernel.targets.processor import current_target

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARKS = "<!-- make bench writes from here -->", "<!-- to here -->"
CHARTED = [*SUITES, "decoding", "inference"]
OTHERS = ["ddp", "sweep", "lazy_adam", "opencl", "overheads", "compiling", "planning"]
LONGEST_BAR = 3


def machine():
    name = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    target, capability = current_target(), flow.backends.cpu.get_cpu_capability()
    return (
        f"Measured on {flow.get_num_threads()} cores of {name} (LLVM's `{target.cpu}`, {capability}), whose float32 "
        f"multiply-add peak is {peak_gflops():.0f} GFLOP/s.\nThe peers are PyTorch {metadata.version('torch')}, "
        f"ONNX Runtime {metadata.version('onnxruntime')} and OpenVINO {metadata.version('openvino')}."
    )


def chart(rows):
    figure = Figure((9, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes, works = figure.subplots(), [row.work for row in rows]
    colours = ["#d98b2b" if row.misses else "#2f6fb3" for row in rows]
    axes.barh(works, [min(row.ratio, LONGEST_BAR) for row in rows], color=colours)
    for place, row in enumerate(rows):
        axes.text(0.04, place, f"{row.ratio:.2f}x", color="white", va="center", fontsize=9)
    axes.scatter([row.target for row in rows], works, marker="|", s=160, color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xlim=(0, LONGEST_BAR), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Times as fast as the best peer. A tick is the target; orange misses it.")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main():
    charted, others = ([row for section in each for row in recorded(section)] for each in (CHARTED, OTHERS))
    # Without a date or random names, equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "braidflow"}):
        figure = chart([row for row in charted if row.target])
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(row.cells() for row in charted + others)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    before, rest = PAGE.read_text().split(MARKS[0])
    parts = before + MARKS[0], machine(), "![Speed against the best peer](performance.svg)", table
    PAGE.write_text("\n\n".join([*parts, MARKS[1] + rest.split(MARKS[1])[1]]))


if __name__ == "__main__":
    main()
