"""Draws the pictures of the manual, and saves them in a directory: pictures.py docs/images"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from jaxols import plot

rng = np.random.default_rng(3)
x = rng.uniform(-1, 2.5, 40)
y = 3 + x + rng.normal(size=40)
correlated = rng.normal(size=(30, 1)) + 0.5 * rng.normal(size=(30, 6))
noisy = correlated @ [2, -1, 1, 0, 0, 0.5] + 2 * rng.normal(size=30)


def panels(figure):
    kinds = "fitted", "quantiles", "scale", "leverage"
    for ax, kind in zip(figure.subplots(2, 2).flat, kinds, strict=True):
        plot.residuals(x, y + x**2, kind, ax=ax)


pictures = {
    "projection": lambda figure: plot.projection(
        [[4, 1], [0, 4], [0, 0]], [3, 2.2, 2.6], ax=figure.add_subplot(projection="3d")
    ),
    "fit": lambda figure: plot.fit(x, y, ax=figure.add_subplot()),
    "residuals": panels,
    "descent": lambda figure: plot.descent(x, y, 30, step_size=0.0088, ax=figure.add_subplot()),
    "ridge_path": lambda figure: plot.ridge_path(correlated, noisy, ax=figure.add_subplot()),
}

for name, draw in pictures.items():
    figure = plt.figure(figsize=(6.4, 6.4 if name == "projection" else 4.4), layout="constrained")
    draw(figure)
    figure.canvas.draw()
    image = np.array(figure.canvas.buffer_rgba())
    plt.close(figure)
    inked = np.flatnonzero((image < 255).any((1, 2)))
    if len(sys.argv) > 1:
        plt.imsave(Path(sys.argv[1], f"{name}.png"), image[max(inked[0] - 8, 0) : inked[-1] + 8])
    print(f"{name}: {len(inked)} rows of pixels")
    assert len(inked) > 200
