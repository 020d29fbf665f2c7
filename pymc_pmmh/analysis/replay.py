"""Rebuilding the whole run behind a stored draw."""

from collections.abc import Callable
from typing import Any

import pymc as pm
import xarray as xr

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.record import check_size, record
from pymc_pmmh.stats import made_by


def replay(
    idata: xr.DataTree, chain: int, draw: int, *, model: pm.Model | None = None, latent: Any = None,
    guide: Any = "auto", estimator: Callable[..., Any] | None = None,
) -> xr.Dataset:  # fmt: skip
    """Rebuild all of the randomness U that a stored draw held.

    `chain` and `draw` are labels of the fit's coordinates. The other arguments are those that
    `PMMH` had. The result is as from `compile_likelihood(...).run`. It is an error if log Ẑ comes
    out differently, as it can on another kind of CPU or with other versions.
    """
    fit = Fit(idata, model, latent, guide, estimator)
    number = _position(fit, "chain", chain) * fit.shape[1] + _position(fit, "draw", draw)
    check_size(fit.likelihood, fit.tuning(number))
    if (estimate := fit.held(number)) is None:
        row = fit.row(number)
        cause = "The model or `guide` differs from the fit's."
        if estimator is not None:
            cause = "`estimator` must be the fit's, and take all its random numbers from its `rng`."
        if row["made_by"] != made_by():
            cause += (
                f" Or the arithmetic differs: the fit is by {row['made_by']}, "
                f"and this is {made_by()}."
            )
        raise ValueError(
            f"Running the draw's seed again gives log Ẑ = {fit.rerun(number).log_z}, but the fit "
            f"stored {row['log_z_hat']}. {cause}"
        )
    return record(fit.likelihood, estimate)


def _position(fit: Fit, dim: str, label: int) -> int:
    """Where a label lies along a dim. A negative number counts from the end."""
    labels = fit.stats.indexes[dim]
    if label in labels:
        return labels.get_loc(label)
    if -len(labels) <= label < 0:
        return len(labels) + label
    raise IndexError(f"The fit has no {dim} {label}: they run from {labels[0]} to {labels[-1]}.")
