"""The rows of data that read no latent value, whose likelihood needs no estimate."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_pmmh.compiler.rewrites import prepare
from pymc_pmmh.model.layout import Layout, Rows
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.graphs import substitute


class ExactTerms:
    def __init__(self, structure: Structure, layouts: Sequence[Layout]) -> None:
        self._structure, self._layouts = structure, layouts
        self.rows = [rows for layout in layouts for rows in layout.masked_rows]
        for term in structure.exact_terms:
            flat = np.flatnonzero(np.broadcast_to(term.present, structure.trial.shape(term.logp)))
            self.rows.append(Rows(term, flat, *np.full((2, len(flat)), -1)))

    def _graph(self, parts: Sequence[Rows]) -> Variable:
        structure = self._structure
        # Any latent values will do, provided that each row is checked on its own.
        latents = [structure.placeholders[rv] for rv in structure.latents]
        latents += [v for layout in self._layouts for own in layout.latents for v in own.hidden]
        graphs = [prepare([rows.term.logp], structure.trial, -np.inf)[0] for rows in parts]
        graphs = substitute(graphs, {v: pt.as_tensor(structure.trial[v]) for v in latents})
        picked = [graph.ravel()[rows.flat] for graph, rows in zip(graphs, parts, strict=True)]
        return pt.concatenate([pt.zeros(0), *picked]).astype("float64")

    @property
    def masked(self) -> Variable:
        """The total of those rows whose fellows do read a latent value."""
        return self._graph([rows for own in self._layouts for rows in own.masked_rows]).sum()

    @cached_property
    def _log_densities(self) -> Callable[..., Any]:
        return self._structure.parameters.compile([self._graph(self.rows)])

    def by_row(self, theta: np.ndarray) -> np.ndarray:
        """The log density of each of the `rows`, end to end."""
        return self._log_densities(theta)[0] if self.rows else np.zeros(0)

    def total(self, theta: np.ndarray) -> float:
        return float(self.by_row(theta).sum()) if self.rows else 0.0

    def explain(self, theta: np.ndarray) -> str:
        values = self.by_row(theta)
        first = int(np.argmin(np.isfinite(values)))
        rows, k = [(rows, k) for rows in self.rows for k in range(len(rows.flat))][first]
        place = f"position {rows.flat[k]}"
        for layout in self._layouts:  # A time is clearer, as positions skip the gaps in the data.
            if (
                layout.is_process
                and rows.time[k] >= 0
                and any(rows is r for r in layout.masked_rows)
            ):
                place = f"time {layout.timeline.times[rows.unit[k], rows.time[k]]:g}"
        return (
            f"the log density of '{rows.term.name}' is {values[first]} at {place}. Look there for "
            "a scale of zero, another invalid parameter, or an impossible value"
        )
