"""Spreading the chains of a fit over a Dask cluster."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.convergence import SamplerWarning, log_warnings
from pymc.util import get_random_generator

from pymc_pmmh.analysis.output import with_convergence_checks
from pymc_pmmh.step import PMMH

# PyTensor cannot compile in two threads at once, and a Dask worker has several.
_ONE_CHAIN_AT_A_TIME = threading.Lock()


def sample_on(
    client: Any, draws: int = 1000, *, step: PMMH, chains: int = 4, random_seed: Any = None,
    initvals: Any = None, model: pm.Model | None = None, compute_convergence_checks: bool = True,
    **kwargs: Any,
) -> xr.DataTree:  # fmt: skip
    """Run `pm.sample` with one task for each chain on a Dask `distributed` client.

    The draws are those that `pm.sample` gives for the same seed. Dask runs a lost worker's chain
    again. Further keywords go to `pm.sample`.
    """
    if model is not None and model is not step.model:
        raise ValueError("`step` was made for another model than `model`.")
    starts = initvals if isinstance(initvals, Sequence) else [initvals] * chains
    if len(starts) != chains:
        raise ValueError(f"`initvals` has {len(starts)} entries, but there are {chains} chains.")
    seed = get_random_generator(random_seed).bit_generator.seed_seq
    kwargs |= {
        "draws": draws,
        "chains": 1,
        "cores": 1,
        "progressbar": False,
        "compute_convergence_checks": False,
    }
    futures = []
    for chain, start in enumerate(starts):
        # `pm.sample` spawns a child for each chain, so this one's first child is that chain's.
        spawned = seed.n_children_spawned + chain
        own = np.random.SeedSequence(**seed.state | {"n_children_spawned": spawned})
        rng = np.random.default_rng(own)
        job = cloudpickle.dumps(kwargs | {"step": step, "initvals": start, "random_seed": rng})
        futures.append(client.submit(_sample_chain, job, pure=False))
    fits, said = zip(*client.gather(futures), strict=True)
    for chain, own in enumerate(said):
        log_warnings([replace(w, message=f"Chain {chain}: {w.message}") for w in own])
    groups = dict(fits[0])
    for name, group in fits[0].items():
        if "chain" in group.dims:
            numbered = [fit[name].assign_coords(chain=[i]) for i, fit in enumerate(fits)]
            groups[name] = xr.concat(numbered, "chain")
    return with_convergence_checks(
        xr.DataTree.from_dict(groups), step.model, compute_convergence_checks
    )


def _sample_chain(job: bytes) -> tuple[dict[str, xr.Dataset], list[SamplerWarning]]:
    """One chain's groups, and its warnings, which PyMC logs only on the worker."""
    said: list[SamplerWarning] = []

    def listen(trace: Any, draw: Any) -> None:
        said.extend(stats["warning"] for stats in draw.stats if stats["warning"])
        if callback:
            callback(trace=trace, draw=draw)

    with _ONE_CHAIN_AT_A_TIME:
        kwargs = cloudpickle.loads(job)
        callback = kwargs.pop("callback", None)
        fit = pm.sample(model=kwargs["step"].model, callback=listen, **kwargs)
    return {name: group.to_dataset() for name, group in fit.children.items()}, said
