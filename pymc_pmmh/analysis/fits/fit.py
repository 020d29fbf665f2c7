"""A fit beside the model that it came from."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from rich.progress import track

from pymc_pmmh import stats as stored
from pymc_pmmh.analysis.fits.lost_states import has_lost_state
from pymc_pmmh.analysis.fits.migration import from_format_1
from pymc_pmmh.analysis.fits.same_model import other_likelihood, other_priors
from pymc_pmmh.estimators.likelihood import Estimate, Likelihood, Tuning
from pymc_pmmh.model.digests import data_checksum
from pymc_pmmh.model.structure import dims_in_fit
from pymc_pmmh.process.graphs import rebuild

type Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""By name, a variable's dims and its values."""


def _sample_stats(idata: xr.DataTree) -> xr.Dataset:
    """PMMH's stats under their own names, for the draws that every chain has completed."""
    if "sample_stats" not in getattr(idata, "children", ()):
        raise TypeError(
            "This needs the result of `pm.sample(step=PMMH())`, with its `sample_stats`."
        )
    stats = idata["sample_stats"].to_dataset()
    stats = stats.rename({name: name.removeprefix("sampler_0__") for name in stats.data_vars})
    if "made_by" in stats and (stats["format"] > stored.FORMAT).any():
        raise ValueError(
            f"This fit has a later format than this version reads. It was made by "
            f"{stats['made_by'].values.flat[0]}: upgrade pymc_pmmh."
        )
    if "u_theta" not in stats:
        raise ValueError("This fit has no PMMH stats: it was not sampled with `step=PMMH()`.")
    if not {"chain", "draw"} <= set(stats.dims):
        raise ValueError("This fit has lost a dim. Select with a list, as in `sel(chain=[0])`.")
    # The store of a killed run still holds its warm-up, and has room for draws never made. The kill
    # may also have come between two stats of a draw, of which `format` is written last.
    made = (stats["moves"] > 0) & (stats.get("format", 1) > 0) & ~stats.get("in_warmup", np.False_)
    if "_sampling_state" in idata:
        made &= stats["draw"] < idata["_sampling_state"]["draw_idx"]
    wanted = [name for name in stats.data_vars if not name.startswith(("warning", "in_warmup"))]
    stats = stats[wanted].isel(draw=made.all("chain").values).transpose("chain", "draw", ...)
    for dim in ("chain", "draw"):  # Draws may have been dropped from the posterior alone.
        if "posterior" in idata and dim in idata["posterior"].coords:
            stats = stats.isel({dim: np.isin(stats[dim], idata["posterior"][dim])})
    if not stats["moves"].size:
        raise ValueError("This fit has no draws: it was stopped before the end of warm-up.")
    return (stats.sortby("draw") if stats.indexes["draw"].is_unique else stats).load()


def _by_label(values: xr.DataArray, labels: list[tuple[str, pd.Index]]) -> xr.DataArray:
    """A variable with these dims and labels, in this order."""
    dims = tuple(dim for dim, _ in labels)
    if set(values.dims) != set(dims):
        raise ValueError(
            f"'{values.name}' has the dims {values.dims} in the fit, but needs {dims}. "
            "Pass the whole fit."
        )
    for dim, wanted in labels:
        found = values.get_index(dim)
        if found.equals(wanted):
            continue
        if not found.is_unique:
            raise ValueError(f"The labels of '{dim}' repeat, so the fit must keep their order.")
        positions = found.get_indexer(wanted)
        if len(missing := wanted[positions < 0]):
            raise ValueError(
                f"The fit's '{values.name}' lacks {len(missing)} of the model's {len(wanted)} "
                f"labels along '{dim}', such as {missing.tolist()[-1]!r}. It was cut short, or has "
                "other coords. Pass the whole fit, and select from the result."
            )
        values = values.isel({dim: positions})
    return values if values.dims == dims else values.transpose(*dims)


def with_progress[T](items: Iterable[T], description: str, progressbar: bool) -> Iterator[T]:
    return iter(track(items, description, transient=True, disable=not progressbar))


def as_dataset(
    variables: Variables, coords: Mapping[str, Any], samples: Mapping[str, Any]
) -> xr.Dataset:
    """With the labels of the chains and draws in `samples`, if the values have an axis of draws."""
    shape = tuple(map(len, samples.values()))
    dataset = xr.Dataset(
        {
            name: ((*samples, *dims), values.reshape(shape + values.shape[bool(samples) :]))
            for name, (dims, values) in variables.items()
        },
        attrs={"sample_dims": list(samples)},
    )
    known = {**coords, **samples}
    labelled = [dim for dim in dataset.dims if known.get(dim) is not None]
    return dataset.assign_coords({dim: list(known[dim]) for dim in labelled})


class Fit:
    """A fit's stats, in today's format, and the likelihood that made them.

    Draws are numbered chain after chain. The model's data are checked at once, and the rest of it
    by `check_same_model`.
    """

    def __init__(
        self, idata: xr.DataTree, model: pm.Model | None, latent: Any, guide: Any = "auto",
        estimator: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        self.idata, self.model = idata, pm.modelcontext(model)
        self.stats = _sample_stats(idata)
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
        return _by_label(values, labels)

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
        return np.expand_dims(_by_label(values, list(own.items())).values, absent)

    def thetas_as_they_stand(self) -> np.ndarray:
        """θ as the posterior has it, edits included. The stats have what `var_names` left out."""
        thetas = self.thetas.copy()
        for rv, span in zip(self.parameters.rvs, self.parameters.spans.values(), strict=True):
            if rv.name in self.posterior:
                thetas[:, span] = self.draws(rv.name).reshape(self.size, -1)
        return thetas

    def check_paths(self) -> None:
        """Raise a `ValueError` if the stored paths have lost their last state."""
        for process in self.likelihood.processes:
            if self.is_format_1 and has_lost_state(self, process):
                raise ValueError(
                    f"The last state of {process.name} is lost: pymc_pmmh 0.1.0 stored zeros or an "
                    "earlier state in its place. The parameters and the earlier states are right, "
                    "but the fit must be run again."
                )

    def check_same_model(self) -> None:
        """Raise a `ValueError` unless the model has the fit's priors and likelihood."""
        if other_priors(self):
            raise ValueError("The model's priors differ from those of the fit. Build the same one.")
        if other_likelihood(self):
            raise ValueError(
                "The model, `guide` or `estimator` differs from the fit's: it gives another "
                "likelihood at the fit's draws. Pass the same as `PMMH` had."
            )

    def check_same_guide(self) -> None:
        if not self.has_same_guide:
            raise ValueError("`guide` differs from the fit's. Pass the same as `PMMH` had.")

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
