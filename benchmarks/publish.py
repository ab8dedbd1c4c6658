"""Writes saved runs into a page: `python -m benchmarks.publish RUN ... [--chart FILE]`.

A run replaces the page's CPU, GPU or costs section, and leaves the others as they are. A CPU run
also replaces the headline figures of the README.
"""

import argparse
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

from . import report
from .harness import JAXOLS, LIMIT, STABLE, UNGUARDED, is_accurate
from .report import format_caveats, format_milliseconds, format_speed_up, group_rows

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
BY_KIND = "tall", "batch"


def format_line(*cells):
    return f"| {' | '.join(cells)} |"


def generate_table(rows):
    """A line for each speed-up."""
    yield format_line("Work", "ms", "Error", "First call", "Peer", "Its error", "Speed-up")
    yield "|---|--:|--:|--:|---|--:|--:|"
    for row in rows:
        jaxols_result = row["results"][JAXOLS]
        error = f"{jaxols_result['error']:.0e}{format_caveats(row, JAXOLS)}"
        first = f"{jaxols_result['first']:.1f} s"
        jaxols_cells = (
            report.format_title(row),
            format_milliseconds(jaxols_result["seconds"]),
            error,
            first,
        )
        for ratio in row["ratios"].values():
            peer = ratio["peer"]
            solves_this = not peer.startswith(JAXOLS) and peer not in (LIMIT, *row["unlike"])
            error = f"{row['results'][peer]['error']:.0e}" if solves_this else ""
            yield format_line(
                *jaxols_cells, peer + format_caveats(row, peer), error, format_speed_up(ratio)
            )
            jaxols_cells = [""] * len(jaxols_cells)
        for peer, result in row["results"].items():
            if "failure" in result:
                yield format_line(*jaxols_cells, peer, "", result["failure"])
                jaxols_cells = [""] * len(jaxols_cells)


def generate_table_by_kind(rows):
    """A line for each shape, with a column for each kind of data."""
    kinds = [kind.capitalize() for (kind,) in group_rows(rows, "kind")]
    yield format_line("Work", "ms", "Error", "Peer's", "First call", *kinds, "Unguarded", "X.T @ X")
    yield "|---|" + "--:|" * (len(kinds) + 6)
    for (name, dtype), group in group_rows(rows, "name", "dtype").items():
        jaxols_result = [row["results"][JAXOLS] for row in group]
        peers = [row["results"][row["ratios"][STABLE]["peer"]] for row in group]
        seconds = sorted(result["seconds"] for result in jaxols_result)
        others = {label: ratio for row in group for label, ratio in row["ratios"].items()}
        yield format_line(
            f"{name}, {dtype}",
            f"{format_milliseconds(seconds[0])} to {format_milliseconds(seconds[-1])}",
            f"{max(result['error'] for result in jaxols_result):.0e}",
            f"{max(peer['error'] for peer in peers if is_accurate(peer, dtype)):.0e}",
            f"{report.get_first_call_seconds(group):.1f} s",
            *(
                format_speed_up(row["ratios"][STABLE]) + " †" * (not is_accurate(peer, dtype))
                for row, peer in zip(group, peers, strict=True)
            ),
            *(
                format_speed_up(others[label]) if label in others else ""
                for label in (UNGUARDED, LIMIT)
            ),
        )


def build_section(run):
    """Return the name and the paragraphs of the section for `run`."""
    heading = f"Measured on {run['machine']}."
    if "costs" in run:
        return "costs", [heading, run["costs"]]
    suites = {suite: rows for (suite,), rows in group_rows(run["rows"], "suite").items()}
    if "gpu" in suites:
        return "gpu", [heading, "\n".join(generate_table(suites["gpu"]))]
    parts = [heading, "\n".join(report.generate_headlines(run["rows"]))]
    for suite in sorted(suites, key=lambda suite: (*BY_KIND, suite).index(suite)):
        lines = (generate_table_by_kind if suite in BY_KIND else generate_table)(suites[suite])
        parts += [f"### {suite.capitalize()}", "\n".join(lines)]
    return "cpu", parts


def write_section(page, name, paragraphs):
    before, _, after = re.split(f"<!-- /?{name} -->", page.read_text())
    page.write_text(
        "\n\n".join([f"{before}<!-- {name} -->", *paragraphs, f"<!-- /{name} -->{after}"])
    )


def draw_chart(run, path):
    rows = [row for row in run["rows"] if row["suite"] in BY_KIND and row["dtype"] == "float32"]
    figure, ax = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for (kind,), group in group_rows(rows, "kind").items():
        ratios = [row["ratios"][STABLE]["ratio"] for row in group]
        ax.plot(ratios, [row["name"] for row in group], "o", label=kind)
    ax.axvline(1, color="gray", linewidth=1)
    ax.set(xlabel=f"Speed-up over the {STABLE}, in float32\n{run['machine']}", xlim=0)
    ax.invert_yaxis()
    ax.grid(axis="y", alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="files that --save wrote")
    parser.add_argument("--chart", type=Path, help="draw the first run's plain fits here")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to rewrite")
    parser.add_argument("--readme", type=Path, default=README, help="the README to rewrite")
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.runs]
    for name, paragraphs in map(build_section, runs):
        write_section(options.page, name, paragraphs)
        if name == "cpu":
            write_section(options.readme, name, paragraphs[:2])
    if options.chart:
        draw_chart(runs[0], options.chart)


if __name__ == "__main__":
    main()
