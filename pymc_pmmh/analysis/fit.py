"""A fit beside the model that it came from, and `replay`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from rich.progress import track

from pymc_pmmh.estimators.likelihood import Estimate, Likelihood, Tuning
from pymc_pmmh.estimators.record import check_size, record
from pymc_pmmh.graph.structure import data_checksum
from pymc_pmmh.sampler import stats as stored


def sample_stats(idata: xr.DataTree) -> xr.Dataset:
    """PMMH's stats under their own names, for the draws that every chain has completed."""
    if "sample_stats" not in getattr(idata, "children", ()):
        raise TypeError(
            "This needs the result of `pm.sample(step=PMMH())`, with its `sample_stats`."
        )
    stats = idata["sample_stats"].to_dataset()
    stats = stats.rename({name: name.removeprefix("sampler_0__") for name in stats.data_vars})
    if "u_theta" not in stats:
        raise ValueError("This fit has no PMMH stats: it was not sampled with `step=PMMH()`.")
    if not {"chain", "draw"} <= set(stats.dims):
        raise ValueError("This fit has lost a dim. Select with a list, as in `sel(chain=[0])`.")
    # A Zarr store has room for draws that an interrupted run never made.
    complete = int((stats["moves"] > 0).cumprod("draw").sum("draw").min())
    if not complete:
        raise ValueError("This fit has no draws: it was stopped before the end of warm-up.")
    wanted = [name for name in stats.data_vars if not name.startswith("warning")]
    return stats[wanted].isel(draw=slice(complete)).load()


def check_same_data(stats: xr.Dataset, model: pm.Model) -> None:
    if (stats["data_checksum"] != data_checksum(model)).any():
        raise ValueError(
            "The model's data differ from those of the fit. Build the model with the same "
            "observations, covariates and times, and undo any later `pm.set_data`."
        )


def with_progress[T](items: Iterable[T], description: str, progressbar: bool) -> Iterator[T]:
    return iter(track(items, description, transient=True, disable=not progressbar))


class Fit:
    """Draws are numbered chain after chain."""

    def __init__(
        self, idata: xr.DataTree, model: pm.Model | None, latent: Any, guide: Any = "auto",
        estimator: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        self.idata, self.stats, self.model = idata, sample_stats(idata), pm.modelcontext(model)
        check_same_data(self.stats, self.model)
        self.likelihood = Likelihood(self.model, latent, guide, estimator)
        self.parameters = self.likelihood.parameters
        self.shape = self.stats.sizes["chain"], self.stats.sizes["draw"]
        self.size = self.shape[0] * self.shape[1]
        self._columns = {
            name: values.values.reshape(self.size, *values.shape[2:])
            for name, values in self.stats.items()
        }
        self._tunings: dict[bytes, Tuning] = {}
        widths = [self._columns[name][0].size for name in ("u_theta", "u_seed")]
        if widths != [self.parameters.size or 1, self.likelihood.units or 1]:
            raise ValueError(
                "The model has other parameters or latent variables than the fit. Pass the same "
                "`model`, `latent` and `estimator` that PMMH had."
            )
        self.thetas = self._columns["u_theta"][:, : self.parameters.size]
        self.positions = self._columns["position"][:, : len(self.parameters.discrete)]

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

    def estimate(self, draw: int) -> Estimate:
        """The very estimate that a draw held."""
        row = self.row(draw)
        estimate = stored.read_estimate(self.likelihood, row, self.tuning(draw))
        if not np.isclose(estimate.log_z, row["log_z_hat"], rtol=1e-12, atol=1e-9):
            raise ValueError(
                f"Running the draw's seed again gives log Ẑ = {estimate.log_z}, but the fit stored "
                f"{row['log_z_hat']}. The model or `guide` differs from the fit's, or else the "
                "kind of CPU or a library's version does, which changes the last digits."
            )
        return estimate


def replay(
    idata: xr.DataTree, chain: int, draw: int, *, model: pm.Model | None = None, latent: Any = None,
    guide: Any = "auto", estimator: Callable[..., Any] | None = None,
) -> xr.Dataset:  # fmt: skip
    """Rebuild all of the randomness U that a stored draw held.

    `chain` and `draw` are labels of the fit's coordinates. The other arguments are those that
    `PMMH` had. The result is as from `compile_likelihood(...).run`. It is an error if log Ẑ comes
    out differently.
    """
    fit = Fit(idata, model, latent, guide, estimator)
    place = []
    for dim, label in (("chain", chain), ("draw", draw)):
        labels = fit.stats.indexes[dim]
        if label not in labels and not -len(labels) <= label < 0:
            raise IndexError(
                f"The fit has no {dim} {label}: they run from {labels[0]} to {labels[-1]}."
            )
        place.append(labels.get_loc(label) if label in labels else len(labels) + label)
    number = place[0] * fit.shape[1] + place[1]
    check_size(fit.likelihood, [settings.particles for settings in fit.tuning(number)])
    estimate = fit.estimate(number)
    if estimator is not None:  # Only here is a black box asked to repeat itself.
        again = fit.likelihood.estimate(estimate.theta, estimate.seeds, estimate.tuning).log_z
        if not np.isclose(again, estimate.log_z, rtol=1e-12, atol=1e-9):
            raise ValueError(
                f"`estimator` gives log Ẑ = {again}, but the fit stored {estimate.log_z}. It "
                "must take all its random numbers from the `rng` that it is passed."
            )
    return record(fit.likelihood, estimate)
