"""The `do` of a scenario: the values that some parameters take after the origin."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.forecasting.labelled_rows import holds_any
from pymc_pmmh.model.names import dims_in_fit, variable_names


def intervene(fit: Fit, thetas: np.ndarray, do: Mapping[Any, Any]) -> list[Any]:
    """Write the values of `do` into θ, and return the placeholders of those parameters."""
    parameters, changed = fit.parameters, []
    names = [rv.name for rv in parameters.rvs]
    for key, given in do.items():
        if (name := variable_names(key)[0]) not in names:
            raise KeyError(
                f"`do` names '{name}', but the model's parameters are {names}. For a "
                "Deterministic, change what it is made from. A covariate goes in `data`."
            )
        variable, shape = parameters.inputs[names.index(name)], parameters.shapes[names.index(name)]
        if isinstance(given, pd.Series | pd.DataFrame) and given.ndim == len(shape):
            given = _labelled(given, dims_in_fit(fit.model, name, len(shape)), fit.model.coords)
        if isinstance(given, xr.DataArray):
            values, whole = fit.aligned(given.rename(name), shape), (*fit.shape, *shape)
        else:
            values = np.asarray(given, float)
            whole = (*fit.shape, *shape) if values.ndim == 2 + len(shape) else shape
        try:
            values = np.broadcast_to(np.broadcast_to(values, whole), (*fit.shape, *shape))
        except ValueError:
            raise ValueError(
                f"'{name}' has shape {shape}, but its value in `do` has {values.shape}. For a "
                "value in each draw, give a DataArray with the dims `chain` and `draw`."
            ) from None
        if np.isnan(values).any() or (
            not variable.dtype.startswith("float") and (values % 1).any()
        ):
            raise ValueError(f"In `do`, '{name}' must be of type {variable.dtype}, with no NaN.")
        thetas[:, parameters.spans[variable]] = values.reshape(fit.size, -1)
        changed.append(variable)
    return changed


def _labelled(given: Any, dims: Sequence[str], coords: Mapping[str, Any]) -> Any:
    """A Series or a frame as a DataArray, if it has labels of the model's."""
    for order in (dims, dims[::-1]):
        axes = zip(order, given.axes, strict=True)
        if labels := {dim: list(own) for dim, own in axes if holds_any(own, coords.get(dim))}:
            return xr.DataArray(given.to_numpy(), labels, order)
    return given
