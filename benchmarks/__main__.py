"""Time jaxols beside its peers: `python -m benchmarks [SUITE ...] [-k TEXT] [--save FILE]`."""

import argparse
import concurrent.futures
import json
import pkgutil
import time
from pathlib import Path

import jax

from . import machine, report, suites
from .harness import JAXOLS, WorkerPool, load_cases


def main():
    machine.prepare_environment()
    on_gpu, start = jax.default_backend() == "gpu", time.perf_counter()
    available = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    default_suites = ["gpu"] if on_gpu else [name for name in available if name != "gpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=default_suites, help=", ".join(available))
    parser.add_argument(
        "-k", default="", help="only cases whose name, kind and dtype hold this text"
    )
    parser.add_argument("--peers", nargs="*", help="only peers whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    parser.add_argument("--limit", type=float, default=120, help="seconds for a peer to answer")
    parser.add_argument("--save", type=Path, help="write the figures to this JSON file")
    options = parser.parse_args()

    selected = [
        (suite, index, case)
        for suite in options.suites
        for index, case in enumerate(load_cases(suite))
        if options.k in f"{case.name}, {case.kind}, {case.dtype}"
    ]
    workers, rows = WorkerPool(options.rounds, options.limit, spare_cores=on_gpu), []
    print(machine.describe_machine(), flush=True)
    # Beside a GPU the cores are idle, and make the data of later cases meanwhile.
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        datasets = (pool.map if on_gpu else map)(lambda item: item[2].make(), selected)
        for (suite, index, case), arrays in zip(selected, datasets, strict=True):
            name_filters = [""] if options.peers is None else [JAXOLS, *options.peers]
            names = [name for name in case.contenders if any(part in name for part in name_filters)]
            rows.append(report.build_row(suite, case, workers.run(suite, index, names, arrays)))
            if options.save:
                options.save.write_text(
                    json.dumps({"machine": machine.describe_machine(), "rows": rows})
                )
            print(report.format_row(rows[-1]))
            print(
                f"  case {len(rows)} of {len(selected)}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
    print("", *report.generate_headlines(rows), sep="\n")


if __name__ == "__main__":
    main()
