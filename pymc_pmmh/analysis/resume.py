"""Adding draws to a fit, from the last state of each chain."""

import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_pmmh import stored_proposals
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.lost_states import check_paths
from pymc_pmmh.analysis.fits.same_model import check_same_guide, check_same_model
from pymc_pmmh.analysis.output import with_convergence_checks
from pymc_pmmh.step import PMMH

BURN_IN_DRAWS, BURN_IN_MOVES = 20, 300
"""The least that a chain discards after it has had to estimate its likelihood again."""
TRIES = 1000
"""For such an estimate not to be zero."""


def resume(
    idata: xr.DataTree, draws: int, *, model: pm.Model | None = None, latent: Any = None,
    guide: Any = "auto", estimator: Callable[..., Any] | None = None,
    proposal: Callable[..., Any] | None = None, threads: int = 1, random_seed: Any = None,
    **kwargs: Any,
) -> xr.DataTree:  # fmt: skip
    """Add `draws` to every chain of a fit, from its last state and with no second warm-up.

    `model`, `guide`, `estimator` and `proposal` are those that `PMMH` had. If a chain's last
    estimate cannot be rebuilt, as on another kind of CPU, it is made anew and a few draws are
    discarded. A fit with too few draws to hold its proposals has a new warm-up. Further keywords
    go to `pm.sample`. The result is a new tree, without groups such as `posterior_predictive` that
    only the old draws had. `threads` is as for `PMMH`, and need not be what the fit had.
    """
    fit = Fit(idata, model, latent, guide, estimator)
    if fit.row(0)["has_proposal"] != (proposal is not None):
        raise ValueError("`resume` needs a `proposal` if the fit had one, and only then.")
    check_same_guide(fit)
    check_same_model(fit)
    check_paths(fit)
    kept = {name: fit.labelled(name) for name in fit.posterior if name in fit.model.named_vars}
    old = xr.Dataset(kept, attrs=fit.posterior.attrs)
    chains, done = fit.shape
    # The state enters the seed, so the seed of an earlier stretch cannot repeat that stretch.
    state = zlib.crc32(np.ascontiguousarray(fit.stats["u_seed"].values[:, -1]))
    entropy = int(get_random_generator(random_seed).integers(2**63))
    rng = np.random.default_rng([entropy, done, state])
    step = PMMH(
        latent=fit.latent, guide=guide, proposal=proposal, estimator=estimator, threads=threads,
        model=fit.model,
    )  # fmt: skip
    ends = range(done - 1, fit.size, done)
    step.resume_from, burn_in = [fit.row(end) for end in ends], 0
    if not all(map(fit.held, ends)):
        step.resume_from = [_estimated_again(fit, end, rng) for end in ends]
        burn_in = max(BURN_IN_DRAWS, BURN_IN_MOVES // int(fit.stats["moves"].min()))
    for row, pieces in zip(step.resume_from, fit.stats["proposal_tuning"].values, strict=True):
        row["packed_proposals"] = stored_proposals.from_pieces(pieces)
        if not stored_proposals.unpack(row["packed_proposals"], step.target):
            burn_in = step.default_tune_steps
    check = kwargs.pop("compute_convergence_checks", True)
    new = pm.sample(
        draws, tune=burn_in, chains=chains, step=step, model=fit.model, random_seed=rng,
        var_names=list(old), compute_convergence_checks=False, **kwargs,
    )  # fmt: skip
    if "posterior" not in new or new["posterior"].sizes["chain"] < chains:
        warnings.warn(
            "Sampling stopped before every chain had new draws, so the fit is unchanged.",
            stacklevel=2,
        )
        return idata
    groups = {
        name: group.to_dataset()
        for name, group in idata.children.items()
        if "draw" not in group.dims or name.startswith(("warmup", "prior"))
    }
    groups["posterior"] = _joined(old, new["posterior"].to_dataset())
    groups["sample_stats"] = _joined(fit.stats, new["sample_stats"].to_dataset())
    return with_convergence_checks(xr.DataTree.from_dict(groups), fit.model, check)


def _joined(before: xr.Dataset, after: xr.Dataset) -> xr.Dataset:
    """The variables that two stretches of draws have in common, the later numbered on."""
    first_draw = int(before["draw"][-1]) + 1
    draws = np.r_[before["draw"], first_draw + after["draw"]]
    coords = dict(after.drop_dims("draw").coords) | {"chain": before["chain"], "draw": draws}
    # They join by position: backends name the stats' own dims differently, and xarray cannot join
    # a variable that has one dim twice.
    common = {
        key: (after[key].dims, np.concatenate([before[key].values, after[key].values], axis=1))
        for key in after
        if key in before
    }
    return xr.Dataset(common, coords, before.attrs)


def _estimated_again(fit: Fit, draw: int, rng: np.random.Generator) -> dict[str, Any]:
    """A draw's stats, with a fresh estimate from which a chain can start."""
    for _ in range(TRIES):
        if np.isfinite((fresh := fit.fresh(draw, rng)).log_z):
            return fit.row(draw) | {"u_seed": fresh.seeds, "log_z_hat": fresh.log_z}
    raise ValueError(f"A chain cannot go on from its last draw. {fit.likelihood.explain(fresh)}")
