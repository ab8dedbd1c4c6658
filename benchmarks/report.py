"""Turns timings into ratios, and ratios into text."""

import collections
import math
import statistics

from .harness import JAXOLS, STABLE, UNGUARDED, is_accurate, select_peers


def build_row(suite, case, results):
    """The figures of one case, with the speed-up over the fastest of each kind of peer."""
    times = {name: result["seconds"] for name, result in results.items() if "seconds" in result}
    ratios = {}
    for label in case.against if JAXOLS in times else ():
        if peer := min(select_peers(case, times, label), key=times.get, default=None):
            spread = math.hypot(results[peer]["spread"], results[JAXOLS]["spread"])
            ratios[label] = dict(peer=peer, ratio=times[peer] / times[JAXOLS], spread=spread)
    names = dict(suite=suite, name=case.name, kind=case.kind, dtype=case.dtype)
    return names | dict(results=results, ratios=ratios, unlike=case.unlike)


def format_title(row):
    return ", ".join(filter(None, (row["name"], row["kind"], row["dtype"])))


def format_milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def format_ratio(ratio):
    return f"{ratio:.{1 if ratio >= 1 else 2}f}x"


def format_speed_up(ratio):
    return f"{format_ratio(ratio['ratio'])} ±{ratio['spread']:.0%}"


def format_caveats(row, name):
    """What a reader must know about a contender's time."""
    if name in row["unlike"]:
        return " (another criterion)"
    result = row["results"][name]
    # The other jaxols contender runs on other data, and has no reference.
    wrong = not is_accurate(result, row["dtype"]) and not name.startswith(f"{JAXOLS},")
    scaled = f" (scaled from {100 * result['fraction']:.2g}% of the batch)"
    return " (wrong)" * wrong + scaled * (result["fraction"] < 1)


def format_row(row):
    lines = [f"\n{format_title(row)}"]
    for name, result in row["results"].items():
        if "failure" in result:
            lines.append(f"  {name:28} {result['failure']}")
            continue
        line = (
            f"  {name:28} {format_milliseconds(result['seconds']):>7} ms ±{result['spread']:<4.0%}"
        )
        line += f" error {result['error']:.0e}  first call {result['first']:4.1f} s"
        lines.append(line + format_caveats(row, name))
    lines += [
        f"  {format_speed_up(ratio)} the speed of {ratio['peer']}"
        for ratio in row["ratios"].values()
    ]
    return "\n".join(lines)


def group_rows(rows, *keys):
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def get_first_call_seconds(rows):
    """Of jaxols, for cases that share a program. Only one of them compiles it."""
    return max(row["results"][JAXOLS]["first"] for row in rows)


def generate_headlines(rows):
    """A table of the geometric mean and the worst case, for the suites that take every kind."""
    yield "| Work | Cases | Geometric mean | Worst case | Largest error | First call |"
    yield "|---|--:|--:|--:|--:|--:|"
    plain = [row for row in rows if row["suite"] in ("tall", "batch") and STABLE in row["ratios"]]
    for (suite, dtype), group in group_rows(plain, "suite", "dtype").items():
        ratios = [row["ratios"][STABLE]["ratio"] for row in group]
        firsts = [get_first_call_seconds(same) for same in group_rows(group, "name").values()]
        figures = format_ratio(statistics.geometric_mean(ratios)), format_ratio(min(ratios))
        durations = f"{min(firsts):.1f} to {max(firsts):.1f} s"
        work = f"{suite.capitalize()}, {dtype}"
        error = max(row["results"][JAXOLS]["error"] for row in group)
        yield f"| {work} | {len(group)} | {' | '.join(figures)} | {error:.0e} | {durations} |"
    float32 = [row["ratios"] for row in plain if row["dtype"] == "float32"]
    if ratios := [ratios[UNGUARDED]["ratio"] for ratios in float32 if UNGUARDED in ratios]:
        figures = format_ratio(statistics.geometric_mean(ratios)), format_ratio(min(ratios))
        work = "Both, float32, over unguarded normal equations"
        yield f"| {work} | {len(ratios)} | {' | '.join(figures)} | | |"
