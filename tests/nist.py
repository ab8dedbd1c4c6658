"""NIST's Statistical Reference Datasets for linear regression, read from `JAXOLS_NIST_DIR`."""

import json
import os
import re
from fractions import Fraction
from pathlib import Path

import numpy as np

DIRECTORY = os.environ.get("JAXOLS_NIST_DIR")
NAMES = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NAMES += [f"Wampler{i}" for i in range(1, 6)]


def load(name, dtype):
    """Return `(X, y, certified)`, with each entry of `X` and `y` rounded once to `dtype`."""
    certified = json.loads((Path(DIRECTORY) / "certified.json").read_text())[name]
    rows = [[Fraction(value) for value in row] for row in certified["x"]]
    if certified["degree"]:
        rows = [[x**power for power in range(1, certified["degree"] + 1)] for (x,) in rows]
    return (
        np.array(rows, float).astype(dtype),
        np.array(certified["y"], float).astype(dtype),
        certified,
    )


def read_documented_digits(dtype):
    """Return the digits that docs/accuracy.md lists, as `{name: (default, with rtol=0)}`."""
    page = (Path(__file__).parents[1] / "docs" / "accuracy.md").read_text()
    table = page.split(f"| {np.dtype(dtype)} | jaxols |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| (\w+) \| ([\d.]+) \| ([\d.]+) \|", table, re.MULTILINE)
    return {name: (float(default), float(refined)) for name, default, refined in rows}


def count_correct_digits(actual, expected):
    """Return the number of correct digits in the least accurate entry, from 0 to 15."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    error = np.max(np.abs(actual - expected) / np.where(expected == 0, 1, np.abs(expected)))
    return float(np.clip(-np.log10(max(error, 1e-15)), 0, 15)) if np.isfinite(error) else 0.0
