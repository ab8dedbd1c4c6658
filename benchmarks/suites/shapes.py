"""Wide and many-target fits."""

from ..fits import make_case

CASES = [make_case((509, 16_001)), make_case((20_011, 250), targets=(500,))]
