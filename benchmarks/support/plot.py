"""Draws the README's plot from the figures that `benchmarks.throughput --json FILE` has saved."""

import argparse
from html import escape
from pathlib import Path

from benchmarks.support import systems as s
from benchmarks.support.results import Results

# Each has a contrast of about 4 to 1 against both white and a dark page, so no background is drawn.
GREY, BLUE = "#767e88", "#2f7de1"
NAMES, PANEL, LONGEST, GAP, TOP, ROW = 250, 215, 145, 10, 54, 22  # pixels
ABOUT = {
    "tiny": "14 parameters",
    "dense": "8.4M parameters",
    "sparse": "a table of 2M rows",
    "tables": "26 tables",
}


def text(x, y, words, ours=False, more=""):
    style = f'fill="{BLUE}" font-weight="bold"' if ours else f'fill="{GREY}"'
    return f'<text x="{x:.0f}" y="{y}" {style}{more}>{escape(words)}</text>'


def panel(results, systems, workload, left):
    medians = {n: results.median(n, workload) for n in systems if workload in results.reports[n]}
    yield text(left, TOP - 10, f"{workload}: {ABOUT[workload]}", more=' font-weight="bold"')
    for system, median in medians.items():
        y, ours = TOP + systems.index(system) * ROW, system in s.OURS
        width = LONGEST * median / max(medians.values())
        paint = f'fill="{BLUE if ours else GREY}"'
        if system == s.LIMIT:  # not a way to train
            paint = f'fill="none" stroke="{GREY}" stroke-dasharray="3 2"'
        yield f'<rect x="{left}" y="{y + 3}" width="{width:.1f}" height="15" {paint}/>'
        yield text(left + width + 5, y + 15, f"{median:,.0f}", ours)


def draw(results):
    order = dict.fromkeys([s.LIMIT, *s.OURS, *s.SYSTEMS])
    systems = [system for system in order if system in results.reports]
    width, height = NAMES + PANEL * len(results.workloads), TOP + ROW * len(systems) + GAP
    title = "Samples per second, with 2 trainers and 1 shard or server"
    parts = [f"<title>{title}</title>", text(NAMES, 18, title, more=' font-size="15"')]
    for row, system in enumerate(systems):
        y = TOP + row * ROW + 15
        parts.append(text(NAMES - GAP, y, system, system in s.OURS, ' text-anchor="end"'))
    for column, workload in enumerate(results.workloads):
        parts += panel(results, systems, workload, NAMES + column * PANEL)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--out", type=Path, default=s.ROOT / "docs" / "throughput.svg")
    args = parser.parse_args()
    args.out.write_text(draw(Results.load(args.file)))
