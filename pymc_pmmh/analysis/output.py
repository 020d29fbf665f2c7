"""What the analyses show and return: progress bars, datasets and warnings of convergence."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.convergence import log_warnings, run_convergence_checks
from rich.progress import track

type Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""By name, a variable's dims and its values."""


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


def with_convergence_checks(idata: xr.DataTree, model: pm.Model, check: bool) -> xr.DataTree:
    if check:
        log_warnings(run_convergence_checks(idata, model))
    return idata
