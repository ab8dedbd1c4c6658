"""An `Inference` as tables, in text and in HTML."""

import dataclasses
import html
import math
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._model.conversion import is_traced
from .._model.status import explain_status
from .._stored import stored_as

_HEADER = "", "coef", "std err", "t", "P>|t|", "[0.025", "0.975]"
_MIN_RELIABLE_CLUSTERS = 30
_HIGH_INFLATION = 1000


class _Table(NamedTuple):
    title: str
    facts: list[tuple[str, str]]
    rows: list[tuple[str, ...]]


@stored_as("jaxols")
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A table for each target, and footnotes. It prints as text, or as HTML in a notebook.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> report = result.summary(names=["dose"], notes=["From the pilot study."])
        >>> print(str(report).splitlines()[-1])
        [2] From the pilot study.
    """

    tables: list[_Table]
    notes: list[str]

    def __repr__(self) -> str:
        notes = (
            textwrap.fill(f"[{i}] {note}", 80, subsequent_indent="    ", break_on_hyphens=False)
            for i, note in enumerate(self.notes, 1)
        )
        return "\n\n".join([*map(_format_text, self.tables), "\n".join(notes)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
        return f"<div>{''.join(map(_format_html, self.tables))}<ol>{notes}</ol></div>"


def _get_display_width(text: str) -> int:
    """Return the terminal width of `text`: accents take no cell, East Asian characters two."""
    wide = (unicodedata.east_asian_width(c) in "WF" for c in text if not unicodedata.combining(c))
    return sum(1 + is_wide for is_wide in wide)


def _format_text(table: _Table) -> str:
    rows = [_HEADER, *table.rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = [
        name
        + " " * (widths[0] - _get_display_width(name))
        + "".join(cell.rjust(max(w, 8) + 2) for cell, w in zip(cells, widths[1:], strict=True))
        for name, *cells in rows
    ]
    statistics = [f"{name:<14}{value:>16}" for name, value in table.facts]
    pairs = [
        f"{left}    {right}" for left, right in zip(statistics[::2], statistics[1::2], strict=True)
    ]
    separator = "-" * max(len(lines[0]), len(pairs[0]))
    return "\n".join([table.title, separator, *pairs, separator, *lines, separator])


def _format_html(table: _Table) -> str:
    def format_cells(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    statistics = [
        format_cells("th", [name]) + format_cells("td", [value]) for name, value in table.facts
    ]
    statistics_html = "".join(
        f"<tr>{a}{b}</tr>" for a, b in zip(statistics[::2], statistics[1::2], strict=True)
    )
    body = "".join(
        f"<tr>{format_cells('th', row[:1])}{format_cells('td', row[1:])}</tr>" for row in table.rows
    )
    return (
        f"<table>{format_cells('caption', [table.title])}{statistics_html}</table>"
        f"<table><thead><tr>{format_cells('th', _HEADER)}</tr></thead><tbody>{body}</tbody></table>"
    )


def _format_number(value: float, digits: int = 5) -> str:
    return "-" if math.isnan(value) else f"{value:.{digits}g}"


def _format_probability(log_probability: float) -> str:
    """Format a probability from its logarithm, so that a tiny one does not underflow to zero."""
    if not -1e5 < log_probability < -9:
        return _format_number(math.exp(log_probability), 3)
    exponent = math.floor(log_probability / math.log(10))
    mantissa, carry = f"{math.exp(log_probability - exponent * math.log(10)):.2e}".split("e")
    return f"{mantissa}e{exponent + int(carry):03d}"


def _build_labels(names: Iterable[Any] | None, count: int, intercept: bool) -> list[str]:
    column_count = count - intercept
    if names is None:
        names = [f"x{j}" for j in range(column_count)]
    texts = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(texts) not in (column_count, count):
        raise ValueError(
            f"names must have one entry for each of the {count} parameters, or for each of the "
            f"{column_count} columns of X, but has {len(texts)}."
        )
    # A line break or an escape sequence in a name would garble the table.
    texts = [
        "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)
        for text in texts
    ]
    return ["intercept"] * (count - len(texts)) + texts


def build_report(result: Any, names: Iterable[Any] | None, notes: Iterable[str]) -> Report:
    if is_traced(result.params):
        raise TypeError("summary() needs concrete values. Call it outside jit, vmap and grad.")
    if result.status.ndim:
        raise ValueError(
            f"summary() shows one fit, but this is a batch of shape {result.status.shape}. Pick a "
            "member with jax.tree.map(lambda a: a[i], result)."
        )
    names = result.fit._names.X if names is None else names
    labels = _build_labels(names, len(result.params), result._has_intercept)
    test, limits = result.f_test, np.asarray(result.conf_int())
    columns = result.params, result.stderr, result.tvalues, result.log_pvalues
    cells = np.stack([*columns, limits[..., 0], limits[..., 1]], -1).reshape(len(labels), -1, 6)
    overall = [result.fit.r2, result.r2_adjusted, result.sigma, result.log_likelihood]
    overall += [result.aic, result.bic, test.fvalue, test.log_pvalue]
    identified = np.asarray(result.identified)

    def format_row(name: str, is_identified: bool, numbers: np.ndarray) -> tuple[str, ...]:
        coef, stderr, t, log_p, low, high = numbers.tolist()
        if not is_identified:
            return name, _format_number(coef), "not identified", "-", "-", "-", "-"
        formatted = (
            _format_number(coef),
            _format_number(stderr),
            _format_number(t, 4),
            _format_probability(log_p),
        )
        return name, *formatted, _format_number(low), _format_number(high)

    tables = []
    for k, statistics in enumerate(np.stack(overall, -1).reshape(-1, len(overall)).tolist()):
        r2, r2_adjusted, sigma, log_likelihood, aic, bic, f, log_p = statistics
        formatted = {
            "Observations": str(result.nobs),
            "R-squared": _format_number(r2),
            "Residual dof": str(result.dof),
            "Adj. R-squared": _format_number(r2_adjusted),
            f"F({test.restrictions}, {test.dof})": _format_number(f),
            "P>F": _format_probability(log_p),
            "Sigma": _format_number(sigma),
            "Log-likelihood": _format_number(log_likelihood, 6),
            "AIC": _format_number(aic, 6),
            "BIC": _format_number(bic, 6),
        }
        title = "Least squares" + f", target {k}" * (result.params.ndim > 1)
        tables.append(
            _Table(
                title,
                [*formatted.items()],
                [*map(format_row, labels, identified, cells[:, k], strict=True)],
            )
        )
    user_notes = [notes] if isinstance(notes, str) else map(str, notes)
    return Report(tables, [*_generate_footnotes(result, labels, test), *user_notes])


def _generate_footnotes(result: Any, labels: list[str], test: Any) -> Iterator[str]:
    """Yield a note that names the covariance estimator, and then any warnings."""
    sandwich, meat = result._sandwich, result._sandwich.meat
    counts = [] if meat.clusters is None else np.asarray(meat.clusters).tolist()
    clusters = f", with {' and '.join(map(str, counts))} clusters" * bool(counts)
    yield f"Standard errors are {result._covariance_name}{clusters}."
    if result.fit.status:
        yield explain_status(np.asarray(result.fit.status), result.fit.coef.dtype)
    if np.isnan(result.sigma).all():
        if not result.fit.status:
            yield "There are no residual degrees of freedom, or no two labelled clusters."
        return
    if counts and min(counts) < _MIN_RELIABLE_CLUSTERS:
        yield "With so few clusters, the standard errors tend to be too small."
    if unidentified := [
        n
        for n, is_identified in zip(labels, np.asarray(result.identified), strict=True)
        if not is_identified
    ]:
        yield (
            f"Not identified, because columns depend on each other: {', '.join(unidentified)}. The "
            "values shown are those of least norm."
        )
    if sandwich.inflation > _HIGH_INFLATION:
        yield f"Nearly dependent columns inflate a variance about {sandwich.inflation:.1g} times."
    if meat.saturated:
        yield (
            f"Rows with a leverage of one ({meat.saturated}) say nothing of their own variance, so "
            "the standard errors of the parameters that they determine are too small."
        )
    if np.isnan(result.stderr).any():
        negative = "negative, as two-way clustering allows, or " * (len(counts) > 1)
        yield (
            f"Where no standard error is shown, the variance is {negative}zero up to rounding: "
            "the residuals that bear on that parameter vanish, or cancel within each cluster."
        )
    if np.isnan(test.fvalue).any() and test.restrictions:
        yield "There is no overall F test, because the covariance is not positive definite."
    if np.any(sandwich.is_exact(np.asarray(result.dof))):
        yield "The fit is exact up to rounding, so the standard errors and tests mean little."
    if result._overall is not None:
        yield "The columns hold a constant, so R-squared and F are as with an intercept."
    elif not result._has_intercept:
        yield "There is no intercept, so R-squared is uncentred."
