"""The one migration: from the stats of format 1, which version 0.1.0 wrote, to today's."""

import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pytensor.compile.sharedvalue import SharedVariable

from pymc_pmmh import stats as stored
from pymc_pmmh import stored_proposals
from pymc_pmmh.mcmc.moves import FEW
from pymc_pmmh.model.digests import numbers_in


def from_format_1(
    idata: xr.DataTree, stats: xr.Dataset, model: pm.Model, latent: Any
) -> xr.Dataset:
    """Format 1 did not record its origin or its `latent`, and had another checksum of the data."""
    origin = stored.of_origin(model, latent)
    origin |= {"made_by": "pymc_pmmh 0.1.0 on a CPU that it did not record", "model_digest": 0}
    if not np.isin(stats["data_checksum"], list(_checksums(model))).all():
        if _has_the_stored_data(idata, model):
            warnings.warn(
                "An array in the model is not exactly as in this fit of pymc_pmmh 0.1.0. That is "
                "harmless if only its last digits differ, as they can on another kind of CPU. "
                "Check that no covariate has changed.",
                stacklevel=4,
            )
        else:
            del origin["data_checksum"]  # The old one stays, and the model is refused for it.
    shape = stats["lp"].shape
    pieces = [
        _in_pieces(own, stats["position"].shape[2]) for own in stats["proposal_tuning"].values
    ]
    dims = stats["proposal_tuning"].dims
    stats = stats.drop_dims(dims[2]).assign(proposal_tuning=(dims, np.array(pieces)))
    return stats.assign({key: (("chain", "draw"), np.full(shape, v)) for key, v in origin.items()})


def _in_pieces(rows: np.ndarray, size: int) -> np.ndarray:
    """Every draw held its chain's whole proposals. Those for many parameters are relearnt."""
    numbers = np.r_[stored_proposals.MIXTURES, rows[-1, 1:] if size <= FEW else []]
    pieces = stored_proposals.to_pieces(numbers, rows[-1, 0], size)
    return pieces[np.arange(len(rows)) % len(pieces)]


def _checksums(model: pm.Model) -> Iterator[int]:
    """Those that format 1 gave the model as it is, before it was frozen, and after.

    It left out a single number unless that was shared, which dims and data are until frozen.
    """
    numbers = list(numbers_in(model))
    shared = {root for root, _ in numbers if isinstance(root, SharedVariable)}
    for scalars in (shared, {*shared, *model.data_vars, *model.dim_lengths.values()}, set()):
        yield sum({
            zlib.crc32((root.name or "").encode() + np.nan_to_num(value, nan=-1.5e300).tobytes())
            for root, value in numbers
            if value.size > 1 or root in scalars
        })  # fmt: skip


def _has_the_stored_data(idata: xr.DataTree, model: pm.Model) -> bool:
    """Whether the observations and `pm.Data` that PyMC put in the fit are those of the model."""
    groups = [idata[name] for name in ("observed_data", "constant_data") if name in idata]
    old = {name: np.ravel(values) for group in groups for name, values in group.data_vars.items()}
    new = find_observations(model) | find_constants(model)
    return old.keys() == new.keys() and all(
        np.size(new[name]) == values.size
        and np.allclose(np.ravel(new[name]), values, rtol=1e-12, atol=1e-14, equal_nan=True)
        for name, values in old.items()
    )
