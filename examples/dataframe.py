"""Did training raise wages? A regression on a dataframe, with errors clustered by firm."""

import numpy as np
import pandas as pd

import jaxols
from jaxols.frame import ols

rng = np.random.default_rng(0)
firm = rng.integers(60, size=2000)
workers = pd.DataFrame(
    {
        "firm": [f"firm {number}" for number in firm],
        "trained": firm % 2,  # Whole firms were trained, so their workers are not independent.
        "years of tenure": rng.uniform(0, 30, 2000),
        "sector": rng.choice(["energy", "retail", "transport"], 2000),
    }
)
noise = rng.normal(0, 0.1, 60)[firm] + rng.normal(0, 0.2, 2000)
workers["wage"] = np.exp(3 + 0.1 * workers["trained"] + 0.01 * workers["years of tenure"] + noise)
workers.loc[::50, "wage"] = np.nan

formula = "np.log(wage) ~ trained + `years of tenure` + sector"
result = ols(formula, workers, cov=jaxols.Cluster("firm"))
print(result.summary())

recruits = pd.DataFrame({"trained": [0, 1], "years of tenure": 0, "sector": "retail"})
print("Wages of an untrained and a trained recruit:", np.exp(result.predict(recruits)).round(2))

effect = result.table().loc["trained"]
assert effect["low"] < 0.1 < effect["high"] and result.dropped == 40
