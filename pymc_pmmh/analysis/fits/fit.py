"""A fit beside the model that it came from."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata

from pymc_pmmh import stats as stored
from pymc_pmmh.analysis.fits.migration import from_format_1
from pymc_pmmh.analysis.fits.reading import by_label, read_stats
from pymc_pmmh.estimators.likelihood import Estimate, Likelihood, Tuning
from pymc_pmmh.model.digests import data_checksum
from pymc_pmmh.model.names import dims_in_fit
from pymc_pmmh.process.graphs import rebuild


class Fit:
    """A fit's stats, in today's format, and the likelihood that made them.

    Draws are numbered chain after chain. The model's data are checked at once, and the rest of it
    by `same_model.check_same_model`.
    """

    def __init__(
        self, idata: xr.DataTree, model: pm.Model | None, latent: Any, guide: Any = "auto",
        estimator: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        self.idata, self.model = idata, pm.modelcontext(model)
        self.stats = read_stats(idata)
        self.is_format_1 = "format" not in self.stats
        if self.is_format_1:
            self.stats = from_format_1(idata, self.stats, self.model, latent)
        if (self.stats["data_checksum"] != data_checksum(self.model)).any():
            raise ValueError(
                "The model's data differ from those of the fit. Build the model with the same "
                "observations, covariates and times, and undo any later `pm.set_data`."
            )
        self.latent = json.loads(self.stats["latent"].values[0, 0]) if latent is None else latent
        self.likelihood = Likelihood(self.model, self.latent, guide, estimator)
        self.parameters = self.likelihood.parameters
        self.shape = self.stats.sizes["chain"], self.stats.sizes["draw"]
        self.size = self.shape[0] * self.shape[1]
        self._columns = {
            name: values.values.reshape(self.size, *values.shape[2:])
            for name, values in self.stats.items()
        }
        self._tunings: dict[bytes, Tuning] = {}
        widths = [self._columns[name][0].size for name in ("u_theta", "u_seed", "position")]
        sizes = [self.parameters.size, self.likelihood.units, len(self.parameters.discrete)]
        if widths != [size or 1 for size in sizes]:
            raise ValueError(
                "The model has other parameters or latent variables than the fit. Pass the same "
                "`model`, `latent` and `estimator` that PMMH had."
            )
        self.has_same_guide = self.row(0)["has_guide"] == self.likelihood.has_guide
        self.thetas, self.positions = stored.read_theta_and_position(self.parameters, self._columns)

    @cached_property
    def posterior(self) -> xr.Dataset:
        """The posterior at the chains and draws of `stats`."""
        return self.idata["posterior"].to_dataset().reindex_like(self.stats["lp"], copy=False)

    def labels(self, dim: str, length: int) -> pd.Index:
        """A dim's labels in the model, which a fit that was sorted or sliced no longer has."""
        return pd.Index(list(self.model.coords.get(dim) or range(length)))

    def labelled(self, name: str) -> xr.DataArray:
        """A variable of the posterior, with the model's dims and coords in the model's order."""
        if name not in self.posterior:
            raise ValueError(f"The fit has no draws of '{name}': keep it in `var_names`.")
        structure = self.likelihood.structure
        shape = structure.trial.shape(rebuild([self.model[name]], structure.placeholders)[0])
        values, dims = self.posterior[name], dims_in_fit(self.model, name, len(shape))
        numbered = tuple(f"{name}_dim_{axis}" for axis in range(len(shape)))
        if set(numbered) <= set(values.dims):  # A ZarrTrace names no dim unless all have coords.
            dims = numbered
        coords = coords_and_dims_for_inferencedata(self.model)[0]
        labels = [(dim, self.stats.indexes[dim]) for dim in ("chain", "draw")]
        labels += [(d, pd.Index(coords.get(d, range(n)))) for d, n in zip(dims, shape, strict=True)]
        return by_label(values, labels)

    def draws(self, name: str) -> np.ndarray:
        """The values of `labelled(name)`, with one first axis for the draws of all chains."""
        values = self.labelled(name).values
        return values.reshape(self.size, *values.shape[2:])

    def aligned(self, values: xr.DataArray, shape: tuple[int, ...]) -> np.ndarray:
        """Values for a variable of this shape, with axes that broadcast against its draws."""
        dims = dims_in_fit(self.model, values.name, len(shape))
        labels = {dim: self.stats.indexes[dim] for dim in ("chain", "draw")}
        labels |= {dim: self.labels(dim, length) for dim, length in zip(dims, shape, strict=True)}
        if not set(values.dims) <= set(labels):
            raise ValueError(f"'{values.name}' has the dims {tuple(labels)}, not {values.dims}.")
        own = {dim: labels[dim] for dim in labels if dim in values.dims}
        values = values.assign_coords({d: own[d] for d in own if d not in values.indexes})
        absent = tuple(axis for axis, dim in enumerate(labels) if dim not in own)
        return np.expand_dims(by_label(values, list(own.items())).values, absent)

    def thetas_as_they_stand(self) -> np.ndarray:
        """θ as the posterior has it, edits included. The stats have what `var_names` left out."""
        thetas = self.thetas.copy()
        for rv, span in zip(self.parameters.rvs, self.parameters.spans.values(), strict=True):
            if rv.name in self.posterior:
                thetas[:, span] = self.draws(rv.name).reshape(self.size, -1)
        return thetas

    def spread(self, count: int) -> np.ndarray:
        """Some draws, evenly spaced through all chains."""
        return np.unique(np.linspace(0, self.size - 1, count).astype(int))

    def row(self, draw: int) -> dict[str, Any]:
        return {name: values[draw] for name, values in self._columns.items()}

    def tuning(self, draw: int) -> Tuning:
        key = self._columns["u_tuning"][draw].tobytes()
        if key not in self._tunings:
            self._tunings[key] = stored.read_tuning(self.likelihood, self.row(draw))
        return self._tunings[key]

    def fresh(self, draw: int, rng: np.random.Generator) -> Estimate:
        """A new estimate at a draw's θ, under its chain's settings."""
        seeds = self.likelihood.new_seeds(rng)
        return self.likelihood.estimate(self.thetas[draw].copy(), seeds, self.tuning(draw))

    def rerun(self, draw: int) -> Estimate:
        """The estimate that a draw's θ, seeds and settings give on this machine."""
        return stored.read_estimate(self.likelihood, self.row(draw), self.tuning(draw))

    def held(self, draw: int) -> Estimate | None:
        """The very estimate that a draw held, or None if it cannot be rebuilt here.

        Another CPU or version changes the last digits, which a filter can amplify.
        """
        estimate = self.rerun(draw)
        same = np.isclose(estimate.log_z, self._columns["log_z_hat"][draw], rtol=1e-12, atol=1e-9)
        return estimate if same else None


def most_central(draws: np.ndarray) -> int:
    """The number of the row that lies nearest the middle of them all."""
    scaled = (draws - np.median(draws, axis=0)) / (draws.std(axis=0) + 1e-300)
    return int((scaled**2).sum(axis=1).argmin())
