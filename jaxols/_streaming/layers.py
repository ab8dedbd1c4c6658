"""Splits a chunk with a leading axis of layers into one chunk for each layer."""

from typing import Any

import numpy as np

from .._model.conversion import as_numbers, unwrap_array


class Layers:
    """A stream's layer count, equal in all chunks. `y` and `weights` are per layer or shared."""

    def __init__(self) -> None:
        self.count: int | None = None
        self.started = False
        self.y_has_layers: bool | None = None

    def format_title(self, layer: int) -> str:
        return "" if self.count is None else f"layer {layer} of "

    def split(self, chunk: Any) -> list[tuple]:
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            length_text = f" of length {len(chunk)}" if isinstance(chunk, tuple | list) else ""
            raise TypeError(
                f"a chunk must be (X, y) or (X, y, weights), but this is a {type(chunk).__name__}"
                f"{length_text}. To fit one pair of arrays, use fit."
            )
        X, y, weights = map(unwrap_array, (*chunk, None)[:3])
        X = X if hasattr(X, "shape") else as_numbers("X", X)
        layer_count = len(X) if len(X.shape) == 3 else None
        if layer_count == 0 or (self.started and layer_count != self.count):
            mismatch_text = (
                f", but the chunks before had {self.count or 'no'} layers" * self.started
            )
            raise ValueError(
                f"X has shape {tuple(X.shape)}{mismatch_text}. Give every chunk the same layers."
            )
        self.count, self.started = layer_count, True
        if layer_count is None:
            return [(X, y, weights)]
        X, y = as_numbers("X", X), as_numbers("y", y)
        is_y_per_layer = self._has_layers(X.shape, y.shape)
        are_weights_per_layer = np.ndim(weights) == 2
        if are_weights_per_layer and np.shape(weights) != X.shape[:2]:
            raise ValueError(
                f"weights must have shape {X.shape[1:2]} or {X.shape[:2]}, but has shape "
                f"{np.shape(weights)} and X has shape {X.shape}."
            )
        return [
            (X[i], y[i] if is_y_per_layer else y, weights[i] if are_weights_per_layer else weights)
            for i in range(layer_count)
        ]

    def _has_layers(self, x: tuple[int, ...], y: tuple[int, ...]) -> bool:
        is_per_layer, is_shared = y[:2] == x[:2] and len(y) < 4, y[:1] == x[1:2] and len(y) < 3
        if not (is_per_layer or is_shared):
            raise ValueError(
                f"X has shape {x}, which is read as (layers, n, p), so y must have {x[1]} rows, "
                f"with or without that first axis, but has shape {y}. If the leading axes all "
                "count rows, pass X.reshape(-1, X.shape[-1]) and reshape y alike."
            )
        if is_per_layer != is_shared:
            self.y_has_layers = is_per_layer
        elif self.y_has_layers is None:
            raise ValueError(
                f"y has shape {y}, which may be (layers, n) or (n, k), as X has shape {x}. Pass it "
                "as (layers, n, k), or begin with a chunk of another length."
            )
        return self.y_has_layers
